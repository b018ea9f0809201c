//! Removes cached objects that no pod needs any more.
//!
//! A kubelet stops watching a Secret, for example, when the last pod that uses it is gone, so the proxy would never see
//! that Secret's deletion. A sweep follows references from pods to claims to volumes, and removes the collections that
//! it did not reach. This applies only to resources with [`Retention::WhileReferenced`].

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use crate::edge::store::key::{
    CacheKey, PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES, PODS, RESOURCES, Retention, TOKENS,
};
use crate::edge::store::{Store, Usage};

/// How far a sweep got.
#[derive(Debug, PartialEq)]
pub enum SweepOutcome {
    /// Everything that is not referenced was removed.
    Complete,
    /// Something is not referenced but was used recently, so another sweep is needed.
    Deferred,
    /// Nothing was examined.
    Skipped,
}

/// Removes the collections that are not referenced and have not been used during `grace`. This blocks.
///
/// It is skipped if a pod, or a claim or volume of one, cannot be read, because that object might refer to anything.
pub fn sweep(store: &Store, grace: Duration) -> SweepOutcome {
    let collections = store.usage();
    let Some(references) = References::find(store, &collections) else {
        return SweepOutcome::Skipped;
    };

    let mut outcome = SweepOutcome::Complete;
    for Usage { key, last_used, .. } in &collections {
        if references.require(store, key) {
            continue;
        }
        if last_used.elapsed() >= grace {
            store.remove_collection(key);
        } else {
            outcome = SweepOutcome::Deferred;
        }
    }
    outcome
}

/// What the node's pods refer to, directly or through their volumes.
#[derive(Default)]
struct References {
    keys: BTreeSet<CacheKey>,
    /// The UIDs of the objects that were followed. A token is bound to its pod by UID.
    uids: BTreeSet<String>,
}

impl References {
    /// `None` if the store has no list of pods, or has lost an object that must be followed.
    fn find(store: &Store, collections: &[Usage]) -> Option<Self> {
        let keys = || collections.iter().map(|usage| &usage.key);
        if !keys().any(|key| key.plural() == PODS) {
            return None;
        }

        let mut references = Self::default();
        // The order matters: pods name claims, claims name volumes, and volumes name Secrets.
        for plural in [PODS, PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES] {
            let mut names = BTreeSet::new();
            for key in keys().filter(|key| key.plural() == plural) {
                if plural != PODS && !references.keys.contains(key) {
                    continue;
                }
                for object in read_complete(store, key)? {
                    let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
                    collect_names(&object["spec"], namespace, &mut names);
                    references.uids.extend(object["metadata"]["uid"].as_str().map(str::to_owned));
                }
            }
            references.add_names(&names);
        }
        Some(references)
    }

    /// A name alone does not tell its resource, so it counts as a reference to an object of each.
    fn add_names(&mut self, names: &BTreeSet<NamespacedName>) {
        for resource in RESOURCES.iter().filter(|resource| resource.retention == Retention::WhileReferenced) {
            for NamespacedName { namespace, name } in names {
                let namespace = if resource.plural == PERSISTENT_VOLUMES { "" } else { namespace };
                self.keys.insert(CacheKey::for_object(resource, namespace, name));
            }
        }
    }

    /// Whether this collection must stay in the store.
    fn require(&self, store: &Store, key: &CacheKey) -> bool {
        let Some(resource) = key.resource() else { return true };
        if resource.retention == Retention::UntilDeleted || self.keys.contains(key) {
            return true;
        }
        if *resource != TOKENS {
            return false;
        }

        let mut tokens = read_complete(store, key).into_iter().flatten();
        tokens.any(|token| token["spec"]["boundObjectRef"]["uid"].as_str().is_some_and(|uid| self.uids.contains(uid)))
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NamespacedName {
    namespace: String,
    name: String,
}

/// Reads a collection's objects, unless any of them is lost.
fn read_complete(store: &Store, key: &CacheKey) -> Option<impl Iterator<Item = Value> + use<>> {
    let cached = store.read(key).filter(|cached| cached.is_complete)?;
    Some(cached.objects.into_iter().filter_map(|json| serde_json::from_slice(&json).ok()))
}

/// Collects every string that could be an object's name. That also covers fields which a newer Kubernetes adds.
fn collect_names(value: &Value, namespace: &str, names: &mut BTreeSet<NamespacedName>) {
    match value {
        Value::String(text) if crate::parse::is_object_name(text) => {
            names.insert(NamespacedName { namespace: namespace.into(), name: text.clone() });
        }
        Value::Array(items) => {
            for item in items {
                collect_names(item, namespace, names);
            }
        }
        Value::Object(fields) => {
            // A reference can name another namespace, as a volume's reference to a Secret does.
            let namespace = value["namespace"].as_str().unwrap_or(namespace);
            for field in fields.values() {
                collect_names(field, namespace, names);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::edge::store::Origin;
    use crate::edge::store::fixture::{LARGE_LIMIT, key, object};

    #[test]
    fn objects_that_only_a_deleted_pod_needed_are_removed() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path().into(), LARGE_LIMIT);
        let pods = key("pods", "");
        let volumes = json!([{"secret": {"secretName": "key"}}, {"persistentVolumeClaim": {"claimName": "data"}}]);
        let pod = object("till", 1, json!({"volumes": volumes}));
        store.replace(&pods, [pod.clone()], Origin::List);

        let csi_volume = json!({"csi": {"nodePublishSecretRef": {"name": "login", "namespace": "shop"}}});
        for (key, spec) in [
            (key("secrets", "key"), json!({})),
            (key("persistentvolumeclaims", "data"), json!({"volumeName": "disk"})),
            (key("persistentvolumes", "disk"), csi_volume),
            (key("secrets", "login"), json!({})),
            (CacheKey("tokens-1".into()), json!({"boundObjectRef": {"uid": "uid-till"}})),
            (key("secrets", "unused"), json!({})),
        ] {
            store.replace(&key, [object("x", 1, spec)], Origin::SingleObject);
        }
        let collections_after_sweep = || {
            assert_eq!(sweep(&store, Duration::ZERO), SweepOutcome::Complete);
            store.flush().unwrap();
            directory.path().read_dir().unwrap().count()
        };

        assert_eq!(collections_after_sweep(), 6);
        store.remove(&pods, &pod);
        assert_eq!(collections_after_sweep(), 1);
    }
}
