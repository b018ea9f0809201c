//! Finds the ConfigMaps and Secrets that a pod needs, and that do not exist.
//!
//! The servers may not read these. They learn whether one exists from a dry run of creating an empty one of that name,
//! which is all that an admission policy lets them do.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ConfigMap, PodSpec, Secret};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};

use super::setbacks::Failure;
use crate::keys;

/// A template that names more is checked only for these.
const MAX_CHECKED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    ConfigMap,
    Secret,
}

/// Fails if a pod with this spec would wait for an object that is gone.
pub async fn check(client: &Client, namespace: &str, spec: &PodSpec) -> Result<(), Failure> {
    let mut missing = Vec::new();
    for (kind, name) in required_by(spec).into_iter().take(MAX_CHECKED) {
        if is_missing(client, namespace, kind, name).await? {
            missing.push(format!("{kind:?} {name}"));
        }
    }

    match missing.len() {
        0 => Ok(()),
        1 => Err(Failure::permanent(format!("it needs {}, which no longer exists", missing[0]))),
        _ => Err(Failure::permanent(format!("it needs {}, which no longer exist", missing.join(" and ")))),
    }
}

async fn is_missing(client: &Client, namespace: &str, kind: Kind, name: &str) -> Result<bool, Failure> {
    let annotations = [(keys::pod::TRIAL.to_owned(), "true".to_owned())].into();
    let metadata = ObjectMeta { name: Some(name.into()), annotations: Some(annotations), ..Default::default() };
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    let client = client.clone();
    let created = match kind {
        Kind::ConfigMap => {
            let config_map = ConfigMap { metadata, ..Default::default() };
            Api::namespaced(client, namespace).create(&dry_run, &config_map).await.map(drop)
        }
        Kind::Secret => {
            let secret = Secret { metadata, ..Default::default() };
            Api::namespaced(client, namespace).create(&dry_run, &secret).await.map(drop)
        }
    };

    match created {
        Ok(()) => Ok(true),
        Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => Ok(false),
        // A full quota or a policy hides the answer, which must not prevent every rollback in the namespace.
        Err(error) if Failure::from(&error).is_permanent => Ok(false),
        Err(error) => Err(Failure::from(&error)),
    }
}

/// The objects without which the kubelet starts no pod with this spec. It does start one without its pull secrets.
fn required_by<'a>(spec: &'a PodSpec) -> BTreeSet<(Kind, &'a str)> {
    let mut required = BTreeSet::new();
    let mut add = |kind, reference: Option<(&'a String, Option<bool>)>| {
        required
            .extend(reference.filter(|(_, optional)| *optional != Some(true)).map(|(name, _)| (kind, name.as_str())));
    };

    for volume in spec.volumes.iter().flatten() {
        add(Kind::ConfigMap, volume.config_map.as_ref().map(|source| (&source.name, source.optional)));
        add(
            Kind::Secret,
            volume.secret.as_ref().and_then(|source| Some((source.secret_name.as_ref()?, source.optional))),
        );
        for projection in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            add(Kind::ConfigMap, projection.config_map.as_ref().map(|source| (&source.name, source.optional)));
            add(Kind::Secret, projection.secret.as_ref().map(|source| (&source.name, source.optional)));
        }
    }

    for container in spec.init_containers.iter().flatten().chain(&spec.containers) {
        for from in container.env_from.iter().flatten() {
            add(Kind::ConfigMap, from.config_map_ref.as_ref().map(|source| (&source.name, source.optional)));
            add(Kind::Secret, from.secret_ref.as_ref().map(|source| (&source.name, source.optional)));
        }
        for from in container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
            add(Kind::ConfigMap, from.config_map_key_ref.as_ref().map(|source| (&source.name, source.optional)));
            add(Kind::Secret, from.secret_key_ref.as_ref().map(|source| (&source.name, source.optional)));
        }
    }
    required
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_reference_that_is_not_optional_is_required() {
        let spec = json!({
            "imagePullSecrets": [{"name": "registry"}],
            "volumes": [
                {"configMap": {"name": "a"}},
                {"secret": {"secretName": "b"}},
                {"secret": {"secretName": "optional", "optional": true}},
                {"projected": {"sources": [{"configMap": {"name": "c"}}, {"secret": {"name": "d"}}]}},
            ],
            "initContainers": [{"envFrom": [{"configMapRef": {"name": "e"}}, {"secretRef": {"name": "f"}}]}],
            "containers": [{"env": [
                {"valueFrom": {"configMapKeyRef": {"name": "g"}}},
                {"valueFrom": {"secretKeyRef": {"name": "h", "optional": false}}},
            ]}],
        });
        let config_maps = ["a", "c", "e", "g"].map(|name| (Kind::ConfigMap, name));
        let secrets = ["b", "d", "f", "h"].map(|name| (Kind::Secret, name));

        let spec = serde_json::from_value(spec).unwrap();
        assert_eq!(required_by(&spec), config_maps.into_iter().chain(secrets).collect());
    }
}
