//! A pod's upgrade state, and the transitions that the API and the rollout controller share.
//!
//! The state is stored on the Pod itself, so it survives restarts of the servers and disappears with the pod. The
//! `storage` module reads and writes it.
//!
//! | [`Phase`] | Meaning |
//! |---|---|
//! | `UpToDate` | The pod runs the newest revision |
//! | `Available` | There is a newer revision, and nothing has requested it |
//! | `Waiting` | The upgrade is wanted but cannot proceed yet; the message says why |
//! | `Pulling` | The new images are being pulled while the old pod runs |
//! | `Replacing` | The old pod is being deleted |
//! | `Suspended` | Upgrades of this DaemonSet are suspended on this node |
//! | `Failed` | An image cannot be pulled, or a write is rejected; the old pod keeps running and the step is retried |

mod obstacle;
mod storage;

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::obstacle::Obstacle;
pub use self::storage::InitialTarget;
use super::TargetRevision;
use crate::k8s::{PodInfo, Revision, Uid};

// The phases are described in the table above, because doc comments here would change the OpenAPI schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    UpToDate,
    Available,
    Waiting,
    Pulling,
    Replacing,
    Suspended,
    Failed,
}

impl Phase {
    pub const ALL: [Self; 7] =
        [Self::UpToDate, Self::Available, Self::Waiting, Self::Pulling, Self::Replacing, Self::Suspended, Self::Failed];
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A user's request to upgrade a pod, to roll it back, or only to pull its new images. It is stored as JSON in an
/// annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct UpgradeRequest {
    /// The pod that the request is for. It keeps a request that was copied into a pod template from applying to other
    /// pods.
    pub uid: Uid,
    pub revision: Revision,
    /// The request applies to whichever revision is newest, and so never expires.
    pub latest: bool,
    /// The user who made the request.
    pub by: String,
    pub at: Timestamp,
    /// Replace the pod without the agent's approval.
    pub force: bool,
    /// Pull the images, but do not replace the pod.
    pub pull_only: bool,
    /// The request has expired, because the DaemonSet got a newer revision first. It stays expired even if the
    /// DaemonSet is rolled back.
    #[serde(rename = "lapsed")]
    pub expired: bool,
    /// Set for a rollback: the revision that was the newest when it was requested. No rollout takes the node to that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_from: Option<Revision>,
    /// `revision` had already been taken back when the request was made, and the user wants it all the same.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retry: bool,
}

impl UpgradeRequest {
    pub fn is_rollback(&self) -> bool {
        self.rollback_from.is_some()
    }
}

/// The revision that the pod would be upgraded to, and the progress of pulling its images. It is stored as JSON in an
/// annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct UpgradeTarget {
    pub revision: Revision,
    pub images: Vec<ImageChange>,
    /// The pod goes back to this revision, on request or because its own has failed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rollback: bool,
    /// When the pull of this revision's images finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pulled_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<PullFailure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<Obstacle>,
}

/// A container whose image the upgrade changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImageChange {
    /// The container's name.
    pub container: String,
    /// The image that it runs now; empty for a new container.
    pub from: String,
    /// The image that it will run.
    pub to: String,
}

/// The most recent failed image pull.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PullFailure {
    /// The UID of the pull pod that failed.
    pub pull: Uid,
    /// How many pulls in a row have failed.
    pub count: u32,
    pub at: Timestamp,
    pub message: String,
}

/// Everything that Holdfast stores about one pod's upgrade. The default is the state of a pod that is up to date.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodUpgradeState {
    pub phase: Phase,
    /// Why the upgrade is in this phase, for people to read.
    pub message: String,
    /// The most recent request, which may have expired. See [`Self::pending_request`].
    pub request: Option<UpgradeRequest>,
    /// `None` for a pod that is up to date.
    pub target: Option<UpgradeTarget>,
}

impl PodUpgradeState {
    /// This stored state of the pod's, updated to have the target. The caller still has to set the phase.
    pub fn for_target(&self, target: &TargetRevision, is_rollback: bool, pod: &PodInfo) -> Self {
        if pod.revision == target.revision {
            return Self::default();
        }
        let mut state = self.clone();

        // The progress of a pull counts only for the revision that was pulled.
        let same_target = state.target.take().filter(|stored| stored.revision == target.revision);
        state.target = Some(UpgradeTarget {
            revision: target.revision.clone(),
            images: target.image_changes(pod),
            rollback: is_rollback,
            ..same_target.unwrap_or_default()
        });

        if let Some(request) = &mut state.request {
            let covers_target = request.latest || request.revision == target.revision;
            if !covers_target {
                request.expired = true;
            }
        }
        state
    }

    /// The request, unless it has expired.
    pub fn pending_request(&self) -> Option<&UpgradeRequest> {
        self.request.as_ref().filter(|request| !request.expired)
    }

    /// The pending request, if it is for a rollback.
    pub fn pending_rollback(&self) -> Option<&UpgradeRequest> {
        self.pending_request().filter(|request| request.is_rollback())
    }

    /// What holds back this pod alone, if anything does.
    pub fn obstacle(&self) -> Option<Obstacle> {
        self.target.as_ref()?.obstacle
    }

    /// Sets the phase and its message, and removes any obstacle.
    pub fn with_phase(mut self, phase: Phase, message: impl Into<String>) -> Self {
        if let Some(target) = &mut self.target {
            target.obstacle = None;
        }
        Self { phase, message: message.into(), ..self }
    }

    /// Sets the obstacle, its phase and the message.
    pub fn with_obstacle(mut self, obstacle: Obstacle, message: impl Into<String>) -> Self {
        if let Some(target) = &mut self.target {
            target.obstacle = Some(obstacle);
        }
        Self { phase: obstacle.phase(), message: message.into(), ..self }
    }

    /// Sets the phase for a pod whose upgrade neither a user nor a rollout has asked for: `Available` or `UpToDate`.
    pub fn without_pending_upgrade(self) -> Self {
        let Some(target) = &self.target else { return Self::default() };
        let newest = &target.revision;

        let message = if let Some(UpgradeRequest { by, revision, .. }) = self.expired_request() {
            let cause = if revision == newest {
                format!("revision {revision} had failed or been superseded")
            } else {
                format!("it was for revision {revision}, and {newest} is now the newest")
            };
            format!("the request by {by} expired: {cause}; request the upgrade again")
        } else if target.pulled_at.is_some() {
            format!("revision {newest} is available, and its images are on the node")
        } else {
            format!("revision {newest} is available")
        };
        self.with_phase(Phase::Available, message)
    }

    /// Whether this state shows an expired request that the `previous` state did not show.
    pub fn request_newly_expired(&self, previous: &Self) -> bool {
        self.expired_request().is_some() && self.request != previous.request
    }

    fn expired_request(&self) -> Option<&UpgradeRequest> {
        self.request.as_ref().filter(|request| request.expired)
    }
}
