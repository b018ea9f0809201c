//! Runs `holdfast node-servant` on one node, as a Job.
//!
//! [`JobRunner`] creates the Job, polls its pod until it ends, and deletes both. The pod's termination message becomes
//! the error that the operator sees.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Node, Pod, Secret};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::POLL_INTERVAL;
use super::job_manifest::{self, COMPONENT, PROXY_SECRET};
use crate::edge::node_setup::{CacheSetup, WorkingMode};
use crate::k8s::{NodeInfo, PodInfo, describe_error, ignore_not_found};
use crate::keys::{NAMESPACE, label, object};

/// How long a node may appear offline while a Job restarts its kubelet.
const KUBELET_RESTART_TOLERANCE: Duration = Duration::from_secs(180);

#[derive(Clone, Copy)]
pub enum NodeJob<'a> {
    /// Checks that the node can work in this mode, and creates the agent's directory on an edge node.
    Prepare(WorkingMode),
    /// Removes the agent's files.
    CleanUp,
    /// These two take the host's directory for the `holdfast` command.
    InstallCommand(&'a str),
    RemoveCommand(&'a str),
    InstallCache(&'a CacheSetup),
    RemoveCache(&'a CacheSetup),
}

impl NodeJob<'_> {
    pub fn restarts_kubelet(self) -> bool {
        matches!(self, Self::InstallCache(_) | Self::RemoveCache(_))
    }

    pub fn changes_the_host(self) -> bool {
        !matches!(self, Self::Prepare(_) | Self::CleanUp)
    }

    /// Whether the Job dials through the agents' HTTP proxy, or passes it on to the kubelet proxy.
    pub fn needs_http_proxy(self) -> bool {
        matches!(self, Self::Prepare(WorkingMode::Edge) | Self::InstallCache(_))
    }
}

/// Why the work on one node did not finish. The variant decides the command's exit code.
#[derive(Debug, thiserror::Error)]
pub enum NodeJobError {
    /// The node was offline or too slow. The same command may succeed later.
    #[error("{0}")]
    Retryable(String),
    /// The operator probably has to fix something first.
    #[error("{0}")]
    Failed(String),
}

impl From<kube::Error> for NodeJobError {
    fn from(error: kube::Error) -> Self {
        Self::Failed(describe_error(error))
    }
}

pub struct JobRunner<'a> {
    pub client: &'a Client,
    pub image: String,
    /// The setting, for Jobs that run before the agents have it.
    pub pull_secret: Option<String>,
    pub timeout: Duration,
}

impl JobRunner<'_> {
    pub async fn run(&self, node: &str, job: NodeJob<'_>) -> Result<(), NodeJobError> {
        let agents = Api::<DaemonSet>::namespaced(self.client.clone(), NAMESPACE).get_opt(object::AGENT).await?;
        let agent_pod = agents.as_ref().and_then(|agents| agents.spec.as_ref()?.template.spec.as_ref());
        let manifest =
            job_manifest::build(node, job, &self.image, self.pull_secret.as_deref(), self.timeout, agent_pod);
        if let Some(agents) = &agents
            && !manifest.secret_data.is_empty()
        {
            self.apply_proxy_secret(agents, &manifest.secret_data).await?;
        }
        let manifest: Job = serde_json::from_value(manifest.job).map_err(kube::Error::SerdeError)?;

        let jobs = Api::<Job>::namespaced(self.client.clone(), NAMESPACE);
        let job_name = jobs.create(&PostParams::default(), &manifest).await?.name_any();
        let pod_selector = ListParams::default().labels(&format!("job-name={job_name}"));

        let offline_tolerance = if job.restarts_kubelet() { KUBELET_RESTART_TOLERANCE } else { Duration::ZERO };
        let outcome = self.wait_for_pod(node, &pod_selector, offline_tolerance).await;

        ignore_not_found(jobs.delete(&job_name, &DeleteParams::background()).await)?;
        force_delete_pods(self.client, &pod_selector).await?;
        outcome
    }

    /// All Jobs share this Secret. It belongs to the agents' DaemonSet, whose values it holds, and is deleted with it.
    async fn apply_proxy_secret(&self, agents: &DaemonSet, data: &BTreeMap<String, String>) -> kube::Result<()> {
        let labels = label::for_component(COMPONENT);
        let metadata = json!({"name": PROXY_SECRET, "labels": labels, "ownerReferences": [agents.owner_ref(&())]});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});

        let secrets = Api::<Secret>::namespaced(self.client.clone(), NAMESPACE);
        secrets.patch(PROXY_SECRET, &PatchParams::apply(COMPONENT).force(), &Patch::Apply(secret)).await?;
        Ok(())
    }

    async fn wait_for_pod(
        &self,
        node: &str,
        pod_selector: &ListParams,
        offline_tolerance: Duration,
    ) -> Result<(), NodeJobError> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), NAMESPACE);
        let started = Instant::now();
        let mut last_online = started;
        let mut pod_was_seen = false;

        loop {
            sleep(POLL_INTERVAL).await;

            match pods.list(pod_selector).await?.items.pop() {
                Some(pod) => {
                    if let Some(outcome) = outcome_of(&pod) {
                        return outcome;
                    }
                    pod_was_seen = true;
                }
                None if pod_was_seen => return Err(NodeJobError::Retryable("its Job's pod was deleted".into())),
                None => {}
            }

            if is_online(self.client, node).await? {
                last_online = Instant::now();
            } else if last_online.elapsed() > offline_tolerance {
                return Err(NodeJobError::Retryable("it is offline".into()));
            }

            let timeout = self.timeout;
            if started.elapsed() > timeout {
                return Err(NodeJobError::Retryable(if pod_was_seen {
                    format!("its Job did not finish within {timeout:?}")
                } else {
                    format!("its Job got no pod within {timeout:?}; see the Events in {NAMESPACE}")
                }));
            }
        }
    }
}

/// Returns `None` while the pod is still starting or running.
fn outcome_of(pod: &Pod) -> Option<Result<(), NodeJobError>> {
    let Some(termination) = termination_of(pod) else {
        let stuck_reason = PodInfo::describe_stuck(pod)?;
        return Some(Err(NodeJobError::Failed(stuck_reason)));
    };
    if termination.exit_code == 0 {
        return Some(Ok(()));
    }

    let cause = match &termination.message {
        Some(message) => message.trim().trim_start_matches("error: ").to_owned(),
        None => format!("its Job exited with code {}", termination.exit_code),
    };
    Some(Err(NodeJobError::Failed(cause)))
}

fn termination_of(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.first()?;
    container.state.as_ref()?.terminated.as_ref()
}

pub async fn is_online(client: &Client, node: &str) -> kube::Result<bool> {
    let node = Api::<Node>::all(client.clone()).get(node).await?;
    Ok(NodeInfo::from(node).ready)
}

/// Uses no grace period, because an offline node would never confirm the deletion.
async fn force_delete_pods(client: &Client, selector: &ListParams) -> kube::Result<()> {
    let pods = Api::<Pod>::namespaced(client.clone(), NAMESPACE);

    for pod in pods.list_metadata(selector).await? {
        ignore_not_found(pods.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await)?;
    }
    Ok(())
}

fn all_node_jobs() -> ListParams {
    ListParams::default().labels(&label::selector(COMPONENT))
}

/// Counts the Jobs of other runs, which were either interrupted or are still in progress.
pub async fn count_leftovers(client: &Client) -> kube::Result<usize> {
    let jobs = Api::<Job>::namespaced(client.clone(), NAMESPACE).list_metadata(&all_node_jobs()).await?;
    Ok(jobs.items.len())
}

/// The line of a plan that announces [`delete_leftovers`].
pub fn describe_leftovers(count: usize) -> Option<String> {
    (count > 0).then(|| format!("delete {count} Jobs of an earlier run"))
}

/// The caller must hold the lock, or this could delete the Jobs of a run in progress.
pub async fn delete_leftovers(client: &Client) -> kube::Result<()> {
    let jobs = Api::<Job>::namespaced(client.clone(), NAMESPACE);
    jobs.delete_collection(&DeleteParams::background(), &all_node_jobs()).await?;
    force_delete_pods(client, &all_node_jobs()).await
}
