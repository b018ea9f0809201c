//! Lets only one `convert` or `revert` run at a time.
//!
//! The lock is a Lease that the running command keeps renewing. If the command is killed, the Lease expires.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::Client;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tokio::time::{sleep, timeout};

use crate::admin::install::Report;
use crate::keys;

const LEASE_DURATION: Duration = Duration::from_secs(8);
/// The Lease is renewed this long before it expires.
const RENEWAL_MARGIN: Duration = Duration::from_secs(5);
/// If taking the lock takes longer than this, the operator is told that another run has it.
const SILENT_WAIT: Duration = Duration::from_secs(1);
const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Runs `work` while holding the lock, and cancels it if the lock is lost. The namespace must exist.
pub async fn with_lock<T>(
    client: &Client,
    wait_timeout: Duration,
    report: Report<'_>,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let lease = create_lease(client).await?;
    acquire(&lease, wait_timeout, report).await?;

    let result = tokio::select! {
        result = work => result,
        () = renew_until_lost(&lease) => Err(anyhow!("another convert or revert took over the lock; run this again")),
    };

    // If the release fails, the Lease expires by itself.
    let _ = lease.release().await;
    result
}

async fn create_lease(client: &Client) -> anyhow::Result<LeaseManager> {
    let build = || {
        LeaseManagerBuilder::new(client.clone(), keys::object::CONVERT_LEASE)
            .with_namespace(keys::NAMESPACE)
            .with_duration(LEASE_DURATION.as_secs())
            .with_grace(RENEWAL_MARGIN.as_secs())
            .build()
    };

    // If two runs create the Lease at once, one fails. Its second attempt finds the other's Lease.
    match build().await {
        Ok(lease) => Ok(lease),
        Err(_) => build().await.context("cannot create the lock"),
    }
}

async fn acquire(lease: &LeaseManager, wait_timeout: Duration, report: Report<'_>) -> anyhow::Result<()> {
    let mut acquiring = pin!(lease.changed());

    let acquired = match timeout(SILENT_WAIT, &mut acquiring).await {
        Ok(acquired) => acquired,
        Err(_) => {
            report("waiting for another convert or revert to finish");
            timeout(wait_timeout, acquiring).await.context("another convert or revert is still running")?
        }
    };
    acquired.context("cannot take the lock")?;
    Ok(())
}

async fn renew_until_lost(lease: &LeaseManager) {
    // An error means that the API server is unavailable, which the work notices and reports by itself.
    while lease.changed().await.is_err() {
        sleep(RENEWAL_RETRY_DELAY).await;
    }
}
