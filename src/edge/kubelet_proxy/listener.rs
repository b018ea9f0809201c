//! Accepts the kubelet's TLS connections, and serves HTTP/2 or HTTP/1.1 on them.
//!
//! The proxy calls kube-apiserver with the kubelet's key, and its store holds Secrets. So it accepts only a client that
//! presents the very certificate that is in the kubelet's files, and gives the node's permissions to no other process.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::{Instrument, info_span, instrument, warn};

use super::handler::Proxy;
use super::metrics::CONNECTIONS;
use super::upstream::ClientIdentity;
use crate::edge::kubeconfig::Pem;
use crate::net::accept;
use crate::pki::{TlsFiles, certificates, tls};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A kubelet has a watch for each Secret and ConfigMap of its pods.
const MAX_STREAMS: u32 = 2000;

/// The kubelet's side of the proxy.
pub struct Listener {
    pub acceptor: TlsAcceptor,
    /// The values of `--kubelet-certificate`: each is `FILE` or `FILE,KEY`.
    pub kubelet_certificates: Vec<String>,
    pub proxy: Proxy,
}

/// Loads the proxy's serving certificate from `tls_dir`.
pub fn tls_acceptor(tls_dir: &Path) -> anyhow::Result<TlsAcceptor> {
    let files = TlsFiles::read(tls_dir)?;
    let mut config = tls::server_from_files(&files).context("cannot use --tls-dir")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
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
        let Some(identity) = self.authenticate(presented) else {
            warn!("rejected a client that does not have the kubelet's certificate");
            return;
        };

        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let listener = self.clone();
            let identity = identity.clone();
            let span = info_span!("kubelet_request", method = %request.method(), path = request.uri().path());
            async move {
                // Boxed, so that this large future is freed once the response starts. Otherwise each of a kubelet's
                // hundreds of watches would keep its memory for as long as it streams.
                let handling = Box::pin(listener.proxy.handle(&identity, request).instrument(span));
                Ok::<_, Infallible>(handling.await)
            }
        });
        let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        builder.http2().max_concurrent_streams(MAX_STREAMS).max_pending_accept_reset_streams(MAX_STREAMS as usize);

        CONNECTIONS.inc();
        let _ = builder.serve_connection(TokioIo::new(io), service).await;
        CONNECTIONS.dec();
    }

    /// Finds the kubelet's files that hold the presented certificate.
    ///
    /// They are read for each connection, because a kubelet reconnects after it has renewed its certificate,
    /// and when it is restarted with a changed kubeconfig.
    fn authenticate(&self, presented: Option<&CertificateDer>) -> Option<Arc<ClientIdentity>> {
        let from_flags = self.kubelet_certificates.iter().map(|files| {
            let (certificate, key) = files.split_once(',').unwrap_or((files, files));
            (Pem::File(certificate.into()), Pem::File(key.into()))
        });
        let kubeconfig = self.proxy.upstream.reload_kubeconfig();
        let from_kubeconfig = kubeconfig.map(|kubeconfig| (kubeconfig.certificate, kubeconfig.key));

        from_flags.chain(from_kubeconfig).find_map(|(certificate, key)| {
            let chain = certificate.read().ok()?;
            if certificates(&chain).ok()?.first() != presented {
                return None;
            }

            Some(Arc::new(ClientIdentity { chain, key: key.read().ok()? }))
        })
    }
}
