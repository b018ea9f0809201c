//! Suspensions. They are kept on the Node, by DaemonSet name, so that one outlives both the pod and a re-created
//! DaemonSet.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cluster::{NodeFacts, NodeName, PodFacts, own_patch};
use crate::keys;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hold {
    pub by: String,
    pub at: Timestamp,
}

fn key(pod: &PodFacts) -> String {
    format!("{}/{}", pod.namespace, pod.daemon_set.as_ref().map_or("", |owner| &owner.name))
}

fn all(node: &NodeFacts) -> BTreeMap<String, Hold> {
    node.suspended.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl Hold {
    /// The hold on `pod`'s DaemonSet on this node.
    pub fn on(node: &NodeFacts, pod: &PodFacts) -> Option<Self> {
        node.suspended.as_ref().and_then(|_| all(node).remove(&key(pod)))
    }

    pub fn message(&self) -> String {
        format!("suspended by {:.200} at {:.0}", self.by, self.at)
    }

    /// Sets or lifts the hold. A conflict means that the Node has changed meanwhile.
    pub async fn write(client: &Client, pod: &PodFacts, hold: Option<&Self>, dry_run: bool) -> kube::Result<()> {
        let (nodes, name): (_, &NodeName) = (Api::<Node>::all(client.clone()), &pod.node);
        let node = nodes.get(name.as_str()).await?;
        let version = node.metadata.resource_version.clone();
        let mut holds = all(&node.into());
        match hold {
            Some(hold) => holds.insert(key(pod), hold.clone()),
            None => holds.remove(&key(pod)),
        };
        let value = (!holds.is_empty()).then(|| json!(holds).to_string());
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": {keys::node::SUSPENDED: value}}});
        let params = PatchParams { dry_run, ..own_patch() };
        // Through the status, so that the server needs no right to a Node's spec.
        nodes.patch_status(name.as_str(), &params, &Patch::Merge(patch)).await.map(drop)
    }
}
