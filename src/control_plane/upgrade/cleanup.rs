//! Removes everything that upgrades leave on users' objects. `holdfast uninstall` calls this on the operator's machine.
//!
//! A request that stayed behind would be carried out, unexpectedly, after a later install.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::rollout::{delete_pull_pod, publish_report, read_report};
use crate::k8s::{PodInfo, ResourceVersion, ignore_not_found};
use crate::keys;
use crate::upgrade_api::state::PodUpgradeState;

/// Removes all pull pods, the pods' upgrade states, the DaemonSets' `RolledOut` conditions and the Nodes' suspensions.
///
/// An object that cannot be changed stops no other from being cleaned up. The first such error is returned at the end.
pub async fn remove_all_state(client: &Client) -> kube::Result<()> {
    let results = [
        delete_pull_pods(client).await,
        remove_pod_states(client).await,
        remove_conditions(client).await,
        remove_suspensions(client).await,
    ];
    results.into_iter().collect()
}

async fn delete_pull_pods(client: &Client) -> kube::Result<()> {
    let pods = Api::<Pod>::all(client.clone());
    let mut result = Ok(());
    for pull_pod in pods.list(&ListParams::default().labels(keys::pod::PULL)).await? {
        result = result.and(delete_pull_pod(client, &PodInfo::from(&pull_pod)).await);
    }
    result
}

async fn remove_pod_states(client: &Client) -> kube::Result<()> {
    let pods = Api::<Pod>::all(client.clone());
    let empty = PodUpgradeState::default();
    let mut result = Ok(());
    for pod in pods.list(&ListParams::default().labels(keys::pod::REVISION)).await? {
        // With no version, the write has no precondition.
        let pod = PodInfo { version: ResourceVersion::UNKNOWN, ..PodInfo::from(&pod) };

        // OpenYurt writes a condition of the same name, which must stay. Its reason is not one of Holdfast's phases.
        let is_holdfast_state = PodUpgradeState::from_pod(&pod).phase != empty.phase;
        if is_holdfast_state {
            result = result.and(ignore_not_found(empty.write(client, &pod, false).await));
        }
    }
    result
}

async fn remove_conditions(client: &Client) -> kube::Result<()> {
    let mut result = Ok(());
    for daemon_set in Api::<DaemonSet>::all(client.clone()).list(&ListParams::default()).await? {
        if read_report(&daemon_set).is_some() {
            result = result.and(ignore_not_found(publish_report(client, &daemon_set, None).await));
        }
    }
    result
}

async fn remove_suspensions(client: &Client) -> kube::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let patch = Patch::Merge(json!({"metadata": {"annotations": {keys::node::SUSPENDED: null}}}));
    let mut result = Ok(());
    for node in nodes.list_metadata(&ListParams::default()).await? {
        if node.annotations().contains_key(keys::node::SUSPENDED) {
            result = result.and(ignore_not_found(nodes.patch(&node.name_any(), &PatchParams::default(), &patch).await));
        }
    }
    result
}
