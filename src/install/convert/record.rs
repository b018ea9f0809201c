//! What `convert` did to a Node, kept on that Node, so that `revert` undoes that and nothing else.
//!
//! The node's kubelet can write it. So it steers only what is done to that node, and never brings back the label that
//! would let a server run there.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::refusal_code;
use crate::keys::node::{AUTONOMY, AUTONOMY_DURATION, CLOUD, CONVERTED, EDGE};
use crate::servant::{CacheSetup, Mode};

/// A label or annotation, and the value that it is to have.
pub type Edit = (&'static str, Option<String>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The mode whose Job succeeded.
    pub mode: Option<Mode>,
    changes: BTreeMap<String, Change>,
    /// Set from before the cache is installed until it is removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheSetup>,
    /// Whether the node runs just that cache.
    #[serde(rename = "cacheReady", skip_serializing_if = "std::ops::Not::not")]
    pub cache_ready: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Change {
    was: Option<String>,
    set: Option<String>,
}

fn section(key: &str) -> &'static str {
    if [EDGE, CLOUD].contains(&key) { "labels" } else { "annotations" }
}

pub fn value<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    if section(key) == "labels" { node.labels() } else { node.annotations() }.get(key).map(String::as_str)
}

impl Record {
    /// One that cannot be read still marks its node as converted.
    pub fn of(node: &Node) -> Option<Self> {
        value(node, CONVERTED).map(|text| serde_json::from_str(text).unwrap_or_default())
    }

    /// The edits, noted.
    pub fn note(&mut self, node: &Node, edits: &[Edit]) -> Vec<Edit> {
        for (key, set) in edits {
            let now = value(node, key).map(str::to_owned);
            let earlier = self.changes.remove(*key).filter(|earlier| earlier.set == now);
            let was = earlier.map_or(now, |earlier| earlier.was);
            self.changes.extend((was != *set).then(|| (key.to_string(), Change { was, set: set.clone() })));
        }
        edits.to_vec()
    }

    /// Forgets every change, and gives the edits that take back those which nobody has changed again.
    pub fn take_back(&mut self, node: &Node) -> Vec<Edit> {
        let mut changes = std::mem::take(&mut self.changes);
        self.mode = None;
        let undone = [EDGE, CLOUD, AUTONOMY, AUTONOMY_DURATION].into_iter().filter_map(|key| {
            let change = changes.remove(key).filter(|change| change.set.as_deref() == value(node, key))?;
            Some((key, change.was.filter(|_| key != CLOUD)))
        });
        undone.collect()
    }
}

pub(super) fn patch(node: &Node, change: &impl Fn(&Node, &mut Record) -> Vec<Edit>) -> Value {
    let mut record = Record::of(node).unwrap_or_default();
    let mut metadata = json!({"resourceVersion": node.resource_version()});
    let edits = change(node, &mut record);
    for (key, value) in [(CONVERTED, Some(json!(record).to_string()))].into_iter().chain(edits) {
        metadata[section(key)][key] = json!(value);
    }
    json!({"metadata": metadata})
}

/// Changes the record and makes the edits in one write.
pub async fn update(client: &Client, name: &str, change: impl Fn(&Node, &mut Record) -> Vec<Edit>) -> kube::Result<()> {
    let (nodes, params) = (
        Api::<Node>::all(client.clone()),
        PatchParams { field_manager: Some("holdfast-convert".into()), ..Default::default() },
    );
    let mut conflicts = 0;
    loop {
        match nodes.patch(name, &params, &Patch::Merge(patch(&nodes.get(name).await?, &change))).await {
            Err(error) if refusal_code(&error) == Some(409) && conflicts < 10 => conflicts += 1,
            done => return done.map(drop),
        }
    }
}
