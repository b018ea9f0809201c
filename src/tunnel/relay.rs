//! Joins two ends, and passes on their data, half-closes and resets.

use std::io;
use std::pin::pin;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{Either, select};
use prometheus::{IntCounter, IntGauge, register_int_counter, register_int_gauge};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// A caller that has gone looks just like one that has only finished sending, until something is sent to it.
const HALF_CLOSED_IDLE: Duration = Duration::from_secs(600);

static STREAMS: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_tunnel_streams", "Connections that are being relayed.").expect("unique metric")
});

static BYTES: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!("holdfast_tunnel_bytes_total", "Bytes relayed, in both directions.").expect("unique metric")
});

pub trait End: Send {
    fn halves(&mut self) -> (impl Source, impl Sink);
    /// Makes the close that follows a reset, so that what was cut short is not taken for complete.
    fn abort(&mut self);
}

pub trait Source: Send {
    /// Empty at the end.
    fn next(&mut self) -> impl Future<Output = io::Result<Bytes>> + Send;
}

pub trait Sink: Send {
    fn send(&mut self, data: Bytes) -> impl Future<Output = io::Result<()>> + Send;
    fn finish(&mut self) -> impl Future<Output = io::Result<()>> + Send;
    /// Returns if it is known, without a write, that nobody reads any more.
    fn gone(&mut self) -> impl Future<Output = ()> + Send;
}

pub(super) fn open_streams() -> i64 {
    LazyLock::force(&BYTES);
    STREAMS.get()
}

/// Aborts both ends unless `clean` is set, also when the relay's task is dropped.
struct Pair<A: End, B: End> {
    a: A,
    b: B,
    clean: bool,
}

impl<A: End, B: End> Drop for Pair<A, B> {
    fn drop(&mut self) {
        STREAMS.dec();
        if !self.clean {
            self.a.abort();
            self.b.abort();
        }
    }
}

/// Once `closing` is cancelled, it ends at a quiet moment.
pub async fn relay(a: impl End, b: impl End, closing: &CancellationToken) -> io::Result<()> {
    STREAMS.inc();
    let (mut pair, chunks) = (Pair { a, b, clean: false }, AtomicU64::new(0));
    let both = async {
        let ((from_a, to_a), (from_b, to_b)) = (pair.a.halves(), pair.b.halves());
        let (there, back) = (pin!(pump(from_a, to_b, &chunks)), pin!(pump(from_b, to_a, &chunks)));
        let (first, other) = match select(there, back).await {
            Either::Left((ended, other)) => (ended, Either::Left(other)),
            Either::Right((ended, other)) => (ended, Either::Right(other)),
        };
        first?;
        tokio::select! {
            ended = other => ended,
            () = quiet(&chunks, std::iter::repeat(HALF_CLOSED_IDLE)) => Err(io::ErrorKind::TimedOut.into()),
        }
    };
    // kube-apiserver keeps its connections to kubelets for further calls. Cutting one between calls fails none.
    let closed = async {
        closing.cancelled().await;
        quiet(&chunks, (1..60).map(|attempt| Duration::from_millis(500 / attempt))).await;
    };
    let result = tokio::select! {
        biased;
        result = both => result,
        () = closed => Err(io::Error::other("this replica is stopping")),
    };
    pair.clean = result.is_ok();
    result
}

/// Only a source's failure is one. After a sink's, what that end sent earlier still has to be passed on.
async fn pump(mut source: impl Source, mut sink: impl Sink, chunks: &AtomicU64) -> io::Result<()> {
    loop {
        let data = tokio::select! {
            biased;
            data = source.next() => data?,
            () = sink.gone() => return Ok(()),
        };
        if data.is_empty() {
            return sink.finish().await.or(Ok(()));
        }
        chunks.fetch_add(1, Ordering::Relaxed);
        BYTES.inc_by(data.len() as u64);
        if sink.send(data).await.is_err() {
            return Ok(());
        }
    }
}

/// Returns after the first of `spans` in which nothing passed, or after the last.
async fn quiet(chunks: &AtomicU64, spans: impl Iterator<Item = Duration>) {
    for span in spans {
        let before = chunks.load(Ordering::Relaxed);
        sleep(span).await;
        if chunks.load(Ordering::Relaxed) == before {
            return;
        }
    }
}
