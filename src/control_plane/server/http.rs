//! The HTTPS server that kube-apiserver calls, for the admission webhooks and for the aggregated API.
//!
//! Any pod can connect to it too, so it is a [`server`] with bounded memory. The API recognizes kube-apiserver by its
//! client certificate.

use std::net::TcpListener;

use actix_web::dev::Server;
use actix_web::web::{self, Data, Payload};
use actix_web::{HttpRequest, HttpResponse};

use crate::control_plane::nodeport::ReleasedPorts;
use crate::control_plane::{admission, api};
use crate::k8s::StatusError;
use crate::pki::{Credentials, tls};
use crate::web::{no_such_path, resource, server};

/// An admission review takes microseconds, so more threads would only take memory.
const MAX_WORKERS: usize = 4;

/// Returns the server, which runs once it is polled.
pub fn serve(
    socket: TcpListener,
    credentials: Credentials,
    api_state: api::State,
    released_ports: Option<ReleasedPorts>,
) -> std::io::Result<Server> {
    let options = server::Options {
        tls: Some(tls::server(credentials)),
        workers: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_WORKERS)),
        draining: api_state.draining.clone(),
    };

    let api_state = Data::new(api_state);
    let released_ports = Data::new(released_ports);
    server::serve(socket, options, move |config| {
        config
            .app_data(api_state.clone())
            .app_data(released_ports.clone())
            .configure(admission::routes)
            .configure(api::routes)
            .service(resource(admission::PIN_PATH).route(web::post().to(serve_pinned_pods)))
            .default_service(web::to(no_such_path));
    })
}

async fn serve_pinned_pods(
    state: Data<api::State>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, StatusError> {
    state.require_kube_apiserver(&request)?;
    admission::serve_pinned_pods(&state.client, request, payload).await
}
