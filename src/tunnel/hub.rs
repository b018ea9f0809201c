//! Which replica holds which node's agent, and streams to any of them.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, bail};
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus::{IntGauge, register_int_gauge};
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

use super::Stream;
use super::link::Opener;
use super::wire::path;
use crate::cluster::NodeName;

/// A replica that falls further behind than this starts again from the whole table.
const BACKLOG: usize = 4096;

static SESSIONS: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_tunnel_sessions", "Agents connected to this replica.").expect("unique metric")
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Connected,
    /// At least since then; a replica knows nothing from before its own start.
    Absent {
        since: Timestamp,
    },
}

/// One line of a replica's table of sessions.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Row {
    pub node: NodeName,
    /// `None` once the session has ended.
    pub since: Option<Timestamp>,
}

pub struct Hub {
    state: Mutex<State>,
    started: Timestamp,
    rows: broadcast::Sender<Row>,
    /// An agent came or went, on any replica.
    pub changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    local: HashMap<NodeName, Session>,
    peers: HashMap<u64, Peer>,
    lost: HashMap<NodeName, Timestamp>,
    last_id: u64,
}

struct Session {
    id: u64,
    since: Timestamp,
    opener: Opener,
    replaced: CancellationToken,
}

struct Peer {
    opener: Opener,
    table: HashMap<NodeName, Timestamp>,
}

/// An agent's place in the hub, until this is dropped.
pub(super) struct Seat {
    hub: Arc<Hub>,
    node: NodeName,
    id: u64,
    pub replaced: CancellationToken,
}

/// Another replica's place in the hub, until this is dropped.
pub(super) struct PeerSeat {
    hub: Arc<Hub>,
    id: u64,
}

impl Hub {
    pub fn new() -> Arc<Self> {
        SESSIONS.set(0);
        let rows = broadcast::Sender::new(BACKLOG);
        Arc::new(Self { state: Mutex::default(), started: Timestamp::now(), rows, changed: Default::default() })
    }

    pub fn presence(&self, node: &NodeName) -> Presence {
        let state = self.state.lock();
        if state.local.contains_key(node) || state.peers.values().any(|peer| peer.table.contains_key(node)) {
            return Presence::Connected;
        }
        Presence::Absent { since: state.lost.get(node).copied().unwrap_or(self.started) }
    }

    /// Opens a stream to the node's newest session, on whichever replica.
    pub async fn open(&self, node: &NodeName, path: &str) -> anyhow::Result<Stream> {
        let newest = {
            let state = self.state.lock();
            let local = state.local.get(node).map(|session| (session.since, false, &session.opener));
            let remote = state.peers.values().filter_map(|peer| Some((*peer.table.get(node)?, true, &peer.opener)));
            remote.chain(local).max_by_key(|(since, ..)| *since).map(|(_, remote, opener)| (remote, opener.clone()))
        };
        match newest {
            Some((true, peer)) => peer.open(&format!("{}{node}{path}", path::FORWARD)).await,
            Some((false, agent)) => agent.open(path).await,
            None => bail!("the agent of node {node} is not connected"),
        }
    }

    /// Never forwards, so that replicas whose tables disagree cannot pass a stream round in a circle.
    pub(super) async fn open_here(&self, node: &NodeName, path: &str) -> anyhow::Result<Stream> {
        let opener = self.state.lock().local.get(node).map(|session| session.opener.clone());
        opener.with_context(|| format!("the agent of node {node} has left this replica"))?.open(path).await
    }

    pub(super) fn seat(self: &Arc<Self>, node: NodeName, opener: Opener) -> Seat {
        let (since, replaced) = (Timestamp::now(), CancellationToken::new());
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        if let Some(old) = state.local.insert(node.clone(), Session { id, since, opener, replaced: replaced.clone() }) {
            old.replaced.cancel();
        }
        self.publish(&state, Row { node: node.clone(), since: Some(since) });
        Seat { hub: self.clone(), node, id, replaced }
    }

    pub(super) fn seat_peer(self: &Arc<Self>, opener: Opener) -> PeerSeat {
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        state.peers.insert(id, Peer { opener, table: HashMap::new() });
        PeerSeat { hub: self.clone(), id }
    }

    /// This replica's sessions, and every change from that instant on.
    pub(super) fn table(&self) -> (Vec<Row>, broadcast::Receiver<Row>) {
        let state = self.state.lock();
        let rows = state.local.iter().map(|(node, session)| Row { node: node.clone(), since: Some(session.since) });
        (rows.collect(), self.rows.subscribe())
    }

    fn publish(&self, state: &State, row: Row) {
        SESSIONS.set(state.local.len() as i64);
        let _ = self.rows.send(row);
        self.changed.send_replace(());
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.hub.state.lock();
        if state.local.get(&self.node).is_some_and(|session| session.id == self.id) {
            state.local.remove(&self.node);
            state.lost.insert(self.node.clone(), Timestamp::now());
            self.hub.publish(&state, Row { node: self.node.clone(), since: None });
        }
    }
}

impl PeerSeat {
    pub fn apply(&self, row: Row) {
        let state = &mut *self.hub.state.lock();
        let Some(peer) = state.peers.get_mut(&self.id) else { return };
        match row.since {
            Some(since) => peer.table.insert(row.node, since),
            None => {
                peer.table.remove(&row.node);
                state.lost.insert(row.node, Timestamp::now())
            }
        };
        self.hub.changed.send_replace(());
    }
}

impl Drop for PeerSeat {
    fn drop(&mut self) {
        let (mut state, now) = (self.hub.state.lock(), Timestamp::now());
        if let Some(peer) = state.peers.remove(&self.id) {
            state.lost.extend(peer.table.into_keys().map(|node| (node, now)));
        }
        self.hub.changed.send_replace(());
    }
}
