//! Stores the revoked nodes' names in the admission policy that enforces them, `manifests/policies/revoked.yaml`.
//!
//! The names are the value of the policy's first variable. A JSON array of strings is also a CEL list.

use std::collections::BTreeSet;

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, DynamicObject, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::admin::install::manifests;
use crate::admin::install::objects::{self, Object};
use crate::k8s::{is_lost_race, status_code};
use crate::keys::object::REVOKED;

const NAMES: &str = "/spec/variables/0/expression";

/// The policy, with no names, and its binding.
fn templates() -> anyhow::Result<[Object; 2]> {
    let objects = manifests::objects_in(["policies/revoked.yaml"])?;
    objects.try_into().ok().context("manifests/policies/revoked.yaml must hold a policy and its binding")
}

fn names_in(policy: Option<&DynamicObject>) -> anyhow::Result<BTreeSet<String>> {
    let Some(policy) = policy else { return Ok(BTreeSet::new()) };
    let names = policy.data.pointer(NAMES).and_then(|names| names.as_str()).unwrap_or_default();
    serde_json::from_str(names).with_context(|| {
        format!("the first variable of the ValidatingAdmissionPolicy {REVOKED} is not a list of names")
    })
}

pub async fn revoked_nodes(client: &Client) -> anyhow::Result<BTreeSet<String>> {
    let [policy, _] = templates()?;
    // Before Kubernetes 1.30 there is no such resource, which is also a 404.
    match policy.api(client).get(REVOKED).await {
        Err(error) if status_code(&error) == Some(404) => Ok(BTreeSet::new()),
        stored => names_in(Some(&stored?)),
    }
}

/// Adds the node to the policy or removes it. The policy exists only while it has a name, since it sees every write.
pub(super) async fn set_revoked(client: &Client, node: &str, is_revoked: bool) -> anyhow::Result<()> {
    let [policy, binding] = templates()?;
    let api = policy.api(client);

    let names = loop {
        let stored = api.get_opt(REVOKED).await?;
        let mut names = names_in(stored.as_ref())?;
        if is_revoked {
            names.insert(node.to_owned());
        } else {
            names.remove(node);
        }

        let resource_version = stored.and_then(|stored| stored.resource_version());
        let mut wanted: DynamicObject = serde_json::from_value(policy.0.clone())?;
        *wanted.data.pointer_mut(NAMES).context("the policy has no variable")? = json!(names).to_string().into();
        wanted.metadata.resource_version.clone_from(&resource_version);

        let written = match resource_version {
            None if names.is_empty() => Ok(()),
            None => api.create(&PostParams::default(), &wanted).await.map(drop),
            Some(_) if names.is_empty() => {
                let unchanged = Preconditions { resource_version, uid: None };
                api.delete(REVOKED, &DeleteParams::default().preconditions(unchanged)).await.map(drop)
            }
            Some(_) => api.replace(REVOKED, &PostParams::default(), &wanted).await.map(drop),
        };
        match written {
            // Somebody else is revoking or readmitting a node.
            Err(error) if status_code(&error) == Some(409) => {}
            written => break written.map(|()| names)?,
        }
    };

    if !names.is_empty() {
        return objects::apply_all(client, &[binding], &|_| {}).await;
    }
    objects::delete_all(client, std::slice::from_ref(&binding), &|_| {}).await?;
    // Another node may have been revoked since the policy was deleted.
    if api.get_opt(REVOKED).await?.is_some() {
        objects::apply_all(client, &[binding], &|_| {}).await?;
    }
    Ok(())
}

/// Finds out with a dry run whether kube-apiserver rejects the node's registration because of the policy.
pub async fn is_locked_out(client: &Client, node: &str) -> kube::Result<bool> {
    let node = Node { metadata: ObjectMeta { name: Some(node.into()), ..Default::default() }, ..Default::default() };
    let dry_run = PostParams { dry_run: true, ..Default::default() };

    match Api::all(client.clone()).create(&dry_run, &node).await {
        // kube-apiserver names the policy only in its message.
        Err(kube::Error::Api(status)) if status.code == 403 && status.message.contains(REVOKED) => Ok(true),
        Err(error) if !is_lost_race(&error) => Err(error),
        _ => Ok(false),
    }
}
