//! Lets the agent reach the IP address of the tunnel's load balancer.
//!
//! kube-proxy runs on edge nodes too. It rewrites a load balancer's IP address to the addresses of the Service's pods,
//! which an edge node cannot reach. Only the first NAT rule that matches a connection applies, so while the agent
//! connects, a rule ahead of kube-proxy's maps the destination of its marked sockets to itself.

use tracing::warn;

use crate::net::nftables::Table;
use crate::net::tcp::{FIREWALL_MARK, connect_marked};
use crate::net::{Address, Socket};
use crate::tunnel::transport::dial::CONNECT_TIMEOUT;

/// kube-proxy's chains have the priority -100.
const PRIORITY: i32 = -120;

pub struct KubeProxyBypass(Table);

impl KubeProxyBypass {
    /// Adds the rule. If that fails, the agent should dial as usual, since another of its addresses may work.
    pub async fn start() -> Option<Self> {
        let add_rule = async {
            // The name is unique, because a node setup Job can dial at the same time as the agent.
            let mut table = Table::create(&format!("holdfast_dial_{:08x}", fastrand::u32(..))).await?;
            let keep_destination = |family| format!("meta mark {FIREWALL_MARK} dnat {family} to {family} daddr;");
            let rules = keep_destination("ip") + &keep_destination("ip6");
            table.replace(&format!("chain output {{ type nat hook output priority {PRIORITY}; {rules} }};")).await?;
            anyhow::Ok(Self(table))
        };
        add_rule.await.inspect_err(|error| warn!(error = format!("{error:#}"), "cannot bypass kube-proxy")).ok()
    }

    pub async fn connect(&self, address: &Address) -> anyhow::Result<Socket> {
        Ok(Socket::new(connect_marked((address.host.as_str(), address.port), CONNECT_TIMEOUT).await?))
    }

    /// Removes the rule. A connection that is open keeps its destination.
    pub async fn stop(self) {
        if let Err(error) = self.0.remove().await {
            warn!(error = format!("{error:#}"), "cannot remove the rule that bypasses kube-proxy");
        }
    }
}
