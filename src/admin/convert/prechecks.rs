//! Checks the operator's RBAC permissions before a conversion changes anything.
//!
//! It sends a SelfSubjectAccessReview for each call that the conversion makes, so that a run does not stop halfway.

use anyhow::anyhow;
use futures::future::join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};

use crate::admin::install::manifests;
use crate::k8s::describe_error;
use crate::keys::NAMESPACE;

const CORE_GROUP: &str = "";
const CLUSTER_WIDE: &str = "";

#[derive(PartialEq)]
struct Permission {
    verbs: &'static [&'static str],
    group: String,
    resource: String,
    namespace: String,
}

impl Permission {
    fn new(verbs: &'static [&'static str], group: &str, resource: &str, namespace: &str) -> Self {
        Self { verbs, group: group.into(), resource: resource.into(), namespace: namespace.into() }
    }

    async fn denied_verbs(&self, client: &Client) -> kube::Result<Vec<&'static str>> {
        let answers = join_all(self.verbs.iter().map(|verb| self.is_allowed(client, verb))).await;

        let mut denied = Vec::new();
        for (verb, is_allowed) in self.verbs.iter().zip(answers) {
            if !is_allowed? {
                denied.push(*verb);
            }
        }
        Ok(denied)
    }

    async fn is_allowed(&self, client: &Client, verb: &str) -> kube::Result<bool> {
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(self.group.clone()),
            resource: Some(self.resource.clone()),
            namespace: Some(self.namespace.clone()),
            ..Default::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };

        let review = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

fn required_permissions(installs: bool) -> anyhow::Result<Vec<Permission>> {
    let mut required = vec![
        Permission::new(&["get", "list", "patch"], CORE_GROUP, "nodes", CLUSTER_WIDE),
        Permission::new(&["list"], CORE_GROUP, "pods", CLUSTER_WIDE),
        Permission::new(&["list"], CORE_GROUP, "services", CLUSTER_WIDE),
        Permission::new(&["list"], "apps", "daemonsets", CLUSTER_WIDE),
        Permission::new(&["delete"], CORE_GROUP, "pods", NAMESPACE),
        Permission::new(&["create", "list", "delete", "deletecollection"], "batch", "jobs", NAMESPACE),
        Permission::new(&["get", "create", "patch"], "coordination.k8s.io", "leases", NAMESPACE),
        Permission::new(&["list"], "apps", "deployments", CLUSTER_WIDE),
    ];
    if !installs {
        return Ok(required);
    }

    required.push(Permission::new(&["patch"], CORE_GROUP, "pods", CLUSTER_WIDE));
    for object in manifests::all_objects()? {
        let resource = object.resource();
        let namespace = object.namespace().unwrap_or(CLUSTER_WIDE);
        let to_apply = Permission::new(&["get", "create", "patch"], &resource.group, &resource.plural, namespace);
        if !required.contains(&to_apply) {
            required.push(to_apply);
        }
    }
    Ok(required)
}

/// Returns a message that lists the missing permissions, if there are any.
pub async fn missing_permissions(client: &Client, installs: bool) -> anyhow::Result<Option<String>> {
    let mut missing = Vec::new();

    for permission in required_permissions(installs)? {
        let denied = permission.denied_verbs(client).await;
        let denied =
            denied.map_err(|error| anyhow!("cannot check your RBAC permissions: {}", describe_error(error)))?;

        let description = format!("{} {}", denied.join("/"), permission.resource);
        if !denied.is_empty() && !missing.contains(&description) {
            missing.push(description);
        }
    }

    if missing.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!("you lack the RBAC permissions to {}", missing.join(", "))))
}
