//! Reads a request's body within limits of size, time and depth.

use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::http::header::CONTENT_LENGTH;
use actix_web::web::{Bytes, BytesMut, Payload};
use futures::StreamExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::upgrade::Refusal;

/// kube-apiserver has the body at hand, and gives up on a webhook after as long.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// Nearly every real body is smaller, and never waits for one that is not.
const LARGE: usize = 128 << 10;
/// Bounds the memory that large bodies take.
static LARGE_BODIES: Semaphore = Semaphore::const_new(4);
/// Several times as deep as any Service or DaemonSet.
const MAX_DEPTH: usize = 100;

pub async fn read_body(request: &HttpRequest, mut payload: Payload, limit: usize) -> Result<Bytes, Refusal> {
    let too_large = || Refusal::new(413, format!("the body is larger than the limit of {} KiB", limit >> 10));
    let declared = request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    if declared.is_some_and(|length: usize| length > limit) {
        return Err(too_large());
    }
    let reading = async {
        let (mut body, mut permit) = (BytesMut::new(), None);
        while let Some(chunk) = payload.next().await {
            let chunk = chunk.map_err(|error| Refusal::new(400, format!("cannot read the body: {error}")))?;
            let length = body.len() + chunk.len();
            if length > limit {
                return Err(too_large());
            }
            if body.is_empty() && Some(length) == declared {
                return Ok(chunk);
            }
            if length > LARGE && permit.is_none() {
                permit = LARGE_BODIES.acquire().await.ok();
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.freeze())
    };
    let late = |_| Refusal::new(408, format!("the body did not arrive within {BODY_TIMEOUT:?}"));
    timeout(BODY_TIMEOUT, reading).await.map_err(late)?
}

/// serde_json limits the depth of what it builds, but not of what it skips.
pub fn check_depth(json: &[u8]) -> Result<(), Refusal> {
    let (mut depth, mut bytes) = (0_usize, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' if depth == MAX_DEPTH => {
                return Err(Refusal::new(400, format!("the body is nested more than {MAX_DEPTH} levels deep")));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_depth;

    #[test]
    fn depth_counts_brackets_outside_strings_only() {
        let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
        assert!(check_depth(nested(100).repeat(3).as_bytes()).is_ok());
        assert!(check_depth(nested(101).as_bytes()).is_err());
        assert!(check_depth(format!(r#"["\"{}"]"#, nested(500)).as_bytes()).is_ok());
        assert!(check_depth(format!(r#"["\\",{}]"#, nested(500)).as_bytes()).is_err());
    }
}
