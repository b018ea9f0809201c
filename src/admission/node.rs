//! Holds a recorded tunnel port against the kubelet, which would put its own back at every status update.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Metadata, Operation, Request, Verdict};
use crate::keys::{TUNNEL_PORTS, node};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Node {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    daemon_endpoints: Value,
}

impl Node {
    fn port(&self) -> Option<u16> {
        self.status.daemon_endpoints["kubeletEndpoint"]["Port"].as_u64()?.try_into().ok()
    }
}

pub(super) fn review(request: &Request<Node>) -> Verdict {
    let (Some(old), Some(new)) = (&request.old_object, &request.object) else { return Verdict::default() };
    let is_edge =
        new.metadata.labels.as_ref().and_then(|labels| labels.get(node::EDGE)).is_some_and(|edge| edge == "true");
    // The annotation goes in the same write that gives the kubelet's port back.
    let is_recorded =
        new.metadata.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(node::KUBELET_PORT));
    let is_tunnel_port = |port: &u16| TUNNEL_PORTS.contains(port);
    let kept = old
        .port()
        .filter(|port| is_edge && is_recorded && is_tunnel_port(port) && new.port().filter(is_tunnel_port).is_none());
    let patch =
        kept.map(|port| Operation::add("/status/daemonEndpoints".into(), json!({"kubeletEndpoint": {"Port": port}})));
    Verdict { patch: patch.into_iter().collect(), ..Default::default() }
}
