//! The agent's end of the control stream, which lasts as long as its connection is the newest.
//!
//! Two loops share the stream. One receives the node's pods and the server's replies. The other delivers the requests
//! in the outbox, and reports on the node. Only one request is in flight at a time,
//! so each reply belongs to the request that was sent last.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use serde_json::value::to_raw_value;
use tokio::io::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};
use tracing::{instrument, warn};

use super::outbox::{Entry, REDELIVERY_DELAY, Reply};
use super::{Agent, inhibit, pod_view};
use crate::disk;
use crate::edge::proxy_status::ProxyStatus;
use crate::timer::{Timer, TimerName};
use crate::tunnel::transport::wire::CacheState;
use crate::tunnel::transport::{Keepalive, Stream, wire};
use crate::upgrade_api::wire::{MAX_POD_LIST_BYTES, ToAgent, ToServer};
use crate::upgrade_api::{UpgradeCommand, Verb, pod_changes};

/// This only keeps `holdfast doctor` informed. Each approval reads the inhibit directory itself.
const INHIBIT_POLL_INTERVAL: Timer = Timer::from_secs(TimerName::InhibitPoll, 10);
/// The time between two reports of the traffic starts short, so that a new node soon shows a figure, and then doubles.
const MIN_TRAFFIC_INTERVAL: Duration = Duration::from_secs(20);
const MAX_TRAFFIC_INTERVAL: Timer = Timer::from_secs(TimerName::TrafficReport, 600);

/// Serves the control stream until it fails.
#[instrument(name = "control_stream", skip_all)]
pub async fn serve(agent: &Agent, stream: Stream, keepalive: &Keepalive) -> anyhow::Result<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let digest = agent.pods.list().map(|list| list.digest.clone()).unwrap_or_default();
    wire::send(&mut writer, &ToServer::PodListDigest { digest, accepts_changes: true }).await?;

    let (reply_sender, replies) = mpsc::channel(1);
    let sender = Sender {
        agent,
        writer,
        replies,
        reported_inhibited_since: None,
        reported_disk_error: None,
        reported_cache: None,
    };
    tokio::select! {
        result = receive(agent, reader, reply_sender, keepalive) => result,
        result = sender.run() => result,
    }
}

async fn receive(
    agent: &Agent,
    mut reader: ReadHalf<Stream>,
    replies: mpsc::Sender<Reply>,
    keepalive: &Keepalive,
) -> anyhow::Result<()> {
    let slices = agent.slices.feed();
    loop {
        match wire::receive(&mut reader, MAX_POD_LIST_BYTES).await? {
            ToAgent::Pods { digest, pods } => {
                agent.pods.replace(digest, pods.iter().map(to_raw_value).collect::<Result<_, _>>()?).await;
            }
            ToAgent::PodChanges { base, digest, changes } => {
                // If the base is another list and the changes refer to it, the next connection starts again.
                let previous = agent.pods.list().filter(|list| list.digest == base);
                let pods = pod_changes::decode(previous.as_ref().map_or(&[], |list| &list.pods), &changes)?;
                drop(previous);
                agent.pods.replace(digest, pods).await;
            }
            ToAgent::Site { site } => agent.site.replace(site),
            ToAgent::Slices { changes } => slices.apply(changes),
            ToAgent::HeartbeatInterval { seconds } => {
                keepalive.set_interval(seconds.map(|seconds| Duration::from_secs(seconds.into())));
            }
            ToAgent::Reply { result, .. } => replies.send(result).await?,
            ToAgent::Unknown => {}
        }
    }
}

/// The sending half of the control stream.
struct Sender<'a> {
    agent: &'a Agent,
    writer: WriteHalf<Stream>,
    replies: mpsc::Receiver<Reply>,
    /// What the server was last told on this stream.
    reported_inhibited_since: Option<Timestamp>,
    reported_disk_error: Option<String>,
    reported_cache: Option<CacheState>,
}

impl Sender<'_> {
    async fn run(mut self) -> anyhow::Result<()> {
        let mut inhibit_poll = interval(INHIBIT_POLL_INTERVAL.get());
        inhibit_poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut next_traffic_report, mut traffic_interval) = (Instant::now(), MIN_TRAFFIC_INTERVAL);
        let mut follows_slices = false;
        loop {
            tokio::select! {
                () = self.agent.slices.until_wanted(), if !follows_slices => {
                    follows_slices = true;
                    wire::send(&mut self.writer, &ToServer::FollowSlices).await?;
                }
                () = sleep_until(next_traffic_report) => {
                    self.report_traffic().await?;
                    traffic_interval = traffic_interval.min(MAX_TRAFFIC_INTERVAL.get());
                    next_traffic_report = Instant::now() + traffic_interval;
                    traffic_interval *= 2;
                }
                (id, entry) = self.agent.outbox.next() => self.deliver(id, entry).await?,
                _ = inhibit_poll.tick() => {
                    self.report_inhibit_change().await?;
                    self.report_disk_change().await?;
                    self.report_cache_change().await?;
                }
            }
        }
    }

    async fn report_inhibit_change(&mut self) -> anyhow::Result<()> {
        let inhibit_dir = self.agent.inhibit_dir.clone();
        let since = disk::run_blocking(move || Ok(inhibit::since(&inhibit_dir))).await?;

        if since != self.reported_inhibited_since {
            self.reported_inhibited_since = since;
            wire::send(&mut self.writer, &ToServer::Inhibited { since }).await?;
        }
        Ok(())
    }

    async fn report_disk_change(&mut self) -> anyhow::Result<()> {
        let error = self.agent.disk_error().await;

        if error != self.reported_disk_error {
            self.reported_disk_error.clone_from(&error);
            wire::send(&mut self.writer, &ToServer::Disk { error }).await?;
        }
        Ok(())
    }

    async fn report_cache_change(&mut self) -> anyhow::Result<()> {
        let state = ProxyStatus::fetch().await.ok().map(|status| status.cache);

        if state != self.reported_cache {
            self.reported_cache.clone_from(&state);
            wire::send(&mut self.writer, &ToServer::Cache { state }).await?;
        }
        Ok(())
    }

    async fn report_traffic(&mut self) -> anyhow::Result<()> {
        let api = ProxyStatus::fetch().await.ok().and_then(|status| status.traffic);
        Ok(wire::send(&mut self.writer, &ToServer::Traffic(self.agent.traffic.next_report(api))).await?)
    }

    /// Sends one request. It stays in the outbox if the server's answer is a temporary failure.
    #[instrument(name = "deliver_request", skip_all, fields(id = id))]
    async fn deliver(&mut self, id: u64, entry: Entry) -> anyhow::Result<()> {
        let command = &entry.command;
        let mut reply = self.call(id, command.clone()).await?;

        let is_pod_gone = reply.as_ref().is_err_and(|error| error.code == 404);
        if is_pod_gone && command.deferred {
            // The pause lets the current list of pods arrive.
            sleep(REDELIVERY_DELAY).await;
            if let Some(redirected) = redirect_to_replacement_pod(self.agent, &entry) {
                reply = self.call(id, redirected).await?;
            }
        }

        if let Err(error) = &reply {
            warn!(verb = ?command.verb, pod = command.name, reason = error.message, "the server rejected a request");
        }
        match reply {
            Err(error) if error.is_temporary() => self.agent.outbox.postpone(id, error.message),
            reply => self.agent.outbox.finish(id, reply).await,
        }
        Ok(())
    }

    async fn call(&mut self, id: u64, command: UpgradeCommand) -> anyhow::Result<Reply> {
        wire::send(&mut self.writer, &ToServer::Command { id, command }).await?;
        self.replies.recv().await.context("the control stream ended")
    }
}

/// Addresses a request to the pod that has replaced the one it names.
///
/// A suspension and its end are meant for the DaemonSet on this node, whichever pod that has. Other requests are passed on
/// only if the pod has come back at the same revision, as a pinned one does after a shutdown.
fn redirect_to_replacement_pod(agent: &Agent, entry: &Entry) -> Option<UpgradeCommand> {
    let Entry { command, daemon_set, pod_revision, .. } = entry;
    let list = agent.pods.list()?;
    let mut managed_pods = list.parsed().filter_map(|pod| pod_view::pod_upgrade(&pod));
    let replacement = managed_pods.find(|pod| {
        pod.metadata.namespace.as_ref() == Some(&command.namespace) && pod.status.daemon_set == *daemon_set
    })?;

    let has_same_revision = pod_revision.as_ref() == Some(&replacement.status.current_revision);
    if !has_same_revision && !matches!(command.verb, Verb::Suspend | Verb::Resume) {
        return None;
    }
    Some(UpgradeCommand { name: replacement.metadata.name?, uid: None, ..command.clone() })
}
