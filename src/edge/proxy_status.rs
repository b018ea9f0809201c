//! What the kubelet proxy serves at `/status` on loopback. The agent, node setup and `holdfast local` read it.
//!
//! The reader can be another version of Holdfast than the proxy, so fields may be added but never changed. Any process
//! on the node can read it, so it names no pod.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::KUBELET_PROXY_METRICS_PORT;
use super::pod_state::PodStates;
use crate::k8s::{NodeName, Uid};
use crate::net::counted::Traffic;
use crate::net::loopback;
use crate::tunnel::transport::wire::CacheState;

pub const PATH: &str = "/status";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ProxyStatus {
    pub node: NodeName,
    /// `None` while the kubelet bypasses the proxy.
    pub pods: Option<PodStates>,
    /// `None` while kube-apiserver is reachable.
    pub outage: Option<Outage>,
    pub site: String,
    pub neighbours: Vec<NeighbourStatus>,
    pub cache: CacheState,
    /// `None` for a proxy of a release that does not count its bytes.
    pub traffic: Option<Traffic>,
    /// Why pods cannot read the API through the proxy, if they cannot.
    pub pod_api_error: Option<String>,
    /// The pods that should read the API through the proxy.
    pub api_clients: Vec<ApiClient>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    /// By the node's clock.
    pub since: Timestamp,
    pub cause: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NeighbourStatus {
    pub name: NodeName,
    pub address: Option<IpAddr>,
    pub contact: Contact,
}

/// How much a node hears from a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Contact {
    /// It reports the state of its pods.
    Reporting,
    /// The machine answers, but has no kubelet proxy that reports.
    NotReporting,
    #[serde(other)]
    Silent,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ApiClient {
    pub uid: Uid,
    /// Whether node setup should restart its containers if they still call kube-apiserver themselves.
    pub may_restart: bool,
    pub is_kube_proxy: bool,
    /// Whether it has called this process with a valid token.
    pub has_called: bool,
}

impl ProxyStatus {
    /// Fails if no kubelet proxy runs, or one of a release that has no status.
    pub async fn fetch() -> anyhow::Result<Self> {
        Ok(serde_json::from_str(&loopback::get(KUBELET_PROXY_METRICS_PORT, PATH).await?)?)
    }
}
