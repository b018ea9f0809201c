//! Tests of the registry and the transport together, over in-memory connections without TLS.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::timeout;

use crate::tunnel::registry::peers::{self, PeerKind};
use crate::tunnel::registry::{Presence, SessionGuard, SessionRegistry};
use crate::tunnel::transport::http2::{self, Limits};
use crate::tunnel::transport::wire;

const NODE: &str = "edge";

fn pipe() -> (DuplexStream, DuplexStream) {
    duplex(1 << 16)
}

/// Registers a session for [`NODE`], and returns the agent's end of its connection. Until something serves that end, the
/// agent is frozen. Dropping it breaks the connection.
async fn register_session(registry: &Arc<SessionRegistry>) -> (SessionGuard, DuplexStream) {
    let (server_io, agent_io) = pipe();
    let (opener, connection) = http2::open(server_io, Limits::AGENT).await.unwrap();
    tokio::spawn(connection);
    (registry.register_session(NODE.into(), String::new(), opener), agent_io)
}

/// Registers an agent for [`NODE`] that reads each stream to its end, and then answers with `name` and what it read.
async fn connect_echo_agent(registry: &Arc<SessionRegistry>, name: &'static str) -> SessionGuard {
    let (session, agent_io) = register_session(registry).await;
    tokio::spawn(http2::serve(agent_io, Limits::AGENT, move |incoming| async move {
        let mut stream = incoming.accept()?;
        let mut reply = name.as_bytes().to_vec();
        stream.read_to_end(&mut reply).await?;
        stream.write_all(&reply).await?;
        Ok(stream.shutdown().await?)
    }));
    session
}

/// Sends `message` to the agent, half-closes the stream, and returns the reply.
async fn echo(registry: &SessionRegistry, message: &[u8]) -> Vec<u8> {
    let mut stream = registry.open(&NODE.into(), "/echo").await.unwrap();
    stream.write_all(message).await.unwrap();
    stream.shutdown().await.unwrap();

    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).await.unwrap();
    reply
}

/// Makes `client` mirror the sessions of `server`.
fn connect_peer(client: Arc<SessionRegistry>, server: Arc<SessionRegistry>, kind: PeerKind) {
    let (client_io, server_io) = pipe();
    tokio::spawn(http2::serve(server_io, Limits::PEER, move |incoming| peers::serve(server.clone(), incoming, kind)));
    tokio::spawn(async move { peers::mirror_sessions(&client, client_io).await });
}

async fn until_connected(registry: &SessionRegistry, connected: bool) {
    let mut changed = registry.changed.subscribe();
    while (registry.presence(&NODE.into()) == Presence::Connected) != connected {
        timeout(Duration::from_secs(20), changed.changed()).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn reply_after_half_close_arrives_whole_through_another_replica() {
    let local = SessionRegistry::new(None);
    let remote = SessionRegistry::new(None);
    connect_peer(local.clone(), remote.clone(), PeerKind::Replica);
    let session = connect_echo_agent(&remote, "").await;
    until_connected(&local, true).await;

    let mut message = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut message);
    assert!(echo(&local, &message).await == message);

    drop(session);
    until_connected(&local, false).await;
    let error = local.open(&NODE.into(), "/echo").await.err().unwrap();
    assert_eq!(error.to_string(), "the agent of node edge is not connected");
}

#[tokio::test]
async fn gateway_may_open_only_dial_streams_to_an_agent() {
    let gateway = SessionRegistry::new(None);
    let replica = SessionRegistry::new(None);
    connect_peer(gateway.clone(), replica.clone(), PeerKind::Gateway);
    let _session = connect_echo_agent(&replica, "").await;
    until_connected(&gateway, true).await;

    assert!(gateway.open(&NODE.into(), "/dial/kubelet").await.is_ok());
    let error = gateway.open(&NODE.into(), wire::path::CONTROL).await.err().unwrap();
    assert!(error.is::<http2::StreamRejected>(), "{error:#}");
}

#[tokio::test]
async fn end_of_a_superseded_session_does_not_unregister_the_new_one() {
    let registry = SessionRegistry::new(None);
    let old = connect_echo_agent(&registry, "old").await;
    let _new = connect_echo_agent(&registry, "new").await;
    assert!(old.superseded.is_cancelled());

    drop(old);
    assert_eq!(echo(&registry, b"").await, b"new");
}

#[tokio::test(start_paused = true)]
async fn stream_that_waits_for_a_frozen_agent_moves_to_its_replacement() {
    let [gateway, first, second] = [(); 3].map(|()| SessionRegistry::new(None));
    connect_peer(gateway.clone(), first.clone(), PeerKind::Replica);
    connect_peer(gateway.clone(), second.clone(), PeerKind::Replica);
    let _frozen = register_session(&first).await;
    until_connected(&gateway, true).await;

    let mut reply = pin!(echo(&gateway, b""));
    assert!(timeout(Duration::from_secs(1), &mut reply).await.is_err());
    let _replacement = connect_echo_agent(&second, "new").await;
    assert_eq!(timeout(Duration::from_secs(1), reply).await.unwrap(), b"new");
}

#[tokio::test(start_paused = true)]
async fn agents_broken_connection_is_no_rejection_through_another_replica() {
    let [gateway, replica] = [(); 2].map(|()| SessionRegistry::new(None));
    connect_peer(gateway.clone(), replica.clone(), PeerKind::Gateway);
    let (_session, agent_io) = register_session(&replica).await;
    until_connected(&gateway, true).await;

    let node = NODE.into();
    let mut opened = pin!(gateway.open(&node, "/dial/kubelet"));
    assert!(timeout(Duration::from_secs(1), &mut opened).await.is_err());
    drop(agent_io);
    let error = opened.await.err().unwrap();
    assert!(!error.is::<http2::StreamRejected>(), "{error:#} would not be retried");
}

#[tokio::test]
async fn stream_beyond_the_limit_is_rejected_until_one_ends() {
    let registry = SessionRegistry::new(None);
    let node = NODE.into();
    let _session = connect_echo_agent(&registry, "").await;

    let mut streams = Vec::new();
    for _ in 0..500 {
        streams.push(registry.open(&node, "/echo").await.unwrap());
    }
    let error = registry.open(&node, "/echo").await.err().unwrap();
    assert_eq!(error.to_string(), "the limit of 500 streams on one connection is reached");

    streams.pop();
    assert_eq!(echo(&registry, b"again").await, b"again");
}

#[tokio::test]
async fn oversized_message_is_rejected_before_it_is_read() {
    let error = wire::receive::<wire::Hello>(&mut &b"GET / HTTP/1.1"[..], wire::MAX_MESSAGE_SIZE).await.err().unwrap();
    assert_eq!(error.to_string(), "a message is longer than 32768 bytes");
}
