//! Removes everything that upgrades leave on other people's objects, for an uninstall.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::rollout::{end_pull, publish_report, read_report};
use super::state::State;
use crate::cluster::{PodFacts, Version, gone_is_fine};
use crate::keys;

/// A request that stayed behind would be carried out, unexpected, by a later install.
pub async fn erase(client: &Client) -> kube::Result<()> {
    let pods = Api::<Pod>::all(client.clone());
    for pull in pods.list(&ListParams::default().labels(keys::pod::PULL)).await? {
        end_pull(client, &PodFacts::from(&pull)).await?;
    }
    for pod in pods.list(&ListParams::default().labels(keys::pod::REVISION)).await?.iter().map(PodFacts::from) {
        // OpenYurt's condition has the same name, and is not ours to remove.
        if State::of(&pod).phase != State::default().phase {
            // Version zero sets no precondition.
            gone_is_fine(State::default().write(client, &PodFacts { version: Version(0), ..pod }, false).await)?;
        }
    }
    for daemon_set in Api::<DaemonSet>::all(client.clone()).list(&ListParams::default()).await? {
        if read_report(&daemon_set).is_some() {
            gone_is_fine(publish_report(client, &daemon_set, None).await)?;
        }
    }
    let nodes = Api::<Node>::all(client.clone());
    let lift = Patch::Merge(json!({"metadata": {"annotations": {keys::node::SUSPENDED: null}}}));
    for node in nodes.list_metadata(&ListParams::default()).await? {
        if node.annotations().contains_key(keys::node::SUSPENDED) {
            gone_is_fine(nodes.patch(&node.name_any(), &PatchParams::default(), &lift).await)?;
        }
    }
    Ok(())
}
