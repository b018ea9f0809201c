//! How replicas find each other: each keeps a Lease that carries its address.
//!
//! Endpoints would hide a replica that is draining but still holds agents, and one that runs outside the cluster.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, ListParams, Patch};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use super::{Update, describe, follow, gone_is_fine, own_patch};
use crate::keys;

const RENEW_EVERY: Duration = Duration::from_secs(10);
/// Generous, since a dead replica's Lease costs only failed dials, while a live one's loss cuts its agents off.
const EXPIRY: SignedDuration = SignedDuration::from_secs(45);

/// Tunnel addresses, by replica name.
pub type Replicas = BTreeMap<String, SocketAddr>;

fn leases(client: &Client) -> Api<Lease> {
    Api::namespaced(client.clone(), keys::NAMESPACE)
}

fn lease_name(replica: &str) -> String {
    format!("replica-{replica}")
}

/// Keeps this replica's Lease, and removes those of replicas that died.
pub async fn announce(client: Client, replica: String, address: SocketAddr) {
    loop {
        let pause = match renew(&leases(&client), &replica, address).await {
            Ok(()) => RENEW_EVERY,
            Err(error) => {
                warn!(error = describe(error), "cannot announce this replica");
                Duration::from_secs(2)
            }
        };
        tokio::time::sleep(pause).await;
    }
}

async fn renew(leases: &Api<Lease>, replica: &str, address: SocketAddr) -> kube::Result<()> {
    let (name, now) = (lease_name(replica), Timestamp::now());
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "labels": {keys::lease::REPLICA: "true"}, "annotations": {keys::lease::ADDRESS: address}},
        "spec": {"holderIdentity": replica, "renewTime": MicroTime(now), "leaseDurationSeconds": EXPIRY.as_secs()},
    });
    leases.patch(&name, &own_patch().force(), &Patch::Apply(lease)).await?;
    for other in leases.list(&ListParams::default().labels(keys::lease::REPLICA).match_any()).await? {
        let renewed = other.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        // After an outage of the API server every Lease is old, so each gets a period in which to come back.
        if renewed.is_none_or(|time| now.duration_since(time.0) > EXPIRY) && other.name_any() != name {
            let unchanged = kube::api::Preconditions { resource_version: other.resource_version(), uid: None };
            let (leases, params) = (leases.clone(), DeleteParams::default().preconditions(unchanged));
            tokio::time::sleep(Duration::from_secs(3)).await;
            let _ = leases.delete(&other.name_any(), &params).await;
            break;
        }
    }
    Ok(())
}

pub async fn withdraw(client: &Client, replica: &str) {
    if let Err(error) = gone_is_fine(leases(client).delete(&lease_name(replica), &DeleteParams::default()).await) {
        warn!(error = describe(error), "cannot withdraw this replica's Lease");
    }
}

fn read(lease: Lease) -> Option<(String, SocketAddr)> {
    let address = lease.annotations().get(keys::lease::ADDRESS)?.parse().ok()?;
    Some((lease.spec?.holder_identity?, address))
}

/// From the API server itself.
pub async fn list(client: &Client) -> kube::Result<Replicas> {
    Ok(leases(client)
        .list(&ListParams::default().labels(keys::lease::REPLICA))
        .await?
        .into_iter()
        .filter_map(read)
        .collect())
}

pub fn watch(tasks: &mut JoinSet<()>, client: &Client) -> watch::Receiver<Replicas> {
    let (sender, receiver) = watch::channel(Replicas::new());
    tasks.spawn(follow(leases(client), Config::default().labels(keys::lease::REPLICA), read, move |update| {
        sender.send_if_modified(|replicas| {
            let before = replicas.clone();
            match update {
                Update::All(all) => *replicas = all.into_iter().flatten().collect(),
                Update::Put(replica) => replicas.extend(replica),
                Update::Gone(replica) => {
                    replicas.retain(|name, _| replica.as_ref().is_none_or(|(gone, _)| gone != name))
                }
            }
            *replicas != before
        });
    }));
    receiver
}
