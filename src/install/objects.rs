//! Applies and deletes objects of any kind.

use anyhow::anyhow;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::Value;

use crate::cluster::{describe, refusal_code};

#[derive(Clone)]
pub struct Object(pub Value);

impl Object {
    pub fn kind(&self) -> &str {
        self.0["kind"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.0["metadata"]["namespace"].as_str()
    }

    /// Whether kube-apiserver calls the servers because of it.
    pub fn is_hook(&self) -> bool {
        self.kind() == "APIService" || self.kind().ends_with("WebhookConfiguration")
    }

    pub fn title(&self) -> String {
        let namespace = self.namespace().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        format!("{} {namespace}{}", self.kind(), self.name())
    }

    /// With no discovery, which a broken APIService of anybody's would spoil.
    pub fn resource(&self) -> ApiResource {
        let api_version = self.0["apiVersion"].as_str().unwrap_or_default();
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, self.kind()))
    }

    /// `created` or `changed`, unless it is as it should be.
    pub async fn apply(&self, client: &Client, dry_run: bool) -> anyhow::Result<Option<&'static str>> {
        let (api, params) =
            (self.api(client), PatchParams { dry_run, ..PatchParams::apply("holdfast-install").force() });
        let applying = async {
            match api.get_opt(self.name()).await? {
                None if dry_run => Ok(Some("created")),
                before => {
                    let after = api.patch(self.name(), &params, &Patch::Apply(&self.0)).await?;
                    Ok(before
                        .map_or(Some("created"), |before| (content(before) != content(after)).then_some("changed")))
                }
            }
        };
        applying.await.map_err(|error| anyhow!("cannot apply {}: {}", self.title(), describe(error)))
    }

    pub fn api(&self, client: &Client) -> Api<DynamicObject> {
        let resource = self.resource();
        match self.namespace() {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        }
    }

    /// Whether it was there.
    pub async fn delete(&self, client: &Client) -> anyhow::Result<bool> {
        match self.api(client).delete(self.name(), &DeleteParams::background()).await {
            Ok(_) => Ok(true),
            Err(error) if refusal_code(&error) == Some(404) => Ok(false),
            // A namespace that is already being deleted.
            Err(error) if refusal_code(&error) == Some(409) => Ok(true),
            Err(error) => Err(anyhow!("cannot delete {}: {}", self.title(), describe(error))),
        }
    }
}

/// Without the status and the version, which others write.
fn content(mut object: DynamicObject) -> impl PartialEq {
    object.data.as_object_mut().map(|fields| fields.remove("status"));
    (object.data, object.metadata.labels)
}

pub async fn apply(client: &Client, objects: &[Object], say: &dyn Fn(&str)) -> anyhow::Result<()> {
    for object in objects {
        object.apply(client, false).await?.inspect(|change| say(&format!("{change} {}", object.title())));
    }
    Ok(())
}

/// Deletes those of `all` that an earlier install brought and that are not `wanted` now.
pub async fn prune(client: &Client, all: Vec<Object>, wanted: &[Object], say: &dyn Fn(&str)) -> anyhow::Result<()> {
    for object in all.iter().filter(|object| wanted.iter().all(|other| other.title() != object.title())) {
        if object.delete(client).await? {
            say(&format!("deleted {}", object.title()));
        }
    }
    Ok(())
}
