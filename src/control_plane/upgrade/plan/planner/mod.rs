//! Decides the phase and the next step of one pod after another.
//!
//! A pod is replaced once it has passed these checks, and the first one that it fails gives its phase and message:
//!
//! 1. Its node is not suspended, and a request, the `auto` strategy or an automatic rollback wants the replacement.
//! 2. The rollout is not paused or halted, and its node is online and has not just replaced an edge node.
//! 3. No call about it keeps failing, and a new pod could start on its node.
//! 4. Its wave has been reached, and its maintenance window is open.
//! 5. Its node has not denied the upgrade.
//! 6. The new images are on the node (see `images`).
//! 7. The budget has room.
//!
//! A request skips the pause, the halt, the waves, the windows and the budget. A repair and an automatic rollback skip
//! the waves and the windows. A repair with a revision that has worked before also skips the pause and the budget.
//!
//! A check that fails for a cause of the pod's own gives the pod an [`Obstacle`]. Such a pod takes no budget, and no
//! wave waits for it.

mod images;

use jiff::tz::TimeZone;

use super::goal::Direction;
use super::groups::GroupKey;
use super::node::{NodeAssessment, PullStatus};
use super::waves::ActiveWave;
use super::{Budget, Call, PlanInput, PodAction, Step};
use crate::control_plane::upgrade::placement::{self, Exclusion};
use crate::control_plane::upgrade::reachability::Reachability;
use crate::control_plane::upgrade::rollout_state::History;
use crate::k8s::PodInfo;
use crate::keys;
use crate::upgrade_api::policy::Strategy;
use crate::upgrade_api::state::{PodUpgradeState, UpgradeRequest};
use crate::upgrade_api::{Obstacle, Phase};

const WAITING_FOR_BUDGET: &str = "waiting for room within max-unavailable";

/// Hands out the budget and the pull slots. It must be given the pods in order of urgency.
pub(super) struct Planner<'a> {
    input: &'a PlanInput<'a>,
    history: &'a History,
    active_wave: &'a ActiveWave,
    /// Includes the replacements that this plan has decided on so far.
    budget: Budget,
    pull_slots: usize,
    /// How many more of the pods that queue for the budget may pull their images: those that it has room for now,
    /// and one batch beyond.
    prefetch_slots: usize,
    revision_is_proven: bool,
}

/// The pod that is being decided on.
struct Candidate<'a> {
    node: &'a NodeAssessment<'a>,
    pod: &'a PodInfo,
    /// Its pending request, if any.
    request: Option<UpgradeRequest>,
    /// A pull for the target revision is running.
    is_pulling: bool,
    /// The pod is broken already, so replacing it costs nothing. That holds only for a proven revision, because the
    /// old pod might have recovered, and a pod of a bad revision will not.
    is_budget_exempt: bool,
    /// The pod fails, and goes back to a revision that has worked before.
    is_safe_repair: bool,
}

impl Candidate<'_> {
    fn is_forced(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.force)
    }

    fn is_pull_only(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.pull_only)
    }

    fn is_automatic_rollback(&self) -> bool {
        self.node.goal.direction == Direction::AutomaticRollback
    }

    fn asks_agent(&self) -> bool {
        self.node.needs_agent_approval && !self.is_forced()
    }

    /// Whether it goes ahead however full the budget is: on request, at no cost, or with the share that it has.
    ///
    /// An upgrade that has not deleted its pod yet has no share, because a request that has expired may have started it.
    fn skips_queue(&self) -> bool {
        let has_share = self.node.is_unverified && self.node.uses_budget;
        self.request.is_some() || self.is_budget_exempt || has_share
    }

    /// Whether it has a pull pod that can be deleted now.
    fn has_pull_pod(&self) -> bool {
        let snapshot = self.node.snapshot;
        let exists = matches!(&snapshot.pull, PullStatus::Exists(pull_pod) if !pull_pod.terminating);
        exists && snapshot.may_call(Call::DeletePull)
    }

    /// The step that deletes the pull pod, if there is one, even while it runs.
    fn cancel_pull(&self) -> Step {
        if self.has_pull_pod() { Step::DeletePull } else { Step::None }
    }

    /// The step that deletes the pull pod only once it has finished.
    fn let_pull_finish(&self) -> Step {
        if self.is_pulling { Step::None } else { self.cancel_pull() }
    }
}

/// What a pod shows, and what the controller does for it.
struct Decision {
    phase: Phase,
    message: String,
    obstacle: Option<Obstacle>,
    step: Step,
}

impl Decision {
    fn new(phase: Phase, message: impl Into<String>, step: Step) -> Self {
        Self { phase, message: message.into(), obstacle: None, step }
    }

    fn wait(message: impl Into<String>, step: Step) -> Self {
        Self::new(Phase::Waiting, message, step)
    }

    fn hold_back(obstacle: Obstacle, message: impl Into<String>, step: Step) -> Self {
        Self { obstacle: Some(obstacle), ..Self::new(obstacle.phase(), message, step) }
    }

    fn apply(self, state: PodUpgradeState) -> (PodUpgradeState, Step) {
        let state = match self.obstacle {
            Some(obstacle) => state.with_obstacle(obstacle, self.message),
            None => state.with_phase(self.phase, self.message),
        };
        (state, self.step)
    }
}

impl<'a> Planner<'a> {
    pub fn new(
        input: &'a PlanInput<'a>,
        history: &'a History,
        active_wave: &'a ActiveWave,
        budget: Budget,
        revision_is_proven: bool,
    ) -> Self {
        let room = budget.limit.saturating_sub(budget.used);
        Self {
            input,
            history,
            active_wave,
            budget,
            pull_slots: input.pull_slots,
            prefetch_slots: room + budget.limit,
            revision_is_proven,
        }
    }

    /// Decides on the pod of `node`.
    pub fn decide<'plan>(&mut self, node: &NodeAssessment<'plan>, pod: &'plan PodInfo) -> PodAction<'plan> {
        let goal = &node.goal;
        let mut state = goal.state.clone();
        let is_pulling = state.target.as_mut().is_some_and(|target| self.observe_pull(node.snapshot, target));

        let is_restored = self.history.get(&goal.target.revision).is_some_and(|record| record.is_restored);
        let has_worked_before = goal.direction == Direction::AutomaticRollback || is_restored;
        let is_proven = has_worked_before || (goal.direction == Direction::Upgrade && self.revision_is_proven);
        let candidate = Candidate {
            node,
            pod,
            request: goal.request.clone(),
            is_pulling,
            is_budget_exempt: node.is_broken && !node.uses_budget && is_proven,
            is_safe_repair: node.needs_repair && has_worked_before,
        };

        let (state, step) = self.next_state(&candidate, state);
        let next_pin = goal.next_pin(pod, node.is_unverified, self.input);
        let mut action = PodAction {
            node: node.snapshot,
            pod,
            changes_state: state != goal.stored_state,
            state,
            step,
            target: goal.target,
            direction: goal.direction,
            next_pin,
            group: None,
        };
        action.group = GroupKey::of(node, &action, self.input);
        action
    }

    fn next_state(&mut self, candidate: &Candidate, mut state: PodUpgradeState) -> (PodUpgradeState, Step) {
        if let Some(suspension) = &candidate.node.snapshot.suspension {
            return (state.with_phase(Phase::Suspended, suspension.message()), candidate.cancel_pull());
        }

        let follows_rollout = self.input.policy.strategy == Some(Strategy::Auto) && !candidate.node.is_rolled_back;
        let is_wanted = candidate.request.is_some() || follows_rollout || candidate.is_automatic_rollback();
        let Some(target) = state.target.as_mut().filter(|_| is_wanted) else {
            return (self.idle_state(candidate, state), candidate.cancel_pull());
        };

        if let Some(decision) = self.check_preconditions(candidate) {
            return decision.apply(state);
        }

        if let Some(decision) = self.check_images(candidate, target) {
            return decision.apply(state);
        }
        if !self.skips_pull(candidate) {
            target.pulled_at.get_or_insert(self.input.now);
        }

        if candidate.is_pull_only() {
            state.request = None;
            return (state.without_pending_upgrade(), candidate.cancel_pull());
        }
        self.replace_within_budget(candidate).apply(state)
    }

    /// The state of a pod that nothing wants to replace.
    fn idle_state(&self, candidate: &Candidate, state: PodUpgradeState) -> PodUpgradeState {
        let newest = &self.input.revisions.newest.revision;
        let message = match (candidate.node.is_rolled_back, self.history.failure(newest)) {
            _ if state.target.is_none() => return state.without_pending_upgrade(),
            (true, Some(_)) => format!("rolled back from revision {newest}, which has failed"),
            (true, None) => format!("rolled back from revision {newest}, until a newer one or an upgrade request"),
            (false, Some(_)) => format!("revision {newest} is available, but has failed"),
            (false, None) => return state.without_pending_upgrade(),
        };
        state.with_phase(Phase::Available, message)
    }

    /// Checks 2 to 5. Returns what the pod has to wait for before any work starts, if anything.
    fn check_preconditions(&self, candidate: &Candidate) -> Option<Decision> {
        let node = candidate.node;
        let name = &node.snapshot.name;
        let is_automatic = candidate.request.is_none();

        if is_automatic && let Some(reason) = self.why_rollout_is_stopped(candidate) {
            return Some(Decision::wait(reason, candidate.cancel_pull()));
        }

        if let Some(hold) = &node.snapshot.hold {
            return Some(Decision::hold_back(Obstacle::NodeRecreated, hold, candidate.cancel_pull()));
        }

        let needs_no_agent = candidate.is_forced() || candidate.is_pull_only();
        let reachability = if needs_no_agent { node.reachability.ignoring_agent() } else { node.reachability };
        match reachability {
            Reachability::Online => {}
            Reachability::Offline => {
                return Some(Decision::wait(format!("node {name} is offline"), candidate.cancel_pull()));
            }
            Reachability::AgentDisconnected { .. } => {
                let reason = format!("node {name} is offline, or its agent is not connected");
                return Some(Decision::wait(reason, candidate.let_pull_finish()));
            }
        }

        if let Some(decision) = self.check_placement(candidate).or_else(|| check_setbacks(candidate)) {
            return Some(decision);
        }

        let follows_schedule = is_automatic && !node.needs_repair && !candidate.is_automatic_rollback();
        if follows_schedule && let Some(decision) = self.check_schedule(candidate) {
            return Some(decision);
        }

        // An agent's denial no longer applies once the upgrade is forced, and a pull needs no approval.
        let denial = node.snapshot.denial.as_ref()?;
        let applies = denial.by_agent == candidate.asks_agent() && !candidate.is_pull_only();
        applies.then(|| Decision::hold_back(Obstacle::NotApproved, &denial.reason, Step::AwaitApproval))
    }

    /// Keeps a pod whose node would get no new one.
    fn check_placement(&self, candidate: &Candidate) -> Option<Decision> {
        let node = candidate.node.snapshot.node.as_deref().filter(|_| !candidate.is_pull_only())?;
        let (name, step) = (&node.name, candidate.cancel_pull());

        Some(match placement::exclusion(&self.input.revisions.newest.spec, node)? {
            Exclusion::NotSelected => Decision::wait(
                format!("the DaemonSet no longer selects node {name}, so Kubernetes removes the pod"),
                step,
            ),
            Exclusion::Tainted(taint) => {
                let prefix = Call::Trial.failure_prefix();
                let message = format!("{prefix}the DaemonSet does not tolerate the taint {taint} of node {name}");
                Decision::hold_back(Obstacle::CannotRecreate, message, step)
            }
            Exclusion::Unhealthy(taint) => {
                let message = format!("node {name} starts no new pod while it has the taint {taint}");
                Decision::hold_back(Obstacle::NodeUnhealthy, message, step)
            }
        })
    }

    /// Why the pod is not replaced without a request, whatever the state of its node is.
    fn why_rollout_is_stopped(&self, candidate: &Candidate) -> Option<String> {
        let policy = self.input.policy;
        if let Some(problem) = policy.problems.first() {
            return Some(format!("the rollout is halted: {problem}"));
        }
        let target = &candidate.node.goal.target.revision;
        if self.history.failure(target).is_some() {
            return Some(format!("the rollout is halted: revision {target} has failed"));
        }
        (policy.paused && !candidate.is_safe_repair)
            .then(|| format!("the rollout is paused by {}", keys::daemon_set::PAUSED))
    }

    /// Why the waves or the maintenance windows leave this node for later, if they do.
    fn check_schedule(&self, candidate: &Candidate) -> Option<Decision> {
        let (node, step) = (candidate.node, candidate.let_pull_finish());
        if node.wave > self.active_wave.index {
            return Some(Decision::wait(format!("waiting for wave {:?} to pass", self.active_wave.name), step));
        }

        let windows = self.input.policy.windows.as_ref()?;
        let zone_name = node.snapshot.node.as_ref()?.time_zone.as_deref().map_or("UTC", str::trim);
        let Ok(zone) = TimeZone::get(zone_name) else {
            let key = keys::node::TIME_ZONE;
            let shortened = format!("{zone_name:.64}");
            let message = format!("the node's {key} {shortened:?} is unknown; use a name such as \"Europe/Berlin\"");
            return Some(Decision::hold_back(Obstacle::UnknownTimeZone, message, step));
        };

        let is_open = windows.are_open(self.input.now, &zone);
        (!is_open).then(|| Decision::wait(format!("waiting for a maintenance window, in {zone_name} time"), step))
    }

    fn take_prefetch_slot(&mut self, candidate: &Candidate) {
        if !candidate.skips_queue() {
            self.prefetch_slots = self.prefetch_slots.saturating_sub(candidate.node.snapshot.count);
        }
    }

    fn has_room_for(&self, candidate: &Candidate) -> bool {
        let used_by_others = self.budget.used - usize::from(candidate.node.uses_budget);
        candidate.skips_queue() || used_by_others < self.budget.limit
    }

    /// Check 7, for a pod whose node has the images.
    fn replace_within_budget(&mut self, candidate: &Candidate) -> Decision {
        let node = candidate.node;
        self.take_prefetch_slot(candidate);

        // A cache that is behind the rollout state may show a pod that was deleted long ago.
        let cache_is_stale = node.in_flight.is_some_and(|upgrade| candidate.pod.version < upgrade.old_pod_version);
        if !self.has_room_for(candidate) || cache_is_stale {
            return Decision::wait(WAITING_FOR_BUDGET, candidate.cancel_pull());
        }

        let budget_exempt = candidate.is_budget_exempt;
        if !budget_exempt && !node.uses_budget {
            self.budget.used += 1;
        }

        // The pull pod is deleted first, since it may occupy the last pod slot on the node or in a quota.
        if candidate.has_pull_pod() {
            return Decision::new(Phase::Pulling, "the images are on the node", Step::DeletePull);
        }

        let automatic = if candidate.is_automatic_rollback() { "the automatic rollback" } else { "the rollout" };
        let initiator = candidate.request.as_ref().map_or(automatic, |request| &request.by);
        let step = Step::Replace { ask_agent: candidate.asks_agent(), budget_exempt };
        Decision::new(Phase::Replacing, format!("replacing the pod for {initiator}"), step)
    }
}

/// Keeps a pod out of the queue until a call that its upgrade needs works again.
fn check_setbacks(candidate: &Candidate) -> Option<Decision> {
    let needed: &[Call] =
        if candidate.is_pull_only() { &[Call::Update] } else { &[Call::Update, Call::Trial, Call::Delete] };
    let setback = needed.iter().find_map(|call| candidate.node.snapshot.setback(*call))?;

    // An update needs no probe, because the controller writes this decision onto the pod.
    let probes = setback.retry_is_due && setback.call != Call::Update;
    let step = if probes { Step::Probe(setback.call) } else { candidate.cancel_pull() };
    Some(Decision::hold_back(setback.obstacle(), setback.message(), step))
}
