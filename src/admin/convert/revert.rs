//! Runs `holdfast revert`, which undoes a conversion but leaves Holdfast installed.
//!
//! On each node it removes the kubelet proxy, restores the labels and annotations, and removes the agent's files and
//! the `holdfast` command. The Node's record is deleted last, so that a run after an interruption finds the node again.

use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::DeleteParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep};
use tracing::{Instrument, info_span};

use super::command::{CommandStep, InstalledCommand};
use super::node_job::{self, JobRunner, NodeJob, NodeJobError};
use super::revert_plan::{RevertPlan, RevertTask};
use super::selection::{NodeSelection, join};
use super::{Observer, POLL_INTERVAL, RunOptions, cache, dns, lock, pods_on_node, record};
use crate::admin::install::settings::{Settings, SettingsError};
use crate::admin::install::{self, Choices};
use crate::control_plane::node::{autonomy, kubelet_port};
use crate::edge::node_setup::WorkingMode;
use crate::k8s::ignore_not_found;
use crate::keys::node::CONVERTED;
use crate::keys::{NAMESPACE, STATE_DIR};

/// The longest wait for an agent's pod to stop after its node has lost the edge label.
const AGENT_STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Reversion {
    pub client: Client,
    pub nodes: NodeSelection,
    pub options: RunOptions,
}

impl Reversion {
    pub async fn plan(&self) -> anyhow::Result<RevertPlan> {
        RevertPlan::compute(&self.client, &self.nodes).await
    }

    pub async fn run(&self, observer: &dyn Observer) -> anyhow::Result<()> {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let namespace_existed = namespaces.get_metadata_opt(NAMESPACE).await?.is_some();

        let report = |line: &str| observer.cluster_step(line);
        let work = async {
            install::create_namespace(&self.client, self.options.timeout, &report).await?;
            lock::with_lock(&self.client, self.options.timeout, &report, self.execute(observer)).await
        };
        let result = work.await;

        if namespace_existed {
            return result;
        }
        let removed = self.remove_namespace_unless_installed().await;
        result
            .and(removed.with_context(|| format!("the namespace {NAMESPACE}, which this run created, was not removed")))
    }

    /// After an uninstall, a run creates the namespace just for the lock and the Jobs. But someone may have installed
    /// Holdfast in the meantime.
    async fn remove_namespace_unless_installed(&self) -> anyhow::Result<()> {
        if installed_settings(&self.client).await?.is_none() {
            let namespaces = Api::<Namespace>::all(self.client.clone());
            ignore_not_found(namespaces.delete(NAMESPACE, &DeleteParams::default()).await)?;
        }
        Ok(())
    }

    async fn execute(&self, observer: &dyn Observer) -> anyhow::Result<()> {
        let client = &self.client;
        node_job::delete_leftovers(client).await?;
        // Another run may have changed the cluster while this one waited for the lock.
        let plan = self.plan().await?;

        // A failed read must stop the run. Otherwise the servers could be left selecting a label that no node has.
        let installed = installed_settings(client).await?;
        let servers_select_cloud_label = installed.as_ref().is_some_and(|settings| settings.pinned);
        if servers_select_cloud_label && let Some(names) = &plan.server_nodes {
            install::set_server_nodes(client, join(names, ","), &|line| observer.cluster_step(line)).await?;
        }

        let pull_secret = installed.as_ref().and_then(|settings| settings.image_pull_secret.clone());
        let image = self.options.job_image.clone().or(installed.and_then(|settings| settings.image));
        let jobs = image.map(|image| JobRunner { client, image, pull_secret, timeout: self.options.timeout });

        let reversions = stream::iter(&plan.tasks).map(async |task| {
            let span = info_span!("revert_node", node = %task.name);
            let outcome = self.revert_node(task, jobs.as_ref(), observer).instrument(span).await;
            observer.node_finished(&task.name, outcome.as_deref());
        });
        reversions.buffer_unordered(self.options.parallel).collect::<()>().await;

        if plan.tasks.iter().any(|task| task.record.cache.is_some()) {
            dns::remove_if_unused(client).await.context("cannot delete the DNS DaemonSet")?;
        }
        Ok(())
    }

    /// Returns a description of the node's new state. `jobs` is `None` if no image is known to run Jobs with.
    async fn revert_node(
        &self,
        task: &RevertTask,
        jobs: Option<&JobRunner<'_>>,
        observer: &dyn Observer,
    ) -> Result<String, NodeJobError> {
        let client = &self.client;
        let name = task.name.as_str();

        if let Some(setup) = &task.record.cache {
            if !task.online {
                return Err(NodeJobError::Retryable(
                    "it is offline, and its kubelet proxy must be removed first".into(),
                ));
            }
            let Some(jobs) = jobs else {
                return Err(NodeJobError::Failed("removing its kubelet proxy needs --node-servant-image".into()));
            };
            cache::remove(jobs, name, setup, observer).await?;
        }

        record::update(client, name, |node, record| record.undo(node)).await?;
        if !task.stays_autonomous {
            autonomy::restore(client, Some(name)).await?;
        }

        let mut state = "reverted".to_owned();
        let was_cloud_node = task.record.mode == Some(WorkingMode::Cloud);
        if !task.stays_edge && !was_cloud_node {
            kubelet_port::restore(client, Some(name)).await?;

            // Leftover files do no harm, so they do not fail the node.
            if let Err(cause) = self.remove_agent_files(task, jobs, observer).await {
                state += &format!("; the agent's files stay in {STATE_DIR}: {cause}");
            }
        }

        if let Some(path) = task.record.command.as_ref().and_then(InstalledCommand::path) {
            state += &match jobs.filter(|_| task.online) {
                Some(jobs) => CommandStep { previous: task.record.command.clone(), wanted: None }.run(jobs, name).await,
                None => format!("; {} stays", path.display()),
            };
        }

        record::update(client, name, |_, _| vec![(CONVERTED, None)]).await?;
        Ok(state)
    }

    async fn remove_agent_files(
        &self,
        task: &RevertTask,
        jobs: Option<&JobRunner<'_>>,
        observer: &dyn Observer,
    ) -> Result<(), NodeJobError> {
        if !task.online {
            return Err(NodeJobError::Retryable("the node is offline".into()));
        }
        let Some(jobs) = jobs else {
            return Err(NodeJobError::Retryable("removing them needs --node-servant-image".into()));
        };

        observer.node_step(&task.name, "removing the agent's files");
        self.wait_for_agent_to_stop(&task.name).await?;
        jobs.run(&task.name, NodeJob::CleanUp).await
    }

    /// A running agent would write its files again.
    async fn wait_for_agent_to_stop(&self, node: &str) -> Result<(), NodeJobError> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), NAMESPACE);
        let agents = pods_on_node("agent", node);
        let timeout = self.options.timeout.min(AGENT_STOP_TIMEOUT);
        let started = Instant::now();

        while !pods.list_metadata(&agents).await?.items.is_empty() {
            if started.elapsed() > timeout {
                return Err(NodeJobError::Retryable("its agent has not stopped".into()));
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

/// Returns `None` only if Holdfast is certainly not installed. Settings that are unreadable or invalid are an error.
async fn installed_settings(client: &Client) -> Result<Option<Settings>, SettingsError> {
    match Settings::resolve(Some(client), &Choices::default()).await {
        Ok(settings) => Ok(Some(settings)),
        Err(SettingsError::NotInstalled) => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    use kube::client::Body;
    use serde_json::{Value, json};

    use super::*;
    use crate::keys::object::SETTINGS;

    struct Silent;

    impl Observer for Silent {
        fn cluster_step(&self, _: &str) {}
        fn node_step(&self, _: &str, _: &str) {}
        fn node_finished(&self, _: &str, _: Result<&str, &NodeJobError>) {}
    }

    fn failure(code: u16, reason: &str) -> (u16, Value) {
        (code, json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason}))
    }

    /// Runs a revert that finds no namespace and then fails. A read of the settings gets the response `settings`.
    async fn deletes_the_namespace(settings: (u16, Value)) -> bool {
        let was_deleted = Arc::new(AtomicBool::new(false));
        let deleted = was_deleted.clone();
        let respond = move |request: http::Request<Body>| {
            let path = request.uri().path();
            let (code, body) = match request.method().as_str() {
                "GET" if path == "/version" => (200, json!({"major": "1", "minor": "34"})),
                "GET" if path == "/api/v1/nodes" => (200, json!({"metadata": {}, "items": []})),
                "GET" if path.ends_with(SETTINGS) => settings.clone(),
                "DELETE" if path.ends_with(NAMESPACE) => {
                    deleted.store(true, Ordering::Relaxed);
                    (200, json!({"kind": "Status", "status": "Success"}))
                }
                "GET" => failure(404, "NotFound"),
                _ => failure(403, "Forbidden"),
            };
            let response = http::Response::builder().status(code).body(Body::from(body.to_string().into_bytes()));
            std::future::ready(Ok::<_, Infallible>(response.unwrap()))
        };

        let reversion = Reversion {
            client: Client::new(tower::service_fn(respond), "default"),
            nodes: NodeSelection::default(),
            options: RunOptions { job_image: None, parallel: 1, timeout: Duration::from_secs(1) },
        };
        reversion.run(&Silent).await.unwrap_err();
        was_deleted.load(Ordering::Relaxed)
    }

    #[tokio::test]
    async fn namespace_is_deleted_only_if_holdfast_is_certainly_not_installed() {
        let stored =
            |data: Value| (200, json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {}, "data": data}));

        assert!(deletes_the_namespace(failure(404, "NotFound")).await);
        assert!(!deletes_the_namespace(stored(json!({"image": "holdfast"}))).await, "installed");
        assert!(!deletes_the_namespace(failure(500, "InternalError")).await, "unreadable");
        assert!(!deletes_the_namespace(stored(json!({"image": "holdfast", "allow-ports": "x"}))).await, "invalid");
    }
}
