//! The webhooks. They read only the fields that they need, keep no state and call nobody, so a dry run is safe.

mod daemon_set;
mod node;
mod service;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;
use std::time::Instant;

use actix_web::web::{self, Payload, ServiceConfig};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use prometheus::{HistogramVec, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter_vec};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::upgrade::Refusal;
use crate::upgrade::policy::Annotations;
use crate::web::{check_depth, read_body, resource};

/// An object and its old self at 3 MiB each, with room to spare.
const MAX_REVIEW: usize = 7 << 20;

static REVIEWS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Admission reviews, by verdict: allowed, patched, warned, denied or malformed.";
    register_int_counter_vec!("holdfast_admission_reviews_total", help, &["webhook", "verdict"]).expect("unique metric")
});

static LATENCY: LazyLock<HistogramVec> = LazyLock::new(|| {
    let (help, buckets) = ("Time from a review's headers to its answer.", exponential_buckets(25e-6, 4.0, 10));
    register_histogram_vec!("holdfast_admission_duration_seconds", help, &["webhook"], buckets.expect("valid buckets"))
        .expect("unique metric")
});

pub fn routes(config: &mut ServiceConfig) {
    LazyLock::force(&service::PORTS_KEPT);
    config
        .service(
            resource("/mutate/nodes")
                .route(web::post().to(|request, body| serve("nodes", node::review, request, body))),
        )
        .service(
            resource("/mutate/services")
                .route(web::post().to(|request, body| serve("services", service::review, request, body))),
        )
        .service(
            resource("/validate/daemonsets")
                .route(web::post().to(|request, body| serve("daemonsets", daemon_set::review, request, body))),
        );
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review<K> {
    api_version: String,
    request: Request<K>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<K> {
    uid: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    dry_run: bool,
    object: Option<K>,
    old_object: Option<K>,
}

#[derive(Default, Deserialize)]
struct Metadata {
    annotations: Option<Annotations>,
    labels: Option<Annotations>,
}

#[derive(Default)]
struct Verdict {
    denial: Option<String>,
    warnings: Vec<String>,
    /// JSON Patch operations.
    patch: Vec<Value>,
}

async fn serve<K: DeserializeOwned>(
    webhook: &str,
    decide: fn(&Request<K>) -> Verdict,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Refusal> {
    let started = Instant::now();
    let answered = async {
        if !request.content_type().eq_ignore_ascii_case("application/json") {
            return Err(Refusal::new(415, "a review's Content-Type must be application/json"));
        }
        answer(&read_body(&request, payload, MAX_REVIEW).await?, decide)
    };
    let answered = answered.await;
    REVIEWS.with_label_values(&[webhook, answered.as_ref().map_or("malformed", |(label, _)| label)]).inc();
    LATENCY.with_label_values(&[webhook]).observe(started.elapsed().as_secs_f64());
    Ok(HttpResponse::Ok().json(answered?.1))
}

/// The verdict's label, and the AdmissionReview to send back.
fn answer<K: DeserializeOwned>(
    body: &[u8],
    decide: fn(&Request<K>) -> Verdict,
) -> Result<(&'static str, Value), Refusal> {
    const VERSION: &str = "admission.k8s.io/v1";
    check_depth(body)?;
    let malformed =
        |cause: String| Refusal::new(400, format!("the body is not an AdmissionReview of {VERSION}: {cause:.300}"));
    let review: Review<K> = serde_json::from_slice(body).map_err(|error| malformed(error.to_string()))?;
    if review.api_version != VERSION {
        return Err(malformed(format!("its apiVersion is {:?}", review.api_version)));
    }
    let Verdict { denial, warnings, patch } = decide(&review.request);
    let (mut label, mut response) = ("allowed", json!({"uid": review.request.uid, "allowed": denial.is_none()}));
    if !warnings.is_empty() {
        (label, response["warnings"]) = ("warned", warnings.into());
    }
    if !patch.is_empty() {
        response["patch"] = BASE64_STANDARD.encode(Value::from(patch).to_string()).into();
        (label, response["patchType"]) = ("patched", "JSONPatch".into());
    }
    if let Some(message) = denial {
        (label, response["status"]) = ("denied", json!({"code": 400, "message": message}));
    }
    Ok((label, json!({"apiVersion": VERSION, "kind": "AdmissionReview", "response": response})))
}
