//! The HTTP/2 connections to kube-apiserver, and whether that can be reached at all.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::metrics::ONLINE;
use crate::cluster::Backoff;
use crate::pki::{Roots, TlsFiles, tls};
use crate::tunnel::{Address, dial};

/// An answer that takes longer makes the cache check, with a new connection, whether the link is dead or only slow.
const DOUBT: Duration = Duration::from_millis(1500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Together well within the time after which a silent node counts as not ready.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PONG_TIMEOUT: Duration = Duration::from_secs(8);

/// kube-apiserver may allow as few as 100. Beyond its limit a heartbeat would wait for a watch to end.
const STREAMS_PER_CONNECTION: usize = 64;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// The kubelet's certificate and key, in PEM.
pub type Identity = Arc<(String, String)>;

pub struct Upstream {
    server: Uri,
    name: Option<String>,
    ca_file: PathBuf,
    link: Mutex<Link>,
    /// Why it cannot be reached, if so.
    outage: watch::Sender<Option<String>>,
    doubt: Notify,
}

#[derive(Default)]
struct Link {
    open: Vec<Lane>,
    /// A connection with an earlier certificate goes on until its streams have ended.
    connections: JoinSet<hyper::Result<()>>,
}

/// One connection. Each of its streams holds a copy of `users`.
#[derive(Clone)]
struct Lane {
    identity: Identity,
    sender: SendRequest<Full<Bytes>>,
    users: Arc<()>,
}

impl Upstream {
    pub fn new(server: Uri, name: Option<String>, ca_file: PathBuf) -> anyhow::Result<Self> {
        ensure!(server.scheme_str() == Some("https"), "--server must be an https:// URL");
        Ok(Self { server, name, ca_file, link: Mutex::default(), outage: Default::default(), doubt: Notify::new() })
    }

    fn ca(&self) -> anyhow::Result<String> {
        std::fs::read_to_string(&self.ca_file).with_context(|| format!("cannot read {}", self.ca_file.display()))
    }

    async fn connect(&self, mut tls: ClientConfig) -> anyhow::Result<dial::Secured> {
        let address = Address::parse(self.server.authority().map_or("", |authority| authority.as_str()), 443)
            .map_err(anyhow::Error::msg)?;
        let name = self.name.clone().unwrap_or(address.host.clone()).try_into()?;
        tls.alpn_protocols = vec![b"h2".into()];
        let connecting = async { dial::secure(dial::by_environment(&address).await?, name, tls).await };
        let io = timeout(CONNECT_TIMEOUT, connecting).await.context("no TLS handshake in time")??;
        ensure!(io.get_ref().1.alpn_protocol().is_some(), "it does not speak HTTP/2");
        Ok(io)
    }

    /// Decides whether the node is offline.
    pub async fn monitor(&self) {
        let mut backoff = Backoff::new(Duration::from_millis(300), Duration::from_secs(3));
        loop {
            let probe = async { self.connect(tls::trusting_only(&Roots::from_pem(&self.ca()?)?)).await };
            let outage = probe.await.err().map(|error| format!("{error:#}"));
            ONLINE.set(outage.is_none().into());
            match (self.outage.send_replace(outage.clone()), &outage) {
                (None, Some(error)) => warn!(error, "kube-apiserver cannot be reached; answering from disk"),
                (Some(_), None) => info!("kube-apiserver can be reached again"),
                _ => {}
            }
            if outage.is_some() {
                *self.link.lock().await = Link::default();
                backoff.pause().await;
            } else {
                backoff.reset();
                sleep(DOUBT).await;
                self.doubt.notified().await;
            }
        }
    }

    pub async fn until_online(&self) {
        let _ = self.outage.subscribe().wait_for(Option::is_none).await;
    }

    /// Returns the cause.
    pub async fn until_offline(&self) -> String {
        let mut outage = self.outage.subscribe();
        outage.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }

    /// `request` has a path and a query only. While offline this fails at once.
    pub async fn send(&self, identity: &Identity, mut request: Request<Full<Bytes>>) -> anyhow::Result<Response<Body>> {
        *request.uri_mut() = format!("{}{}", self.server.to_string().trim_end_matches('/'), request.uri()).parse()?;
        let sending = async {
            let Lane { mut sender, users, .. } = self.lane(identity).await?;
            let holding_its_place = move |frame| {
                let _ = &users;
                frame
            };
            Ok(sender.send_request(request).await?.map(|body| body.map_frame(holding_its_place).boxed_unsync()))
        };
        let doubting = async {
            sleep(DOUBT).await;
            self.doubt.notify_one();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            cause = self.until_offline() => Err(anyhow!(cause)),
            sent = sending => Result::inspect_err(sent, |_| self.doubt.notify_one()),
            never = doubting => never,
        }
    }

    async fn lane(&self, identity: &Identity) -> anyhow::Result<Lane> {
        let mut link = self.link.lock().await;
        link.open.retain(|lane| lane.identity == *identity && !lane.sender.is_closed());
        if let Some(lane) = link.open.iter().find(|lane| Arc::strong_count(&lane.users) <= STREAMS_PER_CONNECTION) {
            return Ok(lane.clone());
        }
        let files = TlsFiles { chain: identity.0.clone(), key: identity.1.clone(), ca: self.ca()? };
        let io = self.connect(tls::client_of(&files)?).await?;
        let mut builder = Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PONG_TIMEOUT);
        // A watch that the kubelet is slow to read must hold up no heartbeat.
        builder.initial_stream_window_size(1 << 20).initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(TokioIo::new(io)).await?;
        while link.connections.try_join_next().is_some() {}
        link.connections.spawn(connection);
        let lane = Lane { identity: identity.clone(), sender, users: Arc::default() };
        link.open.push(lane.clone());
        Ok(lane)
    }
}
