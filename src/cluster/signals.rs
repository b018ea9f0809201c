//! Wakes only those who care about one key, so the cost of a change does not grow with the fleet.

use std::collections::HashMap;
use std::hash::Hash;

use parking_lot::Mutex;
use tokio::sync::watch;

pub struct Signals<K>(Mutex<HashMap<K, watch::Sender<()>>>);

impl<K> Default for Signals<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash + Clone> Signals<K> {
    pub fn subscribe(&self, key: &K) -> watch::Receiver<()> {
        let mut senders = self.0.lock();
        // Sweeping only when the map would grow keeps the cost per call constant.
        if senders.len() == senders.capacity() {
            senders.retain(|_, sender| !sender.is_closed());
        }
        senders.entry(key.clone()).or_default().subscribe()
    }

    pub fn raise(&self, key: &K) {
        if let Some(sender) = self.0.lock().get(key) {
            sender.send_replace(());
        }
    }

    pub fn raise_all(&self) {
        for sender in self.0.lock().values() {
            sender.send_replace(());
        }
    }
}
