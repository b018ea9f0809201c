//! The Events that record a user's command on its pod.

use crate::k8s::events::Severity;
use crate::upgrade_api::Phase;
use crate::upgrade_api::state::PodUpgradeState;

pub struct PodEvent {
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

impl PodEvent {
    pub fn normal(reason: &'static str, message: String) -> Self {
        Self { severity: Severity::Normal, reason, message }
    }

    pub fn warning(reason: &'static str, message: String) -> Self {
        Self { severity: Severity::Warning, reason, message }
    }
}

/// The Event for what a command did to a pod's request, if it did anything.
pub fn request_event(previous: &PodUpgradeState, current: &PodUpgradeState, caller: &str) -> Option<PodEvent> {
    if current.request_newly_expired(previous) && current.phase == Phase::Available {
        return Some(PodEvent::warning("UpgradeLapsed", current.message.clone()));
    }
    if previous.pending_request() == current.pending_request() {
        return None;
    }
    if current.request.is_none() {
        return Some(PodEvent::normal("UpgradeWithdrawn", format!("{caller} withdrew the request")));
    }

    let request = current.pending_request()?;
    let revision = if request.latest { "the latest revision".into() } else { format!("revision {}", request.revision) };
    let event = if request.is_rollback() && request.force {
        PodEvent::warning("RollbackForced", format!("{caller} forced a rollback to {revision}"))
    } else if request.is_rollback() {
        PodEvent::normal("RollbackRequested", format!("{caller} asked for a rollback to {revision}"))
    } else if request.force {
        PodEvent::warning("UpgradeForced", format!("{caller} forced an upgrade to {revision}"))
    } else if request.pull_only {
        PodEvent::normal("PullRequested", format!("{caller} asked for the images of {revision}"))
    } else {
        PodEvent::normal("UpgradeRequested", format!("{caller} asked for an upgrade to {revision}"))
    };
    Some(event)
}
