//! A connection outside the tunnel, as one end of a relay.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, ToSocketAddrs, UnixStream};
use tokio::time::timeout;

use super::relay::{End, Sink, Source};

/// Most streams carry little, so a buffer starts small and grows only while reads fill it.
const FIRST_READ: usize = 4 << 10;
const LARGEST_READ: usize = 128 << 10;
/// Finds a direct connection's dead peer, as kube-apiserver would have by itself.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {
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
        Some(self.get_ref().0)
    }
}

impl Transport for Box<dyn Transport> {
    fn tcp(&self) -> Option<&TcpStream> {
        (**self).tcp()
    }
}

pub struct Socket {
    pub(super) io: Box<dyn Transport>,
    /// Read, and not yet passed on.
    pub(super) unread: BytesMut,
}

impl Socket {
    pub fn new(io: impl Transport + 'static) -> Self {
        if let Some(tcp) = io.tcp() {
            let _ = tcp.set_nodelay(true);
            let _ = SockRef::from(tcp)
                .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE).with_interval(KEEP_ALIVE));
        }
        Self { io: Box::new(io), unread: BytesMut::new() }
    }
}

pub async fn connect_tcp(address: impl ToSocketAddrs, patience: Duration) -> io::Result<TcpStream> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {patience:?}"));
    timeout(patience, TcpStream::connect(address)).await.map_err(late)?
}

impl End for Socket {
    fn halves(&mut self) -> (impl Source, impl Sink) {
        let (reader, writer) = tokio::io::split(&mut self.io);
        (Reader { io: reader, buffer: &mut self.unread, size: FIRST_READ }, writer)
    }

    fn abort(&mut self) {
        let _ = self.io.tcp().map(TcpStream::set_zero_linger);
    }
}

struct Reader<'a, IO> {
    io: ReadHalf<IO>,
    buffer: &'a mut BytesMut,
    size: usize,
}

impl<IO: AsyncRead + Send> Source for Reader<'_, IO> {
    async fn next(&mut self) -> io::Result<Bytes> {
        if self.buffer.is_empty() {
            if self.buffer.capacity() < self.size / 2 {
                self.buffer.reserve(self.size);
            }
            let room = self.buffer.capacity();
            if self.io.read_buf(self.buffer).await? == room {
                self.size = (self.size * 2).min(LARGEST_READ);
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

    async fn gone(&mut self) {
        std::future::pending().await
    }
}
