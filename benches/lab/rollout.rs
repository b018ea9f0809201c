//! `hack/bench rollout`: how long an `auto` rollout takes on 1,000 nodes, compared with a stock rolling update.
//!
//! The kubelets are [simulated](crate::simulated_kubelets), while the agents and Kubernetes' controllers are real. One
//! DaemonSet goes through four revisions:
//!
//! 1. The first creates the pods.
//! 2. A rolling update is timed with all nodes online.
//! 3. 30% of the nodes go offline, and an `auto` rollout is timed on the others.
//! 4. A rolling update is tried with those nodes still offline, to see how far it gets.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;

use crate::client::{admin_client, new_runtime};
use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::harness::*;
use crate::number_from_env;
use crate::object_template::{ObjectTemplate, node_names};
use crate::sampling::seconds_until;
use crate::simulated_kubelets::{self, Nodes};
use crate::standalone::{self, Agents, Replica};

const DEFAULT_NODES: usize = 1000;
/// The nodes whose number ends in one of these digits go offline.
const OFFLINE_DIGITS: [char; 3] = ['0', '3', '6'];
/// How long the rolling update gets to make progress while nodes are offline.
const OFFLINE_TRIAL_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Strategy {
    RollingUpdate,
    Auto,
}

/// The DaemonSet `till`, on all simulated nodes.
struct Workload {
    nodes: Arc<Mutex<Nodes>>,
    max_unavailable: usize,
    min_ready_seconds: u32,
}

pub fn measure() -> Vec<Figure> {
    standalone::install();
    let names = create_nodes();

    let nodes = Arc::new(Mutex::new(Nodes::default()));
    nodes.lock().online.extend(names.iter().cloned());
    let runtime = new_runtime();
    let kubelets = runtime.spawn(simulated_kubelets::run(admin_client(&runtime), nodes.clone(), String::new()));

    let budget = names.len() / 10;
    let min_ready_seconds = number_from_env("BENCH_MIN_READY", 10);
    let workload = Workload { nodes: nodes.clone(), max_unavailable: budget, min_ready_seconds };
    workload.time_rollout("app:1", Strategy::RollingUpdate);
    let stock_millis = workload.time_rollout("app:2", Strategy::RollingUpdate);

    let (offline, online): (Vec<_>, Vec<_>) = names.iter().cloned().partition(|node| node.ends_with(OFFLINE_DIGITS));
    nodes.lock().online.retain(|node| online.contains(node));
    nodes.lock().running_pods.retain(|node, _| online.contains(node));

    let server = Replica::start("", &format!("--max-pulls {budget}"));
    let mut agents = Agents::new();
    agents.start_all(&online, &server);
    wait_for_number_ready(online.len());
    sleep(Duration::from_secs(10));

    let earlier_failures = nodes.lock().failures;
    let auto_millis = workload.time_rollout("app:3", Strategy::Auto);
    let most_unavailable = nodes.lock().most_unavailable;

    workload.apply("app:4", Strategy::RollingUpdate);
    sleep(OFFLINE_TRIAL_TIME);
    let upgraded_by_stock = nodes.lock().count_running("app:4");

    // Either would make the two counts above too low.
    assert!(!kubelets.is_finished(), "the simulated kubelets have stopped");
    assert_eq!(nodes.lock().failures, earlier_failures, "the simulated kubelets had failures");

    let time_detail = format!(
        "ms for each reachable node: auto {auto_millis:.0} with {} of {} offline, \
         stock {stock_millis:.0} with none offline; \
         with them offline, stock upgraded {upgraded_by_stock} in {OFFLINE_TRIAL_TIME:?}; \
         minReadySeconds {min_ready_seconds}",
        offline.len(),
        names.len(),
    );
    let time_ratio = auto_millis / stock_millis;
    let budget_detail = "counted at every change to a pod".into();
    vec![
        Figure::new("rollout: time per reachable node, relative to stock", time_ratio, AtMost(1.2), time_detail),
        Figure::new("rollout: most nodes unavailable", most_unavailable as f64, AtMost(budget as f64), budget_detail),
    ]
}

/// Replaces the real node with copies of its Node, and returns their names.
fn create_nodes() -> Vec<String> {
    let template = ObjectTemplate::edge_node();
    let names = node_names(DEFAULT_NODES);
    sh("lab remove edge-1; kubectl delete node edge-1").ok();

    // The controllers are running, and must not miss a Node.
    let per_transaction = 1;
    template.write_copies(&names, per_transaction);
    names
}

/// Waits until Kubernetes has noticed which nodes are offline.
fn wait_for_number_ready(expected: usize) {
    let number_ready = || sh("sleep 2; kubectl get daemonset till -o jsonpath={.status.numberReady}").ok();
    seconds_until(|| number_ready() == expected.to_string());
}

impl Workload {
    /// Rolls out the image, and returns the milliseconds that this took, divided by the number of online nodes.
    fn time_rollout(&self, image: &str, strategy: Strategy) -> f64 {
        eprintln!("rolling out {image}");
        self.apply(image, strategy);
        let online = self.nodes.lock().online.len();
        let seconds = seconds_until(|| self.nodes.lock().all_run(image));

        // Lets the last pods become available before the next rollout starts.
        sleep(Duration::from_secs(5 + u64::from(self.min_ready_seconds)));
        seconds * 1e3 / online as f64
    }

    /// Starts a rollout, and resets the count of unavailable nodes.
    fn apply(&self, image: &str, strategy: Strategy) {
        let manifest = self.manifest(image, strategy);
        self.nodes.lock().most_unavailable = 0;
        sh("kubectl apply -f -").stdin(manifest).ok();
    }

    fn manifest(&self, image: &str, strategy: Strategy) -> Value {
        let annotations = match strategy {
            Strategy::Auto => json!({STRATEGY: "auto", BUDGET: self.max_unavailable.to_string()}),
            Strategy::RollingUpdate => json!({}),
        };
        let mut manifest = DaemonSet::manifest(&[], annotations);

        let spec = &mut manifest["spec"];
        spec["template"]["spec"]["affinity"] = Value::Null;
        spec["template"]["spec"]["containers"][0]["image"] = image.into();
        spec["minReadySeconds"] = self.min_ready_seconds.into();
        if let Strategy::RollingUpdate = strategy {
            let rolling_update = json!({"maxUnavailable": self.max_unavailable});
            spec["updateStrategy"] = json!({"type": "RollingUpdate", "rollingUpdate": rolling_update});
        }
        manifest
    }
}
