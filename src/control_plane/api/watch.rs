//! Watches `pods.holdfast.dev`.
//!
//! Each watch is backed by its own watch of pods on kube-apiserver. A task filters and converts the events one by one,
//! and keeps their `resourceVersion`, so a client can resume on any replica. The task adds events of its own when a
//! DaemonSet starts or stops being managed, since that changes the set of objects without changing any pod.

use std::fmt::Display;

use actix_web::HttpResponse;
use actix_web::web::Data;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::State;
use super::format::ResponseFormat;
use super::list::{PodList, RenderedPod};
use super::managed::ManagedFilter;
use super::objects::{Framing, Objects, unreadable};
use super::request::ApiRequest;
use super::streaming::{self, Sink};
use super::upstream::pods_request;
use crate::k8s::{PodInfo, StatusError};
use crate::web::Charge;

pub(super) async fn serve(
    state: Data<State>,
    request: &ApiRequest,
    charge: Charge,
) -> Result<HttpResponse, StatusError> {
    let format = ResponseFormat::negotiate(request)?;

    let own_request = ApiRequest::new(request.http.clone());
    let produce = async move |sink: &mut Sink| {
        let filter = ManagedFilter::default();
        let mut relay = Relay { state: &state, request: &own_request, format, filter, sink };

        let Some(Err(error)) = state.draining.run_until_cancelled(relay.run()).await else { return Ok(()) };
        if !relay.sink.has_started() {
            return Err(error);
        }
        relay.send("ERROR", error.to_status()).await;
        Ok(())
    };
    streaming::respond(&request.http, charge, produce).await
}

/// One event of kube-apiserver's watch.
#[derive(Deserialize)]
struct WatchEvent<'a> {
    #[serde(rename = "type")]
    event_type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// Produces the events of one client's watch.
struct Relay<'a> {
    state: &'a State,
    request: &'a ApiRequest,
    format: ResponseFormat,
    filter: ManagedFilter,
    sink: &'a mut Sink,
}

impl Relay<'_> {
    /// Sends events until kube-apiserver's watch ends or an error occurs.
    async fn run(&mut self) -> Result<(), StatusError> {
        // Subscribing first ensures that no change during the initial list is missed.
        let mut daemon_sets_changed = self.state.cache.daemon_sets_changed.subscribe();
        self.filter = ManagedFilter::from_cache(&self.state.cache);

        let resource_version = self.send_initial_events().await?;
        let upstream_request = pods_request(
            self.request,
            &["timeoutSeconds", "allowWatchBookmarks"],
            &[("watch", "true"), ("resourceVersion", &resource_version)],
        )?;
        let charge = Charge::new(&self.request.http);
        let mut events = Objects::open(&self.state.client, upstream_request, Framing::Watch, charge).await?;

        loop {
            self.sink.flush().await;
            tokio::select! {
                event = events.next() => match event {
                    Ok(Some(event)) => self.relay_event(&event).await?,
                    // The client resumes after the last event that it got.
                    Ok(None) | Err(_) => return Ok(()),
                },
                _ = daemon_sets_changed.changed() => self.send_management_changes().await?,
            }
        }
    }

    /// Lists the pods if the request asks for initial events or names no version. Returns the version to watch from.
    ///
    /// That is not left to kube-apiserver, whose support for `sendInitialEvents` depends on its version and on etcd's.
    async fn send_initial_events(&mut self) -> Result<String, StatusError> {
        let (state, request, format) = (self.state, self.request, self.format);
        let send_initial_events = request.parameter("sendInitialEvents").map(|flag| flag.eq_ignore_ascii_case("true"));
        let needs_end_bookmark = send_initial_events == Some(true);

        let requested_version = request.parameter("resourceVersion").unwrap_or_default();
        let names_a_version = !matches!(requested_version, "" | "0");
        if names_a_version && !needs_end_bookmark {
            return Ok(requested_version.into());
        }

        let needs_only_version = send_initial_events == Some(false);
        let mut pods = PodList::open(state, request, needs_only_version.then_some(1), &[]).await?;
        while let Some(pod) = pods.next(|pod| self.render(pod)).await? {
            pods.accepted += 1;
            if !needs_only_version && self.filter.includes(state, &pod.ownership).await? {
                self.send("ADDED", pod.json).await;
            }
        }

        let resource_version = pods.metadata.resource_version.unwrap_or_default();
        if needs_end_bookmark {
            let annotations = json!({"k8s.io/initial-events-end": "true"});
            let metadata = json!({"resourceVersion": resource_version, "annotations": annotations});
            self.send("BOOKMARK", format.bookmark(metadata)).await;
        }
        Ok(resource_version)
    }

    async fn relay_event(&mut self, event: &[u8]) -> Result<(), StatusError> {
        let WatchEvent { event_type, object } = serde_json::from_slice(event).map_err(unreadable)?;

        match event_type.as_str() {
            "ERROR" | "BOOKMARK" => {
                let mut object: Value = serde_json::from_str(object.get()).map_err(unreadable)?;
                if event_type == "BOOKMARK" {
                    object = self.format.bookmark(object["metadata"].take());
                }
                self.send(&event_type, object).await;
            }
            _ => {
                let pod = RenderedPod::new(object.get().as_bytes(), |pod| self.render(pod))?;
                self.relay_pod_event(&event_type, pod).await?;
            }
        }
        Ok(())
    }

    async fn relay_pod_event(&mut self, event_type: &str, pod: RenderedPod) -> Result<(), StatusError> {
        if event_type == "MODIFIED" && !pod.has_owner {
            // The pod may just have been orphaned. If the client never had it, a needless `DELETED` does no harm.
            self.send("DELETED", pod.json).await;
        } else if self.filter.includes(self.state, &pod.ownership).await? {
            self.send(event_type, pod.json).await;
        }
        Ok(())
    }

    /// Sends events for the pods of DaemonSets that have changed in a way that the client can see.
    async fn send_management_changes(&mut self) -> Result<(), StatusError> {
        let changes = self.filter.refresh(&self.state.cache);
        if changes.is_empty() {
            return Ok(());
        }

        let mut pods = PodList::open(self.state, self.request, None, &[]).await?;
        while let Some(pod) = pods.next(|pod| self.render(pod)).await? {
            let Some(owner) = PodInfo::from(&pod.ownership).daemon_set else { continue };
            if let Some(event_type) = changes.get(&owner.uid) {
                self.send(event_type, pod.json).await;
            }
        }
        Ok(())
    }

    fn render(&self, pod: &Pod) -> Value {
        self.format.object(&self.filter.view(&self.state.cache, pod))
    }

    /// `object` displays as JSON.
    async fn send(&mut self, event_type: &str, object: impl Display) {
        let line = format!("{{\"type\":\"{event_type}\",\"object\":{object}}}\n");
        drop(object);
        self.sink.write(line.as_bytes()).await;
    }
}
