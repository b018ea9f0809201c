//! Extracts from a Node what routing needs, and drops the claims that the node is not trusted to make.

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;

use crate::k8s::{NodeInfo, NodeName, NodeRole};

/// The parts of a Node that routing uses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RoutedNode {
    pub name: NodeName,
    pub role: NodeRole,
    pub kubelet_port: u16,
    /// `None` while the Node is ready.
    pub not_ready_since: Option<Timestamp>,
    /// Its IP addresses and DNS names, normalized in the same way as a parsed target.
    pub(super) hosts: Vec<String>,
    pub(super) internal_ip: Option<IpAddr>,
    pub(super) has_cloud_label: bool,
    /// See [`NodeRole::is_unlabeled`].
    pub(super) is_unlabeled: bool,
    /// Empty for an edge node, whose ranges must not affect the routes to other nodes.
    pub(super) pod_ranges: Vec<IpNet>,
}

impl From<Node> for RoutedNode {
    fn from(node: Node) -> Self {
        let addresses = node.status.iter().flat_map(|status| &status.addresses).flatten();
        let claimed_hosts: Vec<_> =
            addresses.map(|address| address.address.trim_end_matches('.').to_ascii_lowercase()).collect();
        let pod_cidrs = node.spec.iter().flat_map(|spec| &spec.pod_cidrs).flatten();
        let pod_ranges = pod_cidrs.filter_map(|range| range.parse().ok()).collect();

        let NodeInfo { name, role, ready, ready_changed_at, kubelet_port, internal_ips, labels, .. } = node.into();
        Self {
            hosts: claimed_hosts.into_iter().filter_map(|host| validate_claim(host, &name, role)).collect(),
            internal_ip: internal_ips.first().copied(),
            has_cloud_label: NodeRole::has_cloud_label(&labels),
            is_unlabeled: NodeRole::is_unlabeled(&labels),
            pod_ranges: if role.is_cloud() { pod_ranges } else { Vec::new() },
            not_ready_since: (!ready).then_some(ready_changed_at),
            name,
            role,
            kubelet_port,
        }
    }
}

/// Returns `host` in its canonical form, or `None` if the node may not claim it.
fn validate_claim(host: String, node: &NodeName, role: NodeRole) -> Option<String> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        let ip = ip.to_canonical();
        if ip.is_loopback() || ip.is_unspecified() {
            return None;
        }
        return Some(ip.to_string());
    }
    (role.is_cloud() || is_own_name(&host, node)).then_some(host)
}

/// Whether `host` is a variant of the node's name. A node that is not trusted may claim no other name, because it could
/// otherwise claim any name that kube-apiserver dials.
pub(super) fn is_own_name(host: &str, node: &NodeName) -> bool {
    let is_service_name = host.contains(".svc");
    first_label(host) == first_label(node.as_str()) && !is_service_name
}

fn first_label(dns_name: &str) -> &str {
    dns_name.split_once('.').map_or(dns_name, |(label, _)| label)
}
