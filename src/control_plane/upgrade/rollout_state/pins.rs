//! The revision at which each node is pinned. The pod webhook gives a new pod that revision, whichever is the newest.
//!
//! A pin moves in the same write that records an in-flight upgrade, so there is no moment with only one of the two.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::RolloutState;
use crate::k8s::{NodeName, PodInfo, Revision};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Pin {
    pub revision: Revision,
    /// The revision that the node ran before its last upgrade.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Revision>,
    /// The node was rolled back, and no rollout upgrades it while this is the newest revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rolled_back_from: Option<Revision>,
    /// A user asked for `revision` after it had been taken back. The node keeps it, unless its own pod fails.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_retry: bool,
}

impl Pin {
    pub fn at(revision: &Revision) -> Self {
        Self { revision: revision.clone(), ..Default::default() }
    }
}

/// Stored as a list of the nodes for each distinct pin, so that thousands of nodes fit into one ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<PinnedNodes>", into = "Vec<PinnedNodes>")]
pub struct Pins(pub BTreeMap<NodeName, Pin>);

#[derive(Serialize, Deserialize)]
struct PinnedNodes {
    #[serde(flatten)]
    pin: Pin,
    nodes: Vec<NodeName>,
}

impl From<Vec<PinnedNodes>> for Pins {
    fn from(groups: Vec<PinnedNodes>) -> Self {
        let mut pins = BTreeMap::new();
        for PinnedNodes { pin, nodes } in groups {
            pins.extend(nodes.into_iter().map(|node| (node, pin.clone())));
        }
        Self(pins)
    }
}

impl From<Pins> for Vec<PinnedNodes> {
    fn from(pins: Pins) -> Self {
        let mut groups = BTreeMap::<Pin, Vec<NodeName>>::new();
        for (node, pin) in pins.0 {
            groups.entry(pin).or_default().push(node);
        }
        groups.into_iter().map(|(pin, nodes)| PinnedNodes { pin, nodes }).collect()
    }
}

impl RolloutState {
    pub fn pin(&self, node: &NodeName) -> Option<&Pin> {
        self.pins.as_ref()?.0.get(node)
    }

    pub fn pinned_nodes(&self) -> impl Iterator<Item = (&NodeName, &Pin)> {
        self.pins.iter().flat_map(|pins| &pins.0)
    }

    /// The pin under which `pod` runs. Its node's pin is already another if the pod is about to be replaced.
    pub fn pin_of(&self, pod: &PodInfo) -> Option<&Pin> {
        match self.in_flight.get(&pod.node) {
            Some(upgrade) if upgrade.old_pod == pod.uid && self.pins.is_some() => upgrade.old_pin.as_ref(),
            _ => self.pin(&pod.node),
        }
    }

    /// Does nothing unless the DaemonSet is pinned.
    pub fn set_pin(&mut self, node: &NodeName, pin: Pin) {
        if let Some(pins) = &mut self.pins {
            pins.0.insert(node.clone(), pin);
        }
    }

    /// Gives the node of `pod` the pin under which that pod runs. No delete call for the pod may be under way.
    pub fn pin_to_pod(&mut self, pod: &PodInfo) {
        let own_pin = self.pin_of(pod).filter(|pin| pin.revision == pod.revision).cloned();
        let previous = self.pin(&pod.node).map(|pin| pin.revision.clone()).filter(|pinned| *pinned != pod.revision);
        self.set_pin(&pod.node, own_pin.unwrap_or(Pin { previous, ..Pin::at(&pod.revision) }));
    }

    /// The revision for a new pod on `node`, when Kubernetes has made one of the revision `offered`.
    pub fn revision_for_new_pod<'a>(&'a self, node: &NodeName, offered: &'a Revision) -> &'a Revision {
        match self.pin(node) {
            Some(pin) => &pin.revision,
            None if self.history.failure(offered).is_some() => self.history.last_good().unwrap_or(offered),
            None => offered,
        }
    }

    /// The revision that the node of `pod` goes back to by default: the one that it ran before, unless that has failed,
    /// and otherwise the last good one that is older than the pod's.
    pub fn fallback_for<'a>(&'a self, pod: &PodInfo, history: &'a super::History) -> Option<&'a Revision> {
        let previous = self.pin_of(pod).and_then(|pin| pin.previous.as_ref());
        let usable = previous.filter(|previous| **previous != pod.revision && history.failure(previous).is_none());
        usable.or_else(|| history.last_good_before(history.get(&pod.revision)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pins_of_five_thousand_nodes_fit_into_a_config_map_and_are_read_back() {
        let pin = |index: usize| Pin { previous: Some("5d8f7c9b6d".into()), ..Pin::at(&["a", "b"][index % 2].into()) };
        let name = |index| NodeName::from(format!("{index:063}").as_str());
        let pins = Pins((0..5000).map(|index| (name(index), pin(index))).collect());

        let stored = json!(pins).to_string();
        assert!(stored.len() < 350_000, "{}", stored.len());
        assert_eq!(serde_json::from_str::<Pins>(&stored).unwrap(), pins);
    }

    #[test]
    fn stored_field_names_of_pins_and_history_survive_a_round_trip() {
        let pin = json!({"revision": "v1", "previous": "v0", "rolledBackFrom": "v2", "isRetry": true, "nodes": ["n0"]});
        let failure = json!({"at": "2026-01-05T12:00:00Z", "cause": "it crashed", "isConclusive": true});
        let record = json!({"number": 2, "verifiedNodes": 1, "isRestored": true, "failure": failure});
        let waves = json!({"revision": "", "marks": {}});
        let stored = json!({"turns": {}, "waves": waves, "history": {"v2": record}, "pins": [pin]});

        assert_eq!(json!(serde_json::from_value::<RolloutState>(stored.clone()).unwrap()), stored);
    }
}
