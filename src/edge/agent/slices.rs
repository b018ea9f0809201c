//! Passes the summaries of site-local EndpointSlices from a server to the kubelet proxy.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use crate::disk;
use crate::edge::summary_socket::Message;
use crate::k8s::site_slices::{self, SliceSummaries};
use crate::tunnel::transport::wire;

const LISTEN_RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub struct SliceRelay {
    path: PathBuf,
    summaries: watch::Sender<Message>,
    /// Set once a kubelet proxy has connected. A node without one gets no summaries.
    is_wanted: watch::Sender<bool>,
}

/// Takes the summaries of one control stream, and withdraws them when it is dropped.
pub struct Feed<'a>(&'a SliceRelay);

impl Feed<'_> {
    pub fn apply(&self, changes: SliceSummaries) {
        self.0
            .summaries
            .send_modify(|summaries| site_slices::apply_changes(summaries.get_or_insert_default(), changes));
    }
}

impl Drop for Feed<'_> {
    fn drop(&mut self) {
        self.0.summaries.send_replace(None);
    }
}

impl SliceRelay {
    pub fn new(path: PathBuf) -> Self {
        Self { path, summaries: watch::Sender::default(), is_wanted: watch::Sender::default() }
    }

    pub fn feed(&self) -> Feed<'_> {
        Feed(self)
    }

    pub async fn until_wanted(&self) {
        let _ = self.is_wanted.subscribe().wait_for(|is_wanted| *is_wanted).await;
    }

    /// Serves the socket. It never returns.
    pub async fn run(&self) {
        let mut has_logged = false;
        loop {
            if let Err(error) = self.serve().await
                && !std::mem::replace(&mut has_logged, true)
            {
                warn!(path = %self.path.display(), %error, "cannot listen, so the kubelet proxy watches all slices");
            }
            sleep(LISTEN_RETRY_INTERVAL).await;
        }
    }

    async fn serve(&self) -> io::Result<()> {
        let listener = listen(&self.path)?;
        let mut clients = JoinSet::new();
        loop {
            let (client, _) = listener.accept().await?;
            self.is_wanted.send_replace(true);
            while clients.try_join_next().is_some() {}
            clients.spawn(send_changes(client, self.summaries.subscribe()));
        }
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    disk::ignore_not_found(std::fs::remove_file(path))?;
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

async fn send_changes(mut client: UnixStream, mut summaries: watch::Receiver<Message>) -> anyhow::Result<()> {
    loop {
        let message = summaries.borrow_and_update().clone();
        wire::send(&mut client, &message).await?;
        tokio::select! {
            changed = summaries.changed() => changed?,
            // A client sends nothing, so it has gone.
            _ = client.read_u8() => return Ok(()),
        }
    }
}
