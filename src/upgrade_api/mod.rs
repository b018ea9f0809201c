//! The upgrade types that the servers, the agents and the command line share.
//!
//! An upgrade replaces one DaemonSet pod with a pod of the DaemonSet's newest revision. A rollback is the same
//! step towards an earlier one. A user sends an [`UpgradeCommand`].
//! A server applies it to the pod's [`state::PodUpgradeState`] and stores the result on the Pod.
//! The rollout controller in `control_plane::upgrade` then acts on that state, and the API shows it as a
//! [`PodUpgrade`].
//!
//! | File | Purpose |
//! |---|---|
//! | `command` | What a user can ask for, and how that changes a pod's state |
//! | `state` | The state that is stored on each Pod |
//! | `suspension` | The suspensions that are stored on each Node |
//! | `revision` | A DaemonSet's revision, and the images that it changes |
//! | `policy` | The DaemonSet's annotations: strategy, `max-unavailable`, waves and maintenance windows |
//! | `pod_upgrade`, `history` | The resources that the aggregated API serves |
//! | `wire`, `pod_changes` | The messages between a server and an agent |

pub mod command;
pub mod history;
pub mod pod_changes;
pub mod pod_upgrade;
pub mod policy;
pub mod revision;
pub mod state;
mod suspension;
pub mod wire;

pub use self::command::{UpgradeCommand, Verb};
pub use self::pod_upgrade::{LATEST, PodUpgrade, PodUpgradeSpec};
pub use self::revision::TargetRevision;
pub use self::state::{Obstacle, Phase};
pub use self::suspension::Suspension;

/// The parameter of a list that selects pods by the labels of their nodes, for users who may not list Nodes. The
/// response repeats it in a field of the same name, which tells a client that the server has not ignored it.
pub const NODE_SELECTOR: &str = "nodeSelector";
