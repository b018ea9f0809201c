//! Streams from any replica to any node's agent, over the one connection that the agent dialled.
//!
//! A connection is TLS, then a greeting each way ([`wire`]), then HTTP/2 ([`link`]).

mod address;
mod admit;
pub mod dial;
mod hub;
pub mod link;
mod listen;
mod peers;
mod stream;
#[cfg(test)]
mod tests;
pub mod wire;

pub use self::address::{Address, DEFAULT_PORT};
pub use self::admit::Doorkeeper;
pub use self::hub::{Hub, Presence};
pub use self::listen::{Attendant, Listener};
pub use self::peers::follow_peers;
pub use self::stream::Stream;
