//! Releases that fail on real kubelets, and the ways back.

use crate::harness::*;

#[test]
fn revision_that_crashes_after_it_was_verified_everywhere_is_taken_back() {
    let env = TestEnv::with_nodes(2);
    let till = DaemonSet::start_pinned(&env, json!({STRATEGY: "auto", BUDGET: "100%", ON_FAILURE: "rollback"}));
    let command = ["sh", "-c", "sleep 20; exit 7"];
    till.patch_pod_spec(json!({"containers": [{"name": "main", "image": "lab.local/box:2", "command": command}]}));
    till.wait_for_rollout("Complete: 2 of 2");

    till.wait_for_rollout("has crashed (exit code 7)");
    assert_has(&env.sh("holdfast status till").ok(), "crashed with exit code 7");
    till.wait_for_rollout("it has been taken back");
    for node in &env.nodes {
        let pod = till.wait_for_image(node, "box:1");
        assert_eq!(env.pod(&pod)["spec"]["containers"][0]["command"], Value::Null);
    }
    assert_eq!(image_of(&till.delete_pod(&env.nodes[0])), "box:1");
}

#[test]
fn rollback_uses_the_image_on_the_node_when_the_registry_is_unreachable() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start_pinned(&env, json!({STRATEGY: "auto"}));
    // Only the first of these is in the registry.
    for (image, policy) in [("lab.local/box:3", "Always"), ("lab.local/box:2", "IfNotPresent")] {
        till.patch_pod_spec(json!({"containers": [{"name": "main", "image": image, "imagePullPolicy": policy}]}));
        till.wait_for_rollout("Complete: 1 of 1");
    }

    let chain = "chain out { type filter hook output priority 0; tcp dport 5000 reject with tcp reset; };";
    node.sh(&format!("nft 'table ip registry {{ {chain} }}'")).ok();
    let _restore = Cleanup(format!("nsenter --net=/run/netns/lab-{node} nft delete table ip registry"));
    node.sh("curl -sS http://10.77.0.1:5000/v2/").fails_with("Failed to connect");

    env.sh(format!("holdfast rollback till --node {node} --wait --timeout 2m")).ok();
    assert_eq!(image_of(&till.pod(node)), "box:3");
}

#[test]
fn revision_that_cuts_the_link_is_taken_back_once_the_person_on_site_has_frozen_it() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let annotations = json!({STRATEGY: "auto", ON_FAILURE: "rollback", "holdfast.dev/progress-deadline": "20s"});
    let till = DaemonSet::start_pinned(&env, annotations);

    let route = "blackhole 10.77.0.0/25";
    let script = format!("while ip route replace {route}; do sleep 1; done");
    let context = json!({"runAsNonRoot": false, "runAsUser": 0, "capabilities": {"add": ["NET_ADMIN"]}});
    let container = json!({"name": "main", "command": ["sh", "-c", script], "securityContext": context});
    let repair = Cleanup(format!("ip -n lab-{node} route delete {route}"));
    till.patch_pod_spec(json!({"hostNetwork": true, "containers": [container]}));
    assert_has(&till.wait_for_rollout("it is being taken back"), "it went offline before its new pod was verified");
    let cutting = till.pod_name(node);

    sh(format!("kill -STOP {}", node.pid_of(&script))).ok();
    drop(repair);
    till.wait_for_rollout("it has been taken back");
    assert_ne!(till.wait_for_image(node, "box:1"), cutting);
    assert_eq!(till.pod(node)["spec"]["hostNetwork"], Value::Null);
}
