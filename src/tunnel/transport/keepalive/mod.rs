//! Detects a connection that has died without being closed, and measures the round-trip time.
//!
//! Both sides send HTTP/2 pings ([`round_trips`]), so a working connection always receives something. Each side closes
//! the connection when it has read nothing for [`READ_TIMEOUT`] ([`monitor`]).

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

use crate::timer::{Timer, TimerName};

/// Well below the time after which common load balancers drop an idle connection.
const PING_INTERVAL: Timer = Timer::from_secs(TimerName::KeepaliveInterval, 4);
/// Long enough for two of the peer's pings. Any received byte resets it, because on a slow, saturated link the answer
/// to a ping can take longer than this.
///
/// A link that fails in only one direction still delivers one more ping, so a failure can go unnoticed for this long
/// plus [`PING_INTERVAL`].
const READ_TIMEOUT: Timer = Timer::from_secs(TimerName::KeepaliveTimeout, 10);

/// A connection that records the time of its last read. It also flushes before each write.
pub struct Monitored<IO> {
    io: IO,
    last_read: Arc<Mutex<Instant>>,
}

/// Wraps a connection. The returned future resolves to an error once nothing has been read for [`READ_TIMEOUT`].
pub fn monitor<IO>(io: IO) -> (Monitored<IO>, impl Future<Output = anyhow::Error>) {
    let last_read = Arc::new(Mutex::new(Instant::now()));
    let monitored = Monitored { io, last_read: last_read.clone() };

    let read_timeout = async move {
        loop {
            let deadline = *last_read.lock() + READ_TIMEOUT.get();
            if deadline <= Instant::now() {
                return anyhow::anyhow!("the other end has been silent for {:?}", READ_TIMEOUT.get());
            }
            sleep_until(deadline).await;
        }
    };
    (monitored, read_timeout)
}

/// Pings immediately and then at intervals, until the connection ends. Yields the round-trip time of each ping.
pub fn round_trips(pings: PingPong) -> impl Stream<Item = Duration> {
    stream::unfold((pings, Duration::ZERO), |(mut pings, delay)| async move {
        sleep(delay).await;
        let sent_at = Instant::now();
        pings.ping(Ping::opaque()).await.ok()?;

        let next_state = (pings, PING_INTERVAL.get());
        Some((sent_at.elapsed(), next_state))
    })
}

impl<IO: AsyncRead + Unpin> AsyncRead for Monitored<IO> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.io).poll_read(cx, buffer));
        *self.last_read.lock() = Instant::now();
        Poll::Ready(read)
    }
}

impl<IO: AsyncWrite + Unpin> AsyncWrite for Monitored<IO> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.as_mut().poll_write_vectored(cx, &[io::IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        // Flush first, because frames that pile up in the TLS buffer would delay those of every other stream.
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
