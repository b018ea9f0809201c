//! The egress proxy for kube-apiserver. It runs in the gateway, and in a server that is given `--socket` or `--listen`.
//!
//! kube-apiserver's egress selector sends all its connections into the cluster here, as HTTP `CONNECT` requests. Those
//! for edge nodes go through the tunnel, and all others go directly to their targets.
//!
//! - `listener` accepts and authenticates kube-apiserver's connections.
//! - `route_table` decides whether a target is an edge node, from watches of Nodes, Pods and Services.
//! - `router` dials the target and relays the connection. `dial_error` has the reasons that this can fail.
//! - `upstream` replaces direct dials with another proxy, if one is configured.

mod dial_error;
mod listener;
mod route_table;
mod router;
mod upstream;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::route_table::{ObjectAddresses, RouteTable, RoutedNode};
pub use self::router::Router;
use self::upstream::Upstream;
use crate::k8s::{Update, watch_all};
use crate::net::thread;
use crate::tunnel::registry::SessionRegistry;

/// Pods are large, and a page of them is in memory at once.
const POD_PAGE_SIZE: u32 = 200;

// The flags that `gateway` and `server` share. A doc comment here would replace those commands' own descriptions.
#[derive(clap::Args)]
#[group(id = "egress")]
#[command(next_help_heading = "Egress options")]
pub struct Options {
    /// Accept kube-apiserver's connections on this Unix socket
    #[arg(long, value_name = "PATH", env = "HOLDFAST_SOCKET")]
    socket: Option<PathBuf>,
    /// Accept kube-apiserver's connections on this TCP address, with mutual TLS
    #[arg(long, value_name = "IP:PORT", env = "HOLDFAST_LISTEN", requires = "listen_tls_dir")]
    listen: Option<SocketAddr>,
    /// Directory with the tls.crt and tls.key for --listen, and the ca.crt that signs its clients' certificates
    #[arg(long, value_name = "DIR", env = "HOLDFAST_LISTEN_TLS_DIR", requires = "listen")]
    listen_tls_dir: Option<PathBuf>,
    /// Accept only clients with one of these common names [default: any but a kubelet]
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "listen")]
    client_name: Vec<String>,
    /// Send traffic that is not for edge nodes to this CONNECT proxy: unix:PATH, http://HOST:PORT or https://HOST:PORT
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Directory with the ca.crt, tls.crt and tls.key for an https upstream
    #[arg(long, value_name = "DIR", requires = "upstream")]
    upstream_tls_dir: Option<PathBuf>,
    /// Address ranges that are never routed to an edge node, in addition to those of cloud nodes, pods and Services
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    direct: Vec<IpNet>,
}

impl Options {
    /// Whether any listener is configured.
    pub fn listens(&self) -> bool {
        self.socket.is_some() || self.listen.is_some()
    }
}

/// Whether the route table should watch pods, so that no edge node can claim a pod's address.
#[derive(Clone, Copy)]
pub enum PodWatch {
    All,
    /// The caller keeps such addresses from reaching the router.
    None,
}

/// Starts the listeners and the watches in `tasks`.
///
/// It does not wait for the watches, because kube-apiserver may need this proxy in order to start. Until they have
/// synced, every target is dialled directly.
pub fn start(
    tasks: &mut JoinSet<()>,
    options: Options,
    pod_watch: PodWatch,
    client: &Client,
    registry: Arc<SessionRegistry>,
) -> anyhow::Result<Arc<Router>> {
    let upstream = match &options.upstream {
        Some(url) => Some(Upstream::new(url, options.upstream_tls_dir.clone())?),
        None => None,
    };
    let route_table = watch::Sender::new(RouteTable::new(options.direct.clone()));
    let router = Arc::new(Router::new(registry, route_table.subscribe(), upstream));

    thread::with(|| listener::start(tasks, options, &router))?;
    start_watches(tasks, client, pod_watch, &route_table);
    Ok(router)
}

/// Keeps the route table in step with the cluster's Nodes, Pods and Services.
fn start_watches(
    tasks: &mut JoinSet<()>,
    client: &Client,
    pod_watch: PodWatch,
    route_table: &watch::Sender<RouteTable>,
) {
    let sender = route_table.clone();
    tasks.spawn(watch_all(Api::<Node>::all(client.clone()), Config::default(), RoutedNode::from, move |update| {
        sender.send_modify(|table| table.update_nodes(update));
    }));

    let sender = route_table.clone();
    let update_pods = move |update| sender.send_modify(|table| table.pods.update(update));
    match pod_watch {
        PodWatch::All => {
            let config = Config::default().page_size(POD_PAGE_SIZE);
            tasks.spawn(watch_all(Api::all(client.clone()), config, ObjectAddresses::of_pod, update_pods));
        }
        PodWatch::None => update_pods(Update::Listed(Vec::new())),
    }

    let sender = route_table.clone();
    tasks.spawn(watch_all(Api::all(client.clone()), Config::default(), ObjectAddresses::of_service, move |update| {
        sender.send_modify(|table| table.services.update(update));
    }));
}
