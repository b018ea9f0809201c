//! Answers a watch from a collection.
//!
//! An object keeps kube-apiserver's resource version, so that a client can write it back. But a client also continues
//! its next watch from the last version that it has seen. So a bookmark with the journal's version follows the events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::PodApi;
use super::collection::{Collection, Contents};
use super::handler::{Answer, Call};
use super::journal::{MIN_VERSION, Version};
use super::list::Opened;
use super::request::{KnownResource, Start, Target, WatchOptions};
use crate::edge::kubelet_proxy::event_reader::{Event, EventKind};
use crate::edge::kubelet_proxy::response::{self, Body};
use crate::edge::kubelet_proxy::watch::expired_event;
use crate::edge::offline_api::Tier;
use crate::edge::store::WatchGuard;

const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";
/// kube-apiserver's watch goes on for this long after a client's, which the client is about to renew.
const RENEWAL_TIME: Duration = Duration::from_secs(2);

impl PodApi {
    pub(super) async fn watch(
        self: &Arc<Self>,
        call: &Call<'_>,
        target: &Target,
        options: WatchOptions,
    ) -> anyhow::Result<Answer> {
        let may_be_stale = match &options.start {
            Start::After(version) => return Ok(self.continue_watch(call, target, version, &options)),
            Start::Everything { may_be_stale, .. } => *may_be_stale,
            Start::Now => false,
        };

        Ok(match self.open(call, target, may_be_stale).await? {
            Opened::Fresh(collection) => Answer::Cloud(self.stream(collection, None, &options)),
            Opened::Stale(collection) => Answer::Disk(self.stream(collection, None, &options)),
            // An account may be allowed to watch what it may not list.
            Opened::Failed(_) => Answer::Forward,
        })
    }

    fn continue_watch(self: &Arc<Self>, call: &Call, target: &Target, version: &str, options: &WatchOptions) -> Answer {
        let own_version = version.parse().ok().filter(|version| *version >= MIN_VERSION);
        let is_rewritten = target.resource == Some(KnownResource::EndpointSlices);

        if let Some(collection) = self.in_memory(call.caller, target) {
            // A client without bookmarks has an object's version. For a slice, that can stand for several changes.
            let position = match own_version {
                None if !is_rewritten && !options.allows_bookmarks => collection.contents().version_of_change(version),
                _ => own_version,
            };
            if position.is_some() {
                let response = self.stream(collection, position, options);
                return if self.upstream.is_online() { Answer::Cloud(response) } else { Answer::Disk(response) };
            }
        }

        // kube-apiserver's own events would be neither stored nor rewritten. The node's network depends on both.
        if own_version.is_some() || is_rewritten || call.caller.tier == Tier::System {
            return Answer::Disk(response::json(StatusCode::OK, response::full_body(expired_event())));
        }
        Answer::Forward
    }

    /// Without a `position`, the watch starts at the collection's present state.
    fn stream(
        self: &Arc<Self>,
        collection: Arc<Collection>,
        position: Option<Version>,
        options: &WatchOptions,
    ) -> Response<Body> {
        let contents = collection.contents();
        let mut first = Vec::new();
        if let Start::Everything { is_watch_list, .. } = options.start {
            first.extend(contents.journal.objects_after("").flat_map(|(_, json)| event_chunks(EventKind::Added, json)));
            if is_watch_list {
                first.push(bookmark(&contents, json!({INITIAL_EVENTS_END: "true"})));
            } else if options.allows_bookmarks {
                first.push(bookmark(&contents, Value::Null));
            }
        }
        let position = position.unwrap_or(contents.journal.latest());
        drop(contents);

        let watcher = Watcher {
            position: Some(position),
            allows_bookmarks: options.allows_bookmarks,
            deadline: Instant::now() + options.duration,
            changed: collection.changed.subscribe(),
            follower: self.follow(&collection),
            _guard: self.store.start_watch(&collection.key),
            collection,
        };
        let later = stream::unfold(watcher, async |mut watcher| Some((stream::iter(watcher.next().await?), watcher)));
        let chunks = stream::iter(first).chain(later.flatten());
        response::json(StatusCode::OK, response::streaming_body(response::coalesce(chunks)))
    }
}

struct Watcher {
    collection: Arc<Collection>,
    /// What the client has seen. `None` once it has been sent an error.
    position: Option<Version>,
    allows_bookmarks: bool,
    deadline: Instant,
    changed: watch::Receiver<()>,
    follower: Arc<AbortOnDropHandle<()>>,
    _guard: Option<WatchGuard>,
}

impl Watcher {
    /// Waits for changes, and returns their events. Returns `None` to end the watch.
    async fn next(&mut self) -> Option<Vec<Bytes>> {
        while Instant::now() < self.deadline {
            let position = self.position.take()?;
            let chunks = self.events_since(position);
            if !chunks.is_empty() {
                return Some(chunks);
            }
            timeout_at(self.deadline, self.changed.changed()).await.ok()?.ok()?;
        }
        None
    }

    fn events_since(&mut self, position: Version) -> Vec<Bytes> {
        let contents = self.collection.contents();
        if let Some(status) = &contents.failure {
            return vec![Event { kind: EventKind::Error, object: status.clone() }.to_line()];
        }
        let Some(events) = contents.journal.events_since(position) else { return vec![expired_event()] };
        self.position = Some(contents.journal.latest());

        let mut chunks: Vec<_> = events.iter().flat_map(|(kind, json)| event_chunks(*kind, json)).collect();
        if self.allows_bookmarks && !events.is_empty() {
            chunks.push(bookmark(&contents, Value::Null));
        }
        chunks
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        *self.collection.last_used.lock() = Instant::now();

        let follower = self.follower.clone();
        tokio::spawn(async move {
            sleep(RENEWAL_TIME).await;
            drop(follower);
        });
    }
}

/// The object is not copied, since a slow client may hold the events of a whole list.
fn event_chunks(kind: EventKind, json: &Bytes) -> [Bytes; 3] {
    [format!(r#"{{"type":{},"object":"#, json!(kind)).into(), json.clone(), Bytes::from_static(b"}\n")]
}

fn bookmark(contents: &Contents, annotations: Value) -> Bytes {
    let metadata = json!({"resourceVersion": contents.journal.latest().to_string(), "annotations": annotations});
    let list_type = &contents.list_type;
    let object = json!({"apiVersion": list_type.api_version, "kind": list_type.item_kind, "metadata": metadata});
    Event { kind: EventKind::Bookmark, object }.to_line()
}
