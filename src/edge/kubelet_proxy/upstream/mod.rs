//! The proxy's HTTP/2 connections to kube-apiserver, and its detection of outages.
//!
//! [`Upstream::monitor`] alone decides whether the node is offline, by trying a new TLS handshake. It does so at
//! start-up, repeatedly during an outage, and otherwise only after a request has failed or is slow. A slow link is
//! therefore not mistaken for a dead one, and a healthy link carries no probes.

mod body;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

pub use self::body::{GZIP, TooLarge, sanitized};
use super::PROXY_CREDENTIALS_FILE;
use super::metrics::{ONLINE, UPLINK};
use super::response::{self, Body};
use crate::edge::kubeconfig::{Kubeconfig, Pem};
use crate::k8s::Backoff;
use crate::net::Address;
use crate::net::proxy::Proxy;
use crate::pki::{Roots, TlsFiles, read_file, tls};
use crate::tunnel::transport::dial;

/// A request that takes longer triggers a probe. This is also the shortest pause after a successful probe.
const SLOW_RESPONSE: Duration = Duration::from_millis(1500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Covers a kube-apiserver that accepts connections but never responds.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
/// The range of the pauses between probes during an outage.
const MIN_PROBE_BACKOFF: Duration = Duration::from_millis(300);
const MAX_PROBE_BACKOFF: Duration = Duration::from_secs(3);
/// The kubelet's own.
const DEFAULT_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
/// A connection is pinged when it has been silent for this much longer than the heartbeat interval, so a working one
/// that carries the heartbeats never is. With [`PONG_TIMEOUT`], a dead one is replaced before the node is marked as
/// not ready.
const PING_DELAY: Duration = Duration::from_secs(3);
/// As in client-go. It keeps load balancers from closing the connection.
const MIN_POD_PING_INTERVAL: Duration = Duration::from_secs(30);
const PONG_TIMEOUT: Duration = Duration::from_secs(8);

/// kube-apiserver may allow as few as 100. Beyond its limit, a heartbeat would have to wait for a watch to end.
const STREAMS_PER_CONNECTION: usize = 64;
const STREAM_WINDOW: u32 = 1 << 20;
/// A pod can leave many responses unread, and each holds this much memory.
const POD_STREAM_WINDOW: u32 = 256 << 10;
/// More than all streams can hold, so that a watch which the kubelet is slow to read delays no heartbeat.
const CONNECTION_WINDOW: u32 = 1 << 30;
const HTTPS_PORT: u16 = 443;

/// The kubelet's client certificate chain and private key, in PEM.
#[derive(PartialEq, Eq)]
pub struct ClientIdentity {
    pub chain: String,
    pub key: String,
}

/// The client certificate of a request. A pod's request has none, and is authenticated by its token.
pub type Identity = Option<Arc<ClientIdentity>>;

#[derive(Clone, Default, PartialEq)]
enum Link {
    /// The first probe has not finished. Requests are sent meanwhile.
    #[default]
    Unknown,
    Up,
    /// With the cause.
    Down(String),
}

impl Link {
    fn outage(&self) -> Option<String> {
        if let Self::Down(cause) = self { Some(cause.clone()) } else { None }
    }
}

/// Where kube-apiserver is, and how it is verified.
#[derive(PartialEq)]
struct Target {
    url: Uri,
    /// The name in its certificate, if that is not the URL's host.
    server_name: Option<String>,
    /// A file is read for each connection.
    ca: Pem,
}

/// The client for kube-apiserver.
pub struct Upstream {
    target: parking_lot::Mutex<Arc<Target>>,
    /// The kubelet's kubeconfig, from which the target is updated.
    kubeconfig: Option<PathBuf>,
    /// Holds the credentials for the HTTP proxy, which are read for each connection.
    tls_dir: PathBuf,
    kubelet_pool: Mutex<Pool>,
    pod_pool: Mutex<Pool>,
    link: watch::Sender<Link>,
    probe_requested: Notify,
    heartbeat_interval: watch::Sender<Duration>,
}

#[derive(Default)]
struct Pool {
    /// The connections that take new requests.
    connections: Vec<PooledConnection>,
    /// The tasks that drive all connections. One with an earlier certificate goes on until its streams have ended.
    tasks: JoinSet<hyper::Result<()>>,
}

#[derive(Clone)]
struct PooledConnection {
    target: Arc<Target>,
    identity: Identity,
    sender: SendRequest<Full<Bytes>>,
    /// Counts the open streams: the pool holds one reference, and each stream another.
    stream_counter: Arc<()>,
}

impl PooledConnection {
    fn has_capacity(&self) -> bool {
        let open_streams = Arc::strong_count(&self.stream_counter) - 1;
        open_streams < STREAMS_PER_CONNECTION
    }
}

impl Upstream {
    pub fn new(
        url: Uri,
        server_name: Option<String>,
        tls_dir: PathBuf,
        kubeconfig: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        ensure!(url.scheme_str() == Some("https"), "--server must be an https:// URL");
        let target = Target { url, server_name, ca: Pem::File(tls_dir.join("ca.crt")) };
        Ok(Self {
            target: Arc::new(target).into(),
            kubeconfig,
            tls_dir,
            kubelet_pool: Mutex::default(),
            pod_pool: Mutex::default(),
            link: watch::Sender::default(),
            probe_requested: Notify::new(),
            heartbeat_interval: watch::Sender::new(DEFAULT_HEARTBEAT_INTERVAL),
        })
    }

    /// Takes kube-apiserver's address and CA from the kubelet's kubeconfig, and returns that. If it cannot be used, the
    /// last ones stay in effect.
    pub fn reload_kubeconfig(&self) -> Option<Kubeconfig> {
        let kubeconfig = Kubeconfig::read(self.kubeconfig.as_ref()?).ok()?;
        let url = kubeconfig.server.parse().ok()?;
        let target =
            Target { url, server_name: kubeconfig.server_name.clone(), ca: Pem::Embedded(kubeconfig.ca.read().ok()?) };

        let mut current = self.target.lock();
        if **current != target {
            info!(server = %target.url, "using the server and the CA in the kubelet's kubeconfig");
            *current = Arc::new(target);
        }
        Some(kubeconfig)
    }

    /// `None` stands for the kubelet's own interval.
    pub fn set_heartbeat_interval(&self, interval: Option<Duration>) {
        let interval = interval.unwrap_or(DEFAULT_HEARTBEAT_INTERVAL);
        self.heartbeat_interval.send_if_modified(|current| std::mem::replace(current, interval) != interval);
    }

    /// Keeps track of whether kube-apiserver is reachable, and of the heartbeat interval. It never returns.
    pub async fn monitor(&self) {
        // The interval of a connection's pings cannot be changed.
        let mut heartbeat_interval = self.heartbeat_interval.subscribe();
        let follow_interval = async {
            while heartbeat_interval.changed().await.is_ok() {
                self.close_connections().await;
            }
        };
        tokio::join!(self.monitor_link(), follow_interval);
    }

    /// Each closes once its streams have ended.
    async fn close_connections(&self) {
        *self.kubelet_pool.lock().await = Pool::default();
        *self.pod_pool.lock().await = Pool::default();
    }

    async fn monitor_link(&self) {
        let mut backoff = Backoff::new(MIN_PROBE_BACKOFF, MAX_PROBE_BACKOFF);
        loop {
            // This probe also answers a request that was made before it.
            self.probe_requested.notified().now_or_never();
            let outage = self.probe().await.err().map(|error| format!("{error:#}"));
            let is_online = outage.is_none();
            self.publish_outage(outage);

            if is_online {
                backoff.reset();
                sleep(SLOW_RESPONSE).await;
                self.probe_requested.notified().await;
            } else {
                self.close_connections().await;
                backoff.sleep().await;
            }
        }
    }

    /// Completes a TLS handshake on a new connection, without a client certificate.
    async fn probe(&self) -> anyhow::Result<()> {
        self.reload_kubeconfig();
        let target = self.target.lock().clone();
        let roots = Roots::from_pem(&target.ca.read()?)?;
        self.connect(&target, tls::client_without_certificate(&roots)).await?;
        Ok(())
    }

    fn publish_outage(&self, outage: Option<String>) {
        ONLINE.set(outage.is_none().into());
        let previous = self.link.send_replace(outage.clone().map_or(Link::Up, Link::Down));
        match (previous.outage(), outage) {
            (None, Some(error)) => warn!(error, "kube-apiserver cannot be reached; answering from disk"),
            (Some(_), None) => info!("kube-apiserver can be reached again"),
            _ => {}
        }
    }

    /// The CAs of kube-apiserver's certificate, in PEM.
    pub fn ca(&self) -> anyhow::Result<String> {
        self.target.lock().ca.read()
    }

    /// Whether the last probe has succeeded.
    pub fn is_online(&self) -> bool {
        *self.link.borrow() == Link::Up
    }

    /// Why the last probe has failed, if it has.
    pub fn outage(&self) -> Option<String> {
        self.link.borrow().outage()
    }

    /// Waits until kube-apiserver is reachable.
    pub async fn until_online(&self) {
        let _ = self.link.subscribe().wait_for(|link| *link == Link::Up).await;
    }

    /// Waits until kube-apiserver is unreachable, and returns the cause.
    pub async fn until_offline(&self) -> String {
        let mut link = self.link.subscribe();
        let down = link.wait_for(|link| matches!(link, Link::Down(_))).await;
        down.ok().and_then(|link| link.outage()).unwrap_or_default()
    }

    /// Waits until the open watches must end, because of an outage or a new interval for their connections' pings.
    pub async fn until_connections_end(&self) -> String {
        let mut heartbeat_interval = self.heartbeat_interval.subscribe();
        tokio::select! {
            cause = self.until_offline() => cause,
            _ = heartbeat_interval.changed() => "the heartbeat interval has changed".into(),
        }
    }

    /// As [`Self::send`], for a request whose response must start within [`RESPONSE_TIMEOUT`].
    pub async fn send_promptly(
        &self,
        identity: &Identity,
        request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        timeout(RESPONSE_TIMEOUT, self.send(identity, request)).await.context("kube-apiserver does not answer")?
    }

    /// Sends a request whose URI has only a path and a query. During an outage this fails at once.
    pub async fn send(&self, identity: &Identity, request: Request<Full<Bytes>>) -> anyhow::Result<Response<Body>> {
        let probe_if_slow = async {
            sleep(SLOW_RESPONSE).await;
            self.probe_requested.notify_one();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            cause = self.until_offline() => Err(anyhow!(cause)),
            sent = self.send_pooled(identity, request) => sent.inspect_err(|_| self.probe_requested.notify_one()),
            never = probe_if_slow => never,
        }
    }

    async fn send_pooled(
        &self,
        identity: &Identity,
        mut request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        let PooledConnection { mut sender, stream_counter, target, .. } = self.connection_for(identity).await?;
        let url = format!("{}{}", target.url.to_string().trim_end_matches('/'), request.uri());
        *request.uri_mut() = url.parse()?;
        Ok(response::holding(sender.send_request(request).await?, stream_counter))
    }

    /// Finds a connection with this identity and room for another stream, or opens one.
    async fn connection_for(&self, identity: &Identity) -> anyhow::Result<PooledConnection> {
        let mut pool = if identity.is_some() { &self.kubelet_pool } else { &self.pod_pool }.lock().await;
        let target = self.target.lock().clone();
        pool.connections.retain(|connection| {
            Arc::ptr_eq(&connection.target, &target)
                && connection.identity == *identity
                && !connection.sender.is_closed()
        });
        if let Some(connection) = pool.connections.iter().find(|connection| connection.has_capacity()) {
            return Ok(connection.clone());
        }

        let ca = target.ca.read()?;
        let (tls, stream_window) = match identity.as_deref() {
            Some(ClientIdentity { chain, key }) => {
                (tls::client_from_files(&TlsFiles { chain: chain.clone(), key: key.clone(), ca })?, STREAM_WINDOW)
            }
            None => (tls::client_without_certificate(&Roots::from_pem(&ca)?), POD_STREAM_WINDOW),
        };
        let min_ping_interval = if identity.is_some() { Duration::ZERO } else { MIN_POD_PING_INTERVAL };
        let ping_interval = min_ping_interval.max(*self.heartbeat_interval.borrow() + PING_DELAY);

        let io = self.connect(&target, tls).await?;
        let mut builder = Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(ping_interval).keep_alive_timeout(PONG_TIMEOUT);
        builder.initial_stream_window_size(stream_window).initial_connection_window_size(CONNECTION_WINDOW);
        let (sender, driver) = builder.handshake(TokioIo::new(io)).await?;

        // Frees the tasks of connections that have ended.
        while pool.tasks.try_join_next().is_some() {}
        pool.tasks.spawn(driver);

        let connection =
            PooledConnection { target, identity: identity.clone(), sender, stream_counter: Arc::default() };
        pool.connections.push(connection.clone());
        Ok(connection)
    }

    /// Opens a TLS connection that has negotiated HTTP/2, through the environment's HTTPS proxy if there is one.
    async fn connect(&self, target: &Target, mut tls: ClientConfig) -> anyhow::Result<dial::TlsConnection> {
        let authority = target.url.authority().map_or("", |authority| authority.as_str());
        let address = Address::parse(authority, HTTPS_PORT).map_err(anyhow::Error::msg)?;
        let server_name = target.server_name.clone().unwrap_or(address.host.clone()).try_into()?;
        tls.alpn_protocols = vec![b"h2".into()];

        let socket = dial::through(self.http_proxy(&address)?, &address).await?;
        let handshake = dial::secure(UPLINK.count(socket), server_name, tls);
        let io = timeout(HANDSHAKE_TIMEOUT, handshake).await.context("the TLS handshake timed out")??;

        let (_, tls_session) = io.get_ref();
        ensure!(tls_session.alpn_protocol().is_some(), "the server does not support HTTP/2");
        Ok(io)
    }

    fn http_proxy(&self, address: &Address) -> anyhow::Result<Option<Proxy>> {
        let Some(mut proxy) = Proxy::from_env(address)? else { return Ok(None) };

        let file = self.tls_dir.join(PROXY_CREDENTIALS_FILE);
        if file.exists() {
            proxy.credentials = Some(read_file(&file)?.trim_end_matches(['\r', '\n']).to_owned());
        }
        Ok(Some(proxy))
    }
}
