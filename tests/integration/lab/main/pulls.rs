//! The old pod runs until the new images are on the node.

use crate::harness::*;

/// Pushes Holdfast's own image, which has no shell, or a busybox, under a name that no node has seen.
fn push(env: &TestEnv, from: &str, tag: &str) -> String {
    let name = format!("{}:{tag}", env.namespace);
    copy_image(from, &name);
    name
}

fn pull_pods(env: &TestEnv) -> Vec<Value> {
    items(&env.get("pods -l holdfast.dev/pull"))
}

#[test]
fn every_image_is_pulled_first_in_a_restricted_namespace_and_nothing_is_run_or_left() {
    let env = TestEnv::with_nodes(1);
    env.sh("kubectl label namespace $NS pod-security.kubernetes.io/enforce=restricted").ok();
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let main = push(&env, "box:3", "main");
    let no_shell = push(&env, &image(), "init");
    let inhibit = node.inhibit("busy");
    let watch = env.sh("kubectl get pods -l holdfast.dev/pull --watch -o json").spawn();
    let confined = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    till.patch_pod_spec(json!({
        "initContainers": [{
            "name": "init",
            "image": format!("lab.local/{no_shell}"),
            "args": ["--version"],
            "securityContext": confined,
        }],
        "containers": [{"name": "main", "image": format!("lab.local/{main}")}],
    }));
    till.wait_for_status(node, "has not approved the upgrade");
    let images = sh(format!("ctr -a {node}/containerd.sock -n k8s.io images list -q")).ok();
    assert!(images.contains(&main) && images.contains(&no_shell), "{images}");
    assert!(pull_pods(&env).is_empty());
    assert!(watch.log().contains("holdfast-pull-") && !watch.log().contains("\"running\""), "{}", watch.log());
    drop(inhibit);
    till.wait_for_image(node, &main);
}

#[test]
fn missing_image_kills_no_pod_and_is_retried() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    let (pod, late) = (till.pod_name(node), format!("{}:late", env.namespace));
    till.set_image(&late);
    assert_has(&env.sh(format!("holdfast upgrade {pod} --wait --timeout 2m")).exits(1), "Failed, cannot pull");
    env.wait_for_event("PullFailed", "not found");
    till.assert_not_deleted(&pod);
    push(&env, "box:3", "late");
    till.wait_for_image(node, &late);
    assert!(pull_pods(&env).is_empty());
}

#[test]
fn pull_uses_the_daemon_sets_pull_secret() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let image = push(&env, "box:3", "private");
    let private = json!({"containers": [{"name": "main", "image": format!("private.lab.local/{image}")}]});
    till.patch_pod_spec(private);
    assert_has(&till.wait_for_status(node, "Failed: "), "authoriz");
    env.sh("kubectl create secret docker-registry login --docker-server private.lab.local --docker-username lab \
        --docker-password lab")
        .ok();
    till.patch_pod_spec(json!({"imagePullSecrets": [{"name": "login"}]}));
    till.wait_for_rollout("Complete: 1 of 1");
}

#[test]
fn pull_pod_fits_a_node_on_which_the_namespaces_default_requests_would_not() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let spec = json!({"limits": [{"type": "Container", "defaultRequest": {"cpu": "1000"}}]});
    env.apply(&json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "large"}, "spec": spec}));

    let image = push(&env, "box:3", "small");
    let main = json!({"name": "main", "image": format!("lab.local/{image}"), "resources": {"requests": {"cpu": "1m"}}});
    till.patch_pod_spec(json!({"containers": [main]}));
    till.wait_for_image(node, &image);
}
