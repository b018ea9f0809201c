//! Chooses the revision that a command is about.

use crate::control_plane::upgrade::revisions::Revisions;
use crate::control_plane::upgrade::rollout_state::RolloutState;
use crate::k8s::{PodInfo, StatusError};
use crate::keys::pod::PIN_REVISION;
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::state::PodUpgradeState;
use crate::upgrade_api::{TargetRevision, UpgradeCommand, Verb};

/// Returns `None` for a rollback that has nothing left to do.
pub fn choose<'a>(
    command: &UpgradeCommand,
    pod: &PodInfo,
    policy: &Policy,
    revisions: &'a Revisions,
    state: &RolloutState,
) -> Result<Option<&'a TargetRevision>, StatusError> {
    let stored = PodUpgradeState::from_pod(pod);
    let pending_rollback = stored.pending_rollback().and_then(|request| revisions.get(&request.revision));

    match command.verb {
        Verb::Upgrade | Verb::Withdraw => Ok(Some(&revisions.newest)),
        Verb::Pull | Verb::Suspend | Verb::Resume => Ok(Some(pending_rollback.unwrap_or(&revisions.newest))),
        Verb::Rollback if !policy.is_pinned => Err(conflict(format!(
            "pod {} cannot be rolled back, because its DaemonSet does not pin revisions; add the label \
             {PIN_REVISION}: \"true\" to the pod template, or take all nodes back with kubectl rollout undo",
            pod.name
        ))),
        // As in kubectl, zero means the previous revision.
        Verb::Rollback => match command.revision.as_deref().map(str::trim) {
            None | Some("" | "0") if pending_rollback.is_some() => Ok(pending_rollback),
            None | Some("" | "0") => previous_revision(pod, revisions, state),
            Some(typed) => named_revision(typed, pod, revisions, state),
        },
    }
}

fn previous_revision<'a>(
    pod: &PodInfo,
    revisions: &'a Revisions,
    state: &RolloutState,
) -> Result<Option<&'a TargetRevision>, StatusError> {
    // Repeating the command must not take the node further back.
    if state.pin_of(pod).is_some_and(|pin| pin.rolled_back_from.is_some()) {
        return Ok(None);
    }

    match state.fallback_for(pod, &state.history).and_then(|revision| revisions.get(revision)) {
        Some(target) => Ok(Some(target)),
        None => Err(conflict(format!(
            "node {} has no earlier revision that has worked; choose one from holdfast rollout history",
            pod.node
        ))),
    }
}

fn named_revision<'a>(
    typed: &str,
    pod: &PodInfo,
    revisions: &'a Revisions,
    state: &RolloutState,
) -> Result<Option<&'a TargetRevision>, StatusError> {
    let Some(target) = revisions.find(typed) else {
        let mut numbers: Vec<_> = revisions.iter().map(|target| target.number).collect();
        numbers.sort();
        let typed = format!("{typed:.64}");
        return Err(conflict(format!("the DaemonSet has no revision {typed:?}; its revisions are {numbers:?}")));
    };
    if target.revision == pod.revision {
        return Ok(None);
    }

    // After `kubectl rollout undo`, the newest revision is also the one that the node ran before.
    let is_step_back = state.fallback_for(pod, &state.history) == Some(&target.revision);
    if target.revision == revisions.newest.revision && !is_step_back {
        return Err(conflict(format!("revision {} is the newest; request an upgrade instead", target.number)));
    }
    Ok(Some(target))
}

fn conflict(message: String) -> StatusError {
    StatusError::new(409, message)
}
