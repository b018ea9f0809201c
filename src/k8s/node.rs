//! The parts of a Node that Holdfast reads.
//!
//! The informer cache keeps a [`NodeInfo`] in place of each Node, which saves memory and makes heartbeats compare as
//! unchanged. A node's own kubelet can write most of the fields, and before Kubernetes 1.30 all but `uid` and
//! `created`, so they are untrusted input.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeStatus, ObjectReference, Taint};

use super::{NodeName, NodeRole, Uid};
use crate::keys;

/// A trimmed Node. Annotations are kept unparsed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeInfo {
    pub name: NodeName,
    pub uid: Uid,
    pub created: Timestamp,
    pub role: NodeRole,
    /// Whether the `Ready` condition is `True`.
    pub ready: bool,
    /// When the `Ready` condition last changed.
    pub ready_changed_at: Timestamp,
    pub labels: BTreeMap<String, String>,
    /// The annotation [`keys::node::TIME_ZONE`].
    pub time_zone: Option<String>,
    /// The annotation [`keys::node::SUSPENDED`], which lists the DaemonSets whose upgrades are suspended on this node.
    pub suspended: Option<String>,
    /// The annotation [`keys::node::AUTONOMY`].
    pub autonomy: Option<String>,
    /// The annotation [`keys::node::AUTONOMY_DURATION`].
    pub autonomy_duration: Option<String>,
    /// `spec.providerID`, unless it is empty.
    pub provider_id: Option<String>,
    pub taints: Vec<Taint>,
    pub internal_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    /// The kubelet port in the Node's status. Under the kubelet port override it is a tunnel port.
    pub kubelet_port: u16,
    /// The port that the kubelet really listens on. It is set only while `kubelet_port` is overridden.
    pub original_kubelet_port: Option<u16>,
}

impl NodeInfo {
    pub fn has_shutdown_taint(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == keys::node::SHUTDOWN_TAINT)
    }

    /// A reference to this node, for an Event.
    pub fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(self.name.to_string()),
            uid: Some(self.uid.to_string()),
            ..Default::default()
        }
    }
}

impl From<Node> for NodeInfo {
    fn from(node: Node) -> Self {
        let uid = Uid::of(&node.metadata);
        let metadata = node.metadata;
        let labels = metadata.labels.unwrap_or_default();
        let mut annotations = metadata.annotations.unwrap_or_default();
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();

        let ready_condition = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        let ready_transition = ready_condition.and_then(|condition| condition.last_transition_time.as_ref());

        Self {
            name: metadata.name.as_deref().unwrap_or_default().into(),
            uid,
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            role: NodeRole::from_labels(&labels),
            ready: ready_condition.is_some_and(|condition| condition.status == "True"),
            ready_changed_at: ready_transition.map(|time| time.0).unwrap_or_default(),
            labels,
            time_zone: annotations.remove(keys::node::TIME_ZONE),
            suspended: annotations.remove(keys::node::SUSPENDED),
            autonomy: annotations.remove(keys::node::AUTONOMY),
            autonomy_duration: annotations.remove(keys::node::AUTONOMY_DURATION),
            provider_id: spec.provider_id.filter(|id| !id.is_empty()),
            taints: spec.taints.unwrap_or_default(),
            internal_ips: addresses_of_type(&status, "InternalIP"),
            external_ips: addresses_of_type(&status, "ExternalIP"),
            kubelet_port: reported_kubelet_port(&status).unwrap_or(keys::KUBELET_PORT),
            original_kubelet_port: annotations.get(keys::node::KUBELET_PORT).and_then(|port| port.parse().ok()),
        }
    }
}

/// The node's addresses of one type. Any that is not an IP address is skipped.
fn addresses_of_type(status: &NodeStatus, address_type: &str) -> Vec<IpAddr> {
    let matching = status.addresses.iter().flatten().filter(|address| address.type_ == address_type);
    matching.filter_map(|address| address.address.parse().ok()).collect()
}

fn reported_kubelet_port(status: &NodeStatus) -> Option<u16> {
    let endpoint = status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?;
    u16::try_from(endpoint.port).ok().filter(|port| *port != 0)
}
