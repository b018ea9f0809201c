//! Restarts the containers that should now call the kubelet proxy in place of kube-apiserver, or the other way round.
//!
//! The proxy changes the address in the kubelet's copy of a pod, but since Kubernetes 1.31 that restarts no container.
//! Deleting the pod could move it to another node or upgrade it. So the guard stops the container's process, and the
//! kubelet starts it again. kube-proxy's rules stay in place meanwhile.

use std::time::Duration;

use anyhow::{bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::wait_until;
use crate::edge::offline_api::{ADDRESS, HOST_VARIABLE};
use crate::edge::proxy_status::{ApiClient, ProxyStatus};
use crate::k8s::Uid;

/// The default of a pod's `terminationGracePeriodSeconds`.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
/// The kubelet delays a container that has restarted recently.
const KUBE_PROXY_TIMEOUT: Duration = Duration::from_secs(150);
const POD_LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// Moves the pods that the running proxy has selected over to it. It fails unless kube-proxy then works through it.
pub async fn move_to_proxy() -> anyhow::Result<()> {
    if ProxyStatus::fetch().await.is_err() {
        // This is the proxy of a release that serves no pods.
        move_to_api_server().await;
        return Ok(());
    }

    wait_until(POD_LIST_TIMEOUT, async || ProxyStatus::fetch().await.is_ok_and(|status| status.pods.is_some())).await;
    let status = ProxyStatus::fetch().await?;
    if let Some(error) = status.pod_api_error {
        bail!("the kubelet proxy cannot serve pods: {error}");
    }

    let is_selected = |container: &Container| {
        status.api_clients.iter().any(|client| client.may_restart && container.belongs_to(&client.uid))
    };
    stop(Container::all().filter(|container| !container.calls_proxy() && is_selected(container)).collect()).await;

    // One that is not running, for whatever reason, says nothing about the proxy.
    let states = status.pods.unwrap_or_default();
    let was_running =
        |client: &&ApiClient| client.is_kube_proxy && states.get(&client.uid).is_some_and(|pod| pod.ready);
    for kube_proxy in status.api_clients.iter().filter(was_running) {
        let is_pending = |client: &ApiClient| client.uid == kube_proxy.uid && !client.has_called;
        let has_called = async || ProxyStatus::fetch().await.is_ok_and(|now| !now.api_clients.iter().any(is_pending));
        ensure!(
            wait_until(KUBE_PROXY_TIMEOUT, has_called).await,
            "kube-proxy did not call the kubelet proxy within {KUBE_PROXY_TIMEOUT:?}; its kubeconfig must use its \
             service account's token and CA, or its pods need the label holdfast.dev/offline-api=false"
        );
    }
    Ok(())
}

/// Call this once the kubelet no longer gets its pods from a proxy that serves them.
pub async fn move_to_api_server() {
    stop(Container::all().filter(Container::calls_proxy).collect()).await;
}

async fn stop(containers: Vec<Container>) {
    let signal_all = |signal| {
        for container in containers.iter().filter(|container| container.is_running()) {
            let _ = kill_process(container.pid, signal);
        }
    };

    signal_all(Signal::TERM);
    wait_until(GRACE_PERIOD, async || !containers.iter().any(Container::is_running)).await;
    signal_all(Signal::KILL);
}

/// The first process of a container that the kubelet has started.
#[derive(PartialEq)]
struct Container {
    pid: Pid,
    /// The content of `/proc/PID/cgroup`.
    cgroups: String,
    /// Its value of [`HOST_VARIABLE`], which the kubelet gives to every container but a pod's sandbox.
    api_host: String,
}

impl Container {
    fn all() -> impl Iterator<Item = Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?))
    }

    fn read(pid: Pid) -> Option<Self> {
        let read = |pid: &str, file: &str| {
            Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
        };
        let own = |file| read(&pid.as_raw_nonzero().to_string(), file);

        let environment = own("environ")?;
        let api_host =
            environment.split('\0').find_map(|entry| entry.strip_prefix(HOST_VARIABLE)?.strip_prefix('='))?;

        let (status, cgroups) = (own("status")?, own("cgroup")?);
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
        (read(parent, "cgroup")? != cgroups).then(|| Self { pid, cgroups, api_host: api_host.into() })
    }

    /// False too if another process has got its ID.
    fn is_running(&self) -> bool {
        Self::read(self.pid).as_ref() == Some(self)
    }

    fn calls_proxy(&self) -> bool {
        self.api_host == ADDRESS.ip().to_string()
    }

    /// A pod's cgroup is named after its UID, in which systemd replaces the hyphens.
    fn belongs_to(&self, pod: &Uid) -> bool {
        !pod.as_str().is_empty() && self.cgroups.replace('_', "-").contains(&format!("pod{pod}"))
    }
}
