//! Summarizes a rollout as the reason and the message of the DaemonSet's `RolledOut` condition.
//!
//! The summary only reports. A rollout with failing pods stops because they use up its budget or block a wave, and
//! this module recognizes that state and calls it halted. A pod that is held back for a cause of its own stops no
//! other, so the message only names it, until such pods are all that is left.

use std::collections::HashSet;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::goal::Direction;
use super::node::NodeAssessment;
use super::waves::ActiveWave;
use super::{Budget, Call, PlanInput, PodAction, count_nodes};
use crate::control_plane::upgrade::rollout_state::History;
use crate::k8s::NodeName;
use crate::upgrade_api::policy::Strategy;
use crate::upgrade_api::{Obstacle, Phase};

/// The message names this many of the pods that are held back, and counts the rest.
const MAX_NAMED_PODS: usize = 5;
/// If this many nodes have failed to pull the images and none has succeeded, the revision is at fault.
const PULL_FAILURES_TO_HALT: usize = 3;
const REMEDY: &str = "roll out a fixed revision, or run kubectl rollout undo";
/// In the message, these words follow the number of in-flight upgrades.
pub const UNVERIFIED: &str = "not yet verified";
/// These words follow the newest revision's hash, and precede the cause of its failure.
pub const HAS_FAILED: &str = " has failed: ";
/// These words start the clause about a revision at which nodes are pinned, but of which no new pod could start.
pub const UNUSABLE: &str = "a deleted pod could not come back at revision ";

/// The reason of a DaemonSet's `RolledOut` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// Every node runs the newest revision, and none fails.
    Complete,
    /// Only nodes that are offline, suspended, rolled back or failing for a cause of their own are left.
    CompleteWhereReachable,
    Progressing,
    Paused,
    /// The strategy is `ota`, and there are outdated pods whose upgrade nobody has requested.
    AwaitingRequests,
    /// Nothing speaks against the revision, but all that is left waits for an operator to remove an obstacle.
    Blocked,
    /// The revision or the policy is at fault, so the rollout has stopped.
    Halted,
}

impl Outcome {
    /// Whether the condition's status is `True`.
    pub fn is_rolled_out(self) -> bool {
        matches!(self, Self::Complete | Self::CompleteWhereReachable)
    }
}

/// How far a rollout has come.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub outcome: Outcome,
    pub message: String,
    /// `max-unavailable`, as a number of nodes.
    pub budget: usize,
    /// The nodes that counted against the budget before this plan.
    pub budget_used: usize,
    /// Whether the newest revision has failed.
    pub has_failed: bool,
    /// The nodes whose upgrade has failed, or whose pod of the newest revision does not work.
    pub failing_nodes: usize,
    pub rolled_back_nodes: usize,
}

/// How many nodes are in each state. A node can be in more than one.
#[derive(Default)]
struct NodeCounts {
    upgraded: usize,
    pending: usize,
    in_flight: usize,
    /// Ready nodes whose outdated pod something other than Holdfast has deleted.
    unplanned: usize,
    suspended: usize,
    offline: usize,
    rolled_back: usize,
    /// Pinned nodes whose pod has not been re-created yet.
    without_pod: usize,
    failing: usize,
}

impl NodeCounts {
    fn of(input: &PlanInput, nodes: &[NodeAssessment]) -> Self {
        let mut counts = Self::default();
        for node in nodes {
            let count_if = |applies: bool| if applies { node.snapshot.count } else { 0 };
            let is_in_flight = node.in_flight.is_some();
            let is_suspended = node.snapshot.suspension.is_some();
            let has_newest =
                node.snapshot.pod.as_ref().is_some_and(|pod| pod.revision == input.revisions.newest.revision);
            let is_behind = node.goal.state.target.is_some() && !node.is_rolled_back;
            let is_skipped = is_behind && !node.is_pending && !is_in_flight;

            counts.upgraded += count_if(has_newest && !is_in_flight);
            counts.pending += count_if(node.is_pending);
            counts.in_flight += count_if(is_in_flight);
            counts.suspended += count_if(is_behind && is_suspended);
            counts.rolled_back += count_if(node.is_rolled_back);
            counts.without_pod += count_if(node.snapshot.pod.is_none() && !is_in_flight);
            counts.failing += count_if(node.is_failing());
            counts.offline += count_if(is_skipped && !is_suspended);

            if node.has_unplanned_deletion(input) {
                if node.reachability.is_node_ready() {
                    counts.unplanned += 1;
                } else {
                    counts.offline += 1;
                }
            }
        }
        counts
    }
}

/// A pod that is held back for a cause of its own.
struct HeldPod<'a> {
    action: &'a PodAction<'a>,
    obstacle: Obstacle,
    message: String,
}

/// What is left of a rollout.
struct Remainder<'a> {
    /// In the order in which the message names them.
    held: Vec<HeldPod<'a>>,
    /// The nodes whose obstacle needs an operator.
    blocked: HashSet<&'a NodeName>,
    /// Whether any pending node can be upgraded without an operator's help.
    can_advance: bool,
}

impl<'a> Remainder<'a> {
    fn of(input: &PlanInput, nodes: &[NodeAssessment], actions: &'a [PodAction<'a>], active_wave: &ActiveWave) -> Self {
        let to_held = |action: &'a PodAction| {
            let (obstacle, message) = action.obstacle()?;
            Some(HeldPod { action, obstacle, message })
        };
        let mut held: Vec<_> = actions.iter().filter_map(to_held).collect();
        // A pod that cannot be updated comes first, because this message is the only place that can say so.
        held.sort_by_key(|pod| (pod.action.node.setback(Call::Update).is_none(), pod.obstacle, &pod.action.node.name));

        let needing_operator = held.iter().filter(|pod| pod.obstacle.needs_operator());
        let blocked: HashSet<_> = needing_operator.map(|pod| &pod.action.node.name).collect();
        let is_blocked = |node: &NodeAssessment| blocked.contains(&node.snapshot.name);

        // Later waves cannot start if no node of this one can test the revision.
        let follows_waves = input.policy.strategy == Some(Strategy::Auto) && active_wave.blocker.is_some();
        let mut members = nodes.iter().filter(|node| node.is_pending && node.wave == active_wave.index).peekable();
        let wave_is_blocked =
            follows_waves && !active_wave.has_verified_pod && members.peek().is_some() && members.all(is_blocked);

        let can_advance = !wave_is_blocked && nodes.iter().any(|node| node.is_pending && !is_blocked(node));
        Self { held, blocked, can_advance }
    }
}

pub(super) fn summarize(
    input: &PlanInput,
    history: &History,
    nodes: &[NodeAssessment],
    actions: &[PodAction],
    active_wave: &ActiveWave,
    budget: Budget,
) -> Progress {
    let counts = NodeCounts::of(input, nodes);
    let remainder = Remainder::of(input, nodes, actions, active_wave);
    let halt_cause = halt_by_policy(input, &counts)
        .or_else(|| halt_by_failed_revision(input, history, nodes))
        .or_else(|| halt_by_failed_upgrades(nodes, active_wave, budget, &remainder))
        .or_else(|| halt_by_failed_pulls(actions, &counts, &remainder));
    let outcome = match halt_cause {
        Some(_) => Outcome::Halted,
        None if nodes.iter().any(|node| cannot_get_its_pod(node, input)) && !remainder.can_advance => Outcome::Blocked,
        None => outcome_unless_halted(input, actions, &counts, &remainder),
    };

    let mut message = format!(
        "{} of {} nodes run revision {}",
        counts.upgraded,
        count_nodes(input.nodes),
        input.revisions.newest.revision
    );
    for (count, state) in [
        (counts.in_flight, UNVERIFIED),
        (counts.failing, "failing"),
        (counts.without_pod, "without a pod"),
        (counts.rolled_back, "rolled back"),
        (counts.offline, "offline"),
        (counts.suspended, "suspended"),
        (remainder.held.len(), "held back"),
    ] {
        if count > 0 {
            let _ = write!(message, ", {count} {state}");
        }
    }

    let follows_waves = input.policy.strategy == Some(Strategy::Auto) && counts.pending > 0;
    if let Some(cause) = halt_cause {
        let _ = write!(message, "; halted: {cause}");
    } else if follows_waves && let Some(blocker) = &active_wave.blocker {
        let _ = write!(message, "; wave {:?} {blocker}", active_wave.name);
    }

    // `rollout::report` parses these clauses, which is why none may contain the separator.
    for (revision, cause) in input.unusable_revisions.iter().take(MAX_NAMED_PODS) {
        let _ = write!(message, "; {UNUSABLE}{revision}: {}", cause.replace(';', ","));
    }
    for HeldPod { action, message: cause, .. } in remainder.held.iter().take(MAX_NAMED_PODS) {
        let _ = write!(message, "; pod {} on node {}: {}", action.pod.name, action.node.name, cause.replace(';', ","));
    }

    Progress {
        outcome,
        message,
        budget: budget.limit,
        budget_used: budget.used,
        has_failed: history.failure(&input.revisions.newest.revision).is_some(),
        failing_nodes: counts.failing,
        rolled_back_nodes: counts.rolled_back,
    }
}

fn outcome_unless_halted(
    input: &PlanInput,
    actions: &[PodAction],
    counts: &NodeCounts,
    remainder: &Remainder,
) -> Outcome {
    let is_replacing = counts.in_flight + counts.unplanned + counts.without_pod > 0;
    if counts.pending == 0 && !is_replacing {
        let has_nodes_left = counts.offline + counts.suspended + counts.rolled_back + counts.failing > 0;
        return if has_nodes_left { Outcome::CompleteWhereReachable } else { Outcome::Complete };
    }

    let is_auto = input.policy.strategy == Some(Strategy::Auto);
    if is_auto && input.policy.paused && counts.pending > 0 {
        return Outcome::Paused;
    }

    let has_request = actions.iter().any(|action| {
        let can_proceed = action.state.phase != Phase::Suspended && !remainder.blocked.contains(&action.node.name);
        let is_wanted = action.state.pending_request().is_some() || action.direction == Direction::AutomaticRollback;
        is_wanted && can_proceed
    });
    if has_request || is_replacing {
        Outcome::Progressing
    } else if !remainder.can_advance {
        Outcome::Blocked
    } else if is_auto {
        Outcome::Progressing
    } else {
        Outcome::AwaitingRequests
    }
}

/// An invalid annotation halts a rollout that has nodes left to upgrade.
fn halt_by_policy(input: &PlanInput, counts: &NodeCounts) -> Option<String> {
    input.policy.problems.first().filter(|_| counts.pending > 0).cloned()
}

fn halt_by_failed_revision(input: &PlanInput, history: &History, nodes: &[NodeAssessment]) -> Option<String> {
    let newest = &input.revisions.newest.revision;
    let failure = history.failure(newest)?;

    let is_being_taken_back = |node: &NodeAssessment| node.goal.direction == Direction::AutomaticRollback;
    let runs_newest = |node: &NodeAssessment| node.snapshot.pod.as_ref().is_some_and(|pod| pod.revision == *newest);
    let consequence = match input.policy.rolls_back && failure.is_conclusive {
        true if nodes.iter().any(is_being_taken_back) => "it is being taken back; ",
        true if !nodes.iter().any(runs_newest) => "it has been taken back; ",
        _ => "",
    };
    Some(format!("revision {newest}{HAS_FAILED}{}; {consequence}{REMEDY}", failure.cause))
}

/// Whether the node has no pod, and is pinned at a revision of which none can be created.
fn cannot_get_its_pod(node: &NodeAssessment, input: &PlanInput) -> bool {
    let pin = input.rollout_state.pin(&node.snapshot.name);
    node.snapshot.pod.is_none() && pin.is_some_and(|pin| input.unusable_revisions.contains_key(&pin.revision))
}

/// Failed upgrades halt a rollout if they fill its budget, block its wave, or are all that is left of it.
fn halt_by_failed_upgrades(
    nodes: &[NodeAssessment],
    active_wave: &ActiveWave,
    budget: Budget,
    remainder: &Remainder,
) -> Option<String> {
    let mut failed = Vec::new();
    for node in nodes {
        let Some(failure) = &node.failure else { continue };
        let is_about_to_be_repaired =
            node.needs_repair && node.is_pending && !remainder.blocked.contains(&node.snapshot.name);
        let failed_after_rollout = !remainder.can_advance && node.in_flight.is_none();
        if !is_about_to_be_repaired && !failed_after_rollout {
            failed.push((node, &failure.cause));
        }
    }
    let (first_node, first_failure) = failed.first()?;

    let fills_budget = failed.len() >= budget.limit;
    let is_in_active_wave = failed.iter().any(|(node, _)| node.is_in_wave(active_wave.index) && !node.is_outdated);
    let blocks_wave = is_in_active_wave && active_wave.blocker.is_some();
    let can_continue = remainder.can_advance && !fills_budget && !blocks_wave;
    if can_continue {
        return None;
    }

    let name = &first_node.snapshot.name;
    let others = if failed.len() > 1 { format!(" (and {} more)", failed.len() - 1) } else { String::new() };
    Some(format!("on node {name}, {first_failure}{others}; {REMEDY}"))
}

/// Failed pulls halt a rollout if no node has the images, and either several have tried or no other can.
fn halt_by_failed_pulls(actions: &[PodAction], counts: &NodeCounts, remainder: &Remainder) -> Option<String> {
    let failed = remainder.held.iter().filter(|pod| pod.obstacle == Obstacle::PullFailed).count();
    let has_images = |action: &PodAction| action.state.target.as_ref().is_some_and(|target| target.pulled_at.is_some());
    let any_node_has_images = counts.upgraded + counts.in_flight > 0 || actions.iter().any(has_images);

    let is_conclusive = failed >= PULL_FAILURES_TO_HALT || (failed > 0 && !remainder.can_advance);
    (is_conclusive && !any_node_has_images).then(|| "no node can pull the images".into())
}
