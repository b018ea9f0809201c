//! The agent: dials out from an edge node, says when its pods may be replaced, and serves the node's owner.

mod control;
mod inhibit;
mod local_api;
mod outbox;
mod pods;
mod ports;
mod uplink;

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::outbox::Outbox;
use self::pods::Pods;
use self::uplink::Link;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    dialing: uplink::Dialing,
    #[command(flatten)]
    ports: ports::Ports,
    /// Folder for the last list of pods, undelivered requests and the inhibit folder
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/holdfast")]
    state_dir: PathBuf,
    /// Port of the local API, on 127.0.0.1
    #[arg(long, default_value_t = 10267)]
    port: u16,
    /// File with the bearer token that the local API demands [default: none is demanded]
    #[arg(long, value_name = "FILE", env = "HOLDFAST_API_TOKEN_FILE")]
    api_token_file: Option<PathBuf>,
}

struct Agent {
    pods: Pods,
    outbox: Outbox,
    link: Link,
    ports: ports::Ports,
    inhibit_dir: PathBuf,
    api_token_file: Option<PathBuf>,
}

pub async fn run(options: Options, stop: CancellationToken) -> anyhow::Result<()> {
    // First, so that a second agent on this node fails before it touches the first one's files.
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port));
    let socket = socket.with_context(|| format!("cannot listen on 127.0.0.1:{}", options.port))?;
    let inhibit_dir = options.state_dir.join("inhibit");
    std::fs::create_dir_all(&inhibit_dir).with_context(|| format!("cannot create {}", inhibit_dir.display()))?;
    let agent = Arc::new(Agent {
        pods: Pods::open(options.state_dir.join("pods.json")),
        outbox: Outbox::open(options.state_dir.join("requests"))?,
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
