//! Loads, reads and writes the store's directories.
//!
//! Everything here blocks. The index is never locked during a file operation, so requests can go on changing it. Writes
//! are ordered so that a crash or a full disk never leaves a collection that wrongly reads as empty.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tracing::warn;

use super::entry::{self, Entry};
use super::key::CacheKey;
use super::metrics::{BYTES, FAULTS, OBJECTS, WRITES};
use super::{BLOCK_SIZE, Collection, Index, ObjectRecord, Store};
use crate::disk;

/// The file that is written last in a new collection's directory. A directory without it is discarded at start-up.
const LISTED_MARKER: &str = "listed";

/// What can be read of a collection.
pub struct CachedObjects {
    /// Each object's JSON, without `apiVersion` and `kind`.
    pub objects: Vec<Vec<u8>>,
    /// False if the content of some other object in the collection is lost.
    pub is_complete: bool,
}

/// Builds the index from what an earlier process left in `root`.
pub(super) fn load_index(root: &Path) -> Index {
    let mut index = Index::default();
    let names = match disk::create_private_directory(root).and_then(|()| file_names(root)) {
        Ok(names) => names,
        Err(error) => {
            warn!(directory = %root.display(), %error, "cannot read the cache");
            return index;
        }
    };

    for key in names.into_iter().map(CacheKey).filter(|key| key.resource().is_some()) {
        if let Some(collection) = load_collection(&root.join(&key.0)) {
            index.size += collection.size();
            index.collections.insert(key.clone(), collection);
        }
        // The first flush then removes whatever a crash left behind.
        index.dirty.insert(key);
    }
    index
}

/// `None` if the collection was never written completely.
fn load_collection(directory: &Path) -> Option<Collection> {
    let names = file_names(directory).ok()?;
    if !names.iter().any(|name| name == LISTED_MARKER) {
        return None;
    }

    let mut objects = BTreeMap::new();
    for name in names {
        if name != LISTED_MARKER && !name.ends_with(disk::TEMPORARY_SUFFIX) {
            let record = load_record(&directory.join(&name));
            objects.insert(name, record);
        }
    }
    Some(Collection::new(objects))
}

fn load_record(path: &Path) -> ObjectRecord {
    let object = read_object_file(path).and_then(|json| serde_json::from_slice(&json).ok());
    let entry = object.map(Entry::new);
    let length = entry.as_ref().map_or(0, |entry| entry.content.len());

    ObjectRecord {
        fingerprint: entry.map(|entry| entry.fingerprint),
        size: length.max(BLOCK_SIZE),
        ..Default::default()
    }
}

/// Returns the JSON in an object's file. A damaged file is logged and counted.
fn read_object_file(path: &Path) -> Option<Vec<u8>> {
    let read = || anyhow::Ok(entry::decode(&std::fs::read(path)?)?.to_vec());
    match read() {
        Ok(json) => Some(json),
        Err(error) => {
            FAULTS.with_label_values(&["damaged"]).inc();
            warn!(path = %path.display(), %error, "a cached object is lost until kube-apiserver sends it again");
            None
        }
    }
}

fn file_names(directory: &Path) -> io::Result<Vec<String>> {
    std::fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// Removes the marker first, so that a crash cannot leave part of the collection to be taken for all of it.
fn remove_collection_directory(directory: &Path) -> io::Result<()> {
    disk::ignore_not_found(disk::remove_durably(&directory.join(LISTED_MARKER)))?;
    disk::ignore_not_found(std::fs::remove_dir_all(directory))
}

impl Store {
    /// Reads a collection. Returns `None` if it is unknown, or if it has objects and all of them are lost. This blocks.
    pub fn read(&self, key: &CacheKey) -> Option<CachedObjects> {
        let records = self.records(key)?;
        let objects: Vec<_> = records.iter().filter_map(|(name, record)| self.read_object(key, name, record)).collect();

        let is_complete = objects.len() == records.len();
        if objects.is_empty() && !is_complete {
            return None;
        }
        Some(CachedObjects { objects, is_complete })
    }

    /// Every object that can be read in the collections whose keys pass `filter`. This blocks.
    pub fn objects_of(&self, filter: impl Fn(&CacheKey) -> bool) -> impl Iterator<Item = Value> {
        let keys: Vec<_> = self.index.lock().collections.keys().filter(|key| filter(key)).cloned().collect();
        let objects = keys.into_iter().filter_map(|key| self.read(&key)).flat_map(|cached| cached.objects);
        objects.filter_map(|json| serde_json::from_slice(&json).ok())
    }

    /// Copies a collection's records, so that the index is not locked during file operations.
    fn records(&self, key: &CacheKey) -> Option<BTreeMap<String, ObjectRecord>> {
        Some(self.index.lock().collections.get(key)?.objects.clone())
    }

    fn read_object(&self, key: &CacheKey, file_name: &str, record: &ObjectRecord) -> Option<Vec<u8>> {
        let is_lost = record.fingerprint.is_none();
        if is_lost {
            return None;
        }
        if let Some(content) = &record.unsaved {
            return entry::decode(content).ok().map(<[u8]>::to_vec);
        }

        let json = read_object_file(&self.directory.join(&key.0).join(file_name));
        // Without a fingerprint, the next copy from kube-apiserver is written even if the object has not changed.
        if json.is_none()
            && let Some(current) = self.index.lock().record_mut(key, file_name)
        {
            current.fingerprint = None;
        }
        json
    }

    /// Writes every collection that has changed. One that fails is tried again by the next flush. This blocks.
    pub fn flush(&self) -> io::Result<()> {
        let dirty = std::mem::take(&mut self.index.lock().dirty);
        let mut result = Ok(());
        for key in dirty {
            if let Err(error) = self.write_collection(&key) {
                FAULTS.with_label_values(&["write_failed"]).inc();
                self.index.lock().dirty.insert(key);
                result = Err(error);
            }
        }

        self.index.lock().has_failed_flush = result.is_err();
        self.update_gauges();
        result
    }

    fn update_gauges(&self) {
        let index = self.index.lock();
        BYTES.set(index.size as i64);
        OBJECTS.reset();
        for (key, collection) in &index.collections {
            OBJECTS.with_label_values(&[key.plural()]).add(collection.objects.len() as i64);
        }
    }

    /// Makes a collection's directory match the index.
    fn write_collection(&self, key: &CacheKey) -> io::Result<()> {
        let directory = self.directory.join(&key.0);
        let Some(records) = self.records(key) else {
            return remove_collection_directory(&directory);
        };
        disk::create_private_directory(&directory)?;

        // Deletions come first: they work on a full disk, and a deleted pod must not be started after a reboot.
        let existing = file_names(&directory)?;
        for name in &existing {
            if name != LISTED_MARKER && !records.contains_key(name) {
                disk::remove_durably(&directory.join(name))?;
            }
        }

        for (name, record) in records {
            if let Some(content) = record.unsaved {
                self.write_object(key, &name, &content)?;
            }
        }

        if !existing.iter().any(|name| name == LISTED_MARKER) {
            disk::write_atomically(&directory.join(LISTED_MARKER), b"")?;
            disk::sync_parent_directory(&directory)?;
        }
        Ok(())
    }

    fn write_object(&self, key: &CacheKey, file_name: &str, content: &Arc<[u8]>) -> io::Result<()> {
        let directory = self.directory.join(&key.0);
        if let Err(error) = disk::write_atomically(&directory.join(file_name), content) {
            // A directory with only the marker in it would mean that there is no such object.
            if file_names(&directory)? == [LISTED_MARKER] {
                disk::remove_durably(&directory.join(LISTED_MARKER))?;
            }
            return Err(error);
        }
        WRITES.with_label_values(&[key.plural()]).inc();

        // If the object changed during the write, its newer content stays in memory for the next flush.
        if let Some(record) = self.index.lock().record_mut(key, file_name) {
            record.unsaved.take_if(|newest| Arc::ptr_eq(newest, content));
        }
        Ok(())
    }
}
