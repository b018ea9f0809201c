//! Keeps the pins in step with the pods that exist.
//!
//! `replace` moves a pin before it deletes a pod. Everything else is done here: the first pin of a node, the pin of a pod
//! that was not deleted after all or that bypassed the webhook, and the end of a pin whose node has left the cluster.

use super::{Cluster, save_rollout_state};
use crate::control_plane::upgrade::plan::NodeSnapshot;
use crate::control_plane::upgrade::revisions::Revisions;
use crate::control_plane::upgrade::rollout_state::{Pin, RolloutState, StoredRolloutState};
use crate::k8s::{NodeName, PodInfo};

/// One pinned DaemonSet, as far as [`update_pins`] needs it.
pub struct Pinning<'a> {
    pub nodes: &'a [NodeSnapshot],
    /// The templates of those that have pods must have been stored.
    pub revisions: &'a Revisions,
    /// Whether the node has a Node, or had one and may register again.
    pub is_known_node: &'a (dyn Fn(&NodeName) -> bool + Sync),
}

/// Updates the pins, or removes them all if `pinning` is `None`.
///
/// Returns false if the DaemonSet has changed, so that the reconcile must start again.
pub async fn update_pins(
    cluster: &mut impl Cluster,
    pinning: Option<Pinning<'_>>,
    stored: &mut StoredRolloutState,
) -> kube::Result<bool> {
    let mut state = stored.state.clone();
    match pinning {
        Some(pinning) => follow_pods(cluster, &pinning, &mut state).await,
        None => state.pins = None,
    }

    if state == stored.state {
        return Ok(true);
    }
    if !cluster.daemon_set_is_unchanged().await? {
        return Ok(false);
    }
    save_rollout_state(cluster, stored, state).await?;
    Ok(true)
}

async fn follow_pods(cluster: &impl Cluster, pinning: &Pinning<'_>, state: &mut RolloutState) {
    let newest = &pinning.revisions.newest.revision;
    let pins = &mut state.pins.get_or_insert_default().0;
    pins.retain(|node, _| (pinning.is_known_node)(node));
    for pin in pins.values_mut() {
        pin.rolled_back_from.take_if(|revision| revision != newest);
    }

    for snapshot in pinning.nodes.iter().filter(|snapshot| snapshot.node.is_some()) {
        let upgrade = state.in_flight.get(&snapshot.name);
        let pod = snapshot.pod.as_deref();
        let may_be_deleted = |pod: &PodInfo| upgrade.is_some_and(|upgrade| !upgrade.cannot_delete(pod));

        match (state.pin(&snapshot.name), pod) {
            (None, _) => {
                // An upgrade may have started before the DaemonSet was pinned.
                let staying_pod = pod.filter(|pod| !may_be_deleted(pod));
                let revision = staying_pod.map(|pod| &pod.revision).or(upgrade.map(|upgrade| &upgrade.revision));
                if let Some(pin) = revision.filter(|revision| pinning.revisions.get(revision).is_some()).map(Pin::at) {
                    state.set_pin(&snapshot.name, pin);
                }
            }
            (Some(pin), Some(pod)) if pin.revision != pod.revision && !may_be_deleted(pod) => {
                let has_template = pinning.revisions.get(&pod.revision).is_some();
                if has_template && !pod.terminating && still_runs(cluster, pod).await {
                    state.pin_to_pod(pod);
                }
            }
            _ => {}
        }
    }
}

/// A stale cache can show a pod that was replaced long ago.
pub(super) async fn still_runs(cluster: &impl Cluster, pod: &PodInfo) -> bool {
    matches!(cluster.get_pod(pod).await, Ok(Some(live)) if live.uid == pod.uid && !live.terminating)
}
