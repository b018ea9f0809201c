//! The `Session` resource of the aggregated API, which shows each node's tunnel connection.
//!
//! Sessions are not stored. Each request builds them from what the replicas report at that moment. The doc comments on
//! the two structs become the OpenAPI descriptions, which `kubectl explain` shows.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Client;
use kube::api::ListParams;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{SessionRegistry, peers};
use crate::k8s::{InformerCache, NodeInfo, NodeName};
use crate::net::counted::Traffic;
use crate::tunnel::transport::wire::SessionDetail;
use crate::{keys, parse};

/// Session shows whether an edge node's agent is connected. It has the same name as the node.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Session {
    /// Always holdfast.dev/v1.
    pub api_version: String,
    /// Always Session.
    pub kind: String,
    /// The node's name.
    pub metadata: ObjectMeta,
    /// The state of the connection.
    pub status: SessionStatus,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SessionStatus {
    /// Whether the agent is connected to some replica.
    pub connected: bool,
    /// When the agent connected. If it is not connected, it has been disconnected since this time or earlier.
    pub since: Option<Time>,
    /// The replica that holds the connection.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub replica: String,
    /// The round-trip time of the last ping to the agent, in microseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_micros: Option<i64>,
    /// The version that the agent reports.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub agent_version: String,
    /// When the node's oldest inhibit file was written, by the node's clock. Unset if there is no such file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inhibited_since: Option<Time>,
    /// What the agent or the kubelet proxy is failing to write to the node's disk. Unset if their writes work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_error: Option<String>,
    /// The node's site, from its label holdfast.dev/site.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub site: String,
    /// Whether the kubelet proxy has stored all that an offline reboot needs. Unset if no kubelet proxy reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_complete: Option<bool>,
    /// Why the cache is not complete.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_missing: Option<String>,
    /// When the kubelet's client certificate expires, as the kubelet proxy reports it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubelet_certificate_expires_at: Option<Time>,
    /// True if the node was marked as not ready with its label holdfast.dev/heartbeat-interval, which the kubelet proxy
    /// has ignored since.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub heartbeat_interval_too_long: bool,
    /// The bytes of the tunnel since the agent started. The agent reports them at least every ten minutes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel_traffic: Option<Traffic>,
    /// The bytes between the kubelet proxy and kube-apiserver since the proxy started, from the same report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_traffic: Option<Traffic>,
}

impl Session {
    /// The headings for [`Session::cells`].
    pub const COLUMNS: [&str; 8] = ["Name", "Connected", "Replica", "Since", "Round Trip", "Agent", "Site", "Cache"];
    /// The headings for [`Session::wide_cells`].
    pub const WIDE_COLUMNS: [&str; 2] = ["Tunnel Traffic", "API Traffic"];

    /// Lists a Session for each edge node, and for any other node that has a connected agent, sorted by name.
    pub async fn all(registry: &SessionRegistry, cache: &InformerCache) -> Vec<Self> {
        let details = peers::all_details(registry).await;

        let mut sessions = Vec::new();
        for node in cache.nodes() {
            if node.role.is_edge() && !details.contains_key(&node.name) {
                sessions.push(Self::without_details(registry, &node));
            }
        }
        sessions.extend(details.into_values().map(Self::from_detail));
        for session in &mut sessions {
            let node = cache.node(&session.metadata.name.as_deref().unwrap_or_default().into());
            session.status.site = node.and_then(|node| node.site()).unwrap_or_default();
        }

        sessions.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        sessions
    }

    /// Fetches the `SessionList` from the aggregated API.
    pub async fn fetch(client: &Client, params: &ListParams) -> kube::Result<Value> {
        let request = kube::core::Request::new(format!("/apis/{}/sessions", keys::GROUP_VERSION)).list(params);
        client.request(request.map_err(kube::Error::BuildRequest)?).await
    }

    /// Formats the session as a table row, with a dash for each missing value.
    pub fn cells(&self) -> [String; 8] {
        let status = &self.status;
        let name = self.metadata.name.clone().unwrap_or_default();
        let connected = if status.connected { "yes" } else { "no" };
        let since = status.since.as_ref().map(|since| format!("{:.0}", since.0)).unwrap_or_default();
        let round_trip =
            status.round_trip_micros.map(|micros| format!("{:.1}ms", micros as f64 / 1e3)).unwrap_or_default();

        let cache = status.cache_complete.map_or("", |is_complete| if is_complete { "complete" } else { "incomplete" });

        let cells =
            [&name, connected, &status.replica, &since, &round_trip, &status.agent_version, &status.site, cache];
        cells.map(|cell| if cell.is_empty() { "-" } else { cell }.to_owned())
    }

    /// The cells that `-o wide` adds.
    pub fn wide_cells(&self) -> [String; 2] {
        [self.status.tunnel_traffic, self.status.api_traffic]
            .map(|traffic| traffic.map_or("-".into(), describe_traffic))
    }

    fn new(node: &NodeName, status: SessionStatus) -> Self {
        Self {
            api_version: keys::GROUP_VERSION.into(),
            kind: "Session".into(),
            metadata: ObjectMeta { name: Some(node.to_string()), ..Default::default() },
            status,
        }
    }

    fn from_detail(detail: SessionDetail) -> Self {
        let status = SessionStatus {
            connected: true,
            since: Some(Time(detail.since)),
            replica: detail.replica,
            round_trip_micros: detail.round_trip_micros.map(|micros| micros as i64),
            agent_version: detail.version,
            inhibited_since: detail.inhibited_since.map(Time),
            disk_error: detail.disk_error,
            site: String::new(),
            cache_complete: detail.cache.as_ref().map(|cache| cache.missing.is_none()),
            kubelet_certificate_expires_at: detail.cache.as_ref().and_then(|cache| cache.certificate_expires).map(Time),
            heartbeat_interval_too_long: detail.cache.as_ref().is_some_and(|cache| cache.heartbeat_interval_too_long),
            tunnel_traffic: detail.tunnel_traffic,
            api_traffic: detail.api_traffic,
            cache_missing: detail.cache.and_then(|cache| cache.missing),
        };
        Self::new(&detail.node, status)
    }

    /// For a node that no replica reported. Its agent may still be connected, to a replica that did not answer in time.
    fn without_details(registry: &SessionRegistry, node: &NodeInfo) -> Self {
        let not_ready_since = (!node.ready).then_some(node.ready_changed_at);
        let absent_since = registry.absent_since(&node.name, not_ready_since);
        let status =
            SessionStatus { connected: absent_since.is_none(), since: absent_since.map(Time), ..Default::default() };
        Self::new(&node.name, status)
    }
}

/// For example, `12.4MB/36h`.
fn describe_traffic(traffic: Traffic) -> String {
    let bytes = traffic.total_bytes() as f64;
    let (unit, size) = [("GB", 1e9), ("MB", 1e6)].into_iter().find(|(_, size)| bytes >= *size).unwrap_or(("kB", 1e3));
    format!("{:.1}{unit}/{}", bytes / size, parse::format_age(traffic.seconds))
}
