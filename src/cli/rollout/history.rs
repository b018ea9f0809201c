//! `holdfast rollout history` prints a DaemonSet's revisions, from `rollouthistories.holdfast.dev`.

use kube::{Api, ResourceExt};

use super::Target;
use crate::cli::kube_flags::Scope;
use crate::cli::output::{self, Format, print_as, say};
use crate::cli::selection::{self, ListError};
use crate::upgrade_api::history::{RevisionSummary, RolloutHistory};

const COLUMNS: [&str; 7] = ["REVISION", "HASH", "NODES", "READY", "STATE", "IMAGES", "CHANGE-CAUSE"];

const AFTER_HELP: &str = "\
States:
  newest     It is the DaemonSet's current pod template
  verified   It has worked on some node, and has not failed
  failed     It has failed; the cause is below the table
  untried    No node has been seen to run it successfully";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Print a RolloutHistory in this format instead of a table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(options: Options, scope: Scope) -> anyhow::Result<()> {
    let daemon_set = selection::until_observed(&scope, options.target.find(&scope).await?).await?;
    let api = Api::<RolloutHistory>::namespaced(scope.client, &daemon_set.namespace().unwrap_or_default());
    let history = api.get(&daemon_set.name_any()).await.map_err(|error| match ListError::from(error) {
        ListError::NotInstalled => {
            ListError::Other("Holdfast is not installed, or its servers are too old for this".into())
        }
        other => other,
    })?;
    if let Some(format) = options.output {
        return print_as(format, &history);
    }

    let mut rows = vec![COLUMNS.map(String::from).to_vec()];
    rows.extend(history.revisions.iter().map(cells));
    output::table(&rows)?.iter().for_each(|line| say(line));

    for revision in &history.revisions {
        if let Some(failed_at) = &revision.failed_at {
            say("");
            say(&format!("Revision {} failed at {:.0}: {}", revision.number, failed_at.0, revision.failure));
        }
    }
    Ok(())
}

fn cells(revision: &RevisionSummary) -> Vec<String> {
    let verdict = match revision {
        RevisionSummary { failed: true, .. } => "failed",
        RevisionSummary { verified: true, .. } => "verified",
        _ => "untried",
    };
    let change_cause = if revision.change_cause.is_empty() { "<none>" } else { &revision.change_cause };
    vec![
        revision.number.to_string(),
        revision.revision.clone(),
        revision.nodes.to_string(),
        revision.ready_nodes.to_string(),
        if revision.newest { format!("newest,{verdict}") } else { verdict.into() },
        revision.images.join(","),
        change_cause.into(),
    ]
}
