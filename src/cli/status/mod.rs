//! `holdfast status` shows the revision and upgrade phase of the managed pods, once or as they change.
//!
//! By default it prints why a rollout has stopped (`reasons`), and then the pods by phase: one row for each if they are
//! few, and otherwise one for each group of similar pods (`groups`).

mod groups;
mod reasons;

use std::collections::HashSet;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::json;

use super::kube_flags::Scope;
use super::output::{self, Format, Output, note, print_as, say};
use super::selection::{self, Selection};
use crate::keys;
use crate::upgrade_api::{Phase, PodUpgrade};

const COLUMNS: [&str; 9] = ["NAMESPACE", "DAEMONSET", "NODE", "POD", "READY", "REVISION", "TARGET", "PHASE", "REASON"];

/// More pods than this are shown as groups.
const MAX_LISTED_PODS: usize = 20;

const AFTER_HELP: &str = "\
Phases:
  UpToDate    The pod runs the DaemonSet's newest revision
  Available   A newer revision exists, and no upgrade has been requested, or the node was rolled back
  Waiting     The upgrade cannot start yet; REASON says why
  Pulling     The node is pulling the new images while the old pod runs
  Replacing   The old pod is being replaced
  Suspended   Upgrades are suspended on this node
  Failed      An image cannot be pulled; the old pod keeps running, and the pull is retried

Examples:
  holdfast status --all-namespaces
  holdfast status till -o wide
  holdfast status till --watch";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// Show only this DaemonSet's pods [default: those of all managed DaemonSets]
    #[arg(value_name = "DAEMONSET")]
    daemon_set: Option<String>,
    /// Keep running, and print each change
    #[arg(short, long)]
    watch: bool,
    /// List every pod, as a table or as a PodUpgradeList; with --watch, one list for each change
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Output>,
}

pub async fn run(options: Options, scope: Scope) -> anyhow::Result<()> {
    let selection = match &options.daemon_set {
        Some(name) => Selection::of_daemon_set(&scope, name).await?,
        None => Selection::all(&scope),
    };
    let pods = selection.list().await?;
    let format = options.output.and_then(Output::format);
    if pods.is_empty() && format.is_none() {
        note(&format!("No pods of a managed DaemonSet were found {}.", scope.describe()));
    }

    let show_namespace = scope.namespace.is_none();
    let mut printer = Printer { format, show_namespace, last_rows: HashSet::new() };
    if options.output.is_none() && !options.watch {
        return print_summary(&scope, &options, pods, printer).await;
    }
    printer.print_changes(&pods.iter().collect::<Vec<_>>())?;

    if options.watch {
        let (mut pods, _watch_task) = selection.watch();
        while pods.changed().await.is_ok() {
            printer.print_changes(&pods.borrow_and_update().values().collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

async fn print_summary(
    scope: &Scope,
    options: &Options,
    mut pods: Vec<PodUpgrade>,
    mut printer: Printer,
) -> anyhow::Result<()> {
    let daemon_sets = match &options.daemon_set {
        Some(name) => vec![selection::managed_daemon_set(scope, name).await?],
        // A user who may read only Holdfast's API still gets what the pods show.
        None => scope.api::<DaemonSet>().list(&ListParams::default()).await.map(|list| list.items).unwrap_or_default(),
    };
    let reasons = reasons::lines(&daemon_sets, &pods, printer.show_namespace);
    if !reasons.is_empty() {
        reasons.iter().for_each(|line| say(line));
        say("");
    }

    pods.sort_by_cached_key(|pod| (pod.namespace(), pod.status.daemon_set.clone(), urgency(pod.status.phase)));
    if pods.len() <= MAX_LISTED_PODS {
        return printer.print_changes(&pods.iter().collect::<Vec<_>>());
    }
    output::table(&groups::rows(&pods, printer.show_namespace))?.iter().for_each(|line| say(line));
    note("To list every pod, add -o wide.");
    Ok(())
}

/// The order in which phases are shown.
fn urgency(phase: Phase) -> u8 {
    match phase {
        Phase::Failed => 0,
        Phase::Suspended => 1,
        Phase::Replacing => 2,
        Phase::Pulling => 3,
        Phase::Waiting => 4,
        Phase::Available => 5,
        Phase::UpToDate => 6,
    }
}

/// Prints successive lists of pods, and leaves out what has not changed.
struct Printer {
    format: Option<Format>,
    show_namespace: bool,
    /// The previous list as table rows, including the header.
    last_rows: HashSet<Vec<String>>,
}

impl Printer {
    /// Prints the table rows that are new. With `--output`, prints the whole list if any row differs.
    fn print_changes(&mut self, pods: &[&PodUpgrade]) -> anyhow::Result<()> {
        let rows = self.rows(pods);
        let previous_rows = std::mem::replace(&mut self.last_rows, rows.iter().cloned().collect());

        if let Some(format) = self.format {
            if previous_rows != self.last_rows {
                print_as(format, &json!({"apiVersion": keys::GROUP_VERSION, "kind": "PodUpgradeList", "items": pods}))?;
            }
            return Ok(());
        }

        if pods.is_empty() {
            // The header is not printed alone. Forgetting it makes it appear above the next pod.
            self.last_rows.clear();
            return Ok(());
        }
        for (line, row) in output::table(&rows)?.iter().zip(&rows) {
            if !previous_rows.contains(row) {
                say(line);
            }
        }
        Ok(())
    }

    /// The header, and a row for each pod.
    fn rows(&self, pods: &[&PodUpgrade]) -> Vec<Vec<String>> {
        let first_column = if self.show_namespace { 0 } else { 1 };
        let header = COLUMNS.map(String::from);
        let rows = std::iter::once(header).chain(pods.iter().map(|pod| cells(pod)));
        rows.map(|row| row[first_column..].to_vec()).collect()
    }
}

fn cells(pod: &PodUpgrade) -> [String; COLUMNS.len()] {
    let status = pod.status.clone();
    let ready = if status.ready { "yes" } else { "no" };
    [
        pod.namespace().unwrap_or_default(),
        status.daemon_set,
        status.node,
        pod.name_any(),
        ready.to_owned(),
        status.current_revision,
        status.target_revision,
        status.phase.to_string(),
        status.message,
    ]
}
