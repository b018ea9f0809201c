//! Which pods are evicted from a node that goes offline.

use crate::harness::tolerations::*;
use crate::harness::*;

#[test]
fn unreadable_duration_warns_and_protects_and_drain_still_works() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    env.sh(format!("kubectl annotate node {node} node.openyurt.io/autonomy-duration='3 weeks'")).ok();
    create_pod(&env, "till", &node.0, json!([]));
    wait_for_toleration(&env, "till", None);
    sh("kubectl get events --field-selector reason=AutonomyUnreadable").wait_for_output("\"3 weeks\" is unknown");
    let _uncordon = Cleanup(format!("kubectl uncordon {node}"));
    sh(format!("kubectl drain {node} --ignore-daemonsets --force --timeout 1m")).ok();
    assert!(remaining_pods(&env).is_empty());
    sh("holdfast autonomy on worker-1").fails_with("is a cloud node");
}

#[test]
fn new_duration_with_a_split_number_is_rejected_and_a_stored_one_stays() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let key = "node.openyurt.io/autonomy-duration";
    let annotate = |value: &str| env.sh(format!("kubectl annotate --overwrite node {node} {key}='{value}'"));
    annotate("1 5m").fails_with("white space between two digits");
    annotate("1d 12h").ok();

    // The policy does not apply to the status subresource.
    let stored = json!({"metadata": {"annotations": {key: "1 5m"}}});
    env.sh(format!("kubectl patch node {node} --subresource=status -p '{stored}'")).ok();
    env.sh(format!("kubectl annotate node {node} example.com/note=1; kubectl annotate node {node} example.com/note-"))
        .ok();
    create_pod(&env, "till", &node.0, json!([]));
    wait_for_toleration(&env, "till", Some(900));
}

#[test]
fn protection_holds_with_the_servers_down_and_cloud_nodes_evict_as_before() {
    let env = TestEnv::exclusive();
    let node = &env.nodes[0];
    let metadata = json!({"name": "cloudy", "annotations": {"node.beta.openyurt.io/autonomy": "true"}});
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let _cloud_node = fake_node(json!({"metadata": metadata, "status": status}));
    env.sh(format!("holdfast autonomy on {node}")).ok();
    create_pod(&env, "cloud", "cloudy", offline_tolerations(Some(4)));
    create_pod(&env, "edge", &node.0, offline_tolerations(Some(0)));
    wait_for_toleration(&env, "edge", None);

    let servers = simulated::replicas().take_over();
    node.disconnect();
    servers.stop();
    wait_for_text(|| node.object()["spec"].to_string(), "NoExecute");
    assert_eq!(wait_for(|| remaining_pods(&env), |pods| pods.len() < 2), ["edge"]);
}
