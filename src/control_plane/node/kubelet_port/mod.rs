//! The kubelet port override (`--port-record`), for a kube-apiserver whose flags cannot be changed.
//!
//! Such a kube-apiserver cannot be told to use a proxy. But it dials each kubelet at the port in the Node's status, so
//! Holdfast replaces that port on edge Nodes with a tunnel port, one of [`TUNNEL_PORTS`]. The gateway redirects
//! connections to those ports into the tunnel.
//!
//! - `claim` gives each replica a tunnel port of its own.
//! - [`keep_override`] writes that port to the Node of each agent that is connected to the replica, and saves the
//!   kubelet's real port in an annotation. The Node admission webhook keeps the kubelet from changing it back.
//! - [`restore`] undoes the override.

mod claim;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{Instrument, info, info_span, warn};

pub use self::claim::{keep_claim, release};
use crate::k8s::{Backoff, InformerCache, NodeInfo, NodeName, describe_error, ignore_not_found, patch_params};
use crate::keys::{self, TUNNEL_PORTS};

/// This replica's tunnel port. It is `None` while the override is off, or no port has been claimed yet.
pub type Claim = watch::Receiver<Option<u16>>;

/// The first delay after a write to a Node.
const MIN_WRITE_DELAY: Duration = Duration::from_millis(250);
/// The longest such delay. Writes that are further apart than this are not a conflict with another writer, so the
/// backoff starts again.
const MAX_WRITE_DELAY: Duration = Duration::from_secs(60);

/// The result of one reconcile of a Node.
enum Outcome {
    /// The Node has the right port, needs no override, or is not in the informer cache.
    Unchanged,
    Written,
    /// The write failed with this message.
    Failed(String),
}

/// Keeps this replica's tunnel port on the Node. It never returns; the caller drops it when the agent's session ends.
pub async fn keep_override(client: Client, cache: Arc<InformerCache>, mut claim: Claim, node: NodeName) {
    let mut node_changed = cache.node_changed.subscribe(&node);
    let mut backoff = Backoff::new(MIN_WRITE_DELAY, MAX_WRITE_DELAY);
    let mut last_logged_error = String::new();

    loop {
        let port = *claim.borrow_and_update();
        let outcome = reconcile(&client, &cache, &node, port).await;

        match &outcome {
            Outcome::Written => info!(%node, port, "overrode the kubelet port"),
            Outcome::Failed(error) if *error != last_logged_error => {
                warn!(%node, error, "cannot override the kubelet port; retrying");
                last_logged_error.clone_from(error);
            }
            Outcome::Unchanged | Outcome::Failed(_) => {}
        }

        // A successful write backs off too, in case another writer keeps reverting it.
        if matches!(outcome, Outcome::Written | Outcome::Failed(_)) {
            backoff.sleep().await;
            continue;
        }

        let idle_since = Instant::now();
        tokio::select! {
            _ = node_changed.changed() => {}
            Ok(()) = claim.changed() => {}
        }
        if idle_since.elapsed() > MAX_WRITE_DELAY {
            backoff.reset();
        }
    }
}

/// Writes `tunnel_port` to the Node, if it is an edge node that does not have that port yet.
async fn reconcile(client: &Client, cache: &InformerCache, name: &NodeName, tunnel_port: Option<u16>) -> Outcome {
    let (Some(port), Some(node)) = (tunnel_port, cache.node(name)) else { return Outcome::Unchanged };
    if node.role.is_cloud() || node.kubelet_port == port {
        return Outcome::Unchanged;
    }

    // The write is boxed, because every session would otherwise reserve space for it for as long as it lasts.
    let span = info_span!("reconcile_kubelet_port", node = %name, port);
    let write = Box::pin(patch_port(client, &node, port, Some(real_port(&node))).instrument(span));
    match write.await {
        Ok(()) => Outcome::Written,
        Err(error) => Outcome::Failed(describe_error(error)),
    }
}

/// The port on which the node's kubelet really listens, whether or not its Node is overridden at the moment.
fn real_port(node: &NodeInfo) -> u16 {
    let is_overridden = TUNNEL_PORTS.contains(&node.kubelet_port);
    if is_overridden { node.original_kubelet_port.unwrap_or(keys::KUBELET_PORT) } else { node.kubelet_port }
}

/// Sets the port in the Node's status, and the annotation with the real port. `None` removes the annotation.
async fn patch_port(client: &Client, node: &NodeInfo, port: u16, saved_port: Option<u16>) -> kube::Result<()> {
    let annotation = saved_port.map(|port| port.to_string());
    let patch = json!({
        "metadata": {"uid": node.uid, "annotations": {keys::node::KUBELET_PORT: annotation}},
        "status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}},
    });

    let nodes = Api::<Node>::all(client.clone());
    nodes.patch_status(node.name.as_str(), &patch_params(), &Patch::Merge(patch)).await?;
    Ok(())
}

/// Restores the kubelet's real port on one Node or on all. The kubelet of an offline node could not do that itself.
pub async fn restore(client: &Client, node: Option<&str>) -> kube::Result<()> {
    let params = ListParams { field_selector: node.map(|node| format!("metadata.name={node}")), ..Default::default() };
    let nodes = Api::<Node>::all(client.clone()).list(&params).await?;

    for node in nodes.into_iter().map(NodeInfo::from) {
        if let Some(real_port) = node.original_kubelet_port {
            ignore_not_found(patch_port(client, &node, real_port, None).await)?;
        }
    }
    Ok(())
}
