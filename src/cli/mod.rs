//! The command line: flags in; tables, progress and an exit code out.

mod autonomy;
mod completion;
mod convert;
mod daemon;
mod doctor;
mod fleet;
mod kube_flags;
mod nodes;
mod order;
mod output;
mod rollout;
mod setup;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::kube_flags::KubeFlags;
use crate::upgrade::Verb;
use crate::{agent, cache, gateway, servant, server};

/// What was waited for had not happened yet; it may still.
const TIMED_OUT: u8 = 3;

/// Run Kubernetes nodes that sit behind NAT and go offline
#[derive(Parser)]
#[command(name = "holdfast", version, after_help = "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 timed out waiting.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Install Holdfast, or bring an installation up to date
    Install(setup::Install),
    /// Remove Holdfast from the cluster
    Uninstall(setup::Uninstall),
    /// Make the cluster a cloud and edge one, installing Holdfast if need be
    Convert(convert::Convert),
    /// Undo what convert did to all nodes or some
    Revert(convert::Revert),
    /// Say whether edge nodes keep their pods while offline
    Autonomy(autonomy::Options),
    /// Show each node's revision and upgrade phase
    Status(status::Options),
    /// Ask for pods to be upgraded
    Upgrade(order::Upgrade),
    /// Stop upgrades of a DaemonSet on some nodes
    Suspend(order::Options),
    /// Allow upgrades again after a suspension
    Resume(order::Options),
    /// Follow a DaemonSet's rollout
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Show which edge nodes are connected, and to which replica
    Nodes(nodes::Options),
    /// Look for what is wrong with an installation, and name the cure
    Doctor(doctor::Options),
    /// Print the script that makes a shell complete holdfast's commands
    Completion(completion::Options),
    /// Run a server: the webhooks, the API, the tunnel and the controllers
    Server(server::Options),
    /// Run an edge node's agent
    Agent(agent::Options),
    /// Run beside a kube-apiserver, and carry its calls to edge nodes
    Gateway(gateway::Options),
    /// Run between an edge node's kubelet and kube-apiserver, so that the node can reboot while offline
    Cache(cache::Options),
    /// Do convert's and revert's work on a node
    #[command(subcommand)]
    NodeServant(servant::Command),
}

pub fn main() -> ExitCode {
    let program = std::env::args_os().next().and_then(|path| Some(std::path::Path::new(&path).file_name()?.to_owned()));
    if program.as_ref().is_some_and(|program| program == "kubectl_complete-holdfast") {
        return completion::for_kubectl(Cli::command());
    }
    completion::answer_shell(Cli::command);
    let name =
        if program.is_some_and(|program| program == "kubectl-holdfast") { "kubectl holdfast" } else { "holdfast" };
    let cli = Cli::from_arg_matches(&Cli::command().bin_name(name).get_matches()).unwrap_or_else(|error| error.exit());
    let result =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let result = runtime.block_on(run(cli));
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
            result
        });
    result.unwrap_or_else(|error| {
        let cause = match error.downcast_ref::<kube::Error>() {
            Some(kube::Error::Api(status)) if error.chain().count() <= 2 => status.message.clone(),
            _ => format!("{error:#}"),
        };
        eprintln!("error: {cause}");
        ExitCode::FAILURE
    })
}

async fn run(Cli { command, kube }: Cli) -> anyhow::Result<ExitCode> {
    let done = |()| ExitCode::SUCCESS;
    match command {
        Command::Install(options) => setup::install(options, &kube).await.map(done),
        Command::Uninstall(options) => setup::uninstall(options, &kube).await.map(done),
        Command::Status(options) => status::run(options, kube.connect().await?).await.map(done),
        Command::Upgrade(options) => order::upgrade(options, kube.connect().await?).await,
        Command::Suspend(options) => order::hold(Verb::Suspend, options, kube.connect().await?).await,
        Command::Resume(options) => order::hold(Verb::Resume, options, kube.connect().await?).await,
        Command::Rollout(command) => rollout::run(command, kube.connect().await?).await,
        Command::Completion(options) => completion::print_script(&options).map(done),
        Command::Server(options) => {
            let stop = daemon::start()?;
            server::run(options, kube.connect().await?.client, stop).await.map(done)
        }
        Command::Gateway(options) => {
            let stop = daemon::start()?;
            gateway::run(options, kube.connect().await?.client, stop).await.map(done)
        }
        Command::Convert(options) => convert::convert(options, kube.connect().await?.client).await,
        Command::Revert(options) => convert::revert(options, kube.connect().await?.client).await,
        Command::Autonomy(options) => autonomy::run(options, kube.connect().await?.client).await.map(done),
        Command::Cache(options) => cache::run(options, daemon::start()?).await.map(done),
        Command::NodeServant(command) => servant::run(command).await.map(done),
        Command::Nodes(options) => nodes::run(options, kube.connect().await?.client).await.map(done),
        Command::Doctor(options) => doctor::run(options, kube.connect().await?.client).await,
        Command::Agent(options) => agent::run(options, daemon::start()?).await.map(done),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn flags_do_not_clash() {
        super::Cli::command().debug_assert();
    }
}
