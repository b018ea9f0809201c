//! `/metrics`, `/healthz` and `/readyz`.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use actix_web::dev::Server;
use actix_web::web::{self, Data};
use actix_web::{App, HttpResponse, HttpServer};
use prometheus::{Encoder, PullingGauge, TextEncoder};

#[derive(Default)]
pub struct Health(AtomicBool);

impl Health {
    pub fn set_ready(&self, ready: bool) {
        self.0.store(ready, Ordering::Relaxed);
    }
}

pub fn serve(socket: TcpListener, health: Arc<Health>) -> anyhow::Result<Server> {
    let runtime = tokio::runtime::Handle::current().metrics();
    let tasks = PullingGauge::new(
        "holdfast_tasks",
        "Tasks that are running.",
        Box::new(move || (runtime.num_alive_tasks() + crate::tunnel::thread::tasks()) as f64),
    );
    prometheus::register(Box::new(tasks?))?;
    let app = move || {
        App::new()
            .app_data(Data::from(health.clone()))
            .route("/metrics", web::get().to(scrape))
            .route("/healthz", web::get().to(async || "ok\n"))
            .route("/readyz", web::get().to(ready))
    };
    Ok(HttpServer::new(app).workers(1).disable_signals().listen(socket)?.run())
}

async fn ready(health: Data<Health>) -> HttpResponse {
    match health.0.load(Ordering::Relaxed) {
        true => HttpResponse::Ok().body("ok\n"),
        false => HttpResponse::ServiceUnavailable().body("starting or draining\n"),
    }
}

async fn scrape() -> HttpResponse {
    let encoder = TextEncoder::new();
    match encoder.encode_to_string(&prometheus::gather()) {
        Ok(text) => HttpResponse::Ok().content_type(encoder.format_type()).body(text),
        Err(error) => HttpResponse::InternalServerError().body(error.to_string()),
    }
}
