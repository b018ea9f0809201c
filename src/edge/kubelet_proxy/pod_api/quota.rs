//! Names what is stored for each service account, limits it, and removes it when the account's last pod has gone.
//!
//! A key has the form `TIER-ACCOUNT-CONTENT-REQUEST`, of which the second and the last part are hashes. It is the name of
//! a directory, so a change to it makes every node lose what its pods have read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::PodApi;
use super::request::{KnownResource, Target};
use super::tokens::Caller;
use crate::edge::kubelet_proxy::MEBIBYTE;
use crate::edge::offline_api::Tier;
use crate::edge::store::Usage;
use crate::edge::store::key::{CacheKey, POD_READS, SYSTEM_READS, short_hash};
use crate::timer::{Timer, TimerName};

const SWEEP_INTERVAL: Timer = Timer::from_secs(TimerName::CacheSweepGrace, 10);
/// An unwatched list stays in memory for this long, so that its next page or its watch finds it.
const IDLE_TIME: Duration = Duration::from_secs(60);
/// Discovery alone can take one for each API group.
const MAX_KEYS_PER_ACCOUNT: usize = 512;

pub fn key_for(caller: &Caller, target: &Target) -> CacheKey {
    let content = if target.resource == Some(KnownResource::Services) { "services" } else { "other" };
    let request = [&caller.audiences, &target.path, &target.query, &target.accept].map(|part| part.as_bytes());
    CacheKey(format!("{}-{content}-{}", prefix_for(&caller.account, caller.tier), short_hash(&request)))
}

fn prefix_for(account: &str, tier: Tier) -> String {
    let resource = if tier == Tier::System { &SYSTEM_READS } else { &POD_READS };
    format!("{}-{}", resource.plural, short_hash(&[account.as_bytes()]))
}

/// `TIER-ACCOUNT`, or `None` for a key of the kubelet's.
fn prefix_of(key: &CacheKey) -> Option<&str> {
    let is_a_pods = [SYSTEM_READS.plural, POD_READS.plural].contains(&key.plural());
    key.0.rsplitn(3, '-').nth(2).filter(|_| is_a_pods)
}

pub fn is_system_list_of_services(key: &CacheKey) -> bool {
    key.plural() == SYSTEM_READS.plural && key.0.split('-').nth(2) == Some("services")
}

impl PodApi {
    /// How many more bytes of lists the caller's account may keep in memory, apart from the list with this key.
    pub(super) fn memory_left(&self, caller: &Caller, key: &CacheKey) -> usize {
        let limit = if caller.tier == Tier::System { 64 * MEBIBYTE } else { 8 * MEBIBYTE };

        let collections = self.collections.lock();
        let others = collections.values().filter(|other| other.key != *key && prefix_of(&other.key) == prefix_of(key));
        let (count, used) = others.fold((0, 0), |(count, used), other| (count + 1, used + other.contents().size));
        if count < MAX_KEYS_PER_ACCOUNT { limit.saturating_sub(used) } else { 0 }
    }

    /// Removes what the account of this key has used least recently, until the account is within its limits.
    pub(super) fn enforce_disk_quota(&self, key: &CacheKey) {
        let mut own = self.store.usage();
        own.retain(|usage| prefix_of(&usage.key) == prefix_of(key));
        self.evict(own);
    }

    fn evict(&self, mut own: Vec<Usage>) {
        let is_system = own.first().is_some_and(|usage| usage.key.plural() == SYSTEM_READS.plural);
        // The store itself limits all accounts of a tier together.
        let max_size = if is_system { usize::MAX } else { self.store.max_size() / 8 };

        own.sort_by_key(|usage| std::cmp::Reverse(usage.last_used));
        let (mut count, mut size) = (0, 0);
        for usage in own {
            if count < MAX_KEYS_PER_ACCOUNT && size + usage.size <= max_size {
                (count, size) = (count + 1, size + usage.size);
            } else {
                self.store.remove_collection(&usage.key);
            }
        }
    }

    /// Frees memory and disk space that no pod needs. It never returns.
    pub async fn sweep(self: Arc<Self>) {
        let mut orphans = BTreeSet::new();
        loop {
            sleep(SWEEP_INTERVAL.get()).await;
            let is_in_use = |collection: &Arc<super::Collection>| {
                Arc::strong_count(collection) > 1 || collection.last_used.lock().elapsed() < IDLE_TIME
            };
            self.collections.lock().retain(|_, collection| is_in_use(collection));
            orphans = self.sweep_store(&orphans);
        }
    }

    /// Returns the accounts that have no pod. Their reads go with the next sweep, unless a pod has been replaced by then.
    fn sweep_store(&self, earlier_orphans: &BTreeSet<String>) -> BTreeSet<String> {
        let mut by_account = BTreeMap::<String, Vec<Usage>>::new();
        for usage in self.store.usage() {
            if let Some(prefix) = prefix_of(&usage.key) {
                by_account.entry(prefix.to_owned()).or_default().push(usage);
            }
        }

        let pods = self.site.pods();
        let with_pods: BTreeSet<_> = pods.iter().filter_map(|pod| Some(prefix_for(&pod.account, pod.tier?))).collect();
        // Offline, a pod may be missing only because its file is damaged.
        let knows_all_pods = pods.is_listed() && self.upstream.is_online();
        drop(pods);

        let mut orphans = BTreeSet::new();
        for (account, own) in by_account {
            if with_pods.contains(&account) || !knows_all_pods {
                self.evict(own);
            } else if earlier_orphans.contains(&account) {
                own.iter().for_each(|usage| self.forget(&usage.key));
            } else {
                orphans.insert(account);
            }
        }
        orphans
    }

    /// Removes a list or a document from memory and from the store.
    pub(super) fn forget(&self, key: &CacheKey) {
        self.collections.lock().remove(key);
        self.store.remove_collection(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_stay_the_same_and_differ_by_account_and_audience() {
        let target = Target {
            path: "/api/v1/services".into(),
            query: String::new(),
            accept: "application/json".into(),
            resource: Some(KnownResource::Services),
        };
        let caller = Caller { account: "kube-system/kube-proxy".into(), audiences: "api".into(), tier: Tier::System };
        let key = key_for(&caller, &target);
        assert_eq!(key.0, "systemreads-6a466717d7e73da70c6bd9d0-services-d7ad89c6438452161b947a96");
        assert!(is_system_list_of_services(&key));

        let other_audience = key_for(&Caller { audiences: "vault".into(), ..caller.clone() }, &target);
        let other_account = key_for(&Caller { account: "shop/till".into(), ..caller }, &target);
        assert_ne!(other_audience, key);
        assert_eq!(prefix_of(&other_audience), prefix_of(&key));
        assert_ne!(prefix_of(&other_account), prefix_of(&key));
    }
}
