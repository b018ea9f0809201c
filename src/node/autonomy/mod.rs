//! Keeps the pods of an autonomous edge node from being evicted while it is offline.
//!
//! The protection is written into each pod's tolerations ahead of time, so it holds while the servers are down.

mod tolerations;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, ListParams, Patch};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::sleep;
use tracing::warn;

use self::tolerations::Protection;
use crate::cluster::events::{self, Severity};
use crate::cluster::{Backoff, Cache, NodeFacts, NodeName, PodFacts, describe, own_patch, refusal_code};
use crate::keys::{self, node::AUTONOMY, node::AUTONOMY_DURATION};

const CONCURRENCY: usize = 16;
/// For Kubernetes' eviction controller to see a countdown's stop before it sees the next start.
const BETWEEN_STEPS: Duration = Duration::from_secs(2);
const GATHER: Duration = Duration::from_millis(20);

#[derive(Debug, PartialEq)]
pub struct Autonomy {
    protection: Protection,
    /// An annotation that cannot be read. It protects the pods for ever, since an eviction cannot be taken back.
    mistake: Option<String>,
}

impl Autonomy {
    const OFF: Self = Self { protection: None, mistake: None };

    pub fn of(node: &NodeFacts) -> Self {
        if node.edge { Self::read(node.autonomy.as_deref(), node.autonomy_duration.as_deref()) } else { Self::OFF }
    }

    pub fn read(switch: Option<&str>, duration: Option<&str>) -> Self {
        let unreadable = |key, text: &str, cure| {
            let mistake =
                format!("{key} {:?} is unknown, so the pods are never evicted; use {cure}", format!("{text:.64}"));
            Self { protection: Some(None), mistake: Some(mistake) }
        };
        match (switch.map(|text| keys::boolean(text).ok_or(text)), duration) {
            (None, None) | (Some(Ok(false)), _) => Self::OFF,
            (Some(Err(text)), _) => unreadable(AUTONOMY, text, r#""true" or "false""#),
            (_, None) => Self { protection: Some(None), mistake: None },
            (_, Some(text)) => match keys::signed_duration(text) {
                Some(time) => Self {
                    protection: Some(time.is_positive().then(|| time.as_secs_f64().ceil() as i64)),
                    mistake: None,
                },
                None => unreadable(AUTONOMY_DURATION, text, r#"a duration such as "90m" or "72h""#),
            },
        }
    }

    pub fn is_on(&self) -> bool {
        self.protection.is_some()
    }
}

/// Runs on the leader.
pub async fn run(client: Client, cache: Arc<Cache>) {
    let (mut changes, mut backoff) = (cache.node_changed.feed(), Backoff::default());
    let mut warned = HashMap::new();
    let everyone = || cache.nodes().into_iter().map(|node| node.name.clone()).collect::<HashSet<_>>();
    let mut dirty = everyone();
    loop {
        let nodes: Vec<_> = dirty.drain().filter_map(|name| cache.node(&name)).collect();
        for node in &nodes {
            match Autonomy::of(node).mistake {
                Some(mistake) if warned.insert(node.uid.clone(), mistake.clone()).as_ref() != Some(&mistake) => {
                    events::record(&client, node.reference(), Severity::Warning, "AutonomyUnreadable", &mistake).await;
                }
                Some(_) => {}
                None => drop(warned.remove(&node.uid)),
            }
        }
        let work = nodes.iter().flat_map(|node| {
            let (protection, mut pods) = (Autonomy::of(node).protection, cache.pods_on(&node.name));
            pods.retain(|pod| {
                !pod.terminating && !tolerations::is_settled(pod.grace, pod.own_tolerations.as_deref(), protection)
            });
            pods.into_iter().map(move |pod| (pod, protection, !node.ready))
        });
        let work: Vec<_> =
            work.map(|(pod, protection, offline)| fit_or_report(&client, pod, protection, offline)).collect();
        dirty.extend(stream::iter(work).buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await.into_iter().flatten());

        if dirty.is_empty() {
            backoff.reset();
        }
        let mut change = tokio::select! {
            change = changes.recv() => Some(change),
            () = backoff.pause(), if !dirty.is_empty() => None,
        };
        sleep(GATHER).await;
        while let Some(next) = change {
            match next {
                Ok(Some(node)) => drop(dirty.insert(node)),
                Ok(None) | Err(RecvError::Lagged(_)) => dirty = everyone(),
                Err(RecvError::Closed) => return,
            }
            change = if changes.is_empty() { None } else { Some(changes.recv().await) };
        }
    }
}

/// The node to look at again, if this failed.
async fn fit_or_report(client: &Client, pod: Arc<PodFacts>, protection: Protection, offline: bool) -> Option<NodeName> {
    let error = fit(client, &pod, protection, offline).await.err()?;
    warn!(
        namespace = pod.namespace,
        pod = pod.name,
        error = describe(error),
        "cannot set a pod's tolerations; retrying"
    );
    Some(pod.node.clone())
}

async fn fit(client: &Client, pod: &PodFacts, protection: Protection, offline: bool) -> kube::Result<()> {
    // Untyped, so that a toleration's fields from a newer Kubernetes survive.
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &pod.namespace, &ApiResource::erase::<Pod>(&()));
    let params = own_patch();
    let mut conflicts = 0;
    loop {
        let live = api.get_opt(&pod.name).await?.filter(|live| live.metadata.uid.as_deref() == Some(pod.uid.as_str()));
        let Some((patch, more)) = live.and_then(|live| tolerations::patch(&json!(live), protection, offline)) else {
            return Ok(());
        };
        match api.patch(&pod.name, &params, &Patch::Merge(patch)).await {
            Ok(_) if more => sleep(BETWEEN_STEPS).await,
            Err(error) if matches!(refusal_code(&error), Some(404 | 409)) && conflicts < 5 => conflicts += 1,
            done => return done.map(drop),
        }
    }
}

/// The pods that are protected now, on this node or on any.
pub async fn protected_pods(client: &Client, node: Option<&str>) -> kube::Result<Vec<PodFacts>> {
    let (mut params, mut protected) = (ListParams::default().limit(500), Vec::new());
    params.field_selector = node.map(|node| format!("spec.nodeName={node}"));
    loop {
        let page = Api::<Pod>::all(client.clone()).list(&params).await?;
        protected
            .extend(page.iter().map(PodFacts::from).filter(|pod| pod.own_tolerations.is_some() && !pod.terminating));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(protected);
        }
    }
}

/// Gives pods their own eviction times back, with no need of a server.
pub async fn restore(client: &Client, node: Option<&str>) -> kube::Result<()> {
    let pods = protected_pods(client, node).await?;
    let results = stream::iter(&pods).map(|pod| fit(client, pod, None, false)).buffer_unordered(CONCURRENCY);
    results.collect::<Vec<_>>().await.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::Autonomy;

    #[test]
    fn annotations_are_read_as_people_type_them_and_a_mistake_protects() {
        let (forever, off) = (Some(None), None);
        for (switch, duration, protection, is_mistake) in [
            (None, None, off, false),
            (Some(" True"), None, forever, false),
            (Some("false"), Some("1h"), off, false),
            (Some("yes"), None, forever, true),
            (Some("true"), Some("1h 30M"), Some(Some(5400)), false),
            (None, Some("1.5s"), Some(Some(2)), false),
            (None, Some("30s.5h"), Some(Some(1830)), false),
            (None, Some("0"), forever, false),
            (None, Some("-1h"), forever, false),
            (None, Some("3 days"), forever, true),
            (None, Some("300"), forever, true),
            (None, Some("9999999999999h"), forever, true),
            (None, Some(""), forever, true),
        ] {
            let read = Autonomy::read(switch, duration);
            assert_eq!((read.protection, read.mistake.is_some()), (protection, is_mistake), "{switch:?} {duration:?}");
        }
    }
}
