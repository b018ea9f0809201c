//! What must hold before a conversion changes anything.

use futures::future::join_all;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::{ListParams, PostParams};
use kube::{Api, Client, ResourceExt};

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

/// OpenYurt's controllers that would act on the same annotations. Without the right to look there is another problem.
pub async fn rivals(client: &Client) -> Vec<String> {
    let deployments = Api::<Deployment>::all(client.clone()).list(&ListParams::default()).await;
    let rivals = deployments.into_iter().flatten().filter(is_rival).map(|rival| {
        let (namespace, name) = (rival.namespace().unwrap_or_default(), rival.name_any());
        format!("OpenYurt's Deployment {namespace}/{name} would act on the same annotations; scale it to zero, or add -daemon-pod-updater-controller,-pod-binding-controller to its --controllers")
    });
    rivals.collect()
}

fn is_rival(deployment: &Deployment) -> bool {
    let Some(spec) = deployment.spec.as_ref().filter(|spec| spec.replicas != Some(0)) else { return false };
    let is_openyurt = |name: &str| name.contains("yurt-manager") || name.contains("yurt-controller-manager");
    let containers = || spec.template.spec.iter().flat_map(|pod| &pod.containers);
    let words = containers().flat_map(|container| container.command.iter().chain(&container.args).flatten());
    let words: Vec<_> = words.flat_map(|word| word.split(['=', ',', ' ', '"'])).collect();
    // Its versions spell these names with and without hyphens and a suffix.
    let is_off = |controller: &str| {
        words
            .iter()
            .any(|word| word.starts_with('-') && word.replace('-', "").trim_end_matches("controller") == controller)
    };
    (is_openyurt(&deployment.name_any())
        || containers().any(|container| container.image.as_deref().is_some_and(is_openyurt)))
        && !(is_off("daemonpodupdater") && is_off("podbinding"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn openyurt_is_no_rival_once_both_controllers_are_off() {
        let is_rival = |replicas: i32, image: &str, controllers: &str| {
            let pod = serde_json::json!({"containers": [{"name": "m", "image": image, "args": [format!("--controllers={controllers}")]}]});
            let deployment = serde_json::json!({"metadata": {"name": "m"}, "spec": {"replicas": replicas, "selector": {}, "template": {"spec": pod}}});
            super::is_rival(&serde_json::from_value(deployment).unwrap())
        };
        let image = "openyurt/yurt-manager:v1.6";
        assert!(is_rival(1, image, "*") && is_rival(1, image, "*,-podbinding"));
        assert!(!is_rival(0, image, "*") && !is_rival(1, "other", "*"));
        assert!(!is_rival(1, image, "*,-daemon-pod-updater-controller,-podbinding"));
    }
}
