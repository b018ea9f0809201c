//! The kubelet proxy (`holdfast cache`), which lets an edge node start its pods after a reboot without the control
//! plane.
//!
//! It runs on the node as a static pod, and the kubelet's kubeconfig points at it. While kube-apiserver is reachable,
//! the proxy forwards every request with the kubelet's own certificate, and copies the objects that the kubelet needs
//! into the [`Store`]. While it is unreachable, the proxy answers reads from that store and fails all other requests.
//!
//! | File | Purpose |
//! |---|---|
//! | `listener.rs` | Accepts the kubelet's connections and checks its certificate |
//! | `request_info.rs` | Parses a request into a verb, a resource and a cache key |
//! | `handler.rs` | Answers a request, from kube-apiserver or from the store |
//! | `watch.rs` | Applies a watch's events to the store as they pass |
//! | `response.rs` | Builds the responses that the proxy makes itself |
//! | `upstream.rs` | Pools connections to kube-apiserver, and detects outages |
//! | `write_behind.rs` | Decides when to flush the store and when to sweep it |
//! | `sweep.rs` | Removes objects that no pod refers to |
//! | `metrics.rs` | Metrics, which node setup also reads |

mod handler;
mod listener;
mod metrics;
pub(crate) mod request_info;
mod response;
mod sweep;
mod upstream;
mod watch;
mod write_behind;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use actix_web::HttpResponse;
use actix_web::web::{self, ServiceConfig};
use anyhow::{Context, bail};
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::handler::Proxy;
use self::listener::Listener;
use self::metrics::INFO;
pub use self::metrics::name as metric_name;
use self::upstream::Upstream;
use crate::edge::kubeconfig::Kubeconfig;
use crate::edge::store::Store;
use crate::web::probes::{self, Health};

/// The loopback port for `/metrics`, `/healthz` and `/readyz`. The last fails while the cache cannot be written.
pub const METRICS_PORT: u16 = super::KUBELET_PROXY_METRICS_PORT;
/// The file in `--tls-dir` with `USER:PASSWORD` for the proxy in `HTTPS_PROXY`. They are kept out of that variable,
/// because a static pod's environment shows in its mirror pod.
pub const PROXY_CREDENTIALS_FILE: &str = "proxy-credentials";
pub const KUBECONFIG_VARIABLE: &str = "HOLDFAST_KUBELET_KUBECONFIG";
/// The probe that succeeds while the kubelet's kubeconfig points at this proxy.
pub const IN_USE_PATH: &str = "/readyz/in-use";
const MEBIBYTE: usize = 1 << 20;

/// The flags of `holdfast cache`. Static pod manifests on nodes contain them.
#[derive(clap::Args)]
pub struct Options {
    /// kube-apiserver's URL
    #[arg(long, value_name = "URL")]
    server: http::Uri,
    /// The name in kube-apiserver's certificate [default: the URL's host]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Directory with kube-apiserver's ca.crt, and with the tls.crt and tls.key that the proxy presents to the kubelet
    #[arg(long, value_name = "DIR")]
    tls_dir: PathBuf,
    /// A client certificate that the kubelet may use, and its key if that is in another file
    #[arg(long, value_name = "FILE[,KEY]", required = true)]
    kubelet_certificate: Vec<String>,
    /// The kubelet's kubeconfig; its server, CA and certificate take precedence over the flags, and may change
    #[arg(long, value_name = "FILE", env = KUBECONFIG_VARIABLE)]
    kubelet_kubeconfig: Option<PathBuf>,
    /// Directory for the cached objects
    #[arg(long, value_name = "DIR")]
    objects_dir: PathBuf,
    /// The most disk space that the cached objects may use, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 128)]
    max_size: u16,
    /// Port for the kubelet, on 127.0.0.1
    #[arg(long, default_value_t = super::KUBELET_PROXY_PORT)]
    port: u16,
    /// Port for /metrics and /healthz, on 127.0.0.1
    #[arg(long, value_name = "PORT", default_value_t = METRICS_PORT)]
    metrics_port: u16,
    /// The ID to report in holdfast_cache_info, which distinguishes this proxy from the one that it replaces
    #[arg(long, default_value = "")]
    id: String,
}

/// Runs the proxy until `stop` is cancelled. It fails if one of its tasks ends, so that the kubelet restarts it.
pub async fn run(options: Options, stop: CancellationToken) -> anyhow::Result<()> {
    let kubelet_socket = bind_loopback(options.port).await?;
    let metrics_socket = bind_loopback(options.metrics_port).await?.into_std()?;

    let acceptor = listener::tls_acceptor(&options.tls_dir)?;
    let upstream = Arc::new(Upstream::new(
        options.server,
        options.server_name,
        options.tls_dir,
        options.kubelet_kubeconfig.clone(),
    )?);
    let store = Arc::new(Store::open(options.objects_dir, usize::from(options.max_size) * MEBIBYTE));
    let proxy = Proxy { store: store.clone(), upstream: upstream.clone() };
    let listener = Arc::new(Listener { acceptor, kubelet_certificates: options.kubelet_certificate, proxy });

    let health = Arc::new(Health::default());
    health.set_ready(true);
    INFO.with_label_values(&[&options.id]).set(1);

    let mut tasks = JoinSet::new();
    let add_in_use_probe = move |routes: &mut ServiceConfig| {
        let kubeconfig = options.kubelet_kubeconfig.clone();
        routes.route(IN_USE_PATH, web::get().to(move || std::future::ready(in_use(kubeconfig.as_deref()))));
    };
    tasks.spawn(probes::serve_with(metrics_socket, health.clone(), add_in_use_probe)?.map(drop));
    tasks.spawn(async move { upstream.monitor().await });
    tasks.spawn(write_behind::run(store, health));
    tasks.spawn(listener.run(kubelet_socket));
    info!(version = env!("CARGO_PKG_VERSION"), "kubelet proxy started");

    if let Some(ended) = stop.run_until_cancelled(tasks.join_next()).await {
        bail!("a task of the kubelet proxy stopped: {ended:?}");
    }
    Ok(())
}

fn in_use(kubeconfig: Option<&Path>) -> HttpResponse {
    if kubeconfig.is_none_or(Kubeconfig::points_at_cache) {
        HttpResponse::Ok().body("ok\n")
    } else {
        HttpResponse::ServiceUnavailable().body("the kubelet's kubeconfig does not point at the kubelet proxy\n")
    }
}

async fn bind_loopback(port: u16) -> anyhow::Result<TcpListener> {
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    socket.with_context(|| format!("cannot listen on 127.0.0.1:{port}"))
}
