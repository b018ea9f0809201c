//! Addresses that are shared, or stolen.

use super::rig::{self, ping, socket, start_pod};
use super::wire::{self, connect};
use crate::harness::*;
use crate::trust::agent;

pub fn create_node(name: &str, addresses: &[String]) -> Undo {
    let addresses: Vec<_> = addresses.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect();
    fake_node(
        json!({"metadata": {"name": name, "labels": {"openyurt.io/is-edge-worker": "true"}}, "status": {"addresses": addresses}}),
    )
}

/// The flags of an agent that runs outside a pod as the node `name`.
pub fn as_node(name: &str) -> String {
    sh(format!("lab user {name} /CN=system:node:{name}/O=system:nodes")).ok();
    format!("--port 0 --kubelet-certificate $PKI/{name}.crt --kubelet-certificate $PKI/{name}.key")
}

#[test]
fn nodes_that_share_an_address_are_refused_by_it_and_reached_by_name() {
    let scene = rig::scene(None);
    let twins = ["edge-8", "edge-9"].map(|name| Node(name.into()));
    let gone = "for node in edge-8 edge-9; do lab remove $node; kubectl delete pods -A --field-selector spec.nodeName=$node --force; done";
    let _restore = Undo(format!("kubectl delete node edge-8 edge-9; {gone}; lab apiserver {}", rig::egress_flag()));
    sh("export LAB_NODE_IP=192.168.1.2; lab edge 8 & lab edge 9; wait $!; kubectl label node edge-8 edge-9 openyurt.io/is-edge-worker=true").ok();
    assert_has(
        &until_has(|| ping(&twins[0]).run().err, "192.168.1.2 is ambiguous"),
        "--kubelet-preferred-address-types=Hostname",
    );

    sh(format!("LAB_ADDRESS_TYPES=Hostname lab apiserver {}", rig::egress_flag())).ok();
    for node in twins.iter().chain([&rig::worker()]) {
        start_pod(&scene, node);
        assert_eq!(scene.sh(format!("kubectl exec {node} -- hostname")).ok(), node.0);
    }
}

#[test]
fn node_that_claims_others_addresses_gets_nothing_and_its_session_ends_with_its_node() {
    let scene = rig::scene(None);
    let (servers, worker) = (Server::all(), rig::worker());
    let stolen: Vec<_> = servers
        .iter()
        .map(|server| server.ip.clone())
        .chain([worker.ip(), worker.0.clone(), "192.168.7.7".into()])
        .collect();
    let node = create_node("thief", &stolen);
    let own = wire::local_target();
    let thief = agent(&scene, &format!("{} --kubelet-port {}", as_node("thief"), own.rsplit_once(':').unwrap().1));
    wire::assert_echoes(&mut until(|| connect(&socket(), "192.168.7.7:10250"), Result::is_ok).unwrap());

    let to_edge = || metric(&rig::gateway_metrics(), "holdfast_tunnel_dial_duration_seconds_count{route=\"edge\"}");
    let before = to_edge();
    for target in servers
        .iter()
        .map(|server| format!("{}:8443", server.ip))
        .chain([format!("{}:10250", worker.ip()), format!("{worker}:10250")])
    {
        connect(&socket(), &target).unwrap();
    }
    start_pod(&scene, &worker);
    assert_eq!(to_edge(), before);
    drop(node);
    until_has(|| thief.log(), "\"disconnected\"");
}

#[test]
fn agent_dials_by_name_by_ipv6_and_through_a_proxy() {
    let scene = rig::scene(Some(0));
    let ((proxy, requests), flags) = (wire::proxy(), as_node("roamer"));
    let dial = |address: &str, no_proxy: &str| {
        let environment = format!("HTTPS_PROXY=http://ann:secret@{proxy} NO_PROXY={no_proxy}");
        let agent = crate::trust::agent_with(
            &scene,
            &format!("env {environment}"),
            &format!("{flags} --tunnel-address {address}"),
        );
        until_has(|| agent.log(), "\"connected\"");
        std::mem::take(&mut *requests.lock())
    };
    assert_eq!(dial("localhost", "localhost") + &dial("[::1]:8132", "::1"), "");
    assert_eq!(
        dial("localhost", "example.com"),
        "CONNECT localhost:8132 HTTP/1.1\r\nHost: localhost:8132\r\nProxy-Authorization: Basic YW5uOnNlY3JldA==\r\n\r\n"
    );
}
