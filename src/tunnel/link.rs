//! HTTP/2 over a connection that has been greeted. One end opens streams and the other serves them.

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

use super::{Stream, pulse};

/// What one stream may have in flight, and so what a reader that stops can cost each hop.
const LEAST_WINDOW: u32 = 512 << 10;
/// A link with a long round trip gets the window that lets a stream carry this many bytes a second.
const STREAM_RATE: f64 = 40e6;
/// HTTP/2's largest. No kind of link has streams enough to fill it, so stalled ones never starve another.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
const MAX_FRAME: u32 = 128 << 10;
/// Takes a whole frame, which then costs one system call.
pub(super) const TLS_BUFFER: usize = MAX_FRAME as usize + 1024;
/// What a stream may queue ahead of the connection, where it would delay the others.
const SEND_BUFFER: usize = 128 << 10;
const MAX_HEADERS: u32 = 8 << 10;
const REASON: &str = "holdfast-reason";

#[derive(Clone, Copy)]
pub struct Limits {
    streams: u32,
    largest_window: u32,
}

impl Limits {
    pub const AGENT: Self = Self { streams: 500, largest_window: 4 << 20 };
    /// Between replicas, or a gateway and a replica.
    pub const PEER: Self = Self { streams: 4000, largest_window: LEAST_WINDOW };
}

/// A stream's window, which follows the shortest round trip so far: the longer ones only measure queues.
struct Window {
    limits: Limits,
    shortest: Duration,
    size: u32,
}

impl Window {
    fn new(limits: Limits) -> Self {
        Self { limits, shortest: Duration::MAX, size: LEAST_WINDOW }
    }

    fn adapt(&mut self, round_trip: Duration, set: impl FnOnce(u32) -> Result<(), h2::Error>) {
        self.shortest = self.shortest.min(round_trip);
        let needed = (self.shortest.as_secs_f64() * STREAM_RATE) as u32;
        let size = needed.clamp(LEAST_WINDOW, self.limits.largest_window).next_power_of_two();
        if size != self.size && set(size).is_ok() {
            self.size = size;
        }
    }
}

/// The other end is there, and will not serve the stream.
#[derive(Debug)]
pub struct Refused(pub String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.300}", self.0)
    }
}

impl std::error::Error for Refused {}

#[derive(Clone)]
pub struct Opener {
    requests: SendRequest<Bytes>,
    limit: u32,
    slots: Arc<Semaphore>,
    round_trip: Arc<Mutex<Option<Duration>>>,
}

impl Opener {
    pub async fn open(&self, path: &str) -> anyhow::Result<Stream> {
        let full = |_| Refused(format!("the limit of {} streams on one connection is reached", self.limit));
        let slot = self.slots.clone().try_acquire_owned().map_err(full)?;
        let request = Request::post(format!("https://holdfast{path}")).body(())?;
        let (response, send) = self.requests.clone().ready().await?.send_request(request, false)?;
        let response = response.await?;
        if response.status() != StatusCode::OK {
            let reason = response.headers().get(REASON).and_then(|reason| reason.to_str().ok());
            return Err(Refused(reason.unwrap_or("the stream was refused").into()).into());
        }
        Ok(Stream::new(send, response.into_body(), Some(slot)))
    }

    /// Opens no more streams, and returns when the last has ended.
    pub async fn run_dry(&self) {
        let _ = self.slots.acquire_many(self.limit).await;
    }

    pub fn round_trip(&self) -> Option<Duration> {
        *self.round_trip.lock()
    }
}

/// The opening end. The future carries the connection, and tells why it ended.
pub async fn open<IO>(io: IO, limits: Limits) -> anyhow::Result<(Opener, impl Future<Output = anyhow::Error>)>
where
    IO: AsyncRead + AsyncWrite + Unpin,
{
    let (io, silence) = pulse::listen(io);
    let (requests, mut connection) = h2::client::Builder::new()
        .initial_window_size(LEAST_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .max_send_buffer_size(SEND_BUFFER)
        .max_header_list_size(MAX_HEADERS)
        // Callers abort streams all the time, and h2 would take that for an attack and end the connection.
        .max_local_error_reset_streams(None)
        .enable_push(false)
        .handshake(io)
        .await?;
    let round_trips = pulse::round_trips(connection.ping_pong().context("pings are taken")?);
    let slots = Arc::new(Semaphore::new(limits.streams as usize));
    let opener = Opener { requests, limit: limits.streams, slots, round_trip: Arc::default() };
    let latest = opener.round_trip.clone();
    let carry = async move {
        let (mut silence, mut round_trips, mut window) = (pin!(silence), pin!(round_trips.fuse()), Window::new(limits));
        loop {
            tokio::select! {
                biased;
                result = &mut connection => return result.map_or_else(Into::into, |()| anyhow!("the connection was closed")),
                error = &mut silence => return error,
                Some(round_trip) = round_trips.next() => {
                    *latest.lock() = Some(round_trip);
                    window.adapt(round_trip, |size| connection.set_initial_window_size(size));
                }
            }
        }
    };
    // Or each caller would keep room for it twice.
    Ok((opener, Box::pin(carry)))
}

/// A stream that the other end asks for.
pub struct Incoming {
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
}

impl Incoming {
    pub fn path(&self) -> &str {
        self.request.uri().path()
    }

    pub fn accept(mut self) -> anyhow::Result<Stream> {
        Ok(Stream::new(self.respond.send_response(Response::new(()), false)?, self.request.into_body(), None))
    }

    /// Returns if the other end stops waiting for an answer.
    pub async fn abandoned(&mut self) {
        let _ = std::future::poll_fn(|cx| self.respond.poll_reset(cx)).await;
    }

    pub fn refuse(mut self, reason: &str) -> anyhow::Result<()> {
        let reason = HeaderValue::from_str(&super::connect::printable(reason))?;
        let response = Response::builder().status(StatusCode::BAD_GATEWAY).header(REASON, reason).body(())?;
        self.respond.send_response(response, true)?;
        Ok(())
    }
}

/// The serving end. It tells why the connection ended, and its streams' tasks end with it.
pub async fn serve<IO, F>(io: IO, limits: Limits, handle: impl Fn(Incoming) -> F) -> anyhow::Error
where
    IO: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let (io, silence) = pulse::listen(io);
    let serving = async {
        let mut connection = h2::server::Builder::new()
            .initial_window_size(LEAST_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .max_send_buffer_size(SEND_BUFFER)
            .max_concurrent_streams(limits.streams)
            .max_header_list_size(MAX_HEADERS)
            .max_local_error_reset_streams(None)
            .max_pending_accept_reset_streams(4 * limits.streams as usize)
            .handshake(io)
            .await?;
        let mut round_trips = pin!(pulse::round_trips(connection.ping_pong().context("pings are taken")?).fuse());
        let (mut streams, mut window) = (JoinSet::new(), Window::new(limits));
        loop {
            tokio::select! {
                accepted = connection.accept() => {
                    let (request, respond) = accepted.context("the connection was closed")??;
                    streams.spawn(handle(Incoming { request, respond }));
                }
                Some(round_trip) = round_trips.next() => window.adapt(round_trip, |size| connection.set_initial_window_size(size)),
                Some(ended) = streams.join_next() => {
                    if let Ok(Err(error)) = ended {
                        tracing::debug!(error = format!("{error:#}"), "a stream ended");
                    }
                }
            }
        }
    };
    tokio::select! {
        biased;
        result = serving => {
            let Err::<std::convert::Infallible, anyhow::Error>(error) = result;
            error
        }
        error = silence => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_at_their_largest_cannot_fill_the_connections_window() {
        for limits in [Limits::AGENT, Limits::PEER] {
            assert!(u64::from(limits.streams + 1) * u64::from(limits.largest_window) < CONNECTION_WINDOW.into());
        }
    }

    #[test]
    fn window_follows_the_shortest_round_trip() {
        let mut window = Window::new(Limits::AGENT);
        let sizes = [600, 40, 900, 1].map(|millis| {
            window.adapt(Duration::from_millis(millis), |_| Ok(()));
            window.size >> 10
        });
        assert_eq!(sizes, [4096, 2048, 2048, 512]);
    }
}
