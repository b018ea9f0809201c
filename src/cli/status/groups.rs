//! Shows many pods in a few rows: one for each group of pods with the same phase, revisions and reason.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use kube::ResourceExt;

use crate::upgrade_api::PodUpgrade;

const COLUMNS: [&str; 9] =
    ["NAMESPACE", "DAEMONSET", "PHASE", "PODS", "READY", "REVISION", "TARGET", "NODES", "REASON"];
/// Of one DaemonSet's pods in one phase, only the largest groups get rows of their own.
const MAX_GROUPS_PER_PHASE: usize = 3;
const MAX_NAMED_NODES: usize = 2;

/// The header and the rows. `pods` must be sorted by DaemonSet and phase.
pub fn rows(pods: &[PodUpgrade], show_namespace: bool) -> Vec<Vec<String>> {
    let mut rows = vec![COLUMNS.map(String::from)];
    let same_phase = |a: &PodUpgrade, b: &PodUpgrade| {
        let key = |pod: &PodUpgrade| (pod.namespace(), pod.status.daemon_set.clone(), pod.status.phase);
        key(a) == key(b)
    };

    for in_phase in pods.chunk_by(same_phase) {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for pod in in_phase {
            groups.entry((revision(pod), target(pod), reason(pod))).or_default().push(pod);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|group| Reverse(group.len()));

        if groups.len() > MAX_GROUPS_PER_PHASE {
            let rest = groups.split_off(MAX_GROUPS_PER_PHASE - 1).concat();
            groups.push(rest);
        }
        rows.extend(groups.iter().map(|group| cells(group)));
    }

    let first_column = usize::from(!show_namespace);
    rows.iter().map(|row| row[first_column..].to_vec()).collect()
}

fn revision(pod: &PodUpgrade) -> String {
    pod.status.current_revision.clone()
}

fn target(pod: &PodUpgrade) -> String {
    pod.status.target_revision.clone()
}

/// The pod's message, without the name of its node.
pub fn reason(pod: &PodUpgrade) -> String {
    pod.status.message.replace(&format!("node {}", pod.status.node), "the node")
}

/// Such as `shop-1, shop-2 and 7 more`.
pub fn node_names(pods: &[&PodUpgrade]) -> String {
    let named: Vec<_> = pods.iter().take(MAX_NAMED_NODES).map(|pod| pod.status.node.as_str()).collect();
    match pods.len() - named.len() {
        0 => named.join(", "),
        others => format!("{} and {others} more", named.join(", ")),
    }
}

fn cells(group: &[&PodUpgrade]) -> [String; COLUMNS.len()] {
    let first = group[0];
    let shared = |value: fn(&PodUpgrade) -> String| {
        if group.iter().all(|pod| value(pod) == value(first)) { value(first) } else { "<various>".into() }
    };
    [
        first.namespace().unwrap_or_default(),
        first.status.daemon_set.clone(),
        first.status.phase.to_string(),
        group.len().to_string(),
        group.iter().filter(|pod| pod.status.ready).count().to_string(),
        shared(revision),
        shared(target),
        node_names(group),
        shared(reason),
    ]
}
