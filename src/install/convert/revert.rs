//! Undoes a conversion. The record on a Node goes last, so that an interrupted run is found again.

use anyhow::{anyhow, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use super::job::{self, Errand, POLL, Servant, Setback};
use super::plan::{Names, is_pinned};
use super::record::{self, Record, value};
use super::{Observer, Pace, Pick, lock, remove_cache};
use crate::cluster::NodeFacts;
use crate::install::harm::{self, Harm};
use crate::install::settings::Settings;
use crate::keys::node::{AUTONOMY, AUTONOMY_DURATION, CLOUD, CONVERTED, EDGE};
use crate::keys::{NAMESPACE, label};
use crate::node::autonomy::{self, Autonomy};
use crate::node::port_record;

pub struct Reversion {
    pub client: Client,
    pub nodes: Pick,
    pub pace: Pace,
}

struct Task {
    name: String,
    online: bool,
    record: Record,
    /// As the node will be afterwards.
    edge: bool,
    autonomous: bool,
    pinned: bool,
}

pub struct Plan {
    tasks: Vec<Task>,
    /// The cloud nodes, if the last of them loses the label that the servers go by.
    server_nodes: Option<Names>,
    leftovers: usize,
    pub harm: Harm,
}

impl Plan {
    pub fn lines(&self) -> Vec<String> {
        let servers = self.server_nodes.iter().map(|names| {
            format!("keep the servers on {} by name; holdfast install --server-nodes= lifts that", join(names))
        });
        let leftovers = (self.leftovers > 0).then(|| format!("delete {} Jobs of an earlier run", self.leftovers));
        let tasks = self.tasks.iter().map(|task| {
            let cache = if task.record.cache.is_some() { "remove the cache, which restarts its kubelet; " } else { "" };
            format!(
                "{}: {cache}take back what convert set{}",
                task.name,
                if task.edge { ", but not the edge label, which you set" } else { "" }
            )
        });
        servers.chain(leftovers).chain(tasks).collect()
    }

    pub fn nodes(&self) -> usize {
        self.tasks.len()
    }
}

fn join(names: &Names) -> String {
    Vec::from_iter(names.iter().map(String::as_str)).join(",")
}

fn task(node: &Node) -> Option<Task> {
    let record = Record::of(node)?;
    let edits = record.clone().take_back(node);
    let after =
        |key| edits.iter().find(|(edited, _)| *edited == key).map_or(value(node, key), |(_, value)| value.as_deref());
    let edge = after(EDGE) == Some("true");
    let autonomous = edge && Autonomy::read(after(AUTONOMY), after(AUTONOMY_DURATION)).is_on();
    Some(Task {
        name: node.name_any(),
        online: NodeFacts::from(node.clone()).ready,
        edge,
        autonomous,
        pinned: after(CLOUD) == Some("true"),
        record,
    })
}

impl Reversion {
    pub async fn plan(&self) -> anyhow::Result<Plan> {
        let picked = self.nodes.resolve(&self.client).await.map_err(|problem| anyhow!(problem))?;
        let nodes = Api::<Node>::all(self.client.clone()).list(&ListParams::default()).await?.items;
        let unknown = &picked.clone().unwrap_or_default() - &nodes.iter().map(Node::name_any).collect();
        ensure!(unknown.is_empty(), "nothing was changed: this cluster has no Node {}", join(&unknown));
        let tasks: Vec<_> = nodes
            .iter()
            .filter(|node| picked.as_ref().is_none_or(|names| names.contains(&node.name_any())))
            .filter_map(task)
            .collect();

        let whose = |test: fn(&Task) -> bool| {
            tasks.iter().filter(|task| test(task)).map(|task| task.name.clone()).collect::<Names>()
        };
        let pinned: Names = nodes.iter().filter(|node| is_pinned(node)).map(Node::name_any).collect();
        let server_nodes = (!pinned.is_empty() && pinned.is_subset(&whose(|task| !task.pinned))).then_some(pinned);
        let mut harm = Harm::default();
        let is_edge = |node: &&Node| value(node, EDGE) == Some("true");
        if !(&nodes.iter().filter(is_edge).map(Node::name_any).collect::<Names>() & &whose(|task| !task.edge))
            .is_empty()
        {
            harm = harm::to_daemon_sets(&self.client, "so pods on reverted nodes are replaced without asking the node")
                .await?;
        }
        harm.add_evictions(&self.client, whose(|task| !task.online && !task.autonomous)).await?;
        Ok(Plan { tasks, server_nodes, leftovers: job::count_leftovers(&self.client).await?, harm })
    }

    pub async fn run(&self, observer: &dyn Observer) -> anyhow::Result<()> {
        let client = &self.client;
        let work = async {
            job::delete_leftovers(client).await?;
            let Plan { tasks, server_nodes, .. } = self.plan().await?;
            let installed = Settings::resolve(Some(client), &Default::default()).await.ok();
            if let Some(names) = server_nodes.filter(|_| installed.as_ref().is_some_and(|settings| settings.pinned)) {
                crate::install::place_servers(client, join(&names), &|line| observer.say(line)).await?;
            }
            let image = self.pace.servant_image.clone().or(installed.and_then(|settings| settings.image));
            let servant = image.map(|image| Servant { client, image, timeout: self.pace.timeout });
            let reverting = stream::iter(&tasks).map(async |task| {
                observer.finished(&task.name, self.revert(task, servant.as_ref(), observer).await.as_deref());
            });
            reverting.buffer_unordered(self.pace.parallel).collect::<()>().await;
            Ok(())
        };
        // After an uninstall, the namespace is there for the lock and the Jobs alone.
        let namespaces = Api::<Namespace>::all(client.clone());
        let is_borrowed = namespaces.get_metadata_opt(NAMESPACE).await?.is_none();
        let result = lock::holding(client, self.pace.timeout, &|line| observer.say(line), work).await;
        if is_borrowed && Settings::resolve(Some(client), &Default::default()).await.is_err() {
            namespaces.delete(NAMESPACE, &Default::default()).await?;
        }
        result
    }

    async fn revert(
        &self,
        task: &Task,
        servant: Option<&Servant<'_>>,
        observer: &dyn Observer,
    ) -> Result<String, Setback> {
        let (client, name) = (&self.client, task.name.as_str());
        match (&task.record.cache, servant) {
            (Some(_), _) if !task.online => {
                return Err(Setback::Later("it is offline, and its cache must go first".into()));
            }
            (Some(_), None) => return Err(Setback::Failed("removing its cache needs --node-servant-image".into())),
            (Some(setup), Some(servant)) => remove_cache(servant, name, setup, observer).await?,
            (None, _) => {}
        }
        record::update(client, name, |node, record| record.take_back(node)).await?;
        if !task.autonomous {
            autonomy::restore(client, Some(name)).await?;
        }
        let mut remark = String::new();
        if !task.edge && task.record.mode != Some(crate::servant::Mode::Cloud) {
            port_record::restore(client, Some(name)).await?;
            let cleaned = match servant.filter(|_| task.online) {
                Some(servant) => self.clean_up(servant, name, observer).await,
                None => Err(Setback::Later("no Job can run there now".into())),
            };
            if let Err(Setback::Later(cause) | Setback::Failed(cause)) = cleaned {
                remark = format!("; the agent's files stay in {}: {cause}", crate::keys::STATE_DIR);
            }
        }
        record::update(client, name, |_, _| vec![(CONVERTED, None)]).await?;
        Ok(format!("reverted{remark}"))
    }

    async fn clean_up(&self, servant: &Servant<'_>, node: &str, observer: &dyn Observer) -> Result<(), Setback> {
        observer.passing(node, "removing the agent's files");
        let agent = ListParams::default().labels(&label::selecting("agent")).fields(&format!("spec.nodeName={node}"));
        let (pods, started) = (Api::<Pod>::namespaced(self.client.clone(), NAMESPACE), Instant::now());
        while !pods.list_metadata(&agent).await?.items.is_empty() {
            if started.elapsed() > self.pace.timeout.min(std::time::Duration::from_secs(60)) {
                return Err(Setback::Later("its agent has not stopped".into()));
            }
            sleep(POLL).await;
        }
        servant.run(node, Errand::CleanUp).await
    }
}
