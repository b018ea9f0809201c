//! What the cluster's users do while faults are injected: Service updates, streams, upgrade requests and rollouts.
//!
//! Each activity repeats until the end of the run, and returns its checks. A call may fail during a fault, and is then
//! not counted. A call that succeeds must have the right result.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use tokio::runtime::Runtime;

use super::{Checks, eventually, log_event};
use crate::client::{admin_client, new_runtime};
use crate::fixture;
use crate::harness::*;
use crate::service_update::node_port_service;

/// The name that the harness gives its DaemonSet.
const AUTO_DAEMON_SET: &str = "till";
const OTA_DAEMON_SET: &str = "kiosk";
const MAX_UNAVAILABLE: usize = 1;

/// Between two Service updates, or two streams.
const PAUSE: Duration = Duration::from_millis(500);
const STREAM_SIZE: usize = 1 << 20;

/// Creates the two DaemonSets, of which the `auto` one is pinned, and the Service.
pub fn prepare(env: &TestEnv) {
    let ota_manifest = DaemonSet::manifest_named(OTA_DAEMON_SET, &env.nodes, json!({STRATEGY: "ota"}));
    env.sh("kubectl create -f -").stdin(ota_manifest).ok();
    DaemonSet::start_pinned(env, json!({STRATEGY: "auto", BUDGET: MAX_UNAVAILABLE.to_string()}));

    env.apply(&node_port_service("a"));
    env.nodes.iter().for_each(fixture::wait_until_reachable);
}

/// Renames a port of the Service again and again, and checks that its NodePorts never change.
pub fn update_service(env: &TestEnv, end: Instant) -> Checks {
    let print_node_ports = "-o 'jsonpath={.spec.ports[*].nodePort}'";
    let original_ports = env.sh(format!("kubectl get service web {print_node_ports}")).wait_until_ok();
    assert!(!original_ports.is_empty(), "the Service has no NodePorts");

    let mut checks = Checks::default();
    for port_name in ["b", "c", "a"].into_iter().cycle().take_while(|_| Instant::now() < end) {
        let replace = env.sh(format!("kubectl replace {print_node_ports} -f -")).stdin(node_port_service(port_name));
        if let Ok(output) = replace.try_run() {
            let ports = output.stdout;
            checks.record(ports == original_ports, || format!("{original_ports} became {ports}"));
        }
        sleep(PAUSE);
    }
    checks
}

/// Sends random bytes through the gateway to each node, which sends them back.
///
/// A stream that a fault interrupts may be short, but must not contain a wrong byte.
pub fn send_streams(env: &TestEnv, end: Instant) -> Checks {
    let targets: Vec<_> = env.nodes.iter().map(sockets::target_on).collect();
    let mut sent = vec![0; STREAM_SIZE];
    let mut checks = Checks::default();
    let mut complete_streams = 0;

    for target in targets.iter().cycle().take_while(|_| Instant::now() < end) {
        sleep(PAUSE);
        let Ok(stream) = sockets::connect(&fixture::socket(), target) else { continue };

        fastrand::fill(&mut sent);
        let mut received = Vec::new();
        // Whatever arrived before an error is still checked.
        let _ = exchange(stream, &sent, &mut received);

        checks.record(sent.starts_with(&received), || format!("from {target}"));
        if received == sent {
            complete_streams += 1;
        }
    }

    // An empty stream has no wrong byte, so a tunnel that carried nothing would otherwise pass.
    assert!(complete_streams * 2 > checks.count, "only {complete_streams} of {} streams were complete", checks.count);
    checks
}

fn exchange(mut stream: UnixStream, sent: &[u8], received: &mut Vec<u8>) -> io::Result<()> {
    stream.write_all(sockets::REPLY_LAST)?;
    stream.write_all(sent)?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(received)?;
    Ok(())
}

/// Requests one upgrade of each `ota` pod for each revision, and checks that every accepted request is carried out.
///
/// The next revision waits for that, because a new revision would invalidate the pending requests.
pub fn request_upgrades(env: &TestEnv, end: Instant) -> Checks {
    let list_pods = || list(&env.path("/api/v1", &format!("pods?labelSelector=app={OTA_DAEMON_SET}")));

    let mut checks = Checks::default();
    for revision in (1..).take_while(|_| Instant::now() < end) {
        create_revision(env, OTA_DAEMON_SET, revision, None);
        // Lets the servers see the new revision.
        sleep(Duration::from_secs(2));

        let accepted: Vec<_> = list_pods().into_iter().filter(|pod| try_request_upgrade(env, pod)).collect();
        for old_pod in accepted {
            let node = &old_pod["spec"]["nodeName"];
            let is_replacement = |pod: &Value| pod["spec"]["nodeName"] == *node && is_ready_at(pod, revision);
            let was_upgraded = eventually(|| list_pods().iter().any(is_replacement));
            checks.record(was_upgraded, || format!("revision {revision} on {node}"));
        }
    }
    checks
}

/// Returns whether the request was accepted.
fn try_request_upgrade(env: &TestEnv, pod: &Value) -> bool {
    let path = env.path(API, &format!("pods/{}/upgrade", name(pod)));
    let Ok(output) = env.sh(format!("kubectl create --raw {path} -f /dev/null")).try_run() else { return false };

    let pod_upgrade: Value = output.stdout.parse().unwrap();
    pod_upgrade["spec"]["requested"] == true
}

/// Rolls out one `auto` revision after another. Checks that the budget holds, and that the last rollout finishes.
pub fn roll_out(env: &TestEnv, end: Instant) -> Checks {
    let mut monitor = RolloutMonitor::new(env);

    let mut revision = 0;
    while Instant::now() < end {
        revision += 1;
        create_revision(env, AUTO_DAEMON_SET, revision, None);

        // Every second revision is superseded before its rollout can finish.
        let seconds_allowed = if revision % 2 == 0 { 10 } else { 90 };
        let superseded_at = Instant::now() + Duration::from_secs(seconds_allowed);
        eventually(|| monitor.poll(revision) || Instant::now() > superseded_at);
    }

    let has_finished = eventually(|| monitor.poll(revision));
    monitor.checks.record(has_finished, || format!("the rollout of revision {revision} never finished"));
    monitor.checks
}

/// Polls the pods of the `auto` DaemonSet.
struct RolloutMonitor {
    runtime: Runtime,
    api: Api<Pod>,
    node_count: usize,
    /// The names of the pods that have been ready at any time.
    once_ready: HashSet<String>,
    /// A description of each pod at the previous poll.
    previous_states: HashSet<String>,
    checks: Checks,
}

impl RolloutMonitor {
    fn new(env: &TestEnv) -> Self {
        let runtime = new_runtime();
        let api = Api::namespaced(admin_client(&runtime), &env.namespace);
        Self {
            runtime,
            api,
            node_count: env.nodes.len(),
            once_ready: HashSet::new(),
            previous_states: HashSet::new(),
            checks: Checks::default(),
        }
    }

    /// Checks the budget once, and returns whether every node has a ready pod of this revision.
    ///
    /// While kube-apiserver is down, it records no check and returns false.
    fn poll(&mut self, revision: usize) -> bool {
        let params = ListParams::default().labels(&format!("app={AUTO_DAEMON_SET}"));
        let Ok(pod_list) = self.runtime.block_on(self.api.list(&params)) else { return false };
        let mut pods: Vec<_> = pod_list.iter().map(|pod| json!(pod)).collect();
        self.log_changes(&pods);

        pods.retain(|pod| !is_terminating(pod));
        self.check_budget(&pods);

        let upgraded = pods.iter().filter(|pod| is_ready_at(pod, revision)).count();
        upgraded == self.node_count
    }

    fn log_changes(&mut self, pods: &[Value]) {
        let states: HashSet<_> = pods.iter().map(describe_pod).collect();
        for new_state in states.difference(&self.previous_states) {
            log_event(new_state);
        }
        self.previous_states = states;
    }

    /// A node counts against the budget from the deletion of its pod until the next pod has first been ready.
    fn check_budget(&mut self, pods: &[Value]) {
        self.once_ready.extend(pods.iter().filter(|pod| is_ready(pod)).map(name));

        let available = pods.iter().filter(|pod| self.once_ready.contains(&name(pod))).count();
        let unavailable = self.node_count.saturating_sub(available);
        let describe_violation = || format!("{unavailable} nodes at {}", jiff::Timestamp::now());
        self.checks.record(unavailable <= MAX_UNAVAILABLE, describe_violation);
    }
}

/// Changes the DaemonSet's pod template. Its new pods have the number in their label `revision`, and run `script` in place
/// of the image's command.
pub fn create_revision(env: &TestEnv, daemon_set: &str, revision: usize, script: Option<&str>) {
    let container = json!({
        "name": "main",
        "command": script.map(|script| ["sh", "-c", script]),
        "image": format!("lab.local/box:{}", revision % 3 + 1),
        "env": [{"name": "REVISION", "value": revision.to_string()}],
    });
    let template = json!({
        "metadata": {"labels": {"revision": revision.to_string()}},
        "spec": {"containers": [container]},
    });

    let patch = json!({"spec": {"template": template}});
    env.sh(format!("kubectl patch daemonset {daemon_set} -p '{patch}'")).wait_until_ok();
}

/// The number that [`create_revision`] was given, or 0 for a pod of the first revision.
pub fn revision_of(pod: &Value) -> usize {
    pod["metadata"]["labels"]["revision"].as_str().map_or(0, |number| number.parse().unwrap())
}

pub fn is_ready_at(pod: &Value, revision: usize) -> bool {
    is_ready(pod) && revision_of(pod) == revision
}

pub fn is_terminating(pod: &Value) -> bool {
    !pod["metadata"]["deletionTimestamp"].is_null()
}

fn describe_pod(pod: &Value) -> String {
    let state = if is_terminating(pod) {
        "terminating".into()
    } else if is_ready(pod) {
        "ready".into()
    } else {
        let reason = condition(pod, "Ready").and_then(|ready| ready["reason"].as_str());
        format!("not ready, reason {reason:?}")
    };
    format!("{} on {} is {state}", name(pod), pod["spec"]["nodeName"])
}
