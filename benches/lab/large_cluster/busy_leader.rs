//! What a rollout costs the leader.
//!
//! Half of the nodes have an agent that is connected to it, as with two replicas. The DaemonSet has the same budget in a
//! cluster of any size, so its pods change at about the same rate.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::DAEMON_SETS;
use crate::client::{admin_client, new_runtime};
use crate::harness::*;
use crate::sampling::{main_thread_cpu_seconds, seconds_until};
use crate::simulated_kubelets::{self, Nodes};
use crate::standalone::Replica;

const BUDGET_NODES: usize = 10;
/// A rollout goes in order of name, and gets no further than this. So only these nodes need to send heartbeats.
const MAX_KUBELETS: usize = 500;
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_secs(20);
const OLD_IMAGE: &str = "lab.local/box:1";
const NEW_IMAGE: &str = "lab.local/box:2";

/// The command lines of kube-controller-manager and kube-scheduler, which run only during a rollout.
pub struct Controllers([String; 2]);

impl Controllers {
    pub fn stop() -> Self {
        let stop = |name| sh(format!(r#"pid=$(cat {name}.pid); tr '\0' ' ' </proc/$pid/cmdline; kill "$pid""#)).ok();
        // The other controllers would evict the pods of nodes that send no heartbeats.
        Self([stop("controller-manager") + " --controllers=daemonset", stop("scheduler")])
    }
}

/// A rollout of the DaemonSet `app-0`. Dropping it stops the controllers and the kubelets.
pub struct Rollout {
    nodes: Arc<Mutex<Nodes>>,
    _controllers: [Background; 2],
    _kubelets: Runtime,
}

impl Rollout {
    /// Returns once the replica has written the new revision's state to every pod, and is replacing pods.
    pub fn start(controllers: &Controllers, node_count: usize, with_agents: &[String]) -> Self {
        eprintln!("starting a rollout on {node_count} nodes");
        let running_controllers = controllers.0.each_ref().map(|command| sh(format!("exec {command}")).spawn());

        let nodes = Arc::new(Mutex::new(Nodes::default()));
        nodes.lock().online.extend(with_agents.iter().take(MAX_KUBELETS).cloned());
        let others: Vec<_> = (1..DAEMON_SETS).map(|number| format!("app-{number}")).collect();
        let runtime = new_runtime();
        let selector = format!("app notin ({})", others.join(","));
        runtime.spawn(simulated_kubelets::run(admin_client(&runtime), nodes.clone(), selector));

        let desired = || sh("sleep 2; kubectl get daemonset app-0 -o jsonpath={.status.desiredNumberScheduled}").ok();
        seconds_until(|| desired() == node_count.to_string() && nodes.lock().all_run(OLD_IMAGE));

        release(NEW_IMAGE, &BUDGET_NODES.to_string());
        seconds_until(|| nodes.lock().pod_changes >= node_count);
        let upgraded = nodes.lock().count_running(NEW_IMAGE);
        seconds_until(|| nodes.lock().count_running(NEW_IMAGE) >= upgraded + 3 * BUDGET_NODES);
        Self { nodes, _controllers: running_controllers, _kubelets: runtime }
    }

    /// For each round, the CPU time of the replica's main thread, divided by the changes to the rollout's pods.
    ///
    /// That thread runs the watches, the controllers and the agents' control streams. The tunnel's thread is left out,
    /// because nearly all of its time goes to pinging the agents.
    pub fn cpu_millis_per_change(&self, server: &Replica) -> Vec<f64> {
        let sample = || {
            let nodes = self.nodes.lock();
            (main_thread_cpu_seconds(server.process.pid()), nodes.pod_changes, nodes.count_running(NEW_IMAGE))
        };
        let measure_round = |_| {
            let before = sample();
            sleep(ROUND);
            let after = sample();
            let (cpu, changes, upgraded) = (after.0 - before.0, after.1 - before.1, after.2 - before.2);
            assert!(upgraded > 0 && !self.nodes.lock().all_run(NEW_IMAGE), "the rollout was not under way");

            eprintln!("{changes} changes, {upgraded} upgrades, {cpu:.2} s of CPU");
            cpu * 1e3 / changes as f64
        };
        let earlier_failures = self.nodes.lock().failures;
        let millis = (0..ROUNDS).map(measure_round).collect();
        assert_eq!(self.nodes.lock().failures, earlier_failures, "the simulated kubelets had failures");
        millis
    }

    /// Brings every node back to the revision that the pod templates have.
    pub fn undo(self) {
        release(OLD_IMAGE, "100%");
        sh("sleep 2; kubectl wait daemonset app-0 --for condition=RolledOut --timeout 3m").ok();
        seconds_until(|| self.nodes.lock().all_run(OLD_IMAGE));
    }
}

fn release(image: &str, budget: &str) {
    let container = json!({"name": "main", "image": image});
    let patch = json!({"metadata": {"annotations": {BUDGET: budget}}, "spec": {"template": {"spec": {"containers": [container]}}}});
    sh(format!("kubectl patch daemonset app-0 -p '{patch}'")).ok();
}
