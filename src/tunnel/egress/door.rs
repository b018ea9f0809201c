//! The listeners for kube-apiserver. Whoever gets through one can reach what kube-apiserver can.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsStream};
use tracing::{info, warn};

use super::{Options, Router};
use crate::accept;
use crate::pki::{Roots, TlsFiles, tls};
use crate::tunnel::Socket;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 1000;

pub(super) fn open(tasks: &mut JoinSet<()>, options: Options, router: &Arc<Router>) -> anyhow::Result<()> {
    if let Some(path) = options.socket {
        let door = UnixDoor::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        info!(socket = %path.display(), "listening for kube-apiserver");
        let router = router.clone();
        tasks.spawn(
            async move { accept::each(|| door.accept(), |caller| router.clone().serve(Socket::new(caller))).await },
        );
    }
    if let Some((address, folder)) = options.listen.zip(options.listen_tls_dir) {
        let listener = std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let (listener, router) = (TcpListener::from_std(listener)?, router.clone());
        let guard = Arc::new(Guard { folder, names: options.client_name, handshakes: Semaphore::new(MAX_HANDSHAKES) });
        guard.settings().context("cannot use --listen-tls-dir")?;
        info!(%address, "listening for kube-apiserver");
        let serve = move |(tcp, from)| {
            let (guard, router) = (guard.clone(), router.clone());
            async move {
                match guard.admit(tcp).await {
                    Ok(caller) => router.serve(caller).await,
                    Err(error) => warn!(%from, reason = format!("{error:#}"), "refused an egress connection"),
                }
            }
        };
        tasks.spawn(async move { accept::each(|| listener.accept(), serve).await });
    }
    Ok(())
}

/// A socket file for this user alone, which goes when this does.
struct UnixDoor {
    listener: UnixListener,
    path: PathBuf,
    owner: u32,
}

impl UnixDoor {
    fn bind(path: &Path) -> anyhow::Result<Self> {
        if let Ok(found) = path.symlink_metadata() {
            ensure!(found.file_type().is_socket(), "something other than a socket is there");
            ensure!(std::os::unix::net::UnixStream::connect(path).is_err(), "another program listens there");
            std::fs::remove_file(path)?;
        }
        path.parent().map(std::fs::create_dir_all).transpose()?;
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
        Ok(Self { listener, path: path.into(), owner: path.metadata()?.uid() })
    }

    async fn accept(&self) -> io::Result<UnixStream> {
        let (caller, _) = self.listener.accept().await?;
        // The file was open to others for an instant.
        match caller.peer_cred()?.uid() {
            uid if uid == 0 || uid == self.owner => Ok(caller),
            uid => Err(io::Error::other(format!("user {uid} may not use the socket"))),
        }
    }
}

impl Drop for UnixDoor {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

struct Guard {
    folder: PathBuf,
    names: Vec<String>,
    handshakes: Semaphore,
}

impl Guard {
    /// Read for each connection, so that a renewal needs no restart.
    fn settings(&self) -> anyhow::Result<(TlsAcceptor, Roots)> {
        let files = TlsFiles::read(&self.folder)?;
        Ok((Arc::new(tls::server_of(&files)?).into(), Roots::from_pem(&files.ca).context("cannot use ca.crt")?))
    }

    async fn admit(&self, tcp: TcpStream) -> anyhow::Result<Socket> {
        let _turn =
            self.handshakes.try_acquire().with_context(|| format!("{MAX_HANDSHAKES} handshakes are under way"))?;
        let (acceptor, roots) = self.settings()?;
        let io = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tcp)).await.context("no TLS handshake in time")??;
        let verdict = roots.verify_client(io.get_ref().1.peer_certificates().unwrap_or_default()).and_then(|subject| {
            // The cluster's own CA also signs for edge nodes.
            let is_kubelet = subject.organizations.iter().any(|group| group == "system:nodes");
            let is_named = self.names.is_empty() || self.names.contains(&subject.common_name);
            ensure!(is_named && !is_kubelet, "{:?} may not use this listener", subject.common_name);
            Ok(())
        });
        let mut caller = Socket::new(TlsStream::from(io));
        if let Err(error) = &verdict {
            let refusing =
                async { drop((caller.read_target().await, caller.refuse(403, &format!("{error:#}")).await)) };
            let _ = timeout(HANDSHAKE_TIMEOUT, refusing).await;
        }
        verdict.map(|()| caller)
    }
}
