//! Rollouts that could do harm: a bad revision that would spread, a pod that could not come back, and pull pods in
//! every state of a node or a namespace that admits the DaemonSet's own pod.

use super::rollout_faults::change_template;
use super::rollouts::time_since_readiness_changed;
use crate::harness::policy::deny;
use crate::harness::simulated::{Behaviour, set_behaviour};
use crate::harness::*;

#[test]
fn unready_pods_wait_for_one_verified_batch_and_then_bypass_the_budget() {
    let env = TestEnv::with_nodes(3);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto", BUDGET: "1"}));
    for node in &env.nodes {
        set_behaviour(node, Behaviour::UnreadyImage("lab.local/box"));
    }
    for node in &env.nodes {
        // Until then the pod may only be starting, or its node only just back.
        let has_lasted = |object: &Value| time_since_readiness_changed(object) > timer("unready-grace");
        wait_until(|| !is_ready(&till.pod(node)) && has_lasted(&till.pod(node)) && has_lasted(&node.object()));
    }
    let old_pods: Vec<_> = env.nodes.iter().map(|node| till.pod_name(node)).collect();

    change_template(&till);
    till.wait_for_rollout("not yet verified");
    assert_eq!(env.wait_for_event("UpgradeStarted", "deleted pod").lines().count(), 1);
    for (node, pod) in env.nodes.iter().zip(&old_pods).skip(1) {
        till.wait_for_status(node, "Waiting: waiting for room");
        till.assert_not_deleted(pod);
    }

    set_behaviour(&env.nodes[0], Behaviour::Normal);
    till.wait_for_rollout("2 not yet verified");
}

#[test]
fn halted_revision_does_not_spread_when_its_node_is_deleted_and_created_again() {
    let env = TestEnv::with_nodes(2);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto", BUDGET: "1"}));
    env.nodes.iter().for_each(|node| set_behaviour(node, Behaviour::CrashingImage("lab.local/box:2")));
    till.set_image("box:2");
    let (first, second) = till.wait_for_first_upgrade();
    till.wait_for_rollout("has crashed");
    let (crashed, spared) = (till.pod_name(first), till.pod_name(second));

    let mut node = first.object();
    node["metadata"] = json!({"name": first.0, "labels": node["metadata"]["labels"]});
    std::fs::write(env.directory.join("node.json"), node.to_string()).unwrap();
    let create_again = Cleanup(format!("kubectl create -f {}/node.json", env.directory.display()));
    // Kubernetes would remove the pod too, within a minute.
    env.sh(format!("kubectl delete node {first}")).ok();
    wait_for(|| till.wait_for_rollout("Halted"), |rollout| rollout.contains("1 failing"));
    env.sh(format!("kubectl delete pod {crashed} --force --ignore-not-found")).ok();

    drop(create_again);
    let successor = till.pod_name(first);
    till.wait_for_rollout(&format!("has failed: on node {first}, its pod {successor} has crashed"));
    till.assert_not_deleted(&spared);
}

#[test]
fn pod_on_a_node_that_was_tainted_later_is_kept_and_the_others_go_on() {
    let env = TestEnv::with_nodes(2);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto", BUDGET: "1"}));
    let (node, pod) = (&env.nodes[0], till.pod_name(&env.nodes[0]));
    env.sh(format!("kubectl taint node {node} retired:NoSchedule")).ok();
    let untaint = Cleanup(format!("kubectl taint node {node} retired-"));

    till.set_image("box:2");
    let cause = format!("the DaemonSet does not tolerate the taint retired:NoSchedule of node {node}");
    assert_has(&till.wait_for_status(node, &cause), "Waiting: ");
    assert_has(&till.wait_for_rollout("Blocked: 1 of 2"), &cause);
    assert_has(&till.doctor(), &format!("{pod} waits: no new pod could take its place: {cause}"));
    till.assert_not_deleted(&pod);

    drop(untaint);
    till.wait_for_rollout("Complete: 2 of 2");
}

fn create_quota(env: &TestEnv, hard: &str) {
    env.sh(format!("kubectl create quota test --hard {hard}")).ok();
    wait_for(|| env.get("quota test"), |quota| quota["status"]["used"].is_object());
}

fn set_cpu(till: &DaemonSet, cpu: &str) {
    till.patch_pod_spec(json!({"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}));
}

#[test]
fn pod_is_kept_while_its_replacement_would_be_rejected_or_have_no_room() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let pod = till.pod_name(node);
    let waits_for = |cause: &str| {
        assert_has(&till.wait_for_status(node, cause), "Waiting: no new pod could take its place: ");
        assert_has(&till.wait_for_rollout(cause), "Blocked: 0 of 1");
        till.assert_not_deleted(&pod);
    };

    // Each change removes the previous cause, and adds another.
    env.sh("kubectl label namespace $NS pod-security.kubernetes.io/enforce=baseline").ok();
    till.patch_pod_spec(json!({"hostPID": true}));
    waits_for("violates PodSecurity");
    till.patch_pod_spec(json!({"hostPID": null, "serviceAccountName": "missing"}));
    waits_for(r#"serviceaccount "missing" not found"#);
    till.patch_pod_spec(json!({"serviceAccountName": "default", "priorityClassName": "missing"}));
    waits_for("no PriorityClass");
    set_cpu(&till, "5");
    till.patch_pod_spec(json!({"priorityClassName": null}));
    waits_for(&format!("node {node} has too little cpu"));
    create_quota(&env, "requests.cpu=1");
    set_cpu(&till, "2");
    waits_for("exceeded quota");

    set_cpu(&till, "1");
    till.wait_for_rollout("Complete: 1 of 1");
    // The quota is full now, but the old pod makes room for the new one.
    wait_for(|| env.get("quota test"), |quota| quota["status"]["used"]["requests.cpu"] == "1");
    change_template(&till);
    till.wait_for_rollout("Complete: 1 of 1");
}

#[test]
fn pod_in_a_terminating_namespace_is_kept() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    let pod = till.pod_name(node);
    change_template(&till);
    till.wait_for_status(node, "Available");

    // This keeps the namespace's contents, as a slow deletion would.
    let by_cleanup = "request.userInfo.username.endsWith(':namespace-controller')";
    let _slow = deny(&env, &["DELETE"], &["pods", "daemonsets", "controllerrevisions"], by_cleanup);
    env.sh("kubectl delete namespace $NS --wait=false").ok();
    env.sh("kubectl create configmap probe --dry-run=server").wait_for_failure("being terminated");

    till.request(&pod, "upgrade").ok();
    till.wait_for_status(node, "because it is being terminated");
    till.assert_not_deleted(&pod);
}

/// Sets a condition of the node, for which Kubernetes taints it, until the result is dropped.
fn put_under(node: &Node, condition: &str, taint: &str) -> Cleanup {
    let set = |status: &str| {
        let patch = json!({"status": {"conditions": [{"type": condition, "status": status}]}});
        format!("kubectl patch node {node} --subresource=status -p '{patch}'")
    };
    sh(set("True")).ok();
    let relief = Cleanup(set("False"));
    wait_for_text(|| node.object()["spec"].to_string(), taint);
    relief
}

/// Starts a pull that does not end, and returns its pod.
fn start_endless_pull(env: &TestEnv, till: &DaemonSet) -> Value {
    set_behaviour(&env.nodes[0], Behaviour::NoPodStatus);
    till.set_image("box:2");
    wait_for_some(|| list(&env.path("/api/v1", "pods?labelSelector=holdfast.dev/pull")).pop())
}

#[test]
fn under_disk_pressure_only_a_critical_pod_is_upgraded_and_its_pull_evicts_nothing() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let pod = till.pod_name(node);
    let _pressure = put_under(node, "DiskPressure", "disk-pressure");
    set_behaviour(node, Behaviour::NoPodStatus);
    till.set_image("box:2");
    till.wait_for_status(node, "starts no new pod while it has the taint node.kubernetes.io/disk-pressure");
    till.assert_not_deleted(&pod);

    let set_slots = |pods: &str| {
        let patch = json!({"status": {"allocatable": {"pods": pods}}});
        format!("kubectl patch node {node} --subresource=status -p '{patch}'")
    };
    sh(set_slots("2")).ok();
    let make_room = Cleanup(set_slots("110"));
    till.patch_pod_spec(json!({"priorityClassName": "system-node-critical"}));
    till.wait_for_status(node, &format!("cannot start the pod that pulls the images: node {node} is full"));

    drop(make_room);
    assert_eq!(start_endless_pull(&env, &till)["spec"]["priorityClassName"], "system-node-critical");
    set_behaviour(node, Behaviour::Normal);
    till.wait_for_image(node, "box:2");
}

#[test]
fn drain_evicts_a_pull_pod_and_the_upgrade_goes_on_on_the_cordoned_node() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    let pull_pod = name(&start_endless_pull(&env, &till));

    let _uncordon = Cleanup(format!("kubectl uncordon {node}"));
    let drained = env.sh(format!("kubectl drain {node} --pod-selector holdfast.dev/pull --timeout 1m")).exits(0);
    assert_has(&drained, &format!("{pull_pod} evicted"));

    set_behaviour(node, Behaviour::Normal);
    till.wait_for_image(node, "box:2");
}

#[test]
fn pull_pod_is_admitted_wherever_the_daemon_sets_own_pod_is() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    env.sh("kubectl label namespace $NS pod-security.kubernetes.io/enforce=restricted").ok();
    let mut manifest = DaemonSet::manifest(&env.nodes, json!({STRATEGY: "auto"}));
    let resources = json!({"cpu": "500m", "memory": "64Mi"});
    manifest["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({"limits": resources});
    let till = DaemonSet::create(&env, &manifest);
    till.wait_for_image(node, "box:1");
    let mut images = ["box:2", "box:1"].into_iter().cycle();
    let mut upgrade = || {
        let image = images.next().unwrap();
        till.set_image(image);
        till.wait_for_image(node, image);
    };
    let limit = |limits: Value| {
        let spec = json!({"limits": [limits]});
        env.apply(&json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "test"}, "spec": spec}));
    };

    // A quota that the DaemonSet's pod fills, and defaults that would exceed it.
    create_quota(&env, "requests.cpu=500m,limits.memory=64Mi");
    limit(json!({"type": "Container", "default": {"cpu": "2", "memory": "1Gi"}}));
    upgrade();
    env.sh("kubectl delete quota test").ok();

    limit(json!({"type": "Container", "maxLimitRequestRatio": {"cpu": "2"}}));
    upgrade();

    // A minimum for the whole pod, and rules on tolerations and users.
    limit(json!({"type": "Pod", "min": resources}));
    let is_unusual = "object.spec.tolerations.exists(t, !has(t.key)) || object.spec.securityContext.runAsUser != 1000";
    let _rules = deny(&env, &["CREATE"], &["pods"], is_unusual);
    let _pressure = put_under(node, "MemoryPressure", "memory-pressure");
    upgrade();
}
