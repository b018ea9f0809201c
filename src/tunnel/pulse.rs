//! Tells a live link from a silently dead one, and measures its round trip.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::{Stream, stream};
use h2::{Ping, PingPong};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep, sleep_until};

/// Well below the time after which common load balancers drop a quiet connection.
const PING_INTERVAL: Duration = Duration::from_secs(4);
/// Two pings of the other end's. Any byte counts, since on a full, slow link a ping's answer can take longer.
/// A link that dies in one direction delivers one more ping, so the sum of the two is how long it can go unnoticed.
const SILENCE: Duration = Duration::from_secs(10);

/// A connection that notes when it last heard anything.
pub struct Listening<IO> {
    io: IO,
    heard: Arc<Mutex<Instant>>,
}

/// The future ends when the connection has been silent for too long.
pub fn listen<IO>(io: IO) -> (Listening<IO>, impl Future<Output = anyhow::Error>) {
    let heard = Arc::new(Mutex::new(Instant::now()));
    let listening = Listening { io, heard: heard.clone() };
    let silence = async move {
        loop {
            let deadline = *heard.lock() + SILENCE;
            if deadline <= Instant::now() {
                return anyhow::anyhow!("the other end has been silent for {SILENCE:?}");
            }
            sleep_until(deadline).await;
        }
    };
    (listening, silence)
}

/// Pings at once and then at intervals, until the connection ends.
pub fn round_trips(pings: PingPong) -> impl Stream<Item = Duration> {
    stream::unfold((pings, Duration::ZERO), |(mut pings, pause)| async move {
        sleep(pause).await;
        let sent = Instant::now();
        pings.ping(Ping::opaque()).await.ok()?;
        Some((sent.elapsed(), (pings, PING_INTERVAL)))
    })
}

impl<IO: AsyncRead + Unpin> AsyncRead for Listening<IO> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.io).poll_read(cx, buffer));
        *self.heard.lock() = Instant::now();
        Poll::Ready(read)
    }
}

impl<IO: AsyncWrite + Unpin> AsyncWrite for Listening<IO> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.as_mut().poll_write_vectored(cx, &[io::IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        // Frames that queue in TLS would stand in front of every other stream's.
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        Pin::new(&mut self.io).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
