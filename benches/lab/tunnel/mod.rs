//! `hack/bench tunnel`: the tunnel's throughput, CPU time and latency, compared with `ssh -R`.
//!
//! Both carry a client on a Unix socket to a TCP port on a node, through two processes: a server and an agent, or sshd
//! and ssh. The gateway is not in the path. They are compared on loopback, on a long link, and on a slow link that is
//! saturated.

pub mod gateway;
mod target_server;
mod transport;

use std::time::Duration;

use self::transport::{Endpoint, Latency, Transport, measure_latency};
use crate::figure::Target::{AtLeast, AtMost};
use crate::figure::{Figure, Series, Target, describe_range};
use crate::harness::*;
use crate::sampling::{interleave, median};
use crate::simulated_link::{Link, LinkSettings};
use crate::standalone::{self, Agents, Replica, TARGET_PORT};

const SSHD: &str = "$(command -v sshd) -D -e -f /dev/null -h $PWD/ssh-key -p 2222 \
    -o AuthorizedKeysFile=$PWD/ssh-key.pub -o PasswordAuthentication=no -o StrictModes=no -o PidFile=none";
/// `-tt` allocates a terminal, since ssh sets `TCP_NODELAY` only then.
const SSH: &str = "ssh -tt -F /dev/null -p 2222 -i ssh-key -c aes128-gcm@openssh.com -o StrictHostKeyChecking=no \
    -o UserKnownHostsFile=/dev/null -o ExitOnForwardFailure=yes -o ConnectionAttempts=20";

const LONG_LINK: LinkSettings =
    LinkSettings { number: 1, round_trip: Duration::from_millis(100), mtu: 1500, rate: None };
const SLOW_LINK: LinkSettings =
    LinkSettings { number: 2, round_trip: Duration::from_millis(20), mtu: 1500, rate: Some("20mbit") };

/// How long a download runs before it is measured.
const LOOPBACK_WARM_UP: Duration = Duration::from_millis(300);
const LINK_WARM_UP: Duration = Duration::from_secs(2);

const PATH: &str = "tunnel";

/// The targets for one path, as ratios to ssh.
struct Targets {
    /// The start of each figure's name.
    path: &'static str,
    throughput: f64,
    latency: f64,
}

pub fn measure() -> Vec<Figure> {
    let mut processes = Processes::start();

    let [holdfast, ssh] = processes.add_node("near", std::process::id(), "127.0.0.1");
    let transports = [holdfast, ssh, Transport::direct()];
    let targets = Targets { path: PATH, throughput: 2.0, latency: 0.8 };
    let mut figures =
        Vec::from_iter([1, 32].into_iter().flat_map(|streams| compare_downloads(&targets, &transports, streams)));
    figures.extend(compare_latency(&targets, &transports));

    let long_link = Link::new(&LONG_LINK);
    let transports = processes.add_node("far", long_link.remote_pid(), &long_link.local_address);
    figures.extend(measure_long_link(&transports));

    let slow_link = Link::new(&SLOW_LINK);
    let transports = processes.add_node("slow", slow_link.remote_pid(), &slow_link.local_address);
    figures.push(measure_slow_link(&transports));
    figures
}

fn compare_downloads(targets: &Targets, transports: &[Transport], streams: usize) -> [Figure; 2] {
    const ROUNDS: usize = 5;

    let description = if streams == 1 { "one stream".into() } else { format!("{streams} streams") };
    let downloads = interleave(ROUNDS, transports, |transport| transport.download(streams, LOOPBACK_WARM_UP));
    let throughput = to_series(transports, &downloads, |download| download.mebibytes_per_second);
    // A direct connection has no processes whose CPU time could be counted.
    let cpu = to_series(&transports[..2], &downloads, |download| download.cpu_seconds_per_gibibyte);

    let Targets { path, throughput: target, .. } = *targets;
    [
        relative_to_ssh(path, &format!("throughput of {description}"), AtLeast(target), "MiB/s", &throughput),
        relative_to_ssh(path, &format!("CPU per byte of {description}"), AtMost(1.0), "s/GiB", &cpu),
    ]
}

fn compare_latency(targets: &Targets, transports: &[Transport]) -> Vec<Figure> {
    const ROUNDS: usize = 15;
    const ECHOES_PER_ROUND: usize = 3000;
    const STREAMS_PER_ROUND: usize = 500;

    let percentiles = |operation: &str, latencies: &[Vec<Latency>]| {
        let p50 = to_series(transports, latencies, |latency| latency.p50_micros);
        let p99 = to_series(transports, latencies, |latency| latency.p99_micros);
        [("p50", p50), ("p99", p99)].map(|(percentile, series)| {
            relative_to_ssh(targets.path, &format!("{operation} {percentile}"), AtMost(targets.latency), "µs", &series)
        })
    };

    let echoes = interleave(ROUNDS, transports, |transport| transport.echo_latency(ECHOES_PER_ROUND));
    let mut figures = Vec::from(percentiles("echo", &echoes));

    let opens = interleave(ROUNDS, transports, |transport| measure_latency(STREAMS_PER_ROUND, || transport.open()));
    figures.extend(percentiles("new stream", &opens));
    figures
}

fn measure_long_link(transports: &[Transport; 2]) -> [Figure; 2] {
    const DOWNLOAD_ROUNDS: usize = 3;
    const OPEN_ROUNDS: usize = 5;
    const STREAMS_PER_ROUND: usize = 3;

    let downloads = interleave(DOWNLOAD_ROUNDS, transports, |transport| transport.download(1, LINK_WARM_UP));
    let series = to_series(transports, &downloads, |download| download.mebibytes_per_second);
    let throughput = relative_to_ssh(PATH, "throughput at 100 ms", AtLeast(1.0), "MiB/s", &series);

    let [holdfast, _ssh] = transports;
    let round_trips_to_open = |_round| {
        let latency = measure_latency(STREAMS_PER_ROUND, || holdfast.open());
        latency.p50_micros / LONG_LINK.round_trip.as_micros() as f64
    };
    let round_trips: Vec<_> = (0..OPEN_ROUNDS).map(round_trips_to_open).collect();
    let detail = describe_range(&round_trips);
    let open = Figure::new("tunnel: round trips for a new stream", median(&round_trips), AtMost(1.1), detail);

    [throughput, open]
}

/// Shows how much a bulk stream delays an interactive one.
fn measure_slow_link(transports: &[Transport]) -> Figure {
    const ROUNDS: usize = 3;
    const ECHOES_PER_ROUND: usize = 200;

    let echo_beside_download = |transport: &Transport| {
        transport.while_downloading(1, LINK_WARM_UP, |_received| transport.echo_latency(ECHOES_PER_ROUND))
    };
    let echoes = interleave(ROUNDS, transports, echo_beside_download);
    let p95 = to_series(transports, &echoes, |latency| latency.p95_micros);
    relative_to_ssh(PATH, "echo p95 on a saturated link", AtMost(1.0), "µs", &p95)
}

/// Picks one value from each result of [`interleave`].
fn to_series<T>(transports: &[Transport], results: &[Vec<T>], pick: impl Fn(&T) -> f64) -> Vec<Series> {
    let with_results = transports.iter().zip(results);
    with_results
        .map(|(transport, rounds)| Series { label: transport.label, values: rounds.iter().map(&pick).collect() })
        .collect()
}

/// The first series must be Holdfast's, and the second ssh's.
fn relative_to_ssh(path: &str, quantity: &str, target: Target, unit: &str, series: &[Series]) -> Figure {
    Figure::ratio(&format!("{path}: {quantity}, relative to ssh"), target, unit, series)
}

fn prepare_ssh() {
    sh("ssh-keygen -q -t ed25519 -N '' -f ssh-key; mkdir -p /run/sshd").ok();
}

/// Both ends of both tunnels. They run until this is dropped.
struct Processes {
    server: Replica,
    sshd: Background,
    agents: Agents,
    /// For each node, its ssh client and the cleanup that deletes its Node.
    nodes: Vec<(Background, Cleanup)>,
}

impl Processes {
    fn start() -> Self {
        standalone::install();
        prepare_ssh();

        let server = Replica::start("", &format!("--socket {}", standalone::egress_socket().display()));
        let sshd = sh(format!("exec {SSHD}")).spawn();
        Self { server, sshd, agents: Agents::new(), nodes: Vec::new() }
    }

    /// Treats the network namespace of the process `netns_pid` as a node, which reaches this host at `server_address`.
    ///
    /// Returns Holdfast's transport to that node, and then ssh's.
    fn add_node(&mut self, node: &str, netns_pid: u32, server_address: &str) -> [Transport; 2] {
        target_server::start(netns_pid);
        let node_cleanup = edge_node(node);
        let agent_pid = self.agents.start(node, netns_pid, server_address);

        let socket = lab_dir().join(format!("ssh-{node}.sock"));
        let forward = format!("-R {}:127.0.0.1:{TARGET_PORT}", socket.display());
        let remote_command = "'echo forwarding; sleep 3600'";
        let ssh =
            sh(format!("exec nsenter -n -t {netns_pid} {SSH} {forward} {server_address} {remote_command}")).spawn();
        ssh.wait_for_log("forwarding");
        wait_for_session(node);

        // sshd forks a process for each connection.
        let sshd_session_pid = sh(format!("pgrep --newest --parent {}", self.sshd.pid())).ok().parse().unwrap();
        let holdfast_pids = vec![self.server.process.pid(), agent_pid];
        let ssh_pids = vec![ssh.pid(), sshd_session_pid];
        self.nodes.push((ssh, node_cleanup));

        [
            Transport {
                label: "Holdfast",
                endpoint: Endpoint::Connect { socket: standalone::egress_socket(), node: node.into() },
                pids: holdfast_pids,
            },
            Transport { label: "ssh", endpoint: Endpoint::Unix(socket), pids: ssh_pids },
        ]
    }
}

/// Waits until the node's agent is connected, and the server has measured the round trip to it.
fn wait_for_session(node: &str) {
    // The API answers 404 until the server's informer has seen the new Node.
    let find_session = || find(&format!("{API}/sessions/{node}"));
    let has_round_trip = |session: &Value| session["status"]["roundTripMicros"].is_u64();
    wait_for(find_session, |session| session.as_ref().is_some_and(has_round_trip));
}
