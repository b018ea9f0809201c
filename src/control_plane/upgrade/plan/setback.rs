//! A call about one pod that keeps failing, as the planner sees it. `rollout::setbacks` keeps count of them.

use crate::upgrade_api::Obstacle;

/// The calls that the controller makes about one pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    /// Writing the pod's upgrade state.
    Update,
    CreatePull,
    DeletePull,
    /// Checking that a new pod could take its place.
    Trial,
    Delete,
    /// Reading what is needed to verify a new pod.
    Verify,
}

impl Call {
    /// How a message about its failure starts.
    pub const fn failure_prefix(self) -> &'static str {
        match self {
            Self::Update => "cannot update the pod: ",
            Self::CreatePull => "cannot start the pod that pulls the images: ",
            Self::DeletePull => "cannot delete the pod that pulled the images: ",
            Self::Trial => "no new pod could take its place: ",
            Self::Delete => "cannot delete the pod: ",
            Self::Verify => "cannot be verified: ",
        }
    }
}

/// A call that was rejected, or that has failed several times in a row.
#[derive(Clone, Debug)]
pub struct Setback {
    pub call: Call,
    /// The call was rejected, so it will fail until somebody changes the cluster.
    pub is_permanent: bool,
    pub cause: String,
    pub retry_is_due: bool,
}

impl Setback {
    pub fn message(&self) -> String {
        format!("{}{}", self.call.failure_prefix(), self.cause)
    }

    pub fn obstacle(&self) -> Obstacle {
        match self.call {
            Call::CreatePull | Call::DeletePull => Obstacle::PullRejected,
            Call::Update if self.is_permanent => Obstacle::UpdateRejected,
            Call::Trial if self.is_permanent => Obstacle::CannotRecreate,
            Call::Delete if self.is_permanent => Obstacle::DeletionRejected,
            _ => Obstacle::ApiError,
        }
    }
}
