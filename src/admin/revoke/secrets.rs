//! Finds the Secrets that Kubernetes lets a kubelet read: those that its pods name, and those of their persistent volumes.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

/// Returns each Secret as `NAMESPACE/NAME`.
pub async fn readable_by(client: &Client, pods: &[Pod]) -> kube::Result<BTreeSet<String>> {
    let mut secrets = BTreeSet::new();
    for pod in pods {
        let namespace = pod.namespace().unwrap_or_default();
        collect(&json!(pod.spec), &namespace, &mut secrets);

        for claim in claims_of(pod) {
            if let Some(volume) = bound_volume(client, &namespace, &claim).await? {
                collect(&json!(volume.spec), &namespace, &mut secrets);
            }
        }
    }
    Ok(secrets)
}

/// The pod's service account as `NAMESPACE/NAME`.
pub fn service_account_of(pod: &Pod) -> Option<String> {
    Some(format!("{}/{}", pod.namespace()?, pod.spec.as_ref()?.service_account_name.as_ref()?))
}

fn claims_of(pod: &Pod) -> impl Iterator<Item = String> {
    let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    volumes.filter_map(|volume| match &volume.persistent_volume_claim {
        Some(claim) => Some(claim.claim_name.clone()),
        None => volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name_any(), volume.name)),
    })
}

async fn bound_volume(client: &Client, namespace: &str, claim: &str) -> kube::Result<Option<PersistentVolume>> {
    // Kubernetes does not validate the name of a claim in a pod, and it becomes part of a URL.
    if !crate::parse::is_object_name(claim) {
        return Ok(None);
    }
    let claim = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace).get_opt(claim).await?;
    match claim.and_then(|claim| claim.spec?.volume_name).filter(|name| crate::parse::is_object_name(name)) {
        Some(name) => Api::all(client.clone()).get_opt(&name).await,
        None => Ok(None),
    }
}

/// Adds the Secrets that `spec` refers to. Some twenty kinds of field do so, and their names tell them from others.
fn collect(spec: &Value, namespace: &str, secrets: &mut BTreeSet<String>) {
    let mut add = |name: &Value, own_namespace: &Value| {
        let namespace = own_namespace.as_str().unwrap_or(namespace);
        secrets.extend(name.as_str().map(|name| format!("{namespace}/{name}")));
    };

    let children: Vec<_> = match spec {
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => {
            add(&spec["secretName"], &spec["secretNamespace"]);
            for (key, value) in fields {
                match key.as_str() {
                    "imagePullSecrets" => {
                        value.as_array().into_iter().flatten().for_each(|item| add(&item["name"], &Value::Null));
                    }
                    // Only the CSI controller uses these, and it does not run with the kubelet's credentials.
                    "controllerPublishSecretRef" | "controllerExpandSecretRef" => {}
                    "secret" | "secretRef" | "secretKeyRef" => add(&value["name"], &value["namespace"]),
                    _ if key.ends_with("SecretRef") => add(&value["name"], &value["namespace"]),
                    _ => {}
                }
            }
            fields.values().collect()
        }
        _ => Vec::new(),
    };
    for child in children {
        collect(child, namespace, secrets);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_reference_is_found_and_nothing_else() {
        let container = |prefix: &str| {
            json!([{
                "name": "main",
                "env": [{"name": "secret", "valueFrom": {"secretKeyRef": {"name": format!("{prefix}-env")}}}],
                "envFrom": [{"secretRef": {"name": format!("{prefix}-from")}}, {"configMapRef": {"name": "plain"}}],
            }])
        };
        let spec = json!({
            "containers": container("main"),
            "initContainers": container("init"),
            "imagePullSecrets": [{"name": "pull"}],
            "volumes": [
                {"name": "a", "secret": {"secretName": "volume"}},
                {"name": "b", "projected": {"sources": [{"secret": {"name": "projected"}}]}},
                {"name": "c", "azureFile": {"secretName": "azure", "secretNamespace": "storage"}},
                {"name": "d", "csi": {
                    "nodeStageSecretRef": {"name": "stage", "namespace": "storage"},
                    "controllerPublishSecretRef": {"name": "controller", "namespace": "storage"},
                }},
            ],
        });

        let mut secrets = BTreeSet::new();
        collect(&spec, "shop", &mut secrets);
        let expected = "shop/init-env shop/init-from shop/main-env shop/main-from shop/projected shop/pull shop/volume \
            storage/azure storage/stage";
        assert_eq!(Vec::from_iter(secrets).join(" "), expected);
    }
}
