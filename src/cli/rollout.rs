//! `rollout status`, which kubectl refuses for `OnDelete`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use kube::{Api, ResourceExt};
use tokio::task::JoinSet;

use super::kube_flags::Scope;
use super::output::{note, say};
use super::{TIMED_OUT, fleet};
use crate::cluster::watch_one;
use crate::keys::duration;
use crate::upgrade::Outcome;
use crate::upgrade::policy::Policy;
use crate::upgrade::rollout::read_report;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait until every node that is online is upgraded (exit 0), or the rollout halts (exit 1)
    Status {
        #[arg(value_name = "DAEMONSET", num_args = 1..=2, required = true)]
        daemon_set: Vec<String>,
        /// Wait for offline and suspended nodes too
        #[arg(long)]
        all_nodes: bool,
        /// With --watch=false, print the present state and exit 3 if the rollout is unfinished
        #[arg(short, long, default_value_t = true, default_missing_value = "true", num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set)]
        watch: bool,
        /// Give up after this long [default: never]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
}

pub async fn run(
    Command::Status { daemon_set, all_nodes, watch, timeout }: Command,
    scope: Scope,
) -> anyhow::Result<ExitCode> {
    // kubectl also takes the kind and the name as two words.
    let found = fleet::daemon_set(&scope, &daemon_set.join("/")).await?;
    let api = Api::namespaced(scope.client, &found.namespace().unwrap_or_default());
    let following = async {
        let (mut tasks, mut said) = (JoinSet::new(), String::new());
        let mut watched = watch_one(&mut tasks, api, &found.name_any()).await;
        loop {
            let current = watched.borrow_and_update().clone().filter(|current| Policy::of(current).manages());
            let current = current.context("the DaemonSet was deleted, or is no longer managed")?;
            let report = read_report(&current).filter(|report| Some(report.generation) == current.metadata.generation);
            let line = report.as_ref().map(|report| format!("{:?}: {}", report.outcome, report.message));
            let line = line.unwrap_or("waiting for Holdfast to see the newest change".into());
            if line != said {
                say(&line);
                said = line;
            }
            match report.map(|report| report.outcome) {
                Some(Outcome::Complete) => return Ok(ExitCode::SUCCESS),
                Some(Outcome::CompleteWhereReachable) if !all_nodes => return Ok(ExitCode::SUCCESS),
                Some(Outcome::Halted) => return Ok(ExitCode::FAILURE),
                _ if !watch => return Ok(ExitCode::from(TIMED_OUT)),
                _ => watched.changed().await?,
            }
        }
    };
    let limit = timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(Duration::MAX);
    tokio::time::timeout(limit, following).await.unwrap_or_else(|_| {
        note("timed out; the rollout goes on");
        Ok(ExitCode::from(TIMED_OUT))
    })
}
