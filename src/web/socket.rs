//! Observes a connection's reads and writes, to charge it for the buffers that they fill.
//!
//! actix-web and rustls do not say what they have buffered. But a read buffer grows no larger than the bytes that were
//! read for one request, and write buffers fill only while the socket takes no more. [`MeteredSocket`] sees both, below
//! TLS. actix-web also parses all pipelined requests that it has read, each into a hundred times its size, so
//! [`HttpStream`] counts them, above TLS.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::connection::{CLOSED, Charge, Connection};

/// What an idle connection holds.
const IDLE_BYTES: usize = 32 << 10;
/// A byte that was read can be in a buffer of twice its size, and in a copy of the body.
const COPIES_OF_A_READ: usize = 3;
/// actix-web stops reading when its buffers hold about a third of this.
const MAX_READ_BUFFER_BYTES: usize = 640 << 10;
/// What fills up behind a client that does not read. For a watch, that includes the buffer for kube-apiserver's events.
const STALLED_BYTES: usize = 640 << 10;
/// How long a client may take nothing of a response.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// kube-apiserver and Prometheus never send a request before they have the answer to the last.
const MAX_PIPELINED_REQUESTS: usize = 4;

/// What is known about the traffic of one connection.
pub(super) struct Meter {
    pub connection: Connection,
    /// The requests that have been read, and have not reached their handler.
    queued_requests: Cell<usize>,
    /// The bytes that have been read since a request reached its handler with no other behind it.
    bytes_read: Cell<usize>,
    is_stalled: Cell<bool>,
    /// Buffers keep their size, so this only rises.
    read_buffers: Charge,
    response: Charge,
}

impl Meter {
    pub fn new(connection: Connection) -> Rc<Self> {
        let (queued_requests, bytes_read, is_stalled) = Default::default();
        let (read_buffers, response) = (connection.new_charge(IDLE_BYTES), connection.new_charge(0));
        Rc::new(Self { connection, queued_requests, bytes_read, is_stalled, read_buffers, response })
    }

    /// Call this when a request reaches its handler.
    pub fn start_request(&self) {
        // The response would only join those that the client has not taken, so the request still counts as queued.
        if self.is_stalled.get() {
            return;
        }

        self.queued_requests.update(|count| count.saturating_sub(1));
        self.connection.start_request();
    }

    /// Call this with the size of each response that is sent as a whole, and with zero for any other.
    pub fn start_response(&self, bytes: usize) {
        if self.queued_requests.get() == 0 {
            self.bytes_read.set(0);
        }
        // It is copied into the write buffer, which is part of an idle connection up to a small size.
        self.response.set(if bytes > IDLE_BYTES / 8 { 2 * bytes } else { 0 });
    }

    fn count_read(&self, bytes: usize) {
        self.bytes_read.update(|total| total.saturating_add(bytes).min(MAX_READ_BUFFER_BYTES));
        let buffer_bytes = (self.bytes_read.get() * COPIES_OF_A_READ).min(MAX_READ_BUFFER_BYTES);
        self.read_buffers.raise_to(IDLE_BYTES + buffer_bytes);
    }
}

/// A socket that charges its connection for its traffic, and fails if its client stops reading.
pub(super) struct MeteredSocket {
    tcp: TcpStream,
    meter: Rc<Meter>,
    /// Set while the socket takes no more.
    stall: Option<(Pin<Box<Sleep>>, Charge)>,
}

impl MeteredSocket {
    pub fn new(tcp: TcpStream, meter: Rc<Meter>) -> Self {
        Self { tcp, meter, stall: None }
    }

    fn observe_write<T>(&mut self, context: &mut Context, written: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        self.meter.is_stalled.set(written.is_pending());
        if written.is_ready() {
            self.stall = None;
            return written;
        }

        let start_stall = || (Box::pin(sleep(STALL_TIMEOUT)), self.meter.connection.new_charge(STALLED_BYTES));
        let (timer, _) = self.stall.get_or_insert_with(start_stall);
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Err(closed_for("stalled")))
    }
}

impl AsyncRead for MeteredSocket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let length_before = buffer.filled().len();
        ready!(Pin::new(&mut self.tcp).poll_read(context, buffer))?;
        self.meter.count_read(buffer.filled().len() - length_before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredSocket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.tcp).poll_write(context, bytes);
        self.observe_write(context, written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}

/// The plain text of a connection. Reading fails if too many requests are pipelined.
pub(super) struct HttpStream {
    pub io: Either<Box<TlsStream<MeteredSocket>>, MeteredSocket>,
    pub meter: Rc<Meter>,
    request_lines: RequestLines,
}

impl HttpStream {
    pub fn new(io: Either<Box<TlsStream<MeteredSocket>>, MeteredSocket>, meter: Rc<Meter>) -> Self {
        Self { io, meter, request_lines: RequestLines::default() }
    }
}

impl AsyncRead for HttpStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let length_before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(context, buffer))?;

        let new_requests = self.request_lines.count(&buffer.filled()[length_before..]);
        self.meter.queued_requests.update(|count| count + new_requests);
        if self.meter.queued_requests.get() > MAX_PIPELINED_REQUESTS {
            return Poll::Ready(Err(closed_for("pipelining")));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HttpStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

fn closed_for(reason: &'static str) -> io::Error {
    CLOSED.with_label_values(&[reason]).inc();
    io::Error::other(reason)
}

/// Counts the lines that end in a space and an HTTP version, as the first line of a request does. No line of JSON can.
#[derive(Default)]
struct RequestLines {
    /// The last 16 bytes, with the latest as the lowest.
    recent: u128,
}

impl RequestLines {
    fn count(&mut self, mut bytes: &[u8]) -> usize {
        let mut count = 0;
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            self.remember(&bytes[..end]);
            let recent = std::mem::take(&mut self.recent).to_be_bytes();
            let line_end = recent.strip_suffix(b"\r").unwrap_or(&recent);
            count += usize::from(line_end.ends_with(b" HTTP/1.1") || line_end.ends_with(b" HTTP/1.0"));
            bytes = &bytes[end + 1..];
        }
        self.remember(bytes);
        count
    }

    fn remember(&mut self, bytes: &[u8]) {
        for byte in &bytes[bytes.len().saturating_sub(size_of::<u128>())..] {
            self.recent = self.recent << 8 | u128::from(*byte);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RequestLines;

    #[test]
    fn requests_are_counted_however_the_reads_split_them() {
        let requests =
            b"POST /a HTTP/1.1\r\nHost: a\r\n\r\n{\n\"a\": \" HTTP/1.1\"\n\n}GET / HTTP/1.0\n\nGET / HTTP/1.1";
        for read_size in 1..=requests.len() {
            let mut lines = RequestLines::default();
            assert_eq!(requests.chunks(read_size).map(|read| lines.count(read)).sum::<usize>(), 2, "{read_size}");
        }
    }
}
