//! Interprets `manifests/settings-map.yaml`, which says how each setting changes the manifests.
//!
//! The Helm chart interprets the same file in `manifests/templates/_helpers.tpl`, so both render the same objects.
//! The comment at the top of the file describes its format.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value, json};

use super::manifests;
use super::objects::Object;
use crate::parse;

/// In a patch, this string stands for the setting's value.
const PLACEHOLDER: &str = "$VALUE";

pub struct SettingsMap(Vec<Setting>);

/// It omits `helmValue` and `transient`, which only the chart needs.
#[derive(Deserialize)]
struct Setting {
    key: String,
    requires: Option<String>,
    #[serde(default)]
    resources: Vec<String>,
    #[serde(default)]
    webhooks: Vec<String>,
    #[serde(default)]
    patches: Vec<Patch>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Patch {
    kind: String,
    path: String,
    value: Value,
    #[serde(default)]
    copy_per_item: bool,
}

impl SettingsMap {
    pub fn load() -> anyhow::Result<Self> {
        manifests::parse("settings-map.yaml").map(Self)
    }

    /// The objects that are installed only with some setting.
    pub fn optional_objects(&self) -> anyhow::Result<Vec<Object>> {
        manifests::objects_in(self.0.iter().flat_map(|setting| &setting.resources))
    }

    /// Changes and extends `objects` for each setting that has a value.
    pub fn apply(&self, values: &BTreeMap<String, Value>, objects: &mut Vec<Object>) -> anyhow::Result<()> {
        let active: Vec<_> = self.0.iter().filter_map(|setting| Some((setting, setting.value_in(values)?))).collect();
        objects.extend(manifests::objects_in(active.iter().flat_map(|(setting, _)| &setting.resources))?);

        for (setting, value) in active {
            setting.apply(value, objects).with_context(|| format!("cannot apply the setting {}", setting.key))?;
        }
        Ok(())
    }
}

impl Setting {
    /// Returns `None` if this setting, or the one that it requires, has no value.
    fn value_in<'a>(&self, values: &'a BTreeMap<String, Value>) -> Option<&'a Value> {
        let requirement_is_met = self.requires.as_ref().is_none_or(|required| values.contains_key(required));
        values.get(&self.key).filter(|_| requirement_is_met)
    }

    fn apply(&self, value: &Value, objects: &mut [Object]) -> anyhow::Result<()> {
        for patch in &self.patches {
            for object in objects.iter_mut().filter(|object| object.kind() == patch.kind) {
                patch.apply(value, &mut object.0)?;
            }
        }

        for addition in manifests::objects_in(&self.webhooks)? {
            for object in objects.iter_mut().filter(|object| object.kind() == addition.kind()) {
                for webhook in addition.webhooks() {
                    add(&mut object.0, "/webhooks/-", webhook.clone())?;
                }
            }
        }
        Ok(())
    }
}

impl Patch {
    fn apply(&self, value: &Value, object: &mut Value) -> anyhow::Result<()> {
        if !self.copy_per_item {
            return add(object, &self.path, substitute(&self.value, value));
        }

        let first_path = format!("{}/0", self.path);
        let first = object.pointer(&first_path).with_context(|| format!("the manifest has no {first_path}"))?;

        let mut copies = Vec::new();
        for item in parse::split_list(value.as_str().unwrap_or_default()) {
            let mut copy = first.clone();
            json_patch::merge(&mut copy, &substitute(&self.value, &json!(item)));
            copies.push(copy);
        }
        add(object, &self.path, Value::Array(copies))
    }
}

/// Performs a JSON Patch "add" operation.
fn add(object: &mut Value, path: &str, value: Value) -> anyhow::Result<()> {
    let patch: json_patch::Patch = serde_json::from_value(json!([{"op": "add", "path": path, "value": value}]))?;
    Ok(json_patch::patch(object, &patch)?)
}

/// Returns a copy of `template` in which `value` replaces each placeholder.
fn substitute(template: &Value, value: &Value) -> Value {
    match template {
        Value::String(text) if text == PLACEHOLDER => value.clone(),
        Value::Array(items) => items.iter().map(|item| substitute(item, value)).collect(),
        Value::Object(fields) => fields.iter().map(|(name, field)| (name.clone(), substitute(field, value))).collect(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Args;

    use super::super::choices::{Choices, key};
    use super::*;

    fn server_pod(values: Value) -> Value {
        let mut objects = manifests::base_objects().unwrap();
        SettingsMap::load().unwrap().apply(&serde_json::from_value(values).unwrap(), &mut objects).unwrap();

        let deployment = objects.iter().find(|object| object.kind() == "Deployment").unwrap();
        deployment.0["spec"]["template"]["spec"].clone()
    }

    #[test]
    fn map_lists_every_install_flag_and_no_other_setting() {
        let command = Choices::augment_args(clap::Command::new("install"));
        let mut expected: BTreeSet<_> = command.get_arguments().filter_map(clap::Arg::get_long).collect();
        expected.remove(key::EXTERNAL);
        expected.insert(key::PINNED);

        let map = SettingsMap::load().unwrap();
        let listed: BTreeSet<_> = map.0.iter().map(|setting| setting.key.as_str()).collect();
        assert_eq!(listed, expected);
    }

    #[test]
    fn every_setting_has_a_default_in_the_chart() {
        let defaults: Value = serde_saphyr::from_str(include_str!("../../../manifests/values.yaml")).unwrap();

        for setting in manifests::parse::<Vec<Value>>("settings-map.yaml").unwrap() {
            let pointer = format!("/{}", setting["helmValue"].as_str().unwrap().replace('.', "/"));
            assert!(defaults.pointer(&pointer).is_some(), "values.yaml has no {pointer}");
        }
    }

    #[test]
    fn tls_secret_makes_the_same_change_as_the_kustomize_patch() {
        let patch: Value = serde_saphyr::from_str(include_str!("../../../certs/own-ca/server.yaml")).unwrap();
        let expected = &patch["spec"]["template"]["spec"];

        let pod = server_pod(json!({"tls-secret": "holdfast-tls"}));
        let (container, expected_container) = (&pod["containers"][0], &expected["containers"][0]);
        assert_eq!(pod["volumes"], expected["volumes"]);
        assert_eq!(container["volumeMounts"], expected_container["volumeMounts"]);
        assert_eq!(container["env"].as_array().unwrap().last(), Some(&expected_container["env"][0]));
    }

    #[test]
    fn each_server_node_gets_its_own_term_that_still_excludes_edge_nodes() {
        let path = "/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
        let default_pod = server_pod(json!({}));
        let expressions = &default_pod.pointer(path).unwrap()[0]["matchExpressions"];
        let term = |name: &str| {
            let fields = json!([{"key": "metadata.name", "operator": "In", "values": [name]}]);
            json!({"matchExpressions": expressions, "matchFields": fields})
        };

        let pod = server_pod(json!({"server-nodes": "a,b"}));
        assert_eq!(pod.pointer(path).unwrap(), &json!([term("a"), term("b")]));
    }

    #[test]
    fn setting_has_no_effect_without_the_one_that_it_requires() {
        assert_eq!(server_pod(json!({"machine-dry-run": "true"})), server_pod(json!({})));

        let pod = server_pod(json!({"machine-dry-run": "true", "machine-provider": "aws"}));
        assert!(pod.to_string().contains("HOLDFAST_MACHINE_DRY_RUN"));
    }
}
