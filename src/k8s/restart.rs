//! Restarts a controller that has panicked or returned.
//!
//! Ending the process instead would turn a bug that one object triggers into an outage of the webhooks and the tunnel,
//! on each replica in turn.

use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;

use futures::FutureExt;
use prometheus::{IntCounterVec, register_int_counter_vec};
use tracing::error;

use super::Backoff;

static RESTARTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Restarts of a task that had panicked or returned, by task.";
    register_int_counter_vec!("holdfast_task_restarts_total", help, &["task"]).expect("unique metric")
});

/// Runs the future that `start` returns, and a new one whenever it ends. This never returns.
pub async fn keep_running<F: Future>(task: &'static str, mut start: impl FnMut() -> F) {
    let restarts = RESTARTS.with_label_values(&[task]);
    let mut backoff = Backoff::default();
    loop {
        // A task keeps its state in its future, which is dropped here, or in the cluster.
        let panicked = AssertUnwindSafe(start()).catch_unwind().await.is_err();
        error!(task, panicked, "a task stopped unexpectedly; restarting it");
        restarts.inc();
        backoff.sleep().await;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn task_is_restarted_after_a_panic_and_after_a_return() {
        let mut starts = 0;
        let task = keep_running("test", || {
            starts += 1;
            async move {
                match starts {
                    1 => panic!("a bug"),
                    2 => {}
                    _ => std::future::pending().await,
                }
            }
        });

        assert!(tokio::time::timeout(Duration::from_secs(3600), task).await.is_err());
        assert_eq!((starts, RESTARTS.with_label_values(&["test"]).get()), (3, 2));
    }
}
