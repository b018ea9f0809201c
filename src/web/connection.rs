//! A client's connection, and the memory that it is charged to the process's [`Budget`].
//!
//! Whatever holds memory for a connection across a wait keeps a [`Charge`] for it: the socket for its buffers, and a
//! handler for what it has parsed or is about to send.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use actix_web::HttpRequest;
use parking_lot::Mutex;
use prometheus::{IntCounterVec, PullingGauge, register_int_counter_vec};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::budget::{Budget, Caller, ConnectionId};

const BUDGET_BYTES: usize = 96 << 20;
/// A flood can have thousands of connections closed in a second.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

static BUDGET: Mutex<Budget> = Mutex::new(Budget::new(BUDGET_BYTES));
static LAST_LOGGED: Mutex<Option<Instant>> = Mutex::new(None);

/// Forcing this also registers the gauge.
pub(super) static CLOSED: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "The estimated memory that HTTP connections hold, of a budget of 96 MiB.";
    let gauge = PullingGauge::new("holdfast_http_memory_bytes", help, Box::new(|| BUDGET.lock().total() as f64));
    prometheus::register(Box::new(gauge.expect("valid metric"))).expect("unique metric");

    let help = "HTTP connections that were closed to protect the server, by reason: memory, stalled or pipelining.";
    let closed = register_int_counter_vec!("holdfast_http_connections_closed_total", help, &["reason"]);
    let closed = closed.expect("unique metric");
    for reason in ["memory", "stalled", "pipelining"] {
        closed.with_label_values(&[reason]);
    }
    closed
});

/// A handle to one connection of a [`super::server`]. It stays in the budget until the last handle is dropped.
#[derive(Clone)]
pub struct Connection(Rc<Shared>);

struct Shared {
    id: ConnectionId,
    address: IpAddr,
    caller: RefCell<Caller>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        BUDGET.lock().close(self.id);
    }
}

impl Connection {
    /// `close` is cancelled if the connection must end to free memory.
    pub(super) fn open(address: IpAddr, close: CancellationToken) -> Self {
        let caller = Caller::Address(address);
        let id = BUDGET.lock().open(caller.clone(), close, Instant::now());
        Self(Rc::new(Shared { id, address, caller: RefCell::new(caller) }))
    }

    /// `None` if the request came through another kind of server.
    pub fn of(request: &HttpRequest) -> Option<&Self> {
        request.conn_data()
    }

    pub(super) fn caller(&self) -> Caller {
        self.0.caller.borrow().clone()
    }

    /// Counts the connection against its client's address.
    pub(super) fn start_request(&self) {
        self.0.caller.replace(Caller::Address(self.0.address));
        self.mark_active();
    }

    /// Counts the connection against an authenticated user, until its next request.
    pub fn attribute_to_user(&self, name: &str) {
        self.0.caller.replace(Caller::User(name.into()));
        self.mark_active();
    }

    /// Makes the connection less likely to be closed than those of its caller that have been idle for longer.
    pub fn mark_active(&self) {
        BUDGET.lock().mark_active(self.0.id, self.caller(), Instant::now());
    }

    pub(super) fn new_charge(&self, bytes: usize) -> Charge {
        let charge = Charge { connection: Some(self.clone()), bytes: Cell::new(0) };
        charge.set(bytes);
        charge
    }
}

/// Memory that is counted against a connection until this is dropped.
pub struct Charge {
    connection: Option<Connection>,
    bytes: Cell<usize>,
}

impl Charge {
    /// A charge of zero on the request's connection.
    pub fn new(request: &HttpRequest) -> Self {
        Self { connection: Connection::of(request).cloned(), bytes: Cell::new(0) }
    }

    /// Changes the amount. If that exceeds the budget, connections are closed, and this may be one of them.
    pub fn set(&self, bytes: usize) {
        let old_bytes = self.bytes.replace(bytes);
        let Some(connection) = self.connection.as_ref().filter(|_| bytes != old_bytes) else { return };

        let now = Instant::now();
        let evicted = BUDGET.lock().charge(connection.0.id, old_bytes, bytes, now);
        let Some(caller) = evicted.first() else { return };
        CLOSED.with_label_values(&["memory"]).inc_by(evicted.len() as u64);

        let mut last_logged = LAST_LOGGED.lock();
        if last_logged.is_none_or(|logged| now.duration_since(logged) > LOG_INTERVAL) {
            *last_logged = Some(now);
            warn!(?caller, "the memory for requests is used up; closing connections of the caller that holds the most");
        }
    }

    /// Like [`Self::set`], but does nothing and returns false if the caller would hold more than half of the budget.
    pub fn try_set(&self, bytes: usize) -> bool {
        let has_room = |connection: &Connection| BUDGET.lock().is_within_share(&connection.caller(), bytes);
        let is_allowed = self.connection.as_ref().is_none_or(has_room);
        if is_allowed {
            self.set(bytes);
        }
        is_allowed
    }

    pub(super) fn raise_to(&self, bytes: usize) {
        self.set(bytes.max(self.bytes.get()));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
