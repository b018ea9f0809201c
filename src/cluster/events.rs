//! Kubernetes Events. They are a record for people, so a failure to write one stops nothing.
//!
//! kube's `Recorder` folds Events with one reason into a series and keeps only the first text, which here would
//! drop who asked.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tracing::{info, warn};

/// The API server's limit for an Event's text, in bytes.
const MAX_MESSAGE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Normal,
    Warning,
}

pub async fn record(client: &Client, about: ObjectReference, severity: Severity, reason: &str, message: &str) {
    let (namespace, name) = (about.namespace.as_deref().unwrap_or("default"), about.name.as_deref().unwrap_or(""));
    info!(namespace, name, reason, detail = message, "event");
    let now = Time(Timestamp::now());
    let api = Api::<Event>::namespaced(client.clone(), namespace);
    let event = Event {
        metadata: ObjectMeta {
            name: Some(format!("{}.{:x}", format!("{name:.200}").trim_end_matches(['.', '-']), now.0.as_nanosecond())),
            ..Default::default()
        },
        involved_object: ObjectReference { resource_version: None, ..about },
        type_: Some(format!("{severity:?}")),
        reason: Some(reason.into()),
        message: Some(message[..message.floor_char_boundary(MAX_MESSAGE)].into()),
        source: Some(EventSource { component: Some("holdfast".into()), host: None }),
        count: Some(1),
        first_timestamp: Some(now.clone()),
        last_timestamp: Some(now),
        ..Default::default()
    };
    if let Err(error) = api.create(&PostParams::default(), &event).await {
        warn!(error = super::describe(error), reason, "cannot record an Event");
    }
}
