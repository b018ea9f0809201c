//! The server's side of the control stream, which it opens to each agent that connects.
//!
//! The stream carries what a node needs in order to work offline:
//!
//! - The server sends the node's pods whenever they change. The agent first reports the digest of the list that it has,
//!   so a reconnect transfers no list unless something has changed.
//! - The server sends the members of the node's site whenever they change, and its heartbeat interval.
//! - The server sends the summaries of the site's EndpointSlices, if the agent asks for them.
//! - The agent forwards the on-site operator's upgrade commands. They can affect only the pods of the agent's own node.
//! - The agent reports when an inhibit file blocks upgrades on its node, and the state of its disk, its cache and its link.
//!
//! An edge node is not trusted, so both its lists and its commands are rate-limited.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt, stream};
use tokio::io::AsyncWrite;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, info_span, warn};

use super::slice_index::SliceIndex;
use super::{agent_pods, node_metrics};
use crate::control_plane::node::kubelet_port::{self, Claim};
use crate::control_plane::upgrade::{Caller, UpgradeService};
use crate::k8s::site_slices::{self, SliceSummaries};
use crate::k8s::{InformerCache, NodeName, describe_error};
use crate::timer::{Timer, TimerName};
use crate::tunnel::server::SessionHandler;
use crate::tunnel::transport::Keepalive;
use crate::tunnel::transport::http2::Opener;
use crate::tunnel::transport::wire::{self, path};
use crate::upgrade_api::UpgradeCommand;
use crate::upgrade_api::pod_changes::{self, Fingerprints};
use crate::upgrade_api::wire::{ToAgent, ToServer};

/// The time between two lists of a node's pods starts at this value.
const MIN_LIST_INTERVAL: Duration = Duration::from_millis(500);
/// It doubles up to this value while the pods keep changing, as they do during an upgrade.
const MAX_LIST_INTERVAL: Timer = Timer::from_secs(TimerName::PodListInterval, 6);
/// Added to the interval after a list has failed.
const LIST_RETRY_DELAY: Duration = Duration::from_secs(5);
/// The delay before a change of the site is sent. It limits the rate, since a neighbour can change its own address at will.
const SITE_INTERVAL: Duration = Duration::from_secs(2);
/// The delay before summaries of slices are sent, in which further changes can join them.
const SLICES_INTERVAL: Duration = Duration::from_millis(200);
/// The pause after each command.
const COMMAND_INTERVAL: Duration = Duration::from_millis(50);

/// Returns the handler that the tunnel calls for each agent that connects.
///
/// The handler starts a task that serves the control stream and maintains the node's kubelet port override. The task
/// runs on the runtime that called this function, so that lists of pods neither delay the tunnel's thread nor fragment
/// its memory.
pub fn session_handler(
    cache: Arc<InformerCache>,
    slices: Arc<SliceIndex>,
    upgrades: Arc<UpgradeService>,
    port_claim: Claim,
) -> SessionHandler {
    let runtime = tokio::runtime::Handle::current();
    Box::new(move |node, opener| {
        let span = info_span!("agent_session", %node);
        let port_override =
            kubelet_port::keep_override(upgrades.client.clone(), cache.clone(), port_claim.clone(), node.clone());
        let session = AgentSession {
            cache: cache.clone(),
            slices: slices.clone(),
            upgrades: upgrades.clone(),
            node,
            agent_digest: None,
            agent_pods: None,
            follows_slices: false,
            slices_due: None,
            agent_slices: None,
            heartbeat_interval: None,
            list_throttle: ListThrottle::new(Instant::now()),
        };

        // The control stream never ends without an error, so that error is the task's only possible result.
        let until_error = futures::future::try_join(session.run(opener), port_override.map(Ok)).map(|Err(error)| error);
        AbortOnDropHandle::new(runtime.spawn(until_error.instrument(span)))
    })
}

struct AgentSession {
    cache: Arc<InformerCache>,
    slices: Arc<SliceIndex>,
    upgrades: Arc<UpgradeService>,
    node: NodeName,
    /// The digest of the list of pods that the agent has. It is `None` until the agent has reported it.
    agent_digest: Option<String>,
    /// What is known of that list, or `None` if the agent needs every list in full.
    agent_pods: Option<Fingerprints>,
    list_throttle: ListThrottle,
    follows_slices: bool,
    slices_due: Option<Instant>,
    /// The summaries that the agent has, once any have been sent.
    agent_slices: Option<SliceSummaries>,
    heartbeat_interval: Option<Duration>,
}

impl AgentSession {
    /// Serves the control stream until it fails.
    ///
    /// There is one of these futures for each agent, and it is nearly always idle. So the larger futures that it awaits
    /// are boxed, and take memory only while they run.
    async fn run(mut self, opener: Opener) -> anyhow::Result<Infallible> {
        let (reader, mut writer) = tokio::io::split(Box::pin(opener.open(path::CONTROL)).await?);
        // `receive` is not cancel-safe. A stream keeps a partly read message when `select!` takes another branch.
        let mut messages = pin!(stream::unfold(reader, async |mut reader| {
            let message = wire::receive::<ToServer>(&mut reader, wire::MAX_MESSAGE_SIZE).await;
            Some((message, reader))
        }));

        // The cache's initial list of pods signals a change on every node, so a list sent earlier would be repeated.
        self.cache.wait_for_pod_sync().await;
        let mut node_changed = self.cache.node_changed.subscribe(&self.node);
        let mut is_list_current = false;
        let mut site_changed = self.cache.site_changed.subscribe(&self.node);
        let mut site_due = Some(Instant::now());
        let mut slices_changed = self.slices.changed.subscribe(&self.node);
        node_changed.mark_changed();

        loop {
            let should_list = !is_list_current && self.agent_digest.is_some();
            tokio::select! {
                _ = node_changed.changed() => {
                    is_list_current = false;
                    Box::pin(self.apply_heartbeat_interval(&opener.keepalive, &mut writer)).await?;
                }
                _ = slices_changed.changed() => self.schedule_slices(),
                Some(()) = OptionFuture::from(self.slices_due.map(|due| Box::pin(sleep_until(due)))) => {
                    Box::pin(self.send_slices(&mut writer)).await?;
                }
                _ = site_changed.changed(), if site_due.is_none() => site_due = Some(Instant::now() + SITE_INTERVAL),
                Some(()) = OptionFuture::from(site_due.map(|due| Box::pin(sleep_until(due)))) => {
                    site_due = None;
                    site_changed.mark_unchanged();
                    Box::pin(self.send_site(&mut writer)).await?;
                    self.schedule_slices();
                }
                () = sleep_until(self.list_throttle.next_allowed), if should_list => {
                    is_list_current = Box::pin(self.send_pods(&mut writer)).await?;
                }
                Some(message) = messages.next() => Box::pin(self.handle_message(message?, &mut writer)).await?,
            }
        }
    }

    async fn handle_message(
        &mut self,
        message: ToServer,
        writer: &mut (impl AsyncWrite + Unpin),
    ) -> anyhow::Result<()> {
        match message {
            ToServer::PodListDigest { digest, accepts_changes } => {
                self.agent_digest = Some(digest);
                self.agent_pods = accepts_changes.then(Fingerprints::default);
            }
            ToServer::Command { id, command } => {
                self.handle_command(id, &command, writer).instrument(info_span!("agent_request", id)).await?;
                sleep(COMMAND_INTERVAL).await;
            }
            ToServer::Inhibited { since } => self.upgrades.registry.note_inhibition(&self.node, since),
            ToServer::Disk { error } => self.upgrades.registry.note_disk_error(&self.node, error.as_deref()),
            ToServer::Cache { state } => self.upgrades.registry.note_cache(&self.node, state),
            ToServer::FollowSlices => {
                self.follows_slices = true;
                self.schedule_slices();
            }
            ToServer::Traffic(report) => {
                self.upgrades.registry.note_traffic(&self.node, report.tunnel, report.api);
                node_metrics::count_traffic(&report);
            }
            ToServer::Unknown => {}
        }
        Ok(())
    }

    /// Applies a command of the on-site operator, and sends the result as the reply to request `id`.
    async fn handle_command(
        &mut self,
        id: u64,
        command: &UpgradeCommand,
        writer: &mut (impl AsyncWrite + Unpin),
    ) -> anyhow::Result<()> {
        let caller = Caller {
            // This spelling is public: it is stored with the request, and served as `status.requestedBy`.
            name: format!("the owner of node {}", self.node),
            node: Some(self.node.clone()),
            ..Default::default()
        };
        let result = self.upgrades.submit(command, &caller).await;

        // The new list is sent before the reply, so that a client that has the reply sees its effect in `GET /pods`.
        if let Ok(accepted) = &result {
            self.cache.refresh_pod(&accepted.pod);
            self.list_throttle = ListThrottle::new(Instant::now());
            self.send_pods(writer).await?;
        }

        let result = result.map(|accepted| Box::new(accepted.pod_upgrade));
        wire::send(writer, &ToAgent::Reply { id, result }).await?;
        Ok(())
    }

    async fn send_site(&mut self, writer: &mut (impl AsyncWrite + Unpin)) -> std::io::Result<()> {
        let Some(site) = self.cache.site_of(&self.node) else { return Ok(()) };
        wire::send(writer, &ToAgent::Site { site }).await
    }

    /// Makes both ends of the connection ping no more often than the node sends heartbeats.
    async fn apply_heartbeat_interval(
        &mut self,
        keepalive: &Keepalive,
        writer: &mut (impl AsyncWrite + Unpin),
    ) -> std::io::Result<()> {
        let interval = self.cache.node(&self.node).and_then(|node| node.heartbeat_interval());
        if std::mem::replace(&mut self.heartbeat_interval, interval) == interval {
            return Ok(());
        }

        keepalive.set_interval(interval);
        let seconds = interval.map(|interval| interval.as_secs_f64().ceil() as u16);
        wire::send(writer, &ToAgent::HeartbeatInterval { seconds }).await
    }

    fn schedule_slices(&mut self) {
        if self.follows_slices {
            self.slices_due.get_or_insert(Instant::now() + SLICES_INTERVAL);
        }
    }

    async fn send_slices(&mut self, writer: &mut (impl AsyncWrite + Unpin)) -> std::io::Result<()> {
        self.slices_due = None;
        let Some(summaries) = self.slices.summaries_for(&self.node) else { return Ok(()) };
        if self.agent_slices.as_ref() == Some(&summaries) {
            return Ok(());
        }

        let changes = site_slices::changes(&self.agent_slices.take().unwrap_or_default(), &summaries);
        self.agent_slices = Some(summaries);
        wire::send(writer, &ToAgent::Slices { changes }).await
    }

    /// Lists the node's pods, and sends them unless the agent has that list. Returns whether its list is now current.
    async fn send_pods(&mut self, writer: &mut (impl AsyncWrite + Unpin)) -> anyhow::Result<bool> {
        self.list_throttle.record_list(Instant::now(), MAX_LIST_INTERVAL.get());
        let pods = match agent_pods::list(&self.upgrades.client, &self.cache, &self.node).await {
            Ok(pods) => pods,
            Err(error) => {
                warn!(node = %self.node, error = describe_error(error), "cannot list a node's pods; retrying");
                self.list_throttle.next_allowed += LIST_RETRY_DELAY;
                return Ok(false);
            }
        };

        let digest = hex::encode(digest(&SHA256, &serde_json::to_vec(&pods)?));
        let base = self.agent_digest.replace(digest.clone()).unwrap_or_default();
        if base == digest {
            if let Some(known) = &mut self.agent_pods {
                *known = Fingerprints::of(&pods);
            }
            return Ok(true);
        }

        let message = match &mut self.agent_pods {
            Some(known) => ToAgent::PodChanges { base, digest, changes: pod_changes::encode(known, pods)? },
            None => ToAgent::Pods { digest, pods },
        };
        wire::send(writer, &message).await?;
        Ok(true)
    }
}

/// Spaces out the lists of one node's pods, which bounds the API requests and the traffic that the node can cause.
struct ListThrottle {
    next_allowed: Instant,
    interval: Duration,
}

impl ListThrottle {
    fn new(now: Instant) -> Self {
        Self { next_allowed: now, interval: Duration::ZERO }
    }

    fn record_list(&mut self, now: Instant, max_interval: Duration) {
        let was_idle = now > self.next_allowed + max_interval;
        let doubled = if was_idle { Duration::ZERO } else { self.interval * 2 };
        self.interval = doubled.max(MIN_LIST_INTERVAL).min(max_interval);
        self.next_allowed = now + self.interval;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_interval_doubles_while_pods_change_and_resets_when_idle() {
        let mut throttle = ListThrottle::new(Instant::now());
        let intervals = [(); 6].map(|()| {
            throttle.record_list(throttle.next_allowed, MAX_LIST_INTERVAL.get());
            throttle.interval.as_millis()
        });
        assert_eq!(intervals, [500, 1000, 2000, 4000, 6000, 6000]);

        throttle.record_list(throttle.next_allowed + Duration::from_secs(7), MAX_LIST_INTERVAL.get());
        assert_eq!(throttle.interval.as_millis(), 500);
    }

    #[test]
    fn longest_interval_may_be_shorter_than_the_first() {
        let mut throttle = ListThrottle::new(Instant::now());
        throttle.record_list(throttle.next_allowed, Duration::from_millis(100));
        assert_eq!(throttle.interval.as_millis(), 100);
    }
}
