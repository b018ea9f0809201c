//! A Node, trimmed to what decisions need. Its own kubelet can write all of this but `uid`, `created` and `edge`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, ObjectReference};

use super::{NodeName, Uid};
use crate::keys;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub name: NodeName,
    pub uid: Uid,
    pub created: Timestamp,
    pub edge: bool,
    pub ready: bool,
    /// When `ready` took its value.
    pub since: Timestamp,
    pub labels: BTreeMap<String, String>,
    pub time_zone: Option<String>,
    /// The annotation that lists the DaemonSets suspended here.
    pub suspended: Option<String>,
    pub autonomy: Option<String>,
    pub autonomy_duration: Option<String>,
    pub provider_id: Option<String>,
    /// It has the shutdown taint.
    pub shut_down: bool,
    pub internal_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub kubelet_port: u16,
    /// Set while `kubelet_port` is a tunnel port.
    pub own_kubelet_port: Option<u16>,
}

impl NodeFacts {
    /// For an Event about this node.
    pub fn reference(&self) -> ObjectReference {
        let (name, uid) = (Some(self.name.to_string()), Some(self.uid.to_string()));
        ObjectReference { api_version: Some("v1".into()), kind: Some("Node".into()), name, uid, ..Default::default() }
    }
}

impl From<Node> for NodeFacts {
    fn from(node: Node) -> Self {
        let uid = Uid::of(&node.metadata);
        let (meta, status) = (node.metadata, node.status.unwrap_or_default());
        let spec = node.spec.unwrap_or_default();
        let labels = meta.labels.unwrap_or_default();
        let mut annotations = meta.annotations.unwrap_or_default();
        let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        let ips = |kind: &str| {
            let of_kind = status.addresses.iter().flatten().filter(|address| address.type_ == kind);
            of_kind.filter_map(|address| address.address.parse().ok()).collect()
        };
        let endpoint = status.daemon_endpoints.as_ref().and_then(|endpoints| endpoints.kubelet_endpoint.as_ref());
        let port = endpoint.and_then(|endpoint| u16::try_from(endpoint.port).ok()).filter(|port| *port != 0);
        Self {
            name: meta.name.as_deref().unwrap_or_default().into(),
            uid,
            created: meta.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            // Exactly as a label selector sees it, since selectors place the agents and the servers.
            edge: labels.get(keys::node::EDGE).is_some_and(|value| value == "true"),
            ready: ready.is_some_and(|condition| condition.status == "True"),
            since: ready.and_then(|c| c.last_transition_time.as_ref()).map(|time| time.0).unwrap_or_default(),
            labels,
            time_zone: annotations.remove(keys::node::TIME_ZONE),
            suspended: annotations.remove(keys::node::SUSPENDED),
            autonomy: annotations.remove(keys::node::AUTONOMY),
            autonomy_duration: annotations.remove(keys::node::AUTONOMY_DURATION),
            provider_id: spec.provider_id.filter(|id| !id.is_empty()),
            shut_down: spec.taints.iter().flatten().any(|taint| taint.key == keys::node::SHUTDOWN_TAINT),
            internal_ips: ips("InternalIP"),
            external_ips: ips("ExternalIP"),
            kubelet_port: port.unwrap_or(keys::KUBELET_PORT),
            own_kubelet_port: annotations.get(keys::node::KUBELET_PORT).and_then(|port| port.parse().ok()),
        }
    }
}
