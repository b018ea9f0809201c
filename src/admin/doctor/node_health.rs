//! Checks the machines themselves: their clocks, their disks and their heartbeats.
//!
//! A node's clock shows in its kubelet's Lease. The kubelet sets `renewTime` by the node's clock, and kube-apiserver
//! dates the same write by its own in `managedFields`. So the check needs neither a tunnel session nor a correct clock
//! on the machine that runs it.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::Snapshot;
use super::finding::{CheckResult, Problem, summarize};
use crate::edge::node_setup::{MAX_CLOCK_SKEW, describe_skew};
use crate::k8s::{NodeInfo, heartbeat};
use crate::keys::node::HEARTBEAT_INTERVAL;

const SET_THE_CLOCK: &str = "set the clock on each of these nodes, and turn on time synchronization, \
                             such as with timedatectl set-ntp true";

/// By node name, how far each wrong clock was ahead at the node's last heartbeat. One that is behind is negative.
pub async fn wrong_clocks(client: &Client) -> kube::Result<BTreeMap<String, SignedDuration>> {
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease").list(&ListParams::default()).await?;
    let skews = leases.iter().filter_map(|lease| Some((lease.name_any(), clock_skew(lease)?)));
    Ok(skews.filter(|(_, skew)| skew.abs() > MAX_CLOCK_SKEW).collect())
}

fn clock_skew(lease: &Lease) -> Option<SignedDuration> {
    let by_kubelet = lease.managed_fields().iter().filter(|write| write.manager.as_deref() == Some("kubelet"));
    let by_api_server = by_kubelet.filter_map(|write| Some(write.time.as_ref()?.0)).max()?;
    let by_node = lease.spec.as_ref()?.renew_time.as_ref()?.0;
    Some(by_node.duration_since(by_api_server))
}

/// A wrong clock is a failure on a ready edge node whose agent is not connected, and otherwise a warning.
pub fn check_clocks(cluster: &Snapshot) -> CheckResult {
    let skews = cluster.wrong_clocks()?;
    let nodes = cluster.nodes.iter().filter(|node| skews.contains_key(node.name.as_str()));
    let (cut_off, others): (Vec<_>, Vec<_>) = nodes.partition(|node| lacks_its_session(cluster, node));

    let describe = |node: &NodeInfo| {
        let when = if node.ready { "" } else { " at its last heartbeat" };
        format!("{} ({}{when})", node.name, describe_skew(skews[node.name.as_str()]))
    };

    let mut problems = Vec::new();
    if let Some(names) = summarize(cut_off.into_iter().map(describe)) {
        let message = format!("these nodes have a wrong clock, and their agents are not connected: {names}");
        problems.push(Problem::failure(message, SET_THE_CLOCK));
    }
    if let Some(names) = summarize(others.into_iter().map(describe)) {
        problems.push(Problem::warning(format!("these nodes have a wrong clock: {names}"), SET_THE_CLOCK));
    }
    Ok(problems)
}

/// Each connected agent reports whether it and its node's kubelet proxy can write their files.
pub fn check_disks(cluster: &Snapshot) -> CheckResult {
    let failing = cluster.sessions()?.iter().filter_map(|session| {
        Some(format!("{} ({})", session.metadata.name.as_ref()?, session.status.disk_error.as_ref()?))
    });
    let Some(names) = summarize(failing) else { return Ok(Vec::new()) };

    Ok(vec![Problem::failure(
        format!(
            "these nodes cannot write to their disks, and would use outdated files after a restart offline: {names}"
        ),
        "free disk space under /var/lib on each of these nodes, or repair its file system; the writes are then retried",
    )])
}

/// Holdfast ignores a heartbeat interval that is not valid, or with which the node has been marked as not ready.
pub fn check_heartbeats(cluster: &Snapshot) -> CheckResult {
    let invalid = cluster.nodes.iter().filter_map(|node| {
        let error = heartbeat::parse_interval(node.labels.get(HEARTBEAT_INTERVAL)?).err()?;
        Some(format!("{} ({error})", node.name))
    });
    let sessions = cluster.sessions()?.iter().filter(|session| session.status.heartbeat_interval_too_long);
    let too_long = sessions.filter_map(|session| session.metadata.name.clone());

    let mut problems = Vec::new();
    if let Some(names) = summarize(invalid) {
        problems.push(Problem::warning(
            format!("the label {HEARTBEAT_INTERVAL} is ignored on these nodes: {names}"),
            "set it to a duration such as 30s, or remove it",
        ));
    }
    if let Some(names) = summarize(too_long) {
        problems.push(Problem::warning(
            format!(
                "these nodes were marked as not ready with their label {HEARTBEAT_INTERVAL}, and now ignore it: {names}"
            ),
            "shorten the interval; or raise kube-controller-manager's --node-monitor-grace-period to 30s more than it, \
             and then remove the label and set it again",
        ));
    }
    Ok(problems)
}

/// False if the sessions are unknown.
fn lacks_its_session(cluster: &Snapshot, node: &NodeInfo) -> bool {
    let Ok(sessions) = cluster.sessions() else { return false };
    let session = sessions.iter().find(|session| session.metadata.name.as_deref() == Some(node.name.as_str()));
    node.ready && session.is_some_and(|session| !session.status.connected)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn skew_is_measured_against_the_write_that_renewed_the_lease() {
        let skew = |renew_time: &str| {
            let writes = json!([
                {"time": "2026-06-01T12:00:00Z", "manager": "kubelet"},
                {"time": "2026-06-09T00:00:00Z", "manager": "kubectl-label"},
            ]);
            let lease = json!({"metadata": {"managedFields": writes}, "spec": {"renewTime": renew_time}});
            clock_skew(&serde_json::from_value(lease).unwrap()).map(describe_skew)
        };

        assert_eq!(skew("2026-05-30T12:00:00.900000Z").unwrap(), "2d behind");
        assert_eq!(skew("2026-06-01T13:30:00.000000Z").unwrap(), "1h 30m ahead");
        assert!(skew("9000-01-01T00:00:00.000000Z").unwrap().ends_with("ahead"));
        assert!(skew("0001-01-01T00:00:00.000000Z").unwrap().ends_with("behind"));
    }
}
