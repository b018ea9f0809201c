//! The HTTP or SOCKS5 proxy that the environment names for outgoing TLS connections.
//!
//! The user name and password are taken out of the URL before anything parses it, so no error can quote them.

use std::time::Duration;

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use tokio::time::timeout;
use tokio_socks::tcp::Socks5Stream;

use super::{Address, Socket, connect_tcp, no_proxy};
use crate::parse::split_credentials;

/// The variables that can hold the proxy's URL, in order of precedence.
pub const URL_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
/// The variables that can list the hosts to dial directly, in order of precedence.
const EXEMPTION_VARIABLES: [&str; 2] = ["NO_PROXY", "no_proxy"];
const HTTP_PORT: u16 = 80;
const SOCKS_PORT: u16 = 1080;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// How long the proxy may take to reach the target.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Proxy {
    address: Address,
    protocol: Protocol,
    /// `USER:PASSWORD`, as it is written in a URL.
    pub credentials: Option<String>,
}

#[derive(Debug, PartialEq)]
enum Protocol {
    HttpConnect,
    Socks5,
}

impl Proxy {
    /// Returns `None` if the environment names no proxy, or exempts `target`.
    pub fn from_env(target: &Address) -> anyhow::Result<Option<Self>> {
        let first_set = |names: &[&str]| {
            let mut values = names.iter().filter_map(|name| std::env::var(name).ok());
            values.find(|value| !value.trim().is_empty()).unwrap_or_default()
        };

        let url = first_set(&URL_VARIABLES);
        if url.is_empty() || no_proxy::is_exempt(&first_set(&EXEMPTION_VARIABLES), target) {
            return Ok(None);
        }
        Self::parse(&url).map(Some)
    }

    fn parse(url: &str) -> anyhow::Result<Self> {
        let (url, credentials) = split_credentials(url.trim());
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", &url));
        let (protocol, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (Protocol::HttpConnect, HTTP_PORT),
            "socks5" | "socks5h" => (Protocol::Socks5, SOCKS_PORT),
            _ => bail!("HTTPS_PROXY must be an http:// or socks5:// URL; the connection has its own TLS inside"),
        };

        let authority = rest.split('/').next().unwrap_or_default();
        let address = Address::parse(authority, default_port).map_err(anyhow::Error::msg)?;
        Ok(Self { address, protocol, credentials: credentials.map(str::to_owned) })
    }

    /// Connects to `target` through the proxy, which also resolves its name.
    pub async fn connect(&self, target: &Address) -> anyhow::Result<Socket> {
        self.request(target).await.with_context(|| format!("through the proxy {}", self.address))
    }

    async fn request(&self, target: &Address) -> anyhow::Result<Socket> {
        let tcp = connect_tcp((self.address.host.as_str(), self.address.port), CONNECT_TIMEOUT).await?;

        let exchange = async {
            if self.protocol == Protocol::HttpConnect {
                return Socket::new(tcp).request_connect(target, self.authorization().as_deref()).await;
            }
            let target = (target.host.as_str(), target.port);
            let stream = match self.user_and_password() {
                Some([user, password]) => {
                    let [user, password] = [user, password].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                    Socks5Stream::connect_with_password_and_socket(tcp, target, &user, &password).await
                }
                None => Socks5Stream::connect_with_socket(tcp, target).await,
            };
            Ok(Socket::new(stream?.into_inner()))
        };
        timeout(REQUEST_TIMEOUT, exchange).await?
    }

    fn user_and_password(&self) -> Option<[Vec<u8>; 2]> {
        let credentials = self.credentials.as_ref()?;
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        Some([user, password].map(|part| percent_decode_str(part).collect()))
    }

    /// The value of the header `Proxy-Authorization`.
    fn authorization(&self) -> Option<String> {
        Some(format!("Basic {}", BASE64_STANDARD.encode(self.user_and_password()?.join(&b':'))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn password_with_any_characters_goes_only_into_the_header() {
        for (written, sent) in
            [("ann:p@ss/#1", "ann:p@ss/#1"), ("ann:12/x", "ann:12/x"), ("a%40b:c%2F", "a@b:c/"), ("ann", "ann:")]
        {
            let proxy = Proxy::parse(&format!("http://{written}@proxy:3128\n")).unwrap();

            assert_eq!(proxy.address.to_string(), "proxy:3128");
            assert_eq!(proxy.authorization(), Some(format!("Basic {}", BASE64_STANDARD.encode(sent))));
        }
    }

    #[test]
    fn scheme_chooses_the_protocol_and_the_default_port() {
        for (url, protocol, address) in [
            ("proxy:3128", Protocol::HttpConnect, "proxy:3128"),
            ("HTTP://proxy/", Protocol::HttpConnect, "proxy:80"),
            ("socks5h://[::1]", Protocol::Socks5, "[::1]:1080"),
        ] {
            let proxy = Proxy::parse(url).unwrap();
            assert_eq!((proxy.protocol, proxy.address.to_string().as_str()), (protocol, address));
        }
        assert!(Proxy::parse("https://proxy").err().unwrap().to_string().contains("http:// or socks5://"));
    }
}
