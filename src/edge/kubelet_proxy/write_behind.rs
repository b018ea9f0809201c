//! The background task that flushes the store to disk and sweeps it.
//!
//! The task wakes when the store changes, when a failed flush is due to be retried, or when a sweep is due. A change
//! schedules a sweep for one grace period later. While nothing changes, the task does no work.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::sweep::{SweepOutcome, sweep};
use crate::disk;
use crate::edge::store::Store;
use crate::timer::{Timer, TimerName};
use crate::web::probes::Health;

/// Lets a burst of changes to a pod's status become one write.
const WRITE_DEBOUNCE: Duration = Duration::from_millis(100);
const WRITE_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The kubelet can ask for a new pod's Secret just before the store has that pod.
const SWEEP_GRACE: Timer = Timer::from_secs(TimerName::CacheSweepGrace, 10);

/// Keeps the disk up to date with the store, and marks `health` as not ready while that fails. It never returns.
pub async fn run(store: Arc<Store>, health: Arc<Health>) {
    let mut is_failing = false;
    let mut next_sweep = None;
    loop {
        let deadline = if is_failing { Some(Instant::now() + WRITE_RETRY_INTERVAL) } else { next_sweep };
        let has_changed = tokio::select! {
            () = store.changed.notified() => true,
            Some(()) = OptionFuture::from(deadline.map(sleep_until)) => false,
        };
        sleep(WRITE_DEBOUNCE).await;

        let now = Instant::now();
        let is_sweep_due = next_sweep.take_if(|time| *time <= now).is_some();
        let result = sweep_and_flush(store.clone(), is_sweep_due).await;

        let needs_sweep = has_changed || matches!(result, Err(_) | Ok(SweepOutcome::Deferred));
        if needs_sweep {
            next_sweep.get_or_insert(now + SWEEP_GRACE.get());
        }

        match &result {
            Err(error) if !is_failing => {
                warn!(%error, "cannot write the cache; requests are still forwarded, and writes are retried");
            }
            Ok(_) if is_failing => info!("writes to the cache work again"),
            _ => {}
        }
        is_failing = result.is_err();
        health.set_ready(!is_failing);
    }
}

async fn sweep_and_flush(store: Arc<Store>, is_sweep_due: bool) -> io::Result<SweepOutcome> {
    disk::run_blocking(move || {
        let outcome = if is_sweep_due { sweep(&store, SWEEP_GRACE.get()) } else { SweepOutcome::Skipped };
        store.flush()?;
        Ok(outcome)
    })
    .await
}
