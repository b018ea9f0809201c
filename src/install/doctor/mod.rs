//! Finds what goes wrong in the field, and names the cure. It changes nothing: its writes are dry runs.

mod certificates;
mod hooks;
mod nodes;
mod rights;
mod upgrades;

use anyhow::{Context, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client};
use serde::Serialize;

use crate::cluster::{NodeFacts, describe_any};
use crate::keys::{self, object};
use crate::tunnel::Session;

/// A message names this many nodes or rules, and counts the rest.
const NAMED: usize = 5;
const REINSTALL: &str = "run holdfast install, or apply the manifests again";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Status {
    Ok,
    Warning,
    /// The check itself could not be made.
    Unknown,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cure: String,
}

struct Problem {
    status: Status,
    message: String,
    cure: String,
}

type Problems = anyhow::Result<Vec<Problem>>;

fn failed(message: impl Into<String>, cure: impl Into<String>) -> Problem {
    Problem { status: Status::Failed, message: message.into(), cure: cure.into() }
}

fn warning(message: impl Into<String>, cure: impl Into<String>) -> Problem {
    Problem { status: Status::Warning, ..failed(message, cure) }
}

/// `None` for no names.
fn some_of(names: impl IntoIterator<Item = String>) -> Option<String> {
    let names: Vec<_> = names.into_iter().collect();
    let (named, rest) = names.split_at(names.len().min(NAMED));
    let rest = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    (!names.is_empty()).then(|| named.join(", ") + &rest)
}

/// What several checks need.
struct Facts {
    client: Client,
    nodes: Vec<NodeFacts>,
    /// Holdfast's own.
    pods: Vec<Pod>,
    /// `None` with an external server.
    servers: Option<Deployment>,
    /// The data of the ConfigMap that agents dial by.
    connection: std::collections::BTreeMap<String, String>,
    sessions: Result<Vec<Session>, String>,
}

impl Facts {
    async fn gather(client: &Client) -> anyhow::Result<Self> {
        let config_maps = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE);
        let settings = config_maps.get_opt(object::SETTINGS).await.context("cannot read the cluster")?;
        ensure!(settings.is_some(), "Holdfast is not installed in this cluster; run holdfast install");
        let sessions = async { anyhow::Ok(serde_json::from_value(Session::fetch(client).await?["items"].take())?) };
        let all = ListParams::default();
        Ok(Self {
            client: client.clone(),
            nodes: Api::<Node>::all(client.clone()).list(&all).await?.into_iter().map(NodeFacts::from).collect(),
            pods: Api::namespaced(client.clone(), keys::NAMESPACE).list(&all).await?.items,
            servers: Api::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::SERVER).await?,
            connection: config_maps.get_opt(object::CONNECTION).await?.and_then(|found| found.data).unwrap_or_default(),
            sessions: sessions.await.map_err(describe_any),
        })
    }

    fn pods_of(&self, component: &str) -> impl Iterator<Item = &Pod> {
        let label = |pod: &Pod| pod.metadata.labels.as_ref()?.get(keys::label::COMPONENT).cloned();
        self.pods.iter().filter(move |pod| label(pod).as_deref() == Some(component))
    }

    fn sessions(&self) -> anyhow::Result<&[Session]> {
        self.sessions.as_deref().map_err(|_| anyhow::anyhow!("the servers do not answer"))
    }
}

/// At least one finding for each check.
pub async fn examine(client: &Client) -> anyhow::Result<Vec<Finding>> {
    let facts = &Facts::gather(client).await?;
    let checks = [
        ("api", "kube-apiserver reaches the aggregated API", hooks::api(facts).await),
        ("webhooks", "kube-apiserver trusts and reaches the webhooks", hooks::webhooks(facts).await),
        ("certificates", "they are valid, with the right names", certificates::check(facts).await),
        ("rbac", "the servers have their rights", rights::check(facts).await),
        ("sessions", "every edge node that is ready has an agent connected", nodes::sessions(facts)),
        ("addresses", "no edge node shares its address", Ok(nodes::addresses(&facts.nodes))),
        ("kubelets", "kube-apiserver reaches the kubelets", nodes::kubelets(facts).await),
        ("versions", "servers, agents and this program agree", nodes::versions(facts)),
        ("rollouts", "none is stuck", upgrades::rollouts(facts).await),
        ("inhibits", "no inhibit file is older than a day", upgrades::inhibits(facts)),
        ("controllers", "no other acts on Holdfast's annotations", upgrades::rivals(facts).await),
    ];
    let findings = checks.into_iter().flat_map(|(check, well, problems)| {
        let only = |status, message| vec![Problem { status, message, cure: String::new() }];
        let problems = match problems {
            Ok(problems) if problems.is_empty() => only(Status::Ok, well.into()),
            Ok(problems) => problems,
            Err(error) => only(Status::Unknown, format!("cannot tell: {}", describe_any(error))),
        };
        problems.into_iter().map(move |Problem { status, message, cure }| Finding { check, status, message, cure })
    });
    Ok(findings.collect())
}
