//! Decides whether a target is an edge node, and which one. It does no I/O: watches feed it updates.
//!
//! A kubelet writes its own Node's addresses, so an edge node could list any address in order to receive its traffic.
//! An edge node's claim therefore has a low priority, and that of an unclassified node has the lowest. The first rule
//! that matches a target applies:
//!
//! 1. A cloud node's name or address is dialled directly.
//! 2. So is the address of a pod or a Service, and any address in a cloud node's pod range or in `--direct`.
//! 3. An edge node's name, or an address that exactly one edge node claims, goes to that node.
//! 4. An address that several edge nodes claim is ambiguous.
//! 5. Anything else is dialled directly, including the name or address of an unclassified node.
//!
//! `node` extracts what these rules need from a Node, and `address_index` tracks the addresses of pods and Services.

mod address_index;
mod node;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;

use self::address_index::AddressIndex;
pub use self::address_index::ObjectAddresses;
pub use self::node::RoutedNode;
use self::node::is_own_name;
use crate::k8s::{NodeName, Update};

/// Where a target is.
#[derive(Debug, PartialEq)]
pub enum Route {
    /// Outside the tunnel. If the target is a cloud node's name, which DNS may not know, this has the address to dial.
    Direct(Option<IpAddr>),
    /// On this edge node.
    Edge(RoutedNode),
    /// All these edge nodes claim the address.
    Ambiguous(Vec<NodeName>),
}

/// The names and addresses of the cluster's nodes, pods and Services.
#[derive(Default)]
pub struct RouteTable {
    pub pods: AddressIndex,
    pub services: AddressIndex,
    /// The ranges from `--direct`, which never belong to an edge node.
    direct_ranges: Vec<IpNet>,
    nodes: HashMap<NodeName, RoutedNode>,
    /// For each address or DNS name, the nodes that claim it.
    claims: HashMap<String, BTreeSet<NodeName>>,
    /// The pod ranges of cloud nodes. They are indexed separately, so that a lookup need not scan every edge node.
    pod_ranges: HashMap<NodeName, Vec<IpNet>>,
    /// While this is empty, no node is unclassified.
    with_cloud_label: HashSet<NodeName>,
    has_listed_nodes: bool,
}

impl RouteTable {
    /// Creates a table that has no objects yet, and so routes everything directly.
    pub fn new(direct_ranges: Vec<IpNet>) -> Self {
        Self { direct_ranges, ..Self::default() }
    }

    /// Applies an event from the watch of Nodes.
    pub fn update_nodes(&mut self, update: Update<RoutedNode>) {
        match update {
            Update::Listed(nodes) => {
                self.has_listed_nodes = true;
                self.nodes = HashMap::new();
                self.claims = HashMap::new();
                self.pod_ranges = HashMap::new();
                self.with_cloud_label = HashSet::new();
                for node in nodes {
                    self.add_node(node);
                }
            }
            Update::Applied(node) => {
                self.remove_node(&node.name);
                self.add_node(node);
            }
            Update::Deleted(node) => self.remove_node(&node.name),
        }
    }

    /// Whether the initial lists have arrived.
    pub fn has_synced(&self) -> bool {
        self.has_listed_nodes && self.pods.has_synced && self.services.has_synced
    }

    fn add_node(&mut self, node: RoutedNode) {
        for host in &node.hosts {
            self.claims.entry(host.clone()).or_default().insert(node.name.clone());
        }
        if !node.pod_ranges.is_empty() {
            self.pod_ranges.insert(node.name.clone(), node.pod_ranges.clone());
        }
        if node.has_cloud_label {
            self.with_cloud_label.insert(node.name.clone());
        }
        self.nodes.insert(node.name.clone(), node);
    }

    fn remove_node(&mut self, name: &NodeName) {
        self.pod_ranges.remove(name);
        self.with_cloud_label.remove(name);
        let Some(node) = self.nodes.remove(name) else { return };

        for host in node.hosts {
            let Some(claimants) = self.claims.get_mut(&host) else { continue };
            claimants.remove(name);
            if claimants.is_empty() {
                self.claims.remove(&host);
            }
        }
    }

    /// Finds the route to `host`, which must be normalized as in an [`Address`](crate::net::Address).
    pub fn route(&self, host: &str) -> Route {
        let ip = host.parse::<IpAddr>().ok();
        let named_node = self.nodes.get(&host.into());
        let claimants = self.claims.get(host).into_iter().flatten().filter_map(|name| self.nodes.get(name));

        let dial_directly = |node: &RoutedNode| Route::Direct(if ip.is_some() { None } else { node.internal_ip });

        if let Some(cloud_node) = named_node.into_iter().chain(claimants.clone()).find(|node| self.is_trusted(node)) {
            return dial_directly(cloud_node);
        }
        if ip.is_some_and(|ip| self.is_reserved(ip)) {
            return Route::Direct(None);
        }

        // A node's own name wins over other nodes' claims to it.
        let candidates = match named_node {
            Some(node) => vec![node],
            None => claimants.collect(),
        };
        let (edge_nodes, unclassified): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|node| node.role.is_edge());

        match (&edge_nodes[..], &unclassified[..]) {
            ([], [node]) if is_own_name(host, &node.name) => dial_directly(node),
            ([], _) => Route::Direct(None),
            ([node], _) => Route::Edge((*node).clone()),
            _ => Route::Ambiguous(edge_nodes.iter().map(|node| node.name.clone()).collect()),
        }
    }

    /// Whether the node is a cloud node, and not an unclassified one.
    fn is_trusted(&self, node: &RoutedNode) -> bool {
        node.role.is_cloud() && (!node.is_unlabeled || self.with_cloud_label.is_empty())
    }

    /// Whether the address may belong to something other than a node, so that no edge node may claim it.
    fn is_reserved(&self, ip: IpAddr) -> bool {
        if self.pods.may_contain(ip) || self.services.may_contain(ip) {
            return true;
        }
        let contain_ip = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&ip));
        contain_ip(&self.direct_ranges)
            || self.pod_ranges.iter().any(|(node, ranges)| contain_ip(ranges) && self.is_trusted(&self.nodes[node]))
    }

    /// The IP addresses that are not dialled directly, including ambiguous ones.
    pub fn edge_addresses(&self) -> BTreeSet<IpAddr> {
        let edge_hosts = self.claims.keys().filter(|host| !matches!(self.route(host), Route::Direct(_)));
        edge_hosts.filter_map(|host| host.parse().ok()).collect()
    }
}
