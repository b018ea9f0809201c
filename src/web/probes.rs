//! The plain HTTP server for Prometheus and the kubelet's probes.
//!
//! `/metrics` serves the process's default registry. `/healthz` succeeds while the process runs, and `/readyz` while
//! its [`Health`] is set to ready.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use actix_web::dev::{Server, Service};
use actix_web::web::{self, Data, ServiceConfig};
use actix_web::{App, HttpResponse, HttpServer};
use tracing::{Instrument, debug_span};

use super::metrics;

/// Whether the process should receive traffic. It starts as not ready.
#[derive(Default)]
pub struct Health {
    ready: AtomicBool,
}

impl Health {
    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }
}

/// Returns the server, which runs once it is polled. It registers a metric, so a process can call this only once.
pub fn serve(socket: TcpListener, health: Arc<Health>) -> anyhow::Result<Server> {
    serve_with(socket, health, |_| {})
}

/// As [`serve`], with further routes.
pub fn serve_with(
    socket: TcpListener,
    health: Arc<Health>,
    add_routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
) -> anyhow::Result<Server> {
    let registry = Data::new(prometheus::default_registry().clone());
    metrics::register_task_gauge(&registry)?;

    let app = move || {
        App::new()
            .app_data(Data::from(health.clone()))
            .app_data(registry.clone())
            .route("/metrics", web::get().to(metrics::scrape))
            .route("/healthz", web::get().to(async || "ok\n"))
            .route("/readyz", web::get().to(readiness))
            .configure(&add_routes)
            .wrap_fn(|request, service| {
                let span = debug_span!("probe_request", path = request.path());
                service.call(request).instrument(span)
            })
    };
    Ok(HttpServer::new(app).workers(1).disable_signals().listen(socket)?.run())
}

async fn readiness(health: Data<Health>) -> HttpResponse {
    if health.ready.load(Ordering::Relaxed) {
        HttpResponse::Ok().body("ok\n")
    } else {
        HttpResponse::ServiceUnavailable().body("starting or draining\n")
    }
}
