//! The `autonomy on` and `autonomy off` commands.
//!
//! They only set or remove two annotations on the Nodes. The servers then adjust the tolerations of the pods there.

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use super::output::{note, say};
use crate::admin::convert::NodeSelection;
use crate::admin::install::Impact;
use crate::k8s::NodeInfo;
use crate::keys::node::{AUTONOMY, AUTONOMY_DURATION};
use crate::parse::{Strict, normalize, parse_duration};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Options {
    /// Whether the nodes keep their pods while they are offline
    #[arg(ignore_case = true)]
    switch: Switch,
    /// The names of edge nodes
    #[arg(value_name = "NODE", group = "which")]
    nodes: Option<Vec<String>>,
    /// Select nodes by label
    #[arg(short = 'l', long, visible_alias = "selector", value_name = "SELECTOR", group = "which")]
    node_selector: Option<String>,
    /// Select every edge node
    #[arg(long, visible_alias = "all", group = "which", conflicts_with_all = ["nodes", "node_selector"])]
    all_nodes: bool,
    /// Keep the pods for this long, such as 12h or 3d [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = Strict(normalized_duration))]
    duration: Option<String>,
}

/// Validates a duration, but keeps it as text for the annotation.
fn normalized_duration(text: &str) -> Result<String, String> {
    parse_duration(text).map(|_| normalize(text))
}

pub async fn run(options: Options, client: Client) -> anyhow::Result<()> {
    let enable = options.switch == Switch::On;
    ensure!(enable || options.duration.is_none(), "--duration can be used only with autonomy on");

    let selection = NodeSelection { names: options.nodes, selector: options.node_selector };
    let nodes = select_nodes(&client, &selection, options.switch).await?;
    ensure!(!nodes.is_empty(), "nothing was changed: no edge node was selected");

    if !enable {
        warn_about_evictions(&client, &nodes).await?;
    }

    // In a merge patch, null removes an annotation.
    let annotations = json!({AUTONOMY: enable.then_some("true"), AUTONOMY_DURATION: options.duration});
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    let new_state = if enable { "on" } else { "off" };

    let api = Api::<Node>::all(client);
    for node in nodes {
        api.patch(node.name.as_str(), &PatchParams::default(), &patch).await?;
        say(&format!("{}: autonomy is {new_state}", node.name));
    }
    Ok(())
}

/// Returns the selected nodes, or every edge node if there is no selection.
async fn select_nodes(client: &Client, selection: &NodeSelection, switch: Switch) -> anyhow::Result<Vec<NodeInfo>> {
    let selected = selection.resolve(client).await?;
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?;
    let mut nodes: Vec<_> = nodes.into_iter().map(NodeInfo::from).collect();

    let Some(selected) = selected else {
        nodes.retain(|node| node.role.is_edge());
        return Ok(nodes);
    };

    for name in &selected {
        let Some(node) = nodes.iter().find(|node| node.name.as_str() == name) else {
            bail!("nothing was changed: this cluster has no Node {name}");
        };
        if switch == Switch::On && node.role.is_cloud() {
            bail!("nothing was changed: {name} is a cloud node; make it an edge node with holdfast convert");
        }
    }
    nodes.retain(|node| selected.contains(node.name.as_str()));
    Ok(nodes)
}

async fn warn_about_evictions(client: &Client, nodes: &[NodeInfo]) -> kube::Result<()> {
    let offline = nodes.iter().filter(|node| !node.ready).map(|node| node.name.to_string());

    let mut impact = Impact::default();
    impact.add_evictions(client, offline).await?;
    for warning in impact.warnings {
        note(&format!("warning: {warning}"));
    }
    Ok(())
}
