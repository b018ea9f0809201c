//! The cluster state that several checks need, read once before they run.

use std::collections::BTreeMap;

use anyhow::anyhow;
use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, PodSpec};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::node_health;
use crate::admin::convert::record::Record;
use crate::edge::node_setup::CacheSetup;
use crate::k8s::{NodeInfo, describe_any, describe_error};
use crate::keys::{self, entry, label, object};
use crate::tunnel::registry::Session;

pub struct Snapshot {
    pub client: Client,
    pub nodes: Vec<NodeInfo>,
    /// The nodes on which `convert` has installed the kubelet proxy, with its settings.
    pub with_offline_reboot: BTreeMap<String, CacheSetup>,
    /// The pods in Holdfast's namespace.
    pub pods: Vec<Pod>,
    /// `None` if the server runs outside the cluster.
    pub server_deployment: Option<Deployment>,
    /// The data of the settings ConfigMap, or `None` if it is missing.
    pub settings: Option<BTreeMap<String, String>>,
    /// The data of the ConfigMap that tells agents how to connect.
    connection: BTreeMap<String, String>,
    /// The agents' sessions, or the reason why the aggregated API did not return them.
    sessions: Result<Vec<Session>, String>,
    wrong_clocks: Result<BTreeMap<String, SignedDuration>, String>,
}

impl Snapshot {
    pub async fn read(client: &Client) -> anyhow::Result<Self> {
        let config_maps = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE);
        let settings = config_maps.get_opt(object::SETTINGS).await?;
        let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?;
        let pods = Api::<Pod>::namespaced(client.clone(), keys::NAMESPACE).list(&ListParams::default()).await?;
        let server_deployment = Api::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::SERVER).await?;
        let connection = config_maps.get_opt(object::CONNECTION).await?;
        let sessions = fetch_sessions(client).await.map_err(describe_any);

        let cache_of =
            |node: &Node| Some((node.name_any(), Record::of(node).filter(|record| record.cache_ready)?.cache?));

        Ok(Self {
            with_offline_reboot: nodes.iter().filter_map(cache_of).collect(),
            client: client.clone(),
            nodes: nodes.into_iter().map(NodeInfo::from).collect(),
            pods: pods.items,
            server_deployment,
            settings: settings.map(|config_map| config_map.data.unwrap_or_default()),
            connection: connection.and_then(|config_map| config_map.data).unwrap_or_default(),
            sessions,
            wrong_clocks: node_health::wrong_clocks(client).await.map_err(describe_error),
        })
    }

    pub fn pods_of(&self, component: &str) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(move |pod| pod.labels().get(label::COMPONENT).is_some_and(|value| value == component))
    }

    pub fn server_pod_template(&self) -> Option<&PodSpec> {
        self.server_deployment.as_ref()?.spec.as_ref()?.template.spec.as_ref()
    }

    /// The CA bundle that the leader has published, as PEM.
    pub fn ca_bundle(&self) -> Option<&str> {
        self.connection.get(entry::CA).map(String::as_str)
    }

    /// The comma-separated addresses that agents connect to. Empty if none has been published.
    pub fn tunnel_addresses(&self) -> &str {
        self.connection.get(entry::TUNNEL_ADDRESS).map_or("", String::as_str)
    }

    /// The error omits the cause, because the `api` check reports it once for all checks.
    pub fn sessions(&self) -> anyhow::Result<&[Session]> {
        self.sessions.as_deref().map_err(|_| anyhow!("the servers do not answer"))
    }

    /// How far each wrong clock is ahead, by the name of its node.
    pub fn wrong_clocks(&self) -> anyhow::Result<&BTreeMap<String, SignedDuration>> {
        self.wrong_clocks.as_ref().map_err(|cause| anyhow!("{cause}"))
    }

    /// Why the aggregated API did not answer, if it did not.
    pub fn api_error(&self) -> Option<&str> {
        self.sessions.as_ref().err().map(String::as_str)
    }
}

async fn fetch_sessions(client: &Client) -> anyhow::Result<Vec<Session>> {
    let mut list = Session::fetch(client, &ListParams::default()).await?;
    Ok(serde_json::from_value(list["items"].take())?)
}
