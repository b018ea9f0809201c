//! `Session`, the API's view of a node's place in the tunnel. The doc comments here are what `kubectl explain` shows.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Client;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Hub, peers};
use crate::cluster::{Cache, NodeName};
use crate::keys;

/// Session shows whether an edge node's agent is connected. It is named as the node.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Session {
    /// Always holdfast.dev/v1.
    pub api_version: String,
    /// Always Session.
    pub kind: String,
    /// The node's name.
    pub metadata: ObjectMeta,
    /// How the connection stands.
    pub status: SessionStatus,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SessionStatus {
    /// Whether the agent is connected to some replica.
    pub connected: bool,
    /// Since when it has been connected, or since when at least it has not.
    pub since: Option<Time>,
    /// The replica that holds the connection.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub replica: String,
    /// The time that the last ping took to the agent and back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_micros: Option<i64>,
    /// The agent's version, as it states it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub agent_version: String,
    /// When the node's oldest inhibit file was written, by its own clock. Unset while it has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inhibited_since: Option<Time>,
}

impl Session {
    pub const COLUMNS: [&str; 6] = ["Name", "Connected", "Replica", "Since", "Round Trip", "Agent"];

    /// One for each edge node, and for each other node that has an agent, by name.
    pub async fn all(hub: &Hub, cache: &Cache) -> Vec<Self> {
        let session = |node: &NodeName, status| Self {
            api_version: keys::GROUP_VERSION.into(),
            kind: "Session".into(),
            metadata: ObjectMeta { name: Some(node.to_string()), ..Default::default() },
            status,
        };
        let details = peers::all_details(hub).await;
        let away =
            cache.nodes().into_iter().filter(|node| node.edge && !details.contains_key(&node.name)).map(|node| {
                let since = hub.absent_since(&node.name, (!node.ready).then_some(node.since));
                session(
                    &node.name,
                    SessionStatus { connected: since.is_none(), since: since.map(Time), ..Default::default() },
                )
            });
        let mut all: Vec<_> = away.collect();
        all.extend(details.into_values().map(|detail| {
            let (since, round_trip_micros) =
                (Some(Time(detail.since)), detail.round_trip_micros.map(|time| time as i64));
            session(
                &detail.node,
                SessionStatus {
                    connected: true,
                    since,
                    replica: detail.replica,
                    round_trip_micros,
                    agent_version: detail.version,
                    inhibited_since: detail.inhibited_since.map(Time),
                },
            )
        }));
        all.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        all
    }

    /// The `SessionList`, as a client of the API gets it.
    pub async fn fetch(client: &Client) -> kube::Result<Value> {
        let request = http::Request::get(format!("/apis/{}/sessions", keys::GROUP_VERSION)).body(Vec::new());
        client.request(request.map_err(kube::Error::HttpError)?).await
    }

    pub fn cells(&self) -> [String; 6] {
        let status = &self.status;
        let cells = [
            self.metadata.name.clone().unwrap_or_default(),
            if status.connected { "yes" } else { "no" }.into(),
            status.replica.clone(),
            status.since.as_ref().map(|since| format!("{:.0}", since.0)).unwrap_or_default(),
            status.round_trip_micros.map(|micros| format!("{:.1}ms", micros as f64 / 1e3)).unwrap_or_default(),
            status.agent_version.clone(),
        ];
        cells.map(|cell| if cell.is_empty() { "-".into() } else { cell })
    }
}
