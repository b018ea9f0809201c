//! Waits for each stage of an install or uninstall.
//!
//! A [`Waiter`] polls a check until it passes, and tells the operator whenever the reason for waiting changes. All of
//! its waits share one deadline.

use std::time::Duration;

use anyhow::bail;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::ListParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep};

use super::objects::Object;
use super::settings::Settings;
use super::{Report, manifests, probes, published_ca};
use crate::k8s::{PodInfo, describe_error};
use crate::keys::{self, object};
use crate::net::Address;
use crate::upgrade_api::PodUpgrade;

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// The wait for agents and gateways is short, because any of their nodes may be offline.
const DAEMON_SET_TIMEOUT: Duration = Duration::from_secs(30);
const CONSECUTIVE_ANSWERS: usize = 3;

pub enum Readiness {
    Ready,
    /// The text completes the sentence "waiting for ...".
    WaitingFor(String),
}

pub struct Waiter<'a> {
    client: &'a Client,
    deadline: Instant,
    report: Report<'a>,
}

impl<'a> Waiter<'a> {
    pub fn new(client: &'a Client, timeout: Duration, report: Report<'a>) -> Self {
        Self { client, deadline: Instant::now() + timeout, report }
    }

    /// Polls `check` until it is ready. API errors are retried until the deadline.
    pub async fn until(&self, check: impl AsyncFn(&Client) -> kube::Result<Readiness>) -> anyhow::Result<()> {
        let mut last_reported = String::new();
        loop {
            let awaited = match check(self.client).await {
                Ok(Readiness::Ready) => return Ok(()),
                Ok(Readiness::WaitingFor(awaited)) => awaited,
                Err(error) => format!("the API server: {}", describe_error(error)),
            };

            if Instant::now() >= self.deadline {
                bail!("timed out waiting for {awaited}");
            }
            if awaited != last_reported {
                (self.report)(&format!("waiting for {awaited}"));
                last_reported = awaited;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn until_servers_run(&self, settings: &Settings) -> anyhow::Result<()> {
        if settings.external.is_none() {
            self.until(check_servers).await?;
        }
        self.until(async |client| check_connection_config(client, settings).await).await
    }

    pub async fn until_webhooks_and_api_work(&self) -> anyhow::Result<()> {
        let mut configurations = manifests::all_objects()?;
        configurations.retain(Object::calls_servers_directly);

        self.until(async |client| {
            // Each call may reach another kube-apiserver, and another replica.
            for _ in 0..CONSECUTIVE_ANSWERS {
                for readiness in [check_aggregated_api(client).await?, check_webhooks(client, &configurations).await?] {
                    if let Readiness::WaitingFor(_) = readiness {
                        return Ok(readiness);
                    }
                }
            }
            Ok(Readiness::Ready)
        })
        .await
    }

    /// Waits for the pods of the agent or the gateway DaemonSet. Pods that do not connect cause only a warning.
    pub async fn until_daemon_sets_connect(mut self, names: &[&str]) {
        self.deadline = self.deadline.min(Instant::now() + DAEMON_SET_TIMEOUT);

        for name in names {
            if let Err(timeout) = self.until(async |client| check_daemon_set(client, name).await).await {
                (self.report)(&format!("warning: {timeout}"));
            }
        }
    }
}

async fn check_servers(client: &Client) -> kube::Result<Readiness> {
    let deployment = Api::<Deployment>::namespaced(client.clone(), keys::NAMESPACE).get(object::SERVER).await?;
    let desired = deployment.spec.and_then(|spec| spec.replicas);
    let status = deployment.status.unwrap_or_default();

    let status_is_current = status.observed_generation >= deployment.metadata.generation;
    let is_rolled_out = [status.replicas, status.updated_replicas, status.available_replicas] == [desired; 3];
    if status_is_current && is_rolled_out {
        return Ok(Readiness::Ready);
    }

    let replica_failure = status.conditions.into_iter().flatten().find(|condition| condition.type_ == "ReplicaFailure");
    let stuck_pod = describe_stuck_pod(client, "server").await?;
    let cause = replica_failure.and_then(|condition| condition.message).or(stuck_pod);

    let ready = status.available_replicas.min(status.updated_replicas).unwrap_or(0);
    Ok(waiting_with_cause(format!("the servers, {ready} of {} ready", desired.unwrap_or(0)), cause))
}

/// Checks that the leader has written the ConfigMap that agents connect with, and that it has the chosen addresses.
async fn check_connection_config(client: &Client, settings: &Settings) -> kube::Result<Readiness> {
    let config_map = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::CONNECTION).await?;
    let published = config_map.and_then(|config_map| config_map.data?.remove(keys::entry::TUNNEL_ADDRESS));

    let chosen = &settings.tunnel_addresses;
    if published.is_some_and(|published| chosen.is_empty() || published == Address::join(chosen)) {
        return Ok(Readiness::Ready);
    }

    let hint = if settings.external.is_some() { "; start `holdfast server` at the external address" } else { "" };
    Ok(Readiness::WaitingFor(format!("a server to publish its CA and address{hint}")))
}

async fn check_webhooks(client: &Client, configurations: &[Object]) -> kube::Result<Readiness> {
    let ca_bundle = published_ca(client).await?;
    for configuration in configurations {
        let live = configuration.api(client).get(configuration.name()).await?;
        if !probes::has_ca_bundle(&Object(live.data), &ca_bundle) {
            return Ok(Readiness::WaitingFor("the leader to set the webhooks' caBundle".into()));
        }
    }

    Ok(match probes::unreached_webhooks(client).await?.first() {
        Some(resource) => Readiness::WaitingFor(format!("kube-apiserver to reach the webhook for {resource}")),
        None => Readiness::Ready,
    })
}

async fn check_aggregated_api(client: &Client) -> kube::Result<Readiness> {
    let api_service = Api::<APIService>::all(client.clone()).get(object::API_SERVICE).await?;
    let conditions = api_service.status.and_then(|status| status.conditions).unwrap_or_default();
    let available = conditions.into_iter().find(|condition| condition.type_ == "Available");

    if available.as_ref().is_none_or(|condition| condition.status != "True") {
        let cause = available.and_then(|condition| condition.message).unwrap_or("not yet checked".into());
        return Ok(Readiness::WaitingFor(format!("kube-apiserver to reach the servers: {cause}")));
    }

    let pod_upgrades = Api::<PodUpgrade>::namespaced(client.clone(), keys::NAMESPACE);
    Ok(match pod_upgrades.list(&ListParams::default().limit(1)).await {
        Ok(_) => Readiness::Ready,
        Err(error) => Readiness::WaitingFor(format!("pods.holdfast.dev to answer: {}", describe_error(error))),
    })
}

async fn check_daemon_set(client: &Client, name: &str) -> kube::Result<Readiness> {
    let daemon_set = Api::<DaemonSet>::namespaced(client.clone(), keys::NAMESPACE).get_opt(name).await?;
    let Some(daemon_set) = daemon_set else { return Ok(Readiness::Ready) };
    let component = name.trim_start_matches("holdfast-");

    // An agent or a gateway is ready only while it is connected. The agents' rollout may take days, and the gateways' not.
    let status = daemon_set.status.unwrap_or_default();
    let updated = if name == object::GATEWAY { status.updated_number_scheduled.unwrap_or(0) } else { i32::MAX };
    let (connected, desired) = (status.number_ready.min(updated), status.desired_number_scheduled);
    let status_is_current = status.observed_generation >= daemon_set.metadata.generation;
    if status_is_current && connected >= desired {
        return Ok(Readiness::Ready);
    }

    let cause = describe_stuck_pod(client, component).await?;
    Ok(waiting_with_cause(format!("the {component}s, {connected} of {desired} connected"), cause))
}

/// Says why one of the component's pods cannot run, if there is such a pod.
async fn describe_stuck_pod(client: &Client, component: &str) -> kube::Result<Option<String>> {
    let selector = ListParams::default().labels(&keys::label::selector(component));
    let pods = Api::<Pod>::namespaced(client.clone(), keys::NAMESPACE).list(&selector).await?;
    Ok(pods.iter().find_map(PodInfo::describe_stuck))
}

fn waiting_with_cause(awaited: String, cause: Option<String>) -> Readiness {
    match cause {
        Some(cause) => Readiness::WaitingFor(format!("{awaited}: {cause}")),
        None => Readiness::WaitingFor(awaited),
    }
}
