//! One type for every connection outside the tunnel, whether it is TCP, TLS or a Unix socket.
//!
//! A [`Socket`] can be an endpoint of a relay. It keeps any bytes that were read past the end of a `CONNECT` exchange,
//! and the relay sends those first.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, UnixStream};

use super::relay::{Endpoint, Sink, Source};

/// Most streams carry little data, so the read buffer starts small and doubles only while reads fill it.
const INITIAL_READ_SIZE: usize = 4 << 10;
const MAX_READ_SIZE: usize = 128 << 10;
/// TCP keepalive detects a dead peer on a direct connection, as kube-apiserver would if it had dialled the peer itself.
const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);

/// A byte stream that may run over TCP.
pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {
    /// The underlying TCP socket, if there is one, for setting its options.
    fn tcp(&self) -> Option<&TcpStream>;
}

impl Transport for TcpStream {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl Transport for UnixStream {
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

impl Transport for tokio_rustls::TlsStream<TcpStream> {
    fn tcp(&self) -> Option<&TcpStream> {
        let (tcp, _tls) = self.get_ref();
        Some(tcp)
    }
}

impl Transport for Box<dyn Transport> {
    fn tcp(&self) -> Option<&TcpStream> {
        (**self).tcp()
    }
}

/// A connection and its read buffer.
pub struct Socket {
    pub io: Box<dyn Transport>,
    /// Bytes that were read from `io` and have not been consumed yet.
    pub(super) buffer: BytesMut,
}

impl Socket {
    /// Wraps a connection. On TCP, this turns on `TCP_NODELAY` and keepalive.
    pub fn new(io: impl Transport + 'static) -> Self {
        if let Some(tcp) = io.tcp() {
            let keepalive = TcpKeepalive::new().with_time(TCP_KEEPALIVE_INTERVAL).with_interval(TCP_KEEPALIVE_INTERVAL);
            let _ = tcp.set_nodelay(true);
            let _ = SockRef::from(tcp).set_tcp_keepalive(&keepalive);
        }
        Self { io: Box::new(io), buffer: BytesMut::new() }
    }
}

impl Endpoint for Socket {
    fn split(&mut self) -> (impl Source, impl Sink) {
        let (reader, writer) = tokio::io::split(&mut self.io);
        (Reader { io: reader, buffer: &mut self.buffer, read_size: INITIAL_READ_SIZE }, writer)
    }

    fn abort(&mut self) {
        // With a linger time of zero, closing the socket sends RST instead of FIN.
        if let Some(tcp) = self.io.tcp() {
            let _ = tcp.set_zero_linger();
        }
    }
}

/// The reading half of a [`Socket`].
struct Reader<'a, IO> {
    io: ReadHalf<IO>,
    buffer: &'a mut BytesMut,
    read_size: usize,
}

impl<IO: AsyncRead + Send> Source for Reader<'_, IO> {
    async fn next(&mut self) -> io::Result<Bytes> {
        if self.buffer.is_empty() {
            if self.buffer.capacity() < self.read_size / 2 {
                self.buffer.reserve(self.read_size);
            }

            let capacity = self.buffer.capacity();
            let bytes_read = self.io.read_buf(self.buffer).await?;
            if bytes_read == capacity {
                self.read_size = (self.read_size * 2).min(MAX_READ_SIZE);
            }
        }
        Ok(self.buffer.split().freeze())
    }
}

impl<IO: AsyncWrite + Send> Sink for WriteHalf<IO> {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.write_all(&data).await?;
        self.flush().await
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.shutdown().await
    }

    async fn closed(&mut self) {
        // On a socket, only a write shows that the peer has stopped reading.
        std::future::pending().await
    }
}
