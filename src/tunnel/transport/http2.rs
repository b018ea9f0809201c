//! HTTP/2 on a tunnel connection, after the greeting.
//!
//! One side calls [`open`] and opens streams, and the other calls [`serve`]. These roles do not depend on who dialled:
//! an agent dials the server, and is then the one that serves streams.
//!
//! A stream is a `POST` whose path says what it is for. The answer 200 accepts it, and the two bodies then carry its
//! data. The answer 503 says that the connection to the next hop has failed, and any other status rejects the stream.
//! Both have the reason in a header.
//!
//! Flow control is per stream. The connection's window is larger than all the streams' windows together, so a stalled
//! stream never blocks another.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures::StreamExt;
use h2::RecvStream;
use h2::client::SendRequest;
use h2::server::SendResponse;
use http::{HeaderValue, Request, Response, StatusCode};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::debug;

use super::Stream;
use super::keepalive::{self, Keepalive, Monitored, Side};
use crate::net::connect::sanitize_header_text;
use crate::timer::Timer;

/// A stream's window is the data that it may have in flight, and so the memory that a stalled reader costs each hop.
const MIN_STREAM_WINDOW: u32 = 512 << 10;
/// On a link with a long round trip, the window grows until one stream can reach this rate.
const TARGET_BYTES_PER_SECOND: f64 = 40e6;
/// The maximum that HTTP/2 allows. No [`Limits`] permit enough streams to fill it.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
const MAX_FRAME_SIZE: u32 = 128 << 10;
/// The TLS send buffer holds a whole frame, so that writing a frame takes one system call.
pub(in crate::tunnel) const TLS_BUFFER_SIZE: usize = MAX_FRAME_SIZE as usize + 1024;
/// How much one stream may queue for the connection. Queued data delays the other streams.
const SEND_BUFFER_SIZE: usize = 128 << 10;
const MAX_HEADER_LIST_SIZE: u32 = 8 << 10;
/// If a new stream has had no answer for this long, the connection is probed.
const SLOW_ANSWER: Duration = Duration::from_secs(1);
/// The response header that says why a stream was rejected.
const REASON_HEADER: &str = "holdfast-reason";

/// The limits of one kind of connection.
#[derive(Clone, Copy)]
pub struct Limits {
    max_streams: u32,
    max_stream_window: u32,
    ping_interval: Timer,
}

impl Limits {
    /// Between a replica and an agent.
    pub const AGENT: Self =
        Self { max_streams: 500, max_stream_window: 4 << 20, ping_interval: keepalive::AGENT_INTERVAL };
    /// Between two replicas, or a gateway and a replica.
    pub const PEER: Self =
        Self { max_streams: 4000, max_stream_window: MIN_STREAM_WINDOW, ping_interval: keepalive::PEER_INTERVAL };
}

/// The window size of a connection's streams, which follows the bandwidth-delay product.
struct StreamWindow {
    limits: Limits,
    /// Only the shortest round trip counts, because longer ones include time spent in queues.
    min_round_trip: Duration,
    size: u32,
}

impl StreamWindow {
    fn new(limits: Limits) -> Self {
        Self { limits, min_round_trip: Duration::MAX, size: MIN_STREAM_WINDOW }
    }

    /// Takes a new measurement, and calls `resize` if the window should change. After a failure, the next one retries.
    fn adapt(&mut self, round_trip: Duration, resize: impl FnOnce(u32) -> Result<(), h2::Error>) {
        self.min_round_trip = self.min_round_trip.min(round_trip);
        let needed = (self.min_round_trip.as_secs_f64() * TARGET_BYTES_PER_SECOND) as u32;
        let size = needed.clamp(MIN_STREAM_WINDOW, self.limits.max_stream_window).next_power_of_two();

        if size != self.size && resize(size).is_ok() {
            self.size = size;
        }
    }
}

/// A stream was rejected for the given reason. The connection has not failed, so an immediate retry will not help.
#[derive(Debug, thiserror::Error)]
#[error("{0:.300}")]
pub struct StreamRejected(pub String);

/// A handle that opens streams on one connection. Its clones share the connection's stream limit.
#[derive(Clone)]
pub struct Opener {
    requests: SendRequest<Bytes>,
    max_streams: u32,
    /// Each open stream holds one permit.
    stream_permits: Arc<Semaphore>,
    last_round_trip: Arc<Mutex<Option<Duration>>>,
    pub keepalive: Arc<Keepalive>,
}

impl Opener {
    /// Opens a stream, and waits for the other side to accept it.
    ///
    /// The error is a [`StreamRejected`] if the other side rejects it or the connection is at its stream limit.
    pub async fn open(&self, path: &str) -> anyhow::Result<Stream> {
        let Ok(permit) = self.stream_permits.clone().try_acquire_owned() else {
            let reason = format!("the limit of {} streams on one connection is reached", self.max_streams);
            return Err(StreamRejected(reason).into());
        };

        let request = Request::post(format!("https://holdfast{path}")).body(())?;
        let (mut response, send) = self.requests.clone().ready().await?.send_request(request, false)?;
        let response = match timeout(SLOW_ANSWER, &mut response).await {
            Ok(response) => response?,
            Err(_) => {
                self.keepalive.probe();
                response.await?
            }
        };
        if response.status() != StatusCode::OK {
            let reason = response.headers().get(REASON_HEADER).and_then(|reason| reason.to_str().ok());
            let reason = reason.unwrap_or("the stream was rejected");
            return Err(match response.status() {
                StatusCode::SERVICE_UNAVAILABLE => anyhow!("{reason:.300}"),
                _ => StreamRejected(reason.into()).into(),
            });
        }

        Ok(Stream::new(send, response.into_body(), Some(permit)))
    }

    /// Waits for all open streams to end. No new stream can be opened while it waits.
    pub async fn drain(&self) {
        let _ = self.stream_permits.acquire_many(self.max_streams).await;
    }

    /// The round-trip time of the last ping, once one has been answered.
    pub fn round_trip(&self) -> Option<Duration> {
        *self.last_round_trip.lock()
    }
}

/// Starts the side that opens streams.
///
/// The returned future drives the connection, so the caller must keep polling it. It resolves to the reason that the
/// connection ended.
pub async fn open<IO>(io: IO, limits: Limits) -> anyhow::Result<(Opener, impl Future<Output = anyhow::Error>)>
where
    IO: AsyncRead + AsyncWrite + Unpin,
{
    let keepalive = Keepalive::new(limits.ping_interval.get());
    let (requests, mut connection) = client_builder().handshake(Monitored { io, keepalive: keepalive.clone() }).await?;
    let pings = connection.ping_pong().context("the ping handle is already in use")?;

    let last_round_trip = Arc::new(Mutex::new(None));
    let opener = Opener {
        requests,
        max_streams: limits.max_streams,
        stream_permits: Arc::new(Semaphore::new(limits.max_streams as usize)),
        last_round_trip: last_round_trip.clone(),
        keepalive: keepalive.clone(),
    };

    let drive = async move {
        let mut read_timeout = pin!(keepalive.until_silent());
        let mut round_trips = pin!(keepalive.round_trips(pings, Side::Opening).fuse());
        let mut window = StreamWindow::new(limits);
        loop {
            tokio::select! {
                biased;
                result = &mut connection => return match result {
                    Ok(()) => anyhow!("the connection was closed"),
                    Err(error) => error.into(),
                },
                error = &mut read_timeout => return error,
                Some(round_trip) = round_trips.next() => {
                    *last_round_trip.lock() = Some(round_trip);
                    window.adapt(round_trip, |size| connection.set_initial_window_size(size));
                }
            }
        }
    };
    // Without the box, each caller's future would reserve space for this large one twice.
    Ok((opener, Box::pin(drive)))
}

fn client_builder() -> h2::client::Builder {
    let mut builder = h2::client::Builder::new();
    builder
        .initial_window_size(MIN_STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_SIZE)
        .max_send_buffer_size(SEND_BUFFER_SIZE)
        .max_header_list_size(MAX_HEADER_LIST_SIZE)
        // Clients abort streams all the time. By default h2 treats that as an attack, and closes the connection.
        .max_local_error_reset_streams(None)
        .enable_push(false);
    builder
}

/// A request for a stream, which has been neither accepted nor rejected yet.
pub struct Incoming {
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
    /// That of the stream's connection.
    pub keepalive: Arc<Keepalive>,
}

impl Incoming {
    /// What the stream is for. See [`super::wire::path`].
    pub fn path(&self) -> &str {
        self.request.uri().path()
    }

    /// Accepts the stream.
    pub fn accept(mut self) -> anyhow::Result<Stream> {
        let send = self.respond.send_response(Response::new(()), false)?;
        Ok(Stream::new(send, self.request.into_body(), None))
    }

    /// Returns if the other side cancels the request.
    pub async fn cancelled(&mut self) {
        let _ = std::future::poll_fn(|cx| self.respond.poll_reset(cx)).await;
    }

    /// Rejects the stream. The other side gets a [`StreamRejected`] with this reason.
    pub fn reject(self, reason: &str) -> anyhow::Result<()> {
        self.send_error(StatusCode::BAD_GATEWAY, reason)
    }

    /// Reports that the stream could not be forwarded. The other side treats that like a failure of its own connection.
    pub fn fail(self, reason: &str) -> anyhow::Result<()> {
        self.send_error(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    fn send_error(mut self, status: StatusCode, reason: &str) -> anyhow::Result<()> {
        let reason = HeaderValue::from_str(&sanitize_header_text(reason))?;
        let response = Response::builder().status(status).header(REASON_HEADER, reason).body(())?;
        self.respond.send_response(response, true)?;
        Ok(())
    }
}

/// Runs the side that serves streams, with one task of `handle` for each stream.
///
/// Returns the reason that the connection ended. Tasks that are still running then are aborted.
pub async fn serve<IO, F>(io: IO, limits: Limits, handle: impl Fn(Incoming) -> F) -> anyhow::Error
where
    IO: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let keepalive = Keepalive::new(limits.ping_interval.get());
    let io = Monitored { io, keepalive: keepalive.clone() };
    let serve_streams = async {
        let mut connection = server_builder(limits).handshake(io).await?;
        let pings = connection.ping_pong().context("the ping handle is already in use")?;
        let mut round_trips = pin!(keepalive.round_trips(pings, Side::Serving).fuse());
        let mut handlers = JoinSet::new();
        let mut window = StreamWindow::new(limits);

        loop {
            tokio::select! {
                accepted = connection.accept() => {
                    let (request, respond) = accepted.context("the connection was closed")??;
                    handlers.spawn(handle(Incoming { request, respond, keepalive: keepalive.clone() }));
                }
                Some(round_trip) = round_trips.next() => {
                    window.adapt(round_trip, |size| connection.set_initial_window_size(size));
                }
                Some(finished) = handlers.join_next() => {
                    if let Ok(Err(error)) = finished {
                        debug!(error = format!("{error:#}"), "a stream ended");
                    }
                }
            }
        }
    };

    tokio::select! {
        biased;
        result = serve_streams => {
            let Err(error): anyhow::Result<Infallible> = result;
            error
        }
        error = keepalive.until_silent() => error,
    }
}

fn server_builder(limits: Limits) -> h2::server::Builder {
    let mut builder = h2::server::Builder::new();
    builder
        .initial_window_size(MIN_STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_SIZE)
        .max_send_buffer_size(SEND_BUFFER_SIZE)
        .max_concurrent_streams(limits.max_streams)
        .max_header_list_size(MAX_HEADER_LIST_SIZE)
        // As in the client, frequent resets are normal.
        .max_local_error_reset_streams(None)
        .max_pending_accept_reset_streams(4 * limits.max_streams as usize);
    builder
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stream_windows_together_cannot_fill_the_connection_window() {
        for limits in [Limits::AGENT, Limits::PEER] {
            let total = u64::from(limits.max_streams + 1) * u64::from(limits.max_stream_window);
            assert!(total < CONNECTION_WINDOW.into());
        }
    }

    #[test]
    fn window_follows_the_shortest_round_trip() {
        let mut window = StreamWindow::new(Limits::AGENT);
        let sizes_in_kib = [600, 40, 900, 1].map(|millis| {
            window.adapt(Duration::from_millis(millis), |_| Ok(()));
            window.size >> 10
        });
        assert_eq!(sizes_in_kib, [4096, 2048, 2048, 512]);
    }
}
