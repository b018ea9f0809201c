//! The TCP connection under a link's TLS.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::Transport;

const READ_AHEAD: usize = 256 << 10;

/// rustls asks for 4 KiB at a time. This reads ahead while data pours in, and holds no buffer on a quiet link.
pub struct Line<IO> {
    io: IO,
    ahead: Option<BytesMut>,
}

impl<IO: Transport> Line<IO> {
    pub fn new(io: IO) -> Self {
        // glibc keeps twice the largest block that it has seen freed, and else returns a stream's buffers at every chunk.
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| drop(std::hint::black_box(Vec::<u8>::with_capacity(1 << 20))));

        if let Some(tcp) = io.tcp() {
            let _ = tcp.set_nodelay(true);
            // Keeps unsent data out of the kernel, where a bulk stream's would stand in front of every other stream's.
            #[cfg(target_os = "linux")]
            let _ = socket2::SockRef::from(tcp).set_tcp_notsent_lowat(64 << 10);
        }
        Self { io, ahead: None }
    }
}

impl<IO: AsyncRead + Unpin> AsyncRead for Line<IO> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, wanted: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { io, ahead } = self.get_mut();
        let Some(buffer) = ahead else {
            let room = wanted.remaining();
            ready!(Pin::new(io).poll_read(cx, wanted))?;
            *ahead = (room >= 1024 && wanted.remaining() == 0).then(BytesMut::new);
            return Poll::Ready(Ok(()));
        };
        let mut is_trickle = false;
        if buffer.is_empty() {
            buffer.reserve(READ_AHEAD);
            is_trickle = ready!(tokio_util::io::poll_read_buf(Pin::new(io), cx, buffer))? <= 64;
        }
        let length = buffer.len().min(wanted.remaining());
        wanted.put_slice(&buffer[..length]);
        buffer.advance(length);
        // A quiet link still has its pings.
        if is_trickle && buffer.is_empty() {
            *ahead = None;
        }
        Poll::Ready(Ok(()))
    }
}

impl<IO: AsyncWrite + Unpin> AsyncWrite for Line<IO> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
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
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn every_byte_arrives_in_order_and_a_ping_frees_the_buffer() {
        let (mut far, near) = tokio::io::duplex(1 << 20);
        let (mut line, mut random) = (Line { io: near, ahead: None }, fastrand::Rng::with_seed(3));
        for length in [10, 4096, 1, 700_000, 5000, 40, 9000] {
            let (mut sent, mut heard) = (vec![0; length], vec![0; length]);
            random.fill(&mut sent);
            far.write_all(&sent).await.unwrap();
            for part in heard.chunks_mut(4096) {
                line.read_exact(part).await.unwrap();
            }
            assert!(heard == sent);
            assert_eq!(line.ahead.is_some(), length >= 4096, "{length}");
        }
        drop(far);
        assert_eq!(line.read(&mut [0; 9]).await.unwrap(), 0);
    }
}
