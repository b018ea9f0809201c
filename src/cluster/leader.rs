//! Elects the replica that runs the controllers.
//!
//! Two replicas can believe for a moment that they lead, so no write may rely on leadership for its safety.

use std::sync::LazyLock;

use kube::Client;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder, LeaseManagerError};
use prometheus::{IntGauge, register_int_gauge};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::Backoff;
use crate::keys;

/// How long controllers stand still after the leader is killed. One that is stopped hands over at once.
const LEASE_SECONDS: u64 = 15;
/// Renewal starts this long before the Lease runs out.
const GRACE_SECONDS: u64 = 8;

static LEADER: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_leader", "1 on the replica that runs the controllers.").expect("unique metric")
});

/// Runs `lead` whenever this replica leads, and drops it when it no longer does, until `stop`.
pub async fn campaign<F>(client: Client, identity: String, stop: CancellationToken, lead: impl Fn() -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut backoff = Backoff::default();
    LEADER.set(0);
    while !stop.is_cancelled() {
        let builder = LeaseManagerBuilder::new(client.clone(), keys::object::LEADER_LEASE)
            .with_namespace(keys::NAMESPACE)
            .with_identity(&identity)
            .with_duration(LEASE_SECONDS)
            .with_grace(GRACE_SECONDS);
        let result = async { hold(builder.build().await?, &stop, &lead).await }.await;
        LEADER.set(0);
        if let Err(error) = result {
            warn!(%error, "leader election failed; retrying");
            stop.run_until_cancelled(backoff.pause()).await;
        }
    }
}

async fn hold<F>(lease: LeaseManager, stop: &CancellationToken, lead: &impl Fn() -> F) -> Result<(), LeaseManagerError>
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut controllers = None;
    while let Some(leading) = stop.run_until_cancelled(lease.changed()).await {
        let leading = leading?;
        info!(leading, "leadership changed");
        LEADER.set(leading.into());
        controllers = leading.then(|| AbortOnDropHandle::new(tokio::spawn(lead())));
    }
    if controllers.take().is_some() {
        lease.release().await?;
    }
    Ok(())
}
