//! The kubelet proxy's cache of Kubernetes objects, on an edge node's disk.
//!
//! Objects are grouped in collections. A collection holds what one request of the kubelet selects, and is identified by
//! a [`CacheKey`]. On disk it is a directory with one file for each object:
//!
//! ```text
//! secrets-HASH/
//!   NAME.HASH    one object
//!   listed       an empty marker: the collection has been written completely at least once
//! ```
//!
//! A change goes to memory first, and [`Store::flush`] writes it later, so a slow or full disk delays no request. Once
//! an object is on disk, memory holds only its fingerprint.
//!
//! The store distinguishes "there is no such object" from "nothing is known". A kubelet acts on an empty list or a 404,
//! for example by stopping pods, so a damaged or unwritten collection must never read as an empty one.
//!
//! An object that does not fit in the size limit is dropped, together with any older copy of it.
//!
//! | File | Purpose |
//! |---|---|
//! | `mod.rs` | The index in memory, and changes to it |
//! | `persistence.rs` | Loads, reads and writes the collections' directories |
//! | `key.rs` | The cached resources and their keys |
//! | `entry.rs` | The format of an object's file |
//! | `metrics.rs` | Size, writes and faults |

pub mod entry;
#[cfg(test)]
pub mod fixture;
pub mod key;
pub mod metrics;
mod persistence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use tracing::warn;

use self::entry::Entry;
use self::key::{CacheKey, NODES, POD_READS, PODS, SERVICES, SYSTEM_READS};
use self::metrics::FAULTS;

/// The least disk space that a file uses.
const BLOCK_SIZE: usize = 4096;

/// The cached objects. Only [`Store::open`], [`Store::read`] and [`Store::flush`] touch the disk.
pub struct Store {
    directory: PathBuf,
    /// In bytes.
    max_size: usize,
    index: Mutex<Index>,
    /// Notified when there is something to flush.
    pub changed: Notify,
}

/// The kind of response that a collection's objects came from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// A list, which a watch can keep up to date.
    List,
    /// A get, a TokenRequest or a write.
    SingleObject,
}

/// Held for the duration of a watch. While one exists, its collection counts as in use.
#[derive(Clone, Default)]
pub struct WatchGuard(Arc<()>);

/// When a collection was last used, and how much disk space it takes.
pub struct Usage {
    pub key: CacheKey,
    pub last_used: Instant,
    pub size: usize,
}

/// Why the disk lacks something that kube-apiserver has sent.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Gap {
    #[error("the cache cannot be written to the disk")]
    WriteFailed,
    #[error("some objects do not fit in --cache-size")]
    Full,
    #[error("a stored object is damaged")]
    Damaged,
}

#[derive(Default)]
struct Index {
    collections: BTreeMap<CacheKey, Collection>,
    /// The collections whose directories may differ from memory, including those that were removed.
    dirty: BTreeSet<CacheKey>,
    /// The sum of all objects' sizes.
    size: usize,
    /// The size limit has been logged, and no object has been removed since.
    has_reported_full: bool,
    has_failed_flush: bool,
}

impl Index {
    fn record_mut(&mut self, key: &CacheKey, file_name: &str) -> Option<&mut ObjectRecord> {
        self.collections.get_mut(key)?.objects.get_mut(file_name)
    }
}

struct Collection {
    /// By file name.
    objects: BTreeMap<String, ObjectRecord>,
    /// Set once this process has listed the collection, so that a watch can keep it current. Each watch holds a clone.
    watch_guard: Option<WatchGuard>,
    last_replaced: Instant,
    /// The size of the smallest object that did not fit since the collection was last replaced.
    smallest_rejected: Option<usize>,
}

impl Collection {
    fn new(objects: BTreeMap<String, ObjectRecord>) -> Self {
        Self { objects, watch_guard: None, last_replaced: Instant::now(), smallest_rejected: None }
    }

    fn size(&self) -> usize {
        self.objects.values().map(|record| record.size).sum()
    }

    fn last_used(&self) -> Instant {
        let is_watched = self.watch_guard.as_ref().is_some_and(|guard| Arc::strong_count(&guard.0) > 1);
        if is_watched { Instant::now() } else { self.last_replaced }
    }
}

/// What memory holds about one object.
#[derive(Clone, Default)]
struct ObjectRecord {
    /// `None` for an object that is known to exist, but whose content is lost or did not fit.
    fingerprint: Option<String>,
    /// The newest version that this process has seen. Older ones are ignored.
    resource_version: u64,
    /// The disk space that its file uses.
    size: usize,
    /// The file's content, until it has been written.
    unsaved: Option<Arc<[u8]>>,
}

impl Store {
    /// Opens the store in `directory`, limited to `max_size` bytes. If that cannot be read, the store logs a warning
    /// and starts empty.
    pub fn open(directory: PathBuf, max_size: usize) -> Self {
        let index = persistence::load_index(&directory);
        let store = Self { directory, max_size, index: Mutex::new(index), changed: Notify::new() };
        store.changed.notify_one();
        store
    }

    /// Makes `objects` the whole content of a collection, which is created if necessary.
    pub fn replace(&self, key: &CacheKey, objects: impl IntoIterator<Item = Value>, origin: Origin) {
        let entries: Vec<_> = objects.into_iter().map(Entry::new).collect();

        let index = &mut *self.index.lock();
        let is_new = !index.collections.contains_key(key);
        let collection = index.collections.entry(key.clone()).or_insert_with(|| Collection::new(BTreeMap::new()));
        collection.last_replaced = Instant::now();
        collection.smallest_rejected = None;
        if origin == Origin::List {
            collection.watch_guard.get_or_insert_default();
            // A list is authoritative even if etcd was restored to an earlier version.
            for record in collection.objects.values_mut() {
                record.resource_version = 0;
            }
        }

        let present: BTreeSet<_> = entries.iter().map(|entry| &entry.file_name).collect();
        let deleted: Vec<_> = collection.objects.keys().filter(|name| !present.contains(name)).cloned().collect();
        for file_name in &deleted {
            self.remove_entry(index, key, file_name);
        }
        for entry in entries {
            self.insert_entry(index, key, entry);
        }

        // An empty collection must reach the disk too.
        if is_new {
            self.mark_dirty(index, key);
        }
    }

    /// Adds or updates one object. It does nothing if the collection is unknown.
    pub fn put(&self, key: &CacheKey, object: Value) {
        let entry = Entry::new(object);
        self.insert_entry(&mut self.index.lock(), key, entry);
    }

    /// Removes one object from a collection.
    pub fn remove(&self, key: &CacheKey, object: &Value) {
        self.remove_entry(&mut self.index.lock(), key, &entry::file_name(object));
    }

    /// Removes a whole collection, which is unknown afterwards.
    pub fn remove_collection(&self, key: &CacheKey) {
        let index = &mut *self.index.lock();
        if let Some(collection) = index.collections.remove(key) {
            index.size -= collection.size();
            self.mark_dirty(index, key);
        }
    }

    /// Whether the store has this collection, even an empty one.
    pub fn contains(&self, key: &CacheKey) -> bool {
        self.index.lock().collections.contains_key(key)
    }

    /// Registers a watch. Returns `None` if the collection may have missed changes, so that it must be listed first.
    pub fn start_watch(&self, key: &CacheKey) -> Option<WatchGuard> {
        // Only a list sends an object again that has not changed.
        if self.has_room_again(key) { None } else { self.index.lock().collections.get(key)?.watch_guard.clone() }
    }

    /// The disk space that a collection uses.
    pub fn size_of(&self, key: &CacheKey) -> usize {
        self.index.lock().collections.get(key).map_or(0, Collection::size)
    }

    /// Whether an object of this collection that did not fit would do so now.
    pub fn has_room_again(&self, key: &CacheKey) -> bool {
        let index = self.index.lock();
        let smallest_rejected = index.collections.get(key).and_then(|collection| collection.smallest_rejected);
        smallest_rejected.is_some_and(|size| index.size + size <= self.size_limit(key))
    }

    /// In bytes.
    pub fn max_size(&self) -> usize {
        self.max_size
    }

    /// Returns `None` if the disk has everything, or is about to.
    pub fn gap(&self) -> Option<Gap> {
        let index = self.index.lock();
        let mut records = index.collections.values().flat_map(|collection| collection.objects.values());

        if index.has_failed_flush {
            Some(Gap::WriteFailed)
        } else if index.collections.values().any(|collection| collection.smallest_rejected.is_some()) {
            Some(Gap::Full)
        } else {
            records.any(|record| record.fingerprint.is_none()).then_some(Gap::Damaged)
        }
    }

    /// Lists every collection with the time of its last use.
    pub fn usage(&self) -> Vec<Usage> {
        let index = self.index.lock();
        let collections = index.collections.iter();
        collections
            .map(|(key, collection)| Usage {
                key: key.clone(),
                last_used: collection.last_used(),
                size: collection.size(),
            })
            .collect()
    }

    fn insert_entry(&self, index: &mut Index, key: &CacheKey, entry: Entry) {
        let Some(collection) = index.collections.get_mut(key) else { return };
        let mut old_size = 0;
        if let Some(record) = collection.objects.get_mut(&entry.file_name) {
            if entry.resource_version < record.resource_version {
                return;
            }
            record.resource_version = entry.resource_version;
            if record.fingerprint.as_ref() == Some(&entry.fingerprint) {
                return;
            }
            old_size = record.size;
        }

        let new_size = entry.content.len().max(BLOCK_SIZE);
        let new_total = index.size - old_size + new_size;
        if new_size > old_size && new_total > self.size_limit(key) {
            self.reject_oversized(index, key, entry, new_size);
            return;
        }

        let record = ObjectRecord {
            fingerprint: Some(entry.fingerprint),
            resource_version: entry.resource_version,
            size: new_size,
            unsaved: Some(entry.content.into()),
        };
        collection.objects.insert(entry.file_name, record);
        index.size = new_total;
        self.mark_dirty(index, key);
    }

    /// The size that the whole store may reach by adding to this collection.
    fn size_limit(&self, key: &CacheKey) -> usize {
        match key.plural() {
            PODS | NODES => self.max_size,
            // A cluster can have any number of Services, and they must leave room for this node's pods.
            SERVICES => self.max_size / 4 * 3,
            plural if plural == SYSTEM_READS.plural => self.max_size / 4 * 3,
            // Anyone who may create a pod can add to these.
            plural if plural == POD_READS.plural => self.max_size / 2,
            // The rest leave room for the status of pods to grow, so that a full store does not lose a running pod.
            _ => self.max_size - self.max_size / 16,
        }
    }

    fn reject_oversized(&self, index: &mut Index, key: &CacheKey, entry: Entry, size: usize) {
        FAULTS.with_label_values(&["too_large"]).inc();
        if !index.has_reported_full {
            index.has_reported_full = true;
            let limit = self.size_limit(key);
            warn!(
                key = key.0,
                limit, "the cache is full and drops the objects that do not fit; see holdfast convert --cache-size"
            );
        }

        let Some(collection) = index.collections.get_mut(key) else { return };
        collection.smallest_rejected = Some(collection.smallest_rejected.map_or(size, |smallest| smallest.min(size)));

        // After an offline reboot, an older copy would undo a change that the kubelet has already applied.
        let older_copy = collection.objects.remove(&entry.file_name);
        index.size -= older_copy.as_ref().map_or(0, |record| record.size);

        // An empty placeholder file makes the collection read as unknown, where it would otherwise read as empty.
        let needs_placeholder = collection.objects.is_empty();
        if needs_placeholder {
            let placeholder = ObjectRecord {
                resource_version: entry.resource_version,
                unsaved: Some([].into()),
                ..Default::default()
            };
            collection.objects.insert(entry.file_name, placeholder);
        }
        if needs_placeholder || older_copy.is_some() {
            self.mark_dirty(index, key);
        }
    }

    fn remove_entry(&self, index: &mut Index, key: &CacheKey, file_name: &str) {
        let Some(collection) = index.collections.get_mut(key) else { return };
        let Some(record) = collection.objects.remove(file_name) else { return };

        index.size -= record.size;
        index.has_reported_full = false;
        self.mark_dirty(index, key);
    }

    fn mark_dirty(&self, index: &mut Index, key: &CacheKey) {
        index.dirty.insert(key.clone());
        self.changed.notify_one();
    }
}
