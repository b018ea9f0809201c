//! Asks kube-apiserver's port allocator which NodePorts are free, by creating a Service with them as a dry run.
//!
//! A watch of Services cannot tell for certain, since it may still show a Service that was deleted a moment ago.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;

use crate::k8s::status_code;
use crate::keys;

const MAX_CONCURRENT_PROBES: usize = 8;

/// Those of `node_ports` that are not free.
///
/// Usually all are free, which one request shows. Otherwise the set is halved until the taken ones stand alone.
pub(super) async fn find_taken(client: &Client, node_ports: BTreeSet<i32>) -> anyhow::Result<BTreeSet<i32>> {
    let mut taken = BTreeSet::new();
    let mut groups = vec![Vec::from_iter(node_ports)];
    groups.retain(|group| !group.is_empty());

    while !groups.is_empty() {
        let probe = |group: Vec<i32>| async move { anyhow::Ok((are_all_free(client, &group).await?, group)) };
        let probes = stream::iter(std::mem::take(&mut groups)).map(probe).buffer_unordered(MAX_CONCURRENT_PROBES);

        for (are_free, group) in probes.try_collect::<Vec<_>>().await? {
            match group.len() {
                _ if are_free => {}
                1 => taken.extend(group),
                length => groups.extend(group.chunks(length.div_ceil(2)).map(<[i32]>::to_vec)),
            }
        }
    }
    Ok(taken)
}

async fn are_all_free(client: &Client, node_ports: &[i32]) -> anyhow::Result<bool> {
    let port = |number: &i32| json!({"name": format!("p{number}"), "port": number, "nodePort": number});
    let ports: Vec<_> = node_ports.iter().map(port).collect();
    let probe: Service = serde_json::from_value(json!({
        "metadata": {"name": "holdfast-probe"},
        "spec": {"type": "NodePort", "ports": ports},
    }))?;

    let services = Api::namespaced(client.clone(), keys::NAMESPACE);
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    match services.create(&dry_run, &probe).await {
        Ok(_) => Ok(true),
        Err(error) if status_code(&error) == Some(422) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
