//! The reasons that the router can fail to reach a target.
//!
//! The message goes into the status line of the `CONNECT` response, so it is what the user of kubectl sees. Each
//! variant also selects a metric label.

use std::time::Duration;

use jiff::Timestamp;

use super::router::{MAX_CONNECTIONS, MAX_PENDING_DIALS};
use crate::k8s::NodeName;
use crate::net::Address;

/// How many nodes the error for an ambiguous address lists.
const MAX_LISTED_NODES: usize = 3;

/// Why a target could not be reached.
#[derive(Debug, thiserror::Error)]
pub(super) enum DialError {
    #[error("Holdfast's limit of {MAX_CONNECTIONS} connections is reached")]
    TooManyConnections,
    #[error("Holdfast's limit of {MAX_PENDING_DIALS} pending dials is reached")]
    TooManyPendingDials,
    #[error("{target} did not answer within {limit:?}")]
    Timeout { target: Address, limit: Duration },
    #[error("{target}: {cause:#}")]
    DirectDialFailed { target: Address, cause: anyhow::Error },
    #[error("{target} is not an edge node")]
    NotAnEdgeNode { target: Address },
    #[error(
        "{host} is ambiguous: {} edge nodes have it ({}); \
         set kube-apiserver's --kubelet-preferred-address-types=Hostname",
        .nodes.len(),
        list_first_nodes(.nodes)
    )]
    Ambiguous { host: String, nodes: Vec<NodeName> },
    /// The agent is connected, but no stream to the target could be opened.
    #[error("node {node}: {cause:#}")]
    StreamFailed { node: NodeName, cause: anyhow::Error },
    #[error("node {node} is offline: its agent has not been connected since {since:.0}")]
    NodeOffline { node: NodeName, since: Timestamp },
    #[error("node {node} is unreachable: the gateway is connected to no Holdfast server")]
    NoServer { node: NodeName },
}

impl DialError {
    /// Whether the dial would work if the node's agent were connected.
    pub(super) fn lacks_session(&self) -> bool {
        matches!(self, Self::NodeOffline { .. } | Self::NoServer { .. })
    }

    /// The `result` label of `holdfast_tunnel_dials_total`.
    pub(super) fn result_label(&self) -> &'static str {
        match self {
            Self::TooManyConnections | Self::TooManyPendingDials => "limit",
            Self::Timeout { .. } => "timeout",
            Self::DirectDialFailed { .. } | Self::NotAnEdgeNode { .. } => "failed",
            Self::Ambiguous { .. } => "ambiguous",
            Self::StreamFailed { .. } => "refused",
            Self::NodeOffline { .. } | Self::NoServer { .. } => "offline",
        }
    }
}

fn list_first_nodes(nodes: &[NodeName]) -> String {
    let names: Vec<_> = nodes.iter().take(MAX_LISTED_NODES).map(|node| node.as_str()).collect();
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn dial_error_names_the_target_and_the_cause() {
        let nodes = ["a", "b", "c", "d"].map(NodeName::from).to_vec();
        assert_eq!(
            DialError::Ambiguous { host: "10.0.0.1".into(), nodes }.to_string(),
            "10.0.0.1 is ambiguous: 4 edge nodes have it (a, b, c); \
             set kube-apiserver's --kubelet-preferred-address-types=Hostname"
        );
        assert_eq!(
            DialError::NodeOffline { node: "a".into(), since: Timestamp::constant(60, 500) }.to_string(),
            "node a is offline: its agent has not been connected since 1970-01-01T00:01:00Z"
        );
        let cause = anyhow!("inner").context("outer");
        assert_eq!(DialError::StreamFailed { node: "a".into(), cause }.to_string(), "node a: outer: inner");
    }
}
