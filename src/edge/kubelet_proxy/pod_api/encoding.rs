//! Follows EndpointSlices in protobuf for as long as the proxy knows all their fields, and everything else in JSON.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{HeaderMap, Response};
use tracing::info;

use super::PodApi;
use super::request::{KnownResource, Target};
use crate::edge::kubelet_proxy::event_reader::{Event, EventReader};
use crate::edge::kubelet_proxy::protobuf::slices;
use crate::edge::kubelet_proxy::response::Body;

/// A watch of kube-apiserver's, in either encoding.
pub struct Events {
    reader: EventReader,
    is_protobuf: bool,
}

impl Events {
    pub fn new(response: Response<Body>) -> Self {
        Self { is_protobuf: slices::is_protobuf(response.headers()), reader: EventReader::new(response.into_body()) }
    }
}

impl PodApi {
    pub(super) fn reads_protobuf(&self, target: &Target) -> bool {
        target.resource == Some(KnownResource::EndpointSlices) && !self.needs_json.load(Relaxed)
    }

    /// The next event, and the bytes that it took on the link. After `None`, a new watch can continue from the last one.
    pub(super) async fn next_event(&self, events: &mut Events) -> Option<(Event, usize)> {
        if events.is_protobuf {
            let frame = events.reader.next_frame().await?;
            let event = slices::decode_event(&frame).inspect_err(|error| self.switch_to_json(error)).ok()?;
            return Some((event, frame.len()));
        }
        loop {
            let line = events.reader.next_line().await?;
            // One object that cannot be read must not hold up the others.
            if let Ok(event) = serde_json::from_slice(&line) {
                return Some((event, line.len()));
            }
        }
    }

    /// After an error, the list must be fetched again.
    pub(super) fn list_as_json(&self, headers: &HeaderMap, body: Bytes) -> anyhow::Result<Bytes> {
        if !slices::is_protobuf(headers) {
            return Ok(body);
        }
        Ok(slices::decode_list(&body).inspect_err(|error| self.switch_to_json(error))?.into())
    }

    fn switch_to_json(&self, error: &anyhow::Error) {
        info!(error = format!("{error:#}"), "cannot read an EndpointSlice in protobuf; using JSON, which is larger");
        self.needs_json.store(true, Relaxed);
    }
}
