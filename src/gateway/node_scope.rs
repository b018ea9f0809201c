//! What a gateway of the DaemonSet knows besides its route table: its own node's pods, and which edge addresses the
//! servers have confirmed.
//!
//! An edge node could claim the address of a pod in the cloud. To notice that, every gateway would have to watch every
//! pod. The leader already does, so it publishes the edge addresses that no such pod has. A gateway redirects an
//! address only if the Nodes and that list agree, so neither a kubelet nor a server can widen the set by itself.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::rules::Rules;
use crate::k8s::{PodInfo, Uid, Update, watch_all, watch_one_mapped};
use crate::keys::{self, entry, object};
use crate::parse::split_list;

type PodAddresses = HashMap<Uid, Box<[IpAddr]>>;

pub struct NodeScope {
    confirmed: watch::Receiver<BTreeSet<IpAddr>>,
    /// These cover a pod from its first moment, but some CNI plugins take addresses from elsewhere.
    pod_ranges: watch::Receiver<Vec<IpNet>>,
    pods: watch::Receiver<PodAddresses>,
}

impl NodeScope {
    /// Starts the watches in `tasks`, and waits until the Node and the confirmed addresses have been read.
    pub async fn watch(tasks: &mut JoinSet<()>, client: &Client, node: &str) -> Self {
        let (sender, pods) = watch::channel(PodAddresses::new());
        let on_this_node = Config::default().fields(&format!("spec.nodeName={node}"));
        let apply = move |update| sender.send_modify(|pods| apply_pod_update(pods, update));
        tasks.spawn(watch_all(Api::all(client.clone()), on_this_node, |pod: Pod| PodInfo::from(&pod), apply));

        let config_maps = Api::namespaced(client.clone(), keys::NAMESPACE);
        let confirmed = watch_one_mapped(tasks, config_maps, object::EDGE_ADDRESSES, confirmed_addresses).await;
        let pod_ranges = watch_one_mapped(tasks, Api::all(client.clone()), node, pod_ranges).await;
        Self { confirmed, pod_ranges, pods }
    }

    /// Removes the destinations that are not confirmed, and adds this node's pods as sources.
    pub fn narrow(&mut self, rules: &mut Rules) {
        let confirmed = self.confirmed.borrow_and_update();
        rules.destinations.retain(|ip| confirmed.contains(ip));

        let mut sources = self.pod_ranges.borrow_and_update().clone();
        sources.extend(self.pods.borrow_and_update().values().flatten().map(|ip| IpNet::from(*ip)));
        // Pods within the node's ranges then come and go without a change to the rules.
        rules.pod_sources = IpNet::aggregate(&sources);
    }

    /// Returns when anything has changed since [`Self::narrow`].
    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.confirmed.changed() => {}
            _ = self.pod_ranges.changed() => {}
            _ = self.pods.changed() => {}
        }
    }
}

fn confirmed_addresses(config_map: Option<ConfigMap>) -> BTreeSet<IpAddr> {
    let text = config_map.and_then(|config_map| config_map.data?.remove(entry::ADDRESSES)).unwrap_or_default();
    split_list(&text).filter_map(|ip| ip.parse().ok()).collect()
}

fn pod_ranges(node: Option<Node>) -> Vec<IpNet> {
    let ranges = node.and_then(|node| node.spec?.pod_cidrs).unwrap_or_default();
    ranges.iter().filter_map(|range| range.parse().ok()).collect()
}

fn apply_pod_update(pods: &mut PodAddresses, update: Update<PodInfo>) {
    match update {
        Update::Listed(listed) => *pods = listed.into_iter().map(|pod| (pod.uid, pod.ips)).collect(),
        Update::Applied(pod) => drop(pods.insert(pod.uid, pod.ips)),
        Update::Deleted(pod) => drop(pods.remove(&pod.uid)),
    }
}
