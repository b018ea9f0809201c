//! Keeps a rollout within its budget when the record of an in-flight upgrade would otherwise be lost.
//!
//! That can happen in two ways. The rollout state's ConfigMap is damaged or deleted, and is then rebuilt from the pods.
//! Or a Node is deleted, which must not make the controller forget that a revision failed there. These functions do no
//! I/O. Where they cannot tell whether a pod was verified, they assume that it was not.

use jiff::{SignedDuration, Timestamp};

use super::plan::NodeSnapshot;
use super::rollout_state::{InFlightUpgrade, NodeDeletion, RolloutState};
use crate::k8s::{NodeInfo, PodInfo, Revision};
use crate::upgrade_api::Phase;
use crate::upgrade_api::state::PodUpgradeState;

/// How long a deleted Node keeps its share of the budget in any case, since it may be about to register again.
const DELETED_NODE_GRACE: SignedDuration = SignedDuration::from_mins(5);
/// A pod is taken as verified if its node stayed online for this long after its start, on top of `minReadySeconds`.
const VERIFIED_WITHIN: SignedDuration = SignedDuration::from_mins(5);

/// One DaemonSet, as far as these functions need it.
pub struct Rollout<'a> {
    pub nodes: &'a [NodeSnapshot],
    pub newest: &'a Revision,
    pub min_ready: SignedDuration,
    pub now: Timestamp,
}

impl Rollout<'_> {
    fn pods(&self) -> impl Iterator<Item = &PodInfo> {
        self.nodes.iter().filter_map(|node| node.pod.as_deref())
    }

    fn has_outdated_pod(&self) -> bool {
        self.pods().any(|pod| pod.revision != *self.newest)
    }

    /// A record that any pod on its node has to pass verification to end.
    fn unverified_upgrade(&self) -> InFlightUpgrade {
        InFlightUpgrade { revision: self.newest.clone(), started_at: self.now, ..Default::default() }
    }

    /// A rollout state with a record for each node that may have had one. No wave has passed in it.
    ///
    /// `nodes` must include the Ready nodes that the DaemonSet selects but has no pod on.
    pub fn rebuild(&self) -> RolloutState {
        let is_unfinished = self.has_outdated_pod();
        let mut state = RolloutState::default();
        for snapshot in self.nodes {
            let is_in_flight = match (&snapshot.pod, &snapshot.node) {
                (None, _) => is_unfinished,
                (Some(pod), _) if pod.terminating => true,
                // Its deletion may be on its way.
                (Some(pod), _) if PodUpgradeState::from_pod(pod).phase == Phase::Replacing => {
                    state.start_upgrade(pod, self.newest, false, self.now);
                    continue;
                }
                (Some(pod), Some(node)) => (is_unfinished || node.ready) && self.may_be_unverified(pod, node),
                (Some(_), None) => false,
            };
            if is_in_flight {
                state.in_flight.insert(snapshot.name.clone(), self.unverified_upgrade());
            }
        }
        state
    }

    fn may_be_unverified(&self, pod: &PodInfo, node: &NodeInfo) -> bool {
        let last_online = if node.ready { self.now } else { node.ready_changed_at };
        let had_time_to_be_verified = last_online.duration_since(pod.created) > VERIFIED_WITHIN + self.min_ready;
        pod.revision == *self.newest && (!had_time_to_be_verified || (node.ready && has_failed(pod)))
    }

    /// Marks the in-flight upgrades whose Node has been deleted. A failing pod of the newest revision that had been
    /// verified gets such a record too, because it counted against the budget only while its Node was Ready.
    pub fn note_deleted_nodes(&self, state: &mut RolloutState) {
        for snapshot in self.nodes {
            let pod = snapshot.pod.as_deref();
            let pod_had_failed = pod.is_some_and(|pod| pod.revision == *self.newest && has_failed(pod));
            // The cache may never show the moment in between.
            let was_created_again =
                snapshot.node.as_ref().zip(pod).is_some_and(|(node, pod)| node.created > pod.created);
            if snapshot.node.is_some() && !(was_created_again && pod_had_failed) {
                continue;
            }

            let upgrade = match state.in_flight.get_mut(&snapshot.name) {
                Some(upgrade) => upgrade,
                None if pod_had_failed && self.has_outdated_pod() => {
                    state.in_flight.entry(snapshot.name.clone()).or_insert(self.unverified_upgrade())
                }
                None => continue,
            };
            upgrade.node_deletion.get_or_insert(NodeDeletion { at: self.now, pod_had_failed });
        }
    }

    /// Whether an upgrade must stay in flight because its Node was deleted, even though no new pod is expected.
    ///
    /// A pod that had failed is remembered until the revision works on another node, or is superseded.
    pub fn remembers(&self, upgrade: &InFlightUpgrade) -> bool {
        let Some(deletion) = &upgrade.node_deletion else { return false };
        if upgrade.revision != *self.newest || !self.has_outdated_pod() {
            return false;
        }

        let works_elsewhere = self.pods().any(|pod| pod.revision == *self.newest && pod.ready && !pod.has_restarted());
        self.now.duration_since(deletion.at) < DELETED_NODE_GRACE || (deletion.pod_had_failed && !works_elsewhere)
    }
}

/// Whether the pod's own kubelet has reported that it is not ready.
fn has_failed(pod: &PodInfo) -> bool {
    let has_reported =
        pod.first_stuck_reason().is_some() || pod.containers.iter().any(|container| container.image_present);
    !pod.ready && !pod.awaiting_kubelet && has_reported
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control_plane::upgrade::plan::fixture::{Scenario, crash, time};

    fn rollout(scenario: &Scenario) -> Rollout<'_> {
        let Scenario { nodes, min_ready, now, .. } = scenario;
        Rollout { nodes, newest: scenario.newest(), min_ready: *min_ready, now: *now }
    }

    fn upgrade(scenario: &mut Scenario, node: usize, at: i64) -> &mut PodInfo {
        let pod = scenario.nodes[node].pod_mut();
        pod.revision = "v2".into();
        pod.created = time(at);
        pod
    }

    #[test]
    fn rebuilt_state_has_every_node_whose_upgrade_may_be_in_flight() {
        let mut scenario = Scenario::new(9, &[]);
        scenario.nodes[0].pod = None;
        scenario.nodes[1].pod_mut().terminating = true;
        let replacing = PodUpgradeState::default().with_phase(Phase::Replacing, "");
        scenario.nodes[2].pod_mut().upgrade_state = replacing.to_stored();
        upgrade(&mut scenario, 3, -10);
        crash(upgrade(&mut scenario, 4, -3000));
        upgrade(&mut scenario, 5, -3000);
        scenario.nodes[5].set_online(false, time(-2950));
        // These two were verified long ago, and the last has not been upgraded.
        upgrade(&mut scenario, 6, -3000);
        upgrade(&mut scenario, 7, -3000);
        scenario.nodes[7].set_online(false, time(-100));

        let state = rollout(&scenario).rebuild();
        let nodes: Vec<_> = state.in_flight.keys().map(|node| node.as_str()).collect();
        assert_eq!(nodes, ["n0", "n1", "n2", "n3", "n4", "n5"]);
    }

    /// Deletes node `n0` after its upgrade, and then its pod. Returns its record.
    fn delete_upgraded_node(scenario: &mut Scenario) -> Option<InFlightUpgrade> {
        scenario.nodes[0].node = None;
        let mut state = scenario.rollout_state.clone();
        rollout(scenario).note_deleted_nodes(&mut state);
        scenario.nodes[0].pod = None;
        state.in_flight.remove(&"n0".into())
    }

    #[test]
    fn failure_on_a_deleted_node_counts_until_the_revision_works_elsewhere_or_is_superseded() {
        let mut scenario = Scenario::new(3, &[]);
        crash(upgrade(&mut scenario, 0, -3000));
        let record = delete_upgraded_node(&mut scenario).unwrap();
        scenario.now = time(86400);
        assert!(rollout(&scenario).remembers(&record));

        let mut superseded = scenario.clone();
        superseded.release("v3");
        assert!(!rollout(&superseded).remembers(&record));
        upgrade(&mut scenario, 1, 0);
        assert!(!rollout(&scenario).remembers(&record));
    }

    #[test]
    fn deleted_node_whose_pod_had_not_failed_counts_only_if_unverified_and_only_for_a_while() {
        let mut scenario = Scenario::new(2, &[]);
        let old_pod = scenario.nodes[0].pod_mut().clone();
        upgrade(&mut scenario, 0, 0);
        assert_eq!(delete_upgraded_node(&mut scenario.clone()), None);

        scenario.rollout_state.start_upgrade(&old_pod, &"v2".into(), false, time(0));
        let record = delete_upgraded_node(&mut scenario).unwrap();
        for (now, is_remembered) in [(299, true), (300, false)] {
            scenario.now = time(now);
            assert_eq!(rollout(&scenario).remembers(&record), is_remembered);
        }
    }
}
