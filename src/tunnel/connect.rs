//! HTTP `CONNECT`, as kube-apiserver sends it and as proxies take it.

use std::io;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Buf;
use httparse::{EMPTY_HEADER, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Address, Socket};

const MAX_HEAD: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

/// What may stand in a header or a status line.
pub(super) fn printable(text: &str) -> String {
    format!("{text:.600}").replace(|c: char| !c.is_ascii() || c.is_ascii_control(), " ")
}

/// A head's length and meaning, or `None` until it is all there.
type Parsed<T> = anyhow::Result<Option<(usize, T)>>;

pub fn parse_request(bytes: &[u8]) -> Parsed<Address> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes).context("this is no HTTP/1 request; set proxyProtocol to HTTPConnect")?;
    let Status::Complete(length) = parsed else { return Ok(None) };
    ensure!(request.method == Some("CONNECT"), "only CONNECT is served here");
    let target = Address::parse(request.path.unwrap_or_default(), 0).ok().filter(|target| target.port != 0);
    Ok(Some((length, target.context("the target of a CONNECT must be HOST:PORT")?)))
}

pub fn parse_response(bytes: &[u8]) -> Parsed<()> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let Status::Complete(length) = response.parse(bytes).context("the proxy does not speak HTTP/1")? else {
        return Ok(None);
    };
    match response.code.unwrap_or_default() {
        200..300 => Ok(Some((length, ()))),
        code => Err(anyhow!("the proxy answered {code} {:.300}", response.reason.unwrap_or_default())),
    }
}

impl Socket {
    async fn read_head<T>(&mut self, parse: fn(&[u8]) -> Parsed<T>) -> anyhow::Result<T> {
        loop {
            self.unread.reserve(1024);
            ensure!(self.io.read_buf(&mut self.unread).await? > 0, "the connection was closed");
            if let Some((length, head)) = parse(&self.unread)? {
                self.unread.advance(length);
                return Ok(head);
            }
            if self.unread.len() > MAX_HEAD {
                bail!("the headers are longer than {MAX_HEAD} bytes");
            }
        }
    }

    async fn write_head(&mut self, head: &str) -> io::Result<()> {
        self.io.write_all(head.as_bytes()).await?;
        self.io.flush().await
    }

    pub(super) async fn read_target(&mut self) -> anyhow::Result<Address> {
        self.read_head(parse_request).await
    }

    pub(super) async fn grant(&mut self) -> io::Result<()> {
        self.write_head("HTTP/1.1 200 OK\r\n\r\n").await
    }

    /// kubectl shows the reason phrase, and no body.
    pub(super) async fn refuse(&mut self, code: u16, reason: &str) -> io::Result<()> {
        self.write_head(&format!(
            "HTTP/1.1 {code} {}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
            printable(reason)
        ))
        .await?;
        self.io.shutdown().await
    }

    /// Asks the proxy at the other end for a connection to `target`.
    pub(super) async fn through_to(mut self, target: &Address, authorization: Option<&str>) -> anyhow::Result<Self> {
        let credentials = authorization.map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
        self.write_head(&format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n")).await?;
        self.read_head(parse_response).await?;
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_is_read_only_once_whole_and_leaves_what_follows() {
        let head = "CONNECT [fd00::1]:10250 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n";
        assert!((0..head.len()).all(|length| parse_request(&head.as_bytes()[..length]).unwrap().is_none()));
        let (length, target) = parse_request(format!("{head}early").as_bytes()).unwrap().unwrap();
        assert_eq!((length, target.to_string()), (head.len(), "[fd00::1]:10250".into()));
    }

    #[test]
    fn refusal_names_the_cause() {
        for (head, cause) in [
            ("GET / HTTP/1.1", "only CONNECT"),
            ("CONNECT edge-1 HTTP/1.1", "HOST:PORT"),
            ("CONNECT edge-1:0 HTTP/1.1", "HOST:PORT"),
            ("CONNECT a/b:1 HTTP/1.1", "HOST:PORT"),
            ("PRI * HTTP/2.0", "HTTPConnect"),
        ] {
            let error = parse_request(format!("{head}\r\n\r\n").as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{head}: {error}");
        }
    }

    #[test]
    fn mangled_request_yields_a_clean_target_or_none() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..20_000 {
            let mut head = b"CONNECT edge-1.example:10250 HTTP/1.1\r\nHost: x\r\n\r\n".to_vec();
            for _ in 0..rng.usize(1..4) {
                let place = rng.usize(..head.len());
                if rng.bool() {
                    head[place] = rng.u8(..)
                } else {
                    head.insert(place, *rng.choice(b":[]/ \r\n.0").unwrap())
                }
            }
            if let Ok(Some((_, target))) = parse_request(&head) {
                assert_eq!(Address::parse(&printable(&target.to_string()), 0), Ok(target));
            }
        }
    }
}
