//! Gives a Service that returns the NodePorts that it gave up. It never refuses a write.

use std::time::Duration;

use anyhow::Context;
use tokio::sync::Semaphore;
use tracing::warn;

use super::service::{self, Service};
use super::{Request, Verdict};
use crate::cluster::describe_any;
use crate::keys;
use crate::nodeport::{self, Memory, Recalled};

/// Less than kube-apiserver waits, so that the caller gets a warning rather than silence.
const PATIENCE: Duration = Duration::from_millis(2500);
/// Bounds the calls to the API server that reviews can cause.
static TURNS: Semaphore = Semaphore::const_new(16);

pub(super) async fn review(request: &Request<Service>, memory: &Memory) -> Verdict {
    let mut verdict = Verdict::default();
    let Some(service) = request.object.as_ref().or(request.old_object.as_ref()) else { return verdict };
    // A review of a collection's deletion names no object.
    let (namespace, name) = (request.namespace.as_str(), service.metadata.name.as_deref().unwrap_or_default());
    let is_named = keys::is_object_name(namespace) && keys::is_object_name(name);
    if memory.span.is_zero() || !is_named || service.keeps_node_ports() == Ok(false) {
        return verdict;
    }
    let [old, new] =
        [&request.old_object, &request.object].map(|service| service.as_ref().map(|service| &service.spec));
    let consulting = async {
        let _turn = TURNS.acquire().await;
        if !request.dry_run && old.is_some_and(|old| nodeport::gives_up(old, new)) {
            memory.note(namespace, name).await?;
        }
        match new.filter(|new| nodeport::takes_up(old, new)) {
            Some(new) => memory.recall(namespace, name, old, new).await,
            None => Ok(Recalled::default()),
        }
    };
    match tokio::time::timeout(PATIENCE, consulting).await.context("the API server is slow").flatten() {
        Ok(Recalled { free, taken }) => {
            verdict.patch = service::patch(request, free);
            if !taken.is_empty() {
                let numbers: Vec<_> = taken.iter().take(20).map(i32::to_string).collect();
                let numbers = numbers.join(", ");
                verdict
                    .warnings
                    .push(format!("Service {name} had NodePort {numbers}, which is no longer free; it gets a new one"));
            }
        }
        Err(error) => {
            let error = describe_any(error);
            warn!(namespace, name, error, "cannot use the remembered NodePorts");
            verdict.warnings.push(format!("Holdfast cannot use its memory of NodePorts: {error:.200}"));
        }
    }
    verdict
}
