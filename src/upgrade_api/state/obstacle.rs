//! What holds back the upgrade of one pod, while the rest of its rollout goes on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Phase;

/// It is stored on the pod, and served as `status.reason`, so the names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Obstacle {
    /// kube-apiserver rejects Holdfast's writes to the pod.
    UpdateRejected,
    /// kube-apiserver rejects the pod's deletion.
    DeletionRejected,
    /// The node cannot pull an image.
    PullFailed,
    /// If the pod were deleted, no new pod could take its place.
    CannotRecreate,
    /// The node's time zone is invalid, so its maintenance window never opens.
    UnknownTimeZone,
    /// The pull pod cannot be created, most often because other pods fill a quota.
    PullRejected,
    /// A call about this pod keeps failing with an error that may go away.
    ApiError,
    /// Kubernetes starts no new pod on the node until it has recovered, for example from disk pressure.
    NodeUnhealthy,
    /// The Node was deleted and created again, and lacks the edge label or the suspensions of the earlier one.
    NodeRecreated,
    /// The node's agent denies the upgrade, or the node has missed its heartbeat.
    NotApproved,
}

impl Obstacle {
    /// Whether it will probably stay until somebody removes its cause.
    pub fn needs_operator(self) -> bool {
        matches!(
            self,
            Self::UpdateRejected
                | Self::DeletionRejected
                | Self::PullFailed
                | Self::CannotRecreate
                | Self::UnknownTimeZone
        )
    }

    pub fn phase(self) -> Phase {
        match self {
            Self::UpdateRejected | Self::DeletionRejected | Self::PullFailed => Phase::Failed,
            _ => Phase::Waiting,
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
