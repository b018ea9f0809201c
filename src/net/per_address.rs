//! Limits the connections that a listener accepts from each address, so that one client cannot lock the others out.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// `T` is what the connections from one address share. It exists while any of them is open.
pub struct PerAddress<T> {
    max_connections: usize,
    open: Mutex<HashMap<IpAddr, Weak<T>>>,
}

impl<T: Default> PerAddress<T> {
    pub fn new(max_connections: usize) -> Self {
        Self { max_connections, open: Mutex::default() }
    }

    /// Returns `None` if the address has too many connections. Each clone of the result counts as one.
    pub fn admit(&self, address: IpAddr) -> Option<Arc<T>> {
        let mut open = self.open.lock();
        open.retain(|_, shared| shared.strong_count() > 0);

        let shared = open.get(&address).and_then(Weak::upgrade).unwrap_or_default();
        open.insert(address, Arc::downgrade(&shared));
        (Arc::strong_count(&shared) <= self.max_connections).then_some(shared)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_at_its_limit_is_refused_until_it_closes_a_connection() {
        let limit = PerAddress::<()>::new(2);
        let [greedy, other] = ["10.0.0.1", "10.0.0.2"].map(|address| address.parse().unwrap());
        let mut held = vec![limit.admit(greedy).unwrap(), limit.admit(greedy).unwrap()];

        assert!(limit.admit(greedy).is_none());
        assert!(limit.admit(other).is_some());
        held.pop();
        assert!(limit.admit(greedy).is_some());
    }
}
