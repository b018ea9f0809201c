//! Gives kube-proxy the changes of its Node from the kubelet's watch, so that each crosses the link once.
//!
//! kube-proxy's collection still opens a watch of its own as often as any other, but only for a few seconds. That has
//! kube-apiserver authorize it, and brings whatever changed while the kubelet was not watching.

use bytes::Bytes;
use tokio::sync::watch;

use super::collection::Collection;
use super::site_local::version_of;
use crate::edge::kubelet_proxy::event_reader::{Event, EventKind};
use crate::edge::kubelet_proxy::request_info::Query;
use crate::edge::offline_api::Tier;
use crate::k8s::ResourceVersion;

/// The latest event of one watch of the kubelet's, as JSON. It is closed when that watch ends.
pub type NodeEvents = watch::Receiver<Bytes>;

/// The kubelet's latest watch of its Node, and that Node's name.
#[derive(Default)]
pub struct KubeletNodeWatch(watch::Sender<Option<(String, NodeEvents)>>);

impl KubeletNodeWatch {
    /// Announces a watch of the Node `name`, all of whose events must be sent to the result.
    pub fn start(&self, name: &str) -> watch::Sender<Bytes> {
        let (sender, events) = watch::channel(Bytes::new());
        self.0.send_replace(Some((name.into(), events)));
        sender
    }

    /// Returns `None` unless the kubelet is watching exactly the objects of this collection.
    pub(super) fn events_for(&self, collection: &Collection) -> Option<NodeEvents> {
        let (name, events) = self.0.borrow().clone()?;
        let (target, query) = (&collection.target, Query::decode(&collection.target.query));

        let is_same = target.path == "/api/v1/nodes"
            && target.accept == "application/json"
            && query.get("fieldSelector") == format!("metadata.name={name}")
            && query.encode_without(&["fieldSelector"]).is_empty();
        let is_open = events.has_changed().is_ok();
        (is_same && is_open && collection.caller.tier == Tier::System).then_some(events)
    }

    pub(super) async fn until_open_for(&self, collection: &Collection) {
        let mut watches = self.0.subscribe();
        while self.events_for(collection).is_none() {
            let _ = watches.changed().await;
        }
    }
}

/// Applies the events that the collection does not have yet, until the kubelet's watch ends.
pub async fn apply_events(collection: &Collection, mut events: NodeEvents) {
    while events.changed().await.is_ok() {
        let Ok(event) = serde_json::from_slice::<Event>(&events.borrow_and_update()) else { continue };
        let known_version = ResourceVersion::parse(collection.contents().upstream_version.as_deref());
        if event.kind != EventKind::Error && version_of(&event.object) > known_version {
            collection.apply(event);
        }
    }
}
