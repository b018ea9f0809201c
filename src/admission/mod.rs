//! The webhooks. All but `returning` keep no state and call nobody.

mod daemon_set;
mod node;
mod returning;
mod review;
mod service;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;
use std::time::Instant;

use actix_web::web::{self, Data, Payload, ServiceConfig};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use prometheus::{HistogramVec, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter_vec};
use serde::de::DeserializeOwned;

use self::review::{Metadata, Operation, Request, Verdict};
use crate::cluster::Refusal;
use crate::nodeport::Memory;
use crate::web::{read_body, resource};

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

/// The app's data must hold a [`Memory`].
pub fn routes(config: &mut ServiceConfig) {
    LazyLock::force(&service::PORTS_KEPT);
    let returning = async |request, body, memory: Data<Memory>| {
        serve("returning-services", async |review| returning::review(review, &memory).await, request, body).await
    };
    config
        .service(pure("/mutate/services", "services", service::review))
        .service(pure("/validate/daemonsets", "daemonsets", daemon_set::review))
        .service(pure("/mutate/nodes", "nodes", node::review))
        .service(resource("/mutate/returning-services").route(web::post().to(returning)));
}

fn pure<K: DeserializeOwned + 'static>(
    path: &str,
    webhook: &'static str,
    decide: fn(&Request<K>) -> Verdict,
) -> actix_web::Resource {
    resource(path)
        .route(web::post().to(move |request, body| serve(webhook, async move |review| decide(review), request, body)))
}

async fn serve<K: DeserializeOwned>(
    webhook: &str,
    decide: impl AsyncFnOnce(&Request<K>) -> Verdict,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Refusal> {
    let started = Instant::now();
    let deciding = async {
        if !request.content_type().eq_ignore_ascii_case("application/json") {
            return Err(Refusal::new(415, "a review's Content-Type must be application/json"));
        }
        let review = Request::read(&read_body(&request, payload, MAX_REVIEW).await?)?;
        Ok((decide(&review).await, review.uid))
    };
    let decided = deciding.await;
    REVIEWS.with_label_values(&[webhook, decided.as_ref().map_or("malformed", |(verdict, _)| verdict.label())]).inc();
    LATENCY.with_label_values(&[webhook]).observe(started.elapsed().as_secs_f64());
    decided.map(|(verdict, uid)| HttpResponse::Ok().json(verdict.answer(uid)))
}
