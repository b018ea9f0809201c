//! Takes Holdfast out. It works with the servers down, and can be run again after an interruption.

use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};

use super::render;
use super::wait::Waiter;
use crate::cluster::{describe, gone_is_fine};
use crate::keys;
use crate::node::{autonomy, port_record};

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
    port_record::restore(client, None).await.context("cannot give the kubelets their ports back")?;
    autonomy::restore(client, None).await.context("cannot give pods their eviction times back")?;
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
    for pod in api.list_metadata(&ListParams::default().labels(&format!("{}=holdfast", keys::label::NAME))).await? {
        let overdue = pod.metadata.deletion_timestamp.as_ref().is_some_and(|due| due.0 < jiff::Timestamp::now());
        if !overdue && pod.labels().get(keys::label::COMPONENT).is_some_and(|component| component == "server") {
            servers += 1;
            continue;
        }
        // An offline node would never confirm, and its kubelet stops the container once it is back.
        gone_is_fine(api.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await)?;
    }
    Ok((servers > 0).then(|| "the servers to stop".into()))
}
