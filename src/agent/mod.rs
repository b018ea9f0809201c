//! The agent: dials out from an edge node, says when its pods may be replaced, and serves the node's owner.

mod control;
mod inhibit;
mod local_api;
mod outbox;
mod pods;
mod ports;
mod uplink;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::outbox::Outbox;
use self::pods::Pods;
pub use self::ports::Ports;
pub use self::uplink::Dialing;
use self::uplink::Link;

pub const LOCAL_PORT: u16 = 10267;
/// How the answer to `/version` starts.
pub const VERSION_PREFIX: &str = "holdfast agent ";
const PODS: &str = "pods.json";
const REQUESTS: &str = "requests";
const INHIBIT: &str = "inhibit";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    dialing: Dialing,
    #[command(flatten)]
    ports: Ports,
    /// Folder for the last list of pods, undelivered requests and the inhibit folder
    #[arg(long, value_name = "FOLDER", default_value = crate::keys::STATE_DIR)]
    state_dir: PathBuf,
    /// Port of the local API, on 127.0.0.1
    #[arg(long, default_value_t = LOCAL_PORT)]
    port: u16,
    /// File with the bearer token that the local API demands [default: none is demanded]
    #[arg(long, value_name = "FILE", env = "HOLDFAST_API_TOKEN_FILE")]
    api_token_file: Option<PathBuf>,
}

struct Agent {
    pods: Pods,
    outbox: Outbox,
    link: Link,
    ports: Ports,
    inhibit_dir: PathBuf,
    api_token_file: Option<PathBuf>,
}

/// Returns the inhibit folder.
pub fn prepare_folder(folder: &Path) -> anyhow::Result<PathBuf> {
    let inhibit = folder.join(INHIBIT);
    std::fs::create_dir_all(&inhibit).with_context(|| format!("cannot create {}", inhibit.display()))?;
    Ok(inhibit)
}

/// Removes the agent's own files, so that a later agent delivers no stale request. Inhibit files are the owner's.
pub fn clear_folder(folder: &Path) -> anyhow::Result<()> {
    let removed = [std::fs::remove_file(folder.join(PODS)), std::fs::remove_dir_all(folder.join(REQUESTS))];
    let _ = std::fs::remove_dir(folder.join(INHIBIT));
    removed
        .into_iter()
        .try_for_each(crate::disk::absent_is_fine)
        .with_context(|| format!("cannot clear {}", folder.display()))
}

/// Starts from a folder in which every file has this content.
#[cfg(any(test, fuzzing))]
pub fn open_files(folder: &Path, content: &[u8]) -> anyhow::Result<()> {
    let (inhibit, requests) = (prepare_folder(folder)?, folder.join(REQUESTS));
    std::fs::create_dir_all(&requests)?;
    for path in [folder.join(PODS), requests.join("1.json"), inhibit.join("file")] {
        std::fs::write(path, content)?;
    }
    let reason = inhibit::reason(&inhibit).context("an inhibit file was overlooked")?;
    anyhow::ensure!(!reason.contains(char::is_control), "a reason is not one plain line");
    let pending = Outbox::open(requests)?.pending();
    for pod in Pods::open(folder.join(PODS)).list().iter().flat_map(|list| &list.pods) {
        local_api::view(&local_api::with_pending(pod, &pending));
    }
    Ok(())
}

pub async fn run(options: Options, stop: CancellationToken) -> anyhow::Result<()> {
    // First, so that a second agent on this node fails before it touches the first one's files.
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port));
    let socket = socket.with_context(|| format!("cannot listen on 127.0.0.1:{}", options.port))?;
    let inhibit_dir = prepare_folder(&options.state_dir)?;
    let agent = Arc::new(Agent {
        pods: Pods::open(options.state_dir.join(PODS)),
        outbox: Outbox::open(options.state_dir.join(REQUESTS))?,
        link: Link::default(),
        ports: options.ports,
        inhibit_dir,
        api_token_file: options.api_token_file,
    });
    let api = local_api::serve(socket, agent.clone())?;
    let api_handle = api.handle();
    let mut api = tokio::spawn(api);
    info!(version = env!("CARGO_PKG_VERSION"), "agent started");
    tokio::select! {
        () = uplink::run(agent, options.dialing) => {}
        ended = &mut api => anyhow::bail!("the local API stopped: {ended:?}"),
        () = stop.cancelled() => {}
    }
    api_handle.stop(true).await;
    Ok(())
}
