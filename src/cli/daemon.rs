//! What the long-running roles share: structured logs, and a signal to stop.

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

const DEFAULT_FILTER: &str = "info,actix_server=warn,kube_lease_manager=warn,kube_client=error";

/// Starts logging, and returns a token that SIGTERM or SIGINT cancels.
pub fn start() -> anyhow::Result<CancellationToken> {
    let filter = std::env::var("HOLDFAST_LOG").unwrap_or(DEFAULT_FILTER.into());
    let filter = EnvFilter::try_new(filter).context("HOLDFAST_LOG is not a log filter such as \"debug\"")?;
    tracing_subscriber::fmt().json().flatten_event(true).with_env_filter(filter).with_writer(std::io::stderr).init();

    // Container runtimes may start a program with 1024, and each agent or stream takes one.
    let _ = rlimit::increase_nofile_limit(1 << 20);

    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}
