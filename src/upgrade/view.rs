//! `PodUpgrade`, the API's projection of a Pod. The doc comments here are what `kubectl explain` shows.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::state::{ImageChange, Phase, State};
use crate::cluster::PodFacts;
use crate::keys;

/// In place of a revision: whichever is newest when the node is ready.
pub const LATEST: &str = "latest";

/// PodUpgrade shows and steers the upgrade of one pod of a DaemonSet that Holdfast manages. It is named as the pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodUpgrade {
    /// Always holdfast.dev/v1.
    pub api_version: String,
    /// Always PodUpgrade.
    pub kind: String,
    /// The pod's name, namespace, labels, UID and resourceVersion.
    pub metadata: ObjectMeta,
    /// What has been asked for. Change it through the upgrade subresource.
    pub spec: PodUpgradeSpec,
    /// How the upgrade stands.
    pub status: PodUpgradeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodUpgradeSpec {
    /// Set it to true to ask for the upgrade, and to false to withdraw the request.
    pub requested: bool,
    /// The revision that the request is for, by default the newest at the time. The request lapses if another is
    /// released first. "latest" asks for whichever is newest when the node is ready.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// Replace the pod without the consent of its node's agent. Images are still pulled first. It needs the verb
    /// "force" on pods/upgrade.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodUpgradeStatus {
    /// UpToDate, Available, Waiting, Pulling, Replacing, Suspended or Failed.
    pub phase: Phase,
    /// Why the upgrade is in this phase.
    pub message: String,
    /// The node that the pod runs on.
    pub node: String,
    /// The DaemonSet that owns the pod.
    pub daemon_set: String,
    /// The pod's revision.
    pub current_revision: String,
    /// The DaemonSet's newest revision.
    pub target_revision: String,
    /// The containers whose image changes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageChange>,
    /// Whether the pod is ready.
    pub ready: bool,
    /// Why the pod itself does not run, such as CrashLoopBackOff.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub failure: String,
    /// Who asked for the upgrade.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub requested_by: String,
    /// When it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<Time>,
}

impl From<&Pod> for PodUpgrade {
    fn from(pod: &Pod) -> Self {
        let (facts, meta) = (PodFacts::from(pod), &pod.metadata);
        let state = State::of(&facts);
        let request = state.pending_request().filter(|request| !request.pull_only);
        let spec = request.map(|request| PodUpgradeSpec {
            requested: true,
            revision: if request.latest { LATEST.into() } else { request.revision.to_string() },
            force: request.force,
        });
        Self {
            api_version: keys::GROUP_VERSION.into(),
            kind: <Self as k8s_openapi::Resource>::KIND.into(),
            metadata: ObjectMeta {
                name: meta.name.clone(),
                namespace: meta.namespace.clone(),
                uid: meta.uid.clone(),
                resource_version: meta.resource_version.clone(),
                creation_timestamp: meta.creation_timestamp.clone(),
                deletion_timestamp: meta.deletion_timestamp.clone(),
                labels: meta.labels.clone(),
                ..Default::default()
            },
            spec: spec.unwrap_or_default(),
            status: PodUpgradeStatus {
                phase: state.phase,
                failure: facts.first_stall().map(ToString::to_string).unwrap_or_default(),
                node: facts.node.to_string(),
                daemon_set: facts.daemon_set.map(|owner| owner.name).unwrap_or_default(),
                current_revision: facts.revision.to_string(),
                target_revision: state.target.as_ref().map_or(&facts.revision, |target| &target.revision).to_string(),
                ready: facts.ready,
                requested_by: request.map(|request| request.by.clone()).unwrap_or_default(),
                requested_at: request.map(|request| Time(request.at)),
                images: state.target.map(|target| target.images).unwrap_or_default(),
                message: state.message,
            },
        }
    }
}

impl k8s_openapi::Resource for PodUpgrade {
    const API_VERSION: &str = keys::GROUP_VERSION;
    const GROUP: &str = keys::GROUP;
    const KIND: &str = "PodUpgrade";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "pods";
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for PodUpgrade {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
