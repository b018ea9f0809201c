//! The server's HTTPS port.

use std::net::TcpListener;
use std::time::Duration;

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::dev::{Server, Service};
use actix_web::http::ConnectionType;
use actix_web::rt::net::TcpStream;
use actix_web::web::{self, Data};
use actix_web::{App, HttpServer};
use futures::TryFutureExt;

use crate::nodeport::Memory;
use crate::pki::{Chain, Credentials, tls};
use crate::web::no_such_path;
use crate::{admission, api};

/// Longer than kube-apiserver keeps an idle connection, so that it never sends a review into one that is closing.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
/// A review takes microseconds, so more threads would only take memory.
const MAX_WORKERS: usize = 4;

/// The webhooks and the API.
pub fn doors(
    socket: TcpListener,
    credentials: Credentials,
    state: api::State,
    memory: Memory,
) -> std::io::Result<Server> {
    let (state, memory) = (Data::new(state), Data::new(memory));
    let app = move || {
        let closing = state.closing.clone();
        App::new()
            .app_data(state.clone())
            .app_data(memory.clone())
            .configure(admission::routes)
            .configure(api::routes)
            .default_service(web::to(no_such_path))
            // While draining, each answer ends its connection, so that the caller's next one goes to another replica.
            .wrap_fn(move |request, service| {
                let draining = closing.is_cancelled();
                service.call(request).map_ok(move |mut response| {
                    if draining {
                        response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
                    }
                    response
                })
            })
    };
    let server = HttpServer::new(app)
        .on_connect(|connection, data| {
            if let Some((tcp, tls)) = connection.downcast_ref::<TlsStream<TcpStream>>().map(|stream| stream.get_ref()) {
                let _ = tcp.set_nodelay(true);
                data.insert::<Chain>(tls.peer_certificates().unwrap_or_default().to_vec());
            }
        })
        .workers(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_WORKERS)))
        .keep_alive(KEEP_ALIVE)
        .shutdown_timeout(3)
        .disable_signals();
    Ok(server.listen_rustls_0_23(socket, tls::server(credentials))?.run())
}
