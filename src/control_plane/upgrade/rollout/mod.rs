//! The rollout controller, which carries out the planner's decisions. It runs on the leader among the servers.
//!
//! [`run`] keeps one worker task for each DaemonSet that Holdfast manages, so a slow or failing DaemonSet delays no
//! other.
//!
//! | Module | Purpose |
//! |---|---|
//! | `worker` | One DaemonSet's loop: when to reconcile, and when to retry |
//! | `reconcile` | One reconcile: snapshot, complete upgrades, plan, act |
//! | `scope` | Which nodes a reconcile must look at |
//! | `snapshot` | Gathers the planner's input from the informer cache |
//! | `cluster` | The API calls that the replacement protocol makes |
//! | `approval` | Asks a node whether its pod may be replaced now |
//! | `connection_check` | Asks an upgraded node to open a new connection |
//! | `trial`, `references` | Checks that a new pod could take an old one's place, and that what it mounts exists |
//! | `pinned` | Stores a pinned DaemonSet's templates, and checks that its pods can come back |
//! | `pulls`, `pull_slots` | Creates and deletes pull pods; limits their number |
//! | `setbacks` | Counts the calls that fail, and decides when to retry each |
//! | `repair` | Loads the rollout state, and replaces one that is damaged |
//! | `report`, `metrics` | The DaemonSet's `RolledOut` condition, Events and metrics |

mod approval;
mod cluster;
mod connection_check;
mod metrics;
mod pinned;
mod pull_slots;
mod pulls;
mod reconcile;
mod references;
mod repair;
mod report;
mod scope;
mod setbacks;
mod snapshot;
mod trial;
mod worker;

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::ListParams;
use kube::{Api, Client};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use self::pull_slots::PullTracker;
pub(super) use self::pulls::delete_pull_pod;
pub(super) use self::report::publish_report;
pub use self::report::read_report;
pub(super) use self::trial::Trial;
use self::worker::Worker;
use super::revisions::store;
use super::rollout_state::StoredRolloutState;
use crate::k8s::{InformerCache, Uid, describe_error, keep_running};
use crate::tunnel::registry::SessionRegistry;
use crate::upgrade_api::policy::Policy;

/// What all workers share.
struct Context {
    client: Client,
    cache: Arc<InformerCache>,
    registry: Arc<SessionRegistry>,
    pulls: PullTracker,
}

/// Runs the controller until the future is dropped. `max_pulls` limits the concurrent image pulls in the cluster.
pub async fn run(client: Client, cache: Arc<InformerCache>, registry: Arc<SessionRegistry>, max_pulls: usize) {
    let mut daemon_sets_changed = cache.daemon_sets_changed.subscribe();
    let context = Arc::new(Context { client, cache, registry, pulls: PullTracker::new(max_pulls) });
    let mut workers = HashMap::new();
    // A DaemonSet may have been deleted while there was no leader.
    let mut may_have_orphans = true;

    loop {
        let previous_count = workers.len();
        workers.retain(|uid, _| context.cache.daemon_set(uid).is_some());
        may_have_orphans |= workers.len() < previous_count;

        for daemon_set in context.cache.daemon_sets() {
            let uid = Uid::of(&daemon_set.metadata);
            if !workers.contains_key(&uid) && needs_worker(&daemon_set) {
                let context = context.clone();
                let start = move || Worker::new(context.clone(), daemon_set.clone()).run();
                workers.insert(uid, AbortOnDropHandle::new(tokio::spawn(keep_running("rollout-worker", start))));
            }
        }

        if may_have_orphans {
            match delete_orphaned_rollout_states(&context).await {
                Ok(()) => may_have_orphans = false,
                Err(error) => {
                    warn!(error = describe_error(error), "cannot remove the rollout state of deleted DaemonSets")
                }
            }
        }

        if daemon_sets_changed.changed().await.is_err() {
            return;
        }
    }
}

/// A DaemonSet that is no longer managed, but still has the `RolledOut` condition, needs a worker to clean up.
fn needs_worker(daemon_set: &DaemonSet) -> bool {
    Policy::of(daemon_set).is_managed() || read_report(daemon_set).is_some()
}

async fn delete_orphaned_rollout_states(context: &Context) -> kube::Result<()> {
    let mut orphans = StoredRolloutState::list_daemon_sets(&context.client).await?;
    orphans.extend(store::list_daemon_sets(&context.client).await?);
    orphans.sort();
    orphans.dedup();
    orphans.retain(|uid| context.cache.daemon_set(uid).is_none());
    if orphans.is_empty() {
        return Ok(());
    }

    // In a stale cache, a new DaemonSet looks the same as a deleted one.
    let existing = Api::<DaemonSet>::all(context.client.clone()).list_metadata(&ListParams::default()).await?;
    orphans.retain(|uid| existing.iter().all(|daemon_set| Uid::of(&daemon_set.metadata) != *uid));

    for uid in &orphans {
        store::delete_all(&context.client, uid).await?;
        StoredRolloutState::delete(&context.client, uid).await?;
    }
    Ok(())
}
