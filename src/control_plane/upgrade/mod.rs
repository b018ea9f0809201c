//! Upgrades the pods of `OnDelete` DaemonSets, each when its node is ready for it. This code runs in the servers.
//!
//! Any replica records upgrade requests on the Pod, through the [`UpgradeService`]. The leader runs the [`rollout`]
//! controller, which takes a snapshot of each DaemonSet, asks the planner what to do with each pod, and does it.
//! An upgrade is the deletion of the old pod: Kubernetes then creates one from the DaemonSet's newest revision, or
//! from the one at which its node is pinned. A rollback is the same step, with the pin moved to an earlier revision.
//!
//! | Module | Purpose |
//! |---|---|
//! | `service` | Validates and records the requests of users and agents |
//! | `rollout` | The controller: one reconcile loop for each DaemonSet, and all of its I/O |
//! | `plan` | Decides each pod's phase and next step, as a pure function |
//! | `protocol` | The order of API calls that replaces a pod safely, and that verifies the new one |
//! | `rollout_state` | The ConfigMap that records the in-flight upgrades, the waves, the revisions' history and the pins |
//! | `revisions` | Reads and stores pod templates, and gives a new pod an earlier one |
//! | `pinning` | Decides which revision a new pod gets, for the pod webhook |
//! | `history` | Lists a DaemonSet's revisions, for `holdfast rollout history` |
//! | `recovery` | Rebuilds a damaged rollout state, and remembers the failures of deleted Nodes |
//! | `reachability` | Decides whether a node is online |
//! | `placement` | Decides whether a DaemonSet's pod would start on a node |
//! | `capacity` | Decides whether a new pod has room on its node and in its quota |
//! | `view` | Corrects what the API shows for a pod that cannot be updated |
//! | `pull` | The pod that pulls the new images before the old pod is deleted |
//! | `cleanup` | Removes all upgrade state, for `holdfast uninstall` |

mod capacity;
mod cleanup;
pub mod history;
pub mod pinning;
pub mod placement;
mod plan;
mod protocol;
mod pull;
mod reachability;
mod recovery;
mod revisions;
pub mod rollout;
pub(crate) mod rollout_state;
mod service;
mod view;

pub use self::cleanup::remove_all_state;
pub use self::plan::Outcome;
pub use self::service::{Caller, UpgradeService};
pub use self::view::RejectedUpdates;
