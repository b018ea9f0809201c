//! The files of `manifests/`, embedded in the binary.
//!
//! kustomize and the Helm chart read the same files. `kustomization.yaml` lists those that every installation has, and
//! `settings-map.yaml` names the optional ones.

use anyhow::Context;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::objects::Object;
use super::settings_map::SettingsMap;

/// Pairs each path under `manifests/` with the file's contents.
macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../../manifests/", $path)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "agent.yaml",
    "gateway-rbac.yaml",
    "gateway.yaml",
    "gateway/egress-selector.yaml",
    "gateway/pod.yaml",
    "kustomization.yaml",
    "machines/rbac.yaml",
    "namespace.yaml",
    "pin-webhook.yaml",
    "policies/autonomy.yaml",
    "policies/kubelets.yaml",
    "policies/pinned-pods.yaml",
    "policies/revoked.yaml",
    "policies/server-pods.yaml",
    "policies/server.yaml",
    "port-record/webhook.yaml",
    "rbac.yaml",
    "server.yaml",
    "settings-map.yaml",
    "user-roles.yaml",
    "webhooks.yaml",
];

#[derive(Deserialize)]
struct Kustomization {
    resources: Vec<String>,
}

fn contents(path: &str) -> anyhow::Result<&'static str> {
    let file = FILES.iter().find(|(embedded_path, _)| *embedded_path == path);
    file.map(|(_, contents)| *contents).with_context(|| format!("manifests/{path} is not embedded in this binary"))
}

/// Parses a file that holds one YAML document.
pub fn parse<T: DeserializeOwned>(path: &str) -> anyhow::Result<T> {
    serde_saphyr::from_str(contents(path)?).with_context(|| format!("cannot parse the embedded manifests/{path}"))
}

/// Parses the objects in each of the files.
pub fn objects_in(paths: impl IntoIterator<Item = impl AsRef<str>>) -> anyhow::Result<Vec<Object>> {
    let mut objects = Vec::new();
    for path in paths {
        let path = path.as_ref();
        let documents: Vec<Value> = serde_saphyr::from_multiple(contents(path)?)
            .with_context(|| format!("cannot parse the embedded manifests/{path}"))?;
        objects.extend(documents.into_iter().map(Object));
    }
    Ok(objects)
}

/// The objects that do not depend on a setting, in the order in which to apply them.
pub(super) fn base_objects() -> anyhow::Result<Vec<Object>> {
    let kustomization: Kustomization = parse("kustomization.yaml")?;
    objects_in(&kustomization.resources)
}

/// Every object in the manifests, including the optional ones, in the order in which to apply them.
pub fn all_objects() -> anyhow::Result<Vec<Object>> {
    let mut objects = base_objects()?;
    objects.extend(SettingsMap::load()?.optional_objects()?);
    Ok(objects)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys;

    #[test]
    fn every_file_of_the_kustomization_is_embedded() {
        let kustomization: Kustomization = parse("kustomization.yaml").unwrap();

        for path in kustomization.resources {
            assert_eq!(contents(&path).unwrap(), std::fs::read_to_string(format!("manifests/{path}")).unwrap());
        }
    }

    #[test]
    fn pod_with_a_host_path_or_the_hosts_firewall_is_not_confined_by_selinux() {
        for path in ["agent.yaml", "gateway.yaml", "gateway/pod.yaml"] {
            let object: Value = parse(path).unwrap();
            let pod = object.pointer("/spec/template/spec").unwrap_or(&object["spec"]);
            assert_eq!(pod["securityContext"]["seLinuxOptions"]["type"], keys::SELINUX_HOST_ACCESS, "{path}");
        }
    }

    #[test]
    fn webhook_that_fails_closed_matches_every_daemon_set_annotation() {
        let objects = all_objects().unwrap();
        let configuration = objects.iter().find(|object| object.kind() == "ValidatingWebhookConfiguration").unwrap();

        let conditions = configuration.0["webhooks"][0]["matchConditions"].to_string();
        for key in keys::daemon_set::ALL {
            assert!(conditions.contains(&format!("'{key}'")), "{key} is not in {conditions}");
        }
    }
}
