//! One DaemonSet's loop: gather the facts, plan, act, and wait for a change.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, ResourceExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use super::Shared;
use super::consent::Inquiry;
use super::pulls;
use super::report::{self, Gauges, read_report};
use crate::cluster::events::{self, Severity};
use crate::cluster::{Backoff, NodeName, PodFacts, Revision, Uid, Version, refusal_code};
use crate::upgrade::ledger::{Ledger, Stored};
use crate::upgrade::plan::{Move, Pull, Step};
use crate::upgrade::policy::Policy;
use crate::upgrade::release::Release;
use crate::upgrade::state::State;

/// Calls to the API server at a time.
pub const CONCURRENCY: usize = 16;
/// Pods written in one pass, so that marking a large fleet does not hold up its first replacements.
const WRITES_PER_PASS: usize = 256;
/// Heartbeats raise no signal, and neither does the passing of time.
const BUSY_TICK: Duration = Duration::from_secs(1);
const WAITING_TICK: Duration = Duration::from_secs(5);
const IDLE_TICK: Duration = Duration::from_secs(3600);
/// Each look at the turns reads their nodes' heartbeats, which come only every few seconds.
const SETTLE_EVERY: Duration = Duration::from_millis(500);
/// Lets a burst of changes gather into one pass.
const GATHER: Duration = Duration::from_millis(20);

pub struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) uid: Uid,
    pub(super) namespace: String,
    /// The newest that the cache or a call has shown.
    pub(super) daemon_set: Arc<DaemonSet>,
    pub(super) inquiries: HashMap<Uid, Inquiry>,
    pub(super) wake: Arc<Notify>,
    release: Option<Arc<Release>>,
    /// Read again after any failure.
    ledger: Option<Stored>,
    /// Each node's revision when it was last seen.
    pub(super) revisions: HashMap<NodeName, Revision>,
    gauges: Gauges,
    settled: Option<Instant>,
    /// The CPU time of the last survey and plan.
    thought: Duration,
}

/// Losing a race to another writer is no failure: the winner's change starts the next pass.
pub fn outrun_is_fine(result: kube::Result<()>) -> kube::Result<()> {
    result.or_else(|error| if matches!(refusal_code(&error), Some(404 | 409)) { Ok(()) } else { Err(error) })
}

impl Worker {
    pub(super) fn new(shared: Arc<Shared>, daemon_set: Arc<DaemonSet>) -> Self {
        Self {
            shared,
            uid: Uid::of(&daemon_set.metadata),
            namespace: daemon_set.namespace().unwrap_or_default(),
            inquiries: HashMap::new(),
            wake: Arc::default(),
            release: None,
            ledger: None,
            revisions: HashMap::new(),
            gauges: Gauges::new(&daemon_set),
            settled: None,
            thought: Duration::ZERO,
            daemon_set,
        }
    }

    pub async fn run(mut self) {
        let mut own = self.shared.cache.daemon_set_changed.subscribe(&self.uid);
        let (mut nodes, mut agents) =
            (self.shared.cache.nodes_changed.subscribe(), self.shared.hub.changed.subscribe());
        let mut backoff = Backoff::default();
        loop {
            for signal in [&mut own, &mut nodes, &mut agents] {
                signal.mark_unchanged();
            }
            let started = Instant::now();
            let tick = match self.pass().await {
                Ok(tick) => tick,
                Err(error) => {
                    let (daemon_set, text) =
                        (format!("{}/{}", self.namespace, self.daemon_set.name_any()), format!("{error:#}"));
                    match error.downcast_ref().and_then(refusal_code) {
                        Some(404 | 409) => debug!(daemon_set, error = text, "rollout was outrun; retrying"),
                        _ => warn!(daemon_set, error = text, "rollout failed; retrying"),
                    }
                    backoff.pause().await;
                    continue;
                }
            };
            backoff.reset();
            // A pass costs more in a large fleet, where changes never stop coming.
            sleep(GATHER.max((started.elapsed() / 4).min(BUSY_TICK / 4)).max((self.thought * 20).min(BUSY_TICK))).await;
            tokio::select! {
                _ = own.changed() => {}
                _ = nodes.changed() => {}
                // With nothing to upgrade, it does not matter who is connected.
                _ = agents.changed(), if tick != IDLE_TICK => {}
                () = self.wake.notified() => {}
                () = sleep(tick) => {}
            }
        }
    }

    /// Returns how soon to look again if nothing signals a change.
    async fn pass(&mut self) -> anyhow::Result<Duration> {
        let client = self.shared.client.clone();
        if let Some(cached) = self.shared.cache.daemon_set(&self.uid) {
            self.adopt(cached);
        }
        let policy = Policy::of(&self.daemon_set);
        if !policy.manages() {
            return self.retire().await;
        }
        if self.release.as_ref().is_none_or(|release| release.generation != self.daemon_set.metadata.generation) {
            self.release = Release::newest(&client, &self.daemon_set).await?.map(Arc::new);
        }
        let Some(release) = self.release.clone() else { return Ok(BUSY_TICK) };
        let mut stored = match self.ledger.take() {
            Some(stored) => stored,
            None => Stored::read(&client, &self.uid).await?,
        };
        let tick = self.advance(&policy, &release, &mut stored).await?;
        self.ledger = Some(stored);
        Ok(tick)
    }

    async fn advance(&mut self, policy: &Policy, release: &Release, stored: &mut Stored) -> anyhow::Result<Duration> {
        let shared = self.shared.clone();
        let started = Instant::now();
        let mut sites = self.survey(&stored.ledger);
        self.thought = started.elapsed();
        self.warn_of_slips(&sites, &stored.ledger).await;
        if self.settled.is_none_or(|at| at.elapsed() >= SETTLE_EVERY) {
            self.settle(&sites, stored).await?;
            self.settled = Some(Instant::now());
            sites.retain(|site| site.pod.is_some() || stored.ledger.turns.contains_key(&site.name));
        }
        let ledger = stored.ledger.clone();
        let terminating = sites.iter().flat_map(|site| &site.pod).filter(|pod| pod.terminating).count();
        let started = Instant::now();
        let plan = self.plan(policy, release, &ledger, &mut sites, shared.pulls.census(&shared.cache));
        self.thought += started.elapsed();
        self.gauges.set(&plan, terminating);
        let asking: HashSet<_> =
            plan.moves.iter().filter(|next| next.step == Step::KeepAsking).map(|next| &next.pod.uid).collect();
        self.inquiries.retain(|pod, _| asking.contains(pod));

        let report = report::report_of(&self.daemon_set, &plan.progress);
        let acts = |next: &&Move| {
            matches!(next.step, Step::StartPull | Step::EndPull | Step::Replace { .. })
                || next.state != State::of(next.pod)
        };
        let acting: Vec<_> = plan.moves.iter().filter(acts).collect();
        let news = read_report(&self.daemon_set).as_ref() != Some(&report);
        if news || !acting.is_empty() || plan.waves != ledger.waves {
            // The pods were read first, so a request for a release that the cache has not shown yet is never lapsed.
            if !self.confirm().await? {
                return Ok(Duration::ZERO);
            }
            stored.write(&shared.client, Ledger { waves: plan.waves.clone(), ..ledger.clone() }).await?;
            let steps = acting.iter().filter(|next| !matches!(next.step, Step::Replace { .. })).take(WRITES_PER_PASS);
            let steps: Vec<_> = steps.map(|next| self.take_step(next, release)).collect();
            let results: Vec<_> = stream::iter(steps).buffer_unordered(CONCURRENCY).collect().await;
            if news {
                self.adopt(Arc::new(report::publish(&shared.client, &self.daemon_set, Some(&report)).await?));
            }
            if Self::is_same_intent(&self.daemon_set, policy, release) {
                self.replace(&plan.moves, release, stored).await?;
            }
            // Only now, so that one pod that cannot be written stops no other's upgrade.
            results.into_iter().try_for_each(outrun_is_fine)?;
        }
        Ok(match &plan.moves {
            moves
                if !stored.ledger.turns.is_empty()
                    || !acting.is_empty()
                    || moves.iter().any(|next| next.step == Step::Poll) =>
            {
                BUSY_TICK
            }
            moves if moves.iter().any(|next| next.state.target.is_some()) => WAITING_TICK,
            _ => IDLE_TICK,
        })
    }

    async fn take_step(&self, next: &Move<'_>, release: &Release) -> kube::Result<()> {
        let client = &self.shared.client;
        if next.step == Step::StartPull && !self.shared.pulls.start(client, release, next.pod).await? {
            self.wake.notify_one();
            return Ok(());
        }
        self.write_state(next.pod, &next.state).await?;
        match &next.site.pull {
            Pull::Seen(pull) if next.step == Step::EndPull => pulls::end(client, pull).await,
            _ => Ok(()),
        }
    }

    /// The pod as that leaves it.
    pub(super) async fn write_state(&self, pod: &PodFacts, state: &State) -> kube::Result<Arc<PodFacts>> {
        let before = State::of(pod);
        if before == *state {
            return Ok(Arc::new(pod.clone()));
        }
        let written = self.shared.cache.refresh_pod(&state.write(&self.shared.client, pod, false).await?);
        if before.phase != state.phase {
            report::TRANSITIONS.with_label_values(&[state.phase.to_string()]).inc();
        }
        if let Some((reason, message)) = report::warning(&before, state) {
            events::record(&self.shared.client, pod.reference(), Severity::Warning, reason, &message).await;
        }
        Ok(written)
    }

    /// Takes Holdfast's marks off a DaemonSet that is no longer managed. The condition goes last, as the reminder.
    async fn retire(&mut self) -> anyhow::Result<Duration> {
        (self.ledger, self.release) = (None, None);
        self.inquiries.clear();
        self.revisions.clear();
        self.gauges.clear();
        let mut marked = self.shared.cache.pods_of(&self.namespace, &self.uid);
        marked.retain(|pod| State::of(pod) != State::default());
        if (marked.is_empty() && read_report(&self.daemon_set).is_none()) || !self.confirm().await? {
            return Ok(IDLE_TICK);
        }
        let client = &self.shared.client;
        for pod in marked {
            for pull in self.shared.cache.pods_of(&self.namespace, &pod.uid) {
                pulls::end(client, &pull).await?;
            }
            self.write_state(&pod, &State::default()).await?;
        }
        Stored::delete(client, &self.uid).await?;
        self.adopt(Arc::new(report::publish(client, &self.daemon_set, None).await?));
        Ok(IDLE_TICK)
    }

    fn adopt(&mut self, daemon_set: Arc<DaemonSet>) {
        if Version::of(&daemon_set.metadata) > Version::of(&self.daemon_set.metadata) {
            self.daemon_set = daemon_set;
        }
    }

    fn is_same_intent(daemon_set: &DaemonSet, policy: &Policy, release: &Release) -> bool {
        daemon_set.metadata.generation == release.generation && Policy::of(daemon_set) == *policy
    }

    /// Whether the API server still has the template and annotations that this pass went by.
    pub(super) async fn confirm(&mut self) -> kube::Result<bool> {
        let api = Api::<DaemonSet>::namespaced(self.shared.client.clone(), &self.namespace);
        let live = api.get_opt(&self.daemon_set.name_any()).await?;
        // A pod deleted from a DaemonSet that is being deleted would not come back.
        let live =
            live.filter(|live| Uid::of(&live.metadata) == self.uid && live.metadata.deletion_timestamp.is_none());
        let Some(live) = live else {
            sleep(BUSY_TICK).await;
            return Ok(false);
        };
        let same = live.metadata.generation == self.daemon_set.metadata.generation
            && Policy::of(&live) == Policy::of(&self.daemon_set);
        self.adopt(Arc::new(live));
        if !same {
            self.wake.notify_one();
        }
        Ok(same)
    }

    pub(super) fn min_ready(&self) -> SignedDuration {
        SignedDuration::from_secs(
            self.daemon_set.spec.as_ref().and_then(|spec| spec.min_ready_seconds).unwrap_or(0).into(),
        )
    }
}
