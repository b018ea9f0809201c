//! The record of which nodes are in mid-upgrade: one ConfigMap for each DaemonSet, changed by compare-and-swap.
//!
//! A turn is recorded before its pod is deleted. So the budget holds however stale a cache is, and even while two
//! replicas both believe that they lead.

use std::collections::BTreeMap;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::cluster::{NodeName, PodFacts, Revision, Uid, Version, gone_is_fine};
use crate::keys;

const ENTRY: &str = "ledger.json";
/// A container that exits at once is still reported as ready for a moment, and that time is rounded to seconds.
const SETTLE: SignedDuration = SignedDuration::from_secs(4);
/// For a pod that has already restarted.
const SETTLE_AFTER_RESTART: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    pub turns: BTreeMap<NodeName, Turn>,
    pub waves: WaveProgress,
}

/// A node's time in the rollout: from just before its pod is deleted until the new one is proven.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Turn {
    /// The pod to delete, at this version only. Once it has a later one, the deletion can no longer happen.
    pub pod: Uid,
    pub version: Version,
    /// What it is replaced for.
    pub revision: Revision,
    /// That pod had not been proven itself.
    pub repeat: bool,
    /// That pod was broken, so the turn costs no budget unless the new one is in trouble too.
    pub free: bool,
    pub since: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WaveProgress {
    pub revision: Revision,
    pub marks: BTreeMap<String, WaveMark>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WaveMark {
    /// A pod of the wave was proven. It stays so when its node goes dark.
    pub proven: bool,
    pub soaking_since: Option<Timestamp>,
    pub passed: bool,
}

impl Ledger {
    pub fn claim(&mut self, pod: &PodFacts, revision: &Revision, free: bool, now: Timestamp) {
        let repeat = self.turns.get(&pod.node).is_some_and(|turn| turn.repeat || turn.pod != pod.uid);
        let turn =
            Turn { pod: pod.uid.clone(), version: pod.version, revision: revision.clone(), repeat, free, since: now };
        self.turns.insert(pod.node.clone(), turn);
    }
}

impl Turn {
    /// Whether `pod`, on the turn's node, shows that the turn is over. `heard` is that node's last heartbeat, read
    /// before `pod` was.
    pub fn is_over(&self, pod: &PodFacts, heard: Option<Timestamp>, min_ready: SignedDuration) -> bool {
        let never_deleted = pod.uid == self.pod && !self.repeat;
        pod.version > self.version
            && !pod.terminating
            && (never_deleted || heard.is_some_and(|heard| has_lasted(pod, heard, min_ready)))
    }
}

/// Whether `pod` had been ready for long enough at `time`. With a heartbeat, both times are by the node's own clock.
pub fn has_lasted(pod: &PodFacts, time: Timestamp, min_ready: SignedDuration) -> bool {
    let settle = if pod.has_restarted() { SETTLE_AFTER_RESTART } else { SETTLE };
    pod.ready && time.duration_since(pod.since) >= settle.max(min_ready + SignedDuration::from_secs(1))
}

/// A ledger as it was last read or written.
pub struct Stored {
    pub ledger: Ledger,
    metadata: ObjectMeta,
}

fn api(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), keys::NAMESPACE)
}

fn name(daemon_set: &Uid) -> String {
    format!("rollout-{daemon_set}")
}

impl Stored {
    pub async fn read(client: &Client, daemon_set: &Uid) -> anyhow::Result<Self> {
        let name = name(daemon_set);
        let Some(stored) = api(client).get_opt(&name).await? else {
            let labels = [(keys::config_map::LEDGER.to_owned(), daemon_set.to_string())].into();
            let metadata = ObjectMeta { name: Some(name), labels: Some(labels), ..Default::default() };
            return Ok(Self { ledger: Ledger::default(), metadata });
        };
        let text = stored.data.as_ref().and_then(|data| data.get(ENTRY)).map_or("", String::as_str);
        let damaged =
            || format!("ConfigMap {}/{name} is damaged; delete it to go on without its record", keys::NAMESPACE);
        Ok(Self { ledger: serde_json::from_str(text).with_context(damaged)?, metadata: stored.metadata })
    }

    /// Fails with a conflict if somebody else has written since.
    pub async fn write(&mut self, client: &Client, ledger: Ledger) -> kube::Result<()> {
        if ledger == self.ledger {
            return Ok(());
        }
        let data = [(ENTRY.to_owned(), serde_json::json!(ledger).to_string())].into();
        let object = ConfigMap { metadata: self.metadata.clone(), data: Some(data), ..Default::default() };
        let written = match self.metadata.resource_version {
            Some(_) => api(client).replace(&object.name_any(), &PostParams::default(), &object).await?,
            None => api(client).create(&PostParams::default(), &object).await?,
        };
        *self = Self { ledger, metadata: written.metadata };
        Ok(())
    }

    pub async fn delete(client: &Client, daemon_set: &Uid) -> kube::Result<()> {
        gone_is_fine(api(client).delete(&name(daemon_set), &DeleteParams::default()).await)
    }

    /// The DaemonSets that have a ledger.
    pub async fn list(client: &Client) -> kube::Result<Vec<Uid>> {
        let ledgers = api(client).list_metadata(&ListParams::default().labels(keys::config_map::LEDGER)).await?;
        Ok(ledgers
            .iter()
            .filter_map(|ledger| Some(ledger.labels().get(keys::config_map::LEDGER)?.as_str().into()))
            .collect())
    }
}
