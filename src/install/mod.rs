//! Puts Holdfast into a cluster and takes it out again.

mod objects;
mod render;
mod settings;
pub mod uninstall;
mod wait;

use std::time::Duration;

use kube::Client;

use self::objects::Object;
pub use self::settings::Choices;
use self::settings::Settings;
use self::wait::Waiter;

/// What `install` would apply, as YAML. Without a cluster it is for a fresh, current one.
pub async fn preview(client: Option<&Client>, choices: &Choices) -> anyhow::Result<String> {
    let settings = Settings::resolve(client, choices).await?;
    let documents = render::objects(&settings)?
        .iter()
        .map(|object| serde_saphyr::to_string(&object.0))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(documents.join("---\n"))
}

async fn restore_ports(client: &Client) -> anyhow::Result<()> {
    let restored = crate::node::port_record::restore(client).await;
    restored.map_err(|error| {
        anyhow::anyhow!("cannot give the kubelets their ports back: {}", crate::cluster::describe(error))
    })
}

/// Applies the objects, and waits until Holdfast answers. `say` is told of each step.
pub async fn install(client: &Client, choices: &Choices, timeout: Duration, say: &dyn Fn(&str)) -> anyhow::Result<()> {
    let settings = Settings::resolve(Some(client), choices).await?;
    let mut waiter = Waiter::new(client, timeout, say);
    waiter.until_namespace_is_usable().await?;
    // Nothing may point at the servers before they answer: a dead APIService blocks the deletion of namespaces.
    let is_late = |object: &Object| object.is_hook() || object.kind() == "DaemonSet";
    let (late, early): (Vec<_>, Vec<_>) = render::objects(&settings)?.into_iter().partition(is_late);
    objects::apply(client, &early, say).await?;
    objects::prune(client, render::everything()?, &[&early[..], &late[..]].concat(), say).await?;
    waiter.until_servers_run(settings.external.is_some()).await?;
    objects::apply(client, &late, say).await?;
    waiter.until_hooks_work().await?;
    if !settings.port_record {
        restore_ports(client).await?;
    }
    waiter.until_agents_connect().await
}
