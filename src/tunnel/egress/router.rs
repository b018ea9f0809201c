//! Carries one of kube-apiserver's connections to its target.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::anyhow;
use prometheus::{HistogramVec, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter_vec};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout};
use tracing::debug;

use super::atlas::{Atlas, Place, Route};
use super::upstream::Upstream;
use crate::keys;
use crate::tunnel::link::Refused;
use crate::tunnel::wire::path;
use crate::tunnel::{Address, Hub, Socket, Stream, connect_tcp, relay};

/// kube-apiserver would wait for ever.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// For a replica's news to arrive, after a stream to it failed.
const NEWS_LAG: Duration = Duration::from_millis(100);
/// Each of these is counted for edge nodes and for other targets apart, so that neither can crowd the other out.
const MAX_PENDING: usize = 1000;
const MAX_CONNECTIONS: usize = 20_000;

static DIALS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Connections that kube-apiserver asked for, by route (edge or direct) and result.";
    register_int_counter_vec!("holdfast_tunnel_dials_total", help, &["route", "result"]).expect("unique metric")
});

static LATENCY: LazyLock<HistogramVec> = LazyLock::new(|| {
    let (help, buckets) = ("Time to reach a target.", exponential_buckets(250e-6, 4.0, 9).expect("valid buckets"));
    register_histogram_vec!("holdfast_tunnel_dial_duration_seconds", help, &["route"], buckets).expect("unique metric")
});

struct Failure {
    /// For the metric.
    result: &'static str,
    message: String,
}

fn failure(result: &'static str, message: String) -> Failure {
    Failure { result, message }
}

struct Lane {
    name: &'static str,
    pending: Semaphore,
    connections: Semaphore,
}

impl Lane {
    fn new(name: &'static str) -> Self {
        DIALS.with_label_values(&[name, "connected"]);
        Self { name, pending: Semaphore::new(MAX_PENDING), connections: Semaphore::new(MAX_CONNECTIONS) }
    }
}

/// How a caller is told whether its connection was made.
#[derive(Clone, Copy, PartialEq)]
enum Manner {
    Connect,
    Transparent,
}

pub struct Router {
    hub: Arc<Hub>,
    atlas: watch::Receiver<Atlas>,
    upstream: Option<Upstream>,
    edge: Lane,
    direct: Lane,
}

impl Router {
    pub(super) fn new(hub: Arc<Hub>, atlas: watch::Receiver<Atlas>, upstream: Option<Upstream>) -> Self {
        Self { hub, atlas, upstream, edge: Lane::new("edge"), direct: Lane::new("direct") }
    }

    /// Serves a caller that starts with `CONNECT`.
    pub(super) async fn serve(self: Arc<Self>, mut caller: Socket) {
        let head = timeout(HEAD_TIMEOUT, caller.read_target())
            .await
            .unwrap_or_else(|_| Err(anyhow!("no request within {HEAD_TIMEOUT:?}")));
        let mut target = match head {
            Ok(target) => target,
            Err(error) => return drop(caller.refuse(400, &error.to_string()).await),
        };
        let route = self.atlas.borrow().route(&target.host);
        if let Route::Direct(ip) = route {
            target.host = ip.map_or(target.host, |ip| ip.to_string());
            let dialing = async {
                self.dial_direct(&target).await.map_err(|error| failure("failed", format!("{target}: {error:#}")))
            };
            return self.carry(&self.direct, caller, Manner::Connect, &target, dialing).await;
        }
        self.carry(&self.edge, caller, Manner::Connect, &target, self.dial_edge(route, &target)).await;
    }

    /// Serves a caller that believes it has reached `target` itself. Only edge nodes are reached this way.
    pub async fn serve_redirected(&self, caller: Socket, target: SocketAddr) {
        let target = Address::from(target);
        let route = self.atlas.borrow().route(&target.host);
        self.carry(&self.edge, caller, Manner::Transparent, &target, self.dial_edge(route, &target)).await;
    }

    async fn carry<E: relay::End>(
        &self,
        lane: &Lane,
        mut caller: Socket,
        manner: Manner,
        target: &Address,
        dialing: impl Future<Output = Result<E, Failure>>,
    ) {
        let started = Instant::now();
        let full = |limit, what| failure("limit", format!("Holdfast's limit of {limit} {what} is reached"));
        let dialed = async {
            let place = lane.connections.try_acquire().map_err(|_| full(MAX_CONNECTIONS, "connections"))?;
            let _pending = lane.pending.try_acquire().map_err(|_| full(MAX_PENDING, "pending dials"))?;
            let late = |_| failure("timeout", format!("{target} did not answer within {DIAL_TIMEOUT:?}"));
            Ok::<_, Failure>((timeout(DIAL_TIMEOUT, dialing).await.map_err(late)??, place))
        };
        let dialed = Box::pin(dialed).await;
        DIALS
            .with_label_values(&[lane.name, dialed.as_ref().map_or_else(|failure| failure.result, |_| "connected")])
            .inc();
        match dialed {
            Ok((end, _place)) => {
                LATENCY.with_label_values(&[lane.name]).observe(started.elapsed().as_secs_f64());
                if (manner == Manner::Transparent || caller.grant().await.is_ok())
                    && let Err(error) = relay(caller, end, &self.hub.closing).await
                {
                    debug!(%target, %error, "a connection was reset");
                }
            }
            Err(Failure { message, .. }) if manner == Manner::Connect => drop(caller.refuse(503, &message).await),
            Err(Failure { message, .. }) => tracing::info!(%target, reason = message, "refused a connection"),
        }
    }

    /// As kube-apiserver's own connection to `target` would go.
    pub async fn dial_direct(&self, target: &Address) -> anyhow::Result<Socket> {
        match &self.upstream {
            Some(upstream) => timeout(DIAL_TIMEOUT, upstream.connect(target)).await?,
            None => Ok(Socket::new(connect_tcp((target.host.as_str(), target.port), DIAL_TIMEOUT).await?)),
        }
    }

    async fn dial_edge(&self, route: Route, target: &Address) -> Result<Stream, Failure> {
        let place = match route {
            Route::Edge(place) => place,
            Route::Ambiguous(nodes) => {
                let names: Vec<_> = nodes.iter().take(3).map(|node| node.as_str()).collect();
                let (host, count, names) = (&target.host, nodes.len(), names.join(", "));
                let cure = "set kube-apiserver's --kubelet-preferred-address-types=Hostname";
                return Err(failure(
                    "ambiguous",
                    format!("{host} is ambiguous: {count} edge nodes have it ({names}); {cure}"),
                ));
            }
            Route::Direct(_) => return Err(failure("failed", format!("{target} is no edge node"))),
        };
        let is_kubelet = target.port == place.kubelet_port || keys::TUNNEL_PORTS.contains(&target.port);
        let path = format!("{}{}", path::DIAL, if is_kubelet { path::KUBELET.into() } else { target.port.to_string() });
        let mut retried = false;
        loop {
            self.check_presence(&place)?;
            match self.hub.open(&place.name, &path).await {
                Ok(stream) => return Ok(stream),
                Err(error) if retried || error.is::<Refused>() => {
                    self.check_presence(&place)?;
                    return Err(failure("refused", format!("node {}: {error:#}", place.name)));
                }
                // The connection was lost, and the agent may have another by now.
                Err(_) => tokio::time::sleep(NEWS_LAG).await,
            }
            retried = true;
        }
    }

    fn check_presence(&self, place: &Place) -> Result<(), Failure> {
        let Some(since) = self.hub.absent_since(&place.name, place.not_ready_since) else { return Ok(()) };
        let message = match self.hub.reaches_a_replica() {
            true => format!("node {} is offline: its agent has not been connected since {since:.0}", place.name),
            false => format!("node {} is out of reach: the gateway is connected to no Holdfast server", place.name),
        };
        Err(failure("offline", message))
    }

    pub fn edge_addresses(&self) -> BTreeSet<IpAddr> {
        self.atlas.borrow().edge_addresses()
    }

    /// The future ends at the next change to who has which address.
    pub fn next_change(&self) -> impl Future<Output = ()> + use<> {
        let mut atlas = self.atlas.clone();
        atlas.mark_unchanged();
        async move { drop(atlas.changed().await) }
    }
}
