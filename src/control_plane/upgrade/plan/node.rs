//! One node's part in a rollout.
//!
//! A [`NodeSnapshot`] is what the controller observed about a node and the DaemonSet's pod on it. A
//! [`NodeAssessment`] is what the planner concludes from that, before it looks at any other node.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{Call, PlanInput, Setback};
use crate::control_plane::upgrade::reachability::Reachability;
use crate::control_plane::upgrade::rollout_state::{InFlightUpgrade, is_stable};
use crate::k8s::{NodeInfo, NodeName, PodInfo};
use crate::timer::{Timer, TimerName};
use crate::tunnel::registry::Presence;
use crate::upgrade_api::Suspension;
use crate::upgrade_api::state::PodUpgradeState;

/// How long a node, a pod or an agent has to recover before the planner concludes anything from its state.
const GRACE_PERIOD: Timer = Timer::from_secs(TimerName::UnreadyGrace, 30);
/// A new pod that is not ready after this long, with no reason given, is reported as the cause of a halt.
const START_DEADLINE: SignedDuration = SignedDuration::from_mins(5);

/// What the controller observed about one node and the DaemonSet's pod on it.
#[derive(Clone, Debug)]
pub struct NodeSnapshot {
    pub name: NodeName,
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
    /// The state that is stored on its pod, with the newest revision as the target.
    pub state: PodUpgradeState,
    pub in_flight: Option<&'a InFlightUpgrade>,
    pub reachability: Reachability,
    pub needs_agent_approval: bool,
    /// Its pod is not of the newest revision, and is not terminating.
    pub is_outdated: bool,
    /// It is outdated, and the rollout expects to upgrade it, rather than skipping it as offline or suspended.
    pub is_pending: bool,
    /// Its kubelet reports that the pod does not work, and the node has not only just come back online.
    pub is_broken: bool,
    /// What has gone wrong with its upgrade, as a clause such as "its pod till-x has crashed".
    pub failure: Option<String>,
    /// Its upgrade to an earlier revision failed, and there is another revision to try.
    pub needs_repair: bool,
    pub uses_budget: bool,
    /// The index of its wave.
    pub wave: usize,
}

impl<'a> NodeAssessment<'a> {
    pub fn of(snapshot: &'a NodeSnapshot, input: &PlanInput<'a>) -> Self {
        let pod = snapshot.pod.as_deref();
        let in_flight = input.rollout_state.in_flight.get(&snapshot.name);
        let observed_reachability = Reachability::of(snapshot.node.as_deref(), snapshot.agent);
        let node_is_ready = observed_reachability.is_node_ready();
        let is_suspended = snapshot.suspension.is_some();
        let is_outdated = pod.is_some_and(|pod| pod.revision != input.newest.revision && !pod.terminating);

        // After an outage a kubelet can take a minute to report on its pods. Until it has, they count as they did
        // while the node was offline: they are not broken, and they use no budget.
        let awaits_kubelet = pod.is_some_and(|pod| pod.awaiting_kubelet && !pod.terminating);
        let stays_unready = pod_stays_unready(snapshot, input);
        let is_broken = stays_unready && !awaits_kubelet;

        let failure = match in_flight {
            Some(upgrade) => in_flight_failure(upgrade, snapshot, input),
            None if is_broken && !is_outdated => pod.and_then(|pod| pod_failure(pod, true)),
            None => None,
        };
        let is_unverified = in_flight.zip(pod).is_some_and(|(upgrade, pod)| upgrade.needs_to_verify(pod));
        let needs_repair = is_outdated && is_unverified && (is_broken || failure.is_some());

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
        let is_pending = is_outdated && !is_suspended && is_expected_online;

        let uses_budget = match in_flight {
            Some(upgrade) => !upgrade.budget_exempt || failure.is_some(),
            None => {
                let is_unavailable = pod.is_none_or(|pod| !pod.ready || pod.terminating);
                let is_unrelated_to_rollout = stays_unready && (is_outdated || awaits_kubelet);
                is_unavailable && node_is_ready && !is_suspended && !is_unrelated_to_rollout
            }
        };

        Self {
            snapshot,
            state: pod.map(|pod| PodUpgradeState::for_target(input.newest, pod)).unwrap_or_default(),
            in_flight,
            reachability,
            needs_agent_approval,
            is_outdated,
            is_pending,
            is_broken,
            failure,
            needs_repair,
            uses_budget,
            wave: wave_index(snapshot, input),
        }
    }

    /// Whether the last plan found an obstacle that concerns this node alone.
    pub fn is_held_back(&self) -> bool {
        self.state.obstacle().is_some() || self.snapshot.setback(Call::Update).is_some()
    }

    /// Whether it runs the newest revision, and that pod has been ready for long enough.
    pub fn has_verified_pod(&self, input: &PlanInput) -> bool {
        let Some(pod) = &self.snapshot.pod else { return false };
        let runs_newest = !pod.terminating && !self.is_outdated;
        let upgrade_has_ended = self.in_flight.is_none() && self.reachability.is_node_ready();
        runs_newest && upgrade_has_ended && is_stable(pod, input.now, input.min_ready)
    }

    /// Whether the node's health says anything about the newest revision. That of a node which became unreachable
    /// during the rollout of an earlier revision does not.
    pub fn is_testing_newest(&self, input: &PlanInput) -> bool {
        !self.is_outdated && self.in_flight.is_none_or(|upgrade| upgrade.revision == input.newest.revision)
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
        self.in_flight.is_none() && pod.terminating && pod.revision != input.newest.revision
    }
}

/// Whether the pod is not ready although both it and its node have had time to recover.
fn pod_stays_unready(snapshot: &NodeSnapshot, input: &PlanInput) -> bool {
    let (Some(node), Some(pod)) = (&snapshot.node, &snapshot.pod) else { return false };
    let node_has_recovered = node.ready && input.has_elapsed(node.ready_changed_at, GRACE_PERIOD.signed());
    let pod_should_be_ready =
        input.has_elapsed(pod.ready_changed_at, GRACE_PERIOD.signed()) || pod.first_stuck_reason().is_some();
    node_has_recovered && pod_should_be_ready && !pod.ready
}

/// What has gone wrong with an in-flight upgrade, if anything.
fn in_flight_failure(upgrade: &InFlightUpgrade, snapshot: &NodeSnapshot, input: &PlanInput) -> Option<String> {
    let node_is_ready = snapshot.node.as_ref().is_some_and(|node| node.ready);
    let new_pod = snapshot.pod.as_deref().filter(|pod| upgrade.needs_to_verify(pod) && !pod.terminating);

    if upgrade.node_deletion.is_some() && (!node_is_ready || new_pod.is_none()) {
        return Some("its Node was deleted before its new pod was verified".into());
    }
    if !node_is_ready {
        return Some("it went offline before its new pod was verified".into());
    }
    if let Some(pod) = new_pod {
        let is_overdue = input.has_elapsed(pod.created, START_DEADLINE);
        let setback = snapshot.setback(Call::Verify).filter(|setback| setback.is_permanent || is_overdue);
        return pod_failure(pod, is_overdue).or_else(|| Some(format!("its pod {} {}", pod.name, setback?.message())));
    }

    let is_overdue = input.has_elapsed(upgrade.started_at, START_DEADLINE);
    is_overdue.then(|| format!("it has had no new pod for {START_DEADLINE:#}"))
}

/// What is wrong with a pod of an upgraded node, if anything. `is_overdue` says that its time to start is over.
fn pod_failure(pod: &PodInfo, is_overdue: bool) -> Option<String> {
    let has_recovered = pod.ready && is_overdue;
    let cause = if pod.has_restarted() && !has_recovered {
        "has crashed".into()
    } else if let Some(stuck) = pod.first_stuck_reason() {
        // Kubernetes' message is left out, because it changes with every retry.
        format!("does not start ({:.64})", stuck.reason)
    } else if is_overdue && !pod.ready {
        "is not ready".into()
    } else {
        return None;
    };
    Some(format!("its pod {} {cause}", pod.name))
}

/// The position of the node's wave in the policy. A node that is in no named wave comes after all of them.
fn wave_index(snapshot: &NodeSnapshot, input: &PlanInput) -> usize {
    let Some(waves) = &input.policy.waves else { return 0 };

    let mut labels = snapshot.node.iter().flat_map(|node| &node.labels);
    let label = labels.find(|(key, _)| key.eq_ignore_ascii_case(&waves.label));
    let position = label.and_then(|(_, value)| waves.names.iter().position(|name| name.eq_ignore_ascii_case(value)));
    position.unwrap_or(waves.names.len())
}
