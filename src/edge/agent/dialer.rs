//! Opens an authenticated connection from the agent to a server.
//!
//! The dialer tries the known tunnel addresses in random order until one works, and does not wait for one that is slow to
//! answer. It reads the addresses, the CA and the credential from their files on every attempt, because the kubelet
//! renews those files.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use rustls::ClientConfig;
use tracing::info;

use super::kube_proxy_bypass::KubeProxyBypass;
use crate::keys;
use crate::net::counted::TrafficCounter;
use crate::net::proxy::Proxy;
use crate::net::tcp::first_success;
use crate::net::{Address, Socket};
use crate::pki::{Roots, TlsFiles, read_file, tls};
use crate::tunnel::transport::dial;
use crate::tunnel::transport::wire::Hello;

/// The flags that say where the servers are, and how the agent authenticates to them.
#[derive(clap::Args)]
pub struct Dialer {
    /// Directory with the files ca.crt and tunnel-address, as in the ConfigMap holdfast-connection
    #[arg(long, value_name = "DIR", default_value = "/etc/holdfast/connection")]
    connection_dir: PathBuf,
    /// Addresses to dial instead of those in that directory's tunnel-address
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    tunnel_address: Vec<Address>,
    /// File with the pod's service account token for the audience holdfast.dev/tunnel
    #[arg(long, value_name = "FILE", default_value = "/etc/holdfast/credential/token")]
    token_file: PathBuf,
    /// Files with the kubelet's client certificate and key, such as kubelet-client-current.pem, to use instead of a
    /// token
    #[arg(long, value_name = "FILE", conflicts_with = "token_file")]
    kubelet_certificate: Vec<PathBuf>,
    /// Reach a load balancer's IP address itself, where kube-proxy would substitute a pod's; this needs NET_ADMIN
    #[arg(long, env = "HOLDFAST_BYPASS_KUBE_PROXY")]
    bypass_kube_proxy: bool,
}

/// What the agent authenticates with: either a token, or a client certificate inside `tls`.
struct Credentials {
    token: Option<String>,
    tls: ClientConfig,
}

impl Dialer {
    /// Connects to a server, and authenticates as this node.
    pub(super) async fn connect(&self, traffic: &TrafficCounter) -> anyhow::Result<dial::Connection> {
        let credentials = self.credentials()?;
        let authenticate = |socket, address: Address| {
            let tls = credentials.tls.clone();
            let hello = Hello { token: credentials.token.clone(), ..Default::default() };
            async move {
                let (connection, node) = dial::greet(traffic.count(socket), &address, tls, hello).await?;
                info!(%address, node, "connected");
                Ok(connection)
            }
        };
        self.try_each_address(authenticate).await
    }

    /// Checks that a server can be reached, without authenticating. Returns the time on that server's clock.
    pub async fn probe(&self, traffic: Option<&TrafficCounter>) -> anyhow::Result<Timestamp> {
        let ask_for_time = |socket, address| async move {
            let socket = if let Some(traffic) = traffic { traffic.count(socket) } else { socket };
            dial::probe(socket, &address, self.anonymous_tls()?).await
        };
        self.try_each_address(ask_for_time).await
    }

    fn credentials(&self) -> anyhow::Result<Credentials> {
        if self.kubelet_certificate.is_empty() {
            let token = read_file(&self.token_file)?.trim().to_owned();
            return Ok(Credentials { token: Some(token), tls: self.anonymous_tls()? });
        }

        // The certificate and the key may be in any of the files, so both are looked for in all of them.
        let contents = self.kubelet_certificate.iter().map(|file| read_file(file));
        let pem = contents.collect::<anyhow::Result<Vec<_>>>()?.join("\n");
        let files = TlsFiles { chain: pem.clone(), key: pem, ca: self.read_ca()? };
        let tls = tls::client_from_files(&files).context("cannot use ca.crt with the kubelet's certificate")?;
        Ok(Credentials { token: None, tls })
    }

    /// A TLS configuration that verifies the server and presents no client certificate.
    fn anonymous_tls(&self) -> anyhow::Result<ClientConfig> {
        let roots = Roots::from_pem(&self.read_ca()?).context("cannot use ca.crt")?;
        Ok(tls::client_without_certificate(&roots))
    }

    fn read_ca(&self) -> anyhow::Result<String> {
        read_file(&self.connection_dir.join(keys::entry::CA))
    }

    fn addresses(&self) -> anyhow::Result<Vec<Address>> {
        if !self.tunnel_address.is_empty() {
            return Ok(self.tunnel_address.clone());
        }

        let published = read_file(&self.connection_dir.join(keys::entry::TUNNEL_ADDRESS))?;
        let addresses = Address::list(&published).map_err(anyhow::Error::msg)?;
        ensure!(!addresses.is_empty(), "no tunnel address is known; give one to holdfast install --tunnel-address");
        Ok(addresses)
    }

    /// Runs `handshake` on a socket to one address after another, and returns the first success.
    async fn try_each_address<T, F>(&self, handshake: impl Fn(Socket, Address) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let mut untried = self.addresses()?;
        fastrand::shuffle(&mut untried);

        let mut failures = Vec::new();
        loop {
            // Only the sockets are opened side by side. Two handshakes at once would make two sessions.
            let (opened, mut failed) = self.open_first_socket(&untried).await;
            let is_last_round = opened.is_none();
            if let Some((address, socket)) = opened {
                match handshake(socket, address.clone()).await {
                    Ok(value) => return Ok(value),
                    Err(error) => failed.push((address, error)),
                }
            }

            for (address, error) in failed {
                untried.retain(|other| *other != address);
                failures.push(format!("{address}: {error:#}"));
            }
            if is_last_round || untried.is_empty() {
                // Sorting makes the same failures give the same message, which is then logged only once.
                failures.sort();
                bail!(failures.join("; "));
            }
        }
    }

    /// Returns the socket to the address that answers first, and the addresses that had failed by then.
    async fn open_first_socket(
        &self,
        addresses: &[Address],
    ) -> (Option<(Address, Socket)>, Vec<(Address, anyhow::Error)>) {
        let bypass = if self.bypass_kube_proxy { KubeProxyBypass::start().await } else { None };

        let open = async |address: &Address| match (Proxy::from_env(address)?, &bypass) {
            (None, Some(bypass)) => bypass.connect(address).await,
            (proxy, _) => dial::through(proxy, address).await,
        };
        let attempts = addresses.iter().map(|address| async {
            match open(address).await {
                Ok(socket) => Ok((address.clone(), socket)),
                Err(error) => Err((address.clone(), error)),
            }
        });

        let mut failed = Vec::new();
        let opened = first_success(attempts.collect(), |failure| failed.push(failure)).await;
        if let Some(bypass) = bypass {
            bypass.stop().await;
        }
        (opened, failed)
    }
}
