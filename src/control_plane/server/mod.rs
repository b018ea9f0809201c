//! `holdfast server`: starts one server replica, supervises its tasks, and shuts it down.
//!
//! Every replica serves the admission webhooks, the aggregated API and the tunnel. The replicas elect a leader, which
//! also runs the controllers. A replica goes through these steps:
//!
//! 1. It binds its ports and answers health checks, but is not ready.
//! 2. It loads what it needs from the cluster: the informer caches, the CAs to trust, and its own certificate.
//! 3. It starts the tunnel and the HTTPS server, joins the leader election, and becomes ready.
//! 4. On SIGTERM it drains: it keeps serving while its agents and kube-apiserver move to other replicas.
//!
//! No background task is expected to end. A controller that does is restarted. If any other task ends, the process exits
//! with an error, and the kubelet restarts it.

mod addresses;
mod agent_pods;
mod agent_session;
mod http;
mod node_metrics;
mod options;
mod publish;
mod slice_index;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::ServerHandle;
use anyhow::bail;
use futures::FutureExt;
use kube::Client;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::info;

pub use self::addresses::load_balancer_addresses;
pub use self::options::Options;
use crate::control_plane::api;
use crate::control_plane::node::kubelet_port::{self, Claim};
use crate::control_plane::node::{autonomy, edge_addresses, machines, records};
use crate::control_plane::nodeport::ReleasedPorts;
use crate::control_plane::upgrade::{UpgradeService, rollout};
use crate::k8s::{InformerCache, keep_running, leader, replicas};
use crate::net::{Address, thread};
use crate::pki::{self, ClusterTrust, Credentials, Lifetimes};
use crate::tunnel::egress;
use crate::tunnel::registry::{SessionRegistry, peers};
use crate::tunnel::server::{Listener, TunnelAuthenticator, balance};
use crate::web::probes::{self, Health};

/// How long a replica that has drained may take to hand over the leadership and finish the requests in flight.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(7);

/// Runs a replica until `stop` is cancelled or one of its tasks ends.
pub async fn run(options: Options, client: Client, stop: CancellationToken) -> anyhow::Result<()> {
    let name = options.name.clone().unwrap_or_else(|| format!("external-{:08x}", fastrand::u32(..)));

    // These come first, so that a wrong flag or a port in use is reported without waiting for the cluster.
    let machine_controller = machines::MachineController::new(options.machines.clone())?.map(Arc::new);
    let https_socket = options.listen(options.port)?;
    let tunnel_socket = options.listen(options.tunnel_port)?;
    let metrics_socket = options.listen(options.metrics_port)?;

    let mut tasks = JoinSet::new();
    let health = Arc::new(Health::default());
    tasks.spawn(probes::serve(metrics_socket, health.clone())?.map(drop));

    info!(name, version = env!("CARGO_PKG_VERSION"), "loading the cluster's state");
    let loading = Replica::load(&mut tasks, &options, name, client);
    let Some(loaded) = stop.run_until_cancelled(loading).await else { return Ok(()) };
    let replica = loaded?;

    let advertised = SocketAddr::new(options.advertise, options.tunnel_port);
    let port_claim = replica.start_tunnel(&mut tasks, tunnel_socket, advertised)?;
    if options.node_metrics {
        node_metrics::register(replica.cache.clone(), replica.registry.clone())?;
    }
    if options.egress.listens() {
        egress::start(&mut tasks, options.egress, egress::PodWatch::All, &replica.client, replica.registry.clone())?;
    }
    let https_server = replica.start_https(&mut tasks, https_socket, options.node_port_memory, &stop)?;
    let mut election = replica.start_election(machine_controller, options.max_pulls.get(), &stop);
    health.set_ready(true);
    info!("serving");

    tokio::select! {
        // The election also ends when `stop` is cancelled, which must not be taken for a failure.
        biased;
        () = stop.cancelled() => {}
        ended = tasks.join_next() => bail!("a background task of the server stopped: {ended:?}"),
        ended = &mut election => bail!("leader election stopped: {ended:?}"),
    }

    info!("draining");
    health.set_ready(false);
    tokio::join!(tokio::time::sleep(options.drain), balance::drain(&replica.registry));

    let shutdown = async {
        let _ = election.await;
        https_server.stop(true).await;

        // The tasks stop first, since they would claim the port and renew the Lease again.
        tasks.shutdown().await;
        let holds_port = port_claim.borrow().is_some();
        if holds_port {
            kubelet_port::release(&replica.client, &replica.name).await;
        }
        replicas::deregister(&replica.client, &replica.name).await;
    };
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, shutdown).await;
    info!("stopped");
    Ok(())
}

/// The state that the parts of a replica share.
#[derive(Clone)]
struct Replica {
    name: String,
    client: Client,
    cache: Arc<InformerCache>,
    trust: watch::Receiver<Arc<ClusterTrust>>,
    /// The addresses that agents should connect to.
    tunnel_addresses: watch::Receiver<Vec<Address>>,
    credentials: Credentials,
    registry: Arc<SessionRegistry>,
    upgrades: Arc<UpgradeService>,
}

impl Replica {
    /// Starts the watches that a replica depends on, and waits for their initial state and for a certificate.
    async fn load(tasks: &mut JoinSet<()>, options: &Options, name: String, client: Client) -> anyhow::Result<Self> {
        let cache = InformerCache::start(tasks, &client).await;
        let trust = ClusterTrust::watch(tasks, &client).await;
        let tunnel = addresses::watch(tasks, &client, cache.clone()).await;

        let credentials = match &options.tls_dir {
            Some(directory) => pki::from_files(tasks, directory.clone())?,
            None => {
                let lifetimes = Lifetimes { ca: options.ca_lifetime, certificate: options.certificate_lifetime };
                pki::from_secret(tasks, &client, lifetimes, tunnel.hosts).await
            }
        };

        let registry = SessionRegistry::new(Some(name.clone()));
        let upgrades = Arc::new(UpgradeService { client: client.clone(), registry: registry.clone() });
        Ok(Self { name, client, cache, trust, tunnel_addresses: tunnel.addresses, credentials, registry, upgrades })
    }

    /// Accepts tunnel connections on `socket`, connects to the other replicas, and announces this one at `advertised`.
    ///
    /// Returns the port that this replica holds for the kubelet port override, which changes over time.
    fn start_tunnel(
        &self,
        tasks: &mut JoinSet<()>,
        socket: TcpListener,
        advertised: SocketAddr,
    ) -> std::io::Result<Claim> {
        let (claim_sender, port_claim) = watch::channel(None);
        let authenticator =
            TunnelAuthenticator { client: self.client.clone(), cache: self.cache.clone(), trust: self.trust.clone() };
        let slices = slice_index::SliceIndex::start(tasks, &self.client, self.cache.clone());
        let handler =
            agent_session::session_handler(self.cache.clone(), slices, self.upgrades.clone(), port_claim.clone());
        let listener = Listener::new(self.registry.clone(), self.credentials.clone(), authenticator, handler);
        let live_replicas = replicas::watch(tasks, &self.client);

        // The tasks and the socket that carry tunnel traffic belong to the tunnel's own thread.
        thread::with(|| -> std::io::Result<()> {
            let dialer = peers::replica_dialer(self.credentials.clone());
            tasks.spawn(peers::follow_peers(self.registry.clone(), dialer, live_replicas.clone()));
            tasks.spawn(listener.run(tokio::net::TcpListener::from_std(socket)?));
            Ok(())
        })?;

        tasks.spawn(replicas::keep_registered(self.client.clone(), self.name.clone(), advertised));
        tasks.spawn(kubelet_port::keep_claim(self.client.clone(), self.name.clone(), live_replicas, claim_sender));
        tasks.spawn(balance::rebalance(self.registry.clone()));
        Ok(port_claim)
    }

    /// Serves the admission webhooks and the aggregated API on `socket`.
    fn start_https(
        &self,
        tasks: &mut JoinSet<()>,
        socket: TcpListener,
        node_port_retention: Duration,
        stop: &CancellationToken,
    ) -> anyhow::Result<ServerHandle> {
        let api_state = api::State {
            client: self.client.clone(),
            cache: self.cache.clone(),
            upgrades: self.upgrades.clone(),
            trust: self.trust.clone(),
            draining: stop.clone(),
        };
        let released_ports = ReleasedPorts::start(tasks, &self.client, node_port_retention.try_into()?);

        let server = http::serve(socket, self.credentials.clone(), api_state, released_ports)?;
        let handle = server.handle();
        tasks.spawn(server.map(drop));
        Ok(handle)
    }

    /// Joins the leader election, and runs the controllers whenever this replica is the leader.
    ///
    /// The task ends once `stop` is cancelled and the leadership is handed over.
    fn start_election(
        &self,
        machine_controller: Option<Arc<machines::MachineController>>,
        max_pulls: usize,
        stop: &CancellationToken,
    ) -> JoinHandle<()> {
        let replica = self.clone();
        let run_controllers = move || replica.clone().run_controllers(machine_controller.clone(), max_pulls);
        let campaign = leader::campaign(self.client.clone(), self.name.clone(), stop.clone(), run_controllers);

        let cache = self.cache.clone();
        let stop = stop.clone();
        tokio::spawn(async move {
            // A replica serves before its cache has all pods, but the controllers need them.
            stop.run_until_cancelled(cache.wait_for_pod_sync()).await;
            campaign.await;
        })
    }

    async fn run_controllers(self, machine_controller: Option<Arc<machines::MachineController>>, max_pulls: usize) {
        let Self { client, cache, registry, credentials, tunnel_addresses, .. } = &self;
        tokio::join!(
            keep_running("publish", || publish::run(client.clone(), credentials.clone(), tunnel_addresses.clone())),
            keep_running("rollouts", || rollout::run(client.clone(), cache.clone(), registry.clone(), max_pulls)),
            keep_running("autonomy", || autonomy::run(client.clone(), cache.clone())),
            keep_running("edge-addresses", || edge_addresses::run(client, cache)),
            keep_running("node-records", || records::run(client, cache)),
            async {
                let Some(controller) = machine_controller else { return };
                keep_running("machines", || controller.clone().run(client.clone(), cache.clone())).await;
            },
        );
    }
}
