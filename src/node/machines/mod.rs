//! Deletes a Node once its provider has said, twice and plausibly, that its machine does not exist.

mod client;
mod ec2;
mod inventory;
mod provider;
mod report;
mod suspects;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client};
use serde_json::json;
use tracing::warn;

use self::client::Http;
use self::ec2::Ec2;
use self::inventory::Inventory;
use self::provider::{Key, Machine, Provider};
use self::report::{DELETED, GONE, HALTED, Reporter};
use self::suspects::{Suspects, Verdict};
use crate::cluster::events::Severity::{Normal, Warning};
use crate::cluster::{Cache, NodeFacts, describe};
use crate::keys::{self, node::SHUTDOWN_TAINT};

/// Lookups at a time, well within any provider's rate limit.
const CONCURRENCY: usize = 4;
const WITNESSES: usize = 3;

#[derive(Clone, clap::Args)]
#[group(id = "machines")]
#[command(next_help_heading = "Gone machines")]
pub struct Options {
    /// Who knows whether a machine exists: aws, or an inventory's URL [default: delete no Node]
    #[arg(long, value_name = "aws|URL", env = "HOLDFAST_MACHINE_PROVIDER")]
    machine_provider: Option<String>,
    /// How the providerIDs that the inventory answers for start, such as metal://
    #[arg(long, value_name = "PREFIX", env = "HOLDFAST_MACHINE_ID_PREFIX")]
    machine_id_prefix: Option<String>,
    /// File with a bearer token for the inventory
    #[arg(long, value_name = "FILE", env = "HOLDFAST_MACHINE_TOKEN_FILE")]
    machine_token_file: Option<PathBuf>,
    /// Only say what would be deleted or tainted
    #[arg(long, env = "HOLDFAST_MACHINE_DRY_RUN")]
    machine_dry_run: bool,
    /// Time between rounds of questions
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_MACHINE_INTERVAL", default_value = "30s", value_parser = keys::duration)]
    machine_interval: Duration,
    /// How long a machine must be gone before its Node is deleted
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_MACHINE_CONFIRM", default_value = "2m", value_parser = keys::duration)]
    machine_confirm: Duration,
    /// A younger Node is left alone, since its provider may not list it yet
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_MACHINE_MIN_AGE", default_value = "10m", value_parser = keys::duration)]
    machine_min_age: Duration,
    /// Delete nothing while more than this many seem gone within ten minutes
    #[arg(long, value_name = "COUNT", env = "HOLDFAST_MACHINE_MAX_GONE", default_value_t = 3)]
    machine_max_gone: usize,
}

/// `None` for `aws`.
pub fn inventory_of<'a>(provider: &'a str, prefix: Option<&'a str>) -> anyhow::Result<Option<(&'a str, &'a str)>> {
    match provider.trim() {
        name if name.eq_ignore_ascii_case("aws") => Ok(None),
        url if url.parse::<http::Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https"))) => {
            let prefix = prefix.map(str::trim).filter(|prefix| !prefix.is_empty());
            Ok(Some((
                url,
                prefix.context("an inventory needs --machine-id-prefix, which keeps it from judging others' Nodes")?,
            )))
        }
        other => bail!("--machine-provider {other:?} is unknown; use aws, or an http:// or https:// URL"),
    }
}

pub struct Reaper {
    provider: Provider,
    options: Options,
}

impl Reaper {
    /// `None` unless a provider is configured.
    pub fn new(options: Options) -> anyhow::Result<Option<Self>> {
        let Some(name) = options.machine_provider.as_deref().filter(|name| !name.is_empty()) else { return Ok(None) };
        let provider = match inventory_of(name, options.machine_id_prefix.as_deref())? {
            None => Provider::Ec2(Ec2::new(Http::new()?, reqsign_core::OsEnv)?),
            Some((url, prefix)) => {
                let token_file = options.machine_token_file.clone();
                Provider::Inventory(Inventory {
                    http: Http::new()?,
                    url: url.into(),
                    prefix: prefix.into(),
                    token_file,
                })
            }
        };
        Ok(Some(Self { provider, options }))
    }

    /// Runs on the leader. A new leader starts every confirmation again.
    pub async fn run(self: Arc<Self>, client: Client, cache: Arc<Cache>) {
        let (mut suspects, mut reporter) = (Suspects::default(), Reporter::new(client.clone()));
        loop {
            reporter.next_round();
            let mut nodes = cache.nodes();
            nodes.retain(|node| self.provider.answers_for(node));
            self.round(&Api::all(client.clone()), &nodes, &mut suspects, &mut reporter).await;
            tokio::time::sleep(self.options.machine_interval.max(Duration::from_millis(100))).await;
        }
    }

    async fn round(&self, api: &Api<Node>, nodes: &[Arc<NodeFacts>], suspects: &mut Suspects, reporter: &mut Reporter) {
        let signed = |time| SignedDuration::try_from(time).unwrap_or(SignedDuration::MAX);
        let is_old =
            |node: &NodeFacts| Timestamp::now().duration_since(node.created) >= signed(self.options.machine_min_age);
        let asked = nodes.iter().filter(|node| if node.ready { node.shut_down } else { is_old(node) });
        let asked: Vec<_> = asked.map(|node| self.state_of(node)).collect();
        let mut gone = Vec::new();
        for (node, answer) in stream::iter(asked).buffered(CONCURRENCY).collect::<Vec<_>>().await {
            match answer {
                Ok(Machine::Gone) => gone.push(node),
                Ok(Machine::Running) => self.taint(api, node, false).await,
                Ok(Machine::Stopped) => {
                    reporter.say(node, Normal, "MachineStopped", "its machine is stopped; the Node is kept").await;
                    self.taint(api, node, true).await;
                }
                Err(errors) => {
                    reporter.say(node, Warning, "MachineLookupFailed", &format!("the Node is kept: {errors}")).await
                }
            }
        }
        GONE.set(gone.len() as i64);

        let uids: Vec<_> = gone.iter().map(|node| node.uid.clone()).collect();
        let confirmed = match suspects.judge(
            &uids,
            signed(self.options.machine_confirm),
            self.options.machine_max_gone,
            Timestamp::now(),
        ) {
            Verdict::TooMany(count) => Err(format!(
                "{count} machines seem gone at once; check the provider's account and region, or raise --machine-max-gone"
            )),
            Verdict::Confirmed(uids) if !uids.is_empty() && self.denies_the_living(nodes).await => {
                Err("the provider also denies machines whose Nodes are ready; check its account and region".into())
            }
            Verdict::Confirmed(uids) => Ok(uids),
        };
        HALTED.set(confirmed.is_err().into());
        for node in gone {
            match &confirmed {
                Err(cause) => {
                    reporter.say(node, Warning, "MachineRemovalHalted", &format!("the Node is kept: {cause}")).await
                }
                Ok(uids) if !uids.contains(&node.uid) => {}
                Ok(_) if self.options.machine_dry_run => {
                    reporter
                        .say(node, Normal, "MachineGoneDryRun", "its machine is gone; the Node would be deleted")
                        .await;
                }
                Ok(_) => match delete(api, node).await {
                    Ok(false) => {}
                    Ok(true) => {
                        DELETED.inc();
                        suspects.note_deletion(Timestamp::now());
                        reporter
                            .say(
                                node,
                                Normal,
                                "MachineGone",
                                &format!("deleted the Node {}, whose machine is gone", node.name),
                            )
                            .await;
                    }
                    Err(error) => warn!(node = %node.name, error = describe(error), "cannot delete a Node"),
                },
            }
        }
    }

    async fn state_of<'a>(&self, node: &'a NodeFacts) -> (&'a NodeFacts, Result<Machine, String>) {
        (node, if node.ready { Ok(Machine::Running) } else { self.provider.look_up(node).await })
    }

    /// In a wrong account even one missing machine is one too many, so machines that surely exist are asked for too.
    async fn denies_the_living(&self, nodes: &[Arc<NodeFacts>]) -> bool {
        let mut living: Vec<_> = nodes
            .iter()
            .filter(|node| node.ready)
            .filter_map(|node| Some((node.edge, node.provider_id.as_deref()?)))
            .collect();
        living.sort_unstable();
        let mut denied = false;
        for (_, id) in living.into_iter().take(WITNESSES) {
            match self.provider.ask(Key::Id(id)).await {
                Ok(Machine::Gone) => denied = true,
                Ok(_) => return false,
                Err(_) => {}
            }
        }
        denied
    }

    async fn taint(&self, api: &Api<Node>, node: &NodeFacts, shut_down: bool) {
        if node.shut_down == shut_down || self.options.machine_dry_run {
            return;
        }
        let tainting = async {
            let live = api.get(node.name.as_str()).await?;
            let mut taints = live.spec.and_then(|spec| spec.taints).unwrap_or_default();
            taints.retain(|taint| taint.key != SHUTDOWN_TAINT);
            taints.extend(shut_down.then(|| Taint {
                key: SHUTDOWN_TAINT.into(),
                effect: "NoSchedule".into(),
                ..Default::default()
            }));
            let patch = json!({"metadata": {"uid": node.uid, "resourceVersion": live.metadata.resource_version}, "spec": {"taints": taints}});
            api.patch(node.name.as_str(), &PatchParams::default(), &Patch::Merge(patch)).await
        };
        if let Err(error) = tainting.await {
            warn!(node = %node.name, error = describe(error), "cannot change the shutdown taint");
        }
    }
}

/// Whether it was still the Node that was asked about, and still not ready.
async fn delete(api: &Api<Node>, node: &NodeFacts) -> kube::Result<bool> {
    let Some(live) = api.get_opt(node.name.as_str()).await?.filter(|live| live.metadata.deletion_timestamp.is_none())
    else {
        return Ok(false);
    };
    let this_one =
        Preconditions { uid: Some(node.uid.to_string()), resource_version: live.metadata.resource_version.clone() };
    let live = NodeFacts::from(live);
    if live.ready || (&live.uid, &live.provider_id, live.edge) != (&node.uid, &node.provider_id, node.edge) {
        return Ok(false);
    }
    api.delete(node.name.as_str(), &DeleteParams::default().preconditions(this_one)).await.map(|_| true)
}
