//! The `convert` and `revert` commands: their flags, prompts, progress and exit codes.
//!
//! Both show a plan and ask for confirmation before [`crate::admin::convert`] changes anything.

use std::cell::Cell;
use std::process::ExitCode;
use std::time::Duration;

use kube::Client;

use super::output::{Progress, confirm, note, say};
use super::{TIMED_OUT, daemon};
use crate::admin::convert::{Conversion, EdgeTaint, NodeJobError, NodeSelection, Observer, Reversion, RunOptions};
use crate::admin::install::Choices;
use crate::edge::node_setup::{CacheOptions, parse_command_directory};
use crate::parse::{self, Strict, parse_duration};

#[derive(clap::Args)]
struct SharedFlags {
    /// The image of the Job that runs on each node [default: the installed one]
    #[arg(long, value_name = "REF")]
    node_servant_image: Option<String>,
    /// How many nodes to process at a time
    #[arg(long, value_name = "COUNT", default_value = "10")]
    parallel: std::num::NonZeroUsize,
    /// Show the plan and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// How long to wait for the servers, and for each step on a node
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = Strict(parse_duration))]
    timeout: Duration,
}

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 every node is done, 1 a node failed, 3 a node is offline or timed out.")]
pub struct Convert {
    /// The nodes that run the servers [default: those of an earlier run]
    #[arg(long, value_name = "NAMES")]
    cloud_nodes: Option<Vec<String>>,
    /// Select cloud nodes by label, as in zone=cloud
    #[arg(long, value_name = "SELECTOR")]
    cloud_node_selector: Option<String>,
    /// The nodes to convert to edge nodes; unnamed nodes stay as they are [default: all but the cloud nodes]
    #[arg(long, value_name = "NAMES")]
    edge_nodes: Option<Vec<String>>,
    /// Select edge nodes by label
    #[arg(long, value_name = "SELECTOR")]
    edge_node_selector: Option<String>,
    /// The edge nodes that keep their pods while offline; '' for none [default: all of them]
    #[arg(long, value_name = "NAMES")]
    autonomous_nodes: Option<Vec<String>>,
    /// Select autonomous nodes by label
    #[arg(long, value_name = "SELECTOR")]
    autonomous_node_selector: Option<String>,
    /// Taint the edge nodes with holdfast.dev/edge, so that the scheduler keeps other pods off them [default: as they are]
    #[arg(long, value_name = "EFFECT", ignore_case = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "NoSchedule")]
    edge_taint: Option<EdgeTaint>,
    /// Put the edge nodes in this site, whose nodes share a LAN; '' for none [default: as they are]
    #[arg(long, value_name = "NAME", value_parser = parse::site_name)]
    site: Option<String>,
    /// Where each edge node gets the holdfast command; '' for nowhere [default: as before, or /usr/local/bin]
    #[arg(long, value_name = "DIR", value_parser = parse_command_directory)]
    command_dir: Option<String>,
    /// Change only the nodes, and leave the installation as it is; implied if Helm, Argo CD or Flux manages it
    #[arg(long)]
    nodes_only: bool,
    /// Keep running, and convert each node that matches --edge-node-selector when it joins; implies --nodes-only
    #[arg(long, requires_all = ["edge_node_selector", "yes"])]
    #[arg(conflicts_with_all = ["edge_nodes", "cloud_nodes", "cloud_node_selector", "dry_run"])]
    watch: bool,
    /// Holdfast's container image [default: the installed one]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// A Secret in holdfast-system with the credentials for that image's registry [default: as installed]
    #[arg(long, value_name = "NAME")]
    image_pull_secret: Option<String>,
    /// Run a gateway on each cloud node, through which kubectl logs reaches edge nodes [default: as installed, or true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    gateway: Option<String>,
    /// The address that agents connect to [default: as installed, or a NodePort on the cloud nodes]
    #[arg(long, value_name = "HOST:PORT")]
    tunnel_address: Option<String>,
    #[command(flatten)]
    shared: SharedFlags,
    #[command(flatten)]
    cache: CacheOptions,
}

#[derive(clap::Args)]
pub struct Revert {
    /// The nodes to revert [default: every node that convert has changed]
    #[arg(long, visible_alias = "edge-nodes", value_name = "NAMES")]
    nodes: Option<Vec<String>>,
    /// Select the nodes to revert by label
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    node_selector: Option<String>,
    #[command(flatten)]
    shared: SharedFlags,
}

impl SharedFlags {
    fn run_options(&self) -> RunOptions {
        RunOptions { job_image: self.node_servant_image.clone(), parallel: self.parallel.get(), timeout: self.timeout }
    }

    /// Prints the plan. It fails if the plan needs confirmation and does not get it.
    fn show_and_confirm(&self, steps: &[String], warnings: &[String]) -> anyhow::Result<()> {
        say(if steps.is_empty() { "Nothing to change." } else { "Plan:" });
        for step in steps {
            say(&format!("  {step}"));
        }
        for warning in warnings {
            say(&format!("warning: {warning}"));
        }

        let needs_confirmation = !self.dry_run && !self.yes && !steps.is_empty();
        if needs_confirmation {
            confirm("Continue?", false)?;
        }
        Ok(())
    }
}

pub async fn convert(options: Convert, client: Client) -> anyhow::Result<ExitCode> {
    let choices = Choices {
        image: options.image,
        image_pull_secret: options.image_pull_secret,
        gateway: options.gateway,
        tunnel_address: options.tunnel_address,
        pin: true,
        ..Default::default()
    };
    let conversion = Conversion {
        client,
        cloud: NodeSelection { names: options.cloud_nodes, selector: options.cloud_node_selector },
        edge: NodeSelection { names: options.edge_nodes, selector: options.edge_node_selector },
        autonomous: NodeSelection { names: options.autonomous_nodes, selector: options.autonomous_node_selector },
        edge_taint: options.edge_taint,
        site: options.site,
        command_dir: options.command_dir,
        choices,
        nodes_only: options.nodes_only || options.watch,
        cache: options.cache,
        options: options.shared.run_options(),
    };

    if options.watch {
        let reporter = Reporter::new(Progress::as_lines());
        daemon::start()?.run_until_cancelled(conversion.run_on_join(&reporter)).await.transpose()?;
        return Ok(ExitCode::SUCCESS);
    }

    let plan = conversion.plan().await?;
    options.shared.show_and_confirm(&plan.describe(), &plan.warnings)?;
    if options.shared.dry_run {
        return Ok(ExitCode::SUCCESS);
    }

    let reporter = Reporter::new(Progress::new(plan.node_count())?);
    conversion.run(plan, &reporter).await?;
    Ok(reporter.finish())
}

pub async fn revert(options: Revert, client: Client) -> anyhow::Result<ExitCode> {
    let reversion = Reversion {
        client,
        nodes: NodeSelection { names: options.nodes, selector: options.node_selector },
        options: options.shared.run_options(),
    };

    let plan = reversion.plan().await?;
    let steps = plan.describe();
    options.shared.show_and_confirm(&steps, &plan.impact.warnings)?;
    if options.shared.dry_run || steps.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }

    let reporter = Reporter::new(Progress::new(plan.node_count())?);
    reversion.run(&reporter).await?;
    Ok(reporter.finish())
}

/// Shows the progress of a run, and counts the nodes that did not finish.
struct Reporter {
    progress: Progress,
    failed: Cell<usize>,
    retryable: Cell<usize>,
}

impl Reporter {
    fn new(progress: Progress) -> Self {
        Self { progress, failed: Cell::new(0), retryable: Cell::new(0) }
    }

    /// Prints a summary if any node did not finish, and returns the exit code.
    fn finish(self) -> ExitCode {
        // Stop the progress bar first, so that it does not draw over the summary.
        drop(self.progress);

        let (failed, retryable) = (self.failed.get(), self.retryable.get());
        if failed == 0 && retryable == 0 {
            return ExitCode::SUCCESS;
        }

        note(&format!("{failed} failed and {retryable} not done; run the same command again to finish"));
        if failed > 0 { ExitCode::FAILURE } else { ExitCode::from(TIMED_OUT) }
    }
}

impl Observer for Reporter {
    fn cluster_step(&self, message: &str) {
        self.progress.set_status(message);
    }

    fn node_step(&self, node: &str, message: &str) {
        self.progress.set_status(&format!("{node}: {message}"));
    }

    fn node_finished(&self, node: &str, outcome: Result<&str, &NodeJobError>) {
        let line = match outcome {
            Ok(state) => format!("{node}: {state}"),
            Err(NodeJobError::Retryable(cause)) => {
                self.retryable.update(|count| count + 1);
                format!("{node}: not done: {cause}")
            }
            Err(NodeJobError::Failed(cause)) => {
                self.failed.update(|count| count + 1);
                format!("{node}: failed: {cause}")
            }
        };
        self.progress.finish_item(&line);
    }
}
