//! The commands that users send about a pod's upgrade, and how each changes the pod's state.
//!
//! This file does no I/O. The server's `UpgradeService` authorizes a command, reads the objects that it concerns, calls
//! [`UpgradeCommand::decide`] and writes the result to the Pod.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::pod_upgrade::LATEST;
use super::state::{PodUpgradeState, UpgradeRequest};
use super::{Phase, Suspension, TargetRevision};
use crate::k8s::{PodInfo, Revision, StatusError, Uid};
use crate::parse;

/// What a command asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verb {
    /// Pull the new images, and then replace the pod.
    #[default]
    Upgrade,
    /// The same, towards an earlier revision.
    Rollback,
    /// Cancel the pending request.
    Withdraw,
    /// Pull the new images, but do not replace the pod.
    Pull,
    /// Stop upgrades of the pod's DaemonSet on the pod's node.
    Suspend,
    /// End that suspension.
    Resume,
}

/// A command about one pod. Agents send it to servers and store it on disk, so fields may be added but never renamed or
/// removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct UpgradeCommand {
    pub verb: Verb,
    pub namespace: String,
    pub name: String,
    /// The pod's UID, if the caller knows it. It keeps the command from applying to another pod of the same name.
    pub uid: Option<Uid>,
    /// The revision that the caller accepts, or [`LATEST`]. The default is the revision that is newest now.
    ///
    /// For a rollback it is a hash or a number, and the default is the revision that the node ran before.
    pub revision: Option<String>,
    /// Why upgrades are suspended.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// The agent queued this command while its node was offline, so no caller is waiting to be told of a rejection.
    pub deferred: bool,
}

/// The facts that [`UpgradeCommand::decide`] needs.
pub struct CommandContext<'a> {
    pub pod: &'a PodInfo,
    pub newest: &'a Revision,
    /// The revision that the pod is to have after the command: that of a rollback, or else the newest.
    pub target: &'a TargetRevision,
    /// The target has failed, and Holdfast takes it back.
    pub target_is_taken_back: bool,
    /// The suspension that applies to the pod. For `Suspend` and `Resume`, it is the result of the command.
    pub suspension: Option<&'a Suspension>,
    pub node_is_online: bool,
    pub now: Timestamp,
}

impl UpgradeCommand {
    /// Returns the pod's state after the user `by` has sent this command. `force` skips the agent's approval.
    ///
    /// Repeating a command changes nothing, except that a failed pull is retried.
    pub fn decide(&self, by: &str, force: bool, context: &CommandContext) -> Result<PodUpgradeState, StatusError> {
        let pod = context.pod;
        let is_rollback = context.target.revision != *context.newest;
        let mut state = PodUpgradeState::from_pod(pod).for_target(context.target, is_rollback, pod);

        match self.verb {
            Verb::Pull if is_rollback => {
                return Err(StatusError::new(409, format!("pod {} is being rolled back", pod.name)));
            }
            Verb::Upgrade | Verb::Rollback | Verb::Pull => {
                if let Some(suspension) = context.suspension {
                    let message = format!("pod {} was {}; resume it first", pod.name, suspension.message());
                    return Err(StatusError::new(409, message));
                }
                let request = self.to_request(by, force, context)?;
                record_request(&mut state, request);
            }
            Verb::Withdraw => state.request = None,
            // A suspension is stored on the Node, so on the Pod it changes only the phase.
            Verb::Suspend | Verb::Resume => {}
        }

        Ok(with_phase_after_command(state, context))
    }

    /// Builds the request to store, or rejects an upgrade that names a revision other than the newest.
    fn to_request(&self, by: &str, force: bool, context: &CommandContext) -> Result<UpgradeRequest, StatusError> {
        let newest = context.newest;
        let request = UpgradeRequest {
            uid: context.pod.uid.clone(),
            revision: context.target.revision.clone(),
            by: by.to_owned(),
            at: context.now,
            force,
            // The sender of a deferred command could not know of the failure.
            retry: context.target_is_taken_back && !self.deferred,
            ..Default::default()
        };
        if self.verb == Verb::Rollback {
            return Ok(UpgradeRequest { rollback_from: Some(newest.clone()), ..request });
        }

        let named = parse::normalize(self.revision.as_deref().unwrap_or_default());
        let latest = named == LATEST;
        let revision = if latest || named.is_empty() { newest.clone() } else { Revision::from(named.as_str()) };

        // A deferred command is stored as expired instead, so that its sender can find out later what became of it.
        let is_outdated = revision != *newest;
        if is_outdated && !self.deferred {
            return Err(StatusError::new(409, format!("revision {revision:.64} is not the newest, which is {newest}")));
        }
        Ok(UpgradeRequest { revision, latest, pull_only: self.verb == Verb::Pull, expired: is_outdated, ..request })
    }
}

/// Stores `request` in `state`, unless the pod is up to date or the pending request already covers it.
fn record_request(state: &mut PodUpgradeState, request: UpgradeRequest) {
    let Some(target) = &mut state.target else { return };

    // Forgetting the failure makes the controller retry the pull at once.
    target.failure = None;

    let is_redundant = state.pending_request().is_some_and(|pending| adds_nothing_to(pending, &request));
    if !is_redundant {
        state.request = Some(request);
    }
}

/// Whether `new` asks for nothing that `pending` does not already ask for.
fn adds_nothing_to(pending: &UpgradeRequest, new: &UpgradeRequest) -> bool {
    // An expired request asks for nothing, and every pending request includes the pull.
    if new.expired || new.pull_only {
        return true;
    }

    let adds_replacement = pending.pull_only;
    let adds_force = new.force && !pending.force;
    let changes_latest = new.latest != pending.latest;
    let adds_retry = new.retry && (!pending.retry || new.revision != pending.revision);
    !(adds_replacement || adds_force || changes_latest || adds_retry)
}

/// Sets the phase and message that the pod shows until the rollout controller next updates them.
fn with_phase_after_command(state: PodUpgradeState, context: &CommandContext) -> PodUpgradeState {
    if let Some(suspension) = context.suspension {
        return state.with_phase(Phase::Suspended, suspension.message());
    }

    // A command that changed nothing must not undo the progress that the controller has reported, such as `Pulling`.
    let stored = PodUpgradeState::from_pod(context.pod);
    let was_resumed = stored.phase == Phase::Suspended;
    if state == stored && !was_resumed {
        return state;
    }

    if state.pending_request().is_none() {
        state.without_pending_upgrade()
    } else if context.node_is_online {
        state.with_phase(Phase::Waiting, "the request is recorded")
    } else {
        state.with_phase(Phase::Waiting, format!("node {} is offline", context.pod.node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The user whose commands are forced.
    const FORCING_USER: &str = "admin";

    fn pod_at_v1() -> PodInfo {
        PodInfo { uid: "u".into(), name: "till-1".into(), revision: "v1".into(), ..Default::default() }
    }

    /// Applies `command` and stores the result on `pod`, as a server would.
    fn submit(
        command: &UpgradeCommand,
        by: &str,
        pod: &mut PodInfo,
        newest: &str,
        suspension: Option<&Suspension>,
    ) -> Result<PodUpgradeState, StatusError> {
        let target = TargetRevision { revision: newest.into(), ..Default::default() };
        let now = Timestamp::now();
        let context = CommandContext {
            pod,
            newest: &target.revision,
            target: &target,
            target_is_taken_back: false,
            suspension,
            node_is_online: true,
            now,
        };

        let state = command.decide(by, by == FORCING_USER, &context)?;
        pod.upgrade_state = state.to_stored();
        Ok(state)
    }

    fn command(verb: Verb) -> UpgradeCommand {
        UpgradeCommand { verb, ..Default::default() }
    }

    fn upgrade_to(revision: &str) -> UpgradeCommand {
        UpgradeCommand { revision: Some(revision.into()), ..Default::default() }
    }

    #[test]
    fn up_to_date_pod_gets_no_request() {
        let state = submit(&UpgradeCommand::default(), "ann", &mut pod_at_v1(), "v1", None);
        assert_eq!(state, Ok(PodUpgradeState::default()));
    }

    #[test]
    fn repeated_request_changes_nothing_and_keeps_force() {
        let mut pod = pod_at_v1();
        let first = submit(&UpgradeCommand::default(), FORCING_USER, &mut pod, "v2", None).unwrap();
        assert!(first.request.as_ref().unwrap().force);

        assert_eq!(submit(&command(Verb::Upgrade), "bob", &mut pod, "v2", None), Ok(first.clone()));
        assert_eq!(submit(&command(Verb::Pull), "bob", &mut pod, "v2", None), Ok(first));
    }

    #[test]
    fn request_that_asks_for_more_replaces_the_pending_one() {
        let mut pod = pod_at_v1();
        let mut stored_after = |verb, by| submit(&command(verb), by, &mut pod, "v2", None).unwrap().request.unwrap();

        assert!(stored_after(Verb::Pull, "ann").pull_only);
        assert!(!stored_after(Verb::Upgrade, "bob").pull_only);
        assert!(stored_after(Verb::Upgrade, FORCING_USER).force);
    }

    #[test]
    fn unforced_request_for_latest_does_not_inherit_force() {
        let mut pod = pod_at_v1();
        submit(&command(Verb::Upgrade), FORCING_USER, &mut pod, "v2", None).unwrap();

        let request = submit(&upgrade_to(" Latest"), "bob", &mut pod, "v2", None).unwrap().request.unwrap();
        assert!(request.latest && !request.force);
    }

    #[test]
    fn outdated_revision_is_rejected_or_if_deferred_shown_as_expired() {
        let rejection = submit(&upgrade_to("v2"), "ann", &mut pod_at_v1(), "v3", None).unwrap_err();
        assert_eq!(rejection.code, 409);

        let deferred = UpgradeCommand { deferred: true, ..upgrade_to("v2") };
        let state = submit(&deferred, "ann", &mut pod_at_v1(), "v3", None).unwrap();
        assert_eq!((state.phase, state.pending_request()), (Phase::Available, None));
        assert!(state.message.contains("expired"), "{}", state.message);
    }

    #[test]
    fn suspension_rejects_new_requests_and_keeps_a_pending_one() {
        let mut pod = pod_at_v1();
        let suspension = Suspension::default();
        let mut send = |verb, by, suspension| submit(&command(verb), by, &mut pod, "v2", suspension);

        send(Verb::Upgrade, "ann", None).unwrap();
        assert_eq!(send(Verb::Suspend, "bob", Some(&suspension)).unwrap().phase, Phase::Suspended);
        assert_eq!(send(Verb::Upgrade, "ann", Some(&suspension)).unwrap_err().code, 409);
        assert_eq!(send(Verb::Resume, "bob", None).unwrap().phase, Phase::Waiting);
        assert_eq!(send(Verb::Withdraw, "bob", None).unwrap().phase, Phase::Available);
    }

    #[test]
    fn request_copied_to_another_pod_is_ignored() {
        let mut pod = pod_at_v1();
        submit(&command(Verb::Upgrade), "ann", &mut pod, "v2", None).unwrap();

        let other_pod = PodInfo { uid: "other".into(), ..pod };
        assert_eq!(PodUpgradeState::from_pod(&other_pod).request, None);
    }
}
