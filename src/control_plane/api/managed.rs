//! Filters the pods of a list or a watch down to those whose DaemonSet Holdfast manages.
//!
//! No selector can express that, since it depends on the DaemonSet's annotations. Each request remembers the answer for
//! each DaemonSet. So it treats all pods of one DaemonSet alike, and a watch can tell when the answer changes.

use std::collections::HashMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::State;
use crate::k8s::{InformerCache, PodInfo, StatusError, Uid};
use crate::parse;
use crate::upgrade_api::policy::Policy;

#[derive(Default)]
pub(super) struct ManagedFilter {
    /// By the UID of the DaemonSet.
    is_managed: HashMap<Uid, bool>,
}

impl ManagedFilter {
    /// Starts with the answers for all cached DaemonSets, so that [`Self::refresh`] notices a change to any of them.
    pub fn from_cache(cache: &InformerCache) -> Self {
        let daemon_sets = cache.daemon_sets().into_iter();
        let answers =
            daemon_sets.map(|daemon_set| (Uid::of(&daemon_set.metadata), Policy::of(&daemon_set).is_managed()));
        Self { is_managed: answers.collect() }
    }

    /// Whether the pod belongs to a managed DaemonSet.
    pub async fn includes(&mut self, state: &State, pod: &Pod) -> Result<bool, StatusError> {
        let PodInfo { daemon_set: Some(owner), namespace, .. } = PodInfo::from(pod) else { return Ok(false) };
        if let Some(is_managed) = self.is_managed.get(&owner.uid) {
            return Ok(*is_managed);
        }

        let is_managed = match state.cache.daemon_set(&owner.uid) {
            Some(daemon_set) => Policy::of(&daemon_set).is_managed(),
            // The DaemonSet may be newer than the cache.
            None => is_managed_live(state, &namespace, &owner.name, &owner.uid).await?,
        };
        self.is_managed.insert(owner.uid, is_managed);
        Ok(is_managed)
    }

    /// Updates the remembered answers from the cache, and returns the new value of each that has changed.
    pub fn refresh(&mut self, cache: &InformerCache) -> HashMap<Uid, bool> {
        let mut changes = HashMap::new();
        for (uid, was_managed) in &mut self.is_managed {
            let Some(daemon_set) = cache.daemon_set(uid) else { continue };
            let is_managed = Policy::of(&daemon_set).is_managed();
            if is_managed != *was_managed {
                *was_managed = is_managed;
                changes.insert(uid.clone(), is_managed);
            }
        }
        changes
    }
}

/// Asks kube-apiserver whether the DaemonSet with this name and UID exists and is managed.
async fn is_managed_live(state: &State, namespace: &str, name: &str, uid: &Uid) -> Result<bool, StatusError> {
    // The name becomes part of a URL, and whoever creates a pod can put anything in its owner reference.
    if !parse::is_object_name(name) {
        return Ok(false);
    }

    let api = Api::<DaemonSet>::namespaced(state.client.clone(), namespace);
    let Some(daemon_set) = api.get_opt(name).await? else { return Ok(false) };
    Ok(Uid::of(&daemon_set.metadata) == *uid && Policy::of(&daemon_set).is_managed())
}
