//! Takes Holdfast out. It works with the servers down, and can be run again after an interruption.

use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};

use super::render;
use super::wait::Waiter;
use crate::cluster::{describe, gone_is_fine};
use crate::keys;
use crate::upgrade::policy::Policy;

/// The DaemonSets whose pods nothing will replace afterwards.
pub async fn left_on_delete(client: &Client) -> kube::Result<Vec<String>> {
    let all = Api::<DaemonSet>::all(client.clone()).list(&ListParams::default()).await?;
    let left =
        all.iter().filter(|set| Policy::of(set).manages() && set.namespace().as_deref() != Some(keys::NAMESPACE));
    Ok(left.map(|set| format!("{}/{}", set.namespace().unwrap_or_default(), set.name_any())).collect())
}

pub async fn uninstall(client: &Client, timeout: Duration, say: &dyn Fn(&str)) -> anyhow::Result<()> {
    let mut waiter = Waiter::new(client, timeout, say);
    let mut objects = render::everything()?;
    objects.reverse();
    let delete = async |objects: Vec<super::Object>| {
        for object in objects {
            if object.delete(client).await? {
                say(&format!("deleted {}", object.title()));
            }
        }
        anyhow::Ok(())
    };
    // What points at the servers goes first, and their rights last.
    let (running, rest) = objects
        .into_iter()
        .partition(|object| object.is_hook() || ["Deployment", "DaemonSet"].contains(&object.kind()));
    delete(running).await?;
    waiter.until(pods_remain).await?;
    crate::upgrade::erase(client)
        .await
        .map_err(|error| anyhow!("cannot remove the upgrade state: {}", describe(error)))?;
    super::restore_ports(client).await?;
    delete(rest).await?;
    waiter
        .until(async |client| {
            let namespace = Api::<Namespace>::all(client.clone()).get_opt(keys::NAMESPACE).await?;
            Ok(namespace.map(|_| format!("the namespace {} to go", keys::NAMESPACE)))
        })
        .await
}

async fn pods_remain(client: &Client) -> kube::Result<Option<String>> {
    let api = Api::<Pod>::namespaced(client.clone(), keys::NAMESPACE);
    let mut servers = 0;
    for pod in api.list_metadata(&ListParams::default().labels("app.kubernetes.io/name=holdfast")).await? {
        let overdue = pod.metadata.deletion_timestamp.as_ref().is_some_and(|due| due.0 < jiff::Timestamp::now());
        if !overdue && pod.labels().get("app.kubernetes.io/component").is_some_and(|component| component == "server") {
            servers += 1;
            continue;
        }
        // An offline node would never confirm, and its kubelet stops the container once it is back.
        gone_is_fine(api.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await)?;
    }
    Ok((servers > 0).then(|| "the servers to stop".into()))
}
