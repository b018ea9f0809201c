//! Connections to replicas. Each tells which agents it holds, and passes their streams on.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use super::dial::{self, Connection};
use super::link::{self, Incoming, Limits};
use super::wire::{self, Detail, Hello, path};
use super::{Address, Hub, relay};
use crate::cluster::Backoff;
use crate::cluster::replicas::Replicas;
use crate::pki::{Credentials, tls};

const DETAILS_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DETAILS: u32 = 32 << 20;

/// Connects to the replica at an address, and proves who calls.
pub type Dialer = Arc<dyn Fn(Address) -> BoxFuture<'static, anyhow::Result<Connection>> + Send + Sync>;

pub fn replica_dialer(credentials: Credentials) -> Dialer {
    Arc::new(move |address| {
        let (tls, hello) = (tls::replica(&credentials.borrow()), Hello { replica: true, ..Default::default() });
        Box::pin(async move { Ok(dial::greet(dial::direct(&address).await?, &address, tls, hello).await?.0) })
    })
}

/// Keeps a connection to every replica but this one.
pub async fn follow_peers(hub: Arc<Hub>, dial: Dialer, mut replicas: watch::Receiver<Replicas>) {
    let mut links = HashMap::new();
    loop {
        let wanted = replicas.borrow_and_update().clone();
        links.retain(|(name, address), _| wanted.get(name) == Some(address));
        for (name, address) in wanted.into_iter().filter(|(name, _)| hub.name.as_ref() != Some(name)) {
            links.entry((name.clone(), address)).or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(follow(hub.clone(), dial.clone(), name, address.into())))
            });
        }
        if replicas.changed().await.is_err() {
            return;
        }
    }
}

async fn follow(hub: Arc<Hub>, dial: Dialer, replica: String, address: Address) {
    // Soon, since agents find a restarted replica at once and are out of reach until this does too.
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
    let mut reported = false;
    loop {
        match dial(address.clone()).await {
            Ok(io) => {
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
    let (opener, connection) = link::open(io, Limits::PEER).await?;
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

/// Each node's newest session, from every replica that answers.
pub async fn all_details(hub: &Hub) -> HashMap<crate::cluster::NodeName, Detail> {
    let ask = async |peer: link::Opener| {
        let asking = async {
            anyhow::Ok(wire::receive::<Vec<Detail>>(&mut peer.open(path::DETAILS).await?, MAX_DETAILS).await?)
        };
        timeout(DETAILS_TIMEOUT, asking).await.ok().and_then(Result::ok).unwrap_or_default()
    };
    let mut details: Vec<_> =
        join_all(hub.peers().into_iter().map(ask)).await.into_iter().flatten().chain(hub.details()).collect();
    details.sort_by_key(|detail| detail.since);
    details.into_iter().map(|detail| (detail.node.clone(), detail)).collect()
}

/// Serves one stream that a replica or a gateway opened. A gateway may only dial.
pub(super) async fn serve(hub: Arc<Hub>, mut incoming: Incoming, is_gateway: bool) -> anyhow::Result<()> {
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
    if incoming.path() == path::DETAILS {
        let mut stream = incoming.accept()?;
        wire::send(&mut stream, &hub.details()).await?;
        return Ok(stream.shutdown().await?);
    }
    let wanted = incoming.path().to_owned();
    let target = wanted.strip_prefix(path::FORWARD).and_then(|rest| Some(rest.split_at(rest.find('/')?)));
    let Some((node, path)) = target.filter(|(_, path)| !is_gateway || path.starts_with(path::DIAL)) else {
        return incoming.refuse("this replica serves no such stream");
    };
    let node = node.into();
    let opened = tokio::select! {
        biased;
        opened = hub.open_here(&node, path) => opened,
        () = incoming.abandoned() => return Ok(()),
    };
    match opened {
        Ok(agent) => Ok(relay(incoming.accept()?, agent, &hub.closing).await?),
        Err(error) => incoming.refuse(&format!("{error:#}")),
    }
}
