//! What server and agent say about upgrades. As in the tunnel itself, fields and variants may only be added.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Order, PodUpgrade};
use crate::cluster::Refusal;

/// Room for the most pods that a node can have.
pub const MAX_POD_LIST: u32 = 32 << 20;

/// The server's message on a consent stream.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Answer {
    /// Good for `millis`, counted from before the question was sent.
    Yes {
        millis: u64,
    },
    No {
        reason: String,
    },
}

/// On the control stream.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ToServer {
    /// The first message: the digest of the list that the agent has, to spare a metered link.
    Have {
        digest: String,
    },
    Call {
        id: u64,
        order: Order,
    },
    /// When the oldest inhibit file was written. It is sent when it changes.
    Inhibited {
        since: Option<jiff::Timestamp>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum ToAgent {
    /// Each is a v1 Pod.
    Pods {
        digest: String,
        pods: Vec<Value>,
    },
    Reply {
        id: u64,
        result: Result<Box<PodUpgrade>, Refusal>,
    },
    #[serde(other)]
    Unknown,
}
