//! The webhook that gives a returning Service the NodePorts that it had before.
//!
//! A Service returns if it is deleted and created again, as by `kubectl replace --force`, or if it changes to
//! `ClusterIP` and back. The first review records its ports in [`ReleasedPorts`], and the second restores those that
//! are still free. This is best effort: a failure becomes a warning, and a write is never denied.

use std::collections::BTreeSet;

use tracing::warn;

use super::service::{self, Service};
use super::{Request, Verdict};
use crate::control_plane::nodeport::{self, ReleasedPorts, Restorable, ServiceKey, Spec};
use crate::k8s::{ResourceVersion, describe_any};
use crate::parse;

const MAX_PORTS_IN_WARNING: usize = 20;

/// A write to a Service, without the rest of its review.
pub(super) struct Change {
    key: ServiceKey,
    dry_run: bool,
    old_version: ResourceVersion,
    /// `None` for a create.
    old: Option<Spec>,
    /// `None` for a delete.
    new: Option<Spec>,
}

impl Change {
    /// Returns `None` if the Service's ports are not to be kept.
    pub fn from_review(request: Request<Service>) -> Option<Self> {
        let service = request.object.as_ref().or(request.old_object.as_ref())?;
        // The name is read from the object, since `request.name` is empty when a whole collection is deleted.
        let name = service.metadata.name.as_deref()?;
        // Both become part of a URL, and of a key in which a dot separates them.
        let is_valid = |name: &str| parse::is_object_name(name) && !name.contains('.');
        if service.opts_out() || !is_valid(&request.namespace) || !is_valid(name) {
            return None;
        }

        let old_version = request.old_object.as_ref().and_then(|old| old.metadata.resource_version.as_deref());
        Some(Self {
            key: ServiceKey::new(&request.namespace, name),
            dry_run: request.dry_run,
            old_version: ResourceVersion::parse(old_version),
            old: request.old_object.map(|service| service.spec),
            new: request.object.map(|service| service.spec),
        })
    }

    pub fn memory_size(&self) -> usize {
        self.old.iter().chain(&self.new).map(Spec::memory_size).sum()
    }
}

/// Records the ports that the write releases, and patches in those that it should get back. One write can do both.
pub(super) async fn review(change: Change, released: &ReleasedPorts) -> Verdict {
    let mut verdict = Verdict::default();
    let (key, old, new) = (&change.key, change.old.as_ref(), change.new.as_ref());

    let releases_ports = old.is_some_and(|old| nodeport::releases_ports(old, new));
    if releases_ports
        && !change.dry_run
        && let Err(error) = released.record(key, change.old_version).await
    {
        verdict.warnings.push(report_failure(key, error));
    }

    let Some(new) = new.filter(|new| nodeport::needs_ports(old, new)) else { return verdict };
    match released.restorable(key, old, new).await {
        Ok(Restorable { free, taken, shared }) => {
            verdict.patch = service::patch_node_ports(free, change.dry_run);
            verdict.warnings.extend(lost_ports_warning(key, &taken, "which is no longer free; it gets a new one"));
            verdict.warnings.extend(lost_ports_warning(
                key,
                &shared,
                "which two port numbers cannot share; one gets a new one",
            ));
        }
        Err(error) => verdict.warnings.push(report_failure(key, error)),
    }
    verdict
}

/// Logs the error, and returns the warning for the client. That names the Service, since a client may write many.
fn report_failure(key: &ServiceKey, error: anyhow::Error) -> String {
    let (namespace, name, error) = (key.namespace(), key.name(), describe_any(error));
    warn!(namespace, name, error, "cannot record or restore a Service's NodePorts");
    format!("Holdfast cannot record or restore this Service's NodePorts ({name}): {error:.200}")
}

fn lost_ports_warning(key: &ServiceKey, node_ports: &BTreeSet<i32>, cause: &str) -> Option<String> {
    let mut numbers: Vec<_> = node_ports.iter().take(MAX_PORTS_IN_WARNING).map(i32::to_string).collect();
    if node_ports.len() > MAX_PORTS_IN_WARNING {
        numbers.push(format!("and {} more", node_ports.len() - MAX_PORTS_IN_WARNING));
    }
    (!numbers.is_empty()).then(|| format!("Service {} had NodePort {}, {cause}", key.name(), numbers.join(", ")))
}
