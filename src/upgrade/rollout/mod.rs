//! The controller that carries the planner's plans out. It runs on the leader, with one worker for each DaemonSet.

mod consent;
mod pulls;
mod replace;
mod report;
mod settle;
mod survey;
mod worker;

use std::collections::HashMap;
use std::sync::Arc;

use kube::Client;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use self::pulls::Pulls;
pub(super) use self::pulls::end as end_pull;
pub(super) use self::report::publish as publish_report;
pub use self::report::read_report;
use self::worker::Worker;
use super::ledger::Stored;
use super::policy::Policy;
use crate::cluster::{Cache, Uid, describe};
use crate::tunnel::Hub;

/// What all workers share.
struct Shared {
    client: Client,
    cache: Arc<Cache>,
    hub: Arc<Hub>,
    pulls: Pulls,
}

pub async fn run(client: Client, cache: Arc<Cache>, hub: Arc<Hub>, max_pulls: usize) {
    let mut changed = cache.daemon_sets_changed.subscribe();
    let shared = Arc::new(Shared { client, cache, hub, pulls: Pulls::new(max_pulls) });
    let mut workers = HashMap::new();
    let mut orphans_possible = true;
    loop {
        let before = workers.len();
        workers.retain(|uid, _| shared.cache.daemon_set(uid).is_some());
        orphans_possible |= workers.len() < before;
        // One that was managed earlier needs a worker to tidy up after it.
        for daemon_set in shared.cache.daemon_sets() {
            let uid = Uid::of(&daemon_set.metadata);
            if !workers.contains_key(&uid) && (Policy::of(&daemon_set).manages() || read_report(&daemon_set).is_some())
            {
                workers
                    .insert(uid, AbortOnDropHandle::new(tokio::spawn(Worker::new(shared.clone(), daemon_set).run())));
            }
        }
        if orphans_possible {
            match delete_orphaned_ledgers(&shared).await {
                Ok(()) => orphans_possible = false,
                Err(error) => warn!(error = describe(error), "cannot remove the ledgers of deleted DaemonSets"),
            }
        }
        if changed.changed().await.is_err() {
            return;
        }
    }
}

async fn delete_orphaned_ledgers(shared: &Shared) -> kube::Result<()> {
    let mut orphans = Stored::list(&shared.client).await?;
    orphans.retain(|uid| shared.cache.daemon_set(uid).is_none());
    if orphans.is_empty() {
        return Ok(());
    }
    // A cache that lags would take a new DaemonSet for a deleted one.
    let api = kube::Api::<k8s_openapi::api::apps::v1::DaemonSet>::all(shared.client.clone());
    let existing = api.list_metadata(&Default::default()).await?;
    for uid in orphans.iter().filter(|uid| existing.iter().all(|daemon_set| Uid::of(&daemon_set.metadata) != **uid)) {
        Stored::delete(&shared.client, uid).await?;
    }
    Ok(())
}
