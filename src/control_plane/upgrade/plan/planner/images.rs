//! Decides when to pull the new images for a pod, which happens while the old pod still runs.
//!
//! Pulls run one batch ahead of the replacements, so that the next nodes are prepared when the budget has room. The
//! result of a pull is stored in the pod's upgrade state, because the pull pod is deleted once it has finished.

use jiff::SignedDuration;

use super::{Candidate, Decision, Planner, WAITING_FOR_BUDGET};
use crate::control_plane::upgrade::plan::{Call, NodeSnapshot, PullStatus, Step};
use crate::control_plane::upgrade::pull;
use crate::keys::daemon_set::PRE_PULL;
use crate::upgrade_api::state::{PullFailure, UpgradeTarget};
use crate::upgrade_api::{Obstacle, Phase};

/// A kubelet that is short of disk space removes unused images, so an older pull is repeated.
const PULL_VALID_FOR: SignedDuration = SignedDuration::from_mins(10);

/// A pull that failed, or whose pod could not be created.
struct FailedPullAttempt {
    obstacle: Obstacle,
    message: String,
    retry_is_due: bool,
}

impl Planner<'_> {
    /// Records in `target` the result of a pull that has finished. Returns whether a pull is still running.
    pub(super) fn observe_pull(&self, node: &NodeSnapshot, target: &mut UpgradeTarget) -> bool {
        let pull_pod = match &node.pull {
            PullStatus::Exists(pull_pod) => pull_pod,
            PullStatus::Starting => return true,
            PullStatus::None => return false,
        };
        let is_for_target = pull_pod.pulls_for.as_ref().is_some_and(|(_, revision)| *revision == target.revision);
        if pull_pod.node != node.name || !is_for_target {
            return false;
        }

        // A finished pull pod is seen again until it has been deleted, and its result must count only once.
        let now = self.input.now;
        let earlier_failure = target.failure.as_ref();
        match pull::progress(pull_pod, now) {
            pull::Progress::Running => return !pull_pod.terminating,
            pull::Progress::Done if self.was_pulled_recently(target) => {}
            pull::Progress::Done => {
                target.pulled_at = Some(now);
                target.failure = None;
            }
            pull::Progress::Failed(_) if earlier_failure.is_some_and(|failure| failure.pull == pull_pod.uid) => {}
            pull::Progress::Failed(message) => {
                let count = earlier_failure.map_or(1, |failure| failure.count.saturating_add(1));
                target.pulled_at = None;
                target.failure = Some(PullFailure { pull: pull_pod.uid.clone(), count, at: now, message });
            }
        }
        false
    }

    fn was_pulled_recently(&self, target: &UpgradeTarget) -> bool {
        target.pulled_at.is_some_and(|pulled_at| !self.input.has_elapsed(pulled_at, PULL_VALID_FOR))
    }

    /// A request for only the images is still carried out.
    pub(super) fn skips_pull(&self, candidate: &Candidate) -> bool {
        self.input.policy.skips_pull && !candidate.is_pull_only()
    }

    /// Returns what has to happen before the node has the new images, or `None` if nothing has to.
    pub(super) fn check_images(&mut self, candidate: &Candidate, target: &UpgradeTarget) -> Option<Decision> {
        let containers = candidate.node.goal.target.containers_to_pull(candidate.pod);
        if containers.is_empty() || self.skips_pull(candidate) || self.was_pulled_recently(target) {
            return None;
        }
        // Repeating an old pull is pointless until the budget has room for the pod.
        if target.pulled_at.is_some() && !self.has_room_for(candidate) && !candidate.is_pulling {
            return None;
        }

        let failed_attempt = self.last_failed_attempt(candidate, target);
        let is_due = failed_attempt.as_ref().is_none_or(|attempt| attempt.retry_is_due);
        let images: Vec<_> = containers.iter().filter_map(|container| container.image.as_deref()).collect();
        let decision = self.advance_pull(candidate, &images, is_due);

        // The failure stays visible while the pull is retried.
        Some(match failed_attempt {
            Some(attempt) => Decision::hold_back(attempt.obstacle, attempt.message, decision.step),
            None => decision,
        })
    }

    fn last_failed_attempt(&self, candidate: &Candidate, target: &UpgradeTarget) -> Option<FailedPullAttempt> {
        if let Some(setback) = candidate.node.snapshot.setback(Call::CreatePull) {
            let (obstacle, mut message) = (setback.obstacle(), setback.message());
            if setback.is_permanent {
                message += &format!("; to upgrade without that pod, annotate the DaemonSet with {PRE_PULL}=false");
            }
            return Some(FailedPullAttempt { obstacle, message, retry_is_due: setback.retry_is_due });
        }

        let failure = target.failure.as_ref()?;
        let retry_is_due = self.input.has_elapsed(failure.at, pull::backoff(failure.count));
        Some(FailedPullAttempt { obstacle: Obstacle::PullFailed, message: failure.message.clone(), retry_is_due })
    }

    /// Starts a pull of `images` if it is due and a slot is free, or says what the pull waits for.
    fn advance_pull(&mut self, candidate: &Candidate, images: &[&str], is_due: bool) -> Decision {
        if let Some(message) = why_previous_pull_pod_stays(candidate) {
            return Decision::hold_back(Obstacle::PullRejected, message, candidate.cancel_pull());
        }

        let is_near_front = candidate.skips_queue() || self.prefetch_slots > 0;
        if candidate.is_pulling || is_due {
            self.take_prefetch_slot(candidate);
        }

        let pulling = |step| Decision::new(Phase::Pulling, format!("pulling {}", images.join(", ")), step);
        if candidate.is_pulling {
            return pulling(Step::None);
        }
        if !is_due || !is_near_front {
            return Decision::wait(WAITING_FOR_BUDGET, candidate.cancel_pull());
        }
        // The previous pull pod has the name that the next one needs.
        if candidate.has_pull_pod() {
            return pulling(Step::DeletePull);
        }
        if self.pull_slots == 0 || candidate.node.snapshot.has_other_pull {
            return Decision::wait("waiting for other pulls to finish", Step::Poll);
        }

        self.pull_slots -= 1;
        pulling(Step::StartPull)
    }
}

/// Why a pull pod that is no longer needed cannot make way for the next, which needs its name.
fn why_previous_pull_pod_stays(candidate: &Candidate) -> Option<String> {
    let snapshot = candidate.node.snapshot;
    let PullStatus::Exists(pull_pod) = &snapshot.pull else { return None };

    if pull_pod.terminating {
        return Some(format!("the previous pull pod {} is still terminating", pull_pod.name));
    }
    Some(snapshot.setback(Call::DeletePull).filter(|_| !candidate.is_pulling)?.message())
}
