//! `status`.

use std::collections::HashSet;

use kube::ResourceExt;
use serde_json::json;

use super::fleet::Selection;
use super::kube_flags::Scope;
use super::output::{self, Format, note, print_as, say};
use crate::keys;
use crate::upgrade::PodUpgrade;

#[derive(clap::Args)]
pub struct Options {
    /// [default: all that Holdfast manages]
    #[arg(value_name = "DAEMONSET")]
    daemon_set: Option<String>,
    /// Go on, and print each change
    #[arg(short, long)]
    watch: bool,
    /// Print a PodUpgradeList in place of the table; with --watch, one for each change
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(options: Options, scope: Scope) -> anyhow::Result<()> {
    let selection = match &options.daemon_set {
        Some(name) => Selection::of(&scope, name).await?,
        None => Selection::all(&scope),
    };
    let pods = selection.list().await?;
    if pods.is_empty() && options.output.is_none() {
        note(&format!("No pods of a managed DaemonSet are {}.", scope.place()));
    }
    let mut printer = Printer { format: options.output, namespaces: scope.namespace.is_none(), shown: HashSet::new() };
    printer.show(&pods.iter().collect::<Vec<_>>())?;
    if options.watch {
        let (mut pods, _following) = selection.follow();
        while pods.changed().await.is_ok() {
            printer.show(&pods.borrow_and_update().values().collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

struct Printer {
    format: Option<Format>,
    namespaces: bool,
    /// The rows as they last stood.
    shown: HashSet<Vec<String>>,
}

impl Printer {
    fn show(&mut self, pods: &[&PodUpgrade]) -> anyhow::Result<()> {
        let header = ["NAMESPACE", "DAEMONSET", "NODE", "POD", "READY", "REVISION", "TARGET", "PHASE", "REASON"]
            .map(String::from);
        let rows = std::iter::once(header).chain(pods.iter().map(|pod| row(pod)));
        let rows: Vec<Vec<_>> = rows.map(|row| row[usize::from(!self.namespaces)..].to_vec()).collect();
        let before = std::mem::replace(&mut self.shown, rows.iter().cloned().collect());
        match self.format {
            Some(_) if before == self.shown => {}
            Some(format) => {
                print_as(format, &json!({"apiVersion": keys::GROUP_VERSION, "kind": "PodUpgradeList", "items": pods}))?
            }
            None if pods.is_empty() => self.shown.clear(),
            None => output::table(&rows)?
                .iter()
                .zip(&rows)
                .filter(|(_, row)| !before.contains(*row))
                .for_each(|(line, _)| say(line)),
        }
        Ok(())
    }
}

fn row(pod: &PodUpgrade) -> [String; 9] {
    let status = pod.status.clone();
    [
        pod.namespace().unwrap_or_default(),
        status.daemon_set,
        status.node,
        pod.name_any(),
        if status.ready { "yes" } else { "no" }.into(),
        status.current_revision,
        status.target_revision,
        status.phase.to_string(),
        status.message,
    ]
}
