//! A kube-apiserver with no egress selector.

use super::rig::{self, start_pod};
use super::routing::{as_node, create_node};
use crate::harness::*;
use crate::trust::agent;

fn port(node: &str) -> String {
    sh(format!("kubectl get node {node} -o jsonpath={{.status.daemonEndpoints.kubeletEndpoint.Port}}")).run().out
}

fn claims() -> Vec<(String, String)> {
    let table = sh("kubectl -n holdfast-system get configmap holdfast-tunnel-ports -o jsonpath={.data}").run().out;
    serde_json::from_str::<std::collections::BTreeMap<_, _>>(&table).unwrap_or_default().into_iter().collect()
}

#[track_caller]
fn until_recorded(node: &Node) {
    until(
        || ((port(&node.0), text(&node.session()["replica"])), claims()),
        |(recorded, claims)| claims.contains(recorded),
    );
}

#[test]
fn recorded_port_reaches_the_kubelet_holds_against_it_and_is_given_back() {
    let scene = rig::scene(None);
    let node = &scene.nodes[0];
    let _restore = Undo(format!("lab apiserver {}; {}", rig::egress_flag(), rig::install()));
    sh("lab apiserver; holdfast install --port-record").ok();
    let mut gateway = sh("exec holdfast gateway --kubeconfig holdfast-gateway.kubeconfig --port-record").spawn();
    let first = until(claims, |claims| claims.len() == 3);
    assert_eq!(first.iter().map(|(port, _)| port.as_str()).collect::<Vec<_>>(), ["10351", "10352", "10353"]);
    scene.nodes.iter().for_each(until_recorded);
    start_pod(&scene, node);
    assert_eq!(scene.sh(format!("kubectl exec {node} -- echo through")).ok(), "through");
    let table = sh("nft list table inet holdfast").ok();
    assert!(table.contains(&node.ip()) && !table.contains(&rig::worker().ip()), "{table}");
    assert_eq!(port("worker-1"), "10250");

    let watch = sh(format!("kubectl get node {node} --watch -o jsonpath='{{.status.daemonEndpoints}}'")).spawn();
    let held = || {
        Server::all()
            .iter()
            .map(|server| {
                metric(&server.metrics(), r#"holdfast_admission_reviews_total{verdict="patched",webhook="nodes"}"#)
            })
            .sum::<f64>()
    };
    let so_far = held();
    until(held, |now| *now >= so_far + 9.0);
    assert!(watch.log().contains("1035") && !watch.log().contains("10250"), "{}", watch.log());

    let early = agent(&scene, &as_node("latecomer"));
    let complaints = || {
        Server::all().iter().map(|server| server.log().matches("its Node does not exist yet").count()).sum::<usize>()
    };
    until(complaints, |count| *count > 0);
    let remove = create_node("latecomer", &[]);
    until_has(|| port("latecomer"), "1035");
    assert!(complaints() <= 3);
    drop((early, remove));

    let dead = node.holder();
    let pid = dead.pid();
    sh(format!("kill -STOP {pid}; kubectl -n holdfast-system delete pod {} --force; kill -9 {pid}", dead.name)).ok();
    until_has(|| scene.sh(format!("kubectl logs {node}")).run().out, "started");
    until(claims, |claims| claims.len() == 3 && claims.iter().all(|(_, replica)| *replica != dead.name));
    until_recorded(node);

    gateway.signal("TERM");
    assert_eq!(gateway.wait(), 0);
    assert_eq!(sh("nft list tables").ok(), "");
    node.cut();
    sh("holdfast uninstall --yes").ok();
    assert_eq!(port(&node.0), "10250");
    assert!(!scene.get("nodes").to_string().contains("holdfast.dev/"));
    node.heal();
}

#[test]
fn shipped_pod_can_keep_the_table() {
    let _scene = rig::scene(None);
    rig::run_gateway_pod(r"s|add: \[\]|add: [NET_ADMIN]|; s|- gateway$|&\n        - --port-record|");
    let table = || rig::worker().sh("nft list table inet holdfast").run().out;
    until_has(table, "10.77.0.11");
    rig::run_gateway_pod("");
    until(table, String::is_empty);
    until_has(rig::gateway_metrics, "holdfast_tasks");
}
