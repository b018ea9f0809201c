//! Judges revisions by the health of their pods, and keeps the DaemonSet's [`History`].
//!
//! Only the newest revision can fail. The nodes that still run an older one are no fair sample: they may be exactly those
//! that have a fault of their own.

use std::collections::{BTreeMap, BTreeSet};

use super::health::{Evidence, Health};
use super::{NodeSnapshot, PlanInput, count_nodes};
use crate::control_plane::upgrade::rollout_state::{History, RevisionFailure, RevisionRecord, is_stable};
use crate::k8s::Revision;
use crate::upgrade_api::state::PodUpgradeState;

/// One failure beside healthy nodes is that node's fault.
const MIN_FAILED_NODES: usize = 2;
/// In a large fleet some nodes are always broken.
const MIN_FAILED_PERCENT: usize = 5;
/// How many of the latest revisions are remembered, besides those that are in use. It is Kubernetes' default too.
const HISTORY_LIMIT: usize = 10;

/// On how many of the nodes that tried it a revision must fail.
fn failures_needed(tried: usize) -> usize {
    (tried * MIN_FAILED_PERCENT).div_ceil(100).max(MIN_FAILED_NODES).min(tried).max(1)
}

/// Brings the stored history up to date. `health` has one item for each of the input's nodes.
pub(super) fn advance(input: &PlanInput, health: &[Health]) -> History {
    let mut history = input.rollout_state.history.clone();
    for target in input.revisions.iter() {
        let first_release = RevisionRecord { number: target.number, ..Default::default() };
        let record = history.0.entry(target.revision.clone()).or_insert(first_release.clone());
        if target.number > record.number {
            let verified_nodes = if record.is_good() { record.verified_nodes } else { 0 };
            *record = RevisionRecord { verified_nodes, is_restored: record.is_good(), ..first_release };
        }
    }

    let nodes: Vec<_> = input.nodes.iter().zip(health).collect();
    let verified = count_verified_nodes(input, &nodes);
    for (revision, count) in &verified {
        if let Some(record) = history.0.get_mut(*revision) {
            record.verified_nodes = record.verified_nodes.max(*count);
        }
    }

    let newest = &input.revisions.newest.revision;
    if let Some(record) = history.0.get_mut(newest) {
        judge_newest(record, input, &nodes, verified.contains_key(newest));
    }
    forget_unused(&mut history, input);
    history
}

fn count_verified_nodes<'a>(input: &PlanInput, nodes: &[(&'a NodeSnapshot, &Health)]) -> BTreeMap<&'a Revision, usize> {
    let mut counts = BTreeMap::new();
    for (snapshot, health) in nodes {
        let Some(pod) = snapshot.pod.as_deref().filter(|pod| !pod.terminating) else { continue };
        let is_in_flight = input.rollout_state.in_flight.contains_key(&snapshot.name);
        if !is_in_flight && health.failure.is_none() && is_stable(pod, input.now, input.min_ready) {
            *counts.entry(&pod.revision).or_default() += snapshot.count;
        }
    }
    counts
}

fn judge_newest(
    record: &mut RevisionRecord,
    input: &PlanInput,
    nodes: &[(&NodeSnapshot, &Health)],
    works_somewhere: bool,
) {
    let is_taken_back = input.policy.rolls_back && record.failure.as_ref().is_some_and(|failure| failure.is_conclusive);
    if is_taken_back {
        return;
    }

    let runs_newest = |snapshot: &NodeSnapshot| {
        snapshot.pod.as_ref().is_some_and(|pod| pod.revision == input.revisions.newest.revision && !pod.terminating)
    };
    let tried: Vec<_> = nodes.iter().filter(|(snapshot, _)| runs_newest(snapshot)).collect();
    // After `rollout undo`, the few nodes that had never left this revision are not all that have tried it.
    let needed = failures_needed(count_nodes(tried.iter().map(|(snapshot, _)| *snapshot)).max(record.verified_nodes));
    let failed: Vec<_> = tried.iter().filter(|(_, health)| health.evidence() >= Evidence::Suspicious).collect();
    let conclusive = failed.iter().filter(|(_, health)| health.evidence() == Evidence::Conclusive).count();

    if failed.len() < needed {
        // A failure is not forgotten merely because its pods have been deleted or rolled back.
        if works_somewhere {
            record.failure = None;
        }
        return;
    }

    let Some(((first, _), failure)) = failed.iter().find_map(|node| Some((node, node.1.failure.as_ref()?))) else {
        return;
    };
    let others = if failed.len() > 1 { format!(" (and {} more)", failed.len() - 1) } else { String::new() };
    record.is_restored = false;
    record.failure = Some(RevisionFailure {
        at: record.failure.as_ref().map_or(input.now, |earlier| earlier.at),
        cause: format!("on node {}, {}{others}", first.name, failure.cause).replace(';', ","),
        is_conclusive: conclusive >= needed,
    });
}

fn forget_unused(history: &mut History, input: &PlanInput) {
    if history.0.len() <= HISTORY_LIMIT {
        return;
    }

    let mut latest: Vec<_> = history.0.iter().map(|(revision, record)| (record.number, revision)).collect();
    latest.sort();
    let mut kept: BTreeSet<_> =
        latest.iter().rev().take(HISTORY_LIMIT).map(|(_, revision)| (*revision).clone()).collect();
    kept.extend(history.last_good().cloned());
    for (_, pin) in input.rollout_state.pinned_nodes() {
        kept.extend([&pin.revision].into_iter().chain(&pin.previous).cloned());
    }
    for pod in input.nodes.iter().flat_map(|snapshot| &snapshot.pod) {
        kept.insert(pod.revision.clone());
        kept.extend(PodUpgradeState::from_pod(pod).pending_rollback().map(|request| request.revision.clone()));
    }
    history.0.retain(|revision, _| kept.contains(revision));
}

#[cfg(test)]
mod tests {
    #[test]
    fn revision_fails_on_every_node_or_on_two_or_on_a_twentieth() {
        assert_eq!([0, 1, 2, 3, 40, 41, 1000].map(super::failures_needed), [1, 1, 2, 2, 2, 3, 50]);
    }
}
