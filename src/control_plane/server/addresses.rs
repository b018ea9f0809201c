//! Determines the addresses at which agents connect to the tunnel.
//!
//! The first of these that applies is used:
//!
//! 1. The addresses that were given to `holdfast install --tunnel-address`.
//! 2. The host that was given to `--external`, for a server outside the cluster.
//! 3. The tunnel Service's load balancer, once it has an address.
//! 4. The tunnel Service's NodePort on a few cloud nodes.
//!
//! kube-proxy keeps an agent that lacks `--bypass-kube-proxy` from reaching most load balancers that have an IP address.
//! The NodePort is therefore listed after such a load balancer.
//!
//! If the settings are missing or invalid, or none of these gives an address, the last addresses stay in use. Agents that
//! were given wrong ones might never be heard from again.
//!
//! Every replica tracks the result, since its certificate must be valid for these hosts. The leader also publishes it
//! to the agents (see `publish`).

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, LoadBalancerIngress, Service};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use crate::k8s::{InformerCache, NodeInfo, NodeRole, watch_one, watch_one_mapped};
use crate::keys::{self, entry, object};
use crate::net::{Address, DEFAULT_PORT};
use crate::parse;

/// Enough to survive the failure of a node, and few enough for an agent to try them all quickly.
const MAX_NODES: usize = 3;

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
        let current = choose_addresses(settings, service.as_deref(), cache.nodes());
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

fn choose_addresses(settings: Settings, service: Option<&Service>, nodes: Vec<Arc<NodeInfo>>) -> Vec<Address> {
    if !settings.configured_addresses.is_empty() {
        return settings.configured_addresses;
    }
    let Some(service) = service else { return Vec::new() };

    let mut addresses = load_balancer_addresses(service);
    let is_rewritten =
        |ingress: &LoadBalancerIngress| ingress.ip.is_some() && ingress.ip_mode.as_deref() != Some("Proxy");
    if addresses.is_empty() || ingresses(service).any(is_rewritten) {
        addresses.extend(node_port_addresses(service, nodes, &settings.server_nodes));
    }
    addresses
}

fn ingresses(service: &Service) -> impl Iterator<Item = &LoadBalancerIngress> {
    let is_load_balancer = service.spec.as_ref().is_some_and(|spec| spec.type_.as_deref() == Some("LoadBalancer"));
    let status = service.status.as_ref().filter(|_| is_load_balancer);
    status.and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref()).into_iter().flatten()
}

/// Prefers an IP address to a name, since an operator's own certificate would have to be valid for the name.
pub fn load_balancer_addresses(service: &Service) -> Vec<Address> {
    let port = service.spec.as_ref().and_then(|spec| spec.ports.as_ref()?.first()?.port.try_into().ok());
    let address_of =
        |ingress: &LoadBalancerIngress| Address::parse(ingress.ip.as_ref().or(ingress.hostname.as_ref())?, port?).ok();
    ingresses(service).filter_map(address_of).collect()
}

fn node_port(service: &Service) -> Option<u16> {
    let port = service.spec.as_ref()?.ports.as_ref()?.first()?;
    port.node_port?.try_into().ok()
}

/// The Service's NodePort on the oldest cloud nodes.
///
/// Choosing the oldest keeps the list stable. It also leaves out an edge node that has just joined, and counts as a
/// cloud node until it gets its label.
fn node_port_addresses(service: &Service, mut nodes: Vec<Arc<NodeInfo>>, server_nodes: &str) -> Vec<Address> {
    let Some(port) = node_port(service) else { return Vec::new() };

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

    let families = service.spec.as_ref().and_then(|spec| spec.ip_families.as_deref()).unwrap_or_default();
    let ips = nodes.iter().map(|node| node_port_ips(node, families)).filter(|ips| !ips.is_empty());
    ips.take(MAX_NODES).flatten().map(|ip| SocketAddr::new(ip, port).into()).collect()
}

/// For each of the Service's IP families, the node's external address and its primary one.
///
/// The first is the likelier to be reachable from a site. But in its nftables mode, kube-proxy serves a NodePort only at
/// the second.
fn node_port_ips(node: &NodeInfo, families: &[String]) -> Vec<IpAddr> {
    let mut chosen = Vec::new();
    for family in families {
        let first_of_family = |ips: &[IpAddr]| ips.iter().copied().find(|ip| ip.is_ipv4() == (family == "IPv4"));
        chosen.extend(first_of_family(&node.external_ips));
        chosen.extend(first_of_family(&node.internal_ips));
    }
    chosen.dedup();
    chosen
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn addresses(service_type: &str, family: &str, ingress: Value) -> String {
        let spec = json!({"type": service_type, "ipFamilies": [family], "ports": [{"port": 443, "nodePort": 30000}]});
        let service = json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}});
        let ips = |text: &str| text.split(' ').map(|ip| ip.parse().unwrap()).collect();
        let node = NodeInfo {
            external_ips: ips("2001:db8::1 203.0.113.1"),
            internal_ips: ips("10.0.0.1"),
            ..Default::default()
        };

        let settings = Settings { configured_addresses: Vec::new(), server_nodes: String::new() };
        let service = serde_json::from_value(service).unwrap();
        Address::join(&choose_addresses(settings, Some(&service), vec![Arc::new(node)]))
    }

    #[test]
    fn node_port_is_listed_at_the_primary_address_too_and_only_in_the_services_family() {
        assert_eq!(addresses("NodePort", "IPv4", json!([])), "203.0.113.1:30000,10.0.0.1:30000");
        assert_eq!(addresses("NodePort", "IPv6", json!([{"hostname": "earlier.example"}])), "[2001:db8::1]:30000");
    }

    #[test]
    fn load_balancer_replaces_the_node_port_unless_kube_proxy_would_rewrite_it() {
        for (ingress, expected) in [
            (json!([]), "[2001:db8::1]:30000"),
            (json!([{"hostname": "lb.example"}]), "lb.example:443"),
            (json!([{"ip": "2001:db8::9", "ipMode": "Proxy"}]), "[2001:db8::9]:443"),
            (json!([{"ip": "2001:db8::9"}]), "[2001:db8::9]:443,[2001:db8::1]:30000"),
        ] {
            assert_eq!(addresses("LoadBalancer", "IPv6", ingress), expected);
        }
    }
}
