//! Answers a server that asks whether a pod of this node may be replaced now.
//!
//! The server asks on an approval stream just before it deletes the pod. The agent approves unless there is an inhibit
//! file or an undelivered suspension. An approval expires quickly, because an inhibit file can appear at any time.

use std::io;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tracing::{info, instrument};

use super::outbox::Entry;
use super::{Agent, inhibit, pod_view};
use crate::disk;
use crate::tunnel::transport::{Stream, wire};
use crate::upgrade_api::Verb;
use crate::upgrade_api::wire::{ApprovalRequest, ApprovalResponse};

/// Long enough for the server to record the in-flight upgrade and delete the pod.
const APPROVAL_LIFETIME: Duration = Duration::from_secs(8);

/// Reads one request from the stream, and answers it.
#[instrument(name = "approval_request", skip_all)]
pub async fn serve(agent: &Agent, mut stream: Stream) -> anyhow::Result<()> {
    let ApprovalRequest { namespace, name } = wire::receive(&mut stream, wire::MAX_MESSAGE_SIZE).await?;

    let answer = match reason_to_deny(agent, &namespace, &name).await? {
        Some(reason) => ApprovalResponse::No { reason },
        None => {
            info!(namespace, name, "approved a pod's replacement");
            ApprovalResponse::Yes { millis: APPROVAL_LIFETIME.as_millis() as u64 }
        }
    };

    wire::send(&mut stream, &answer).await?;
    Ok(stream.shutdown().await?)
}

async fn reason_to_deny(agent: &Agent, namespace: &str, name: &str) -> io::Result<Option<String>> {
    let inhibit_dir = agent.inhibit_dir.clone();
    let inhibit_reason = disk::run_blocking(move || Ok(inhibit::reason(&inhibit_dir))).await?;
    if inhibit_reason.is_some() {
        return Ok(inhibit_reason);
    }

    // The server must not act before it has received a suspension that was requested offline. If the pod is not in
    // the agent's list, any suspension in its namespace may be meant for it.
    let pod = agent.pods.list().and_then(|list| pod_view::pod_upgrade(&list.find(namespace, name)?));
    let is_suspension = |entry: &Entry| {
        let is_for_daemon_set = pod.as_ref().is_none_or(|pod| pod.status.daemon_set == entry.daemon_set);
        entry.command.verb == Verb::Suspend && entry.command.namespace == namespace && is_for_daemon_set
    };
    let has_pending_suspension = agent.outbox.pending().iter().any(is_suspension);
    Ok(has_pending_suspension.then(|| "the on-site operator's requests are still being delivered".into()))
}
