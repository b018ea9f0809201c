//! Turns the pod that Kubernetes has made from one template into a pod of another revision.
//!
//! The result is the other template, with three differences:
//!
//! - It keeps the pod's placement. Kubernetes decides from the newest template where a pod belongs, and binds the pod to
//!   its node with a node affinity.
//! - It keeps what admission has already added to the pod, such as a sidecar, because a webhook that ran earlier is not
//!   called again.
//! - It uses an image that is on the node without asking the registry, which may be unreachable, or have given the tag to
//!   another image.

use serde_json::{Value, json};

use super::Template;
use crate::keys::pod as key;
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::state::InitialTarget;

/// The fields of a pod's spec that decide its node, besides its node affinity.
const PLACEMENT: [&str; 3] = ["nodeName", "nodeSelector", "tolerations"];
const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];
/// The volume of the service account's token. kube-apiserver adds it again after the webhooks, if the result needs it.
const TOKEN_VOLUME_PREFIX: &str = "kube-api-access-";
/// Kubernetes takes a pod with the newest value of this label for up to date, whatever its hash is.
const TEMPLATE_GENERATION: &str = "pod-template-generation";

/// The parts of a pod that a template provides.
#[derive(Debug, PartialEq)]
pub struct Restored {
    pub labels: Value,
    pub annotations: Value,
    pub spec: Value,
}

/// Gives `pod`, which Kubernetes made from the template `origin`, the revision `wanted`.
pub fn restore(pod: &Value, origin: &Template, wanted: &Template) -> Restored {
    let (origin_template, wanted_template) = (&origin.template, &wanted.template);
    let metadata = |field: &str| {
        let [pod, origin, wanted] = [pod, origin_template, wanted_template].map(|object| &object["metadata"][field]);
        with_added_entries(wanted, pod, origin)
    };

    let mut labels = metadata("labels");
    labels.remove(TEMPLATE_GENERATION);
    labels.insert(key::REVISION.into(), json!(wanted.revision));
    // A template from before the DaemonSet was pinned lacks it.
    labels.entry(key::PIN_REVISION).or_insert("true".into());

    let mut annotations = metadata("annotations");
    let target = InitialTarget { newest_at_creation: origin.revision.clone() };
    annotations.insert(key::TARGET.into(), json!(target).to_string().into());

    let spec = restore_spec(&pod["spec"], &origin_template["spec"], &wanted_template["spec"]);
    Restored { labels: labels.into(), annotations: annotations.into(), spec }
}

/// An earlier revision as [`restore`] would give it to a pod, as far as that matters for pulling its images.
pub fn preview(mut earlier: TargetRevision, newest: &TargetRevision) -> TargetRevision {
    let spec = &mut earlier.spec;
    spec.tolerations.clone_from(&newest.spec.tolerations);
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        if container.image_pull_policy.as_deref() == Some("Always") {
            container.image_pull_policy = Some("IfNotPresent".into());
        }
    }
    earlier
}

fn restore_spec(pod: &Value, origin: &Value, wanted: &Value) -> Value {
    let mut spec = Value::Object(wanted.as_object().cloned().unwrap_or_default());
    for field in PLACEMENT {
        spec[field] = pod[field].clone();
    }
    let mut affinity = spec["affinity"].as_object().cloned().unwrap_or_default();
    affinity.insert("nodeAffinity".into(), pod["affinity"]["nodeAffinity"].clone());
    spec["affinity"] = affinity.into();

    for list in CONTAINER_LISTS {
        let mut own: Vec<_> = items(&wanted[list]).filter(|container| container.is_object()).cloned().collect();
        for container in &mut own {
            if container["imagePullPolicy"] == "Always" {
                container["imagePullPolicy"] = "IfNotPresent".into();
            }
            let in_pod = find(&pod[list], "name", container).unwrap_or(&Value::Null);
            let in_origin = find(&origin[list], "name", container).unwrap_or(in_pod);
            for (field, key) in [("env", "name"), ("volumeMounts", "mountPath")] {
                container[field] = with_added_items(&container[field], &in_pod[field], &in_origin[field], key).into();
            }
        }

        let mut containers = with_added_items(&own.into(), &pod[list], &origin[list], "name");
        for mounts in containers.iter_mut().filter_map(|container| container.get_mut("volumeMounts")?.as_array_mut()) {
            mounts.retain(|mount| !is_added_token(mount, wanted));
        }
        spec[list] = containers.into();
    }

    let mut volumes = with_added_items(&wanted["volumes"], &pod["volumes"], &origin["volumes"], "name");
    volumes.retain(|volume| !is_added_token(volume, wanted));
    spec["volumes"] = volumes.into();
    spec
}

fn is_added_token(volume_or_mount: &Value, template_spec: &Value) -> bool {
    let has_prefix = volume_or_mount["name"].as_str().is_some_and(|name| name.starts_with(TOKEN_VOLUME_PREFIX));
    has_prefix && find(&template_spec["volumes"], "name", volume_or_mount).is_none()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The item of `list` that has the same `key` as `like`.
fn find<'a>(list: &'a Value, key: &str, like: &Value) -> Option<&'a Value> {
    items(list).find(|item| item[key] == like[key])
}

/// The items of `wanted`, and those that `pod` has but `origin` has not. An item that `pod` has before all of its own
/// stays in front, as an init container that sets up the network must.
fn with_added_items(wanted: &Value, pod: &Value, origin: &Value, key: &str) -> Vec<Value> {
    let is_own = |item: &Value| find(origin, key, item).is_some();
    let first_own = items(pod).position(is_own).unwrap_or(0);
    let is_added = |item: &&Value| !is_own(item) && find(wanted, key, item).is_none();

    let in_front = items(pod).take(first_own).filter(is_added);
    let behind = items(pod).skip(first_own).filter(is_added);
    in_front.chain(items(wanted)).chain(behind).cloned().collect()
}

/// The entries of `wanted`, and those that `pod` has but `origin` has not.
fn with_added_entries(wanted: &Value, pod: &Value, origin: &Value) -> serde_json::Map<String, Value> {
    let mut entries = pod.as_object().cloned().unwrap_or_default();
    entries.retain(|key, _| origin.get(key).is_none());
    entries.extend(wanted.as_object().cloned().unwrap_or_default());
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(revision: &str, template: Value) -> Template {
        Template { revision: revision.into(), template, ..Default::default() }
    }

    fn names(list: &Value) -> Vec<&str> {
        items(list).map(|item| item["name"].as_str().unwrap()).collect()
    }

    #[test]
    fn restored_pod_is_the_old_template_with_the_pods_placement_and_what_admission_added() {
        let old = json!({
            "metadata": {"labels": {"app": "till", "version": "1"}, "annotations": {"old": ""}},
            "spec": {
                "containers": [{"name": "main", "image": "till:1", "imagePullPolicy": "Always", "env": [{"name": "OLD"}]}],
                "initContainers": [{"name": "migrate"}],
                "nodeSelector": {"old": "label"},
                "affinity": {"podAntiAffinity": {"old": true}, "nodeAffinity": {"old": true}},
                "fieldOfANewerKubernetes": 7,
            },
        });
        let new = json!({
            "metadata": {"labels": {"app": "till", "version": "2", key::PIN_REVISION: "true"}, "annotations": {"new": ""}},
            "spec": {
                "containers": [{"name": "main", "image": "till:2", "env": [{"name": "NEW"}]}, {"name": "helper"}],
                "initContainers": [{"name": "prepare"}],
                "volumes": [{"name": "new"}],
                "priorityClassName": "high",
            },
        });
        let token = json!({"name": "kube-api-access-x7k2p", "mountPath": "/var/run/secrets"});
        let mut pod = new.clone();
        pod["metadata"]["labels"][TEMPLATE_GENERATION] = "2".into();
        pod["metadata"]["labels"][key::REVISION] = "v2".into();
        pod["metadata"]["annotations"]["injected"] = "yes".into();
        pod["spec"] = json!({
            "containers": [
                {"name": "main", "env": [{"name": "NEW"}, {"name": "PROXY"}], "volumeMounts": [token]},
                {"name": "helper"},
                {"name": "sidecar", "volumeMounts": [token, {"name": "certs", "mountPath": "/certs"}]},
            ],
            "initContainers": [{"name": "network"}, {"name": "prepare"}],
            "volumes": [{"name": "new"}, token, {"name": "certs"}],
            "priority": 1000,
            "tolerations": [{"operator": "Exists"}],
            "affinity": {"nodeAffinity": {"node": "shop-1"}},
        });

        let Restored { labels, annotations, spec } = restore(&pod, &template("v2", new), &template("v1", old));
        assert_eq!(labels, json!({"app": "till", "version": "1", key::REVISION: "v1", key::PIN_REVISION: "true"}));
        assert_eq!(annotations, json!({"old": "", "injected": "yes", key::TARGET: r#"{"newestAtCreation":"v2"}"#}));
        assert_eq!(names(&spec["containers"]), ["main", "sidecar"]);
        assert_eq!(names(&spec["initContainers"]), ["network", "migrate"]);
        assert_eq!(names(&spec["volumes"]), ["certs"]);

        let [main, sidecar] = [&spec["containers"][0], &spec["containers"][1]];
        assert_eq!([&main["image"], &main["imagePullPolicy"]], ["till:1", "IfNotPresent"]);
        assert_eq!(names(&main["env"]), ["OLD", "PROXY"]);
        assert_eq!([names(&main["volumeMounts"]), names(&sidecar["volumeMounts"])], [vec![], vec!["certs"]]);

        assert_eq!(spec["affinity"], json!({"podAntiAffinity": {"old": true}, "nodeAffinity": {"node": "shop-1"}}));
        assert_eq!(spec["tolerations"], pod["spec"]["tolerations"]);
        assert_eq!(spec["fieldOfANewerKubernetes"], 7);
        for field in ["nodeSelector", "priority", "priorityClassName"] {
            assert!(spec[field].is_null(), "{field}");
        }
    }

    #[test]
    fn template_of_any_shape_is_restored_without_a_panic() {
        let shapes = [json!(null), json!(3), json!([3, {}, null]), json!({"name": []}), json!("text")];
        let fields = ["containers", "initContainers", "volumes", "affinity", "labels", "env", "volumeMounts"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let [pod, origin, wanted] = [(); 3].map(|()| {
                let mut part = || Value::from_iter(fields.map(|field| (field, rng.choice(&shapes).unwrap().clone())));
                let (metadata, mut spec, container) = (part(), part(), part());
                spec["containers"] = json!([container, 3]);
                json!({"metadata": metadata, "spec": spec})
            });
            let restored = restore(&pod, &template("v2", origin), &template("v1", wanted));
            assert_eq!(restored.labels[key::REVISION], "v1");
        }
    }
}
