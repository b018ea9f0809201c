//! Tests of the routing rules.

use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use super::*;

/// Builds a node. It has the edge label if its name starts with `edge`, and the cloud label if it starts with `cloud`.
fn node(name: &str, addresses: &[&str], pod_range: &str) -> RoutedNode {
    let addresses: Vec<_> = addresses.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect();
    let labels = json!({
        crate::keys::node::EDGE: name.starts_with("edge").to_string(),
        crate::keys::node::CLOUD: name.starts_with("cloud").to_string(),
    });
    let node = json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {"podCIDRs": [pod_range]},
        "status": {"addresses": addresses},
    });
    serde_json::from_value::<Node>(node).unwrap().into()
}

fn object(uid: &str, ip: &str) -> ObjectAddresses {
    ObjectAddresses { uid: uid.into(), ips: vec![ip.parse().unwrap()] }
}

/// Builds a table with these edge nodes, and with one each of a cloud node, a pod, a Service and a direct range.
fn table_with(edge_nodes: Vec<RoutedNode>) -> RouteTable {
    let mut table = RouteTable::new(vec!["172.16.0.0/12".parse().unwrap()]);
    table.update_nodes(Update::Listed(edge_nodes));
    table.update_nodes(Update::Applied(node("cloud", &["10.0.0.1", "cloud.internal"], "10.244.1.0/24")));
    table.pods.update(Update::Listed(vec![object("pod", "10.9.0.1")]));
    table.services.update(Update::Listed(vec![object("service", "10.96.0.1")]));
    table
}

fn destination(table: &RouteTable, host: &str) -> String {
    match table.route(host) {
        Route::Direct(None) => "direct".into(),
        Route::Direct(Some(ip)) => ip.to_string(),
        Route::Edge(node) => node.name.to_string(),
        Route::Ambiguous(nodes) => format!("{} nodes", nodes.len()),
    }
}

#[test]
fn shared_address_is_ambiguous_until_one_node_is_deleted_but_names_still_route() {
    let first = node("edge-1", &["192.168.1.2", "Edge-1.shop."], "");
    let second = node("edge-2", &["192.168.1.2", "FD00:0::2"], "");
    let mut table = table_with(vec![first, second.clone()]);
    for (host, expected) in [
        ("192.168.1.2", "2 nodes"),
        ("edge-1", "edge-1"),
        ("edge-1.shop", "edge-1"),
        ("fd00::2", "edge-2"),
        ("cloud", "10.0.0.1"),
        ("elsewhere", "direct"),
    ] {
        assert_eq!(destination(&table, host), expected, "{host}");
    }

    table.update_nodes(Update::Deleted(second));
    assert_eq!(destination(&table, "192.168.1.2"), "edge-1");
}

#[test]
fn edge_node_cannot_claim_a_name_or_address_that_belongs_to_something_else() {
    let hosts = [
        "10.0.0.1",
        "cloud",
        "cloud.internal",
        "10.244.1.7",
        "10.9.0.1",
        "10.96.0.1",
        "172.16.0.1",
        "127.0.0.1",
        "edge-1",
        "api.example",
        "edge-rogue.shop.svc",
    ];
    let ordinary = node("edge-1", &["192.168.1.2"], "");
    let rogue = node("edge-rogue", &hosts, "0.0.0.0/0");
    let before = table_with(vec![ordinary.clone()]);
    let after = table_with(vec![ordinary, rogue]);

    assert_eq!(hosts.map(|host| destination(&after, host)), hosts.map(|host| destination(&before, host)));
    assert_eq!(after.edge_addresses(), BTreeSet::from(["192.168.1.2".parse().unwrap()]));
}

#[test]
fn address_routes_to_an_edge_node_only_when_pods_have_synced_and_none_has_it() {
    let address = "10.9.0.1";
    let mut table = table_with(vec![node("edge-1", &[address], "")]);
    for (update, expected) in [
        (Update::Applied(object("other", address)), "direct"),
        (Update::Deleted(object("pod", address)), "direct"),
        (Update::Deleted(object("other", address)), "edge-1"),
    ] {
        table.pods.update(update);
        assert_eq!(destination(&table, address), expected);
    }

    table.pods = AddressIndex::default();
    assert_eq!(destination(&table, address), "direct");
}

#[test]
fn unclassified_node_is_reached_but_wins_nothing_from_another_node() {
    let claims = ["10.0.0.7", "worker.internal", "192.168.1.2", "edge-1", "edge-1.shop", "cloud", "api.example"];
    let edge = node("edge-1", &["192.168.1.2", "edge-1.shop"], "");
    let mut table = table_with(vec![edge, node("worker", &claims, "192.168.0.0/16")]);

    let destinations = claims.map(|host| destination(&table, host));
    assert_eq!(destinations, ["direct", "10.0.0.7", "edge-1", "edge-1", "edge-1", "10.0.0.1", "direct"]);
    assert_eq!(destination(&table, "worker"), "10.0.0.7");

    // With no cloud label in the cluster, it is a cloud node.
    table.update_nodes(Update::Deleted(node("cloud", &[], "")));
    assert_eq!(destination(&table, "192.168.1.2"), "direct");
}
