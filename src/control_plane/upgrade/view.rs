//! Corrects what the API shows for a pod that the controller cannot update.
//!
//! A `PodUpgrade` is computed from the state on the Pod. If kube-apiserver rejects writes to that Pod, its state is out
//! of date, and may even say `UpToDate`. The controller then names the pod in the DaemonSet's `RolledOut` condition,
//! which every replica can read.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;

use super::plan::Call;
use super::rollout::read_report;
use crate::k8s::{PodInfo, Revision};
use crate::upgrade_api::state::{PodUpgradeState, UpgradeTarget};
use crate::upgrade_api::{Obstacle, PodUpgrade};

/// What one DaemonSet's condition says about such pods. It is empty if there is none.
#[derive(Clone, Default, PartialEq)]
pub struct RejectedUpdates {
    newest: Revision,
    /// The message for each pod, by its name. The condition has room for only a few.
    messages: BTreeMap<String, String>,
}

impl RejectedUpdates {
    pub fn of(daemon_set: &DaemonSet) -> Self {
        let Some(report) = read_report(daemon_set) else { return Self::default() };
        let rejected = report.held_pods().filter(|(_, message)| message.starts_with(Call::Update.failure_prefix()));
        let messages: BTreeMap<_, _> = rejected.map(|(pod, message)| (pod.into(), message.into())).collect();

        match report.revision() {
            Some(newest) if !messages.is_empty() => Self { newest, messages },
            _ => Self::default(),
        }
    }

    /// Shows one of the DaemonSet's pods.
    pub fn view(&self, pod: &Pod) -> PodUpgrade {
        if self.messages.is_empty() {
            return PodUpgrade::from(pod);
        }
        PodUpgrade::with_state(pod, &self.corrected_state(&PodInfo::from(pod)))
    }

    fn corrected_state(&self, pod: &PodInfo) -> PodUpgradeState {
        let message = self.messages.get(&pod.name);
        let mut state = PodUpgradeState::from_pod(pod);
        let is_rolling_back = state.target.as_ref().is_some_and(|target| target.rollback);
        if pod.revision == self.newest && !is_rolling_back {
            return if message.is_some() { PodUpgradeState::default() } else { state };
        }

        if !is_rolling_back && state.target.as_ref().is_none_or(|target| target.revision != self.newest) {
            state.target = Some(UpgradeTarget { revision: self.newest.clone(), ..Default::default() });
            state = state.without_pending_upgrade();
        }
        match message {
            Some(message) => state.with_obstacle(Obstacle::UpdateRejected, message),
            None => state,
        }
    }
}
