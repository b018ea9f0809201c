//! The webhook that gives a returning Service the NodePorts that it had before.
//!
//! A Service returns if it is deleted and created again, as by `kubectl replace --force`, or if it changes to
//! `ClusterIP` and back. The first review records its ports in [`ReleasedPorts`], and the second restores those that
//! are still free. This is best effort: a failure becomes a warning, and a write is never denied.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::warn;

use super::service::{self, Service};
use super::{Request, Verdict};
use crate::control_plane::nodeport::{self, ReleasedPorts, Restorable};
use crate::k8s::describe_any;
use crate::parse;

/// Shorter than kube-apiserver's timeout for this webhook, after which the client would get no warning.
const REVIEW_TIMEOUT: Duration = Duration::from_millis(2500);
const MAX_PORTS_IN_WARNING: usize = 20;

/// Limits the concurrent reviews, and so the requests to the API server that they can cause.
static REVIEW_PERMITS: Semaphore = Semaphore::const_new(16);

pub(super) async fn review(request: &Request<Service>, released: &ReleasedPorts) -> Verdict {
    let mut verdict = Verdict::default();
    let Some(service) = request.object.as_ref().or(request.old_object.as_ref()) else { return verdict };
    if released.retention.is_zero() || service.opts_out() {
        return verdict;
    }

    // The name is read from the object, since `request.name` is empty when a whole collection is deleted.
    let name = service.metadata.name.as_deref().unwrap_or_default();
    let namespace = request.namespace.as_str();
    // Both become part of a URL.
    if !parse::is_object_name(namespace) || !parse::is_object_name(name) {
        return verdict;
    }

    let result = match timeout(REVIEW_TIMEOUT, record_and_restore(request, name, released)).await {
        Ok(result) => result,
        Err(_elapsed) => Err(anyhow!("the API server did not answer within {REVIEW_TIMEOUT:?}")),
    };
    match result {
        Ok(Restorable { free, taken }) => {
            verdict.patch = service::patch_node_ports(request, free);
            if !taken.is_empty() {
                verdict.warnings.push(taken_ports_warning(name, &taken));
            }
        }
        Err(error) => {
            let error = describe_any(error);
            warn!(namespace, name, error, "cannot record or restore a Service's NodePorts");
            verdict.warnings.push(format!("Holdfast cannot record or restore this Service's NodePorts: {error:.200}"));
        }
    }
    verdict
}

/// Records the ports that the write releases, and returns those that it should get back. One write can do both.
async fn record_and_restore(
    request: &Request<Service>,
    name: &str,
    released: &ReleasedPorts,
) -> anyhow::Result<Restorable> {
    let _permit = REVIEW_PERMITS.acquire().await;
    let old = request.old_object.as_ref().map(|service| &service.spec);
    let new = request.object.as_ref().map(|service| &service.spec);

    let releases_ports = old.is_some_and(|old| nodeport::releases_ports(old, new));
    if releases_ports && !request.dry_run {
        released.record(&request.namespace, name).await?;
    }

    match new {
        Some(new) if nodeport::needs_ports(old, new) => released.restorable(&request.namespace, name, old, new).await,
        _ => Ok(Restorable::default()),
    }
}

fn taken_ports_warning(name: &str, taken: &BTreeSet<i32>) -> String {
    let numbers: Vec<_> = taken.iter().take(MAX_PORTS_IN_WARNING).map(i32::to_string).collect();
    format!("Service {name} had NodePort {}, which is no longer free; it gets a new one", numbers.join(", "))
}
