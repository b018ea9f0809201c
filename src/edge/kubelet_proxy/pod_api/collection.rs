//! One list of one service account: its objects in memory, their copies in the store, and what its callers see of them.
//!
//! Callers see the objects as kube-apiserver sent them, except for two things. `managedFields` is left out, and an
//! EndpointSlice is [rewritten](SiteView::rewrite).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use memchr::memmem::Finder;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::PodApi;
use super::catch_up::ChangeRate;
use super::journal::{Journal, Version};
use super::quota;
use super::request::{KnownResource, Target};
use super::sharing::Filter;
use super::tokens::Caller;
use crate::edge::kubelet_proxy::event_reader::{Event, EventKind};
use crate::edge::kubelet_proxy::site::SiteState;
use crate::edge::kubelet_proxy::site::endpoints::{SiteView, is_site_local};
use crate::edge::kubelet_proxy::site::services::ServicePolicy;
use crate::edge::offline_api::Tier;
use crate::edge::store::key::{CacheKey, short_hash};
use crate::edge::store::{Origin, Store};
use crate::keys;

/// The field with the [`ListType`] in each stored object. Each has it, so that a damaged file costs only that object.
const TYPE_FIELD: &str = "holdfastListType";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListType {
    pub api_version: String,
    pub list_kind: String,
    pub item_kind: String,
}

/// An object as kube-apiserver sent it.
struct Source {
    json: Bytes,
    resource_version: String,
    /// A hash of its rewritten form, if callers see that.
    rewritten: Option<String>,
}

#[derive(Default)]
pub struct Contents {
    pub list_type: ListType,
    pub journal: Journal,
    /// kube-apiserver's resource version of the objects. `None` if they were read from disk.
    pub upstream_version: Option<String>,
    /// The `Status` with which every watch ends, once the collection can no longer be kept up to date.
    pub failure: Option<Value>,
    /// The changes of site-local slices may be missing, so that only a list makes the objects whole again.
    pub lacks_other_sites: bool,
    /// In bytes.
    pub size: usize,
    /// What the objects are rewritten with, if they are slices.
    view: Option<Arc<SiteView>>,
    /// By `NAMESPACE/NAME`.
    sources: BTreeMap<String, Source>,
}

impl Contents {
    pub fn count(&self) -> usize {
        self.sources.len()
    }

    /// The JSON of the object `NAMESPACE/NAME`, as kube-apiserver sent it.
    pub fn copy_of(&self, name: &str) -> Option<Bytes> {
        Some(self.sources.get(name)?.json.clone())
    }

    /// The journal's version of the change that gave an object this resource version of kube-apiserver's.
    pub fn version_of_change(&self, resource_version: &str) -> Option<Version> {
        let (name, _) = self.sources.iter().find(|(_, source)| source.resource_version == resource_version)?;
        self.journal.version_of(name)
    }

    /// Gives callers the object as it is in the view. Without `is_new`, it does so only if the view has changed it.
    fn show(&mut self, name: &str, object: &Value, is_new: bool) {
        let Some(source) = self.sources.get_mut(name) else { return };
        let rewritten = self.view.as_ref().and_then(|view| {
            let mut slice = object.clone();
            view.rewrite(&mut slice, self.upstream_version.is_some());
            (slice != *object).then_some(slice)
        });

        let hash = rewritten.as_ref().map(|slice| short_hash(&[slice.to_string().as_bytes()]));
        if std::mem::replace(&mut source.rewritten, hash) == source.rewritten && !is_new {
            return;
        }

        let json = match rewritten {
            // An informer takes an update with an unchanged resource version for a resync, and may not pass it on.
            Some(mut slice) => {
                slice["metadata"]["resourceVersion"] = (self.journal.latest() + 1).to_string().into();
                to_bytes(&slice)
            }
            None => source.json.clone(),
        };
        self.journal.put(name, json);
    }
}

pub struct Collection {
    pub key: CacheKey,
    pub caller: Caller,
    pub target: Target,
    contents: Mutex<Contents>,
    /// Fires when callers may have something new to see.
    pub changed: watch::Sender<()>,
    /// Fires when a list replaces the objects. Events of an earlier watch may be older than that list.
    pub replaced: watch::Sender<()>,
    /// Each open watch holds the task that keeps the collection up to date.
    pub follower: Mutex<Weak<AbortOnDropHandle<()>>>,
    pub last_used: Mutex<Instant>,
    /// The collections that get this one's objects, as far as they match the filter.
    mirrors: Mutex<Vec<Weak<Mirror>>>,
    pub change_rate: Mutex<ChangeRate>,
    site: Arc<SiteState>,
    store: Arc<Store>,
}

/// Keeps a collection the same as another until it is dropped.
pub struct Mirror {
    collection: Arc<Collection>,
    filter: Filter,
}

impl Collection {
    pub fn new(api: &PodApi, caller: &Caller, target: &Target) -> Self {
        Self {
            key: quota::key_for(caller, target),
            caller: caller.clone(),
            target: target.clone(),
            contents: Mutex::default(),
            changed: watch::Sender::default(),
            replaced: watch::Sender::default(),
            follower: Mutex::default(),
            last_used: Mutex::new(Instant::now()),
            mirrors: Mutex::default(),
            change_rate: Mutex::new(ChangeRate::new(Instant::now())),
            site: api.site.clone(),
            store: api.store.clone(),
        }
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock()
    }

    pub fn is_rewritten(&self) -> bool {
        self.target.resource == Some(KnownResource::EndpointSlices)
    }

    /// Takes a list from kube-apiserver. Watchers get the differences as events.
    pub fn replace(&self, list_type: ListType, version: String, objects: impl Iterator<Item = Value>) {
        self.replace_own(list_type, version, objects);
        self.replaced.send_replace(());
        self.mirrors().iter().for_each(|mirror| self.copy_to(mirror));
    }

    fn replace_own(&self, list_type: ListType, version: String, objects: impl Iterator<Item = Value>) {
        let contents = &mut *self.refreshed();
        contents.lacks_other_sites = false;
        contents.upstream_version = Some(version);
        contents.list_type = list_type.clone();

        let mut listed = BTreeSet::new();
        let to_store = objects.map(|object| {
            let object = normalized(object, &list_type);
            listed.insert(name_of(&object));
            self.note_service(&object);
            insert(contents, &object);
            stored_form(object, &list_type)
        });
        // An empty list needs its type too.
        let placeholder = stored_form(json!({"metadata": {"namespace": "/", "name": "type"}}), &list_type);
        self.store.replace(&self.key, to_store.chain([placeholder]), Origin::List);

        let deleted: Vec<_> = contents.sources.keys().filter(|name| !listed.contains(*name)).cloned().collect();
        for name in deleted {
            self.remove(contents, &name, None);
        }
        self.changed.send_replace(());
    }

    /// Fills a new collection with what the store has. Returns false if that is nothing.
    pub fn restore(&self, stored: &[Vec<u8>]) -> bool {
        let contents = &mut *self.refreshed();

        let mut has_any = false;
        for mut object in stored.iter().filter_map(|json| serde_json::from_slice::<Value>(json).ok()) {
            let list_type = object.as_object_mut().and_then(|fields| fields.remove(TYPE_FIELD));
            let Some(Ok(list_type)) = list_type.map(ListType::deserialize) else { continue };

            if object["metadata"]["namespace"] != "/" {
                insert(contents, &normalized(object, &list_type));
            }
            contents.list_type = list_type;
            has_any = true;
        }
        has_any
    }

    /// Takes an event of kube-apiserver's watch, other than an error.
    pub fn apply(&self, Event { kind, object }: Event) {
        self.advance_to(&object);
        match kind {
            EventKind::Added | EventKind::Modified => self.change(object, true),
            EventKind::Deleted => self.change(object, false),
            EventKind::Bookmark | EventKind::Error => {}
        }
    }

    /// Waits until the objects are from kube-apiserver and not from the disk, and returns their version.
    pub async fn until_listed(&self) -> String {
        let mut replaced = self.replaced.subscribe();
        loop {
            if let Some(version) = self.contents().upstream_version.clone() {
                return version;
            }
            let _ = replaced.changed().await;
        }
    }

    /// Notes that the watch has reached this object's version.
    pub fn advance_to(&self, object: &Value) {
        self.contents().upstream_version = Some(resource_version_of(object).to_owned());
    }

    /// Takes one object that was read apart from the watch, or `None` if it does not exist.
    pub fn set(&self, name: &str, object: Option<Value>) {
        let exists = object.is_some();
        let last_state = || serde_json::from_slice(&self.contents().copy_of(name)?).ok();
        if let Some(object) = object.or_else(last_state) {
            self.change(object, exists);
        }
    }

    fn change(&self, object: Value, exists: bool) {
        for mirror in self.mirrors() {
            mirror.collection.change(object.clone(), exists && mirror.filter.matches(&object));
        }

        let contents = &mut *self.refreshed();
        let object = normalized(object, &contents.list_type);
        if exists {
            self.note_service(&object);
            insert(contents, &object);
            self.store.put(&self.key, stored_form(object, &contents.list_type));
        } else {
            self.remove(contents, &name_of(&object), Some(to_bytes(&object)));
            self.store.remove(&self.key, &object);
        }
        self.changed.send_replace(());
    }

    /// The objects whose JSON passes a quick test, as kube-apiserver sent them.
    pub fn objects_where(&self, test: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = Value> {
        let contents = self.contents();
        let found: Vec<_> =
            contents.sources.values().map(|source| &source.json).filter(|json| test(json)).cloned().collect();
        found.into_iter().filter_map(|json| serde_json::from_slice(&json).ok())
    }

    pub fn site_local_slices(&self) -> impl Iterator<Item = Value> {
        let finder = Finder::new(keys::service::TOPOLOGY);
        self.objects_where(move |json| finder.find(json).is_some()).filter(is_site_local)
    }

    /// Gives `collection` the objects that match the filter, now and whenever they change.
    pub fn mirror_to(&self, collection: Arc<Self>, filter: Filter) -> Arc<Mirror> {
        let mirror = Arc::new(Mirror { collection, filter });
        self.copy_to(&mirror);

        let mut mirrors = self.mirrors.lock();
        mirrors.retain(|other| other.strong_count() > 0);
        mirrors.push(Arc::downgrade(&mirror));
        mirror
    }

    fn mirrors(&self) -> Vec<Arc<Mirror>> {
        self.mirrors.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn copy_to(&self, Mirror { collection, filter }: &Mirror) {
        let contents = self.contents();
        let (list_type, version) = (contents.list_type.clone(), contents.upstream_version.clone().unwrap_or_default());
        drop(contents);

        collection.replace_own(
            list_type,
            version,
            self.objects_where(|_| true).filter(|object| filter.matches(object)),
        );
    }

    /// Rewrites the slices for the site as it is now.
    pub fn refresh(&self) {
        drop(self.refreshed());
    }

    /// The contents, with every slice rewritten for the present view.
    fn refreshed(&self) -> MutexGuard<'_, Contents> {
        let view = self.is_rewritten().then(|| self.site.view());
        let mut contents = self.contents();

        let earlier = std::mem::replace(&mut contents.view, view.clone());
        if let (Some(view), Some(earlier)) = (&view, earlier)
            && !Arc::ptr_eq(view, &earlier)
        {
            let may_change = view.may_change_since(&earlier);
            let affected = contents.sources.iter().filter(|(_, source)| may_change(&source.json));
            let affected: Vec<_> = affected.map(|(name, source)| (name.clone(), source.json.clone())).collect();
            for (name, json) in affected {
                if let Ok(slice) = serde_json::from_slice(&json) {
                    contents.show(&name, &slice, false);
                }
            }
            self.changed.send_replace(());
        }
        contents
    }

    /// Ends every watch with this `Status`.
    pub fn fail(&self, status: Value) {
        self.contents().failure = Some(status);
        self.changed.send_replace(());
    }

    fn remove(&self, contents: &mut Contents, name: &str, last_state: Option<Bytes>) {
        let Some(source) = contents.sources.remove(name) else { return };
        contents.size -= source.json.len();
        contents.journal.remove(name, last_state);

        if self.informs_the_site() {
            self.site.set_service_policy(name, ServicePolicy::default());
        }
    }

    fn note_service(&self, object: &Value) {
        if self.informs_the_site() {
            self.site.set_service_policy(&name_of(object), ServicePolicy::of(object));
        }
    }

    /// A tenant could choose a selector that makes another's Service seem to be deleted.
    fn informs_the_site(&self) -> bool {
        self.target.resource == Some(KnownResource::Services) && self.caller.tier == Tier::System
    }
}

fn insert(contents: &mut Contents, object: &Value) {
    let (name, json) = (name_of(object), to_bytes(object));
    let old = contents.sources.get(&name);
    let is_new = old.is_none_or(|old| old.json != json);

    if is_new {
        contents.size = contents.size + json.len() - old.map_or(0, |old| old.json.len());
        let resource_version = resource_version_of(object).to_owned();
        contents.sources.insert(name.clone(), Source { json, resource_version, rewritten: None });
    }
    contents.show(&name, object, is_new);
}

/// Gives an object the same form in a list as in an event.
fn normalized(mut object: Value, list_type: &ListType) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.insert("apiVersion".into(), list_type.api_version.as_str().into());
        fields.insert("kind".into(), list_type.item_kind.as_str().into());
    }
    // kube-apiserver keeps its own copy if a client writes an object back without this field.
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
    object
}

fn stored_form(mut object: Value, list_type: &ListType) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.insert(TYPE_FIELD.into(), json!(list_type));
    }
    object
}

/// The result has no spare capacity, since it is kept for long.
fn to_bytes(object: &Value) -> Bytes {
    Bytes::copy_from_slice(object.to_string().as_bytes())
}

pub fn name_of(object: &Value) -> String {
    let field = |name: &str| object["metadata"][name].as_str().unwrap_or_default();
    format!("{}/{}", field("namespace"), field("name"))
}

fn resource_version_of(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default()
}

/// Tells the site about the Services that an earlier process has stored, before any slice is served. This blocks.
pub fn restore_service_policies(store: &Store, site: &SiteState) {
    let mut newest = BTreeMap::<String, u64>::new();
    for service in store.objects_of(quota::is_system_list_of_services) {
        let (name, version) = (name_of(&service), resource_version_of(&service).parse().unwrap_or(0));
        if newest.get(&name).is_none_or(|known| *known < version) {
            site.set_service_policy(&name, ServicePolicy::of(&service));
            newest.insert(name, version);
        }
    }
}
