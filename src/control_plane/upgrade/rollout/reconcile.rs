//! One reconcile of one DaemonSet.
//!
//! It takes a snapshot from the informer cache, ends the in-flight upgrades that are over, updates the pins, and calls
//! the planner. If the plan changes anything, it checks that the DaemonSet is still the one that was planned for, and
//! then writes the waves' progress, the revisions' history, the pods' states and the `RolledOut` condition. Pods are
//! replaced last.
//!
//! A call about one pod that fails becomes a setback of that pod. Only an error that concerns the whole DaemonSet ends
//! the reconcile.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use super::pinned::PinChecks;
use super::pulls::{create_pull_pod, delete_pull_pod};
use super::report::{Report, publish_report, read_report};
use super::worker::{Requeue, Worker};
use crate::control_plane::upgrade::plan::{Call, NodeSnapshot, Plan, PodAction, PullStatus, Step};
use crate::control_plane::upgrade::protocol::{self, Cluster, MAX_CONCURRENT_CALLS};
use crate::control_plane::upgrade::recovery::Rollout;
use crate::control_plane::upgrade::revisions::{Revisions, Templates, store};
use crate::control_plane::upgrade::rollout_state::{History, RolloutState, StoredRolloutState};
use crate::k8s::events::Severity;
use crate::k8s::{NodeName, PodInfo};
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::state::PodUpgradeState;

/// Limits the pods that one reconcile writes, so that updating every pod of a large DaemonSet does not delay its
/// first replacements.
const MAX_POD_WRITES_PER_RECONCILE: usize = 256;
/// Each check of the in-flight upgrades reads their nodes' heartbeats, which come only every few seconds.
const COMPLETION_CHECK_INTERVAL: Duration = Duration::from_millis(500);

impl Worker {
    pub(super) async fn reconcile(&mut self) -> kube::Result<Requeue> {
        let client = self.context.client.clone();
        if let Some(cached) = self.context.cache.daemon_set(&self.uid) {
            self.observe_daemon_set(cached);
        }

        let policy = Policy::of(&self.daemon_set);
        if !policy.is_managed() {
            self.clean_up().await?;
            return Ok(Requeue::Idle);
        }

        let generation = self.daemon_set.metadata.generation;
        if self.revisions.as_ref().is_none_or(|revisions| revisions.generation != generation) {
            let (revisions, templates) = Revisions::read(&client, &self.daemon_set).await?.unzip();
            self.revisions = revisions.map(Arc::new);
            self.templates = templates.filter(|_| policy.is_pinned).unwrap_or_default();
            // The change may have removed the cause.
            self.setbacks.retain(|_| false);
            self.pin_checks.repeat();
            self.scope.reset();
        }
        // Kubernetes' controller has not recorded a revision for this generation yet.
        let Some(revisions) = self.revisions.clone() else { return Ok(Requeue::Busy) };

        // It is put back only on success, because a write that failed leaves the stored state unknown.
        let mut stored = match self.rollout_state.take() {
            Some(stored) => stored,
            None => {
                self.scope.reset();
                self.load_rollout_state(&revisions.newest).await?
            }
        };
        let result = self.advance_rollout(&policy, &revisions, &mut stored).await;
        match result {
            Ok(_) => self.rollout_state = Some(stored),
            Err(_) => self.last_good_state = stored.exists().then_some(stored.state),
        }
        result
    }

    async fn advance_rollout(
        &mut self,
        policy: &Policy,
        revisions: &Revisions,
        stored: &mut StoredRolloutState,
    ) -> kube::Result<Requeue> {
        let snapshot_started = Instant::now();
        self.setbacks.retain(|pod| self.context.cache.pod(pod).is_some());
        let is_in_flight = |pod: Arc<PodInfo>| stored.state.in_flight.contains_key(&pod.node);
        self.connection_checks.retain(|pod| self.context.cache.pod(pod).is_some_and(is_in_flight));

        let scope = self.scope.next_scope(&self.context, policy);
        let pods = self.pods_in(&scope);
        let pod_is_due = self.pinned_nodes_with_pod_due(&scope, &pods, &stored.state, revisions);
        let mut nodes = self.snapshot_nodes(pods, stored.state.in_flight.keys().chain(&pod_is_due));
        for node in &mut nodes {
            node.count = scope.as_ref().and_then(|counts| counts.get(&node.name)).map_or(1, |count| *count);
        }
        self.forget_deleted_nodes(&scope);
        self.planning_time = snapshot_started.elapsed();

        self.notice_new_pods(&mut nodes, &stored.state).await;
        self.update_in_flight_upgrades(&mut nodes, &pod_is_due, &revisions.newest, stored).await?;
        if !self.maintain_pins(policy, &nodes, revisions, stored).await? {
            return Ok(Requeue::Immediately);
        }

        let rollout_state = stored.state.clone();
        let unusable_revisions = self.pin_checks.unusable.clone();
        let plan_started = Instant::now();
        let plan = self.plan(policy, revisions, &unusable_revisions, &rollout_state, &mut nodes);
        self.planning_time += plan_started.elapsed();

        let mut result = Ok(Requeue::Immediately);
        if self.scope.accept(&plan, self.planning_time) {
            self.history.clone_from(&plan.history);
            self.gauges.set(&plan);
            self.stop_unneeded_approval_pollers(&plan);
            result = self.apply(&plan, policy, revisions, stored).await;
        }

        // A slot that stayed reserved would look like a running pull, and delay the real one.
        for action in plan.actions.iter().filter(|action| action.step == Step::StartPull) {
            self.context.pulls.release_if_unused(action.pod);
        }
        result
    }

    /// Notes deleted Nodes, ends the upgrades that are over, and drops the nodes that were in the snapshot only for those.
    async fn update_in_flight_upgrades(
        &mut self,
        nodes: &mut Vec<NodeSnapshot>,
        pod_is_due: &[NodeName],
        newest: &TargetRevision,
        stored: &mut StoredRolloutState,
    ) -> kube::Result<()> {
        let rollout = Rollout { nodes, newest: &newest.revision, min_ready: self.min_ready(), now: Timestamp::now() };
        let mut state = stored.state.clone();
        rollout.note_deleted_nodes(&mut state);
        protocol::save_rollout_state(self, stored, state).await?;

        if self.last_completion_check.is_some_and(|checked| checked.elapsed() < COMPLETION_CHECK_INTERVAL) {
            return Ok(());
        }

        protocol::complete_upgrades(self, &rollout, stored).await?;
        self.last_completion_check = Some(Instant::now());
        let expects_pod = |name: &NodeName| stored.state.in_flight.contains_key(name) || pod_is_due.contains(name);
        nodes.retain(|node| node.pod.is_some() || expects_pod(&node.name));
        Ok(())
    }

    fn stop_unneeded_approval_pollers(&mut self, plan: &Plan) {
        let awaiting_approval = plan.actions.iter().filter(|action| action.step == Step::AwaitApproval);
        let pods: HashSet<_> = awaiting_approval.map(|action| &action.pod.uid).collect();
        self.approval_pollers.retain(|pod, _| pods.contains(pod));
    }

    /// Makes the writes that the plan calls for. A plan that changes nothing costs no API call.
    async fn apply(
        &mut self,
        plan: &Plan<'_>,
        policy: &Policy,
        revisions: &Revisions,
        stored: &mut StoredRolloutState,
    ) -> kube::Result<Requeue> {
        let report = Report::new(&self.daemon_set, &plan.progress);
        // While reconciles fail, the condition keeps saying so.
        let should_report = !self.is_stalled() && self.is_report_due(&report);
        let pod_changes: Vec<_> = plan.actions.iter().filter(|action| changes_anything(action)).collect();
        let history_changes = plan.history != stored.state.history;
        if !should_report && pod_changes.is_empty() && plan.waves == stored.state.waves && !history_changes {
            return Ok(requeue_for(plan, &stored.state));
        }

        // This read comes after that of the pods. So a request for a revision that the cache has not shown yet is
        // never mistaken for one that has expired.
        if !self.daemon_set_is_unchanged().await? {
            return Ok(Requeue::Immediately);
        }

        let newest = &revisions.newest.revision;
        let earlier_history = stored.state.history.clone();
        let next = RolloutState { waves: plan.waves.clone(), history: plan.history.clone(), ..stored.state.clone() };
        protocol::save_rollout_state(self, stored, next).await?;
        if let (None, Some(failure)) = (earlier_history.failure(newest), plan.history.failure(newest)) {
            let message = format!("revision {newest} has failed: {}", failure.cause);
            self.record_daemon_set_event(Severity::Warning, "RevisionFailed", &message).await;
        }
        if history_changes && policy.is_pinned {
            self.match_templates_to(&plan.history).await?;
        }

        self.update_pods(&pod_changes).await;
        if should_report {
            self.report(&report).await;
        }

        // The response to that write may have shown a newer DaemonSet.
        let same_generation = self.daemon_set.metadata.generation == revisions.generation;
        if same_generation && Policy::of(&self.daemon_set) == *policy {
            protocol::replace_pods(self, &plan.actions, &revisions.newest, stored).await?;
        }

        Ok(if pod_changes.is_empty() { requeue_for(plan, &stored.state) } else { Requeue::Busy })
    }

    /// Carries out every action but the replacements.
    async fn update_pods(&self, actions: &[&PodAction<'_>]) {
        let updates: Vec<_> = actions
            .iter()
            .filter(|action| !matches!(action.step, Step::Replace { .. }))
            .take(MAX_POD_WRITES_PER_RECONCILE)
            .map(|action| self.update_pod(action))
            .collect();
        stream::iter(updates).buffer_unordered(MAX_CONCURRENT_CALLS).count().await;
    }

    async fn update_pod(&self, action: &PodAction<'_>) {
        let pod = action.pod;
        if action.step == Step::StartPull && !self.start_pull(action).await {
            return;
        }

        if action.node.may_call(Call::Update) {
            let written = self.write_pod_state(pod, &action.state).await;
            self.note_result(pod, Call::Update, written.as_ref().err());
            // The state holds the result of the pull, so it is written before the pull pod is deleted.
            if written.is_err() && action.node.setback(Call::Update).is_none() {
                return;
            }
        }

        match (action.step, &action.node.pull) {
            (Step::DeletePull, PullStatus::Exists(pull_pod)) => {
                let result = delete_pull_pod(&self.context.client, pull_pod).await;
                self.note_result(pod, Call::DeletePull, result.as_ref().err());
            }
            (Step::Probe(Call::Delete), _) => self.probe_deletion(pod).await,
            (Step::Probe(Call::Trial), _) => {
                self.can_recreate(pod, action.target).await;
            }
            _ => {}
        }
    }

    /// Returns whether the pull pod exists now.
    async fn start_pull(&self, action: &PodAction<'_>) -> bool {
        let result =
            create_pull_pod(&self.context.client, action.target, action.pod, action.node.node.as_deref()).await;
        let has_started = result.is_ok();
        if has_started {
            self.context.pulls.confirm(action.pod);
        }
        self.setbacks.note(action.pod, Call::CreatePull, result.err());
        has_started
    }

    /// Removes all upgrade state from a DaemonSet that is no longer managed, and from its pods.
    async fn clean_up(&mut self) -> kube::Result<()> {
        self.rollout_state = None;
        self.last_good_state = None;
        self.revisions = None;
        self.templates = Templates::default();
        self.history = History::default();
        self.pin_checks = PinChecks::default();
        self.approval_pollers.clear();
        self.last_seen_pods.clear();
        self.scope.reset();
        self.gauges.clear();

        let mut pods = self.context.cache.pods_owned_by(&self.namespace, &self.uid);
        pods.retain(|pod| PodUpgradeState::from_pod(pod) != PodUpgradeState::default());
        let is_clean = pods.is_empty() && read_report(&self.daemon_set).is_none();
        if is_clean || !self.daemon_set_is_unchanged().await? {
            return Ok(());
        }

        let client = &self.context.client;
        let mut result = Ok(());
        for pod in pods {
            for pull_pod in self.context.cache.pods_owned_by(&self.namespace, &pod.uid) {
                result = result.and(delete_pull_pod(client, &pull_pod).await);
            }
            result = result.and(self.write_pod_state(&pod, &PodUpgradeState::default()).await.map(drop));
        }
        store::delete_all(client, &self.uid).await?;
        StoredRolloutState::delete(client, &self.uid).await?;
        result?;

        // The condition goes last, because it tells a new leader that the clean-up is unfinished.
        let written = publish_report(client, &self.daemon_set, None).await?;
        self.observe_daemon_set(Arc::new(written));
        Ok(())
    }
}

fn changes_anything(action: &PodAction) -> bool {
    let needs_call = matches!(action.step, Step::StartPull | Step::DeletePull | Step::Probe(_) | Step::Replace { .. });
    let needs_write = match action.node.setback(Call::Update) {
        Some(setback) => setback.retry_is_due,
        None => action.changes_state,
    };
    needs_call || needs_write
}

/// How soon to reconcile again after a plan that changed no pod.
fn requeue_for(plan: &Plan, rollout_state: &RolloutState) -> Requeue {
    let must_poll = plan.actions.iter().any(|action| action.step == Step::Poll);
    if must_poll || !rollout_state.in_flight.is_empty() {
        return Requeue::Busy;
    }

    let is_unfinished = |action: &PodAction| action.state.target.is_some() || action.obstacle().is_some();
    if !plan.pods_are_settled || plan.actions.iter().any(is_unfinished) { Requeue::Waiting } else { Requeue::Idle }
}
