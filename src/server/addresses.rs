//! Where agents dial: what the operator named, or else the tunnel's NodePort on some cloud nodes.

use std::net::SocketAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use crate::cluster::{Cache, NodeFacts, watch_one, watch_one_as};
use crate::keys::{self, entry, object};
use crate::tunnel::{Address, DEFAULT_PORT};

/// Enough to outlast a node's failure; few enough to try them all soon.
const NODES: usize = 3;

/// The addresses, and their hosts for the certificate.
pub async fn watch(
    tasks: &mut JoinSet<()>,
    client: &Client,
    cache: Arc<Cache>,
) -> (watch::Receiver<Vec<Address>>, watch::Receiver<Vec<String>>) {
    let mut named = watch_one_as(tasks, Api::namespaced(client.clone(), keys::NAMESPACE), object::SETTINGS, read).await;
    let mut service =
        watch_one(tasks, Api::<Service>::namespaced(client.clone(), keys::NAMESPACE), object::TUNNEL_SERVICE).await;
    let mut nodes = cache.nodes_changed.subscribe();
    let (addresses, hosts) = (watch::Sender::<Vec<Address>>::default(), watch::Sender::<Vec<String>>::default());
    let receivers = (addresses.subscribe(), hosts.subscribe());
    let update = move |(named, server_nodes): (Vec<Address>, String), service: Option<Arc<Service>>| {
        let port =
            service.and_then(|service| u16::try_from(service.spec.as_ref()?.ports.as_ref()?.first()?.node_port?).ok());
        let current = if named.is_empty() {
            port.map(|port| on_nodes(cache.nodes(), &server_nodes, port)).unwrap_or_default()
        } else {
            named
        };
        if *addresses.borrow() != current {
            hosts.send_replace(current.iter().map(|address| address.host.clone()).collect());
            addresses.send_replace(current);
        }
    };
    update(named.borrow().clone(), service.borrow().clone());
    tasks.spawn(async move {
        loop {
            tokio::select! {
                _ = named.changed() => {}
                _ = service.changed() => {}
                _ = nodes.changed() => {}
            }
            update(named.borrow().clone(), service.borrow().clone());
        }
    });
    receivers
}

/// The addresses and the servers' nodes that the operator named.
fn read(settings: Option<ConfigMap>) -> (Vec<Address>, String) {
    let mut entries = settings.and_then(|settings| settings.data).unwrap_or_default();
    (named(&entries), entries.remove(entry::SERVER_NODES).unwrap_or_default())
}

fn named(entries: &std::collections::BTreeMap<String, String>) -> Vec<Address> {
    let Some(text) = entries.get(entry::TUNNEL_ADDRESS) else {
        let external = entries.get(entry::EXTERNAL).and_then(|text| text.parse::<Address>().ok());
        return external.map(|address| Address { port: DEFAULT_PORT, ..address }).into_iter().collect();
    };
    Address::list(text)
        .inspect_err(|error| warn!(error, "ignoring the tunnel address in the settings"))
        .unwrap_or_default()
}

/// The oldest cloud nodes, so that the list stays put and a node that has just joined, and is not yet labelled as an
/// edge node, does not enter it. Where the servers are pinned to some nodes, only those are known to be in the cloud.
fn on_nodes(mut nodes: Vec<Arc<NodeFacts>>, server_nodes: &str, port: u16) -> Vec<Address> {
    let is_chosen = |node: &Arc<NodeFacts>| {
        node.labels.contains_key(keys::node::CLOUD) || keys::items(server_nodes).any(|name| name == node.name.as_str())
    };
    let some_are = nodes.iter().any(is_chosen);
    nodes.retain(|node| !node.edge && is_chosen(node) == some_are);
    nodes.sort_by(|a, b| (a.created, &a.name).cmp(&(b.created, &b.name)));
    let ips = nodes.iter().filter_map(|node| node.external_ips.first().or(node.internal_ips.first()));
    ips.take(NODES).map(|ip| SocketAddr::new(*ip, port).into()).collect()
}
