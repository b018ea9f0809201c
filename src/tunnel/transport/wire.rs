//! The messages of the tunnel, and the paths that say what a stream is for.
//!
//! Each message is JSON, preceded by its length as a big-endian 32-bit integer.
//!
//! An older agent must work with a newer server. You may add optional fields and variants, but never change an existing
//! one or make one required.

use std::io;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::k8s::NodeName;
use crate::net::counted::Traffic;

/// The protocol version of this build. A server accepts this version and all earlier ones.
pub const PROTOCOL: u32 = 1;
/// The size limit of a message, in bytes. Only the lists of pods and of sessions have higher limits.
pub const MAX_MESSAGE_SIZE: u32 = 32 << 10;
const LENGTH_PREFIX_SIZE: usize = size_of::<u32>();

/// The HTTP/2 request paths that select what a stream is for.
pub mod path {
    /// Asks an agent for approval to replace a pod now.
    pub const APPROVAL: &str = "/consent";
    /// An agent's control stream. The server sends the node's pods, and the agent sends the on-site operator's
    /// requests.
    pub const CONTROL: &str = "/control";
    /// Asks an agent for a connection to a port of its node. A port number or [`KUBELET`] follows.
    pub const DIAL: &str = "/dial/";
    /// Stands for the kubelet's port after [`DIAL`].
    pub const KUBELET: &str = "kubelet";
    /// Asks an agent to reconnect, and to keep this connection only for the streams that are already open.
    pub const MOVE: &str = "/move";
    /// Asks an agent to show that it can open a new connection to a server.
    pub const NEW_CONNECTION: &str = "/new-connection";
    /// Asks a replica for a [`super::SessionDetail`] of each of its sessions.
    pub const DETAILS: &str = "/details";
    /// Asks a replica for its current sessions and then for each change, as [`super::SessionEvent`]s.
    pub const SESSIONS: &str = "/sessions";
    /// Asks a replica to forward the stream to one of its agents. The node's name and the path to open there follow.
    pub const FORWARD: &str = "/nodes/";
}

/// The client's first message. It does not name a node, because the server takes that from the credential.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    /// The client's [`PROTOCOL`].
    pub protocol: u32,
    /// The client's version of Holdfast.
    pub version: String,
    /// Set by replicas and gateways, and not by agents.
    pub replica: bool,
    /// A ServiceAccount token. Without one, the TLS client certificate is the credential.
    pub token: Option<String>,
    /// Asks only for the server's time, which needs no credential.
    pub probe: bool,
}

/// The server's answer to a [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Greeting {
    /// The client is authenticated as `name`, which for an agent is its node's name. HTTP/2 follows.
    Welcome { name: String },
    /// The answer to a probe.
    Time { now: Timestamp },
    /// The client is rejected, and the server closes the connection.
    #[serde(rename = "refused")]
    Rejected { reason: String },
}

/// A message on a [`path::SESSIONS`] stream.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum SessionEvent {
    /// The node's session on this replica started at `since`, or has ended if that is `None`.
    Session { node: NodeName, since: Option<Timestamp> },
    /// The replica is shutting down, and accepts no more agents.
    Draining,
    /// An event from a newer version, which is ignored.
    #[serde(other)]
    Unknown,
}

/// One session, as the replica that holds it reports it on a [`path::DETAILS`] stream.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SessionDetail {
    pub node: NodeName,
    /// The replica that holds the session.
    pub replica: String,
    /// When the session started.
    pub since: Timestamp,
    /// The version that the agent reported.
    pub version: String,
    /// The round-trip time of the last ping.
    pub round_trip_micros: Option<u64>,
    /// When the node's oldest inhibit file was written, if it has any.
    pub inhibited_since: Option<Timestamp>,
    /// What the agent reports that it cannot write to the node's disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_error: Option<String>,
    /// What the agent reports about the node's kubelet proxy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheState>,
    /// What the agent last reported about the bytes of the tunnel, and of the kubelet proxy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel_traffic: Option<Traffic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_traffic: Option<Traffic>,
}

/// What decides whether a node's kubelet proxy is ready for an outage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CacheState {
    /// What would be missing after an offline reboot, or `None` if the cache is complete.
    pub missing: Option<String>,
    /// When the kubelet's client certificate expires.
    pub certificate_expires: Option<Timestamp>,
    /// The proxy sends every heartbeat, because the node was marked as not ready with its heartbeat interval.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub heartbeat_interval_too_long: bool,
}

/// Writes one message and flushes it.
pub async fn send(io: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let mut frame = vec![0; LENGTH_PREFIX_SIZE];
    serde_json::to_writer(&mut frame, message)?;
    let length = u32::try_from(frame.len() - LENGTH_PREFIX_SIZE).map_err(io::Error::other)?;
    frame[..LENGTH_PREFIX_SIZE].copy_from_slice(&length.to_be_bytes());

    io.write_all(&frame).await?;
    io.flush().await
}

/// Reads one message of at most `limit` bytes, and nothing beyond it.
///
/// This is not cancel safe: if the future is dropped, part of a message may be lost.
pub async fn receive<T: DeserializeOwned>(io: &mut (impl AsyncRead + Unpin), limit: u32) -> io::Result<T> {
    let length = io.read_u32().await?;
    if length > limit {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a message is longer than {limit} bytes")));
    }

    let mut frame = vec![0; length as usize];
    io.read_exact(&mut frame).await?;
    Ok(serde_json::from_slice(&frame)?)
}
