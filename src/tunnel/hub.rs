//! Which replica holds which node's agent, and streams to any of them.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use prometheus::{IntGauge, register_int_gauge};
use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

use super::Stream;
use super::link::{Opener, Refused};
use super::wire::{Detail, News, path};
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

pub struct Hub {
    /// This replica's; `None` in a gateway.
    pub(super) name: Option<String>,
    state: Mutex<State>,
    started: Timestamp,
    news: broadcast::Sender<News>,
    /// An agent or a replica came or went.
    pub changed: watch::Sender<()>,
    /// Cancelled at the very end of a drain.
    pub closing: CancellationToken,
}

#[derive(Default)]
struct State {
    local: HashMap<NodeName, Session>,
    peers: HashMap<u64, Peer>,
    lost: HashMap<NodeName, Timestamp>,
    last_id: u64,
    draining: bool,
}

struct Session {
    id: u64,
    since: Timestamp,
    version: String,
    inhibited_since: Option<Timestamp>,
    opener: Opener,
    superseded: CancellationToken,
}

struct Peer {
    opener: Opener,
    table: HashMap<NodeName, Timestamp>,
    draining: bool,
}

impl State {
    /// When the node's newest session began, whether another replica holds it, and the way there.
    fn newest(&self, node: &NodeName) -> Option<(Timestamp, bool, &Opener)> {
        let local = self.local.get(node).map(|session| (session.since, false, &session.opener));
        let remote = self.peers.values().filter_map(|peer| Some((*peer.table.get(node)?, true, &peer.opener)));
        remote.chain(local).max_by_key(|(since, ..)| *since)
    }
}

/// An agent's place in the hub, until this is dropped.
pub(super) struct Seat {
    hub: Arc<Hub>,
    node: NodeName,
    id: u64,
    /// The node has a newer session, on this replica or another.
    pub superseded: CancellationToken,
}

/// Another replica's place in the hub, until this is dropped.
pub(super) struct PeerSeat {
    hub: Arc<Hub>,
    id: u64,
}

impl Hub {
    pub fn new(name: Option<String>) -> Arc<Self> {
        name.iter().for_each(|_| SESSIONS.set(0));
        super::relay::open_streams();
        Arc::new(Self {
            name,
            state: Mutex::default(),
            started: Timestamp::now(),
            news: broadcast::Sender::new(BACKLOG),
            changed: Default::default(),
            closing: CancellationToken::new(),
        })
    }

    pub fn presence(&self, node: &NodeName) -> Presence {
        let state = self.state.lock();
        match state.newest(node) {
            Some(_) => Presence::Connected,
            None => Presence::Absent { since: state.lost.get(node).copied().unwrap_or(self.started) },
        }
    }

    /// `None` while it is connected. The Node can know of an absence that began before this process did.
    pub(super) fn absent_since(&self, node: &NodeName, not_ready_since: Option<Timestamp>) -> Option<Timestamp> {
        let Presence::Absent { since } = self.presence(node) else { return None };
        Some(not_ready_since.filter(|time| *time != Timestamp::UNIX_EPOCH).map_or(since, |time| time.min(since)))
    }

    pub(super) fn reaches_a_replica(&self) -> bool {
        self.name.is_some() || !self.state.lock().peers.is_empty()
    }

    /// Opens a stream to the node's newest session, on whichever replica.
    pub async fn open(&self, node: &NodeName, path: &str) -> anyhow::Result<Stream> {
        let newest = self.state.lock().newest(node).map(|(_, remote, opener)| (remote, opener.clone()));
        match newest {
            Some((true, peer)) => peer.open(&format!("{}{node}{path}", path::FORWARD)).await,
            Some((false, agent)) => agent.open(path).await,
            None => anyhow::bail!("the agent of node {node} is not connected"),
        }
    }

    /// Never forwards, so that replicas whose tables disagree cannot pass a stream round in a circle.
    pub(super) async fn open_here(&self, node: &NodeName, path: &str) -> anyhow::Result<Stream> {
        let opener = self.state.lock().local.get(node).map(|session| session.opener.clone());
        opener.ok_or_else(|| Refused(format!("the agent of node {node} has left this replica")))?.open(path).await
    }

    pub(super) fn seat(self: &Arc<Self>, node: NodeName, version: String, opener: Opener) -> Seat {
        let (mut state, superseded) = (self.state.lock(), CancellationToken::new());
        // Later than any that is known, whatever the replicas' clocks say.
        let after = state.newest(&node).and_then(|(since, ..)| since.checked_add(SignedDuration::from_millis(1)).ok());
        let since = Timestamp::now().max(after.unwrap_or(Timestamp::MIN));
        state.last_id += 1;
        let id = state.last_id;
        if let Some(old) = state.local.insert(
            node.clone(),
            Session { id, since, version, inhibited_since: None, opener, superseded: superseded.clone() },
        ) {
            old.superseded.cancel();
        }
        self.publish(&state, News::Session { node: node.clone(), since: Some(since) });
        Seat { hub: self.clone(), node, id, superseded }
    }

    pub(super) fn seat_peer(self: &Arc<Self>, opener: Opener) -> PeerSeat {
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        state.peers.insert(id, Peer { opener, table: HashMap::new(), draining: false });
        PeerSeat { hub: self.clone(), id }
    }

    /// How this replica stands, and every change from that instant on.
    pub(super) fn table(&self) -> (Vec<News>, broadcast::Receiver<News>) {
        let state = self.state.lock();
        let rows =
            state.local.iter().map(|(node, session)| News::Session { node: node.clone(), since: Some(session.since) });
        (rows.chain(state.draining.then_some(News::Draining)).collect(), self.news.subscribe())
    }

    pub fn note_inhibition(&self, node: &NodeName, since: Option<Timestamp>) {
        if let Some(session) = self.state.lock().local.get_mut(node) {
            session.inhibited_since = since;
        }
    }

    /// This replica's sessions.
    pub fn details(&self) -> Vec<Detail> {
        let state = self.state.lock();
        let detail = |(node, session): (&NodeName, &Session)| Detail {
            node: node.clone(),
            replica: self.name.clone().unwrap_or_default(),
            since: session.since,
            version: session.version.clone(),
            inhibited_since: session.inhibited_since,
            round_trip_micros: session.opener.round_trip().map(|time| time.as_micros() as u64),
        };
        state.local.iter().map(detail).collect()
    }

    pub(super) fn peers(&self) -> Vec<Opener> {
        self.state.lock().peers.values().map(|peer| peer.opener.clone()).collect()
    }

    /// The nodes whose newest session is here, and how many each replica holds that could take some.
    pub(super) fn load(&self) -> (Vec<NodeName>, Vec<usize>) {
        let state = self.state.lock();
        let own =
            state.local.iter().filter(|(_, session)| !session.superseded.is_cancelled()).map(|(node, _)| node.clone());
        (own.collect(), state.peers.values().filter(|peer| !peer.draining).map(|peer| peer.table.len()).collect())
    }

    pub(super) fn is_draining(&self) -> bool {
        self.state.lock().draining
    }

    pub(super) fn start_draining(&self) {
        let mut state = self.state.lock();
        state.draining = true;
        self.publish(&state, News::Draining);
    }

    fn publish(&self, state: &State, news: News) {
        SESSIONS.set(state.local.len() as i64);
        let _ = self.news.send(news);
        self.changed.send_replace(());
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.hub.state.lock();
        if state.local.get(&self.node).is_some_and(|session| session.id == self.id) {
            state.local.remove(&self.node);
            state.lost.insert(self.node.clone(), Timestamp::now());
            self.hub.publish(&state, News::Session { node: self.node.clone(), since: None });
        }
    }
}

impl PeerSeat {
    pub fn apply(&self, news: News) {
        let state = &mut *self.hub.state.lock();
        let Some(peer) = state.peers.get_mut(&self.id) else { return };
        match news {
            News::Session { node, since: Some(since) } => {
                if let Some(older) = state.local.get(&node).filter(|session| session.since < since) {
                    older.superseded.cancel();
                }
                peer.table.insert(node, since);
            }
            News::Session { node, since: None } => {
                peer.table.remove(&node);
                state.lost.insert(node, Timestamp::now());
            }
            News::Draining => peer.draining = true,
            News::Unknown => {}
        }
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
