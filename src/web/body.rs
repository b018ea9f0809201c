//! Reads a request's body within limits on its size, on the time it takes, and on the memory that all bodies use.

use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::http::header::CONTENT_LENGTH;
use actix_web::web::{Bytes, Payload};
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::Turns;
use crate::k8s::StatusError;

/// kube-apiserver has the whole body ready when it calls, and times out a webhook after the same time.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

/// A body above this size waits for its turn. Nearly all real bodies are smaller, so they never queue behind a large
/// one. A smaller body is charged to its connection instead.
pub const LARGE_BODY_BYTES: usize = 128 << 10;

/// Limits how many large bodies are in memory at a time.
static LARGE_BODY_PERMITS: Semaphore = Semaphore::const_new(4);
/// One caller gets only half of those permits, so it cannot keep them all by sending slowly.
static LARGE_BODY_TURNS: Turns = Turns::new(2);

/// A large body, which keeps its turn until it is dropped.
struct LargeBody {
    bytes: Vec<u8>,
    _turn: Option<OwnedSemaphorePermit>,
    _permit: SemaphorePermit<'static>,
}

impl AsRef<[u8]> for LargeBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads the whole body. Drop the result as soon as it is parsed, since other large bodies may be waiting for that.
///
/// Fails with 413 if it exceeds `limit` bytes, with 408 if it arrives too slowly, and with 429 if it is large and its
/// turn does not come.
pub async fn read_body(request: &HttpRequest, mut payload: Payload, limit: usize) -> Result<Bytes, StatusError> {
    let declared_length = content_length(request);
    if declared_length.is_some_and(|length| length > limit) {
        return Err(too_large(limit));
    }

    let mut bytes = Vec::new();
    if declared_length.is_none_or(|length| length <= LARGE_BODY_BYTES) {
        read_up_to(&mut payload, &mut bytes, limit.min(LARGE_BODY_BYTES)).await?;
        if bytes.len() > limit {
            return Err(too_large(limit));
        }
        if bytes.len() <= LARGE_BODY_BYTES {
            return Ok(bytes.into());
        }
    }

    let Ok(mut body) = timeout(BODY_TIMEOUT, wait_for_turn(request, bytes)).await else {
        return Err(StatusError::new(429, "too many large requests are waiting; try again later"));
    };
    body.bytes.reserve_exact(declared_length.unwrap_or(limit).saturating_sub(body.bytes.len()));
    read_up_to(&mut payload, &mut body.bytes, limit).await?;
    if body.bytes.len() > limit {
        return Err(too_large(limit));
    }
    Ok(Bytes::from_owner(body))
}

async fn wait_for_turn(request: &HttpRequest, bytes: Vec<u8>) -> LargeBody {
    let turn = LARGE_BODY_TURNS.wait(request).await;
    let permit = LARGE_BODY_PERMITS.acquire().await.expect("the semaphore is never closed");
    LargeBody { bytes, _turn: turn, _permit: permit }
}

fn content_length(request: &HttpRequest) -> Option<usize> {
    let header = request.headers().get(CONTENT_LENGTH)?;
    header.to_str().ok()?.parse().ok()
}

/// Appends to `bytes` until the body ends, or until they are longer than `length`.
async fn read_up_to(payload: &mut Payload, bytes: &mut Vec<u8>, length: usize) -> Result<(), StatusError> {
    let read = async {
        while bytes.len() <= length
            && let Some(chunk) = payload.next().await
        {
            let chunk = chunk.map_err(|error| StatusError::new(400, format!("cannot read the body: {error}")))?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(())
    };
    let too_slow = |_| StatusError::new(408, format!("the body did not arrive within {BODY_TIMEOUT:?}"));
    timeout(BODY_TIMEOUT, read).await.map_err(too_slow)?
}

fn too_large(limit: usize) -> StatusError {
    StatusError::new(413, format!("the body is larger than the limit of {} KiB", limit >> 10))
}
