//! The agent's connection to a server, and the streams that the server opens on it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::outbox::Entry;
use super::{Agent, inhibit, local_api};
use crate::cluster::Backoff;
use crate::pki::{Roots, tls};
use crate::tunnel::link::{self, Incoming};
use crate::tunnel::wire::{self, Hello, path};
use crate::tunnel::{Address, Stream, dial};
use crate::upgrade::wire::{Answer, MAX_POD_LIST, Question, ToAgent, ToServer};
use crate::upgrade::{Order, Verb};
use crate::{disk, keys};

/// Time for the server to record the turn and delete the pod.
const CONSENT: Duration = Duration::from_secs(8);
/// A move to another replica does not make the agent unready.
const READY_GRACE: Duration = Duration::from_secs(15);
const REDELIVER: Duration = Duration::from_secs(2);

/// Every file is read again at each dial, since the kubelet renews them.
#[derive(clap::Args)]
pub struct Dialing {
    /// Folder with the files ca.crt and tunnel-address, as in the ConfigMap holdfast-connection
    #[arg(long, value_name = "FOLDER", default_value = "/etc/holdfast/connection")]
    connection_dir: PathBuf,
    /// Where to dial, in place of that folder's tunnel-address
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    tunnel_address: Vec<Address>,
    /// File with the pod's service account token for the audience holdfast.dev/tunnel
    #[arg(long, value_name = "FILE", default_value = "/etc/holdfast/credential/token")]
    token_file: PathBuf,
    /// In place of a token: files with the kubelet's client certificate and key, such as kubelet-client-current.pem
    #[arg(long, value_name = "FILE", conflicts_with = "token_file")]
    kubelet_certificate: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Link(Mutex<State>);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    NeverUp,
    Up,
    Down(Instant),
}

impl Link {
    pub fn is_up(&self) -> bool {
        matches!(*self.0.lock(), State::Up)
    }

    pub fn is_ready(&self) -> bool {
        match *self.0.lock() {
            State::NeverUp => false,
            State::Up => true,
            State::Down(since) => since.elapsed() < READY_GRACE,
        }
    }
}

pub async fn run(agent: Arc<Agent>, dialing: Dialing) {
    let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(8));
    let mut complaint = String::new();
    loop {
        match dialing.connect().await {
            Ok(io) => {
                let started = Instant::now();
                *agent.link.0.lock() = State::Up;
                let reason = link::serve(io, |incoming| serve(agent.clone(), incoming)).await;
                *agent.link.0.lock() = State::Down(Instant::now());
                warn!(reason = format!("{reason:#}"), "disconnected");
                complaint.clear();
                // Two agents that keep displacing each other must slow down.
                if started.elapsed() > Duration::from_secs(2) {
                    backoff.reset();
                }
            }
            // A node can be offline for weeks, and its disk is small.
            Err(error) if format!("{error:#}") == complaint => {}
            Err(error) => {
                complaint = format!("{error:#}");
                warn!(error = complaint, "cannot connect; retrying");
            }
        }
        backoff.pause().await;
    }
}

impl Dialing {
    async fn connect(&self) -> anyhow::Result<dial::Connection> {
        let read =
            |path: &Path| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
        let roots = Roots::from_pem(&read(&self.connection_dir.join(keys::entry::CA))?).context("cannot use ca.crt")?;
        let mut addresses = self.tunnel_address.clone();
        if addresses.is_empty() {
            addresses = Address::list(&read(&self.connection_dir.join(keys::entry::TUNNEL_ADDRESS))?)
                .map_err(|cause| anyhow!(cause))?;
        }
        ensure!(!addresses.is_empty(), "no tunnel address is known; give one to holdfast install --tunnel-address");
        let (token, certificate) = match &self.kubelet_certificate[..] {
            [] => (Some(read(&self.token_file)?.trim().to_owned()), None),
            files => (None, Some(files.iter().map(|file| read(file)).collect::<Result<Vec<_>, _>>()?.join("\n"))),
        };
        let tls = tls::agent(&roots, certificate.as_deref()).context("cannot use the kubelet's certificate")?;

        fastrand::shuffle(&mut addresses);
        let mut failures = Vec::new();
        for address in addresses {
            match dial::connect(&address, tls.clone(), Hello { token: token.clone(), ..Default::default() }).await {
                Ok((io, node)) => {
                    info!(%address, node, "connected");
                    return Ok(io);
                }
                Err(error) => failures.push(format!("{address}: {error:#}")),
            }
        }
        failures.sort();
        Err(anyhow!(failures.join("; ")))
    }
}

async fn serve(agent: Arc<Agent>, incoming: Incoming) -> anyhow::Result<()> {
    match incoming.path() {
        path::CONSENT => consent(&agent, incoming.accept()?).await,
        path::CONTROL => control(&agent, incoming.accept()?).await,
        _ => incoming.refuse("this agent serves no such stream; it may be too old"),
    }
}

async fn consent(agent: &Agent, mut stream: Stream) -> anyhow::Result<()> {
    let Question { namespace, name } = wire::receive(&mut stream, wire::SMALL).await?;
    let folder = agent.inhibit_dir.clone();
    let inhibited = disk::off_thread(move || Ok(inhibit::reason(&folder))).await?;
    // The server must not act before it has heard of a suspension that was given offline.
    let unheard = agent
        .outbox
        .pending()
        .iter()
        .any(|entry| entry.order.verb == Verb::Suspend && entry.order.namespace == namespace);
    let answer = match inhibited.or(unheard.then(|| "its owner's requests are still being delivered".into())) {
        Some(reason) => Answer::No { reason },
        None => {
            info!(namespace, name, "consented to a replacement");
            Answer::Yes { millis: CONSENT.as_millis() as u64 }
        }
    };
    wire::send(&mut stream, &answer).await?;
    Ok(stream.shutdown().await?)
}

async fn control(agent: &Agent, stream: Stream) -> anyhow::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let digest = agent.pods.list().map(|list| list.digest.clone()).unwrap_or_default();
    wire::send(&mut writer, &ToServer::Have { digest }).await?;
    let (sender, mut replies) = mpsc::channel(1);
    let reading = async {
        loop {
            match wire::receive(&mut reader, MAX_POD_LIST).await? {
                ToAgent::Pods { digest, pods } => agent.pods.replace(digest, pods).await,
                ToAgent::Reply { result, .. } => sender.send(result).await?,
                ToAgent::Unknown => {}
            }
        }
    };
    let delivering = async {
        loop {
            let (id, entry) = agent.outbox.next().await;
            let mut call = async |order| {
                wire::send(&mut writer, &ToServer::Call { id, order }).await?;
                replies.recv().await.context("the stream ended")
            };
            let mut reply = call(entry.order.clone()).await?;
            if reply.as_ref().is_err_and(|refusal| refusal.code == 404) && entry.order.deferred {
                sleep(REDELIVER).await;
                if let Some(order) = for_successor(agent, &entry) {
                    reply = call(order).await?;
                }
            }
            if let Err(refusal) = &reply {
                warn!(verb = ?entry.order.verb, pod = entry.order.name, reason = refusal.message, "a request was refused");
            }
            match reply {
                Err(refusal) if refusal.code >= 500 || refusal.code == 429 => sleep(REDELIVER).await,
                reply => agent.outbox.finish(id, reply).await,
            }
        }
    };
    tokio::select! {
        result = reading => result,
        result = delivering => result,
    }
}

/// A suspension is meant for the DaemonSet, so it passes to the pod that has taken the place of the one it named.
fn for_successor(agent: &Agent, Entry { order, daemon_set, .. }: &Entry) -> Option<Order> {
    let list = agent.pods.list().filter(|_| matches!(order.verb, Verb::Suspend | Verb::Resume))?;
    let mut pods = list.pods.iter().filter_map(local_api::view);
    let pod = pods.find(|pod| {
        pod.metadata.namespace.as_ref() == Some(&order.namespace) && pod.status.daemon_set == *daemon_set
    })?;
    Some(Order { name: pod.metadata.name?, uid: None, ..order.clone() })
}
