//! The `auto` strategy: budgets, nodes that go offline, waves and windows.

use std::time::Duration;

use crate::harness::policy::deny;
use crate::harness::simulated::{Behaviour, set_behaviour};
use crate::harness::*;

#[test]
fn revision_that_kills_the_network_stops_at_the_first_batch() {
    let env = TestEnv::with_nodes(2);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto", BUDGET: "1"}));
    till.patch_spec(json!({"minReadySeconds": 4}));
    till.set_image("box:2");
    let (first, second) = till.wait_for_first_upgrade();
    let spared = till.wait_for_image(second, "box:1");
    till.wait_for_image(first, "box:2");
    first.disconnect();
    till.wait_for_rollout(&format!("halted: on node {first}, it went offline before its new pod was verified"));
    till.assert_not_deleted(&spared);
    first.reconnect();
    till.wait_for_image(second, "box:2");
}

#[test]
fn new_connection_of_the_agent_spares_a_pod_only_the_last_heartbeat() {
    let env = TestEnv::with_nodes(3);
    let [healthy, firewalled, silent] = &env.nodes[..] else { unreachable!() };
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto", BUDGET: "3"}));
    till.patch_spec(json!({"minReadySeconds": 6}));

    let rule =
        "table ip new { chain out { type filter hook output priority 0; tcp dport 8132 tcp flags syn reject; }; }";
    firewalled.sh(&format!("nft '{rule}'")).ok();
    let _firewall = Cleanup(format!("nsenter --net=/run/netns/lab-{firewalled} nft delete table ip new"));
    env.nodes.iter().for_each(|node| set_behaviour(node, Behaviour::LeaseStuckAt(jiff::Timestamp::now())));
    till.set_image("box:2");

    // The first two send a heartbeat once their pods have been ready for the minimum, and none after that.
    let pods = [healthy, firewalled, silent].map(|node| env.pod(&till.wait_for_image(node, "box:2")));
    for (node, pod) in [healthy, firewalled].into_iter().zip(&pods) {
        wait_until(|| time_since_readiness_changed(pod) > Duration::from_secs(2));
        let ready_at: jiff::Timestamp = text(&condition(pod, "Ready").unwrap()["lastTransitionTime"]).parse().unwrap();
        set_behaviour(node, Behaviour::LeaseStuckAt(ready_at + Duration::from_secs(2)));
    }
    env.wait_for_event("UpgradeProven", &format!("on node {healthy}"));
    wait_until(|| pods.iter().all(|pod| time_since_readiness_changed(pod) > Duration::from_secs(11)));
    assert_eq!(env.events("UpgradeProven").matches("on node").count(), 1);

    for node in [firewalled, silent] {
        set_behaviour(node, Behaviour::Normal);
        env.wait_for_event("UpgradeProven", &format!("on node {node}"));
    }
}

/// Long enough for a pod that is not ready to count as broken, and for the controller to act on that.
fn past_the_grace_period() -> Duration {
    timer("unready-grace") + 2 * timer("waiting-reconcile")
}

pub(super) fn time_since_readiness_changed(object: &Value) -> Duration {
    let Some(ready) = condition(object, "Ready") else { return Duration::ZERO };
    jiff::Timestamp::now().duration_since(text(&ready["lastTransitionTime"]).parse().unwrap()).unsigned_abs()
}

#[test]
fn healthy_pod_that_an_outage_left_not_ready_waits_for_the_budget() {
    let env = TestEnv::with_nodes(2);
    let [first, away] = &env.nodes[..] else { unreachable!() };
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto", BUDGET: "1"}));
    till.patch_spec(json!({"minReadySeconds": 3600}));
    let kept = till.pod_name(away);
    set_behaviour(away, Behaviour::NoPodStatus);
    away.go_offline();
    // The same image, since that kubelet could not report a pull.
    till.patch_pod_spec(json!({"terminationGracePeriodSeconds": 2}));
    env.wait_for_event("UpgradeStarted", &format!("on node {first}"));
    away.reconnect();
    away.wait_until_ready();
    wait_for(|| time_since_readiness_changed(&away.object()), |age| *age > past_the_grace_period());
    till.assert_not_deleted(&kept);
    assert!(!is_ready(&till.pod(away)));
    till.wait_for_status(away, "Waiting: waiting for room");
}

#[test]
fn node_whose_new_pod_never_comes_holds_the_budget_until_it_is_no_longer_selected() {
    let env = TestEnv::with_nodes(2);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto", BUDGET: "1", "holdfast.dev/paused": "true"}));
    till.patch_pod_spec(json!({"terminationGracePeriodSeconds": 2}));
    till.wait_for_rollout("Paused");
    // Kubernetes' DaemonSet controller then seems to be down.
    let by_controller = "request.userInfo.username == 'system:serviceaccount:kube-system:daemon-set-controller'";
    let _muted = deny(&env, &["CREATE", "UPDATE"], &["pods", "daemonsets/status"], by_controller);

    till.annotate("holdfast.dev/paused-");
    let (first, second) = till.wait_for_first_upgrade();
    let spared = till.wait_for_image(second, "box:1");
    // Nothing marks the moment at which a controller that had lost count would delete the second pod.
    std::thread::sleep(past_the_grace_period() + timer("replacement-overdue"));
    till.assert_not_deleted(&spared);

    let _untaint = Cleanup(format!("kubectl taint node {first} retired-"));
    env.sh(format!("kubectl taint node {first} retired:NoSchedule")).ok();
    env.wait_for_event("UpgradeStarted", &format!("deleted pod {spared}"));
}

#[test]
fn canary_goes_first_and_the_rest_wait_for_its_soak_the_pause_and_their_window() {
    let env = TestEnv::with_nodes(2);
    let [rest, canary] = &env.nodes[..] else { unreachable!() };
    let hour = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).hour();
    let window = format!("{:02}:00-{:02}:00", hour, (hour + 2) % 24);
    env.sh(format!(
        "kubectl label node {canary} ring=canary; kubectl annotate node {rest} holdfast.dev/time-zone=Asia/Tokyo"
    ))
    .ok();
    let annotations = json!({
        STRATEGY: "auto", BUDGET: "100%", "holdfast.dev/paused": "true", "holdfast.dev/maintenance-window": window,
        "holdfast.dev/wave-label": "ring", "holdfast.dev/waves": "canary", "holdfast.dev/wave-soak": "1h",
    });
    let till = DaemonSet::start(&env, annotations);
    let pods = [rest, canary].map(|node| till.pod_name(node));
    till.set_image("box:2");
    till.wait_for_rollout("Paused");
    till.assert_not_deleted(&pods[1]);

    till.annotate("holdfast.dev/paused-");
    till.wait_for_image(canary, "box:2");
    till.wait_for_rollout("wave \"canary\" soaks until");
    till.annotate("holdfast.dev/wave-soak=1s");
    till.wait_for_status(rest, "waiting for a maintenance window, in Asia/Tokyo time");
    till.assert_not_deleted(&pods[0]);
    env.sh(format!("kubectl annotate node {rest} holdfast.dev/time-zone-")).ok();
    till.wait_for_image(rest, "box:2");
}

#[test]
fn quota_that_denies_the_pull_shows_waiting() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    env.sh("kubectl create quota one --hard pods=1").ok();
    wait_for(|| env.get("quota one"), |quota| quota["status"]["used"]["pods"] == "1");
    till.set_image("box:2");
    assert_has(&till.wait_for_status(node, "exceeded quota"), "Waiting: ");
    env.sh("kubectl delete quota one").ok();
    till.wait_for_image(node, "box:2");
}
