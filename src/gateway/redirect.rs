//! The gateway's nftables table, which sends this host's connections to edge nodes' tunnel ports to the gateway.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use crate::accept;
use crate::keys::TUNNEL_PORTS;
use crate::tunnel::egress::Router;
use crate::tunnel::{Socket, thread};

/// Creating it first makes the deletion succeed whether or not it was there. One script is one transaction.
const CLEAR: &str = "table inet holdfast\ndelete table inet holdfast\n";
const GATHER: Duration = Duration::from_millis(200);
/// A firewall's reload may have flushed the table.
const REASSERT: Duration = Duration::from_secs(30);

pub async fn start(tasks: &mut JoinSet<()>, router: Arc<Router>) -> anyhow::Result<()> {
    let bind = |ip: IpAddr| std::net::TcpListener::bind((ip, 0));
    let v4 = bind(Ipv4Addr::LOCALHOST.into()).context("cannot listen on loopback")?;
    let mut doors = Vec::new();
    for listener in [v4].into_iter().chain(bind(Ipv6Addr::LOCALHOST.into())) {
        doors.push(listener.local_addr()?);
        listener.set_nonblocking(true)?;
        let (listener, router) = (thread::with(|| TcpListener::from_std(listener))?, router.clone());
        let accepting = async move { accept::each(|| listener.accept(), |(tcp, _)| serve(router.clone(), tcp)).await };
        thread::with(|| tasks.spawn(accepting));
    }
    let mut applied = BTreeSet::new();
    nft(&script(&doors, &applied)).await?;
    tasks.spawn(async move {
        let mut is_due = false;
        loop {
            let (change, wanted) = (router.next_change(), router.edge_addresses());
            if wanted != applied || is_due {
                match nft(&script(&doors, &wanted)).await {
                    Ok(()) => applied = wanted,
                    Err(error) => warn!(error = format!("{error:#}"), "cannot update the nftables table"),
                }
            }
            is_due = tokio::time::timeout(REASSERT, change).await.is_err();
            sleep(GATHER).await;
        }
    });
    Ok(())
}

pub async fn remove() -> anyhow::Result<()> {
    nft(CLEAR).await
}

async fn serve(router: Arc<Router>, tcp: TcpStream) {
    if let Some(target) = original_target(&tcp).filter(|target| TUNNEL_PORTS.contains(&target.port())) {
        router.serve_redirected(Socket::new(tcp), target).await;
    }
}

#[cfg(target_os = "linux")]
fn original_target(tcp: &TcpStream) -> Option<SocketAddr> {
    let socket = SockRef::from(tcp);
    if tcp.local_addr().ok()?.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() }.ok()?.as_socket()
}

#[cfg(not(target_os = "linux"))]
fn original_target(_: &TcpStream) -> Option<SocketAddr> {
    None
}

fn script(doors: &[SocketAddr], addresses: &BTreeSet<IpAddr>) -> String {
    let rules = doors.iter().filter_map(|door| {
        let of_family: Vec<_> =
            addresses.iter().filter(|ip| ip.is_ipv4() == door.is_ipv4()).map(IpAddr::to_string).collect();
        let (family, first, last) =
            (if door.is_ipv4() { "ip" } else { "ip6" }, TUNNEL_PORTS.start(), TUNNEL_PORTS.end());
        let rule = format!(
            "{family} daddr {{ {} }} tcp dport {first}-{last} redirect to :{}\n",
            of_family.join(", "),
            door.port()
        );
        (!of_family.is_empty()).then_some(rule)
    });
    let rules: String = rules.collect();
    format!("{CLEAR}table inet holdfast {{\nchain kubelets {{\ntype nat hook output priority -100\n{rules}}}\n}}\n")
}

async fn nft(script: &str) -> anyhow::Result<()> {
    let mut command = tokio::process::Command::new("nft");
    command.args(["-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().context("cannot run nft, which --port-record needs")?;
    // If it stops reading, its own message says why.
    let _ = child.stdin.take().context("nft has no input")?.write_all(script.as_bytes()).await;
    let output = child.wait_with_output().await?;
    ensure!(
        output.status.success(),
        "nft failed; it needs NET_ADMIN: {:.300}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
