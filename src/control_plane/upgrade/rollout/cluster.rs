//! Implements the replacement protocol's [`Cluster`] with the real API server and the real agents.
//!
//! Each method is one call, with its bookkeeping: the informer cache, metrics and Events. The order of the calls, and
//! what follows from their results, belongs in `protocol`, where the simulation tests it.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, ObjectMeta, Preconditions};
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep};

use super::approval::{self, ApprovalPoller};
use super::worker::{BUSY_POLL_INTERVAL, Worker};
use super::{Trial, metrics, report};
use crate::control_plane::upgrade::placement;
use crate::control_plane::upgrade::plan::{Call, Denial, Direction};
use crate::control_plane::upgrade::protocol::Cluster;
use crate::control_plane::upgrade::revisions::Revisions;
use crate::control_plane::upgrade::rollout_state::{RolloutState, StoredRolloutState};
use crate::k8s::events::Severity;
use crate::k8s::{NodeInfo, NodeName, PodInfo, Uid};
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::state::PodUpgradeState;

impl Worker {
    fn node_api(&self) -> Api<Node> {
        Api::all(self.context.client.clone())
    }

    fn pod_api(&self) -> Api<Pod> {
        Api::namespaced(self.context.client.clone(), &self.namespace)
    }

    pub(super) fn trial<'a>(&'a self, revisions: &'a Revisions) -> Trial<'a> {
        Trial { client: &self.context.client, daemon_set: &self.daemon_set, revisions, history: &self.history }
    }

    /// Makes a dry run of the pod's deletion, to find out whether it would still be rejected.
    pub(super) async fn probe_deletion(&self, pod: &PodInfo) {
        let result = self.pod_api().delete(&pod.name, &DeleteParams::default().dry_run()).await;
        self.note_result(pod, Call::Delete, result.as_ref().err());
    }
}

impl Cluster for Worker {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn monotonic_now(&self) -> Instant {
        Instant::now()
    }

    async fn request_approval(&self, pod: &PodInfo, ask_agent: bool) -> Result<Instant, Denial> {
        approval::request(&self.context, pod, ask_agent).await
    }

    fn note_denial(&mut self, pod: &PodInfo, denial: Denial) {
        let poller = ApprovalPoller::start(self.context.clone(), pod.clone(), denial, self.trigger.clone());
        self.approval_pollers.insert(pod.uid.clone(), poller);
        self.trigger.notify_one();
    }

    fn note_result(&self, pod: &PodInfo, call: Call, error: Option<&kube::Error>) {
        self.setbacks.note_result(pod, call, error);
    }

    async fn can_recreate(&self, pod: &PodInfo, target: &TargetRevision) -> bool {
        let Some(revisions) = &self.revisions else { return false };
        let failure = self.trial(revisions).check_replacement(target, pod).await.err();
        let has_passed = failure.is_none();
        self.setbacks.note(pod, Call::Trial, failure);
        has_passed
    }

    async fn daemon_set_is_unchanged(&mut self) -> kube::Result<bool> {
        let api = Api::<DaemonSet>::namespaced(self.context.client.clone(), &self.namespace);
        let live = api.get_opt(&self.daemon_set.name_any()).await?;

        // A DaemonSet that is being deleted would not replace a deleted pod.
        let is_alive =
            |live: &DaemonSet| Uid::of(&live.metadata) == self.uid && live.metadata.deletion_timestamp.is_none();
        let Some(live) = live.filter(is_alive) else {
            // This keeps the worker from spinning until the informer cache shows the deletion.
            sleep(BUSY_POLL_INTERVAL).await;
            return Ok(false);
        };

        let same_generation = live.metadata.generation == self.daemon_set.metadata.generation;
        let is_unchanged = same_generation && Policy::of(&live) == Policy::of(&self.daemon_set);
        self.observe_daemon_set(Arc::new(live));
        if !is_unchanged {
            self.trigger.notify_one();
        }
        Ok(is_unchanged)
    }

    async fn daemon_set_selects(&self, node: &NodeName) -> kube::Result<bool> {
        let node = self.get_node(node).await?;
        let template = self.daemon_set.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
        Ok(template.is_none_or(|template| placement::selects(template, &node)))
    }

    async fn has_pod_on(&self, node: &NodeName) -> kube::Result<bool> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = self.pod_api().list_metadata(&on_node).await?;
        Ok(pods.iter().flat_map(|pod| pod.owner_references()).any(|owner| owner.uid == self.uid.as_str()))
    }

    async fn node_exists(&self, node: &NodeName) -> kube::Result<bool> {
        Ok(self.node_api().get_metadata_opt(node.as_str()).await?.is_some())
    }

    async fn get_node(&self, node: &NodeName) -> kube::Result<NodeInfo> {
        Ok(self.node_api().get(node.as_str()).await?.into())
    }

    async fn last_heartbeat(&self, node: &NodeName) -> kube::Result<Option<Timestamp>> {
        let lease = approval::node_lease(&self.context.client, node).await?;
        Ok(lease.and_then(|lease| lease.spec?.renew_time).map(|time| time.0))
    }

    fn new_connection(&self, pod: &PodInfo) -> Option<Timestamp> {
        self.connection_checks.poll(&self.context.registry, pod)
    }

    async fn get_pod(&self, pod: &PodInfo) -> kube::Result<Option<PodInfo>> {
        let live = self.pod_api().get_opt(&pod.name).await?;
        Ok(live.as_ref().map(PodInfo::from))
    }

    async fn write_pod_state(&self, pod: &PodInfo, state: &PodUpgradeState) -> kube::Result<Arc<PodInfo>> {
        let previous = PodUpgradeState::from_pod(pod);
        if previous == *state {
            return Ok(Arc::new(pod.clone()));
        }

        let written = state.write(&self.context.client, pod, false).await?;
        let written = self.context.cache.refresh_pod(&written);

        if previous.phase != state.phase {
            metrics::count_transition(state.phase);
        }
        report::warn_of_state_change(&self.context.client, pod, &previous, state).await;
        Ok(written)
    }

    async fn delete_pod(&self, pod: &PodInfo, preconditions: Preconditions) -> kube::Result<()> {
        let params = DeleteParams::default().preconditions(preconditions);
        let response = self.pod_api().delete(&pod.name, &params).await?;
        if let Some(terminating) = response.left() {
            self.context.cache.refresh_pod(&terminating);
        }
        Ok(())
    }

    async fn swap_rollout_state(&self, previous: &StoredRolloutState, next: &RolloutState) -> kube::Result<ObjectMeta> {
        previous.compare_and_swap(&self.context.client, next).await
    }

    fn note_replacement(&self, direction: Direction) {
        metrics::count_replacement(direction);
    }

    async fn record_event(&self, reason: &str, message: &str) {
        self.record_daemon_set_event(Severity::Normal, reason, message).await;
    }
}
