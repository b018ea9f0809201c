//! The node's ports that the tunnel may reach. The list is the node's own, so a server cannot widen it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio_util::sync::CancellationToken;

use crate::keys;
use crate::tunnel::link::Incoming;
use crate::tunnel::wire::path;
use crate::tunnel::{Socket, connect_tcp, relay};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Ports {
    /// The kubelet's port
    #[arg(long, value_name = "PORT", env = "HOLDFAST_KUBELET_PORT", default_value_t = keys::KUBELET_PORT)]
    kubelet_port: u16,
    /// Further ports of this node that the tunnel may reach, such as 9100,9256
    #[arg(long, value_name = "PORTS", env = "HOLDFAST_ALLOW_PORTS", default_value = "", hide_default_value = true, value_parser = keys::ports)]
    allow_ports: std::collections::BTreeSet<u16>,
    /// The node's address, for a program that does not listen on loopback
    #[arg(long, value_name = "IP", env = "NODE_IP")]
    node_ip: Option<IpAddr>,
}

impl Ports {
    pub async fn serve(&self, incoming: Incoming) -> anyhow::Result<()> {
        match self.dial(incoming.path().trim_start_matches(path::DIAL)).await {
            Ok(socket) => Ok(relay(incoming.accept()?, socket, &CancellationToken::new()).await?),
            Err(error) => incoming.refuse(&format!("{error:#}")),
        }
    }

    pub async fn dial(&self, wanted: &str) -> anyhow::Result<Socket> {
        let port =
            if wanted == path::KUBELET { self.kubelet_port } else { wanted.parse().context("no port is named")? };
        let is_allowed = port == self.kubelet_port || self.allow_ports.contains(&port);
        ensure!(is_allowed, "port {port} is not on the agent's allow-list; see holdfast install --allow-ports");
        let ips = self.node_ip.into_iter().chain([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
        let mut first_error = None;
        for address in ips.map(|ip| SocketAddr::new(ip, port)) {
            match connect_tcp(address, CONNECT_TIMEOUT).await {
                Ok(tcp) => return Ok(Socket::new(tcp)),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
        anyhow::bail!(
            "nothing answers on port {port}: {}",
            first_error.map(|error| error.to_string()).unwrap_or_default()
        )
    }
}
