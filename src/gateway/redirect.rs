//! Captures connections to edge nodes with nftables, for callers that know nothing of the gateway.
//!
//! A table on the host changes the destination of those connections to one of the gateway's listeners. The listener
//! asks the kernel for each connection's original destination, and passes it to the [`Router`].

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{Instrument, info_span};

use super::node_scope::NodeScope;
use super::rules::Rules;
use crate::keys::{GATEWAY_PORT, TUNNEL_PORTS};
use crate::net::nftables::Table;
use crate::net::{Socket, accept, thread};
use crate::tunnel::egress::Router;

/// The two kinds of gateway have a table each, so both can run on one host.
const DAEMON_SET_TABLE: &str = "holdfast_gateway";
const PORT_OVERRIDE_TABLE: &str = "holdfast";
/// The delay after a change, so that a burst of changes needs only one update.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(200);
/// The table is rewritten after this long without a change. On an old kernel, a reload of the firewall may flush it.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);

pub struct Redirect {
    router: Arc<Router>,
    table: Table,
    listeners: Vec<SocketAddr>,
    ports: BTreeSet<u16>,
    /// `None` if only the host's own connections are redirected.
    scope: Option<NodeScope>,
}

impl Redirect {
    /// For the gateway DaemonSet: redirects the connections of a node and its pods to `ports`.
    pub async fn for_node(
        tasks: &mut JoinSet<()>,
        router: Arc<Router>,
        scope: NodeScope,
        node_ips: &[IpAddr],
        ports: BTreeSet<u16>,
    ) -> anyhow::Result<Self> {
        let listen = |ip: &IpAddr| start_listener(tasks, (*ip, GATEWAY_PORT).into(), router.clone());
        let listeners = node_ips.iter().map(listen).collect::<anyhow::Result<_>>()?;
        Ok(Self { router, table: Table::create(DAEMON_SET_TABLE).await?, listeners, ports, scope: Some(scope) })
    }

    /// For `--port-record` alone: redirects this host's connections to the ports of the kubelet port override.
    pub async fn for_port_override(tasks: &mut JoinSet<()>, router: Arc<Router>) -> anyhow::Result<Self> {
        let mut listeners = vec![start_listener(tasks, (Ipv4Addr::LOCALHOST, 0).into(), router.clone())?];
        // The host may have no IPv6.
        listeners.extend(start_listener(tasks, (Ipv6Addr::LOCALHOST, 0).into(), router.clone()).ok());

        let table = Table::create(PORT_OVERRIDE_TABLE).await?;
        Ok(Self { router, table, listeners, ports: TUNNEL_PORTS.collect(), scope: None })
    }

    /// Keeps the table up to date, and calls `on_current` whenever it is. It returns only with an error.
    pub async fn keep_current(&mut self, on_current: impl Fn()) -> anyhow::Result<()> {
        let mut applied = None;
        loop {
            // Subscribe before reading, so that no change is missed.
            let routes_changed = self.router.next_change();
            let desired = self.desired_rules();

            if applied.as_ref() != Some(&desired) {
                let span = info_span!("reconcile_nftables", addresses = desired.destinations.len());
                self.table.replace(&desired.render(&self.listeners)).instrument(span).await?;
                applied = Some(desired);
            }
            if self.router.has_synced() {
                on_current();
            }

            let scope_changed = async {
                match &mut self.scope {
                    Some(scope) => scope.changed().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = routes_changed => {}
                () = scope_changed => {}
                () = sleep(RESYNC_INTERVAL) => applied = None,
                () = self.table.until_lost() => applied = None,
            }
            sleep(DEBOUNCE_DELAY).await;
        }
    }

    fn desired_rules(&mut self) -> Rules {
        let mut rules =
            Rules { destinations: self.router.edge_addresses(), ports: self.ports.clone(), pod_sources: Vec::new() };
        if let Some(scope) = &mut self.scope {
            scope.narrow(&mut rules);
        }
        rules
    }

    /// Removes the table, after which connections take the host's own routes again.
    pub async fn stop(self) -> anyhow::Result<()> {
        self.table.remove().await
    }
}

/// Serves redirected connections on the tunnel thread. Returns the listener's address.
fn start_listener(tasks: &mut JoinSet<()>, address: SocketAddr, router: Arc<Router>) -> anyhow::Result<SocketAddr> {
    let listener = std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    let address = listener.local_addr()?;
    listener.set_nonblocking(true)?;
    let listener = thread::with(|| TcpListener::from_std(listener))?;

    let serve = move |(tcp, _): (TcpStream, _)| {
        // A connection that was made to the listener itself leads nowhere.
        let target = original_destination(&tcp).filter(|target| *target != address);
        let router = router.clone();
        async move {
            if let Some(target) = target {
                router.serve_redirected(Socket::new(tcp), target).await;
            }
        }
    };
    thread::with(|| tasks.spawn(async move { accept::each(|| listener.accept(), serve).await }));
    Ok(address)
}

/// The address that the client dialled, before nftables redirected the connection.
#[cfg(target_os = "linux")]
fn original_destination(tcp: &TcpStream) -> Option<SocketAddr> {
    let socket = socket2::SockRef::from(tcp);
    let is_ipv4 = tcp.local_addr().ok()?.is_ipv4();
    let destination = if is_ipv4 { socket.original_dst_v4() } else { socket.original_dst_v6() };
    destination.ok()?.as_socket()
}

#[cfg(not(target_os = "linux"))]
fn original_destination(_: &TcpStream) -> Option<SocketAddr> {
    None
}
