//! The tunnel listener, to which agents, gateways and other replicas connect.
//!
//! A connection goes through three stages:
//!
//! 1. The handshake: TLS, and then the client's [`Hello`]. Anyone can get this far, so the number of connections in
//!    this stage and their time in it are limited.
//! 2. Authentication, which for a token needs a TokenReview. The [`Greeting`] tells the client the result.
//! 3. HTTP/2. An agent's connection is registered as its node's session. The streams of a replica or a gateway are
//!    served by [`peers::serve`].
//!
//! A connection's span covers the first two stages and its log lines. The third stage carries the data, and would enter
//! the span for every chunk.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use prometheus::{IntCounterVec, register_int_counter_vec};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span, debug, field, info, info_span, warn};

use super::authenticator::{AgentIdentity, TunnelAuthenticator};
use super::review_queue::ReviewQueue;
use crate::k8s::NodeName;
use crate::net::accept;
use crate::pki::{Chain, Credentials, tls};
use crate::tunnel::registry::peers::{self, PeerKind};
use crate::tunnel::registry::{SessionGuard, SessionRegistry};
use crate::tunnel::transport::http2::{self, Limits, Opener};
use crate::tunnel::transport::read_ahead::ReadAhead;
use crate::tunnel::transport::wire::{self, Greeting, Hello};

/// The time limit for TLS and the hello, and again for sending the greeting.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time limit for a TokenReview, including the wait for it to start.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(20);
/// The limit on concurrent handshakes. Beyond it the oldest is dropped, so idle connections cannot lock agents out.
const MAX_HANDSHAKES: usize = 2048;
/// A superseded session still accepts streams for this long, until every gateway has learned of the new one.
const HANDOVER_PERIOD: Duration = Duration::from_secs(1);
/// The client chooses its version string, so only this many characters are logged and stored.
const MAX_VERSION_LENGTH: usize = 32;

static CONNECTIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Connections to the tunnel listener that sent a hello, by result.";
    register_int_counter_vec!("holdfast_tunnel_connections_total", help, &["result"]).expect("unique metric")
});

/// Starts the task that serves an agent's session. The task is aborted when the session ends, and it can end the
/// session by returning a reason.
pub type SessionHandler = Box<dyn Fn(NodeName, Opener) -> AbortOnDropHandle<anyhow::Error> + Send + Sync>;

/// The tunnel listener of one replica.
pub struct Listener {
    registry: Arc<SessionRegistry>,
    credentials: Credentials,
    authenticator: TunnelAuthenticator,
    session_handler: SessionHandler,
    review_queue: ReviewQueue,
}

/// An authenticated client.
enum ClientIdentity {
    Agent(AgentIdentity),
    Peer(PeerKind),
}

/// It is boxed, because every future that it passes through would reserve space for it while the session lasts.
type Connection = Box<TlsStream<ReadAhead<TcpStream>>>;

/// A connection that has completed the handshake, and is not authenticated yet.
struct NewConnection {
    io: Connection,
    hello: Hello,
    from: SocketAddr,
    span: Span,
}

impl Listener {
    pub fn new(
        registry: Arc<SessionRegistry>,
        credentials: Credentials,
        authenticator: TunnelAuthenticator,
        session_handler: SessionHandler,
    ) -> Self {
        Self { registry, credentials, authenticator, session_handler, review_queue: ReviewQueue::default() }
    }

    /// Accepts connections forever. Dropping this future closes all of them.
    pub async fn run(self, socket: TcpListener) {
        let acceptor = TlsAcceptor::from(Arc::new(tls::server(self.credentials.clone())));
        let this = Arc::new(self);
        let mut handshakes = JoinSet::new();
        let mut handshakes_by_age = VecDeque::new();
        let mut connections = JoinSet::new();

        loop {
            tokio::select! {
                accepted = socket.accept() => match accepted {
                    Ok((tcp, from)) => {
                        let task = handshakes.spawn(handshake(acceptor.clone(), tcp, from));
                        handshakes_by_age.push_back(task);
                        if handshakes_by_age.len() > MAX_HANDSHAKES
                            && let Some(oldest) = handshakes_by_age.pop_front()
                        {
                            oldest.abort();
                        }
                    }
                    Err(error) => {
                        warn!(%error, "cannot accept a tunnel connection");
                        sleep(accept::RETRY_DELAY).await;
                    }
                },
                Some(finished) = handshakes.join_next() => {
                    while handshakes_by_age.pop_front_if(|task| task.is_finished()).is_some() {}
                    if let Ok(Some(connection)) = finished {
                        connections.spawn(this.clone().serve_connection(connection));
                    }
                }
                Some(_) = connections.join_next() => {}
            }
        }
    }

    /// Authenticates a client, and serves it until the connection ends.
    ///
    /// The large futures that only some connections need, or need only briefly, are boxed. Otherwise each agent's task
    /// would reserve space for them throughout its session.
    async fn serve_connection(self: Arc<Self>, connection: NewConnection) {
        let NewConnection { mut io, hello, from, span } = connection;
        if hello.probe {
            return send_greeting(&mut io, Greeting::Time { now: jiff::Timestamp::now() }).await;
        }

        let version: String = hello.version.chars().take(MAX_VERSION_LENGTH).collect();
        let identity = Box::pin(self.authenticate_and_greet(&mut io, hello, from).instrument(span.clone())).await;

        match identity {
            Ok(ClientIdentity::Agent(agent)) => {
                span.record("node", agent.node.as_str());
                span.in_scope(|| info!(node = %agent.node, %from, version, "agent connected"));
                let reason = self.run_agent_session(io, &agent, version).await;
                span.in_scope(
                    || info!(node = %agent.node, %from, reason = format!("{reason:#}"), "agent disconnected"),
                );
            }
            Ok(ClientIdentity::Peer(kind)) => {
                let serve_stream = |incoming| peers::serve(self.registry.clone(), incoming, kind);
                Box::pin(http2::serve(io, Limits::PEER, serve_stream)).await;
            }
            // A draining replica rejects every agent, which is not worth a warning.
            Err(_) if self.registry.is_draining() => {}
            Err(error) => span.in_scope(|| warn!(%from, reason = format!("{error:#}"), "rejected a tunnel connection")),
        }
    }

    /// Authenticates a client, counts the result and sends it to the client.
    async fn authenticate_and_greet(
        &self,
        io: &mut Connection,
        hello: Hello,
        from: SocketAddr,
    ) -> anyhow::Result<ClientIdentity> {
        let (_, tls_state) = io.get_ref();
        let chain = tls_state.peer_certificates().unwrap_or_default().to_vec();
        let identity = self.authenticate(hello, chain, from).await;

        let result_label = if identity.is_ok() { "admitted" } else { "refused" };
        CONNECTIONS.with_label_values(&[result_label]).inc();

        let greeting = match &identity {
            Ok(ClientIdentity::Agent(agent)) => Greeting::Welcome { name: agent.node.to_string() },
            Ok(ClientIdentity::Peer(_)) => Greeting::Welcome { name: "peer".into() },
            Err(error) => Greeting::Rejected { reason: format!("{error:#}") },
        };
        send_greeting(io, greeting).await;
        identity
    }

    async fn authenticate(&self, hello: Hello, chain: Chain, from: SocketAddr) -> anyhow::Result<ClientIdentity> {
        let supported_protocols = 1..=wire::PROTOCOL;
        if !supported_protocols.contains(&hello.protocol) {
            bail!("this server speaks protocol {}, not {}; upgrade it first", wire::PROTOCOL, hello.protocol);
        }

        // Replicas and gateways both set `replica`. A replica presents its serving certificate, and a gateway a token.
        if hello.replica && hello.token.is_none() {
            self.credentials.borrow().roots.verify_server(&chain).context("the certificate is not a replica's")?;
            return Ok(ClientIdentity::Peer(PeerKind::Replica));
        }

        let identity = match hello.token {
            None => ClientIdentity::Agent(self.authenticator.authenticate_certificate(&chain)?),
            Some(token) => {
                let claimed_pod = self.authenticator.claimed_pod(&token);
                let review = self.review_queue.run(from.ip(), claimed_pod, self.review_token(token, hello.replica));
                timeout(REVIEW_TIMEOUT, review).await.context("the server is busy")???
            }
        };

        let is_agent = matches!(identity, ClientIdentity::Agent(_));
        ensure!(!(is_agent && self.registry.is_draining()), "this replica is stopping");
        Ok(identity)
    }

    async fn review_token(&self, token: String, is_gateway: bool) -> anyhow::Result<ClientIdentity> {
        if is_gateway {
            self.authenticator.authenticate_gateway(token).await?;
            return Ok(ClientIdentity::Peer(PeerKind::Gateway));
        }
        Ok(ClientIdentity::Agent(self.authenticator.authenticate_token(token).await?))
    }

    /// Registers an agent's session and drives its connection. Returns the reason that the session ended.
    async fn run_agent_session(&self, io: Connection, agent: &AgentIdentity, version: String) -> anyhow::Error {
        let (opener, connection) = match Box::pin(http2::open(io, Limits::AGENT)).await {
            Ok(opened) => opened,
            Err(error) => return error,
        };
        let session = self.registry.register_session(agent.node.clone(), version, opener.clone());

        tokio::select! {
            biased;
            error = connection => error,
            reason = self.handle_session(&agent.node, &opener, session) => reason,
            () = self.authenticator.until_node_deleted(agent) => anyhow!("its Node was deleted"),
        }
    }

    /// Runs the session handler until it returns or the session is superseded. Then unregisters the session, and waits
    /// for its open streams to end.
    async fn handle_session(&self, node: &NodeName, opener: &Opener, session: SessionGuard) -> anyhow::Error {
        let reason = tokio::select! {
            biased;
            () = session.superseded.cancelled() => anyhow!("a newer session replaced it"),
            finished = (self.session_handler)(node.clone(), opener.clone()) => finished.unwrap_or_else(Into::into),
        };

        sleep(HANDOVER_PERIOD).await;
        drop(session);
        opener.drain().await;
        reason
    }
}

/// Performs the TLS handshake and reads the client's hello. Returns `None` if that fails or takes too long.
async fn handshake(acceptor: TlsAcceptor, tcp: TcpStream, from: SocketAddr) -> Option<NewConnection> {
    let span = info_span!("tunnel_connection", %from, node = field::Empty);
    let result = match timeout(HANDSHAKE_TIMEOUT, read_hello(acceptor, tcp)).instrument(span.clone()).await {
        Ok(result) => result,
        Err(elapsed) => Err(elapsed.into()),
    };

    match result {
        Ok((io, hello)) => Some(NewConnection { io, hello, from, span }),
        Err(error) => {
            // The health checks of load balancers end here too, so this is not a warning.
            span.in_scope(|| debug!(%from, %error, "a tunnel connection sent no hello"));
            None
        }
    }
}

async fn read_hello(acceptor: TlsAcceptor, tcp: TcpStream) -> io::Result<(Connection, Hello)> {
    let mut io = Box::new(acceptor.accept(ReadAhead::new(tcp)).await?);
    let (_, tls_state) = io.get_mut();
    tls_state.set_buffer_limit(Some(http2::TLS_BUFFER_SIZE));

    let hello = wire::receive(&mut io, wire::MAX_MESSAGE_SIZE).await?;
    Ok((io, hello))
}

/// A failure is ignored, because the connection is either closed next, or fails again when HTTP/2 starts.
async fn send_greeting(io: &mut Connection, greeting: Greeting) {
    let _ = timeout(HANDSHAKE_TIMEOUT, wire::send(io, &greeting)).await;
}
