//! Finds the nodes whose kubelet really uses the kubelet proxy.
//!
//! A Node's conversion record outlasts a `kubeadm reset`, which removes the proxy. The proxy's mirror pod does not, and
//! it is ready only while the kubelet's kubeconfig points at the proxy.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client};

use crate::k8s::PodInfo;
use crate::keys::label;

pub async fn nodes_using_one(client: &Client) -> kube::Result<BTreeSet<String>> {
    list(client, ListParams::default()).await
}

pub async fn is_used_on(client: &Client, node: &str) -> kube::Result<bool> {
    Ok(!list(client, ListParams::default().fields(&format!("spec.nodeName={node}"))).await?.is_empty())
}

async fn list(client: &Client, params: ListParams) -> kube::Result<BTreeSet<String>> {
    let params = params.labels(&format!("{}=holdfast,{}", label::NAME, label::selector("cache")));
    let pods = Api::<Pod>::namespaced(client.clone(), "kube-system").list(&params).await?;
    let ready = pods.iter().map(PodInfo::from).filter(|pod| pod.ready && !pod.terminating);
    Ok(ready.map(|pod| pod.node.to_string()).collect())
}
