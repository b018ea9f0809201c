//! Applies and deletes Kubernetes objects of any kind.
//!
//! Objects stay plain JSON, so that server-side apply sends exactly the fields that the manifests have.

use anyhow::anyhow;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::Value;

use super::Report;
use crate::k8s::{describe_error, status_code};
use crate::keys;

const FIELD_MANAGER: &str = "holdfast-install";

/// One object of the manifests.
#[derive(Clone)]
pub struct Object(pub Value);

#[derive(PartialEq)]
enum Applied {
    Created,
    Changed,
    Unchanged,
}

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

    /// Identifies the object in messages, as in `Deployment holdfast-system/holdfast-server`.
    pub fn title(&self) -> String {
        match self.namespace() {
            Some(namespace) => format!("{} {namespace}/{}", self.kind(), self.name()),
            None => format!("{} {}", self.kind(), self.name()),
        }
    }

    pub fn is_webhook_configuration(&self) -> bool {
        self.kind().ends_with("WebhookConfiguration")
    }

    /// Whether this is a webhook configuration that names the servers' Service, and so needs their CA. The pod webhook is
    /// called through the aggregated API instead.
    pub fn calls_servers_directly(&self) -> bool {
        self.is_webhook_configuration() && self.name() != keys::object::PIN_WEBHOOK
    }

    /// Whether this is an admission policy or its binding.
    pub fn is_admission_policy(&self) -> bool {
        self.kind().starts_with("ValidatingAdmissionPolicy")
    }

    /// Whether this object makes kube-apiserver send requests to the servers.
    pub fn routes_to_servers(&self) -> bool {
        self.kind() == "APIService" || self.is_webhook_configuration()
    }

    /// Empty unless this is a webhook configuration.
    pub fn webhooks(&self) -> impl Iterator<Item = &Value> {
        self.0["webhooks"].as_array().into_iter().flatten()
    }

    pub fn webhooks_mut(&mut self) -> Option<&mut Vec<Value>> {
        self.0.get_mut("webhooks")?.as_array_mut()
    }

    /// Derives the resource from the kind. API discovery would fail if any APIService in the cluster were unavailable.
    pub fn resource(&self) -> ApiResource {
        let api_version = self.0["apiVersion"].as_str().unwrap_or_default();
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, self.kind()))
    }

    pub fn api(&self, client: &Client) -> Api<DynamicObject> {
        let resource = self.resource();
        match self.namespace() {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        }
    }

    /// Finds out with a dry run whether applying this object would create or change it.
    pub async fn would_change(&self, client: &Client) -> anyhow::Result<bool> {
        let dry_run = PatchParams::apply(FIELD_MANAGER).force().dry_run();
        Ok(self.apply(client, &dry_run).await? != Applied::Unchanged)
    }

    async fn apply(&self, client: &Client, params: &PatchParams) -> anyhow::Result<Applied> {
        let explain = |error: kube::Error| anyhow!("cannot apply {}: {}", self.title(), describe_error(error));
        let api = self.api(client);

        let before = api.get_opt(self.name()).await.map_err(explain)?;
        // A dry run of the creation would fail if the namespace did not exist yet.
        if before.is_none() && params.dry_run {
            return Ok(Applied::Created);
        }

        let after = api.patch(self.name(), params, &Patch::Apply(&self.0)).await.map_err(explain)?;
        let Some(before) = before else { return Ok(Applied::Created) };
        Ok(if applied_fields(before) == applied_fields(after) { Applied::Unchanged } else { Applied::Changed })
    }

    /// Returns whether the object existed.
    async fn delete(&self, client: &Client) -> anyhow::Result<bool> {
        match self.api(client).delete(self.name(), &DeleteParams::background()).await {
            Ok(_) => Ok(true),
            Err(error) if status_code(&error) == Some(404) => Ok(false),
            // This is a namespace that is already being deleted.
            Err(error) if status_code(&error) == Some(409) => Ok(true),
            Err(error) => Err(anyhow!("cannot delete {}: {}", self.title(), describe_error(error))),
        }
    }
}

/// The part of an object to compare. It leaves out the status and the resource version, which controllers change.
fn applied_fields(mut object: DynamicObject) -> impl PartialEq {
    if let Some(fields) = object.data.as_object_mut() {
        fields.remove("status");
    }
    (object.data, object.metadata.labels)
}

/// Applies the objects in order, and reports each one that was created or changed.
pub async fn apply_all(client: &Client, objects: &[Object], report: Report<'_>) -> anyhow::Result<()> {
    let params = PatchParams::apply(FIELD_MANAGER).force();

    for object in objects {
        match object.apply(client, &params).await? {
            Applied::Created => report(&format!("created {}", object.title())),
            Applied::Changed => report(&format!("changed {}", object.title())),
            Applied::Unchanged => {}
        }
    }
    Ok(())
}

/// Deletes the objects in order, and reports each one that existed.
pub async fn delete_all(client: &Client, objects: &[Object], report: Report<'_>) -> anyhow::Result<()> {
    for object in objects {
        let existed = object.delete(client).await?;
        if existed {
            report(&format!("deleted {}", object.title()));
        }
    }
    Ok(())
}
