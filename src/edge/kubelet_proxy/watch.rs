//! Forwards the kubelet's watches, and applies their events to the store.
//!
//! Events keep a collection correct only if they continue from a list that this process has cached. So a watch that
//! continues from any other list is not forwarded. It stays open without events while the node is offline, and then
//! ends with a `410 Expired` event, which makes the kubelet list again.
//!
//! A watch that an outage has interrupted continues afterwards, so that the kubelet does not list again. It is also
//! made longer than the kubelet asks, because each new one costs bytes on the link.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, StatusCode, Uri};
use http_body_util::Full;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::event_reader::{Event, EventKind, EventReader};
use super::handler::Proxy;
use super::kubelet_view::KubeletView;
use super::request_info::{Query, RequestInfo, RequestedVersion};
use super::response::{self, Body};
use super::upstream::{Identity, sanitized};
use crate::edge::store::key::{NODES, PODS};
use crate::edge::store::{Store, WatchGuard};
use crate::k8s::StatusError;

/// How long a watch that is not forwarded stays open while the node is offline. The kubelet then starts another.
const OFFLINE_WATCH_TIMEOUT: Duration = Duration::from_secs(300);
/// client-go takes a watch that ends within a second for a failure, and lists again.
const MIN_WATCH_DURATION: Duration = Duration::from_secs(2);
/// Long enough for the probe that follows a refused connection.
const OUTAGE_CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(2);
/// The kubelet asks for five to ten minutes. A shorter time is left as it is.
const KUBELET_WATCH_SECONDS: u32 = 300;
const WATCH_DURATION_FACTOR: u32 = 4;
/// A bookmark comes every minute, and saves a new list if the watch is renewed in a busy cluster. For a collection of up
/// to this size, that list costs fewer bytes than the bookmarks.
pub const MAX_SIZE_WITHOUT_BOOKMARKS: usize = 8 << 10;

impl Proxy {
    pub(super) async fn forward_watch(
        &self,
        info: &RequestInfo,
        identity: &Identity,
        mut request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        // The kubelet then falls back to a list and an ordinary watch.
        if info.wants_initial_events {
            let message = "the kubelet proxy needs a list before a watch";
            return Ok(response::error(StatusCode::UNPROCESSABLE_ENTITY, message));
        }

        let guard = self.store.start_watch(&info.key);
        let needs_new_list = match info.version {
            // Such a watch starts with every object, and its client would not list after an error.
            RequestedVersion::Unspecified => false,
            RequestedVersion::FromDisk => true,
            RequestedVersion::FromApiServer => guard.is_none(),
        };
        if needs_new_list {
            return Ok(self.end_once_online(Some(expired_event()), guard));
        }

        *request.uri_mut() = cheaper_watch(request.uri(), self.store.size_of(&info.key)).parse()?;
        let (head, body) = match self.upstream.send(identity, request).await {
            Ok(response) => sanitized(response).into_parts(),
            Err(_) if is_worth_continuing(info) && self.is_outage_confirmed().await => {
                return Ok(self.end_once_online(None, guard));
            }
            Err(error) => return Err(error),
        };
        if !head.status.is_success() {
            return Ok(Response::from_parts(head, body));
        }

        let is_own_node = info.resource.plural == NODES && !info.name.is_empty();
        let recorder = EventRecorder {
            node_events: is_own_node.then(|| self.view.node_watch.start(&info.name)),
            store: self.store.clone(),
            view: self.view.clone(),
            info: info.clone(),
            events: EventReader::new(body),
            _guard: guard,
        };
        let events = stream::unfold(recorder, async |mut recorder| Some((recorder.next_event().await?, recorder)));
        let upstream = self.upstream.clone();
        let events = events.take_until(async move { upstream.until_connections_end().await });
        Ok(Response::from_parts(head, response::streaming_body(events)))
    }

    /// After any other failure the kubelet must back off, since each attempt can cost a new connection.
    async fn is_outage_confirmed(&self) -> bool {
        timeout(OUTAGE_CONFIRMATION_TIMEOUT, self.upstream.until_offline()).await.is_ok()
    }

    /// A watch that ends once kube-apiserver is reachable. Without an `event`, the kubelet then continues from where it was.
    fn end_once_online(&self, event: Option<Bytes>, guard: Option<WatchGuard>) -> Response<Body> {
        let upstream = self.upstream.clone();
        let event = async move {
            let _guard = guard;
            if event.is_none() {
                sleep(MIN_WATCH_DURATION).await;
            }
            timeout(OFFLINE_WATCH_TIMEOUT, upstream.until_online()).await.ok()?;
            event
        };
        let events = stream::once(event).filter_map(std::future::ready);
        response::json(StatusCode::OK, response::streaming_body(events))
    }
}

/// An outage changes the Node and each pod several times, so a list of those is shorter than their events. The events
/// could also make the kubelet start a pod that has come and gone.
fn is_worth_continuing(info: &RequestInfo) -> bool {
    info.version == RequestedVersion::FromApiServer && ![PODS, NODES].contains(&info.resource.plural)
}

/// The path and the query for a watch of a collection with this size.
fn cheaper_watch(uri: &Uri, size: usize) -> String {
    let mut query = Query::parse(uri);
    if let Ok(seconds @ KUBELET_WATCH_SECONDS..) = query.get("timeoutSeconds").parse() {
        query.set("timeoutSeconds", seconds.saturating_mul(WATCH_DURATION_FACTOR).to_string());
    }

    let unused: &[_] =
        if size > MAX_SIZE_WITHOUT_BOOKMARKS { &["timeout"] } else { &["timeout", "allowWatchBookmarks"] };
    format!("{}?{}", uri.path(), query.encode_without(unused))
}

/// The event that makes a client list again.
pub fn expired_event() -> Bytes {
    let status = StatusError::new(410, "the kubelet proxy needs a new list").to_status();
    Event { kind: EventKind::Error, object: status }.to_line()
}

/// Passes a watch on in whole events, each of which is applied to the store before the kubelet sees it.
struct EventRecorder {
    store: Arc<Store>,
    view: Arc<KubeletView>,
    info: RequestInfo,
    events: EventReader,
    /// For kube-proxy, if this is the watch of the Node.
    node_events: Option<watch::Sender<Bytes>>,
    _guard: Option<WatchGuard>,
}

impl EventRecorder {
    /// Returns `None` to end the watch.
    async fn next_event(&mut self) -> Option<Bytes> {
        let mut line = self.events.next_line().await?;
        let Ok(event) = serde_json::from_slice::<Event>(&line) else { return Some(line) };

        if let Some(node_events) = &self.node_events {
            node_events.send_replace(line.clone());
        }
        if KubeletView::concerns(&self.info) {
            let mut for_kubelet = event.clone();
            self.view.pass_event(&self.info, &mut for_kubelet);
            line = for_kubelet.to_line();
        }
        match event.kind {
            EventKind::Added | EventKind::Modified => self.store.put(&self.info.key, event.object),
            EventKind::Deleted => self.store.remove(&self.info.key, &event.object),
            EventKind::Bookmark | EventKind::Error => {}
        }
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubelets_watch_is_made_longer_and_a_small_one_has_no_bookmarks() {
        let uri = Uri::from_static("/api/v1/pods?allowWatchBookmarks=true&timeout=5m1s&timeoutSeconds=301&watch=true");
        assert_eq!(cheaper_watch(&uri, 4096), "/api/v1/pods?watch=true&timeoutSeconds=1204");
        assert_eq!(cheaper_watch(&uri, 12288), "/api/v1/pods?allowWatchBookmarks=true&watch=true&timeoutSeconds=1204");
        assert_eq!(
            cheaper_watch(&Uri::from_static("/api/v1/pods?timeoutSeconds=2"), 0),
            "/api/v1/pods?timeoutSeconds=2"
        );
    }
}
