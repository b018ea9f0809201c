//! Finds out whether Helm, Argo CD or Flux manages the installation.
//!
//! Such a tool would conflict with any change that the CLI made to the objects, or undo it.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt};

use super::choices::key;
use crate::keys::{NAMESPACE, object};

pub struct Owner {
    /// The tool's name.
    pub tool: &'static str,
    /// Whether it runs the servers only on nodes with the cloud label.
    pub is_pinned: bool,
}

/// Returns `None` if no such tool manages Holdfast, or Holdfast is not installed.
pub async fn find(client: &Client) -> kube::Result<Option<Owner>> {
    let settings = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).get_opt(object::SETTINGS).await?;
    Ok(settings.and_then(|settings| {
        let tool = owner_of(&settings)?;
        Some(Owner { tool, is_pinned: settings.data.is_some_and(|data| data.contains_key(key::PINNED)) })
    }))
}

fn owner_of(settings: &ConfigMap) -> Option<&'static str> {
    let has_key = |key: &str| settings.annotations().contains_key(key) || settings.labels().contains_key(key);
    // Argo CD's label can be configured, so its field manager is the surer sign.
    let has_manager = |name: &str| {
        settings.managed_fields().iter().any(|entry| entry.manager.as_ref().is_some_and(|manager| manager == name))
    };

    if has_key("argocd.argoproj.io/tracking-id") || has_manager("argocd-controller") {
        Some("Argo CD")
    } else if has_key("kustomize.toolkit.fluxcd.io/name") || has_key("helm.toolkit.fluxcd.io/name") {
        Some("Flux")
    } else {
        has_key("meta.helm.sh/release-name").then_some("Helm")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn each_tool_is_recognized_and_kubectl_is_none() {
        for (metadata, expected) in [
            (json!({"annotations": {"meta.helm.sh/release-name": "holdfast"}}), Some("Helm")),
            (json!({"annotations": {"argocd.argoproj.io/tracking-id": "holdfast:/ConfigMap"}}), Some("Argo CD")),
            (json!({"managedFields": [{"manager": "argocd-controller"}]}), Some("Argo CD")),
            (json!({"labels": {"kustomize.toolkit.fluxcd.io/name": "holdfast"}}), Some("Flux")),
            (json!({"managedFields": [{"manager": "kubectl-client-side-apply"}]}), None),
        ] {
            let settings = serde_json::from_value(json!({"metadata": metadata})).unwrap();
            assert_eq!(super::owner_of(&settings), expected, "{metadata}");
        }
    }
}
