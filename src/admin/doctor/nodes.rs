//! Checks the edge nodes and their agents: sessions, addresses and versions.
//!
//! It is normal for an edge node to be offline, so an offline node's agent is never reported.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::core::v1::{Pod, PodSpec};

use super::Snapshot;
use super::finding::{CheckResult, Problem, summarize};
use crate::k8s::{NodeInfo, PodInfo};
use crate::keys::NAMESPACE;
use crate::keys::object::AGENT;

/// Every ready edge node should have a connected agent.
pub fn check_sessions(cluster: &Snapshot) -> CheckResult {
    let connected = connected_nodes(cluster)?;
    let ready_edge_nodes = cluster.nodes.iter().filter(|node| node.role.is_edge() && node.ready);
    let disconnected: Vec<_> =
        ready_edge_nodes.map(|node| node.name.as_str()).filter(|name| !connected.contains(name)).collect();

    let Some(names) = summarize(disconnected.iter().map(|name| name.to_string())) else { return Ok(Vec::new()) };
    let message = format!("these nodes are ready, but have no agent connected: {names}");
    Ok(vec![Problem::failure(message, session_remediation(cluster, disconnected[0]))])
}

fn session_remediation(cluster: &Snapshot, node: &str) -> String {
    let Some(agent) = agents_by_node(cluster).remove(node) else {
        return format!("{node} has no agent pod; see kubectl -n {NAMESPACE} describe daemonset {AGENT}");
    };
    if let Some(stuck_reason) = PodInfo::describe_stuck(agent) {
        return format!("get the agent running: {stuck_reason}");
    }

    let agent = PodInfo::from(agent);
    if cluster.nodes.iter().any(|other| other.name == agent.node && other.created > agent.created) {
        return format!(
            "the Node was created again, and the agent's token names the earlier one; \
             run kubectl -n {NAMESPACE} delete pod {}",
            agent.name
        );
    }

    if cluster.wrong_clocks().is_ok_and(|clocks| clocks.contains_key(node)) {
        return format!("set the clock of {node}, which is wrong");
    }

    let addresses = cluster.tunnel_addresses();
    format!("let the node reach {addresses}, or set another address with holdfast install --tunnel-address")
}

/// Nodes behind different NATs can have the same private address, which then does not identify a node.
pub fn check_addresses(nodes: &[NodeInfo]) -> Vec<Problem> {
    let mut nodes_by_ip = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        for ip in &node.internal_ips {
            nodes_by_ip.entry(ip).or_default().push(node);
        }
    }
    nodes_by_ip.retain(|_, nodes| nodes.len() > 1 && nodes.iter().any(|node| node.role.is_edge()));

    let shared = nodes_by_ip.into_iter().filter_map(|(ip, nodes)| {
        let names = summarize(nodes.iter().map(|node| node.name.to_string()))?;
        Some(format!("{ip} ({names})"))
    });
    let Some(shared) = summarize(shared) else { return Vec::new() };

    vec![Problem::warning(
        format!("several nodes have the address {shared}"),
        "unless kube-apiserver has an egress proxy and --kubelet-preferred-address-types=Hostname, see holdfast egress --help",
    )]
}

/// The servers and the connected agents should run one image, and the agents should have this program's version.
pub fn check_versions(cluster: &Snapshot) -> CheckResult {
    let mut problems = Vec::from_iter(check_images(cluster)?);

    let own_version = env!("CARGO_PKG_VERSION");
    let agent_versions = cluster.sessions()?.iter().map(|session| session.status.agent_version.clone());
    let other_versions: BTreeSet<_> =
        agent_versions.filter(|version| !version.is_empty() && version != own_version).collect();

    if let Some(versions) = summarize(other_versions) {
        let message = format!("this program is version {own_version}, but agents run {versions}");
        problems.push(Problem::warning(message, "use the same release for both"));
    }
    Ok(problems)
}

fn check_images(cluster: &Snapshot) -> anyhow::Result<Option<Problem>> {
    let connected = connected_nodes(cluster)?;
    let Some(server_image) = cluster.server_pod_template().and_then(image_of) else { return Ok(None) };

    let connected_agents =
        agents_by_node(cluster).into_iter().filter(|(node, _)| connected.contains(node)).map(|(_, pod)| pod);
    let pods = cluster.pods_of("server").chain(connected_agents);
    let outdated = pods.filter(|pod| pod.spec.as_ref().and_then(image_of) != Some(server_image));
    let Some(names) = summarize(outdated.filter_map(|pod| pod.metadata.name.clone())) else { return Ok(None) };

    Ok(Some(Problem::warning(
        format!("these pods do not run the servers' image {server_image}: {names}"),
        format!("run holdfast install, and then holdfast -n {NAMESPACE} rollout status {AGENT}"),
    )))
}

fn image_of(pod: &PodSpec) -> Option<&str> {
    pod.containers.first()?.image.as_deref()
}

fn agents_by_node(cluster: &Snapshot) -> HashMap<&str, &Pod> {
    cluster.pods_of("agent").filter_map(|pod| Some((pod.spec.as_ref()?.node_name.as_deref()?, pod))).collect()
}

fn connected_nodes(cluster: &Snapshot) -> anyhow::Result<BTreeSet<&str>> {
    let connected = cluster.sessions()?.iter().filter(|session| session.status.connected);
    Ok(connected.filter_map(|session| session.metadata.name.as_deref()).collect())
}
