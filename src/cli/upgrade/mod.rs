//! `holdfast upgrade`, `holdfast suspend` and `holdfast resume`.
//!
//! Each command resolves its arguments to a set of pods (`targets`), and POSTs to the subresource of the same name on
//! each pod's `PodUpgrade`. The servers do the rest, so a request outlives the command. With `--wait`, `upgrade` then
//! watches the pods until they are replaced (`wait`).

mod targets;
mod wait;

use std::process::ExitCode;
use std::time::Duration;

use clap::builder::StringValueParser;
use futures::{StreamExt, stream};
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde_json::json;

use self::targets::Targets;
use super::kube_flags::Scope;
use super::output::{note, say};
use super::selection::PodKey;
use super::{TIMED_OUT, time_limit};
use crate::k8s::describe_error;
use crate::parse::{Strict, parse_duration};
use crate::upgrade_api::{LATEST, Phase, PodUpgrade, PodUpgradeSpec};

const MAX_CONCURRENT_REQUESTS: usize = 8;

pub const UPGRADE_EXAMPLES: &str = "\
Examples:
  holdfast upgrade till-x7k2p --wait                  Upgrade one pod, and wait for its replacement
  holdfast upgrade till --node shop-17                Upgrade DaemonSet till on one node
  holdfast upgrade till --node-selector ring=canary   Upgrade it on the nodes with a label
  holdfast upgrade till --all-nodes --cancel          Withdraw its pending requests

Exit codes: 0 success, 1 a request was rejected or an upgrade failed, 3 timed out waiting.";

pub const SUSPEND_EXAMPLES: &str = "\
Examples:
  holdfast suspend till --node shop-17   Suspend upgrades of DaemonSet till on one node
  holdfast suspend till-x7k2p            The same, by naming its pod on that node";

pub const RESUME_EXAMPLES: &str = "\
Examples:
  holdfast resume till --node shop-17   Resume upgrades of DaemonSet till on one node
  holdfast resume till --all-nodes      Resume them on every node";

/// The flags that all three commands take.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    targets: Targets,
    /// Validate the request on the server without storing it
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

pub async fn suspend(options: Options, scope: Scope) -> anyhow::Result<ExitCode> {
    let responses = send_requests(&options, &scope, "suspend", &PodUpgradeSpec::default()).await?;
    Ok(exit_code(responses.all_accepted))
}

pub async fn resume(options: Options, scope: Scope) -> anyhow::Result<ExitCode> {
    let responses = send_requests(&options, &scope, "resume", &PodUpgradeSpec::default()).await?;
    Ok(exit_code(responses.all_accepted))
}

pub async fn upgrade(flags: Upgrade, scope: Scope) -> anyhow::Result<ExitCode> {
    let Upgrade { options, latest, revision, force, cancel } = flags;
    let revision = if latest { LATEST.into() } else { revision.unwrap_or_default() };
    let spec = PodUpgradeSpec { requested: !cancel, revision, force };
    let Responses { accepted, all_accepted } = send_requests(&options, &scope, "upgrade", &spec).await?;

    let outdated: Vec<_> = accepted.into_iter().filter(|pod| pod.status.phase != Phase::UpToDate).collect();
    if !options.wait || outdated.is_empty() {
        return Ok(exit_code(all_accepted));
    }

    let waiting = wait::until_upgraded(&scope, outdated);
    let Ok(result) = tokio::time::timeout(time_limit(options.timeout), waiting).await else {
        note("timed out; the upgrade requests are still pending");
        return Ok(ExitCode::from(TIMED_OUT));
    };
    let all_upgraded = result?;
    Ok(exit_code(all_accepted && all_upgraded))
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
) -> anyhow::Result<Responses> {
    let pods = options.targets.resolve(scope).await?;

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
