//! The session registry, which knows where each node's agent is connected and opens streams to it.
//!
//! Every server replica and every gateway has one [`SessionRegistry`]. It holds the sessions of the agents that are
//! connected to this process, and a copy of every other replica's session table. The replicas stream those tables to
//! each other, so an agent's reconnect needs no write to the Kubernetes API.
//!
//! A node has several sessions for a short time while its agent moves to another replica. The newest one always wins.
//!
//! - `guards` adds sessions and replicas to the registry, and removes them when their connections end.
//! - [`peers`] runs the connections to other replicas, which copy the tables and forward streams.
//! - `session` is the `Session` resource of the aggregated API.

mod guards;
pub mod peers;
mod session;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use anyhow::Context;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus::{IntGauge, register_int_gauge};
use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

pub(in crate::tunnel) use self::guards::SessionGuard;
pub use self::session::Session;
use crate::k8s::NodeName;
use crate::net::connect::sanitize_header_text;
use crate::net::counted::Traffic;
use crate::net::relay;
use crate::tunnel::transport::Stream;
use crate::tunnel::transport::http2::Opener;
use crate::tunnel::transport::wire::{CacheState, SessionDetail, SessionEvent, path};

/// A subscriber that falls more than this many events behind loses its stream, and starts again from the whole table.
const MAX_EVENT_BACKLOG: usize = 4096;
const MAX_REPORT_LENGTH: usize = 200;

/// The text comes from an untrusted node, and ends up on a terminal.
fn sanitize_report(text: &str) -> String {
    sanitize_header_text(&format!("{text:.MAX_REPORT_LENGTH$}"))
}

static SESSIONS: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_tunnel_sessions", "Agents connected to this replica.").expect("unique metric")
});

/// Whether a node's agent is connected to any replica.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Connected,
    /// It has been disconnected since this time or earlier. A process knows nothing from before its own start.
    Absent {
        since: Timestamp,
    },
}

/// The agent sessions on all replicas, as far as this process knows them.
pub struct SessionRegistry {
    /// The name of this replica, or `None` in a gateway.
    replica_name: Option<String>,
    state: Mutex<State>,
    started: Timestamp,
    /// Changes to the local sessions, for other replicas and gateways.
    events: broadcast::Sender<SessionEvent>,
    /// Notified when an agent or a replica connects or disconnects.
    pub changed: watch::Sender<()>,
    /// Cancelled in the last step of a drain, which makes the remaining relays end.
    pub closing: CancellationToken,
}

#[derive(Default)]
struct State {
    local_sessions: HashMap<NodeName, LocalSession>,
    /// The other replicas, by the ID of the connection to each.
    peers: HashMap<u64, Peer>,
    /// When a session of each node last ended, on any replica.
    disconnected_at: HashMap<NodeName, Timestamp>,
    last_id: u64,
    draining: bool,
}

/// The session of an agent that is connected to this replica.
struct LocalSession {
    /// Distinguishes this session from earlier and later ones of the same node.
    id: u64,
    since: Timestamp,
    agent_version: String,
    inhibited_since: Option<Timestamp>,
    disk_error: Option<String>,
    cache: Option<CacheState>,
    tunnel_traffic: Option<Traffic>,
    api_traffic: Option<Traffic>,
    opener: Opener,
    /// Cancelled when the node has a newer session.
    superseded: CancellationToken,
}

/// Another replica, to which this process is connected.
struct Peer {
    opener: Opener,
    /// The start time of each session on that replica.
    sessions: HashMap<NodeName, Timestamp>,
    draining: bool,
}

/// How to reach one session of a node.
struct SessionRoute<'a> {
    since: Timestamp,
    /// Whether `opener` leads to another replica rather than to the agent itself.
    is_remote: bool,
    opener: &'a Opener,
}

/// How agents are distributed over the replicas.
pub(in crate::tunnel) struct Load {
    /// The nodes whose newest session is on this replica.
    pub local_nodes: Vec<NodeName>,
    /// The number of sessions on each other replica that is not draining.
    pub peer_counts: Vec<usize>,
}

/// The state of this replica at one instant, and every change after it.
struct Subscription {
    snapshot: Vec<SessionEvent>,
    changes: broadcast::Receiver<SessionEvent>,
}

impl State {
    /// Finds the node's newest session. In a tie, the local session wins.
    fn newest_session(&self, node: &NodeName) -> Option<SessionRoute<'_>> {
        let local = self.local_sessions.get(node);
        let local =
            local.map(|session| SessionRoute { since: session.since, is_remote: false, opener: &session.opener });
        let remote = self.peers.values().filter_map(|peer| {
            let since = *peer.sessions.get(node)?;
            Some(SessionRoute { since, is_remote: true, opener: &peer.opener })
        });
        remote.chain(local).max_by_key(|route| route.since)
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl SessionRegistry {
    /// Creates an empty registry. A server passes the name of its replica, and a gateway passes `None`.
    pub fn new(replica_name: Option<String>) -> Arc<Self> {
        // A gateway holds no sessions, so it does not export that metric.
        if replica_name.is_some() {
            SESSIONS.set(0);
        }
        relay::register_metrics();

        Arc::new(Self {
            replica_name,
            state: Mutex::default(),
            started: Timestamp::now(),
            events: broadcast::Sender::new(MAX_EVENT_BACKLOG),
            changed: Default::default(),
            closing: CancellationToken::new(),
        })
    }

    /// Whether the node's agent is connected to any replica.
    pub fn presence(&self, node: &NodeName) -> Presence {
        let state = self.state.lock();
        if state.newest_session(node).is_some() {
            return Presence::Connected;
        }
        Presence::Absent { since: state.disconnected_at.get(node).copied().unwrap_or(self.started) }
    }

    /// Since when the node's agent has been disconnected, or `None` if it is connected.
    ///
    /// `not_ready_since` comes from the Node's Ready condition, which can date an outage that began before this process
    /// started. It is the Unix epoch if the condition has no time.
    pub(in crate::tunnel) fn absent_since(
        &self,
        node: &NodeName,
        not_ready_since: Option<Timestamp>,
    ) -> Option<Timestamp> {
        let Presence::Absent { since } = self.presence(node) else { return None };
        match not_ready_since {
            Some(not_ready_since) if not_ready_since != Timestamp::UNIX_EPOCH => Some(since.min(not_ready_since)),
            _ => Some(since),
        }
    }

    /// False only in a gateway that is connected to no replica, and so cannot know which agents are connected.
    pub fn can_reach_a_replica(&self) -> bool {
        self.replica_name.is_some() || !self.state.lock().peers.is_empty()
    }

    /// Opens a stream to the node's newest session, through another replica if necessary.
    ///
    /// If the node gets a newer session before the agent has answered, the stream is opened there. The old session may
    /// be a dead one, which would take until its keepalive timeout to fail.
    pub async fn open(&self, node: &NodeName, path: &str) -> anyhow::Result<Stream> {
        loop {
            let (since, is_remote, opener) = match self.state.lock().newest_session(node) {
                Some(route) => (route.since, route.is_remote, route.opener.clone()),
                None => anyhow::bail!("the agent of node {node} is not connected"),
            };
            let path = if is_remote { format!("{}{node}{path}", path::FORWARD) } else { path.to_owned() };

            tokio::select! {
                biased;
                opened = opener.open(&path) => return opened,
                () = self.until_newer_session(node, since) => {}
            }
        }
    }

    async fn until_newer_session(&self, node: &NodeName, since: Timestamp) {
        let mut changed = self.changed.subscribe();
        while self.state.lock().newest_session(node).is_none_or(|route| route.since <= since) {
            // It cannot fail, because `self` has the sender.
            let _ = changed.changed().await;
        }
    }

    /// Opens a stream to the node's session on this replica.
    ///
    /// It never forwards, so replicas whose tables disagree cannot forward a stream in a loop.
    pub(in crate::tunnel) async fn open_local(&self, node: &NodeName, path: &str) -> anyhow::Result<Stream> {
        let opener = self.state.lock().local_sessions.get(node).map(|session| session.opener.clone());
        let opener = opener.with_context(|| format!("the agent of node {node} has left this replica"))?;
        opener.open(path).await
    }

    /// Records since when the node's agent reports that upgrades are inhibited, for the `Session` resource.
    pub fn note_inhibition(&self, node: &NodeName, since: Option<Timestamp>) {
        if let Some(session) = self.state.lock().local_sessions.get_mut(node) {
            session.inhibited_since = since;
        }
    }

    /// Records what the node's agent reports that it cannot write, for the `Session` resource.
    pub fn note_disk_error(&self, node: &NodeName, error: Option<&str>) {
        if let Some(session) = self.state.lock().local_sessions.get_mut(node) {
            session.disk_error = error.map(sanitize_report);
        }
    }

    /// Records what the node's agent reports about its kubelet proxy, for the `Session` resource.
    pub fn note_cache(&self, node: &NodeName, state: Option<CacheState>) {
        if let Some(session) = self.state.lock().local_sessions.get_mut(node) {
            session.cache =
                state.map(|state| CacheState { missing: state.missing.as_deref().map(sanitize_report), ..state });
        }
    }

    /// Records what the node's agent reports about the bytes on its link, for the `Session` resource and the metrics.
    pub fn note_traffic(&self, node: &NodeName, tunnel: Traffic, api: Option<Traffic>) {
        if let Some(session) = self.state.lock().local_sessions.get_mut(node) {
            (session.tunnel_traffic, session.api_traffic) = (Some(tunnel), api);
        }
    }

    /// The number of agents that are connected to this replica.
    pub fn local_session_count(&self) -> usize {
        self.state.lock().local_sessions.len()
    }

    /// Describes each session on this replica.
    pub fn local_details(&self) -> Vec<SessionDetail> {
        let state = self.state.lock();
        let details = state.local_sessions.iter().map(|(node, session)| SessionDetail {
            node: node.clone(),
            replica: self.replica_name.clone().unwrap_or_default(),
            since: session.since,
            version: session.agent_version.clone(),
            inhibited_since: session.inhibited_since,
            disk_error: session.disk_error.clone(),
            cache: session.cache.clone(),
            tunnel_traffic: session.tunnel_traffic,
            api_traffic: session.api_traffic,
            round_trip_micros: session.opener.round_trip().map(|time| time.as_micros() as u64),
        });
        details.collect()
    }

    pub(in crate::tunnel) fn load(&self) -> Load {
        let state = self.state.lock();
        let current_sessions = state.local_sessions.iter().filter(|(_, session)| !session.superseded.is_cancelled());
        let available_peers = state.peers.values().filter(|peer| !peer.draining);
        Load {
            local_nodes: current_sessions.map(|(node, _)| node.clone()).collect(),
            peer_counts: available_peers.map(|peer| peer.sessions.len()).collect(),
        }
    }

    pub(in crate::tunnel) fn is_draining(&self) -> bool {
        self.state.lock().draining
    }

    /// Marks this replica as shutting down, and tells the other replicas.
    pub(in crate::tunnel) fn start_draining(&self) {
        let mut state = self.state.lock();
        state.draining = true;
        self.publish(&state, SessionEvent::Draining);
    }

    fn peer_openers(&self) -> Vec<Opener> {
        self.state.lock().peers.values().map(|peer| peer.opener.clone()).collect()
    }

    /// Takes the snapshot and subscribes under one lock, so that no change falls between the two.
    fn subscribe(&self) -> Subscription {
        let state = self.state.lock();
        let mut snapshot: Vec<_> = state
            .local_sessions
            .iter()
            .map(|(node, session)| SessionEvent::Session { node: node.clone(), since: Some(session.since) })
            .collect();
        if state.draining {
            snapshot.push(SessionEvent::Draining);
        }
        Subscription { snapshot, changes: self.events.subscribe() }
    }

    /// Announces a local change. The caller holds the lock, so events go out in the order of the changes.
    fn publish(&self, state: &State, event: SessionEvent) {
        SESSIONS.set(state.local_sessions.len() as i64);
        let _ = self.events.send(event);
        self.changed.send_replace(());
    }
}
