//! Changes the kubelet's way to kube-apiserver, and takes the change back unless heartbeats come through.
//!
//! Every change starts by pointing the kubelet straight at kube-apiserver. So a cache is never replaced while the
//! kubelet depends on it, and a guard that was killed anywhere can simply start again.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::change::{Change, POLL};
use super::kubeconfig::Kubeconfig;
use super::setup::{self, CacheSetup, file, load, save};
use super::{fetch, pods};
use crate::{cache, disk};

/// The kubelet's own kubeconfig, from before it is changed until the kubelet has been restarted with it again.
const ORIGINAL: &str = "kubelet.conf.original";
/// The setup that the kubelet was last pointed at, and the last that was seen to work.
const SWITCHED: &str = "switched.json";
const PROVEN: &str = "proven.json";
/// Far less than pods tolerate on a node that is not ready.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// A kubelet that has only just started takes two minutes to stop a static pod whose manifest goes.
const SETTLE: Duration = Duration::from_secs(4);
/// For a cache that has worked before. It starts only once the kubelet has stopped the one that failed.
const WAY_BACK: Duration = Duration::from_secs(150);
/// A change that kills its guard again and again is given up.
const MAX_ATTEMPTS: u32 = 2;

pub fn is_switched() -> bool {
    file(ORIGINAL).exists()
}

pub fn has_left_traces(setup: &CacheSetup) -> bool {
    is_switched() || pods::cache_path(setup).exists() || file(pods::OBJECTS).exists()
}

pub async fn carry_out(change: &Change) -> anyhow::Result<()> {
    let (wanted, proven) = (&change.setup, load::<CacheSetup>(PROVEN));
    let is_in_use =
        is_switched() && load(SWITCHED) == proven && reading("holdfast_cache_connections").await > Some(0.0);
    if change.install && is_in_use && proven.as_ref() == Some(wanted) && Kubeconfig::is_ours(&wanted.kubeconfig) {
        return Ok(());
    }
    go_direct(wanted).await?;
    if let Some(earlier) = proven.as_ref().filter(|earlier| earlier.static_pods != wanted.static_pods) {
        setup::remove(&pods::cache_path(earlier))?;
    }
    if !change.install {
        return take_out(wanted).await;
    }
    let attempt = if change.attempts > MAX_ATTEMPTS {
        Err(anyhow!("the change was interrupted again and again"))
    } else {
        put_in(wanted, Duration::ZERO, change).await
    };
    let Err(error) = attempt else { return Ok(()) };
    go_direct(wanted).await.with_context(|| format!("{error:#}; and then"))?;
    let mut cause = format!("{error:#}");
    if let Some(earlier) = proven.filter(|_| change.attempts <= MAX_ATTEMPTS + 1) {
        match put_in(&earlier, WAY_BACK, change).await {
            Ok(()) => bail!("{cause}; the earlier cache is back"),
            Err(error) => cause += &format!("; going back to the earlier cache failed too: {error:#}"),
        }
        go_direct(&earlier).await?;
    }
    take_out(wanted).await?;
    bail!("{cause}; the kubelet has its original kubeconfig")
}

async fn put_in(setup: &CacheSetup, least_patience: Duration, change: &Change) -> anyhow::Result<()> {
    let original = Kubeconfig::read(&setup.kubeconfig)?;
    let (manifest, id) = pods::cache(setup, &original, &change.environment)?;
    setup::write(&pods::cache_path(setup), &manifest.to_string())?;
    let (patience, this_one) =
        (Duration::from_secs(setup.timeout_seconds).max(least_patience), format!("holdfast_cache_info{{id=\"{id}\"}}"));
    let started = until(patience, async || reading(&this_one).await == Some(1.0)).await;
    ensure!(started, "the cache {} did not start within {patience:?}", setup.image);
    let patience = patience.min(LONGEST_SILENCE);
    let online = until(patience, async || reading("holdfast_cache_online").await == Some(1.0)).await;
    ensure!(online, "the cache cannot reach {}", original.server);

    let heartbeats = async || reading("holdfast_cache_heartbeats_total").await;
    let before = heartbeats().await;
    save(SWITCHED, setup)?;
    setup::write(&file(ORIGINAL), &original.text)?;
    write_through_links(&setup.kubeconfig, &original.through_cache(&pods::certificate())?)?;
    restart(setup).await?;
    ensure!(
        until(patience, async || heartbeats().await > before).await,
        "no heartbeat came through the cache within {patience:?}"
    );
    save(PROVEN, setup)
}

/// Returns once the kubelet no longer needs the cache.
async fn go_direct(fallback: &CacheSetup) -> anyhow::Result<()> {
    let Ok(original) = std::fs::read_to_string(file(ORIGINAL)) else { return Ok(()) };
    let switched = load::<CacheSetup>(SWITCHED).unwrap_or(fallback.clone());
    // Somebody else, such as kubeadm, may have written a newer one.
    if Kubeconfig::is_ours(&switched.kubeconfig) || !switched.kubeconfig.exists() {
        write_through_links(&switched.kubeconfig, &original)?;
    }
    let mut restarted = restart(&switched).await;
    if restarted.is_err() {
        sleep(Duration::from_secs(2)).await;
        restarted = restart(fallback).await;
    }
    // A command that never worked never moved the kubelet either.
    if !until(LONGEST_SILENCE, async || reading("holdfast_cache_connections").await <= Some(0.0)).await {
        restarted?;
        bail!(
            "the kubelet still uses the cache, which therefore stays; its next restart goes straight to kube-apiserver"
        );
    }
    setup::remove(&file(ORIGINAL))
}

async fn take_out(setup: &CacheSetup) -> anyhow::Result<()> {
    setup::remove(&file(PROVEN)).and_then(|()| setup::remove(&file(SWITCHED)))?;
    setup::remove(&pods::cache_path(setup))?;
    until(LONGEST_SILENCE, async || reading("holdfast_cache_info").await.is_none()).await;
    for folder in [pods::OBJECTS, pods::TLS].map(file) {
        disk::absent_is_fine(std::fs::remove_dir_all(&folder))
            .with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(())
}

fn write_through_links(path: &Path, content: &str) -> anyhow::Result<()> {
    setup::write(&path.canonicalize().unwrap_or(path.into()), content)
}

async fn restart(setup: &CacheSetup) -> anyhow::Result<()> {
    let mut command = tokio::process::Command::new("/bin/sh");
    command.args(["-c", &setup.restart]).stdin(Stdio::null()).kill_on_drop(true);
    command
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        .env("SYSTEMD_IGNORE_CHROOT", "1");
    // Into a file, since a kubelet that the command starts would hold a pipe open for ever.
    let log = file("restart.log");
    if let Ok(output) = std::fs::File::create(&log) {
        command.stdout(output.try_clone()?).stderr(output);
    }
    let failed = || format!("{:?} failed", setup.restart);
    let status = timeout(LONGEST_SILENCE, command.status()).await.with_context(failed)?.with_context(failed)?;
    ensure!(status.success(), "{}: {:.300}", failed(), std::fs::read_to_string(&log).unwrap_or_default().trim());
    sleep(SETTLE).await;
    Ok(())
}

/// A series of the cache's metrics; zero if it has none, and `None` if no cache answers.
async fn reading(series: &str) -> Option<f64> {
    let scrape = fetch(cache::METRICS_PORT, "/metrics").await.ok()?;
    let line = scrape.lines().find(|line| line.starts_with(series));
    Some(line.and_then(|line| line.rsplit(' ').next()?.parse().ok()).unwrap_or(0.0))
}

async fn until(patience: Duration, done: impl AsyncFn() -> bool) -> bool {
    let started = Instant::now();
    while !done().await {
        if started.elapsed() > patience {
            return false;
        }
        sleep(POLL).await;
    }
    true
}
