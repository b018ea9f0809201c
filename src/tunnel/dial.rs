//! The dialling end of a connection: an agent's, or a replica's to another.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Address;
use super::wire::{self, Greeting, Hello};
use crate::keys;

/// Short, so that an address that drops packets soon gives way to the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Covers a slow link and the server's TokenReview.
const GREETING_TIMEOUT: Duration = Duration::from_secs(15);

pub type Connection = TlsStream<TcpStream>;

/// The connection, and the name under which the server admitted the caller.
pub async fn connect(address: &Address, tls: ClientConfig, hello: Hello) -> anyhow::Result<(Connection, String)> {
    let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect((address.host.as_str(), address.port))).await;
    let tcp = tcp.context("no answer")??;
    tcp.set_nodelay(true)?;
    // A DNS name is sent as such, for proxies that route by it. An IP address may be a NAT's, which no server knows.
    let name = ServerName::try_from(if address.is_ip() { keys::SERVICE_DNS } else { &address.host }.to_owned())?;
    let hello = Hello { protocol: wire::PROTOCOL, version: env!("CARGO_PKG_VERSION").into(), ..hello };
    let greet = async {
        let mut io = TlsConnector::from(Arc::new(tls)).connect(name, tcp).await.context("TLS failed")?;
        wire::send(&mut io, &hello).await?;
        match wire::receive(&mut io, wire::SMALL).await.context("no greeting")? {
            Greeting::Welcome { name } => Ok((io, name)),
            Greeting::Refused { reason } => bail!("refused: {reason}"),
        }
    };
    timeout(GREETING_TIMEOUT, greet).await.context("no greeting in time")?
}
