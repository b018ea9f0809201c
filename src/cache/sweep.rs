//! Drops what no pod needs any more. A kubelet stops watching such an object, so its deletion would never be seen.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use super::ask::{RESOURCES, TOKENS, View};
use super::store::Store;

fn objects(store: &Store, view: &View) -> Option<impl Iterator<Item = Value> + use<>> {
    let (objects, _) = store.read(view).filter(|(_, is_whole)| *is_whole)?;
    Some(objects.into_iter().filter_map(|json| serde_json::from_slice(&json).ok()))
}

/// Every string may be a name, which also covers the fields of a newer Kubernetes.
fn collect_names(value: &Value, namespace: &str, names: &mut BTreeSet<(String, String)>) {
    match value {
        Value::String(text) if crate::keys::is_object_name(text) => names.extend([(namespace.into(), text.clone())]),
        Value::Array(items) => items.iter().for_each(|item| collect_names(item, namespace, names)),
        Value::Object(fields) => {
            let namespace = value["namespace"].as_str().unwrap_or(namespace);
            fields.values().for_each(|field| collect_names(field, namespace, names));
        }
        _ => {}
    }
}

/// Views that nothing has asked for during `grace` may go. Whether none is left for a later sweep.
///
/// It blocks, and does nothing while a pod is unknown.
pub fn sweep(store: &Store, grace: Duration) -> Option<bool> {
    let views = store.views();
    let of = |plural: &'static str| {
        views
            .iter()
            .map(|(view, _)| view)
            .filter(move |view| view.resource().is_some_and(|resource| resource.plural == plural))
    };
    of("pods").next()?;
    let (mut needed, mut pods) = (BTreeSet::new(), BTreeSet::new());
    for plural in ["pods", "persistentvolumeclaims", "persistentvolumes"] {
        let mut names = BTreeSet::new();
        for view in of(plural).filter(|view| plural == "pods" || needed.contains(*view)) {
            for object in objects(store, view)? {
                collect_names(
                    &object["spec"],
                    object["metadata"]["namespace"].as_str().unwrap_or_default(),
                    &mut names,
                );
                pods.extend(object["metadata"]["uid"].as_str().map(str::to_owned));
            }
        }
        for resource in RESOURCES.iter().filter(|resource| resource.by_reference) {
            let is_namespaced = resource.plural != "persistentvolumes";
            needed.extend(
                names
                    .iter()
                    .map(|(namespace, name)| View::of_one(resource, if is_namespaced { namespace } else { "" }, name)),
            );
        }
    }
    let has_its_pod = |view: &View| {
        objects(store, view)
            .into_iter()
            .flatten()
            .any(|token| token["spec"]["boundObjectRef"]["uid"].as_str().is_some_and(|uid| pods.contains(uid)))
    };
    let mut is_settled = true;
    for (view, since) in views.iter().filter(|(view, _)| !needed.contains(view)) {
        if view.resource().is_some_and(|resource| resource.by_reference && !(*resource == TOKENS && has_its_pod(view)))
        {
            if since.elapsed() >= grace { store.drop_view(view) } else { is_settled = false }
        }
    }
    Some(is_settled)
}
