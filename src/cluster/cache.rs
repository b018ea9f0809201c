//! Each replica's view of the cluster's nodes, DaemonSets and pods. It may lag; what must not is read live.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::signals::Signals;
use super::{NodeFacts, NodeName, PodFacts, Uid, Update, Version, follow};

#[derive(Default)]
pub struct Cache {
    nodes: RwLock<HashMap<NodeName, Arc<NodeFacts>>>,
    daemon_sets: RwLock<HashMap<Uid, Arc<DaemonSet>>>,
    pods: RwLock<Pods>,
    pods_listed: watch::Sender<bool>,
    /// Any node changed.
    pub nodes_changed: watch::Sender<()>,
    /// Any DaemonSet changed.
    pub daemon_sets_changed: watch::Sender<()>,
    /// This node, a pod on it or the annotations of that pod's DaemonSet changed.
    pub node_changed: Signals<NodeName>,
    /// This DaemonSet, a pod of it or a pull for one changed.
    pub daemon_set_changed: Signals<Uid>,
}

impl Cache {
    /// Returns once nodes and DaemonSets have been listed. Pods take far longer, and no webhook or agent waits for them.
    pub async fn start(tasks: &mut JoinSet<()>, client: &Client) -> Arc<Self> {
        let cache = Arc::new(Self::default());
        let (mut nodes, mut daemon_sets) = (cache.nodes_changed.subscribe(), cache.daemon_sets_changed.subscribe());

        let this = cache.clone();
        tasks.spawn(follow(Api::<Node>::all(client.clone()), Config::default(), NodeFacts::from, move |update| {
            this.update_nodes(update)
        }));
        let this = cache.clone();
        tasks.spawn(follow(Api::all(client.clone()), Config::default(), trim_daemon_set, move |update| {
            this.update_daemon_sets(update)
        }));
        let this = cache.clone();
        let trim = |pod: Pod| PodFacts::from(&pod);
        tasks.spawn(follow(Api::all(client.clone()), Config::default().page_size(200), trim, move |update| {
            this.update_pods(update);
            if this.pods_listed.send_if_modified(|listed| !std::mem::replace(listed, true)) {
                tracing::info!("listed the pods");
            }
        }));
        let _ = tokio::join!(nodes.changed(), daemon_sets.changed());
        cache
    }

    /// Until then the cache shows no pods at all.
    pub async fn until_pods_are_listed(&self) {
        let _ = self.pods_listed.subscribe().wait_for(|listed| *listed).await;
    }

    pub fn node(&self, name: &NodeName) -> Option<Arc<NodeFacts>> {
        self.nodes.read().get(name).cloned()
    }

    pub fn nodes(&self) -> Vec<Arc<NodeFacts>> {
        self.nodes.read().values().cloned().collect()
    }

    pub fn daemon_set(&self, uid: &Uid) -> Option<Arc<DaemonSet>> {
        self.daemon_sets.read().get(uid).cloned()
    }

    pub fn daemon_sets(&self) -> Vec<Arc<DaemonSet>> {
        self.daemon_sets.read().values().cloned().collect()
    }

    pub fn pod(&self, uid: &Uid) -> Option<Arc<PodFacts>> {
        self.pods.read().all.get(uid).cloned()
    }

    /// A list of pods that is no older than this shows every change that has been signalled.
    pub fn pods_version(&self) -> Version {
        self.pods.read().version
    }

    /// A DaemonSet's pods, or the pull pods that prepare a pod's upgrade.
    pub fn pods_of(&self, namespace: &str, owner: &Uid) -> Vec<Arc<PodFacts>> {
        let pods = self.pods.read();
        let mut owned = pods.look_up(pods.by_owner.get(owner));
        // Nothing stops a pod in another namespace from naming this owner.
        owned.retain(|pod| pod.namespace == namespace);
        owned
    }

    pub fn pods_on(&self, node: &NodeName) -> Vec<Arc<PodFacts>> {
        let pods = self.pods.read();
        pods.look_up(pods.by_node.get(node))
    }

    /// The pull pods that prepare some upgrade.
    pub fn pulls(&self) -> Vec<Arc<PodFacts>> {
        let pods = self.pods.read();
        let mut pulls = pods.look_up(Some(&pods.pulls));
        // Anyone who may create pods can put the label on one.
        pulls.retain(|pull| {
            let served = owner_of(pull).and_then(|uid| pods.all.get(uid));
            served.is_some_and(|served| served.namespace == pull.namespace && !served.marks.is_empty())
        });
        pulls
    }

    /// Takes in a pod that was just read or written, ahead of the watch. One that has gone is not brought back.
    pub fn refresh_pod(&self, pod: &Pod) -> Arc<PodFacts> {
        let pod = Arc::new(PodFacts::from(pod));
        let mut pods = self.pods.write();
        if pods.all.contains_key(&pod.uid) && pods.put(pod.clone()) {
            self.announce(&pods, &pod);
        }
        pod
    }

    fn update_nodes(&self, update: Update<NodeFacts>) {
        let mut nodes = self.nodes.write();
        match update {
            Update::All(all) => {
                *nodes = all.into_iter().map(|node| (node.name.clone(), Arc::new(node))).collect();
                self.node_changed.raise_all();
            }
            // Most updates are heartbeats.
            Update::Put(node) if nodes.get(&node.name).is_some_and(|known| **known == node) => return,
            Update::Put(node) => {
                self.node_changed.raise(&node.name);
                nodes.insert(node.name.clone(), Arc::new(node));
            }
            Update::Gone(node) => {
                self.node_changed.raise(&node.name);
                nodes.remove(&node.name);
            }
        }
        self.nodes_changed.send_replace(());
    }

    fn update_daemon_sets(&self, update: Update<(Uid, Arc<DaemonSet>)>) {
        let mut daemon_sets = self.daemon_sets.write();
        match update {
            Update::All(all) => {
                *daemon_sets = all.into_iter().collect();
                self.daemon_set_changed.raise_all();
            }
            Update::Put((uid, daemon_set)) => {
                self.daemon_set_changed.raise(&uid);
                if daemon_sets.get(&uid).is_none_or(|old| old.metadata.annotations != daemon_set.metadata.annotations) {
                    let namespace = daemon_set.metadata.namespace.as_deref().unwrap_or_default();
                    self.pods_of(namespace, &uid).iter().for_each(|pod| self.node_changed.raise(&pod.node));
                }
                daemon_sets.insert(uid, daemon_set);
            }
            Update::Gone((uid, _)) => {
                self.daemon_set_changed.raise(&uid);
                daemon_sets.remove(&uid);
            }
        }
        self.daemon_sets_changed.send_replace(());
    }

    fn update_pods(&self, update: Update<PodFacts>) {
        let mut pods = self.pods.write();
        match update {
            Update::All(all) => {
                *pods = Pods::default();
                for pod in all {
                    pods.put(Arc::new(pod));
                }
                self.node_changed.raise_all();
                self.daemon_set_changed.raise_all();
            }
            Update::Put(pod) => {
                let pod = Arc::new(pod);
                if pods.put(pod.clone()) {
                    self.announce(&pods, &pod);
                }
            }
            Update::Gone(pod) => {
                pods.remove(&pod.uid);
                pods.version = pods.version.max(pod.version);
                self.announce(&pods, &pod);
            }
        }
    }

    fn announce(&self, pods: &Pods, pod: &PodFacts) {
        // No agent is told of a pull pod, and it tolerates every taint.
        if pod.pulls_for.is_none() {
            self.node_changed.raise(&pod.node);
        }
        let served = pod.pulls_for.as_ref().and_then(|(uid, _)| pods.all.get(uid)).map_or(pod, |served| served);
        if let Some(owner) = &served.daemon_set {
            self.daemon_set_changed.raise(&owner.uid);
        }
    }
}

fn trim_daemon_set(mut daemon_set: DaemonSet) -> (Uid, Arc<DaemonSet>) {
    daemon_set.metadata.managed_fields = None;
    (Uid::of(&daemon_set.metadata), Arc::new(daemon_set))
}

#[derive(Default)]
struct Pods {
    all: HashMap<Uid, Arc<PodFacts>>,
    version: Version,
    by_owner: HashMap<Uid, HashSet<Uid>>,
    by_node: HashMap<NodeName, HashSet<Uid>>,
    pulls: HashSet<Uid>,
}

impl Pods {
    fn look_up(&self, uids: Option<&HashSet<Uid>>) -> Vec<Arc<PodFacts>> {
        uids.into_iter().flatten().filter_map(|uid| self.all.get(uid).cloned()).collect()
    }

    /// Whether `pod` was news.
    fn put(&mut self, pod: Arc<PodFacts>) -> bool {
        if self.all.get(&pod.uid).is_some_and(|known| known.version >= pod.version) {
            return false;
        }
        self.remove(&pod.uid);
        self.version = self.version.max(pod.version);
        if let Some(owner) = owner_of(&pod) {
            self.by_owner.entry(owner.clone()).or_default().insert(pod.uid.clone());
        }
        if pod.pulls_for.is_some() {
            self.pulls.insert(pod.uid.clone());
        }
        self.by_node.entry(pod.node.clone()).or_default().insert(pod.uid.clone());
        self.all.insert(pod.uid.clone(), pod);
        true
    }

    fn remove(&mut self, uid: &Uid) {
        let Some(pod) = self.all.remove(uid) else { return };
        self.pulls.remove(uid);
        unindex(&mut self.by_node, &pod.node, uid);
        if let Some(owner) = owner_of(&pod) {
            unindex(&mut self.by_owner, owner, uid);
        }
    }
}

fn owner_of(pod: &PodFacts) -> Option<&Uid> {
    pod.daemon_set.as_ref().map(|owner| &owner.uid).or(pod.pulls_for.as_ref().map(|(uid, _)| uid))
}

fn unindex<K: Eq + Hash>(index: &mut HashMap<K, HashSet<Uid>>, key: &K, uid: &Uid) {
    if index.get_mut(key).is_some_and(|uids| uids.remove(uid) && uids.is_empty()) {
        index.remove(key);
    }
}
