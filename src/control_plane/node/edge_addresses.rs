//! The controller that tells the gateway DaemonSet which addresses it may send into the tunnel. It runs on the leader.
//!
//! A kubelet writes its own Node's addresses. This controller publishes those of the edge nodes, without any that a pod
//! on a cloud node has, so that the gateways need not watch every pod. Pods on other nodes do not count, because their
//! addresses are written by kubelets that may be stolen.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::Patch;
use kube::{Api, Client};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::k8s::{InformerCache, NodeInfo, NodeRole, describe_error, patch_params, watch_one_mapped};
use crate::keys::{self, entry, object};

/// Pods change too often to react to each, so they are checked at this interval.
const POD_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The shortest time between two writes.
const PASS_INTERVAL: Duration = Duration::from_millis(300);
/// Enough for both IP families, and few enough that no node can fill the ConfigMap.
const MAX_ADDRESSES_PER_TYPE: usize = 2;

pub async fn run(client: &Client, cache: &InformerCache) {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE);
    let mut tasks = JoinSet::new();
    let read = |config_map: Option<ConfigMap>| config_map?.data?.remove(entry::ADDRESSES);
    let published = watch_one_mapped(&mut tasks, config_maps.clone(), object::EDGE_ADDRESSES, read).await;
    let mut nodes_changed = cache.nodes_changed.subscribe();

    loop {
        let pod_ips = |node: &NodeInfo| cache.pods_on(&node.name).iter().flat_map(|pod| pod.ips.to_vec()).collect();
        let text: String = confirmed(&cache.nodes(), pod_ips).iter().map(|ip| format!("{ip}\n")).collect();

        if published.borrow().as_ref() != Some(&text) {
            let (metadata, data) = (json!({"name": object::EDGE_ADDRESSES}), json!({entry::ADDRESSES: text}));
            let patch =
                Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}));
            if let Err(error) = config_maps.patch(object::EDGE_ADDRESSES, &patch_params().force(), &patch).await {
                warn!(error = describe_error(error), "cannot publish the edge nodes' addresses; retrying");
            }
        }

        sleep(PASS_INTERVAL).await;
        let _ = timeout(POD_CHECK_INTERVAL, nodes_changed.changed()).await;
    }
}

fn confirmed(nodes: &[Arc<NodeInfo>], pod_ips: impl Fn(&NodeInfo) -> Vec<IpAddr>) -> BTreeSet<IpAddr> {
    let mut addresses = BTreeSet::new();
    for node in nodes.iter().filter(|node| node.role.is_edge()) {
        for ips in [&node.internal_ips, &node.external_ips] {
            addresses.extend(ips.iter().take(MAX_ADDRESSES_PER_TYPE).map(IpAddr::to_canonical));
        }
    }

    let has_cloud_label = nodes.iter().any(|node| NodeRole::has_cloud_label(&node.labels));
    let is_trusted =
        |node: &NodeInfo| node.role.is_cloud() && !(has_cloud_label && NodeRole::is_unlabeled(&node.labels));
    for ip in nodes.iter().filter(|node| is_trusted(node)).flat_map(|node| pod_ips(node)) {
        addresses.remove(&ip);
    }
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::node::{CLOUD, EDGE};

    fn ips(last_octets: &[u8]) -> Vec<IpAddr> {
        last_octets.iter().map(|last| IpAddr::from([10, 0, 0, *last])).collect()
    }

    fn node(label: &str, last_octets: &[u8]) -> Arc<NodeInfo> {
        let labels = [(label.to_owned(), "true".to_owned())].into();
        let role = NodeRole::from_labels(&labels);
        Arc::new(NodeInfo { name: label.into(), role, labels, internal_ips: ips(last_octets), ..Default::default() })
    }

    #[test]
    fn only_a_pod_on_a_cloud_node_takes_an_address_from_an_edge_node() {
        let nodes = [node(EDGE, &[1, 2, 3]), node(EDGE, &[4]), node(CLOUD, &[5]), node("unclassified", &[6])];
        let pod_ips = |node: &NodeInfo| if node.name.as_str() == CLOUD { ips(&[2]) } else { ips(&[1, 4]) };

        assert_eq!(Vec::from_iter(confirmed(&nodes, pod_ips)), ips(&[1, 4]));
    }
}
