//! Installs or removes the kubelet proxy. An installation is rolled back unless heartbeats pass through the proxy.
//!
//! Every change starts by pointing the kubelet directly at kube-apiserver. So a kubelet proxy is never replaced while
//! the kubelet depends on it, and a guard that was killed at any point can simply start again.
//!
//! A failed installation is rolled back to the last kubelet proxy that was verified. If there is none, or that fails
//! too, the kubelet proxy is removed and the kubelet keeps its original kubeconfig.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tokio::time::sleep;

use super::cache_status::{self, HeartbeatDetector};
use super::change::Change;
use super::files::{self, OBJECTS_DIR, RUNTIME_DIR, SWITCHED_SETUP, TLS_DIR, VERIFIED_SETUP};
use super::{CacheSetup, api_clients, kubelet, manifests, restore, wait_until};
use crate::edge::kubeconfig::Kubeconfig;
use crate::edge::offline_api;
use crate::net::interface;

/// The longest wait during which the kubelet may be sending no heartbeats. Pods tolerate an unready node far longer.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
/// The least time that the previous kubelet proxy gets to start. It starts only once the kubelet has stopped the failed
/// one.
const ROLLBACK_START_TIMEOUT: Duration = Duration::from_secs(150);
const RESTART_RETRY_DELAY: Duration = Duration::from_secs(2);
/// A kubelet renews its Lease every 10 s, so one that uses the kubelet proxy connects to it within this time.
const IDLE_PERIOD: Duration = Duration::from_secs(12);
/// An installation that keeps killing its guard is abandoned after this many attempts. The rollback gets one more.
const MAX_ATTEMPTS: u32 = 2;

/// Whether any part of a kubelet proxy is on this node.
pub fn has_anything_to_remove(setup: &CacheSetup) -> bool {
    restore::is_pending() || manifests::cache_path(setup).exists() || files::path(OBJECTS_DIR).exists()
}

/// Applies a change. If an installation fails, the error also says what the node was rolled back to.
pub async fn apply(change: &Change) -> anyhow::Result<()> {
    let wanted = &change.setup;
    let verified = files::load::<CacheSetup>(VERIFIED_SETUP);
    if change.install && verified.as_ref() == Some(wanted) && is_in_use(wanted).await {
        return Ok(());
    }

    bypass_cache(wanted).await?;
    if let Some(previous) = &verified
        && previous.static_pods != wanted.static_pods
    {
        files::remove(&manifests::cache_path(previous))?;
    }

    if !change.install {
        return uninstall(wanted).await;
    }
    let installed = if change.attempts > MAX_ATTEMPTS {
        Err(anyhow!("the change was interrupted too many times"))
    } else {
        install(wanted, Duration::ZERO, change).await
    };
    match installed {
        Ok(()) => Ok(()),
        Err(error) => roll_back(change, verified, error).await,
    }
}

/// Whether the kubelet is configured for a kubelet proxy with these settings, and is connected to it.
async fn is_in_use(setup: &CacheSetup) -> bool {
    restore::is_pending()
        && files::load::<CacheSetup>(SWITCHED_SETUP).as_ref() == Some(setup)
        && cache_status::has_connections().await
        && Kubeconfig::points_at_cache(&setup.kubeconfig)
}

/// Undoes a failed installation. It always returns an error, which starts with `error`.
async fn roll_back(change: &Change, previous: Option<CacheSetup>, error: anyhow::Error) -> anyhow::Result<()> {
    let mut cause = format!("{error:#}");
    bypass_cache(&change.setup).await.with_context(|| format!("{cause}; the rollback failed too"))?;

    if let Some(previous) = previous
        && change.attempts <= MAX_ATTEMPTS + 1
    {
        match install(&previous, ROLLBACK_START_TIMEOUT, change).await {
            Ok(()) => bail!("{cause}; the earlier kubelet proxy is back"),
            Err(error) => cause += &format!("; going back to the earlier kubelet proxy failed too: {error:#}"),
        }
        bypass_cache(&previous).await.with_context(|| format!("{cause}; the rollback failed too"))?;
    }

    uninstall(&change.setup).await?;
    bail!("{cause}; the kubelet has its original kubeconfig")
}

/// Starts a kubelet proxy, points the kubelet at it, and verifies that the kubelet and kube-proxy work through it.
async fn install(setup: &CacheSetup, min_start_timeout: Duration, change: &Change) -> anyhow::Result<()> {
    let start_timeout = Duration::from_secs(setup.timeout_seconds).max(min_start_timeout);
    let step_timeout = start_timeout.min(STEP_TIMEOUT);

    let original = Kubeconfig::read(&setup.kubeconfig)?;
    let pod = manifests::prepare_cache_pod(setup, &original, change)?;
    files::write(&manifests::cache_path(setup), &pod.manifest.to_string())?;

    let has_started = wait_until(start_timeout, async || cache_status::is_running_with_id(&pod.id).await).await;
    ensure!(has_started, "the kubelet proxy {} did not start within {start_timeout:?}", setup.image);
    let is_online = wait_until(step_timeout, cache_status::is_online).await;
    ensure!(is_online, "the kubelet proxy cannot reach {}", original.server);

    let mut heartbeats = HeartbeatDetector::start().await;
    files::save(SWITCHED_SETUP, setup)?;
    restore::save(&setup.kubeconfig, &original.text)?;
    let switched = original.through_cache(&manifests::serving_certificate_path())?;
    // If the kubeconfig is a symbolic link, the link stays.
    files::write(&files::resolve_links(&setup.kubeconfig), &switched)?;
    kubelet::restart(&setup.restart, STEP_TIMEOUT).await?;

    let has_heartbeat = wait_until(step_timeout, async || heartbeats.has_new_heartbeat().await).await;
    ensure!(has_heartbeat, "no heartbeat came through the kubelet proxy within {step_timeout:?}");

    api_clients::move_to_proxy().await?;
    files::save(VERIFIED_SETUP, setup)
}

/// Restores the kubelet's original kubeconfig, and returns once the kubelet no longer uses the kubelet proxy.
///
/// It uses the settings with which the kubelet was switched. `fallback` applies if those are lost or their restart
/// fails.
async fn bypass_cache(fallback: &CacheSetup) -> anyhow::Result<()> {
    restore::release_reserved_space()?;
    let switched = files::load::<CacheSetup>(SWITCHED_SETUP).unwrap_or_else(|| fallback.clone());
    if !restore::is_pending() && !Kubeconfig::points_at_cache(&switched.kubeconfig) {
        return Ok(());
    }
    restore::put_back(&switched.kubeconfig)?;

    let mut restarted = kubelet::restart(&switched.restart, STEP_TIMEOUT).await;
    if restarted.is_err() {
        sleep(RESTART_RETRY_DELAY).await;
        restarted = kubelet::restart(&fallback.restart, STEP_TIMEOUT).await;
    }

    match restarted {
        Ok(()) => {
            let is_unused = wait_until(STEP_TIMEOUT, async || !cache_status::has_connections().await).await;
            ensure!(
                is_unused,
                "the kubelet still uses the kubelet proxy, so it was not removed; after its next restart, the kubelet \
                 connects directly to kube-apiserver"
            );
        }
        // The command never worked and so never switched the kubelet, or someone has restarted it by hand.
        Err(error) if stays_idle().await => eprintln!("{error:#}; the kubelet does not use the kubelet proxy anyway"),
        Err(error) => bail!(
            "cannot restart the kubelet: {error:#}; its own kubeconfig is back, and the kubelet proxy was not removed; \
             restart the kubelet on the node, or correct --kubelet-restart-command, and run this again"
        ),
    }
    restore::finish()
}

/// Whether the kubelet leaves a running kubelet proxy unused. One that is down shows nothing: the kubelet may still be
/// trying to reach it.
async fn stays_idle() -> bool {
    !wait_until(IDLE_PERIOD, async || !cache_status::is_idle().await).await
}

/// Stops the kubelet proxy, and removes its objects and keys. The kubelet must no longer be using it.
async fn uninstall(setup: &CacheSetup) -> anyhow::Result<()> {
    files::remove(&files::path(VERIFIED_SETUP))?;
    files::remove(&files::path(SWITCHED_SETUP))?;
    api_clients::move_to_api_server().await;
    files::remove(&manifests::cache_path(setup))?;

    // A running kubelet proxy could write objects again. If it does not stop in time, its files are removed anyway.
    wait_until(STEP_TIMEOUT, async || !cache_status::is_running().await).await;
    if let Err(error) = interface::remove_local_address(*offline_api::ADDRESS.ip()).await {
        eprintln!("{error:#}; the next reboot removes it");
    }
    files::remove_directory(Path::new(RUNTIME_DIR))?;
    files::remove_directory(&files::path(OBJECTS_DIR))?;
    files::remove_directory(&files::path(TLS_DIR))
}
