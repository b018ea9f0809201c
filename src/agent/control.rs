//! The agent's part in upgrades: it gives consent, takes in the node's pods and delivers the owner's orders.

use std::time::Duration;

use anyhow::Context;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::{info, warn};

use super::outbox::Entry;
use super::{Agent, inhibit, local_api};
use crate::disk;
use crate::tunnel::{Stream, wire};
use crate::upgrade::wire::{Answer, MAX_POD_LIST, Question, ToAgent, ToServer};
use crate::upgrade::{Order, Verb};

/// Time for the server to record the turn and delete the pod.
const CONSENT: Duration = Duration::from_secs(8);
/// Only for `holdfast doctor`; a consent always looks for itself.
const LOOK_AT_INHIBITS: Duration = Duration::from_secs(10);
const REDELIVER: Duration = Duration::from_secs(2);

pub async fn consent(agent: &Agent, mut stream: Stream) -> anyhow::Result<()> {
    let Question { namespace, name } = wire::receive(&mut stream, wire::SMALL).await?;
    let folder = agent.inhibit_dir.clone();
    let inhibited = disk::off_thread(move || Ok(inhibit::reason(&folder))).await?;
    // The server must not act before it has heard of a suspension that was given offline.
    let unheard = agent
        .outbox
        .pending()
        .iter()
        .any(|entry| entry.order.verb == Verb::Suspend && entry.order.namespace == namespace);
    let answer = match inhibited.or(unheard.then(|| "its owner's requests are still being delivered".into())) {
        Some(reason) => Answer::No { reason },
        None => {
            info!(namespace, name, "consented to a replacement");
            Answer::Yes { millis: CONSENT.as_millis() as u64 }
        }
    };
    wire::send(&mut stream, &answer).await?;
    Ok(stream.shutdown().await?)
}

pub async fn serve(agent: &Agent, stream: Stream) -> anyhow::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let digest = agent.pods.list().map(|list| list.digest.clone()).unwrap_or_default();
    wire::send(&mut writer, &ToServer::Have { digest }).await?;
    let (sender, mut replies) = mpsc::channel(1);
    let reading = async {
        loop {
            match wire::receive(&mut reader, MAX_POD_LIST).await? {
                ToAgent::Pods { digest, pods } => agent.pods.replace(digest, pods).await,
                ToAgent::Reply { result, .. } => sender.send(result).await?,
                ToAgent::Unknown => {}
            }
        }
    };
    let delivering = async {
        let (mut looks, mut inhibited) = (tokio::time::interval(LOOK_AT_INHIBITS), None);
        looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let (id, entry) = tokio::select! {
                next = agent.outbox.next() => next,
                _ = looks.tick() => {
                    let folder = agent.inhibit_dir.clone();
                    let since = disk::off_thread(move || Ok(inhibit::since(&folder))).await?;
                    if std::mem::replace(&mut inhibited, since) != since {
                        wire::send(&mut writer, &ToServer::Inhibited { since }).await?;
                    }
                    continue;
                }
            };
            let mut call = async |order| {
                wire::send(&mut writer, &ToServer::Call { id, order }).await?;
                replies.recv().await.context("the stream ended")
            };
            let mut reply = call(entry.order.clone()).await?;
            if reply.as_ref().is_err_and(|refusal| refusal.code == 404) && entry.order.deferred {
                sleep(REDELIVER).await;
                if let Some(order) = for_successor(agent, &entry) {
                    reply = call(order).await?;
                }
            }
            if let Err(refusal) = &reply {
                warn!(verb = ?entry.order.verb, pod = entry.order.name, reason = refusal.message, "a request was refused");
            }
            match reply {
                Err(refusal) if refusal.code >= 500 || refusal.code == 429 => sleep(REDELIVER).await,
                reply => agent.outbox.finish(id, reply).await,
            }
        }
    };
    tokio::select! {
        result = reading => result,
        result = delivering => result,
    }
}

/// A suspension is meant for the DaemonSet, so it passes to the pod that has taken the place of the one it named.
fn for_successor(agent: &Agent, Entry { order, daemon_set, .. }: &Entry) -> Option<Order> {
    let list = agent.pods.list().filter(|_| matches!(order.verb, Verb::Suspend | Verb::Resume))?;
    let mut pods = list.pods.iter().filter_map(local_api::view);
    let pod = pods.find(|pod| {
        pod.metadata.namespace.as_ref() == Some(&order.namespace) && pod.status.daemon_set == *daemon_set
    })?;
    Some(Order { name: pod.metadata.name?, uid: None, ..order.clone() })
}
