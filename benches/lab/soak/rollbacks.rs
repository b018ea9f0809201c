//! Releases good and bad revisions of a pinned DaemonSet, rolls nodes back, and deletes their pods.
//!
//! Every step names in advance the revisions that a node may go to, and each of them can be used once. So a pod that
//! comes back at another revision is a violation, and so is a node that goes back and forth.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use super::workload::{create_revision, is_ready_at, is_terminating, revision_of};
use super::{Checks, eventually, log_event};
use crate::harness::*;

const DAEMON_SET: &str = "scale";

pub fn prepare(env: &TestEnv) {
    let mut manifest =
        DaemonSet::manifest_named(DAEMON_SET, &env.nodes, json!({STRATEGY: "ota", ON_FAILURE: "rollback"}));
    manifest["spec"]["template"]["metadata"]["labels"][PIN_LABEL] = "true".into();
    env.sh("kubectl create -f -").stdin(manifest).ok();
}

pub fn take_releases_back(env: &TestEnv, end: Instant) -> Checks {
    let mut fleet = Fleet::new(env);
    let mut good = 0;
    env.nodes.iter().for_each(|node| fleet.wait_for(node, good));

    for rolled_back in env.nodes.iter().cycle().take_while(|_| Instant::now() < end) {
        let (earlier, earlier_hash) = (good, fleet.hash_on(rolled_back));
        good += 2;
        create_revision(env, DAEMON_SET, good, None);
        env.nodes.iter().for_each(|node| fleet.request(node, "upgrade", &[good]));
        env.nodes.iter().for_each(|node| fleet.wait_for(node, good));

        fleet.request(rolled_back, &format!("rollback --to-revision {earlier_hash}"), &[earlier]);
        fleet.wait_for(rolled_back, earlier);
        fleet.delete_pod(rolled_back);
        fleet.wait_for(rolled_back, earlier);
        fleet.request(rolled_back, "upgrade", &[good]);
        fleet.wait_for(rolled_back, good);

        // One node keeps the good revision, which is therefore known even if the rollout state is damaged now.
        let bad = good + 1;
        create_revision(env, DAEMON_SET, bad, Some("exit 7"));
        let tester = env.nodes.iter().find(|node| node.0 != rolled_back.0).unwrap();
        fleet.request(tester, "upgrade", &[bad, good]);
        fleet.delete_pod(rolled_back);
        env.nodes.iter().for_each(|node| fleet.wait_for(node, good));
    }
    fleet.checks
}

/// Follows the DaemonSet's pods.
struct Fleet<'a> {
    env: &'a TestEnv,
    /// Each node's latest pod.
    pods: HashMap<String, Value>,
    seen: HashSet<String>,
    /// The revisions that each node has yet to go to, in order.
    planned: HashMap<String, Vec<usize>>,
    checks: Checks,
}

impl<'a> Fleet<'a> {
    fn new(env: &'a TestEnv) -> Self {
        Self { env, pods: HashMap::new(), seen: HashSet::new(), planned: HashMap::new(), checks: Checks::default() }
    }

    fn hash_on(&self, node: &Node) -> String {
        text(&self.pods[&node.0]["metadata"]["labels"]["controller-revision-hash"])
    }

    /// Repeats the `holdfast` command until it is accepted.
    fn request(&mut self, node: &Node, command: &str, revisions: &[usize]) {
        self.planned.insert(node.0.clone(), revisions.into());
        let send = || self.env.sh(format!("holdfast {command} {DAEMON_SET} --node {node}")).try_run().is_ok();
        self.checks.record(eventually(send), || format!("{command} was never accepted for {node}"));
    }

    fn delete_pod(&mut self, node: &Node) {
        let pod = self.pods.get_mut(&node.0).unwrap();
        self.env.sh(format!("kubectl delete pod {} --wait=false --ignore-not-found", name(pod))).wait_until_ok();
        pod["metadata"]["deletionTimestamp"] = "now".into();
    }

    /// Waits until the node has gone to all its planned revisions, and has a ready pod of this one.
    fn wait_for(&mut self, node: &Node, revision: usize) {
        let has_arrived = eventually(|| {
            self.poll();
            let is_there = |pod: &Value| is_ready_at(pod, revision) && !is_terminating(pod);
            self.planned.get(&node.0).is_none_or(Vec::is_empty) && self.pods.get(&node.0).is_some_and(is_there)
        });
        self.checks.record(has_arrived, || format!("{node} never settled at revision {revision}"));
    }

    /// Checks the revision of each new pod. It does nothing while kube-apiserver is down.
    fn poll(&mut self) {
        let Ok(output) = self.env.sh(format!("kubectl get pods -l app={DAEMON_SET} -o json")).try_run() else { return };
        let listed: Value = output.stdout.parse().unwrap();

        for pod in &items(&listed) {
            let Some(node) = pod["spec"]["nodeName"].as_str() else { continue };
            let current = self.pods.get(node);
            if self.seen.insert(name(pod)) {
                let (from, to) = (current.map_or(0, revision_of), revision_of(pod));
                log_event(&format!("{} on {node} has revision {to}", name(pod)));

                let planned = self.planned.entry(node.into()).or_default();
                let is_planned = planned.first() == Some(&to);
                planned.drain(..usize::from(is_planned));
                self.checks.record(is_planned || to == from, || format!("{node} went from revision {from} to {to}"));
            } else if current.is_some_and(|current| name(current) != name(pod)) {
                continue;
            }
            self.pods.insert(node.into(), pod.clone());
        }
    }
}
