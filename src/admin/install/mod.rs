//! Installs Holdfast in a cluster, and removes it again.
//!
//! An install has three steps. [`settings`] merges the flags with what earlier installs stored in the cluster.
//! [`render`] turns those settings and the embedded [`manifests`] into objects. This module then applies the objects
//! with server-side apply, in stages, and [`wait`]s for each stage to work. Every step is idempotent, so the same
//! command also upgrades or repairs an installation.

mod choices;
mod external;
pub(super) mod impact;
pub(super) mod manifests;
pub(super) mod objects;
pub(super) mod openyurt;
mod recovery;
mod render;
pub(super) mod settings;
mod settings_map;
mod uninstall;
mod wait;

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;

pub use self::choices::Choices;
pub use self::impact::Impact;
use self::objects::Object;
pub(super) use self::recovery::namespace_is_terminating;
pub(super) use self::render::ADMISSION_POLICIES_SINCE;
use self::settings::Settings;
pub use self::uninstall::uninstall;
use self::wait::Waiter;
use crate::control_plane::node::kubelet_port;
use crate::k8s::status_code;
use crate::keys;

/// Receives one line of progress for each step, to show to the operator.
pub type Report<'a> = &'a dyn Fn(&str);

/// Applies all objects, and waits until Holdfast responds.
pub async fn install(client: &Client, choices: &Choices, timeout: Duration, report: Report<'_>) -> anyhow::Result<()> {
    install_without_waiting_for_agents(client, choices, timeout, report).await?;
    Waiter::new(client, timeout, report).until_agents_connect().await;
    Ok(())
}

/// Returns the objects that [`install`] would apply, as YAML. Without a client, it assumes an empty cluster that runs
/// a current version of Kubernetes.
pub async fn preview(client: Option<&Client>, choices: &Choices) -> anyhow::Result<String> {
    let settings = Settings::resolve(client, choices).await?;

    let mut documents = Vec::new();
    for object in render::objects(&settings)? {
        documents.push(serde_saphyr::to_string(&object.0)?);
    }
    Ok(documents.join("---\n"))
}

pub(super) async fn supports_admission_policies(client: &Client) -> anyhow::Result<bool> {
    Ok(settings::minor_version(client).await? >= ADMISSION_POLICIES_SINCE)
}

/// Returns the titles of the objects that an install would create or change.
pub(super) async fn pending_objects(client: &Client, settings: &Settings) -> anyhow::Result<Vec<String>> {
    let mut pending = Vec::new();
    for object in render::objects(settings)? {
        if object.would_change(client).await? {
            pending.push(object.title());
        }
    }
    Ok(pending)
}

pub(super) async fn create_namespace(client: &Client, timeout: Duration, report: Report<'_>) -> anyhow::Result<()> {
    recovery::finish_deleting_namespace(client, &Waiter::new(client, timeout, report), report).await?;

    let mut namespace = manifests::all_objects()?;
    namespace.retain(|object| object.kind() == "Namespace" && object.name() == keys::NAMESPACE);
    objects::apply_all(client, &namespace, report).await
}

/// Restricts the servers to the comma-separated `nodes`. It changes nothing else, and does not wait for the rollout.
pub(super) async fn set_server_nodes(client: &Client, nodes: String, report: Report<'_>) -> anyhow::Result<()> {
    let choices = Choices { server_nodes: Some(nodes), ..Default::default() };
    let settings = Settings::resolve(Some(client), &choices).await?;

    let mut objects = render::objects(&settings)?;
    objects.retain(|object| matches!(object.kind(), "ConfigMap" | "Deployment"));
    // Apply the settings ConfigMap last, because it tells a later run whether this step is still needed.
    objects.reverse();
    objects::apply_all(client, &objects, report).await?;
    recovery::save_settings(client, &settings.stored).await
}

/// Applies all objects, and waits until the servers, the webhooks and the aggregated API work.
pub(super) async fn install_without_waiting_for_agents(
    client: &Client,
    choices: &Choices,
    timeout: Duration,
    report: Report<'_>,
) -> anyhow::Result<()> {
    let settings = Settings::resolve(Some(client), choices).await?;
    let waiter = Waiter::new(client, timeout, report);
    recovery::finish_deleting_namespace(client, &waiter, report).await?;

    // Nothing may point at the servers before they respond. An unavailable APIService, for example, blocks the
    // deletion of every namespace in the cluster.
    let wanted = render::objects(&settings)?;
    let needs_servers = |object: &Object| object.routes_to_servers() || object.kind() == "DaemonSet";
    let (second_stage, first_stage): (Vec<_>, Vec<_>) = wanted.iter().cloned().partition(needs_servers);

    objects::apply_all(client, &first_stage, report).await?;
    recovery::save_settings(client, &settings.stored).await?;
    prune(client, &wanted, report).await?;
    waiter.until_servers_run(&settings).await?;

    if let Some(api_service) = second_stage.iter().find(|object| object.kind() == "APIService") {
        create_api_service(client, api_service, report).await.context("cannot create the APIService")?;
    }
    objects::apply_all(client, &second_stage, report).await?;
    waiter.until_webhooks_and_api_work().await?;

    if !settings.kubelet_port_override {
        kubelet_port::restore(client, None).await.context("cannot restore the kubelet ports in the Nodes' status")?;
    }
    Ok(())
}

/// Deletes the objects that an earlier install may have created, and that the current settings do not need.
async fn prune(client: &Client, wanted: &[Object], report: Report<'_>) -> anyhow::Result<()> {
    let wanted_titles: Vec<_> = wanted.iter().map(Object::title).collect();

    let mut unwanted = manifests::all_objects()?;
    unwanted.retain(|object| !wanted_titles.contains(&object.title()));
    objects::delete_all(client, &unwanted, report).await
}

/// Creates the APIService with its `caBundle` already set, because kube-apiserver logs errors about an APIService
/// that gets it a moment later. It uses the servers' field manager, since they keep that field up to date.
async fn create_api_service(client: &Client, api_service: &Object, report: Report<'_>) -> anyhow::Result<()> {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE);
    let connection = config_maps.get(keys::object::CONNECTION).await?;
    let ca_bundle = connection.data.unwrap_or_default().remove(keys::entry::CA).unwrap_or_default();

    let mut manifest = api_service.0.clone();
    manifest["spec"]["caBundle"] = json!(ByteString(ca_bundle.into()));

    let params = PostParams { field_manager: Some(keys::FIELD_MANAGER.into()), ..Default::default() };
    match api_service.api(client).create(&params, &serde_json::from_value(manifest)?).await {
        Ok(_) => report(&format!("created {}", api_service.title())),
        // An earlier install created it.
        Err(error) if status_code(&error) == Some(409) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
