//! The old pod runs until the new images are on the node.

use crate::harness::*;

/// Pushes Holdfast's own image, which has no shell, or a busybox, under a name that no node has seen.
fn push(scene: &Scene, from: &str, tag: &str) -> String {
    let name = format!("{}:{tag}", scene.namespace);
    copy_image(from, &name);
    name
}

fn pull_pods(scene: &Scene) -> Vec<Value> {
    items(&scene.get("pods -l holdfast.dev/pull"))
}

#[test]
fn every_image_is_pulled_first_in_a_restricted_namespace_and_nothing_is_run_or_left() {
    let scene = Scene::with_nodes(1);
    scene.sh("kubectl label namespace $NS pod-security.kubernetes.io/enforce=restricted").ok();
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "auto"})), &scene.nodes[0]);
    let (main, no_shell, inhibit) =
        (push(&scene, "box:3", "main"), push(&scene, &image(), "init"), node.inhibit("busy"));
    let watch = scene.sh("kubectl get pods -l holdfast.dev/pull --watch -o json").spawn();
    let confined = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    set.patch(json!({
        "initContainers": [{"name": "init", "image": format!("lab.local/{no_shell}"), "args": ["--version"], "securityContext": confined}],
        "containers": [{"name": "main", "image": format!("lab.local/{main}")}],
    }));
    set.until_shows(node, "says not now");
    let images = sh(format!("ctr -a {node}/containerd.sock -n k8s.io images list -q")).ok();
    assert!(images.contains(&main) && images.contains(&no_shell), "{images}");
    assert!(pull_pods(&scene).is_empty());
    assert!(watch.log().contains("holdfast-pull-") && !watch.log().contains("\"running\""), "{}", watch.log());
    drop(inhibit);
    set.until_runs(node, &main);
}

#[test]
fn missing_image_kills_no_pod_and_is_retried() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let (pod, late) = (set.pod_name(node), format!("{}:late", scene.namespace));
    set.release(&late);
    assert_has(&scene.sh(format!("holdfast upgrade {pod} --wait --timeout 2m")).exits(1), "Failed, cannot pull");
    assert_has(&scene.events("PullFailed"), "not found");
    set.assert_kept(&pod);
    push(&scene, "box:3", "late");
    set.until_runs(node, &late);
    assert!(pull_pods(&scene).is_empty());
}

#[test]
fn quota_that_refuses_the_pull_shows_waiting() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "auto"})), &scene.nodes[0]);
    scene.sh("kubectl create quota one --hard pods=1").ok();
    until(|| scene.get("quota one"), |quota| quota["status"]["used"]["pods"] == "1");
    set.release("box:2");
    assert_has(&set.until_shows(node, "exceeded quota"), "Waiting: ");
    scene.sh("kubectl delete quota one").ok();
    set.until_runs(node, "box:2");
}

#[test]
fn pull_uses_the_daemon_sets_pull_secret() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "auto"})), &scene.nodes[0]);
    let image = push(&scene, "box:3", "private");
    let private = json!({"containers": [{"name": "main", "image": format!("private.lab.local/{image}")}]});
    set.patch(private);
    assert_has(&set.until_shows(node, "Failed: "), "authoriz");
    scene.sh("kubectl create secret docker-registry login --docker-server private.lab.local --docker-username lab --docker-password lab").ok();
    set.patch(json!({"imagePullSecrets": [{"name": "login"}]}));
    set.until_rollout("Complete: 1 of 1");
}
