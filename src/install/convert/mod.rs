//! Turns an ordinary cluster into a cloud and edge one, and back.
//!
//! Every run plans from what is there, and every step may be repeated. So a run may be killed anywhere.

mod job;
mod lock;
mod plan;
mod prechecks;
mod record;
pub mod revert;

use std::time::Duration;

use anyhow::bail;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

pub use self::job::Setback;
use self::job::{Errand, POLL, Servant};
use self::plan::{CacheStep, Names, Task, Wish};
use super::Choices;
use super::rivals;
use super::settings::Settings;
use crate::cluster::{PodFacts, describe, gone_is_fine};
use crate::keys::{self, NAMESPACE};
use crate::servant::{CacheChoices, CacheSetup, Mode};

/// Nodes by name, by labels, or both.
#[derive(Clone, Default)]
pub struct Pick {
    pub names: Option<Vec<String>>,
    pub selector: Option<String>,
}

impl Pick {
    /// `None` if neither is given.
    pub async fn resolve(&self, client: &Client) -> Result<Option<Names>, String> {
        let mut picked = self.names.as_ref().map(|lists| {
            lists.iter().flat_map(|list| keys::items(list)).map(str::to_ascii_lowercase).collect::<Names>()
        });
        if let Some(selector) = &self.selector {
            let unusable = |cause: String| format!("the selector {selector:?} {cause}");
            let selected =
                Api::<Node>::all(client.clone()).list_metadata(&ListParams::default().labels(selector)).await;
            let selected = selected.map_err(|error| unusable(format!("fails: {}", describe(error))))?;
            if selector.trim().is_empty() || selected.items.is_empty() {
                return Err(unusable("matches no node".into()));
            }
            picked.get_or_insert_default().extend(selected.iter().map(ResourceExt::name_any));
        }
        Ok(picked)
    }
}

/// How Jobs are run.
pub struct Pace {
    pub servant_image: Option<String>,
    pub parallel: usize,
    pub timeout: Duration,
}

pub trait Observer {
    /// Of the run as a whole.
    fn say(&self, line: &str);
    fn passing(&self, node: &str, news: &str);
    fn finished(&self, node: &str, outcome: Result<&str, &Setback>);
}

pub struct Conversion {
    pub client: Client,
    pub cloud: Pick,
    pub edge: Pick,
    pub autonomous: Pick,
    pub choices: Choices,
    pub cache: CacheChoices,
    pub pace: Pace,
}

pub struct Plan {
    tasks: Vec<Task>,
    /// The objects that an install would create or change.
    objects: Vec<String>,
    leftovers: usize,
    image: String,
}

impl Plan {
    /// Empty if there is nothing to do.
    pub fn lines(&self) -> Vec<String> {
        let install = match self.objects.len() {
            0 => None,
            1..=4 => Some(format!("install Holdfast on the cloud nodes: {}", self.objects.join(", "))),
            count => Some(format!("install Holdfast on the cloud nodes: {count} objects")),
        };
        let leftovers = (self.leftovers > 0).then(|| format!("delete {} Jobs of an earlier run", self.leftovers));
        install
            .into_iter()
            .chain(leftovers)
            .chain(self.tasks.iter().filter(|task| !task.is_idle()).map(Task::describe))
            .collect()
    }

    pub fn nodes(&self) -> usize {
        self.tasks.len()
    }
}

impl Conversion {
    /// Fails with every problem at once.
    pub async fn plan(&self) -> anyhow::Result<Plan> {
        let client = &self.client;
        let mut problems = Vec::from_iter(prechecks::missing_rights(client).await?);
        // Without the right to look, that is the problem.
        problems
            .extend(rivals::find(client).await.into_iter().flatten().map(|rival| format!("{rival}; {}", rivals::CURE)));
        let settings =
            Settings::resolve(Some(client), &self.choices).await.map_err(|error| problems.push(error.to_string())).ok();
        let image = settings.as_ref().and_then(|settings| settings.image.clone());
        problems.extend(
            (settings.is_some() && image.is_none()).then(|| "the agents need an image; name it with --image".into()),
        );
        let mut picked = Vec::new();
        for pick in [&self.autonomous, &self.edge, &self.cloud] {
            picked.push(pick.resolve(client).await.unwrap_or_else(|problem| {
                problems.push(problem);
                Some(Names::new())
            }));
        }
        let mut next = || picked.pop().flatten();
        let wish = Wish {
            cloud: next(),
            edge: next(),
            autonomous: next(),
            cache: self.cache.clone(),
            image: image.unwrap_or_default(),
        };
        let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await;
        let planned = nodes.map_err(|error| vec![describe(error)]).and_then(|nodes| plan::plan(&wish, &nodes.items));
        let tasks = planned.map_err(|more| problems.extend(more)).unwrap_or_default();
        let Some(settings) = settings.filter(|_| problems.is_empty()) else {
            bail!("nothing was changed, because:\n  - {}", problems.join("\n  - "));
        };
        Ok(Plan {
            tasks,
            objects: super::pending(client, &settings).await?,
            leftovers: job::count_leftovers(client).await?,
            image: wish.image,
        })
    }

    /// With nothing to do it writes nothing, and only waits for what an interrupted run did not.
    pub async fn run(&self, plan: Plan, observer: &dyn Observer) -> anyhow::Result<()> {
        if plan.lines().is_empty() {
            return self.carry_out(plan, observer).await;
        }
        let work = async {
            job::delete_leftovers(&self.client).await?;
            // Another run may have gone first.
            self.carry_out(self.plan().await?, observer).await
        };
        lock::holding(&self.client, self.pace.timeout, &|line| observer.say(line), work).await
    }

    async fn carry_out(&self, Plan { tasks, image, .. }: Plan, observer: &dyn Observer) -> anyhow::Result<()> {
        let servant = &Servant {
            client: &self.client,
            image: self.pace.servant_image.clone().unwrap_or(image),
            timeout: self.pace.timeout,
        };
        let convert_all = async |mode| {
            let converting = stream::iter(tasks.iter().filter(|task| task.mode == mode)).map(async |task| {
                let outcome = self.convert(task, servant, observer).await;
                observer.finished(&task.name, outcome.as_deref());
                outcome.is_ok()
            });
            converting.buffer_unordered(self.pace.parallel).collect::<Vec<_>>().await.contains(&true)
        };
        if !convert_all(Mode::Cloud).await {
            bail!("no cloud node is ready for the servers, so the edge nodes were left alone");
        }
        super::install_servers(&self.client, &self.choices, self.pace.timeout, &|line| observer.say(line)).await?;
        convert_all(Mode::Edge).await;
        Ok(())
    }

    async fn convert(&self, task: &Task, servant: &Servant<'_>, observer: &dyn Observer) -> Result<String, Setback> {
        let (client, name) = (&self.client, task.name.as_str());
        let offline = || Err(Setback::Later("it is offline; run this again when it is back".into()));
        if task.check && !task.online {
            return offline();
        }
        if task.check {
            observer.passing(name, "checking");
            servant.run(name, Errand::Prepare(task.mode)).await?;
        }
        if task.check || !task.edits.is_empty() {
            record::update(client, name, |node, record| {
                record.mode = task.check.then_some(task.mode).or(record.mode);
                record.note(node, &task.edits)
            })
            .await?;
        }
        if task.mode == Mode::Edge && task.online {
            self.await_agent(name, observer).await?;
        }
        match &task.cache {
            Some(_) if !task.online => return offline(),
            Some(CacheStep::Install(setup)) => {
                observer.passing(name, "installing the cache");
                note_cache(client, name, Some(setup), false).await?;
                servant.run(name, Errand::InstallCache(setup)).await?;
                note_cache(client, name, Some(setup), true).await?;
            }
            Some(CacheStep::Remove(setup)) => remove_cache(servant, name, setup, observer).await?,
            None => {}
        }
        let kind = match task.mode {
            Mode::Cloud => "a cloud node",
            Mode::Edge if task.online => "an edge node, connected",
            Mode::Edge => "an edge node, offline",
        };
        Ok(format!("{}{kind}", if task.is_idle() { "already " } else { "" }))
    }

    /// Also moves away a server that is still on the node.
    async fn await_agent(&self, node: &str, observer: &dyn Observer) -> Result<(), Setback> {
        let (pods, started) = (Api::<Pod>::namespaced(self.client.clone(), NAMESPACE), Instant::now());
        let of = |component| {
            ListParams::default().labels(&keys::label::selecting(component)).fields(&format!("spec.nodeName={node}"))
        };
        for server in pods.list_metadata(&of("server")).await? {
            gone_is_fine(pods.delete(&server.name_any(), &DeleteParams::default()).await)?;
        }
        for round in 0.. {
            let agents = pods.list(&of("agent")).await?;
            // An agent is ready only while it is connected.
            if agents.iter().map(PodFacts::from).any(|agent| agent.ready && !agent.terminating) {
                break;
            }
            if round == 0 {
                observer.passing(node, "waiting for its agent to connect");
            }
            if !crate::cluster::NodeFacts::from(Api::<Node>::all(self.client.clone()).get(node).await?).ready {
                return Err(Setback::Later("it went offline before its agent connected".into()));
            }
            if started.elapsed() > self.pace.timeout {
                let cause = agents.iter().find_map(PodFacts::stall_of).unwrap_or("see its log".into());
                return Err(Setback::Later(format!(
                    "its agent did not connect within {:?}: {cause}",
                    self.pace.timeout
                )));
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}

async fn note_cache(client: &Client, node: &str, setup: Option<&CacheSetup>, ready: bool) -> kube::Result<()> {
    record::update(client, node, |_, record| {
        (record.cache, record.cache_ready) = (setup.cloned(), ready);
        Vec::new()
    })
    .await
}

async fn remove_cache(
    servant: &Servant<'_>,
    node: &str,
    setup: &CacheSetup,
    observer: &dyn Observer,
) -> Result<(), Setback> {
    observer.passing(node, "removing the cache");
    note_cache(servant.client, node, Some(setup), false).await?;
    servant.run(node, Errand::RemoveCache(setup)).await?;
    Ok(note_cache(servant.client, node, None, false).await?)
}
