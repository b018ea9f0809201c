//! The HTTP client for calls to a provider. It limits the time and the size of a response, and follows no redirects.
//!
//! It reaches an `https` URL through the proxy in `HTTPS_PROXY`, unless `NO_PROXY` exempts it.

use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::timeout;

use crate::net::proxy::Proxy;
use crate::net::{Address, Transport};
use crate::pki::tls;
use crate::tunnel::transport::dial;

/// The time limit for a whole request, from connecting to the end of the response's body.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_SIZE: usize = 1 << 20;

/// An HTTP/1 client for `http` and `https` URLs. Its clones share a connection pool.
#[derive(Clone, Debug)]
pub struct HttpClient(Client<HttpsConnector<Connector>, Full<Bytes>>);

impl HttpClient {
    /// Creates a client that trusts the system's CAs, or those in `SSL_CERT_FILE`.
    pub fn new() -> anyhow::Result<Self> {
        let connector = HttpsConnectorBuilder::new()
            .with_provider_and_native_roots(tls::provider())
            .context("cannot read the system's CAs")?
            .https_or_http()
            .enable_http1()
            .wrap_connector(Connector);
        Ok(Self(Client::builder(TokioExecutor::new()).build(connector)))
    }

    /// Sends a request, and reads the whole response. No HTTP status is an error here.
    pub async fn send(&self, request: Request<Bytes>) -> anyhow::Result<Response<Bytes>> {
        match timeout(REQUEST_TIMEOUT, self.exchange(request)).await {
            Ok(result) => result,
            Err(_) => bail!("no answer within {REQUEST_TIMEOUT:?}"),
        }
    }

    async fn exchange(&self, request: Request<Bytes>) -> anyhow::Result<Response<Bytes>> {
        let (head, body) = self.0.request(request.map(Full::new)).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_SIZE).collect().await;
        let body = body.map_err(|error| anyhow!("cannot read the response: {error}"))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

/// Opens the connections that the client speaks HTTP or TLS on.
#[derive(Clone, Debug)]
struct Connector;

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Transport>>;
    type Error = anyhow::Error;
    type Future = BoxFuture<'static, anyhow::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<anyhow::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        Box::pin(async move {
            let is_https = url.scheme_str() == Some("https");
            let port = url.port_u16().unwrap_or(if is_https { 443 } else { 80 });
            let address = Address::parse(url.host().unwrap_or_default(), port).map_err(anyhow::Error::msg)?;

            let proxy = if is_https { Proxy::from_env(&address)? } else { None };
            Ok(TokioIo::new(dial::through(proxy, &address).await?.io))
        })
    }
}

impl Connection for Box<dyn Transport> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
