//! A collection's objects as its watchers see them, in the order of their last changes. This module does no I/O.
//!
//! Each change gets the next [`Version`], which callers take for a resource version. A watch needs no queue: it remembers
//! one version, and asks for what has changed since. A slow watcher therefore costs no memory, and skips the states that
//! an object has had in between.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use bytes::Bytes;

use crate::edge::kubelet_proxy::event_reader::EventKind;

pub type Version = u64;

/// Far above any revision of etcd, so that the proxy's versions can be told from kube-apiserver's.
pub const MIN_VERSION: Version = 1 << 52;
/// A watcher that misses more deletions than this has to list again.
const MAX_DELETIONS: usize = 1024;
const MAX_DELETED_BYTES: usize = 1 << 20;

struct Entry {
    json: Bytes,
    created: Version,
    changed: Version,
}

enum Change {
    /// The name of an object that exists.
    Put(String),
    /// The last state of one that does not.
    Deleted(Bytes),
}

pub struct Journal {
    /// By `NAMESPACE/NAME`.
    entries: BTreeMap<String, Entry>,
    changes: BTreeMap<Version, Change>,
    deletions: VecDeque<Version>,
    deleted_bytes: usize,
    /// The earliest version from which a watch can go on.
    oldest: Version,
    latest: Version,
}

impl Default for Journal {
    /// Starts at a random version, so that none of another journal or of an earlier process is valid in this one.
    fn default() -> Self {
        let start = fastrand::u64(MIN_VERSION..1 << 62);
        let (entries, changes, deletions) = Default::default();
        Self { entries, changes, deletions, deleted_bytes: 0, oldest: start, latest: start }
    }
}

impl Journal {
    pub fn latest(&self) -> Version {
        self.latest
    }

    pub fn put(&mut self, name: &str, json: Bytes) {
        self.latest += 1;
        let mut entry = Entry { json, created: self.latest, changed: self.latest };
        if let Some(old) = self.entries.get(name) {
            self.changes.remove(&old.changed);
            entry.created = old.created;
        }
        self.entries.insert(name.to_owned(), entry);
        self.changes.insert(self.latest, Change::Put(name.to_owned()));
    }

    /// `last_state` replaces the one that the journal has.
    pub fn remove(&mut self, name: &str, last_state: Option<Bytes>) {
        let Some(entry) = self.entries.remove(name) else { return };
        let json = last_state.unwrap_or(entry.json);

        self.latest += 1;
        self.deleted_bytes += json.len();
        self.changes.remove(&entry.changed);
        self.changes.insert(self.latest, Change::Deleted(json));
        self.deletions.push_back(self.latest);

        // The newest stays however large it is, so that a watcher which keeps up never has to list.
        while self.deletions.len() > MAX_DELETIONS
            || (self.deleted_bytes > MAX_DELETED_BYTES && self.deletions.len() > 1)
        {
            self.forget_oldest_deletion();
        }
    }

    fn forget_oldest_deletion(&mut self) {
        let Some(version) = self.deletions.pop_front() else { return };
        if let Some(Change::Deleted(json)) = self.changes.remove(&version) {
            self.deleted_bytes -= json.len();
        }
        self.oldest = version;
    }

    /// The objects in the order of their names, from the one that follows `name`.
    pub fn objects_after(&self, name: &str) -> impl Iterator<Item = (&str, &Bytes)> {
        let entries = self.entries.range::<str, _>((Excluded(name), Unbounded));
        entries.map(|(name, entry)| (name.as_str(), &entry.json))
    }

    /// The version of the object's last change.
    pub fn version_of(&self, name: &str) -> Option<Version> {
        self.entries.get(name).map(|entry| entry.changed)
    }

    pub fn can_continue_from(&self, version: Version) -> bool {
        (self.oldest..=self.latest).contains(&version)
    }

    /// The events that take a watcher from `version` to [`Self::latest`]. Returns `None` if it has to list again.
    pub fn events_since(&self, version: Version) -> Option<Vec<(EventKind, Bytes)>> {
        let to_event = |change: &Change| match change {
            Change::Deleted(json) => (EventKind::Deleted, json.clone()),
            Change::Put(name) => {
                let entry = &self.entries[name];
                (if entry.created > version { EventKind::Added } else { EventKind::Modified }, entry.json.clone())
            }
        };
        let changes = self.changes.range((Excluded(version), Unbounded));
        self.can_continue_from(version).then(|| changes.map(|(_, change)| to_event(change)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watcher_ends_up_with_the_journals_objects_however_rarely_it_reads() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut journal = Journal::default();
            let (mut seen, mut version) = (BTreeMap::new(), journal.latest());

            for step in 0..60 {
                let name = random.choice(["a", "b", "c", "d"]).unwrap();
                match random.u8(..3) {
                    0 => journal.remove(name, None),
                    _ => journal.put(name, format!("{name}{step}").into()),
                }
                if random.u8(..4) > 0 {
                    continue;
                }

                for (kind, json) in journal.events_since(version).unwrap() {
                    if kind == EventKind::Deleted {
                        seen.remove(&json[0]);
                    } else {
                        assert_eq!(seen.insert(json[0], json).is_some(), kind == EventKind::Modified, "seed {seed}");
                    }
                }
                version = journal.latest();
                assert!(seen.values().eq(journal.objects_after("").map(|(_, json)| json)), "seed {seed}");
            }
        }
    }

    #[test]
    fn watcher_has_to_list_if_a_deletion_is_forgotten_or_its_version_is_anothers() {
        let mut journal = Journal::default();
        let start = journal.latest();
        for _ in 0..=MAX_DELETIONS {
            assert!(journal.events_since(start).is_some());
            journal.put("a", "a".into());
            journal.remove("a", None);
        }

        assert_eq!(journal.events_since(start), None);
        assert_eq!(journal.events_since(journal.latest() - 1).unwrap().len(), 1);
        assert_eq!(journal.events_since(Journal::default().latest()), None);
    }
}
