//! HTTP/2 over a connection that has been greeted. One end opens streams and the other serves them.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use h2::client::SendRequest;
use h2::server::SendResponse;
use h2::{Ping, PingPong, RecvStream};
use http::{HeaderValue, Request, Response, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Stream;

/// Well below the time after which common load balancers drop a quiet connection.
const PING_INTERVAL: Duration = Duration::from_secs(5);
/// With the interval, a silently dead link is noticed within 15 s.
const PONG_TIMEOUT: Duration = Duration::from_secs(9);
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_STREAMS: u32 = 1000;
/// More than all streams together can hold, so stalled ones never starve another.
const CONNECTION_WINDOW: u32 = (MAX_STREAMS + 1) * STREAM_WINDOW;
const MAX_HEADERS: u32 = 8 << 10;
const REASON: &str = "holdfast-reason";

#[derive(Clone)]
pub struct Opener(SendRequest<Bytes>);

impl Opener {
    pub async fn open(&self, path: &str) -> anyhow::Result<Stream> {
        let request = Request::post(format!("https://holdfast{path}")).body(())?;
        let (response, send) = self.0.clone().ready().await?.send_request(request, false)?;
        let response = response.await?;
        if response.status() != StatusCode::OK {
            let reason = response.headers().get(REASON).and_then(|reason| reason.to_str().ok());
            bail!("{:.300}", reason.unwrap_or("the stream was refused"));
        }
        Ok(Stream::new(send, response.into_body()))
    }
}

/// The opening end. The future carries the connection, and tells why it ended.
pub async fn open<IO>(io: IO) -> anyhow::Result<(Opener, impl Future<Output = anyhow::Error>)>
where
    IO: AsyncRead + AsyncWrite + Unpin,
{
    let (requests, mut connection) = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADERS)
        .enable_push(false)
        .handshake(io)
        .await?;
    let pings = connection.ping_pong().context("pings are taken")?;
    let carry = async move {
        tokio::select! {
            result = connection => result.map_or_else(Into::into, |()| anyhow!("the connection was closed")),
            error = keep_alive(pings) => error,
        }
    };
    Ok((Opener(requests), carry))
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
        Ok(Stream::new(self.respond.send_response(Response::new(()), false)?, self.request.into_body()))
    }

    pub fn refuse(mut self, reason: &str) -> anyhow::Result<()> {
        let reason = HeaderValue::from_str(&reason.replace(|c: char| !c.is_ascii() || c.is_ascii_control(), " "))?;
        let response = Response::builder().status(StatusCode::BAD_GATEWAY).header(REASON, reason).body(())?;
        self.respond.send_response(response, true)?;
        Ok(())
    }
}

/// The serving end. It tells why the connection ended, and its streams' tasks end with it.
pub async fn serve<IO, F>(io: IO, handle: impl Fn(Incoming) -> F) -> anyhow::Error
where
    IO: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let serving = async {
        let handshake = h2::server::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEADERS)
            .handshake(io);
        let mut connection = timeout(PONG_TIMEOUT, handshake).await.context("the other end did not start")??;
        let mut silence = std::pin::pin!(keep_alive(connection.ping_pong().context("pings are taken")?));
        let mut streams = JoinSet::new();
        loop {
            tokio::select! {
                error = &mut silence => return Err::<std::convert::Infallible, _>(error),
                accepted = connection.accept() => {
                    let (request, respond) = accepted.context("the connection was closed")??;
                    streams.spawn(handle(Incoming { request, respond }));
                }
                Some(ended) = streams.join_next() => {
                    if let Ok(Err(error)) = ended {
                        tracing::debug!(error = format!("{error:#}"), "a stream ended");
                    }
                }
            }
        }
    };
    let Err(error) = serving.await;
    error
}

async fn keep_alive(mut pings: PingPong) -> anyhow::Error {
    loop {
        sleep(PING_INTERVAL).await;
        match timeout(PONG_TIMEOUT, pings.ping(Ping::opaque())).await {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => return error.into(),
            Err(_) => return anyhow!("the other end has been silent for {PONG_TIMEOUT:?}"),
        }
    }
}
