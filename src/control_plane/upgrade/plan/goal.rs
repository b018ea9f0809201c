//! Chooses the revision that one node should get.
//!
//! It is the newest, unless the DaemonSet is pinned and the node is to go back: because a user has asked for that, or
//! because its revision has failed. Every automatic step back leads to a revision that has not failed, and a revision that
//! was taken back stays failed until it is released again. So no node can go back and forth by itself.

use super::PlanInput;
use super::health::{Evidence, Health};
use crate::control_plane::upgrade::rollout_state::{History, Pin};
use crate::k8s::{PodInfo, Revision};
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::policy::Strategy;
use crate::upgrade_api::state::{PodUpgradeState, UpgradeRequest};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// To the newest revision, which the node may have already.
    Upgrade,
    RequestedRollback,
    AutomaticRollback,
}

pub(super) struct Goal<'a> {
    pub target: &'a TargetRevision,
    pub direction: Direction,
    pub stored_state: PodUpgradeState,
    /// The same, with this target.
    pub state: PodUpgradeState,
    /// The pod's pending request, unless the target is a revision that was taken back after the request was made.
    pub request: Option<UpgradeRequest>,
}

impl<'a> Goal<'a> {
    pub fn of(pod: Option<&PodInfo>, health: &Health, history: &History, input: &PlanInput<'a>) -> Self {
        let upgrade = (&input.revisions.newest, Direction::Upgrade);
        let Some(pod) = pod else {
            let (stored_state, state) = Default::default();
            return Self { target: upgrade.0, direction: upgrade.1, stored_state, state, request: None };
        };

        let stored = PodUpgradeState::from_pod(pod);
        let is_taken_back = |revision: &Revision| input.policy.rolls_back && history.has_failed_conclusively(revision);
        let requested = stored.pending_request().and_then(|request| {
            let (target, direction) = match request.is_rollback() {
                true if input.policy.is_pinned => {
                    (input.revisions.get(&request.revision)?, Direction::RequestedRollback)
                }
                _ if request.latest || request.revision == upgrade.0.revision => upgrade,
                _ => return None,
            };
            let is_wanted = target.revision != pod.revision && (request.retry || !is_taken_back(&target.revision));
            is_wanted.then_some((target, direction))
        });

        // A request for the images alone waits for the rollback, after which it no longer matters.
        let replaces_pod = stored.pending_request().is_some_and(|request| !request.pull_only);
        let automatic = (is_taken_back(&pod.revision) && !(replaces_pod && requested.is_some()))
            .then(|| automatic_rollback(pod, &stored, health, history, input))
            .flatten();
        let (target, direction) =
            automatic.map(|target| (target, Direction::AutomaticRollback)).or(requested).unwrap_or(upgrade);

        let mut state = stored.for_target(target, direction != Direction::Upgrade, pod);
        let request = state.pending_request().filter(|_| requested.is_some() && automatic.is_none()).cloned();
        if request.is_none()
            && let Some(overtaken) = state.request.as_mut().filter(|request| !request.latest)
        {
            overtaken.expired = true;
        }
        Self { target, direction, stored_state: stored, state, request }
    }

    /// The node's pin once `pod` is replaced. `is_unverified` says that `pod` has never been seen to work.
    pub fn next_pin(&self, pod: &PodInfo, is_unverified: bool, input: &PlanInput) -> Pin {
        let is_retry = self.request.as_ref().is_some_and(|request| request.retry);
        let pin = Pin { is_retry, ..Pin::at(&self.target.revision) };

        let rolled_back_from = match self.direction {
            Direction::Upgrade => {
                let before_pod = input.rollout_state.pin_of(pod).and_then(|pin| pin.previous.clone());
                let previous = before_pod.filter(|_| is_unverified).unwrap_or(pod.revision.clone());
                return Pin { previous: Some(previous), ..pin };
            }
            Direction::RequestedRollback => self.request.as_ref().and_then(|request| request.rollback_from.clone()),
            Direction::AutomaticRollback => Some(pod.revision.clone()),
        };
        let newest = &input.revisions.newest.revision;
        Pin { rolled_back_from: rolled_back_from.filter(|from| from == newest && *from != pin.revision), ..pin }
    }
}

/// The revision that takes the place of the pod's, which has been taken back.
fn automatic_rollback<'a>(
    pod: &PodInfo,
    stored: &PodUpgradeState,
    health: &Health,
    history: &History,
    input: &PlanInput<'a>,
) -> Option<&'a TargetRevision> {
    let is_retry = input.rollout_state.pin_of(pod).is_some_and(|pin| pin.is_retry);
    if is_retry && health.evidence() < Evidence::Conclusive {
        return None;
    }

    let newest = &input.revisions.newest;
    if history.get(&newest.revision).is_some_and(|record| record.is_restored) {
        return Some(newest);
    }

    // A node that cannot go back must not be kept from a fixed revision.
    let has_fix = input.policy.strategy == Some(Strategy::Auto) && history.failure(&newest.revision).is_none();
    let has_given_up = stored.target.as_ref().is_some_and(|target| {
        let cannot_go_back = target.obstacle.is_some_and(|obstacle| obstacle.needs_operator());
        cannot_go_back || target.revision == newest.revision
    });
    if has_fix && has_given_up {
        return None;
    }
    input.revisions.get(input.rollout_state.fallback_for(pod, history)?)
}
