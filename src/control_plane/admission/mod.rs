//! The admission webhooks.
//!
//! | Path | Module | Purpose |
//! |---|---|---|
//! | `/mutate/services` | `service` | Keeps a Service's NodePorts when it is updated |
//! | `/mutate/returning-services` | `returning` | Gives a recreated Service its NodePorts back |
//! | `/validate/daemonsets` | `daemon_set` | Validates a DaemonSet's upgrade annotations |
//! | `/mutate/nodes` | `node` | Stops a kubelet from undoing the kubelet port override |
//! | [`PIN_PATH`] | `pod` | Gives a pinned DaemonSet's new pod the revision of its node |
//!
//! Each module has a function `review`, which maps a [`Request`] to a [`Verdict`]. This file does the HTTP and the
//! metrics around them. Only `returning` and `pod` call the API server. The others decide from the review alone.

mod daemon_set;
mod metadata;
mod node;
mod pod;
mod returning;
mod review;
mod service;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;
use std::time::Instant;

use actix_web::web::{self, Bytes, Data, Payload, ServiceConfig};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use kube::Client;
use prometheus::{HistogramVec, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter_vec};
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};
use tracing::{Instrument, debug_span};

use self::metadata::Metadata;
use self::review::{PatchOperation, Request, Verdict};
use crate::control_plane::nodeport::ReleasedPorts;
use crate::k8s::StatusError;
use crate::web::{Charge, LARGE_BODY_BYTES, read_body, resource};

/// The pod webhook hands out pod templates, and kube-apiserver shows a webhook no credential. So this one is a path of the
/// aggregated API, which kube-apiserver calls through itself, as a user that the servers can recognize.
pub const PIN_PATH: &str = "/apis/holdfast.dev/v1/pinreviews";

/// A review holds the old and the new object, each of up to 3 MiB.
const MAX_REVIEW_BYTES: usize = 7 << 20;

/// Parses large reviews one at a time. So their parsed forms never add up, and no small review waits for a thread.
static LARGE_REVIEW_THREAD: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().max_blocking_threads(1).thread_name("large-reviews").build();
    runtime.expect("a runtime without drivers needs no resources")
});

static REVIEWS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Admission reviews, by verdict: allowed, patched, warned, denied, malformed or overloaded.";
    register_int_counter_vec!("holdfast_admission_reviews_total", help, &["webhook", "verdict"]).expect("unique metric")
});

static LATENCY: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "Time from a review's headers to its answer.";
    let mut buckets = exponential_buckets(25e-6, 4.0, 10).expect("valid buckets");
    // No review of a deletion should take longer than this.
    buckets.push(1.0);
    buckets.sort_by(f64::total_cmp);
    register_histogram_vec!("holdfast_admission_duration_seconds", help, &["webhook"], buckets).expect("unique metric")
});

/// Adds the webhooks' routes. The app's data must include an `Option<ReleasedPorts>`, which is `None` if that
/// feature is off.
pub fn routes(config: &mut ServiceConfig) {
    // This exports the counter as zero before its first increment.
    LazyLock::force(&service::PORTS_KEPT);

    config
        .service(stateless_webhook("/mutate/services", "services", service::review))
        .service(stateless_webhook("/validate/daemonsets", "daemonsets", daemon_set::review))
        .service(stateless_webhook("/mutate/nodes", "nodes", node::review))
        .service(resource("/mutate/returning-services").route(web::post().to(serve_returning_services)));
}

fn stateless_webhook<K: DeserializeOwned + 'static>(
    path: &str,
    webhook: &'static str,
    decide: fn(&Request<K>) -> Verdict,
) -> actix_web::Resource {
    let handler = move |request, payload| {
        serve(webhook, request, payload, move |review| decide(&review), async |verdict| verdict)
    };
    resource(path).route(web::post().to(handler))
}

async fn serve_returning_services(
    request: HttpRequest,
    payload: Payload,
    released: Data<Option<ReleasedPorts>>,
) -> Result<HttpResponse, StatusError> {
    let conclude = async |change: Option<returning::Change>| {
        let (Some(change), Some(released)) = (change, released.get_ref()) else { return Verdict::default() };
        let charge = Charge::new(&request);
        charge.set(change.memory_size());
        returning::review(change, released).await
    };
    serve("returning-services", request.clone(), payload, returning::Change::from_review, conclude).await
}

/// Serves [`PIN_PATH`]. The caller must have checked that the request is kube-apiserver's own.
pub async fn serve_pinned_pods(
    client: &Client,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, StatusError> {
    serve("pinned-pods", request, payload, |review| review, async |review| pod::review(review, client).await).await
}

/// Answers one AdmissionReview. `webhook` is the label for the metrics.
///
/// `examine` reduces the review to what `conclude` needs, so that no whole review stays in memory during a wait.
async fn serve<K: DeserializeOwned, T: Send + 'static>(
    webhook: &'static str,
    request: HttpRequest,
    payload: Payload,
    examine: impl FnOnce(Request<K>) -> T + Send + 'static,
    conclude: impl AsyncFnOnce(T) -> Verdict,
) -> Result<HttpResponse, StatusError> {
    let started = Instant::now();
    let record_metrics = |verdict_label: &str| {
        REVIEWS.with_label_values(&[webhook, verdict_label]).inc();
        LATENCY.with_label_values(&[webhook]).observe(started.elapsed().as_secs_f64());
    };

    let parse_and_examine = move |body: Bytes| {
        let mut review = Request::<K>::parse(&body)?;
        // A review takes microseconds, so its span is recorded only when debug logs are on.
        let span = debug_span!("admission_review", webhook, namespace = review.namespace, object = review.name);
        let uid = std::mem::take(&mut review.uid);
        Ok((uid, span.in_scope(|| examine(review)), span, body.len()))
    };
    let (uid, examined, span, body_bytes) = process_body(&request, payload, parse_and_examine)
        .await
        .inspect_err(|error| record_metrics(if error.code == 429 { "overloaded" } else { "malformed" }))?;

    // Any text of a large body may have been kept. A small one is already charged to the connection.
    let charge = Charge::new(&request);
    charge.set(body_bytes.saturating_sub(LARGE_BODY_BYTES));
    let verdict = conclude(examined).instrument(span).await;

    record_metrics(verdict.metric_label());
    Ok(HttpResponse::Ok().json(verdict.into_review(uid)))
}

/// Reads the body and calls `process` with it, on [`LARGE_REVIEW_THREAD`] if it is large.
async fn process_body<T: Send + 'static>(
    request: &HttpRequest,
    payload: Payload,
    process: impl FnOnce(Bytes) -> Result<T, StatusError> + Send + 'static,
) -> Result<T, StatusError> {
    if !request.content_type().eq_ignore_ascii_case("application/json") {
        return Err(StatusError::new(415, "a review's Content-Type must be application/json"));
    }

    let body = read_body(request, payload, MAX_REVIEW_BYTES).await?;
    if body.len() <= LARGE_BODY_BYTES {
        return process(body);
    }
    let processed = LARGE_REVIEW_THREAD.spawn_blocking(move || process(body)).await;
    processed.map_err(|error| StatusError::new(500, format!("cannot process the review: {error}")))?
}
