//! Reads a request's body within limits of size, time and depth.

use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::http::header::CONTENT_LENGTH;
use actix_web::web::{Bytes, BytesMut, Payload};
use futures::StreamExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::cluster::Refusal;

/// kube-apiserver has the body at hand, and gives up on a webhook after as long.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// Nearly every real body is smaller, and never waits for one that is not.
const LARGE: usize = 128 << 10;
/// Bounds the memory that large bodies take.
static LARGE_BODIES: Semaphore = Semaphore::const_new(4);
/// Several times as deep as any Service or DaemonSet.
const MAX_DEPTH: isize = 100;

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
            body.reserve(declared.unwrap_or(0).min(LARGE).saturating_sub(body.len()));
            body.extend_from_slice(&chunk);
        }
        Ok(body.freeze())
    };
    let late = |_| Refusal::new(408, format!("the body did not arrive within {BODY_TIMEOUT:?}"));
    timeout(BODY_TIMEOUT, reading).await.map_err(late)?
}

/// serde_json limits the depth of what it builds, but not of what it skips.
pub fn check_depth(json: &[u8]) -> Result<(), Refusal> {
    let (mut scan, (words, rest)) = (Scan::default(), json.as_chunks());
    if words.iter().all(|word| scan.word(*word)) && scan.bytes(rest) {
        return Ok(());
    }
    Err(Refusal::new(400, format!("the body is nested more than {MAX_DEPTH} levels deep")))
}

/// Each step says whether the depth has stayed within the limit.
#[derive(Debug, Default, PartialEq)]
struct Scan {
    depth: isize,
    in_string: bool,
    escaped: bool,
}

impl Scan {
    fn bytes(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().all(|byte| {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'[' | b'{' if !self.in_string => self.depth += 1,
                b']' | b'}' if !self.in_string => self.depth -= 1,
                _ => {}
            }
            self.depth <= MAX_DEPTH
        })
    }

    /// The same for eight bytes with no branch on any of them, since every review passes through here.
    fn word(&mut self, bytes: [u8; 8]) -> bool {
        const ONES: u64 = u64::from_le_bytes([1; 8]);
        // A 1 in each byte of `word` that is `byte`.
        let equal = |word: u64, byte: u8| {
            let differences = word ^ (ONES * u64::from(byte));
            !((((differences & (ONES * 0x7f)) + ONES * 0x7f) | differences) >> 7) & ONES
        };
        let word = u64::from_le_bytes(bytes);
        if self.escaped || equal(word, b'\\') != 0 || self.depth + 8 > MAX_DEPTH {
            return self.bytes(&bytes);
        }
        // Multiplying by ONES gives each byte the sum of those up to it. Square brackets are braces but for one bit.
        let inside = (equal(word, b'"') + u64::from(self.in_string)).wrapping_mul(ONES) & ONES;
        let count = |brace| ((equal(word | (ONES * 0x20), brace) & !inside).wrapping_mul(ONES) >> 56) as isize;
        (self.depth, self.in_string) = (self.depth + count(b'{') - count(b'}'), inside >> 56 == 1);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::{Scan, check_depth};

    #[test]
    fn word_is_scanned_as_its_bytes_are() {
        let (mut random, mut by_words, mut by_bytes) = (fastrand::Rng::with_seed(2), Scan::default(), Scan::default());
        for _ in 0..50_000 {
            let word =
                [(); 8].map(|()| if random.bool() { random.u8(..) } else { *random.choice(b"\"[]{}]").unwrap() });
            assert_eq!(by_words.word(word), by_bytes.bytes(&word));
            assert_eq!(by_words, by_bytes, "{word:?}");
        }
    }

    #[test]
    fn depth_counts_brackets_outside_strings_only() {
        let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
        assert!(check_depth(nested(100).repeat(3).as_bytes()).is_ok());
        assert!(check_depth(nested(101).as_bytes()).is_err());
        assert!(check_depth(format!(r#"["\"{}"]"#, nested(500)).as_bytes()).is_ok());
        assert!(check_depth(format!(r#"["\\",{}]"#, nested(500)).as_bytes()).is_err());
    }
}
