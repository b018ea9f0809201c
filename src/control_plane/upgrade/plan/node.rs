//! One node's part in a rollout.
//!
//! A [`NodeSnapshot`] is what the controller observed about a node and the DaemonSet's pod on it. A
//! [`NodeAssessment`] is what the planner concludes from that, before it looks at any other node.

use std::sync::Arc;

use super::goal::{Direction, Goal};
use super::health::{Evidence, Failure, GRACE_PERIOD, Health};
use super::{Call, PlanInput, Setback};
use crate::control_plane::upgrade::reachability::Reachability;
use crate::control_plane::upgrade::rollout_state::{History, InFlightUpgrade, is_stable};
use crate::k8s::{NodeInfo, NodeName, PodInfo};
use crate::tunnel::registry::Presence;
use crate::upgrade_api::Suspension;

/// What the controller observed about one node and the DaemonSet's pod on it.
#[derive(Clone, Debug)]
pub struct NodeSnapshot {
    pub name: NodeName,
    /// How many nodes it stands for. That is more than one only for the first member of a [group](super::Groups).
    pub count: usize,
    /// `None` if the informer cache has no such Node.
    pub node: Option<Arc<NodeInfo>>,
    /// Whether the node's agent has a tunnel session.
    pub agent: Presence,
    pub pod: Option<Arc<PodInfo>>,
    pub suspension: Option<Suspension>,
    /// Why its pod must stay for now, if its Node has taken the place of an earlier one.
    pub hold: Option<String>,
    pub denial: Option<Denial>,
    pub pull: PullStatus,
    /// The node is pulling images for another pod of the same namespace.
    pub has_other_pull: bool,
    pub setbacks: Vec<Setback>,
}

impl NodeSnapshot {
    pub fn setback(&self, call: Call) -> Option<&Setback> {
        self.setbacks.iter().find(|setback| setback.call == call)
    }

    /// Whether `call` may be made now: it has not been failing, or it is time to try again.
    pub fn may_call(&self, call: Call) -> bool {
        self.setback(call).is_none_or(|setback| setback.retry_is_due)
    }
}

/// Why a node did not approve the last attempt to replace its pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Denial {
    pub reason: String,
    /// The agent was asked. Otherwise only the node's heartbeat was checked.
    pub by_agent: bool,
}

/// The state of the pull pod that fetches the images for a pod's upgrade.
#[derive(Clone, Debug)]
pub enum PullStatus {
    None,
    /// It has been created, but is not in the informer cache yet.
    Starting,
    /// It is in the informer cache. It may be running or have finished.
    Exists(Arc<PodInfo>),
}

impl PullStatus {
    pub fn has_started(&self) -> bool {
        matches!(self, Self::Starting | Self::Exists(_))
    }
}

/// What the planner concludes about one node.
pub(super) struct NodeAssessment<'a> {
    pub snapshot: &'a NodeSnapshot,
    pub goal: Goal<'a>,
    pub in_flight: Option<&'a InFlightUpgrade>,
    pub reachability: Reachability,
    pub needs_agent_approval: bool,
    /// Its pod is not of the newest revision, and is not terminating.
    pub is_outdated: bool,
    /// It was rolled back from the newest revision, and nobody has asked for that again.
    pub is_rolled_back: bool,
    /// Its pod is not at its goal, and the rollout expects to replace it, rather than skipping the node as offline,
    /// suspended or rolled back.
    pub is_pending: bool,
    /// Its kubelet reports that the pod does not work, and the node has not only just come back online.
    pub is_broken: bool,
    /// Its pod came from an upgrade that is still in flight.
    pub is_unverified: bool,
    /// What has gone wrong with its upgrade, or with its pod of the newest revision.
    pub failure: Option<Failure>,
    /// Its pod fails, and there is another revision to try.
    pub needs_repair: bool,
    pub uses_budget: bool,
    /// Its health stays as it is until the node or the pod changes.
    pub is_steady: bool,
    /// The index of its wave.
    pub wave: usize,
}

impl<'a> NodeAssessment<'a> {
    pub fn of(snapshot: &'a NodeSnapshot, health: Health, history: &History, input: &PlanInput<'a>) -> Self {
        let pod = snapshot.pod.as_deref();
        let running_pod = pod.filter(|pod| !pod.terminating);
        let newest = &input.revisions.newest.revision;
        let in_flight = input.rollout_state.in_flight.get(&snapshot.name);
        let observed_reachability = Reachability::of(snapshot.node.as_deref(), snapshot.agent);
        let node_is_ready = observed_reachability.is_node_ready();
        let is_suspended = snapshot.suspension.is_some();

        let goal = Goal::of(running_pod, &health, history, input);
        let is_outdated = running_pod.is_some_and(|pod| pod.revision != *newest);
        let pin = running_pod.and_then(|pod| input.rollout_state.pin_of(pod));
        let is_rolled_back = is_outdated
            && goal.direction == Direction::Upgrade
            && goal.request.is_none()
            && pin.is_some_and(|pin| pin.rolled_back_from.as_ref() == Some(newest));
        let must_move = running_pod.is_some_and(|pod| pod.revision != goal.target.revision) && !is_rolled_back;

        // A pod that has crashed only once, and runs again, is worth repairing only if its revision has failed.
        let revision_has_failed = pod.is_some_and(|pod| history.failure(&pod.revision).is_some());
        let is_down = pod.is_some_and(|pod| !pod.ready);
        let keeps_crashing =
            health.is_crashing && (is_down || revision_has_failed || health.evidence() == Evidence::Conclusive);
        let is_broken = health.is_broken || keeps_crashing;

        let is_unverified = in_flight.zip(pod).is_some_and(|(upgrade, pod)| upgrade.needs_to_verify(pod));
        let upgrade_has_failed = is_unverified && (is_broken || health.failure.is_some());
        let needs_repair = must_move && (upgrade_has_failed || keeps_crashing || (is_broken && revision_has_failed));
        let failure = health.failure.filter(|_| in_flight.is_some() || !is_outdated);

        // A broken agent could never approve its own repair.
        let agent_is_broken = input.is_agent && snapshot.agent != Presence::Connected && (is_broken || needs_repair);
        let is_edge = snapshot.node.as_ref().is_some_and(|node| node.role.is_edge());
        let needs_agent_approval = node_is_ready && is_edge && !agent_is_broken;
        let reachability = if agent_is_broken { observed_reachability.ignoring_agent() } else { observed_reachability };

        let is_expected_online = match reachability {
            Reachability::Online => true,
            Reachability::AgentDisconnected { since } => !input.has_elapsed(since, GRACE_PERIOD.signed()),
            Reachability::Offline => false,
        };
        let is_pending = must_move && !is_suspended && is_expected_online;

        let uses_budget = match in_flight {
            Some(upgrade) => !upgrade.budget_exempt || failure.is_some(),
            None => {
                let is_unavailable = running_pod.is_none_or(|pod| !pod.ready) || failure.is_some();
                // Until its kubelet has reported after an outage, a pod counts as it did while the node was offline.
                let awaits_kubelet = health.stays_unready && !health.is_broken;
                let is_unrelated_to_rollout = awaits_kubelet || (is_broken && (is_outdated || must_move));
                is_unavailable && node_is_ready && !is_suspended && !is_unrelated_to_rollout
            }
        };

        Self {
            snapshot,
            goal,
            in_flight,
            reachability,
            needs_agent_approval,
            is_outdated,
            is_rolled_back,
            is_pending,
            is_broken,
            is_unverified,
            failure,
            needs_repair,
            uses_budget,
            is_steady: health.is_steady,
            wave: wave_index(snapshot, input),
        }
    }

    /// Whether the last plan found an obstacle that concerns this node alone.
    pub fn is_held_back(&self) -> bool {
        self.goal.state.obstacle().is_some() || self.snapshot.setback(Call::Update).is_some()
    }

    /// Whether it runs the newest revision, and that pod has been ready for long enough.
    pub fn has_verified_pod(&self, input: &PlanInput) -> bool {
        let Some(pod) = &self.snapshot.pod else { return false };
        let runs_newest = !pod.terminating && !self.is_outdated;
        let upgrade_has_ended = self.in_flight.is_none() && self.reachability.is_node_ready();
        runs_newest && upgrade_has_ended && self.failure.is_none() && is_stable(pod, input.now, input.min_ready)
    }

    /// Whether the node's health says anything about the newest revision. That of a node which became unreachable
    /// during the rollout of an earlier revision does not.
    pub fn is_testing_newest(&self, input: &PlanInput) -> bool {
        !self.is_outdated && self.in_flight.is_none_or(|upgrade| upgrade.revision == input.revisions.newest.revision)
    }

    /// Whether its failure is more than a pod that may still be starting.
    pub fn is_failing(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| self.in_flight.is_some() || failure.evidence > Evidence::None)
    }

    pub fn is_failing_on_newest(&self, input: &PlanInput) -> bool {
        self.failure.is_some() && self.is_testing_newest(input)
    }

    /// A Node that was deleted during its upgrade has lost its labels, so it counts as a member of every wave.
    pub fn is_in_wave(&self, index: usize) -> bool {
        self.wave == index || self.in_flight.is_some_and(|upgrade| upgrade.node_deletion.is_some())
    }

    /// Whether something other than Holdfast has deleted its outdated pod, which is still terminating.
    pub fn has_unplanned_deletion(&self, input: &PlanInput) -> bool {
        let Some(pod) = &self.snapshot.pod else { return false };
        self.in_flight.is_none() && pod.terminating && pod.revision != input.revisions.newest.revision
    }
}

/// The position of the node's wave in the policy. A node that is in no named wave comes after all of them.
fn wave_index(snapshot: &NodeSnapshot, input: &PlanInput) -> usize {
    let Some(waves) = &input.policy.waves else { return 0 };

    let mut labels = snapshot.node.iter().flat_map(|node| &node.labels);
    let label = labels.find(|(key, _)| key.eq_ignore_ascii_case(&waves.label));
    let position = label.and_then(|(_, value)| waves.names.iter().position(|name| name.eq_ignore_ascii_case(value)));
    position.unwrap_or(waves.names.len())
}
