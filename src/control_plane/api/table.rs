//! Builds the `Table` objects that `kubectl get` prints. In Kubernetes the server chooses the columns and fills them.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::parse::format_age;
use crate::tunnel::registry::Session;
use crate::upgrade_api::PodUpgrade;

const POD_COLUMNS: [&str; 8] = ["Name", "Node", "DaemonSet", "Phase", "Current", "Target", "Age", "Message"];
/// The columns that `-o wide` adds.
const WIDE_POD_COLUMNS: [&str; 2] = ["Images", "Requested By"];

/// A table of `pods`. `row_object` renders the object that each row carries.
pub(super) fn of_pods(pods: &[PodUpgrade], row_object: impl Fn(&PodUpgrade) -> Value, metadata: Value) -> Value {
    let rows = pods.iter().map(|pod| json!({"cells": pod_cells(pod), "object": row_object(pod)}));
    table(&POD_COLUMNS, &WIDE_POD_COLUMNS, rows.collect(), metadata)
}

pub(super) fn of_sessions(sessions: &[Session]) -> Value {
    let cells = |session: &Session| [&session.cells()[..], &session.wide_cells()].concat();
    let rows = sessions.iter().map(|session| json!({"cells": cells(session), "object": session}));
    table(&Session::COLUMNS, &Session::WIDE_COLUMNS, rows.collect(), json!({}))
}

fn table(columns: &[&str], wide_columns: &[&str], rows: Vec<Value>, metadata: Value) -> Value {
    let mut definitions: Vec<_> = columns.iter().map(|name| column_definition(name, 0)).collect();
    definitions.extend(wide_columns.iter().map(|name| column_definition(name, 1)));
    json!({
        "apiVersion": "meta.k8s.io/v1",
        "kind": "Table",
        "metadata": metadata,
        "columnDefinitions": definitions,
        "rows": rows,
    })
}

/// kubectl shows a column whose `priority` is above zero only with `-o wide`.
fn column_definition(name: &str, priority: i32) -> Value {
    let format = if name == "Name" { "name" } else { "" };
    json!({"name": name, "type": "string", "format": format, "description": "", "priority": priority})
}

fn pod_cells(PodUpgrade { metadata, status, .. }: &PodUpgrade) -> Value {
    let created = metadata.creation_timestamp.as_ref();
    let age_seconds = created.map_or(0, |created| Timestamp::now().duration_since(created.0).as_secs());
    let images: Vec<_> = status.images.iter().map(|image| image.to.as_str()).collect();
    json!([
        metadata.name,
        status.node,
        status.daemon_set,
        status.phase,
        status.current_revision,
        status.target_revision,
        // The age is negative if kube-apiserver's clock is ahead of this one.
        format_age(age_seconds.try_into().unwrap_or(0)),
        status.message,
        images.join(","),
        status.requested_by,
    ])
}
