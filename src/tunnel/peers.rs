//! Connections between replicas. Each tells the others which agents it holds, and passes their streams on.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use super::link::{self, Incoming};
use super::wire::{self, Hello, path};
use super::{Hub, dial};
use crate::cluster::Backoff;
use crate::cluster::replicas::Replicas;
use crate::pki::{Credentials, tls};

/// Keeps a connection to every replica but `this`.
pub async fn follow_peers(
    hub: Arc<Hub>,
    credentials: Credentials,
    this: String,
    mut replicas: watch::Receiver<Replicas>,
) {
    let mut links = HashMap::new();
    loop {
        let wanted = replicas.borrow_and_update().clone();
        links.retain(|(name, address), _| wanted.get(name) == Some(address));
        for (name, address) in wanted.into_iter().filter(|(name, _)| *name != this) {
            links.entry((name.clone(), address)).or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(follow(hub.clone(), credentials.clone(), name, address)))
            });
        }
        if replicas.changed().await.is_err() {
            return;
        }
    }
}

async fn follow(hub: Arc<Hub>, credentials: Credentials, replica: String, address: SocketAddr) {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
    let mut reported = false;
    loop {
        let tls = tls::replica(&credentials.borrow());
        match dial::connect(&address.into(), tls, Hello { replica: true, ..Default::default() }).await {
            Ok((io, _)) => {
                info!(replica, "connected to a replica");
                let Err(error) = mirror(&hub, io).await;
                info!(replica, reason = format!("{error:#}"), "lost a replica");
                backoff.reset();
                reported = false;
            }
            // A replica that was killed keeps its Lease for a while.
            Err(error) if std::mem::replace(&mut reported, true) => debug!(replica, %error, "cannot reach a replica"),
            Err(error) => warn!(replica, error = format!("{error:#}"), "cannot reach a replica"),
        }
        backoff.pause().await;
    }
}

pub(super) async fn mirror(hub: &Arc<Hub>, io: impl AsyncRead + AsyncWrite + Unpin) -> anyhow::Result<Infallible> {
    let (opener, connection) = link::open(io).await?;
    let rows = async {
        let mut stream = opener.open(path::SESSIONS).await?;
        let seat = hub.seat_peer(opener);
        loop {
            seat.apply(wire::receive(&mut stream, wire::SMALL).await?);
        }
    };
    tokio::select! {
        error = connection => Err(error),
        result = rows => result,
    }
}

/// Serves one stream that another replica opened.
pub(super) async fn serve(hub: Arc<Hub>, incoming: Incoming) -> anyhow::Result<()> {
    if incoming.path() == path::SESSIONS {
        let mut stream = incoming.accept()?;
        let (table, mut changes) = hub.table();
        for row in table {
            wire::send(&mut stream, &row).await?;
        }
        loop {
            wire::send(&mut stream, &changes.recv().await?).await?;
        }
    }
    let target = incoming.path().strip_prefix(path::FORWARD).and_then(|rest| Some(rest.split_at(rest.find('/')?)));
    let Some((node, path)) = target else { return incoming.refuse("this replica serves no such stream") };
    match hub.open_here(&node.into(), path).await {
        Ok(mut agent) => Ok(tokio::io::copy_bidirectional(&mut incoming.accept()?, &mut agent).await.map(drop)?),
        Err(error) => incoming.refuse(&format!("{error:#}")),
    }
}
