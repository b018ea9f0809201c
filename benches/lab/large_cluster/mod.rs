//! `hack/bench fleet`: what one replica costs in a cluster of 5,000 nodes, and in one of a tenth of that size.
//!
//! The Nodes and pods are copies that [`crate::object_template`] writes into etcd. Each size has three stages:
//!
//! 1. A replica fills its informer caches. No agent is connected.
//! 2. Real agent processes connect to it with tokens. In the large cluster, it is then killed and restarted.
//! 3. It leads a [rollout](busy_leader).

mod busy_leader;

use std::thread::sleep;
use std::time::Duration;

use self::busy_leader::{Controllers, Rollout};
use crate::figure::Target::AtMost;
use crate::figure::{Figure, Series, describe_range};
use crate::harness::*;
use crate::object_template::{ObjectTemplate, node_names};
use crate::sampling::{maximum, seconds_until};
use crate::standalone::{self, Agents, Replica};

const DEFAULT_NODES: usize = 5000;
/// Each has one pod on every node, as the agents' DaemonSet does too.
const DAEMON_SETS: usize = 10;
const OBJECTS_PER_TRANSACTION: usize = 100;
const STARTUP_ROUNDS: usize = 3;

/// What it costs a replica to start, with one value for each round.
#[derive(Default)]
struct StartupCost {
    /// The time until its informer caches were full.
    seconds: Vec<f64>,
    peak_mebibytes: Vec<f64>,
}

pub fn measure() -> Vec<Figure> {
    standalone::install();
    let templates = create_templates();
    let controllers = Controllers::stop();
    sh("lab remove edge-1; kubectl delete node edge-1; kubectl delete pods --all --all-namespaces --force").ok();

    let nodes = node_names(DEFAULT_NODES);
    let (first_tenth, remaining_nodes) = nodes.split_at(nodes.len() / 10);
    add_nodes(&templates, first_tenth);
    let small_startup = measure_startup();
    let small_cpu = measure_small_rollout(&controllers, first_tenth);

    add_nodes(&templates, remaining_nodes);
    let mut figures = startup_figures(nodes.len(), measure_startup(), small_startup);
    figures.extend(measure_busy_leader(&controllers, &nodes, small_cpu));
    figures
}

/// Runs the DaemonSets on the real node, and returns templates of that Node and of its pods.
fn create_templates() -> Vec<ObjectTemplate> {
    let server = Replica::start("", "");
    let mut templates = vec![ObjectTemplate::edge_node()];
    for number in 0..DAEMON_SETS {
        sh("kubectl create -f -").stdin(daemon_set_manifest(number)).ok();
    }

    let list_pods = || items(&sh("kubectl get pods --all-namespaces -o json --show-managed-fields").json());
    let pods = wait_for(list_pods, |pods| pods.len() == DAEMON_SETS + 1 && pods.iter().all(is_ready));
    server.stop();

    templates.extend(pods.into_iter().map(ObjectTemplate::pod));
    templates
}

/// The managed DaemonSet `app-NUMBER`, for all nodes.
fn daemon_set_manifest(number: usize) -> Value {
    let strategy = if number.is_multiple_of(2) { "auto" } else { "ota" };
    let mut manifest = DaemonSet::manifest_named(&format!("app-{number}"), &[], json!({STRATEGY: strategy}));
    manifest["spec"]["template"]["spec"]["affinity"] = Value::Null;
    manifest
}

fn startup_figures(node_count: usize, large: StartupCost, small: StartupCost) -> Vec<Figure> {
    let name = format!("large cluster: peak MiB for {node_count} nodes and {} pods", node_count * (DAEMON_SETS + 1));
    let peaks = &large.peak_mebibytes;
    vec![
        Figure::new(&name, maximum(peaks), AtMost(150.0), describe_range(peaks)),
        growth("memory", 12.0, "MiB", large.peak_mebibytes, small.peak_mebibytes),
        growth("time to fill the caches", 12.0, "s", large.seconds, small.seconds),
    ]
}

fn growth(quantity: &str, limit: f64, unit: &str, all_nodes: Vec<f64>, tenth_of_nodes: Vec<f64>) -> Figure {
    let name = format!("large cluster: {quantity}, relative to a tenth of the nodes");
    let series = Series::label_all(&["all", "a tenth"], vec![all_nodes, tenth_of_nodes]);
    Figure::ratio(&name, AtMost(limit), unit, &series)
}

/// Returns once the new objects have reached kube-apiserver's watch cache.
fn add_nodes(templates: &[ObjectTemplate], nodes: &[String]) {
    eprintln!("adding {} nodes and their pods", nodes.len());
    for template in templates {
        template.write_copies(nodes, OBJECTS_PER_TRANSACTION);
    }

    let last_node = nodes.last().expect("BENCH_NODES must be at least 10");
    let path = format!("/api/v1/pods?fieldSelector=spec.nodeName={last_node}&resourceVersion=0");
    let cached_pods = || items(&sh(format!("kubectl get --raw '{path}'")).json());
    seconds_until(|| cached_pods().len() == DAEMON_SETS + 1);
}

fn measure_startup() -> StartupCost {
    let mut cost = StartupCost::default();
    for _ in 0..STARTUP_ROUNDS {
        // A replica serves before it has listed the pods.
        let server = Replica::start("", "");
        let pod_list_seconds = seconds_until(|| server.process.log().contains("listed the pods"));
        cost.seconds.push(server.startup_seconds + pod_list_seconds);

        // The peak must include the controllers, which only the leader runs.
        server.wait_until_leader();
        sleep(Duration::from_secs(3));
        cost.peak_mebibytes.push(mebibytes(server.process.pid(), "VmHWM"));
        server.stop();
    }
    cost
}

/// Returns the CPU time for one pod's change.
fn measure_small_rollout(controllers: &Controllers, nodes: &[String]) -> Vec<f64> {
    let with_agents = &nodes[..nodes.len() / 2];
    let (server, _agents, _) = connect_agents(with_agents);

    let rollout = Rollout::start(controllers, nodes.len(), with_agents);
    let cpu = rollout.cpu_millis_per_change(&server);
    rollout.undo();
    server.stop();
    cpu
}

fn measure_busy_leader(controllers: &Controllers, nodes: &[String], small_cpu: Vec<f64>) -> [Figure; 4] {
    let with_agents = &nodes[..nodes.len() / 2];
    let (first_server, _agents, agent_memory) = connect_agents(with_agents);
    let (server, reconnection) = measure_reconnection(first_server, with_agents.len());
    server.wait_until_leader();

    let rollout = Rollout::start(controllers, nodes.len(), with_agents);
    let cpu = growth("CPU for one pod's change", 2.0, "ms", rollout.cpu_millis_per_change(&server), small_cpu);

    let name = format!("large cluster: peak MiB with {} agents and a rollout", with_agents.len());
    let detail = format!("{:.0} MiB at the end", mebibytes(server.process.pid(), "VmRSS"));
    let peak_memory = Figure::new(&name, mebibytes(server.process.pid(), "VmHWM"), AtMost(250.0), detail);
    [agent_memory, reconnection, cpu, peak_memory]
}

/// Starts a replica and the agents of `nodes`. The figure is the replica's memory for each.
fn connect_agents(nodes: &[String]) -> (Replica, Agents, Figure) {
    eprintln!("starting {} agents", nodes.len());
    let mut agents = Agents::with_tokens(nodes);
    let server = Replica::start("", "");
    server.wait_until_leader();
    seconds_until(|| server.process.log().contains("listed the pods"));
    sleep(Duration::from_secs(5));
    let without_agents = mebibytes(server.process.pid(), "VmRSS");

    agents.start_all(nodes, &server);
    let has_received_pods = |node: &String| Agents::state_dir(node).join("pods.json").exists();
    seconds_until(|| nodes.iter().all(has_received_pods));
    sleep(Duration::from_secs(10));
    let with_agents = mebibytes(server.process.pid(), "VmRSS");

    let kibibytes_per_agent = (with_agents - without_agents) * 1024.0 / nodes.len() as f64;
    let name = format!("large cluster: KiB for each of {} agents", nodes.len());
    let detail = format!("{without_agents:.0} MiB with none, {with_agents:.0} with all");
    (server, agents, Figure::new(&name, kibibytes_per_agent, AtMost(48.0), detail))
}

/// Returns the replica that has taken the place of `old_server`.
fn measure_reconnection(old_server: Replica, agent_count: usize) -> (Replica, Figure) {
    // This kills it.
    drop(old_server);
    let server = Replica::start("", "");
    let seconds = server.startup_seconds + seconds_until(|| server.sessions() == agent_count);

    let name = "large cluster: s from killing the replica until all agents reconnect";
    let detail = format!("the replica served after {:.1} s", server.startup_seconds);
    (server, Figure::new(name, seconds, AtMost(30.0), detail))
}
