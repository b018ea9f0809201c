//! For a kube-apiserver whose flags cannot be changed: an edge Node names a tunnel port as its kubelet's, and the
//! gateway catches connections to those ports.

mod claim;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;
use tracing::{info, warn};

pub use self::claim::{keep_claim, release};
use crate::cluster::{Backoff, Cache, NodeFacts, NodeName, describe, gone_is_fine, own_patch};
use crate::keys::{self, TUNNEL_PORTS};

/// This replica's tunnel port, while the port record is on.
pub type Claim = watch::Receiver<Option<u16>>;

/// Writes that are further apart than this are no fight with another writer.
const CALM: Duration = Duration::from_secs(60);

/// Keeps this replica's port on the Node for as long as it is polled, which is while the node's agent is here.
pub async fn record(client: Client, cache: Arc<Cache>, mut claim: Claim, node: NodeName) {
    let mut changed = cache.node_changed.subscribe(&node);
    let (mut backoff, mut complaint) = (Backoff::new(Duration::from_millis(250), CALM), String::new());
    loop {
        let (port, facts) = (*claim.borrow_and_update(), cache.node(&node));
        let outcome = match port.zip(facts.as_ref()) {
            None if port.is_some() => Some(Err("its Node does not exist yet".into())),
            Some((port, facts)) if facts.edge && facts.kubelet_port != port => {
                Some(Box::pin(write(&client, facts, port)).await.map_err(describe))
            }
            _ => None,
        };
        match &outcome {
            Some(Ok(())) => info!(%node, port, "recorded the tunnel port"),
            Some(Err(error)) if *error != complaint => {
                warn!(%node, error, "cannot record the tunnel port; retrying");
                complaint.clone_from(error);
            }
            _ => {}
        }
        // The cache tells when a missing Node appears.
        if outcome.is_some() && facts.is_some() {
            backoff.pause().await;
            continue;
        }
        let waiting = tokio::time::Instant::now();
        tokio::select! {
            _ = changed.changed() => {}
            Ok(()) = claim.changed() => {}
        }
        if waiting.elapsed() > CALM {
            backoff.reset();
        }
    }
}

async fn write(client: &Client, node: &NodeFacts, port: u16) -> kube::Result<()> {
    let own = Some(node.kubelet_port).filter(|port| !TUNNEL_PORTS.contains(port)).or(node.own_kubelet_port);
    set(client, node, port, Some(own.unwrap_or(keys::KUBELET_PORT))).await
}

async fn set(client: &Client, node: &NodeFacts, port: u16, own: Option<u16>) -> kube::Result<()> {
    let patch = json!({
        "metadata": {"uid": node.uid, "annotations": {keys::node::KUBELET_PORT: own.map(|port| port.to_string())}},
        "status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}},
    });
    let params = own_patch();
    Api::<Node>::all(client.clone()).patch_status(node.name.as_str(), &params, &Patch::Merge(patch)).await.map(drop)
}

/// Gives this Node, or every one, its kubelet's own port back. An offline kubelet could not do that itself.
pub async fn restore(client: &Client, node: Option<&str>) -> kube::Result<()> {
    let params = ListParams { field_selector: node.map(|node| format!("metadata.name={node}")), ..Default::default() };
    for node in Api::<Node>::all(client.clone()).list(&params).await?.into_iter().map(NodeFacts::from) {
        if let Some(own) = node.own_kubelet_port {
            gone_is_fine(set(client, &node, own, None).await)?;
        }
    }
    Ok(())
}
