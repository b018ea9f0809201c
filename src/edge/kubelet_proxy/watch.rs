//! Forwards the kubelet's watches, and applies their events to the store.
//!
//! Events keep a collection correct only if they continue from a list that this process has cached. So a watch that
//! continues from any other list is not forwarded. It stays open without events while the node is offline, and then
//! ends with a `410 Expired` event, which makes the kubelet list again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Response, StatusCode};
use tokio::time::timeout;

use super::event_reader::{Event, EventKind, EventReader};
use super::handler::Proxy;
use super::kubelet_view::KubeletView;
use super::request_info::{RequestInfo, RequestedVersion};
use super::response::{self, Body};
use crate::edge::store::{Store, WatchGuard};
use crate::k8s::StatusError;

/// How long a watch that is not forwarded stays open while the node is offline. The kubelet then starts another.
const OFFLINE_WATCH_TIMEOUT: Duration = Duration::from_secs(300);

impl Proxy {
    /// Answers a watch. `send` is awaited only if the watch is forwarded.
    pub(super) async fn forward_watch(
        &self,
        info: &RequestInfo,
        send: impl Future<Output = anyhow::Result<Response<Body>>>,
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
            return Ok(self.expire_once_online());
        }

        let (head, body) = send.await?.into_parts();
        if !head.status.is_success() {
            return Ok(Response::from_parts(head, body));
        }

        let recorder = EventRecorder {
            store: self.store.clone(),
            view: self.view.clone(),
            info: info.clone(),
            events: EventReader::new(body),
            _guard: guard,
        };
        let events = stream::unfold(recorder, async |mut recorder| Some((recorder.next_event().await?, recorder)));
        let upstream = self.upstream.clone();
        let events = events.take_until(async move { upstream.until_offline().await });
        Ok(Response::from_parts(head, response::streaming_body(events)))
    }

    /// A watch whose only event, sent as soon as kube-apiserver is reachable, makes the kubelet list again.
    fn expire_once_online(&self) -> Response<Body> {
        let upstream = self.upstream.clone();
        let event = async move {
            timeout(OFFLINE_WATCH_TIMEOUT, upstream.until_online()).await.ok()?;
            Some(expired_event())
        };
        let events = stream::once(event).filter_map(std::future::ready);
        response::json(StatusCode::OK, response::streaming_body(events))
    }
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
    _guard: Option<WatchGuard>,
}

impl EventRecorder {
    /// Returns `None` to end the watch.
    async fn next_event(&mut self) -> Option<Bytes> {
        let mut line = self.events.next_line().await?;
        let Ok(event) = serde_json::from_slice::<Event>(&line) else { return Some(line) };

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
