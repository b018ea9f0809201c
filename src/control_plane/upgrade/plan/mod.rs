//! The planner: a pure function from a snapshot of one DaemonSet to each pod's upgrade state and next step.
//!
//! [`plan`] does no I/O and is given the time, so tests can call it with any situation. It works in these stages:
//!
//! 1. `health` decides whether each node's pod works, and `verdict` concludes from that whether the revision has failed.
//! 2. `goal` chooses each node's revision, and `node` assesses the node: whether it is online, and whether it uses budget.
//! 3. `waves` finds the wave that the rollout has reached.
//! 4. `planner` goes through the pods in order of urgency, and hands out the budget and the pull slots.
//! 5. `progress` summarizes the rollout, for the DaemonSet's `RolledOut` condition.
//!
//! `groups` spares later plans the nodes on which nothing happens.
//!
//! "The budget" is the DaemonSet's `max-unavailable`, as a number of nodes.

#[cfg(test)]
pub(super) mod fixture;
mod goal;
mod groups;
mod health;
mod node;
mod planner;
mod progress;
mod setback;
#[cfg(test)]
mod tests;
mod verdict;
mod waves;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

pub use self::goal::Direction;
use self::groups::GroupKey;
pub use self::groups::Groups;
use self::health::Health;
use self::node::NodeAssessment;
pub use self::node::{Denial, NodeSnapshot, PullStatus};
use self::planner::Planner;
pub use self::progress::{HAS_FAILED, Outcome, Progress, UNUSABLE, UNVERIFIED};
pub use self::setback::{Call, Setback};
use super::revisions::Revisions;
use super::rollout_state::{History, Pin, RolloutState, WaveProgress};
use crate::k8s::{PodInfo, Revision};
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::state::PodUpgradeState;
use crate::upgrade_api::{Obstacle, TargetRevision};

/// Everything that the planner knows about one DaemonSet.
pub struct PlanInput<'a> {
    pub policy: &'a Policy,
    pub revisions: &'a Revisions,
    /// The revisions at which nodes are pinned, but of which no new pod could start, each with the cause.
    pub unusable_revisions: &'a BTreeMap<Revision, String>,
    /// The DaemonSet's `minReadySeconds`.
    pub min_ready: SignedDuration,
    /// The DaemonSet is that of Holdfast's own agents.
    pub is_agent: bool,
    pub rollout_state: &'a RolloutState,
    /// Every node that has a pod or an in-flight upgrade, or is pinned and waits for its pod. They are in order of name, and
    /// one may stand for a [group](Groups).
    pub nodes: &'a [NodeSnapshot],
    /// How many more image pulls the DaemonSet may start.
    pub pull_slots: usize,
    pub now: Timestamp,
}

impl PlanInput<'_> {
    /// Whether at least `duration` has passed since `start`.
    fn has_elapsed(&self, start: Timestamp, duration: SignedDuration) -> bool {
        self.now.duration_since(start) >= duration
    }
}

/// What the controller must do for a pod, besides writing its state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    None,
    /// Reconcile again soon, because the pod waits for something that triggers no reconcile.
    Poll,
    /// Create the pull pod.
    StartPull,
    /// Delete the pull pod, after the state has been written.
    DeletePull,
    /// Keep asking the node until it approves the upgrade.
    AwaitApproval,
    /// Find out, without deleting the pod, whether this call would still fail.
    Probe(Call),
    /// Delete the pod, so that Kubernetes creates one of the target revision.
    Replace {
        /// The node's agent must approve. Otherwise a recent heartbeat is enough.
        ask_agent: bool,
        /// The pod is already broken and the revision is proven, so replacing it uses no budget.
        budget_exempt: bool,
    },
}

/// The planner's decision for one pod.
pub struct PodAction<'a> {
    pub node: &'a NodeSnapshot,
    pub pod: &'a PodInfo,
    /// The upgrade state that the pod should have.
    pub state: PodUpgradeState,
    /// Whether that differs from the state that it has.
    pub changes_state: bool,
    pub step: Step,
    pub target: &'a TargetRevision,
    pub direction: Direction,
    /// The node's pin once the pod is replaced, if the DaemonSet is pinned.
    pub next_pin: Pin,
    /// Set if the node can be part of a group until it changes.
    group: Option<GroupKey>,
}

impl PodAction<'_> {
    /// What holds back this pod alone, and the message that says so.
    pub fn obstacle(&self) -> Option<(Obstacle, String)> {
        // A pod that cannot be updated matters even while nothing wants its upgrade, since it shows an old state.
        match self.node.setback(Call::Update) {
            Some(setback) => Some((setback.obstacle(), setback.message())),
            None => Some((self.state.obstacle()?, self.state.message.clone())),
        }
    }
}

/// The planner's decisions for one DaemonSet.
pub struct Plan<'a> {
    /// Those of the input.
    pub nodes: &'a [NodeSnapshot],
    /// One for each pod that is not terminating, the most urgent first.
    pub actions: Vec<PodAction<'a>>,
    /// To be stored in the rollout state.
    pub waves: WaveProgress,
    /// Likewise.
    pub history: History,
    /// No pod is starting or failing, so the plan will not change merely because time passes.
    pub pods_are_settled: bool,
    pub progress: Progress,
}

/// Decides what to do next with each of a DaemonSet's pods.
pub fn plan<'a>(input: &PlanInput<'a>) -> Plan<'a> {
    debug_assert!(input.nodes.is_sorted_by_key(|snapshot| &snapshot.name));
    let health: Vec<_> = input.nodes.iter().map(|snapshot| Health::of(snapshot, input)).collect();
    let history = verdict::advance(input, &health);
    let pods_are_settled = health.iter().all(|health| health.is_settled);

    let assess = |(snapshot, health)| NodeAssessment::of(snapshot, health, &history, input);
    let nodes: Vec<_> = input.nodes.iter().zip(health).map(assess).collect();
    let (waves, active_wave) = waves::advance(input, &nodes);
    let budget = Budget {
        limit: input.policy.max_unavailable.resolve(count_nodes(input.nodes)),
        used: nodes.iter().filter(|node| node.uses_budget).count(),
    };

    let mut queue = Vec::new();
    for node in &nodes {
        if let Some(pod) = node.snapshot.pod.as_deref().filter(|pod| !pod.terminating) {
            queue.push((node, pod));
        }
    }
    queue.sort_by_cached_key(|(node, _)| QueuePosition::of(node));

    let mut planner = Planner::new(input, &history, &active_wave, budget, revision_is_proven(input, &nodes, budget));
    let actions: Vec<_> = queue.into_iter().map(|(node, pod)| planner.decide(node, pod)).collect();

    let progress = progress::summarize(input, &history, &nodes, &actions, &active_wave, budget);
    Plan { nodes: input.nodes, actions, waves, history, pods_are_settled, progress }
}

/// How many nodes these snapshots stand for.
pub fn count_nodes<'a>(snapshots: impl IntoIterator<Item = &'a NodeSnapshot>) -> usize {
    snapshots.into_iter().map(|snapshot| snapshot.count).sum()
}

/// Whether the newest revision is verified on a whole batch of nodes, and is failing on none.
fn revision_is_proven(input: &PlanInput, nodes: &[NodeAssessment], budget: Budget) -> bool {
    let verified = count_nodes(nodes.iter().filter(|node| node.has_verified_pod(input)).map(|node| node.snapshot));
    verified >= budget.limit && !nodes.iter().any(|node| node.is_failing_on_newest(input))
}

/// How many nodes may be unavailable, and how many are. Requests can take `used` above `limit`.
#[derive(Clone, Copy)]
struct Budget {
    limit: usize,
    used: usize,
}

/// The order in which pods get budget and pull slots. Earlier fields matter more, and `Reverse` puts `true` first.
/// Among equals, the nodes keep their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition {
    needs_repair: Reverse<bool>,
    is_requested: Reverse<bool>,
    is_in_flight: Reverse<bool>,
    is_broken: Reverse<bool>,
    wave: usize,
    has_images: Reverse<bool>,
    is_pulling: Reverse<bool>,
}

impl QueuePosition {
    fn of(node: &NodeAssessment) -> Self {
        let state = &node.goal.state;
        Self {
            needs_repair: Reverse(node.needs_repair),
            is_requested: Reverse(node.goal.request.is_some()),
            is_in_flight: Reverse(node.in_flight.is_some()),
            is_broken: Reverse(node.is_broken),
            wave: node.wave,
            has_images: Reverse(state.target.as_ref().is_some_and(|target| target.pulled_at.is_some())),
            is_pulling: Reverse(node.snapshot.pull.has_started()),
        }
    }
}
