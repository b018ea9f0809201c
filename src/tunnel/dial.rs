//! The dialling end of a connection: an agent's, a gateway's, or a replica's to another.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hyper_util::client::proxy::matcher::Matcher;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::line::Line;
use super::socket::{Transport, connect_tcp};
use super::wire::{self, Greeting, Hello};
use super::{Address, Socket};
use crate::keys;

/// Short, so that an address that drops packets soon gives way to the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Covers a slow link and the server's TokenReview.
const GREETING_TIMEOUT: Duration = Duration::from_secs(15);

pub type Connection = TlsStream<Line<Box<dyn Transport>>>;
/// A connection that is no link of the tunnel.
pub type Secured = TlsStream<Box<dyn Transport>>;

pub async fn direct(address: &Address) -> anyhow::Result<Socket> {
    Ok(Socket::new(connect_tcp((address.host.as_str(), address.port), CONNECT_TIMEOUT).await?))
}

/// Through the proxy in `HTTPS_PROXY`, unless there is none or `NO_PROXY` exempts the address.
pub async fn by_environment(address: &Address) -> anyhow::Result<Socket> {
    let Some(proxy) = Matcher::from_env().intercept(&format!("https://{address}").parse()?) else {
        return direct(address).await;
    };
    let uri = proxy.uri();
    ensure!(uri.scheme_str() == Some("http"), "HTTPS_PROXY must be an http:// URL; the tunnel brings its own TLS");
    let place =
        Address::parse(uri.authority().map_or("", |authority| authority.as_str()), 80).map_err(anyhow::Error::msg)?;
    let authorization = proxy.basic_auth().and_then(|value| value.to_str().ok());
    let asking = async { timeout(GREETING_TIMEOUT, direct(&place).await?.through_to(address, authorization)).await? };
    asking.await.with_context(|| format!("through the proxy {place}"))
}

/// The connection, and the name under which the server admitted the caller.
pub async fn greet(
    socket: Socket,
    address: &Address,
    tls: ClientConfig,
    hello: Hello,
) -> anyhow::Result<(Connection, String)> {
    match exchange(socket, address, tls, hello).await? {
        (io, Greeting::Welcome { name }) => Ok((io, name)),
        _ => bail!("the server's greeting is unexpected"),
    }
}

/// The server's time, which also shows that it has the right certificate.
pub async fn probe(socket: Socket, address: &Address, tls: ClientConfig) -> anyhow::Result<jiff::Timestamp> {
    match exchange(socket, address, tls, Hello { probe: true, ..Default::default() }).await? {
        (_, Greeting::Time { now }) => Ok(now),
        _ => bail!("the server's greeting is unexpected"),
    }
}

async fn exchange(
    socket: Socket,
    address: &Address,
    tls: ClientConfig,
    hello: Hello,
) -> anyhow::Result<(Connection, Greeting)> {
    // A DNS name is sent as such, for proxies that route by it. An IP address may be a NAT's, which no server knows.
    let name = ServerName::try_from(if address.is_ip() { keys::SERVICE_DNS } else { &address.host }.to_owned())?;
    let hello = Hello { protocol: wire::PROTOCOL, version: env!("CARGO_PKG_VERSION").into(), ..hello };
    let greet = async {
        let mut io = handshake(Line::new(socket.io), name, tls).await?;
        io.get_mut().1.set_buffer_limit(Some(super::link::TLS_BUFFER));
        wire::send(&mut io, &hello).await?;
        match wire::receive(&mut io, wire::SMALL).await.context("no greeting")? {
            Greeting::Refused { reason } => bail!("refused: {reason}"),
            greeting => Ok((io, greeting)),
        }
    };
    timeout(GREETING_TIMEOUT, greet).await.context("no greeting in time")?
}

pub async fn secure(socket: Socket, name: ServerName<'static>, tls: ClientConfig) -> anyhow::Result<Secured> {
    handshake(socket.io, name, tls).await
}

async fn handshake<IO>(io: IO, name: ServerName<'static>, tls: ClientConfig) -> anyhow::Result<TlsStream<IO>>
where
    IO: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin,
{
    TlsConnector::from(Arc::new(tls)).connect(name, io).await.context("TLS failed")
}
