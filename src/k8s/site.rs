//! Sites, which are groups of nodes that share a LAN.
//!
//! A kubelet may read no Node but its own. So a server sends each agent the other members of its site, and the agent
//! stores them for the kubelet proxy. The field names of these types are therefore part of a message and of a file.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{NodeInfo, NodeName};
use crate::keys;

/// A node's site. The default is that of a node without the site label, which is a site of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    pub name: String,
    /// The other nodes of the site, sorted by name.
    pub neighbours: Vec<Neighbour>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Neighbour {
    pub name: NodeName,
    /// Its internal addresses, which its own kubelet has reported.
    pub addresses: Vec<IpAddr>,
    pub kubelet_port: u16,
}

/// A node has one address for each IP family.
const MAX_ADDRESSES: usize = 2;

impl Neighbour {
    pub fn socket_addresses(&self, port: u16) -> Vec<SocketAddr> {
        self.addresses.iter().map(|address| SocketAddr::new(*address, port)).collect()
    }
}

impl From<&NodeInfo> for Neighbour {
    fn from(node: &NodeInfo) -> Self {
        Self {
            name: node.name.clone(),
            addresses: node.internal_ips.iter().copied().filter(is_routable).take(MAX_ADDRESSES).collect(),
            kubelet_port: node.original_kubelet_port.unwrap_or(node.kubelet_port),
        }
    }
}

impl NodeInfo {
    /// The value of the site label in lower case, unless that is missing or empty.
    pub fn site(&self) -> Option<String> {
        self.labels.get(keys::node::SITE).map(|site| site.to_ascii_lowercase()).filter(|site| !site.is_empty())
    }
}

/// Whether another machine can have this address. A node must not be able to point its neighbours at their own loopback,
/// or at a cloud's metadata service.
pub fn is_routable(address: &IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.to_ipv4_mapped().is_some(),
    };
    !(is_special || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}
