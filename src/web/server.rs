//! An HTTP/1.1 server for actix-web's routes, whose memory is bounded whatever its clients do.
//!
//! actix-web's own `HttpServer` gives no access to a connection's reads and writes, and cannot close one on demand. So
//! this file accepts each connection, wraps it in the types of `socket`, and then hands it to actix's HTTP service.

use std::io;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use actix_http::HttpService;
use actix_service::{IntoServiceFactory, ServiceFactoryExt, fn_factory, fn_service, map_config};
use actix_web::App;
use actix_web::body::{BodySize, MessageBody};
use actix_web::dev::{AppConfig, Extensions, Server, Service, ServiceFactory, ServiceRequest, ServiceResponse};
use actix_web::http::ConnectionType;
use actix_web::web::ServiceConfig;
use futures::TryFutureExt;
use socket2::SockRef;
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::connection::{CLOSED, Connection};
use super::socket::{HttpStream, Meter, MeteredSocket};

/// A kube-apiserver that opens hundreds of connections at once is slow with each, and gives up after this time itself.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long each request's headers may take.
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than kube-apiserver keeps an idle connection, so that it never sends a review into one that is closing.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
/// How long a client may go on sending after a response that closes the connection, such as a 413.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the requests in flight may take to finish once the server is stopped.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// The kernel's buffers count against the container's limit too, and would grow to megabytes for each connection.
const SOCKET_BUFFER_BYTES: usize = 96 << 10;
/// One TLS record.
const TLS_BUFFER_BYTES: usize = 16 << 10;

pub struct Options {
    /// With TLS, the client's certificates are in each request's connection data, as a `Vec<CertificateDer>`.
    pub tls: Option<rustls::ServerConfig>,
    pub workers: usize,
    /// Once this is cancelled, each response closes its connection, so that the next request goes to another replica.
    pub draining: CancellationToken,
}

/// Returns the server, which runs once it is polled. Each worker thread calls `routes`.
pub fn serve(
    socket: TcpListener,
    options: Options,
    routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
) -> io::Result<Server> {
    LazyLock::force(&CLOSED);
    // Each connection inherits these.
    SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER_BYTES)?;

    let Options { tls, workers, draining } = options;
    let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
    let builder = Server::build().workers(workers).shutdown_timeout(STOP_TIMEOUT.as_secs()).disable_signals();
    let stopping = builder.graceful_shutdown_signal();

    let new_worker = move || {
        let (draining, stopping, tls) = (draining.clone(), stopping.clone(), tls.clone());
        let app = App::new()
            .configure(&routes)
            .wrap_fn(move |request, service| meter_request(request, service, draining.is_cancelled()));
        let app = app.into_factory().map_err(|error| error.error_response());

        let until_stopping = move || {
            let stopping = stopping.clone();
            async move { stopping.notified().await }
        };
        let http = HttpService::build()
            .keep_alive(KEEP_ALIVE)
            .client_request_timeout(HEAD_TIMEOUT)
            .client_disconnect_timeout(DISCONNECT_TIMEOUT)
            // Otherwise a watch whose client has gone would stay until its next event.
            .h1_allow_half_closed(false)
            .graceful_shutdown_signal(until_stopping.clone())
            .on_connect_ext(add_connection_data)
            .h1(map_config(app, |()| AppConfig::default()));

        fn_factory(move || {
            let (tls, until_stopping) = (tls.clone(), until_stopping.clone());
            ServiceFactory::<(HttpStream, _)>::new_service(&http, ()).map_ok(move |http| {
                let http = Rc::new(http);
                fn_service(move |tcp| serve_connection(tcp, tls.clone(), http.clone(), until_stopping()))
            })
        })
    };
    Ok(builder.listen("http", socket, new_worker)?.run())
}

/// Runs until the connection ends, or is closed to free memory.
async fn serve_connection(
    tcp: TcpStream,
    tls: Option<TlsAcceptor>,
    http: Rc<impl Service<(HttpStream, Option<std::net::SocketAddr>)>>,
    stopping: impl Future<Output = ()>,
) -> io::Result<()> {
    let peer = tcp.peer_addr()?;
    tcp.set_nodelay(true)?;
    let close = CancellationToken::new();
    let meter = Meter::new(Connection::open(peer.ip().to_canonical(), close.clone()));
    let socket = MeteredSocket::new(tcp, meter.clone());

    let serve = async {
        let io = match tls {
            Some(tls) => {
                let accept = tls.accept_with(socket, |session| session.set_buffer_limit(Some(TLS_BUFFER_BYTES)));
                let mut stream = Box::new(timeout(HANDSHAKE_TIMEOUT, Box::pin(accept)).await??);
                // kube-apiserver also keeps a connection that it opened and then did not need. actix-web would close that
                // after HEAD_TIMEOUT, and a review that was sent at that moment would be lost.
                tokio::select! {
                    biased;
                    first_bytes = timeout(KEEP_ALIVE, stream.fill_buf()) => first_bytes??,
                    () = stopping => return Ok(()),
                };
                Either::Left(stream)
            }
            None => Either::Right(socket),
        };
        // A client that fails is no concern of the server's.
        let _ = http.call((HttpStream::new(io, meter), Some(peer))).await;
        Ok(())
    };
    close.run_until_cancelled(serve).await.unwrap_or(Ok(()))
}

fn add_connection_data(stream: &HttpStream, data: &mut Extensions) {
    data.insert(stream.meter.clone());
    data.insert(stream.meter.connection.clone());
    if let Either::Left(tls) = &stream.io {
        let (_, session) = tls.get_ref();
        data.insert(session.peer_certificates().unwrap_or_default().to_vec());
    }
}

/// Tells the connection's [`Meter`] about a request and its response.
fn meter_request<S: Service<ServiceRequest, Response = ServiceResponse>>(
    request: ServiceRequest,
    service: &S,
    is_draining: bool,
) -> impl Future<Output = Result<ServiceResponse, S::Error>> + use<S> {
    let meter = request.conn_data::<Rc<Meter>>().expect("add_connection_data adds it").clone();
    meter.start_request();

    service.call(request).map_ok(move |mut response| {
        meter.start_response(match response.response().body().size() {
            BodySize::Sized(bytes) => bytes as usize,
            BodySize::None | BodySize::Stream => 0,
        });
        if is_draining {
            response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
        }
        response
    })
}
