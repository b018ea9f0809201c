//! Finds the DaemonSets and pods that a command names, and follows them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::ListParams;
use kube::core::Selector;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::kube_flags::{Scope, object_name};
use crate::cluster::{self, Update, describe, refusal_code};
use crate::keys;
use crate::upgrade::PodUpgrade;
use crate::upgrade::policy::Policy;
use crate::upgrade::rollout::read_report;

/// How long the leader gets to mark the pods of a release that was made a moment ago.
const CATCH_UP: Duration = Duration::from_secs(3);

/// The name in `daemonset/NAME`, however kubectl would let it be spelled.
pub fn strip_daemon_set(target: &str) -> Option<&str> {
    let (kind, name) = target.split_once('/')?;
    let kind = kind.to_ascii_lowercase();
    ["ds", "daemonset", "daemonsets"].contains(&kind.trim_end_matches(".apps")).then_some(name)
}

/// A DaemonSet that Holdfast manages, from `NAME` or `daemonset/NAME`.
pub async fn daemon_set(scope: &Scope, target: &str) -> anyhow::Result<DaemonSet> {
    let name = object_name(strip_daemon_set(target).unwrap_or(target))
        .map_err(|rule| anyhow!("{target:?} names no DaemonSet: {rule}"))?;
    let mut found =
        scope.api::<DaemonSet>().list(&ListParams::default().fields(&format!("metadata.name={name}"))).await?.items;
    ensure!(found.len() <= 1, "several namespaces have a DaemonSet {name}; choose one with -n");
    let Some(found) = found.pop() else { bail!("there is no DaemonSet {name} {}", scope.place()) };
    let policy = Policy::of(&found);
    let lacking = format!("it has no annotation {}", keys::daemon_set::UPGRADE_STRATEGY);
    ensure!(
        policy.manages(),
        "Holdfast does not manage DaemonSet {name}: {}",
        policy.problems.first().unwrap_or(&lacking)
    );
    Ok(found)
}

/// Which pods a command is about.
#[derive(Clone)]
pub struct Selection {
    api: Api<PodUpgrade>,
    labels: Selector,
    daemon_set: Option<String>,
}

/// By namespace and name.
pub type Pods = BTreeMap<(String, String), PodUpgrade>;

pub fn key(pod: &PodUpgrade) -> (String, String) {
    (pod.namespace().unwrap_or_default(), pod.name_any())
}

impl Selection {
    pub fn all(scope: &Scope) -> Self {
        Self { api: scope.api(), labels: Selector::default(), daemon_set: None }
    }

    pub async fn of(scope: &Scope, target: &str) -> anyhow::Result<Self> {
        let mut found = daemon_set(scope, target).await?;
        let (scope, started) = (Scope { namespace: found.namespace(), ..scope.clone() }, tokio::time::Instant::now());
        while read_report(&found).map(|report| report.generation) < found.metadata.generation
            && started.elapsed() < CATCH_UP
        {
            tokio::time::sleep(Duration::from_millis(100)).await;
            found = daemon_set(&scope, target).await?;
        }
        let labels = found.spec.as_ref().and_then(|spec| spec.selector.clone().try_into().ok()).unwrap_or_default();
        Ok(Self { api: scope.api(), labels, daemon_set: Some(found.name_any()) })
    }

    fn includes(&self, pod: &PodUpgrade) -> bool {
        self.daemon_set.as_ref().is_none_or(|name| *name == pod.status.daemon_set)
    }

    pub async fn list(&self) -> anyhow::Result<Vec<PodUpgrade>> {
        let listed = self.api.list(&ListParams::default().labels_from(&self.labels)).await;
        let mut pods = listed.map_err(explain)?.items;
        pods.retain(|pod| self.includes(pod));
        pods.sort_by_cached_key(|pod| (pod.namespace(), pod.status.daemon_set.clone(), pod.status.node.clone()));
        Ok(pods)
    }

    /// The receiver changes once the pods are known, and then with them, until the handle is dropped.
    pub fn follow(self) -> (watch::Receiver<Pods>, AbortOnDropHandle<()>) {
        let (sender, receiver) = watch::channel(Pods::new());
        let (api, config) = (self.api.clone(), Config::default().labels_from(&self.labels));
        let following = cluster::follow(
            api,
            config,
            |pod| pod,
            move |update| {
                sender.send_modify(|pods| match update {
                    Update::All(all) => {
                        *pods = all.into_iter().filter(|pod| self.includes(pod)).map(|pod| (key(&pod), pod)).collect()
                    }
                    Update::Put(pod) if self.includes(&pod) => drop(pods.insert(key(&pod), pod)),
                    Update::Put(pod) | Update::Gone(pod) => drop(pods.remove(&key(&pod))),
                });
            },
        );
        (receiver, AbortOnDropHandle::new(tokio::spawn(following)))
    }
}

/// For a failed list in the group `holdfast.dev`.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match refusal_code(&error) {
        Some(404) => anyhow!("Holdfast is not installed in this cluster; run holdfast install"),
        Some(503) => anyhow!("Holdfast's servers do not answer; see kubectl -n {} get pods", keys::NAMESPACE),
        _ => anyhow!(describe(error)),
    }
}
