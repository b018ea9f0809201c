//! The way to Kubernetes: clients, caches, Leases and Events.

mod cache;
pub mod events;
mod follow;
mod ids;
pub mod leader;
mod node;
mod pod;
mod refusal;
pub mod replicas;
mod signals;
mod toleration;

use std::time::Duration;

use anyhow::Context;
use backon::{BackoffBuilder, ExponentialBuilder};
use kube::api::PatchParams;
use kube::client::ClientBuilder;
use kube::{Client, Config};

pub use self::cache::Cache;
pub use self::follow::{Update, follow, watch_one, watch_one_as};
pub use self::ids::{NodeName, Revision, Uid, Version};
pub use self::node::NodeFacts;
pub use self::pod::{ContainerFacts, PodFacts};
#[cfg(test)]
pub use self::pod::{Marks, Stall};
pub use self::refusal::Refusal;
pub use self::toleration::{Grace, OFFLINE_TAINTS, first_toleration, grace, tolerates};

/// How long the API server may take to start its answer. Without it a silently dead connection hangs a caller.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

pub fn client(mut config: Config) -> anyhow::Result<Client> {
    // Callers decide for themselves: a delete that is repeated late would outlive the consent it was given under.
    config.default_retry = false;
    let builder = ClientBuilder::try_from(config).context("cannot use the cluster's credentials")?;
    Ok(builder.with_layer(&tower::timeout::TimeoutLayer::new(ANSWER_TIMEOUT)).build())
}

pub fn own_patch() -> PatchParams {
    PatchParams::apply(crate::keys::FIELD_MANAGER)
}

/// The HTTP status with which the API server refused a call, if it answered at all.
pub fn refusal_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// The API server's own words for a refusal, or else the chain of causes.
pub fn describe(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => format!("{:#}", anyhow::Error::new(other)),
    }
}

/// [`describe`] for an error that may not be the API server's.
pub fn describe_any(error: anyhow::Error) -> String {
    error.downcast().map_or_else(|other| format!("{other:#}"), describe)
}

/// Treats "not found" as success, for a call whose purpose is that the object be gone.
pub fn gone_is_fine<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(error) if refusal_code(&error) != Some(404) => Err(error),
        _ => Ok(()),
    }
}

/// Endless, jittered pauses that grow from `first` to about `longest`.
pub struct Backoff {
    shape: ExponentialBuilder,
    pauses: backon::ExponentialBackoff,
    longest: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        // Jitter adds up to as much again.
        let shape = ExponentialBuilder::new()
            .with_min_delay(first)
            .with_max_delay(longest / 2)
            .with_factor(1.5)
            .with_jitter()
            .without_max_times();
        Self { shape, pauses: shape.build(), longest }
    }

    pub fn reset(&mut self) {
        self.pauses = self.shape.build();
    }

    fn next(&mut self) -> Duration {
        self.pauses.next().unwrap_or(self.longest)
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next()).await;
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(200), Duration::from_secs(6))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_differ_between_callers_and_stay_within_their_bounds() {
        let (first, longest) = (Duration::from_millis(200), Duration::from_secs(8));
        let mut fleet: Vec<_> = (0..100).map(|_| Backoff::new(first, longest)).collect();
        for round in 0..30 {
            let pauses: std::collections::BTreeSet<_> = fleet.iter_mut().map(Backoff::next).collect();
            let most = if round == 0 { first * 2 } else { longest };
            assert!(pauses.len() > 90 && pauses.iter().all(|pause| (first..=most).contains(pause)), "{pauses:?}");
        }
    }
}
