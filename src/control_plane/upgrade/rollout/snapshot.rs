//! Gathers the planner's input for one DaemonSet, from the informer cache and the session registry.
//!
//! Comparing one snapshot with the next also reveals the upgrades that the controller did not plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::worker::Worker;
use crate::control_plane::upgrade::plan::{self, NodeSnapshot, Plan, PlanInput, PullStatus, Step};
use crate::control_plane::upgrade::rollout_state::RolloutState;
use crate::k8s::events::Severity;
use crate::k8s::{NodeName, PodInfo};
use crate::keys;
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::{Suspension, TargetRevision};

impl Worker {
    /// Every node that has a pod or is among `others`, in order of name. [`Self::plan`] adds their pulls.
    pub(super) fn snapshot_nodes<'a>(&self, others: impl Iterator<Item = &'a NodeName>) -> Vec<NodeSnapshot> {
        let mut pod_by_node: BTreeMap<NodeName, Option<Arc<PodInfo>>> =
            others.map(|node| (node.clone(), None)).collect();

        // A node can have two pods for a while. One that is not terminating counts first, and then the newer one.
        let rank = |pod: &PodInfo| (!pod.terminating, pod.created);
        for pod in self.context.cache.pods_owned_by(&self.namespace, &self.uid) {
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
        newest: &'a TargetRevision,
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
            newest,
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

    /// Records an Event for each node whose pod has changed to a revision that the controller did not plan.
    ///
    /// That can happen because a DaemonSet always creates pods of its newest revision, whoever deleted the old one.
    pub(super) async fn warn_of_unplanned_upgrades(&mut self, nodes: &[NodeSnapshot], rollout_state: &RolloutState) {
        self.last_seen_revisions.retain(|node, _| self.context.cache.node(node).is_some());

        for node in nodes {
            let Some(pod) = &node.pod else { continue };
            let (name, current) = (&node.name, &pod.revision);
            let previous = self.last_seen_revisions.insert(name.clone(), current.clone());
            let Some(previous) = previous.filter(|previous| previous != current) else { continue };

            let cause = match rollout_state.in_flight.get(name) {
                Some(upgrade) if upgrade.revision == *current => continue,
                Some(upgrade) => {
                    format!("the DaemonSet changed before the upgrade to {} had finished", upgrade.revision)
                }
                None => "something other than Holdfast deleted the old pod".into(),
            };
            let message =
                format!("node {name} had an unplanned upgrade from revision {previous} to {current}: {cause}");
            self.record_daemon_set_event(Severity::Warning, "UnplannedUpgrade", &message).await;
        }
    }
}
