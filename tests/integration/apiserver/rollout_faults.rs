//! One bad pod, node, tenant or ConfigMap in a rollout: the other nodes go on, and the cause is named.

use crate::harness::local_api::{request, start_with_upgrade_available};
use crate::harness::policy::{DENIAL, deny_in, deny_to_server};
use crate::harness::simulated::{Behaviour, Effect, Fault, set_behaviour};
use crate::harness::*;

/// A test with two nodes and a budget of one. The first node would be upgraded first.
fn two_nodes(env: &TestEnv) -> (DaemonSet<'_>, &Node, &Node) {
    (DaemonSet::start(env, json!({STRATEGY: "auto", BUDGET: "1"})), &env.nodes[0], &env.nodes[1])
}

/// Makes a revision that needs no pull, so that the nodes are upgraded in the order of their names.
pub(super) fn change_template(till: &DaemonSet) {
    till.patch_pod_spec(json!({"terminationGracePeriodSeconds": 2}));
}

#[test]
fn pod_that_cannot_be_updated_stops_no_other_and_is_not_shown_as_up_to_date() {
    let env = TestEnv::with_nodes(2);
    let (till, bad, _) = two_nodes(&env);
    let pod = till.pod_name(bad);
    let denial = deny_to_server(&env, "UPDATE", "pods/status", &pod);
    let watch = env.sh(format!("kubectl get --raw '{}'", env.path(API, "pods?watch=1"))).spawn();
    watch.wait_for_log(&pod);

    change_template(&till);
    let rollout = till.wait_for_rollout("Blocked: 1 of 2");
    assert_has(&rollout, &format!("pod {pod} on node {bad}: cannot update the pod: "));
    assert_has(&rollout, DENIAL);
    assert_has(&till.wait_for_status(bad, "Failed: cannot update the pod"), DENIAL);
    assert_eq!(read(&env.path(API, &format!("pods/{pod}")))["status"]["reason"], "UpdateRejected");
    watch.wait_for_log("UpdateRejected");
    assert_has(&till.doctor(), &format!("failed: the upgrade of {}/{pod} fails: cannot update the pod", env.namespace));

    drop(denial);
    till.wait_for_rollout("Complete: 2 of 2");
}

#[test]
fn rejected_deletion_is_named_and_frees_the_budget() {
    let env = TestEnv::with_nodes(2);
    let (till, bad, _) = two_nodes(&env);
    let pod = till.pod_name(bad);
    let denial = deny_to_server(&env, "DELETE", "pods", &pod);

    change_template(&till);
    assert_has(&till.wait_for_status(bad, "Failed: cannot delete the pod"), DENIAL);
    assert_has(&till.wait_for_rollout("Blocked: 1 of 2"), &format!("pod {pod} on node {bad}: cannot delete the pod"));
    assert_has(&till.doctor(), &format!("failed: the upgrade of {}/{pod} fails: cannot delete the pod", env.namespace));
    assert_has(&env.sh("holdfast rollout status till").exits(1), "Blocked: 1 of 2");
    // A retry is a dry run, so the pod does not go through `Replacing` and `Failed` again.
    assert_eq!(env.events("UpgradeBlocked").lines().count(), 1);

    drop(denial);
    till.wait_for_rollout("Complete: 2 of 2");
}

#[test]
fn pod_whose_calls_keep_failing_with_500_stops_no_other() {
    let env = TestEnv::with_nodes(2);
    let (till, bad, _) = two_nodes(&env);
    let pod = till.pod_name(bad);
    let fault = Fault::new(Effect::Reject, "DELETE", &env.path("/api/v1", &format!("pods/{pod}")));

    change_template(&till);
    till.wait_for_status(bad, "Waiting: cannot delete the pod: injected fault");
    assert_has(&till.wait_for_rollout("Progressing: 1 of 2"), &format!("pod {pod} on node {bad}"));

    drop(fault);
    till.wait_for_rollout("Complete: 2 of 2");
}

#[test]
fn denied_request_reaches_the_operator_as_403_and_a_later_suspension_is_recorded() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let (till, pod) = start_with_upgrade_available(&env, node);
    let _denial = deny_to_server(&env, "UPDATE", "pods/status", &pod);

    // On a busy machine the agent may answer before the server does.
    wait_for(|| request(&env, node, &pod, "upgrade"), |reply| reply.code != 200).is(403, DENIAL);
    till.request(&pod, "upgrade").fails_with("kube-apiserver denied Holdfast's server");

    request(&env, node, &pod, "suspend").is(200, "Suspended");
    wait_until_suspended(&env, node);
}

fn wait_until_suspended(env: &TestEnv, node: &Node) {
    wait_for_text(|| node.object()["metadata"]["annotations"]["holdfast.dev/suspended"].to_string(), &env.namespace);
}

#[test]
fn request_that_keeps_failing_with_500_does_not_keep_a_suspension_from_being_recorded() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let (_, pod) = start_with_upgrade_available(&env, node);
    let _fault = Fault::new(Effect::Reject, "PATCH", &env.path("/api/v1", &format!("pods/{pod}")));

    wait_for_text(|| request(&env, node, &pod, "upgrade").is(200, "").to_string(), "injected fault");
    request(&env, node, &pod, "suspend").is(200, "Suspended");
    wait_until_suspended(&env, node);
    env.wait_for_event("RequestRejected", "resume it first");
}

#[test]
fn inhibit_file_on_one_node_holds_up_no_later_wave_and_is_named() {
    let env = TestEnv::with_nodes(3);
    let [busy, canary, rest] = &env.nodes[..] else { unreachable!() };
    env.sh(format!("kubectl label node {busy} {canary} ring=canary")).ok();
    let waves = json!({STRATEGY: "auto", "holdfast.dev/wave-label": "ring", "holdfast.dev/waves": "canary"});
    let till = DaemonSet::start(&env, waves);
    let (pod, inhibit) = (till.pod_name(busy), busy.inhibit("not now"));

    till.set_image("box:2");
    till.wait_for_image(rest, "box:2");
    let cause = format!("node {busy} has not approved the upgrade: not now");
    assert_has(&till.wait_for_rollout("Progressing: 2 of 3"), &format!("pod {pod} on node {busy}: {cause}"));
    assert_has(&till.doctor(), &format!("warning: the upgrade of {}/{pod} waits: {cause}", env.namespace));

    drop(inhibit);
    till.wait_for_image(busy, "box:2");
}

#[test]
fn failed_pull_on_one_node_does_not_halt_the_rollout() {
    let env = TestEnv::with_nodes(2);
    let (till, bad, good) = two_nodes(&env);
    let pod = till.pod_name(bad);
    set_behaviour(bad, Behaviour::FailingPulls);
    set_behaviour(good, Behaviour::NoPodStatus);

    till.set_image("box:2");
    assert_has(&till.wait_for_rollout("no route to the registry"), "Progressing: 0 of 2");
    set_behaviour(good, Behaviour::Normal);
    assert_has(&till.wait_for_rollout("Blocked: 1 of 2"), &format!("pod {pod} on node {bad}: cannot pull"));
    assert_eq!(env.events("RolloutHalted"), "");
}

#[test]
fn tenant_with_endless_pulls_takes_neither_every_slot_nor_a_node() {
    let (env, tenant) = (TestEnv::with_nodes(1), TestEnv::with_nodes(0));
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let create_pod = |mut metadata: Value, node: Option<&str>| {
        metadata["generateName"] = "forged-".into();
        let spec =
            json!({"schedulerName": "none", "nodeName": node, "containers": [{"name": "main", "image": "slow"}]});
        create(&tenant.path("/api/v1", "pods"), &json!({"metadata": metadata, "spec": spec}))["metadata"].take()
    };
    for number in 0..20 {
        let owner = create_pod(json!({"annotations": {"holdfast.dev/upgrade-target": "{}"}}), None);
        let reference = json!({"apiVersion": "v1", "kind": "Pod", "name": owner["name"], "uid": owner["uid"]});
        let metadata = json!({"labels": {"holdfast.dev/pull": "x"}, "ownerReferences": [reference]});
        create_pod(metadata, (number == 0).then_some(&node.0));
    }

    till.set_image("box:2");
    till.wait_for_image(node, "box:2");
    call("DELETE", &tenant.path("/api/v1", "pods"), "").is(200, "");
}

fn rollout_states() -> &'static str {
    "/api/v1/namespaces/holdfast-system/configmaps"
}

#[test]
fn damaged_or_deleted_rollout_state_is_rebuilt_during_a_rollout() {
    let env = TestEnv::with_nodes(2);
    let (till, ..) = two_nodes(&env);
    let watch = BudgetWatch::start(&env);
    let path = format!("{}/{}", rollout_states(), till.rollout_state_name());

    for (image, cause) in [("box:2", "was damaged"), ("box:1", "was deleted")] {
        till.patch_spec(json!({"minReadySeconds": 3600}));
        till.set_image(image);
        till.wait_for_rollout("1 not yet verified");
        match cause {
            "was damaged" => merge_patch(&path, &json!({"data": {"ledger.json": r#"{"turns":{"ed"#}})),
            _ => call("DELETE", &path, "").is(200, ""),
        };

        till.patch_spec(json!({"minReadySeconds": 0}));
        env.wait_for_event("RolloutStateRebuilt", cause);
        till.wait_for_rollout("Complete: 2 of 2");
    }
    assert_eq!(watch.most_unavailable(), 1);
}

#[test]
fn rollout_state_that_is_rebuilt_from_the_pods_alone_keeps_the_budget() {
    let env = TestEnv::with_nodes(2);
    let [first, second] = &env.nodes[..] else { unreachable!() };
    // While the DaemonSet is not managed, the leader knows as little about it as a new leader would.
    let till = DaemonSet::start(&env, json!({}));
    till.patch_spec(json!({"minReadySeconds": 3600}));
    till.set_image("box:2");
    env.sh(format!("kubectl delete pod {}", till.pod_name(first))).ok();
    till.wait_for_image(first, "box:2");
    let name = till.rollout_state_name();
    create(rollout_states(), &json!({"metadata": {"name": name}, "data": {"ledger.json": "{"}}));

    till.annotate(&format!("{STRATEGY}=auto"));
    env.wait_for_event("RolloutStateRebuilt", &name);
    till.wait_for_status(second, "Waiting: waiting for room");
    till.patch_spec(json!({"minReadySeconds": 0}));
    till.wait_for_rollout("Complete: 2 of 2");
}

#[test]
fn rollout_state_that_cannot_be_written_is_named() {
    let env = TestEnv::with_nodes(1);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let name = till.rollout_state_name();
    let denial =
        deny_in("holdfast-system", &["CREATE", "UPDATE"], &["configmaps"], &format!("request.name == '{name}'"));

    till.set_image("box:2");
    assert_has(&till.wait_for_rollout("Blocked: the rollout cannot continue"), &name);
    assert_has(&till.doctor(), &name);

    drop(denial);
    till.wait_for_rollout("Complete: 1 of 1");
}

#[test]
fn rollout_goes_on_while_its_condition_cannot_be_written() {
    let env = TestEnv::with_nodes(1);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let denial = deny_to_server(&env, "UPDATE", "daemonsets/status", "till");

    till.set_image("box:2");
    till.wait_for_image(&env.nodes[0], "box:2");
    env.wait_for_event("ConditionRejected", DENIAL);
    assert_has(&till.doctor(), "is missing or out of date");

    drop(denial);
    till.wait_for_rollout("Complete: 1 of 1");
}
