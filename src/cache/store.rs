//! The objects on disk: a folder for each view, a file for each object, and the file `listed` once the view is whole.
//!
//! Changes go to memory and are written behind, so that a slow or full disk holds up no request.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use tracing::warn;

use super::ask::View;
use super::entry::{self, Entry};
use super::metrics::{BYTES, FAULTS, OBJECTS, WRITES};
use crate::disk;

const LISTED: &str = "listed";
/// What a file takes on disk at the least.
const BLOCK: usize = 4096;

pub struct Store {
    folder: PathBuf,
    limit: usize,
    state: Mutex<State>,
    pub changed: Notify,
}

#[derive(Default)]
struct State {
    views: BTreeMap<View, Members>,
    dirty: BTreeSet<View>,
    size: usize,
    is_full: bool,
}

struct Members {
    by_file: BTreeMap<String, Member>,
    /// It was listed by this process, so a watch can keep it current. Each watch holds a copy.
    followed: Option<Arc<()>>,
    touched: Instant,
}

impl Members {
    fn new(by_file: BTreeMap<String, Member>) -> Self {
        Self { by_file, followed: None, touched: Instant::now() }
    }
}

#[derive(Default)]
struct Member {
    /// `None` for an object that is known to exist, and whose content is lost.
    essence: Option<String>,
    version: u64,
    size: usize,
    unsaved: Option<Arc<[u8]>>,
}

fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    std::fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn read_file(path: &Path) -> Option<Vec<u8>> {
    let json = std::fs::read(path).map_err(Into::into).and_then(|content| entry::verify(&content).map(<[u8]>::to_vec));
    let report = |error: &anyhow::Error| {
        FAULTS.with_label_values(&["damaged"]).inc();
        warn!(path = %path.display(), %error, "a cached object is lost until the cloud sends it again");
    };
    json.inspect_err(report).ok()
}

impl Store {
    /// A folder that cannot be read is reported, and the store starts empty.
    pub fn open(folder: PathBuf, limit: usize) -> Self {
        let mut state = State::default();
        let found = create_folder(&folder).and_then(|()| names_in(&folder));
        let found = found.inspect_err(|error| warn!(folder = %folder.display(), %error, "cannot read the cache"));
        for view in found.unwrap_or_default().into_iter().map(View).filter(|view| view.resource().is_some()) {
            let files = names_in(&folder.join(&view.0)).unwrap_or_default();
            let load = |file: &String| {
                let object =
                    read_file(&folder.join(&view.0).join(file)).and_then(|json| serde_json::from_slice(&json).ok());
                let entry = object.map(Entry::new);
                let size = entry.as_ref().map_or(0, |entry| entry.content.len()).max(BLOCK);
                (file.clone(), Member { essence: entry.map(|entry| entry.essence), size, ..Default::default() })
            };
            if files.iter().any(|file| file == LISTED) {
                let by_file: BTreeMap<_, _> =
                    files.iter().filter(|file| *file != LISTED && !file.ends_with(".tmp")).map(load).collect();
                state.size += by_file.values().map(|member| member.size).sum::<usize>();
                state.views.insert(view.clone(), Members::new(by_file));
            }
            // Writing it removes what a crash left.
            state.dirty.insert(view);
        }
        let store = Self { folder, limit, state: Mutex::new(state), changed: Notify::new() };
        store.changed.notify_one();
        store
    }

    /// `objects` are all that the view has. With `is_list` a watch may follow.
    pub fn replace(&self, view: &View, objects: impl Iterator<Item = Value>, is_list: bool) {
        let entries: Vec<_> = objects.map(Entry::new).collect();
        let state = &mut *self.state.lock();
        let is_new = !state.views.contains_key(view);
        let members = state.views.entry(view.clone()).or_insert_with(|| Members::new(BTreeMap::new()));
        members.touched = Instant::now();
        if is_list {
            members.followed.get_or_insert_default();
            // A list is the truth even if etcd was restored to an earlier version.
            members.by_file.values_mut().for_each(|member| member.version = 0);
        }
        let present: BTreeSet<_> = entries.iter().map(|entry| &entry.file).collect();
        let gone: Vec<_> = members.by_file.keys().filter(|file| !present.contains(file)).cloned().collect();
        gone.iter().for_each(|file| self.forget(state, view, file));
        entries.into_iter().for_each(|entry| self.keep(state, view, entry));
        if is_new {
            self.mark(state, view);
        }
    }

    pub fn put(&self, view: &View, object: Value) {
        let entry = Entry::new(object);
        self.keep(&mut self.state.lock(), view, entry);
    }

    pub fn remove(&self, view: &View, object: &Value) {
        self.forget(&mut self.state.lock(), view, &entry::file_of(object));
    }

    fn keep(&self, state: &mut State, view: &View, entry: Entry) {
        let Some(members) = state.views.get_mut(view) else { return };
        let (is_new, size) = (!members.by_file.contains_key(&entry.file), entry.content.len().max(BLOCK));
        let is_only = members.by_file.is_empty();
        // A cluster can have any number of Services, and they must leave room for this node's pods.
        let limit = if view.0.starts_with("services") { self.limit / 2 } else { self.limit };
        let earlier = members.by_file.get(&entry.file).map_or(0, |member| member.size);
        if size > earlier && state.size - earlier + size > limit {
            FAULTS.with_label_values(&["too_large"]).inc();
            if !std::mem::replace(&mut state.is_full, true) {
                warn!(view = view.0, limit, "the cache has reached its size, and keeps no more objects");
            }
            // An empty file, so that the view is not taken for an empty one.
            if is_new && is_only {
                members.by_file.insert(entry.file, Member { unsaved: Some([].into()), ..Default::default() });
                self.mark(state, view);
            }
            return;
        }
        let member = members.by_file.entry(entry.file).or_default();
        if entry.version >= member.version {
            member.version = entry.version;
            if member.essence.as_ref() != Some(&entry.essence) {
                (member.essence, member.size, member.unsaved) = (Some(entry.essence), size, Some(entry.content.into()));
                state.size = state.size - earlier + size;
                self.mark(state, view);
            }
        }
    }

    fn forget(&self, state: &mut State, view: &View, file: &str) {
        if let Some(member) = state.views.get_mut(view).and_then(|members| members.by_file.remove(file)) {
            (state.size, state.is_full) = (state.size - member.size, false);
            self.mark(state, view);
        }
    }

    fn mark(&self, state: &mut State, view: &View) {
        state.dirty.insert(view.clone());
        self.changed.notify_one();
    }

    pub fn knows(&self, view: &View) -> bool {
        self.state.lock().views.contains_key(view)
    }

    /// To be held during a watch. `None` if the view may have missed changes, so that it must be listed first.
    pub fn follow(&self, view: &View) -> Option<Arc<()>> {
        self.state.lock().views.get(view)?.followed.clone()
    }

    /// Each view, and since when nothing has asked for it.
    pub fn views(&self) -> Vec<(View, Instant)> {
        let is_watched =
            |members: &Members| members.followed.as_ref().is_some_and(|watches| Arc::strong_count(watches) > 1);
        let since = |members: &Members| if is_watched(members) { Instant::now() } else { members.touched };
        self.state.lock().views.iter().map(|(view, members)| (view.clone(), since(members))).collect()
    }

    pub fn drop_view(&self, view: &View) {
        let state = &mut *self.state.lock();
        if let Some(members) = state.views.remove(view) {
            state.size -= members.by_file.values().map(|member| member.size).sum::<usize>();
            self.mark(state, view);
        }
    }

    /// Each object's JSON, and whether that is all of them. `None` if nothing is known of the view. It blocks.
    pub fn read(&self, view: &View) -> Option<(Vec<Vec<u8>>, bool)> {
        let state = self.state.lock();
        let members: Vec<_> = state
            .views
            .get(view)?
            .by_file
            .iter()
            .map(|(file, member)| (file.clone(), member.essence.is_some(), member.unsaved.clone()))
            .collect();
        drop(state);
        let read = |(file, is_known, unsaved): &(String, bool, Option<Arc<[u8]>>)| match unsaved {
            _ if !is_known => None,
            Some(content) => entry::verify(content).ok().map(<[u8]>::to_vec),
            None => read_file(&self.folder.join(&view.0).join(file)).or_else(|| {
                self.state.lock().views.get_mut(view)?.by_file.get_mut(file)?.essence = None;
                None
            }),
        };
        let objects: Vec<_> = members.iter().filter_map(read).collect();
        let is_whole = objects.len() == members.len();
        (is_whole || !objects.is_empty()).then_some((objects, is_whole))
    }

    /// Writes what has changed. What fails stays to be written. It blocks.
    pub fn flush(&self) -> io::Result<()> {
        let (dirty, mut result) = (std::mem::take(&mut self.state.lock().dirty), Ok(()));
        for view in dirty {
            if let Err(error) = self.write(&view) {
                FAULTS.with_label_values(&["write_failed"]).inc();
                self.state.lock().dirty.insert(view);
                result = Err(error);
            }
        }
        let state = self.state.lock();
        BYTES.set(state.size as i64);
        OBJECTS.reset();
        for (resource, members) in state.views.iter().filter_map(|(view, members)| Some((view.resource()?, members))) {
            OBJECTS.with_label_values(&[resource.plural]).add(members.by_file.len() as i64);
        }
        result
    }

    fn write(&self, view: &View) -> io::Result<()> {
        let folder = self.folder.join(&view.0);
        let unsaved = |members: &Members| {
            members.by_file.iter().map(|(file, member)| (file.clone(), member.unsaved.clone())).collect()
        };
        let Some(members): Option<BTreeMap<_, _>> = self.state.lock().views.get(view).map(unsaved) else {
            disk::absent_is_fine(disk::remove_durably(&folder.join(LISTED)))?;
            return disk::absent_is_fine(std::fs::remove_dir_all(&folder));
        };
        create_folder(&folder)?;
        // Deletions first: they work on a full disk, and a deleted pod must not rise again.
        let files = names_in(&folder)?;
        for file in files.iter().filter(|file| *file != LISTED && !members.contains_key(*file)) {
            disk::remove_durably(&folder.join(file))?;
        }
        for (file, content) in members.into_iter().filter_map(|(file, unsaved)| Some((file, unsaved?))) {
            let written = disk::write_atomically(&folder.join(&file), &content);
            // With no file in it, the folder would say that there is no such object.
            if written.is_err() && names_in(&folder)? == [LISTED] {
                disk::remove_durably(&folder.join(LISTED))?;
            }
            written?;
            WRITES.with_label_values(&[view.resource().map_or("", |resource| resource.plural)]).inc();
            if let Some(member) =
                self.state.lock().views.get_mut(view).and_then(|members| members.by_file.get_mut(&file))
            {
                member.unsaved.take_if(|newest| Arc::ptr_eq(newest, &content));
            }
        }
        if !files.iter().any(|file| file == LISTED) {
            disk::write_atomically(&folder.join(LISTED), b"")?;
            disk::sync_folder_of(&folder)?;
        }
        Ok(())
    }
}
