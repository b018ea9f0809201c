//! A node of the cluster, real or simulated, and the agent on it.

use std::fmt;
use std::path::PathBuf;

use super::process::wait_for_process;
use super::{
    API, Cleanup, EDGE_LABEL, Reply, Scrape, Server, Shell, Value, is_ready, json, lab_dir, list, merge_patch, read,
    sh, simulated, wait_for, wait_for_some, wait_until,
};

#[derive(Clone, Debug)]
pub struct Node(pub String);

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Node {
    /// The cloud node.
    pub fn worker() -> Self {
        Self("worker-1".into())
    }

    pub fn ip(&self) -> String {
        self.0.replace("edge-", "10.77.0.1").replace("worker-", "10.77.0.2")
    }

    /// One command, in the node's network.
    pub fn sh(&self, command: &str) -> Shell {
        sh(format!("nsenter --net=/run/netns/lab-{self} {command}"))
    }

    #[track_caller]
    pub fn object(&self) -> Value {
        read(&format!("/api/v1/nodes/{self}"))
    }

    pub fn is_ready(&self) -> bool {
        is_ready(&self.object())
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_until(|| self.is_ready());
    }

    /// Drops the node's packets silently.
    pub fn disconnect(&self) {
        sh(format!("ip -n lab-cloud link set {self} nomaster")).ok();
    }

    pub fn reconnect(&self) {
        sh(format!("ip -n lab-cloud link set {self} master wan")).ok();
    }

    /// Disconnects the node, and returns once both the cluster and the agent have noticed.
    #[track_caller]
    pub fn go_offline(&self) {
        self.disconnect();
        wait_until(|| !self.is_ready());
        wait_for(|| self.agent_log(), |log| log.rfind("\"disconnected\"") > log.rfind("\"connected\""));
    }

    /// Where this process finds the file that the node knows as `path`.
    pub fn file(&self, path: &str) -> PathBuf {
        if simulated::is_active() {
            return lab_dir().join(format!("{self}{path}"));
        }
        let kubelet = std::fs::read_to_string(lab_dir().join(format!("{self}.pid"))).unwrap();
        format!("/proc/{}/root{path}", kubelet.trim()).into()
    }

    /// Holds back upgrades on the node, until the result is dropped.
    pub fn inhibit(&self, reason: &str) -> Cleanup {
        let file = self.file("/var/lib/holdfast/inhibit/test");
        std::fs::write(&file, reason).unwrap();
        Cleanup(format!("rm {}", file.display()))
    }

    /// Calls the agent's local API, again if the agent is not listening yet.
    #[track_caller]
    pub fn local_api(&self, method: &str, path: &str) -> Reply {
        let call = || self.sh(&format!("curl -X {method} 'http://127.0.0.1:10267{path}'")).try_reply();
        const CANNOT_CONNECT: i32 = 7;
        wait_for(call, |result| !result.as_ref().is_err_and(|curl| curl.code == CANNOT_CONNECT)).unwrap()
    }

    /// The metrics of the process that listens on this loopback port of the node.
    #[track_caller]
    pub fn scrape(&self, port: u16) -> Scrape {
        Scrape::take(self.sh(&Scrape::command(&format!("127.0.0.1:{port}"))))
    }

    /// The agent's pod. It waits, since the pod may be being replaced.
    #[track_caller]
    pub fn agent_pod(&self) -> Value {
        let selectors = format!("labelSelector=app.kubernetes.io/component=agent&fieldSelector=spec.nodeName={self}");
        wait_for_some(|| list(&format!("/api/v1/namespaces/holdfast-system/pods?{selectors}")).pop())
    }

    #[track_caller]
    pub fn agent_log(&self) -> String {
        if simulated::is_active() {
            return std::fs::read_to_string(lab_dir().join(format!("log/{self}-agent.log"))).unwrap();
        }
        let pod_logs = self.file("/var/log/pods");
        sh(format!("cat {}/holdfast-system_holdfast-agent-*/agent/*.log | sort", pod_logs.display())).wait_until_ok()
    }

    #[track_caller]
    pub fn agent_pid(&self) -> String {
        self.pid_of("holdfast\0agent")
    }

    /// The one process on the node whose command line contains `arguments`, which are separated by NUL.
    #[track_caller]
    pub fn pid_of(&self, arguments: &str) -> String {
        wait_for_process(&self.0, "cmdline", arguments)
    }

    /// The status of the node's tunnel session.
    #[track_caller]
    pub fn session(&self) -> Value {
        read(&format!("{API}/sessions/{self}"))["status"].take()
    }

    #[track_caller]
    pub fn wait_for_session(&self, is_connected: bool) {
        wait_for(|| self.session(), |session| session["connected"] == is_connected);
    }

    /// The replica that the agent is connected to. It waits, since the agent may be moving to another.
    #[track_caller]
    pub fn connected_server(&self) -> Server {
        wait_for_some(|| Server::all().into_iter().find(|server| server.has_session_of(self)))
    }

    /// Undoes what tests do to a node.
    pub(super) fn reset(&self) {
        self.reconnect();
        simulated::set_behaviour(self, simulated::Behaviour::Normal);
        let annotations = json!({
            "holdfast.dev/time-zone": null,
            "holdfast.dev/suspended": null,
            "node.beta.openyurt.io/autonomy": null,
            "node.openyurt.io/autonomy-duration": null,
        });
        let patch = json!({"metadata": {"labels": {"ring": null}, "annotations": annotations}});
        merge_patch(&format!("/api/v1/nodes/{self}"), &patch);
    }

    /// Waits until the node is ready and untainted and, if it is an edge node, its agent is connected.
    pub(super) fn wait_until_healthy(&self) {
        // The taints of an offline node outlast it by a moment, in which they would evict the next test's pods.
        wait_for(|| self.object(), |node| is_ready(node) && node["spec"]["taints"].is_null());
        if self.object()["metadata"]["labels"][EDGE_LABEL] == "true" {
            wait_for(|| self.agent_pod(), is_ready);
            wait_for(|| self.agent_log(), |log| log.rfind("\"connected\"") > log.rfind("\"disconnected\""));
        }
    }
}
