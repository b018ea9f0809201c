//! Decides what `revert` must do to each node, and how that affects the servers and the workloads.
//!
//! It only reads. For each converted Node, it undoes the record on a copy, to see what the Node will be afterwards.

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::disruption::{self, NodeChange};
use super::node_job;
use super::plan::current_edge_nodes;
use super::record::{self, Record};
use super::selection::{NodeNames, NodeSelection, join, names_where};
use crate::admin::install::Impact;
use crate::admin::install::owner::{self, Owner};
use crate::k8s::{NodeInfo, NodeRole};

/// The work to do on one node. The fields that say what stays can be true if the user set that value, and `convert` did not.
pub struct RevertTask {
    pub name: String,
    pub online: bool,
    pub record: Record,
    pub stays_edge: bool,
    pub stays_autonomous: bool,
    keeps_cloud_label: bool,
    change: NodeChange,
}

impl RevertTask {
    /// Returns `None` if the node was not converted.
    fn for_node(node: &Node) -> Option<Self> {
        let record = Record::of(node)?;
        let reverted = record::with_edits(node, record.clone().undo(node));
        let stays_edge = NodeRole::from_labels(reverted.labels()).is_edge();

        let before = NodeInfo::from(node.clone());

        Some(Self {
            name: node.name_any(),
            online: before.ready,
            change: NodeChange { before, after: reverted.clone().into(), restarts_kubelet: record.cache.is_some() },
            record,
            stays_edge,
            stays_autonomous: stays_edge && record::has_autonomy(&reverted),
            keeps_cloud_label: NodeRole::has_cloud_label(reverted.labels()),
        })
    }

    fn describe(&self) -> String {
        let cache = if self.record.cache.is_some() {
            "remove the kubelet proxy, which restarts its kubelet and kube-proxy; "
        } else {
            ""
        };
        let exception = if self.stays_edge { ", but keep the edge label, which you set" } else { "" };
        format!("{}: {cache}undo the changes that convert made{exception}", self.name)
    }
}

pub struct RevertPlan {
    pub(super) tasks: Vec<RevertTask>,
    /// Set if no node keeps the cloud label, which the servers select. They must then select these nodes by name.
    pub(super) server_nodes: Option<NodeNames>,
    leftover_jobs: usize,
    pub impact: Impact,
}

impl RevertPlan {
    /// Without a selection, the plan covers every converted node.
    pub(super) async fn compute(client: &Client, selection: &NodeSelection) -> anyhow::Result<Self> {
        let selected = selection.resolve(client).await?;
        let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?.items;

        let all = names_where(&nodes, |_| true);
        let selected = selected.unwrap_or_else(|| all.clone());
        let unknown = &selected - &all;
        ensure!(unknown.is_empty(), "nothing was changed: this cluster has no Node {}", join(&unknown, ","));

        let selected_nodes = nodes.iter().filter(|node| selected.contains(&node.name_any()));
        let tasks: Vec<_> = selected_nodes.filter_map(RevertTask::for_node).collect();

        let with_cloud_label = names_where(&nodes, |node| NodeRole::has_cloud_label(node.labels()));
        let losing_cloud_label = task_names(&tasks, |task| !task.keeps_cloud_label);
        let last_cloud_label_goes = !with_cloud_label.is_empty() && with_cloud_label.is_subset(&losing_cloud_label);
        let server_nodes = match owner::find(client).await? {
            Some(Owner { tool, is_pinned: true }) if last_cloud_label_goes => bail!(
                "nothing was changed: {tool} runs the servers only on nodes with the cloud label, which this would remove; \
                 set the chart's value pinned to false first, or name the nodes to revert"
            ),
            Some(_) => None,
            None => last_cloud_label_goes.then_some(with_cloud_label),
        };

        let impact = assess_impact(client, &nodes, &tasks).await?;
        let leftover_jobs = node_job::count_leftovers(client).await?;
        Ok(Self { tasks, server_nodes, leftover_jobs, impact })
    }

    /// Returns one line for each step, or nothing if there is nothing to change.
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();

        if let Some(names) = &self.server_nodes {
            let names = join(names, ",");
            lines.push(format!(
                "keep the servers on {names} by name; to lift that, run holdfast install --server-nodes="
            ));
        }
        lines.extend(node_job::describe_leftovers(self.leftover_jobs));
        lines.extend(self.tasks.iter().map(RevertTask::describe));
        lines
    }

    pub fn node_count(&self) -> usize {
        self.tasks.len()
    }
}

async fn assess_impact(client: &Client, nodes: &[Node], tasks: &[RevertTask]) -> kube::Result<Impact> {
    let mut impact = Impact::default();

    if !tasks.is_empty() {
        let changes: Vec<_> = tasks.iter().map(|task| task.change.clone()).collect();
        let pods = Api::<Pod>::all(client.clone()).list(&ListParams::default()).await?;
        impact.warnings = disruption::warnings(client, &changes, &pods.items).await?;
    }

    let losing_edge_label = &current_edge_nodes(nodes) & &task_names(tasks, |task| !task.stays_edge);
    if !losing_edge_label.is_empty() {
        let consequence = "so pods on reverted nodes are replaced without asking the node";
        impact.add_managed_daemon_sets(client, consequence).await?;
    }

    let offline_without_autonomy = task_names(tasks, |task| !task.online && !task.stays_autonomous);
    impact.add_evictions(client, offline_without_autonomy).await?;
    Ok(impact)
}

fn task_names(tasks: &[RevertTask], predicate: impl Fn(&RevertTask) -> bool) -> NodeNames {
    tasks.iter().filter(|task| predicate(task)).map(|task| task.name.clone()).collect()
}
