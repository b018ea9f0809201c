//! The controller that polls the provider, and taints or deletes Nodes according to its answers.
//!
//! A wrong account or region makes every machine look gone, so two checks can halt all deletions: too many machines
//! seem gone at once, or the provider also reports the machines of ready Nodes as gone.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::time::sleep;
use tracing::{Instrument, info_span, warn};

use super::confirmation::{GoneMachines, Verdict};
use super::metrics::{DELETED_NODES, GONE_NODES, REMOVAL_HALTED};
use super::nodes::{delete_if_unchanged, set_shutdown_taint};
use super::options::Options;
use super::provider::{LookupError, LookupKey, MachineState, Provider};
use super::reporter::Reporter;
use crate::k8s::events::Severity::{Normal, Warning};
use crate::k8s::{InformerCache, NodeInfo, Uid, describe_error};

/// Well within the rate limit of any provider.
const MAX_CONCURRENT_LOOKUPS: usize = 4;
/// How many ready Nodes are looked up to check the provider before a deletion.
const READY_NODE_SAMPLE_SIZE: usize = 3;
/// The lower bound on `--machine-interval`.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Why the provider's answers are implausible, so that no Node is deleted.
#[derive(Debug, thiserror::Error)]
enum HaltReason {
    #[error("{0} machines seem gone at once; check the provider's account and region, or raise --machine-max-gone")]
    TooManyGone(usize),
    #[error("the provider also reports the machines of ready Nodes as gone; check its account and region")]
    ReadyNodesReportedGone,
}

/// The controller's configuration, which outlives a term of leadership.
pub struct MachineController {
    provider: Provider,
    options: Options,
}

/// The controller's state during one term of leadership.
struct LeaderState {
    api: Api<Node>,
    gone_machines: GoneMachines,
    reporter: Reporter,
}

impl MachineController {
    /// Returns `None` if no provider is configured.
    pub fn new(options: Options) -> anyhow::Result<Option<Self>> {
        let provider = Provider::from_options(&options)?;
        Ok(provider.map(|provider| Self { provider, options }))
    }

    /// Runs until the future is dropped. Only the leader calls this, and a new leader starts every confirmation again.
    pub async fn run(self: Arc<Self>, client: Client, cache: Arc<InformerCache>) {
        let mut state = LeaderState {
            api: Api::all(client.clone()),
            gone_machines: GoneMachines::default(),
            reporter: Reporter::new(client),
        };

        loop {
            let mut nodes = cache.nodes();
            nodes.retain(|node| self.provider.is_responsible_for(node));

            let span = info_span!("reconcile_machines", nodes = nodes.len());
            self.reconcile(&mut state, &nodes).instrument(span).await;
            sleep(self.options.machine_interval.max(MIN_POLL_INTERVAL)).await;
        }
    }

    /// Runs one poll. `nodes` are all the Nodes that the provider is responsible for.
    async fn reconcile(&self, state: &mut LeaderState, nodes: &[Arc<NodeInfo>]) {
        state.reporter.start_poll();

        let mut gone_nodes = Vec::new();
        for (node, result) in self.look_up_all(nodes).await {
            match result {
                Ok(MachineState::Gone) => gone_nodes.push(node),
                Ok(MachineState::Running) => self.update_taint(&state.api, node, false).await,
                Ok(MachineState::Stopped) => {
                    let message = "its machine is stopped; the Node is kept";
                    state.reporter.record(node, Normal, "MachineStopped", message).await;
                    self.update_taint(&state.api, node, true).await;
                }
                Err(error) => {
                    let message = format!("the Node is kept: {error}");
                    state.reporter.record(node, Warning, "MachineLookupFailed", &message).await;
                }
            }
        }
        GONE_NODES.set(gone_nodes.len() as i64);

        let confirmed = self.confirm(&mut state.gone_machines, &gone_nodes, nodes).await;
        REMOVAL_HALTED.set(confirmed.is_err().into());

        for node in gone_nodes {
            match &confirmed {
                Ok(uids) if uids.contains(&node.uid) => self.delete(state, node).await,
                Ok(_) => {}
                Err(reason) => {
                    let message = format!("the Node is kept: {reason}");
                    state.reporter.record(node, Warning, "MachineRemovalHalted", &message).await;
                }
            }
        }
    }

    /// Finds the state of the machine of each Node that may need an action.
    async fn look_up_all<'a>(
        &self,
        nodes: &'a [Arc<NodeInfo>],
    ) -> Vec<(&'a NodeInfo, Result<MachineState, LookupError>)> {
        let candidates = nodes.iter().filter(|node| self.may_need_action(node));
        let lookups: Vec<_> = candidates.map(|node| self.look_up(node)).collect();
        stream::iter(lookups).buffered(MAX_CONCURRENT_LOOKUPS).collect().await
    }

    fn may_need_action(&self, node: &NodeInfo) -> bool {
        if node.ready {
            // Only a leftover shutdown taint has to be removed.
            return node.has_shutdown_taint();
        }
        let age = Timestamp::now().duration_since(node.created);
        age >= to_signed(self.options.machine_min_age)
    }

    async fn look_up<'a>(&self, node: &'a NodeInfo) -> (&'a NodeInfo, Result<MachineState, LookupError>) {
        // The machine of a ready Node is evidently running.
        let result = if node.ready { Ok(MachineState::Running) } else { self.provider.look_up(node).await };
        (node, result)
    }

    /// Decides which of `gone_nodes` may be deleted now.
    async fn confirm(
        &self,
        gone_machines: &mut GoneMachines,
        gone_nodes: &[&NodeInfo],
        all_nodes: &[Arc<NodeInfo>],
    ) -> Result<Vec<Uid>, HaltReason> {
        let gone_uids: Vec<_> = gone_nodes.iter().map(|node| node.uid.clone()).collect();
        let delay = to_signed(self.options.machine_confirm);

        let confirmed = match gone_machines.update(&gone_uids, delay, self.options.machine_max_gone, Timestamp::now()) {
            Verdict::Confirmed(uids) => uids,
            Verdict::TooMany(count) => return Err(HaltReason::TooManyGone(count)),
        };
        if !confirmed.is_empty() && self.reports_ready_nodes_as_gone(all_nodes).await {
            return Err(HaltReason::ReadyNodesReportedGone);
        }
        Ok(confirmed)
    }

    /// Checks the provider against machines that certainly exist.
    ///
    /// With a wrong account, even one deletion is a mistake, and the limit on their number would not prevent it. The
    /// result is true if the provider reports at least one machine of the sample as gone, and finds none.
    async fn reports_ready_nodes_as_gone(&self, nodes: &[Arc<NodeInfo>]) -> bool {
        let ready_nodes = nodes.iter().filter(|node| node.ready);
        let mut candidates: Vec<_> =
            ready_nodes.filter_map(|node| Some((node.role.is_edge(), node.provider_id.as_deref()?))).collect();
        // Cloud nodes sort first. They are the better evidence, because an edge node's kubelet is less trusted.
        candidates.sort_unstable();

        let mut is_any_gone = false;
        for (_, provider_id) in candidates.into_iter().take(READY_NODE_SAMPLE_SIZE) {
            match self.provider.query(LookupKey::ProviderId(provider_id)).await {
                Ok(MachineState::Gone) => is_any_gone = true,
                Ok(MachineState::Running | MachineState::Stopped) => return false,
                Err(_) => {}
            }
        }
        is_any_gone
    }

    async fn update_taint(&self, api: &Api<Node>, node: &NodeInfo, is_stopped: bool) {
        if node.has_shutdown_taint() == is_stopped || self.options.machine_dry_run {
            return;
        }
        if let Err(error) = set_shutdown_taint(api, node, is_stopped).await {
            warn!(node = %node.name, error = describe_error(error), "cannot change the shutdown taint");
        }
    }

    async fn delete(&self, state: &mut LeaderState, node: &NodeInfo) {
        if self.options.machine_dry_run {
            let message = "its machine is gone; the Node would be deleted";
            state.reporter.record(node, Normal, "MachineGoneDryRun", message).await;
            return;
        }

        match delete_if_unchanged(&state.api, node).await {
            Ok(true) => {
                DELETED_NODES.inc();
                state.gone_machines.record_deletion(Timestamp::now());
                let message = format!("deleted the Node {}, whose machine is gone", node.name);
                state.reporter.record(node, Normal, "MachineGone", &message).await;
            }
            Ok(false) => {}
            Err(error) => warn!(node = %node.name, error = describe_error(error), "cannot delete a Node"),
        }
    }
}

fn to_signed(duration: Duration) -> SignedDuration {
    SignedDuration::try_from(duration).unwrap_or(SignedDuration::MAX)
}
