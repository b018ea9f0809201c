//! Detects a connection that has died without being closed, and measures the round-trip time.
//!
//! Each side pings once it has read nothing for its interval, and closes the connection if the silence goes on. The side
//! that serves streams waits a little longer, so on a working connection it only answers. The two sides therefore need
//! not agree on the interval: the shorter one applies.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::{Stream, stream};
use h2::{Ping, PingPong};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::timer::{Timer, TimerName};

/// Each ping and its answer cost about 230 bytes on the node's link.
pub const AGENT_INTERVAL: Timer = Timer::from_secs(TimerName::KeepaliveInterval, 9);
pub const PEER_INTERVAL: Timer = Timer::from_secs(TimerName::KeepaliveInterval, 4);
/// How long the silence may go on after the interval. Any received byte ends it, because on a slow, saturated link the
/// answer to a ping can take longer than this.
const ANSWER_TIMEOUT: Timer = Timer::from_secs(TimerName::KeepaliveTimeout, 5);
/// How much later the side that serves streams pings.
const SECOND_PING_DELAY: Duration = Duration::from_secs(1);
/// How long the silence may go on after [`Keepalive::probe`].
const PROBE_TIMEOUT: Duration = Duration::from_secs(9);

#[derive(Clone, Copy)]
pub enum Side {
    Opening,
    Serving,
}

/// The timing of one connection's pings.
pub struct Keepalive {
    state: Mutex<State>,
    /// Notified when a ping or the timeout may have become due earlier.
    rescheduled: Notify,
}

struct State {
    default_interval: Duration,
    interval: Duration,
    last_read: Instant,
    last_write: Instant,
    /// When a probe was first requested since the last read.
    probed_at: Option<Instant>,
}

impl State {
    fn next_ping(&self, side: Side) -> Instant {
        let delay = match side {
            Side::Opening => Duration::ZERO,
            Side::Serving => SECOND_PING_DELAY,
        };
        // A side that only receives data must ping too. The other side's own ping would wait behind that data.
        self.probed_at.unwrap_or(self.last_read.min(self.last_write) + self.interval + delay)
    }

    fn deadline(&self) -> Instant {
        let deadline = self.last_read + self.interval + ANSWER_TIMEOUT.get();
        self.probed_at.map_or(deadline, |probed_at| deadline.min(probed_at + PROBE_TIMEOUT))
    }
}

impl Keepalive {
    pub(super) fn new(interval: Duration) -> Arc<Self> {
        let now = Instant::now();
        let state = State { default_interval: interval, interval, last_read: now, last_write: now, probed_at: None };
        Arc::new(Self { state: Mutex::new(state), rescheduled: Notify::new() })
    }

    /// Lengthens the interval, or restores the default with `None`.
    pub fn set_interval(&self, interval: Option<Duration>) {
        let mut state = self.state.lock();
        let interval = interval.unwrap_or_default().max(state.default_interval);
        if interval < state.interval {
            // The silence so far was allowed.
            state.last_read = Instant::now();
        }
        state.interval = interval;
        self.rescheduled.notify_waiters();
    }

    /// Pings now, however long the interval is, because a caller is waiting.
    pub(super) fn probe(&self) {
        self.state.lock().probed_at.get_or_insert_with(Instant::now);
        self.rescheduled.notify_waiters();
    }

    /// Resolves to an error once the connection counts as dead.
    pub(super) async fn until_silent(&self) -> anyhow::Error {
        self.until(State::deadline).await;
        anyhow::anyhow!("the other end has been silent for {:.0?}", self.state.lock().last_read.elapsed())
    }

    /// Pings immediately and then whenever that is due, until the connection ends. Yields each round-trip time.
    pub(super) fn round_trips(&self, pings: PingPong, side: Side) -> impl Stream<Item = Duration> {
        stream::unfold((pings, true), move |(mut pings, is_first)| async move {
            if !is_first {
                self.until(|state| state.next_ping(side)).await;
            }
            let sent_at = Instant::now();
            pings.ping(Ping::opaque()).await.ok()?;
            Some((sent_at.elapsed(), (pings, false)))
        })
    }

    /// Waits for a time that reads and writes can postpone.
    async fn until(&self, time_of: impl Fn(&State) -> Instant) {
        loop {
            let rescheduled = self.rescheduled.notified();
            let time = time_of(&self.state.lock());
            if time <= Instant::now() {
                return;
            }
            let _ = timeout_at(time, rescheduled).await;
        }
    }
}

/// A connection that records the times of its last read and write. It also flushes before each write.
pub struct Monitored<IO> {
    pub io: IO,
    pub keepalive: Arc<Keepalive>,
}

impl<IO: AsyncRead + Unpin> AsyncRead for Monitored<IO> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.io).poll_read(cx, buffer));
        let mut state = self.keepalive.state.lock();
        (state.last_read, state.probed_at) = (Instant::now(), None);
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
        self.keepalive.state.lock().last_write = Instant::now();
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

#[cfg(test)]
mod tests;
