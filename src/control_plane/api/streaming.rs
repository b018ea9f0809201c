//! Sends a response while a task is still producing it.
//!
//! The task waits whenever the client does, so only a few chunks are in memory. The status is sent with the first
//! chunk. An error before that is an ordinary error response. One after it aborts the connection, so that the client
//! cannot take a part of a list for the whole.

use std::io;

use actix_web::web::Bytes;
use actix_web::{HttpRequest, HttpResponse};
use futures::{StreamExt, TryStreamExt, future, stream};
use tokio::sync::mpsc;
use tracing::Instrument;

use crate::k8s::StatusError;
use crate::web::{Charge, Connection};

const CHUNK_BYTES: usize = 16 << 10;
/// One chunk is being filled, one is queued and one is being written.
const CHUNKS_IN_MEMORY: usize = 3;

/// Takes the body of a response.
pub(super) struct Sink {
    chunks: mpsc::Sender<Result<Bytes, StatusError>>,
    buffer: Vec<u8>,
    has_started: bool,
    connection: Option<Connection>,
    charge: Charge,
}

impl Sink {
    pub async fn write(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= CHUNK_BYTES {
            self.flush().await;
        }
    }

    /// Sends what has been written, and the status if that has not been sent.
    pub async fn flush(&mut self) {
        let chunk = std::mem::take(&mut self.buffer);
        self.charge.set(CHUNKS_IN_MEMORY * chunk.len());
        self.has_started = true;

        // This fails only if the client has disconnected, which also ends the task.
        let _ = self.chunks.send(Ok(chunk.into())).await;
        self.connection.iter().for_each(Connection::mark_active);
    }

    /// Whether it is too late for an error response.
    pub fn has_started(&self) -> bool {
        self.has_started
    }
}

/// Answers `request` with the JSON that `produce` writes. `charge` is kept for as long as that runs.
pub(super) async fn respond(
    request: &HttpRequest,
    charge: Charge,
    produce: impl AsyncFnOnce(&mut Sink) -> Result<(), StatusError> + 'static,
) -> Result<HttpResponse, StatusError> {
    let (sender, mut chunks) = mpsc::channel(1);
    let mut sink = Sink {
        chunks: sender.clone(),
        buffer: Vec::new(),
        has_started: false,
        connection: Connection::of(request).cloned(),
        charge: Charge::new(request),
    };

    let task = async move {
        let _charge = charge;
        let result = tokio::select! {
            result = produce(&mut sink) => result,
            // The client has disconnected.
            () = sender.closed() => return,
        };
        match result {
            Ok(()) => sink.flush().await,
            Err(error) => drop(sender.send(Err(error)).await),
        }
    };
    actix_web::rt::spawn(task.in_current_span());

    let first = chunks.recv().await.ok_or_else(|| StatusError::new(500, "the response could not be produced"))??;
    let rest = stream::poll_fn(move |context| chunks.poll_recv(context));
    let body = stream::iter([Ok(first)]).chain(rest).try_filter(|chunk| future::ready(!chunk.is_empty()));
    Ok(HttpResponse::Ok()
        .content_type("application/json")
        .streaming(body.map_err(|error| io::Error::other(error.message))))
}
