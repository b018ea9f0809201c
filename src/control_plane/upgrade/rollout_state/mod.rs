//! The stored state of a rollout: which nodes have an upgrade in flight, how far the waves have come, how each revision
//! has fared (`history`), and at which revision each node is pinned (`pins`).
//!
//! Each DaemonSet has one ConfigMap, `rollout-UID`, which is only changed by compare-and-swap. The controller records
//! a node there before it deletes the node's pod, and counts the records against `max-unavailable`. A pod list could
//! not serve for this, because it cannot show that a new pod is missing or still unverified. The compare-and-swap
//! keeps the budget however stale a cache is, and even while two replicas both believe that they are the leader.

mod history;
mod pins;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};

pub use self::history::{History, RevisionFailure, RevisionRecord};
pub use self::pins::{Pin, Pins};
use crate::k8s::{NodeName, PodInfo, ResourceVersion, Revision, Uid, ignore_not_found};
use crate::keys;
use crate::timer::{Timer, TimerName};

/// The key in the ConfigMap's data.
const DATA_KEY: &str = "ledger.json";
/// The least time that a pod must be ready for, whatever `minReadySeconds` says. A container that exits at once is
/// still reported as ready for a moment, and that time is rounded to seconds.
const MIN_STABLE_TIME: Timer = Timer::from_secs(TimerName::MinStableTime, 4);
/// Replaces [`MIN_STABLE_TIME`] for a pod that has already restarted.
const MIN_STABLE_TIME_AFTER_RESTART: SignedDuration = SignedDuration::from_secs(60);
/// Kubernetes stores the time at which a pod became ready in whole seconds.
const TIMESTAMP_RESOLUTION: SignedDuration = SignedDuration::from_secs(1);

/// What the controller must remember about one DaemonSet across restarts and changes of leader.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RolloutState {
    #[serde(rename = "turns")]
    pub in_flight: BTreeMap<NodeName, InFlightUpgrade>,
    pub waves: WaveProgress,
    #[serde(skip_serializing_if = "History::is_empty")]
    pub history: History,
    /// `None` if the DaemonSet is not pinned, or its nodes' revisions have not been recorded yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pins: Option<Pins>,
}

/// One node's upgrade, from just before its old pod is deleted until its new pod is verified.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InFlightUpgrade {
    /// The pod to delete.
    #[serde(rename = "pod")]
    pub old_pod: Uid,
    /// The only version of the old pod that may be deleted. Once the pod has a later one, the deletion cannot happen.
    #[serde(rename = "version")]
    pub old_pod_version: ResourceVersion,
    /// The revision that the node is upgraded to.
    pub revision: Revision,
    /// The old pod came from an earlier upgrade, and was never verified itself.
    #[serde(rename = "repeat")]
    pub old_pod_unverified: bool,
    /// The old pod was already broken, so this upgrade counts against the budget only if the new pod fails too.
    #[serde(rename = "free")]
    pub budget_exempt: bool,
    #[serde(rename = "since")]
    pub started_at: Timestamp,
    #[serde(rename = "nodeDeletion", skip_serializing_if = "Option::is_none")]
    pub node_deletion: Option<NodeDeletion>,
    /// The node's pin before this upgrade moved it. It is put back if the old pod is not deleted after all.
    #[serde(rename = "oldPin", skip_serializing_if = "Option::is_none")]
    pub old_pin: Option<Pin>,
}

/// Says that a Node was deleted before its new pod was verified. It may have been created again since.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeDeletion {
    pub at: Timestamp,
    /// The kubelet had reported that the new pod does not work.
    pub pod_had_failed: bool,
}

/// How far the rollout of one revision has come through its waves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WaveProgress {
    pub revision: Revision,
    #[serde(rename = "marks")]
    pub by_name: BTreeMap<String, WaveStatus>,
}

/// The progress of one wave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WaveStatus {
    /// This stays set if the node of that pod becomes unreachable later.
    #[serde(rename = "proven")]
    pub has_verified_pod: bool,
    pub soaking_since: Option<Timestamp>,
    pub passed: bool,
}

impl RolloutState {
    /// Records that `pod` is about to be deleted. This replaces any earlier record for its node.
    pub fn start_upgrade(&mut self, pod: &PodInfo, revision: &Revision, budget_exempt: bool, now: Timestamp) {
        let earlier = self.in_flight.get(&pod.node);
        let upgrade = InFlightUpgrade {
            old_pod: pod.uid.clone(),
            old_pod_version: pod.version,
            revision: revision.clone(),
            old_pod_unverified: earlier.is_some_and(|earlier| earlier.needs_to_verify(pod)),
            budget_exempt,
            started_at: now,
            node_deletion: None,
            old_pin: self.pin_of(pod).cloned(),
        };
        self.in_flight.insert(pod.node.clone(), upgrade);
    }
}

impl InFlightUpgrade {
    /// Whether `pod`, on this upgrade's node, is the unverified result of this upgrade or of an earlier one.
    pub fn needs_to_verify(&self, pod: &PodInfo) -> bool {
        pod.uid != self.old_pod || self.old_pod_unverified
    }

    /// Whether `pod` shows that the old pod was not deleted and no longer can be, which leaves nothing to verify.
    pub fn is_cancelled(&self, pod: &PodInfo) -> bool {
        self.cannot_delete(pod) && !self.needs_to_verify(pod)
    }

    /// Whether `pod` shows that the upgrade has succeeded.
    ///
    /// `heartbeat` is the node's latest, and must have been read before `pod` was. It shows that the node could still
    /// reach the control plane after the pod had run for long enough.
    pub fn is_verified(&self, pod: &PodInfo, heartbeat: Option<Timestamp>, min_ready: SignedDuration) -> bool {
        self.cannot_delete(pod) && heartbeat.is_some_and(|heartbeat| is_stable(pod, heartbeat, min_ready))
    }

    /// Whether `pod` is safe from this upgrade's delete call, which may still be on its way.
    pub fn cannot_delete(&self, pod: &PodInfo) -> bool {
        pod.version > self.old_pod_version && !pod.terminating
    }
}

/// Whether `pod` had been ready for long enough at `time`. If that is a heartbeat, both times come from the node's
/// own clock, so clock skew does not matter.
pub fn is_stable(pod: &PodInfo, time: Timestamp, min_ready: SignedDuration) -> bool {
    let floor = if pod.has_restarted() { MIN_STABLE_TIME_AFTER_RESTART } else { MIN_STABLE_TIME.signed() };
    let required = floor.max(min_ready + TIMESTAMP_RESOLUTION);
    pod.ready && time.duration_since(pod.ready_changed_at) >= required
}

/// A rollout's state as it was last read or written.
pub struct StoredRolloutState {
    pub state: RolloutState,
    /// The ConfigMap's metadata. It has no `resourceVersion` if the ConfigMap does not exist yet.
    pub metadata: ObjectMeta,
    /// Why the ConfigMap could not be parsed. `state` is then empty, and must be rebuilt before it is used.
    pub damage: Option<String>,
}

impl StoredRolloutState {
    /// Reads a DaemonSet's rollout state from the API server. It is empty if none has been written.
    pub async fn read(client: &Client, daemon_set: &Uid) -> kube::Result<Self> {
        let name = config_map_name(daemon_set);
        let Some(config_map) = config_maps(client).get_opt(&name).await? else {
            let labels = [(keys::config_map::ROLLOUT_STATE.to_owned(), daemon_set.to_string())].into();
            let metadata = ObjectMeta { name: Some(name), labels: Some(labels), ..Default::default() };
            return Ok(Self { state: RolloutState::default(), metadata, damage: None });
        };

        let text = config_map.data.as_ref().and_then(|data| data.get(DATA_KEY)).map_or("", String::as_str);
        let (state, damage) = match serde_json::from_str(text) {
            Ok(state) => (state, None),
            Err(error) => (RolloutState::default(), Some(format!("{DATA_KEY}: {:.200}", error.to_string()))),
        };
        Ok(Self { state, metadata: config_map.metadata, damage })
    }

    pub fn exists(&self) -> bool {
        self.metadata.resource_version.is_some()
    }

    /// Stores `next` and returns the ConfigMap's new metadata. Fails with a conflict if the ConfigMap has been
    /// written since `self` was.
    pub async fn compare_and_swap(&self, client: &Client, next: &RolloutState) -> kube::Result<ObjectMeta> {
        let data = [(DATA_KEY.to_owned(), serde_json::json!(next).to_string())].into();
        let config_map = ConfigMap { metadata: self.metadata.clone(), data: Some(data), ..Default::default() };

        let params = PostParams::default();
        let written = match self.metadata.resource_version {
            Some(_) => config_maps(client).replace(&config_map.name_any(), &params, &config_map).await?,
            None => config_maps(client).create(&params, &config_map).await?,
        };
        Ok(written.metadata)
    }

    /// Deletes a DaemonSet's rollout state, if it has any.
    pub async fn delete(client: &Client, daemon_set: &Uid) -> kube::Result<()> {
        ignore_not_found(config_maps(client).delete(&config_map_name(daemon_set), &DeleteParams::default()).await)
    }

    /// The UIDs of the DaemonSets for which a rollout state is stored.
    pub async fn list_daemon_sets(client: &Client) -> kube::Result<Vec<Uid>> {
        let label = keys::config_map::ROLLOUT_STATE;
        let stored = config_maps(client).list_metadata(&ListParams::default().labels(label)).await?;
        let uids = stored.iter().filter_map(|config_map| config_map.labels().get(label));
        Ok(uids.map(|uid| uid.as_str().into()).collect())
    }
}

fn config_maps(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), keys::NAMESPACE)
}

fn config_map_name(daemon_set: &Uid) -> String {
    format!("rollout-{daemon_set}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::RolloutState;

    #[test]
    fn stored_field_names_survive_a_round_trip() {
        let time = "2026-01-05T12:00:00Z";
        let stored = json!({
            "turns": {"n0": {"pod": "u", "version": 7, "revision": "v2", "repeat": true, "free": true, "since": time}},
            "waves": {"revision": "v2", "marks": {"canary": {"proven": true, "soakingSince": time, "passed": true}}},
        });
        let state: RolloutState = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(json!(state), stored);
    }
}
