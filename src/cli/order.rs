//! `upgrade`, `suspend` and `resume`.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::TIMED_OUT;
use super::fleet::{Pods, Selection, key, strip_daemon_set};
use super::kube_flags::{Scope, object_name};
use super::output::{Progress, note, say};
use crate::cluster::describe;
use crate::keys::duration;
use crate::upgrade::{LATEST, Phase, PodUpgrade, PodUpgradeSpec, Verb};

const CONCURRENCY: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    /// Pods; or one DaemonSet, with --node, --node-selector or --all-nodes
    #[arg(required = true, value_name = "POD|DAEMONSET")]
    targets: Vec<String>,
    /// The DaemonSet's pods on these nodes
    #[arg(long, value_name = "NAME", value_delimiter = ',', group = "nodes")]
    node: Vec<String>,
    /// The DaemonSet's pods on nodes with these labels, as in ring=canary
    #[arg(short = 'l', long, visible_alias = "selector", value_name = "SELECTOR", group = "nodes")]
    node_selector: Option<String>,
    /// All of the DaemonSet's pods
    #[arg(long, group = "nodes")]
    all_nodes: bool,
    /// Check the request and record nothing
    #[arg(long)]
    dry_run: bool,
    /// Wait until the new pods are ready; a suspension or resumption is in force at once
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Give up waiting after this long; the request stands [default: never]
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "wait")]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Upgrade {
    #[command(flatten)]
    options: Options,
    /// Upgrade to whichever revision is newest when the node is ready, rather than lapsing at the next release
    #[arg(long)]
    latest: bool,
    /// Refuse unless this is the newest revision
    #[arg(long, value_name = "HASH", conflicts_with = "latest")]
    revision: Option<String>,
    /// Do not ask the node's agent: pass an inhibit file or a dead agent
    #[arg(long)]
    force: bool,
    /// Withdraw the request
    #[arg(long, conflicts_with_all = ["latest", "revision", "force", "wait"])]
    cancel: bool,
}

pub async fn hold(verb: Verb, options: Options, scope: Scope) -> anyhow::Result<ExitCode> {
    let subresource = if verb == Verb::Suspend { "suspend" } else { "resume" };
    let (_, all_taken) = send(&options, &scope, subresource, &PodUpgradeSpec::default()).await?;
    Ok(if all_taken { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn upgrade(
    Upgrade { options, latest, revision, force, cancel }: Upgrade,
    scope: Scope,
) -> anyhow::Result<ExitCode> {
    let revision = if latest { LATEST.into() } else { revision.unwrap_or_default() };
    let (mut taken, all_taken) =
        send(&options, &scope, "upgrade", &PodUpgradeSpec { requested: !cancel, revision, force }).await?;
    taken.retain(|pod| pod.status.phase != Phase::UpToDate);
    let mut succeeded = all_taken;
    if options.wait && !taken.is_empty() {
        let limit = options.timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(Duration::MAX);
        let Ok(waited) = tokio::time::timeout(limit, wait(&scope, taken)).await else {
            note("timed out; the requests stand");
            return Ok(ExitCode::from(TIMED_OUT));
        };
        succeeded &= waited?;
    }
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The pods for which the call was accepted, and whether that is all of them.
async fn send(
    options: &Options,
    scope: &Scope,
    subresource: &str,
    spec: &PodUpgradeSpec,
) -> anyhow::Result<(Vec<PodUpgrade>, bool)> {
    let (params, body) = (PostParams { dry_run: options.dry_run, ..Default::default() }, json!({"spec": spec}));
    let call = async |(namespace, name): (String, String)| {
        let api = Api::<PodUpgrade>::namespaced(scope.client.clone(), &namespace);
        let result: kube::Result<PodUpgrade> = api.create_subresource(subresource, &name, &params, &body).await;
        result.map_err(|error| format!("error: {name}: {}", describe(error)))
    };
    let mut results = stream::iter(options.resolve(scope).await?).map(call).buffered(CONCURRENCY);
    let (mut taken, mut all_taken) = (Vec::new(), true);
    while let Some(result) = results.next().await {
        match result {
            Ok(pod) => {
                say(&format!("{}{}", line(&pod), if options.dry_run { " (dry run)" } else { "" }));
                taken.push(pod);
            }
            Err(message) => {
                note(&message);
                all_taken = false;
            }
        }
    }
    Ok((taken, all_taken))
}

fn line(pod: &PodUpgrade) -> String {
    let (name, status) = (pod.name_any(), &pod.status);
    format!("{name} on {}: {}, {}", status.node, status.phase, status.message).trim_end_matches([',', ' ']).into()
}

impl Options {
    /// Each pod's namespace and name. Nothing is sent unless every name is understood.
    async fn resolve(&self, scope: &Scope) -> anyhow::Result<BTreeSet<(String, String)>> {
        if self.node.is_empty() && self.node_selector.is_none() && !self.all_nodes {
            return self.named_pods(scope).await;
        }
        let [target] = &self.targets[..] else { bail!("name one DaemonSet to go with the nodes, or name pods only") };
        let mut pods = Selection::of(scope, target).await?.list().await?;
        let mut nodes: BTreeSet<_> =
            self.node.iter().flat_map(|names| names.split_whitespace()).map(str::to_owned).collect();
        if let Some(node) = nodes.iter().find(|node| pods.iter().all(|pod| pod.status.node != **node)) {
            bail!("{target} has no pod on node {node}");
        }
        if let Some(selector) = &self.node_selector {
            ensure!(!selector.trim().is_empty(), "the node selector is empty; for every node, use --all-nodes");
            let selected =
                Api::<Node>::all(scope.client.clone()).list_metadata(&ListParams::default().labels(selector)).await?;
            nodes = selected.iter().map(ResourceExt::name_any).collect();
        }
        pods.retain(|pod| self.all_nodes || nodes.contains(&pod.status.node));
        ensure!(!pods.is_empty(), "{target} has no pod on any such node");
        Ok(pods.iter().map(key).collect())
    }

    async fn named_pods(&self, scope: &Scope) -> anyhow::Result<BTreeSet<(String, String)>> {
        // It also tells, in plain words, when Holdfast is not there. A caller may lack the right to list.
        let known = Selection::all(scope).list().await;
        let mut pods = BTreeSet::new();
        for target in &self.targets {
            let is_daemon_set = |name: &str| known.iter().flatten().any(|pod| pod.status.daemon_set == name);
            if strip_daemon_set(target).is_some() || is_daemon_set(target) {
                bail!("{target} is a DaemonSet; say on which nodes with --node, --node-selector or --all-nodes");
            }
            let kinds = ["pod", "pods", "po", "podupgrade.holdfast.dev", "pods.holdfast.dev"];
            let name = target
                .split_once('/')
                .filter(|(kind, _)| kinds.contains(kind))
                .map_or(target.as_str(), |(_, name)| name);
            let name = object_name(name).map_err(|rule| anyhow!("{target:?} names no pod: {rule}"))?;
            let namespace = match (&scope.namespace, &known) {
                (_, Err(error)) if scope.namespace.is_none() || error.to_string().starts_with("Holdfast") => {
                    bail!("{error}")
                }
                (Some(namespace), _) => namespace.clone(),
                (None, _) => match &known.iter().flatten().filter(|pod| pod.name_any() == name).collect::<Vec<_>>()[..]
                {
                    [pod] => key(pod).0,
                    [] => bail!("there is no managed pod {name} in any namespace"),
                    _ => bail!("several namespaces have a pod {name}; choose one with -n"),
                },
            };
            pods.insert((namespace, name));
        }
        Ok(pods)
    }
}

enum Standing {
    Done(String),
    Failed(String),
    Pending(String),
}

fn standing(asked: &PodUpgrade, pods: &Pods) -> Standing {
    let (name, node) = (asked.name_any(), &asked.status.node);
    if let Some(pod) = pods.get(&key(asked)).filter(|pod| pod.metadata.uid == asked.metadata.uid) {
        return match pod.status.phase {
            _ if pod.metadata.deletion_timestamp.is_some() => {
                Standing::Pending(format!("{name} on {node}: terminating"))
            }
            Phase::UpToDate => Standing::Done(line(pod)),
            Phase::Failed | Phase::Suspended => Standing::Failed(line(pod)),
            _ if !pod.spec.requested => Standing::Failed(format!("{}; the request lapsed or was withdrawn", line(pod))),
            _ => Standing::Pending(line(pod)),
        };
    }
    let same_place = |pod: &&PodUpgrade| {
        (pod.namespace(), &pod.status.daemon_set, &pod.status.node)
            == (asked.namespace(), &asked.status.daemon_set, node)
    };
    match pods.values().find(same_place) {
        Some(new) if new.status.ready => Standing::Done(format!(
            "{name} on {node}: replaced by {}, at revision {}",
            new.name_any(),
            new.status.current_revision
        )),
        Some(new) if !new.status.failure.is_empty() => {
            Standing::Failed(format!("{} on {node}: {}", new.name_any(), new.status.failure))
        }
        Some(new) => Standing::Pending(format!("{} on {node}: starting", new.name_any())),
        None => Standing::Pending(format!("{name} on {node}: waiting for the new pod")),
    }
}

/// Whether every upgrade succeeded.
async fn wait(scope: &Scope, asked: Vec<PodUpgrade>) -> anyhow::Result<bool> {
    let progress = Progress::new(asked.len())?;
    let mut open: Vec<_> = asked.into_iter().map(|pod| (line(&pod), pod)).collect();
    let (mut pods, _following) = Selection::all(scope).follow();
    let mut succeeded = true;
    while !open.is_empty() {
        pods.changed().await?;
        let pods = pods.borrow_and_update();
        open.retain_mut(|(said, asked)| match standing(asked, &pods) {
            Standing::Pending(line) => {
                if line != *said {
                    progress.passing(&line);
                    *said = line;
                }
                true
            }
            Standing::Done(line) => {
                progress.finished(&line);
                false
            }
            Standing::Failed(line) => {
                progress.finished(&line);
                succeeded = false;
                false
            }
        });
    }
    Ok(succeeded)
}
