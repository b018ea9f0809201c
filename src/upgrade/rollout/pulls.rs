//! Starts and ends pull pods, and counts them across all DaemonSets.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::cluster::{Cache, NodeName, PodFacts, Uid, describe, gone_is_fine, refusal_code};
use crate::upgrade::plan::Pull;
use crate::upgrade::pull;
use crate::upgrade::release::Release;

/// How long a pull that was started is believed in while the cache does not show it.
const CACHE_LAG: Duration = Duration::from_secs(10);
const RETRY_REFUSED: Duration = Duration::from_secs(10);
/// A refusal that has not been repeated for this long belongs to a pod that has gone or no longer waits.
const FORGET_REFUSED: Duration = Duration::from_secs(120);

pub struct Pulls {
    max: usize,
    recent: Mutex<Recent>,
}

/// By the pod that the pull is for.
#[derive(Default)]
struct Recent {
    started: HashMap<Uid, (NodeName, Instant)>,
    refused: HashMap<Uid, (String, Instant)>,
}

/// Every pull there is. While a worker holds this, no other can count on the same free slots.
pub struct Census<'a> {
    recent: MutexGuard<'a, Recent>,
    busy: HashMap<NodeName, Uid>,
    pub free_slots: usize,
}

impl Pulls {
    pub fn new(max: usize) -> Self {
        Self { max, recent: Mutex::default() }
    }

    pub fn census(&self, cache: &Cache) -> Census<'_> {
        let mut recent = self.recent.lock();
        let seen = cache.pulls();
        let mut all: HashMap<_, _> =
            seen.iter().filter_map(|pull| Some((pull.pulls_for.clone()?.0, pull.node.clone()))).collect();
        recent.started.retain(|pod, (_, at)| !all.contains_key(pod) && at.elapsed() < CACHE_LAG);
        recent.refused.retain(|_, (_, at)| at.elapsed() < FORGET_REFUSED);
        all.extend(recent.started.iter().map(|(pod, (node, _))| (pod.clone(), node.clone())));
        let free_slots = self.max.saturating_sub(all.len());
        Census { recent, free_slots, busy: all.into_iter().map(|(pod, node)| (node, pod)).collect() }
    }

    /// Whether the pull pod now exists. A refusal is kept for the planner to show.
    pub async fn start(&self, client: &Client, release: &Release, pod: &PodFacts) -> kube::Result<bool> {
        let create = async |with_resources| {
            let manifest = serde_json::from_value(pull::manifest(release, pod, with_resources));
            let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
            api.create(&PostParams::default(), &manifest.map_err(kube::Error::SerdeError)?).await
        };
        let created = match create(false).await {
            Err(kube::Error::Api(status)) if status.message.contains("must specify") => create(true).await,
            other => other,
        };
        let mut recent = self.recent.lock();
        match created {
            Err(error) if matches!(refusal_code(&error), Some(400 | 403 | 422)) => {
                let reason = format!("cannot start the pod that pulls the images: {:.600}", describe(error));
                recent.started.remove(&pod.uid);
                recent.refused.insert(pod.uid.clone(), (reason, Instant::now()));
                Ok(false)
            }
            Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => Ok(true),
            created => {
                recent.refused.remove(&pod.uid);
                created.map(|_| true)
            }
        }
    }
}

impl Census<'_> {
    pub fn pull_for(&mut self, cache: &Cache, pod: &PodFacts) -> Pull {
        if let Some(pull) = cache.pods_of(&pod.namespace, &pod.uid).pop() {
            self.recent.started.remove(&pod.uid);
            return Pull::Seen(pull);
        }
        match self.recent.refused.get(&pod.uid) {
            Some((reason, at)) => Pull::Refused { reason: reason.clone(), retry: at.elapsed() >= RETRY_REFUSED },
            None if self.recent.started.contains_key(&pod.uid) => Pull::Starting,
            None => Pull::None,
        }
    }

    pub fn has_other_pull(&self, pod: &PodFacts) -> bool {
        self.busy.get(&pod.node).is_some_and(|served| *served != pod.uid)
    }

    pub fn reserve(&mut self, pod: &PodFacts) {
        self.recent.started.insert(pod.uid.clone(), (pod.node.clone(), Instant::now()));
    }
}

pub async fn end(client: &Client, pull: &PodFacts) -> kube::Result<()> {
    let this_one = Preconditions { uid: Some(pull.uid.to_string()), resource_version: None };
    // With no grace period it also goes from a node that is offline. It runs nothing that would need one.
    let params = DeleteParams::default().grace_period(0).preconditions(this_one);
    gone_is_fine(Api::<Pod>::namespaced(client.clone(), &pull.namespace).delete(&pull.name, &params).await)
}
