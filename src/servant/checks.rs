//! What a working mode needs of a node, seen from that node.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use jiff::{SignedDuration, Timestamp};

use super::Mode;
use crate::agent::{self, Dialing, Ports};
use crate::tunnel::connect_tcp;
use crate::tunnel::wire::path;

/// Tokens are refused beyond about this much.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_mins(5);
/// A Service that was created a moment ago may not have reached this node's kube-proxy.
const ATTEMPTS: u32 = 5;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    working_mode: Mode,
    /// A time that has passed
    #[arg(long, value_name = "TIME")]
    not_before: Option<Timestamp>,
    /// The agent's folder
    #[arg(long, value_name = "FOLDER", default_value = crate::keys::STATE_DIR)]
    state_dir: PathBuf,
    /// The port of the agent's local API
    #[arg(long, default_value_t = agent::LOCAL_PORT)]
    port: u16,
    #[command(flatten)]
    dialing: Dialing,
    #[command(flatten)]
    ports: Ports,
}

/// Fails with every problem at once.
pub async fn prepare(options: Options) -> anyhow::Result<()> {
    let kubelet = options.ports.dial(path::KUBELET).await.map(drop).context("the kubelet does not answer");
    let behind = options.not_before.map(|past| Timestamp::now().duration_since(past).min(SignedDuration::ZERO));
    let (reach, port) = match options.working_mode {
        Mode::Cloud => (patiently(api_server).await.map(|()| None), Ok(())),
        Mode::Edge => {
            let answer =
                patiently(async || options.dialing.probe().await).await.context("the tunnel cannot be reached");
            (answer.map(|time| Some(Timestamp::now().duration_since(time))), local_port(options.port).await)
        }
    };
    let clock = check_clock(reach.as_ref().ok().copied().flatten().or(behind).unwrap_or_default());
    let problems: Vec<_> = [kubelet, reach.map(drop), port, clock]
        .into_iter()
        .filter_map(Result::err)
        .map(|error| format!("{error:#}"))
        .collect();
    ensure!(problems.is_empty(), problems.join("; and "));
    if options.working_mode == Mode::Edge {
        agent::prepare_folder(&options.state_dir)?;
    }
    Ok(())
}

async fn patiently<T>(attempt: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    for _ in 1..ATTEMPTS {
        if let Ok(done) = attempt().await {
            return Ok(done);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    attempt().await
}

fn check_clock(ahead: SignedDuration) -> anyhow::Result<()> {
    let (off, side) =
        (SignedDuration::from_secs(ahead.as_secs().abs()), if ahead.is_positive() { "ahead" } else { "behind" });
    ensure!(off <= CLOCK_TOLERANCE, "the node's clock is {off:#} {side}; set it, and turn on time synchronisation");
    Ok(())
}

/// By the Service through which a server would reach it.
async fn api_server() -> anyhow::Result<()> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").context("KUBERNETES_SERVICE_HOST is not set")?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").ok().and_then(|port| port.parse().ok()).unwrap_or(443);
    let reached = connect_tcp((host.as_str(), port), Duration::from_secs(3)).await;
    reached.map(drop).with_context(|| format!("kube-apiserver's Service, {host}:{port}, does not answer"))
}

async fn local_port(port: u16) -> anyhow::Result<()> {
    let Err(error) = TcpListener::bind((Ipv4Addr::LOCALHOST, port)) else { return Ok(()) };
    // On a node that was labelled earlier, the agent has it.
    match super::fetch(port, "/version").await {
        Ok(body) if body.starts_with(agent::VERSION_PREFIX) => Ok(()),
        _ => Err(anyhow!("the agent's port, 127.0.0.1:{port}, is not free: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_clock_is_named_with_its_error() {
        assert!(check_clock(SignedDuration::from_secs(-299)).is_ok());
        assert!(check_clock(SignedDuration::from_mins(-90)).unwrap_err().to_string().contains("is 1h 30m behind"));
    }
}
