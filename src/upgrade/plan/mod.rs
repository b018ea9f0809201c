//! The planner: from the facts about one DaemonSet to each pod's state and next step. Pure.

#[cfg(test)]
mod fixture;
mod progress;
#[cfg(test)]
mod simulation;
mod site;
#[cfg(test)]
mod tests;
mod waves;

use std::cmp::Reverse;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

pub use self::progress::{Outcome, Progress};
pub use self::site::{Objection, Pull, Site};
use self::site::{Reach, Standing};
use self::waves::Front;
use super::ledger::{Ledger, WaveProgress};
use super::policy::{Policy, Strategy};
use super::pull;
use super::release::Release;
use super::state::{Failure, Phase, State, Target};
use crate::cluster::PodFacts;
use crate::keys;

/// A kubelet short of disk removes unused images, so an old pull is no proof that they are still there.
const PULL_IS_GOOD_FOR: SignedDuration = SignedDuration::from_mins(10);

pub struct Fleet<'a> {
    pub policy: &'a Policy,
    pub release: &'a Release,
    pub min_ready: SignedDuration,
    /// These pods are Holdfast's own agents.
    pub is_agent: bool,
    pub ledger: &'a Ledger,
    /// Every node that has a pod or a turn.
    pub sites: &'a [Site],
    /// How many more pulls may start.
    pub pull_slots: usize,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    None,
    /// Nothing to do yet, but what it waits for raises no signal.
    Poll,
    StartPull,
    /// Delete the pull pod, once the state is written.
    EndPull,
    /// Go on asking until the objection is lifted.
    KeepAsking,
    Replace {
        ask_agent: bool,
        free: bool,
    },
}

pub struct Move<'a> {
    pub site: &'a Site,
    pub pod: &'a PodFacts,
    pub state: State,
    pub step: Step,
}

pub struct Plan<'a> {
    /// One for each pod that is not terminating, the most urgent first.
    pub moves: Vec<Move<'a>>,
    pub waves: WaveProgress,
    pub progress: Progress,
}

pub fn plan<'a>(fleet: &Fleet<'a>) -> Plan<'a> {
    let standings: Vec<_> = fleet.sites.iter().map(|site| Standing::of(site, fleet)).collect();
    let (waves, front) = waves::advance(fleet, &standings);
    let budget = fleet.policy.budget.of(standings.len());
    let used = standings.iter().filter(|standing| standing.uses_budget).count();
    let mut planner = Planner {
        fleet,
        front: &front,
        budget,
        used,
        pull_slots: fleet.pull_slots,
        next_up: budget + budget.saturating_sub(used),
    };

    let mut queue: Vec<_> = standings
        .iter()
        .filter_map(|standing| {
            let pod = standing.site.pod.as_deref().filter(|pod| !pod.terminating)?;
            Some((standing, pod, State::facing(fleet.release, pod)))
        })
        .collect();
    queue.sort_by_cached_key(|(standing, _, state)| {
        let pulled = state.target.as_ref().is_some_and(|target| target.pulled_at.is_some());
        let urgency =
            (standing.needs_repair, state.pending_request().is_some(), standing.turn.is_some(), standing.broken);
        (Reverse(urgency), standing.wave, Reverse((pulled, standing.site.pull.is_under_way())), &standing.site.name)
    });
    let moves = queue.into_iter().map(|(standing, pod, state)| {
        let (state, step) = planner.decide(standing, pod, state);
        Move { site: standing.site, pod, state, step }
    });
    let moves: Vec<_> = moves.collect();
    let progress = progress::summarize(fleet, &standings, &moves, &front, budget);
    Plan { moves, waves, progress }
}

struct Planner<'a> {
    fleet: &'a Fleet<'a>,
    front: &'a Front,
    budget: usize,
    used: usize,
    pull_slots: usize,
    /// How many more nodes may get ready for a turn: those that have one free, and a batch beyond.
    next_up: usize,
}

impl Planner<'_> {
    fn decide(&mut self, standing: &Standing, pod: &PodFacts, mut state: State) -> (State, Step) {
        let site = standing.site;
        let stop = if matches!(site.pull, Pull::Seen(_)) { Step::EndPull } else { Step::None };
        let pulling = state.target.as_mut().is_some_and(|target| self.take_in_pull(site, target));
        let rest = if pulling { Step::None } else { stop };
        if let Some(hold) = &site.hold {
            return (state.with(Phase::Suspended, hold.message()), stop);
        }
        let request = state.pending_request().cloned();
        if state.target.is_none() || (request.is_none() && self.fleet.policy.strategy != Some(Strategy::Auto)) {
            return (state.at_rest(), stop);
        }
        if request.is_none()
            && let Some(reason) = self.stopped()
        {
            return (state.with(Phase::Waiting, reason), stop);
        }
        let force = request.as_ref().is_some_and(|request| request.force);
        let pull_only = request.as_ref().is_some_and(|request| request.pull_only);
        match standing.reach {
            Reach::Offline => return (state.with(Phase::Waiting, format!("node {} is offline", site.name)), stop),
            Reach::NoAgent { .. } if !force && !pull_only => {
                let reason = format!("node {} is offline, or its agent is not connected", site.name);
                return (state.with(Phase::Waiting, reason), rest);
            }
            _ => {}
        }
        if request.is_none()
            && !standing.needs_repair
            && let Some(reason) = self.not_yet(standing)
        {
            return (state.with(Phase::Waiting, reason), rest);
        }

        let ask_agent = standing.asks_agent && !force;
        if let Some(objection) =
            site.objection.as_ref().filter(|objection| objection.by_agent == ask_agent && !pull_only)
        {
            return (state.with(Phase::Waiting, &objection.reason), Step::KeepAsking);
        }
        let free = standing.broken && !standing.uses_budget;
        let has_place = request.is_some() || free || (standing.turn.is_some() && standing.uses_budget);
        let may_go = has_place || self.used - usize::from(standing.uses_budget) < self.budget;
        if let Some((phase, message, step)) = self.fetch(site, pod, &state, pulling, has_place, may_go) {
            return (state.with(phase, message), if step == Step::None { rest } else { step });
        }
        if let Some(target) = &mut state.target {
            target.pulled_at.get_or_insert(self.fleet.now);
        }
        if pull_only {
            return (State { request: None, ..state }.at_rest(), stop);
        }
        if !has_place {
            self.next_up = self.next_up.saturating_sub(1);
        }
        // A cache that is behind the ledger may show a pod that is long gone.
        if !may_go || standing.turn.is_some_and(|turn| pod.version < turn.version) {
            return (state.with(Phase::Waiting, QUEUED), stop);
        }
        self.used += usize::from(!free && !standing.uses_budget);
        // The pull pod goes first, since it may hold the last place on the node or in a quota.
        if stop == Step::EndPull {
            return (state.with(Phase::Pulling, "the images are on the node"), stop);
        }
        let message = format!("replacing the pod for {}", request.map_or("the rollout".into(), |request| request.by));
        (state.with(Phase::Replacing, message), Step::Replace { ask_agent, free })
    }

    /// Notes how the pull ended, or says that it is still running.
    fn take_in_pull(&self, site: &Site, target: &mut Target) -> bool {
        let now = self.fleet.now;
        let Pull::Seen(pull) = &site.pull else { return matches!(site.pull, Pull::Starting) };
        if pull.node != site.name || pull.pulls_for.as_ref().is_none_or(|(_, revision)| *revision != target.revision) {
            return false;
        }
        match pull::progress(pull, now) {
            pull::Progress::Running => return !pull.terminating,
            pull::Progress::Done if self.is_fresh(target) => {}
            pull::Progress::Done => (target.pulled_at, target.failure) = (Some(now), None),
            pull::Progress::Failed(_) if target.failure.as_ref().is_some_and(|failure| failure.pull == pull.uid) => {}
            pull::Progress::Failed(message) => {
                let count = target.failure.as_ref().map_or(1, |failure| failure.count.saturating_add(1));
                (target.pulled_at, target.failure) =
                    (None, Some(Failure { pull: pull.uid.clone(), count, at: now, message }));
            }
        }
        false
    }

    fn is_fresh(&self, target: &Target) -> bool {
        target.pulled_at.is_some_and(|at| self.fleet.now.duration_since(at) < PULL_IS_GOOD_FOR)
    }

    /// Why `auto` replaces nothing at all.
    fn stopped(&self) -> Option<String> {
        let policy = self.fleet.policy;
        let problem = policy.problems.first().map(|problem| format!("the rollout is halted: {problem}"));
        problem.or(policy.paused.then(|| format!("the rollout is paused by {}", keys::daemon_set::PAUSED)))
    }

    /// Why `auto` leaves this node for later.
    fn not_yet(&self, standing: &Standing) -> Option<String> {
        if standing.wave > self.front.wave {
            return Some(format!("waiting for wave {:?} to pass", self.front.name));
        }
        let windows = self.fleet.policy.windows.as_ref()?;
        let name = standing.site.node.as_ref()?.time_zone.as_deref().map_or("UTC", str::trim);
        let Ok(zone) = TimeZone::get(name) else {
            let (key, name) = (keys::node::TIME_ZONE, format!("{name:.64}"));
            return Some(format!("the node's {key} {name:?} is unknown; use a name such as \"Europe/Berlin\""));
        };
        (!windows.are_open(self.fleet.now, &zone)).then(|| format!("waiting for a maintenance window, in {name} time"))
    }

    /// What stands between the node and having the images, if anything.
    fn fetch(
        &mut self,
        site: &Site,
        pod: &PodFacts,
        state: &State,
        pulling: bool,
        has_place: bool,
        may_go: bool,
    ) -> Option<(Phase, String, Step)> {
        let target = state.target.as_ref()?;
        let images = self.fleet.release.to_pull(pod);
        // Pulling again is pointless until the node's turn has come.
        if images.is_empty() || self.is_fresh(target) || (target.pulled_at.is_some() && !may_go && !pulling) {
            return None;
        }
        let (setback, due) = match (&site.pull, &target.failure) {
            (Pull::Refused { reason, retry }, _) => (Some((Phase::Waiting, reason.clone())), *retry),
            (_, Some(Failure { message, at, count, .. })) => {
                (Some((Phase::Failed, message.clone())), self.fleet.now.duration_since(*at) >= pull::backoff(*count))
            }
            _ => (None, true),
        };
        let is_next = has_place || self.next_up > 0;
        if !has_place && (pulling || due) {
            self.next_up = self.next_up.saturating_sub(1);
        }
        let names: Vec<_> = images.iter().filter_map(|container| container.image.as_deref()).collect();
        let under_way = (Phase::Pulling, format!("pulling {}", names.join(", ")));
        let (shown, step) = if pulling {
            (under_way, Step::None)
        } else if !due || !is_next {
            ((Phase::Waiting, QUEUED.into()), Step::None)
        } else if matches!(site.pull, Pull::Seen(_)) {
            (under_way, Step::EndPull)
        } else if self.pull_slots == 0 || site.other_pull {
            ((Phase::Waiting, "waiting for other pulls to finish".into()), Step::Poll)
        } else {
            self.pull_slots -= 1;
            (under_way, Step::StartPull)
        };
        // A setback stays on show through its retries.
        let (phase, message) = setback.unwrap_or(shown);
        Some((phase, message, step))
    }
}

const QUEUED: &str = "waiting for its turn within max-unavailable";
