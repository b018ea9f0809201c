//! Limits the TokenReviews that run at a time, and shares them fairly among the clients that wait for one.
//!
//! The limit keeps a fleet that reconnects at once from flooding the API server. But anyone can send a token, so each
//! client also has to pass two narrower queues. One is for its source address. Behind a NodePort or a load balancer many
//! agents share that, so the other is for its address and the pod that its token claims to be from.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::k8s::Uid;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Scope {
    Pod(IpAddr, Option<Uid>),
    Source(IpAddr),
    Everyone,
}

struct Queue {
    /// For clients that wait or are being reviewed.
    places: Semaphore,
    reviews: Semaphore,
}

impl Scope {
    fn new_queue(&self) -> Queue {
        let (places, reviews) = match self {
            Self::Pod(..) => (32, 4),
            Self::Source(_) => (1024, 16),
            Self::Everyone => (2048, 32),
        };
        Queue { places: Semaphore::new(places), reviews: Semaphore::new(reviews) }
    }
}

#[derive(Default)]
pub struct ReviewQueue {
    /// A queue exists only while a client is in it.
    queues: Mutex<HashMap<Scope, Weak<Queue>>>,
}

impl ReviewQueue {
    /// Runs `review` when it is this client's turn, or fails at once if one of its queues is full.
    ///
    /// `pod` must be `None` unless that pod exists, or a client could make up a new one for each attempt.
    pub async fn run<T>(&self, source: IpAddr, pod: Option<Uid>, review: impl Future<Output = T>) -> anyhow::Result<T> {
        let queues = [Scope::Pod(source, pod), Scope::Source(source), Scope::Everyone].map(|scope| self.queue(scope));

        let mut permits = Vec::new();
        for queue in &queues {
            permits.push(queue.places.try_acquire().ok().context("too many tokens are waiting for a review")?);
        }
        for queue in &queues {
            permits.push(queue.reviews.acquire().await?);
        }
        Ok(review.await)
    }

    fn queue(&self, scope: Scope) -> Arc<Queue> {
        let mut queues = self.queues.lock();
        if let Some(queue) = queues.get(&scope).and_then(Weak::upgrade) {
            return queue;
        }

        // Dropping unused entries only when the map is about to grow keeps the amortized cost of a call constant.
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.strong_count() > 0);
        }
        let queue = Arc::new(scope.new_queue());
        queues.insert(scope, Arc::downgrade(&queue));
        queue
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures::FutureExt;

    use super::*;

    const FLOOD: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
    const OTHER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));

    /// Whether a client is reviewed at once while `FLOOD` has 5,000 reviews that never end, which claim these pods.
    fn is_served_during_flood(claim: fn(u32) -> Option<Uid>, source: IpAddr, pod: &str) -> bool {
        let queue = ReviewQueue::default();
        let mut flood: Vec<_> = (0..5000).map(|n| Box::pin(queue.run(FLOOD, claim(n), pending::<()>()))).collect();
        flood.retain_mut(|review| review.now_or_never().is_none());

        let is_served = || matches!(queue.run(source, Some(pod.into()), ready(())).now_or_never(), Some(Ok(())));
        let during_flood = is_served();
        drop(flood);
        assert!(is_served(), "the queue did not recover");
        during_flood
    }

    #[test]
    fn flood_delays_only_the_clients_that_cannot_be_told_from_it() {
        let (no_pod, own_pod, many_pods) =
            (|_| None, |_| Some("stolen".into()), |n: u32| Some(n.to_string().as_str().into()));

        assert!(is_served_during_flood(no_pod, FLOOD, "agent"));
        assert!(is_served_during_flood(own_pod, FLOOD, "agent"));
        assert!(is_served_during_flood(many_pods, OTHER, "agent"));
        assert!(!is_served_during_flood(own_pod, FLOOD, "stolen"));
    }
}
