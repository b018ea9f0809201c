//! Hands a change of the kubelet from the Job to the guard, through two files.
//!
//! The guard is a static pod. It needs no API server, runs on while the kubelet is down, and is started again if it
//! dies. So a change is finished or taken back whatever becomes of the Job.

use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::setup::{self, CacheSetup, FOLDER, file, load, save};
use super::{guard, kubeconfig, pods};

const CHANGE: &str = "change.json";
const OUTCOME: &str = "outcome.json";
pub const POLL: Duration = Duration::from_millis(250);
/// A kubelet looks for static pods every 20 s at the least, and has the guard's image already.
const GUARD_START: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// As convert writes it
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<CacheSetup>(text))]
    setup: CacheSetup,
    /// This program's image
    #[arg(long, value_name = "REF")]
    guard_image: String,
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    id: String,
    pub setup: CacheSetup,
    pub install: bool,
    /// The proxy settings of the agents, which the cache gets too.
    pub environment: BTreeMap<String, String>,
    /// How often a guard has started on it.
    pub attempts: u32,
}

#[derive(Serialize, Deserialize)]
struct Outcome {
    id: String,
    error: Option<String>,
}

pub async fn hand_over(Options { setup, guard_image }: Options, install: bool) -> anyhow::Result<()> {
    // An earlier change may still be under way.
    while load::<Change>(CHANGE)
        .is_some_and(|earlier| earlier.attempts > 0 && pods::guard_path(&earlier.setup).exists())
    {
        sleep(POLL).await;
    }
    if !install && !guard::has_left_traces(&setup) {
        return Ok(());
    }
    if install && !guard::is_switched() {
        kubeconfig::Kubeconfig::read(&setup.kubeconfig)?;
    }
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(FOLDER)
        .with_context(|| format!("cannot create {FOLDER}"))?;
    let environment =
        std::env::vars().filter(|(name, _)| ["https_proxy", "no_proxy"].contains(&&*name.to_lowercase())).collect();
    let (id, manifest, started) = (format!("{:08x}", fastrand::u32(..)), pods::guard_path(&setup), Instant::now());
    save(CHANGE, &Change { id: id.clone(), setup, install, environment, attempts: 0 })?;
    setup::write(&manifest, &pods::guard(&guard_image, &id).to_string())
        .context("is that the kubelet's static pod folder?")?;
    loop {
        if let Some(outcome) = load::<Outcome>(OUTCOME).filter(|outcome| outcome.id == id) {
            return outcome.error.map_or(Ok(()), |error| Err(anyhow!(error)));
        }
        if started.elapsed() > GUARD_START && load::<Change>(CHANGE).is_some_and(|change| change.attempts == 0) {
            setup::remove(&file(CHANGE)).and_then(|()| setup::remove(&manifest))?;
            bail!(
                "the kubelet did not start {}, so nothing was changed; is that its static pod folder?",
                manifest.display()
            );
        }
        sleep(POLL).await;
    }
}

pub async fn take_over(id: &str) -> anyhow::Result<()> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    if let Some(mut change) = load::<Change>(CHANGE).filter(|change| change.id == id) {
        if load::<Outcome>(OUTCOME).is_none_or(|outcome| outcome.id != change.id) {
            change.attempts += 1;
            // On a full disk the original must still come back.
            let counted = save(CHANGE, &change);
            change.attempts = if counted.is_ok() { change.attempts } else { u32::MAX };
            let error = guard::carry_out(&change).await.err().map(|error| format!("{error:#}"));
            eprintln!("{}", error.as_deref().unwrap_or("done"));
            save(OUTCOME, &Outcome { id: change.id.clone(), error })?;
        }
        // The change itself stays: the next Job may be writing its own as soon as this manifest is gone.
        setup::remove(&pods::guard_path(&change.setup))?;
    }
    terminate.recv().await;
    Ok(())
}
