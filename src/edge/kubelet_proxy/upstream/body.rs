//! Reads whole responses of kube-apiserver, which it compresses if they have more than 128 KiB.

use std::io::Read;

use anyhow::anyhow;
use bytes::Bytes;
use flate2::bufread::GzDecoder;
use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue};
use http_body_util::{BodyExt, LengthLimitError, Limited};

use super::Upstream;
use crate::edge::kubelet_proxy::protobuf::slices;
use crate::edge::kubelet_proxy::response::Body;
use crate::k8s::sanitize::{self, Sanitizer};

/// The value of `Accept-Encoding` for a request whose response goes to [`Upstream::read_objects`].
pub const GZIP: HeaderValue = HeaderValue::from_static("gzip");
const CHUNK_SIZE: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the response is too large")]
pub struct TooLarge;

impl Upstream {
    /// Reads a whole response. It fails when an outage starts, and with [`TooLarge`] after `limit` bytes.
    pub async fn read_body(&self, body: Body, limit: usize) -> anyhow::Result<Bytes> {
        tokio::select! {
            collected = Limited::new(body, limit).collect() => match collected {
                Ok(body) => Ok(body.to_bytes()),
                Err(error) if error.is::<LengthLimitError>() => Err(TooLarge.into()),
                Err(error) => Err(anyhow!(error)),
            },
            cause = self.until_offline() => Err(anyhow!(cause)),
        }
    }

    /// As [`Self::read_body`], but the result is uncompressed, and JSON is [`sanitized`]. The limit applies to that too.
    pub async fn read_objects(&self, mut response: Response<Body>, limit: usize) -> anyhow::Result<Response<Bytes>> {
        response.headers_mut().remove(CONTENT_LENGTH);
        let is_compressed = response.headers_mut().remove(CONTENT_ENCODING) == Some(GZIP);

        let (head, body) = if is_compressed { response } else { sanitized(response) }.into_parts();
        let body = self.read_body(body, limit).await?;
        let body = match (is_compressed, slices::is_protobuf(&head.headers)) {
            (false, _) => body,
            (true, true) => inflate(&body, limit, <[u8]>::to_vec)?,
            (true, false) => inflate_json(&body, limit)?,
        };
        Ok(Response::from_parts(head, body))
    }
}

/// One tenant's object could otherwise make a whole list unreadable in JSON, for the store and for the kubelet.
pub fn sanitized(response: Response<Body>) -> Response<Body> {
    sanitize::response(response).map(BodyExt::boxed_unsync)
}

fn inflate_json(compressed: &[u8], limit: usize) -> anyhow::Result<Bytes> {
    let mut sanitizer = Sanitizer::default();
    inflate(compressed, limit, |chunk| sanitizer.push(chunk))
}

fn inflate(compressed: &[u8], limit: usize, mut convert: impl FnMut(&[u8]) -> Vec<u8>) -> anyhow::Result<Bytes> {
    let mut decoder = GzDecoder::new(compressed);
    let (mut body, mut chunk) = (Vec::new(), vec![0; CHUNK_SIZE]);
    while body.len() <= limit {
        match decoder.read(&mut chunk)? {
            0 => return Ok(body.into()),
            length => body.append(&mut convert(&chunk[..length])),
        }
    }
    Err(TooLarge.into())
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::read::GzEncoder;

    use super::*;

    #[test]
    fn compressed_list_is_sanitized_and_limited_by_its_real_size() {
        let list = |time: &str| format!(r#"{{"pad":"{}","creationTimestamp":"{time}"}}"#, "x".repeat(100_000));
        let mut compressed = Vec::new();
        let json = list("10000-01-01T00:00:00Z");
        GzEncoder::new(json.as_bytes(), Compression::fast()).read_to_end(&mut compressed).unwrap();

        assert!(inflate_json(&compressed, 200_000).unwrap() == list("9000-01-01T00:00:00Z"));
        assert!(inflate_json(&compressed, 50_000).unwrap_err().is::<TooLarge>());
        assert!(inflate_json(&compressed[..compressed.len() - 1], 200_000).is_err(), "a truncated list was accepted");
    }
}
