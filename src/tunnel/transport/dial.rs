//! The client side of a tunnel connection, which agents, gateways and replicas use to reach a replica.
//!
//! Connecting takes two steps. [`direct`] or [`through`] opens a socket. [`greet`] then performs the TLS
//! handshake on it, sends the [`Hello`] and reads the server's [`Greeting`].

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::http2::TLS_BUFFER_SIZE;
use super::read_ahead::ReadAhead;
use super::wire::{self, Greeting, Hello};
use crate::keys;
use crate::net::proxy::Proxy;
use crate::net::{Address, Socket, Transport, connect_tcp};

/// The time for each IP address. It is short, so that the client soon tries again if packets were lost.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Long enough for a slow link and the server's TokenReview.
const GREETING_TIMEOUT: Duration = Duration::from_secs(15);

/// A tunnel connection that the server has accepted, ready for HTTP/2.
pub type Connection = TlsStream<ReadAhead<Box<dyn Transport>>>;
/// An ordinary TLS connection, which is not part of the tunnel.
pub type TlsConnection = TlsStream<Box<dyn Transport>>;

/// Opens a TCP connection without a proxy.
pub async fn direct(address: &Address) -> anyhow::Result<Socket> {
    let tcp = connect_tcp((address.host.as_str(), address.port), CONNECT_TIMEOUT).await?;
    Ok(Socket::new(tcp))
}

/// Connects through `proxy`, or directly if there is none.
pub async fn through(proxy: Option<Proxy>, address: &Address) -> anyhow::Result<Socket> {
    match proxy {
        Some(proxy) => proxy.connect(address).await,
        None => direct(address).await,
    }
}

/// Performs the tunnel's handshake. Returns the connection, and the name that the server authenticated the client as.
pub async fn greet(
    socket: Socket,
    address: &Address,
    tls: ClientConfig,
    hello: Hello,
) -> anyhow::Result<(Connection, String)> {
    match exchange_greetings(socket, address, tls, hello).await? {
        (io, Greeting::Welcome { name }) => Ok((io, name)),
        _ => bail!("the server's greeting is unexpected"),
    }
}

/// Asks for the server's time. Success also shows that the server's certificate is valid.
pub async fn probe(socket: Socket, address: &Address, tls: ClientConfig) -> anyhow::Result<jiff::Timestamp> {
    let hello = Hello { probe: true, ..Default::default() };
    match exchange_greetings(socket, address, tls, hello).await? {
        (_, Greeting::Time { now }) => Ok(now),
        _ => bail!("the server's greeting is unexpected"),
    }
}

/// Performs the TLS handshake, sends `hello` with this build's versions, and reads the answer. A rejection is an error.
async fn exchange_greetings(
    socket: Socket,
    address: &Address,
    tls: ClientConfig,
    hello: Hello,
) -> anyhow::Result<(Connection, Greeting)> {
    // A DNS name is used as it is, because proxies may route by SNI. An IP address may belong to a NAT device, and then
    // no server's certificate lists it.
    let host = if address.is_ip() { keys::SERVICE_DNS } else { &address.host };
    let server_name = ServerName::try_from(host.to_owned())?;
    let hello = Hello { protocol: wire::PROTOCOL, version: env!("CARGO_PKG_VERSION").into(), ..hello };

    let exchange = async {
        let mut io = tls_handshake(ReadAhead::new(socket.io), server_name, tls).await?;
        let (_, tls_state) = io.get_mut();
        tls_state.set_buffer_limit(Some(TLS_BUFFER_SIZE));

        wire::send(&mut io, &hello).await?;
        match wire::receive(&mut io, wire::MAX_MESSAGE_SIZE).await.context("no greeting")? {
            Greeting::Rejected { reason } => bail!("rejected by the server: {reason}"),
            greeting => Ok((io, greeting)),
        }
    };
    timeout(GREETING_TIMEOUT, exchange).await.context("no greeting in time")?
}

/// Performs only a TLS handshake, for a server that does not speak the tunnel's protocol.
pub async fn secure(socket: Socket, name: ServerName<'static>, tls: ClientConfig) -> anyhow::Result<TlsConnection> {
    tls_handshake(socket.io, name, tls).await
}

async fn tls_handshake<IO>(io: IO, name: ServerName<'static>, tls: ClientConfig) -> anyhow::Result<TlsStream<IO>>
where
    IO: AsyncRead + AsyncWrite + Unpin,
{
    let handshake = TlsConnector::from(Arc::new(tls)).connect(name, io).await;
    handshake.map_err(explain_expiry).context("TLS failed")
}

/// Servers renew their certificates, so the likelier cause of an expired one is a clock that is ahead.
///
/// rustls's own message has the current time in it, so a caller that logs each distinct error would log every attempt.
fn explain_expiry(error: io::Error) -> anyhow::Error {
    let Some(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) =
        error.get_ref().and_then(|cause| cause.downcast_ref())
    else {
        return error.into();
    };

    let expiry = jiff::Timestamp::from_second(not_after.as_secs() as i64).unwrap_or_default();
    anyhow!(
        "the server's certificate is valid until {expiry}, and this machine's clock is past that; \
         set the clock if it is ahead, or else renew the certificate"
    )
}
