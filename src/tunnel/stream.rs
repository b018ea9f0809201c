//! One HTTP/2 stream as a two-way byte stream, with its flow control, half-close and reset.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;

use super::relay::{End, Sink, Source};

/// Other streams wait while a frame is sent, so on a link that takes this long over a chunk the frames are small.
const SLOW: Duration = Duration::from_millis(20);
const SLOW_FRAME: usize = 16 << 10;

pub struct Stream {
    send: Sender,
    receive: Receiver,
    _slot: Option<OwnedSemaphorePermit>,
}

struct Sender {
    stream: SendStream<Bytes>,
    /// The last chunk had to wait long.
    is_slow: bool,
}

struct Receiver {
    stream: RecvStream,
    unread: Bytes,
}

impl Stream {
    pub(super) fn new(send: SendStream<Bytes>, receive: RecvStream, slot: Option<OwnedSemaphorePermit>) -> Self {
        Self {
            send: Sender { stream: send, is_slow: false },
            receive: Receiver { stream: receive, unread: Bytes::new() },
            _slot: slot,
        }
    }
}

fn broken(error: h2::Error) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, error)
}

impl Receiver {
    /// At most `limit` bytes; none at the end.
    fn poll_take(&mut self, cx: &mut Context, limit: usize) -> Poll<io::Result<Bytes>> {
        while self.unread.is_empty() {
            match ready!(self.stream.poll_data(cx)) {
                // The other end has said all that it had to, and wants to hear no more.
                Some(Err(error)) if error.is_reset() && error.reason() == Some(Reason::NO_ERROR) => break,
                Some(data) => self.unread = data.map_err(broken)?,
                None => break,
            }
        }
        let taken = self.unread.split_to(self.unread.len().min(limit));
        // Only what was read is granted again, so a reader that stops holds back its own sender and no other.
        let _ = self.stream.flow_control().release_capacity(taken.len());
        Poll::Ready(Ok(taken))
    }
}

impl Sender {
    /// How many of `wanted` bytes may be sent; at least one.
    fn poll_room(&mut self, cx: &mut Context, wanted: usize) -> Poll<io::Result<usize>> {
        self.stream.reserve_capacity(wanted);
        while self.stream.capacity() == 0 {
            ready!(self.stream.poll_capacity(cx)).ok_or(io::ErrorKind::BrokenPipe)?.map_err(broken)?;
        }
        Poll::Ready(Ok(self.stream.capacity().min(wanted)))
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.receive.poll_take(cx, buffer.remaining()).map_ok(|data| buffer.put_slice(&data))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        if data.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let length = ready!(self.send.poll_room(cx, data.len()))?;
        self.send.stream.send_data(Bytes::copy_from_slice(&data[..length]), false).map_err(broken)?;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.send.stream.send_data(Bytes::new(), true).map_err(broken))
    }
}

impl End for Stream {
    fn halves(&mut self) -> (impl Source, impl Sink) {
        (&mut self.receive, &mut self.send)
    }

    fn abort(&mut self) {
        self.send.stream.send_reset(Reason::CANCEL);
    }
}

impl Source for &mut Receiver {
    async fn next(&mut self) -> io::Result<Bytes> {
        poll_fn(|cx| self.poll_take(cx, usize::MAX)).await
    }
}

impl Sink for &mut Sender {
    async fn send(&mut self, mut data: Bytes) -> io::Result<()> {
        let (started, frame) = (Instant::now(), if self.is_slow { SLOW_FRAME } else { usize::MAX });
        while !data.is_empty() {
            let length = poll_fn(|cx| self.poll_room(cx, data.len())).await?;
            self.stream.send_data(data.split_to(length.min(frame)), false).map_err(broken)?;
        }
        self.is_slow = started.elapsed() > SLOW;
        Ok(())
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.stream.send_data(Bytes::new(), true).map_err(broken)
    }

    async fn gone(&mut self) {
        let _ = poll_fn(|cx| self.stream.poll_reset(cx)).await;
    }
}
