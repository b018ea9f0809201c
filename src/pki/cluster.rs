//! The CAs that kube-apiserver publishes for those who extend it. They can change while Holdfast runs.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Roots;
use crate::cluster::watch_one_as;

#[derive(Debug)]
pub struct ClusterTrust {
    /// Signs for users and kubelets.
    pub clients: Option<Roots>,
    /// Signs for kube-apiserver when it passes a call on. Only such a caller may name a user in headers.
    pub front_proxy: Option<Roots>,
    /// Empty if any name will do.
    pub proxy_names: Vec<String>,
    pub user_headers: Vec<String>,
    pub uid_headers: Vec<String>,
    pub group_headers: Vec<String>,
    pub extra_prefixes: Vec<String>,
}

impl ClusterTrust {
    pub async fn watch(tasks: &mut JoinSet<()>, client: &Client) -> watch::Receiver<Arc<Self>> {
        let api = Api::namespaced(client.clone(), "kube-system");
        watch_one_as(tasks, api, "extension-apiserver-authentication", Self::read).await
    }

    fn read(config: Option<ConfigMap>) -> Arc<Self> {
        let data = config.and_then(|config| config.data).unwrap_or_default();
        let roots = |key| Roots::from_pem(data.get(key)?).ok();
        let list = |key| data.get(key).map_or(Ok(Vec::new()), |text| serde_json::from_str::<Vec<String>>(text));
        let proxy_names = list("requestheader-allowed-names");
        Arc::new(Self {
            clients: roots("client-ca-file"),
            // An unreadable list of names must not turn into "any name".
            front_proxy: roots("requestheader-client-ca-file").filter(|_| proxy_names.is_ok()),
            proxy_names: proxy_names.unwrap_or_default(),
            user_headers: list("requestheader-username-headers").unwrap_or_default(),
            uid_headers: list("requestheader-uid-headers").unwrap_or_default(),
            group_headers: list("requestheader-group-headers").unwrap_or_default(),
            extra_prefixes: list("requestheader-extra-headers-prefix").unwrap_or_default(),
        })
    }
}
