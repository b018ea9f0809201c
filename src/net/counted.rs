//! Counts the bytes of the connections that cross an edge node's link.
//!
//! The counts include TLS, but not the headers of TCP and IP, which a process cannot see.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use prometheus::{IntCounter, IntCounterVec, opts};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::{Socket, Transport};

/// What one process has sent and received over the node's link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Traffic {
    /// Bytes sent, with TLS but without the headers of TCP and IP.
    pub sent_bytes: u64,
    /// Bytes received, counted in the same way.
    pub received_bytes: u64,
    /// For how long the process had been counting.
    pub seconds: u64,
}

impl Traffic {
    pub fn total_bytes(&self) -> u64 {
        self.sent_bytes.saturating_add(self.received_bytes)
    }
}

/// The counts of one process. Its clones share them.
#[derive(Clone)]
pub struct TrafficCounter {
    pub metric: IntCounterVec,
    sent: IntCounter,
    received: IntCounter,
    started: Instant,
}

impl TrafficCounter {
    /// The caller registers the metric.
    pub fn new(metric_name: &str) -> Self {
        let help = "Bytes on the node's link to the cloud, without the headers of TCP and IP.";
        let metric = IntCounterVec::new(opts!(metric_name, help), &["direction"]).expect("valid metric");
        let [sent, received] = ["sent", "received"].map(|direction| metric.with_label_values(&[direction]));
        Self { metric, sent, received, started: Instant::now() }
    }

    pub fn traffic(&self) -> Traffic {
        let seconds = self.started.elapsed().as_secs();
        Traffic { sent_bytes: self.sent.get(), received_bytes: self.received.get(), seconds }
    }

    /// Counts a new connection. This also turns TCP's keepalive off, so the caller must send pings of its own.
    pub fn count(&self, mut socket: Socket) -> Socket {
        if let Some(tcp) = socket.io.tcp() {
            let _ = socket2::SockRef::from(tcp).set_keepalive(false);
        }
        socket.io = Box::new(Counted { io: socket.io, counter: self.clone() });
        socket
    }
}

struct Counted {
    io: Box<dyn Transport>,
    counter: TrafficCounter,
}

impl Transport for Counted {
    fn tcp(&self) -> Option<&TcpStream> {
        self.io.tcp()
    }
}

impl AsyncRead for Counted {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        self.counter.received.inc_by((buffer.filled().len() - before) as u64);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, data))?;
        self.counter.sent.inc_by(written as u64);
        Poll::Ready(Ok(written))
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
