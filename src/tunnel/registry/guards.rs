//! Adds agent sessions and other replicas to the registry.
//!
//! Registering returns a guard, which the task that owns the connection keeps. Dropping the guard removes the entry, so
//! the registry stays correct however that task ends.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tokio_util::sync::CancellationToken;

use super::{LocalSession, Peer, SessionRegistry, State};
use crate::k8s::NodeName;
use crate::tunnel::transport::http2::Opener;
use crate::tunnel::transport::wire::SessionEvent;

/// Keeps an agent's session in the registry until it is dropped.
pub(in crate::tunnel) struct SessionGuard {
    registry: Arc<SessionRegistry>,
    node: NodeName,
    id: u64,
    /// Cancelled when the node has a newer session, on this replica or another.
    pub superseded: CancellationToken,
}

/// Keeps another replica and its sessions in the registry until it is dropped.
pub(super) struct PeerGuard {
    registry: Arc<SessionRegistry>,
    id: u64,
}

impl SessionRegistry {
    /// Registers an agent that has connected to this replica. Its session supersedes any earlier one of the node.
    pub(in crate::tunnel) fn register_session(
        self: &Arc<Self>,
        node: NodeName,
        agent_version: String,
        opener: Opener,
    ) -> SessionGuard {
        let mut state = self.state.lock();
        let since = start_time_of_new_session(&state, &node);
        let id = state.next_id();
        let superseded = CancellationToken::new();

        let session = LocalSession {
            id,
            since,
            agent_version,
            inhibited_since: None,
            disk_error: None,
            cache: None,
            tunnel_traffic: None,
            api_traffic: None,
            opener,
            superseded: superseded.clone(),
        };
        if let Some(previous) = state.local_sessions.insert(node.clone(), session) {
            previous.superseded.cancel();
        }

        self.publish(&state, SessionEvent::Session { node: node.clone(), since: Some(since) });
        SessionGuard { registry: self.clone(), node, id, superseded }
    }

    /// Registers a connection to another replica, which has no sessions until [`PeerGuard::apply`] adds them.
    pub(super) fn register_peer(self: &Arc<Self>, opener: Opener) -> PeerGuard {
        let mut state = self.state.lock();
        let id = state.next_id();
        state.peers.insert(id, Peer { opener, sessions: HashMap::new(), draining: false });
        PeerGuard { registry: self.clone(), id }
    }
}

/// The current time, or just after the node's newest session if that is later. A new session must be the newest even
/// if the replicas' clocks disagree.
fn start_time_of_new_session(state: &State, node: &NodeName) -> Timestamp {
    let now = Timestamp::now();
    let Some(newest) = state.newest_session(node) else { return now };
    match newest.since.checked_add(SignedDuration::from_millis(1)) {
        Ok(just_after_newest) => now.max(just_after_newest),
        Err(_) => now,
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        let mut state = self.registry.state.lock();
        // A newer session of the same node may have replaced this one, and must stay.
        let is_registered = state.local_sessions.get(&self.node).is_some_and(|session| session.id == self.id);
        if !is_registered {
            return;
        }

        state.local_sessions.remove(&self.node);
        state.disconnected_at.insert(self.node.clone(), Timestamp::now());
        self.registry.publish(&state, SessionEvent::Session { node: self.node.clone(), since: None });
    }
}

impl PeerGuard {
    /// Applies an event from this replica to the local copy of its session table.
    pub fn apply(&self, event: SessionEvent) {
        let state = &mut *self.registry.state.lock();
        let Some(peer) = state.peers.get_mut(&self.id) else { return };

        match event {
            SessionEvent::Session { node, since: Some(since) } => {
                if let Some(local) = state.local_sessions.get(&node)
                    && local.since < since
                {
                    local.superseded.cancel();
                }
                peer.sessions.insert(node, since);
            }
            SessionEvent::Session { node, since: None } => {
                peer.sessions.remove(&node);
                state.disconnected_at.insert(node, Timestamp::now());
            }
            SessionEvent::Draining => peer.draining = true,
            SessionEvent::Unknown => {}
        }
        self.registry.changed.send_replace(());
    }
}

impl Drop for PeerGuard {
    fn drop(&mut self) {
        let mut state = self.registry.state.lock();
        let now = Timestamp::now();
        if let Some(peer) = state.peers.remove(&self.id) {
            state.disconnected_at.extend(peer.sessions.into_keys().map(|node| (node, now)));
        }
        self.registry.changed.send_replace(());
    }
}
