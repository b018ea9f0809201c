//! Lets `install` repair an installation whose settings or whole namespace were deleted.
//!
//! Without the settings, an install would reset every flag, including the address that the agents connect to. So each
//! install keeps a copy of them on the servers' ClusterRole.

use std::collections::BTreeMap;

use anyhow::Context;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Service};
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::objects::{self, Object};
use super::uninstall::{namespace_is_gone, stop_pods};
use super::wait::Waiter;
use super::{Report, manifests};
use crate::control_plane::server::load_balancer_addresses;
use crate::keys::{self, cluster_role, entry, object};
use crate::net::Address;

/// What remains of the settings when their ConfigMap is missing.
pub enum LostSettings {
    Recovered(BTreeMap<String, String>),
    /// Holdfast was never installed, or not by this command. In the first case there is no address either.
    NoCopy {
        tunnel_address: Option<String>,
    },
}

pub async fn save_settings(client: &Client, stored: &BTreeMap<String, String>) -> anyhow::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {cluster_role::SETTINGS: json!(stored).to_string()}}}));
    let roles = Api::<ClusterRole>::all(client.clone());
    roles.patch(object::SERVER, &PatchParams::default(), &patch).await.context("cannot save a copy of the settings")?;
    Ok(())
}

pub async fn find_lost_settings(client: &Client) -> kube::Result<LostSettings> {
    let connection = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::CONNECTION).await?;
    let published = connection.and_then(|config_map| config_map.data?.remove(entry::TUNNEL_ADDRESS));
    let published = published.filter(|addresses| !addresses.is_empty());

    let role = Api::<ClusterRole>::all(client.clone()).get_opt(object::SERVER).await?;
    let copy = role.and_then(|role| serde_json::from_str(role.annotations().get(cluster_role::SETTINGS)?).ok());
    let Some(mut stored): Option<BTreeMap<String, String>> = copy else {
        return Ok(LostSettings::NoCopy { tunnel_address: published });
    };

    // The ConfigMap may have been edited since the copy was made, so the address that the agents use takes precedence.
    if let Some(published) = published
        && (stored.contains_key(entry::TUNNEL_ADDRESS) || !are_default_addresses(client, &published).await?)
    {
        stored.insert(entry::TUNNEL_ADDRESS.to_owned(), published);
    }
    Ok(LostSettings::Recovered(stored))
}

/// Whether these look like the addresses that the servers choose when the settings name none.
async fn are_default_addresses(client: &Client, addresses: &str) -> kube::Result<bool> {
    let service = Api::<Service>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::TUNNEL_SERVICE).await?;
    let of_load_balancer: Vec<_> = service.iter().flat_map(load_balancer_addresses).collect();
    let node_port = service.and_then(|service| service.spec?.ports?.first()?.node_port);

    let is_default = |address: &Address| {
        of_load_balancer.contains(address) || (address.is_ip() && Some(address.port.into()) == node_port)
    };
    Ok(Address::list(addresses).is_ok_and(|addresses| addresses.iter().all(is_default)))
}

pub async fn namespace_is_terminating(client: &Client) -> kube::Result<bool> {
    let namespace = Api::<Namespace>::all(client.clone()).get_opt(keys::NAMESPACE).await?;
    Ok(namespace.is_some_and(|namespace| namespace.metadata.deletion_timestamp.is_some()))
}

/// If Holdfast's namespace is terminating, removes what blocks that and waits, since nothing can be created in it.
///
/// Kubernetes finishes deleting no namespace while an APIService is unavailable, and offline nodes never confirm that
/// their agents have stopped.
pub async fn finish_deleting_namespace(client: &Client, waiter: &Waiter<'_>, report: Report<'_>) -> anyhow::Result<()> {
    if !namespace_is_terminating(client).await? {
        return Ok(());
    }

    let mut blocking = manifests::all_objects()?;
    blocking.retain(Object::routes_to_servers);
    objects::delete_all(client, &blocking, report).await?;
    waiter.until(stop_pods).await?;
    waiter.until(namespace_is_gone).await
}
