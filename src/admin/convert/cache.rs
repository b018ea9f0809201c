//! Installs or removes the kubelet proxy on one node. Its flags and its files use the name `cache`.
//!
//! The Node's record marks the kubelet proxy as not ready before the Job starts, and gets its final state only after
//! the Job succeeds. So the next run can see that a change was interrupted, and still knows which setup to remove.

use std::time::Duration;

use kube::Client;
use tokio::time::{Instant, sleep};

use super::node_job::{JobRunner, NodeJob, NodeJobError};
use super::{Observer, POLL_INTERVAL, dns, record};
use crate::admin::kubelet_proxies;
use crate::edge::node_setup::CacheSetup;
use crate::keys::node::OFFLINE_REBOOT;

const REPORT_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn install(
    jobs: &JobRunner<'_>,
    node: &str,
    setup: &CacheSetup,
    observer: &dyn Observer,
) -> Result<(), NodeJobError> {
    observer.node_step(node, "installing the kubelet proxy");

    record_state(jobs.client, node, State::Installing(setup)).await?;
    jobs.run(node, NodeJob::InstallCache(setup)).await?;
    record_state(jobs.client, node, State::Ready(setup)).await?;

    // Until the kubelet has reported the proxy, the next run would take it for missing.
    let deadline = Instant::now() + REPORT_TIMEOUT;
    while Instant::now() < deadline && !kubelet_proxies::is_used_on(jobs.client, node).await? {
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

pub async fn remove(
    jobs: &JobRunner<'_>,
    node: &str,
    setup: &CacheSetup,
    observer: &dyn Observer,
) -> Result<(), NodeJobError> {
    observer.node_step(node, "removing the kubelet proxy");

    record_state(jobs.client, node, State::Removing(setup)).await?;
    // While the node's DNS pod stops, the kubelet proxy moves the node's lookups back to the cluster's DNS pods.
    let deadline = Instant::now() + REPORT_TIMEOUT;
    while Instant::now() < deadline && !dns::pods_on(jobs.client, node).await?.is_empty() {
        sleep(POLL_INTERVAL).await;
    }

    jobs.run(node, NodeJob::RemoveCache(setup)).await?;
    record_state(jobs.client, node, State::Absent).await?;
    Ok(())
}

#[derive(Clone, Copy)]
enum State<'a> {
    Absent,
    Installing(&'a CacheSetup),
    Removing(&'a CacheSetup),
    Ready(&'a CacheSetup),
}

async fn record_state(client: &Client, node: &str, state: State<'_>) -> kube::Result<()> {
    record::update(client, node, |_, record| {
        record.cache = match state {
            State::Absent => None,
            State::Installing(setup) | State::Removing(setup) | State::Ready(setup) => Some(setup.clone()),
        };
        record.cache_ready = matches!(state, State::Ready(_));

        // During an upgrade the node keeps the label, and with it its DNS pod.
        match state {
            State::Installing(_) => Vec::new(),
            State::Ready(_) => vec![(OFFLINE_REBOOT, Some("true".into()))],
            State::Removing(_) | State::Absent => vec![(OFFLINE_REBOOT, None)],
        }
    })
    .await
}
