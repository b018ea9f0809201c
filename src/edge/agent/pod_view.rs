//! Derives what the local API shows of a pod from the stored list and the queued requests.
//!
//! A server reports a pod's upgrade status in its `PodNeedUpgrade` condition. While a request is queued, the agent
//! rewrites that condition in its responses, so that a caller sees the effect of the request even offline. This module
//! does no I/O.

use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};

use super::outbox::Entry;
use crate::keys::pod::{NEED_UPGRADE, PIN_REVISION};
use crate::parse;
use crate::upgrade_api::{Phase, PodUpgrade, Verb};

/// Returns `None` for a pod that Holdfast does not manage.
pub fn pod_upgrade(pod: &Value) -> Option<PodUpgrade> {
    let conditions = pod["status"]["conditions"].as_array()?;
    if !conditions.iter().any(is_upgrade_condition) {
        return None;
    }

    let pod = Pod::deserialize(pod).ok()?;
    Some(PodUpgrade::from(&pod))
}

/// Whether the pod's DaemonSet pins revisions, as far as the pod shows. One that is older than the DaemonSet's label does
/// not show it.
pub fn is_pinned(pod: &Value) -> bool {
    pod["metadata"]["labels"][PIN_REVISION].as_str().and_then(parse::parse_boolean) == Some(true)
}

/// Returns the pod as it will be once the `pending` requests have been delivered.
pub fn with_pending(pod: &Value, pending: &[Entry]) -> Value {
    let is_for_pod = |entry: &&Entry| pod["metadata"]["uid"] == json!(entry.command.uid);
    let latest_request = pending.iter().rfind(is_for_pod);

    let mut shown = pod.clone();
    if let Some(entry) = latest_request
        && let Some(condition) = upgrade_condition_mut(&mut shown)
    {
        let needs_upgrade = condition["status"] == "True";
        condition["reason"] = json!(phase_after(entry.command.verb, needs_upgrade));
        condition["message"] = "the request is kept on the node until it is back online".into();
    }
    shown
}

fn phase_after(verb: Verb, needs_upgrade: bool) -> Phase {
    match verb {
        Verb::Upgrade | Verb::Rollback | Verb::Pull => Phase::Waiting,
        Verb::Suspend => Phase::Suspended,
        Verb::Resume | Verb::Withdraw if needs_upgrade => Phase::Available,
        Verb::Resume | Verb::Withdraw => Phase::UpToDate,
    }
}

fn upgrade_condition_mut(pod: &mut Value) -> Option<&mut Value> {
    let conditions = pod.pointer_mut("/status/conditions")?.as_array_mut()?;
    conditions.iter_mut().find(|condition| is_upgrade_condition(condition))
}

fn is_upgrade_condition(condition: &Value) -> bool {
    condition["type"] == NEED_UPGRADE
}
