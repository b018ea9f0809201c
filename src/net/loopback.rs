//! A minimal HTTP client with which the components on an edge node call each other.
//!
//! It speaks HTTP/1.0, so the response is never chunked and ends when the connection does.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Context;
use http::{HeaderValue, Method, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::connect_tcp;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// The agent waits a few seconds for a server's reply to a request.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for a node's list of pods.
const MAX_RESPONSE_SIZE: u64 = 64 << 20;

/// Returns the body of the response, whatever its status.
pub async fn get(port: u16, path: &str) -> anyhow::Result<String> {
    Ok(timeout(REQUEST_TIMEOUT, call(Method::GET, port, path, None)).await??.1)
}

/// Returns the status of the response to a GET.
pub async fn status(port: u16, path: &str) -> anyhow::Result<StatusCode> {
    Ok(timeout(REQUEST_TIMEOUT, call(Method::GET, port, path, None)).await??.0)
}

/// Sends a request without a body, and returns the status and the body of the response.
pub async fn call(method: Method, port: u16, path: &str, token: Option<&str>) -> anyhow::Result<(StatusCode, String)> {
    let mut request = format!("{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: 0\r\n");
    if let Some(token) = token {
        HeaderValue::from_str(token).context("the token must be a single line")?;
        request += &format!("Authorization: Bearer {token}\r\n");
    }

    let exchange = async {
        let mut tcp = connect_tcp((Ipv4Addr::LOCALHOST, port), REQUEST_TIMEOUT).await?;
        tcp.write_all(format!("{request}\r\n").as_bytes()).await?;

        let mut response = String::new();
        tcp.take(MAX_RESPONSE_SIZE).read_to_string(&mut response).await?;
        let (head, body) = response.split_once("\r\n\r\n").context("the response is not HTTP")?;
        Ok((head.split(' ').nth(1).context("the response is not HTTP")?.parse()?, body.to_owned()))
    };
    timeout(CALL_TIMEOUT, exchange).await?
}
