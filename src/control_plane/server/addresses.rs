//! Determines the addresses at which agents connect to the tunnel.
//!
//! The first of these that applies is used:
//!
//! 1. The addresses that were given to `holdfast install --tunnel-address`.
//! 2. The host that was given to `--external`, for a server outside the cluster.
//! 3. The tunnel Service's NodePort on a few cloud nodes.
//!
//! Every replica tracks the result, since its certificate must be valid for these hosts. The leader also publishes it
//! to the agents (see `publish`).

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use crate::k8s::{InformerCache, NodeInfo, NodeRole, watch_one, watch_one_mapped};
use crate::keys::{self, entry, object};
use crate::net::{Address, DEFAULT_PORT};
use crate::parse;

/// Enough to survive the failure of a node, and few enough for an agent to try them all quickly.
const MAX_NODE_ADDRESSES: usize = 3;

/// The current addresses of the tunnel.
pub struct TunnelAddresses {
    pub addresses: watch::Receiver<Vec<Address>>,
    /// The same without their ports, for the server's certificate.
    pub hosts: watch::Receiver<Vec<String>>,
}

/// Computes the addresses, and starts a task that keeps them current.
pub async fn watch(tasks: &mut JoinSet<()>, client: &Client, cache: Arc<InformerCache>) -> TunnelAddresses {
    let config_maps = Api::namespaced(client.clone(), keys::NAMESPACE);
    let services = Api::<Service>::namespaced(client.clone(), keys::NAMESPACE);
    let mut settings = watch_one_mapped(tasks, config_maps, object::SETTINGS, Settings::read).await;
    let mut service = watch_one(tasks, services, object::TUNNEL_SERVICE).await;
    let mut nodes_changed = cache.nodes_changed.subscribe();

    let (address_sender, addresses) = watch::channel(Vec::<Address>::new());
    let (host_sender, hosts) = watch::channel(Vec::<String>::new());
    let update = move |settings: Settings, service: Option<Arc<Service>>| {
        let current = choose_addresses(settings, service.as_deref(), &cache);
        let has_changed = *address_sender.borrow() != current;
        if has_changed {
            host_sender.send_replace(current.iter().map(|address| address.host.clone()).collect());
            address_sender.send_replace(current);
        }
    };

    update(settings.borrow().clone(), service.borrow().clone());
    tasks.spawn(async move {
        loop {
            tokio::select! {
                _ = settings.changed() => {}
                _ = service.changed() => {}
                _ = nodes_changed.changed() => {}
            }
            update(settings.borrow().clone(), service.borrow().clone());
        }
    });
    TunnelAddresses { addresses, hosts }
}

/// The entries of the settings ConfigMap that affect the addresses.
#[derive(Clone)]
struct Settings {
    /// Empty unless the operator has configured addresses.
    configured_addresses: Vec<Address>,
    /// The names of the nodes that the servers are pinned to, as a list for [`parse::split_list`].
    server_nodes: String,
}

impl Settings {
    fn read(config_map: Option<ConfigMap>) -> Self {
        let mut entries = config_map.and_then(|config_map| config_map.data).unwrap_or_default();
        Self {
            configured_addresses: configured_addresses(&entries),
            server_nodes: entries.remove(entry::SERVER_NODES).unwrap_or_default(),
        }
    }
}

fn configured_addresses(entries: &BTreeMap<String, String>) -> Vec<Address> {
    if let Some(text) = entries.get(entry::TUNNEL_ADDRESS) {
        return Address::list(text).unwrap_or_else(|error| {
            warn!(error, "ignoring the invalid tunnel address in the settings; set it with holdfast install");
            Vec::new()
        });
    }

    // The port in this entry is the external server's HTTPS port, not its tunnel port.
    match entries.get(entry::EXTERNAL).and_then(|text| text.parse::<Address>().ok()) {
        Some(external) => vec![Address { port: DEFAULT_PORT, ..external }],
        None => Vec::new(),
    }
}

fn choose_addresses(settings: Settings, service: Option<&Service>, cache: &InformerCache) -> Vec<Address> {
    if !settings.configured_addresses.is_empty() {
        return settings.configured_addresses;
    }
    match service.and_then(node_port) {
        Some(port) => cloud_node_addresses(cache.nodes(), &settings.server_nodes, port),
        None => Vec::new(),
    }
}

fn node_port(service: &Service) -> Option<u16> {
    let port = service.spec.as_ref()?.ports.as_ref()?.first()?;
    port.node_port?.try_into().ok()
}

/// The addresses of `port` on the oldest cloud nodes.
///
/// Choosing the oldest keeps the list stable. It also leaves out an edge node that has just joined, and counts as a
/// cloud node until it gets its label.
fn cloud_node_addresses(mut nodes: Vec<Arc<NodeInfo>>, server_nodes: &str, port: u16) -> Vec<Address> {
    // If the servers are pinned to some nodes, only those are known to be in the cloud.
    let is_server_node = |node: &Arc<NodeInfo>| {
        NodeRole::has_cloud_label(&node.labels)
            || parse::split_list(server_nodes).any(|name| name == node.name.as_str())
    };
    if nodes.iter().any(is_server_node) {
        nodes.retain(is_server_node);
    }
    nodes.retain(|node| node.role.is_cloud());
    nodes.sort_by(|a, b| (a.created, &a.name).cmp(&(b.created, &b.name)));

    let ips = nodes.iter().filter_map(|node| node.external_ips.first().or(node.internal_ips.first()));
    ips.take(MAX_NODE_ADDRESSES).map(|ip| SocketAddr::new(*ip, port).into()).collect()
}
