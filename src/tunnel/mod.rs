//! Streams from any replica or gateway to any node's agent, over the one connection that the agent dialled.
//!
//! A connection is TLS, then a greeting each way ([`wire`]), then HTTP/2 ([`link`]).

mod address;
mod admit;
pub mod balance;
pub mod connect;
pub mod dial;
pub mod egress;
mod hub;
mod line;
pub mod link;
mod listen;
pub mod peers;
mod pulse;
mod relay;
mod session;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
pub mod thread;
pub mod wire;

pub use self::address::{Address, DEFAULT_PORT};
pub use self::admit::Doorkeeper;
pub use self::hub::{Hub, Presence};
pub use self::listen::{Attendant, Listener};
pub use self::relay::relay;
pub use self::session::Session;
pub use self::socket::{Socket, connect_tcp};
pub use self::stream::Stream;
