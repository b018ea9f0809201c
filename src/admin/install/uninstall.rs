//! Removes Holdfast from a cluster.
//!
//! It first stops the servers and agents, then removes what they wrote on other objects, and then deletes the rest.
//! It needs no running server, and can be run again after an interruption.

use std::time::Duration;

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};

use super::objects::{self, Object};
use super::wait::{Readiness, Waiter};
use super::{Report, manifests};
use crate::control_plane::node::{autonomy, kubelet_port};
use crate::control_plane::upgrade;
use crate::k8s::{describe_error, ignore_not_found};
use crate::keys::{self, label};

pub async fn uninstall(client: &Client, timeout: Duration, report: Report<'_>) -> anyhow::Result<()> {
    let waiter = Waiter::new(client, timeout, report);

    // Reversing the install order deletes whatever points at the servers first, and their RBAC permissions last.
    let is_active = |object: &Object| object.routes_to_servers() || matches!(object.kind(), "Deployment" | "DaemonSet");
    let (active, remaining): (Vec<_>, Vec<_>) = manifests::all_objects()?.into_iter().rev().partition(is_active);

    objects::delete_all(client, &active, report).await?;
    waiter.until(stop_pods).await?;

    upgrade::remove_all_state(client)
        .await
        .map_err(|error| anyhow!("cannot remove the upgrade state: {}", describe_error(error)))?;
    kubelet_port::restore(client, None).await.context("cannot restore the kubelet ports in the Nodes' status")?;
    autonomy::restore(client, None).await.context("cannot restore the pods' original tolerations")?;

    objects::delete_all(client, &remaining, report).await?;
    waiter.until(namespace_is_gone).await
}

/// Force-deletes Holdfast's pods, except for servers that still have time to shut down by themselves.
pub(super) async fn stop_pods(client: &Client) -> kube::Result<Readiness> {
    let pods = Api::<Pod>::namespaced(client.clone(), keys::NAMESPACE);
    let selector = ListParams::default().labels(&format!("{}=holdfast", label::NAME));

    let mut readiness = Readiness::Ready;
    for pod in pods.list_metadata(&selector).await? {
        let is_server = pod.labels().get(label::COMPONENT).is_some_and(|component| component == "server");
        let is_overdue = pod.metadata.deletion_timestamp.as_ref().is_some_and(|due| due.0 < Timestamp::now());

        if is_server && !is_overdue {
            readiness = Readiness::WaitingFor("the servers to stop".into());
        } else {
            // An offline node would never confirm the deletion. Its kubelet stops the container when it reconnects.
            ignore_not_found(pods.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await)?;
        }
    }
    Ok(readiness)
}

pub(super) async fn namespace_is_gone(client: &Client) -> kube::Result<Readiness> {
    let namespace = Api::<Namespace>::all(client.clone()).get_opt(keys::NAMESPACE).await?;

    Ok(match namespace {
        Some(_) => Readiness::WaitingFor(format!("the namespace {} to be deleted", keys::NAMESPACE)),
        None => Readiness::Ready,
    })
}
