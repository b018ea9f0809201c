//! Checks that every node is an edge node or a cloud node, and that no other node can get a server.

use super::Snapshot;
use super::finding::{Problem, summarize};
use crate::k8s::NodeRole;
use crate::keys::entry::SERVER_NODES;
use crate::keys::node::CLOUD;

/// The message for when the check passes. A cluster without the cloud label works, so its risk is no warning.
pub fn describe(cluster: &Snapshot) -> &'static str {
    if has_cloud_label(cluster) {
        return "every node is an edge node or a cloud node";
    }
    "no node has the cloud label, so a stolen edge node that registers again would be trusted as a cloud node, and \
     could run a server; holdfast convert --cloud-nodes sets the label"
}

pub fn check(cluster: &Snapshot) -> Vec<Problem> {
    let mut problems = Vec::new();
    if !has_cloud_label(cluster) {
        return problems;
    }

    let unclassified = cluster.nodes.iter().filter(|node| NodeRole::is_unlabeled(&node.labels));
    if let Some(names) = summarize(unclassified.map(|node| node.name.to_string())) {
        problems.push(Problem::warning(
            format!("these nodes are unclassified, with neither the edge label nor the cloud label: {names}"),
            format!(
                "run holdfast convert --edge-nodes for an edge node, label a cloud node {CLOUD}=true, \
                 and run holdfast revoke for a lost one"
            ),
        ));
    }

    let names_server_nodes = cluster.settings.as_ref().is_some_and(|settings| settings.contains_key(SERVER_NODES));
    if let Some(template) = cluster.server_pod_template()
        && !template.node_selector.as_ref().is_some_and(NodeRole::has_cloud_label)
        && !names_server_nodes
    {
        problems.push(Problem::warning(
            "a server can be scheduled onto an unclassified node",
            "run holdfast install, or set the Helm value pinned to true",
        ));
    }
    problems
}

fn has_cloud_label(cluster: &Snapshot) -> bool {
    cluster.nodes.iter().any(|node| NodeRole::has_cloud_label(&node.labels))
}
