//! Checks where pods run: Services that reach into edge nodes, and kubelet proxies that are gone.

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;

use super::Snapshot;
use super::finding::{CheckResult, Problem, summarize};
use crate::admin::{edge_services, kubelet_proxies};

pub async fn check_services(cluster: &Snapshot) -> CheckResult {
    let pods = Api::<Pod>::all(cluster.client.clone()).list(&ListParams::default()).await?;
    let messages = edge_services::check(&cluster.client, &cluster.nodes, &pods.items).await?;
    Ok(messages.into_iter().map(|message| Problem::warning(message, edge_services::REMEDIATION)).collect())
}

pub async fn check_kubelet_proxies(cluster: &Snapshot) -> CheckResult {
    let in_use = kubelet_proxies::nodes_using_one(&cluster.client).await?;
    let ready_nodes = cluster.nodes.iter().filter(|node| node.ready).map(|node| node.name.to_string());
    let lacking = ready_nodes.filter(|name| cluster.with_offline_reboot.contains_key(name) && !in_use.contains(name));
    let Some(names) = summarize(lacking) else { return Ok(Vec::new()) };

    Ok(vec![Problem::warning(
        format!("these nodes cannot reboot offline, because their kubelets do not use the kubelet proxy: {names}"),
        "run holdfast convert --edge-nodes for them; this is needed after kubeadm reset, or a new kubelet.conf",
    )])
}
