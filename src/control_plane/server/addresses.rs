//! Determines the addresses at which agents connect to the tunnel.
//!
//! The first of these that applies is used:
//!
//! 1. The addresses that were given to `holdfast install --tunnel-address`.
//! 2. The host that was given to `--external`, for a server outside the cluster.
//! 3. The tunnel Service's NodePort on a few cloud nodes.
//!
//! If the settings are missing or invalid, or none of these gives an address, the last addresses stay in use. Agents that
//! were given wrong ones might never be heard from again.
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
    let mut settings = watch_one_mapped(tasks, config_maps.clone(), object::SETTINGS, Settings::read).await;
    let mut service = watch_one(tasks, services, object::TUNNEL_SERVICE).await;
    let mut nodes_changed = cache.nodes_changed.subscribe();

    let published = published_addresses(config_maps).await;
    let hosts_of = |addresses: &[Address]| addresses.iter().map(|address| address.host.clone()).collect();
    let (host_sender, hosts) = watch::channel(hosts_of(&published));
    let (address_sender, addresses) = watch::channel(published);
    let update = move |settings: Option<Settings>, service: Option<Arc<Service>>| {
        let Some(settings) = settings else { return };
        let current = choose_addresses(settings, service.as_deref(), &cache);
        if !current.is_empty() && *address_sender.borrow() != current {
            host_sender.send_replace(hosts_of(&current));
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
    /// Returns `None` if the ConfigMap is missing or invalid. `holdfast doctor` reports both.
    fn read(config_map: Option<ConfigMap>) -> Option<Self> {
        let mut entries = config_map?.data.unwrap_or_default();
        let configured_addresses = configured_addresses(&entries)
            .inspect_err(|error| warn!(error, "the tunnel address in the settings is invalid; keeping the last one"))
            .ok()?;
        Some(Self { configured_addresses, server_nodes: entries.remove(entry::SERVER_NODES).unwrap_or_default() })
    }
}

fn configured_addresses(entries: &BTreeMap<String, String>) -> Result<Vec<Address>, String> {
    if let Some(text) = entries.get(entry::TUNNEL_ADDRESS) {
        return Address::list(text);
    }

    // The port in this entry is the external server's HTTPS port, not its tunnel port.
    let external = entries.get(entry::EXTERNAL).map(|text| text.parse::<Address>()).transpose()?;
    Ok(external.into_iter().map(|external| Address { port: DEFAULT_PORT, ..external }).collect())
}

/// The addresses that the agents have been given, which are the last good ones for a replica that is starting.
async fn published_addresses(config_maps: Api<ConfigMap>) -> Vec<Address> {
    let read = |connection: Option<ConfigMap>| Address::list(connection?.data?.get(entry::TUNNEL_ADDRESS)?).ok();
    // A watch, unlike a single read, waits out an outage of the API server.
    let published = watch_one_mapped(&mut JoinSet::new(), config_maps, object::CONNECTION, read).await;
    published.borrow().clone().unwrap_or_default()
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
