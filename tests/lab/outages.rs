//! Servers that are down, killed or restarted, and agents that are broken.

use crate::admission::{node_ports, web};
use crate::harness::*;

#[test]
fn with_every_replica_lost_only_risky_writes_fail_and_a_waiting_request_survives() {
    let scene = Scene::alone();
    let (set, node) = (Set::start_on(&scene, &scene.nodes[..1], json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let _reinstall = scene.reinstall_afterwards();
    let ports = node_ports(&scene.sh("kubectl create -o json -f -").stdin(web("a")).json());
    node.go_offline();
    set.release("box:2");
    assert_has(&scene.sh("holdfast upgrade till --all-nodes").ok(), &format!("Waiting, node {node} is offline"));
    sh("kubectl -n holdfast-system scale deployment holdfast-server --replicas 0").ok();
    sh("kubectl -n holdfast-system wait pod -l app.kubernetes.io/component=server --for delete --timeout 1m").ok();

    let refusal = "failed calling webhook";
    scene.sh("kubectl replace -f -").stdin(web("renamed")).fails_with(refusal);
    scene.sh(format!("kubectl annotate daemonset till {BUDGET}=2")).fails_with(refusal);
    scene
        .sh(r#"kubectl patch daemonset till -p '{"spec":{"updateStrategy":{"type":"RollingUpdate"}}}'"#)
        .fails_with(refusal);
    assert_eq!(node_ports(&scene.sh("kubectl replace -o json -f -").stdin(web("a")).json()), ports);
    scene
        .sh("kubectl label service web a=b; kubectl set image daemonset/till main=lab.local/box:3 --dry-run=server")
        .ok();
    scene
        .sh("kubectl create --dry-run=server -n default -f -")
        .stdin(Set::manifest(&[], json!({"apps.openyurt.io/upgrade-stratgy": "ota"})))
        .ok();
    sh("kubectl -n kube-system create --dry-run=server -f -").stdin(Set::manifest(&[], json!({STRATEGY: "ota"}))).ok();
    sh("kubectl -n kube-system create -f -").stdin(web("a")).ok();
    sh("kubectl -n kube-system replace -f -; kubectl -n kube-system delete service web").stdin(web("renamed")).ok();
    scene.sh("kubectl replace --force -f -").stdin(web("a")).ok();
    scene.sh("holdfast status").fails_with("servers do not answer");
    assert_has(&sh("holdfast doctor").exits(1), "Cure: get the servers running");

    sh("kubectl -n holdfast-system scale deployment holdfast-server --replicas 2").ok();
    set.until_shows(node, "Waiting");
    node.heal();
    set.until_runs(node, "box:2");
}

#[test]
fn budget_holds_through_two_quick_releases_and_the_leaders_death() {
    let scene = Scene::alone();
    let set = Set::start_on(&scene, &scene.nodes[..3], json!({STRATEGY: "auto", BUDGET: "1"}));
    let (watch, leader) = (BudgetWatch::start(&scene), Server::leader().pid());
    set.release("box:2");
    until_has(|| scene.events("UpgradeStarted"), "deleted pod");
    set.release("box:3");
    sh(format!("kill -9 {leader}")).ok();
    set.until_rollout("Complete: 3 of 3");
    assert_eq!(watch.most_unavailable(), 1);
    Server::all();
}

#[test]
fn broken_release_of_the_agent_stops_at_one_node_and_an_undo_repairs_it() {
    let scene = Scene::alone();
    let agents = || scene.nodes.iter().map(|node| name(&node.agent())).collect::<Vec<_>>();
    let system = |line: &str| sh(format!("{line} -n holdfast-system"));
    system("holdfast rollout status holdfast-agent --all-nodes --timeout 2m").ok();
    let before = agents();
    system("kubectl set image daemonset/holdfast-agent agent=lab.local/box:3").ok();
    let undo = Undo("kubectl -n holdfast-system rollout undo daemonset/holdfast-agent".into());
    let halt = system("holdfast rollout status holdfast-agent --timeout 2m").exits(1);
    let hit = scene.nodes.iter().position(|node| halt.contains(&format!("on node {node}"))).expect(&halt);
    drop(undo);
    system("holdfast rollout status holdfast-agent --all-nodes --timeout 2m").ok();
    assert!(is_ready(&scene.nodes[hit].agent()));
    let after = agents();
    assert_eq!((0..after.len()).filter(|node| after[*node] != before[*node]).collect::<Vec<_>>(), [hit]);
}
