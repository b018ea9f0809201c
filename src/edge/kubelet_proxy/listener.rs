//! Accepts the kubelet's TLS connections, and serves HTTP/2 or HTTP/1.1 on them.
//!
//! The proxy calls kube-apiserver with the kubelet's key, and its store holds Secrets. So it accepts only a client that
//! presents the very certificate that is in the kubelet's files, and gives the node's permissions to no other process.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::{Instrument, info_span, instrument, warn};

use super::credentials::KubeletCredentials;
use super::handler::Proxy;
use super::metrics::CONNECTIONS;
use super::response::Body;
use crate::net::accept;
use crate::pki::{TlsFiles, tls};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A kubelet has a watch for each Secret and ConfigMap of its pods.
const MAX_STREAMS: u32 = 2000;

/// The kubelet's side of the proxy.
pub struct Listener {
    pub acceptor: TlsAcceptor,
    pub credentials: Arc<KubeletCredentials>,
    pub proxy: Proxy,
}

pub fn tls_acceptor(files: &TlsFiles) -> anyhow::Result<TlsAcceptor> {
    let mut config = tls::server_from_files(files)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Serves one connection until it ends.
pub async fn serve_http<F>(io: TlsStream<TcpStream>, max_streams: u32, handle: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let span = info_span!("request", method = %request.method(), path = request.uri().path());
        // Boxed, so that this large future is freed once the response starts. Otherwise each of a kubelet's hundreds of
        // watches would keep its memory for as long as it streams.
        Box::pin(handle(request).instrument(span)).map(Ok::<_, Infallible>)
    });

    let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(max_streams).max_pending_accept_reset_streams(max_streams as usize);
    let _ = builder.serve_connection(TokioIo::new(io), service).await;
}

impl Listener {
    /// Serves connections until the future is dropped.
    pub async fn run(self: Arc<Self>, socket: TcpListener) {
        accept::each(|| socket.accept(), |(tcp, peer)| self.clone().serve_connection(tcp, peer)).await;
    }

    #[instrument(name = "kubelet_connection", skip_all, fields(%peer))]
    async fn serve_connection(self: Arc<Self>, tcp: TcpStream, peer: SocketAddr) {
        let _ = tcp.set_nodelay(true);
        let Ok(Ok(io)) = timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(tcp)).await else { return };

        let (_, tls_session) = io.get_ref();
        let presented = tls_session.peer_certificates().and_then(<[_]>::first);
        let Some(certificate) = presented.and_then(|presented| self.credentials.find(presented)) else {
            warn!("rejected a client that does not have the kubelet's certificate");
            return;
        };

        CONNECTIONS.inc();
        serve_http(io, MAX_STREAMS, move |request| {
            let (listener, identity) = (self.clone(), Some(certificate.identity.clone()));
            async move { listener.proxy.handle(&identity, request).await }
        })
        .await;
        CONNECTIONS.dec();
    }
}
