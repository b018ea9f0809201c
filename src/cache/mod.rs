//! The cache: the kubelet's way to kube-apiserver, which also answers when the node has rebooted offline.

mod ask;
mod entry;
mod metrics;
mod serve;
mod store;
mod sweep;
#[cfg(test)]
mod tests;
mod upstream;

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::FutureExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

pub use self::ask::short_hash;
use self::metrics::{CONNECTIONS, INFO};
use self::serve::Proxy;
use self::store::Store;
use self::upstream::{Identity, Upstream};
use crate::accept;
use crate::disk;
use crate::pki::{TlsFiles, certificates, tls};
use crate::web::probes::{self, Health};

pub const PORT: u16 = 10269;
pub const METRICS_PORT: u16 = 10270;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A kubelet has a watch for each Secret and ConfigMap of its pods.
const MAX_STREAMS: u32 = 2000;
/// Lets a pod's burst of status changes become one write.
const GATHER: Duration = Duration::from_millis(100);
const RETRY_WRITES: Duration = Duration::from_secs(5);
/// The kubelet can ask for a new pod's Secret just before the store has that pod.
const SWEEP_GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// kube-apiserver's URL
    #[arg(long, value_name = "URL")]
    server: http::Uri,
    /// The name in its certificate [default: the URL's host]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Folder with its ca.crt, and with the tls.crt and tls.key that the cache shows the kubelet
    #[arg(long, value_name = "FOLDER")]
    tls_dir: PathBuf,
    /// A certificate that the kubelet may use, and its key if that is in another file
    #[arg(long, value_name = "FILE[,KEY]", required = true)]
    kubelet_certificate: Vec<String>,
    /// Folder for the objects
    #[arg(long, value_name = "FOLDER")]
    objects_dir: PathBuf,
    /// The most that they may take, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 128)]
    max_size: u16,
    /// Port for the kubelet, on 127.0.0.1
    #[arg(long, default_value_t = PORT)]
    port: u16,
    /// Port for /metrics and /healthz, on 127.0.0.1
    #[arg(long, value_name = "PORT", default_value_t = METRICS_PORT)]
    metrics_port: u16,
    /// Tells this cache from an earlier one, in holdfast_cache_info
    #[arg(long, default_value = "")]
    id: String,
}

struct Door {
    acceptor: TlsAcceptor,
    kubelet_certificates: Vec<String>,
    proxy: Proxy,
}

pub async fn run(options: Options, stop: CancellationToken) -> anyhow::Result<()> {
    let bind = async |port| {
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .await
            .with_context(|| format!("cannot listen on 127.0.0.1:{port}"))
    };
    let (listener, probes) = (bind(options.port).await?, bind(options.metrics_port).await?.into_std()?);
    let mut tls = tls::server_of(&TlsFiles::read(&options.tls_dir)?).context("cannot use --tls-dir")?;
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let upstream = Arc::new(Upstream::new(options.server, options.server_name, options.tls_dir.join("ca.crt"))?);
    let store = Arc::new(Store::open(options.objects_dir, usize::from(options.max_size) << 20));
    let proxy = Proxy { store: store.clone(), upstream: upstream.clone() };
    let door =
        Arc::new(Door { acceptor: Arc::new(tls).into(), kubelet_certificates: options.kubelet_certificate, proxy });

    let (mut tasks, health) = (JoinSet::new(), Arc::new(Health::default()));
    health.set_ready(true);
    INFO.with_label_values(&[&options.id]).set(1);
    tasks.spawn(probes::serve(probes, health)?.map(drop));
    tasks.spawn(async move { upstream.monitor().await });
    tasks.spawn(write_behind(store.clone()));
    tasks.spawn(async move { accept::each(|| listener.accept(), |(tcp, _)| door.clone().attend(tcp)).await });
    info!(version = env!("CARGO_PKG_VERSION"), "cache started");
    if let Some(ended) = stop.run_until_cancelled(tasks.join_next()).await {
        bail!("a part of the cache stopped: {ended:?}");
    }
    Ok(())
}

async fn write_behind(store: Arc<Store>) {
    let (mut is_failing, mut sweep_at) = (false, None);
    loop {
        let due = if is_failing { Some(tokio::time::Instant::now() + RETRY_WRITES) } else { sweep_at };
        let has_changed = tokio::select! {
            () = store.changed.notified() => true,
            Some(()) = futures::future::OptionFuture::from(due.map(tokio::time::sleep_until)) => false,
        };
        sleep(GATHER).await;
        let (now, store) = (tokio::time::Instant::now(), store.clone());
        let sweeps = sweep_at.take_if(|time| *time <= now).is_some();
        let work = move || {
            let is_settled = !sweeps || sweep::sweep(&store, SWEEP_GRACE).unwrap_or(true);
            store.flush().map(|()| is_settled)
        };
        let written = disk::off_thread(work).await;
        if has_changed || !written.as_ref().is_ok_and(|is_settled| *is_settled) {
            sweep_at.get_or_insert(now + SWEEP_GRACE);
        }
        match (std::mem::replace(&mut is_failing, written.is_err()), written) {
            (false, Err(error)) => warn!(%error, "cannot write the cache; requests still pass, and writes are retried"),
            (true, Ok(_)) => info!("the cache is written again"),
            _ => {}
        }
    }
}

impl Door {
    /// The files are read for each connection, since a kubelet that has renewed its certificate connects anew.
    ///
    /// Only the very certificate in the kubelet's files passes, so the cache lends the node's rights to nobody.
    fn identify(&self, presented: Option<&CertificateDer>) -> Option<Identity> {
        self.kubelet_certificates.iter().find_map(|files| {
            let (certificate, key) = files.split_once(',').unwrap_or((files, files));
            let chain = std::fs::read_to_string(certificate).ok()?;
            certificates(&chain).ok().filter(|own| own.first() == presented)?;
            Some(Arc::new((chain, std::fs::read_to_string(key).ok()?)))
        })
    }

    async fn attend(self: Arc<Self>, tcp: TcpStream) {
        let _ = tcp.set_nodelay(true);
        let Ok(Ok(io)) = timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(tcp)).await else { return };
        let Some(identity) = self.identify(io.get_ref().1.peer_certificates().and_then(<[_]>::first)) else {
            return warn!("refused a caller that does not have the kubelet's certificate");
        };
        let service = hyper::service::service_fn(move |request| {
            let (door, identity) = (self.clone(), identity.clone());
            // Boxed, or each of a kubelet's hundreds of watches would keep this large future's room while it streams.
            async move { Ok::<_, Infallible>(Box::pin(door.proxy.serve(&identity, request)).await) }
        });
        let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        builder.http2().max_concurrent_streams(MAX_STREAMS).max_pending_accept_reset_streams(MAX_STREAMS as usize);
        CONNECTIONS.inc();
        let _ = builder.serve_connection(TokioIo::new(io), service).await;
        CONNECTIONS.dec();
    }
}
