//! OpenYurt's controllers, which act on the same annotations.

use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, Client, ResourceExt};

pub const CURE: &str =
    "scale it to zero, or add -daemon-pod-updater-controller,-pod-binding-controller to its --controllers";

/// A sentence for each.
pub async fn find(client: &Client) -> kube::Result<Vec<String>> {
    let deployments = Api::<Deployment>::all(client.clone()).list(&Default::default()).await?;
    let rivals = deployments.into_iter().filter(is_rival).map(|rival| {
        let (namespace, name) = (rival.namespace().unwrap_or_default(), rival.name_any());
        format!("OpenYurt's Deployment {namespace}/{name} would act on the same annotations")
    });
    Ok(rivals.collect())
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
