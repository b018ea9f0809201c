//! The kubelet port override (`--port-record`), for a kube-apiserver with no egress selector.

use std::collections::BTreeMap;

use super::fixture::{self, start_pod, with_tunnel};
use super::routing::create_node;
use crate::harness::*;

/// The port that kube-apiserver dials for the node's kubelet.
fn port(node: &str) -> String {
    Node(node.into()).object()["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64().unwrap().to_string()
}

/// The replica that has claimed each tunnel port.
fn claims() -> BTreeMap<String, String> {
    let data = || find("/api/v1/namespaces/holdfast-system/configmaps/holdfast-tunnel-ports")?.get("data").cloned();
    serde_json::from_value(wait_for_some(data)).unwrap()
}

/// Waits until the Node has the port of the replica that its agent is connected to.
#[track_caller]
fn wait_for_override(node: &Node) {
    let observe = || (claims().remove(&port(&node.0)), node.session()["replica"].take());
    wait_for(observe, |(claimant, connected)| claimant.as_ref().is_some_and(|claimant| connected == claimant));
}

#[test]
fn overridden_port_reaches_the_kubelet_survives_its_updates_and_is_restored() {
    let env = with_tunnel(TestEnv::exclusive);
    let node = &env.nodes[0];
    let _restore =
        Cleanup(format!("lab apiserver {}; lab restart-clients; {}", fixture::egress_flag(), fixture::install()));
    sh("lab apiserver; lab restart-clients; holdfast install --port-record").ok();
    let mut gateway = sh("exec holdfast gateway --kubeconfig holdfast-gateway.kubeconfig --port-record").spawn();
    let first = wait_for(claims, |claims| claims.len() == 3);
    assert_eq!(first.keys().collect::<Vec<_>>(), ["10351", "10352", "10353"]);
    env.nodes.iter().for_each(wait_for_override);
    start_pod(&env, node);
    assert_eq!(env.sh(format!("kubectl exec {node} -- echo through")).ok(), "through");
    let table = sh("nft list table inet holdfast").ok();
    assert!(table.contains(&node.ip()) && !table.contains(&Node::worker().ip()), "{table}");
    assert_eq!(port("worker-1"), "10250");

    let watch = sh(format!("kubectl get node {node} --watch -o jsonpath='{{.status.daemonEndpoints}}'")).spawn();
    let patched_reviews = |server: &Server| {
        server.scrape().find(r#"holdfast_admission_reviews_total{verdict="patched",webhook="nodes"}"#)
    };
    let overridden_updates = || Server::all().iter().filter_map(patched_reviews).sum::<f64>();
    let so_far = overridden_updates();
    wait_for(overridden_updates, |now| *now >= so_far + 9.0);
    assert!(watch.log().contains("1035") && !watch.log().contains("10250"), "{}", watch.log());

    let early = start_agent(&env, &flags_as_node("latecomer"));
    early.wait_for_log("there is no Node latecomer");
    let remove = create_node("latecomer", &[]);
    wait_for_text(|| port("latecomer"), "1035");
    drop((early, remove));

    let dead = node.connected_server();
    let pid = dead.pid();
    sh(format!("kill -STOP {pid}; kubectl -n holdfast-system delete pod {} --force; kill -9 {pid}", dead.name)).ok();
    env.sh(format!("kubectl logs {node}")).wait_for_output("started");
    wait_for(claims, |claims| claims.len() == 3 && claims.values().all(|replica| *replica != dead.name));
    wait_for_override(node);

    gateway.terminate();
    assert_eq!(sh("nft list tables").ok(), "");
    node.disconnect();
    sh("holdfast uninstall --yes").ok();
    assert_eq!(port(&node.0), "10250");
    assert!(!env.get("nodes").to_string().contains("holdfast.dev/"));
    node.reconnect();
}

#[test]
fn shipped_gateway_pod_can_maintain_the_nftables_table() {
    let _env = with_tunnel(TestEnv::exclusive);
    fixture::run_gateway_pod(r"s|add: \[\]|add: [NET_ADMIN]|; s|- gateway$|&\n        - --port-record|");
    Node::worker().sh("nft list table inet holdfast").wait_for_output("10.77.0.11");

    fixture::run_gateway_pod("");
    wait_for(
        || Node::worker().sh("nft list tables").ok(),
        |tables| tables.lines().all(|line| line != "table inet holdfast"),
    );
    fixture::scrape_gateway();
}
