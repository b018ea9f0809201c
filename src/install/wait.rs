//! Waits for each stage of an install, and says what it is waiting for.

use std::time::Duration;

use anyhow::bail;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod};
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::ListParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep};

use super::settings::Settings;
use crate::cluster::{PodFacts, describe};
use crate::keys::{self, object};
use crate::tunnel::Address;
use crate::upgrade::PodUpgrade;

const POLL: Duration = Duration::from_millis(300);
/// Agents are waited for only briefly, since any of their nodes may be offline.
const AGENT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Waiter<'a> {
    client: &'a Client,
    deadline: Instant,
    say: &'a dyn Fn(&str),
}

impl<'a> Waiter<'a> {
    pub fn new(client: &'a Client, timeout: Duration, say: &'a dyn Fn(&str)) -> Self {
        Self { client, deadline: Instant::now() + timeout, say }
    }

    /// `lack` gives what is still missing, or `None`.
    pub async fn until(&mut self, lack: impl AsyncFn(&Client) -> kube::Result<Option<String>>) -> anyhow::Result<()> {
        let mut said = String::new();
        loop {
            let lack =
                lack(self.client).await.unwrap_or_else(|error| Some(format!("the API server: {}", describe(error))));
            let Some(lack) = lack else { return Ok(()) };
            if Instant::now() >= self.deadline {
                bail!("timed out waiting for {lack}");
            }
            if lack != said {
                (self.say)(&format!("waiting for {lack}"));
                said = lack;
            }
            sleep(POLL).await;
        }
    }

    pub async fn until_namespace_is_usable(&mut self) -> anyhow::Result<()> {
        self.until(async |client| {
            let namespace = Api::<Namespace>::all(client.clone()).get_opt(keys::NAMESPACE).await?;
            let deleted = namespace.and_then(|namespace| namespace.metadata.deletion_timestamp);
            Ok(deleted.map(|_| format!("the earlier namespace {} to finish deleting", keys::NAMESPACE)))
        })
        .await
    }

    pub async fn until_servers_run(&mut self, settings: &Settings) -> anyhow::Result<()> {
        let external = settings.external.is_some();
        if !external {
            self.until(servers_lack).await?;
        }
        self.until(async |client| {
            let published =
                Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::CONNECTION).await?;
            let hint = if external { "; start `holdfast server` at the external address" } else { "" };
            let published = published.and_then(|published| published.data?.remove(keys::entry::TUNNEL_ADDRESS));
            let is_current = published
                .is_some_and(|published| settings.tunnel.is_empty() || published == Address::join(&settings.tunnel));
            Ok((!is_current).then(|| format!("a server to publish its CA and address{hint}")))
        })
        .await
    }

    pub async fn until_hooks_work(&mut self) -> anyhow::Result<()> {
        self.until(async |client| {
            let mutating =
                Api::<MutatingWebhookConfiguration>::all(client.clone()).get(object::WEBHOOKS).await?.webhooks;
            let validating =
                Api::<ValidatingWebhookConfiguration>::all(client.clone()).get(object::WEBHOOKS).await?.webhooks;
            let mutating = mutating.into_iter().flatten().map(|webhook| webhook.client_config);
            if mutating
                .chain(validating.into_iter().flatten().map(|webhook| webhook.client_config))
                .any(|config| config.ca_bundle.is_none())
            {
                return Ok(Some("the leader to give the webhooks their caBundle".into()));
            }
            let status = Api::<APIService>::all(client.clone()).get(object::API_SERVICE).await?.status;
            let condition = status
                .and_then(|status| status.conditions?.into_iter().find(|condition| condition.type_ == "Available"));
            if condition.as_ref().is_none_or(|condition| condition.status != "True") {
                let cause = condition.and_then(|condition| condition.message).unwrap_or("not yet checked".into());
                return Ok(Some(format!("kube-apiserver to reach the servers: {cause}")));
            }
            let listed = Api::<PodUpgrade>::namespaced(client.clone(), keys::NAMESPACE)
                .list(&ListParams::default().limit(1))
                .await;
            Ok(listed.err().map(|error| format!("pods.holdfast.dev to answer: {}", describe(error))))
        })
        .await
    }

    /// An agent that does not connect is reported, and fails nothing.
    pub async fn until_agents_connect(&mut self) -> anyhow::Result<()> {
        self.deadline = self.deadline.min(Instant::now() + AGENT_PATIENCE);
        if let Err(late) = self.until(agents_lack).await {
            (self.say)(&format!("warning: {late}"));
        }
        Ok(())
    }
}

async fn pods(client: &Client, component: &str) -> kube::Result<Vec<Pod>> {
    let selector = ListParams::default().labels(&keys::label::selecting(component));
    Ok(Api::namespaced(client.clone(), keys::NAMESPACE).list(&selector).await?.items)
}

async fn servers_lack(client: &Client) -> kube::Result<Option<String>> {
    let servers = Api::<Deployment>::namespaced(client.clone(), keys::NAMESPACE).get(object::SERVER).await?;
    let (wanted, status) = (servers.spec.and_then(|spec| spec.replicas), servers.status.unwrap_or_default());
    let counts = [status.replicas, status.updated_replicas, status.available_replicas];
    if status.observed_generation >= servers.metadata.generation && counts == [wanted; 3] {
        return Ok(None);
    }
    let refused = status.conditions.into_iter().flatten().find(|condition| condition.type_ == "ReplicaFailure");
    let stalled = pods(client, "server").await?.iter().find_map(PodFacts::stall_of);
    let cause = refused.and_then(|condition| condition.message).or(stalled).map(|cause| format!(": {cause}"));
    let ready = status.available_replicas.min(status.updated_replicas).unwrap_or(0);
    Ok(Some(format!("the servers, {ready} of {} ready{}", wanted.unwrap_or(0), cause.unwrap_or_default())))
}

async fn agents_lack(client: &Client) -> kube::Result<Option<String>> {
    let agents = Api::<k8s_openapi::api::apps::v1::DaemonSet>::namespaced(client.clone(), keys::NAMESPACE)
        .get_opt(object::AGENT)
        .await?;
    let Some(agents) = agents else { return Ok(None) };
    let status = agents.status.unwrap_or_default();
    if status.observed_generation >= agents.metadata.generation
        && status.number_ready >= status.desired_number_scheduled
    {
        return Ok(None);
    }
    let cause = pods(client, "agent").await?.iter().find_map(PodFacts::stall_of).map(|cause| format!(": {cause}"));
    Ok(Some(format!(
        "the agents, {} of {} connected{}",
        status.number_ready,
        status.desired_number_scheduled,
        cause.unwrap_or_default()
    )))
}
