//! Lets concurrent reviews share one request to the API server.
//!
//! The calls that arrive while a request is in flight wait together for the next one. So a single call is not delayed,
//! a burst of hundreds costs a few requests, and every answer is newer than the call that gets it.

use anyhow::{Context, anyhow};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::k8s::describe_any;

/// Further callers wait for a place in the queue.
const MAX_BATCH: usize = 1024;

type Reply<O> = oneshot::Sender<Result<O, String>>;

pub(super) struct Batcher<I, O> {
    calls: mpsc::Sender<(I, Reply<O>)>,
}

impl<I: Send + 'static, O: Clone + Send + 'static> Batcher<I, O> {
    /// Starts a task that passes each batch of inputs to `handle`, and the result to all of the batch's callers.
    pub fn start<F>(tasks: &mut JoinSet<()>, handle: impl Fn(Vec<I>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = anyhow::Result<O>> + Send,
    {
        let (calls, mut queue) = mpsc::channel::<(I, Reply<O>)>(MAX_BATCH);
        // The task owns a sender too, since a server takes a task that ends for a failure.
        let keep_open = calls.clone();
        tasks.spawn(async move {
            let _keep_open = keep_open;
            let mut batch = Vec::new();
            while queue.recv_many(&mut batch, MAX_BATCH).await > 0 {
                let still_waiting = batch.drain(..).filter(|(_, reply)| !reply.is_closed());
                let (inputs, replies): (Vec<_>, Vec<_>) = still_waiting.unzip();
                if inputs.is_empty() {
                    continue;
                }

                let result = handle(inputs).await.map_err(describe_any);
                for reply in replies {
                    let _ = reply.send(result.clone());
                }
            }
        });
        Self { calls }
    }

    pub async fn call(&self, input: I) -> anyhow::Result<O> {
        const STOPPING: &str = "the server is shutting down";

        let (reply, result) = oneshot::channel();
        self.calls.send((input, reply)).await.ok().context(STOPPING)?;
        result.await.context(STOPPING)?.map_err(|cause| anyhow!(cause))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn calls_that_arrive_during_a_request_share_the_next_one() {
        let mut tasks = JoinSet::new();
        let batcher = Batcher::start(&mut tasks, async |inputs: Vec<u64>| {
            tokio::time::sleep(Duration::from_secs(10)).await;
            Ok(inputs)
        });
        let call_after = async |seconds| {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            batcher.call(seconds).await.unwrap()
        };

        let batches = futures::future::join_all([0, 1, 2].map(call_after)).await;
        assert_eq!(batches, [vec![0], vec![1, 2], vec![1, 2]]);
    }
}
