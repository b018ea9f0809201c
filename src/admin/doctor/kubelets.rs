//! Checks that kube-apiserver reaches the kubelets, as `kubectl logs` and `kubectl exec` need.
//!
//! It sends one request through kube-apiserver to a sample of the ready nodes. Edge and cloud nodes are reported
//! separately, because their fixes differ.

use futures::future::join_all;
use tokio::time::timeout;

use super::Snapshot;
use super::finding::{CheckResult, Problem, summarize};
use crate::k8s::{NodeInfo, NodeRole, PodInfo, status_code};
use crate::keys;
use crate::timer::{Timer, TimerName};

/// The number of nodes probed for each role. A sample is enough, because a broken path usually affects them all.
const SAMPLE_SIZE: usize = 20;
const PROBE_TIMEOUT: Timer = Timer::from_secs(TimerName::KubeletProbeTimeout, 5);

pub async fn check(cluster: &Snapshot) -> CheckResult {
    let (edge, cloud) =
        tokio::try_join!(unreachable_nodes(cluster, NodeRole::Edge), unreachable_nodes(cluster, NodeRole::Cloud))?;

    let edge_fix = edge_remediation(cluster).to_owned();
    let cloud_fix = format!("if the node is behind NAT, label it {}=true", keys::node::EDGE);

    let mut problems = Vec::new();
    for (nodes, remediation) in [(edge, edge_fix), (cloud, cloud_fix)] {
        if let Some(names) = summarize(nodes) {
            problems.push(Problem::warning(format!("kubectl logs and exec do not reach {names}"), remediation));
        }
    }
    Ok(problems)
}

fn edge_remediation(cluster: &Snapshot) -> &'static str {
    if !cluster.nodes.iter().any(|node| node.labels.contains_key(keys::node::CONTROL_PLANE)) {
        "kube-apiserver runs on no node; run holdfast gateway beside it, as docs/egress.md describes"
    } else if cluster.pods_of("gateway").next().is_none() {
        "run holdfast install --gateway, or check the gateway that you run beside each kube-apiserver"
    } else {
        "fix what the other checks report, and see the log of the gateway on each control-plane node"
    }
}

/// A gateway of the DaemonSet is ready while its rules are in place and it is connected to a server.
pub fn check_gateways(cluster: &Snapshot) -> Vec<Problem> {
    let is_on_ready_node = |pod: &PodInfo| cluster.nodes.iter().any(|node| node.name == pod.node && node.ready);
    let is_failing = |pod: &PodInfo| !pod.ready && !pod.terminating && is_on_ready_node(pod);
    let failing: Vec<_> = cluster.pods_of("gateway").filter(|pod| is_failing(&PodInfo::from(*pod))).collect();
    let Some(nodes) = summarize(failing.iter().map(|pod| PodInfo::from(*pod).node.to_string())) else {
        return Vec::new();
    };

    let remediation = match failing.iter().find_map(|pod| PodInfo::describe_stuck(pod)) {
        Some(cause) => format!("get the gateway running: {cause}"),
        None => "let these nodes reach the servers' pods at port 8132, or label them as edge nodes".to_owned(),
    };
    vec![Problem::warning(format!("the gateway is not connected on {nodes}"), remediation)]
}

async fn unreachable_nodes(cluster: &Snapshot, role: NodeRole) -> anyhow::Result<Vec<String>> {
    let sample: Vec<_> =
        cluster.nodes.iter().filter(|node| node.ready && node.role == role).take(SAMPLE_SIZE).collect();
    let results = join_all(sample.iter().map(|node| is_reachable(cluster, node))).await;

    let mut unreachable = Vec::new();
    for (node, is_reachable) in sample.into_iter().zip(results) {
        if !is_reachable? {
            unreachable.push(node.name.to_string());
        }
    }
    Ok(unreachable)
}

async fn is_reachable(cluster: &Snapshot, node: &NodeInfo) -> anyhow::Result<bool> {
    let request = http::Request::get(probe_path(cluster, node)).body(Vec::new())?;

    match timeout(PROBE_TIMEOUT.get(), cluster.client.request_text(request)).await {
        Ok(Ok(_)) => Ok(true),
        // The operator is not allowed to make this request, which says nothing about the kubelet.
        Ok(Err(error)) if status_code(&error) == Some(403) => Err(error.into()),
        Ok(Err(_)) | Err(_) => Ok(false),
    }
}

/// Prefers the log of one of Holdfast's pods, because for the node proxy kube-apiserver needs the node's name in DNS.
fn probe_path(cluster: &Snapshot, node: &NodeInfo) -> String {
    let ready_pod = cluster.pods.iter().map(PodInfo::from).find(|pod| pod.node == node.name && pod.ready);

    match ready_pod {
        Some(pod) => format!("/api/v1/namespaces/{}/pods/{}/log?limitBytes=1", pod.namespace, pod.name),
        None => format!("/api/v1/nodes/{}/proxy/healthz", node.name),
    }
}
