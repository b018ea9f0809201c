//! The commands (`holdfast node-servant`) that `convert` and `revert` run on a node.
//!
//! Each runs in a Job, and the error that it ends with is shown to the user of `convert` or `revert`. Most do their
//! work in the Job itself. `install-cache` and `remove-cache` must restart the kubelet, so they
//! hand their work to the guard: a short-lived static pod that finishes or rolls back the change whatever happens to
//! the Job.
//!
//! The subcommand of the [kubelet proxy](super::kubelet_proxy) is `cache`, so its flags, files and types use that name.
//!
//! | File | Purpose |
//! |---|---|
//! | `checks.rs` | Checks that a node can be converted |
//! | `command.rs` | Puts the `holdfast` command on a node |
//! | `settings.rs` | The kubelet proxy's settings, and the flags of `convert` that choose them |
//! | `change.rs` | Passes a change from the Job to the guard, and its outcome back |
//! | `guard.rs` | Installs or removes the kubelet proxy, and rolls back on failure |
//! | `cache_status.rs` | Tells from the kubelet proxy's metrics whether it works |
//! | `api_clients.rs` | Moves kube-proxy and other pods over to the kubelet proxy, and back |
//! | `kubelet.rs` | Restarts the kubelet |
//! | `restore.rs` | Keeps what it takes to restore the kubelet's kubeconfig, even on a full disk |
//! | `manifests.rs` | The static pods of the guard and the kubelet proxy |
//! | `files.rs` | The files in the kubelet proxy's directory on the node |

mod api_clients;
mod cache_status;
pub(crate) mod change;
mod checks;
mod command;
pub(crate) mod files;
mod guard;
mod kubelet;
pub(crate) mod manifests;
mod restore;
mod settings;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use self::change::Action;
pub use self::checks::{MAX_CLOCK_SKEW, describe_skew};
pub use self::command::{DEFAULT_DIRECTORY as DEFAULT_COMMAND_DIRECTORY, parse_directory as parse_command_directory};
pub use self::settings::{CacheOptions, CacheSetup};
use crate::edge::{agent, name_servers};

/// Where the host's file system is mounted in a pod that changes the host.
pub const HOST_ROOT: &str = "/host";
/// How often the Job and the guard check a condition that they are waiting for.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The role that a node is converted to, as `--working-mode` and the node's conversion record spell it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum WorkingMode {
    Cloud,
    Edge,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check that this node meets a working mode's requirements, and create the agent's state directory
    Prepare(checks::Options),
    /// Remove the agent's files
    CleanUp {
        /// The agent's state directory
        #[arg(long, value_name = "DIR", default_value = crate::keys::STATE_DIR)]
        state_dir: PathBuf,
    },
    /// Put the holdfast command on this node
    InstallCli(command::Options),
    /// Remove the holdfast command
    RemoveCli(command::Options),
    /// Install or replace the kubelet proxy, and point the kubelet at it
    InstallCache(change::Options),
    /// Point the kubelet back at kube-apiserver, and remove the kubelet proxy
    RemoveCache(change::Options),
    /// Apply the change that install-cache or remove-cache has requested; this runs as a static pod
    Guard {
        /// The change's ID
        change: String,
    },
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Prepare(options) => checks::prepare(options).await,
        Command::CleanUp { state_dir } => agent::clear_state_dir(&state_dir),
        Command::InstallCli(options) => command::install(&options),
        Command::RemoveCli(options) => command::remove(&options),
        Command::InstallCache(options) => {
            enter_host_root()?;
            change::request(options, Action::Install).await
        }
        Command::RemoveCache(options) => {
            enter_host_root()?;
            change::request(options, Action::Remove).await
        }
        Command::Guard { change } => {
            // The host's own resolv.conf may not be the one that the kubelet gives to pods.
            let name_servers = name_servers::of_this_container();
            enter_host_root()?;
            change::run_guard(&change, name_servers).await
        }
    }
}

/// Changes the root directory, so that paths, symbolic links and commands mean what they mean on the node.
fn enter_host_root() -> anyhow::Result<()> {
    std::os::unix::fs::chroot(HOST_ROOT)
        .and_then(|()| std::env::set_current_dir("/"))
        .with_context(|| format!("cannot enter the host's file system at {HOST_ROOT}"))
}

/// Polls `condition`, and returns whether it became true in time.
async fn wait_until(timeout: Duration, mut condition: impl AsyncFnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition().await {
        if started.elapsed() > timeout {
            return false;
        }
        sleep(POLL_INTERVAL).await;
    }
    true
}
