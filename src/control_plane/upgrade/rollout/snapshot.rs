//! Gathers the planner's input for one DaemonSet, from the informer cache and the session registry.
//!
//! Comparing one snapshot with the next also reveals the pods that something else has replaced.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::scope::Scope;
use super::worker::Worker;
use crate::control_plane::upgrade::plan::{self, NodeSnapshot, Plan, PlanInput, PullStatus, Step};
use crate::control_plane::upgrade::protocol::Cluster;
use crate::control_plane::upgrade::revisions::Revisions;
use crate::control_plane::upgrade::rollout_state::RolloutState;
use crate::k8s::events::Severity;
use crate::k8s::{NodeName, PodInfo, Revision};
use crate::keys;
use crate::upgrade_api::Suspension;
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::state::{PodUpgradeState, UpgradeRequest};

impl Worker {
    /// The DaemonSet's pods on the nodes of the scope.
    pub(super) fn pods_in(&self, scope: &Scope) -> Vec<Arc<PodInfo>> {
        let cache = &self.context.cache;
        let Some(nodes) = scope else { return cache.pods_owned_by(&self.namespace, &self.uid) };

        let is_own = |pod: &Arc<PodInfo>| {
            pod.daemon_set.as_ref().is_some_and(|owner| owner.uid == self.uid) && pod.namespace == self.namespace
        };
        nodes.keys().flat_map(|node| cache.pods_on(node)).filter(is_own).collect()
    }

    /// Every node that has one of `pods` or is among `others`, in order of name. [`Self::plan`] adds their pulls.
    pub(super) fn snapshot_nodes<'a>(
        &self,
        pods: Vec<Arc<PodInfo>>,
        others: impl Iterator<Item = &'a NodeName>,
    ) -> Vec<NodeSnapshot> {
        let mut pod_by_node: BTreeMap<NodeName, Option<Arc<PodInfo>>> =
            others.map(|node| (node.clone(), None)).collect();

        // A node can have two pods for a while. One that is not terminating counts first, and then the newer one.
        let rank = |pod: &PodInfo| (!pod.terminating, pod.created);
        for pod in pods {
            let chosen = pod_by_node.entry(pod.node.clone()).or_default();
            if chosen.as_ref().is_none_or(|chosen| rank(chosen) < rank(&pod)) {
                *chosen = Some(pod);
            }
        }

        pod_by_node.into_iter().map(|(name, pod)| self.snapshot_node(name, pod)).collect()
    }

    fn snapshot_node(&self, name: NodeName, pod: Option<Arc<PodInfo>>) -> NodeSnapshot {
        let node = self.context.cache.node(&name);
        let agent = self.context.registry.presence(&name);
        let suspension = node.as_ref().zip(pod.as_ref()).and_then(|(node, pod)| Suspension::find(node, pod));
        let hold = node.as_ref().and_then(|node| self.context.cache.upgrade_hold(node));
        let denial = pod.as_ref().and_then(|pod| self.approval_pollers.get(&pod.uid)?.denial());
        let setbacks = pod.as_ref().map(|pod| self.setbacks.of(&pod.uid)).unwrap_or_default();
        NodeSnapshot {
            name,
            count: 1,
            node,
            agent,
            pod,
            suspension,
            hold,
            denial,
            pull: PullStatus::None,
            has_other_pull: false,
            setbacks,
        }
    }

    /// Adds the pulls to `nodes`, calls the planner, and reserves the pull slots that the plan uses.
    ///
    /// The slots stay locked throughout, so that two workers cannot both count on the same free ones.
    pub(super) fn plan<'a>(
        &self,
        policy: &'a Policy,
        revisions: &'a Revisions,
        unusable_revisions: &'a BTreeMap<Revision, String>,
        rollout_state: &'a RolloutState,
        nodes: &'a mut [NodeSnapshot],
    ) -> Plan<'a> {
        let cache = &self.context.cache;
        let mut slots = self.context.pulls.lock_slots(cache, &self.namespace);
        for node in nodes.iter_mut() {
            if let Some(pod) = &node.pod {
                node.pull = slots.status_for(cache, pod);
                node.has_other_pull = slots.node_has_other_pull(pod);
            }
        }

        let plan = plan::plan(&PlanInput {
            policy,
            revisions,
            unusable_revisions,
            min_ready: self.min_ready(),
            is_agent: self.namespace == keys::NAMESPACE && self.daemon_set.name_any() == keys::object::AGENT,
            rollout_state,
            nodes,
            pull_slots: slots.free,
            now: Timestamp::now(),
        });

        for action in plan.actions.iter().filter(|action| action.step == Step::StartPull) {
            slots.reserve(action.pod);
        }
        plan
    }

    /// Forgets the pods of the scope's nodes that have been deleted.
    pub(super) fn forget_deleted_nodes(&mut self, scope: &Scope) {
        let exists = |node: &NodeName| self.context.cache.node(node).is_some();
        match scope {
            None => self.last_seen_pods.retain(|node, _| exists(node)),
            Some(nodes) => {
                nodes.keys().filter(|node| !exists(node)).for_each(|node| drop(self.last_seen_pods.remove(node)))
            }
        }
    }

    /// Deals with each node whose pod is another than in the last snapshot.
    pub(super) async fn notice_new_pods(&mut self, nodes: &mut [NodeSnapshot], rollout_state: &RolloutState) {
        for node in nodes {
            let Some(pod) = &mut node.pod else { continue };
            match self.last_seen_pods.get(&node.name).filter(|previous| previous.uid != pod.uid) {
                Some(previous) if previous.revision == pod.revision => {
                    match self.pass_on_request(previous, pod).await {
                        Ok(written) => *pod = written,
                        // The next reconcile tries again.
                        Err(_) => continue,
                    }
                }
                Some(previous) => self.warn_if_unplanned(previous, pod, rollout_state).await,
                None => {}
            }
            self.last_seen_pods.insert(node.name.clone(), pod.clone());
        }
    }

    /// A request is stored on the pod, but is meant for the node. A pinned pod is re-created without fulfilling it, as
    /// after a shutdown of the node.
    async fn pass_on_request(&self, previous: &PodInfo, pod: &Arc<PodInfo>) -> kube::Result<Arc<PodInfo>> {
        let mut state = PodUpgradeState::from_pod(pod);
        if state.request.is_none() {
            let pending = PodUpgradeState::from_pod(previous).pending_request().cloned();
            state.request = pending.map(|request| UpgradeRequest { uid: pod.uid.clone(), ..request });
        }
        self.write_pod_state(pod, &state).await
    }

    /// Unless it is pinned, a DaemonSet creates pods of its newest revision, whoever deleted the old one.
    async fn warn_if_unplanned(&self, previous: &PodInfo, pod: &PodInfo, rollout_state: &RolloutState) {
        let (name, previous, current) = (&pod.node, &previous.revision, &pod.revision);
        let cause = match rollout_state.in_flight.get(name) {
            Some(upgrade) if upgrade.revision == *current => return,
            Some(upgrade) => format!("the DaemonSet changed before the upgrade to {} had finished", upgrade.revision),
            None => "something other than Holdfast deleted the old pod".into(),
        };
        let message = format!("node {name} had an unplanned upgrade from revision {previous} to {current}: {cause}");
        self.record_daemon_set_event(Severity::Warning, "UnplannedUpgrade", &message).await;
    }
}
