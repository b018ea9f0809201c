//! Connects each of kube-apiserver's connections to its target, and relays it.
//!
//! The [`RouteTable`] says where a target is. An edge node is reached by a stream to its agent, and anything else by a
//! direct dial. A failure becomes a [`DialError`], whose message is what the user of kubectl sees.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::anyhow;
use futures::future::Either;
use http::StatusCode;
use prometheus::{HistogramVec, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter_vec};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, debug, debug_span, info};

use super::dial_error::DialError;
use super::route_table::{Route, RouteTable, RoutedNode};
use super::upstream::Upstream;
use crate::keys;
use crate::net::relay::Endpoint;
use crate::net::tcp::connect_marked;
use crate::net::{Address, Socket, connect_tcp, relay};
use crate::tunnel::registry::SessionRegistry;
use crate::tunnel::transport::Stream;
use crate::tunnel::transport::http2::StreamRejected;
use crate::tunnel::transport::wire::path;

/// kube-apiserver has no time limit of its own for a dial.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// For a redirected connection, the time for the tunnel, and then the time for the direct route.
const REDIRECT_STEP_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a client may take to send its `CONNECT` request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The delay before a failed stream is retried, in which the registry can learn of the agent's new session.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// The limit on dials in progress, for each [`RouteLimits`].
pub(super) const MAX_PENDING_DIALS: usize = 1000;
/// The limit on connections, including those being dialled, for each [`RouteLimits`].
pub(super) const MAX_CONNECTIONS: usize = 20_000;
/// The `result` label of a successful dial. [`DialError::result_label`] has the others.
const RESULT_CONNECTED: &str = "connected";

static DIALS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Connections that kube-apiserver asked for, by route (edge or direct) and result.";
    register_int_counter_vec!("holdfast_tunnel_dials_total", help, &["route", "result"]).expect("unique metric")
});

static DIAL_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "Time to reach a target.";
    let buckets = exponential_buckets(250e-6, 4.0, 9).expect("valid buckets");
    register_histogram_vec!("holdfast_tunnel_dial_duration_seconds", help, &["route"], buckets).expect("unique metric")
});

/// The limits of one kind of route. Edge nodes and direct targets have separate limits, so neither starves the other.
struct RouteLimits {
    /// The `route` label of the metrics.
    label: &'static str,
    pending_dials: Semaphore,
    connections: Semaphore,
}

impl RouteLimits {
    fn new(label: &'static str) -> Self {
        // Exports the series as zero before the first dial.
        DIALS.with_label_values(&[label, RESULT_CONNECTED]);
        Self { label, pending_dials: Semaphore::new(MAX_PENDING_DIALS), connections: Semaphore::new(MAX_CONNECTIONS) }
    }

    /// Runs `dial` within the limits and the timeout, and counts its result. The caller keeps the permit for as long as
    /// the connection is open.
    async fn dial<E>(
        &self,
        target: &Address,
        dial: impl Future<Output = Result<E, DialError>>,
    ) -> Result<(E, SemaphorePermit<'_>), DialError> {
        let started = Instant::now();
        // The span covers only the dial, because the relay would enter it for every chunk. The box frees the memory of
        // the dial's future for the rest of the connection.
        let span = debug_span!("egress_dial", %target, route = self.label);
        let dialed = Box::pin(self.dial_within_limits(target, dial).instrument(span)).await;

        let result = dialed.as_ref().map_or_else(DialError::result_label, |_| RESULT_CONNECTED);
        DIALS.with_label_values(&[self.label, result]).inc();
        if dialed.is_ok() {
            DIAL_DURATION.with_label_values(&[self.label]).observe(started.elapsed().as_secs_f64());
        }
        dialed
    }

    async fn dial_within_limits<E>(
        &self,
        target: &Address,
        dial: impl Future<Output = Result<E, DialError>>,
    ) -> Result<(E, SemaphorePermit<'_>), DialError> {
        let connection_permit = self.connections.try_acquire().map_err(|_| DialError::TooManyConnections)?;
        let _pending_permit = self.pending_dials.try_acquire().map_err(|_| DialError::TooManyPendingDials)?;

        match timeout(DIAL_TIMEOUT, dial).await {
            Ok(result) => Ok((result?, connection_permit)),
            Err(_) => Err(DialError::Timeout { target: target.clone(), limit: DIAL_TIMEOUT }),
        }
    }
}

/// Dials the targets of egress connections, and relays them.
pub struct Router {
    registry: Arc<SessionRegistry>,
    route_table: watch::Receiver<RouteTable>,
    upstream: Option<Upstream>,
    edge_limits: RouteLimits,
    direct_limits: RouteLimits,
}

impl Router {
    pub(super) fn new(
        registry: Arc<SessionRegistry>,
        route_table: watch::Receiver<RouteTable>,
        upstream: Option<Upstream>,
    ) -> Self {
        Self {
            registry,
            route_table,
            upstream,
            edge_limits: RouteLimits::new("edge"),
            direct_limits: RouteLimits::new("direct"),
        }
    }

    /// Serves a client that starts with a `CONNECT` request.
    pub(super) async fn serve_connect(self: Arc<Self>, mut client: Socket) {
        let request = match timeout(REQUEST_TIMEOUT, client.read_connect_target()).await {
            Ok(request) => request,
            Err(_) => Err(anyhow!("no request within {REQUEST_TIMEOUT:?}")),
        };
        let mut target = match request {
            Ok(target) => target,
            Err(error) => {
                let _ = client.reject_connect(StatusCode::BAD_REQUEST, &error.to_string()).await;
                return;
            }
        };

        let route = self.route_table.borrow().route(&target.host);
        if let Route::Direct(cloud_node_ip) = route {
            if let Some(ip) = cloud_node_ip {
                target.host = ip.to_string();
            }
            let dial = async {
                let dialed = self.dial_direct(&target).await;
                dialed.map_err(|cause| DialError::DirectDialFailed { target: target.clone(), cause })
            };
            self.dial_and_relay(&self.direct_limits, client, &target, dial).await;
        } else {
            let dial = self.dial_edge(route, &target);
            self.dial_and_relay(&self.edge_limits, client, &target, dial).await;
        }
    }

    /// Runs `dial`, tells the client the result, and relays the connection until it ends.
    async fn dial_and_relay<E: Endpoint>(
        &self,
        limits: &RouteLimits,
        mut client: Socket,
        target: &Address,
        dial: impl Future<Output = Result<E, DialError>>,
    ) {
        match limits.dial(target, dial).await {
            Ok((endpoint, _connection_permit)) => {
                if client.accept_connect().await.is_ok() {
                    self.relay(client, endpoint, target).await;
                }
            }
            Err(error) => drop(client.reject_connect(StatusCode::SERVICE_UNAVAILABLE, &error.to_string()).await),
        }
    }

    /// Serves a client whose connection to `destination` was redirected here. It does not know that there is a proxy.
    pub async fn serve_redirected(&self, client: Socket, destination: SocketAddr) {
        let target = Address::from(destination);
        match self.edge_limits.dial(&target, self.dial_redirected(destination, &target)).await {
            Ok((Either::Left(stream), _connection_permit)) => self.relay(client, stream, &target).await,
            Ok((Either::Right(socket), _connection_permit)) => self.relay(client, socket, &target).await,
            Err(error) => info!(%target, reason = error.to_string(), "rejected a connection"),
        }
    }

    /// Tries the tunnel, and then the host's own route, so that a redirect never cuts off a node that has one.
    ///
    /// The tunnel comes first, because in the cloud's network a site's private address may belong to another machine.
    async fn dial_redirected(
        &self,
        mut destination: SocketAddr,
        target: &Address,
    ) -> Result<Either<Stream, Socket>, DialError> {
        let through_tunnel = || async {
            let route = self.route_table.borrow().route(&target.host);
            let dialed = timeout(REDIRECT_STEP_TIMEOUT, self.dial_edge(route, target)).await;
            dialed.unwrap_or_else(|_| Err(DialError::Timeout { target: target.clone(), limit: REDIRECT_STEP_TIMEOUT }))
        };
        let tunnel_error = match through_tunnel().await {
            Ok(stream) => return Ok(Either::Left(stream)),
            Err(error) => error,
        };

        if keys::TUNNEL_PORTS.contains(&destination.port()) {
            destination.set_port(keys::KUBELET_PORT);
        }
        // An agent that has lost its replica is back within a moment.
        let once_reconnected = async {
            let mut lacks_session = tunnel_error.lacks_session();
            while lacks_session {
                sleep(RETRY_DELAY).await;
                match through_tunnel().await {
                    Ok(stream) => return Some(stream),
                    Err(error) => lacks_session = error.lacks_session(),
                }
            }
            None
        };
        tokio::select! {
            Ok(tcp) = connect_marked(destination, REDIRECT_STEP_TIMEOUT) => Ok(Either::Right(Socket::new(tcp))),
            Ok(Some(stream)) = timeout(REDIRECT_STEP_TIMEOUT, once_reconnected) => Ok(Either::Left(stream)),
            else => Err(tunnel_error),
        }
    }

    async fn relay(&self, client: Socket, endpoint: impl Endpoint, target: &Address) {
        if let Err(error) = relay(client, endpoint, &self.registry.closing).await {
            debug!(%target, %error, "a connection was reset");
        }
    }

    /// Connects to `target` outside the tunnel, as kube-apiserver would: through the upstream proxy if there is one.
    pub async fn dial_direct(&self, target: &Address) -> anyhow::Result<Socket> {
        match &self.upstream {
            Some(upstream) => timeout(DIAL_TIMEOUT, upstream.connect(target)).await?,
            None => Ok(Socket::new(connect_tcp((target.host.as_str(), target.port), DIAL_TIMEOUT).await?)),
        }
    }

    /// Opens a stream to the target's port through its node's agent. If the connection fails, it retries once.
    async fn dial_edge(&self, route: Route, target: &Address) -> Result<Stream, DialError> {
        let node = match route {
            Route::Edge(node) => node,
            Route::Ambiguous(nodes) => return Err(DialError::Ambiguous { host: target.host.clone(), nodes }),
            Route::Direct(_) => return Err(DialError::NotAnEdgeNode { target: target.clone() }),
        };
        let path = dial_path(&node, target.port);

        let mut is_retry = false;
        loop {
            self.ensure_connected(&node)?;
            let cause = match self.registry.open(&node.name, &path).await {
                Ok(stream) => return Ok(stream),
                Err(cause) => cause,
            };

            if is_retry || cause.is::<StreamRejected>() {
                // If the agent has disconnected meanwhile, that is the more useful error.
                self.ensure_connected(&node)?;
                return Err(DialError::StreamFailed { node: node.name, cause });
            }

            // The connection was lost, and the agent may already have another.
            sleep(RETRY_DELAY).await;
            is_retry = true;
        }
    }

    fn ensure_connected(&self, node: &RoutedNode) -> Result<(), DialError> {
        let Some(since) = self.registry.absent_since(&node.name, node.not_ready_since) else { return Ok(()) };
        if self.registry.can_reach_a_replica() {
            Err(DialError::NodeOffline { node: node.name.clone(), since })
        } else {
            Err(DialError::NoServer { node: node.name.clone() })
        }
    }

    /// The IP addresses that are not dialled directly, because they belong to edge nodes.
    pub fn edge_addresses(&self) -> BTreeSet<IpAddr> {
        self.route_table.borrow().edge_addresses()
    }

    /// Whether the route table has its initial lists.
    pub fn has_synced(&self) -> bool {
        self.route_table.borrow().has_synced()
    }

    /// Returns a future that resolves at the first update of the route table after this call.
    pub fn next_change(&self) -> impl Future<Output = ()> + use<> {
        let mut route_table = self.route_table.clone();
        route_table.mark_unchanged();
        async move {
            let _ = route_table.changed().await;
        }
    }
}

/// The path of the stream that reaches `port` on `node`.
fn dial_path(node: &RoutedNode, port: u16) -> String {
    // With the kubelet port override, kube-apiserver dials a tunnel port when it means the kubelet.
    let is_kubelet = port == node.kubelet_port || keys::TUNNEL_PORTS.contains(&port);
    if is_kubelet { format!("{}{}", path::DIAL, path::KUBELET) } else { format!("{}{port}", path::DIAL) }
}
