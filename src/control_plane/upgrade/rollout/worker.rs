//! The task that reconciles one DaemonSet, again and again.
//!
//! A reconcile is triggered by a change to the DaemonSet, its pods, any Node or any agent's connection. Heartbeats and
//! the passing of time trigger none, so the worker also polls, at a rate that depends on how busy the rollout is.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Resource, ResourceExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, debug, info_span, warn};

use super::Context;
use super::approval::ApprovalPoller;
use super::connection_check::ConnectionChecks;
use super::metrics::RolloutGauges;
use super::pinned::PinChecks;
use super::report::{Report, publish_report, read_report};
use super::scope::ScopeTracker;
use super::setbacks::{Setbacks, Streak};
use crate::control_plane::upgrade::revisions::{Revisions, Templates};
use crate::control_plane::upgrade::rollout_state::{History, RolloutState, StoredRolloutState};
use crate::k8s::events::{self, Severity};
use crate::k8s::{Backoff, NodeName, PodInfo, ResourceVersion, Uid, is_lost_race};
use crate::timer::{Timer, TimerName};
use crate::upgrade_api::policy::Policy;

pub const BUSY_POLL_INTERVAL: Duration = Duration::from_secs(1);
pub const WAITING_POLL_INTERVAL: Timer = Timer::from_secs(TimerName::WaitingReconcile, 5);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(3600);
/// The least pause between two reconciles, which lets one of them handle a whole burst of changes.
const DEBOUNCE: Duration = Duration::from_millis(20);
/// The pause after a reconcile is at least its duration divided by this.
const DURATION_TO_PAUSE_RATIO: u32 = 4;
/// The pause after a reconcile is at least its planning time multiplied by this, to limit the use of CPU.
const PAUSE_TO_PLANNING_RATIO: u32 = 20;

/// How soon to reconcile again if no change triggers it.
#[derive(Clone, Copy, PartialEq)]
pub enum Requeue {
    /// The reconcile worked from an outdated DaemonSet, or from too few nodes.
    Immediately,
    /// Upgrades are in flight, or about to start.
    Busy,
    /// There are outdated pods, but none can be upgraded now. Or a pod is starting or failing.
    Waiting,
    /// There is nothing to upgrade.
    Idle,
}

impl Requeue {
    fn delay(self) -> Duration {
        match self {
            Self::Immediately => Duration::ZERO,
            Self::Busy => BUSY_POLL_INTERVAL,
            Self::Waiting => WAITING_POLL_INTERVAL.get(),
            Self::Idle => IDLE_POLL_INTERVAL,
        }
    }
}

/// What the controller keeps in memory for one DaemonSet. A new leader starts without any of it.
pub struct Worker {
    pub(super) context: Arc<Context>,
    pub(super) uid: Uid,
    pub(super) namespace: String,
    /// The latest version that the informer cache or an API call has shown.
    pub(super) daemon_set: Arc<DaemonSet>,
    /// They are read again for each generation.
    pub(super) revisions: Option<Arc<Revisions>>,
    /// Empty unless the DaemonSet is pinned.
    pub(super) templates: Templates,
    /// That of the latest plan.
    pub(super) history: History,
    pub(super) pin_checks: PinChecks,
    pub(super) scope: ScopeTracker,
    /// It is read again after a reconcile has failed.
    pub(super) rollout_state: Option<StoredRolloutState>,
    /// What the rollout state's ConfigMap held when a reconcile failed, in case the cause is damage to it.
    pub(super) last_good_state: Option<RolloutState>,
    pub(super) setbacks: Setbacks,
    /// The reconciles that have failed as a whole.
    failed_reconciles: Option<Streak>,
    /// The writes of the `RolledOut` condition that have failed.
    failed_reports: Option<Streak>,
    /// One for each pod, by UID, whose node has denied the upgrade.
    pub(super) approval_pollers: HashMap<Uid, ApprovalPoller>,
    pub(super) connection_checks: ConnectionChecks,
    /// Each node's pod as it was last seen.
    pub(super) last_seen_pods: HashMap<NodeName, Arc<PodInfo>>,
    /// Triggers a reconcile.
    pub(super) trigger: Arc<Notify>,
    pub(super) gauges: RolloutGauges,
    pub(super) last_completion_check: Option<Instant>,
    /// How long the last snapshot and plan took. Neither waits for anything, so this is CPU time.
    pub(super) planning_time: Duration,
}

impl Worker {
    pub(super) fn new(context: Arc<Context>, daemon_set: Arc<DaemonSet>) -> Self {
        Self {
            scope: ScopeTracker::new(&context),
            context,
            uid: Uid::of(&daemon_set.metadata),
            namespace: daemon_set.namespace().unwrap_or_default(),
            revisions: None,
            templates: Templates::default(),
            history: History::default(),
            pin_checks: PinChecks::default(),
            rollout_state: None,
            last_good_state: None,
            setbacks: Setbacks::default(),
            failed_reconciles: None,
            failed_reports: None,
            approval_pollers: HashMap::new(),
            connection_checks: ConnectionChecks::default(),
            last_seen_pods: HashMap::new(),
            trigger: Arc::default(),
            gauges: RolloutGauges::new(&daemon_set),
            last_completion_check: None,
            planning_time: Duration::ZERO,
            daemon_set,
        }
    }

    /// Reconciles until the task is aborted.
    pub async fn run(mut self) {
        let name = format!("{}/{}", self.namespace, self.daemon_set.name_any());
        let mut daemon_set_changed = self.context.cache.daemon_set_changed.subscribe(&self.uid);
        let mut nodes_changed = self.context.cache.nodes_changed.subscribe();
        let mut agents_changed = self.context.registry.changed.subscribe();
        let mut backoff = Backoff::default();

        loop {
            for signal in [&mut daemon_set_changed, &mut nodes_changed, &mut agents_changed] {
                signal.mark_unchanged();
            }

            let started = Instant::now();
            let span = info_span!("reconcile", controller = "rollout", daemon_set = name);
            let mut requeue = match self.reconcile().instrument(span).await {
                Ok(requeue) => requeue,
                Err(error) => {
                    self.handle_failure(&name, &error).await;
                    backoff.sleep().await;
                    continue;
                }
            };
            backoff.reset();
            if self.failed_reconciles.take().is_some() {
                requeue = Requeue::Immediately;
            } else if self.failed_reports.is_some() && requeue == Requeue::Idle {
                requeue = Requeue::Waiting;
            }

            sleep(self.pause_after(started.elapsed())).await;
            tokio::select! {
                _ = daemon_set_changed.changed() => {}
                _ = nodes_changed.changed() => {}
                // With nothing to upgrade, it does not matter which agents are connected.
                _ = agents_changed.changed(), if requeue != Requeue::Idle => {}
                () = self.trigger.notified() => {}
                () = sleep(requeue.delay()) => {}
            }
        }
    }

    /// Logs the failure of a reconcile, and shows it in the `RolledOut` condition unless it may be a passing one. After
    /// a rejection it also waits for the time of the retry.
    async fn handle_failure(&mut self, daemon_set: &str, error: &kube::Error) {
        if is_lost_race(error) {
            debug!(daemon_set, %error, "rollout conflicted with another write; retrying");
            return;
        }
        let streak = Streak::extend(self.failed_reconciles.take(), error.into(), Instant::now());
        warn!(daemon_set, error = streak.latest.cause, "rollout failed; retrying");

        let report = Report::stalled(&self.daemon_set, &streak.latest);
        if streak.is_worth_reporting() && Policy::of(&self.daemon_set).is_managed() && self.is_report_due(&report) {
            self.gauges.set_outcome(report.outcome);
            self.report(&report).await;
        }
        if streak.latest.is_permanent {
            sleep_until(streak.retry_at()).await;
        }
        self.failed_reconciles = Some(streak);
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.failed_reconciles.as_ref().is_some_and(Streak::is_worth_reporting)
    }

    /// Whether the `RolledOut` condition differs from `report`, and may be written now.
    pub(super) fn is_report_due(&mut self, report: &Report) -> bool {
        if read_report(&self.daemon_set).as_ref() == Some(report) {
            self.failed_reports = None;
            return false;
        }
        self.failed_reports.as_ref().is_none_or(|streak| streak.retry_at() <= Instant::now())
    }

    /// Writes the `RolledOut` condition. It only informs, so the rollout goes on if that fails.
    pub(super) async fn report(&mut self, report: &Report) {
        let earlier = self.failed_reports.take();
        match publish_report(&self.context.client, &self.daemon_set, Some(report)).await {
            Ok(written) => self.observe_daemon_set(Arc::new(written)),
            Err(error) => {
                let streak = Streak::extend(earlier, (&error).into(), Instant::now());
                warn!(error = streak.latest.cause, "cannot write the RolledOut condition");
                if streak.latest.is_permanent {
                    let message = format!("cannot write the RolledOut condition: {}", streak.latest.cause);
                    self.record_daemon_set_event(Severity::Warning, "ConditionRejected", &message).await;
                }
                self.failed_reports = Some(streak);
            }
        }
    }

    /// The pause grows with the cost of a reconcile, because in a large cluster the changes never stop coming.
    fn pause_after(&self, reconcile_duration: Duration) -> Duration {
        let for_duration = reconcile_duration.min(BUSY_POLL_INTERVAL) / DURATION_TO_PAUSE_RATIO;
        let for_planning = (self.planning_time * PAUSE_TO_PLANNING_RATIO).min(BUSY_POLL_INTERVAL);
        DEBOUNCE.max(for_duration).max(for_planning)
    }

    /// Keeps this version of the DaemonSet, if it is later than the one that the worker has.
    pub(super) fn observe_daemon_set(&mut self, daemon_set: Arc<DaemonSet>) {
        if ResourceVersion::of(&daemon_set.metadata) > ResourceVersion::of(&self.daemon_set.metadata) {
            self.daemon_set = daemon_set;
        }
    }

    /// The DaemonSet's `minReadySeconds`.
    pub(super) fn min_ready(&self) -> SignedDuration {
        let seconds = self.daemon_set.spec.as_ref().and_then(|spec| spec.min_ready_seconds);
        SignedDuration::from_secs(seconds.unwrap_or(0).into())
    }

    pub(super) async fn record_daemon_set_event(&self, severity: Severity, reason: &str, message: &str) {
        events::record(&self.context.client, self.daemon_set.object_ref(&()), severity, reason, message).await;
    }
}
