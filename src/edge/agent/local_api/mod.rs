//! The HTTP API for the on-site operator. It listens on loopback, and has the routes that OpenYurt's clients use.
//!
//! | Route | Response |
//! |---|---|
//! | `GET /pods` | The node's pods, with the effect of queued requests |
//! | `POST /openyurt.io/v1/namespaces/NS/pods/POD/VERB` | The pod's upgrade status after the request (`commands.rs`) |
//! | `GET /status` | Since when the agent has been disconnected, and the queued requests |
//! | `GET /healthz`, `GET /readyz` | Whether the agent is running, and whether it is connected |
//! | `GET /version` | The agent's version |
//! | `GET /metrics` | The agent's metrics |
//!
//! The first three are subject to the checks in `auth.rs`. The others reveal nothing about the node's pods, and are open
//! to any process on the node.

mod auth;
mod commands;
#[cfg(test)]
mod tests;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::{Server, Service};
use actix_web::web::{self, Data};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer};
use jiff::Timestamp;
use prometheus::Registry;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::{Instrument, info_span};

pub use self::auth::read_token;
use super::pods::PodList;
use super::{Agent, VERSION_PREFIX, pod_view};
use crate::k8s::StatusError;
use crate::upgrade_api::UpgradeCommand;
use crate::web::{metrics, no_such_path, resource};

/// How long open requests may take to finish when the agent stops.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// The response to `/status`.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AgentStatus {
    /// `None` while the agent is connected to a server.
    pub disconnected_since: Option<Timestamp>,
    /// The requests that no server has answered yet, oldest first.
    pub requests: Vec<UpgradeCommand>,
}

/// Returns the server, which runs once it is polled.
pub fn serve(socket: TcpListener, agent: Arc<Agent>) -> anyhow::Result<Server> {
    let registry = Data::new(Registry::new());
    metrics::register_task_gauge(&registry)?;
    registry.register(Box::new(agent.traffic.tunnel.metric.clone()))?;

    let app = move || {
        App::new()
            .app_data(Data::from(agent.clone()))
            .app_data(registry.clone())
            .wrap_fn(|request, service| {
                let span = info_span!("local_api_request", method = %request.method(), path = request.path());
                service.call(request).instrument(span)
            })
            .service(resource("/pods").route(web::get().to(list_pods)))
            .service(resource(commands::ROUTE).route(web::post().to(commands::handle)))
            .service(resource("/status").route(web::get().to(status)))
            .route("/healthz", web::get().to(async || "ok\n"))
            .route("/version", web::get().to(version))
            .route("/readyz", web::get().to(readiness))
            .route("/metrics", web::get().to(metrics::scrape))
            .default_service(web::to(no_such_path))
    };

    let server = HttpServer::new(app).workers(1).shutdown_timeout(SHUTDOWN_TIMEOUT.as_secs()).disable_signals();
    Ok(server.listen(socket)?.run())
}

async fn version() -> String {
    format!("{VERSION_PREFIX}{}\n", env!("CARGO_PKG_VERSION"))
}

async fn readiness(agent: Data<Agent>) -> HttpResponse {
    if agent.connection.is_ready() {
        HttpResponse::Ok().body("ok\n")
    } else {
        HttpResponse::ServiceUnavailable().body("not connected to a server\n")
    }
}

async fn list_pods(agent: Data<Agent>, request: HttpRequest) -> Result<HttpResponse, StatusError> {
    auth::authorize(&request, agent.api_token_file.as_deref())?;
    let list = known_pods(&agent)?;

    let pending = agent.outbox.pending();
    let pods: Vec<_> = list.parsed().map(|pod| pod_view::with_pending(&pod, &pending)).collect();
    Ok(HttpResponse::Ok().json(json!({"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": pods})))
}

async fn status(agent: Data<Agent>, request: HttpRequest) -> Result<web::Json<AgentStatus>, StatusError> {
    auth::authorize(&request, agent.api_token_file.as_deref())?;

    let disconnected_since =
        agent.connection.disconnected_for().and_then(|time| Timestamp::now().checked_sub(time).ok());
    let requests = agent.outbox.pending().into_iter().map(|entry| entry.command).collect();
    Ok(web::Json(AgentStatus { disconnected_since, requests }))
}

fn known_pods(agent: &Agent) -> Result<Arc<PodList>, StatusError> {
    let not_received = || StatusError::new(503, "the agent has not yet heard from a server which pods this node has");
    agent.pods.list().ok_or_else(not_received)
}
