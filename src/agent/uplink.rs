//! The agent's connection to a server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{Agent, control};
use crate::cluster::Backoff;
use crate::keys;
use crate::pki::{Roots, TlsFiles, tls};
use crate::tunnel::link::{self, Incoming, Limits};
use crate::tunnel::wire::{Hello, path};
use crate::tunnel::{Address, Socket, dial};

/// A replica's failure does not make the agent unready.
const READY_GRACE: Duration = Duration::from_secs(15);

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

/// One connection's place among those that the agent has. Only the newest is told of pods and carries orders.
#[derive(Clone, Default)]
struct Turn {
    /// It has ended or is about to, so another is needed.
    ending: CancellationToken,
    /// There is another.
    superseded: CancellationToken,
}

pub async fn run(agent: Arc<Agent>, dialing: Dialing) {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(8));
    let (mut connections, mut turn, mut complaint) = (JoinSet::new(), Turn::default(), String::new());
    loop {
        match dialing.connect().await {
            Ok(io) => {
                let started = Instant::now();
                std::mem::take(&mut turn).superseded.cancel();
                *agent.link.0.lock() = State::Up;
                while connections.try_join_next().is_some() {}
                connections.spawn(carry(agent.clone(), io, turn.clone()));
                turn.ending.cancelled().await;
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

async fn carry(agent: Arc<Agent>, io: dial::Connection, turn: Turn) {
    let reason = link::serve(io, Limits::AGENT, |incoming| serve(agent.clone(), turn.clone(), incoming)).await;
    if !turn.superseded.is_cancelled() {
        *agent.link.0.lock() = State::Down(Instant::now());
        warn!(reason = format!("{reason:#}"), "disconnected");
    }
    turn.ending.cancel();
}

fn read(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Dialing {
    async fn connect(&self) -> anyhow::Result<dial::Connection> {
        let (token, tls) = match &self.kubelet_certificate[..] {
            [] => (Some(read(&self.token_file)?.trim().to_owned()), self.anonymous()?),
            files => {
                let pem = files.iter().map(|file| read(file)).collect::<Result<Vec<_>, _>>()?.join("\n");
                let files =
                    TlsFiles { chain: pem.clone(), key: pem, ca: read(&self.connection_dir.join(keys::entry::CA))? };
                (None, tls::client_of(&files).context("cannot use ca.crt with the kubelet's certificate")?)
            }
        };
        let greet = |socket, address: Address| {
            let (tls, hello) = (tls.clone(), Hello { token: token.clone(), ..Default::default() });
            async move {
                let (io, node) = dial::greet(socket, &address, tls, hello).await?;
                info!(%address, node, "connected");
                Ok(io)
            }
        };
        self.at_any_address(greet).await
    }

    /// A server's time.
    pub async fn probe(&self) -> anyhow::Result<jiff::Timestamp> {
        self.at_any_address(async |socket, address| dial::probe(socket, &address, self.anonymous()?).await).await
    }

    fn anonymous(&self) -> anyhow::Result<rustls::ClientConfig> {
        let roots = Roots::from_pem(&read(&self.connection_dir.join(keys::entry::CA))?);
        Ok(tls::trusting_only(&roots.context("cannot use ca.crt")?))
    }

    async fn at_any_address<T, F>(&self, attempt: impl Fn(Socket, Address) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let mut addresses = self.tunnel_address.clone();
        if addresses.is_empty() {
            addresses = Address::list(&read(&self.connection_dir.join(keys::entry::TUNNEL_ADDRESS))?)
                .map_err(|cause| anyhow!(cause))?;
        }
        ensure!(!addresses.is_empty(), "no tunnel address is known; give one to holdfast install --tunnel-address");
        fastrand::shuffle(&mut addresses);
        let mut failures = Vec::new();
        for address in addresses {
            match async { attempt(dial::by_environment(&address).await?, address.clone()).await }.await {
                Ok(done) => return Ok(done),
                Err(error) => failures.push(format!("{address}: {error:#}")),
            }
        }
        failures.sort();
        Err(anyhow!(failures.join("; ")))
    }
}

async fn serve(agent: Arc<Agent>, turn: Turn, incoming: Incoming) -> anyhow::Result<()> {
    match incoming.path() {
        path::CONSENT => control::consent(&agent, incoming.accept()?).await,
        path::CONTROL => {
            let _ending = turn.ending.drop_guard();
            turn.superseded.run_until_cancelled(control::serve(&agent, incoming.accept()?)).await.unwrap_or(Ok(()))
        }
        path::MOVE => {
            turn.ending.cancel();
            incoming.accept().map(drop)
        }
        wanted if wanted.starts_with(path::DIAL) => agent.ports.serve(incoming).await,
        _ => incoming.refuse("this agent serves no such stream; it may be too old"),
    }
}
