//! `holdfast rollout`, whose subcommands are named after those of `kubectl rollout`.

mod history;
mod pause;
mod status;

use std::process::ExitCode;

use k8s_openapi::api::apps::v1::DaemonSet;

use super::kube_flags::Scope;
use super::selection;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait until every online node is upgraded, or the rollout is halted or blocked
    Status(status::Options),
    /// List the revisions, each with its images, its nodes, and whether it has failed
    History(history::Options),
    /// Stop the automatic rollout; upgrades that are in flight finish, and requests are still carried out
    Pause(Target),
    /// Continue a rollout that was paused
    Resume(Target),
}

#[derive(clap::Args)]
pub struct Target {
    /// The DaemonSet, as NAME, daemonset/NAME or daemonset NAME
    #[arg(value_name = "DAEMONSET", num_args = 1..=2, required = true)]
    daemon_set: Vec<String>,
}

impl Target {
    async fn find(&self, scope: &Scope) -> anyhow::Result<DaemonSet> {
        // Like kubectl, accept the kind and the name as two words.
        selection::managed_daemon_set(scope, &self.daemon_set.join("/")).await
    }
}

pub async fn run(command: Command, scope: Scope) -> anyhow::Result<ExitCode> {
    match command {
        Command::Status(options) => return status::run(options, scope).await,
        Command::History(options) => history::run(options, scope).await?,
        Command::Pause(target) => pause::set_paused(&scope, target.find(&scope).await?, true).await?,
        Command::Resume(target) => pause::set_paused(&scope, target.find(&scope).await?, false).await?,
    }
    Ok(ExitCode::SUCCESS)
}
