//! Limits the image pulls across all DaemonSets, and keeps one namespace from taking them all.
//!
//! The informer cache shows the pull pods that exist. The [`PullTracker`] remembers what it cannot show: the pods that
//! are about to be created, or were created a moment ago.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::control_plane::upgrade::plan::PullStatus;
use crate::k8s::{InformerCache, NodeName, PodInfo, Uid};

/// How long a reserved pull counts as running while the informer cache does not show its pod.
const RESERVATION_LIFETIME: Duration = Duration::from_secs(10);
/// One in this many slots is kept for the namespaces that have no pull running.
const RESERVED_SHARE: usize = 4;

/// Shares the cluster's pull slots among all workers.
pub struct PullTracker {
    max_pulls: usize,
    /// By the UID of the pod whose upgrade the pull prepares.
    reservations: Mutex<HashMap<Uid, Reservation>>,
}

struct Reservation {
    namespace: String,
    node: NodeName,
    at: Instant,
    is_created: bool,
}

impl PullTracker {
    pub fn new(max_pulls: usize) -> Self {
        Self { max_pulls, reservations: Mutex::default() }
    }

    /// Counts the pulls for a DaemonSet in `namespace`. Other workers wait until the result is dropped.
    pub fn lock_slots(&self, cache: &InformerCache, namespace: &str) -> PullSlots<'_> {
        let mut reservations = self.reservations.lock();
        let pull_pods: Vec<Arc<PodInfo>> = cache.pull_pods();

        let mut pulls = HashMap::new();
        for pull_pod in pull_pods.iter().filter(|pull_pod| !pull_pod.terminating) {
            if let Some((pod, _)) = &pull_pod.pulls_for {
                pulls.insert(pod.clone(), (pull_pod.namespace.as_str(), &pull_pod.node));
            }
        }
        reservations
            .retain(|pod, reservation| !pulls.contains_key(pod) && reservation.at.elapsed() < RESERVATION_LIFETIME);
        for (pod, reservation) in reservations.iter() {
            pulls.insert(pod.clone(), (&reservation.namespace, &reservation.node));
        }

        let mut count_by_namespace = HashMap::new();
        let mut pod_by_node = HashMap::new();
        for (pod, (pull_namespace, node)) in pulls {
            *count_by_namespace.entry(pull_namespace).or_default() += 1;
            if pull_namespace == namespace {
                pod_by_node.insert(node.clone(), pod);
            }
        }
        let free = free_slots(self.max_pulls, &count_by_namespace, namespace);
        PullSlots { reservations, pod_by_node, free }
    }

    /// Keeps the slot of a pull pod that has been created, until the informer cache shows that pod.
    pub fn confirm(&self, pod: &PodInfo) {
        if let Some(reservation) = self.reservations.lock().get_mut(&pod.uid) {
            reservation.is_created = true;
            reservation.at = Instant::now();
        }
    }

    /// Gives back the slot that was reserved for `pod`, unless its pull pod was created.
    pub fn release_if_unused(&self, pod: &PodInfo) {
        let mut reservations = self.reservations.lock();
        if reservations.get(&pod.uid).is_some_and(|reservation| !reservation.is_created) {
            reservations.remove(&pod.uid);
        }
    }
}

/// How many more pulls `namespace` may start.
fn free_slots(max_pulls: usize, count_by_namespace: &HashMap<&str, usize>, namespace: &str) -> usize {
    let shared = (max_pulls - max_pulls.div_ceil(RESERVED_SHARE)).max(1);
    // Whoever can create pods can forge pull pods, so no namespace counts for more than it could have been given.
    let used: usize = count_by_namespace.values().map(|count| shared.min(*count)).sum();

    let may_take_reserved = !count_by_namespace.contains_key(namespace) && used < max_pulls;
    shared.saturating_sub(used).max(may_take_reserved.into())
}

/// The pulls as one DaemonSet sees them, locked so that no other worker can count on the same free slots.
pub struct PullSlots<'a> {
    reservations: MutexGuard<'a, HashMap<Uid, Reservation>>,
    /// For each node that is pulling for this namespace, the pod whose upgrade that prepares.
    pod_by_node: HashMap<NodeName, Uid>,
    /// How many more pulls may start.
    pub free: usize,
}

impl PullSlots<'_> {
    /// The state of the pull that prepares the upgrade of `pod`.
    pub fn status_for(&mut self, cache: &InformerCache, pod: &PodInfo) -> PullStatus {
        if let Some(pull_pod) = cache.pods_owned_by(&pod.namespace, &pod.uid).pop() {
            self.reservations.remove(&pod.uid);
            return PullStatus::Exists(pull_pod);
        }
        if self.reservations.contains_key(&pod.uid) { PullStatus::Starting } else { PullStatus::None }
    }

    /// Whether the node of `pod` is pulling for another pod of its namespace. Another namespace's pull does not count,
    /// because its owner could make it last for ever.
    pub fn node_has_other_pull(&self, pod: &PodInfo) -> bool {
        self.pod_by_node.get(&pod.node).is_some_and(|other| *other != pod.uid)
    }

    /// Takes a slot for a pull pod that is about to be created. The caller must later confirm or release it.
    pub fn reserve(&mut self, pod: &PodInfo) {
        let (namespace, node) = (pod.namespace.clone(), pod.node.clone());
        self.reservations
            .insert(pod.uid.clone(), Reservation { namespace, node, at: Instant::now(), is_created: false });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control_plane::upgrade::plan::fixture::pod;

    #[test]
    fn one_namespace_cannot_take_every_slot_even_with_forged_pull_pods() {
        let free = |counts: &[(&str, usize)], namespace| free_slots(20, &counts.iter().copied().collect(), namespace);
        assert_eq!(free(&[], "a"), 15);
        assert_eq!(free(&[("a", 15)], "a"), 0);
        assert_eq!(free(&[("a", 15)], "b"), 1);
        assert_eq!(free(&[("a", 500)], "b"), 1);
        assert_eq!(free(&[("a", 15), ("b", 1)], "b"), 0);
    }

    #[test]
    fn pulls_stay_within_the_limit_and_leave_a_slot_for_a_second_namespace() {
        let mut rng = fastrand::Rng::with_seed(1);
        for max_pulls in 1..=40 {
            let mut counts = HashMap::from([("a", free_slots(max_pulls, &HashMap::new(), "a"))]);
            assert!(counts["a"] > 0 && (max_pulls == 1 || free_slots(max_pulls, &counts, "b") > 0), "{max_pulls}");

            for _ in 0..200 {
                let namespace = rng.choice(["a", "b", "c", "d", "e", "f"]).unwrap();
                let running = counts.get(namespace).copied().unwrap_or(0);
                counts.insert(namespace, rng.usize(..=running + free_slots(max_pulls, &counts, namespace)));
                counts.retain(|_, count| *count > 0);
                assert!(counts.values().sum::<usize>() <= max_pulls, "{max_pulls}: {counts:?}");
            }
        }
    }

    #[test]
    fn slot_whose_pull_pod_was_never_created_is_free_again_at_once() {
        let (tracker, cache, pod) = (PullTracker::new(1), InformerCache::default(), pod("n0", "v1"));
        for is_created in [false, true] {
            tracker.lock_slots(&cache, "").reserve(&pod);
            if is_created {
                tracker.confirm(&pod);
            }
            tracker.release_if_unused(&pod);

            let mut slots = tracker.lock_slots(&cache, "");
            assert_eq!((slots.status_for(&cache, &pod).has_started(), slots.free == 0), (is_created, is_created));
        }
    }
}
