//! This node's pods, and their true addresses and readiness. This module does no I/O.
//!
//! The pods come from the kubelet's list and watch. Their states do not, because the cluster's copy is out of date after
//! a reboot and during an outage. They come from the kubelet's own status writes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::endpoints::DnsPod;
use crate::edge::offline_api::{self, Accounts, Tier};
use crate::edge::pod_state::{PodState, PodStates};
use crate::k8s::Uid;

/// A kubelet that starts reports each running pod with a readiness probe as not ready, until the probe has run. With the
/// default period, that takes up to 10 s.
const FIRST_PROBES: Duration = Duration::from_secs(15);
/// A graceful shutdown that takes longer has been cancelled. The cluster must then learn that its pods need replacing.
const MAX_SHUTDOWN: Duration = Duration::from_mins(15);

/// The kubelet bypasses the proxy while that is upgraded, and the node keeps its DNS pod meanwhile. After a longer bypass,
/// that pod may have been replaced unseen.
const BRIEF_BYPASS: Duration = Duration::from_mins(5);

#[derive(Clone)]
pub struct LocalPod {
    pub uid: Uid,
    pub namespace: String,
    pub name: String,
    /// Its service account, as `NAMESPACE/NAME`.
    pub account: String,
    /// Set if it reads the API through the proxy.
    pub tier: Option<Tier>,
    /// Whether a restart of its containers does no harm.
    pub may_restart: bool,
    pub is_kube_proxy: bool,
    /// Its ports in the form of an EndpointSlice, if it is this node's DNS server and is not terminating.
    dns_ports: Option<Vec<Value>>,
    /// Its state according to the cluster.
    listed_state: PodState,
}

impl LocalPod {
    pub fn read(pod: &Value, accounts: &Accounts) -> Self {
        let metadata = &pod["metadata"];
        let text = |field: &str| metadata[field].as_str().unwrap_or_default();
        let account = offline_api::account_of(pod);

        let is_node_dns = offline_api::is_node_dns(pod);
        // The replicas of the cluster's own CoreDNS could all restart at once.
        let is_cluster_dns = account == offline_api::COREDNS && !is_node_dns;
        Self {
            uid: text("uid").into(),
            namespace: text("namespace").into(),
            name: text("name").into(),
            account,
            tier: accounts.select(pod),
            may_restart: pod["spec"]["restartPolicy"] == "Always" && !is_cluster_dns,
            is_kube_proxy: offline_api::is_kube_proxy(pod),
            dns_ports: (is_node_dns && metadata["deletionTimestamp"].is_null()).then(|| named_ports(pod)),
            listed_state: PodState::of(&pod["status"]),
        }
    }
}

fn named_ports(pod: &Value) -> Vec<Value> {
    let ports = pod["spec"]["containers"][0]["ports"].as_array().into_iter().flatten();
    ports
        .map(|port| json!({"name": port["name"], "port": port["containerPort"], "protocol": port["protocol"]}))
        .collect()
}

/// Where the kubelet got the status against which it computes its next patch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadFrom {
    ApiServer,
    /// The proxy answered with an empty status, so the patch has the whole status.
    Proxy,
}

/// What to do with a status patch.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    Forward,
    /// It is not a difference to the cluster's status, which it could therefore corrupt.
    Refuse,
    /// It must not reach the cluster yet, for this reason. The kubelet repeats it every 10 s.
    HoldBack(&'static str),
}

pub struct LocalPods {
    pods: BTreeMap<Uid, LocalPod>,
    is_listed: bool,
    /// `None` while the kubelet bypasses the proxy, which then knows less than the cluster does.
    states: Option<Arc<PodStates>>,
    /// The kubelet's last read of each pod, until its patch arrives.
    reads: BTreeMap<Uid, (PodState, ReadFrom)>,
    /// The pods that were ready when the kubelet started, until it has confirmed that.
    unprobed: BTreeSet<Uid>,
    kubelet_started: Option<Instant>,
    bypass_started: Option<Instant>,
    /// When the kubelet first stopped a pod because the node is shutting down.
    shutdown_started: Option<Instant>,
}

impl LocalPods {
    pub fn new(states: Option<PodStates>) -> Self {
        Self {
            pods: BTreeMap::new(),
            is_listed: false,
            states: states.map(Arc::new),
            reads: BTreeMap::new(),
            unprobed: BTreeSet::new(),
            kubelet_started: None,
            bypass_started: None,
            shutdown_started: None,
        }
    }

    /// Takes the pods that an earlier process has stored.
    pub fn restore(&mut self, pods: impl IntoIterator<Item = LocalPod>) {
        self.pods.extend(pods.into_iter().map(|pod| (pod.uid.clone(), pod)));
    }

    /// Takes a list that the kubelet has received.
    pub fn replace(&mut self, pods: Vec<LocalPod>) {
        self.pods = pods.into_iter().map(|pod| (pod.uid.clone(), pod)).collect();
        self.is_listed = true;
        self.reads.retain(|uid, _| self.pods.contains_key(uid));

        match &mut self.states {
            Some(states) => Arc::make_mut(states).retain(|uid, _| self.pods.contains_key(uid)),
            // The kubelet has been writing to kube-apiserver directly, so the list is up to date.
            None => {
                let listed = self.pods.values().map(|pod| (pod.uid.clone(), pod.listed_state.clone()));
                self.states = Some(Arc::new(listed.collect()));
            }
        }
    }

    pub fn put(&mut self, pod: LocalPod) {
        self.pods.insert(pod.uid.clone(), pod);
    }

    pub fn remove(&mut self, uid: &Uid) {
        self.pods.remove(uid);
        self.reads.remove(uid);
        if let Some(states) = &mut self.states {
            Arc::make_mut(states).remove(uid);
        }
    }

    pub fn note_bypass(&mut self, now: Instant) {
        if self.states.take().is_some() || self.bypass_started.is_none() {
            self.bypass_started = Some(now);
        }
    }

    /// Notes the status that the kubelet has just read.
    pub fn note_read(&mut self, uid: Uid, state: PodState, source: ReadFrom) {
        self.reads.insert(uid, (state, source));
    }

    pub fn note_kubelet_start(&mut self, now: Instant) {
        let states = self.states.iter().flat_map(|states| states.iter());
        self.unprobed = states.filter(|(_, state)| state.ready).map(|(uid, _)| uid.clone()).collect();
        self.kubelet_started = Some(now);
        self.shutdown_started = None;
    }

    /// Applies the `status` of the kubelet's patch.
    pub fn note_patch(&mut self, uid: &Uid, status: &Value, now: Instant) -> Verdict {
        // The read is missing if the proxy was restarted in between.
        let as_listed = self.pods.get(uid).map(|pod| pod.listed_state.clone()).unwrap_or_default();
        let (read, source) = self.reads.remove(uid).unwrap_or((as_listed, ReadFrom::ApiServer));
        let new = read.patched(status);

        if let Some(states) = &mut self.states {
            let only_loses_readiness = !new.ready && states.get(uid).is_some_and(|old| old.addresses == new.addresses);
            let has_just_started = self.kubelet_started.is_some_and(|started| now - started < FIRST_PROBES);
            if only_loses_readiness && has_just_started && self.unprobed.contains(uid) {
                return Verdict::HoldBack("the kubelet has just started, and may not have probed the pod yet");
            }
            self.unprobed.remove(uid);
            Arc::make_mut(states).insert(uid.clone(), new);
        }

        // The pod would stay failed, and after a boot with no link no controller could replace it.
        let is_shutdown = matches!(status["reason"].as_str(), Some("Terminated" | "NodeShutdown"));
        if is_shutdown {
            self.note_shutdown(now);
            if self.is_shutting_down(now) {
                return Verdict::HoldBack("the node is shutting down, and the pod is to start again when it boots");
            }
        }
        if source == ReadFrom::ApiServer { Verdict::Forward } else { Verdict::Refuse }
    }

    pub fn note_shutdown(&mut self, now: Instant) {
        self.shutdown_started.get_or_insert(now);
    }

    pub fn is_shutting_down(&self, now: Instant) -> bool {
        self.shutdown_started.is_some_and(|started| now - started < MAX_SHUTDOWN)
    }

    /// Whether the kubelet has listed its pods since this process started.
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn get(&self, uid: &Uid) -> Option<&LocalPod> {
        self.pods.get(uid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &LocalPod> {
        self.pods.values()
    }

    pub fn states(&self) -> Option<Arc<PodStates>> {
        self.states.clone()
    }

    /// While the kubelet bypasses the proxy, this goes by the addresses that the pods had before.
    pub fn has_address(&self, address: &IpAddr) -> bool {
        match &self.states {
            Some(states) => states.values().any(|state| state.addresses.contains(address)),
            None => self.iter().any(|pod| pod.listed_state.addresses.contains(address)),
        }
    }

    /// This node's DNS servers that are ready. There are two for a moment while one is replaced.
    pub fn dns_pods(&self, now: Instant) -> Vec<DnsPod> {
        let is_brief_bypass = self.bypass_started.is_some_and(|started| now - started < BRIEF_BYPASS);
        let ready_dns_pod = |pod: &LocalPod| {
            let ports = pod.dns_ports.clone()?;
            let state = match &self.states {
                Some(states) => states.get(&pod.uid),
                None => is_brief_bypass.then_some(&pod.listed_state),
            };
            let state = state.filter(|state| state.ready)?;
            Some(DnsPod { name: pod.name.clone(), uid: pod.uid.clone(), addresses: state.addresses.clone(), ports })
        };
        self.iter().filter_map(ready_dns_pod).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(address: &str) -> Value {
        json!({"podIPs": [{"ip": address}], "conditions": [{"type": "Ready", "status": "True"}]})
    }

    fn listed_at(address: &str) -> Vec<LocalPod> {
        vec![LocalPod::read(&json!({"metadata": {"uid": "till"}, "status": status(address)}), &Accounts::default())]
    }

    fn has(pods: &LocalPods, address: &str) -> bool {
        pods.has_address(&address.parse().unwrap())
    }

    #[test]
    fn after_a_boot_only_the_kubelets_own_writes_count() {
        let mut pods = LocalPods::new(Some(PodStates::new()));
        let till = Uid::from("till");
        pods.replace(listed_at("10.0.0.2"));
        assert!(!has(&pods, "10.0.0.2"));

        pods.note_read(till.clone(), PodState::default(), ReadFrom::Proxy);
        assert_eq!(pods.note_patch(&till, &status("10.0.0.3"), Instant::now()), Verdict::Refuse);

        // The link returns, and the cluster still has the old address.
        pods.replace(listed_at("10.0.0.2"));
        pods.note_read(till, PodState::of(&status("10.0.0.2")), ReadFrom::ApiServer);
        assert!(has(&pods, "10.0.0.3") && !has(&pods, "10.0.0.2"));
    }

    /// What becomes of a patch to a ready pod, this long after the kubelet has started.
    fn patch(pods: &mut LocalPods, status_patch: Value, after: Duration) -> Verdict {
        pods.note_read("till".into(), PodState::of(&status("10.0.0.2")), ReadFrom::ApiServer);
        pods.note_patch(&"till".into(), &status_patch, pods.kubelet_started.unwrap() + after)
    }

    fn after_kubelet_restart() -> LocalPods {
        let mut pods = LocalPods::new(None);
        pods.replace(listed_at("10.0.0.2"));
        pods.note_kubelet_start(Instant::now());
        pods
    }

    #[test]
    fn restarted_kubelet_makes_no_pod_unready_before_it_has_probed() {
        let mut pods = after_kubelet_restart();
        let unready = json!({"conditions": [{"type": "Ready", "status": "False"}]});
        let is_ready = |pods: &LocalPods| pods.states().unwrap()[&Uid::from("till")].ready;

        assert!(matches!(patch(&mut pods, unready.clone(), Duration::ZERO), Verdict::HoldBack(_)));
        assert!(is_ready(&pods));
        assert_eq!(patch(&mut pods, unready.clone(), FIRST_PROBES), Verdict::Forward);
        assert!(!is_ready(&pods));

        let mut probed = after_kubelet_restart();
        assert_eq!(patch(&mut probed, json!({}), Duration::ZERO), Verdict::Forward);
        assert_eq!(patch(&mut probed, unready, Duration::ZERO), Verdict::Forward);
    }

    #[test]
    fn shutdown_stops_a_pods_traffic_but_is_kept_from_the_cluster_unlike_an_eviction() {
        let mut pods = after_kubelet_restart();
        let failed = |reason: &str| json!({"phase": "Failed", "reason": reason});

        assert!(matches!(patch(&mut pods, failed("Terminated"), Duration::ZERO), Verdict::HoldBack(_)));
        assert!(!has(&pods, "10.0.0.2"));
        assert_eq!(patch(&mut pods, failed("Evicted"), Duration::ZERO), Verdict::Forward);
        assert_eq!(patch(&mut pods, failed("Terminated"), MAX_SHUTDOWN), Verdict::Forward);
    }

    #[test]
    fn patch_whose_read_was_missed_applies_to_the_listed_status() {
        let mut pods = LocalPods::new(Some(PodStates::new()));
        pods.replace(listed_at("10.0.0.2"));

        assert_eq!(pods.note_patch(&"till".into(), &json!({}), Instant::now()), Verdict::Forward);
        assert!(has(&pods, "10.0.0.2"));
    }

    #[test]
    fn dns_pod_is_used_through_a_brief_bypass_only() {
        let metadata = json!({"namespace": "kube-system", "labels": crate::keys::label::for_component("dns")});
        let mut pods = LocalPods::new(None);
        pods.restore([LocalPod::read(
            &json!({"metadata": metadata, "status": status("10.0.0.2")}),
            &Accounts::default(),
        )]);

        let start = Instant::now();
        for (elapsed, expected) in [(Duration::ZERO, 1), (BRIEF_BYPASS, 0)] {
            pods.note_bypass(start + elapsed);
            assert_eq!(pods.dns_pods(start + elapsed).len(), expected);
        }
    }

    #[test]
    fn after_a_bypass_the_clusters_states_are_taken_over() {
        let mut pods = LocalPods::new(Some(PodStates::new()));
        pods.note_bypass(Instant::now());
        assert_eq!(pods.states(), None);

        pods.replace(listed_at("10.0.0.2"));
        assert!(has(&pods, "10.0.0.2"));
    }
}
