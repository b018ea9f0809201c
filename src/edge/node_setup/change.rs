//! Passes a change of the kubelet's configuration from the Job to the guard, and its outcome back.
//!
//! 1. The Job writes `change.json` and the guard's static pod manifest.
//! 2. The kubelet starts the guard, which counts its attempt in `change.json` and applies the change.
//! 3. The guard writes `outcome.json` and removes its own manifest.
//! 4. The Job reads the outcome, and exits with it.
//!
//! A static pod needs no API server, keeps running while the kubelet is down, and is restarted if it dies. So a change
//! is finished or rolled back whatever happens to the Job.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::files::{self, CHANGE, OUTCOME};
use super::{CacheSetup, POLL_INTERVAL, guard, manifests, restore};
use crate::edge::kubeconfig::Kubeconfig;

/// A kubelet looks for static pods at least every 20 s, and already has the guard's image.
const GUARD_START_TIMEOUT: Duration = Duration::from_secs(60);

/// The flags of `install-cache` and `remove-cache`.
#[derive(clap::Args)]
pub struct Options {
    /// The kubelet proxy's settings, as convert writes them
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<CacheSetup>(text))]
    setup: CacheSetup,
    /// The image to run the guard from, which is this program's own
    #[arg(long, value_name = "REF")]
    guard_image: String,
}

/// What should happen to the kubelet proxy.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Install,
    Remove,
}

/// The content of `change.json`.
#[derive(Serialize, Deserialize)]
pub struct Change {
    pub id: String,
    pub setup: CacheSetup,
    /// False if the kubelet proxy should be removed.
    pub install: bool,
    /// The agents' HTTPS proxy variables, which the kubelet proxy gets too.
    pub environment: BTreeMap<String, String>,
    /// How many times a guard has started to apply this change.
    pub attempts: u32,
    /// The name servers that the kubelet gives to pods, which the guard fills in.
    #[serde(skip)]
    pub name_servers: Vec<IpAddr>,
}

/// The content of `outcome.json`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// The ID of the change.
    id: String,
    error: Option<String>,
}

/// The Job's side: starts a guard, and waits for its outcome.
pub async fn request(Options { setup, guard_image }: Options, action: Action) -> anyhow::Result<()> {
    while is_change_in_progress() {
        sleep(POLL_INTERVAL).await;
    }

    if action == Action::Remove && !guard::has_anything_to_remove(&setup) {
        return Ok(());
    }
    if action == Action::Install && !restore::is_pending() {
        // An unusable kubeconfig is reported before anything is written to the node.
        Kubeconfig::read(&setup.kubeconfig)?;
    }

    if action == Action::Remove {
        restore::release_reserved_space()?;
    }

    let manifest_path = manifests::guard_path(&setup);
    let change = Change {
        id: format!("{:08x}", fastrand::u32(..)),
        setup,
        install: action == Action::Install,
        environment: proxy_variables(),
        attempts: 0,
        name_servers: Vec::new(),
    };
    match action {
        Action::Install => files::prepare_directory()?,
        Action::Remove => files::create_directory(Path::new(files::DIRECTORY))?,
    }
    create_static_pod_directory(&change.setup.static_pods)?;
    let requested_at = Instant::now();
    files::save(CHANGE, &change)?;

    let manifest = manifests::guard_pod(&guard_image, &change.id);
    files::write(&manifest_path, &manifest.to_string())
        .context("check that --static-pod-dir is the kubelet's static pod directory")?;
    wait_for_outcome(&change.id, &manifest_path, requested_at).await
}

/// A kubelet watches its `staticPodPath` even if that does not exist, as on many workers. The parent is not created,
/// because a missing one points to a wrong flag.
fn create_static_pod_directory(path: &Path) -> anyhow::Result<()> {
    if path.exists() {
        return Ok(());
    }
    std::fs::create_dir(path).with_context(|| {
        format!("cannot create {}; check that --static-pod-dir is the kubelet's static pod directory", path.display())
    })
}

/// Whether a guard is still applying the change of an earlier Job.
fn is_change_in_progress() -> bool {
    let Some(change) = files::load::<Change>(CHANGE) else { return false };
    change.attempts > 0 && manifests::guard_path(&change.setup).exists()
}

fn proxy_variables() -> BTreeMap<String, String> {
    std::env::vars().filter(|(name, _)| matches!(name.to_lowercase().as_str(), "https_proxy" | "no_proxy")).collect()
}

/// Withdraws the change if no guard starts. Once one has started, its own timeouts limit the wait.
async fn wait_for_outcome(id: &str, manifest_path: &Path, requested_at: Instant) -> anyhow::Result<()> {
    let is_unstarted = || files::load::<Change>(CHANGE).is_some_and(|change| change.attempts == 0);
    loop {
        if let Some(outcome) = load_outcome(id) {
            return outcome.error.map_or(Ok(()), |error| Err(anyhow!(error)));
        }

        if requested_at.elapsed() > GUARD_START_TIMEOUT && is_unstarted() {
            files::remove(&files::path(CHANGE))?;
            files::remove(manifest_path)?;
            bail!(
                "the kubelet did not start {}, so nothing was changed; check that --static-pod-dir is its static pod \
                 directory",
                manifest_path.display()
            );
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn load_outcome(id: &str) -> Option<Outcome> {
    files::load::<Outcome>(OUTCOME).filter(|outcome| outcome.id == id)
}

/// The guard's side: applies the change with this ID, unless it is finished or was withdrawn.
pub async fn run_guard(id: &str, name_servers: Vec<IpAddr>) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;

    if let Some(mut change) = files::load::<Change>(CHANGE).filter(|change| change.id == id) {
        if load_outcome(id).is_none() {
            change.name_servers = name_servers;
            attempt(&mut change).await?;
        }
        // `change.json` is not removed, because the next Job may write its own as soon as this manifest is gone.
        files::remove(&manifests::guard_path(&change.setup))?;
    }

    // The kubelet would restart a container that exits, so the guard waits to be stopped.
    terminate.recv().await;
    Ok(())
}

/// Counts an attempt, applies the change, and saves its outcome.
async fn attempt(change: &mut Change) -> anyhow::Result<()> {
    change.attempts += 1;
    if files::save(CHANGE, change).is_err() {
        // The original kubeconfig must be restored even on a full disk. With this count, the guard only rolls back.
        change.attempts = u32::MAX;
    }

    let error = guard::apply(change).await.err().map(|error| format!("{error:#}"));
    eprintln!("{}", error.as_deref().unwrap_or("done"));
    files::save(OUTCOME, &Outcome { id: change.id.clone(), error })
}
