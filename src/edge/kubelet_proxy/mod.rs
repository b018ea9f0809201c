//! The kubelet proxy (`holdfast cache`), which lets an edge node start its pods and serve its Services without the
//! control plane.
//!
//! It runs on the node as a static pod, and the kubelet's kubeconfig points at it. While kube-apiserver is reachable,
//! the proxy forwards every request with the kubelet's own certificate, and copies the objects that the kubelet needs
//! into the [`Store`]. While it is unreachable, the proxy answers reads from that store and fails all other requests.
//!
//! It does the same for kube-proxy, CoreDNS and some other pods, on a second listener.
//!
//! | File | Purpose |
//! |---|---|
//! | `listener.rs`, `credentials.rs` | Accept the kubelet's connections, and check its certificate |
//! | `request_info.rs` | Parses a request into a verb, a resource and a cache key |
//! | `handler.rs` | Answers a request, from kube-apiserver or from the store |
//! | `watch.rs`, `event_reader.rs` | Apply a watch's events to the store as they pass |
//! | `kubelet_view.rs` | Changes the objects that the kubelet reads, so that pods call the proxy |
//! | `status_writes.rs` | Learns the pods' addresses and readiness from the kubelet |
//! | `heartbeats.rs` | Sends fewer heartbeats on a metered link |
//! | `protobuf/` | Shortens each heartbeat, and reads EndpointSlices in their shorter encoding |
//! | `csi_node_writes.rs` | Stores which CSI drivers the kubelet has registered |
//! | `pod_api/` | The API for pods |
//! | `site/` | The true endpoints of this node and its neighbours |
//! | `response.rs` | Builds the responses that the proxy makes itself |
//! | `upstream/` | Pools connections to kube-apiserver, and detects outages |
//! | `write_behind.rs` | Decides when to flush the store and when to sweep it |
//! | `sweep.rs` | Removes objects that no pod refers to |
//! | `boot_files.rs` | What outlasts a restart of the proxy, but not a reboot |
//! | `status.rs`, `metrics.rs` | What the proxy reports about itself |

mod boot_files;
mod credentials;
mod csi_node_writes;
mod event_reader;
mod handler;
mod heartbeats;
mod kubelet_view;
mod listener;
mod metrics;
mod pod_api;
mod protobuf;
pub(crate) mod request_info;
mod response;
mod site;
mod status;
mod status_writes;
mod sweep;
mod upstream;
mod watch;
mod write_behind;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::web::{self, ServiceConfig};
use anyhow::{Context, bail};
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::boot_files::BootFiles;
use self::credentials::KubeletCredentials;
use self::handler::Proxy;
use self::kubelet_view::{KubeletView, PodEndpoint};
use self::listener::Listener;
use self::metrics::INFO;
pub use self::metrics::name as metric_name;
use self::pod_api::{KubeletNodeWatch, PodApi, Tokens};
use self::site::SiteState;
use self::site::membership::Membership;
use self::site::reports::Reports;
use self::site::summaries::Summaries;
use self::status::Reporter;
use self::upstream::Upstream;
use crate::edge::kubeconfig::Kubeconfig;
use crate::edge::offline_api::Accounts;
use crate::edge::store::Store;
use crate::edge::{name_servers, proxy_status, site_file, summary_socket};
use crate::pki::TlsFiles;
use crate::web::probes::{self, Health};

/// The loopback port for `/metrics`, `/healthz` and `/readyz`. The last fails while the cache cannot be written.
pub const METRICS_PORT: u16 = super::KUBELET_PROXY_METRICS_PORT;
/// The file in `--tls-dir` with `USER:PASSWORD` for the proxy in `HTTPS_PROXY`. They are kept out of that variable,
/// because a static pod's environment shows in its mirror pod.
pub const PROXY_CREDENTIALS_FILE: &str = "proxy-credentials";
/// The probe that succeeds while the kubelet's kubeconfig points at this proxy.
pub const IN_USE_PATH: &str = "/readyz/in-use";
const MEBIBYTE: usize = 1 << 20;
const BYPASS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The variables for the flags that were added after the first release. Node setup uses these, because the image of an
/// earlier release ignores a variable, but would reject a flag.
pub mod variable {
    pub const KUBECONFIG: &str = "HOLDFAST_KUBELET_KUBECONFIG";
    pub const POD_API_ADDRESS: &str = "HOLDFAST_POD_API_ADDRESS";
    pub const OFFLINE_API: &str = "HOLDFAST_OFFLINE_API";
    pub const SITE_FILE: &str = "HOLDFAST_SITE_FILE";
    pub const RUNTIME_DIR: &str = "HOLDFAST_RUNTIME_DIR";
}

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
    #[arg(long, value_name = "FILE", env = variable::KUBECONFIG)]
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
    /// Where pods reach the proxy; a link-local address is added to the interface lo [default: pods are not served]
    #[arg(long, value_name = "IP:PORT", env = variable::POD_API_ADDRESS)]
    pod_api_address: Option<SocketAddr>,
    /// Further service accounts whose pods read the API through the proxy
    #[arg(long, value_name = "NAMESPACE/SERVICEACCOUNT,...", env = variable::OFFLINE_API)]
    #[arg(value_parser = Accounts::parse, default_value = "", hide_default_value = true)]
    offline_api: Accounts,
    /// The agent's file with the members of the node's site [default: the node has no neighbours]
    #[arg(long, value_name = "FILE", env = variable::SITE_FILE)]
    site_file: Option<PathBuf>,
    /// A directory that a reboot empties, for what a restarted proxy needs
    #[arg(long, value_name = "DIR", env = variable::RUNTIME_DIR)]
    runtime_dir: Option<PathBuf>,
    /// The ID to report in holdfast_cache_info, which distinguishes this proxy from the one that it replaces
    #[arg(long, default_value = "")]
    id: String,
}

/// Runs the proxy until `stop` is cancelled. It fails if one of its tasks ends, so that the kubelet restarts it.
pub async fn run(options: Options, stop: CancellationToken) -> anyhow::Result<()> {
    let kubelet_socket = bind_loopback(options.port).await?;
    let metrics_socket = bind_loopback(options.metrics_port).await?.into_std()?;

    let acceptor = listener::tls_acceptor(&TlsFiles::read(&options.tls_dir)?).context("cannot use --tls-dir")?;
    let kubeconfig = options.kubelet_kubeconfig;
    let upstream = Arc::new(Upstream::new(options.server, options.server_name, options.tls_dir, kubeconfig.clone())?);
    let credentials = Arc::new(KubeletCredentials { files: options.kubelet_certificate, upstream: upstream.clone() });
    let store = Arc::new(Store::open(options.objects_dir.clone(), usize::from(options.max_size) * MEBIBYTE));

    let boot_files = BootFiles::new(options.runtime_dir);
    let node = credentials.newest().ok().and_then(|certificate| certificate.node()).unwrap_or_default();
    let site = Arc::new(SiteState::new(node, upstream.clone(), boot_files.clone()));
    let tokens = Arc::new(Tokens::new(site.clone(), credentials.clone()));
    note_if_bypassed(&site, kubeconfig.as_deref());

    let mut tasks = JoinSet::new();
    if let Some(path) = options.site_file {
        let socket = path.with_file_name(summary_socket::NAME);
        if socket.exists() {
            site.summaries.send_replace(Summaries::Expected);
        }
        tasks.spawn(site.clone().follow_summaries(socket));

        let copy_path = options.objects_dir.join(site_file::NAME);
        let reports = Arc::new(Reports { site: site.clone(), credentials: credentials.clone() });
        tasks.spawn(Membership::start(path, copy_path, reports.clone()).await.run());
        tasks.spawn(reports.serve());
    }

    let node_watch = Arc::new(KubeletNodeWatch::default());
    // If pods cannot be served, they go on calling kube-apiserver, and the node works while it is online.
    let (mut pod_endpoint, mut pod_api_error) = (None, None);
    if let Some(address) = options.pod_api_address {
        let api =
            Arc::new(PodApi::new(store.clone(), upstream.clone(), site.clone(), tokens.clone(), node_watch.clone()));
        match start_pod_api(&mut tasks, api, address, &boot_files).await {
            Ok(endpoint) => pod_endpoint = Some(endpoint),
            Err(error) => {
                warn!(error = format!("{error:#}"), "pods cannot read the API through the proxy");
                pod_api_error = Some(format!("{error:#}"));
            }
        }
    }

    let view = Arc::new(KubeletView {
        accounts: options.offline_api,
        pod_endpoint,
        name_servers: name_servers::of_this_container(),
        site: site.clone(),
        tokens: tokens.clone(),
        upstream: upstream.clone(),
        heartbeats: Default::default(),
        node_watch,
    });
    // No task has run yet that could serve a request.
    view.restore(&store);
    pod_api::restore_service_policies(&store, &site);

    let reporter = Arc::new(Reporter {
        site: site.clone(),
        store: store.clone(),
        upstream: upstream.clone(),
        credentials: credentials.clone(),
        view: view.clone(),
        pod_api_error,
        offline_since: Default::default(),
    });
    let health = Arc::new(Health::default());
    health.set_ready(true);
    INFO.with_label_values(&[&options.id]).set(1);
    let routes = further_routes(kubeconfig.clone(), reporter.clone());
    tasks.spawn(probes::serve_with(metrics_socket, health.clone(), routes)?.map(drop));

    let proxy = Proxy { store: store.clone(), upstream: upstream.clone(), site: site.clone(), view };
    tasks.spawn(Arc::new(Listener { acceptor, credentials, proxy }).run(kubelet_socket));
    tasks.spawn(async move { upstream.monitor().await });
    tasks.spawn(async move { reporter.record_outages(options.objects_dir.join(status::OUTAGE_FILE)).await });
    tasks.spawn(write_behind::run(store, health));
    tasks.spawn(site.clone().publish_views());
    tasks.spawn(async move {
        loop {
            sleep(BYPASS_CHECK_INTERVAL).await;
            note_if_bypassed(&site, kubeconfig.as_deref());
        }
    });
    info!(version = env!("CARGO_PKG_VERSION"), "kubelet proxy started");

    if let Some(ended) = stop.run_until_cancelled(tasks.join_next()).await {
        bail!("a task of the kubelet proxy stopped: {ended:?}");
    }
    Ok(())
}

async fn start_pod_api(
    tasks: &mut JoinSet<()>,
    api: Arc<PodApi>,
    address: SocketAddr,
    boot_files: &BootFiles,
) -> anyhow::Result<PodEndpoint> {
    let listener = pod_api::Listener::bind(address, boot_files).await?;
    let endpoint = PodEndpoint { address, ca: listener.ca.clone() };
    tasks.spawn(listener.run(api.clone()));
    tasks.spawn(api.sweep());
    Ok(endpoint)
}

/// A kubeconfig that cannot be read says nothing, since the kubelet goes on with the one that it has loaded.
fn note_if_bypassed(site: &SiteState, kubeconfig: Option<&Path>) {
    if kubeconfig.is_some_and(|path| path.exists() && !Kubeconfig::points_at_cache(path)) {
        site.update_pods(|pods| pods.note_bypass(Instant::now()));
    }
}

fn further_routes(kubeconfig: Option<PathBuf>, reporter: Arc<Reporter>) -> impl Fn(&mut ServiceConfig) + Clone + Send {
    move |routes| {
        let (kubeconfig, reporter) = (kubeconfig.clone(), reporter.clone());
        routes.route(IN_USE_PATH, web::get().to(move || std::future::ready(in_use(kubeconfig.as_deref()))));
        routes.route(proxy_status::PATH, web::get().to(move || std::future::ready(web::Json(reporter.status()))));
    }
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
