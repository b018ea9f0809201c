//! Accepts the connections of this node's pods.
//!
//! A machine on the LAN could route packets to the link-local address through this node, so a connection is accepted only
//! from the node itself and from one of its pods.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::{Instrument, debug, info_span};

use super::{PodApi, certificate};
use crate::edge::kubelet_proxy::boot_files::BootFiles;
use crate::edge::kubelet_proxy::listener::{HANDSHAKE_TIMEOUT, serve_http, tls_acceptor};
use crate::net::per_address::PerAddress;
use crate::net::{accept, interface};

/// A container can start before the kubelet has reported its pod's address. Go's TLS client waits for 10 s.
const NEW_POD_TIMEOUT: Duration = Duration::from_secs(8);
/// These limits are for one pod, or for all pods on the host's network together.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUESTS: usize = 256;
const MAX_BUFFERING_REQUESTS: usize = 4;

/// What keeps one pod from using up the proxy's memory.
pub struct Limits {
    /// Held until a response has ended.
    pub requests: Arc<Semaphore>,
    /// Held while a request's body or a whole list is being read.
    pub buffers: Semaphore,
}

impl Default for Limits {
    fn default() -> Self {
        Self { requests: Arc::new(Semaphore::new(MAX_REQUESTS)), buffers: Semaphore::new(MAX_BUFFERING_REQUESTS) }
    }
}

pub struct Listener {
    socket: TcpListener,
    acceptor: TlsAcceptor,
    /// In PEM.
    pub ca: String,
}

impl Listener {
    /// The address stays on the node when the proxy exits. Callers are then refused at once, and retry.
    pub async fn bind(address: SocketAddr, boot_files: &BootFiles) -> anyhow::Result<Self> {
        if let IpAddr::V4(ip) = address.ip()
            && ip.is_link_local()
        {
            interface::add_local_address(ip).await?;
        }

        let socket = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let files = certificate::load_or_create(boot_files, address.ip())?;
        Ok(Self { socket, acceptor: tls_acceptor(&files)?, ca: files.ca })
    }

    /// Serves connections until the future is dropped.
    pub async fn run(self, api: Arc<PodApi>) {
        api.site.until_neighbours_are_tried().await;

        let limits = PerAddress::new(MAX_CONNECTIONS);
        let serve = |(tcp, peer): (TcpStream, SocketAddr)| {
            let (api, acceptor, limits) = (api.clone(), self.acceptor.clone(), limits.admit(peer.ip()));
            let serving = async move {
                if let Err(error) = serve_connection(api, acceptor, limits, tcp).await {
                    debug!(error = format!("{error:#}"), "closed a connection");
                }
            };
            serving.instrument(info_span!("pod_connection", %peer))
        };
        accept::each(|| self.socket.accept(), serve).await;
    }
}

async fn serve_connection(
    api: Arc<PodApi>,
    acceptor: TlsAcceptor,
    limits: Option<Arc<Limits>>,
    tcp: TcpStream,
) -> anyhow::Result<()> {
    let limits = limits.context("it has too many connections")?;

    // A process on the host's network connects from the listener's own address.
    let peer = tcp.peer_addr()?.ip();
    if peer != tcp.local_addr()?.ip() {
        timeout(NEW_POD_TIMEOUT, api.site.until_pod_has(peer)).await.context("it is not from a pod of this node")?;
    }

    tcp.set_nodelay(true)?;
    let io = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tcp)).await??;

    // The original counts this connection, and must be the only clone that does.
    let shared = Arc::new(limits);
    serve_http(io, MAX_REQUESTS as u32, move |request| {
        let (api, limits) = (api.clone(), shared.clone());
        async move { api.handle(&limits, request).await }
    })
    .await;
    Ok(())
}
