//! Starts in-flight upgrades. This is the only place where a DaemonSet's pod is deleted.
//!
//! The order of the steps is what makes a replacement safe:
//!
//! 1. Check that a new pod could take the old one's place. Get the node's approval, which expires after a few seconds.
//! 2. Write the phase `Replacing` onto the Pod.
//! 3. Record the upgrade in the rollout state and move the node's pin, by compare-and-swap. This fails if another
//!    leader has used the budget.
//! 4. Read the DaemonSet and the Node again, since the plan was made from caches.
//! 5. Delete the Pod, with its UID and its version from step 2 as preconditions. Any write to the Pod in between,
//!    such as a suspension, makes the deletion fail.
//!
//! The controller may stop after any step. A later reconcile then either starts again, or finds that the Pod has
//! changed and drops the record.

use std::sync::Arc;

use futures::future::join_all;
use kube::api::Preconditions;
use tokio::time::Instant;

use super::{Cluster, save_rollout_state};
use crate::control_plane::upgrade::placement;
use crate::control_plane::upgrade::plan::{Call, Denial, Direction, PodAction, Step};
use crate::control_plane::upgrade::rollout_state::StoredRolloutState;
use crate::k8s::PodInfo;
use crate::upgrade_api::{Suspension, TargetRevision};

/// The most pods that one reconcile replaces. All of them must be deleted before their approvals expire.
const MAX_BATCH_SIZE: usize = 32;

/// A pod that has passed steps 1 and 2.
struct ApprovedPod<'a> {
    action: &'a PodAction<'a>,
    /// The pod as step 2 left it.
    pod: Arc<PodInfo>,
    approval_expires: Instant,
    budget_exempt: bool,
}

/// The result of steps 1 and 2 for one pod.
enum Preparation<'a> {
    Approved(ApprovedPod<'a>),
    Denied(&'a PodInfo, Denial),
    /// A call failed, or the pod could not be re-created.
    Skipped,
}

/// Replaces the first pods among `actions` whose step is [`Step::Replace`], so that they come back at their targets.
///
/// `stored` must be the rollout state that the plan was made from.
pub async fn replace_pods(
    cluster: &mut impl Cluster,
    actions: &[PodAction<'_>],
    newest: &TargetRevision,
    stored: &mut StoredRolloutState,
) -> kube::Result<()> {
    let batch = prepare_batch(cluster, actions).await;
    if batch.is_empty() {
        return Ok(());
    }

    let mut state = stored.state.clone();
    for approved in &batch {
        let ApprovedPod { action, pod, budget_exempt, .. } = approved;
        state.start_upgrade(pod, &action.target.revision, *budget_exempt, cluster.now());
        state.set_pin(&pod.node, action.next_pin.clone());
    }
    save_rollout_state(cluster, stored, state).await?;

    if !cluster.daemon_set_is_unchanged().await? {
        return Ok(());
    }

    let deletions: Vec<_> = batch.iter().map(|approved| delete_if_still_safe(cluster, approved, newest)).collect();
    for (approved, result) in batch.iter().zip(join_all(deletions).await) {
        cluster.note_result(&approved.pod, Call::Delete, result.as_ref().err());
    }
    Ok(())
}

/// Takes steps 1 and 2 for a batch of pods concurrently, and returns the pods that passed both.
async fn prepare_batch<'a>(cluster: &mut impl Cluster, actions: &'a [PodAction<'a>]) -> Vec<ApprovedPod<'a>> {
    let preparations: Vec<_> = actions
        .iter()
        .filter_map(|action| match action.step {
            Step::Replace { ask_agent, budget_exempt } => Some(prepare(cluster, action, ask_agent, budget_exempt)),
            _ => None,
        })
        .take(MAX_BATCH_SIZE)
        .collect();
    let results = join_all(preparations).await;

    let mut batch = Vec::new();
    for result in results {
        match result {
            Preparation::Approved(approved) => batch.push(approved),
            Preparation::Denied(pod, denial) => cluster.note_denial(pod, denial),
            Preparation::Skipped => {}
        }
    }
    batch
}

async fn prepare<'a>(
    cluster: &impl Cluster,
    action: &'a PodAction<'a>,
    ask_agent: bool,
    budget_exempt: bool,
) -> Preparation<'a> {
    if !cluster.can_recreate(action.pod, action.target).await {
        return Preparation::Skipped;
    }
    let approval_expires = match cluster.request_approval(action.pod, ask_agent).await {
        Ok(expires) => expires,
        Err(denial) => return Preparation::Denied(action.pod, denial),
    };

    let written = cluster.write_pod_state(action.pod, &action.state).await;
    cluster.note_result(action.pod, Call::Update, written.as_ref().err());
    let Ok(pod) = written else { return Preparation::Skipped };

    // Without a write, nothing has shown that the pod still exists. A pin must not move for one that is long gone.
    let was_written = pod.version != action.pod.version;
    if !was_written && !matches!(cluster.get_pod(&pod).await, Ok(Some(live)) if live.version == pod.version) {
        return Preparation::Skipped;
    }
    Preparation::Approved(ApprovedPod { action, pod, approval_expires, budget_exempt })
}

/// Who wanted the replacement, as the end of the Event's sentence.
fn describe_initiator(action: &PodAction) -> String {
    match action.state.pending_request() {
        _ if action.direction == Direction::AutomaticRollback => "because the revision has failed".into(),
        Some(request) if request.force => format!("forced by {}", request.by),
        Some(request) => format!("as asked by {}", request.by),
        None => "as part of the rollout".into(),
    }
}

/// Checks the Node once more, and then takes step 5.
async fn delete_if_still_safe(
    cluster: &impl Cluster,
    approved: &ApprovedPod<'_>,
    newest: &TargetRevision,
) -> kube::Result<()> {
    let pod = &approved.pod;
    let node = cluster.get_node(&pod.node).await?;
    let is_suspended = Suspension::find(&node, pod).is_some();
    let approval_has_expired = cluster.monotonic_now() >= approved.approval_expires;
    let takes_new_pod = node.ready && placement::exclusion(&newest.spec, &node).is_none();
    if is_suspended || !takes_new_pod || approval_has_expired {
        return Ok(());
    }

    let this_version_only =
        Preconditions { uid: Some(pod.uid.to_string()), resource_version: Some(pod.version.to_string()) };
    cluster.delete_pod(pod, this_version_only).await?;

    let action = approved.action;
    cluster.note_replacement(action.direction);
    let message = format!(
        "deleted pod {} on node {} to go from revision {} to {}, {}",
        pod.name,
        pod.node,
        pod.revision,
        action.target.revision,
        describe_initiator(action)
    );
    let reason = if action.direction == Direction::Upgrade { "UpgradeStarted" } else { "RollbackStarted" };
    cluster.record_event(reason, &message).await;
    Ok(())
}
