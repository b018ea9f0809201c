//! What is said in the tunnel. Every message is JSON behind a 32-bit length.
//!
//! An older agent must work with a newer server: add fields and variants, and never change or require one.

use std::io;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::cluster::NodeName;

pub const PROTOCOL: u32 = 1;
/// For every message but a node's list of pods.
pub const SMALL: u32 = 32 << 10;

/// What a stream is for.
pub mod path {
    /// To an agent: may this pod be replaced now?
    pub const CONSENT: &str = "/consent";
    /// To an agent: its node's pods one way, its owner's calls the other.
    pub const CONTROL: &str = "/control";
    /// To an agent, followed by a port's number or [`KUBELET`]: a connection to that port of its node.
    pub const DIAL: &str = "/dial/";
    pub const KUBELET: &str = "kubelet";
    /// To an agent: dial again, and use this connection only for the streams that it has.
    pub const MOVE: &str = "/move";
    /// To a replica: a [`super::Detail`] for each of its sessions.
    pub const DETAILS: &str = "/details";
    /// To a replica: its table of sessions, and then each change.
    pub const SESSIONS: &str = "/sessions";
    /// To a replica, followed by a node's name and the path to open there.
    pub const FORWARD: &str = "/nodes/";
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub protocol: u32,
    pub version: String,
    /// Set by a replica and by a gateway. An agent's node comes from its credential.
    pub replica: bool,
    pub token: Option<String>,
    /// Asks only for the time, and needs no credential.
    pub probe: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Greeting {
    /// `name` is whom the server takes the caller for.
    Welcome {
        name: String,
    },
    Time {
        now: Timestamp,
    },
    Refused {
        reason: String,
    },
}

/// On the stream of a replica's table.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum News {
    /// `since` is `None` once the session has ended.
    Session { node: NodeName, since: Option<Timestamp> },
    /// It takes no more agents.
    Draining,
    #[serde(other)]
    Unknown,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Detail {
    pub node: NodeName,
    pub replica: String,
    pub since: Timestamp,
    pub version: String,
    pub round_trip_micros: Option<u64>,
    pub inhibited_since: Option<Timestamp>,
}

pub async fn send(io: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    io.write_all(&frame).await?;
    io.flush().await
}

/// Reads no byte beyond the message. Not safe to cancel and call again.
pub async fn receive<T: DeserializeOwned>(io: &mut (impl AsyncRead + Unpin), limit: u32) -> io::Result<T> {
    let length = io.read_u32().await?;
    if length > limit {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a message is longer than {limit} bytes")));
    }
    let mut frame = vec![0; length as usize];
    io.read_exact(&mut frame).await?;
    Ok(serde_json::from_slice(&frame)?)
}
