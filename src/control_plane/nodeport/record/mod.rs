//! A replica's view of the released NodePorts: a copy of the ConfigMap, and the releases that are not yet saved in it.
//!
//! An entry leaves only by expiring, or for a newer one of the same Service. When room runs short, it is the new entry
//! that is refused, while its client can still be warned. A namespace may fill only three quarters of the room that
//! the others leave, so a flood of deletions in one namespace does not use up the room of the rest.
//!
//! This file makes no requests, and is given the time.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Spec;
use crate::k8s::ResourceVersion;

const ENTRY_FORMAT: u32 = 1;
/// Kubernetes' limit for the data of a ConfigMap.
const CONFIG_MAP_BYTES: usize = 1 << 20;
/// Replicas accept entries without asking each other, so some of the ConfigMap is kept spare.
const ROOM_BYTES: usize = CONFIG_MAP_BYTES - (64 << 10);
/// An entry for the same ports varies in length by this much, with its time and its version.
const RENEWAL_SLACK_BYTES: usize = 32;
/// One release is noticed by a review, and then by each replica's watch. Within this time it is not saved again.
const SAME_RELEASE: SignedDuration = SignedDuration::from_secs(5);

/// A key of the ConfigMap: `NAMESPACE.NAME`. A namespace's name has no dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ServiceKey(String);

impl ServiceKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}.{name}"))
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('.').map_or("", |(_, name)| name)
    }
}

/// A value of the ConfigMap, stored as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    format: u32,
    /// When the ports were released.
    at: Timestamp,
    /// The version of the Service that had the ports. Older servers do not write it.
    #[serde(default)]
    pub version: ResourceVersion,
    pub spec: Spec,
}

impl Entry {
    pub fn new(spec: Spec, version: ResourceVersion, at: Timestamp) -> Self {
        Self { format: ENTRY_FORMAT, at, version, spec }
    }

    /// Whether saving `other` in place of this entry would gain nothing.
    fn covers(&self, other: &Self, retention: SignedDuration) -> bool {
        let has_both_versions = self.version != ResourceVersion::UNKNOWN && other.version != ResourceVersion::UNKNOWN;
        if self.spec == other.spec {
            other.at.duration_since(self.at) < SAME_RELEASE.min(retention / 4)
        } else if has_both_versions {
            self.version > other.version
        } else {
            self.at > other.at
        }
    }

    fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain JSON")
    }
}

/// An entry, and the bytes that it takes in the ConfigMap.
struct Slot {
    /// `None` if the stored text cannot be read.
    entry: Option<Entry>,
    bytes: usize,
}

/// What the record knows about a Service.
pub(super) enum Lookup {
    Found(Entry),
    Absent,
    /// Its entry cannot be read.
    Damaged,
    /// It has no entry, but its namespace has recently had one refused.
    PossiblyRefused,
}

/// The entry does not fit into its namespace's share of the record.
#[derive(Debug, PartialEq)]
pub(super) struct NoRoom;

pub(super) struct Record {
    retention: SignedDuration,
    saved: BTreeMap<ServiceKey, Slot>,
    /// The version of the ConfigMap that `saved` is a copy of, or `None` if there is no ConfigMap.
    pub saved_version: Option<ResourceVersion>,
    unsaved: BTreeMap<ServiceKey, Slot>,
    /// When each namespace last had an entry refused.
    refusals: HashMap<String, Timestamp>,
}

impl Record {
    pub fn new(retention: SignedDuration) -> Self {
        let (saved, unsaved, refusals) = Default::default();
        Self { retention, saved, saved_version: None, unsaved, refusals }
    }

    /// Takes `data` as the ConfigMap's content.
    pub fn load(&mut self, version: Option<ResourceVersion>, data: BTreeMap<String, String>) {
        let parse = |(key, text): (String, String)| {
            let slot = Slot { entry: serde_json::from_str(&text).ok(), bytes: key.len() + text.len() };
            (ServiceKey(key), slot)
        };
        self.saved = data.into_iter().map(parse).collect();
        self.saved_version = version;

        let mut unsaved = std::mem::take(&mut self.unsaved);
        unsaved.retain(|key, slot| !slot.entry.as_ref().is_some_and(|entry| self.covers(&self.saved, key, entry)));
        self.unsaved = unsaved;
    }

    /// Adds a release, which is then unsaved unless the ConfigMap already has it.
    pub fn add(&mut self, key: &ServiceKey, entry: Entry) -> Result<(), NoRoom> {
        if self.covers(&self.unsaved, key, &entry) {
            return Ok(());
        }
        if self.covers(&self.saved, key, &entry) {
            self.unsaved.remove(key);
            return Ok(());
        }

        let bytes = key.0.len() + entry.to_json().len();
        if !self.has_room(key, bytes, entry.at) {
            self.refusals.retain(|_, at| entry.at.duration_since(*at) < self.retention);
            self.refusals.insert(key.namespace().to_owned(), entry.at);
            return Err(NoRoom);
        }
        self.unsaved.insert(key.clone(), Slot { entry: Some(entry), bytes });
        Ok(())
    }

    pub fn look_up(&self, key: &ServiceKey, now: Timestamp) -> Lookup {
        let unsaved = self.unsaved.get(key).filter(|slot| self.is_current(slot, now));
        let slot = unsaved.or_else(|| self.saved_slot(key, now));
        if let Some(entry) = slot.and_then(|slot| slot.entry.clone()) {
            return Lookup::Found(entry);
        }

        let refused_at = self.refusals.get(key.namespace());
        if self.saved.get(key).is_some_and(|slot| slot.entry.is_none()) {
            Lookup::Damaged
        } else if refused_at.is_some_and(|at| now.duration_since(*at) < self.retention) {
            Lookup::PossiblyRefused
        } else {
            Lookup::Absent
        }
    }

    pub fn is_unsaved(&self, key: &ServiceKey) -> bool {
        self.unsaved.contains_key(key)
    }

    /// Forgets the unsaved entries that have expired, and says whether any are left.
    pub fn needs_saving(&mut self, now: Timestamp) -> bool {
        let mut unsaved = std::mem::take(&mut self.unsaved);
        unsaved.retain(|_, slot| self.is_current(slot, now));
        self.unsaved = unsaved;
        !self.unsaved.is_empty()
    }

    /// The ConfigMap's values to set, and as `None` those to remove. An entry that does not fit is left for later.
    pub fn changes(&self, now: Timestamp) -> BTreeMap<ServiceKey, Option<String>> {
        let mut changes = BTreeMap::new();
        let mut total_bytes = 0;
        for (key, slot) in &self.saved {
            if self.is_current(slot, now) {
                total_bytes += slot.bytes;
            } else {
                changes.insert(key.clone(), None);
            }
        }

        for (key, slot) in &self.unsaved {
            let replaced_bytes = self.saved_slot(key, now).map_or(0, |replaced| replaced.bytes);
            let new_total = total_bytes - replaced_bytes + slot.bytes;
            if new_total <= CONFIG_MAP_BYTES {
                total_bytes = new_total;
                changes.insert(key.clone(), slot.entry.as_ref().map(Entry::to_json));
            }
        }
        changes
    }

    fn has_room(&self, key: &ServiceKey, bytes: usize, now: Timestamp) -> bool {
        let not_replaced = self.saved.iter().filter(|(key, _)| !self.unsaved.contains_key(key));
        let current = not_replaced.chain(&self.unsaved).filter(|(_, slot)| self.is_current(slot, now));

        let namespace = key.namespace();
        let (mut own_bytes, mut others_bytes) = (bytes, 0);
        for (other_key, slot) in current {
            if other_key == key {
                // A Service that has an entry can always renew it, however full the record has become since.
                if bytes <= slot.bytes + RENEWAL_SLACK_BYTES {
                    return true;
                }
            } else if other_key.namespace() == namespace {
                own_bytes += slot.bytes;
            } else {
                others_bytes += slot.bytes;
            }
        }
        own_bytes <= ROOM_BYTES.saturating_sub(others_bytes) / 4 * 3
    }

    /// The Service's saved entry, unless that has expired or cannot be read.
    fn saved_slot(&self, key: &ServiceKey, now: Timestamp) -> Option<&Slot> {
        self.saved.get(key).filter(|slot| self.is_current(slot, now))
    }

    fn is_current(&self, slot: &Slot, now: Timestamp) -> bool {
        slot.entry.as_ref().is_some_and(|entry| now.duration_since(entry.at) < self.retention)
    }

    /// Whether `slots` has an entry that makes `entry` needless.
    fn covers(&self, slots: &BTreeMap<ServiceKey, Slot>, key: &ServiceKey, entry: &Entry) -> bool {
        let current = slots.get(key).filter(|slot| self.is_current(slot, entry.at));
        current.and_then(|slot| slot.entry.as_ref()).is_some_and(|known| known.covers(entry, self.retention))
    }
}

#[cfg(test)]
mod tests;
