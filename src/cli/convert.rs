//! `convert` and `revert`.

use std::cell::Cell;
use std::process::ExitCode;
use std::time::Duration;

use kube::Client;

use super::TIMED_OUT;
use super::output::{Progress, confirm, note, say};
use crate::install::Choices;
use crate::install::convert::revert::Reversion;
use crate::install::convert::{Conversion, Observer, Pace, Pick, Setback};
use crate::keys::duration;
use crate::servant::CacheChoices;

#[derive(clap::Args)]
struct Shared {
    /// The image of the Job on each node [default: the installed one]
    #[arg(long, value_name = "REF")]
    node_servant_image: Option<String>,
    /// Nodes at a time
    #[arg(long, value_name = "COUNT", default_value = "10")]
    parallel: std::num::NonZeroUsize,
    /// Show the plan and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// How long to wait for the servers, and for each step on a node
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    timeout: Duration,
}

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 every node is done, 1 one failed, 3 some are offline or were too slow.")]
pub struct Convert {
    /// The nodes that run the servers [default: those of an earlier run]
    #[arg(long, value_name = "NAMES")]
    cloud_nodes: Option<Vec<String>>,
    /// The same by labels, as in zone=cloud
    #[arg(long, value_name = "SELECTOR")]
    cloud_node_selector: Option<String>,
    /// The nodes to make edge nodes; any that are not named stay as they are [default: all others]
    #[arg(long, value_name = "NAMES")]
    edge_nodes: Option<Vec<String>>,
    /// The same by labels
    #[arg(long, value_name = "SELECTOR")]
    edge_node_selector: Option<String>,
    /// The edge nodes that keep their pods while offline; '' for none [default: all of them]
    #[arg(long, value_name = "NAMES")]
    autonomous_nodes: Option<Vec<String>>,
    /// The same by labels
    #[arg(long, value_name = "SELECTOR")]
    autonomous_node_selector: Option<String>,
    /// Holdfast's container image [default: the installed one]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Where agents dial [default: as installed, or a NodePort on the cloud nodes]
    #[arg(long, value_name = "HOST:PORT")]
    tunnel_address: Option<String>,
    #[command(flatten)]
    shared: Shared,
    #[command(flatten)]
    cache: CacheChoices,
}

#[derive(clap::Args)]
pub struct Revert {
    /// [default: every node that convert has touched]
    #[arg(long, visible_alias = "edge-nodes", value_name = "NAMES")]
    nodes: Option<Vec<String>>,
    /// The same by labels
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    node_selector: Option<String>,
    #[command(flatten)]
    shared: Shared,
}

impl Shared {
    fn pace(&self) -> Pace {
        Pace { servant_image: self.node_servant_image.clone(), parallel: self.parallel.get(), timeout: self.timeout }
    }

    /// Whether to go on.
    fn present(&self, plan: &[String], harm: &[String]) -> anyhow::Result<bool> {
        say(if plan.is_empty() { "Nothing to change." } else { "Plan:" });
        plan.iter().for_each(|line| say(&format!("  {line}")));
        harm.iter().for_each(|line| say(&format!("warning: {line}")));
        if !self.dry_run && !self.yes && !plan.is_empty() {
            confirm("Go on?", false)?;
        }
        Ok(!self.dry_run)
    }
}

pub async fn convert(options: Convert, client: Client) -> anyhow::Result<ExitCode> {
    let conversion = Conversion {
        client,
        cloud: Pick { names: options.cloud_nodes, selector: options.cloud_node_selector },
        edge: Pick { names: options.edge_nodes, selector: options.edge_node_selector },
        autonomous: Pick { names: options.autonomous_nodes, selector: options.autonomous_node_selector },
        choices: Choices {
            image: options.image,
            tunnel_address: options.tunnel_address,
            pin: true,
            ..Default::default()
        },
        cache: options.cache,
        pace: options.shared.pace(),
    };
    let plan = conversion.plan().await?;
    let tally = options.shared.present(&plan.lines(), &[])?.then(|| Tally::new(plan.nodes())).transpose()?;
    let Some(tally) = tally else { return Ok(ExitCode::SUCCESS) };
    conversion.run(plan, &tally).await?;
    Ok(tally.exit_code())
}

pub async fn revert(options: Revert, client: Client) -> anyhow::Result<ExitCode> {
    let reversion = Reversion {
        client,
        nodes: Pick { names: options.nodes, selector: options.node_selector },
        pace: options.shared.pace(),
    };
    let plan = reversion.plan().await?;
    if !options.shared.present(&plan.lines(), &plan.harm.lines)? || plan.lines().is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    let tally = Tally::new(plan.nodes())?;
    reversion.run(&tally).await?;
    Ok(tally.exit_code())
}

struct Tally {
    progress: Progress,
    failed: Cell<usize>,
    later: Cell<usize>,
}

impl Tally {
    fn new(nodes: usize) -> anyhow::Result<Self> {
        Ok(Self { progress: Progress::new(nodes)?, failed: Cell::new(0), later: Cell::new(0) })
    }

    fn exit_code(self) -> ExitCode {
        drop(self.progress);
        let (failed, later) = (self.failed.get(), self.later.get());
        if failed + later == 0 {
            return ExitCode::SUCCESS;
        }
        note(&format!("{failed} failed and {later} not done; run the same command again to finish"));
        if failed > 0 { ExitCode::FAILURE } else { ExitCode::from(TIMED_OUT) }
    }
}

impl Observer for Tally {
    fn say(&self, line: &str) {
        self.progress.passing(line);
    }

    fn passing(&self, node: &str, news: &str) {
        self.progress.passing(&format!("{node}: {news}"));
    }

    fn finished(&self, node: &str, outcome: Result<&str, &Setback>) {
        let (count, line) = match outcome {
            Ok(state) => (None, format!("{node}: {state}")),
            Err(Setback::Later(cause)) => (Some(&self.later), format!("{node}: not done: {cause}")),
            Err(Setback::Failed(cause)) => (Some(&self.failed), format!("{node}: failed: {cause}")),
        };
        count.inspect(|count| count.update(|count| count + 1));
        self.progress.finished(&line);
    }
}
