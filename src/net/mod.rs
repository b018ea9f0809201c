//! Networking code that knows nothing of Kubernetes. The servers, the gateway and the edge components all use it.
//!
//! - `address` parses and prints `HOST:PORT`.
//! - [`accept`] is the accept loop of a listener.
//! - `socket` wraps a TCP, TLS or Unix connection in one type, [`Socket`].
//! - [`connect`] speaks HTTP `CONNECT` on a [`Socket`], as a client and as a proxy.
//! - [`proxy`] reads the HTTP proxy from the environment.
//! - [`loopback`] is an HTTP client for ports on this machine.
//! - [`mod@relay`] copies data between two connections.
//! - [`thread`] owns the thread on which a server or a gateway does that copying.

pub mod accept;
mod address;
pub mod connect;
pub mod loopback;
pub mod proxy;
pub mod relay;
mod socket;
pub mod thread;

pub use self::address::{Address, DEFAULT_PORT};
pub use self::relay::relay;
pub use self::socket::{Socket, Transport, connect_tcp};
