//! Injects faults one after another, with a short pause after each.
//!
//! The faults come in shuffled rounds, so that every kind occurs even in a short run. The seed fixes their order, their
//! targets and their durations, but not how the cluster reacts.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use jiff::Timestamp;

use super::{Checks, damage, log_event};
use crate::harness::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillReplica,
    KillAgent,
    KillApiServer,
    DisconnectNode,
    InhibitUpgrades,
    AddUnreadableNode,
    DamageCa,
    DeleteSettings,
    TruncateRolloutStates,
    RejectPodWrites,
    FloodWebhook,
}

const ROUND: [Fault; 13] = [
    Fault::KillReplica,
    Fault::KillReplica,
    Fault::KillAgent,
    Fault::KillApiServer,
    Fault::DisconnectNode,
    Fault::DisconnectNode,
    Fault::InhibitUpgrades,
    Fault::AddUnreadableNode,
    Fault::DamageCa,
    Fault::DeleteSettings,
    Fault::TruncateRolloutStates,
    Fault::RejectPodWrites,
    Fault::FloodWebhook,
];

const FAULT_SECONDS: Range<u64> = 3..20;
const PAUSE_SECONDS: Range<u64> = 1..8;
/// An agent that looked for inhibit files just before one was written may log its approval this much later.
const INHIBIT_GRACE_PERIOD: Duration = Duration::from_millis(200);

/// What the checks after the run need to know about it.
#[derive(Default)]
pub struct History {
    pub fault_count: usize,
    /// Whether Holdfast withstood the faults of [`damage`].
    pub damage_checks: Checks,
    /// Pairs of a node and a line that its agent has logged.
    pub agent_log_lines: BTreeSet<(String, String)>,
    /// Pairs of a node and a period in which it had an inhibit file.
    inhibited_periods: Vec<(String, Range<Timestamp>)>,
}

impl History {
    /// Call this before an agent is killed, since a kubelet removes the logs of older containers.
    pub fn save_agent_log(&mut self, node: &Node) {
        for line in node.agent_log().lines() {
            self.agent_log_lines.insert((node.to_string(), line.into()));
        }
    }

    pub fn was_inhibited(&self, node: &str, time: Timestamp) -> bool {
        self.inhibited_periods.iter().any(|(inhibited_node, period)| inhibited_node == node && period.contains(&time))
    }
}

/// Injects faults until `end`. It never kills `spared_replica` or the agent of the first node.
pub fn inject(env: &TestEnv, spared_replica: &Server, apiserver_flags: &str, seed: u64, end: Instant) -> History {
    let mut random = Rng::with_seed(seed);
    let mut history = History::default();
    let mut upcoming = Vec::new();

    while Instant::now() < end {
        if upcoming.is_empty() {
            upcoming = ROUND.to_vec();
            random.shuffle(&mut upcoming);
        }
        let fault = upcoming.pop().unwrap();
        let duration = Duration::from_secs(random.u64(FAULT_SECONDS));
        let first_candidate = if let Fault::KillAgent = fault { 1 } else { 0 };
        let node = &env.nodes[random.usize(first_candidate..env.nodes.len())];

        log_event(&describe(fault, node, duration));
        match fault {
            Fault::KillReplica => kill_replica(spared_replica, &mut random),
            Fault::KillAgent => kill_agent(node, &mut history),
            Fault::KillApiServer => kill_and_restart_apiserver(apiserver_flags),
            Fault::DisconnectNode => disconnect(node, duration),
            Fault::InhibitUpgrades => inhibit_upgrades(node, duration, &mut history),
            Fault::AddUnreadableNode => {
                damage::add_unreadable_node(|| kill_replica(spared_replica, &mut random), &mut history.damage_checks);
            }
            Fault::DamageCa => damage::damage_ca(&mut history.damage_checks),
            Fault::DeleteSettings => damage::delete_settings(duration, &mut history.damage_checks),
            Fault::TruncateRolloutStates => damage::truncate_rollout_states(),
            Fault::RejectPodWrites => damage::reject_pod_writes(env, node, duration),
            Fault::FloodWebhook => {
                let replica = choose_replica(spared_replica, &mut random);
                damage::flood_webhook(&replica, duration, &mut history.damage_checks);
            }
        }
        history.fault_count += 1;

        sleep(Duration::from_secs(random.u64(PAUSE_SECONDS)));
    }
    history
}

fn describe(fault: Fault, node: &Node, duration: Duration) -> String {
    match fault {
        Fault::KillAgent => format!("{fault:?} on {node}"),
        Fault::DisconnectNode | Fault::InhibitUpgrades | Fault::RejectPodWrites => {
            format!("{fault:?} on {node} for {duration:?}")
        }
        Fault::DeleteSettings | Fault::FloodWebhook => format!("{fault:?} for {duration:?}"),
        _ => format!("{fault:?}"),
    }
}

fn choose_replica(spared_replica: &Server, random: &mut Rng) -> Server {
    let mut candidates = Server::all();
    candidates.retain(|server| server.name != spared_replica.name);
    candidates.remove(random.usize(..candidates.len()))
}

fn kill_replica(spared_replica: &Server, random: &mut Rng) {
    let replica = choose_replica(spared_replica, random);

    // A new pod avoids the kubelet's restart backoff.
    sh(format!("kill -9 {}; {SYSTEM} delete pod {} --wait=false", replica.pid(), replica.name)).ok();
}

fn kill_agent(node: &Node, history: &mut History) {
    let pid = node.agent_pid();
    history.save_agent_log(node);
    sh(format!("kill -9 {pid}")).ok();
}

fn kill_and_restart_apiserver(flags: &str) {
    sh(format!("lab apiserver {flags}")).ok();
}

fn disconnect(node: &Node, duration: Duration) {
    node.disconnect();
    sleep(duration);
    node.reconnect();
}

fn inhibit_upgrades(node: &Node, duration: Duration, history: &mut History) {
    let _inhibit_file = node.inhibit("a sale is open");
    let start = Timestamp::now() + INHIBIT_GRACE_PERIOD;
    sleep(duration);
    history.inhibited_periods.push((node.to_string(), start..Timestamp::now()));
}
