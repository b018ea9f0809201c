//! A rollout in one word and one sentence.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::site::{Reach, Standing};
use super::waves::Front;
use super::{Fleet, Move};
use crate::upgrade::policy::Strategy;
use crate::upgrade::state::Phase;

/// The reason of a DaemonSet's `RolledOut` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Complete,
    /// Only offline and suspended nodes are left.
    CompleteWhereReachable,
    Progressing,
    Paused,
    /// `ota`, with old pods that nobody has asked to upgrade.
    AwaitingRequests,
    Halted,
}

impl Outcome {
    pub fn is_rolled_out(self) -> bool {
        matches!(self, Self::Complete | Self::CompleteWhereReachable)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub outcome: Outcome,
    pub message: String,
    pub budget: usize,
    pub budget_used: usize,
}

pub(super) fn summarize(
    fleet: &Fleet,
    standings: &[Standing],
    moves: &[Move],
    front: &Front,
    budget: usize,
) -> Progress {
    let count = |test: &dyn Fn(&Standing) -> bool| standings.iter().filter(|standing| test(standing)).count();
    let pending = count(&|standing| standing.is_pending());
    let leaving = count(&|standing| standing.is_leaving(fleet) && standing.reach != Reach::Offline);
    let in_turn = count(&|standing| standing.turn.is_some());
    let suspended = count(&|standing| standing.outdated && standing.site.hold.is_some());
    let offline = count(&|standing| {
        let passed_by =
            standing.outdated && standing.turn.is_none() && standing.site.hold.is_none() && !standing.is_pending();
        passed_by || (standing.is_leaving(fleet) && standing.reach == Reach::Offline)
    });
    let done = count(&|standing| {
        standing.turn.is_none() && standing.site.pod.as_ref().is_some_and(|pod| pod.revision == fleet.release.revision)
    });

    let auto = fleet.policy.strategy == Some(Strategy::Auto);
    let requested =
        moves.iter().any(|next| next.state.pending_request().is_some() && next.state.phase != Phase::Suspended);
    let halt = halt(fleet, standings, moves, front, Tally { budget, pending, done });
    let outcome = match () {
        () if halt.is_some() => Outcome::Halted,
        () if pending + in_turn + leaving == 0 && offline + suspended == 0 => Outcome::Complete,
        () if pending + in_turn + leaving == 0 => Outcome::CompleteWhereReachable,
        () if pending > 0 && auto && fleet.policy.paused => Outcome::Paused,
        () if auto || requested || in_turn + leaving > 0 => Outcome::Progressing,
        () => Outcome::AwaitingRequests,
    };

    let mut message = format!("{done} of {} nodes run revision {}", standings.len(), fleet.release.revision);
    for (count, what) in [(in_turn, "not yet proven"), (offline, "offline"), (suspended, "suspended")] {
        if count > 0 {
            let _ = write!(message, ", {count} {what}");
        }
    }
    if let Some(cause) = halt {
        let _ = write!(message, "; halted: {cause}");
    } else if auto && pending > 0 && !front.waits_for.is_empty() {
        let _ = write!(message, "; wave {:?} {}", front.name, front.waits_for);
    }
    Progress { outcome, message, budget, budget_used: count(&|standing| standing.uses_budget) }
}

struct Tally {
    budget: usize,
    pending: usize,
    done: usize,
}

/// Why the rollout will not finish unless somebody acts, or something that failed starts to work.
fn halt(fleet: &Fleet, standings: &[Standing], moves: &[Move], front: &Front, tally: Tally) -> Option<String> {
    let Tally { budget, pending, done } = tally;
    if let Some(problem) = fleet.policy.problems.first().filter(|_| pending > 0) {
        return Some(problem.clone());
    }
    // A node that is about to be repaired halts nothing, and neither does a pod that fails after the rollout is over.
    let troubled: Vec<_> = standings
        .iter()
        .filter(|standing| {
            !(standing.needs_repair && standing.is_pending()) && (pending > 0 || standing.turn.is_some())
        })
        .filter_map(|standing| Some((standing, standing.trouble.as_ref()?)))
        .collect();
    let blocks_wave = !front.waits_for.is_empty()
        && troubled.iter().any(|(standing, _)| standing.wave == front.wave && !standing.outdated);
    if let Some((first, cause)) = troubled.first()
        && (troubled.len() >= budget || pending == 0 || blocks_wave)
    {
        let others = if troubled.len() > 1 { format!(" (and {} more)", troubled.len() - 1) } else { String::new() };
        return Some(format!(
            "on node {}, {cause}{others}; release a fix or run kubectl rollout undo",
            first.site.name
        ));
    }
    let failed: Vec<_> = moves.iter().filter(|next| next.state.phase == Phase::Failed).collect();
    let first = failed.iter().min_by_key(|next| &next.site.name).filter(|_| done == 0 || failed.len() >= pending)?;
    Some(format!("on node {}, {}", first.site.name, first.state.message))
}
