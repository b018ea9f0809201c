//! Relays a stream of the tunnel to a TCP port of this node.
//!
//! A server names only a port, never a host, and the port must be on the allow-list. That list comes from the agent's
//! own flags, so a server cannot widen it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio_util::sync::CancellationToken;

use crate::net::{Socket, connect_tcp, relay};
use crate::tunnel::transport::http2::Incoming;
use crate::tunnel::transport::wire::path;
use crate::{keys, parse};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LOOPBACK_IPS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The flags that say which of the node's ports the tunnel may reach.
#[derive(clap::Args)]
#[cfg_attr(test, derive(Default))]
pub struct AllowedPorts {
    /// The kubelet's port
    #[arg(long, value_name = "PORT", env = "HOLDFAST_KUBELET_PORT", default_value_t = keys::KUBELET_PORT)]
    kubelet_port: u16,
    /// Other ports of this node that the tunnel may reach, such as 9100,9256
    #[arg(long, value_name = "PORTS", env = "HOLDFAST_ALLOW_PORTS", value_parser = parse::parse_ports)]
    #[arg(default_value = "", hide_default_value = true)]
    allow_ports: BTreeSet<u16>,
    /// The node's IP address, for reaching a program that does not listen on loopback
    #[arg(long, value_name = "IP", env = "NODE_IP")]
    node_ip: Option<IpAddr>,
}

impl AllowedPorts {
    /// Connects to the port that the stream's path names, and relays bytes until both sides are done.
    pub(super) async fn serve(&self, incoming: Incoming) -> anyhow::Result<()> {
        let target = incoming.path().trim_start_matches(path::DIAL);
        let socket = match self.dial(target).await {
            Ok(socket) => socket,
            Err(error) => return incoming.reject(&format!("{error:#}")),
        };

        let never_cancelled = CancellationToken::new();
        Ok(relay(incoming.accept()?, socket, &never_cancelled).await?)
    }

    /// Connects to `target`, which is a port number or [`path::KUBELET`]. The node's IP is tried before loopback.
    pub async fn dial(&self, target: &str) -> anyhow::Result<Socket> {
        let port = self.allowed_port(target)?;

        let mut first_error = None;
        for ip in self.node_ip.into_iter().chain(LOOPBACK_IPS) {
            match connect_tcp(SocketAddr::new(ip, port), CONNECT_TIMEOUT).await {
                Ok(tcp) => return Ok(Socket::new(tcp)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }

        let cause = first_error.map(|error| error.to_string()).unwrap_or_default();
        bail!("nothing answers on port {port}: {cause}")
    }

    fn allowed_port(&self, target: &str) -> anyhow::Result<u16> {
        if target == path::KUBELET {
            return Ok(self.kubelet_port);
        }

        let port = target.parse().context("the stream's path has no port number")?;
        let is_allowed = port == self.kubelet_port || self.allow_ports.contains(&port);
        ensure!(is_allowed, "port {port} is not on the agent's allow-list; see holdfast install --allow-ports");
        Ok(port)
    }
}
