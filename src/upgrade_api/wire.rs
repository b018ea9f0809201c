//! The messages about upgrades that a server and an agent exchange through the tunnel.
//!
//! They use three kinds of stream:
//!
//! - The control stream stays open for the whole session, and carries [`ToServer`] and [`ToAgent`].
//! - A server opens an approval stream before it replaces a pod. It sends one [`ApprovalRequest`], and the agent sends
//!   one [`ApprovalResponse`].
//! - A server may open a stream to verify the new pod, on which the agent sends one [`NewConnection`].
//!
//! An agent that was offline can be older than the servers. So, as in the tunnel's own protocol, fields and variants
//! may be added, but their serialized names must never change.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{PodUpgrade, UpgradeCommand};
use crate::k8s::StatusError;
use crate::k8s::site::Site;
use crate::k8s::site_slices::SliceSummaries;
use crate::net::counted::Traffic;
use crate::tunnel::transport::wire::CacheState;

/// The limit in bytes for a [`ToAgent`] message. It leaves room for the most pods that a node can have.
pub const MAX_POD_LIST_BYTES: u32 = 32 << 20;

/// Asks the agent whether this pod may be replaced now.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ApprovalRequest {
    pub namespace: String,
    pub name: String,
}

/// The agent's response to an [`ApprovalRequest`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ApprovalResponse {
    /// The pod may be deleted within `millis` milliseconds, which the server counts from before it sent the request.
    Yes { millis: u64 },
    /// The pod must not be replaced yet. The reason appears in the upgrade's status.
    No { reason: String },
}

/// Says that the agent has opened a new connection to a server. An agent that cannot rejects the stream.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewConnection {
    /// By the node's clock.
    pub started_at: jiff::Timestamp,
}

/// A message from an agent on the control stream.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ToServer {
    /// The first message. It has the digest of the agent's stored pod list, so that an unchanged list is not sent again
    /// over a metered link.
    #[serde(rename = "have")]
    PodListDigest {
        digest: String,
        /// The agent understands [`ToAgent::PodChanges`].
        #[serde(default, rename = "acceptsChanges")]
        accepts_changes: bool,
    },
    /// A command from the agent's local API. The server sends a [`ToAgent::Reply`] with the same `id`.
    #[serde(rename = "call")]
    Command {
        id: u64,
        #[serde(rename = "order")]
        command: UpgradeCommand,
    },
    /// When the node's oldest inhibit file was written, or `None` if there is none. It is sent whenever that changes.
    Inhibited { since: Option<jiff::Timestamp> },
    /// What cannot be written to the node's disk, or `None` if all writes work. It is sent whenever that changes.
    Disk { error: Option<String> },
    /// The state of the kubelet proxy's cache, or `None` if no kubelet proxy answers. It is sent whenever that changes.
    Cache { state: Option<CacheState> },
    /// Asks for [`ToAgent::Slices`].
    FollowSlices,
    /// It is sent when the stream opens, and then at growing intervals.
    Traffic(TrafficReport),
    /// A message from a newer version, which is ignored.
    #[serde(other)]
    Unknown,
}

/// The bytes on a node's link.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TrafficReport {
    pub tunnel: Traffic,
    /// `None` if no kubelet proxy counts.
    pub api: Option<Traffic>,
    /// What no earlier report to any server has included.
    pub new_tunnel_bytes: u64,
    pub new_api_bytes: u64,
}

/// A message from a server on the control stream.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ToAgent {
    /// The node's complete pod list, which replaces the agent's copy. Each item is a v1 Pod.
    Pods { digest: String, pods: Vec<Value> },
    /// The same in [short form](super::pod_changes). `base` is the digest of the list that it refers to.
    PodChanges { base: String, digest: String, changes: String },
    /// The node's site. It is sent when the stream opens, and whenever it changes.
    Site { site: Site },
    /// The summaries that have changed. The first such message of a stream has all of them.
    Slices { changes: SliceSummaries },
    /// The node's heartbeat interval has changed. It is `None` when the stream opens.
    HeartbeatInterval { seconds: Option<u16> },
    /// The result of the command with this `id`.
    Reply { id: u64, result: Result<Box<PodUpgrade>, StatusError> },
    /// A message from a newer version, which is ignored.
    #[serde(other)]
    Unknown,
}
