//! `holdfast rollout status` waits for the rollout of a managed DaemonSet.
//!
//! `kubectl rollout status` rejects DaemonSets whose update strategy is `OnDelete`, as all managed ones are. This
//! command watches the `RolledOut` condition, which the rollout controller writes on the DaemonSet.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, ResourceExt};
use tokio::task::JoinSet;

use super::Target;
use crate::cli::kube_flags::Scope;
use crate::cli::output::{note, say};
use crate::cli::{TIMED_OUT, time_limit};
use crate::control_plane::upgrade::Outcome;
use crate::control_plane::upgrade::rollout::read_report;
use crate::k8s::watch_one;
use crate::parse::{Strict, parse_duration};
use crate::upgrade_api::policy::Policy;

const EXAMPLES: &str = "\
Examples:
  holdfast rollout status till
  holdfast rollout status daemonset/till --all-nodes --timeout 1h

Exit codes: 0 the rollout is complete, 1 it is halted or blocked or the command failed, 3 it is still unfinished.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Also wait for nodes that are offline, suspended, rolled back or failing
    #[arg(long)]
    all_nodes: bool,
    /// Wait for the rollout to end; with --watch=false, print its current state and exit
    #[arg(
        short,
        long,
        default_value_t = true,
        default_missing_value = "true",
        num_args = 0..=1,
        require_equals = true,
        action = clap::ArgAction::Set
    )]
    watch: bool,
    /// Stop waiting after this long, such as 10m [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = Strict(parse_duration))]
    timeout: Option<Duration>,
}

pub async fn run(options: Options, scope: Scope) -> anyhow::Result<ExitCode> {
    let daemon_set = options.target.find(&scope).await?;
    let name = daemon_set.name_any();
    let api = Api::namespaced(scope.client, &daemon_set.namespace().unwrap_or_default());

    match tokio::time::timeout(time_limit(options.timeout), follow(api, &name, &options)).await {
        Ok(result) => result,
        Err(_elapsed) => {
            note("timed out; the rollout continues");
            Ok(ExitCode::from(TIMED_OUT))
        }
    }
}

/// Prints each change of the rollout's state, until one decides the exit code.
async fn follow(api: Api<DaemonSet>, name: &str, options: &Options) -> anyhow::Result<ExitCode> {
    let mut tasks = JoinSet::new();
    let mut watched = watch_one(&mut tasks, api, name).await;
    let mut last_line = String::new();
    loop {
        let current = watched.borrow_and_update().clone();
        let Some(daemon_set) = current.filter(|daemon_set| Policy::of(daemon_set).is_managed()) else {
            bail!("DaemonSet {name} was deleted, or is no longer managed");
        };

        // A report on an earlier generation could call the previous rollout complete.
        let generation = daemon_set.metadata.generation;
        let report = read_report(&daemon_set).filter(|report| Some(report.generation) == generation);

        let line = match &report {
            Some(report) => format!("{:?}: {}", report.outcome, report.message),
            None => "waiting for Holdfast to observe the DaemonSet's latest change".to_owned(),
        };
        if line != last_line {
            say(&line);
            last_line = line;
        }

        match report.map(|report| report.outcome) {
            Some(Outcome::Complete) => return Ok(ExitCode::SUCCESS),
            Some(Outcome::CompleteWhereReachable) if !options.all_nodes => return Ok(ExitCode::SUCCESS),
            Some(Outcome::Halted | Outcome::Blocked) => return Ok(ExitCode::FAILURE),
            _ if !options.watch => return Ok(ExitCode::from(TIMED_OUT)),
            _ => watched.changed().await?,
        }
    }
}
