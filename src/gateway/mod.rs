//! `holdfast gateway`, which connects kube-apiserver and pods in the cloud to edge nodes.
//!
//! The gateway keeps a connection to every server replica, learns from them where each agent is connected, and sends a
//! connection for an edge node to that replica. Connections reach it in one of two ways:
//!
//! - As a DaemonSet on the cloud nodes, it captures them with nftables, so nothing else has to be configured.
//! - As a static pod, it is kube-apiserver's egress proxy ([`egress`]), which can also tell nodes apart by name. It then
//!   dials all other targets itself, so they do not depend on the servers.
//!
//! | File | Purpose |
//! |---|---|
//! | `redirect.rs` | Keeps the nftables table up to date, and accepts the connections that it captures |
//! | `rules.rs` | The contents of that table |
//! | `node_scope.rs` | The node's own pods, and the edge addresses that the servers have confirmed |
//! | `credentials.rs` | The tokens for the servers and for kube-apiserver |

mod credentials;
mod node_scope;
mod redirect;
mod rules;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::FutureExt;
use kube::Client;
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::info;

pub use self::credentials::request_token;
use self::node_scope::NodeScope;
use self::redirect::Redirect;
use crate::k8s::replicas;
use crate::net::thread;
use crate::tunnel::egress::{self, PodWatch, Router};
use crate::tunnel::registry::SessionRegistry;
use crate::tunnel::registry::peers::{Dialer, follow_peers};
use crate::web::probes::{self, Health};
use crate::{keys, parse};

const READINESS_INTERVAL: Duration = Duration::from_millis(500);

// The flags of `holdfast gateway`.
#[derive(clap::Args)]
pub struct Options {
    /// Use nftables to redirect here the connections that this node and its pods make to edge nodes
    #[arg(long, value_name = "NAME", requires = "node_ips", conflicts_with_all = ["socket", "listen"])]
    node: Option<String>,
    /// The addresses of that node, one for each IP family
    #[arg(long, value_name = "IP", value_delimiter = ',', requires = "node")]
    node_ips: Vec<IpAddr>,
    /// With --node, the ports besides the kubelet's to redirect, such as 9100,9256
    #[arg(long, value_name = "PORTS", env = "HOLDFAST_ALLOW_PORTS", value_parser = parse::parse_ports)]
    #[arg(default_value = "", hide_default_value = true)]
    allow_ports: BTreeSet<u16>,
    /// For the kubelet port override: use nftables to redirect this host's connections to edge nodes' tunnel ports here
    #[arg(long, env = "HOLDFAST_PORT_RECORD")]
    port_record: bool,
    /// Keep the service account token in this file renewed; the kubeconfig must name it as its tokenFile
    #[arg(long, value_name = "FILE")]
    renew_token: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz on this address [default: not served]
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    #[command(flatten)]
    egress: egress::Options,
}

/// Runs the gateway until `stop` is cancelled. If one of its tasks ends before that, it returns an error.
pub async fn run(options: Options, client: Client, stop: CancellationToken) -> anyhow::Result<()> {
    ensure!(
        options.egress.listens() || options.port_record || options.node.is_some(),
        "the gateway has no listener for kube-apiserver; give --socket, --listen, --node or --port-record"
    );

    let mut tasks = JoinSet::new();
    let registry = SessionRegistry::new(None);
    let pod_watch = if options.node.is_some() { PodWatch::None } else { PodWatch::All };
    let router = egress::start(&mut tasks, options.egress, pod_watch, &client, registry.clone())?;

    let replicas = replicas::watch(&mut tasks, &client);
    let dialer = replica_dialer(client.clone(), router.clone());
    thread::with(|| tasks.spawn(follow_peers(registry.clone(), dialer, replicas)));
    if let Some(file) = options.renew_token {
        tasks.spawn(credentials::keep_token_renewed(client.clone(), file));
    }

    let health = Arc::new(Health::default());
    if let Some(address) = options.metrics_address {
        let socket = std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        tasks.spawn(probes::serve(socket, health.clone())?.map(drop));
    }
    let has_rules = Arc::new(SetOnce::new());
    if options.node.is_some() {
        tasks.spawn(report_readiness(health, has_rules.clone(), registry));
    } else {
        health.set_ready(true);
    }

    // This comes last, so that a failure in another step cannot leave the nftables table behind.
    let mut redirect = match &options.node {
        Some(node) => {
            let mut ports = options.allow_ports;
            ports.insert(keys::KUBELET_PORT);
            ports.extend(keys::TUNNEL_PORTS.filter(|_| options.port_record));

            let Some(scope) = stop.run_until_cancelled(NodeScope::watch(&mut tasks, &client, node)).await else {
                return Ok(());
            };
            Some(Redirect::for_node(&mut tasks, router, scope, &options.node_ips, ports).await?)
        }
        None if options.port_record => Some(Redirect::for_port_override(&mut tasks, router).await?),
        None => None,
    };
    info!(version = env!("CARGO_PKG_VERSION"), "gateway started");

    let keep_rules_current = async {
        let Some(redirect) = &mut redirect else { return std::future::pending().await };
        redirect.keep_current(|| drop(has_rules.set(()))).await.context("cannot update the nftables table")
    };
    let result = tokio::select! {
        () = stop.cancelled() => Ok(()),
        ended = tasks.join_next() => Err(anyhow!("a task of the gateway ended unexpectedly: {ended:?}")),
        failed = keep_rules_current => failed,
    };

    // The rules go before the listeners, so that no connection is sent to a port that is closed.
    let removed = match redirect {
        Some(redirect) => redirect.stop().await,
        None => Ok(()),
    };
    tasks.shutdown().await;
    result.and(removed)
}

/// A gateway of the DaemonSet is ready once its rules are in place, for as long as it is connected to a server.
async fn report_readiness(health: Arc<Health>, has_rules: Arc<SetOnce<()>>, registry: Arc<SessionRegistry>) {
    has_rules.wait().await;
    loop {
        health.set_ready(registry.can_reach_a_replica());
        tokio::time::sleep(READINESS_INTERVAL).await;
    }
}

fn replica_dialer(client: Client, router: Arc<Router>) -> Dialer {
    Arc::new(move |address| Box::pin(credentials::connect_to_replica(client.clone(), router.clone(), address)))
}
