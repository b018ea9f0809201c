//! The protocol with which the kubelet proxies of a site tell each other about their pods.
//!
//! Each proxy connects to each neighbour. Both ends present their kubelets' client certificates, and check that the
//! other is a member of the site. The neighbour then sends a [`Message`] at least every second.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tracing::{debug, info, instrument, warn};

use super::kubelet_connection::KubeletConnection;
use super::{CONNECT_TIMEOUT, MIN_VIEW_INTERVAL, SiteState};
use crate::edge::kubelet_proxy::credentials::KubeletCredentials;
use crate::edge::pod_state::PodStates;
use crate::k8s::NodeName;
use crate::k8s::site::Neighbour;
use crate::net::per_address::PerAddress;
use crate::net::{accept, connect_tcp};
use crate::pki::{Roots, TlsFiles, tls};
use crate::tunnel::transport::wire;

pub const PORT: u16 = 10274;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// For each step, and between two messages.
const TIMEOUT: Duration = Duration::from_secs(3);
const RECONNECT_DELAY: Duration = Duration::from_millis(500);
const BIND_RETRY_DELAY: Duration = Duration::from_secs(10);
/// Enough for a thousand pods.
const MAX_MESSAGE_SIZE: u32 = 256 << 10;
/// A neighbour that has rebooted connects again before its old connection has timed out.
const MAX_CONNECTIONS_PER_NEIGHBOUR: usize = 4;

/// Neighbours can run different releases. So fields and variants may be added, but never changed.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
enum Message {
    /// The first message, which is repeated after each change. `None` means that the kubelet bypasses the proxy.
    Pods { pods: Option<PodStates> },
    /// Nothing has changed. A message from a newer release is read as this too.
    #[serde(other)]
    Heartbeat,
}

/// Both ends of the protocol.
pub struct Reports {
    pub site: Arc<SiteState>,
    pub credentials: Arc<KubeletCredentials>,
}

impl Reports {
    /// Serves this node's reports. The port is open only while the node has neighbours. It never returns.
    pub async fn serve(self: Arc<Self>) {
        let mut members = self.site.members.subscribe();
        let limit = PerAddress::<()>::new(MAX_CONNECTIONS_PER_NEIGHBOUR);
        loop {
            let _ = members.wait_for(|site| !site.neighbours.is_empty()).await;
            let socket = match listen().await {
                Ok(socket) => socket,
                Err(error) => {
                    warn!(%error, port = PORT, "cannot listen for the node's neighbours; retrying");
                    sleep(BIND_RETRY_DELAY).await;
                    continue;
                }
            };

            let serve_one = |(tcp, peer): (TcpStream, SocketAddr)| {
                let address = peer.ip().to_canonical();
                let (reports, slot) = (self.clone(), limit.admit(address));
                async move {
                    let Some(_slot) = slot else { return };
                    let Err(error) = reports.send_to(tcp, address).await;
                    debug!(%address, error = format!("{error:#}"), "stopped reporting");
                }
            };
            tokio::select! {
                () = accept::each(|| socket.accept(), serve_one) => {}
                _ = members.wait_for(|site| site.neighbours.is_empty()) => {}
            }
        }
    }

    async fn send_to(&self, tcp: TcpStream, address: IpAddr) -> anyhow::Result<Infallible> {
        let neighbours_at_address = || {
            let site = self.site.members.borrow();
            let at_address = site.neighbours.iter().filter(|neighbour| neighbour.addresses.contains(&address));
            at_address.map(|neighbour| neighbour.name.clone()).collect::<Vec<_>>()
        };
        ensure!(!neighbours_at_address().is_empty(), "no neighbour has this address");

        tcp.set_nodelay(true)?;
        let files = self.tls_files()?;
        let acceptor = TlsAcceptor::from(Arc::new(tls::server_from_files(&files)?));
        let mut io = timeout(TIMEOUT, acceptor.accept(tcp)).await??;
        let caller = node_of(io.get_ref().1.peer_certificates(), &files)?;

        let mut views = self.site.subscribe();
        let mut sent = None;
        loop {
            ensure!(neighbours_at_address().contains(&caller), "{caller} is not a neighbour at this address");

            let states = self.site.pods().states();
            let is_news = sent.replace(states.clone()).as_ref() != Some(&states);
            let message = if is_news { Message::Pods { pods: states.as_deref().cloned() } } else { Message::Heartbeat };
            timeout(TIMEOUT, wire::send(&mut io, &message)).await??;

            let _ = timeout(HEARTBEAT_INTERVAL, views.changed()).await;
        }
    }

    /// Keeps the site's state informed about one neighbour. It never returns.
    #[instrument(name = "neighbour", skip_all, fields(node = %neighbour.name))]
    pub async fn follow(self: Arc<Self>, neighbour: Neighbour) {
        tokio::join!(self.follow_proxy(&neighbour), self.follow_kubelet(&neighbour));
    }

    async fn follow_proxy(&self, neighbour: &Neighbour) {
        let mut last_logged_error = String::new();
        loop {
            let Err(error) = self.receive_from(neighbour, &mut last_logged_error).await;
            self.site.update_peer(&neighbour.name, |peer| peer.note_proxy_lost(Instant::now()));

            // A repeated error is logged once, because a neighbour can be off for weeks.
            let error = format!("{error:#}");
            if error != last_logged_error {
                warn!(error, "the neighbour does not report its pods");
                last_logged_error = error;
            }
            sleep(RECONNECT_DELAY).await;
        }
    }

    async fn receive_from(&self, neighbour: &Neighbour, last_logged_error: &mut String) -> anyhow::Result<Infallible> {
        let tcp = connect_tcp(&neighbour.socket_addresses(PORT)[..], CONNECT_TIMEOUT).await?;
        let files = self.tls_files()?;
        let connector = TlsConnector::from(Arc::new(tls::peer_client(&files)?));
        let server_name = tcp.peer_addr()?.ip().into();
        let mut io = timeout(TIMEOUT, connector.connect(server_name, tcp)).await??;

        let node = node_of(io.get_ref().1.peer_certificates(), &files)?;
        ensure!(node == neighbour.name, "node {node} answers at its address");

        loop {
            let message = timeout(TIMEOUT, wire::receive(&mut io, MAX_MESSAGE_SIZE)).await;
            if let Message::Pods { pods } = message.context("it has gone silent")?.context("it has hung up")? {
                self.site.update_peer(&neighbour.name, |peer| peer.note_report(pods));
                // No honest neighbour sends reports faster than this.
                sleep(MIN_VIEW_INTERVAL / 2).await;
            }
            if !std::mem::take(last_logged_error).is_empty() {
                info!("the neighbour reports its pods again");
            }
        }
    }

    async fn follow_kubelet(&self, neighbour: &Neighbour) {
        let addresses = neighbour.socket_addresses(neighbour.kubelet_port);
        let note = |is_connected| self.site.update_peer(&neighbour.name, |peer| peer.note_kubelet(is_connected));
        loop {
            if let Ok(connection) = KubeletConnection::open(&addresses).await {
                note(true);
                connection.until_kubelet_stops().await;
            }
            note(false);
            sleep(RECONNECT_DELAY).await;
        }
    }

    fn tls_files(&self) -> anyhow::Result<TlsFiles> {
        let identity = self.credentials.newest()?.identity;
        Ok(TlsFiles { chain: identity.chain.clone(), key: identity.key.clone(), ca: self.credentials.upstream.ca()? })
    }
}

/// Listens on every address, because the node may get its own only later.
async fn listen() -> std::io::Result<TcpListener> {
    let addresses = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)), (Ipv4Addr::UNSPECIFIED, PORT).into()];
    TcpListener::bind(&addresses[..]).await
}

/// Dates are not checked. A site must keep working when a clock is wrong, and when a certificate cannot be renewed.
fn node_of(chain: Option<&[CertificateDer]>, own: &TlsFiles) -> anyhow::Result<NodeName> {
    let subject = Roots::from_pem(&own.ca)?.verify_client_at_any_date(chain.unwrap_or_default())?;
    Ok(subject.kubelet_node().context("the certificate is not a kubelet's")?.into())
}
