//! A pod's upgrade state, as it is stored on the Pod: two annotations and two conditions, written together.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::release::Release;
use crate::cluster::{PodFacts, Revision, Uid, own_patch};
use crate::keys::pod as key;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    UpToDate,
    Available,
    Waiting,
    Pulling,
    Replacing,
    Suspended,
    Failed,
}

impl Phase {
    pub const ALL: [Self; 7] =
        [Self::UpToDate, Self::Available, Self::Waiting, Self::Pulling, Self::Replacing, Self::Suspended, Self::Failed];
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// What somebody asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Request {
    /// Keeps a request that was copied into a pod template from counting for other pods.
    pub uid: Uid,
    pub revision: Revision,
    /// Good for whichever revision is newest.
    pub latest: bool,
    pub by: String,
    pub at: Timestamp,
    pub force: bool,
    pub pull_only: bool,
    /// The DaemonSet moved on first. An undo does not bring the request back.
    pub lapsed: bool,
}

/// The revision that the pod would be upgraded to, and how far its images are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Target {
    pub revision: Revision,
    pub images: Vec<ImageChange>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pulled_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
}

/// A container whose image the upgrade changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImageChange {
    /// The container's name.
    pub container: String,
    /// The image that it runs now; empty for a new container.
    pub from: String,
    /// The image that it will run.
    pub to: String,
}

/// The last of `count` pulls in a row that failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub pull: Uid,
    pub count: u32,
    pub at: Timestamp,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub phase: Phase,
    pub message: String,
    pub request: Option<Request>,
    /// `None` for a pod that is up to date.
    pub target: Option<Target>,
}

impl State {
    pub fn of(pod: &PodFacts) -> Self {
        let condition = pod.marks.need_upgrade.as_deref();
        let reason = condition.and_then(|condition| condition.reason.as_deref());
        let request = pod.marks.request.as_deref().and_then(|text| serde_json::from_str::<Request>(text).ok());
        Self {
            phase: reason.and_then(|reason| serde_json::from_value(reason.into()).ok()).unwrap_or_default(),
            message: condition.and_then(|condition| condition.message.clone()).unwrap_or_default(),
            request: request.filter(|request| request.uid == pod.uid),
            // A template can carry annotations but no condition.
            target: condition.and(pod.marks.target.as_deref()).and_then(|text| serde_json::from_str(text).ok()),
        }
    }

    /// The stored state, brought into line with the newest release. Its phase is still to be decided.
    pub fn facing(release: &Release, pod: &PodFacts) -> Self {
        if pod.revision == release.revision {
            return Self::default();
        }
        let mut state = Self::of(pod);
        let kept = state.target.take().filter(|target| target.revision == release.revision).unwrap_or_default();
        state.target = Some(Target { revision: release.revision.clone(), images: release.changes(pod), ..kept });
        if let Some(request) = &mut state.request {
            request.lapsed |= !request.latest && request.revision != release.revision;
        }
        state
    }

    pub fn pending_request(&self) -> Option<&Request> {
        self.request.as_ref().filter(|request| !request.lapsed)
    }

    pub fn with(self, phase: Phase, message: impl Into<String>) -> Self {
        Self { phase, message: message.into(), ..self }
    }

    /// As it stands while nothing asks for an upgrade.
    pub fn at_rest(self) -> Self {
        let Some(Target { revision, pulled_at, .. }) = &self.target else { return Self::default() };
        let message = match &self.request {
            Some(Request { lapsed: true, by, revision: asked, .. }) => {
                format!(
                    "the request by {by} lapsed: it was for revision {asked}, and {revision} is now the newest; ask again"
                )
            }
            _ if pulled_at.is_some() => format!("revision {revision} is available, and its images are on the node"),
            _ => format!("revision {revision} is available"),
        };
        self.with(Phase::Available, message)
    }

    /// Whether `self`, which follows `earlier`, is the first to show that the request lapsed.
    pub fn newly_lapsed(&self, earlier: &Self) -> bool {
        self.request.as_ref().is_some_and(|request| request.lapsed) && self.request != earlier.request
    }

    /// Writes this onto `pod`, unless the Pod has changed since `pod` was read.
    pub async fn write(&self, client: &Client, pod: &PodFacts, dry_run: bool) -> kube::Result<Pod> {
        let params = PatchParams { dry_run, ..own_patch() };
        let patch = Patch::Strategic(self.patch(pod, Timestamp::now()));
        Api::<Pod>::namespaced(client.clone(), &pod.namespace).patch_status(&pod.name, &params, &patch).await
    }

    fn patch(&self, pod: &PodFacts, now: Timestamp) -> Value {
        let status = |truth: bool| if truth { "True" } else { "False" };
        let removed = |kind| json!({"type": kind, "$patch": "delete"});
        let need_upgrade = if *self == Self::default() {
            removed(key::NEED_UPGRADE)
        } else {
            let earlier = pod.marks.need_upgrade.as_ref().filter(|_| Self::of(pod).phase == self.phase);
            let since = earlier.and_then(|condition| condition.last_transition_time.clone()).unwrap_or(Time(now));
            json!({
                "type": key::NEED_UPGRADE,
                "status": status(self.target.is_some()),
                "reason": self.phase,
                "message": self.message,
                "lastTransitionTime": since,
            })
        };
        let image_ready = self.target.as_ref().map_or(removed(key::IMAGE_READY), |target| {
            let message = format!("for revision {}", target.revision);
            json!({"type": key::IMAGE_READY, "status": status(target.pulled_at.is_some()), "message": message})
        });
        json!({
            "metadata": {
                "resourceVersion": if pod.version.0 == 0 { String::new() } else { pod.version.to_string() },
                "annotations": {
                    key::REQUEST: self.request.as_ref().map(|request| json!(request).to_string()),
                    key::TARGET: self.target.as_ref().map(|target| json!(target).to_string()),
                },
            },
            "status": {"conditions": [need_upgrade, image_ready]},
        })
    }

    /// What [`Self::write`] leaves on a pod.
    #[cfg(test)]
    pub fn marks(&self) -> crate::cluster::Marks {
        let patch = self.patch(&PodFacts::default(), Timestamp::UNIX_EPOCH);
        let annotation = |key| patch["metadata"]["annotations"][key].as_str().map(str::to_owned);
        let condition = Some(&patch["status"]["conditions"][0]).filter(|condition| condition.get("$patch").is_none());
        crate::cluster::Marks {
            request: annotation(key::REQUEST),
            target: annotation(key::TARGET),
            need_upgrade: condition.map(|condition| serde_json::from_value(condition.clone()).unwrap()),
        }
    }
}
