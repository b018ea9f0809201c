//! `--wait` watches the requested upgrades or rollbacks until each has succeeded or failed.
//!
//! An upgrade replaces the pod with one of another name. So it is judged by the old pod while that exists, and then by
//! the pod that the same DaemonSet has on the same node.

use kube::ResourceExt;

use super::status_line;
use crate::cli::kube_flags::Scope;
use crate::cli::output::Progress;
use crate::cli::selection::{PodKey, Pods, Selection};
use crate::upgrade_api::state::InitialTarget;
use crate::upgrade_api::{Phase, PodUpgrade};

/// The state of one upgrade, with the line that describes it.
enum UpgradeStatus {
    Pending(String),
    Succeeded(String),
    Failed(String),
}

struct PendingUpgrade {
    /// The pod as it was when the request was accepted.
    requested: PodUpgrade,
    /// The line that was last shown for it.
    last_line: String,
}

/// Waits for the upgrades of `requested`, and returns whether all of them succeeded.
pub async fn until_replaced(scope: &Scope, requested: Vec<PodUpgrade>) -> anyhow::Result<bool> {
    let progress = Progress::new(requested.len())?;
    let mut pending: Vec<_> =
        requested.into_iter().map(|pod| PendingUpgrade { last_line: status_line(&pod), requested: pod }).collect();
    let (mut watched, _watch_task) = Selection::all(scope).watch();

    let mut all_succeeded = true;
    while !pending.is_empty() {
        watched.changed().await?;
        let pods = watched.borrow_and_update();

        for mut upgrade in std::mem::take(&mut pending) {
            match upgrade_status(&upgrade.requested, &pods) {
                UpgradeStatus::Pending(line) => {
                    if line != upgrade.last_line {
                        progress.set_status(&line);
                        upgrade.last_line = line;
                    }
                    pending.push(upgrade);
                }
                UpgradeStatus::Succeeded(line) => progress.finish_item(&line),
                UpgradeStatus::Failed(line) => {
                    progress.finish_item(&line);
                    all_succeeded = false;
                }
            }
        }
    }
    Ok(all_succeeded)
}

fn upgrade_status(requested: &PodUpgrade, pods: &Pods) -> UpgradeStatus {
    let old_pod = pods.get(&PodKey::of(requested)).filter(|pod| pod.metadata.uid == requested.metadata.uid);
    match old_pod {
        Some(old_pod) => status_of_old_pod(old_pod, requested),
        None => status_of_replacement(requested, pods),
    }
}

fn status_of_old_pod(pod: &PodUpgrade, requested: &PodUpgrade) -> UpgradeStatus {
    if pod.metadata.deletion_timestamp.is_some() {
        return UpgradeStatus::Pending(format!("{} on {}: terminating", pod.name_any(), pod.status.node));
    }

    let line = status_line(pod);
    match pod.status.phase {
        Phase::UpToDate if !requested.status.rollback => UpgradeStatus::Succeeded(line),
        Phase::Failed | Phase::Suspended => UpgradeStatus::Failed(line),
        _ if pod.spec.requested => UpgradeStatus::Pending(line),
        _ => UpgradeStatus::Failed(format!("{line}; the request expired or was withdrawn")),
    }
}

fn status_of_replacement(old_pod: &PodUpgrade, pods: &Pods) -> UpgradeStatus {
    let old_name = old_pod.name_any();
    let node = &old_pod.status.node;
    let is_replacement = |pod: &&PodUpgrade| {
        pod.metadata.namespace == old_pod.metadata.namespace
            && pod.status.daemon_set == old_pod.status.daemon_set
            && pod.status.node == *node
    };
    let Some(new_pod) = pods.values().find(is_replacement) else {
        return UpgradeStatus::Pending(format!("{old_name} on {node}: waiting for the new pod"));
    };

    let new_name = new_pod.name_any();
    let status = &new_pod.status;
    let has_same_revision = status.current_revision == old_pod.status.current_revision;
    if has_same_revision && status.message == InitialTarget::MESSAGE {
        UpgradeStatus::Pending(format!("{new_name} on {node}: starting"))
    } else if has_same_revision && (new_pod.spec.requested || status.ready) {
        // A pinned pod has come back. It has inherited the request, unless the upgrade has been taken back.
        match status_of_old_pod(new_pod, old_pod) {
            UpgradeStatus::Failed(_) => UpgradeStatus::Failed(status_line(new_pod)),
            other => other,
        }
    } else if status.ready && !status.rollback {
        let revision = &status.current_revision;
        UpgradeStatus::Succeeded(format!("{old_name} on {node}: replaced by {new_name}, at revision {revision}"))
    } else if status.failure.is_empty() {
        UpgradeStatus::Pending(format!("{new_name} on {node}: starting"))
    } else {
        UpgradeStatus::Failed(format!("{new_name} on {node}: {}", status.failure))
    }
}
