//! What `convert` and `revert` run on a node. An error that a command here ends with is shown to their operator.

mod change;
mod checks;
mod guard;
mod kubeconfig;
mod pods;
mod setup;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub use self::setup::{CacheChoices, CacheSetup};
use crate::tunnel::connect_tcp;

/// Where a pod that changes the kubelet has the host's file system.
pub const HOST_ROOT: &str = "/host";
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum Mode {
    Cloud,
    Edge,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check what a working mode needs, and prepare the agent's folder
    Prepare(checks::Options),
    /// Remove the agent's files
    CleanUp {
        #[arg(long, value_name = "FOLDER", default_value = crate::keys::STATE_DIR)]
        state_dir: PathBuf,
    },
    /// Put the cache in front of the kubelet, or replace it
    InstallCache(change::Options),
    /// Point the kubelet back at kube-apiserver, and remove the cache
    RemoveCache(change::Options),
    /// Carry out one of those two changes, as a static pod
    Guard {
        /// The change's ID
        change: String,
    },
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let enter_host = || {
        let entered = std::os::unix::fs::chroot(HOST_ROOT).and_then(|()| std::env::set_current_dir("/"));
        entered.with_context(|| format!("cannot enter the host's file system at {HOST_ROOT}"))
    };
    match command {
        Command::Prepare(options) => checks::prepare(options).await,
        Command::CleanUp { state_dir } => crate::agent::clear_folder(&state_dir),
        Command::InstallCache(options) => change::hand_over(enter_host().map(|()| options)?, true).await,
        Command::RemoveCache(options) => change::hand_over(enter_host().map(|()| options)?, false).await,
        Command::Guard { change } => {
            enter_host()?;
            change::take_over(&change).await
        }
    }
}

/// The body of what a port on loopback answers.
async fn fetch(port: u16, path: &str) -> anyhow::Result<String> {
    let exchange = async {
        let (mut tcp, mut reply) = (connect_tcp((Ipv4Addr::LOCALHOST, port), FETCH_TIMEOUT).await?, String::new());
        tcp.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes()).await?;
        tcp.take(1 << 20).read_to_string(&mut reply).await?;
        Ok(reply.split_once("\r\n\r\n").context("the answer is not HTTP")?.1.to_owned())
    };
    tokio::time::timeout(FETCH_TIMEOUT, exchange).await?
}
