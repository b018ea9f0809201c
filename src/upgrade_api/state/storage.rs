//! Reads and writes the upgrade state on a Pod.
//!
//! The state is spread over two annotations and two conditions. One patch to the status subresource writes all four, so
//! they always agree.
//!
//! | Place | Contents |
//! |---|---|
//! | Annotation [`key::REQUEST`] | The [`UpgradeRequest`], as JSON |
//! | Annotation [`key::TARGET`] | The [`UpgradeTarget`], as JSON |
//! | Condition [`key::NEED_UPGRADE`] | The phase as its reason, and the message |
//! | Condition [`key::IMAGE_READY`] | Whether the target's images are pulled. Holdfast writes it for other clients |
//!
//! The pod webhook cannot write conditions. A pod that it gives an earlier revision starts with an [`InitialTarget`] in the
//! annotation [`key::TARGET`], so that it is not shown as up to date until the controller's first write.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Phase, PodUpgradeState, UpgradeRequest, UpgradeTarget};
use crate::k8s::{PodInfo, ResourceVersion, Revision, patch_params};
use crate::keys::pod as key;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InitialTarget {
    /// The revision of which Kubernetes had made the pod.
    pub newest_at_creation: Revision,
}

impl InitialTarget {
    /// The message that such a pod shows.
    pub const MESSAGE: &str = "the pod has just been created at its node's revision";

    fn into_state(self) -> PodUpgradeState {
        let target = Some(UpgradeTarget { revision: self.newest_at_creation, ..Default::default() });
        PodUpgradeState { target, ..Default::default() }.with_phase(Phase::Available, Self::MESSAGE)
    }
}

impl PodUpgradeState {
    /// Parses the state that is stored on `pod`. A part that cannot be parsed counts as absent.
    pub fn from_pod(pod: &PodInfo) -> Self {
        let stored = &pod.upgrade_state;
        let request =
            parse_annotation::<UpgradeRequest>(stored.request.as_deref()).filter(|request| request.uid == pod.uid);

        // A pod inherits annotations from its template, but never conditions. So a target without the condition was not
        // written for this pod.
        let Some(condition) = &stored.need_upgrade else {
            let initial = parse_annotation(stored.target.as_deref()).map(InitialTarget::into_state);
            return Self { request, ..initial.unwrap_or_default() };
        };

        Self {
            phase: condition.reason.as_deref().and_then(parse_phase).unwrap_or_default(),
            message: condition.message.clone().unwrap_or_default(),
            request,
            target: parse_annotation(stored.target.as_deref()),
        }
    }

    /// Writes this state to the Pod. It fails with a conflict if the Pod has changed since `pod` was read, unless
    /// the version of `pod` is [`ResourceVersion::UNKNOWN`].
    pub async fn write(&self, client: &Client, pod: &PodInfo, dry_run: bool) -> kube::Result<Pod> {
        let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
        let params = PatchParams { dry_run, ..patch_params() };
        let patch = Patch::Strategic(self.patch(pod, Timestamp::now()));
        api.patch_status(&pod.name, &params, &patch).await
    }

    /// The strategic merge patch that replaces the state on `pod` with this one.
    fn patch(&self, pod: &PodInfo, now: Timestamp) -> Value {
        // An empty version makes the write unconditional.
        let version_is_unknown = pod.version == ResourceVersion::UNKNOWN;
        let resource_version = if version_is_unknown { String::new() } else { pod.version.to_string() };

        // `None` becomes `null`, which removes the annotation.
        let request = self.request.as_ref().map(|request| json!(request).to_string());
        let target = self.target.as_ref().map(|target| json!(target).to_string());

        json!({
            "metadata": {
                "resourceVersion": resource_version,
                "annotations": {key::REQUEST: request, key::TARGET: target},
            },
            "status": {"conditions": [self.need_upgrade_condition(pod, now), self.image_ready_condition()]},
        })
    }

    fn need_upgrade_condition(&self, pod: &PodInfo, now: Timestamp) -> Value {
        if *self == Self::default() {
            return delete_condition(key::NEED_UPGRADE);
        }

        let phase_is_unchanged = Self::from_pod(pod).phase == self.phase;
        let stored_condition = pod.upgrade_state.need_upgrade.as_ref();
        let transition_time = match stored_condition.and_then(|condition| condition.last_transition_time.clone()) {
            Some(stored_time) if phase_is_unchanged => stored_time,
            _ => Time(now),
        };

        json!({
            "type": key::NEED_UPGRADE,
            "status": condition_status(self.target.is_some()),
            "reason": self.phase,
            "message": self.message,
            "lastTransitionTime": transition_time,
        })
    }

    fn image_ready_condition(&self) -> Value {
        let Some(target) = &self.target else { return delete_condition(key::IMAGE_READY) };
        json!({
            "type": key::IMAGE_READY,
            "status": condition_status(target.pulled_at.is_some()),
            "message": format!("for revision {}", target.revision),
        })
    }

    /// What [`Self::write`] would leave on a pod, for tests that have no API server.
    #[cfg(test)]
    pub fn to_stored(&self) -> crate::k8s::StoredUpgradeState {
        let patch = self.patch(&PodInfo::default(), Timestamp::UNIX_EPOCH);
        let annotation = |key| patch["metadata"]["annotations"][key].as_str().map(str::to_owned);
        let condition = &patch["status"]["conditions"][0];
        let is_deleted = condition.get("$patch").is_some();

        crate::k8s::StoredUpgradeState {
            request: annotation(key::REQUEST),
            target: annotation(key::TARGET),
            need_upgrade: (!is_deleted).then(|| serde_json::from_value(condition.clone()).unwrap()),
        }
    }
}

fn parse_annotation<T: DeserializeOwned>(json: Option<&str>) -> Option<T> {
    serde_json::from_str(json?).ok()
}

fn parse_phase(reason: &str) -> Option<Phase> {
    serde_json::from_value(reason.into()).ok()
}

fn condition_status(is_true: bool) -> &'static str {
    if is_true { "True" } else { "False" }
}

/// The strategic merge directive that removes a condition.
fn delete_condition(condition_type: &str) -> Value {
    json!({"type": condition_type, "$patch": "delete"})
}
