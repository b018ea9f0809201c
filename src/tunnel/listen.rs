//! The tunnel's port, where agents, gateways and other replicas dial in.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use prometheus::{IntCounterVec, register_int_counter_vec};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use super::admit::{Admitted, Doorkeeper};
use super::line::Line;
use super::link::{self, Limits, Opener};
use super::wire::{self, Greeting, Hello};
use super::{Hub, peers};
use crate::cluster::NodeName;
use crate::pki::{Chain, Credentials, tls};

/// For a stranger to finish TLS and say hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Strangers at a time. Beyond it the oldest is dropped, so idle connections cannot keep agents out.
const MAX_STRANGERS: usize = 2048;
/// TokenReviews at a time, so that a fleet that reconnects at once does not flood the API server.
const MAX_REVIEWS: usize = 32;
/// Callers that have said hello and wait for their review.
const MAX_WAITING: usize = 2048;
/// A session that has been replaced takes streams for this long still, while the news reaches every gateway.
const HANDOVER: Duration = Duration::from_secs(1);

static CONNECTIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Connections to the tunnel's port that said hello, by result.";
    register_int_counter_vec!("holdfast_tunnel_connections_total", help, &["result"]).expect("unique metric")
});

/// Runs for as long as an agent's session does, and ends the session by returning.
pub type Attendant = Box<dyn Fn(NodeName, Opener) -> AbortOnDropHandle<anyhow::Error> + Send + Sync>;

pub struct Listener {
    hub: Arc<Hub>,
    credentials: Credentials,
    doorkeeper: Doorkeeper,
    attend: Attendant,
    reviews: Semaphore,
    waiting: Semaphore,
}

enum Caller {
    Agent(Admitted),
    Peer { is_gateway: bool },
}

/// Boxed, since each future that it passes through would keep room for it while the session lasts.
type Connection = Box<TlsStream<Line<TcpStream>>>;

impl Listener {
    pub fn new(hub: Arc<Hub>, credentials: Credentials, doorkeeper: Doorkeeper, attend: Attendant) -> Self {
        Self {
            hub,
            credentials,
            doorkeeper,
            attend,
            reviews: Semaphore::new(MAX_REVIEWS),
            waiting: Semaphore::new(MAX_WAITING),
        }
    }

    /// Every session ends when this future is dropped.
    pub async fn run(self, socket: TcpListener) {
        let acceptor = TlsAcceptor::from(Arc::new(tls::server(self.credentials.clone())));
        let this = Arc::new(self);
        let (mut strangers, mut sessions) = (JoinSet::new(), JoinSet::new());
        let mut arrivals = std::collections::VecDeque::new();
        loop {
            tokio::select! {
                accepted = socket.accept() => match accepted {
                    Ok((tcp, from)) => {
                        arrivals.push_back(strangers.spawn(hear(acceptor.clone(), tcp, from)));
                        if arrivals.len() > MAX_STRANGERS && let Some(oldest) = arrivals.pop_front() {
                            oldest.abort();
                        }
                    }
                    Err(error) => {
                        warn!(%error, "cannot accept a tunnel connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                },
                Some(heard) = strangers.join_next() => {
                    while arrivals.pop_front_if(|task| task.is_finished()).is_some() {}
                    if let Ok(Some((io, hello, from))) = heard {
                        sessions.spawn(this.clone().session(io, hello, from));
                    }
                }
                Some(_) = sessions.join_next() => {}
            }
        }
    }

    async fn session(self: Arc<Self>, mut io: Connection, hello: Hello, from: SocketAddr) {
        if hello.probe {
            let _ = timeout(HELLO_TIMEOUT, wire::send(&mut io, &Greeting::Time { now: jiff::Timestamp::now() })).await;
            return;
        }
        let version = format!("{:.32}", hello.version);
        let chain = io.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let admitted = Box::pin(self.admit(hello, chain)).await;
        CONNECTIONS.with_label_values(&[if admitted.is_ok() { "admitted" } else { "refused" }]).inc();
        let greeting = match &admitted {
            Ok(Caller::Agent(agent)) => Greeting::Welcome { name: agent.node.to_string() },
            Ok(Caller::Peer { .. }) => Greeting::Welcome { name: "peer".into() },
            Err(error) => Greeting::Refused { reason: format!("{error:#}") },
        };
        let _ = timeout(HELLO_TIMEOUT, wire::send(&mut io, &greeting)).await;
        match admitted {
            Ok(Caller::Agent(agent)) => {
                info!(node = %agent.node, %from, version, "agent connected");
                let reason = self.hold(io, &agent, version).await;
                info!(node = %agent.node, %from, reason = format!("{reason:#}"), "agent disconnected");
            }
            Ok(Caller::Peer { is_gateway }) => {
                Box::pin(link::serve(io, Limits::PEER, |incoming| {
                    peers::serve(self.hub.clone(), incoming, is_gateway)
                }))
                .await;
            }
            Err(_) if self.hub.is_draining() => {}
            Err(error) => warn!(%from, reason = format!("{error:#}"), "refused a tunnel connection"),
        }
    }

    async fn admit(&self, hello: Hello, chain: Chain) -> anyhow::Result<Caller> {
        let (theirs, ours) = (hello.protocol, wire::PROTOCOL);
        ensure!((1..=ours).contains(&theirs), "this server speaks protocol {ours}, not {theirs}; upgrade it first");
        if hello.replica && hello.token.is_none() {
            self.credentials.borrow().roots.verify_server(&chain).context("the certificate is not a replica's")?;
            return Ok(Caller::Peer { is_gateway: false });
        }
        let _waiting =
            self.waiting.try_acquire().map_err(|_| anyhow!("the limit of {MAX_WAITING} handshakes is reached"))?;
        let _turn = timeout(HELLO_TIMEOUT, self.reviews.acquire()).await.context("the server is busy")?;
        let caller = match hello.token {
            Some(token) if hello.replica => {
                return self.doorkeeper.admit_gateway(token).await.map(|()| Caller::Peer { is_gateway: true });
            }
            token => Caller::Agent(self.doorkeeper.admit(token, &chain).await?),
        };
        ensure!(!self.hub.is_draining(), "this replica is stopping");
        Ok(caller)
    }

    async fn hold(&self, io: Connection, agent: &Admitted, version: String) -> anyhow::Error {
        let (opener, connection) = match Box::pin(link::open(io, Limits::AGENT)).await {
            Ok(link) => link,
            Err(error) => return error,
        };
        let seat = self.hub.seat(agent.node.clone(), version, opener.clone());
        let serving = async {
            let reason = tokio::select! {
                biased;
                () = seat.superseded.cancelled() => anyhow!("a newer session took its place"),
                ended = (self.attend)(agent.node.clone(), opener.clone()) => ended.unwrap_or_else(Into::into),
            };
            tokio::time::sleep(HANDOVER).await;
            drop(seat);
            opener.run_dry().await;
            reason
        };
        tokio::select! {
            biased;
            error = connection => error,
            reason = serving => reason,
            () = self.doorkeeper.revoked(agent) => anyhow!("its Node was deleted"),
        }
    }
}

async fn hear(acceptor: TlsAcceptor, tcp: TcpStream, from: SocketAddr) -> Option<(Connection, Hello, SocketAddr)> {
    let hearing = async {
        let mut io = Box::new(acceptor.accept(Line::new(tcp)).await?);
        io.get_mut().1.set_buffer_limit(Some(link::TLS_BUFFER));
        let hello = wire::receive(&mut io, wire::SMALL).await?;
        Ok((io, hello, from))
    };
    let heard: std::io::Result<_> = timeout(HELLO_TIMEOUT, hearing).await.unwrap_or_else(|late| Err(late.into()));
    // Load balancers' health checks end here too, so this is no warning.
    heard.inspect_err(|error| debug!(%from, %error, "a tunnel connection said no hello")).ok()
}
