//! Validates upgrade commands and records them in Kubernetes, for the rollout controller to carry out.
//!
//! A command requests or withdraws an upgrade or a rollback, requests a pull, or suspends or resumes upgrades on a
//! node. It comes from the aggregated API or from an agent. The service reads from the API server and never from a
//! cache, so every replica gives the same answer.

mod events;
pub(super) mod target;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client};
use tokio::time::{Instant, sleep};
use tracing::{Instrument, info_span};

use self::events::{PodEvent, request_event};
use super::plan::Call;
use super::reachability::Reachability;
use super::revisions::Revisions;
use super::rollout::Trial;
use super::rollout_state::{RolloutState, StoredRolloutState};
use crate::k8s::{NodeInfo, NodeName, PodInfo, StatusError, Uid, describe_error, is_lost_race, status_code};
use crate::tunnel::registry::SessionRegistry;
use crate::upgrade_api::command::{CommandContext, UpgradeCommand, Verb};
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::state::PodUpgradeState;
use crate::upgrade_api::{Obstacle, Phase, PodUpgrade, Suspension, TargetRevision};
use crate::{keys, parse};

/// How long a command is retried, while others write the pod or Kubernetes has yet to record a new revision.
const RETRY_TIMEOUT: Duration = Duration::from_secs(8);
/// The pause before a retry is random, so that competing writers do not collide again.
const RETRY_PAUSE_MILLIS: std::ops::Range<u64> = 10..150;

/// Validates and records upgrade commands. Every replica has one.
pub struct UpgradeService {
    pub client: Client,
    pub registry: Arc<SessionRegistry>,
}

/// The sender of a command. The API handler or the agent session has already authenticated and authorized it.
#[derive(Default)]
pub struct Caller {
    /// The name that requests, suspensions and Events show.
    pub name: String,
    /// Confines the caller to the pods of this node.
    pub node: Option<NodeName>,
    /// The upgrade is to go ahead without the agent's approval.
    pub force: bool,
    pub dry_run: bool,
}

/// The result of a command.
pub struct Accepted {
    pub pod: Pod,
    pub pod_upgrade: PodUpgrade,
}

impl From<Pod> for Accepted {
    fn from(pod: Pod) -> Self {
        Self { pod_upgrade: PodUpgrade::from(&pod), pod }
    }
}

/// The error for the caller, when a call that a server made on its behalf has failed.
///
/// A denial keeps its code. As a 500 it would tell an agent to send the command again, for ever.
fn to_caller(error: kube::Error) -> StatusError {
    match status_code(&error) {
        Some(403) => {
            StatusError::new(403, format!("kube-apiserver denied Holdfast's server: {}", describe_error(error)))
        }
        _ => error.into(),
    }
}

/// Why one attempt at a command failed.
enum AttemptError {
    /// Another attempt would fail in the same way.
    Permanent(StatusError),
    /// Another attempt may succeed. The caller gets this error only once the time for retries is over.
    Transient(StatusError),
}

impl From<StatusError> for AttemptError {
    fn from(error: StatusError) -> Self {
        Self::Permanent(error)
    }
}

impl From<kube::Error> for AttemptError {
    fn from(error: kube::Error) -> Self {
        if status_code(&error) == Some(409) {
            // To the caller, 409 would mean that the command itself was rejected.
            Self::Transient(StatusError { code: 503, ..error.into() })
        } else {
            Self::Permanent(to_caller(error))
        }
    }
}

impl UpgradeService {
    /// Reads a pod and its DaemonSet.
    ///
    /// Fails with 404 if there is no such pod, or if `node` is given and the pod is on another. Fails with 409 if
    /// Holdfast does not manage the pod.
    pub async fn find_managed_pod(
        &self,
        namespace: &str,
        name: &str,
        node: Option<&NodeName>,
    ) -> Result<(Pod, DaemonSet), StatusError> {
        let not_found = || StatusError::new(404, format!("there is no pod {name:.253} in namespace {namespace:.63}"));

        // Both become part of a URL.
        if !parse::is_object_name(namespace) || !parse::is_object_name(name) {
            return Err(not_found());
        }
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let pod = pods.get_opt(name).await.map_err(to_caller)?.ok_or_else(not_found)?;

        let info = PodInfo::from(&pod);
        if node.is_some_and(|node| *node != info.node) {
            return Err(not_found());
        }

        let daemon_set = self.managed_daemon_set_of(&info).await?;
        Ok((pod, daemon_set))
    }

    async fn managed_daemon_set_of(&self, pod: &PodInfo) -> Result<DaemonSet, StatusError> {
        let unmanaged =
            |cause: &str| StatusError::new(409, format!("pod {} is not managed by Holdfast: {cause}", pod.name));
        let Some(owner) = &pod.daemon_set else { return Err(unmanaged("it belongs to no DaemonSet")) };

        let daemon_sets = Api::<DaemonSet>::namespaced(self.client.clone(), &pod.namespace);
        let same_name = daemon_sets.get_opt(&owner.name).await.map_err(to_caller)?;
        let Some(daemon_set) = same_name.filter(|daemon_set| Uid::of(&daemon_set.metadata) == owner.uid) else {
            return Err(unmanaged(&format!("its DaemonSet {} is gone", owner.name)));
        };

        let policy = Policy::of(&daemon_set);
        if policy.is_managed() {
            return Ok(daemon_set);
        }
        let no_strategy = format!("DaemonSet {} has no annotation {}", owner.name, keys::daemon_set::UPGRADE_STRATEGY);
        Err(unmanaged(policy.problems.first().unwrap_or(&no_strategy)))
    }

    /// Records a command. Conflicts with other writers are retried for a few seconds.
    pub async fn submit(&self, command: &UpgradeCommand, caller: &Caller) -> Result<Accepted, StatusError> {
        // The names have not been validated yet, so they are shortened and escaped.
        let span = info_span!(
            "upgrade_command",
            verb = ?command.verb,
            namespace = ?format!("{:.63}", command.namespace),
            pod = ?format!("{:.253}", command.name),
        );

        let deadline = Instant::now() + RETRY_TIMEOUT;
        loop {
            match self.attempt(command, caller).instrument(span.clone()).await {
                Ok(accepted) => return Ok(accepted),
                Err(AttemptError::Transient(_)) if Instant::now() < deadline => {
                    sleep(Duration::from_millis(fastrand::u64(RETRY_PAUSE_MILLIS))).await;
                }
                Err(AttemptError::Transient(error) | AttemptError::Permanent(error)) => {
                    self.report_dropped_command(command, caller, &error).await;
                    return Err(error);
                }
            }
        }
    }

    /// Records an Event for a rejected command whose sender is no longer waiting to be told.
    async fn report_dropped_command(&self, command: &UpgradeCommand, caller: &Caller, error: &StatusError) {
        if !command.deferred || error.is_temporary() {
            return;
        }
        if let Ok((pod, _)) = self.find_managed_pod(&command.namespace, &command.name, caller.node.as_ref()).await {
            let message = format!("a queued request ({:?}) by {} was rejected: {error}", command.verb, caller.name);
            self.record_event(&PodInfo::from(&pod), caller, PodEvent::warning("RequestRejected", message)).await;
        }
    }

    async fn attempt(&self, command: &UpgradeCommand, caller: &Caller) -> Result<Accepted, AttemptError> {
        let (pod, daemon_set) = self.find_managed_pod(&command.namespace, &command.name, caller.node.as_ref()).await?;
        let info = PodInfo::from(&pod);
        if command.uid.as_ref().is_some_and(|uid| *uid != info.uid) {
            return Err(StatusError::new(409, format!("pod {} now has the UID {}", info.name, info.uid)).into());
        }

        let Some((revisions, _)) = Revisions::read(&self.client, &daemon_set).await? else {
            let message = "Kubernetes has not yet recorded the DaemonSet's newest revision; try again";
            return Err(AttemptError::Transient(StatusError::new(503, message)));
        };

        let node = NodeInfo::from(Api::<Node>::all(self.client.clone()).get(info.node.as_str()).await?);
        let suspension = self.update_suspension(command, caller, &info, &node).await?;
        if info.terminating {
            check_verb_for_terminating_pod(command.verb, &info)?;
            return Ok(pod.into());
        }

        let policy = Policy::of(&daemon_set);
        let rollout_state = match policy.is_pinned {
            true => StoredRolloutState::read(&self.client, &Uid::of(&daemon_set.metadata)).await?.state,
            false => RolloutState::default(),
        };
        if command.verb == Verb::Rollback && policy.is_pinned && rollout_state.pins.is_none() {
            let message = "Holdfast has not yet recorded the nodes' revisions; try again";
            return Err(AttemptError::Transient(StatusError::new(503, message)));
        }
        let Some(target) = target::choose(command, &info, &policy, &revisions, &rollout_state)? else {
            return Ok(pod.into());
        };

        let history = &rollout_state.history;
        let context = CommandContext {
            pod: &info,
            newest: &revisions.newest.revision,
            target,
            target_is_taken_back: policy.rolls_back && history.has_failed_conclusively(&target.revision),
            suspension: suspension.as_ref(),
            node_is_online: self.is_online(&node, caller),
            now: Timestamp::now(),
        };
        let previous = PodUpgradeState::from_pod(&info);
        let mut state = command.decide(&caller.name, caller.force, &context)?;

        let replaces_pod = matches!(command.verb, Verb::Upgrade | Verb::Rollback) && state.pending_request().is_some();
        if replaces_pod && (caller.dry_run || command.verb == Verb::Rollback) {
            let trial = Trial { client: &self.client, daemon_set: &daemon_set, revisions: &revisions, history };
            let failure = trial.check_replacement(target, &info).await.err().filter(|failure| failure.is_permanent);
            let obstacle = failure.map(|failure| failure.cause);
            if let (Verb::Rollback, Some(cause)) = (command.verb, &obstacle) {
                let message = format!("pod {} cannot go back to revision {}: {cause}", info.name, target.revision);
                return Err(StatusError::new(409, message).into());
            }
            if caller.dry_run {
                state = describe_dry_run(state, &context, obstacle, history.failure(&target.revision).is_some());
            }
        }
        if state == previous {
            return Ok(pod.into());
        }

        // This write also stops a replacement that is under way, because that deletes only one version of the pod.
        let written = match state.write(&self.client, &info, caller.dry_run).await {
            Ok(written) => written,
            // A suspension is on the Node by now, and the controller reads that after it has marked a pod as replacing.
            Err(error) if matches!(command.verb, Verb::Suspend | Verb::Resume) && !is_lost_race(&error) => {
                if self.may_be_replacing(&info).await {
                    return Err(error.into());
                }
                return Ok(Accepted { pod_upgrade: PodUpgrade::with_state(&pod, &state), pod });
            }
            Err(error) => return Err(error.into()),
        };
        if let Some(event) = request_event(&previous, &state, &caller.name) {
            self.record_event(&info, caller, event).await;
        }
        Ok(written.into())
    }

    /// Whether the controller may be about to delete the pod, as far as a new read of it can tell.
    async fn may_be_replacing(&self, pod: &PodInfo) -> bool {
        let live = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).get(&pod.name).await;
        let Ok(live) = live.as_ref().map(PodInfo::from) else { return true };
        live.terminating || PodUpgradeState::from_pod(&live).phase == Phase::Replacing
    }

    fn is_online(&self, node: &NodeInfo, caller: &Caller) -> bool {
        let reachability = Reachability::of(Some(node), self.registry.presence(&node.name));
        if caller.force { reachability.ignoring_agent().is_online() } else { reachability.is_online() }
    }

    /// Sets or removes the suspension on the Node if the verb calls for that. Returns the suspension that results.
    async fn update_suspension(
        &self,
        command: &UpgradeCommand,
        caller: &Caller,
        pod: &PodInfo,
        node: &NodeInfo,
    ) -> Result<Option<Suspension>, AttemptError> {
        let why = Suspension::parse_reason(&command.reason).map_err(|message| StatusError::new(422, message))?;
        let adds_reason = |existing: &Suspension| !why.is_empty() && why != existing.reason;

        let (suspension, reason, action) = match (command.verb, Suspension::find(node, pod)) {
            (Verb::Suspend, existing) if existing.as_ref().is_none_or(adds_reason) => {
                let suspension = Suspension { by: caller.name.clone(), at: Timestamp::now(), reason: why.clone() };
                (Some(suspension), "UpgradeSuspended", "suspended")
            }
            (Verb::Resume, Some(_)) => (None, "UpgradeResumed", "resumed"),
            (_, unchanged) => return Ok(unchanged),
        };
        Suspension::write(&self.client, pod, suspension.as_ref(), caller.dry_run).await?;

        let separator = if why.is_empty() { "" } else { ": " };
        let message = format!("{} {action} upgrades on node {}{separator}{why}", caller.name, pod.node);
        self.record_event(pod, caller, PodEvent::normal(reason, message)).await;
        Ok(suspension)
    }

    async fn record_event(&self, pod: &PodInfo, caller: &Caller, event: PodEvent) {
        if !caller.dry_run {
            crate::k8s::events::record(&self.client, pod.reference(), event.severity, event.reason, &event.message)
                .await;
        }
    }
}

/// Gives the state a message that says what the request would do.
fn describe_dry_run(
    state: PodUpgradeState,
    context: &CommandContext,
    obstacle: Option<String>,
    target_has_failed: bool,
) -> PodUpgradeState {
    let CommandContext { pod, target, .. } = context;
    let TargetRevision { revision, number, .. } = target;
    let mut message = format!("would go from revision {} to {revision} (number {number})", pod.revision);
    if target_has_failed {
        message += ", which has failed";
    }
    for image in target.image_changes(pod) {
        message += &format!(", with {} in container {}", image.to, image.container);
    }

    match obstacle {
        Some(cause) => state
            .with_obstacle(Obstacle::CannotRecreate, format!("{message}, but {}{cause}", Call::Trial.failure_prefix())),
        None if context.node_is_online => state.with_phase(Phase::Waiting, message),
        None => state.with_phase(Phase::Waiting, format!("{message}, once node {} is no longer offline", pod.node)),
    }
}

/// Rejects the verbs that were meant to stop a replacement which has already begun. The others have nothing to do.
fn check_verb_for_terminating_pod(verb: Verb, pod: &PodInfo) -> Result<(), StatusError> {
    let consequence = match verb {
        Verb::Suspend => "the suspension applies to the new pod",
        Verb::Withdraw => "the request cannot be withdrawn",
        Verb::Rollback => "ask again when the new pod is there",
        Verb::Upgrade | Verb::Pull | Verb::Resume => return Ok(()),
    };
    Err(StatusError::new(409, format!("pod {} is already being replaced; {consequence}", pod.name)))
}
