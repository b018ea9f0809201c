//! The lab's machines, and Holdfast's processes on them.

use std::fmt;
use std::path::PathBuf;

use super::{Reply, Shell, Undo, Value, call, is_ready, items, lab_dir, name, read, sh, text, until};

const OWN_PODS: &str = "/api/v1/namespaces/holdfast-system/pods?labelSelector=app.kubernetes.io/component";

/// The processes on `host` whose `/proc/PID/FILE` has `part`.
fn processes(host: &str, file: &str, part: &str) -> Vec<String> {
    let has = |pid: &&str| {
        std::fs::read(format!("/proc/{pid}/{file}")).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(part))
    };
    sh(format!("lab pids {host} | sort -u")).ok().lines().filter(has).map(Into::into).collect()
}

/// The sum of the series that start with `series`.
pub fn metric(scrape: &str, series: &str) -> f64 {
    let lines = scrape.lines().filter(|line| line.starts_with(series));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
}

#[derive(Debug)]
pub struct Node(pub String);

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Node {
    pub fn ip(&self) -> String {
        self.0.replace("edge-", "10.77.0.1").replace("worker-", "10.77.0.2")
    }

    pub fn sh(&self, line: &str) -> Shell {
        sh(format!("nsenter --net=/run/netns/lab-{self} {line}"))
    }

    #[track_caller]
    pub fn object(&self) -> Value {
        call("GET", &format!("/api/v1/nodes/{self}"), "").is(200, "Node")
    }

    pub fn is_ready(&self) -> bool {
        is_ready(&self.object())
    }

    pub fn cut(&self) {
        sh(format!("ip -n lab-cloud link set {self} nomaster")).ok();
    }

    /// Returns once both the cluster and the agent have noticed.
    #[track_caller]
    pub fn go_offline(&self) {
        self.cut();
        until(|| self.is_ready(), |ready| !ready);
        until(|| self.agent_log(), |log| log.rfind("\"disconnected\"") > log.rfind("\"connected\""));
    }

    pub fn heal(&self) {
        sh(format!("ip -n lab-cloud link set {self} master wan")).ok();
    }

    /// A file as the node's kubelet sees it.
    pub fn file(&self, path: &str) -> PathBuf {
        let kubelet = std::fs::read_to_string(lab_dir().join(format!("{self}.pid"))).unwrap();
        format!("/proc/{}/root{path}", kubelet.trim()).into()
    }

    pub fn inhibit(&self, reason: &str) -> Undo {
        let file = self.file("/var/lib/holdfast/inhibit/test");
        std::fs::write(&file, reason).unwrap();
        Undo(format!("rm {}", file.display()))
    }

    /// Calls the local API.
    pub fn local(&self, method: &str, path: &str) -> Reply {
        self.sh(&format!("curl -X {method} 'http://127.0.0.1:10267{path}'")).reply()
    }

    /// The agent's pod, or null.
    pub fn agent(&self) -> Value {
        items(&read(&format!("{OWN_PODS}=agent&fieldSelector=spec.nodeName={self}"))).pop().unwrap_or_default()
    }

    pub fn agent_log(&self) -> String {
        let logs = self.file("/var/log/pods").display().to_string();
        sh(format!("cat {logs}/holdfast-system_holdfast-agent-*/agent/*.log | sort")).run().out
    }

    /// The status of its session; null while the servers do not answer.
    pub fn session(&self) -> Value {
        read(&format!("{}/sessions/{self}", super::API))["status"].take()
    }

    /// It waits, since an agent may be on its way to another replica.
    #[track_caller]
    pub fn holder(&self) -> Server {
        until(|| Server::all().into_iter().find(|server| server.holds(self)), Option::is_some).unwrap()
    }

    #[track_caller]
    pub fn pid_of(&self, arguments: &str) -> String {
        until(|| processes(&self.0, "cmdline", arguments), |pids| pids.len() == 1).remove(0)
    }

    #[track_caller]
    pub fn agent_pid(&self) -> String {
        self.pid_of("holdfast\0agent")
    }

    /// Keeps the agent away from `server`, and so moves it to another.
    pub fn bar_from(&self, server: &Server) -> Undo {
        let (nft, table) = (format!("nsenter --net=/run/netns/lab-{} nft", server.node), format!("ip bar-{self}"));
        let rule = format!("ip saddr {} ip daddr {} tcp dport 8132 reject with tcp reset", self.ip(), server.ip);
        sh(format!("{nft} 'table {table} {{ chain bar {{ type filter hook forward priority -10; {rule}; }}; }}'")).ok();
        Undo(format!("{nft} delete table {table}"))
    }

    /// Undoes what tests do to a node, and waits until it and its agent are well.
    pub(super) fn restore(&self) {
        let unset = r#"{"metadata":{"labels":{"ring":null},"annotations":{"holdfast.dev/time-zone":null,"holdfast.dev/suspended":null,"node.beta.openyurt.io/autonomy":null,"node.openyurt.io/autonomy-duration":null}}}"#;
        let patch = format!("-H Content-Type:application/merge-patch+json -d '{unset}'");
        let node = call("PATCH", &format!("/api/v1/nodes/{self}"), &patch).is(200, "Node");
        until(|| self.is_ready(), |ready| *ready);
        if node["metadata"]["labels"]["openyurt.io/is-edge-worker"] != "true" {
            return;
        }
        until(|| self.agent(), is_ready);
        until(|| self.agent_log(), |log| log.rfind("\"connected\"") > log.rfind("\"disconnected\""));
    }
}

#[derive(Debug)]
pub struct Server {
    pub name: String,
    pub ip: String,
    node: String,
}

impl Server {
    /// Every replica, once all are ready.
    #[track_caller]
    pub fn all() -> Vec<Self> {
        let pods = || items(&read(&format!("{OWN_PODS}=server")));
        let pods = until(pods, |pods| !pods.is_empty() && pods.iter().all(is_ready));
        pods.iter()
            .map(|pod| Self {
                name: name(pod),
                ip: text(&pod["status"]["podIP"]),
                node: text(&pod["spec"]["nodeName"]),
            })
            .collect()
    }

    #[track_caller]
    pub fn leader() -> Self {
        until(
            || Self::all().into_iter().find(|server| metric(&server.metrics(), "holdfast_leader") == 1.0),
            Option::is_some,
        )
        .unwrap()
    }

    pub fn metrics(&self) -> String {
        sh(format!("curl -sS -m 10 http://{}:8080/metrics", self.ip)).run().out
    }

    pub fn log(&self) -> String {
        sh(format!("kubectl -n holdfast-system logs {}", self.name)).ok()
    }

    pub fn holds(&self, node: &Node) -> bool {
        node.session()["replica"] == self.name
    }

    #[track_caller]
    pub fn pid(&self) -> String {
        until(|| processes(&self.node, "environ", &format!("POD_NAME={}\0", self.name)), |pids| pids.len() == 1)
            .remove(0)
    }

    /// The start of a command that calls this replica's port 8443 with no API server between.
    pub fn curl(&self, path: &str) -> String {
        format!("curl --insecure 'https://{}:8443{path}'", self.ip)
    }
}
