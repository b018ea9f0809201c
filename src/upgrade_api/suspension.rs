//! Suspensions, which stop the upgrades of one DaemonSet on one node until somebody resumes them.
//!
//! They are stored in the Node's annotation [`keys::node::SUSPENDED`], as a JSON object whose keys are `NAMESPACE/NAME`
//! of a DaemonSet. A suspension therefore outlives the pod, and also a DaemonSet that is deleted and created again.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::k8s::{NodeInfo, PodInfo, patch_params};
use crate::keys;

/// Who suspended a DaemonSet's upgrades on a node, when and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Suspension {
    pub by: String,
    pub at: Timestamp,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

/// In characters. A Node has room for 256 KiB of annotations, which all DaemonSets' suspensions share.
const MAX_REASON_LENGTH: usize = 200;

impl Suspension {
    /// Puts a reason on one line. The error is a message for the user.
    pub fn parse_reason(text: &str) -> Result<String, String> {
        let reason = text.split_whitespace().collect::<Vec<_>>().join(" ");
        if reason.chars().count() > MAX_REASON_LENGTH {
            return Err(format!("the reason is longer than {MAX_REASON_LENGTH} characters"));
        }
        Ok(reason)
    }

    /// The suspension of `pod`'s DaemonSet on `node`, if there is one.
    pub fn find(node: &NodeInfo, pod: &PodInfo) -> Option<Self> {
        let annotation = node.suspended.as_deref()?;
        parse_annotation(annotation).remove(&daemon_set_key(pod))
    }

    /// A phrase such as `suspended by ann at 2026-06-01T12:00:00Z: stocktaking`.
    pub fn message(&self) -> String {
        // The texts are truncated, because before Kubernetes 1.30 the node's kubelet can write the annotation.
        let separator = if self.reason.is_empty() { "" } else { ": " };
        format!("suspended by {:.200} at {:.0}{separator}{:.MAX_REASON_LENGTH$}", self.by, self.at, self.reason)
    }

    /// Stores `suspension` for `pod`'s DaemonSet on `pod`'s node or, given `None`, removes the stored one.
    ///
    /// It fails with a conflict if the Node changes between the read and the write.
    pub async fn write(client: &Client, pod: &PodInfo, suspension: Option<&Self>, dry_run: bool) -> kube::Result<()> {
        let api = Api::<Node>::all(client.clone());
        let node = api.get(pod.node.as_str()).await?;
        let version = node.metadata.resource_version.clone();

        let mut suspensions = NodeInfo::from(node).suspended.as_deref().map(parse_annotation).unwrap_or_default();
        match suspension {
            Some(suspension) => suspensions.insert(daemon_set_key(pod), suspension.clone()),
            None => suspensions.remove(&daemon_set_key(pod)),
        };

        // `None` becomes `null`, which removes the annotation.
        let value = (!suspensions.is_empty()).then(|| json!(suspensions).to_string());
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": {keys::node::SUSPENDED: value}}});
        let params = PatchParams { dry_run, ..patch_params() };

        // Writing through the status subresource means that the servers need no RBAC permission to change a Node's
        // spec.
        api.patch_status(pod.node.as_str(), &params, &Patch::Merge(patch)).await?;
        Ok(())
    }
}

fn daemon_set_key(pod: &PodInfo) -> String {
    let name = pod.daemon_set.as_ref().map_or("", |owner| &owner.name);
    format!("{}/{name}", pod.namespace)
}

/// An annotation that cannot be parsed suspends nothing.
fn parse_annotation(json: &str) -> BTreeMap<String, Suspension> {
    serde_json::from_str(json).unwrap_or_default()
}
