//! Lets one `convert` or `revert` run at a time. A run that is killed frees the lock by no longer renewing it.

use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use tokio::time::timeout;

use crate::keys;

const LEASE_SECONDS: u64 = 8;
const GRACE_SECONDS: u64 = 5;

pub async fn holding<T>(
    client: &Client,
    patience: Duration,
    say: &dyn Fn(&str),
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    crate::install::create_namespace(client, patience, say).await?;
    let build = || {
        let lease =
            LeaseManagerBuilder::new(client.clone(), keys::object::CONVERT_LEASE).with_namespace(keys::NAMESPACE);
        lease.with_duration(LEASE_SECONDS).with_grace(GRACE_SECONDS).build()
    };
    // Of two runs that create the Lease at once, one fails.
    let lease = match build().await {
        Ok(lease) => lease,
        Err(_) => build().await.context("cannot create the lock")?,
    };
    let mut acquiring = std::pin::pin!(lease.changed());
    let acquired = match timeout(Duration::from_secs(1), &mut acquiring).await {
        Ok(acquired) => acquired,
        Err(_) => {
            say("waiting for another convert or revert to finish");
            timeout(patience, acquiring).await.context("another convert or revert is still running")?
        }
    };
    acquired.context("cannot take the lock")?;
    let renewing = async {
        // An error is an outage, which the work reports by itself.
        while lease.changed().await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let result = tokio::select! {
        result = work => result,
        () = renewing => Err(anyhow!("another run has taken over; run this one again")),
    };
    let _ = lease.release().await;
    result
}
