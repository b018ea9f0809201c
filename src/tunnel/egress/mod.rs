//! Takes kube-apiserver's connections: those for edge nodes into the tunnel, and all others straight on.

mod atlas;
mod door;
mod router;
mod upstream;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::atlas::{Atlas, Place};
pub use self::router::Router;
use self::upstream::Upstream;
use super::Hub;
use crate::cluster::{Uid, follow};

#[derive(clap::Args)]
#[group(id = "egress")]
#[command(next_help_heading = "Egress options")]
pub struct Options {
    /// Take kube-apiserver's connections on this Unix socket
    #[arg(long, value_name = "PATH", env = "HOLDFAST_SOCKET")]
    socket: Option<PathBuf>,
    /// Take them on TCP, with mutual TLS
    #[arg(long, value_name = "IP:PORT", env = "HOLDFAST_LISTEN", requires = "listen_tls_dir")]
    listen: Option<SocketAddr>,
    /// Folder with that listener's tls.crt and tls.key, and with the ca.crt that signs its callers
    #[arg(long, value_name = "FOLDER", env = "HOLDFAST_LISTEN_TLS_DIR", requires = "listen")]
    listen_tls_dir: Option<PathBuf>,
    /// Admit only callers with one of these common names [default: any but a kubelet]
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "listen")]
    client_name: Vec<String>,
    /// Send all but edge nodes' traffic to this CONNECT proxy: unix:PATH, http://HOST:PORT or https://HOST:PORT
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Folder with the ca.crt, tls.crt and tls.key for an https upstream
    #[arg(long, value_name = "FOLDER", requires = "upstream")]
    upstream_tls_dir: Option<PathBuf>,
    /// Address ranges that no edge node may claim, beside those of cloud nodes, pods and Services
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    direct: Vec<IpNet>,
}

impl Options {
    pub fn listens(&self) -> bool {
        self.socket.is_some() || self.listen.is_some()
    }
}

/// Returns at once, and dials everything directly until the cluster has been read: kube-apiserver may need this to start.
pub fn start(tasks: &mut JoinSet<()>, options: Options, client: &Client, hub: Arc<Hub>) -> anyhow::Result<Arc<Router>> {
    let upstream =
        options.upstream.as_deref().map(|url| Upstream::new(url, options.upstream_tls_dir.clone())).transpose()?;
    let mut empty = Atlas::default();
    empty.direct.clone_from(&options.direct);
    let atlas = watch::Sender::new(empty);
    let router = Arc::new(Router::new(hub, atlas.subscribe(), upstream));
    super::thread::with(|| door::open(tasks, options, &router))?;

    let (nodes, pods, services) = (atlas.clone(), atlas.clone(), atlas);
    tasks.spawn(follow(Api::<Node>::all(client.clone()), Config::default(), Place::from, move |update| {
        nodes.send_modify(|atlas| atlas.update_nodes(update));
    }));
    tasks.spawn(follow(Api::all(client.clone()), Config::default().page_size(200), pod_addresses, move |update| {
        pods.send_modify(|atlas| atlas.pods.update(update));
    }));
    tasks.spawn(follow(Api::all(client.clone()), Config::default(), service_addresses, move |update| {
        services.send_modify(|atlas| atlas.services.update(update));
    }));
    Ok(router)
}

fn pod_addresses(pod: Pod) -> (Uid, Vec<IpAddr>) {
    let has_its_own = pod.spec.is_some_and(|spec| spec.host_network != Some(true));
    let status =
        pod.status.filter(|status| has_its_own && !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")));
    let ips = status.and_then(|status| status.pod_ips).unwrap_or_default();
    (Uid::of(&pod.metadata), ips.iter().filter_map(|ip| ip.ip.parse().ok()).collect())
}

fn service_addresses(service: Service) -> (Uid, Vec<IpAddr>) {
    let ips = service.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default();
    (Uid::of(&service.metadata), ips.iter().filter_map(|ip| ip.parse().ok()).collect())
}
