//! The controller that keeps the [node records](node_record) up to date, and repairs a Node that was deleted and created
//! again. It runs on the leader.
//!
//! Such a Node gets its suspensions back. If it is an edge node, its agent's pod is replaced too, because the token in
//! that pod names the earlier Node and is rejected. The record changes only after both, so a failed repair is retried.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, Patch};
use kube::{Api, Client};
use serde_json::json;
use tracing::warn;

use crate::k8s::events::{self, Severity};
use crate::k8s::node_record::{self, NodeRecord};
use crate::k8s::{
    Backoff, InformerCache, NodeInfo, NodeName, describe_any, describe_error, ignore_not_found, patch_params,
};
use crate::keys;

/// The shortest time between two passes. It lets one write carry many changes, and the cache show the last writes.
const PASS_INTERVAL: Duration = Duration::from_millis(500);

/// The records to write, by ConfigMap and by node.
type Changes = BTreeMap<String, BTreeMap<NodeName, Option<NodeRecord>>>;

pub async fn run(client: &Client, cache: &InformerCache) {
    let mut nodes_changed = cache.nodes_changed.subscribe();
    let mut backoff = Backoff::default();
    loop {
        nodes_changed.mark_unchanged();
        let has_succeeded = reconcile(client, cache).await;
        tokio::time::sleep(PASS_INTERVAL).await;

        if has_succeeded {
            backoff.reset();
            let _ = nodes_changed.changed().await;
        } else {
            backoff.sleep().await;
        }
    }
}

/// Returns whether every write succeeded. One that fails does not stop the others.
async fn reconcile(client: &Client, cache: &InformerCache) -> bool {
    let records = cache.node_records();
    let mut names: BTreeSet<_> = cache.nodes().iter().map(|node| node.name.clone()).collect();
    names.extend(records.keys().cloned());

    let now = Timestamp::now();
    let mut has_succeeded = true;
    let mut changes = Changes::new();
    for name in names {
        let (record, node) = (records.get(&name).map(AsRef::as_ref), cache.node(&name));

        if let (Some(record), Some(node)) = (record, &node)
            && record.uid != node.uid
            && let Err(error) = repair(client, cache, record, node).await
        {
            warn!(node = %name, error = describe_error(error), "cannot repair a Node that was created again; retrying");
            has_succeeded = false;
            continue;
        }

        let next = NodeRecord::next(record, node.as_deref(), now);
        if next.as_ref() != record {
            changes.entry(node_record::shard_of(&name)).or_default().insert(name, next);
        }
    }

    for (shard, records) in changes {
        if let Err(error) = node_record::write(client, &shard, &records).await {
            warn!(config_map = shard, error = describe_any(error), "cannot store node records; retrying");
            has_succeeded = false;
        }
    }
    has_succeeded
}

async fn repair(client: &Client, cache: &InformerCache, record: &NodeRecord, node: &NodeInfo) -> kube::Result<()> {
    if let Some(suspensions) = record.lost_suspensions(node) {
        let patch = json!({"metadata": {"uid": node.uid, "annotations": {keys::node::SUSPENDED: suspensions}}});
        Api::<Node>::all(client.clone())
            .patch_status(node.name.as_str(), &patch_params(), &Patch::Merge(patch))
            .await?;

        let message = "the Node was deleted and created again, and has its suspensions back; holdfast resume ends one";
        events::record(client, node.reference(), Severity::Warning, "SuspensionsRestored", message).await;
    }

    let pods = Api::<Pod>::namespaced(client.clone(), keys::NAMESPACE);
    for pod in cache.pods_on(&node.name) {
        let is_agent = pod.namespace == keys::NAMESPACE
            && pod.daemon_set.as_ref().is_some_and(|owner| owner.name == keys::object::AGENT);
        if node.role.is_edge() && is_agent && pod.created < node.created && !pod.terminating {
            ignore_not_found(pods.delete(&pod.name, &DeleteParams::default()).await)?;
        }
    }
    Ok(())
}
