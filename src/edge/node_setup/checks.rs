//! Checks, on the node itself, that a node meets the requirements of its working mode.
//!
//! Every node needs a reachable kubelet and a correct clock. A cloud node must also reach kube-apiserver's Service. An
//! edge node must reach the tunnel, and have the agent's port free.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::{SignedDuration, Timestamp};
use tokio::time::sleep;

use super::WorkingMode;
use crate::edge::agent::{self, AllowedPorts, Dialer};
use crate::net::{connect_tcp, loopback};
use crate::tunnel::transport::wire::path;

/// Tokens are rejected if clocks differ by more than about this much.
pub const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);
/// A Service that was created a moment ago may not have reached this node's kube-proxy.
const CONNECT_ATTEMPTS: u32 = 5;
const CONNECT_RETRY_DELAY: Duration = Duration::from_secs(1);
const API_SERVER_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HTTPS_PORT: u16 = 443;

/// The flags of `prepare`.
#[derive(clap::Args)]
pub struct Options {
    /// The mode to check this node for
    #[arg(long)]
    working_mode: WorkingMode,
    /// A time in the past, by which a slow clock is detected if no server can be asked
    #[arg(long, value_name = "TIME")]
    not_before: Option<Timestamp>,
    /// The agent's state directory
    #[arg(long, value_name = "DIR", default_value = crate::keys::STATE_DIR)]
    state_dir: PathBuf,
    /// The port of the agent's local API
    #[arg(long, default_value_t = agent::LOCAL_PORT)]
    port: u16,
    #[command(flatten)]
    dialer: Dialer,
    #[command(flatten)]
    ports: AllowedPorts,
}

/// Runs every check, and reports all problems in one error. If there is none, an edge node gets its state directory.
pub async fn prepare(options: Options) -> anyhow::Result<()> {
    let mut results = vec![check_kubelet(&options.ports).await];
    let mut clock_skew = options.not_before.map_or(SignedDuration::ZERO, skew_from_past_time);

    match options.working_mode {
        WorkingMode::Cloud => results.push(with_retries(check_api_server).await),
        WorkingMode::Edge => {
            match with_retries(async || options.dialer.probe(None).await).await {
                Ok(server_time) => clock_skew = Timestamp::now().duration_since(server_time),
                Err(error) => results.push(Err(error.context("the tunnel cannot be reached"))),
            }
            results.push(check_agent_port(options.port).await);
        }
    }
    results.push(check_clock(clock_skew));

    let problems: Vec<_> = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(problems.is_empty(), problems.join("; and "));

    if options.working_mode == WorkingMode::Edge {
        agent::prepare_state_dir(&options.state_dir)?;
    }
    Ok(())
}

async fn with_retries<T>(attempt: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    for _ in 1..CONNECT_ATTEMPTS {
        if let Ok(value) = attempt().await {
            return Ok(value);
        }
        sleep(CONNECT_RETRY_DELAY).await;
    }
    attempt().await
}

async fn check_kubelet(ports: &AllowedPorts) -> anyhow::Result<()> {
    ports.dial(path::KUBELET).await.context("the kubelet does not answer")?;
    Ok(())
}

/// A time that has passed can show that the clock is behind, but never that it is ahead.
fn skew_from_past_time(past: Timestamp) -> SignedDuration {
    Timestamp::now().duration_since(past).min(SignedDuration::ZERO)
}

/// `skew` is positive if the node's clock is ahead.
fn check_clock(skew: SignedDuration) -> anyhow::Result<()> {
    ensure!(
        skew.abs() <= MAX_CLOCK_SKEW,
        "the node's clock is {}; set it, and turn on time synchronisation",
        describe_skew(skew)
    );
    Ok(())
}

/// Formats a clock's error to the nearest minute, as in `2d 3h behind`. `skew` is positive if the clock is ahead.
pub fn describe_skew(skew: SignedDuration) -> String {
    let minutes = (skew.as_secs().abs() + 30) / 60;
    let parts = [(minutes / (24 * 60), 'd'), (minutes / 60 % 24, 'h'), (minutes % 60, 'm')];
    let amount: String =
        parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit} ")).collect();

    let direction = if skew.is_positive() { "ahead" } else { "behind" };
    format!("{amount}{direction}")
}

/// Connects to kube-apiserver through its Service, as a server on this node would.
async fn check_api_server() -> anyhow::Result<()> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").context("KUBERNETES_SERVICE_HOST is not set")?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").ok().and_then(|port| port.parse().ok()).unwrap_or(HTTPS_PORT);

    connect_tcp((host.as_str(), port), API_SERVER_CONNECT_TIMEOUT)
        .await
        .with_context(|| format!("kube-apiserver's Service, {host}:{port}, does not answer"))?;
    Ok(())
}

async fn check_agent_port(port: u16) -> anyhow::Result<()> {
    let Err(error) = TcpListener::bind((Ipv4Addr::LOCALHOST, port)) else { return Ok(()) };

    // A node that already has the edge label is running an agent on this port.
    let version = loopback::get(port, "/version").await;
    let is_agent = version.is_ok_and(|body| body.starts_with(agent::VERSION_PREFIX));
    ensure!(is_agent, "the agent's port, 127.0.0.1:{port}, is not free: {error}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_clock_is_reported_with_its_skew() {
        assert!(check_clock(SignedDuration::from_secs(-299)).is_ok());

        let error = check_clock(SignedDuration::from_mins(-90)).unwrap_err();
        assert!(error.to_string().contains("is 1h 30m behind"));
    }
}
