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
/// This one stands for the setting's value read as JSON.
const JSON_PLACEHOLDER: &str = "$JSON";

pub struct SettingsMap(Vec<Setting>);

/// It leaves out `helmValue`, `transient` and `onByDefault`, which only the chart needs.
#[derive(Deserialize)]
struct Setting {
    key: String,
    requires: Option<String>,
    #[serde(default)]
    resources: Vec<String>,
    #[serde(default)]
    omits: Vec<Target>,
    #[serde(default)]
    webhooks: Vec<String>,
    #[serde(default)]
    patches: Vec<Patch>,
}

/// The objects of a kind, or one of them.
#[derive(Deserialize)]
struct Target {
    kind: String,
    name: Option<String>,
}

impl Target {
    fn includes(&self, object: &Object) -> bool {
        object.kind() == self.kind && self.name.as_ref().is_none_or(|name| name == object.name())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Patch {
    #[serde(flatten)]
    target: Target,
    when: Option<Value>,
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
        for setting in self.0.iter().filter(|setting| setting.value_in(values).is_some()) {
            objects.extend(manifests::objects_in(&setting.resources)?);
            objects.retain(|object| !setting.omits.iter().any(|omitted| omitted.includes(object)));
            setting.add_webhooks(objects)?;
        }
        self.patch(values, objects, |_| true)
    }

    /// Applies the patches of the settings whose keys are `included`. Applying them again changes nothing.
    pub fn patch(
        &self,
        values: &BTreeMap<String, Value>,
        objects: &mut [Object],
        included: impl Fn(&str) -> bool,
    ) -> anyhow::Result<()> {
        for setting in self.0.iter().filter(|setting| included(&setting.key)) {
            let Some(value) = setting.value_in(values) else { continue };
            setting.patch(value, objects).with_context(|| format!("cannot apply the setting {}", setting.key))?;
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

    fn patch(&self, value: &Value, objects: &mut [Object]) -> anyhow::Result<()> {
        for patch in self.patches.iter().filter(|patch| patch.when.as_ref().is_none_or(|when| when == value)) {
            for object in objects.iter_mut().filter(|object| patch.target.includes(object)) {
                patch.apply(value, &mut object.0)?;
            }
        }
        Ok(())
    }

    fn add_webhooks(&self, objects: &mut [Object]) -> anyhow::Result<()> {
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

/// Performs a JSON Patch "add" operation. An element that is appended to a list replaces one of the same name.
fn add(object: &mut Value, path: &str, value: Value) -> anyhow::Result<()> {
    let list = path.strip_suffix("/-").and_then(|list_path| object.pointer_mut(list_path)?.as_array_mut());
    let has_same_name = |element: &&mut Value| value["name"].is_string() && element["name"] == value["name"];
    if let Some(element) = list.into_iter().flatten().find(has_same_name) {
        *element = value;
        return Ok(());
    }

    let patch: json_patch::Patch = serde_json::from_value(json!([{"op": "add", "path": path, "value": value}]))?;
    Ok(json_patch::patch(object, &patch)?)
}

/// Returns a copy of `template` in which `value` replaces each placeholder.
fn substitute(template: &Value, value: &Value) -> Value {
    match template {
        Value::String(text) if text == PLACEHOLDER => value.clone(),
        // The settings were validated, so this is JSON.
        Value::String(text) if text == JSON_PLACEHOLDER => {
            value.as_str().and_then(|json| json.parse().ok()).unwrap_or_default()
        }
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
    fn once_the_servers_are_placed_each_term_for_the_gateway_needs_a_name_or_a_label_that_no_kubelet_can_set() {
        for values in [json!({"pinned": "true"}), json!({"server-nodes": "a,b"})] {
            let (map, values) = (SettingsMap::load().unwrap(), serde_json::from_value(values).unwrap());
            let mut objects = manifests::objects_in(["gateway.yaml"]).unwrap();
            map.apply(&values, &mut objects).unwrap();
            let once = objects[0].0.clone();
            map.patch(&values, &mut objects, |_| true).unwrap();
            assert_eq!(objects[0].0, once);

            let affinity = &once["spec"]["template"]["spec"]["affinity"]["nodeAffinity"];
            for term in
                affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"].as_array().unwrap()
            {
                let term = term.to_string();
                assert!(
                    ["metadata.name", "node-restriction", "node-role"].iter().any(|key| term.contains(key)),
                    "{term}"
                );
                assert!(term.contains("NotIn"), "{term}");
            }
        }
    }

    #[test]
    fn setting_has_no_effect_without_the_one_that_it_requires() {
        assert_eq!(server_pod(json!({"machine-dry-run": "true"})), server_pod(json!({})));

        let pod = server_pod(json!({"machine-dry-run": "true", "machine-provider": "aws"}));
        assert!(pod.to_string().contains("HOLDFAST_MACHINE_DRY_RUN"));
    }
}
