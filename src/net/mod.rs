//! Networking code that knows nothing of Kubernetes. The servers, the gateway and the edge components all use it.
//!
//! - `address` parses and prints `HOST:PORT`.
//! - [`tcp`] opens connections, and tries a name's addresses side by side.
//! - [`accept`] is the accept loop of a listener, and [`per_address`] limits each client's connections.
//! - [`interface`] adds an address to the host's loopback interface.
//! - `socket` wraps a TCP, TLS or Unix connection in one type, [`Socket`].
//! - [`counted`] counts the bytes on an edge node's link.
//! - [`connect`] speaks HTTP `CONNECT` on a [`Socket`], as a client and as a proxy.
//! - [`proxy`] dials through the proxy that the environment names, and `no_proxy` says when not to.
//! - [`nftables`] keeps a table of firewall rules for as long as this process runs.
//! - [`loopback`] is an HTTP client for ports on this machine.
//! - [`mod@relay`] copies data between two connections.
//! - [`thread`] owns the thread on which a server or a gateway does that copying.

pub mod accept;
mod address;
pub mod connect;
pub mod counted;
pub mod interface;
pub mod loopback;
pub mod nftables;
mod no_proxy;
pub mod per_address;
pub mod proxy;
pub mod relay;
mod socket;
pub mod tcp;
pub mod thread;

pub use self::address::{Address, DEFAULT_PORT};
pub use self::relay::relay;
pub use self::socket::{Socket, Transport};
pub use self::tcp::connect_tcp;
