//! The health check of `docs/argo-cd.md`, evaluated by Argo CD's own command line on real DaemonSets.

use crate::harness::simulated::{Behaviour, set_behaviour};
use crate::harness::*;

/// Returns the health's name, and its message in a second line.
fn health(daemon_set: &Value) -> String {
    let (_, from_first_example) = include_str!("../../../docs/argo-cd.md").split_once("```yaml\n").unwrap();
    let (entry, _) = from_first_example.split_once("```").unwrap();
    let config_map =
        format!("kind: ConfigMap\nmetadata: {{name: argocd-cm}}\ndata:\n  {}", entry.replace('\n', "\n  "));

    sh(r#"argocd admin settings resource-overrides health /dev/stdin --argocd-cm-path <(printf %s "$CONFIG_MAP")"#)
        .env("CONFIG_MAP", config_map)
        .stdin(daemon_set)
        .ok()
        .replace("STATUS: ", "")
}

#[test]
fn health_check_follows_a_release_that_is_paused_fails_and_is_undone() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start_pinned(&env, json!({STRATEGY: "auto", ON_FAILURE: "rollback"}));
    let health_once = |rollout: &str| {
        till.wait_for_rollout(rollout);
        health(&env.get("daemonset till"))
    };
    assert_has(&health_once("Complete: 1 of 1"), "Healthy\n");

    let mut changed = env.get("daemonset till");
    for generation in [2, 10] {
        changed["metadata"]["generation"] = generation.into();
        assert_has(&health(&changed), "Progressing\nMESSAGE: Holdfast has not seen this revision yet");
    }

    env.sh("holdfast rollout pause till").ok();
    set_behaviour(node, Behaviour::CrashingImage("lab.local/box:2"));
    till.set_image("box:2");
    assert_has(&health_once("Paused: "), "Suspended\n");

    env.sh("holdfast rollout resume till").ok();
    let failed = health_once("it has been taken back");
    assert_has(&failed, "Degraded\n");
    assert_has(&failed, "has failed: on node");

    till.set_image("box:1");
    assert_has(&health_once("Complete: 1 of 1"), "Healthy\n");
}

#[test]
fn health_check_counts_the_pods_of_a_daemon_set_that_is_not_managed() {
    let env = TestEnv::with_nodes(1);
    let mut manifest = DaemonSet::manifest(&env.nodes, json!({}));
    manifest["spec"]["updateStrategy"] = json!({"type": "RollingUpdate"});
    let till = DaemonSet::create(&env, &manifest);
    env.sh("kubectl rollout status daemonset/till --timeout 2m").ok();
    assert_has(&health(&env.get("daemonset till")), "Healthy\n");

    set_behaviour(&env.nodes[0], Behaviour::UnreadyImage("lab.local/box:2"));
    till.set_image("box:2");
    assert_has(&health(&env.get("daemonset till")), "Progressing\n");
}
