//! The agent (`holdfast agent`), which runs on every edge node as a DaemonSet's pod.
//!
//! The agent dials out to a server and keeps that connection open, because nothing can dial in to a node behind NAT.
//! The server opens streams on the connection to reach the node's ports, to ask whether a pod may be replaced now, and
//! to send the node's pods. The agent also serves a local API, through which the on-site operator requests upgrades.
//!
//! The local API works offline and after a restart, because the agent keeps what it needs in its state directory:
//!
//! ```text
//! pods.json    the node's pods, as a server last sent them
//! site.json    the other nodes of its site, which the kubelet proxy reads
//! slices.sock  where the kubelet proxy learns which EndpointSlices have changed in the site
//! requests/    the on-site operator's requests that no server has answered yet
//! inhibit/     files with which programs on the node postpone upgrades
//! ```
//!
//! | File | Purpose |
//! |---|---|
//! | `dialer.rs` | Opens an authenticated connection to a server |
//! | `kube_proxy_bypass.rs` | Keeps kube-proxy from rewriting a load balancer's address |
//! | `uplink.rs` | Keeps a connection open, and dispatches its streams |
//! | `ports.rs` | Relays a stream to an allowed port of the node |
//! | `approval.rs` | Answers whether a pod may be replaced now |
//! | `control.rs` | Receives the node's pods, and delivers queued requests |
//! | `local_api/` | The HTTP API on loopback |
//! | `pod_view.rs` | Derives a pod's upgrade status from the stored list and the queued requests |
//! | `traffic.rs` | Reports the bytes on the node's link |
//! | `pods.rs`, `site.rs`, `slices.rs`, `outbox.rs`, `inhibit.rs` | The parts of the state directory |

mod approval;
mod control;
mod dialer;
pub(crate) mod inhibit;
mod kube_proxy_bypass;
mod local_api;
pub(crate) mod outbox;
mod pod_view;
pub(crate) mod pods;
mod ports;
mod site;
mod slices;
mod traffic;
mod uplink;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use http::StatusCode;
use tokio_util::sync::CancellationToken;
use tracing::info;

pub use self::dialer::Dialer;
pub use self::local_api::{AgentStatus, read_token};
use self::outbox::Outbox;
use self::pods::Pods;
pub use self::ports::AllowedPorts;
use self::site::SiteWriter;
use self::slices::SliceRelay;
use self::traffic::TrafficReporter;
use self::uplink::ConnectionStatus;
use crate::disk;
use crate::edge::{KUBELET_PROXY_METRICS_PORT, site_file, summary_socket};
use crate::net::loopback;

/// Some Windows editors start a text file with this.
const BYTE_ORDER_MARK: char = '\u{feff}';

/// The default port of the local API. It is the one on which OpenYurt's clients expect these routes.
pub const LOCAL_PORT: u16 = 10267;
/// The start of the response to `/version`, by which node setup recognizes a running agent.
pub const VERSION_PREFIX: &str = "holdfast agent ";

const PODS_FILE: &str = "pods.json";
const REQUESTS_DIR: &str = "requests";
const INHIBIT_DIR: &str = "inhibit";

/// The flags of `holdfast agent`.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    dialer: Dialer,
    #[command(flatten)]
    ports: AllowedPorts,
    /// Directory for the last list of pods, undelivered requests and the inhibit directory
    #[arg(long, value_name = "DIR", default_value = crate::keys::STATE_DIR)]
    state_dir: PathBuf,
    /// Port of the local API, on 127.0.0.1
    #[arg(long, default_value_t = LOCAL_PORT)]
    port: u16,
    /// File with the bearer token that the local API requires [default: no token is required]
    #[arg(long, value_name = "FILE", env = "HOLDFAST_API_TOKEN_FILE")]
    api_token_file: Option<PathBuf>,
}

/// The state that the tunnel's streams and the local API share.
struct Agent {
    pods: Pods,
    site: SiteWriter,
    slices: SliceRelay,
    traffic: TrafficReporter,
    outbox: Outbox,
    connection: ConnectionStatus,
    ports: AllowedPorts,
    inhibit_dir: PathBuf,
    api_token_file: Option<PathBuf>,
}

impl Agent {
    /// Loads what an earlier process left in `state_dir`.
    fn open(state_dir: &Path, ports: AllowedPorts, api_token_file: Option<PathBuf>) -> anyhow::Result<Self> {
        let inhibit_dir = prepare_state_dir(state_dir)?;
        Ok(Self {
            pods: Pods::open(state_dir.join(PODS_FILE)),
            site: SiteWriter::new(state_dir.join(site_file::NAME)),
            slices: SliceRelay::new(state_dir.join(summary_socket::NAME)),
            traffic: TrafficReporter::default(),
            outbox: Outbox::open(state_dir.join(REQUESTS_DIR))?,
            connection: ConnectionStatus::default(),
            ports,
            inhibit_dir,
            api_token_file,
        })
    }

    /// Says which of the agent and the kubelet proxy is failing to write its files, if either is.
    async fn disk_error(&self) -> Option<String> {
        if let Some(error) = self.pods.save_error().or_else(|| self.site.save_error()) {
            return Some(error);
        }

        let proxy_readiness = loopback::status(KUBELET_PROXY_METRICS_PORT, "/readyz").await.ok()?;
        (proxy_readiness == StatusCode::SERVICE_UNAVAILABLE).then(|| "the kubelet proxy cannot write its cache".into())
    }
}

/// Runs the agent until `stop` is cancelled. It fails if the local API stops, so that the kubelet restarts it.
pub async fn run(options: Options, stop: CancellationToken) -> anyhow::Result<()> {
    // The port is bound first, so that a second agent on this node fails before it touches the first one's files.
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))
        .with_context(|| format!("cannot listen on 127.0.0.1:{}", options.port))?;
    let agent = Arc::new(Agent::open(&options.state_dir, options.ports, options.api_token_file)?);

    let api = local_api::serve(socket, agent.clone())?;
    let api_handle = api.handle();
    let mut api_task = tokio::spawn(api);
    info!(version = env!("CARGO_PKG_VERSION"), "agent started");

    tokio::select! {
        () = uplink::run(agent.clone(), options.dialer) => {}
        () = agent.pods.retry_failed_saves() => {}
        () = agent.site.run() => {}
        () = agent.slices.run() => {}
        ended = &mut api_task => bail!("the local API stopped: {ended:?}"),
        () = stop.cancelled() => {}
    }
    api_handle.stop(true).await;
    Ok(())
}

/// Creates the state directory and the inhibit directory in it, and returns the path of the latter.
pub fn prepare_state_dir(state_dir: &Path) -> anyhow::Result<PathBuf> {
    let inhibit_dir = state_dir.join(INHIBIT_DIR);
    std::fs::create_dir_all(&inhibit_dir).with_context(|| format!("cannot create {}", inhibit_dir.display()))?;
    Ok(inhibit_dir)
}

/// Removes the agent's own files, so that a later agent delivers no stale request.
pub fn clear_state_dir(state_dir: &Path) -> anyhow::Result<()> {
    let pods_removed = disk::ignore_not_found(std::fs::remove_file(state_dir.join(PODS_FILE)));
    let site_removed = disk::ignore_not_found(std::fs::remove_file(state_dir.join(site_file::NAME)));
    let socket_removed = disk::ignore_not_found(std::fs::remove_file(state_dir.join(summary_socket::NAME)));
    let requests_removed = disk::ignore_not_found(std::fs::remove_dir_all(state_dir.join(REQUESTS_DIR)));
    // Inhibit files belong to the on-site operator, so their directory is removed only if it is empty.
    let _ = std::fs::remove_dir(state_dir.join(INHIBIT_DIR));

    pods_removed
        .and(site_removed)
        .and(socket_removed)
        .and(requests_removed)
        .with_context(|| format!("cannot clear {}", state_dir.display()))
}

/// For fuzzing: writes `content` to each kind of file in the state directory, and reads them all as the agent does.
#[cfg(any(test, fuzzing))]
pub fn open_files(state_dir: &Path, content: &[u8]) -> anyhow::Result<()> {
    let inhibit_dir = prepare_state_dir(state_dir)?;
    let requests_dir = state_dir.join(REQUESTS_DIR);
    std::fs::create_dir_all(&requests_dir)?;
    for path in [state_dir.join(PODS_FILE), requests_dir.join("1.json"), inhibit_dir.join("file")] {
        std::fs::write(path, content)?;
    }

    let reason = inhibit::reason(&inhibit_dir).context("an inhibit file was ignored")?;
    anyhow::ensure!(!reason.contains(char::is_control), "a reason contains a control character");

    let pending = Outbox::open(requests_dir)?.pending();
    let list = Pods::open(state_dir.join(PODS_FILE)).list();
    for pod in list.iter().flat_map(|list| list.parsed()) {
        pod_view::pod_upgrade(&pod_view::with_pending(&pod, &pending));
    }
    Ok(())
}
