//! Replacing a DaemonSet's pods when their nodes are ready for it.
//!
//! Any replica's [`Desk`] records what people ask for. The leader's [`rollout`] controller hands the facts to the
//! pure planner, and carries its plan out.

mod desk;
mod erase;
mod hold;
mod ledger;
mod order;
mod placement;
mod plan;
pub mod policy;
mod pull;
mod release;
pub mod rollout;
mod state;
mod view;
pub mod wire;

pub use self::desk::{Caller, Desk};
pub use self::erase::erase;
pub use self::order::{Order, Verb};
pub use self::plan::Outcome;
pub use self::state::Phase;
pub use self::view::{LATEST, PodUpgrade, PodUpgradeSpec};
