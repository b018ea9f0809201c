//! `hack/bench soak`: checks that Holdfast's guarantees hold while processes, links and objects fail.
//!
//! The threads of [`workload`] and [`rollbacks`] use the cluster as its users would, and check each result. Meanwhile
//! [`faults`] injects failures on a seeded schedule. Afterwards, this module looks for leaks, and [`approvals`] checks that
//! an agent approved each pod deletion. Each figure is a number of violations, so its target is zero.

mod approvals;
mod damage;
mod faults;
mod rollbacks;
mod workload;

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::harness::*;
use crate::{audit_log, fixture, number_from_env};

const DEFAULT_SECONDS: u64 = 300;
const DEFAULT_SEED: u64 = 1;

/// This is long because a kubelet's restart backoff grows each time that a container is killed.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(240);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A process that grows by more than this has a leak.
const MAX_DESCRIPTOR_GROWTH: usize = 8;
const MAX_MEBIBYTE_GROWTH: f64 = 8.0;

pub fn run() -> Vec<Figure> {
    let env = fixture::with_tunnel(TestEnv::exclusive);
    let apiserver_flags = format!("{} {}", fixture::egress_flag(), audit_log::apiserver_flags());
    sh(format!("lab apiserver {apiserver_flags}")).ok();
    rollbacks::prepare(&env);
    workload::prepare(&env);

    // The first replica and the first node's agent are never killed, so that a leak in them can accumulate.
    let spared_replica = Server::all().remove(0);
    let monitored = [
        MonitoredProcess::new("server", spared_replica.pid()),
        MonitoredProcess::new("agent", env.nodes[0].agent_pid()),
        MonitoredProcess::new("gateway", Node::worker().pid_of("gateway\0--kubeconfig")),
    ];

    let seed = number_from_env("SOAK_SEED", DEFAULT_SEED);
    let end = Instant::now() + Duration::from_secs(number_from_env("SOAK_SECONDS", DEFAULT_SECONDS));
    let (mut history, [node_ports, streams, requests, budget, revisions]) = scope(|scope| {
        let threads = [
            scope.spawn(|| workload::update_service(&env, end)),
            scope.spawn(|| workload::send_streams(&env, end)),
            scope.spawn(|| workload::request_upgrades(&env, end)),
            scope.spawn(|| workload::roll_out(&env, end)),
            scope.spawn(|| rollbacks::take_releases_back(&env, end)),
        ];
        let history = faults::inject(&env, &spared_replica, &apiserver_flags, seed, end);
        (history, threads.map(|thread| thread.join().unwrap()))
    });
    eprintln!("{} faults", history.fault_count);

    let damage = std::mem::take(&mut history.damage_checks);
    let leaks = check_for_leaks(&env, &monitored);
    vec![
        node_ports.into_figure("NodePorts that changed", "updates"),
        streams.into_figure("streams with wrong bytes", "streams"),
        requests.into_figure("accepted requests that were lost", "requests"),
        budget.into_figure("budget violations, or rollouts that never finished", "checks"),
        revisions.into_figure("unplanned revisions, or rollbacks that never finished", "checks"),
        approvals::check(&env, history).into_figure("pods deleted without approval", "deletions"),
        damage.into_figure("damage that was not withstood", "checks"),
        leaks.into_figure("leaks", "checks"),
    ]
}

/// The results of checking one guarantee many times.
#[derive(Default)]
struct Checks {
    count: usize,
    violations: Vec<String>,
}

impl Checks {
    fn record(&mut self, has_passed: bool, describe_violation: impl FnOnce() -> String) {
        self.count += 1;
        if !has_passed {
            self.violations.push(describe_violation());
        }
    }

    /// `checked` names what was checked, in the plural.
    fn into_figure(self, name: &str, checked: &str) -> Figure {
        assert!(self.count > 0, "{name}: there were no {checked}");

        let detail = format!("of {} {checked} {:.600}", self.count, self.violations.join("; "));
        Figure::new(&format!("soak: {name}"), self.violations.len() as f64, AtMost(0.0), detail.trim_end().into())
    }
}

/// A process that runs for the whole test, and is checked for leaks at the end.
struct MonitoredProcess {
    component: &'static str,
    pid: String,
    initial_usage: ResourceUsage,
}

#[derive(Debug)]
struct ResourceUsage {
    descriptors: usize,
    anonymous_mebibytes: f64,
}

impl ResourceUsage {
    fn of(pid: &str) -> Self {
        Self { descriptors: descriptors(pid), anonymous_mebibytes: mebibytes(pid, "RssAnon") }
    }
}

impl MonitoredProcess {
    fn new(component: &'static str, pid: String) -> Self {
        Self { component, initial_usage: ResourceUsage::of(&pid), pid }
    }

    fn is_near_initial_usage(&self) -> bool {
        let max_descriptors = self.initial_usage.descriptors + MAX_DESCRIPTOR_GROWTH;
        let max_mebibytes = self.initial_usage.anonymous_mebibytes + MAX_MEBIBYTE_GROWTH;

        let usage = ResourceUsage::of(&self.pid);
        usage.descriptors <= max_descriptors && usage.anonymous_mebibytes <= max_mebibytes
    }

    fn describe_growth(&self) -> String {
        format!("the {} grew from {:?} to {:?}", self.component, self.initial_usage, ResourceUsage::of(&self.pid))
    }
}

fn check_for_leaks(env: &TestEnv, processes: &[MonitoredProcess]) -> Checks {
    let mut checks = Checks::default();

    let has_no_pull_pods = || !env.sh("kubectl get pods -l holdfast.dev/pull -o name").ok().contains("pod/");
    checks.record(eventually(has_no_pull_pods), || "pull pods".into());
    checks.record(eventually(|| in_flight_upgrades().is_empty()), || format!("in flight: {:?}", in_flight_upgrades()));

    for process in processes {
        checks.record(eventually(|| process.is_near_initial_usage()), || process.describe_growth());
    }
    checks
}

/// The records of each rollout state that has any.
fn in_flight_upgrades() -> Vec<Value> {
    // `ledger` is the stored name of a rollout state, and `turns` that of its map of in-flight upgrades.
    let config_maps = list("/api/v1/namespaces/holdfast-system/configmaps?labelSelector=holdfast.dev/ledger");
    // A truncated one is rebuilt only when its DaemonSet next needs it, which the agents' never does here.
    let states = config_maps.iter().filter_map(|config_map| text(&config_map["data"]["ledger.json"]).parse().ok());
    let records: Vec<_> = states.map(|mut state: Value| state["turns"].take()).collect();

    assert!(records.len() >= 3, "each of the workload's DaemonSets should have a rollout state: {config_maps:?}");
    records.into_iter().filter(|records| *records != json!({})).collect()
}

/// Adds a line to the timeline on standard error, which helps to explain a violation.
fn log_event(event: &str) {
    eprintln!("{} {event}", Timestamp::now().strftime("%T%.1f"));
}

/// Whether `condition` becomes true within [`RECOVERY_TIMEOUT`].
fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + RECOVERY_TIMEOUT;
    while Instant::now() < deadline {
        if condition() {
            return true;
        }
        sleep(POLL_INTERVAL);
    }
    false
}
