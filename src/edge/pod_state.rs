//! The part of a pod's status that decides its endpoints. This module does no I/O.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::k8s::Uid;

/// The pods of one node. A pod that is missing has not run since that node started.
pub type PodStates = BTreeMap<Uid, PodState>;

/// Neighbours send this to each other, so its field names must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodState {
    /// Empty while the pod has no network.
    pub addresses: Vec<IpAddr>,
    pub ready: bool,
}

impl PodState {
    pub fn of(status: &Value) -> Self {
        Self::default().patched(status)
    }

    /// Applies the `status` of a kubelet's strategic merge patch, which has only what has changed.
    pub fn patched(mut self, status: &Value) -> Self {
        // Where the list itself has only the additions and the removals, this directive has the whole new list.
        if let Some(addresses) = status.get("$setElementOrder/podIPs").or(status.get("podIPs")) {
            let entries = addresses.as_array().into_iter().flatten().filter(|entry| entry["$patch"].is_null());
            self.addresses = entries.filter_map(|entry| entry["ip"].as_str()?.parse().ok()).collect();
        }

        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        if let Some(ready) = conditions.find(|condition| condition["type"] == "Ready")
            && let Some(value) = ready["status"].as_str()
        {
            self.ready = value == "True";
        }

        // The status of a finished pod keeps the address that the next pod may get.
        let has_finished = matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"));
        if has_finished { Self::default() } else { self }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn state(addresses: &[&str], ready: bool) -> PodState {
        PodState { addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(), ready }
    }

    #[test]
    fn patch_changes_only_what_it_names() {
        let status = json!({
            "podIPs": [{"ip": "10.0.0.2"}, {"ip": "fd00::2"}],
            "conditions": [{"type": "Initialized", "status": "False"}, {"type": "Ready", "status": "True"}],
        });
        let before = PodState::of(&status);
        assert_eq!(before, state(&["10.0.0.2", "fd00::2"], true));

        let new_address = json!({
            "$setElementOrder/podIPs": [{"ip": "10.0.0.3"}, {"ip": "fd00::2"}],
            "podIPs": [{"ip": "10.0.0.3"}, {"$patch": "delete", "ip": "10.0.0.2"}],
        });
        for (patch, expected) in [
            (new_address, state(&["10.0.0.3", "fd00::2"], true)),
            (json!({"podIPs": null}), state(&[], true)),
            (json!({"conditions": [{"type": "Ready", "lastTransitionTime": "x"}]}), before.clone()),
            (json!({"conditions": [{"type": "Ready", "status": "False"}]}), state(&["10.0.0.2", "fd00::2"], false)),
            (json!({"phase": "Failed"}), state(&[], false)),
        ] {
            assert_eq!(before.clone().patched(&patch), expected, "{patch}");
        }
    }
}
