//! Replicas, agents and links that fail.

use super::rig::{self, keep_calling, ping, start_pod, until_reached};
use crate::harness::*;
use crate::trust::agent_on;

const SYSTEM: &str = "kubectl -n holdfast-system";

fn holders(scene: &Scene) -> Vec<String> {
    let mut holders: Vec<_> = scene.nodes.iter().map(|node| text(&node.session()["replica"])).collect();
    holders.sort();
    holders.dedup();
    holders
}

#[test]
fn frozen_agents_replacement_takes_over_and_outlasts_the_old_session() {
    let scene = rig::scene(Some(1));
    let (node, frozen) = (&scene.nodes[0], scene.nodes[0].agent_pid());
    let ended = || {
        Server::all()
            .iter()
            .map(|server| server.log().matches(&format!(r#""agent disconnected","node":"{node}""#)).count())
            .sum::<usize>()
    };
    let earlier = ended();
    sh(format!("kill -STOP {frozen}")).ok();
    let _thaw = Undo(format!("kill -CONT {frozen} || true"));
    let replacement = agent_on(
        &scene,
        &node.0,
        &format!("--port 0 --kubelet-certificate $PKI/{node}.crt --kubelet-certificate $PKI/{node}.key"),
    );
    until_has(|| replacement.log(), "\"connected\"");
    // Not through a connection that kube-apiserver has kept to the frozen one.
    super::wire::connect(&rig::socket(), &format!("{node}:10250")).unwrap();
    until(ended, |count| *count > earlier);
    until_reached(node);
    assert_eq!(node.session()["connected"], true);
}

#[test]
fn dead_link_is_noticed_at_both_ends_and_calls_then_fail_with_the_nodes_name() {
    let scene = rig::scene(Some(1));
    let node = &scene.nodes[0];
    start_pod(&scene, node);
    let before = rig::silences(node);
    node.cut();
    until(|| rig::silences(node), |now| now[0] > before[0] && now[1] > before[1]);
    until_has(
        || scene.sh(format!("kubectl logs {node}")).run().err,
        &format!("node {node} is offline: its agent has not been connected since"),
    );
    until(|| node.session(), |session| session["connected"] == false);
    node.heal();
    until_reached(node);
}

#[test]
fn logs_work_again_after_the_holders_death() {
    let scene = rig::scene(None);
    let node = &scene.nodes[0];
    start_pod(&scene, node);
    let holder = node.holder().pid();
    sh(format!("kill -9 {holder}")).ok();
    until(|| scene.sh(format!("kubectl logs {node}")).run(), |output| output.out == "started");
}

#[test]
fn restart_and_a_new_ca_fail_no_call_and_agents_spread_over_the_new_replicas() {
    let scene = rig::scene(None);
    let (agents, load) = (scene.nodes.iter().map(Node::agent_pid).collect::<Vec<_>>(), keep_calling(&scene));
    let ca = || sh(format!("{SYSTEM} get configmap holdfast-connection -o json")).json()["data"]["ca.crt"].clone();
    let first = ca();
    sh(format!("{SYSTEM} delete secret holdfast-ca")).ok();
    until(ca, |now| *now != first);
    sh(format!(
        "{SYSTEM} rollout restart deployment/holdfast-server; {SYSTEM} rollout status deployment/holdfast-server"
    ))
    .ok();
    let mut servers: Vec<_> = Server::all().into_iter().map(|server| server.name).collect();
    servers.sort();
    until(|| holders(&scene), |holders| *holders == servers);
    load.assert_no_call_failed();
    assert_eq!(scene.nodes.iter().map(Node::agent_pid).collect::<Vec<_>>(), agents);
}

#[test]
fn cloud_is_reached_with_every_server_down_and_a_stream_survives_its_agents_move() {
    let scene = rig::scene(None);
    let _reinstall = Undo(rig::install());
    start_pod(&scene, &rig::worker());
    sh(format!("{SYSTEM} scale deployment holdfast-server --replicas 0")).ok();
    until_has(|| ping(&scene.nodes[0]).run().err, "connected to no Holdfast server");
    assert_eq!(scene.sh("kubectl exec worker-1 -- echo direct").ok(), "direct");

    sh("holdfast install --replicas 1").ok();
    let follows = scene.nodes.iter().map(|node| {
        start_pod(&scene, node);
        let follow = scene.sh(format!("kubectl logs -f {node}")).spawn();
        until_has(|| follow.log(), "started");
        follow
    });
    let follows: Vec<_> = follows.collect();
    sh(format!("{SYSTEM} scale deployment holdfast-server --replicas 3")).ok();
    until(|| holders(&scene), |holders| holders.len() == 3 && !holders[0].is_empty());
    for (node, follow) in scene.nodes.iter().zip(follows) {
        scene.sh(format!("kubectl exec {node} -- sh -c 'echo moved >>/tmp/say'")).ok();
        until_has(|| follow.log(), "moved");
    }
}
