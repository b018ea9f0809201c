//! Two `holdfast server` processes, under the shipped service account.

use std::net::SocketAddr;

use parking_lot::Mutex;

use crate::harness::{API, Background, SYSTEM, Server, json, lab_dir, sh, try_read, wait_for};

/// Agents dial both. kube-apiserver calls only the first.
pub(super) const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

pub struct Replicas {
    processes: Mutex<Vec<Background>>,
    /// The further flags of the running servers, or `None` while they are stopped.
    flags: Mutex<Option<String>>,
}

impl Replicas {
    /// The servers reach kube-apiserver through `proxy`.
    pub(super) fn start(proxy: SocketAddr) -> Self {
        sh(format!("ip address add {}/24 dev wan", ADDRESSES[1])).ok();
        let token = sh(format!("{SYSTEM} create token holdfast-server")).ok();
        let kubeconfig = json!({
            "current-context": "server",
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{proxy}")}}],
            "users": [{"name": "server", "user": {"token": token}}],
            "contexts": [{"name": "server", "context": {"cluster": "proxy", "user": "server"}}],
        });
        std::fs::write(lab_dir().join("server.kubeconfig"), kubeconfig.to_string()).unwrap();

        let replicas = Self { processes: Mutex::default(), flags: Mutex::default() };
        replicas.restart("", "");
        replicas
    }

    pub(in crate::harness) fn servers() -> Vec<Server> {
        let server = |(ip, number): (&str, u32)| Server {
            name: format!("replica-{number}"),
            ip: ip.into(),
            host: "cloud".into(),
        };
        ADDRESSES.into_iter().zip(1..).map(server).collect()
    }

    pub(in crate::harness) fn log(&self, server: &Server) -> String {
        let index = ADDRESSES.iter().position(|ip| *ip == server.ip).unwrap();
        self.processes.lock()[index].log()
    }

    /// For a test that has the whole cluster.
    pub fn take_over(&self) -> ReplicaControl<'_> {
        ReplicaControl(self)
    }

    fn stop(&self) {
        *self.flags.lock() = None;
        let mut processes = std::mem::take(&mut *self.processes.lock());
        std::thread::scope(|scope| {
            for process in &mut processes {
                scope.spawn(|| process.terminate());
            }
        });
    }

    fn restart(&self, variables: &str, flags: &str) {
        self.stop();
        let spawn = |Server { name, ip, .. }: Server| {
            let own_flags =
                format!("--kubeconfig server.kubeconfig --bind {ip} --advertise {ip} --drain 0 --node-metrics");
            // An empty environment keeps any cloud credentials of this machine away from the servers.
            let inherited = "PATH=$PATH HOLDFAST_TEST_TIMERS=$HOLDFAST_TEST_TIMERS";
            let server = format!("env -i {inherited} POD_NAME={name} {variables} holdfast server {own_flags} {flags}");
            // A server that is killed starts again under its name, as it would in a pod.
            sh(format!("trap 'exit 0' TERM; while :; do {server} || sleep 1; done")).spawn()
        };
        *self.processes.lock() = Self::servers().into_iter().map(spawn).collect();
        *self.flags.lock() = Some(flags.into());

        for process in &*self.processes.lock() {
            process.wait_for_log("\"serving\"");
        }
        wait_for(|| try_read(&format!("{API}/namespaces/default/pods")), Result::is_ok).unwrap();
    }
}

/// Stops and reconfigures the servers. When it is dropped, they run with their usual flags again.
pub struct ReplicaControl<'a>(&'a Replicas);

impl ReplicaControl<'_> {
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Starts the servers anew with these further flags, and waits until their API answers.
    pub fn restart(&self, flags: &str) {
        self.0.restart("", flags);
    }

    /// `variables` are assignments such as `A=b C=d`.
    pub fn restart_with_env(&self, variables: &str, flags: &str) {
        self.0.restart(variables, flags);
    }
}

impl Drop for ReplicaControl<'_> {
    fn drop(&mut self) {
        let is_as_usual = *self.0.flags.lock() == Some(String::new());
        if is_as_usual {
            return;
        }

        // A second panic in a test that has already failed would abort the whole binary.
        let restarted = std::thread::scope(|scope| scope.spawn(|| self.0.restart("", "")).join());
        assert!(restarted.is_ok() || std::thread::panicking(), "the servers did not start again");
    }
}
