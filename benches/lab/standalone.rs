//! Runs a server and agents as ordinary processes on the control-plane host, not as pods.
//!
//! That keeps the pod network out of a measurement, and lets one machine run thousands of agents.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::PostParams;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair};

use crate::client::{admin_client, new_runtime};
use crate::harness::*;
use crate::sampling::seconds_until;

/// The port that the agents have in `--allow-ports`.
pub const TARGET_PORT: u16 = 9100;
/// Agents may share a network namespace, so each needs its own port for the local API.
const FIRST_LOCAL_API_PORT: usize = 11_000;

/// How many agents [`Agents::start_all`] starts at a time.
const BATCH_SIZE: usize = 100;
/// The next batch starts once no more than this many agents have yet to connect.
const MAX_CONNECTING: usize = 50;

fn release_binary() -> String {
    std::env::var("BENCH_BINARY").expect("hack/bench sets BENCH_BINARY")
}

/// The path for a server's `--socket`, on which it accepts CONNECT requests.
pub fn egress_socket() -> PathBuf {
    lab_dir().join("server.sock")
}

/// Installs Holdfast for an external server, and writes the files that a [`Replica`] and [`Agents`] need.
pub fn install() {
    let mut installer = sh(format!("{} install --external 10.77.0.1 --image $LAB_IMAGE", release_binary())).spawn();
    installer.wait_for_log("start `holdfast server`");

    sh(r#"token=$(kubectl -n holdfast-system create token holdfast-server --duration 4h)
        sed "s|user: {client.*|user: {token: $token}}]|" admin.kubeconfig >server.kubeconfig"#)
    .ok();

    // The installer finishes only after a server has published its CA.
    let server = Replica::start("", "");
    assert_eq!(installer.wait(), 0, "{}", installer.log());
    sh(format!(r"{SYSTEM} get configmap holdfast-connection -o 'jsonpath={{.data.ca\.crt}}' >ca.crt")).ok();
    server.stop();
}

/// A `holdfast server` process that uses the servers' service account. Dropping it sends SIGKILL.
pub struct Replica {
    pub process: Background,
    /// The time until it began to serve.
    pub startup_seconds: f64,
}

impl Replica {
    /// Returns once it serves. `wrapper` is a command that runs it, such as `taskset`.
    pub fn start(wrapper: &str, extra_flags: &str) -> Self {
        let flags = format!("--kubeconfig server.kubeconfig --name bench --drain 0 {extra_flags}");
        let process = sh(format!("exec {wrapper} {} server {flags}", release_binary())).spawn();

        let startup_seconds = seconds_until(|| process.log().contains(r#""serving""#));
        Self { process, startup_seconds }
    }

    pub fn wait_until_leader(&self) {
        seconds_until(|| self.process.log().contains(r#""leading":true"#));
    }

    /// The number of connected agents.
    pub fn sessions(&self) -> usize {
        let scrape = Scrape::at("127.0.0.1:8080");
        scrape.value("holdfast_tunnel_sessions") as usize
    }

    /// Shuts it down gracefully.
    pub fn stop(mut self) {
        self.process.terminate();
    }
}

/// `holdfast agent` processes. Dropping this kills them.
pub struct Agents {
    processes: Vec<Child>,
    /// The `nice` value of the agents that are started next.
    niceness: u8,
    cluster_ca: Issuer<'static, KeyPair>,
    /// All their certificates share this key.
    key: KeyPair,
    /// By node. The agent of any other node authenticates with a kubelet's certificate.
    tokens: HashMap<String, String>,
}

impl Agents {
    pub fn new() -> Self {
        let read_pki_file = |file: &str| std::fs::read_to_string(lab_dir().join("pki").join(file)).unwrap();
        let ca_key = KeyPair::from_pem(&read_pki_file("ca.key")).unwrap();
        let cluster_ca = Issuer::from_ca_cert_pem(&read_pki_file("ca.crt"), ca_key).unwrap();

        let key = KeyPair::generate().unwrap();
        Self { processes: Vec::new(), niceness: 0, cluster_ca, key, tokens: HashMap::new() }
    }

    /// Requests the tokens that the kubelets of `nodes` would give their agents' pods, which must exist.
    pub fn with_tokens(nodes: &[String]) -> Self {
        let pods = sh(format!("{SYSTEM} get pods --no-headers -o custom-columns=:spec.nodeName,:metadata.name")).ok();
        let pod_by_node: HashMap<_, _> = pods.lines().filter_map(|line| line.split_once(' ')).collect();
        let runtime = new_runtime();
        let accounts = Api::<ServiceAccount>::namespaced(admin_client(&runtime), "holdfast-system");

        let mut agents = Self::new();
        for node in nodes {
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "name": pod_by_node[node.as_str()].trim()});
            let request = json!({"spec": {"audiences": ["holdfast.dev/tunnel"], "boundObjectRef": pod}});
            let (params, request) = (PostParams::default(), serde_json::from_value(request).unwrap());
            let issued = runtime.block_on(accounts.create_token_request("holdfast-agent", &params, &request)).unwrap();
            agents.tokens.insert(node.clone(), json!(issued)["status"]["token"].as_str().unwrap().into());
        }
        agents
    }

    pub fn state_dir(node: &str) -> PathBuf {
        lab_dir().join("agents").join(node)
    }

    /// Starts the agent of `node` in the network namespace of the process `netns_pid`, and returns the agent's PID.
    pub fn start(&mut self, node: &str, netns_pid: u32, tunnel_address: &str) -> u32 {
        let state_dir = Self::state_dir(node);
        std::fs::create_dir_all(&state_dir).unwrap();
        let (credential_flag, credential) = match self.tokens.get(node) {
            Some(token) => ("--token-file", token.clone()),
            None => ("--kubelet-certificate", self.kubelet_certificate(node)),
        };
        std::fs::write(state_dir.join("credential"), credential).unwrap();

        let mut command = Command::new("nice");
        command.args(["-n", &self.niceness.to_string()]);
        command.args(["nsenter", &format!("--net=/proc/{netns_pid}/ns/net")]);
        command.args([&release_binary(), "agent", "--tunnel-address", tunnel_address]);
        command.args(["--connection-dir", "../..", "--state-dir", ".", credential_flag, "credential"]);
        command.arg(format!("--port={}", FIRST_LOCAL_API_PORT + self.processes.len()));
        command.arg(format!("--allow-ports={TARGET_PORT}"));

        command.current_dir(&state_dir).env_clear().env("PATH", "/usr/bin:/bin");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());

        let process = command.spawn().unwrap();
        let pid = process.id();
        self.processes.push(process);
        pid
    }

    /// Starts an agent for each node in this process's network namespace, and returns once all are connected.
    pub fn start_all(&mut self, nodes: &[String], server: &Replica) {
        // Real agents have machines of their own, so these must not take the CPU from the server.
        self.niceness = 15;

        for batch in nodes.chunks(BATCH_SIZE) {
            for node in batch {
                self.start(node, std::process::id(), "127.0.0.1");
            }
            seconds_until(|| server.sessions() + MAX_CONNECTING >= self.processes.len());
        }
        seconds_until(|| server.sessions() == self.processes.len());
    }

    fn kubelet_certificate(&self, node: &str) -> String {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];

        let certificate = params.signed_by(&self.key, &self.cluster_ca).unwrap();
        certificate.pem() + &self.key.serialize_pem()
    }
}

impl Drop for Agents {
    fn drop(&mut self) {
        // Two passes, so that the processes exit in parallel.
        for process in &mut self.processes {
            let _ = process.kill();
        }
        for process in &mut self.processes {
            let _ = process.wait();
        }
    }
}
