//! Ends in-flight upgrades, which returns their share of the budget.
//!
//! An upgrade ends when its new pod is verified, or when there will be no new pod to verify. The informer cache only
//! suggests which upgrades to look at. Anything that a stale cache could get wrong is read from the API server.

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use tracing::warn;

use super::pins::still_runs;
use super::{Cluster, MAX_CONCURRENT_CALLS, save_rollout_state};
use crate::control_plane::upgrade::plan::{Call, NodeSnapshot};
use crate::control_plane::upgrade::recovery::Rollout;
use crate::control_plane::upgrade::rollout_state::{InFlightUpgrade, StoredRolloutState};
use crate::k8s::{PodInfo, describe_error};
use crate::timer::{Timer, TimerName};

/// How long a node may be without a pod before the controller checks that the DaemonSet still selects it. The new pod
/// usually appears sooner, which saves reading the Node.
const NEW_POD_EXPECTED_WITHIN: Timer = Timer::from_secs(TimerName::ReplacementOverdue, 10);
/// A kubelet's default. A heartbeat may come this much before the end of `minReadySeconds`, if the node's agent then opens
/// a new connection. It never counts before the least time for which every pod must be ready.
const HEARTBEAT_INTERVAL: SignedDuration = SignedDuration::from_secs(10);

/// Whether an in-flight upgrade has ended, and how.
enum UpgradeStatus<'a> {
    InFlight,
    /// This pod has been ready for long enough, and its node was heard from after that.
    Verified(&'a PodInfo),
    /// This old pod was not deleted, and no longer can be.
    Cancelled(&'a PodInfo),
    /// No new pod will come: the Node is gone, or the DaemonSet no longer selects it.
    Obsolete,
}

/// Removes the upgrades that have ended from the rollout state, and records an Event for each verified pod.
pub async fn complete_upgrades(
    cluster: &impl Cluster,
    rollout: &Rollout<'_>,
    stored: &mut StoredRolloutState,
) -> kube::Result<()> {
    let mut checks = Vec::new();
    for node in rollout.nodes {
        if let Some(upgrade) = stored.state.in_flight.get(&node.name) {
            checks.push(async move { (node, check_or_keep(cluster, rollout, node, upgrade).await) });
        }
    }
    let statuses: Vec<_> = stream::iter(checks).buffer_unordered(MAX_CONCURRENT_CALLS).collect().await;

    let mut state = stored.state.clone();
    let mut verified_pods = Vec::new();
    for (node, status) in statuses {
        match status {
            UpgradeStatus::InFlight => continue,
            UpgradeStatus::Verified(pod) => {
                // It may be the unverified pod of an earlier upgrade, which this one did not delete after all.
                state.pin_to_pod(pod);
                verified_pods.push(pod);
            }
            UpgradeStatus::Cancelled(pod) => state.pin_to_pod(pod),
            UpgradeStatus::Obsolete => {}
        }
        state.in_flight.remove(&node.name);
    }
    save_rollout_state(cluster, stored, state).await?;

    let events: Vec<_> = verified_pods.into_iter().map(|pod| record_verified(cluster, pod)).collect();
    stream::iter(events).buffer_unordered(MAX_CONCURRENT_CALLS).count().await;
    Ok(())
}

/// An upgrade that cannot be checked stays in flight.
async fn check_or_keep<'a>(
    cluster: &impl Cluster,
    rollout: &Rollout<'_>,
    snapshot: &'a NodeSnapshot,
    upgrade: &InFlightUpgrade,
) -> UpgradeStatus<'a> {
    if snapshot.setback(Call::Verify).is_some_and(|setback| setback.is_permanent && !setback.retry_is_due) {
        return UpgradeStatus::InFlight;
    }

    let result = check(cluster, rollout, snapshot, upgrade).await;
    match (&snapshot.pod, result) {
        (Some(pod), result) => {
            cluster.note_result(pod, Call::Verify, result.as_ref().err());
            result.unwrap_or(UpgradeStatus::InFlight)
        }
        (None, Ok(status)) => status,
        (None, Err(error)) => {
            warn!(node = %snapshot.name, error = describe_error(error), "cannot check an in-flight upgrade");
            UpgradeStatus::InFlight
        }
    }
}

async fn check<'a>(
    cluster: &impl Cluster,
    rollout: &Rollout<'_>,
    snapshot: &'a NodeSnapshot,
    upgrade: &InFlightUpgrade,
) -> kube::Result<UpgradeStatus<'a>> {
    let Some(node) = &snapshot.node else {
        let stays = rollout.remembers(upgrade) || cluster.node_exists(&snapshot.name).await?;
        return Ok(if stays { UpgradeStatus::InFlight } else { UpgradeStatus::Obsolete });
    };

    // The cache is enough for this, because a pod's version never goes back. But the pin may go back only while the pod is
    // still there, since another may already have been created at the new revision.
    let pod = snapshot.pod.as_deref();
    if let Some(pod) = pod.filter(|pod| upgrade.is_cancelled(pod)) {
        let is_gone = upgrade.old_pin.is_some() && !still_runs(cluster, pod).await;
        return Ok(if is_gone { UpgradeStatus::InFlight } else { UpgradeStatus::Cancelled(pod) });
    }

    if !node.ready {
        return Ok(UpgradeStatus::InFlight);
    }
    match pod {
        Some(pod) => check_new_pod(cluster, pod, upgrade, rollout.min_ready).await,
        // A Node that has registered again may not have its labels yet.
        None if rollout.remembers(upgrade) => Ok(UpgradeStatus::InFlight),
        None => check_missing_pod(cluster, snapshot, upgrade).await,
    }
}

async fn check_new_pod<'a>(
    cluster: &impl Cluster,
    cached: &'a PodInfo,
    upgrade: &InFlightUpgrade,
    min_ready: SignedDuration,
) -> kube::Result<UpgradeStatus<'a>> {
    // This test saves an API call.
    let any_heartbeat_could_verify = upgrade.is_verified(cached, Some(Timestamp::MAX), min_ready);
    if !any_heartbeat_could_verify {
        return Ok(UpgradeStatus::InFlight);
    }

    let heartbeat = cluster.last_heartbeat(&cached.node).await?;
    let may_be_spared_the_next = upgrade.is_verified(cached, heartbeat, min_ready - HEARTBEAT_INTERVAL)
        && !upgrade.is_verified(cached, heartbeat, min_ready)
        && upgrade.is_verified(cached, Some(cluster.now()), min_ready);
    let connection = may_be_spared_the_next.then(|| cluster.new_connection(cached)).flatten();

    let is_verified = |pod: &PodInfo| {
        upgrade.is_verified(pod, heartbeat, min_ready - HEARTBEAT_INTERVAL)
            && upgrade.is_verified(pod, heartbeat.max(connection), min_ready)
    };
    if !is_verified(cached) {
        return Ok(UpgradeStatus::InFlight);
    }

    // The pod may have crashed before either of those without the cache showing it yet.
    let is_verified = cluster.get_pod(cached).await?.is_some_and(|live| is_verified(&live));
    Ok(if is_verified { UpgradeStatus::Verified(cached) } else { UpgradeStatus::InFlight })
}

/// Finds out whether the node has no pod because the DaemonSet no longer selects it.
async fn check_missing_pod(
    cluster: &impl Cluster,
    node: &NodeSnapshot,
    upgrade: &InFlightUpgrade,
) -> kube::Result<UpgradeStatus<'static>> {
    let is_overdue = cluster.now().duration_since(upgrade.started_at) > NEW_POD_EXPECTED_WITHIN.signed();
    if !is_overdue || cluster.daemon_set_selects(&node.name).await? {
        return Ok(UpgradeStatus::InFlight);
    }

    let has_pod = cluster.has_pod_on(&node.name).await?;
    Ok(if has_pod { UpgradeStatus::InFlight } else { UpgradeStatus::Obsolete })
}

async fn record_verified(cluster: &impl Cluster, pod: &PodInfo) {
    let message = format!("pod {} runs revision {} on node {}", pod.name, pod.revision, pod.node);
    cluster.record_event("UpgradeProven", &message).await;
}
