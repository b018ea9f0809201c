//! Asks a node whether its pod may be replaced now.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Shared;
use crate::cluster::{NodeName, PodFacts, describe};
use crate::tunnel::wire::{self, path};
use crate::upgrade::plan::Objection;
use crate::upgrade::wire::{Answer, Question};

/// Two round trips over a satellite link. Others in the batch wait this long at most.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_CONSENT: Duration = Duration::from_secs(10);
const ASK_AGAIN: Duration = Duration::from_secs(2);

/// Until when the pod may be deleted, or why it may not.
pub async fn obtain(shared: &Shared, pod: &PodFacts, ask_agent: bool) -> Result<Instant, String> {
    let asked = Instant::now();
    if !ask_agent {
        // A Node stays ready for a while after it is cut off, and a pod deleted then would only hang.
        return match lease(&shared.client, &pod.node).await.map_err(describe)? {
            Some(lease) if is_fresh(&lease, Timestamp::now()) => Ok(asked + LONGEST_CONSENT),
            _ => Err(format!("node {} has missed its heartbeat", pod.node)),
        };
    }
    let exchange = async {
        let mut stream = shared.hub.open(&pod.node, path::CONSENT).await?;
        wire::send(&mut stream, &Question { namespace: pod.namespace.clone(), name: pod.name.clone() }).await?;
        anyhow::Ok(wire::receive(&mut stream, wire::SMALL).await?)
    };
    match timeout(ANSWER_TIMEOUT, exchange).await {
        Ok(Ok(Answer::Yes { millis })) => Ok(asked + Duration::from_millis(millis).min(LONGEST_CONSENT)),
        Ok(Ok(Answer::No { reason })) => Err(format!("node {} says not now: {reason:.300}", pod.node)),
        Ok(Err(_)) | Err(_) => Err(format!("node {} is offline, or its agent does not answer", pod.node)),
    }
}

pub async fn lease(client: &Client, node: &NodeName) -> kube::Result<Option<Lease>> {
    Api::namespaced(client.clone(), "kube-node-lease").get_opt(node.as_str()).await
}

fn is_fresh(lease: &Lease, now: Timestamp) -> bool {
    let Some(spec) = &lease.spec else { return false };
    // The API server's own stamp is right even where the node's clock is not.
    let stamped = lease.metadata.managed_fields.iter().flatten().filter_map(|entry| Some(entry.time.as_ref()?.0)).max();
    let renewed = stamped.max(spec.renew_time.as_ref().map(|time| time.0));
    // A kubelet renews four times in a period.
    let period = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(40).into());
    renewed.is_some_and(|renewed| now.duration_since(renewed) < period / 2)
}

/// Asks a node that said no again and again, off the worker's path, so that a slow node delays no other.
pub struct Inquiry {
    objection: watch::Receiver<Option<Objection>>,
    _task: AbortOnDropHandle<()>,
}

impl Inquiry {
    /// `wake` is notified when the answer changes.
    pub fn start(shared: Arc<Shared>, pod: PodFacts, first: Objection, wake: Arc<Notify>) -> Self {
        let by_agent = first.by_agent;
        let mut last = first.reason.clone();
        let (sender, objection) = watch::channel(Some(first));
        let task = tokio::spawn(async move {
            loop {
                sleep(ASK_AGAIN).await;
                let Err(reason) = obtain(&shared, &pod, by_agent).await else { break };
                if reason != last {
                    last.clone_from(&reason);
                    sender.send_replace(Some(Objection { reason, by_agent }));
                    wake.notify_one();
                }
            }
            sender.send_replace(None);
            wake.notify_one();
        });
        Self { objection, _task: AbortOnDropHandle::new(task) }
    }

    pub fn objection(&self) -> Option<Objection> {
        self.objection.borrow().clone()
    }
}
