//! The server: every replica serves the webhooks, the API and the tunnel, and the leader runs the controllers.

mod addresses;
mod attend;
mod http;
mod node_metrics;
mod publish;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::OptionFuture;
use jiff::SignedDuration;
use kube::Client;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::cluster::{Cache, leader, replicas};
use crate::node::{autonomy, machines, port_record};
use crate::nodeport::Memory;
use crate::pki::{self, ClusterTrust, Lifetimes};
use crate::tunnel::{Doorkeeper, Hub, Listener, balance, egress, peers, thread};
use crate::upgrade::{Desk, rollout};
use crate::web::probes::{self, Health};
use crate::{api, keys};

/// For handing over the leadership and finishing calls, once nothing new arrives.
const FAREWELL: Duration = Duration::from_secs(7);

#[derive(clap::Args)]
pub struct Options {
    /// Address to listen on [default: all]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    /// Port for the webhooks and the API
    #[arg(long, default_value_t = 8443)]
    port: u16,
    /// Port for agents and other replicas
    #[arg(long, value_name = "PORT", default_value_t = 8132)]
    tunnel_port: u16,
    /// Port for /metrics, /healthz and /readyz
    #[arg(long, value_name = "PORT", default_value_t = 8080)]
    metrics_port: u16,
    /// Address at which other replicas reach this one
    #[arg(long, value_name = "IP", env = "POD_IP", default_value = "127.0.0.1")]
    advertise: IpAddr,
    /// This replica's name, unique among them [default: a random one]
    #[arg(long, env = "POD_NAME")]
    name: Option<String>,
    /// Folder with tls.crt, tls.key and ca.crt, to use in place of Holdfast's own CA
    #[arg(long, value_name = "FOLDER", env = "HOLDFAST_TLS_DIR")]
    tls_dir: Option<PathBuf>,
    /// Lifetime of each CA that Holdfast makes; it is renewed after two thirds
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_CA_LIFETIME", default_value = "87600h", value_parser = lifetime)]
    ca_lifetime: SignedDuration,
    /// Lifetime of this replica's certificate; it is renewed after two thirds
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_CERTIFICATE_LIFETIME", default_value = "2160h", value_parser = lifetime)]
    certificate_lifetime: SignedDuration,
    /// Image pulls at a time, across all nodes and DaemonSets
    #[arg(long, value_name = "COUNT", env = "HOLDFAST_MAX_PULLS", default_value = "20")]
    max_pulls: std::num::NonZeroUsize,
    /// How long a Service can have its NodePorts back after giving them up; 0 for not at all
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_NODE_PORT_MEMORY", default_value = "10m", value_parser = keys::duration)]
    node_port_memory: Duration,
    /// How long to go on serving after SIGTERM, while the cluster stops sending calls here
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_DRAIN", default_value = "5s", value_parser = keys::duration)]
    drain: Duration,
    /// Export a series for each edge node, holdfast_tunnel_node_connected
    #[arg(long, env = "HOLDFAST_NODE_METRICS")]
    node_metrics: bool,
    #[command(flatten)]
    egress: egress::Options,
    #[command(flatten)]
    machines: machines::Options,
}

fn lifetime(text: &str) -> Result<SignedDuration, String> {
    let seconds = keys::duration(text)?.as_secs();
    let in_range = (6..=100 * 365 * 86400).contains(&seconds);
    in_range.then(|| SignedDuration::from_secs(seconds as i64)).ok_or_else(|| "use from 6s to a hundred years".into())
}

impl Options {
    fn listen(&self, port: u16) -> anyhow::Result<TcpListener> {
        let all = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let candidates: Vec<_> =
            self.bind.map_or(all.to_vec(), |ip| vec![ip]).into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
        let listener = TcpListener::bind(&candidates[..]).with_context(|| format!("cannot listen on port {port}"))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }
}

pub async fn run(options: Options, client: Client, stop: CancellationToken) -> anyhow::Result<()> {
    let name = options.name.clone().unwrap_or_else(|| format!("external-{:08x}", fastrand::u32(..)));
    let reaper = machines::Reaper::new(options.machines.clone())?.map(Arc::new);
    let (https, tunnel) = (options.listen(options.port)?, options.listen(options.tunnel_port)?);
    let health = Arc::new(Health::default());
    let mut tasks = JoinSet::new();
    tasks.spawn(probes::serve(options.listen(options.metrics_port)?, health.clone())?.map(drop));

    info!(name, version = env!("CARGO_PKG_VERSION"), "reading the cluster");
    let starting = async {
        let cache = Cache::start(&mut tasks, &client).await;
        let trust = ClusterTrust::watch(&mut tasks, &client).await;
        let (addresses, hosts) = addresses::watch(&mut tasks, &client, cache.clone()).await;
        let lifetimes = Lifetimes { ca: options.ca_lifetime, certificate: options.certificate_lifetime };
        let credentials = match options.tls_dir.clone() {
            Some(folder) => pki::from_files(&mut tasks, folder)?,
            None => pki::from_secret(&mut tasks, &client, lifetimes, hosts).await,
        };
        anyhow::Ok((cache, trust, addresses, credentials))
    };
    let Some(started) = stop.run_until_cancelled(starting).await else { return Ok(()) };
    let (cache, trust, addresses, credentials) = started?;

    let hub = Hub::new(Some(name.clone()));
    let desk = Arc::new(Desk { client: client.clone(), hub: hub.clone() });
    let doorkeeper = Doorkeeper { client: client.clone(), cache: cache.clone(), trust: trust.clone() };
    let (claimed, claim) = tokio::sync::watch::channel(None);
    let listener = Listener::new(
        hub.clone(),
        credentials.clone(),
        doorkeeper,
        attend::attendant(cache.clone(), desk.clone(), claim.clone()),
    );

    let alive = replicas::watch(&mut tasks, &client);
    thread::with(|| {
        tasks.spawn(peers::follow_peers(hub.clone(), peers::replica_dialer(credentials.clone()), alive.clone()));
        tokio::net::TcpListener::from_std(tunnel).map(|socket| tasks.spawn(listener.run(socket)))
    })?;
    tasks.spawn(replicas::announce(
        client.clone(),
        name.clone(),
        SocketAddr::new(options.advertise, options.tunnel_port),
    ));
    tasks.spawn(port_record::keep_claim(client.clone(), name.clone(), alive, claimed));
    tasks.spawn(balance::spread(hub.clone()));
    if options.node_metrics {
        node_metrics::register(cache.clone(), hub.clone())?;
    }
    if options.egress.listens() {
        egress::start(&mut tasks, options.egress, &client, hub.clone())?;
    }

    let state = api::State { client: client.clone(), cache: cache.clone(), desk, trust, closing: stop.clone() };
    let memory = Memory { client: client.clone(), span: options.node_port_memory.try_into()? };
    let doors = http::doors(https, credentials.clone(), state, memory)?;
    let doors_handle = doors.handle();
    tasks.spawn(doors.map(drop));
    let lead = {
        let (client, cache, hub, max_pulls) = (client.clone(), cache.clone(), hub.clone(), options.max_pulls.get());
        move || {
            let publisher = publish::run(client.clone(), credentials.clone(), addresses.clone());
            let rollouts = rollout::run(client.clone(), cache.clone(), hub.clone(), max_pulls);
            let autonomy = autonomy::run(client.clone(), cache.clone());
            let machines = OptionFuture::from(reaper.clone().map(|reaper| reaper.run(client.clone(), cache.clone())));
            futures::future::join4(publisher, rollouts, autonomy, machines).map(drop)
        }
    };
    let (campaigning, stopping) = (leader::campaign(client.clone(), name.clone(), stop.clone(), lead), stop.clone());
    let mut campaign = tokio::spawn(async move {
        stopping.run_until_cancelled(cache.until_pods_are_listed()).await;
        campaigning.await;
    });
    health.set_ready(true);
    info!("serving");

    tokio::select! {
        biased;
        () = stop.cancelled() => {}
        ended = tasks.join_next() => anyhow::bail!("a part of the server stopped: {ended:?}"),
        ended = &mut campaign => anyhow::bail!("leader election stopped: {ended:?}"),
    }
    info!("draining");
    health.set_ready(false);
    tokio::join!(tokio::time::sleep(options.drain), balance::drain(&hub));
    let farewell = async {
        let _ = campaign.await;
        doors_handle.stop(true).await;
        tasks.shutdown().await;
        if claim.borrow().is_some() {
            port_record::release(&client, &name).await;
        }
        replicas::withdraw(&client, &name).await;
    };
    let _ = tokio::time::timeout(FAREWELL, farewell).await;
    info!("stopped");
    Ok(())
}
