//! Says why a rollout has stopped, in a few lines for each DaemonSet however many pods it has.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;

use super::groups::{node_names, reason};
use crate::control_plane::upgrade::Outcome;
use crate::control_plane::upgrade::rollout::read_report;
use crate::upgrade_api::{Phase, PodUpgrade};

/// For each DaemonSet and each kind of cause, only the most common causes are shown.
const MAX_CAUSES_PER_KIND: usize = 2;
/// A pod that is ready is not mentioned for an older crash.
const RECENT_CRASH: SignedDuration = SignedDuration::from_mins(10);

/// In the order in which they are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Crash,
    NoStart,
    Obstacle,
    Suspension,
}

/// Returns no line for a DaemonSet with nothing to explain.
pub fn lines(daemon_sets: &[DaemonSet], pods: &[PodUpgrade], show_namespace: bool) -> Vec<String> {
    let mut by_daemon_set = BTreeMap::<_, (Option<_>, Vec<_>)>::new();
    for daemon_set in daemon_sets {
        let key = (daemon_set.namespace().unwrap_or_default(), daemon_set.name_any());
        by_daemon_set.entry(key).or_default().0 = read_report(daemon_set);
    }
    for pod in pods {
        let key = (pod.namespace().unwrap_or_default(), pod.status.daemon_set.clone());
        by_daemon_set.entry(key).or_default().1.push(pod);
    }

    let mut lines = Vec::new();
    for ((namespace, name), (report, pods)) in by_daemon_set {
        let mut details: Vec<_> = report.iter().flat_map(|report| report.explanation()).map(String::from).collect();
        details.extend(causes(&pods));
        let is_paused = report.as_ref().is_some_and(|report| report.outcome == Outcome::Paused);
        if is_paused {
            details.insert(0, format!("paused; continue with holdfast rollout resume {name}"));
        }
        if details.is_empty() {
            continue;
        }

        let name = if show_namespace { format!("{namespace}/{name}") } else { name };
        lines.push(match report {
            Some(report) => format!("{name} is {:?}: {}", report.outcome, report.summary()),
            None => format!("{name}:"),
        });
        lines.extend(details.iter().map(|detail| format!("  {detail}")));
    }
    lines
}

/// One line for each distinct cause, with its nodes.
fn causes(pods: &[&PodUpgrade]) -> Vec<String> {
    let now = Timestamp::now();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        for cause in [why_pod_fails(pod, now), why_upgrade_waits(pod)].into_iter().flatten() {
            groups.entry(cause).or_default().push(*pod);
        }
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|((kind, _), pods)| (*kind, Reverse(pods.len())));

    let mut lines = Vec::new();
    for of_kind in groups.chunk_by(|a, b| a.0.0 == b.0.0) {
        for ((kind, cause), pods) in of_kind.iter().take(MAX_CAUSES_PER_KIND) {
            let detail = if *kind == Kind::Crash { describe_latest_crash(pods) } else { String::new() };
            lines.push(format!("on {}: {cause}{detail}", node_names(pods)));
        }
        let rest: Vec<_> =
            of_kind.iter().skip(MAX_CAUSES_PER_KIND).flat_map(|(_, pods)| pods.iter().copied()).collect();
        if !rest.is_empty() {
            lines.push(format!("on {}: the like, with other details", node_names(&rest)));
        }
    }
    lines
}

fn why_pod_fails(pod: &PodUpgrade, now: Timestamp) -> Option<(Kind, String)> {
    let status = &pod.status;
    let is_stuck = !status.failure.is_empty();
    let is_recent = |at: Timestamp| now.duration_since(at) < RECENT_CRASH;
    let crash =
        status.last_crash.as_ref().filter(|crash| is_stuck || crash.at.as_ref().is_some_and(|at| is_recent(at.0)));

    if let Some(crash) = crash {
        let (container, revision) = (&crash.container, &status.current_revision);
        let exit = format!("exit code {} ({})", crash.exit_code, crash.reason);
        return Some((Kind::Crash, format!("container {container} of revision {revision} crashed with {exit}")));
    }
    is_stuck
        .then(|| (Kind::NoStart, format!("the pod does not start: {}", status.failure.replace(&pod.name_any(), "POD"))))
}

fn why_upgrade_waits(pod: &PodUpgrade) -> Option<(Kind, String)> {
    match pod.status.phase {
        Phase::Suspended => Some((Kind::Suspension, reason(pod))),
        _ if !pod.status.reason.is_empty() => Some((Kind::Obstacle, reason(pod))),
        _ => None,
    }
}

fn describe_latest_crash(pods: &[&PodUpgrade]) -> String {
    let crashes = pods.iter().filter_map(|pod| pod.status.last_crash.as_ref());
    let latest = crashes.filter_map(|crash| Some((crash.at.as_ref()?.0, crash.restarts))).max();
    latest.map(|(at, restarts)| format!(", last at {at:.0}, restarts: {restarts}")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cli::status::{groups, urgency};

    #[test]
    fn thousand_nodes_in_any_states_fit_on_one_screen_and_are_all_counted() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut random_pod = |number: usize| {
                let crash = json!({"container": "main", "exitCode": rng.u8(..), "at": Timestamp::now()});
                let status = json!({
                    "daemonSet": "till",
                    "node": format!("shop-{number}"),
                    "phase": rng.choice(Phase::ALL),
                    "currentRevision": format!("v{}", rng.u8(..4)),
                    "message": format!("cause {} on node shop-{number}", rng.u8(..)),
                    "reason": rng.choice(["", "PullFailed"]),
                    "lastCrash": rng.bool().then_some(crash),
                });
                serde_json::from_value::<PodUpgrade>(json!({"status": status})).unwrap()
            };
            let mut pods: Vec<_> = (0..1000).map(&mut random_pod).collect();
            pods.sort_by_key(|pod| urgency(pod.status.phase));

            let (reasons, rows) = (lines(&[], &pods, false), groups::rows(&pods, false));
            assert!(reasons[1].contains("crashed with exit code"), "seed {seed}: {reasons:?}");
            assert!(reasons.len() + rows.len() <= 35, "seed {seed}: {} and {}", reasons.len(), rows.len());
            assert_eq!(rows[1..].iter().map(|row| row[2].parse::<usize>().unwrap()).sum::<usize>(), 1000);
        }
    }
}
