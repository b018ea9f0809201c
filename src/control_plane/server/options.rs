//! The flags of `holdfast server`. The doc comments on the fields are the text of `--help`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use jiff::SignedDuration;

use crate::control_plane::node::machines;
use crate::parse;
use crate::tunnel::egress;

const LIFETIME_SECONDS: RangeInclusive<u64> = 6..=100 * 365 * 86400;

#[derive(clap::Args)]
pub struct Options {
    /// The IP address to listen on [default: all addresses]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,

    /// The HTTPS port for the admission webhooks and the aggregated API
    #[arg(long, default_value_t = 8443)]
    pub(super) port: u16,

    /// The port that agents, gateways and other replicas connect to
    #[arg(long, value_name = "PORT", default_value_t = 8132)]
    pub(super) tunnel_port: u16,

    /// The HTTP port for /metrics, /healthz and /readyz
    #[arg(long, value_name = "PORT", default_value_t = 8080)]
    pub(super) metrics_port: u16,

    /// The IP address at which other replicas can reach this one
    #[arg(long, value_name = "IP", env = "POD_IP", default_value = "127.0.0.1")]
    pub(super) advertise: IpAddr,

    /// This replica's name, which no other replica may have [default: a random name]
    #[arg(long, env = "POD_NAME")]
    pub(super) name: Option<String>,

    /// A directory with tls.crt, tls.key and ca.crt, to use instead of certificates from Holdfast's own CA
    #[arg(long, value_name = "DIR", env = "HOLDFAST_TLS_DIR")]
    pub(super) tls_dir: Option<PathBuf>,

    /// The lifetime of Holdfast's own CA, which is renewed after two thirds of this time
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_CA_LIFETIME")]
    #[arg(default_value = "87600h", value_parser = parse::Strict(parse_lifetime))]
    pub(super) ca_lifetime: SignedDuration,

    /// The lifetime of this replica's certificate, which is renewed after two thirds of this time
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_CERTIFICATE_LIFETIME")]
    #[arg(default_value = "2160h", value_parser = parse::Strict(parse_lifetime))]
    pub(super) certificate_lifetime: SignedDuration,

    /// The most image pulls that upgrades may run at a time, across all nodes and DaemonSets
    #[arg(long, value_name = "COUNT", env = "HOLDFAST_MAX_PULLS", default_value = "20")]
    pub(super) max_pulls: NonZeroUsize,

    /// How long after releasing its NodePorts, such as by deletion, a Service can get them back; 0 turns this off
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_NODE_PORT_MEMORY")]
    #[arg(default_value = "10m", value_parser = parse::Strict(parse::parse_duration))]
    pub(super) node_port_memory: Duration,

    /// How long to keep serving after SIGTERM, so that the cluster has time to send requests to other replicas
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_DRAIN")]
    #[arg(default_value = "5s", value_parser = parse::Strict(parse::parse_duration))]
    pub(super) drain: Duration,

    /// Export the metric holdfast_tunnel_node_connected, which has one series for each edge node
    #[arg(long, env = "HOLDFAST_NODE_METRICS")]
    pub(super) node_metrics: bool,

    #[command(flatten)]
    pub(super) egress: egress::Options,

    #[command(flatten)]
    pub(super) machines: machines::Options,
}

fn parse_lifetime(text: &str) -> Result<SignedDuration, String> {
    let seconds = parse::parse_duration(text)?.as_secs();
    if !LIFETIME_SECONDS.contains(&seconds) {
        return Err("a lifetime must be between 6 seconds and 100 years".into());
    }
    Ok(SignedDuration::from_secs(seconds as i64))
}

impl Options {
    /// Binds `port` on the address of `--bind`, or else on all addresses.
    pub(super) fn listen(&self, port: u16) -> anyhow::Result<TcpListener> {
        let candidates: Vec<SocketAddr> = match self.bind {
            Some(ip) => vec![(ip, port).into()],
            // The first that can be bound is used. `[::]` accepts IPv4 too, but fails on a host without IPv6.
            None => vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()],
        };

        let listener = TcpListener::bind(&candidates[..]).with_context(|| format!("cannot listen on port {port}"))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }
}
