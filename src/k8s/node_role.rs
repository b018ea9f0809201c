//! The one definition of "edge node", "cloud node" and "unclassified node".
//!
//! A kubelet whose Node was deleted registers again without labels, so the lack of the edge label does not prove that a
//! node is in the cloud. Once any node has Holdfast's cloud label, a node with no label for its role is therefore
//! *unclassified*. It is reached and upgraded like a cloud node, but is not trusted like one.
//!
//! Roles are read from a Node's labels. A label counts only if its value is exactly `true`, which is how the label
//! selectors that place the agents and the servers see it.

use std::collections::BTreeMap;

use crate::keys;

/// Whether a node is behind NAT, and so is reached through its agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NodeRole {
    /// It has the edge label. It runs an agent, and may be offline for a long time.
    Edge,
    /// Any other node, including an unclassified one. The control plane reaches it directly.
    #[default]
    Cloud,
}

impl NodeRole {
    pub fn from_labels(labels: &BTreeMap<String, String>) -> Self {
        if is_true(labels, keys::node::EDGE) { Self::Edge } else { Self::Cloud }
    }

    pub fn is_edge(self) -> bool {
        self == Self::Edge
    }

    pub fn is_cloud(self) -> bool {
        self == Self::Cloud
    }

    /// Whether the node has the label that `convert` puts on the cloud nodes that it was given. No kubelet can set
    /// that label, so the servers are confined to such nodes where there are any.
    pub fn has_cloud_label(labels: &BTreeMap<String, String>) -> bool {
        is_true(labels, keys::node::CLOUD)
    }

    /// Whether the node has no label that says which role it has. It is unclassified if, in addition, any node of the
    /// cluster [has the cloud label](Self::has_cloud_label).
    pub fn is_unlabeled(labels: &BTreeMap<String, String>) -> bool {
        let is_control_plane = labels.contains_key(keys::node::CONTROL_PLANE);
        !is_true(labels, keys::node::EDGE) && !Self::has_cloud_label(labels) && !is_control_plane
    }
}

fn is_true(labels: &BTreeMap<String, String>, key: &str) -> bool {
    labels.get(key).is_some_and(|value| value == "true")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_counts_only_as_a_selector_would_count_it() {
        for (value, counts) in [("true", true), ("True", false), ("false", false), ("", false)] {
            let labels = |key: &str| BTreeMap::from([(key.to_owned(), value.to_owned())]);
            assert_eq!(NodeRole::from_labels(&labels(keys::node::EDGE)).is_edge(), counts, "{value:?}");
            assert_eq!(NodeRole::has_cloud_label(&labels(keys::node::CLOUD)), counts, "{value:?}");
            assert_eq!(NodeRole::is_unlabeled(&labels(keys::node::CLOUD)), !counts, "{value:?}");
            assert!(!NodeRole::is_unlabeled(&labels(keys::node::CONTROL_PLANE)));
        }
        assert_eq!(NodeRole::from_labels(&BTreeMap::new()), NodeRole::Cloud);
    }
}
