//! The command line: it parses flags, runs a subcommand, prints the result and chooses the exit code.
//!
//! Most subcommands run on the operator's machine, and have a file of their own here. The others start a long-running
//! component, whose flags are defined beside its code. These files are shared:
//!
//! - `kube_flags` finds the cluster and the namespace as kubectl does.
//! - `selection` resolves the DaemonSets and pods that a command names.
//! - `output` writes tables, JSON, YAML, prompts and progress bars.
//! - `daemon` sets up logging and signal handling for the long-running components.
//!
//! The doc comments on the types that derive clap's traits are the text of `--help`.

mod autonomy;
mod completion;
mod convert;
mod daemon;
mod doctor;
mod egress;
mod install;
mod kube_flags;
mod local;
mod nodes;
mod output;
mod revoke;
mod rollout;
mod selection;
mod status;
mod upgrade;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::kube_flags::KubeFlags;
use crate::control_plane::server;
use crate::edge::{agent, kubelet_proxy, node_setup};
use crate::gateway;

/// The exit code of a command that stopped waiting. What it waited for may still happen.
const TIMED_OUT: u8 = 3;

/// The file name under which kubectl runs this program as `kubectl holdfast`.
const KUBECTL_PLUGIN: &str = "kubectl-holdfast";
/// The file name under which kubectl runs this program to complete the plugin's arguments.
const KUBECTL_COMPLETER: &str = "kubectl_complete-holdfast";

const AFTER_HELP: &str = "\
Getting started:
  holdfast convert --cloud-nodes cloud-1   Install Holdfast, and make all other nodes edge nodes
  holdfast doctor                          Check the installation
  holdfast nodes                           See which edge nodes are connected

Run `holdfast COMMAND --help` for details of a command.

Exit codes: 0 success, 1 failure, 2 invalid usage, 3 timed out waiting.";

/// Run Kubernetes nodes that sit behind NAT and go offline
#[derive(Parser)]
#[command(name = "holdfast", version, after_help = AFTER_HELP)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Install Holdfast in the cluster, or update an existing installation
    Install(install::Install),

    /// Remove Holdfast from the cluster
    Uninstall(install::Uninstall),

    /// Set up existing nodes as cloud nodes and edge nodes, installing Holdfast if needed
    ///
    /// Cloud nodes run Holdfast's servers, and the control plane reaches them directly.
    /// Edge nodes may be behind NAT and go offline. Each runs an agent that connects to the servers.
    #[command(verbatim_doc_comment)]
    Convert(convert::Convert),

    /// Undo `convert` on some or all nodes
    Revert(convert::Revert),

    /// Lock a lost or stolen node out of the cluster, and delete its Node and its pods
    ///
    /// A kubelet's certificate cannot be withdrawn, so an admission policy rejects every write that is made with it.
    /// The command lists the Secrets that the node could read, so that you can rotate them.
    #[command(verbatim_doc_comment)]
    Revoke(revoke::Revoke),

    /// Let a revoked node join the cluster again
    Readmit(revoke::Readmit),

    /// Choose whether edge nodes keep their pods while they are offline
    ///
    /// Kubernetes normally evicts the pods of a node that has been unreachable for five minutes.
    /// With autonomy on, the pods stay assigned to the node.
    #[command(verbatim_doc_comment)]
    Autonomy(autonomy::Options),

    /// Show the revision and upgrade phase of each pod of the managed DaemonSets
    ///
    /// Holdfast manages a DaemonSet that has the update strategy OnDelete and the annotation
    /// apps.openyurt.io/upgrade-strategy, set to "ota" (upgrade on request) or "auto".
    #[command(verbatim_doc_comment)]
    Status(status::Options),

    /// Request the upgrade of DaemonSet pods to the newest revision
    ///
    /// Holdfast pulls the new images, asks the node's agent for approval, and then replaces the pod.
    /// The request is stored in the cluster, so an offline node is upgraded when it reconnects.
    #[command(verbatim_doc_comment, after_help = upgrade::UPGRADE_EXAMPLES)]
    Upgrade(upgrade::Upgrade),

    /// Put DaemonSet pods back on an earlier revision
    ///
    /// The pod template needs the label holdfast.dev/pin-revision: "true". The steps are those of an upgrade.
    /// The node then keeps that revision until there is a newer one, or until you request its upgrade.
    #[command(verbatim_doc_comment, after_help = upgrade::ROLLBACK_EXAMPLES)]
    Rollback(upgrade::Rollback),

    /// Suspend upgrades of a DaemonSet on some nodes
    ///
    /// The suspension lasts until `holdfast resume`, even if the pod is deleted. Meanwhile new upgrade
    /// requests are rejected, a pending request waits, and automatic rollouts skip the node.
    #[command(verbatim_doc_comment, after_help = upgrade::SUSPEND_EXAMPLES)]
    Suspend(upgrade::Suspend),

    /// Resume upgrades that were suspended
    #[command(after_help = upgrade::RESUME_EXAMPLES)]
    Resume(upgrade::Options),

    /// Follow, pause or resume the rollout of a managed DaemonSet, or list its revisions
    #[command(subcommand)]
    Rollout(rollout::Command),

    /// Show which edge nodes are connected, and to which server replica
    Nodes(nodes::Options),

    /// Check the installation for problems, and suggest a fix for each
    Doctor(doctor::Options),

    /// Look after this edge node, with no cloud and no kubeconfig
    Local(local::Options),

    /// Print the kubeadm configuration for reaching edge nodes that share an IP address
    #[command(subcommand, after_help = egress::STEPS)]
    Egress(egress::Command),

    /// Print a shell completion script
    Completion(completion::Options),

    /// Run a server replica: the webhooks, the API, the tunnel and the controllers (on a cloud node)
    Server(server::Options),

    /// Run the agent, which connects its node to the servers (on an edge node)
    Agent(agent::Options),

    /// Run the gateway, which tunnels logs, exec and port-forward to edge nodes (on a cloud node)
    Gateway(gateway::Options),

    /// Run the caching kubelet proxy, which lets its node reboot while offline (on an edge node)
    Cache(kubelet_proxy::Options),

    /// Set up or restore a node for `convert` and `revert` (in their Jobs and static pod)
    #[command(subcommand)]
    NodeServant(node_setup::Command),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let program = program_name();
    if program == KUBECTL_COMPLETER {
        return completion::complete_for_kubectl(Cli::command());
    }
    completion::complete_for_shell(Cli::command);

    let name_in_help = if program == KUBECTL_PLUGIN { "kubectl holdfast" } else { "holdfast" };
    let matches = Cli::command().bin_name(name_in_help).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());

    run_on_new_runtime(cli).unwrap_or_else(|error| {
        eprintln!("error: {}", describe_failure(&error));
        ExitCode::FAILURE
    })
}

/// The file name under which this program was started. It is empty if unknown.
fn program_name() -> OsString {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.file_name().unwrap_or_default().to_owned()
}

fn run_on_new_runtime(cli: Cli) -> anyhow::Result<ExitCode> {
    crate::timer::load_overrides()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(cli));

    // Dropping the runtime would wait for blocking tasks, so a DNS lookup that hangs would delay the exit.
    runtime.shutdown_background();
    result
}

/// The API server's own message if nothing has added context to it, and otherwise the chain of causes.
fn describe_failure(error: &anyhow::Error) -> String {
    // A bare API error has two links: the `kube::Error` and its `Status`.
    let has_context = error.chain().count() > 2;
    match error.downcast_ref::<kube::Error>() {
        Some(kube::Error::Api(status)) if !has_context => status.message.clone(),
        _ => format!("{error:#}"),
    }
}

async fn run(Cli { command, kube }: Cli) -> anyhow::Result<ExitCode> {
    let success = |()| ExitCode::SUCCESS;
    match command {
        Command::Install(options) => install::install(options, &kube).await.map(success),
        Command::Uninstall(options) => install::uninstall(options, &kube).await.map(success),
        Command::Convert(options) => convert::convert(options, kube.connect().await?.client).await,
        Command::Revert(options) => convert::revert(options, kube.connect().await?.client).await,
        Command::Revoke(options) => revoke::revoke(options, kube.connect().await?.client).await.map(success),
        Command::Readmit(options) => revoke::readmit(options, kube.connect().await?.client).await.map(success),
        Command::Autonomy(options) => autonomy::run(options, kube.connect().await?.client).await.map(success),
        Command::Status(options) => status::run(options, kube.connect().await?).await.map(success),
        Command::Upgrade(options) => upgrade::upgrade(options, kube.connect().await?).await,
        Command::Rollback(options) => upgrade::rollback(options, kube.connect().await?).await,
        Command::Suspend(options) => upgrade::suspend(options, kube.connect().await?).await,
        Command::Resume(options) => upgrade::resume(options, kube.connect().await?).await,
        Command::Rollout(command) => rollout::run(command, kube.connect().await?).await,
        Command::Nodes(options) => nodes::run(options, kube.connect().await?.client).await.map(success),
        Command::Doctor(options) => doctor::run(options, kube.connect().await?).await,
        Command::Local(options) => local::run(options, kube.namespace()).await.map(success),
        Command::Egress(command) => egress::run(command, kube.connect().await?.client).await.map(success),
        Command::Completion(options) => completion::print_script(&options).map(success),

        Command::Server(options) => {
            let stop = daemon::start()?;
            server::run(options, kube.connect().await?.client, stop).await.map(success)
        }
        Command::Agent(options) => agent::run(options, daemon::start()?).await.map(success),
        Command::Gateway(options) => {
            let stop = daemon::start()?;
            gateway::run(options, kube.connect().await?.client, stop).await.map(success)
        }
        Command::Cache(options) => kubelet_proxy::run(options, daemon::start()?).await.map(success),
        Command::NodeServant(command) => node_setup::run(command).await.map(success),
    }
}

/// How long to wait, given a `--timeout` flag. As in kubectl, zero means no limit.
fn time_limit(timeout: Option<Duration>) -> Duration {
    timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn flags_do_not_clash() {
        super::Cli::command().debug_assert();
    }
}
