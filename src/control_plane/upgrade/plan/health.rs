//! Decides whether the pod on one node works, whichever revision it has and whatever is planned for it.

use jiff::{SignedDuration, Timestamp};

use super::{Call, NodeSnapshot, PlanInput};
use crate::control_plane::upgrade::rollout_state::{InFlightUpgrade, is_stable};
use crate::k8s::{Crash, NodeInfo, PodInfo};
use crate::timer::{Timer, TimerName};

/// How long a node, a pod or an agent has to recover before the planner concludes anything from its state.
pub(super) const GRACE_PERIOD: Timer = Timer::from_secs(TimerName::UnreadyGrace, 30);
/// A pod that fails after this long does not get its revision taken back. The cause is more likely elsewhere, and the
/// previous revision may no longer fit the pod's data.
const ROLLBACK_HORIZON: SignedDuration = SignedDuration::from_hours(24);
/// Many programs exit once, because something that they need is not up yet.
const EXITS_OF_A_CRASH_LOOP: i32 = 2;

/// How much a failure on one node says about the revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// Nothing yet. The node may have lost power, or the pod may still be starting.
    None,
    /// The pod has crashed or cannot start. That counts toward halting the rollout.
    Suspicious,
    /// The pod keeps crashing, or its deadline has passed. That counts toward taking the revision back.
    Conclusive,
}

#[derive(Clone)]
pub(super) struct Failure {
    /// A clause such as "its pod till-x has crashed (exit code 1)".
    pub cause: String,
    pub evidence: Evidence,
}

impl Failure {
    fn new(evidence: Evidence, cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), evidence }
    }
}

pub(super) struct Health {
    /// The pod is not ready, although both it and its node have had time to recover.
    pub stays_unready: bool,
    /// So says its kubelet. After an outage a kubelet can take a minute to report on its pods.
    pub is_broken: bool,
    /// A container has crashed, and has not run for long enough since. The pod may be ready at the moment.
    pub is_crashing: bool,
    /// Only a change in the cluster can change any of this.
    pub is_settled: bool,
    /// It is settled and not crashing, and the node has not just come back online, which hides a crash for a while.
    pub is_steady: bool,
    pub failure: Option<Failure>,
}

impl Health {
    pub fn of(snapshot: &NodeSnapshot, input: &PlanInput) -> Self {
        let pod = snapshot.pod.as_deref().filter(|pod| !pod.terminating);
        let stays_unready = pod_stays_unready(snapshot, input);
        let is_broken = stays_unready && !pod.is_some_and(|pod| pod.awaiting_kubelet);
        let crash = snapshot.node.as_deref().zip(pod).and_then(|(node, pod)| recent_crash(node, pod, input));

        let failure = match (input.rollout_state.in_flight.get(&snapshot.name), pod) {
            (Some(upgrade), _) => in_flight_failure(upgrade, snapshot, crash, input),
            (None, Some(pod)) if is_broken || crash.is_some() => late_failure(snapshot, pod, crash, input),
            (None, _) => None,
        };

        let ready_node = snapshot.node.as_deref().filter(|node| node.ready);
        let is_stable = snapshot.pod.as_ref().is_some_and(|pod| is_stable(pod, input.now, input.min_ready));
        let is_settled = ready_node.is_none() || (is_stable && failure.is_none());
        let is_steady = is_settled && crash.is_none() && ready_node.is_none_or(|node| has_recovered(node, input));
        Self { stays_unready, is_broken, is_crashing: crash.is_some(), is_settled, is_steady, failure }
    }

    pub fn evidence(&self) -> Evidence {
        self.failure.as_ref().map_or(Evidence::None, |failure| failure.evidence)
    }
}

fn has_recovered(node: &NodeInfo, input: &PlanInput) -> bool {
    node.ready && input.has_elapsed(node.ready_changed_at, GRACE_PERIOD.signed())
}

fn pod_stays_unready(snapshot: &NodeSnapshot, input: &PlanInput) -> bool {
    let (Some(node), Some(pod)) = (&snapshot.node, &snapshot.pod) else { return false };
    let pod_should_be_ready =
        input.has_elapsed(pod.ready_changed_at, GRACE_PERIOD.signed()) || pod.first_stuck_reason().is_some();
    has_recovered(node, input) && pod_should_be_ready && !pod.ready
}

/// A crash from before the node came back online does not count once the container runs again, because it may have been
/// the node's shutdown.
fn recent_crash<'a>(node: &NodeInfo, pod: &'a PodInfo, input: &PlanInput) -> Option<&'a Crash> {
    if !has_recovered(node, input) || pod.awaiting_kubelet {
        return None;
    }
    let is_since_outage = |crash: &Crash| crash.at.duration_since(node.ready_changed_at) > GRACE_PERIOD.signed();
    let crashes = pod.containers.iter().filter_map(|container| container.crash.as_deref());
    let recent = crashes.filter(|crash| !crash.has_recovered(input.now) && (crash.is_down || is_since_outage(crash)));
    recent.max_by_key(|crash| crash.exits)
}

/// What has gone wrong with an in-flight upgrade, if anything.
fn in_flight_failure(
    upgrade: &InFlightUpgrade,
    snapshot: &NodeSnapshot,
    crash: Option<&Crash>,
    input: &PlanInput,
) -> Option<Failure> {
    let node_is_ready = snapshot.node.as_ref().is_some_and(|node| node.ready);
    let new_pod = snapshot.pod.as_deref().filter(|pod| upgrade.needs_to_verify(pod) && !pod.terminating);
    let deadline = input.policy.progress_deadline;
    let is_overdue = input.has_elapsed(new_pod.map_or(upgrade.started_at, |pod| pod.created), deadline);

    if upgrade.node_deletion.is_some() && (!node_is_ready || new_pod.is_none()) {
        return Some(Failure::new(Evidence::None, "its Node was deleted before its new pod was verified"));
    }
    if !node_is_ready {
        let evidence = if is_overdue && new_pod.is_some() { Evidence::Conclusive } else { Evidence::None };
        return Some(Failure::new(evidence, "it went offline before its new pod was verified"));
    }
    let Some(pod) = new_pod else {
        return is_overdue.then(|| Failure::new(Evidence::None, format!("it has had no new pod for {deadline:#}")));
    };

    pod_failure(pod, crash, is_overdue && !pod.ready, input).or_else(|| {
        if pod.has_restarted() && !is_overdue {
            return Some(Failure::new(Evidence::None, format!("its pod {} has restarted", pod.name)));
        }
        let setback = snapshot.setback(Call::Verify).filter(|setback| setback.is_permanent || is_overdue)?;
        Some(Failure::new(Evidence::None, format!("its pod {} {}", pod.name, setback.message())))
    })
}

/// What is wrong with a pod that has no upgrade in flight, because it was verified or Holdfast did not cause it.
fn late_failure(snapshot: &NodeSnapshot, pod: &PodInfo, crash: Option<&Crash>, input: &PlanInput) -> Option<Failure> {
    let node_ready_since = snapshot.node.as_ref().map_or(Timestamp::MIN, |node| node.ready_changed_at);
    let unready_since = pod.ready_changed_at.max(node_ready_since);
    let is_overdue = !pod.ready && input.has_elapsed(unready_since, input.policy.progress_deadline);

    let not_ready = || Failure::new(Evidence::None, format!("its pod {} is not ready", pod.name));
    let mut failure = pod_failure(pod, crash, is_overdue, input).unwrap_or_else(not_ready);
    if input.has_elapsed(pod.created, ROLLBACK_HORIZON.max(input.policy.progress_deadline.saturating_mul(2))) {
        failure.evidence = failure.evidence.min(Evidence::Suspicious);
    }
    Some(failure)
}

/// `is_overdue` says that the pod is still not ready after its deadline.
fn pod_failure(pod: &PodInfo, crash: Option<&Crash>, is_overdue: bool, input: &PlanInput) -> Option<Failure> {
    let cause = if let Some(crash) = crash {
        format!("has crashed ({crash})")
    } else if let Some(stuck) = pod.first_stuck_reason() {
        // Kubernetes' message is left out, because it changes with every retry.
        format!("does not start ({:.64})", stuck.reason)
    } else if is_overdue {
        format!("is not ready after {:#}", input.policy.progress_deadline)
    } else {
        return None;
    };

    let keeps_crashing = crash.is_some_and(|crash| crash.exits >= EXITS_OF_A_CRASH_LOOP);
    let evidence = if keeps_crashing || is_overdue { Evidence::Conclusive } else { Evidence::Suspicious };
    Some(Failure::new(evidence, format!("its pod {} {cause}", pod.name)))
}
