//! The loop behind every listener that is not actix-web's or the tunnel's own.

use std::io;
use std::time::Duration;

use tokio::task::JoinSet;
use tracing::warn;

/// Serves each connection in a task that ends when this future is dropped.
pub async fn each<C, A, S>(accept: impl Fn() -> A, serve: impl Fn(C) -> S)
where
    A: Future<Output = io::Result<C>>,
    S: Future<Output = ()> + Send + 'static,
{
    let mut callers = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = accept() => accepted,
            Some(_) = callers.join_next() => continue,
        };
        match accepted.map(|caller| drop(callers.spawn(serve(caller)))) {
            Ok(()) => continue,
            Err(error) => warn!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
