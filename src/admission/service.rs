//! Gives an updated Service its NodePorts back.

use std::sync::LazyLock;

use prometheus::{IntCounter, register_int_counter};
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use super::{Metadata, Request, Verdict};
use crate::keys::boolean;
use crate::keys::service::KEEP_NODE_PORTS;
use crate::nodeport::{self, Kept};

pub(super) static PORTS_KEPT: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "NodePorts written back into updated Services, dry runs aside.";
    register_int_counter!("holdfast_admission_node_ports_kept_total", help).expect("unique metric")
});

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Service {
    metadata: Metadata,
    spec: nodeport::Spec,
}

pub(super) fn review(request: &Request<Service>) -> Verdict {
    let mut verdict = Verdict::default();
    let (Some(old), Some(new)) = (&request.old_object, &request.object) else { return verdict };
    if let Some(value) = new.metadata.annotations.as_ref().and_then(|annotations| annotations.get(KEEP_NODE_PORTS)) {
        match boolean(value) {
            Some(false) => return verdict,
            Some(true) => {}
            None => verdict.warnings.push(format!(
                r#"{KEEP_NODE_PORTS} {:?} is unknown, so NodePorts are kept; use "true" or "false""#,
                format!("{value:.40}")
            )),
        }
    }
    let kept = nodeport::keep(&old.spec, &new.spec);
    if !kept.is_empty() && !request.dry_run {
        PORTS_KEPT.inc_by(kept.len() as u64);
        info!(namespace = request.namespace, name = request.name, ports = kept.len(), "kept NodePorts");
    }
    verdict.patch.extend(kept.into_iter().map(|kept| match kept {
        Kept::Port { index, node_port } => {
            json!({"op": "add", "path": format!("/spec/ports/{index}/nodePort"), "value": node_port})
        }
        Kept::HealthCheck { node_port } => {
            json!({"op": "add", "path": "/spec/healthCheckNodePort", "value": node_port})
        }
    }));
    verdict
}
