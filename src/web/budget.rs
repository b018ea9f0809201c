//! The memory that all HTTP connections of the process share.
//!
//! Each connection is charged an estimate of what it holds. When the total exceeds the budget, connections are closed
//! until it fits again. They are taken from the caller that holds the most, so a flood costs its sender first. Refusing
//! new connections instead would let idle ones lock kube-apiserver out.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio_util::sync::CancellationToken;

/// Who a connection's memory is counted against.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Caller {
    Address(IpAddr),
    /// A user for whom kube-apiserver has proxied a request.
    User(Arc<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ConnectionId(u64);

struct Account {
    caller: Caller,
    bytes: usize,
    active_at: Instant,
    close: CancellationToken,
}

pub(super) struct Budget {
    limit: usize,
    total: usize,
    accounts: BTreeMap<ConnectionId, Account>,
    next_id: u64,
}

impl Budget {
    pub const fn new(limit: usize) -> Self {
        Self { limit, total: 0, accounts: BTreeMap::new(), next_id: 0 }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// Adds a connection that holds nothing yet. It must end when `close` is cancelled.
    pub fn open(&mut self, caller: Caller, close: CancellationToken, now: Instant) -> ConnectionId {
        self.next_id += 1;
        let id = ConnectionId(self.next_id);
        self.accounts.insert(id, Account { caller, bytes: 0, active_at: now, close });
        id
    }

    pub fn close(&mut self, id: ConnectionId) {
        if let Some(account) = self.accounts.remove(&id) {
            self.total -= account.bytes;
            account.close.cancel();
        }
    }

    /// Notes that the connection is doing useful work for `caller`.
    pub fn mark_active(&mut self, id: ConnectionId, caller: Caller, now: Instant) {
        if let Some(account) = self.accounts.get_mut(&id) {
            (account.caller, account.active_at) = (caller, now);
        }
    }

    /// Whether `caller` would hold at most half of the budget with `bytes` more.
    pub fn is_within_share(&self, caller: &Caller, bytes: usize) -> bool {
        let own = self.accounts.values().filter(|account| account.caller == *caller);
        own.map(|account| account.bytes).sum::<usize>() + bytes <= self.limit / 2
    }

    /// Replaces a part of the connection's charge. Returns the callers of the connections that were closed for it.
    pub fn charge(&mut self, id: ConnectionId, old_bytes: usize, new_bytes: usize, now: Instant) -> Vec<Caller> {
        let Some(account) = self.accounts.get_mut(&id) else { return Vec::new() };
        account.bytes = account.bytes - old_bytes + new_bytes;
        self.total = self.total - old_bytes + new_bytes;

        let mut evicted = Vec::new();
        while self.total > self.limit
            && let Some((victim, caller)) = self.choose_victim(now)
        {
            self.close(victim);
            evicted.push(caller);
        }
        evicted
    }

    /// Of the caller that holds the most, the connection that has held the most for the longest without being active.
    fn choose_victim(&self, now: Instant) -> Option<(ConnectionId, Caller)> {
        let mut totals = BTreeMap::<&Caller, usize>::new();
        for account in self.accounts.values() {
            *totals.entry(&account.caller).or_default() += account.bytes;
        }
        let (heaviest, _) = totals.into_iter().max_by_key(|(_, bytes)| *bytes)?;

        let waste = |account: &Account| account.bytes as u128 * (now.duration_since(account.active_at).as_millis() + 1);
        let own = self.accounts.iter().filter(|(_, account)| account.caller == *heaviest);
        let (id, _) = own.max_by_key(|(_, account)| waste(account))?;
        Some((*id, heaviest.clone()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn user(name: &str) -> Caller {
        Caller::User(name.into())
    }

    #[test]
    fn heaviest_caller_loses_its_idlest_connection() {
        let start = Instant::now();
        let mut budget = Budget::new(100);
        let mut open = |name, bytes, second| {
            let (close, now) = (CancellationToken::new(), start + Duration::from_secs(second));
            let id = budget.open(user(name), close.clone(), now);
            budget.charge(id, 0, bytes, now);
            close
        };

        let connections = [open("quiet", 40, 0), open("flood", 25, 1), open("flood", 30, 9), open("new", 10, 10)];
        assert_eq!(connections.map(|close| close.is_cancelled()), [false, true, false, false]);
        assert_eq!([20, 21].map(|bytes| budget.is_within_share(&user("flood"), bytes)), [true, false]);
    }

    #[test]
    fn total_stays_within_the_limit_and_a_light_caller_is_never_closed() {
        let mut random = fastrand::Rng::with_seed(3);
        let now = Instant::now();
        let mut budget = Budget::new(10_000);
        let light = CancellationToken::new();
        let light_id = budget.open(user("light"), light.clone(), now);
        budget.charge(light_id, 0, 2000, now);

        let mut charges = Vec::new();
        let mut evictions = 0;
        for _ in 0..5000 {
            let caller = user(random.choice(["a", "b", "c"]).unwrap());
            charges.push((budget.open(caller, CancellationToken::new(), now), 0));

            let index = random.usize(charges.len().saturating_sub(30)..charges.len());
            let (id, bytes) = &mut charges[index];
            let old_bytes = std::mem::replace(bytes, random.usize(..3000));
            evictions += budget.charge(*id, old_bytes, *bytes, now).len();
            if let Some(oldest) = charges.len().checked_sub(30) {
                budget.close(charges[oldest].0);
            }

            assert_eq!(budget.total(), budget.accounts.values().map(|account| account.bytes).sum::<usize>());
            assert!(budget.total() <= 10_000 && !light.is_cancelled());
        }
        assert!(evictions > 1000, "{evictions}");
    }
}
