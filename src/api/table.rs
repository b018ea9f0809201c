//! The forms that a client can ask for: the objects, their metadata alone, or kubectl's Table.

use actix_web::http::header::ACCEPT;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Call;
use crate::cluster::Refusal;
use crate::keys;
use crate::upgrade::PodUpgrade;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Object,
    Metadata,
    /// `whole`: each row carries its object rather than its metadata, as `--sort-by` needs.
    Table {
        whole: bool,
    },
}

/// Name, and whether only `-o wide` shows it.
const COLUMNS: [(&str, bool); 10] = [
    ("Name", false),
    ("Node", false),
    ("DaemonSet", false),
    ("Phase", false),
    ("Current", false),
    ("Target", false),
    ("Age", false),
    ("Message", false),
    ("Images", true),
    ("Requested By", true),
];

impl Form {
    pub fn of(call: &Call) -> Result<Self, Refusal> {
        let accept = call.request.headers().get(ACCEPT).and_then(|accept| accept.to_str().ok());
        let form = accept.filter(|accept| !accept.is_empty()).unwrap_or("*/*").split(',').find_map(|offer| {
            let parts: Vec<_> = offer.split(';').map(str::trim).collect();
            let is_v1 = parts.contains(&"v=v1");
            match parts.iter().find_map(|part| part.strip_prefix("as=")) {
                _ if !["application/json", "application/*", "*/*"].contains(&parts[0]) => None,
                None => Some(Self::Object),
                Some("Table") if is_v1 => {
                    Some(Self::Table { whole: call.parameter("includeObject") == Some("Object") })
                }
                Some("PartialObjectMetadata" | "PartialObjectMetadataList") if is_v1 => Some(Self::Metadata),
                Some(_) => None,
            }
        });
        form.ok_or_else(|| Refusal::new(406, "only application/json is served"))
    }

    pub fn one(self, object: &PodUpgrade) -> Value {
        match self {
            Self::Object => json!(object),
            Self::Metadata => {
                json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": object.metadata})
            }
            Self::Table { .. } => {
                self.many(std::slice::from_ref(object), json!({"resourceVersion": object.metadata.resource_version}))
            }
        }
    }

    pub fn many(self, objects: &[PodUpgrade], metadata: Value) -> Value {
        let items = |form: Self| objects.iter().map(move |object| form.one(object));
        match self {
            Self::Object => {
                json!({"apiVersion": keys::GROUP_VERSION, "kind": "PodUpgradeList", "metadata": metadata, "items": objects})
            }
            Self::Metadata => {
                let items: Vec<_> = items(self).collect();
                json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadataList", "metadata": metadata, "items": items})
            }
            Self::Table { whole } => {
                let rows = objects.iter().zip(items(if whole { Self::Object } else { Self::Metadata }));
                let rows: Vec<_> =
                    rows.map(|(object, attached)| json!({"cells": cells(object), "object": attached})).collect();
                table(&COLUMNS, rows, metadata)
            }
        }
    }

    /// A watch's BOOKMARK, which carries nothing but `metadata`.
    pub fn bookmark(self, metadata: Value) -> Value {
        match self {
            Self::Object => json!({"apiVersion": keys::GROUP_VERSION, "kind": "PodUpgrade", "metadata": metadata}),
            Self::Metadata => {
                json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": metadata})
            }
            Self::Table { .. } => self.many(&[], json!({"resourceVersion": metadata["resourceVersion"]})),
        }
    }
}

pub(super) fn table(columns: &[(&str, bool)], rows: Vec<Value>, metadata: Value) -> Value {
    let columns = columns.iter().map(|&(name, wide)| {
        let format = if name == "Name" { "name" } else { "" };
        json!({"name": name, "type": "string", "format": format, "description": "", "priority": i32::from(wide)})
    });
    let columns: Vec<_> = columns.collect();
    json!({"apiVersion": "meta.k8s.io/v1", "kind": "Table", "metadata": metadata, "columnDefinitions": columns, "rows": rows})
}

fn cells(PodUpgrade { metadata, status, .. }: &PodUpgrade) -> Value {
    let seconds =
        metadata.creation_timestamp.as_ref().map_or(0, |time| Timestamp::now().duration_since(time.0).as_secs().max(0));
    let (size, unit) =
        [(86400, 'd'), (3600, 'h'), (60, 'm')].into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    let images: Vec<_> = status.images.iter().map(|image| image.to.as_str()).collect();
    json!([
        metadata.name,
        status.node,
        status.daemon_set,
        status.phase,
        status.current_revision,
        status.target_revision,
        format!("{}{unit}", seconds / size),
        status.message,
        images.join(","),
        status.requested_by,
    ])
}
