//! What Holdfast remembers about a node beyond the life of its Node object.
//!
//! A Node that is deleted and registered again has lost its labels and annotations. Its record says that the name was
//! an edge node's, and which suspensions it had. `control_plane::node::records` writes the records.
//!
//! They are stored in ConfigMaps in Holdfast's namespace, where no kubelet can write, with one key for each node. A
//! hash of the node's name chooses one of 16 ConfigMaps, so that a large fleet fits into their size limit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PostParams};
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use super::{NodeInfo, NodeName, NodeRole, Uid, Update, patch_params, status_code, watch_all};
use crate::keys::{self, config_map};

/// How long a deleted node is remembered. A kubelet's certificate, with which it can register again, lasts a year.
const RETENTION: SignedDuration = SignedDuration::from_hours(400 * 24);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeRecord {
    /// The last Node of this name.
    pub uid: Uid,
    pub role: RecordedRole,
    /// That Node's annotation [`keys::node::SUSPENDED`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suspended: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RecordedRole {
    Edge,
    /// It took the place of an edge node, and has had no label for its role since.
    FormerEdge,
    /// It has a record only because of its suspensions.
    #[default]
    Other,
}

impl NodeRecord {
    /// The record that a name should have, given its current record and its Node.
    pub fn next(record: Option<&Self>, node: Option<&NodeInfo>, now: Timestamp) -> Option<Self> {
        let Some(node) = node else {
            let deleted_at = record?.deleted_at.unwrap_or(now);
            let is_remembered = now.duration_since(deleted_at) < RETENTION;
            return is_remembered.then_some(Self { deleted_at: Some(deleted_at), ..record?.clone() });
        };

        let role = match record {
            // The record stays as it is until the suspensions are back on the Node.
            Some(record) if record.lost_suspensions(node).is_some() => return Some(record.clone()),
            Some(record) if record.awaits_conversion(node) => RecordedRole::FormerEdge,
            _ if node.role.is_edge() => RecordedRole::Edge,
            _ => RecordedRole::Other,
        };
        let is_needed = role != RecordedRole::Other || node.suspended.is_some();
        is_needed.then(|| Self { uid: node.uid.clone(), role, suspended: node.suspended.clone(), deleted_at: None })
    }

    /// Whether `node` has taken the place of an edge node, and nobody has said since which role it has.
    ///
    /// A Node that merely loses its edge label does not count, because only an operator can remove that.
    pub fn awaits_conversion(&self, node: &NodeInfo) -> bool {
        let replaces_edge_node = match self.role {
            RecordedRole::Edge => self.uid != node.uid,
            RecordedRole::FormerEdge => true,
            RecordedRole::Other => false,
        };
        replaces_edge_node && NodeRole::is_unlabeled(&node.labels)
    }

    /// The suspensions of the Node that `node` has replaced, unless `node` has some of its own.
    pub fn lost_suspensions(&self, node: &NodeInfo) -> Option<&str> {
        self.suspended.as_deref().filter(|_| self.uid != node.uid && node.suspended.is_none())
    }
}

/// The records in one ConfigMap.
pub struct Shard {
    name: String,
    records: HashMap<NodeName, Arc<NodeRecord>>,
}

impl From<ConfigMap> for Shard {
    /// A damaged record counts as missing, so the controller writes it anew.
    fn from(config_map: ConfigMap) -> Self {
        let name = config_map.name_any();
        let parse = |(node, json): (String, String)| {
            let record = serde_json::from_str(&json).inspect_err(|error| warn!(node, %error, "damaged node record"));
            Some((node.as_str().into(), record.ok()?))
        };
        Self { name, records: config_map.data.into_iter().flatten().filter_map(parse).collect() }
    }
}

/// All records, as a watch delivers them.
#[derive(Default)]
pub struct NodeRecords {
    shards: HashMap<String, Shard>,
}

impl NodeRecords {
    pub fn get(&self, node: &NodeName) -> Option<Arc<NodeRecord>> {
        self.shards.values().find_map(|shard| shard.records.get(node)).cloned()
    }

    pub fn all(&self) -> HashMap<NodeName, Arc<NodeRecord>> {
        self.shards.values().flat_map(|shard| shard.records.clone()).collect()
    }

    pub fn update(&mut self, update: Update<Shard>) {
        match update {
            Update::Listed(shards) => {
                self.shards = shards.into_iter().map(|shard| (shard.name.clone(), shard)).collect()
            }
            Update::Applied(shard) => drop(self.shards.insert(shard.name.clone(), shard)),
            Update::Deleted(shard) => drop(self.shards.remove(&shard.name)),
        }
    }
}

pub(super) async fn watch(client: Client, apply: impl FnMut(Update<Shard>)) {
    let config_maps = Api::<ConfigMap>::namespaced(client, keys::NAMESPACE);
    watch_all(config_maps, Config::default().labels(config_map::NODE_RECORDS), Shard::from, apply).await;
}

/// The name of the ConfigMap that holds the node's record.
pub fn shard_of(node: &NodeName) -> String {
    format!("holdfast-nodes-{:x}", digest(&SHA256, node.as_str().as_bytes()).as_ref()[0] % 16)
}

/// Stores records in the ConfigMap `shard`, where `None` removes one.
pub async fn write(
    client: &Client,
    shard: &str,
    records: &BTreeMap<NodeName, Option<NodeRecord>>,
) -> anyhow::Result<()> {
    let encode = |record: &Option<NodeRecord>| record.as_ref().map(|record| json!(record).to_string());
    let mut data: BTreeMap<_, _> = records.iter().map(|(node, record)| (node, encode(record))).collect();
    let metadata = json!({"name": shard, "labels": {config_map::NODE_RECORDS: "true"}});

    let api = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE);
    match api.patch(shard, &patch_params(), &Patch::Merge(json!({"metadata": metadata, "data": data}))).await {
        Err(error) if status_code(&error) == Some(404) => {
            data.retain(|_, record| record.is_some());
            let config_map = serde_json::from_value(json!({"metadata": metadata, "data": data}))?;
            api.create(&PostParams::default(), &config_map).await?
        }
        patched => patched?,
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::node::{CLOUD, EDGE};

    fn node(uid: &str, label: Option<&str>, suspended: Option<&str>) -> NodeInfo {
        let labels = label.map(|key| (key.to_owned(), "true".to_owned())).into_iter().collect();
        let (role, suspended) = (NodeRole::from_labels(&labels), suspended.map(Into::into));
        NodeInfo { uid: uid.into(), role, labels, suspended, ..Default::default() }
    }

    /// The record after the controller has seen each of these states of a Node in turn.
    fn record_after(history: &[Option<NodeInfo>]) -> Option<NodeRecord> {
        let now = Timestamp::UNIX_EPOCH;
        history.iter().fold(None, |record, node| NodeRecord::next(record.as_ref(), node.as_ref(), now))
    }

    #[test]
    fn only_a_new_unlabeled_node_in_an_edge_nodes_place_awaits_conversion() {
        let (edge, bare) = (Some(node("1", Some(EDGE), None)), Some(node("2", None, None)));
        let labeled = |label| Some(node("2", Some(label), None));
        for (history, expected) in [
            (vec![edge.clone()], true),
            (vec![edge.clone(), None], true),
            (vec![edge.clone(), None, bare.clone(), bare.clone()], true),
            (vec![edge.clone(), bare.clone(), labeled(EDGE)], false),
            (vec![edge.clone(), bare.clone(), labeled(CLOUD)], false),
            (vec![edge.clone(), Some(node("1", None, None)), None], false),
            (vec![Some(node("1", Some(CLOUD), Some("{}"))), None], false),
        ] {
            let awaits = record_after(&history).is_some_and(|record| record.awaits_conversion(bare.as_ref().unwrap()));
            assert_eq!(awaits, expected, "{history:?}");
        }
    }

    #[test]
    fn suspensions_are_lost_only_with_their_node_and_kept_until_they_are_restored() {
        let (suspended, successor) = (Some(node("1", None, Some("a"))), node("2", None, None));
        let lost = |history: &[_]| Some(record_after(history)?.lost_suspensions(&successor)?.to_owned());

        assert_eq!(lost(&[suspended.clone(), None, Some(successor.clone())]).as_deref(), Some("a"));
        assert_eq!(lost(&[suspended.clone(), Some(node("1", None, None)), None]), None);
        assert_eq!(lost(&[suspended, Some(node("2", None, Some("a")))]), None);
    }

    #[test]
    fn deleted_node_is_forgotten_after_its_certificate_has_expired() {
        let record = record_after(&[Some(node("1", Some(EDGE), None)), None]);
        let after_days = |days: i64| {
            NodeRecord::next(record.as_ref(), None, Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * days))
        };
        assert_eq!((after_days(366), after_days(401)), (record.clone(), None));
        assert!(record.is_some());
    }
}
