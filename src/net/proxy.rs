//! The HTTP proxy that the environment names for outgoing TLS connections.
//!
//! The user name and password are taken out of the URL before anything parses it, so no error can quote them.

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::client::proxy::matcher::Matcher;
use percent_encoding::percent_decode_str;

use super::Address;
use crate::parse::split_credentials;

/// The variables that can hold the proxy's URL, in order of precedence.
pub const URL_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
/// The variables that can list the hosts to dial directly, in order of precedence.
const EXEMPTION_VARIABLES: [&str; 2] = ["NO_PROXY", "no_proxy"];
const HTTP_PORT: u16 = 80;

pub struct HttpProxy {
    pub address: Address,
    /// `USER:PASSWORD`, as it is written in a URL.
    pub credentials: Option<String>,
}

impl HttpProxy {
    /// Returns `None` if the environment names no proxy, or exempts `target`.
    pub fn from_env(target: &Address) -> anyhow::Result<Option<Self>> {
        let first_set = |names: &[&str]| {
            let mut values = names.iter().filter_map(|name| std::env::var(name).ok());
            values.find(|value| !value.is_empty()).unwrap_or_default()
        };
        Self::select(&first_set(&URL_VARIABLES), &first_set(&EXEMPTION_VARIABLES), target)
    }

    fn select(url: &str, exemptions: &str, target: &Address) -> anyhow::Result<Option<Self>> {
        let (url, credentials) = split_credentials(url.trim());
        let matcher = Matcher::builder().https(url).no(exemptions).build();
        let Some(proxy) = matcher.intercept(&format!("https://{target}").parse()?) else { return Ok(None) };

        ensure!(
            proxy.uri().scheme_str() == Some("http"),
            "HTTPS_PROXY must be an http:// URL; the tunnel has its own TLS inside the proxy connection"
        );
        let authority = proxy.uri().authority().map_or("", |authority| authority.as_str());
        let address = Address::parse(authority, HTTP_PORT).map_err(anyhow::Error::msg)?;
        Ok(Some(Self { address, credentials: credentials.map(str::to_owned) }))
    }

    /// The value of the header `Proxy-Authorization`.
    pub fn authorization(&self) -> Option<String> {
        let credentials = self.credentials.as_ref()?;
        let mut decoded: Vec<u8> = percent_decode_str(credentials).collect();
        if !credentials.contains(':') {
            decoded.push(b':');
        }
        Some(format!("Basic {}", BASE64_STANDARD.encode(decoded)))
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
            let url = format!("http://{written}@proxy:3128\n");
            let proxy = HttpProxy::select(&url, "", &"cloud".parse().unwrap()).unwrap().unwrap();

            assert_eq!(proxy.address.to_string(), "proxy:3128");
            assert_eq!(proxy.authorization(), Some(format!("Basic {}", BASE64_STANDARD.encode(sent))));
        }
    }
}
