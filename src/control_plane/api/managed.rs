//! Filters the pods of a list or a watch down to those whose DaemonSet Holdfast manages, and converts them.
//!
//! No selector can express that, since it depends on the DaemonSet's annotations. Each request remembers the answer for
//! each DaemonSet. So it treats all pods of one DaemonSet alike, and a watch can tell when the answer changes.

use std::collections::HashMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::State;
use crate::control_plane::upgrade::RejectedUpdates;
use crate::k8s::{InformerCache, PodInfo, StatusError, Uid};
use crate::parse;
use crate::upgrade_api::PodUpgrade;
use crate::upgrade_api::policy::Policy;

/// What the conversion of a DaemonSet's pods depends on, or `None` if Holdfast does not manage it.
type Answer = Option<RejectedUpdates>;

fn answer_for(daemon_set: &DaemonSet) -> Answer {
    Policy::of(daemon_set).is_managed().then(|| RejectedUpdates::of(daemon_set))
}

#[derive(Default)]
pub(super) struct ManagedFilter {
    /// By the UID of the DaemonSet.
    answers: HashMap<Uid, Answer>,
}

impl ManagedFilter {
    /// Starts with the answers for all cached DaemonSets, so that [`Self::refresh`] notices a change to any of them.
    pub fn from_cache(cache: &InformerCache) -> Self {
        let daemon_sets = cache.daemon_sets().into_iter();
        Self {
            answers: daemon_sets.map(|daemon_set| (Uid::of(&daemon_set.metadata), answer_for(&daemon_set))).collect(),
        }
    }

    /// Whether the pod belongs to a managed DaemonSet.
    pub async fn includes(&mut self, state: &State, pod: &Pod) -> Result<bool, StatusError> {
        let PodInfo { daemon_set: Some(owner), namespace, .. } = PodInfo::from(pod) else { return Ok(false) };
        if let Some(answer) = self.answers.get(&owner.uid) {
            return Ok(answer.is_some());
        }

        let answer = match state.cache.daemon_set(&owner.uid) {
            Some(daemon_set) => answer_for(&daemon_set),
            // The DaemonSet may be newer than the cache.
            None => read_answer(state, &namespace, &owner.name, &owner.uid).await?,
        };
        Ok(self.answers.entry(owner.uid).or_insert(answer).is_some())
    }

    /// Converts a pod, with what is known of its DaemonSet.
    pub fn view(&self, cache: &InformerCache, pod: &Pod) -> PodUpgrade {
        let answer = |uid: Uid| match self.answers.get(&uid) {
            Some(answer) => answer.clone(),
            None => answer_for(&*cache.daemon_set(&uid)?),
        };
        let mut owners = pod.metadata.owner_references.iter().flatten();
        match owners.find_map(|owner| answer(owner.uid.as_str().into())) {
            Some(rejected_updates) => rejected_updates.view(pod),
            None => PodUpgrade::from(pod),
        }
    }

    /// Updates the remembered answers from the cache. For each DaemonSet whose answer has changed, it returns the type
    /// of the watch event that its pods need.
    pub fn refresh(&mut self, cache: &InformerCache) -> HashMap<Uid, &'static str> {
        let mut changes = HashMap::new();
        for (uid, answer) in &mut self.answers {
            let Some(daemon_set) = cache.daemon_set(uid) else { continue };
            let previous = std::mem::replace(answer, answer_for(&daemon_set));
            let event_type = match (&previous, &answer) {
                _ if previous == *answer => continue,
                (None, _) => "ADDED",
                (_, None) => "DELETED",
                _ => "MODIFIED",
            };
            changes.insert(uid.clone(), event_type);
        }
        changes
    }
}

/// Asks kube-apiserver about the DaemonSet with this name and UID.
async fn read_answer(state: &State, namespace: &str, name: &str, uid: &Uid) -> Result<Answer, StatusError> {
    // The name becomes part of a URL, and whoever creates a pod can put anything in its owner reference.
    if !parse::is_object_name(name) {
        return Ok(None);
    }

    let daemon_set = Api::<DaemonSet>::namespaced(state.client.clone(), namespace).get_opt(name).await?;
    Ok(daemon_set.filter(|daemon_set| Uid::of(&daemon_set.metadata) == *uid).as_ref().and_then(answer_for))
}
