//! `RolloutHistory`, the resource from which `holdfast rollout history` prints a DaemonSet's revisions.
//!
//! It is computed for each request. The doc comments of the two structs are what `kubectl explain` shows.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::keys;

/// RolloutHistory lists the revisions of a DaemonSet that Holdfast manages. It has the DaemonSet's name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RolloutHistory {
    /// Always holdfast.dev/v1.
    pub api_version: String,
    /// Always RolloutHistory.
    pub kind: String,
    /// The DaemonSet's name and namespace.
    pub metadata: ObjectMeta,
    /// The revisions that Kubernetes or Holdfast still has, the oldest first.
    pub revisions: Vec<RevisionSummary>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RevisionSummary {
    /// The revision's number, as kubectl rollout history shows it.
    pub number: i64,
    /// The revision's hash, which is also the label controller-revision-hash of its pods.
    pub revision: String,
    /// Whether this is the DaemonSet's current pod template.
    pub newest: bool,
    /// The images of its init containers and containers.
    pub images: Vec<String>,
    /// The annotation kubernetes.io/change-cause that the DaemonSet had when this revision was released.
    pub change_cause: String,
    /// How many nodes have a pod of this revision.
    pub nodes: i64,
    /// How many of those pods are ready.
    pub ready_nodes: i64,
    /// Whether the revision has worked on some node, and has not failed.
    pub verified: bool,
    /// Whether the revision has failed.
    pub failed: bool,
    /// When Holdfast noticed the failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_at: Option<Time>,
    /// How the revision failed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub failure: String,
}

impl k8s_openapi::Resource for RolloutHistory {
    const API_VERSION: &str = keys::GROUP_VERSION;
    const GROUP: &str = keys::GROUP;
    const KIND: &str = "RolloutHistory";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "rollouthistories";
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for RolloutHistory {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
