//! The connections from a replica or a gateway to the replicas.
//!
//! The client side, [`follow_peers`], dials every other replica and copies its session table into the local registry.
//! The server side, [`serve`], sends that table, reports the details of sessions, and forwards streams to local agents.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug, debug_span, info, info_span, warn};

use super::{SessionRegistry, Subscription};
use crate::k8s::replicas::Replicas;
use crate::k8s::{Backoff, NodeName, keep_running};
use crate::net::{Address, relay};
use crate::pki::{Credentials, tls};
use crate::tunnel::transport::dial::{self, Connection};
use crate::tunnel::transport::http2::{self, Incoming, Limits, Opener, StreamRejected};
use crate::tunnel::transport::wire::{self, Hello, SessionDetail, path};

/// Reconnects are quick, because agents find a restarted replica at once and are unreachable until this process does.
const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(100);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(1);
const DETAILS_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DETAILS_SIZE: u32 = 32 << 20;

/// Connects to the replica at an address, and authenticates to it.
pub type Dialer = Arc<dyn Fn(Address) -> BoxFuture<'static, anyhow::Result<Connection>> + Send + Sync>;

/// What is at the client end of a connection that is not an agent's.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::tunnel) enum PeerKind {
    /// It may open any stream to an agent.
    Replica,
    /// Of an agent's streams, it may open only [`path::DIAL`].
    Gateway,
}

/// The [`Dialer`] of a replica, which authenticates with its serving certificate.
pub fn replica_dialer(credentials: Credentials) -> Dialer {
    Arc::new(move |address| {
        let tls = tls::replica_client(&credentials.borrow());
        let hello = Hello { replica: true, ..Default::default() };
        Box::pin(async move {
            let socket = dial::direct(&address).await?;
            let (connection, _name) = dial::greet(socket, &address, tls, hello).await?;
            Ok(connection)
        })
    })
}

/// Keeps a connection to every replica in `replicas`, except this one.
pub async fn follow_peers(registry: Arc<SessionRegistry>, dial: Dialer, mut replicas: watch::Receiver<Replicas>) {
    // Removing a task from this map aborts it.
    let mut tasks = HashMap::new();
    loop {
        let current = replicas.borrow_and_update().clone();
        tasks.retain(|(name, address), _| current.get(name) == Some(address));

        for (name, address) in current {
            if registry.replica_name.as_ref() == Some(&name) {
                continue;
            }
            tasks.entry((name.clone(), address)).or_insert_with(|| {
                let (registry, dial) = (registry.clone(), dial.clone());
                let follow = move || follow_peer(registry.clone(), dial.clone(), name.clone(), address.into());
                AbortOnDropHandle::new(tokio::spawn(keep_running("peer", follow)))
            });
        }

        if replicas.changed().await.is_err() {
            return;
        }
    }
}

/// Keeps a connection to one replica, and reconnects forever.
async fn follow_peer(registry: Arc<SessionRegistry>, dial: Dialer, replica: String, address: Address) {
    let mut backoff = Backoff::new(MIN_RECONNECT_DELAY, MAX_RECONNECT_DELAY);
    let mut has_warned = false;
    loop {
        let span = info_span!("peer_connection", replica, %address);
        match dial(address.clone()).instrument(span.clone()).await {
            Ok(io) => {
                span.in_scope(|| info!(replica, "connected to a replica"));
                // This drives the connection, so it stays outside the span, which would be entered for every chunk.
                let Err(error) = mirror_sessions(&registry, io).await;
                span.in_scope(|| info!(replica, reason = format!("{error:#}"), "lost the connection to a replica"));
                backoff.reset();
                has_warned = false;
            }
            // A replica that was killed keeps its Lease for a while, so only the first failure is a warning.
            Err(error) if has_warned => span.in_scope(|| debug!(replica, %error, "cannot reach a replica")),
            Err(error) => {
                span.in_scope(|| warn!(replica, error = format!("{error:#}"), "cannot reach a replica"));
                has_warned = true;
            }
        }
        backoff.sleep().await;
    }
}

/// Drives a connection to a replica, and keeps a copy of its session table in `registry` until the connection fails.
pub(in crate::tunnel) async fn mirror_sessions(
    registry: &Arc<SessionRegistry>,
    io: impl AsyncRead + AsyncWrite + Unpin,
) -> anyhow::Result<Infallible> {
    let (opener, connection) = http2::open(io, Limits::PEER).await?;
    let apply_events = async {
        let mut stream = opener.open(path::SESSIONS).await?;
        let peer = registry.register_peer(opener);
        loop {
            let event = wire::receive(&mut stream, wire::MAX_MESSAGE_SIZE).await?;
            peer.apply(event);
        }
    };

    tokio::select! {
        error = connection => Err(error),
        result = apply_events => result,
    }
}

/// Describes each node's newest session. A replica that does not answer in time is left out.
pub async fn all_details(registry: &SessionRegistry) -> HashMap<NodeName, SessionDetail> {
    let requests = registry.peer_openers().into_iter().map(|peer| timeout(DETAILS_TIMEOUT, fetch_details(peer)));
    let mut details = Vec::new();
    for response in join_all(requests).await {
        if let Ok(Ok(peer_details)) = response {
            details.extend(peer_details);
        }
    }
    details.extend(registry.local_details());

    // In the map, a node's later session overwrites its earlier one.
    details.sort_by_key(|detail| detail.since);
    details.into_iter().map(|detail| (detail.node.clone(), detail)).collect()
}

async fn fetch_details(peer: Opener) -> anyhow::Result<Vec<SessionDetail>> {
    let mut stream = peer.open(path::DETAILS).await?;
    Ok(wire::receive(&mut stream, MAX_DETAILS_SIZE).await?)
}

/// Serves one stream that a replica or a gateway has opened.
pub(in crate::tunnel) async fn serve(
    registry: Arc<SessionRegistry>,
    incoming: Incoming,
    peer: PeerKind,
) -> anyhow::Result<()> {
    let span = debug_span!("peer_request", path = incoming.path());
    match incoming.path() {
        path::SESSIONS => send_session_events(&registry, incoming).instrument(span).await,
        path::DETAILS => send_details(&registry, incoming).instrument(span).await,
        _ => forward(&registry, incoming, peer, span).await,
    }
}

/// Sends this replica's session table, and then each change to it.
async fn send_session_events(registry: &SessionRegistry, incoming: Incoming) -> anyhow::Result<()> {
    let mut stream = incoming.accept()?;
    let Subscription { snapshot, mut changes } = registry.subscribe();
    for event in snapshot {
        wire::send(&mut stream, &event).await?;
    }
    loop {
        let event = changes.recv().await?;
        wire::send(&mut stream, &event).await?;
    }
}

async fn send_details(registry: &SessionRegistry, incoming: Incoming) -> anyhow::Result<()> {
    let mut stream = incoming.accept()?;
    wire::send(&mut stream, &registry.local_details()).await?;
    Ok(stream.shutdown().await?)
}

/// Relays a stream to an agent on this replica. `span` covers only opening it, so that no chunk has to enter a span.
async fn forward(
    registry: &SessionRegistry,
    mut incoming: Incoming,
    peer: PeerKind,
    span: tracing::Span,
) -> anyhow::Result<()> {
    let Some(target) = ForwardTarget::parse(incoming.path()).filter(|target| target.is_allowed_for(peer)) else {
        return incoming.reject("this replica serves no such stream");
    };

    let opened = tokio::select! {
        biased;
        opened = registry.open_local(&target.node, &target.path).instrument(span) => opened,
        () = incoming.cancelled() => return Ok(()),
    };
    match opened {
        Ok(agent_stream) => Ok(relay(incoming.accept()?, agent_stream, &registry.closing).await?),
        Err(error) if error.is::<StreamRejected>() => incoming.reject(&format!("{error:#}")),
        Err(error) => incoming.fail(&format!("{error:#}")),
    }
}

/// Where a forwarded stream goes.
struct ForwardTarget {
    node: NodeName,
    /// The path to open on the node's agent.
    path: String,
}

impl ForwardTarget {
    /// Parses a path such as `/nodes/edge-1/dial/kubelet`.
    fn parse(request_path: &str) -> Option<Self> {
        let node_and_path = request_path.strip_prefix(path::FORWARD)?;
        let (node, path) = node_and_path.split_at(node_and_path.find('/')?);
        Some(Self { node: node.into(), path: path.to_owned() })
    }

    fn is_allowed_for(&self, peer: PeerKind) -> bool {
        match peer {
            PeerKind::Replica => true,
            PeerKind::Gateway => self.path.starts_with(path::DIAL),
        }
    }
}
