//! The rollback of single nodes, on request.

use crate::harness::*;

/// Every node has gone from `box:1` to `box:2`.
fn start_upgraded<'a>(env: &'a TestEnv, manifest: &Value, change: Value) -> DaemonSet<'a> {
    let till = DaemonSet::start_verified(env, manifest);
    let mut pod_spec = json!({"containers": [{"name": "main", "image": "lab.local/box:2"}]});
    json_patch::merge(&mut pod_spec, &change);
    till.patch_pod_spec(pod_spec);
    till.wait_for_rollout("Complete: ");
    till
}

fn manifest(env: &TestEnv) -> Value {
    DaemonSet::pinned_manifest(&env.nodes, json!({STRATEGY: "auto", BUDGET: "100%"}))
}

#[test]
fn node_goes_back_and_stays_until_a_request_or_a_newer_revision() {
    let env = TestEnv::with_nodes(2);
    let [node, other] = &env.nodes[..] else { unreachable!() };
    let till = start_upgraded(&env, &manifest(&env), json!({}));
    let (upgraded, untouched) = (till.pod_name(node), till.pod_name(other));
    let rollback = |flags: &str| env.sh(format!("holdfast rollback till --node {node} {flags}"));

    assert_has(&rollback("--dry-run").ok(), "(number 1), with lab.local/box:1 in container main (dry run)");
    assert_eq!(env.pod(&upgraded)["metadata"]["annotations"], Value::Null);
    rollback("--to-revision 7").fails_with("has no revision \"7\"; its revisions are [1, 2]");

    assert_has(&rollback("--wait --timeout 2m").ok(), "replaced by");
    let restored = till.wait_for_image(node, "box:1");
    env.wait_for_event("RollbackRequested", "asked for a rollback to revision");
    env.wait_for_event("RollbackStarted", &format!("deleted pod {upgraded} on node {node}"));
    assert_has(&till.wait_for_rollout("CompleteWhereReachable: 1 of 2"), "1 rolled back");
    assert_has(&rollback("--wait").ok(), "Available, rolled back from revision");
    till.assert_not_deleted(&restored);
    assert_eq!(image_of(&till.delete_pod(node)), "box:1");
    till.assert_not_deleted(&untouched);

    till.wait_for_status(node, "rolled back");
    rollback("--to-revision 2").fails_with("is the newest; request an upgrade instead");
    env.sh(format!("holdfast upgrade till --node {node} --wait --timeout 2m")).ok();
    rollback("--to-revision ' 1' --wait --timeout 2m").ok();
    till.set_image("box:3");
    till.wait_for_rollout("Complete: 2 of 2");
    assert_eq!(env.events("UnplannedUpgrade"), "");
}

#[test]
fn rollback_waits_for_an_offline_node_and_for_its_agent_and_can_be_withdrawn() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = start_upgraded(&env, &manifest(&env), json!({}));
    let rollback = |flags: &str| env.sh(format!("holdfast rollback till --node {node} {flags}"));

    env.sh(format!("holdfast suspend till --node {node}")).ok();
    rollback("").fails_with("resume it first");
    env.sh(format!("holdfast resume till --node {node}")).ok();

    let _busy = node.inhibit("a sale is open");
    node.go_offline();
    assert_has(&rollback("--wait --timeout 1s").exits(3), "the rollback requests are still pending");
    till.wait_for_status(node, "is offline");
    rollback("--cancel").ok();
    till.wait_for_status(node, "UpToDate");

    rollback("").ok();
    env.sh(format!("holdfast suspend till --node {node}; holdfast resume till --node {node}")).ok();
    node.reconnect();
    till.wait_for_status(node, "a sale is open");
    rollback("--force --wait --timeout 2m").ok();
    assert_eq!(image_of(&till.pod(node)), "box:1");
    env.wait_for_event("RollbackForced", "forced a rollback");
}

#[test]
fn rollback_has_a_permission_of_its_own_and_a_team_needs_only_the_edit_role() {
    let env = TestEnv::with_nodes(2);
    let [node, behind] = &env.nodes[..] else { unreachable!() };
    let till = start_upgraded(&env, &manifest(&env), json!({}));
    env.sh(format!("holdfast suspend till --node {behind}")).ok();
    till.set_image("box:3");
    let pod = till.wait_for_image(node, "box:3");
    till.annotate(&format!("{STRATEGY}=ota {BUDGET}-"));
    env.sh(format!("holdfast resume till --node {behind}")).ok();

    let path = env.path(API, &format!("pods/{pod}/rollback?dryRun=All"));
    let post = |user: &str, spec: Value| {
        env.sh(format!("kubectl {user} create --raw '{path}' -f -")).stdin(json!({"spec": spec}))
    };
    post(&env.grant("upgrader", &["create"], "pods/upgrade"), json!({}))
        .fails_with("cannot create resource \"pods/rollback\"");
    let roller = env.grant("roller", &["create"], "pods/rollback");
    assert_has(&post(&roller, json!({"revision": 1})).wait_until_ok(), "\"rollback\":true");
    post(&roller, json!({"force": true})).fails_with("cannot force resource");

    env.sh("lab user $NS /CN=$NS; kubectl create rolebinding team --clusterrole edit --user $NS").ok();
    let as_team = |command: &str| env.sh(format!("holdfast --kubeconfig $NS.kubeconfig -n $NS {command}"));
    assert_has(&as_team("rollout history till").wait_until_ok(), "lab.local/box:3");
    let kept = till.pod_name(behind);
    assert_has(
        &as_team("rollback till --all-nodes --wait --timeout 2m").exits(0),
        "left as they are: 1 of the selected",
    );
    assert_eq!(image_of(&till.pod(node)), "box:2");
    till.assert_not_deleted(&kept);
}

#[test]
fn rollback_without_pins_or_without_an_earlier_revision_is_rejected_with_the_cause() {
    let env = TestEnv::with_nodes(1);
    let till = DaemonSet::start_pinned(&env, json!({STRATEGY: "ota"}));
    env.sh("holdfast rollback till --all-nodes").fails_with("has no earlier revision");

    till.patch_spec(json!({"template": {"metadata": {"labels": {PIN_LABEL: "false"}}}}));
    env.sh(format!("holdfast rollback till --node {}", env.nodes[0]))
        .fails_with("add the label holdfast.dev/pin-revision");
}

#[test]
fn working_pod_is_kept_if_the_old_revision_needs_a_config_map_or_a_secret_that_is_gone() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let create_both = "kubectl create configmap prices-1; kubectl create secret generic key-1";
    env.sh(create_both).ok();
    let mut manifest = manifest(&env);
    manifest["spec"]["revisionHistoryLimit"] = 1.into();
    manifest["spec"]["template"]["spec"]["volumes"] =
        json!([{"name": "a", "configMap": {"name": "prices-1"}}, {"name": "b", "secret": {"secretName": "key-1"}}]);
    let till = start_upgraded(&env, &manifest, json!({}));
    till.patch_pod_spec(json!({"volumes": null}));
    till.wait_for_rollout("Complete: ");
    let pod = till.pod_name(node);
    let rollback = || env.sh(format!("holdfast rollback till --node {node}"));

    // They go after the request has been accepted.
    let busy = node.inhibit("a sale is open");
    rollback().ok();
    till.wait_for_status(node, "a sale is open");
    env.sh("kubectl delete configmap/prices-1 secret/key-1").ok();
    drop(busy);
    let cause = "it needs ConfigMap prices-1 and Secret key-1, which no longer exist";
    till.wait_for_status(node, cause);
    env.sh(format!("holdfast rollback till --node {node} --cancel")).ok();
    rollback().fails_with(cause);

    env.sh("kubectl rollout undo daemonset/till").ok();
    assert_has(&till.wait_for_rollout(cause), "Blocked");
    till.assert_not_deleted(&pod);
    env.sh(create_both).ok();
    till.wait_for_rollout("Complete: ");
}

#[test]
fn rollback_is_requested_on_site_also_while_the_node_is_offline() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = start_upgraded(&env, &manifest(&env), json!({}));
    let pod = till.pod_name(node);
    local_api::wait_until_listed(node, &pod, "UpToDate");
    let local = |command: &str| node.sh(&format!("holdfast local {command} {}/till", env.namespace));

    local("rollback --to-revision 9").fails_with("has no revision");
    node.go_offline();
    assert_has(&local("rollback").ok(), "the rollback is queued");
    assert_has(&node.sh("holdfast local status").ok(), "roll back");
    node.reconnect();
    till.wait_for_image(node, "box:1");
    env.wait_for_event("RollbackRequested", &format!("the owner of node {node}"));
}
