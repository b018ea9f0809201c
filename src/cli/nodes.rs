//! `holdfast nodes` lists the edge nodes with the state of their tunnel sessions, from `sessions.holdfast.dev`.

use anyhow::ensure;
use kube::Client;
use kube::api::ListParams;
use serde::Deserialize;

use super::output::{self, Output, note, print_as, say};
use super::selection::ListError;
use crate::tunnel::registry::Session;
use crate::{keys, parse};

const EXAMPLES: &str = "\
Examples:
  holdfast nodes --offline        Which nodes are offline, in which sites, and since when
  holdfast nodes --site shop-17   The nodes of one site
  holdfast nodes -l ring=canary   The nodes with a label
  holdfast nodes -o wide          Also the bytes on each node's link";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Show only these nodes (comma-separated)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    node: Vec<String>,
    /// Show only the nodes that match this label selector, such as ring=canary
    #[arg(short = 'l', long, visible_alias = "selector", value_name = "SELECTOR")]
    node_selector: Option<String>,
    /// Show only the nodes of this site
    #[arg(long, value_name = "NAME", value_parser = parse::site_name)]
    site: Option<String>,
    /// Show only the nodes whose agent is not connected, the longest outage first
    #[arg(long)]
    offline: bool,
    /// wide adds the bytes on each node's link to the table; json and yaml print a SessionList
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Output>,
}

impl Options {
    fn selects(&self, session: &Session, names: &[String]) -> bool {
        let has_name = names.is_empty() || session.metadata.name.as_ref().is_some_and(|name| names.contains(name));
        let is_in_site = self.site.as_ref().is_none_or(|site| site.eq_ignore_ascii_case(&session.status.site));
        has_name && is_in_site && !(self.offline && session.status.connected)
    }
}

pub async fn run(options: Options, client: Client) -> anyhow::Result<()> {
    let names = match options.node.is_empty() {
        true => Vec::new(),
        false => parse::node_names(&options.node.join(",")).map_err(anyhow::Error::msg)?,
    };
    let params = ListParams { label_selector: options.node_selector.clone(), ..Default::default() };
    let mut list = Session::fetch(&client, &params).await.map_err(ListError::from)?;

    // The output has the items as the server sent them, with any fields that are newer than this program.
    let all = Vec::<Session>::deserialize(&list["items"])?;
    let has_edge_nodes = !all.is_empty() || options.node_selector.is_some();
    for name in names.iter().filter(|_| options.node_selector.is_none()) {
        ensure!(all.iter().any(|session| session.metadata.name.as_ref() == Some(name)), "there is no edge node {name}");
    }
    let mut selected: Vec<_> =
        all.into_iter().enumerate().filter(|(_, session)| options.selects(session, &names)).collect();
    if options.offline {
        selected.sort_by_key(|(_, session)| session.status.since.clone());
    }

    if let Some(format) = options.output.and_then(Output::format) {
        list["items"] = selected.iter().map(|(index, _)| list["items"][index].clone()).collect();
        return print_as(format, &list);
    }
    if !has_edge_nodes {
        note(&format!("No node has the label {}=true. Use holdfast convert to set up edge nodes.", keys::node::EDGE));
        return Ok(());
    }
    if selected.is_empty() {
        note(if options.offline { "None of the selected edge nodes is offline." } else { "No edge node matches." });
        return Ok(());
    }

    let mut rows = vec![[&Session::COLUMNS[..], &Session::WIDE_COLUMNS].concat().into_iter().map(heading).collect()];
    rows.extend(selected.iter().map(|(_, session)| [&session.cells()[..], &session.wide_cells()].concat()));
    if options.output.is_none() {
        rows.iter_mut().for_each(|row| row.truncate(Session::COLUMNS.len()));
    }
    for line in output::table(&rows)? {
        say(&line);
    }
    Ok(())
}

fn heading(column: &str) -> String {
    column.to_uppercase().replace(' ', "-")
}
