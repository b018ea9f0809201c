//! Plans and runs `holdfast convert`.
//!
//! A run converts the cloud nodes first, because the servers may run only there. It then installs Holdfast, and
//! finally converts the edge nodes, whose agents need the servers. A node that fails does not hold up the others.

use std::collections::HashMap;

use anyhow::{Context, bail};
use futures::future::OptionFuture;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};
use tracing::{Instrument, info_span};

use super::disruption::{self, NodeChange};
use super::dns::{self, DnsPlan};
use super::node_job::{self, JobRunner, NodeJob, NodeJobError};
use super::plan::{self, CacheStep, DesiredState, EdgeTaint, NodeTask};
use super::selection::{NodeNames, NodeSelection};
use super::{Observer, POLL_INTERVAL, RunOptions, cache, lock, pods_on_node, prechecks, record};
use crate::admin::install::settings::Settings;
use crate::admin::install::{self, Choices, Waiter, objects, openyurt, owner, pull_secret};
use crate::admin::{edge_services, kubelet_proxies};
use crate::edge::node_setup::{CacheOptions, WorkingMode};
use crate::k8s::{NodeInfo, PodInfo, describe_error, ignore_not_found};
use crate::keys::node::OFFLINE_REBOOT;
use crate::keys::{KUBE_SYSTEM, NAMESPACE, object};

/// The plan lists up to this many objects by name, and only counts them if there are more.
const MAX_LISTED_OBJECTS: usize = 4;

#[derive(Clone)]
pub struct Conversion {
    pub client: Client,
    pub cloud: NodeSelection,
    pub edge: NodeSelection,
    pub autonomous: NodeSelection,
    pub edge_taint: Option<EdgeTaint>,
    pub site: Option<String>,
    pub command_dir: Option<String>,
    pub choices: Choices,
    /// Leaves the installation as it is. That is also done if Helm, Argo CD or Flux manages it.
    pub nodes_only: bool,
    pub cache: CacheOptions,
    pub options: RunOptions,
}

pub struct ConversionPlan {
    tasks: Vec<NodeTask>,
    /// The objects that an install would create or change.
    pending_objects: Vec<String>,
    dns: DnsPlan,
    leftover_jobs: usize,
    installs: bool,
    settings: Settings,
    pub warnings: Vec<String>,
}

/// A pod that a converted node must have, and the words for it in messages.
struct AwaitedPod {
    namespace: &'static str,
    component: &'static str,
    name: &'static str,
    verb: &'static str,
}

impl AwaitedPod {
    const AGENT: Self = Self { namespace: NAMESPACE, component: "agent", name: "agent", verb: "connect" };
    const DNS: Self = Self { namespace: KUBE_SYSTEM, component: dns::COMPONENT, name: "DNS pod", verb: "start" };
}

impl ConversionPlan {
    /// Returns one line for each step, or nothing if there is nothing to change.
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();

        if !self.pending_objects.is_empty() {
            let objects = match self.pending_objects.len() {
                ..=MAX_LISTED_OBJECTS => self.pending_objects.join(", "),
                count => format!("{count} objects"),
            };
            lines.push(format!("install Holdfast on the cloud nodes: {objects}"));
        }
        lines.extend(self.dns.pending.iter().map(|dns| format!("copy the cluster's CoreDNS to {}", dns.title())));
        lines.extend(node_job::describe_leftovers(self.leftover_jobs));
        lines.extend(self.tasks.iter().filter(|task| !task.is_noop()).map(NodeTask::describe));
        lines
    }

    pub fn node_count(&self) -> usize {
        self.tasks.len()
    }
}

impl Conversion {
    /// Runs the prechecks and computes the plan. An error lists every problem, so that all can be fixed at once.
    pub async fn plan(&self) -> anyhow::Result<ConversionPlan> {
        let client = &self.client;
        let mut problems = Vec::new();

        // If this cannot be read, the checks below say why.
        let owner = owner::find(client).await.unwrap_or_default();
        let installs = !self.nodes_only && owner.is_none();
        problems.extend(prechecks::missing_permissions(client, installs).await?);
        problems.extend(pull_secret::check(client, &self.choices).await.err().map(|error| format!("{error:#}")));
        if !installs {
            problems.extend(self.check_no_setting_changes(owner.as_ref().map(|owner| owner.tool)).await);
        }

        // If the Deployments cannot be listed for lack of permission, the check above has already said so.
        let managers = openyurt::find_active_managers(client).await.unwrap_or_default();
        problems.extend(managers.iter().map(|manager| format!("{manager}; {}", openyurt::REMEDIATION)));

        let settings = Settings::resolve(Some(client), &self.choices).await;
        let image = settings.as_ref().ok().and_then(|settings| settings.image.clone());
        match &settings {
            Err(error) => problems.push(error.to_string()),
            Ok(_) if image.is_none() => problems.push("the agents need an image; name it with --image".into()),
            Ok(_) => {}
        }

        let desired = DesiredState {
            autonomous: self.resolve_selection(&self.autonomous, &mut problems).await,
            edge: self.resolve_selection(&self.edge, &mut problems).await,
            cloud: self.resolve_selection(&self.cloud, &mut problems).await,
            cache: self.cache.clone(),
            image: image.unwrap_or_default(),
            edge_taint: self.edge_taint,
            site: self.site.clone(),
            command_dir: self.command_dir.clone(),
            using_cache: kubelet_proxies::nodes_using_one(client).await.unwrap_or_else(|error| {
                problems.push(describe_error(error));
                NodeNames::new()
            }),
        };

        let (mut nodes, mut tasks) = (Vec::new(), Vec::new());
        match Api::<Node>::all(client.clone()).list(&ListParams::default()).await {
            Ok(listed) => match plan::plan(&desired, &listed.items) {
                Ok(planned) => (nodes, tasks) = (listed.items, planned),
                Err(plan_problems) => problems.extend(plan_problems),
            },
            Err(error) => problems.push(describe_error(error)),
        }

        if !problems.is_empty() {
            bail!("nothing was changed, because:\n  - {}", problems.join("\n  - "));
        }

        let mut dns =
            if will_have_a_cache(&nodes, &tasks) { DnsPlan::compute(client).await } else { DnsPlan::default() };
        let mut warnings = workload_warnings(client, nodes, &tasks).await?;
        warnings.append(&mut dns.warnings);
        if let Some(owner) = owner.filter(|owner| !owner.is_pinned) {
            warnings.push(format!(
                "{} manages the installation, so only the nodes are changed; afterwards, set the chart's value pinned to \
                 true, which keeps the servers and the gateways on the cloud nodes",
                owner.tool
            ));
        }

        let settings = settings?;
        let pending_objects = if installs { install::pending_objects(client, &settings).await? } else { Vec::new() };
        let leftover_jobs = node_job::count_leftovers(client).await?;
        Ok(ConversionPlan { tasks, pending_objects, dns, leftover_jobs, installs, settings, warnings })
    }

    /// For a run that leaves the installation as it is: a flag that it would have to ignore is a problem.
    async fn check_no_setting_changes(&self, tool: Option<&str>) -> Option<String> {
        let resolve = async |choices: Choices| Settings::resolve(Some(&self.client), &choices).await;
        let Ok(installed) = resolve(Choices::default()).await else {
            return tool.is_none().then(|| "--nodes-only needs an installation; run holdfast install first".into());
        };
        let wanted = resolve(Choices { pin: false, ..self.choices.clone() }).await.ok()?;

        let differs = |key: &&str| wanted.values.get(*key) != installed.values.get(*key);
        let flags: Vec<_> = wanted.overriding.iter().copied().filter(differs).map(|key| format!("--{key}")).collect();
        let fix =
            tool.map_or("use holdfast install".to_owned(), |tool| format!("change it with {tool}, which manages it"));
        (!flags.is_empty()).then(|| format!("{} would change the installation; {fix}", flags.join(" and ")))
    }

    /// A selection that fails counts as empty, so that planning can continue and find the other problems.
    async fn resolve_selection(&self, selection: &NodeSelection, problems: &mut Vec<String>) -> Option<NodeNames> {
        selection.resolve(&self.client).await.unwrap_or_else(|error| {
            problems.push(error.to_string());
            Some(NodeNames::new())
        })
    }

    pub async fn run(&self, plan: ConversionPlan, observer: &dyn Observer) -> anyhow::Result<()> {
        // With nothing to change, the run writes nothing, not even the lock. It still waits for the servers and the
        // agents, in case an earlier run was interrupted while it waited.
        if plan.describe().is_empty() {
            return self.execute(plan, observer).await;
        }

        let work = async {
            node_job::delete_leftovers(&self.client).await?;
            // Another run may have changed the cluster while this one waited for the lock.
            let current_plan = self.plan().await?;
            self.execute(current_plan, observer).await
        };
        let report = |line: &str| observer.cluster_step(line);
        if plan.installs {
            install::create_namespace(&self.client, self.options.timeout, &report).await?;
        }
        lock::with_lock(&self.client, self.options.timeout, &report, work).await
    }

    async fn execute(&self, plan: ConversionPlan, observer: &dyn Observer) -> anyhow::Result<()> {
        let timeout = self.options.timeout;
        let image = self.options.job_image.clone().or(plan.settings.image.clone()).unwrap_or_default();
        let jobs =
            JobRunner { client: &self.client, image, pull_secret: plan.settings.image_pull_secret.clone(), timeout };
        let (cloud_tasks, edge_tasks): (Vec<_>, Vec<_>) =
            plan.tasks.into_iter().partition(|task| task.mode == WorkingMode::Cloud);

        let ready_cloud_nodes = self.convert_nodes(&cloud_tasks, &jobs, &plan.dns, observer).await;
        if ready_cloud_nodes == 0 {
            bail!("no cloud node is ready for the servers, so the edge nodes were not changed");
        }

        let report = |line: &str| observer.cluster_step(line);
        let waiter = || Waiter::new(&self.client, timeout, &report);
        if plan.installs {
            install::install_without_waiting_for_agents(&self.client, &self.choices, timeout, &report).await?;
        } else {
            waiter().until_servers_run(&plan.settings).await?;
        }

        objects::apply_all(&self.client, plan.dns.pending.as_slice(), &report).await?;
        self.convert_nodes(&edge_tasks, &jobs, &plan.dns, observer).await;
        if cloud_tasks.iter().chain(&edge_tasks).any(|task| matches!(task.cache, Some(CacheStep::Remove(_)))) {
            dns::remove_if_unused(&self.client).await.context("cannot delete the DNS DaemonSet")?;
        }

        waiter().until_daemon_sets_connect(&[object::GATEWAY]).await;
        Ok(())
    }

    /// Reports each node's outcome to the observer, and returns how many succeeded.
    async fn convert_nodes(
        &self,
        tasks: &[NodeTask],
        jobs: &JobRunner<'_>,
        dns: &DnsPlan,
        observer: &dyn Observer,
    ) -> usize {
        let conversions = stream::iter(tasks).map(async |task| {
            let span = info_span!("convert_node", node = %task.name);
            let outcome = self.convert_node(task, jobs, dns, observer).instrument(span).await;
            observer.node_finished(&task.name, outcome.as_deref());
            outcome.is_ok()
        });

        let outcomes: Vec<bool> = conversions.buffer_unordered(self.options.parallel).collect().await;
        outcomes.into_iter().filter(|succeeded| *succeeded).count()
    }

    /// Returns a description of the node's new state.
    async fn convert_node(
        &self,
        task: &NodeTask,
        jobs: &JobRunner<'_>,
        dns: &DnsPlan,
        observer: &dyn Observer,
    ) -> Result<String, NodeJobError> {
        let name = task.name.as_str();
        let offline = || NodeJobError::Retryable("it is offline; run this again when it is back".into());

        if task.needs_prepare_job {
            if !task.online {
                return Err(offline());
            }
            observer.node_step(name, "checking");
            jobs.run(name, NodeJob::Prepare(task.mode)).await?;
        }

        if task.needs_prepare_job || !task.edits.is_empty() {
            record::update(&self.client, name, |node, record| task.record_in(node, record)).await?;
        }

        let connect_agent = async {
            if task.mode == WorkingMode::Edge && task.online {
                self.delete_servers_on(name).await?;
                // An agent is ready only while it is connected.
                self.wait_for_pod(name, AwaitedPod::AGENT, observer).await?;
            }
            Ok::<_, NodeJobError>(())
        };
        let install_command = OptionFuture::from(task.command.as_ref().map(|step| step.run(jobs, name)));
        let (connected, remark) = tokio::join!(connect_agent, install_command);
        connected?;

        match &task.cache {
            Some(_) if !task.online => return Err(offline()),
            Some(CacheStep::Install(setup)) => {
                cache::install(jobs, name, setup, observer).await?;
                if dns.is_expected {
                    self.wait_for_pod(name, AwaitedPod::DNS, observer).await?;
                }
            }
            Some(CacheStep::Remove(setup)) => cache::remove(jobs, name, setup, observer).await?,
            None => {}
        }

        let state = match task.mode {
            WorkingMode::Cloud => "a cloud node",
            WorkingMode::Edge if task.online => "an edge node, connected",
            WorkingMode::Edge => "an edge node, offline",
        };
        Ok(if task.is_noop() { format!("already {state}") } else { state.to_owned() + &remark.unwrap_or_default() })
    }

    /// Node affinity does not move a running pod, so a server would otherwise stay on a node that is now an edge node.
    async fn delete_servers_on(&self, node: &str) -> kube::Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), NAMESPACE);

        for server in pods.list_metadata(&pods_on_node("server", node)).await? {
            ignore_not_found(pods.delete(&server.name_any(), &DeleteParams::default()).await)?;
        }
        Ok(())
    }

    async fn wait_for_pod(&self, node: &str, pod: AwaitedPod, observer: &dyn Observer) -> Result<(), NodeJobError> {
        let AwaitedPod { namespace, component, name, verb } = pod;
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let timeout = self.options.timeout;
        let started = Instant::now();
        let mut has_reported = false;

        loop {
            let found = pods.list(&pods_on_node(component, node)).await?;
            if found.iter().map(PodInfo::from).any(|pod| pod.ready && !pod.terminating) {
                return Ok(());
            }

            if !has_reported {
                observer.node_step(node, &format!("waiting for its {name} to {verb}"));
                has_reported = true;
            }

            if !node_job::is_online(&self.client, node).await? {
                return Err(NodeJobError::Retryable(format!("it went offline before its {name} {verb}ed")));
            }
            if started.elapsed() > timeout {
                let cause = found.iter().find_map(PodInfo::describe_stuck).unwrap_or(format!("see the {name}'s log"));
                return Err(NodeJobError::Retryable(format!("its {name} did not {verb} within {timeout:?}: {cause}")));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Whether any node has the kubelet proxy once the tasks are done.
fn will_have_a_cache(nodes: &[Node], tasks: &[NodeTask]) -> bool {
    let steps: HashMap<_, _> = tasks.iter().filter_map(|task| Some((&task.name, task.cache.as_ref()?))).collect();
    nodes.iter().any(|node| match steps.get(&node.name_any()) {
        Some(step) => matches!(step, CacheStep::Install(_)),
        None => node.labels().contains_key(OFFLINE_REBOOT),
    })
}

/// What the tasks would do to the pods on their nodes, and to the Services of those pods.
async fn workload_warnings(client: &Client, nodes: Vec<Node>, tasks: &[NodeTask]) -> kube::Result<Vec<String>> {
    let tasks: HashMap<_, _> = tasks.iter().filter(|task| !task.is_noop()).map(|task| (&task.name, task)).collect();
    if tasks.is_empty() {
        return Ok(Vec::new());
    }

    let (mut changes, mut nodes_afterwards) = (Vec::new(), Vec::new());
    for node in nodes {
        let Some(task) = tasks.get(&node.name_any()) else {
            nodes_afterwards.push(NodeInfo::from(node));
            continue;
        };
        let after = NodeInfo::from(record::with_edits(&node, task.edits.clone()));
        nodes_afterwards.push(after.clone());
        changes.push(NodeChange { before: node.into(), after, restarts_kubelet: task.cache.is_some() });
    }

    let pods = Api::<Pod>::all(client.clone()).list(&ListParams::default()).await?.items;
    let mut warnings = disruption::warnings(client, &changes, &pods).await?;
    let services = edge_services::check(client, &nodes_afterwards, &pods).await?;
    warnings.extend(services.into_iter().map(|message| format!("{message}; {}", edge_services::REMEDIATION)));
    Ok(warnings)
}
