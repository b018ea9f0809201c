//! Records what `convert` did to a Node, so that `revert` undoes exactly that.
//!
//! The record is JSON in the Node's `holdfast.dev/converted` annotation. It is written in the same patch as the labels
//! and annotations that it describes, so the two cannot disagree after an interruption.
//!
//! Before Kubernetes 1.30, no policy keeps the node's kubelet from modifying the annotation. A record therefore affects
//! only its own node, and `revert` never restores the cloud label from it, because that label would allow a server to
//! run there.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::command::InstalledCommand;
use crate::control_plane::node::autonomy::Autonomy;
use crate::edge::node_setup::{CacheSetup, WorkingMode};
use crate::k8s::status_code;
use crate::keys::node::{AUTONOMY, AUTONOMY_DURATION, CLOUD, CONVERTED, EDGE, EDGE_TAINT, OFFLINE_REBOOT, SITE};

const FIELD_MANAGER: &str = "holdfast-convert";
const MAX_CONFLICT_RETRIES: usize = 10;

/// The key of a label, an annotation or a taint, and its new value. `None` removes it. For a taint, this is its effect.
pub type Edit = (&'static str, Option<String>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The mode for which the prepare Job succeeded.
    pub mode: Option<WorkingMode>,
    /// By the key of the label, the annotation or the taint.
    changes: BTreeMap<String, Change>,
    /// Set from just before the kubelet proxy is installed until after it is removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheSetup>,
    /// Whether the node is known to run the kubelet proxy exactly as `cache` describes it.
    #[serde(rename = "cacheReady", skip_serializing_if = "std::ops::Not::not")]
    pub cache_ready: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<InstalledCommand>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Change {
    /// The user's value.
    #[serde(rename = "was")]
    original: Option<String>,
    /// The value that `convert` wrote.
    #[serde(rename = "set")]
    written: Option<String>,
}

impl Record {
    /// Returns `None` if the node was not converted. An unreadable record counts as an empty one.
    pub fn of(node: &Node) -> Option<Self> {
        let text = current_value(node, CONVERTED)?;
        Some(serde_json::from_str(text).unwrap_or_default())
    }

    /// Remembers the values that `edits` are about to overwrite.
    pub fn track(&mut self, node: &Node, edits: &[Edit]) {
        for (key, written) in edits {
            let current = current_value(node, key).map(str::to_owned);

            // If the current value is from an earlier conversion, the user's value is the one recorded then.
            let original = match self.changes.remove(*key) {
                Some(earlier) if earlier.written == current => earlier.original,
                _ => current,
            };
            if original != *written {
                self.changes.insert((*key).to_owned(), Change { original, written: written.clone() });
            }
        }
    }

    /// Forgets all changes, and returns the edits that undo them. It skips values that the user has changed since.
    pub fn undo(&mut self, node: &Node) -> Vec<Edit> {
        let mut changes = std::mem::take(&mut self.changes);
        self.mode = None;

        let mut edits = Vec::new();
        for key in [EDGE, CLOUD, SITE, AUTONOMY, AUTONOMY_DURATION, EDGE_TAINT] {
            let Some(change) = changes.remove(key) else { continue };
            if change.written.as_deref() != current_value(node, key) {
                continue;
            }

            // A kubelet could have forged the record, so it must never grant the cloud label.
            let restored = if key == CLOUD { None } else { change.original };
            edits.push((key, restored));
        }
        edits
    }
}

/// Of the keys that `convert` writes, these are labels. One is a taint, and all others are annotations.
fn is_label(key: &str) -> bool {
    [EDGE, CLOUD, SITE, OFFLINE_REBOOT].contains(&key)
}

pub(super) fn current_value<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    if key == EDGE_TAINT {
        let mut taints = node.spec.as_ref()?.taints.iter().flatten();
        return taints.find(|taint| taint.key == key).map(|taint| taint.effect.as_str());
    }
    let entries = if is_label(key) { node.labels() } else { node.annotations() };
    entries.get(key).map(String::as_str)
}

pub(super) fn has_autonomy(node: &Node) -> bool {
    Autonomy::read(current_value(node, AUTONOMY), current_value(node, AUTONOMY_DURATION)).is_on()
}

/// Returns a copy of `node` as it would be after the edits.
pub(super) fn with_edits(node: &Node, edits: Vec<Edit>) -> Node {
    let mut node = node.clone();

    for (key, value) in edits {
        if key == EDGE_TAINT {
            node.spec.get_or_insert_default().taints = taints_with(&node, value);
            continue;
        }
        let entries = if is_label(key) { node.labels_mut() } else { node.annotations_mut() };
        match value {
            Some(value) => entries.insert(key.to_owned(), value),
            None => entries.remove(key),
        };
    }
    node
}

/// The node's taints, with the edge taint set to this effect or removed. Returns `None` if there are none.
fn taints_with(node: &Node, effect: Option<String>) -> Option<Vec<Taint>> {
    let mut taints = node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
    taints.retain(|taint| taint.key != EDGE_TAINT);
    taints.extend(effect.map(|effect| Taint { key: EDGE_TAINT.into(), effect, ..Default::default() }));
    Some(taints).filter(|taints| !taints.is_empty())
}

/// Builds a merge patch that stores the changed record and makes the edits that `change` returns.
pub(super) fn build_patch(node: &Node, change: &impl Fn(&Node, &mut Record) -> Vec<Edit>) -> Value {
    let mut record = Record::of(node).unwrap_or_default();
    let edits = change(node, &mut record);

    // The resource version makes the patch fail if the Node has changed since it was read.
    let mut metadata = json!({"resourceVersion": node.resource_version()});
    metadata["annotations"][CONVERTED] = json!(record).to_string().into();

    // The edits come second, so that one of them can remove the record itself.
    let mut patch = json!({"metadata": metadata});
    for (key, value) in edits {
        match key {
            EDGE_TAINT => patch["spec"]["taints"] = json!(taints_with(node, value)),
            _ if is_label(key) => patch["metadata"]["labels"][key] = json!(value),
            _ => patch["metadata"]["annotations"][key] = json!(value),
        }
    }
    patch
}

/// Changes a Node's record, and makes the edits that `change` returns, in one write. It retries after a conflict.
pub async fn update(client: &Client, name: &str, change: impl Fn(&Node, &mut Record) -> Vec<Edit>) -> kube::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };

    let mut retries = 0;
    loop {
        let node = nodes.get(name).await?;
        let patch = Patch::Merge(build_patch(&node, &change));

        match nodes.patch(name, &params, &patch).await {
            Ok(_) => return Ok(()),
            Err(error) if status_code(&error) == Some(409) && retries < MAX_CONFLICT_RETRIES => retries += 1,
            Err(error) => return Err(error),
        }
    }
}
