//! Gives an updated Service its NodePorts back.

use std::sync::LazyLock;

use prometheus::{IntCounter, register_int_counter};
use serde::Deserialize;
use tracing::debug;

use super::{Metadata, Operation, Request, Verdict};
use crate::keys::boolean;
use crate::keys::service::KEEP_NODE_PORTS;
use crate::nodeport::{self, Kept};

pub(super) static PORTS_KEPT: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "NodePorts written back into Services, dry runs aside.";
    register_int_counter!("holdfast_admission_node_ports_kept_total", help).expect("unique metric")
});

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Service {
    pub metadata: Metadata,
    pub spec: nodeport::Spec,
}

impl Service {
    /// The error is a value that cannot be read.
    pub fn keeps_node_ports(&self) -> Result<bool, &str> {
        let value = self.metadata.annotations.as_ref().and_then(|annotations| annotations.get(KEEP_NODE_PORTS));
        value.map_or(Ok(true), |value| boolean(value).ok_or(value))
    }
}

pub(super) fn review(request: &Request<Service>) -> Verdict {
    let mut verdict = Verdict::default();
    let (Some(old), Some(new)) = (&request.old_object, &request.object) else { return verdict };
    match new.keeps_node_ports() {
        Ok(false) => return verdict,
        Ok(true) => {}
        Err(value) => verdict.warnings.push(format!(
            r#"{KEEP_NODE_PORTS} {:?} is unknown, so NodePorts are kept; use "true" or "false""#,
            format!("{value:.40}")
        )),
    }
    verdict.patch = patch(request, nodeport::keep(&old.spec, &new.spec));
    verdict
}

pub(super) fn patch(request: &Request<Service>, kept: Vec<Kept>) -> Vec<Operation> {
    if !kept.is_empty() && !request.dry_run {
        PORTS_KEPT.inc_by(kept.len() as u64);
        debug!(namespace = request.namespace, name = request.name, ports = kept.len(), "kept NodePorts");
    }
    let operation = |kept| match kept {
        Kept::Port { index, node_port } => Operation::add(format!("/spec/ports/{index}/nodePort"), node_port.into()),
        Kept::HealthCheck { node_port } => Operation::add("/spec/healthCheckNodePort".into(), node_port.into()),
    };
    kept.into_iter().map(operation).collect()
}
