//! Resolves the arguments of `upgrade`, `rollback`, `suspend` and `resume` to a set of pods.
//!
//! The user names either pods, or one DaemonSet and some of its nodes. All arguments are resolved before the first
//! request is sent, so a command with an argument that cannot be resolved changes nothing.

use std::collections::BTreeSet;

use anyhow::{anyhow, bail, ensure};
use kube::ResourceExt;

use crate::cli::kube_flags::{Scope, parse_object_name};
use crate::cli::output::note;
use crate::cli::selection::{ListError, PodKey, Selection, strip_daemon_set_kind};
use crate::parse;
use crate::upgrade_api::PodUpgrade;

/// The kinds that may precede a pod's name, as in the output of `kubectl get -o name`.
const POD_KINDS: [&str; 5] = ["pod", "pods", "po", "podupgrade.holdfast.dev", "pods.holdfast.dev"];

/// The arguments that choose the pods.
#[derive(clap::Args)]
pub struct Targets {
    /// One or more pods, or one DaemonSet together with --node, --node-selector or --all-nodes
    #[arg(required = true, value_name = "POD|DAEMONSET")]
    targets: Vec<String>,
    /// Select the DaemonSet's pods on these nodes (comma-separated)
    #[arg(long, value_name = "NAME", value_delimiter = ',', group = "nodes")]
    node: Vec<String>,
    /// Select the DaemonSet's pods on the nodes that match this label selector, such as ring=canary
    #[arg(short = 'l', long, visible_alias = "selector", value_name = "SELECTOR", group = "nodes")]
    node_selector: Option<String>,
    /// Select all of the DaemonSet's pods
    #[arg(long, group = "nodes")]
    all_nodes: bool,
}

/// Which of the pods that `--node-selector` or `--all-nodes` finds are meant.
#[derive(Clone, Copy, PartialEq)]
pub enum PodFilter {
    All,
    /// A rollback of a whole group must not take the nodes that never got the newest revision further back.
    OnNewestRevision,
}

impl Targets {
    pub async fn resolve(&self, scope: &Scope, filter: PodFilter) -> anyhow::Result<BTreeSet<PodKey>> {
        let selects_nodes = !self.node.is_empty() || self.node_selector.is_some() || self.all_nodes;
        if selects_nodes { self.daemon_set_pods(scope, filter).await } else { self.named_pods(scope).await }
    }

    /// The pods that the named DaemonSet has on the selected nodes.
    async fn daemon_set_pods(&self, scope: &Scope, filter: PodFilter) -> anyhow::Result<BTreeSet<PodKey>> {
        let [daemon_set] = &self.targets[..] else {
            bail!("--node, --node-selector and --all-nodes take exactly one DaemonSet; to name pods, leave them out");
        };
        let selection = Selection::of_daemon_set(scope, daemon_set).await?;

        let mut pods = match &self.node_selector {
            Some(selector) => {
                ensure!(!selector.trim().is_empty(), "the node selector is empty; for every node, use --all-nodes");
                selection.list_on_nodes(selector).await?
            }
            None => selection.list().await?,
        };
        if !self.node.is_empty() {
            let nodes = self.named_nodes(daemon_set, &pods)?;
            pods.retain(|pod| nodes.contains(&pod.status.node));
        }
        ensure!(!pods.is_empty(), "{daemon_set} has no pod on any of the selected nodes");

        if filter == PodFilter::OnNewestRevision && self.node.is_empty() {
            let is_older = |pod: &mut PodUpgrade| {
                !pod.status.rollback && pod.status.current_revision != pod.status.target_revision
            };
            let skipped = pods.extract_if(.., is_older).count();
            if skipped > 0 {
                note(&format!(
                    "Nodes that do not run the newest revision are left as they are: {skipped} of the selected."
                ));
            }
        }
        Ok(pods.iter().map(PodKey::of).collect())
    }

    /// The values of `--node`. Each must be the node of one of `pods`.
    fn named_nodes(&self, daemon_set: &str, pods: &[PodUpgrade]) -> anyhow::Result<BTreeSet<String>> {
        let names = parse::node_names(&self.node.join(",")).map_err(anyhow::Error::msg)?;
        let nodes = BTreeSet::from_iter(names);
        for node in &nodes {
            let has_pod = pods.iter().any(|pod| pod.status.node == *node);
            ensure!(has_pod, "{daemon_set} has no pod on node {node}");
        }
        Ok(nodes)
    }

    /// The pods that the arguments name directly.
    async fn named_pods(&self, scope: &Scope) -> anyhow::Result<BTreeSet<PodKey>> {
        // The list tells a DaemonSet's name from a pod's, finds namespaces, and shows whether Holdfast is running.
        let listed = Selection::all(scope).list().await;
        let managed_pods = listed.as_deref().unwrap_or_default();

        let mut pods = BTreeSet::new();
        for target in &self.targets {
            let name = parse_pod_name(target, managed_pods)?;
            let namespace = match (&scope.namespace, &listed) {
                // The user may have the RBAC permission to upgrade a pod without the permission to list pods.
                (Some(namespace), Ok(_) | Err(ListError::Other(_))) => namespace.clone(),
                (None, Ok(_)) => find_namespace(&name, managed_pods)?,
                (_, Err(error)) => return Err(error.clone().into()),
            };
            pods.insert(PodKey { namespace, name });
        }
        Ok(pods)
    }
}

/// Reads `NAME` or `pod/NAME`. Fails if the argument names a DaemonSet.
fn parse_pod_name(target: &str, managed_pods: &[PodUpgrade]) -> anyhow::Result<String> {
    let has_daemon_set_kind = strip_daemon_set_kind(target).is_some();
    let is_daemon_set_name = managed_pods.iter().any(|pod| pod.status.daemon_set == target);
    if has_daemon_set_kind || is_daemon_set_name {
        bail!("{target} is a DaemonSet; choose its nodes with --node, --node-selector or --all-nodes");
    }

    let name = match target.split_once('/') {
        Some((kind, name)) if POD_KINDS.contains(&kind) => name,
        _ => target,
    };
    parse_object_name(name).map_err(|rule| anyhow!("{target:?} is not a valid pod name: {rule}"))
}

/// The namespace of the only managed pod with this name.
fn find_namespace(name: &str, managed_pods: &[PodUpgrade]) -> anyhow::Result<String> {
    let matching: Vec<_> = managed_pods.iter().filter(|pod| pod.name_any() == name).collect();
    match matching[..] {
        [pod] => Ok(pod.namespace().unwrap_or_default()),
        [] => bail!("there is no managed pod {name} in any namespace"),
        _ => bail!("several namespaces have a pod {name}; choose one with -n"),
    }
}
