//! Keeps the changes that an operator has made to Holdfast's workloads and Services with other tools.
//!
//! A forced server-side apply would take back every field that the manifests have. So for each field that another
//! field manager has set, the manifest first gets the value that is in the cluster. RBAC rules, policies and webhooks
//! are not treated like this, because they must match the program.

use http::header::{ACCEPT, HeaderValue};
use kube::api::{DynamicObject, GetParams};
use kube::{Client, ResourceExt};
use serde_json::{Map, Value};

use super::objects::Object;
use crate::keys::label;

const EDITABLE_KINDS: [&str; 4] = ["Service", "Deployment", "DaemonSet", "PodDisruptionBudget"];

pub async fn keep(client: &Client, objects: &mut [Object]) -> anyhow::Result<()> {
    for object in objects.iter_mut().filter(|object| EDITABLE_KINDS.contains(&object.kind())) {
        if object.api(client).get_metadata_opt(object.name()).await?.is_some() {
            let live = get_with_managed_fields(client, object).await?;
            keep_in(&mut object.0, &live);
        }
    }
    Ok(())
}

/// Asks for YAML, because the client empties the field sets in every JSON response. See [`crate::k8s::sanitize`].
async fn get_with_managed_fields(client: &Client, object: &Object) -> anyhow::Result<DynamicObject> {
    let collection = kube::core::Request::new(object.api(client).resource_url());
    let mut request = collection.get(object.name(), &GetParams::default())?;
    request.headers_mut().insert(ACCEPT, HeaderValue::from_static("application/yaml"));
    Ok(serde_saphyr::from_str(&client.request_text(request).await?)?)
}

fn keep_in(manifest: &mut Value, live: &DynamicObject) {
    let live_json = serde_json::json!(live);
    let name_label = format!("f:{}", label::NAME);

    for fields in live.managed_fields().iter().filter_map(|manager| manager.fields_v1.as_ref()) {
        // A manager that has the label applied the whole manifest, perhaps of an earlier release. That is no edit.
        let is_installer = fields.0["f:metadata"]["f:labels"].get(&name_label).is_some();
        if !is_installer {
            copy_fields(&fields.0, &live_json, manifest);
        }
    }
}

/// Copies from `live` those of `fields` that `manifest` has too. `fields` is in the format of `managedFields`.
fn copy_fields(fields: &Value, live: &Value, manifest: &mut Value) {
    let Some(fields) = fields.as_object() else { return };
    if fields.is_empty() {
        *manifest = live.clone();
    }

    for (step, nested) in fields {
        let pair = match step.split_once(':') {
            Some(("f", name)) => live.get(name).zip(manifest.get_mut(name)),
            Some(("k", key)) => list_elements(key, live, manifest),
            _ => None,
        };
        if let Some((live, manifest)) = pair {
            copy_fields(nested, live, manifest);
        }
    }
}

/// Finds the element with this key in each list. A port whose number was changed has a new key, but the same name.
fn list_elements<'l, 'm>(key: &str, live: &'l Value, manifest: &'m mut Value) -> Option<(&'l Value, &'m mut Value)> {
    let key: Map<String, Value> = serde_json::from_str(key).ok()?;
    let has_key = |element: &Value| key.iter().all(|(field, value)| element[field] == *value);

    let live = live.as_array()?.iter().find(|element| has_key(element))?;
    let is_same =
        |element: &&mut Value| has_key(element) || (live["name"].is_string() && element["name"] == live["name"]);
    Some((live, manifest.as_array_mut()?.iter_mut().find(is_same)?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn edited_fields_get_their_live_values_and_an_installers_do_not() {
        let port =
            json!({r#"k:{"port":443,"protocol":"TCP"}"#: {".": {}, "f:name": {}, "f:port": {}, "f:nodePort": {}}});
        let editor = json!({"f:spec": {"f:type": {}, "f:ports": port, "f:loadBalancerClass": {}}});
        let installer =
            json!({"f:metadata": {"f:labels": {"f:app.kubernetes.io/name": {}}}, "f:spec": {"f:selector": {}}});
        let live = json!({
            "metadata": {"managedFields": [{"fieldsV1": editor}, {"fieldsV1": installer}]},
            "spec": {
                "type": "LoadBalancer",
                "loadBalancerClass": "own",
                "selector": {"release": "old"},
                "ports": [{"name": "tunnel", "port": 443, "protocol": "TCP", "nodePort": 30000}],
            },
        });
        let spec = |kind: &str, port: u16| {
            let ports = json!([{"name": "tunnel", "port": port, "protocol": "TCP"}]);
            json!({"spec": {"type": kind, "selector": {"release": "new"}, "ports": ports}})
        };

        let mut manifest = spec("NodePort", 8132);
        keep_in(&mut manifest, &serde_json::from_value(live).unwrap());
        assert_eq!(manifest, spec("LoadBalancer", 443));
    }
}
