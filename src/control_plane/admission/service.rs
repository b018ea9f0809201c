//! The webhook that keeps a Service's NodePorts when an update leaves them empty.
//!
//! [`nodeport`] decides which port gets which number, and this file turns that into a patch. It never denies a write.

use std::sync::LazyLock;

use prometheus::{IntCounter, register_int_counter};
use serde::Deserialize;
use tracing::debug;

use super::{Metadata, PatchOperation, Request, Verdict};
use crate::control_plane::nodeport::{self, Assignment};
use crate::keys::service::KEEP_NODE_PORTS;
use crate::parse;

pub(super) static PORTS_KEPT: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "NodePorts written back into Services, not counting dry runs.";
    register_int_counter!("holdfast_admission_node_ports_kept_total", help).expect("unique metric")
});

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Service {
    pub metadata: Metadata,
    pub spec: nodeport::Spec,
}

impl Service {
    fn keep_node_ports_annotation(&self) -> Option<&str> {
        self.metadata.annotations().get(KEEP_NODE_PORTS).map(String::as_str)
    }

    /// Whether the Service's annotation says not to keep its NodePorts. An invalid value does not.
    pub fn opts_out(&self) -> bool {
        self.keep_node_ports_annotation().and_then(parse::parse_boolean) == Some(false)
    }
}

pub(super) fn review(request: &Request<Service>) -> Verdict {
    let mut verdict = Verdict::default();
    let (Some(old), Some(new)) = (&request.old_object, &request.object) else { return verdict };
    if new.opts_out() {
        return verdict;
    }

    if let Some(value) = new.keep_node_ports_annotation()
        && parse::parse_boolean(value).is_none()
    {
        let shortened = format!("{value:.40}");
        let warning =
            format!(r#"{KEEP_NODE_PORTS} {shortened:?} is unknown, so NodePorts are kept; use "true" or "false""#);
        verdict.warnings.push(warning);
    }

    let assignments = nodeport::ports_to_keep(&old.spec, &new.spec);
    verdict.patch = patch_node_ports(assignments, request.dry_run);
    verdict
}

/// Builds the patch that makes `assignments`, and counts them in the metric.
pub(super) fn patch_node_ports(assignments: Vec<Assignment>, dry_run: bool) -> Vec<PatchOperation> {
    if !assignments.is_empty() && !dry_run {
        PORTS_KEPT.inc_by(assignments.len() as u64);
        debug!(ports = assignments.len(), "kept NodePorts");
    }
    assignments.into_iter().map(patch_operation).collect()
}

fn patch_operation(assignment: Assignment) -> PatchOperation {
    let (path, node_port) = match assignment {
        Assignment::Port { index, node_port } => (format!("/spec/ports/{index}/nodePort"), node_port),
        Assignment::HealthCheck { node_port } => ("/spec/healthCheckNodePort".to_owned(), node_port),
    };
    PatchOperation::add(path, node_port.into())
}
