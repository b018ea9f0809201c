//! Keeps the pod templates of a pinned DaemonSet, each in a ConfigMap `template-UID-HASH` in Holdfast's namespace.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::Template;
use crate::k8s::{Revision, Uid, ignore_not_found, patch_params};
use crate::{keys, parse};

const DATA_KEY: &str = "template.json";

fn config_maps(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), keys::NAMESPACE)
}

/// `None` for a hash that Kubernetes cannot have made. Whoever may edit the DaemonSet's namespace can choose one.
fn config_map_name(daemon_set: &Uid, revision: &Revision) -> Option<String> {
    Some(format!("template-{daemon_set}-{revision}")).filter(|name| parse::is_object_name(name))
}

fn selector(daemon_set: &Uid) -> ListParams {
    ListParams::default().labels(&format!("{}={daemon_set}", keys::config_map::TEMPLATE))
}

/// A ConfigMap that is damaged counts as missing.
fn parse_template(config_map: ConfigMap) -> Option<Template> {
    serde_json::from_str(config_map.data?.get(DATA_KEY)?).ok()
}

pub async fn get(client: &Client, daemon_set: &Uid, revision: &Revision) -> kube::Result<Option<Template>> {
    let Some(name) = config_map_name(daemon_set, revision) else { return Ok(None) };
    Ok(config_maps(client).get_opt(&name).await?.and_then(parse_template))
}

pub async fn list(client: &Client, daemon_set: &Uid) -> kube::Result<Vec<Template>> {
    Ok(config_maps(client).list(&selector(daemon_set)).await?.into_iter().filter_map(parse_template).collect())
}

pub async fn put(client: &Client, daemon_set: &Uid, template: &Template) -> kube::Result<()> {
    let Some(name) = config_map_name(daemon_set, &template.revision) else { return Ok(()) };
    let config_map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "labels": {keys::config_map::TEMPLATE: daemon_set}},
        "data": {DATA_KEY: json!(template).to_string()},
    });
    config_maps(client).patch(&name, &patch_params().force(), &Patch::Apply(config_map)).await.map(drop)
}

pub async fn delete(client: &Client, daemon_set: &Uid, revision: &Revision) -> kube::Result<()> {
    let Some(name) = config_map_name(daemon_set, revision) else { return Ok(()) };
    ignore_not_found(config_maps(client).delete(&name, &DeleteParams::default()).await)
}

pub async fn delete_all(client: &Client, daemon_set: &Uid) -> kube::Result<()> {
    for config_map in config_maps(client).list_metadata(&selector(daemon_set)).await? {
        ignore_not_found(config_maps(client).delete(&config_map.name_any(), &DeleteParams::default()).await)?;
    }
    Ok(())
}

/// The UIDs of the DaemonSets for which a template is stored.
pub async fn list_daemon_sets(client: &Client) -> kube::Result<Vec<Uid>> {
    let label = keys::config_map::TEMPLATE;
    let stored = config_maps(client).list_metadata(&ListParams::default().labels(label)).await?;
    Ok(stored.iter().filter_map(|config_map| config_map.labels().get(label)).map(|uid| uid.as_str().into()).collect())
}
