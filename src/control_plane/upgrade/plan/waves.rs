//! Tracks a rollout through its waves, which are groups of nodes that are upgraded one after another.
//!
//! A wave passes once it has a verified pod, its reachable nodes are all upgraded, and it has then stayed healthy for
//! the soak time. It does not wait for a node that is held back, for example by an inhibit file. A wave that has passed
//! stays passed until the DaemonSet has a new revision.

use super::PlanInput;
use super::node::NodeAssessment;
use crate::control_plane::upgrade::rollout_state::{WaveProgress, WaveStatus};
use crate::upgrade_api::policy::Waves;

/// The first wave that has not passed. Its nodes, and those of earlier waves, may be upgraded.
pub(super) struct ActiveWave {
    pub index: usize,
    pub name: String,
    /// Why it has not passed, as the rest of a sentence about the wave. `None` if no wave follows it.
    pub blocker: Option<String>,
    pub has_verified_pod: bool,
}

impl ActiveWave {
    /// The wave that holds no node back.
    fn last() -> Self {
        Self { index: usize::MAX, name: String::new(), blocker: None, has_verified_pod: false }
    }
}

/// Brings the stored progress up to date, and returns it with the wave that the rollout has reached.
pub(super) fn advance(input: &PlanInput, nodes: &[NodeAssessment]) -> (WaveProgress, ActiveWave) {
    let stored = &input.rollout_state.waves;
    let has_outdated_pod = nodes.iter().any(|node| node.is_outdated);
    let Some(waves) = input.policy.waves.as_ref().filter(|_| has_outdated_pod) else {
        return (stored.clone(), ActiveWave::last());
    };

    let mut progress = if stored.revision == input.revisions.newest.revision {
        stored.clone()
    } else {
        WaveProgress { revision: input.revisions.newest.revision.clone(), ..Default::default() }
    };

    for (index, name) in waves.names.iter().enumerate() {
        let status = progress.by_name.entry(name.clone()).or_default();
        if status.passed {
            continue;
        }

        let members: Vec<_> = nodes.iter().filter(|node| node.is_in_wave(index)).collect();
        let blocker = update_wave(input, waves, name, &members, status);
        if blocker.is_some() {
            let has_verified_pod = status.has_verified_pod;
            return (progress, ActiveWave { index, name: name.clone(), blocker, has_verified_pod });
        }
        status.passed = true;
    }
    (progress, ActiveWave::last())
}

/// Updates one wave's `status` from its nodes. Returns why it cannot pass yet, or `None` if it can.
fn update_wave(
    input: &PlanInput,
    waves: &Waves,
    name: &str,
    members: &[&NodeAssessment],
    status: &mut WaveStatus,
) -> Option<String> {
    if members.is_empty() {
        start_soak_if_verified(input, status);
        return Some(format!("has no node; label one {}={name}", waves.label));
    }

    status.has_verified_pod |= members.iter().any(|node| node.has_verified_pod(input));

    if members.iter().any(|node| node.is_failing_on_newest(input)) {
        status.soaking_since = None;
        return Some("has a failing pod".into());
    }

    let is_unverified = |node: &NodeAssessment| node.in_flight.is_some() && node.is_testing_newest(input);
    if members.iter().any(|node| (node.is_pending && !node.is_held_back()) || is_unverified(node)) {
        return Some("is being upgraded".into());
    }

    start_soak_if_verified(input, status);
    let Some(soak_start) = status.soaking_since else {
        return Some("has no verified pod; its nodes are offline, suspended or held back".into());
    };
    if input.has_elapsed(soak_start, waves.soak) {
        return None;
    }
    let soak_end = soak_start.saturating_add(waves.soak).unwrap_or(soak_start);
    Some(format!("soaks until {soak_end:.0}"))
}

fn start_soak_if_verified(input: &PlanInput, status: &mut WaveStatus) {
    if status.has_verified_pod {
        status.soaking_since.get_or_insert(input.now);
    }
}
