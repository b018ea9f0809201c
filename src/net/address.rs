//! A host and a port, such as the address that agents dial or the target of a `CONNECT`.
//!
//! Parsing normalizes the host, so two spellings of one address compare equal: a name is in lower case with no trailing
//! dot, and an IP address is in its canonical form.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use rustls::pki_types::DnsName;

/// The port of the tunnel listener, which an address without a port refers to.
pub const DEFAULT_PORT: u16 = 8132;

/// A host and a port. Unlike in a [`SocketAddr`], the host may be a DNS name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A DNS name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Parses `HOST` or `HOST:PORT`. The error is a message for the user.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, String> {
        let text = text.trim();
        let invalid = |cause: &str| {
            let (shown, credentials) = crate::parse::split_credentials(text);
            let cause = if credentials.is_some() { "must have no user name or password" } else { cause };
            format!("{shown:?} {cause}; use HOST or HOST:PORT, such as holdfast.example.com:{default_port}")
        };

        if text.contains("://") {
            return Err(invalid("is a URL"));
        }
        // This comes before the search for a port, because an IPv6 address has colons of its own.
        if let Some(ip) = parse_ip(text) {
            return Ok(SocketAddr::new(ip, default_port).into());
        }

        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (host, port.parse().ok().filter(|port| *port != 0)),
            None => (text, Some(default_port)),
        };
        let port = port.ok_or_else(|| invalid("has no port from 1 to 65535"))?;
        if let Some(ip) = parse_ip(host) {
            return Ok(SocketAddr::new(ip, port).into());
        }

        DnsName::try_from(host).map_err(|_| invalid("has neither a DNS name nor an IP address"))?;
        Ok(Self { host: host.trim_end_matches('.').to_ascii_lowercase(), port })
    }

    /// Parses addresses that are separated by commas or white space.
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        crate::parse::split_list(text).map(str::parse).collect()
    }

    /// Formats addresses as a comma-separated list.
    pub fn join(addresses: &[Self]) -> String {
        addresses.iter().map(Self::to_string).collect::<Vec<_>>().join(",")
    }

    /// Whether the host is an IP address rather than a DNS name.
    pub fn is_ip(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok()
    }
}

/// Parses an IP address, with or without brackets.
fn parse_ip(host: &str) -> Option<IpAddr> {
    host.trim_start_matches('[').trim_end_matches(']').parse().ok()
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
        let is_ipv6 = host.contains(':');
        if is_ipv6 { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_normalized_and_get_the_default_port() {
        let list = Address::list(" Tunnel.Example.com., 10.0.0.1:443 [::1]:9 ::2,[::3],").unwrap();
        assert_eq!(Address::join(&list), "tunnel.example.com:8132,10.0.0.1:443,[::1]:9,[::2]:8132,[::3]:8132");
    }

    #[test]
    fn invalid_address_is_rejected_with_its_cause() {
        let cases = [("https://a.example", "is a URL"), ("a.example:0", "port"), ("a:b", "port"), (":80", "DNS name")];
        for (text, cause) in cases {
            assert!(text.parse::<Address>().unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn error_quotes_no_password() {
        let error = "ann:secret@proxy:3128".parse::<Address>().unwrap_err();
        assert!(error.starts_with(r#""proxy:3128" must have no user name or password"#), "{error}");
    }
}
