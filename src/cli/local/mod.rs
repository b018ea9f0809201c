//! `holdfast local`, the commands for a person at an edge node. They need neither the cloud nor a kubeconfig.
//!
//! They ask the node's agent and its kubelet proxy on loopback, and read the kubelet's log files.

mod logs;
mod pods;
mod status;

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use clap::builder::StringValueParser;
use http::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::output::{Format, print_as, say};
use crate::edge::agent::{self, AgentStatus};
use crate::k8s::StatusError;
use crate::net::loopback;
use crate::parse::Strict;
use crate::upgrade_api::{LATEST, Phase, PodUpgrade};

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    agent: Agent,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show whether the link is up, which neighbours answer, and which requests are queued
    Status(Output),
    /// List this node's pods
    Pods(Output),
    /// Print the log of one of this node's pods
    Logs(logs::Options),
    /// Request the upgrade of one of this node's pods; while the node is offline, the request is queued
    Upgrade {
        /// The pod's name or the start of it, with NAMESPACE/ in front if that is needed
        pod: String,
        /// Accept whichever revision is the newest when the request is delivered, not only the one known now
        #[arg(long)]
        latest: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Request that one of this node's pods goes back to an earlier revision; while the node is offline, it is queued
    Rollback {
        /// The pod's name or the start of it, with NAMESPACE/ in front if that is needed
        pod: String,
        /// The revision's number or hash [default: the revision that this node ran before]
        #[arg(long, value_name = "REVISION", value_parser = Strict(StringValueParser::new()))]
        to_revision: Option<String>,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(clap::Args)]
struct Output {
    /// Print in this format instead of as text
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

/// The agent's local API.
#[derive(clap::Args)]
struct Agent {
    /// The port of the agent's local API, on 127.0.0.1
    #[arg(long, global = true, value_name = "PORT", default_value_t = agent::LOCAL_PORT)]
    agent_port: u16,
    /// File with the token, if the agent's local API requires one
    #[arg(long, global = true, value_name = "FILE", env = "HOLDFAST_API_TOKEN_FILE")]
    token_file: Option<PathBuf>,
}

impl Agent {
    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        let token =
            self.token_file.as_deref().map(agent::read_token).transpose().map_err(|error| anyhow!(error.message))?;
        let port = self.agent_port;
        let (status, body) = loopback::call(method, port, path, token.as_deref())
            .await
            .with_context(|| format!("this machine has no running agent at 127.0.0.1:{port}"))?;

        match status.as_u16() {
            200 => serde_json::from_str(&body).context("cannot read the agent's answer"),
            401 => bail!("the agent requires a token; name its file with --token-file"),
            _ => bail!(serde_json::from_str(&body).map_or(body.clone(), |error: StatusError| error.message)),
        }
    }

    async fn pod_list(&self) -> anyhow::Result<Value> {
        self.call(Method::GET, "/pods").await
    }

    async fn status(&self) -> anyhow::Result<AgentStatus> {
        self.call(Method::GET, "/status").await
    }
}

/// `namespace` is the global flag. Without it, the commands look in every namespace.
pub async fn run(Options { command, agent }: Options, namespace: Option<&str>) -> anyhow::Result<()> {
    match command {
        Command::Status(Output { output }) => status::run(&agent, output).await,
        Command::Pods(Output { output }) => pods::run(&agent, namespace, output).await,
        Command::Logs(options) => logs::run(options, namespace).await,
        Command::Upgrade { pod, latest, output } => {
            let request = Request { action: "upgrade", revision: latest.then(|| LATEST.into()) };
            request.send(&agent, &pod, namespace, output.output).await
        }
        Command::Rollback { pod, to_revision, output } => {
            Request { action: "rollback", revision: to_revision }.send(&agent, &pod, namespace, output.output).await
        }
    }
}

/// An upgrade or a rollback.
struct Request {
    /// The last segment of the local API's path.
    action: &'static str,
    revision: Option<String>,
}

impl Request {
    async fn send(
        self,
        agent: &Agent,
        typed: &str,
        namespace: Option<&str>,
        output: Option<Format>,
    ) -> anyhow::Result<()> {
        let list = agent.pod_list().await?;
        let pods = list["items"].as_array().into_iter().flatten().map(PodName::of);
        let PodName { namespace, name } = PodName::resolve(typed, namespace, pods)?;

        let action = self.action;
        let revision = self.revision.map(|revision| ("revision", revision));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(revision).finish();
        let path = format!("/openyurt.io/v1/namespaces/{namespace}/pods/{name}/{action}?{query}");
        let answer: PodUpgrade = agent.call(Method::POST, &path).await?;
        if let Some(format) = output {
            return print_as(format, &answer);
        }

        let requests = agent.status().await.map(|status| status.requests).unwrap_or_default();
        let is_queued = requests.iter().any(|request| request.namespace == namespace && request.name == name);
        let outcome = match answer.status.phase {
            _ if is_queued => format!("the {action} is queued: {}", answer.status.message),
            _ if answer.spec.requested => {
                format!("the {action} has been requested; holdfast local pods shows its progress")
            }
            Phase::UpToDate => "it is up to date".to_owned(),
            _ => format!("it stays at revision {}: {}", answer.status.current_revision, answer.status.message),
        };
        say(&format!("{namespace}/{name}: {outcome}"));
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PodName {
    namespace: String,
    name: String,
}

impl PodName {
    fn of(pod: &Value) -> Self {
        let field = |name: &str| pod["metadata"][name].as_str().unwrap_or_default().to_owned();
        Self { namespace: field("namespace"), name: field("name") }
    }

    /// Finds the one pod whose name is, or else starts with, what was typed.
    fn resolve(typed: &str, namespace: Option<&str>, pods: impl Iterator<Item = Self>) -> anyhow::Result<Self> {
        let wanted = typed.trim().to_lowercase();
        let wanted = wanted.strip_prefix("pod/").unwrap_or(&wanted);
        let (namespace, start) = wanted.split_once('/').map_or((namespace, wanted), |(own, name)| (Some(own), name));

        let is_candidate =
            |pod: &Self| namespace.is_none_or(|wanted| pod.namespace == wanted) && pod.name.starts_with(start);
        let mut candidates: Vec<_> = pods.filter(is_candidate).collect();
        candidates.sort();
        candidates.dedup();
        if candidates.iter().any(|pod| pod.name == start) {
            candidates.retain(|pod| pod.name == start);
        }

        match &candidates[..] {
            [] => bail!("this node has no pod {typed:.253?}; holdfast local pods lists its pods"),
            [only] => Ok(only.clone()),
            several => {
                let names: Vec<_> = several.iter().map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect();
                bail!("{typed:?} could mean {}; name one of them", names.join(" or "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_is_found_by_the_start_of_its_name_unless_that_is_ambiguous() {
        let resolve = |typed: &str, namespace| {
            let pods = [("shop", "till"), ("shop", "till-x7"), ("shop", "db-1"), ("bar", "db-2")];
            let pods = pods.map(|(namespace, name)| PodName { namespace: namespace.into(), name: name.into() });
            PodName::resolve(typed, namespace, pods.into_iter()).map_or_else(|error| error.to_string(), |pod| pod.name)
        };

        assert_eq!(resolve(" Till\n", None), "till");
        assert_eq!(resolve("pod/till-", None), "till-x7");
        assert_eq!(resolve("bar/db", None), "db-2");
        assert_eq!(resolve("db", Some("shop")), "db-1");
        assert!(resolve("db", None).contains("bar/db-2 or shop/db-1"));
        assert!(resolve("../etc", None).contains("has no pod"));
    }
}
