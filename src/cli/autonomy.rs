//! `autonomy on` and `autonomy off`.

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use super::output::{note, say};
use crate::cluster::NodeFacts;
use crate::install::Harm;
use crate::install::convert::Pick;
use crate::keys::node::{AUTONOMY, AUTONOMY_DURATION};
use crate::keys::{duration, normalize};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Options {
    #[arg(ignore_case = true)]
    switch: Switch,
    /// Edge nodes
    #[arg(value_name = "NODE", group = "which")]
    nodes: Option<Vec<String>>,
    /// The nodes with these labels
    #[arg(short = 'l', long, visible_alias = "selector", value_name = "SELECTOR", group = "which")]
    node_selector: Option<String>,
    /// Every edge node
    #[arg(long, visible_alias = "all", group = "which", conflicts_with_all = ["nodes", "node_selector"])]
    all_nodes: bool,
    /// Keep the pods for this long, such as 72h [default: for ever]
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| duration(text).map(|_| normalize(text)))]
    duration: Option<String>,
}

pub async fn run(options: Options, client: Client) -> anyhow::Result<()> {
    let on = options.switch == Switch::On;
    ensure!(on || options.duration.is_none(), "--duration goes with on");
    let picked = Pick { names: options.nodes, selector: options.node_selector }
        .resolve(&client)
        .await
        .map_err(|problem| anyhow!(problem))?;
    let api = Api::<Node>::all(client.clone());
    let mut nodes: Vec<_> = api.list(&ListParams::default()).await?.into_iter().map(NodeFacts::from).collect();
    for name in picked.iter().flatten() {
        match nodes.iter().find(|node| node.name.as_str() == name) {
            None => bail!("nothing was changed: this cluster has no Node {name}"),
            Some(node) if on && !node.edge => {
                bail!("nothing was changed: {name} is a cloud node; make it an edge node with holdfast convert")
            }
            Some(_) => {}
        }
    }
    nodes.retain(|node| picked.as_ref().map_or(node.edge, |names| names.contains(node.name.as_str())));
    ensure!(!nodes.is_empty(), "there is no such edge node");
    let mut harm = Harm::default();
    harm.add_evictions(&client, nodes.iter().filter(|node| !on && !node.ready).map(|node| node.name.to_string()))
        .await?;
    harm.lines.iter().for_each(|line| note(&format!("warning: {line}")));

    let patch = Patch::Merge(
        json!({"metadata": {"annotations": {AUTONOMY: on.then_some("true"), AUTONOMY_DURATION: options.duration}}}),
    );
    for node in nodes {
        api.patch(node.name.as_str(), &PatchParams::default(), &patch).await?;
        say(&format!("{}: autonomy is {}", node.name, if on { "on" } else { "off" }));
    }
    Ok(())
}
