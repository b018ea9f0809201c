//! What the controller does for a pinned DaemonSet, besides moving its pins.
//!
//! A pinned pod can only come back if its template is stored, the rollout state can be read, and its revision is still
//! admitted. None of that shows while the pod runs, so it is checked here.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::report::{read_report, touch_condition};
use super::scope::Scope;
use super::worker::Worker;
use crate::control_plane::upgrade::placement;
use crate::control_plane::upgrade::plan::{NodeSnapshot, UNUSABLE};
use crate::control_plane::upgrade::protocol::{self, Cluster, Pinning};
use crate::control_plane::upgrade::revisions::{Revisions, store};
use crate::control_plane::upgrade::rollout_state::{History, RolloutState, StoredRolloutState};
use crate::k8s::events::Severity;
use crate::k8s::{NodeName, PodInfo, Revision};
use crate::timer::{Timer, TimerName};
use crate::upgrade_api::policy::Policy;

/// How long a pinned node may be without a pod before the controller looks for a cause, and then looks again.
const POD_EXPECTED_WITHIN: Timer = Timer::from_secs(TimerName::ReplacementOverdue, 10);
/// How often the stored templates are read, and a pod of each earlier revision that is pinned is tried.
const CHECK_INTERVAL: Timer = Timer::from_secs(TimerName::PinnedTrial, 120);

/// What a worker remembers of these checks.
#[derive(Default)]
pub struct PinChecks {
    /// Since when a pinned node has had no pod, or when the cause was last looked for.
    pod_missing_since: Option<Instant>,
    /// When the latest round of checks started.
    started_at: Option<Instant>,
    /// The earlier revisions that have been tried in that round.
    tried: BTreeSet<Revision>,
    /// Those that failed, with the cause.
    pub unusable: BTreeMap<Revision, String>,
}

impl PinChecks {
    /// Starts the next round without waiting for its time.
    pub fn repeat(&mut self) {
        self.started_at = None;
    }
}

impl Worker {
    /// The scope's pinned nodes on which Kubernetes should be running a pod, and which have none of `pods`.
    pub(super) fn pinned_nodes_with_pod_due(
        &self,
        scope: &Scope,
        pods: &[Arc<PodInfo>],
        state: &RolloutState,
        revisions: &Revisions,
    ) -> Vec<NodeName> {
        let mut without_pod: HashSet<_> = match scope {
            None => state.pinned_nodes().map(|(name, _)| name).collect(),
            Some(nodes) => nodes.keys().filter(|name| state.pin(name).is_some()).collect(),
        };
        for pod in pods {
            without_pod.remove(&pod.node);
        }

        let nodes = without_pod.into_iter().filter_map(|name| self.context.cache.node(name));
        let due = nodes.filter(|node| node.ready && placement::exclusion(&revisions.newest.spec, node).is_none());
        due.map(|node| node.name.clone()).collect()
    }

    /// Stores the templates, records the pins, and makes the checks. Returns false if the DaemonSet has changed.
    pub(super) async fn maintain_pins(
        &mut self,
        policy: &Policy,
        nodes: &[NodeSnapshot],
        revisions: &Revisions,
        stored: &mut StoredRolloutState,
    ) -> kube::Result<bool> {
        if !policy.is_pinned {
            self.pin_checks = PinChecks::default();
            let was_pinned = stored.state.pins.is_some();
            let is_unchanged = protocol::update_pins(self, None, stored).await?;
            if was_pinned && is_unchanged {
                store::delete_all(&self.context.client, &self.uid).await?;
            }
            return Ok(is_unchanged);
        }

        self.look_for_missing_pods(nodes, stored).await?;
        self.start_checks_if_due().await?;
        let with_pods = nodes.iter().flat_map(|node| &node.pod).map(|pod| &pod.revision);
        let in_use: Vec<_> =
            with_pods.chain([&revisions.newest.revision]).chain(stored.state.history.0.keys()).collect();
        self.store_templates(in_use).await?;

        let cache = self.context.cache.clone();
        let is_known_node = move |name: &NodeName| cache.node(name).is_some() || cache.has_node_record(name);
        let pinning = Pinning { nodes, revisions, is_known_node: &is_known_node };
        if !protocol::update_pins(self, Some(pinning), stored).await? {
            return Ok(false);
        }
        self.try_pinned_revisions(nodes, revisions, &stored.state).await;
        Ok(true)
    }

    /// Begins with the templates, so that one which was deleted or damaged is written again before its revision is tried.
    async fn start_checks_if_due(&mut self) -> kube::Result<()> {
        if self.pin_checks.started_at.is_some_and(|started| started.elapsed() < CHECK_INTERVAL.get()) {
            return Ok(());
        }
        let intact = store::list(&self.context.client, &self.uid).await?;
        self.templates.stored.retain(|revision| intact.iter().any(|template| template.revision == *revision));
        self.pin_checks.started_at = Some(Instant::now());
        self.pin_checks.tried.clear();
        Ok(())
    }

    async fn store_templates(&mut self, revisions: Vec<&Revision>) -> kube::Result<()> {
        for revision in revisions {
            if !self.templates.stored.contains(revision)
                && let Some(template) = self.templates.by_revision.get(revision)
            {
                store::put(&self.context.client, &self.uid, template).await?;
                self.templates.stored.insert(revision.clone());
            }
        }
        Ok(())
    }

    /// Makes the stored templates those of `history`, which has just been saved.
    pub(super) async fn match_templates_to(&mut self, history: &History) -> kube::Result<()> {
        self.store_templates(history.0.keys().collect()).await?;

        let unused: Vec<_> =
            self.templates.stored.iter().filter(|stored| history.get(stored).is_none()).cloned().collect();
        for revision in unused {
            store::delete(&self.context.client, &self.uid, &revision).await?;
            self.templates.stored.remove(&revision);
        }
        Ok(())
    }

    /// Removes what could make the webhook reject a pod, and then has Kubernetes try again.
    async fn look_for_missing_pods(&mut self, nodes: &[NodeSnapshot], stored: &StoredRolloutState) -> kube::Result<()> {
        let lacks_pod = |node: &NodeSnapshot| node.pod.is_none() && node.node.as_ref().is_some_and(|node| node.ready);
        let since = &mut self.pin_checks.pod_missing_since;
        if !nodes.iter().any(lacks_pod) {
            *since = None;
            return Ok(());
        }
        if since.get_or_insert_with(Instant::now).elapsed() < POD_EXPECTED_WITHIN.get() {
            return Ok(());
        }
        *since = Some(Instant::now());

        // This fails if the ConfigMap has been damaged or deleted, and the next reconcile then rebuilds it.
        if stored.exists() {
            self.swap_rollout_state(stored, &stored.state).await?;
        }
        self.pin_checks.repeat();

        // After an outage of the servers, Kubernetes would wait for as long again, unless the DaemonSet changes.
        if read_report(&self.daemon_set).is_some() {
            let _ = touch_condition(&self.context.client, &self.daemon_set).await;
        }
        Ok(())
    }

    /// Finds the earlier revisions at which nodes are pinned, but of which no new pod could start.
    async fn try_pinned_revisions(&mut self, nodes: &[NodeSnapshot], revisions: &Revisions, state: &RolloutState) {
        let mut samples = BTreeMap::new();
        for node in nodes {
            if let Some(target) = state.pin(&node.name).and_then(|pin| revisions.earlier.get(&pin.revision)) {
                let sample = samples.entry(&target.revision).or_insert((target, node));
                if node.pod.is_none() {
                    *sample = (target, node);
                }
            }
        }
        self.pin_checks.tried.retain(|revision| samples.contains_key(revision));
        self.pin_checks.unusable.retain(|revision, _| samples.contains_key(revision));

        for (revision, (target, node)) in samples {
            if !self.pin_checks.tried.insert(revision.clone()) {
                continue;
            }
            match self.trial(revisions).check_creation(target, &node.name, node.pod.as_deref()).await {
                Ok(_) => drop(self.pin_checks.unusable.remove(revision)),
                Err(failure) if failure.is_permanent => {
                    let cause = format!("{:.600}", failure.cause);
                    let message = format!("{UNUSABLE}{revision}: {cause}");
                    if self.pin_checks.unusable.insert(revision.clone(), cause).is_none() {
                        self.record_daemon_set_event(Severity::Warning, "PinnedRevisionUnusable", &message).await;
                    }
                }
                Err(_) => {}
            }
        }
    }
}
