//! Keeps the agent connected to a server, and dispatches the streams that the server opens.
//!
//! The agent reconnects when its connection or that connection's control stream ends, and when the server asks it to
//! move to another replica. In the last two cases the old connection stays open for the streams that it still carries,
//! so there can be several at once. Only the newest has a control stream, which receives pods and delivers requests.
//!
//! The spans of connections and port streams are at the debug level, because an enabled span costs time on every chunk
//! that is relayed.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{instrument, warn};

use super::dialer::Dialer;
use super::{Agent, approval, control};
use crate::k8s::Backoff;
use crate::timer::{Timer, TimerName};
use crate::tunnel::transport::dial;
use crate::tunnel::transport::http2::{self, Incoming, Limits};
use crate::tunnel::transport::wire::{self, path};
use crate::upgrade_api::wire::NewConnection;

/// How long the agent stays ready without a connection, so that the failure of one replica does not make it unready.
const READY_GRACE: Duration = Duration::from_secs(15);
/// The range of the pauses between attempts to connect.
const MIN_RECONNECT_BACKOFF: Duration = Duration::from_millis(200);
const MAX_RECONNECT_BACKOFF: Timer = Timer::from_secs(TimerName::ReconnectBackoff, 8);
/// A shorter connection does not reset the backoff, so two agents that keep displacing each other slow down.
const STABLE_CONNECTION: Duration = Duration::from_secs(2);

/// Whether the agent is connected to a server.
#[derive(Default)]
pub struct ConnectionStatus(Mutex<State>);

#[derive(Clone, Copy)]
enum State {
    /// With the time at which the agent started.
    NeverConnected(Instant),
    Connected,
    DisconnectedSince(Instant),
}

impl Default for State {
    fn default() -> Self {
        Self::NeverConnected(Instant::now())
    }
}

impl ConnectionStatus {
    pub fn is_connected(&self) -> bool {
        matches!(*self.0.lock(), State::Connected)
    }

    /// `None` while the agent is connected.
    pub fn disconnected_for(&self) -> Option<Duration> {
        match *self.0.lock() {
            State::Connected => None,
            State::NeverConnected(time) | State::DisconnectedSince(time) => Some(time.elapsed()),
        }
    }

    /// The result of the pod's readiness probe.
    pub fn is_ready(&self) -> bool {
        match *self.0.lock() {
            State::NeverConnected(_) => false,
            State::Connected => true,
            State::DisconnectedSince(time) => time.elapsed() < READY_GRACE,
        }
    }

    fn set(&self, state: State) {
        *self.0.lock() = state;
    }
}

/// The signals between the reconnect loop and one connection.
#[derive(Clone, Default)]
struct ConnectionHandle {
    /// Cancelled by the connection when it has ended or is about to, so that the loop opens another.
    needs_replacement: CancellationToken,
    /// Cancelled by the loop once a newer connection is open.
    superseded: CancellationToken,
}

/// Connects, and reconnects whenever necessary. It never returns.
pub async fn run(agent: Arc<Agent>, dialer: Dialer) {
    let dialer = Arc::new(dialer);
    let mut backoff = Backoff::new(MIN_RECONNECT_BACKOFF, MAX_RECONNECT_BACKOFF.get());
    let mut connections = JoinSet::new();
    let mut newest = ConnectionHandle::default();
    let mut last_logged_error = String::new();
    loop {
        match dialer.connect(&agent.traffic.tunnel).await {
            Ok(connection) => {
                let connected_at = Instant::now();
                newest.superseded.cancel();
                newest = ConnectionHandle::default();
                agent.connection.set(State::Connected);

                // Frees the tasks of connections that have ended.
                while connections.try_join_next().is_some() {}
                connections.spawn(serve_connection(agent.clone(), dialer.clone(), connection, newest.clone()));
                newest.needs_replacement.cancelled().await;

                last_logged_error.clear();
                if connected_at.elapsed() > STABLE_CONNECTION {
                    backoff.reset();
                }
            }
            Err(error) => {
                // A repeated error is logged once, because a node can be offline for weeks and its disk is small.
                let error = format!("{error:#}");
                if error != last_logged_error {
                    warn!(error, "cannot connect; retrying");
                    last_logged_error = error;
                }
            }
        }
        backoff.sleep().await;
    }
}

#[instrument(name = "tunnel_connection", level = "debug", skip_all)]
async fn serve_connection(
    agent: Arc<Agent>,
    dialer: Arc<Dialer>,
    connection: dial::Connection,
    handle: ConnectionHandle,
) {
    let on_stream = |incoming| serve_stream(agent.clone(), dialer.clone(), handle.clone(), incoming);
    let reason = http2::serve(connection, Limits::AGENT, on_stream).await;

    if !handle.superseded.is_cancelled() {
        agent.connection.set(State::DisconnectedSince(Instant::now()));
        warn!(reason = format!("{reason:#}"), "disconnected");
    }
    handle.needs_replacement.cancel();
}

#[instrument(name = "tunnel_stream", level = "debug", skip_all, fields(path = incoming.path()))]
async fn serve_stream(
    agent: Arc<Agent>,
    dialer: Arc<Dialer>,
    handle: ConnectionHandle,
    incoming: Incoming,
) -> anyhow::Result<()> {
    match incoming.path() {
        path::APPROVAL => approval::serve(&agent, incoming.accept()?).await,
        path::CONTROL => {
            let _reconnect_when_done = handle.needs_replacement.drop_guard();
            let keepalive = incoming.keepalive.clone();
            let serving = control::serve(&agent, incoming.accept()?, &keepalive);
            handle.superseded.run_until_cancelled(serving).await.unwrap_or(Ok(()))
        }
        path::MOVE => {
            handle.needs_replacement.cancel();
            incoming.accept().map(drop)
        }
        path::NEW_CONNECTION => {
            let started_at = Timestamp::now();
            match Box::pin(dialer.probe(Some(&agent.traffic.tunnel))).await {
                Ok(_) => {
                    let mut stream = incoming.accept()?;
                    wire::send(&mut stream, &NewConnection { started_at }).await?;
                    Ok(stream.shutdown().await?)
                }
                Err(error) => incoming.reject(&format!("{error:#}")),
            }
        }
        other if other.starts_with(path::DIAL) => agent.ports.serve(incoming).await,
        _ => incoming.reject("this agent serves no such stream; it may be too old"),
    }
}
