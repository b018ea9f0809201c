//! `hack/bench gateway`: the tunnel on the path that users take, compared with `ssh -R`.
//!
//! A client on a cloud node reaches a port of an edge node through a gateway, a server and an agent, which all run as
//! pods from the shipped manifests. ssh has one process less on its path: sshd on the cloud node, and ssh on the edge
//! node. The gateway is measured in both of its forms, each beside a forwarding of ssh's with the same kind of socket.

use std::fs::File;
use std::os::fd::AsFd;

use super::transport::{Endpoint, Transport};
use super::{SSH, SSHD, Targets, compare_downloads, compare_latency, prepare_ssh, target_server};
use crate::figure::Figure;
use crate::fixture;
use crate::harness::*;
use crate::standalone::TARGET_PORT;

/// Where sshd forwards TCP connections from, on the cloud node.
const SSH_FORWARDED_PORT: u16 = 9101;

pub fn measure() -> Vec<Figure> {
    let (cloud, edge) = (Node::worker(), Node("edge-1".into()));
    // A gateway connects to the replica that has the session, so further replicas would only be idle.
    sh(format!("holdfast install --image {} --replicas 1 --allow-ports {TARGET_PORT}", image())).ok();
    fixture::start_gateway_pod();
    edge.wait_for_session(true);
    cloud.sh("nft list table inet holdfast_gateway").wait_for_output(&edge.ip());

    let agent_pid: u32 = edge.agent_pid().parse().unwrap();
    target_server::start(agent_pid);
    let holdfast_pids = |gateway_flag: &str| {
        let gateway = cloud.pid_of(&format!("gateway\0{gateway_flag}"));
        vec![gateway.parse().unwrap(), Server::leader().pid().parse().unwrap(), agent_pid]
    };

    prepare_ssh();
    let sshd = sh(format!("exec nsenter --net=/run/netns/lab-{cloud} {SSHD}")).spawn();
    let socket = lab_dir().join("ssh.sock");
    let target = format!("127.0.0.1:{TARGET_PORT}");
    let forwards = format!("-R {}:{target} -R {SSH_FORWARDED_PORT}:{target}", socket.display());
    let ssh = format!("{SSH} {forwards} {} 'echo forwarding; sleep 3600'", cloud.ip());
    let ssh = sh(format!("exec nsenter --net=/run/netns/lab-{edge} {ssh}")).spawn();
    ssh.wait_for_log("forwarding");
    let ssh_pids = vec![ssh.pid(), sh(format!("pgrep --newest --parent {}", sshd.pid())).ok().parse().unwrap()];

    let pair = |holdfast: Endpoint, pids: Vec<u32>, ssh: Endpoint| {
        [
            Transport { label: "Holdfast", endpoint: holdfast, pids },
            Transport { label: "ssh", endpoint: ssh, pids: ssh_pids.clone() },
        ]
    };
    let daemon_set = pair(
        Endpoint::Tcp(format!("{}:{TARGET_PORT}", edge.ip()).parse().unwrap()),
        holdfast_pids("--node"),
        Endpoint::Tcp(([127, 0, 0, 1], SSH_FORWARDED_PORT).into()),
    );
    let egress_proxy = pair(
        Endpoint::Connect { socket: fixture::socket(), node: edge.0.clone() },
        holdfast_pids("--kubeconfig"),
        Endpoint::Unix(socket),
    );

    let netns = File::open(format!("/run/netns/lab-{cloud}")).unwrap();
    rustix::thread::move_into_link_name_space(netns.as_fd(), None).unwrap();

    let mut figures = Vec::new();
    for (path, transports) in [("gateway DaemonSet", daemon_set), ("egress proxy", egress_proxy)] {
        let targets = Targets { path, throughput: 1.0, latency: 1.3 };
        figures.extend(compare_downloads(&targets, &transports, 1));
        figures.extend(compare_latency(&targets, &transports));
    }
    figures
}
