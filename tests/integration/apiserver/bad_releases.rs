//! Revisions that fail, and what an operator sees and does then.

use crate::harness::simulated::{Behaviour, set_behaviour};
use crate::harness::*;

fn set_behaviours(nodes: &[Node], behaviour: Behaviour) {
    // A restart just after a node has become ready is not taken for a crash.
    for node in nodes {
        let age = || super::rollouts::time_since_readiness_changed(&node.object());
        wait_for(age, |age| *age > timer("unready-grace") * 2);
        set_behaviour(node, behaviour);
    }
}

fn gauge(env: &TestEnv, name: &str) -> f64 {
    Server::leader()
        .scrape()
        .value(&format!(r#"holdfast_rollout_{name}{{daemonset="till",namespace="{}"}}"#, env.namespace))
}

#[test]
fn revision_that_crashes_after_the_last_node_is_reported_and_an_undo_repairs_all_pods_at_once() {
    let env = TestEnv::with_nodes(3);
    let till =
        DaemonSet::start_verified(&env, &DaemonSet::manifest(&env.nodes, json!({STRATEGY: "auto", BUDGET: "1"})));
    till.annotate("kubernetes.io/change-cause='new prices'");
    till.set_image("box:2");
    till.wait_for_rollout("Complete: 3 of 3");

    set_behaviours(&env.nodes[..1], Behaviour::RestartingImage("lab.local/box:2"));
    assert_has(&till.wait_for_rollout("1 failing"), "CompleteWhereReachable: ");
    set_behaviours(&env.nodes, Behaviour::RestartingImage("lab.local/box:2"));
    assert_has(&till.wait_for_rollout("3 failing"), "Halted: ");
    env.wait_for_event("RevisionFailed", "has crashed (exit code 3)");
    assert_has(&till.doctor(), "till is halted, because its newest revision has failed");
    assert_eq!(
        [gauge(&env, "revision_failed"), gauge(&env, "failing_nodes"), gauge(&env, "complete")],
        [1.0, 3.0, 0.0]
    );

    let history = env.sh("holdfast rollout history ds/till").ok();
    let row: Vec<_> = history.lines().nth(2).unwrap().split_whitespace().collect();
    assert_eq!([&row[..1], &row[2..]].concat(), ["2", "3", "3", "newest,failed", "lab.local/box:2", "new", "prices"]);
    assert_has(&history, "Revision 2 failed at ");

    let suspended = &env.nodes[2];
    env.sh(format!("holdfast suspend till --node {suspended} --reason $'stock\\r\\ntaking; $(id)'")).ok();
    env.sh("holdfast suspend till --all-nodes --reason $(printf %0201d 0)").fails_with("longer than 200 characters");
    let status = env.sh("holdfast status till").ok();
    let (reasons, table) = status.split_once("\n\n").unwrap();
    assert!(reasons.starts_with("till is Halted: ") && table.starts_with("DAEMONSET"), "{status}");
    for part in ["crashed with exit code 3 (Error), last at 20", "suspended by ", ": stock taking; $(id)"] {
        assert_has(reasons, part);
    }
    assert!(env.sh("holdfast status till -o wide").ok().starts_with("DAEMONSET"));

    assert_has(&env.sh("holdfast rollout pause till").ok(), "daemonset/till paused");
    let closed = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).hour();
    till.annotate(&format!("holdfast.dev/maintenance-window={:02}:00-{:02}:00", (closed + 3) % 24, (closed + 4) % 24));
    // No pod is verified, so none makes room in the budget.
    till.patch_spec(json!({"minReadySeconds": 3600}));
    env.sh("kubectl rollout undo daemonset/till").ok();
    for node in &env.nodes[..2] {
        till.wait_for_image(node, "box:1");
    }
    assert_eq!(image_of(&till.pod(suspended)), "box:2");
    assert_has(&env.sh("holdfast rollout resume daemonset till").ok(), "daemonset/till resumed");
}

#[test]
fn failed_revision_is_taken_back_everywhere_and_neither_a_returning_nor_a_new_node_gets_it() {
    let env = TestEnv::with_nodes(5);
    let [crashing @ .., healthy, away, new] = &env.nodes[..] else { unreachable!() };
    let mut manifest =
        DaemonSet::pinned_manifest(&env.nodes, json!({STRATEGY: "auto", BUDGET: "1", ON_FAILURE: "rollback"}));
    manifest["spec"]["template"]["spec"]["nodeSelector"] = json!({"ring": "shops"});
    let join = |node: &Node| env.sh(format!("kubectl label node {node} ring=shops")).ok();
    let till = DaemonSet::create(&env, &manifest);
    for node in &env.nodes[..4] {
        join(node);
        till.wait_for_image(node, "box:1");
    }
    wait_for(|| till.history(), |history| history[0]["verified"] == true);
    let kept = till.pod_name(away);
    away.go_offline();
    till.set_image("box:2");
    till.wait_for_rollout("CompleteWhereReachable: 3 of 4");
    env.sh(format!("holdfast upgrade till --node {away}")).ok();
    let spec = env.get("daemonset till")["spec"].take();

    set_behaviours(crashing, Behaviour::CrashingImage("lab.local/box:2"));
    assert_has(&till.wait_for_rollout("it has been taken back"), "Halted: 0 of 4");
    for node in crashing.iter().chain([healthy]) {
        till.wait_for_image(node, "box:1");
    }
    assert_eq!(env.wait_for_event("RollbackStarted", "because the revision has failed").lines().count(), 3);

    away.reconnect();
    away.wait_until_ready();
    join(new);
    till.wait_for_image(new, "box:1");
    till.wait_for_status(away, "has failed");
    env.wait_for_event("UpgradeLapsed", "has failed");
    till.assert_not_deleted(&kept);
    assert_eq!(env.get("daemonset till")["spec"], spec);

    // An explicit request tries it again, and a node on which it works keeps it.
    assert_has(&env.sh(format!("holdfast upgrade till --node {healthy} --dry-run")).ok(), "which has failed");
    env.sh(format!("holdfast upgrade till --node {healthy} --wait --timeout 2m")).ok();
    till.wait_for_rollout("Halted: 1 of 5");
    till.set_image("box:3");
    till.wait_for_rollout("Complete: 5 of 5");
    assert_eq!(env.events("RollbackStarted").lines().count(), 3);
}

#[test]
fn pod_that_is_not_ready_by_the_progress_deadline_fails_its_revision() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let annotations = json!({STRATEGY: "ota", ON_FAILURE: "Rollback", "holdfast.dev/progress-deadline": "3s"});
    let till = DaemonSet::start_pinned(&env, annotations);
    env.sh("kubectl annotate --overwrite daemonset till holdfast.dev/progress-deadline=soon")
        .fails_with("is not a duration");
    set_behaviour(node, Behaviour::UnreadyImage("lab.local/box:2"));
    till.set_image("box:2");

    assert_has(&env.sh(format!("holdfast upgrade till --node {node} --wait --timeout 2m")).exits(1), "rolled back");
    assert_has(&till.wait_for_rollout("it has been taken back"), "is not ready after 3s");
    till.wait_for_image(node, "box:1");
}

#[test]
fn nodes_are_selected_by_site_label_name_and_state() {
    let env = TestEnv::with_nodes(2);
    let [away, online] = &env.nodes[..] else { unreachable!() };
    env.afterwards(format!("kubectl label node {away} holdfast.dev/site-"));
    env.sh(format!("kubectl label node {away} holdfast.dev/site=$NS; kubectl label node {away} {online} ring=$NS"))
        .ok();
    away.go_offline();
    away.wait_for_session(false);
    let names = |flags: &str| {
        items(&env.sh(format!("holdfast nodes {flags} -o json")).json()).iter().map(name).collect::<Vec<_>>()
    };

    assert_eq!(names("-l ring=$NS"), [away.0.as_str(), &online.0]);
    for flags in ["-l ring=$NS --offline", "--site $NS", &format!("--node {}", away.0.to_uppercase())] {
        assert_eq!(names(flags), [away.0.as_str()], "{flags}");
    }
    assert_has(&env.sh("holdfast nodes --offline").ok(), &env.namespace);
    assert_has(&env.sh(format!("holdfast nodes --offline --node {online}")).exits(0), "None of the selected");
    env.sh("holdfast nodes --node nowhere").fails_with("there is no edge node nowhere");
    env.sh("holdfast nodes -l 'ring in ('").fails_with("unable to parse requirement");
}
