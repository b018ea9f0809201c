//! Puts Holdfast into a cluster and takes it out again.

pub mod convert;
pub mod doctor;
mod harm;
mod objects;
mod render;
mod rivals;
mod settings;
pub mod uninstall;
mod wait;

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};

pub use self::harm::Harm;
use self::objects::Object;
pub use self::settings::Choices;
use self::settings::Settings;
use self::wait::Waiter;
use crate::keys;
use crate::node::port_record;

/// What `install` would apply, as YAML. Without a cluster it is for a fresh, current one.
pub async fn preview(client: Option<&Client>, choices: &Choices) -> anyhow::Result<String> {
    let settings = Settings::resolve(client, choices).await?;
    let documents = render::objects(&settings)?
        .iter()
        .map(|object| serde_saphyr::to_string(&object.0))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(documents.join("---\n"))
}

/// The objects that an install would create or change.
async fn pending(client: &Client, settings: &Settings) -> anyhow::Result<Vec<String>> {
    let mut pending = Vec::new();
    for object in render::objects(settings)? {
        pending.extend(object.apply(client, true).await?.map(|_| object.title()));
    }
    Ok(pending)
}

async fn create_namespace(client: &Client, timeout: Duration, say: &dyn Fn(&str)) -> anyhow::Result<()> {
    Waiter::new(client, timeout, say).until_namespace_is_usable().await?;
    objects::apply(client, &render::everything()?[..1], say).await
}

/// Changes only where the servers may run, and does not wait for them.
async fn place_servers(client: &Client, nodes: String, say: &dyn Fn(&str)) -> anyhow::Result<()> {
    let settings =
        Settings::resolve(Some(client), &Choices { server_nodes: Some(nodes), ..Default::default() }).await?;
    let mut objects = render::objects(&settings)?;
    objects.retain(|object| ["ConfigMap", "Deployment"].contains(&object.kind()));
    // The settings last, since they tell a later run whether this is still to do.
    objects.reverse();
    objects::apply(client, &objects, say).await
}

/// Applies the objects, and waits until Holdfast answers. `say` is told of each step.
pub async fn install(client: &Client, choices: &Choices, timeout: Duration, say: &dyn Fn(&str)) -> anyhow::Result<()> {
    install_servers(client, choices, timeout, say).await?;
    Waiter::new(client, timeout, say).until_agents_connect().await
}

/// Creates the APIService with its `caBundle`, in the servers' name, since kube-apiserver logs errors about one that
/// gets it a moment later.
async fn register(client: &Client, api_service: &Object, say: &dyn Fn(&str)) -> anyhow::Result<()> {
    let connection =
        Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get(keys::object::CONNECTION).await?;
    let bundle = connection.data.and_then(|mut data| data.remove(keys::entry::CA)).unwrap_or_default();
    let mut object = api_service.0.clone();
    object["spec"]["caBundle"] = serde_json::json!(k8s_openapi::ByteString(bundle.into()));
    let params = PostParams { field_manager: Some(keys::FIELD_MANAGER.into()), ..Default::default() };
    match api_service.api(client).create(&params, &serde_json::from_value(object)?).await {
        Err(error) if crate::cluster::refusal_code(&error) == Some(409) => Ok(()),
        created => Ok(created.map(|_| say(&format!("created {}", api_service.title())))?),
    }
}

async fn install_servers(
    client: &Client,
    choices: &Choices,
    timeout: Duration,
    say: &dyn Fn(&str),
) -> anyhow::Result<()> {
    let settings = Settings::resolve(Some(client), choices).await?;
    let mut waiter = Waiter::new(client, timeout, say);
    waiter.until_namespace_is_usable().await?;
    // Nothing may point at the servers before they answer: a dead APIService blocks the deletion of namespaces.
    let is_late = |object: &Object| object.is_hook() || object.kind() == "DaemonSet";
    let (late, early): (Vec<_>, Vec<_>) = render::objects(&settings)?.into_iter().partition(is_late);
    objects::apply(client, &early, say).await?;
    objects::prune(client, render::everything()?, &[&early[..], &late[..]].concat(), say).await?;
    waiter.until_servers_run(&settings).await?;
    if let Some(api_service) = late.iter().find(|object| object.kind() == "APIService") {
        register(client, api_service, say).await.context("cannot create the APIService")?;
    }
    objects::apply(client, &late, say).await?;
    waiter.until_hooks_work().await?;
    if !settings.port_record {
        port_record::restore(client, None).await.context("cannot give the kubelets their ports back")?;
    }
    Ok(())
}
