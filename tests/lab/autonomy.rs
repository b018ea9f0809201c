//! Pods on a node that goes offline.

use crate::harness::*;

const TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

fn start(scene: &Scene, name: &str, node: &str, tolerations: Value) {
    let spec = json!({"nodeName": node, "tolerations": tolerations, "terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": "lab.local/box:1"}]});
    until(|| scene.sh("kubectl get serviceaccount default").run().code, |code| *code == 0);
    scene.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}));
}

fn for_seconds(seconds: Option<u32>) -> Value {
    json!(
        TAINTS
            .map(|key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}))
    )
}

#[track_caller]
fn until_tolerates(scene: &Scene, pod: &str, seconds: Option<u32>) {
    until(
        || scene.get(&format!("pod {pod}"))["spec"]["tolerations"][0]["tolerationSeconds"].clone(),
        |now| *now == json!(seconds),
    );
}

fn alive(scene: &Scene) -> Vec<String> {
    items(&scene.get("pods")).iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).map(name).collect()
}

#[test]
fn after_a_long_cut_the_same_containers_run_while_others_were_evicted() {
    let scene = Scene::with_nodes(2);
    let [kept, limited] = &scene.nodes[..] else { unreachable!() };
    start(&scene, "earlier", &kept.0, for_seconds(Some(1)));
    scene.sh(format!("holdfast autonomy on {kept}; holdfast autonomy on {limited} --duration 4s")).ok();
    start(&scene, "later", &kept.0, json!([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}]));
    start(&scene, "own-choice", &limited.0, for_seconds(None));
    start(&scene, "timed", &limited.0, for_seconds(Some(1)));
    for (pod, seconds) in [("earlier", None), ("later", None), ("timed", Some(4))] {
        until_tolerates(&scene, pod, seconds);
    }
    let containers = || {
        scene.sh("kubectl wait --for condition=Ready pod earlier later >&2; kubectl get pod earlier later -o jsonpath={..containerID}").ok()
    };
    let before = containers();

    kept.go_offline();
    until_has(|| scene.get(&format!("node {kept}"))["spec"].to_string(), "NoExecute");
    limited.cut();
    assert_eq!(until(|| alive(&scene), |pods| pods.len() < 4), ["earlier", "later", "own-choice"]);
    scene.sh("holdfast uninstall").fails_with(&format!("pod {}/earlier would be evicted", scene.namespace));
    kept.heal();
    until(|| kept.is_ready(), |ready| *ready);
    assert_eq!(containers(), before);

    until(|| scene.get(&format!("node {kept}"))["spec"].to_string(), |spec| !spec.contains("NoExecute"));
    scene.sh(format!("holdfast autonomy off {kept}")).ok();
    until_tolerates(&scene, "earlier", Some(1));
    until_tolerates(&scene, "later", Some(1));
    assert!(!scene.get("pod earlier later").to_string().contains("holdfast.dev/"));
}

#[test]
fn unreadable_duration_warns_and_protects_and_drain_still_works() {
    let scene = Scene::with_nodes(1);
    let node = &scene.nodes[0];
    scene.sh(format!("kubectl annotate node {node} node.openyurt.io/autonomy-duration='3 days'")).ok();
    start(&scene, "till", &node.0, json!([]));
    until_tolerates(&scene, "till", None);
    until_has(|| sh("kubectl get events --field-selector reason=AutonomyUnreadable").ok(), "\"3 days\" is unknown");
    let _uncordon = Undo(format!("kubectl uncordon {node}"));
    sh(format!("kubectl drain {node} --ignore-daemonsets --force --timeout 1m")).ok();
    assert!(alive(&scene).is_empty());
    sh("holdfast autonomy on worker-1").fails_with("is a cloud node");
}

#[test]
fn protection_holds_with_the_servers_down_and_cloud_nodes_evict_as_before() {
    let scene = Scene::alone();
    let (node, _reinstall) = (&scene.nodes[0], scene.reinstall_afterwards());
    let metadata = json!({"name": "cloudy", "annotations": {"node.beta.openyurt.io/autonomy": "true"}});
    let _cloudy =
        fake_node(json!({"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    scene.sh(format!("holdfast autonomy on {node}")).ok();
    start(&scene, "cloud", "cloudy", for_seconds(Some(14)));
    start(&scene, "edge", &node.0, for_seconds(Some(0)));
    until_tolerates(&scene, "edge", None);
    node.cut();
    sh("kubectl -n holdfast-system scale deployment holdfast-server --replicas 0").ok();
    assert_eq!(until(|| alive(&scene), |pods| pods.len() < 2), ["edge"]);
    assert_has(&scene.get(&format!("node {node}"))["spec"].to_string(), "NoExecute");
}
