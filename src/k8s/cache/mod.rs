//! The informer cache: each server replica's in-memory copy of the cluster's Nodes, DaemonSets and Pods, and of the
//! node records.
//!
//! Four watches fill it. Objects are trimmed as they arrive, and every change wakes the tasks that have subscribed to
//! the node or DaemonSet that it affects. The cache can lag behind the API server, so code whose safety depends on
//! fresh data reads from the API server instead.

mod pod_index;
mod site_index;

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::info;

use self::pod_index::PodIndex;
use self::site_index::SiteIndex;
use super::node_record::{self, NodeRecord, NodeRecords};
use super::notifier::KeyedNotifier;
use super::site::Site;
use super::{NodeInfo, NodeName, NodeRole, PodInfo, ResourceVersion, Uid, Update, watch_all};

/// Pods are large, and a page is held in memory untrimmed.
const POD_PAGE_SIZE: u32 = 200;

/// The cached objects, and the notifications of their changes.
#[derive(Default)]
pub struct InformerCache {
    nodes: RwLock<HashMap<NodeName, Arc<NodeInfo>>>,
    /// Locked only while `nodes` is.
    sites: RwLock<SiteIndex>,
    node_records: watch::Sender<NodeRecords>,
    daemon_sets: RwLock<HashMap<Uid, Arc<DaemonSet>>>,
    pods: RwLock<PodIndex>,
    pods_listed: watch::Sender<bool>,
    /// Fires when any node changes, or any node record.
    pub nodes_changed: watch::Sender<()>,
    /// Fires when any DaemonSet changes.
    pub daemon_sets_changed: watch::Sender<()>,
    /// Fires for a node when it changes, when a pod on it changes, or when the annotations of such a pod's DaemonSet
    /// change.
    pub node_changed: KeyedNotifier<NodeName>,
    /// Fires for a node when its site, or a member of that site, changes.
    pub site_changed: KeyedNotifier<NodeName>,
    /// Fires for a DaemonSet when it changes, when one of its pods changes, or when a pull pod for one of them changes.
    pub daemon_set_changed: KeyedNotifier<Uid>,
}

impl InformerCache {
    /// Starts the watches in `tasks`, and returns once all but Pods have been listed.
    ///
    /// Listing Pods takes far longer in a large cluster, and neither the webhooks nor connecting agents should wait for
    /// it. Code that needs pods calls [`Self::wait_for_pod_sync`].
    pub async fn start(tasks: &mut JoinSet<()>, client: &Client) -> Arc<Self> {
        let cache = Arc::new(Self::default());
        let mut nodes_changed = cache.nodes_changed.subscribe();
        let mut records_changed = cache.node_records.subscribe();
        let mut daemon_sets_changed = cache.daemon_sets_changed.subscribe();

        tasks.spawn(cache.clone().watch_nodes(client.clone()));
        tasks.spawn(cache.clone().watch_daemon_sets(client.clone()));
        tasks.spawn(cache.clone().watch_pods(client.clone()));

        // The first update of a watch is always its complete list.
        let _ = tokio::join!(nodes_changed.changed(), daemon_sets_changed.changed());
        // This starts last, because it also fires `nodes_changed`.
        tasks.spawn(cache.clone().watch_node_records(client.clone()));
        let _ = records_changed.changed().await;
        cache
    }

    /// Waits for the first complete list of pods. Until then the cache shows no pods at all.
    pub async fn wait_for_pod_sync(&self) {
        let _ = self.pods_listed.subscribe().wait_for(|listed| *listed).await;
    }

    pub fn node(&self, name: &NodeName) -> Option<Arc<NodeInfo>> {
        self.nodes.read().get(name).cloned()
    }

    /// All nodes, in no particular order.
    pub fn nodes(&self) -> Vec<Arc<NodeInfo>> {
        self.nodes.read().values().cloned().collect()
    }

    /// Returns `None` for a node that does not exist.
    pub fn site_of(&self, name: &NodeName) -> Option<Site> {
        let nodes = self.nodes.read();
        Some(self.sites.read().site_of(nodes.get(name)?))
    }

    /// Every node record, in no particular order.
    pub fn node_records(&self) -> HashMap<NodeName, Arc<NodeRecord>> {
        self.node_records.borrow().all()
    }

    pub fn has_node_record(&self, name: &NodeName) -> bool {
        self.node_records.borrow().get(name).is_some()
    }

    /// Why no pod on `node` may be replaced, if its Node has taken the place of an earlier one of the same name.
    pub fn upgrade_hold(&self, node: &NodeInfo) -> Option<String> {
        let record = self.node_records.borrow().get(&node.name)?;
        let name = &node.name;

        if record.awaits_conversion(node) && self.nodes().iter().any(|node| NodeRole::has_cloud_label(&node.labels)) {
            return Some(format!(
                "node {name} was an edge node, and has registered again as an unclassified node; \
                 run holdfast convert --edge-nodes {name}, or holdfast revoke {name}"
            ));
        }
        record.lost_suspensions(node).map(|_| format!("the suspensions of node {name} are being restored"))
    }

    pub fn daemon_set(&self, uid: &Uid) -> Option<Arc<DaemonSet>> {
        self.daemon_sets.read().get(uid).cloned()
    }

    /// All DaemonSets, whether or not Holdfast manages them, in no particular order.
    pub fn daemon_sets(&self) -> Vec<Arc<DaemonSet>> {
        self.daemon_sets.read().values().cloned().collect()
    }

    pub fn pod(&self, uid: &Uid) -> Option<Arc<PodInfo>> {
        self.pods.read().get(uid).cloned()
    }

    /// Whether the first complete list of pods has arrived.
    pub fn has_synced_pods(&self) -> bool {
        *self.pods_listed.borrow()
    }

    /// The highest `resourceVersion` of a pod that the cache has seen. A list of pods at this version or a later one
    /// includes every change that subscribers have been notified of.
    pub fn pods_version(&self) -> ResourceVersion {
        self.pods.read().latest_version()
    }

    /// The pods of the DaemonSet `owner` or, if `owner` is a pod, the pull pods that prepare its upgrade.
    pub fn pods_owned_by(&self, namespace: &str, owner: &Uid) -> Vec<Arc<PodInfo>> {
        let mut owned = self.pods.read().owned_by(owner);
        // Kubernetes does not stop a pod in another namespace from naming this owner.
        owned.retain(|pod| pod.namespace == namespace);
        owned
    }

    /// The pods that run on `node`, or that are waiting to be scheduled onto it by a DaemonSet.
    pub fn pods_on(&self, node: &NodeName) -> Vec<Arc<PodInfo>> {
        self.pods.read().on_node(node)
    }

    /// Every pull pod that prepares an upgrade.
    ///
    /// Anyone who may create pods can put the pull label on one. So a pull pod counts only if its owner is a pod in the
    /// same namespace that has upgrade state.
    pub fn pull_pods(&self) -> Vec<Arc<PodInfo>> {
        let pods = self.pods.read();
        let mut pull_pods = pods.pull_pods();
        pull_pods.retain(|pull_pod| {
            let owner = pull_pod.owner_uid().and_then(|uid| pods.get(uid));
            owner.is_some_and(|owner| owner.namespace == pull_pod.namespace && !owner.upgrade_state.is_empty())
        });
        pull_pods
    }

    /// Updates the cache with a pod that was just read or written, without waiting for the watch to deliver it.
    ///
    /// A pod that is not in the cache is not added, because the watch may already have reported its deletion.
    pub fn refresh_pod(&self, pod: &Pod) -> Arc<PodInfo> {
        let pod = Arc::new(PodInfo::from(pod));
        let mut pods = self.pods.write();

        let is_cached = pods.get(&pod.uid).is_some();
        if is_cached && pods.insert_if_newer(pod.clone()) {
            self.notify_pod_changed(&pods, &pod);
        }
        pod
    }

    async fn watch_nodes(self: Arc<Self>, client: Client) {
        let api = Api::<Node>::all(client);
        watch_all(api, Config::default(), NodeInfo::from, move |update| self.update_nodes(update)).await;
    }

    async fn watch_node_records(self: Arc<Self>, client: Client) {
        node_record::watch(client, |update| {
            self.node_records.send_modify(|records| records.update(update));
            self.nodes_changed.send_replace(());
        })
        .await;
    }

    async fn watch_daemon_sets(self: Arc<Self>, client: Client) {
        let api = Api::<DaemonSet>::all(client);
        watch_all(api, Config::default(), trim_daemon_set, move |update| self.update_daemon_sets(update)).await;
    }

    async fn watch_pods(self: Arc<Self>, client: Client) {
        let api = Api::<Pod>::all(client);
        let config = Config::default().page_size(POD_PAGE_SIZE);
        let trim = |pod: Pod| PodInfo::from(&pod);
        let apply = move |update| {
            self.update_pods(update);

            let is_first_list = self.pods_listed.send_if_modified(|listed| !std::mem::replace(listed, true));
            if is_first_list {
                info!("listed the pods");
            }
        };
        watch_all(api, config, trim, apply).await;
    }

    fn update_nodes(&self, update: Update<NodeInfo>) {
        let mut nodes = self.nodes.write();
        match update {
            Update::Listed(listed) => {
                *nodes = listed.into_iter().map(|node| (node.name.clone(), Arc::new(node))).collect();
                *self.sites.write() = SiteIndex::of(nodes.values().map(Arc::as_ref));
                self.site_changed.notify_all();
                self.node_changed.notify_all();
            }
            Update::Applied(node) => {
                // Most updates are heartbeats, which change nothing that `NodeInfo` keeps.
                let is_unchanged = nodes.get(&node.name).is_some_and(|cached| **cached == node);
                if is_unchanged {
                    return;
                }
                self.update_site(nodes.get(&node.name).map(Arc::as_ref), Some(&node));
                self.node_changed.notify(&node.name);
                nodes.insert(node.name.clone(), Arc::new(node));
            }
            Update::Deleted(node) => {
                self.node_changed.notify(&node.name);
                self.update_site(nodes.remove(&node.name).as_deref(), None);
            }
        }
        self.nodes_changed.send_replace(());
    }

    fn update_site(&self, old: Option<&NodeInfo>, new: Option<&NodeInfo>) {
        for member in self.sites.write().update(old, new) {
            self.site_changed.notify(&member);
        }
    }

    fn update_daemon_sets(&self, update: Update<Arc<DaemonSet>>) {
        let mut daemon_sets = self.daemon_sets.write();
        match update {
            Update::Listed(listed) => {
                *daemon_sets = listed.into_iter().map(|listed| (Uid::of(&listed.metadata), listed)).collect();
                self.daemon_set_changed.notify_all();
            }
            Update::Applied(daemon_set) => {
                let uid = Uid::of(&daemon_set.metadata);
                self.daemon_set_changed.notify(&uid);

                let annotations = &daemon_set.metadata.annotations;
                let annotations_changed =
                    daemon_sets.get(&uid).is_none_or(|old| old.metadata.annotations != *annotations);
                if annotations_changed {
                    let namespace = daemon_set.metadata.namespace.as_deref().unwrap_or_default();
                    for pod in self.pods_owned_by(namespace, &uid) {
                        self.node_changed.notify(&pod.node);
                    }
                }
                daemon_sets.insert(uid, daemon_set);
            }
            Update::Deleted(daemon_set) => {
                let uid = Uid::of(&daemon_set.metadata);
                self.daemon_set_changed.notify(&uid);
                daemon_sets.remove(&uid);
            }
        }
        self.daemon_sets_changed.send_replace(());
    }

    fn update_pods(&self, update: Update<PodInfo>) {
        let mut pods = self.pods.write();
        match update {
            Update::Listed(listed) => {
                *pods = PodIndex::default();
                for pod in listed {
                    pods.insert_if_newer(Arc::new(pod));
                }
                self.node_changed.notify_all();
                self.daemon_set_changed.notify_all();
            }
            Update::Applied(pod) => {
                let pod = Arc::new(pod);
                if pods.insert_if_newer(pod.clone()) {
                    self.notify_pod_changed(&pods, &pod);
                }
            }
            Update::Deleted(pod) => {
                pods.remove(&pod);
                self.notify_pod_changed(&pods, &pod);
            }
        }
    }

    /// Wakes the subscribers of the node and the DaemonSet that a change to `pod` affects.
    fn notify_pod_changed(&self, pods: &PodIndex, pod: &PodInfo) {
        // A node's subscribers have no interest in a pull pod: agents are not sent it, and it tolerates every taint.
        if pod.pulls_for.is_none() {
            self.node_changed.notify(&pod.node);
        }

        // A pull pod affects the DaemonSet of the pod whose upgrade it prepares.
        let upgraded_pod = pod.pulls_for_pod().and_then(|uid| pods.get(uid));
        let daemon_set = match upgraded_pod {
            Some(upgraded_pod) => &upgraded_pod.daemon_set,
            None => &pod.daemon_set,
        };
        if let Some(daemon_set) = daemon_set {
            self.daemon_set_changed.notify(&daemon_set.uid);
        }
    }
}

fn trim_daemon_set(mut daemon_set: DaemonSet) -> Arc<DaemonSet> {
    daemon_set.metadata.managed_fields = None;
    Arc::new(daemon_set)
}
