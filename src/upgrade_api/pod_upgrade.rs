//! `PodUpgrade`, the resource that the aggregated API serves.
//!
//! It is never stored. Each one is computed from a Pod and the upgrade state on that Pod. The doc comments of the
//! structs go into the OpenAPI schema, so they are what `kubectl explain` shows.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Phase;
use super::state::{ImageChange, PodUpgradeState, UpgradeRequest};
use crate::k8s::PodInfo;
use crate::keys;

/// A request may name this in place of a revision. It means whichever revision is newest when the node is ready.
pub const LATEST: &str = "latest";

/// PodUpgrade shows and controls the upgrade of one pod of a DaemonSet that Holdfast manages. It has the pod's name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodUpgrade {
    /// Always holdfast.dev/v1.
    pub api_version: String,
    /// Always PodUpgrade.
    pub kind: String,
    /// The pod's name, namespace, labels, UID and resourceVersion.
    pub metadata: ObjectMeta,
    /// The pending upgrade request. Change it through the upgrade subresource.
    pub spec: PodUpgradeSpec,
    /// The progress of the upgrade.
    pub status: PodUpgradeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodUpgradeSpec {
    /// Set it to true to ask for the upgrade, and to false to withdraw the request.
    pub requested: bool,
    /// The revision that the request is for, by default the newest at the time. The request expires if the DaemonSet
    /// gets a newer revision first. "latest" requests whichever revision is newest when the node is ready.
    ///
    /// For the rollback subresource it is a revision's hash or number, by default the one that the node ran before.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// Replace the pod without the approval of its node's agent. Images are still pulled first. This requires the RBAC
    /// verb "force" on pods/upgrade, or on pods/rollback.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// Why upgrades are suspended, in up to 200 characters. Only the suspend subresource reads it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PodUpgradeStatus {
    /// UpToDate, Available, Waiting, Pulling, Replacing, Suspended or Failed.
    pub phase: Phase,
    /// Why the upgrade is in this phase.
    pub message: String,
    /// Set while something holds back this pod alone: UpdateRejected, DeletionRejected, PullFailed, CannotRecreate,
    /// UnknownTimeZone, PullRejected, ApiError, NodeUnhealthy, NodeRecreated or NotApproved.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// The node that the pod runs on.
    pub node: String,
    /// The DaemonSet that owns the pod.
    pub daemon_set: String,
    /// The pod's revision.
    pub current_revision: String,
    /// The DaemonSet's newest revision or, during a rollback, the revision that the pod goes back to.
    pub target_revision: String,
    /// Whether the pod is to be rolled back.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rollback: bool,
    /// The containers whose image changes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageChange>,
    /// Whether the pod is ready.
    pub ready: bool,
    /// Why the pod itself is not running, such as CrashLoopBackOff.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub failure: String,
    /// The latest crash of one of the pod's containers. An exit that a reboot has caused is no crash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_crash: Option<LastCrash>,
    /// Who requested the upgrade.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub requested_by: String,
    /// When the upgrade was requested.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct LastCrash {
    /// The container's name.
    pub container: String,
    /// The container's exit code.
    pub exit_code: i32,
    /// The runtime's reason for the exit, such as Error or OOMKilled.
    pub reason: String,
    /// When the container exited, by the node's clock.
    pub at: Option<Time>,
    /// How often the container has been restarted.
    pub restarts: i32,
}

impl LastCrash {
    fn of(pod: &PodInfo) -> Option<Self> {
        let (container, crash) = pod.last_crash()?;
        Some(Self {
            container: container.name.clone(),
            exit_code: crash.exit_code,
            reason: crash.reason.clone(),
            at: Some(Time(crash.at)),
            restarts: container.restarts,
        })
    }
}

impl PodUpgrade {
    /// Shows the pod with `state`, in place of the state that is stored on it.
    pub fn with_state(pod: &Pod, state: &PodUpgradeState) -> Self {
        Self::new(&pod.metadata, &PodInfo::from(pod), state)
    }

    fn new(metadata: &ObjectMeta, pod: &PodInfo, state: &PodUpgradeState) -> Self {
        Self {
            api_version: keys::GROUP_VERSION.into(),
            kind: <Self as k8s_openapi::Resource>::KIND.into(),
            metadata: exposed_metadata(metadata),
            spec: upgrade_request(state).map(PodUpgradeSpec::from_request).unwrap_or_default(),
            status: PodUpgradeStatus::new(pod, state),
        }
    }
}

impl From<&Pod> for PodUpgrade {
    fn from(pod: &Pod) -> Self {
        let info = PodInfo::from(pod);
        Self::new(&pod.metadata, &info, &PodUpgradeState::from_pod(&info))
    }
}

impl PodUpgradeSpec {
    fn from_request(request: &UpgradeRequest) -> Self {
        let revision = if request.latest { LATEST } else { request.revision.as_str() };
        Self { requested: true, revision: revision.to_owned(), force: request.force, reason: String::new() }
    }
}

impl PodUpgradeStatus {
    fn new(pod: &PodInfo, state: &PodUpgradeState) -> Self {
        let request = upgrade_request(state);
        let (target_revision, images) = match &state.target {
            Some(target) => (&target.revision, target.images.clone()),
            None => (&pod.revision, Vec::new()),
        };

        Self {
            phase: state.phase,
            message: state.message.clone(),
            reason: state.obstacle().map(|obstacle| obstacle.to_string()).unwrap_or_default(),
            node: pod.node.to_string(),
            daemon_set: pod.daemon_set.as_ref().map(|owner| owner.name.clone()).unwrap_or_default(),
            current_revision: pod.revision.to_string(),
            target_revision: target_revision.to_string(),
            rollback: state.target.as_ref().is_some_and(|target| target.rollback),
            images,
            ready: pod.ready,
            failure: pod.first_stuck_reason().map(ToString::to_string).unwrap_or_default(),
            last_crash: LastCrash::of(pod),
            requested_by: request.map(|request| request.by.clone()).unwrap_or_default(),
            requested_at: request.map(|request| Time(request.at)),
        }
    }
}

/// The pending request to replace the pod. A request that only pulls images does not count as one.
fn upgrade_request(state: &PodUpgradeState) -> Option<&UpgradeRequest> {
    state.pending_request().filter(|request| !request.pull_only)
}

/// The part of a Pod's metadata that its `PodUpgrade` shares.
fn exposed_metadata(metadata: &ObjectMeta) -> ObjectMeta {
    ObjectMeta {
        name: metadata.name.clone(),
        namespace: metadata.namespace.clone(),
        uid: metadata.uid.clone(),
        resource_version: metadata.resource_version.clone(),
        creation_timestamp: metadata.creation_timestamp.clone(),
        deletion_timestamp: metadata.deletion_timestamp.clone(),
        labels: metadata.labels.clone(),
        ..Default::default()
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
