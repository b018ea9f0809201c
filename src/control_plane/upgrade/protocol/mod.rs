//! The sequence of API calls that replaces a pod, and that later verifies its successor.
//!
//! The planner works from caches that may be stale, and two replicas can both believe for a moment that they are the
//! leader. The order of these calls is what keeps a rollout within its budget all the same. `replace` starts
//! in-flight upgrades and `completion` ends them. `pins` records the revisions of nodes that no upgrade has pinned.
//!
//! A call about one pod that fails affects only that pod. The protocol reports it with [`Cluster::note_result`], and
//! goes on with the others.
//!
//! Both reach the outside world only through the [`Cluster`] trait. The controller implements it with a Kubernetes
//! client. The `simulation` tests implement it with an in-memory cluster, and run this same code under thousands of
//! seeded schedules.

mod completion;
mod pins;
mod replace;
#[cfg(test)]
mod simulation;

use std::sync::Arc;

use jiff::Timestamp;
use kube::api::{ObjectMeta, Preconditions};
use tokio::time::Instant;

pub use self::completion::complete_upgrades;
pub use self::pins::{Pinning, update_pins};
pub use self::replace::replace_pods;
use super::plan::{Call, Denial, Direction};
use super::rollout_state::{RolloutState, StoredRolloutState};
use crate::k8s::{NodeInfo, NodeName, PodInfo};
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::state::PodUpgradeState;

/// The most API calls that one DaemonSet's reconcile makes at a time, apart from a batch of replacements.
pub const MAX_CONCURRENT_CALLS: usize = 16;

/// The cluster, as the controller of one DaemonSet sees it.
///
/// Every read goes to the API server, never to a cache. Any call can fail, and a write that fails may still have
/// taken effect.
pub trait Cluster {
    /// The wall clock, for times that are stored.
    fn now(&self) -> Timestamp;

    /// The monotonic clock, for the expiry of approvals.
    fn monotonic_now(&self) -> Instant;

    /// Asks whether `pod` may be deleted, and returns the time at which the approval expires. Without `ask_agent`,
    /// a recent heartbeat of the node counts as its approval.
    async fn request_approval(&self, pod: &PodInfo, ask_agent: bool) -> Result<Instant, Denial>;

    /// Takes note of a denial, so that later plans skip the pod until its node approves.
    fn note_denial(&mut self, pod: &PodInfo, denial: Denial);

    /// Takes note of how a call about `pod` ended, so that later plans skip a pod whose calls keep failing.
    fn note_result(&self, pod: &PodInfo, call: Call, error: Option<&kube::Error>);

    /// Whether a new pod of `target` could take the place of `pod`. If not, later plans skip the pod.
    async fn can_recreate(&self, pod: &PodInfo, target: &TargetRevision) -> bool;

    /// Whether the DaemonSet still has the template and the policy that the plan was made for.
    async fn daemon_set_is_unchanged(&mut self) -> kube::Result<bool>;

    /// Whether the DaemonSet's template selects the node.
    async fn daemon_set_selects(&self, node: &NodeName) -> kube::Result<bool>;

    /// Whether the DaemonSet has any pod on the node.
    async fn has_pod_on(&self, node: &NodeName) -> kube::Result<bool>;

    async fn node_exists(&self, node: &NodeName) -> kube::Result<bool>;

    async fn get_node(&self, node: &NodeName) -> kube::Result<NodeInfo>;

    /// When the node's kubelet last renewed its Lease, by the node's own clock.
    async fn last_heartbeat(&self, node: &NodeName) -> kube::Result<Option<Timestamp>>;

    /// Has the agent on the pod's node open a new connection to a server, once for each pod. A later call returns the time
    /// at which the agent began, by the node's own clock, if it has succeeded.
    fn new_connection(&self, pod: &PodInfo) -> Option<Timestamp>;

    /// Reads the pod that has the name of `pod`.
    async fn get_pod(&self, pod: &PodInfo) -> kube::Result<Option<PodInfo>>;

    /// Writes `state` onto `pod`, unless `pod` already has it, and returns the resulting pod. A write fails with a
    /// conflict if `pod` is not the latest version.
    async fn write_pod_state(&self, pod: &PodInfo, state: &PodUpgradeState) -> kube::Result<Arc<PodInfo>>;

    async fn delete_pod(&self, pod: &PodInfo, preconditions: Preconditions) -> kube::Result<()>;

    /// Stores `next` and returns its metadata. Fails with a conflict if `previous` is not the latest version.
    async fn swap_rollout_state(&self, previous: &StoredRolloutState, next: &RolloutState) -> kube::Result<ObjectMeta>;

    /// Takes note of a pod that has been deleted.
    fn note_replacement(&self, direction: Direction);

    /// Records a Normal Event on the DaemonSet.
    async fn record_event(&self, reason: &str, message: &str);
}

/// Stores `next` by compare-and-swap, if it differs from `stored`, and updates `stored` to match.
///
/// After an error it is unknown what is stored, so the caller must read the state again.
pub async fn save_rollout_state(
    cluster: &impl Cluster,
    stored: &mut StoredRolloutState,
    next: RolloutState,
) -> kube::Result<()> {
    if next != stored.state {
        let metadata = cluster.swap_rollout_state(stored, &next).await?;
        *stored = StoredRolloutState { state: next, metadata, damage: None };
    }
    Ok(())
}
