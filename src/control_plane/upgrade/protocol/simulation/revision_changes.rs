//! What users do to a pinned DaemonSet in the simulation, and the promises about when a node changes its revision.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::world::World;
use crate::control_plane::upgrade::plan::fixture::Scenario;
use crate::control_plane::upgrade::service::target;
use crate::k8s::{NodeName, PodInfo, Revision, Uid};
use crate::upgrade_api::command::CommandContext;
use crate::upgrade_api::state::PodUpgradeState;
use crate::upgrade_api::{UpgradeCommand, Verb};

/// For one release, a node is replaced unasked at most for a plan made just before it, to take back its earlier revision,
/// for the upgrade, and to take that back.
const MAX_REPLACEMENTS_PER_RELEASE: usize = 4;

pub struct RevisionChanges {
    seed: u64,
    last_pods: BTreeMap<NodeName, Arc<PodInfo>>,
    /// The target of each node's last deleted pod, until the new pod is there.
    expected: BTreeMap<NodeName, Revision>,
    /// How often a node's pod was replaced unasked, by the DaemonSet's generation, since the last request for it.
    replacements: BTreeMap<(NodeName, Option<i64>), usize>,
    evicted: BTreeSet<Uid>,
    pub rollbacks: usize,
    pub pods_that_came_back: usize,
}

impl RevisionChanges {
    pub fn new(seed: u64, live: &Scenario) -> Self {
        let last_pods = live.nodes.iter().map(|node| (node.name.clone(), node.pod.clone().unwrap())).collect();
        let (expected, replacements, evicted) = Default::default();
        Self { seed, last_pods, expected, replacements, evicted, rollbacks: 0, pods_that_came_back: 0 }
    }

    /// A controller deletes `pod`.
    pub fn note_deletion(&mut self, pod: &PodInfo, live: &Scenario) {
        let (seed, node) = (self.seed, &pod.node);
        let state = PodUpgradeState::from_pod(pod);
        let target = state.target.clone().unwrap();
        self.rollbacks += usize::from(target.rollback);
        self.expected.insert(node.clone(), target.revision);

        let count = self.replacements.entry((node.clone(), live.revisions.generation)).or_default();
        *count = if state.pending_request().is_some() { 0 } else { *count + 1 };
        assert!(*count <= MAX_REPLACEMENTS_PER_RELEASE, "seed {seed}: node {node} goes back and forth");
    }

    pub fn note_creation(&mut self, pod: Arc<PodInfo>, live: &Scenario) {
        let (seed, node, revision) = (self.seed, &pod.node, &pod.revision);
        let last = self.last_pods.insert(node.clone(), pod.clone()).unwrap();
        let expected = self.expected.remove(node);
        if !live.policy.is_pinned {
            return;
        }

        // A pod can also be evicted just as its replacement is being recorded.
        let was_to_go = |old_pod: &Uid| *old_pod == last.uid || self.evicted.contains(old_pod);
        let upgrade = live.rollout_state.in_flight.get(node).filter(|upgrade| was_to_go(&upgrade.old_pod));
        let expected = expected.as_ref().unwrap_or(&last.revision);
        let is_planned = upgrade.is_some_and(|upgrade| upgrade.revision == *revision);
        assert!(revision == expected || is_planned, "seed {seed}: node {node} has got {revision}, not {expected}");
        self.pods_that_came_back += usize::from(*revision == last.revision && revision != live.newest());
    }
}

impl World {
    /// Deletes a pinned pod, as a user or a drain does.
    pub fn evict(&mut self, node: usize) {
        let is_pinned = self.live.rollout_state.pin(&self.live.nodes[node].name).is_some();
        if let Some(pod) = self.pod(node).filter(|pod| is_pinned && !pod.terminating) {
            self.revision_changes.evicted.insert(pod.uid.clone());
            self.update_pod(node, |pod| pod.terminating = true);
        }
    }

    /// Records a user's command, as the `UpgradeService` does.
    pub fn request(&mut self, node: usize, verb: Verb) {
        let Some(pod) = self.pod(node).filter(|pod| !pod.terminating && !self.is_suspended(node)) else { return };
        let Scenario { policy, revisions, rollout_state, now, .. } = &self.live;
        let command = UpgradeCommand { verb, ..Default::default() };
        let Ok(Some(target)) = target::choose(&command, &pod, policy, revisions, rollout_state) else { return };

        let context = CommandContext {
            pod: &pod,
            newest: &revisions.newest.revision,
            target,
            target_is_taken_back: policy.rolls_back && rollout_state.history.has_failed_conclusively(&target.revision),
            suspension: None,
            node_is_online: true,
            now: *now,
        };
        let state = command.decide("ann", false, &context).unwrap();
        self.update_pod(node, |pod| pod.upgrade_state = state.to_stored());
    }

    /// Whether a pod still crashes at a revision that has been taken back, although it has one to go back to.
    pub fn has_pod_to_take_back(&self) -> bool {
        let Scenario { policy, rollout_state: state, nodes, .. } = &self.live;
        let mut crashing = nodes.iter().flat_map(|node| &node.pod).filter(|pod| pod.last_crash().is_some());
        let must_go_back = |pod: &Arc<PodInfo>| {
            state.history.has_failed_conclusively(&pod.revision) && state.fallback_for(pod, &state.history).is_some()
        };
        policy.rolls_back && crashing.any(must_go_back)
    }
}
