//! Wakes only those who care about one key, so the cost of a change does not grow with the fleet.

use std::collections::HashMap;
use std::hash::Hash;

use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

/// A reader of the feed that falls further behind than this is told so.
const BACKLOG: usize = 1024;

pub struct Signals<K> {
    senders: Mutex<HashMap<K, watch::Sender<()>>>,
    feed: broadcast::Sender<Option<K>>,
}

impl<K> Default for Signals<K> {
    fn default() -> Self {
        Self { senders: Mutex::default(), feed: broadcast::Sender::new(BACKLOG) }
    }
}

impl<K: Eq + Hash + Clone> Signals<K> {
    pub fn subscribe(&self, key: &K) -> watch::Receiver<()> {
        let mut senders = self.senders.lock();
        // Sweeping only when the map would grow keeps the cost per call constant.
        if senders.len() == senders.capacity() {
            senders.retain(|_, sender| !sender.is_closed());
        }
        senders.entry(key.clone()).or_default().subscribe()
    }

    /// Each key as it is raised; `None` for all.
    pub fn feed(&self) -> broadcast::Receiver<Option<K>> {
        self.feed.subscribe()
    }

    pub fn raise(&self, key: &K) {
        if let Some(sender) = self.senders.lock().get(key) {
            sender.send_replace(());
        }
        let _ = self.feed.send(Some(key.clone()));
    }

    pub fn raise_all(&self) {
        for sender in self.senders.lock().values() {
            sender.send_replace(());
        }
        let _ = self.feed.send(None);
    }
}
