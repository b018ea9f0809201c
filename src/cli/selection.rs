//! Resolves the DaemonSet that a command names, and lists or watches its pods.
//!
//! Pods are read as `PodUpgrade` objects from Holdfast's aggregated API, which serves only the pods of managed
//! DaemonSets.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::ListParams;
use kube::core::Selector;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::kube_flags::{Scope, parse_object_name};
use crate::control_plane::upgrade::rollout::read_report;
use crate::k8s::{self, Update, describe_error, status_code};
use crate::keys;
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::{NODE_SELECTOR, PodUpgrade};

/// How long to wait for the rollout controller to update the pods of a DaemonSet that changed a moment ago.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);
const CATCH_UP_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Why a list request to the API group `holdfast.dev` failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ListError {
    /// kube-apiserver does not know the API group.
    #[error("Holdfast is not installed in this cluster; run holdfast install")]
    NotInstalled,
    /// The API group is registered, but no server replica is available.
    #[error("Holdfast's servers do not answer; see kubectl -n {} get pods", keys::NAMESPACE)]
    Unavailable,
    /// Any other failure, such as a missing RBAC permission. Other requests may still succeed.
    #[error("{0}")]
    Other(String),
}

impl From<kube::Error> for ListError {
    fn from(error: kube::Error) -> Self {
        match status_code(&error) {
            Some(404) => Self::NotInstalled,
            Some(503) => Self::Unavailable,
            _ => Self::Other(describe_error(error)),
        }
    }
}

/// The name in `daemonset/NAME`, with the kind in any spelling that kubectl accepts.
pub fn strip_daemon_set_kind(target: &str) -> Option<&str> {
    let (kind, name) = target.split_once('/')?;
    let kind = kind.to_ascii_lowercase();
    let is_daemon_set = matches!(kind.trim_end_matches(".apps"), "ds" | "daemonset" | "daemonsets");
    is_daemon_set.then_some(name)
}

/// Finds the DaemonSet given as `NAME` or `daemonset/NAME`. Fails unless Holdfast manages it.
pub async fn managed_daemon_set(scope: &Scope, target: &str) -> anyhow::Result<DaemonSet> {
    let name = strip_daemon_set_kind(target).unwrap_or(target);
    let name = parse_object_name(name).map_err(|rule| anyhow!("{target:?} is not a valid DaemonSet name: {rule}"))?;

    // Unlike a get, a list also works across namespaces.
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    let mut found = scope.api::<DaemonSet>().list(&by_name).await?.items;
    ensure!(found.len() <= 1, "several namespaces have a DaemonSet {name}; choose one with -n");
    let Some(daemon_set) = found.pop() else { bail!("there is no DaemonSet {name} {}", scope.describe()) };

    let policy = Policy::of(&daemon_set);
    if !policy.is_managed() {
        let no_annotation = format!("it has no annotation {}", keys::daemon_set::UPGRADE_STRATEGY);
        let cause = policy.problems.first().unwrap_or(&no_annotation);
        bail!("Holdfast does not manage DaemonSet {name}: {cause}");
    }
    Ok(daemon_set)
}

/// Whether the rollout controller has reported on the DaemonSet's current generation.
fn is_observed(daemon_set: &DaemonSet) -> bool {
    let observed_generation = read_report(daemon_set).map(|report| report.generation);
    observed_generation >= daemon_set.metadata.generation
}

/// If the DaemonSet has just changed, waits briefly for the rollout controller, so that a command that follows
/// `kubectl set image` does not find the pods up to date.
pub async fn until_observed(scope: &Scope, mut daemon_set: DaemonSet) -> anyhow::Result<DaemonSet> {
    let scope = Scope { namespace: daemon_set.namespace(), ..scope.clone() };
    let started = Instant::now();
    while !is_observed(&daemon_set) && started.elapsed() < CATCH_UP_TIMEOUT {
        sleep(CATCH_UP_POLL_INTERVAL).await;
        daemon_set = managed_daemon_set(&scope, &daemon_set.name_any()).await?;
    }
    Ok(daemon_set)
}

/// Identifies a pod by name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodKey {
    pub namespace: String,
    pub name: String,
}

impl PodKey {
    pub fn of(pod: &PodUpgrade) -> Self {
        Self { namespace: pod.namespace().unwrap_or_default(), name: pod.name_any() }
    }
}

pub type Pods = BTreeMap<PodKey, PodUpgrade>;

/// The set of managed pods that a command is about.
#[derive(Clone)]
pub struct Selection {
    api: Api<PodUpgrade>,
    labels: Selector,
    /// The pods' owner. Labels are not enough, since the selectors of two DaemonSets can overlap.
    daemon_set: Option<String>,
}

impl Selection {
    /// Selects every managed pod in the scope.
    pub fn all(scope: &Scope) -> Self {
        Self { api: scope.api(), labels: Selector::default(), daemon_set: None }
    }

    /// Selects the pods of one managed DaemonSet, once the rollout controller has seen its latest change.
    pub async fn of_daemon_set(scope: &Scope, target: &str) -> anyhow::Result<Self> {
        let daemon_set = until_observed(scope, managed_daemon_set(scope, target).await?).await?;
        let scope = Scope { namespace: daemon_set.namespace(), ..scope.clone() };

        let name = daemon_set.name_any();
        let labels = daemon_set.spec.and_then(|spec| Selector::try_from(spec.selector).ok());
        Ok(Self { api: scope.api(), labels: labels.unwrap_or_default(), daemon_set: Some(name) })
    }

    fn includes(&self, pod: &PodUpgrade) -> bool {
        self.daemon_set.as_ref().is_none_or(|name| *name == pod.status.daemon_set)
    }

    /// Lists the pods, sorted by namespace, DaemonSet and node.
    pub async fn list(&self) -> Result<Vec<PodUpgrade>, ListError> {
        let params = ListParams::default().labels_from(&self.labels);
        Ok(self.select_and_sort(self.api.list(&params).await?.items))
    }

    /// Lists the pods on the nodes that match a label selector. It needs no permission to read Nodes.
    pub async fn list_on_nodes(&self, node_selector: &str) -> Result<Vec<PodUpgrade>, ListError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct List {
            node_selector: Option<String>,
            items: Vec<PodUpgrade>,
        }

        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("labelSelector", &self.labels.to_string())
            .append_pair(NODE_SELECTOR, node_selector)
            .finish();
        let request = http::Request::get(format!("{}?{query}", self.api.resource_url())).body(Vec::new());
        let list: List = self.api.clone().into_client().request(request.map_err(kube::Error::HttpError)?).await?;

        match list.node_selector {
            Some(_) => Ok(self.select_and_sort(list.items)),
            None => Err(ListError::Other("the servers are too old for a node selector; upgrade Holdfast".into())),
        }
    }

    fn select_and_sort(&self, mut pods: Vec<PodUpgrade>) -> Vec<PodUpgrade> {
        pods.retain(|pod| self.includes(pod));
        pods.sort_by_cached_key(|pod| (pod.namespace(), pod.status.daemon_set.clone(), pod.status.node.clone()));
        pods
    }

    /// Watches the pods until the handle is dropped. The receiver's first change is the initial list.
    pub fn watch(self) -> (watch::Receiver<Pods>, AbortOnDropHandle<()>) {
        let (sender, receiver) = watch::channel(Pods::new());
        let api = self.api.clone();
        let config = watcher::Config::default().labels_from(&self.labels);

        let on_update = move |update| sender.send_modify(|pods| self.apply(update, pods));
        let task = tokio::spawn(k8s::watch_all(api, config, |pod| pod, on_update));
        (receiver, AbortOnDropHandle::new(task))
    }

    fn apply(&self, update: Update<PodUpgrade>, pods: &mut Pods) {
        match update {
            Update::Listed(all) => {
                let selected = all.into_iter().filter(|pod| self.includes(pod));
                *pods = selected.map(|pod| (PodKey::of(&pod), pod)).collect();
            }
            Update::Applied(pod) if self.includes(&pod) => {
                pods.insert(PodKey::of(&pod), pod);
            }
            Update::Applied(pod) | Update::Deleted(pod) => {
                pods.remove(&PodKey::of(&pod));
            }
        }
    }
}
