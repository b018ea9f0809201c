//! Serves one agent: tells it about its node's pods, and takes its owner's orders for those pods only.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, VersionMatch};
use serde_json::{Value, json};
use tokio::io::AsyncWrite;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::cluster::{Cache, NodeName, describe};
use crate::keys;
use crate::node::port_record::{self, Claim};
use crate::tunnel::Attendant;
use crate::tunnel::link::Opener;
use crate::tunnel::wire::{self, path};
use crate::upgrade::policy::Policy;
use crate::upgrade::wire::{ToAgent, ToServer};
use crate::upgrade::{Caller, Desk, Phase, PodUpgrade};

/// The time between lists doubles from the first to the second while a node's pods keep changing, as they do in an upgrade.
const LIST_INTERVALS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(6)];
const ORDER_INTERVAL: Duration = Duration::from_millis(50);
/// A fleet that reconnects at once must neither flood the API server nor have all its lists in memory together.
static LISTS: Semaphore = Semaphore::const_new(8);
const RETRY: Duration = Duration::from_secs(5);

/// Its work runs on the caller's runtime, so that no list of pods holds up the tunnel's thread or litters its memory.
pub fn attendant(cache: Arc<Cache>, desk: Arc<Desk>, claim: Claim) -> Attendant {
    let runtime = tokio::runtime::Handle::current();
    Box::new(move |node, opener| {
        let recording = port_record::record(desk.client.clone(), cache.clone(), claim.clone(), node.clone());
        let session =
            Session { cache: cache.clone(), desk: desk.clone(), node, digest: None, pace: Pace::new(Instant::now()) };
        let attending = futures::future::try_join(session.run(opener), recording.map(Ok));
        AbortOnDropHandle::new(runtime.spawn(attending.map(|Err(error)| error)))
    })
}

struct Session {
    cache: Arc<Cache>,
    desk: Arc<Desk>,
    node: NodeName,
    /// Of the list that the agent has, once it has said so.
    digest: Option<String>,
    pace: Pace,
}

/// Bounds the API calls and the traffic that one node can cause.
struct Pace {
    next: Instant,
    interval: Duration,
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self { next: now, interval: Duration::ZERO }
    }

    fn note_list(&mut self, now: Instant) {
        let [shortest, longest] = LIST_INTERVALS;
        let was_quiet = now > self.next + longest;
        self.interval = if was_quiet { shortest } else { (self.interval * 2).clamp(shortest, longest) };
        self.next = now + self.interval;
    }
}

impl Session {
    async fn run(mut self, opener: Opener) -> anyhow::Result<Infallible> {
        let (reader, mut writer) = tokio::io::split(Box::pin(opener.open(path::CONTROL)).await?);
        // As a stream, so that a message that is half read survives the other branches.
        let mut messages = pin!(stream::unfold(reader, async |mut reader| {
            Some((wire::receive::<ToServer>(&mut reader, wire::SMALL).await, reader))
        }));
        // Their arrival would make every agent's list stale again.
        self.cache.until_pods_are_listed().await;
        let (mut changed, mut stale) = (self.cache.node_changed.subscribe(&self.node), true);
        loop {
            tokio::select! {
                _ = changed.changed() => stale = true,
                () = sleep_until(self.pace.next), if stale && self.digest.is_some() => {
                    stale = !Box::pin(self.send_pods(&mut writer)).await?;
                }
                Some(message) = messages.next() => Box::pin(self.handle(message?, &mut writer)).await?,
            }
        }
    }

    async fn handle(&mut self, message: ToServer, writer: &mut (impl AsyncWrite + Unpin)) -> anyhow::Result<()> {
        match message {
            ToServer::Have { digest } => self.digest = Some(digest),
            ToServer::Call { id, order } => {
                let caller = Caller {
                    name: format!("the owner of node {}", self.node),
                    node: Some(self.node.clone()),
                    ..Default::default()
                };
                let taken = self.desk.take(&order, &caller).await;
                // The list goes first, so that the owner who has the answer finds its effect in GET /pods.
                if let Ok(pod) = &taken {
                    self.cache.refresh_pod(pod);
                    self.pace = Pace::new(Instant::now());
                    self.send_pods(writer).await?;
                }
                wire::send(writer, &ToAgent::Reply { id, result: taken.map(|pod| Box::new(PodUpgrade::from(&pod))) })
                    .await?;
                tokio::time::sleep(ORDER_INTERVAL).await;
            }
            ToServer::Inhibited { since } => self.desk.hub.note_inhibition(&self.node, since),
            ToServer::Unknown => {}
        }
        Ok(())
    }

    /// Whether the agent's list is now current.
    async fn send_pods(&mut self, writer: &mut (impl AsyncWrite + Unpin)) -> anyhow::Result<bool> {
        self.pace.note_list(Instant::now());
        let pods = match self.list().await {
            Ok(pods) => pods,
            Err(error) => {
                warn!(node = %self.node, error = describe(error), "cannot list a node's pods");
                self.pace.next += RETRY;
                return Ok(false);
            }
        };
        let digest = hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &serde_json::to_vec(&pods)?));
        if self.digest.replace(digest.clone()).as_ref() != Some(&digest) {
            wire::send(writer, &ToAgent::Pods { digest, pods }).await?;
        }
        Ok(true)
    }

    /// Whole pods are read when needed rather than cached, and as JSON, which keeps the fields of newer versions.
    async fn list(&self) -> kube::Result<Vec<Value>> {
        let _turn = LISTS.acquire().await;
        let selector = format!("spec.nodeName={}", self.node);
        let version = self.cache.pods_version().to_string();
        let params = ListParams::default().fields(&selector).labels(&format!("!{}", keys::pod::PULL));
        let request = kube::core::Request::new(<Pod as kube::Resource>::url_path(&(), None));
        let request = request
            .list(&params.at(&version).matching(VersionMatch::NotOlderThan))
            .map_err(kube::Error::BuildRequest)?;
        let Value::Array(mut pods) = self.desk.client.request::<Value>(request).await?["items"].take() else {
            return Ok(Vec::new());
        };
        for pod in &mut pods {
            let owners = pod["metadata"]["ownerReferences"].as_array().into_iter().flatten();
            let mut daemon_sets = owners.filter_map(|owner| self.cache.daemon_set(&owner["uid"].as_str()?.into()));
            let managed = daemon_sets.any(|daemon_set| Policy::of(&daemon_set).manages());
            prepare(pod, managed);
        }
        Ok(pods)
    }
}

/// Takes out what the node's owner should not see, and gives every managed pod, and no other, the condition.
fn prepare(pod: &mut Value, managed: bool) {
    let remove =
        |object: Option<&mut Value>, key: &str| object.and_then(Value::as_object_mut).map(|fields| fields.remove(key));
    remove(pod.get_mut("metadata"), "managedFields");
    // It repeats the environment.
    remove(pod.pointer_mut("/metadata/annotations"), "kubectl.kubernetes.io/last-applied-configuration");
    for kind in ["containers", "initContainers", "ephemeralContainers"] {
        for container in pod["spec"].get_mut(kind).and_then(Value::as_array_mut).into_iter().flatten() {
            for variable in container.get_mut("env").and_then(Value::as_array_mut).into_iter().flatten() {
                remove(Some(variable), "value");
            }
        }
    }
    let mut conditions = pod["status"]["conditions"].as_array().cloned().unwrap_or_default();
    let is_ours = |condition: &Value| condition["type"] == keys::pod::NEED_UPGRADE;
    conditions.retain(|condition| managed || !is_ours(condition));
    if managed && !conditions.iter().any(is_ours) {
        conditions.push(json!({"type": keys::pod::NEED_UPGRADE, "status": "False", "reason": Phase::UpToDate}));
    }
    pod["status"]["conditions"] = conditions.into();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_come_ever_more_rarely_while_pods_change_and_at_once_after_a_lull() {
        let mut pace = Pace::new(Instant::now());
        let intervals = [(); 6].map(|()| {
            pace.note_list(pace.next);
            pace.interval.as_millis()
        });
        assert_eq!(intervals, [500, 1000, 2000, 4000, 6000, 6000]);
        pace.note_list(pace.next + Duration::from_secs(7));
        assert_eq!(pace.interval.as_millis(), 500);
    }
}
