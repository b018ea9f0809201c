//! The server side of the tunnel, which runs in every server replica.
//!
//! - `listener` accepts connections from agents, gateways and other replicas, and runs each until it ends.
//! - `authenticator` checks the credentials of agents and gateways.
//! - `review_queue` shares the API server's TokenReviews among the clients that are waiting for one.
//! - [`balance`] moves agents to other replicas, to even out the load and before a shutdown.

mod authenticator;
pub mod balance;
mod listener;
mod review_queue;

pub use self::authenticator::TunnelAuthenticator;
pub use self::listener::{Listener, SessionHandler};
