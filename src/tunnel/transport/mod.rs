//! The protocol of one tunnel connection. Agents, gateways and servers all use it.
//!
//! A connection starts with a TLS handshake. The client then sends a [`wire::Hello`], and the server answers with a
//! [`wire::Greeting`]. Everything after that is HTTP/2, in which each request is one two-way byte stream.
//!
//! - [`dial`] connects to a server and performs the handshake.
//! - [`wire`] defines the messages and the paths of streams.
//! - [`http2`] opens and serves streams, and sizes their flow-control windows.
//! - `stream` turns an HTTP/2 stream into a byte stream, [`Stream`].
//! - `keepalive` sends pings, and detects a dead connection.
//! - `read_ahead` buffers reads from the TCP socket, below TLS.

pub mod dial;
pub mod http2;
mod keepalive;
pub(super) mod read_ahead;
mod stream;
pub mod wire;

pub use self::keepalive::Keepalive;
pub use self::stream::Stream;
