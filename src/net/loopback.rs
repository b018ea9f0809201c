//! A minimal HTTP client with which the components on an edge node call each other.
//!
//! It speaks HTTP/1.0, so the response is never chunked and ends when the connection does.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Context;
use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::connect_tcp;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RESPONSE_SIZE: u64 = 1 << 20;

/// Returns the body of the response, whatever its status.
pub async fn get(port: u16, path: &str) -> anyhow::Result<String> {
    let (_head, body) = request(port, path).await?;
    Ok(body)
}

/// Returns the status of the response to a GET.
pub async fn status(port: u16, path: &str) -> anyhow::Result<StatusCode> {
    let (head, _body) = request(port, path).await?;
    Ok(head.split(' ').nth(1).context("the response is not HTTP")?.parse()?)
}

/// Returns the head and the body of the response.
async fn request(port: u16, path: &str) -> anyhow::Result<(String, String)> {
    let exchange = async {
        let mut tcp = connect_tcp((Ipv4Addr::LOCALHOST, port), REQUEST_TIMEOUT).await?;
        tcp.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes()).await?;

        let mut response = String::new();
        tcp.take(MAX_RESPONSE_SIZE).read_to_string(&mut response).await?;
        let (head, body) = response.split_once("\r\n\r\n").context("the response is not HTTP")?;
        Ok((head.to_owned(), body.to_owned()))
    };
    timeout(REQUEST_TIMEOUT, exchange).await?
}
