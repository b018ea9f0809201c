//! Installs Holdfast in a cluster, and removes it again.
//!
//! An install has three steps. [`settings`] merges the flags with what earlier installs stored in the cluster.
//! [`render`] turns those settings and the embedded [`manifests`] into objects, and [`user_edits`] keeps what the
//! operator has changed in them. This module then applies the objects with server-side apply, in stages, and [`wait`]s
//! for each stage to work. Every step is idempotent, so the same command also upgrades or repairs an installation.

mod choices;
mod external;
pub(super) mod impact;
pub(super) mod manifests;
pub(super) mod objects;
pub(super) mod openyurt;
pub(super) mod owner;
pub(super) mod probes;
pub(super) mod pull_secret;
mod recovery;
mod render;
pub(super) mod settings;
mod settings_map;
mod uninstall;
mod user_edits;
mod wait;

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde_json::json;

pub use self::choices::Choices;
pub use self::impact::Impact;
use self::objects::Object;
use self::owner::Owner;
pub(super) use self::recovery::namespace_is_terminating;
pub(super) use self::render::ADMISSION_POLICIES_SINCE;
use self::settings::Settings;
use self::settings_map::SettingsMap;
pub use self::uninstall::uninstall;
pub(super) use self::wait::Waiter;
use crate::control_plane::node::kubelet_port;
use crate::k8s::to_yaml;
use crate::keys;

/// Receives one line of progress for each step, to show to the operator.
pub type Report<'a> = &'a dyn Fn(&str);

/// Applies all objects, and waits until Holdfast responds.
pub async fn install(client: &Client, choices: &Choices, timeout: Duration, report: Report<'_>) -> anyhow::Result<()> {
    pull_secret::check(client, choices).await?;
    if let Some(Owner { tool, .. }) = owner::find(client).await? {
        report(&format!(
            "warning: {tool} manages this installation, and will conflict with these changes or undo them"
        ));
    }

    install_without_waiting_for_agents(client, choices, timeout, report).await?;
    Waiter::new(client, timeout, report).until_daemon_sets_connect(&[keys::object::AGENT, keys::object::GATEWAY]).await;
    Ok(())
}

/// Returns the objects that [`install`] would apply, as YAML. Without a client, it assumes an empty cluster that runs
/// a current version of Kubernetes.
pub async fn preview(client: Option<&Client>, choices: &Choices) -> anyhow::Result<String> {
    let settings = Settings::resolve(client, choices).await?;

    let objects = match client {
        Some(client) => objects_to_apply(client, &settings).await?,
        None => render::objects(&settings)?,
    };

    let mut documents = Vec::new();
    for object in objects {
        documents.push(to_yaml(&object.0)?);
    }
    Ok(documents.join("---\n"))
}

async fn objects_to_apply(client: &Client, settings: &Settings) -> anyhow::Result<Vec<Object>> {
    let mut objects = render::objects(settings)?;
    user_edits::keep(client, &mut objects).await.context("cannot read the installed objects")?;
    SettingsMap::load()?.patch(&settings.values, &mut objects, |key| settings.overriding.contains(key))?;
    Ok(objects)
}

pub(super) async fn supports_admission_policies(client: &Client) -> anyhow::Result<bool> {
    Ok(settings::minor_version(client).await? >= ADMISSION_POLICIES_SINCE)
}

/// Returns the titles of the objects that an install would create or change.
pub(super) async fn pending_objects(client: &Client, settings: &Settings) -> anyhow::Result<Vec<String>> {
    let mut objects = objects_to_apply(client, settings).await?;
    add_ca_bundles(client, &mut objects).await?;

    let mut pending = Vec::new();
    for object in objects {
        if object.would_change(client).await? {
            pending.push(object.title());
        }
    }
    Ok(pending)
}

/// Creates the namespace, or gives it its labels, unless another tool manages it.
pub(super) async fn create_namespace(client: &Client, timeout: Duration, report: Report<'_>) -> anyhow::Result<()> {
    recovery::finish_deleting_namespace(client, &Waiter::new(client, timeout, report), report).await?;
    if owner::find(client).await?.is_some() {
        return Ok(());
    }

    let mut namespace = manifests::all_objects()?;
    namespace.retain(|object| object.kind() == "Namespace" && object.name() == keys::NAMESPACE);
    objects::apply_all(client, &namespace, report).await
}

/// Moves the servers and the gateways to the comma-separated `nodes`. It changes nothing else, and does not wait for the rollout.
pub(super) async fn set_server_nodes(client: &Client, nodes: String, report: Report<'_>) -> anyhow::Result<()> {
    let choices = Choices { server_nodes: Some(nodes), ..Default::default() };
    let settings = Settings::resolve(Some(client), &choices).await?;

    let mut objects = objects_to_apply(client, &settings).await?;
    let is_gateway = |object: &Object| object.kind() == "DaemonSet" && object.name() == keys::object::GATEWAY;
    objects.retain(|object| matches!(object.kind(), "ConfigMap" | "Deployment") || is_gateway(object));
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
    let wanted = objects_to_apply(client, &settings).await?;
    let needs_servers = |object: &Object| object.routes_to_servers() || object.kind() == "DaemonSet";
    let (mut second_stage, first_stage): (Vec<_>, Vec<_>) = wanted.iter().cloned().partition(needs_servers);

    objects::apply_all(client, &first_stage, report).await?;
    recovery::save_settings(client, &settings.stored).await?;
    prune(client, &wanted, report).await?;
    waiter.until_servers_run(&settings).await?;

    add_ca_bundles(client, &mut second_stage).await.context("cannot read the servers' CA")?;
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

/// The CA bundle that the leader has published, as PEM. It is empty if there is none yet.
async fn published_ca(client: &Client) -> kube::Result<String> {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE);
    let connection = config_maps.get_opt(keys::object::CONNECTION).await?;
    Ok(connection.and_then(|connection| connection.data?.remove(keys::entry::CA)).unwrap_or_default())
}

/// Puts the published CA into the webhook configurations and the APIService, so that they work from their first moment.
///
/// If the leader added it a moment later, kube-apiserver would reject writes in between. It could even go on using the
/// version without a CA, because its cache of webhook configurations is not safe against a concurrent update.
async fn add_ca_bundles(client: &Client, objects: &mut [Object]) -> kube::Result<()> {
    let ca_bundle = json!(ByteString(published_ca(client).await?.into()));

    for object in objects {
        if object.kind() == "APIService" {
            object.0["spec"]["caBundle"] = ca_bundle.clone();
        }
        if object.calls_servers_directly() {
            for webhook in object.webhooks_mut().into_iter().flatten() {
                webhook["clientConfig"]["caBundle"] = ca_bundle.clone();
            }
        }
    }
    Ok(())
}
