//! `holdfast upgrade`, `holdfast rollback`, `holdfast suspend` and `holdfast resume`.
//!
//! Each command resolves its arguments to a set of pods (`targets`), and POSTs to the subresource of the same name on
//! each pod's `PodUpgrade`. The servers do the rest, so a request outlives the command. With `--wait`, the first two
//! then watch the pods until they are replaced (`wait`).

mod targets;
mod wait;

use std::process::ExitCode;
use std::time::Duration;

use clap::builder::StringValueParser;
use futures::{StreamExt, stream};
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde_json::json;

use self::targets::{PodFilter, Targets};
use super::kube_flags::Scope;
use super::output::{note, say};
use super::selection::PodKey;
use super::{TIMED_OUT, time_limit};
use crate::k8s::describe_error;
use crate::parse::{Strict, parse_duration};
use crate::upgrade_api::{LATEST, Phase, PodUpgrade, PodUpgradeSpec, Suspension};

const MAX_CONCURRENT_REQUESTS: usize = 8;

pub const UPGRADE_EXAMPLES: &str = "\
Examples:
  holdfast upgrade till-x7k2p --wait                  Upgrade one pod, and wait for its replacement
  holdfast upgrade till --node shop-17                Upgrade DaemonSet till on one node
  holdfast upgrade till --node-selector ring=canary   Upgrade it on the nodes with a label
  holdfast upgrade till --all-nodes --cancel          Withdraw its pending requests

Exit codes: 0 success, 1 a request was rejected or an upgrade failed, 3 timed out waiting.";

pub const ROLLBACK_EXAMPLES: &str = "\
Examples:
  holdfast rollback till --node shop-17 --wait            Put one node back on the revision that it ran before
  holdfast rollback till --node shop-17 --to-revision 3   Choose a revision from holdfast rollout history
  holdfast rollback till --all-nodes --dry-run            Show what would happen on the nodes with the newest revision

Exit codes: 0 success, 1 a request was rejected or a rollback failed, 3 timed out waiting.";

pub const SUSPEND_EXAMPLES: &str = "\
Examples:
  holdfast suspend till --node shop-17 --reason stocktaking   Suspend upgrades of DaemonSet till on one node
  holdfast suspend till-x7k2p                                 The same, by naming its pod on that node";

pub const RESUME_EXAMPLES: &str = "\
Examples:
  holdfast resume till --node shop-17   Resume upgrades of DaemonSet till on one node
  holdfast resume till --all-nodes      Resume them on every node";

/// The flags that all four commands take.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    targets: Targets,
    /// Show what the request would do, without storing it
    #[arg(long)]
    dry_run: bool,
    /// Wait until the new pods are ready (suspend and resume take effect at once, so they never wait)
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Stop waiting after this long, such as 10m; the request stays pending [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = Strict(parse_duration), requires = "wait")]
    timeout: Option<Duration>,
}

/// The flags of `holdfast upgrade`.
#[derive(clap::Args)]
pub struct Upgrade {
    #[command(flatten)]
    options: Options,
    /// Upgrade to whichever revision is newest when the node is ready; otherwise a newer revision expires the request
    #[arg(long)]
    latest: bool,
    /// Fail unless this is the DaemonSet's newest revision (TARGET in `holdfast status`)
    #[arg(long, value_name = "HASH", value_parser = Strict(StringValueParser::new()), conflicts_with = "latest")]
    revision: Option<String>,
    /// Skip the approval of the node's agent, to get past an inhibit file or an agent that is down
    #[arg(long)]
    force: bool,
    /// Withdraw a pending upgrade request
    #[arg(long, conflicts_with_all = ["latest", "revision", "force", "wait"])]
    cancel: bool,
}

/// The flags of `holdfast rollback`.
#[derive(clap::Args)]
pub struct Rollback {
    #[command(flatten)]
    options: Options,
    /// The revision's number or hash, from `holdfast rollout history` [default: the one that each node ran before]
    #[arg(long, value_name = "REVISION", value_parser = Strict(StringValueParser::new()))]
    to_revision: Option<String>,
    /// Skip the approval of the node's agent, to get past an inhibit file or an agent that is down
    #[arg(long)]
    force: bool,
    /// Withdraw a pending rollback request
    #[arg(long, conflicts_with_all = ["to_revision", "force", "wait"])]
    cancel: bool,
}

/// The flags of `holdfast suspend`.
#[derive(clap::Args)]
pub struct Suspend {
    #[command(flatten)]
    options: Options,
    /// Why upgrades are suspended, in up to 200 characters; `holdfast status` shows it
    #[arg(long, value_name = "TEXT", value_parser = Suspension::parse_reason)]
    reason: Option<String>,
}

pub async fn suspend(Suspend { options, reason }: Suspend, scope: Scope) -> anyhow::Result<ExitCode> {
    let spec = PodUpgradeSpec { reason: reason.unwrap_or_default(), ..Default::default() };
    let responses = send_requests(&options, &scope, "suspend", &spec, PodFilter::All).await?;
    Ok(exit_code(responses.all_accepted))
}

pub async fn resume(options: Options, scope: Scope) -> anyhow::Result<ExitCode> {
    let responses = send_requests(&options, &scope, "resume", &PodUpgradeSpec::default(), PodFilter::All).await?;
    Ok(exit_code(responses.all_accepted))
}

pub async fn upgrade(flags: Upgrade, scope: Scope) -> anyhow::Result<ExitCode> {
    let Upgrade { options, latest, revision, force, cancel } = flags;
    let revision = if latest { LATEST.into() } else { revision.unwrap_or_default() };
    let spec = PodUpgradeSpec { requested: !cancel, revision, force, ..Default::default() };

    let mut responses = send_requests(&options, &scope, "upgrade", &spec, PodFilter::All).await?;
    responses.accepted.retain(|pod| pod.status.phase != Phase::UpToDate);
    wait_if_asked(&options, &scope, "upgrade", responses).await
}

pub async fn rollback(flags: Rollback, scope: Scope) -> anyhow::Result<ExitCode> {
    let Rollback { options, to_revision, force, cancel } = flags;
    let names_no_revision = to_revision.as_ref().is_none_or(|revision| matches!(revision.trim(), "" | "0"));
    let filter = if names_no_revision { PodFilter::OnNewestRevision } else { PodFilter::All };
    let revision = to_revision.unwrap_or_default();
    let spec = PodUpgradeSpec { requested: !cancel, revision, force, ..Default::default() };

    let mut responses = send_requests(&options, &scope, "rollback", &spec, filter).await?;
    responses.accepted.retain(|pod| pod.spec.requested);
    wait_if_asked(&options, &scope, "rollback", responses).await
}

async fn wait_if_asked(
    options: &Options,
    scope: &Scope,
    action: &str,
    responses: Responses,
) -> anyhow::Result<ExitCode> {
    let Responses { accepted, all_accepted } = responses;
    if !options.wait || accepted.is_empty() {
        return Ok(exit_code(all_accepted));
    }

    let waiting = wait::until_replaced(scope, accepted);
    let Ok(result) = tokio::time::timeout(time_limit(options.timeout), waiting).await else {
        note(&format!("timed out; the {action} requests are still pending"));
        return Ok(ExitCode::from(TIMED_OUT));
    };
    let all_replaced = result?;
    Ok(exit_code(all_accepted && all_replaced))
}

fn exit_code(succeeded: bool) -> ExitCode {
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// What the servers answered to a command's requests.
struct Responses {
    /// The pods whose request was accepted, in their state after it.
    accepted: Vec<PodUpgrade>,
    all_accepted: bool,
}

/// POSTs `spec` to a subresource of each target pod, and prints each response. One rejection does not stop the rest.
async fn send_requests(
    options: &Options,
    scope: &Scope,
    subresource: &str,
    spec: &PodUpgradeSpec,
    filter: PodFilter,
) -> anyhow::Result<Responses> {
    let pods = options.targets.resolve(scope, filter).await?;

    let params = PostParams { dry_run: options.dry_run, ..Default::default() };
    let body = json!({"spec": spec});
    let send = async |pod: PodKey| {
        let api = Api::<PodUpgrade>::namespaced(scope.client.clone(), &pod.namespace);
        let result: kube::Result<PodUpgrade> = api.create_subresource(subresource, &pod.name, &params, &body).await;
        (pod.name, result)
    };
    let mut results = stream::iter(pods).map(send).buffered(MAX_CONCURRENT_REQUESTS);

    let suffix = if options.dry_run { " (dry run)" } else { "" };
    let mut responses = Responses { accepted: Vec::new(), all_accepted: true };
    while let Some((name, result)) = results.next().await {
        match result {
            Ok(pod) => {
                say(&format!("{}{suffix}", status_line(&pod)));
                responses.accepted.push(pod);
            }
            Err(error) => {
                note(&format!("error: {name}: {}", describe_error(error)));
                responses.all_accepted = false;
            }
        }
    }
    Ok(responses)
}

/// Formats a pod as `NAME on NODE: PHASE, MESSAGE`. The message may be empty.
fn status_line(pod: &PodUpgrade) -> String {
    let status = &pod.status;
    let line = format!("{} on {}: {}, {}", pod.name_any(), status.node, status.phase, status.message);
    line.trim_end_matches([',', ' ']).to_owned()
}
