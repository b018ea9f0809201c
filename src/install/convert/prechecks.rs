//! What must hold before a conversion changes anything.

use futures::future::join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};

use crate::cluster::describe;
use crate::install::render;
use crate::keys::{self, NAMESPACE};

/// Verbs, group, resource, namespace.
const RIGHTS: [(&str, &str, &str, &str); 6] = [
    ("get list patch", "", "nodes", ""),
    ("list patch", "", "pods", ""),
    ("delete", "", "pods", NAMESPACE),
    ("create list delete deletecollection", "batch", "jobs", NAMESPACE),
    ("get create patch", "coordination.k8s.io", "leases", NAMESPACE),
    ("list", "apps", "deployments", ""),
];

pub async fn missing_rights(client: &Client) -> anyhow::Result<Option<String>> {
    let mut needed: Vec<_> =
        RIGHTS.iter().map(|right| (right.0, [right.1, right.2, right.3].map(str::to_owned))).collect();
    for object in render::everything()? {
        let resource = object.resource();
        let right =
            ("get create patch", [resource.group, resource.plural, object.namespace().unwrap_or_default().into()]);
        if !needed.contains(&right) {
            needed.push(right);
        }
    }
    let denied = async |verb: &str, [group, resource, namespace]: [String; 3]| {
        let [verb, group, resource, namespace] = [verb.into(), group, resource, namespace].map(Some);
        let resource_attributes = Some(ResourceAttributes { verb, group, resource, namespace, ..Default::default() });
        let review = SelfSubjectAccessReview {
            spec: SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() },
            ..Default::default()
        };
        let review = Api::all(client.clone()).create(&PostParams::default(), &review).await;
        review.map(|review| !review.status.is_some_and(|status| status.allowed))
    };
    let mut missing = Vec::new();
    for (verbs, target) in needed {
        let answers = join_all(keys::items(verbs).map(|verb| denied(verb, target.clone()))).await;
        let answers = answers
            .into_iter()
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| anyhow::anyhow!("cannot ask the cluster: {}", describe(error)))?;
        let verbs: Vec<_> =
            keys::items(verbs).zip(answers).filter(|(_, denied)| *denied).map(|(verb, _)| verb).collect();
        let lack = format!("{} {}", verbs.join("/"), target[1]);
        if !verbs.is_empty() && !missing.contains(&lack) {
            missing.push(lack);
        }
    }
    Ok((!missing.is_empty()).then(|| format!("you lack the rights to {}", missing.join(", "))))
}
