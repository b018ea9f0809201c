//! Where agents dial.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use rustls::pki_types::DnsName;

pub const DEFAULT_PORT: u16 = 8132;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A DNS name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, String> {
        let text = text.trim();
        let wrong = |cause: &str| {
            format!("{text:?} {cause}; use HOST or HOST:PORT, such as holdfast.example.com:{default_port}")
        };
        if text.contains("://") {
            return Err(wrong("is a URL"));
        }
        let unbracketed = |host: &str| host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
        if let Ok(ip) = unbracketed(text) {
            return Ok(SocketAddr::new(ip, default_port).into());
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (host, port.parse().ok().filter(|port| *port != 0)),
            None => (text, Some(default_port)),
        };
        let port = port.ok_or_else(|| wrong("has no port from 1 to 65535"))?;
        if let Ok(ip) = unbracketed(host) {
            return Ok(SocketAddr::new(ip, port).into());
        }
        DnsName::try_from(host).map_err(|_| wrong("has neither a DNS name nor an IP address"))?;
        Ok(Self { host: host.trim_end_matches('.').to_ascii_lowercase(), port })
    }

    /// Reads addresses that are parted by commas or white space.
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        crate::keys::items(text).map(str::parse).collect()
    }

    pub fn join(addresses: &[Self]) -> String {
        addresses.iter().map(Self::to_string).collect::<Vec<_>>().join(",")
    }

    pub fn is_ip(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok()
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, DEFAULT_PORT)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
