//! A server and agents as plain processes on the cloud host, so that no pod network is measured with them.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair};

use crate::harness::*;

/// The only port of a node that its agent lets through.
pub const TARGET_PORT: u16 = 9100;
const FIRST_LOCAL_PORT: usize = 11_000;

pub fn binary() -> String {
    std::env::var("BENCH_BINARY").expect("hack/bench sets BENCH_BINARY")
}

pub fn socket() -> PathBuf {
    lab_dir().join("server.sock")
}

/// The seconds until `done`, looked at often enough to time it.
#[track_caller]
pub fn time_until(mut done: impl FnMut() -> bool) -> f64 {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < Duration::from_secs(600), "timed out");
        std::thread::sleep(Duration::from_millis(20).max(started.elapsed() / 100));
    }
    started.elapsed().as_secs_f64()
}

pub fn install() {
    let mut install = sh(format!("{} install --external 10.77.0.1", binary())).spawn();
    until_has(|| install.log(), "start `holdfast server`");
    sh(r#"token=$(kubectl -n holdfast-system create token holdfast-server --duration 4h)
        sed "s|user: {client.*|user: {token: $token}}]|" admin.kubeconfig >server.kubeconfig"#)
    .ok();
    let server = Replica::start("", "");
    assert_eq!(install.wait(), 0, "{}", install.log());
    sh(r"kubectl -n holdfast-system get configmap holdfast-connection -o 'jsonpath={.data.ca\.crt}' >ca.crt").ok();
    server.stop();
}

pub struct Replica {
    pub process: Background,
    pub seconds_to_start: f64,
}

impl Replica {
    /// Under the servers' own account. `prefix` is a command that runs it, such as taskset.
    pub fn start(prefix: &str, flags: &str) -> Self {
        let line = format!("exec {prefix} {} server --kubeconfig server.kubeconfig --name bench --drain 0", binary());
        let process = sh(format!("{line} {flags}")).spawn();
        Self { seconds_to_start: time_until(|| process.log().contains("\"serving\"")), process }
    }

    pub fn sessions(&self) -> usize {
        metric(&sh("curl -sS http://127.0.0.1:8080/metrics").ok(), "holdfast_tunnel_sessions") as usize
    }

    pub fn stop(mut self) {
        self.process.signal("TERM");
        self.process.wait();
    }
}

pub struct Agents {
    pub processes: Vec<Child>,
    yielding: bool,
    issuer: Issuer<'static, KeyPair>,
    key: KeyPair,
}

impl Agents {
    pub fn new() -> Self {
        let read = |file: &str| std::fs::read_to_string(lab_dir().join("pki").join(file)).unwrap();
        let issuer = Issuer::from_ca_cert_pem(&read("ca.crt"), KeyPair::from_pem(&read("ca.key")).unwrap()).unwrap();
        Self { processes: Vec::new(), yielding: false, issuer, key: KeyPair::generate().unwrap() }
    }

    /// With a kubelet's certificate, in the network namespace of the process `host`.
    pub fn start(&mut self, node: &str, host: u32, server: &str) {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let folder = lab_dir().join("agents").join(node);
        std::fs::create_dir_all(&folder).unwrap();
        let pem = params.signed_by(&self.key, &self.issuer).unwrap().pem() + &self.key.serialize_pem();
        std::fs::write(folder.join("kubelet.pem"), pem).unwrap();

        let mut command = Command::new("nice");
        command.current_dir(&folder).env_clear().env("PATH", "/usr/bin:/bin").stdin(Stdio::null());
        // Agents have machines of their own, so they must not crowd the server out of this one.
        command.args(["-n", if self.yielding { "15" } else { "0" }, "nsenter"]);
        command.args([&format!("--net=/proc/{host}/ns/net"), &binary(), "agent", "--tunnel-address", server]);
        command.args(["--connection-dir", "../..", "--state-dir", ".", "--kubelet-certificate", "kubelet.pem"]);
        command.arg(format!("--port={}", FIRST_LOCAL_PORT + self.processes.len()));
        command.arg(format!("--allow-ports={TARGET_PORT}")).stdout(Stdio::null()).stderr(Stdio::null());
        self.processes.push(command.spawn().unwrap());
    }

    /// On this host. It returns once all are connected.
    pub fn start_all(&mut self, nodes: &[String], server: &Replica) {
        self.yielding = true;
        for some in nodes.chunks(100) {
            some.iter().for_each(|node| self.start(node, std::process::id(), "127.0.0.1"));
            time_until(|| server.sessions() + 50 >= self.processes.len());
        }
        time_until(|| server.sessions() == self.processes.len());
    }
}

impl Drop for Agents {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|process| drop(process.kill()));
        self.processes.iter_mut().for_each(|process| drop(process.wait()));
    }
}
