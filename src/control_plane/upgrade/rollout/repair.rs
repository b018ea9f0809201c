//! Loads a DaemonSet's rollout state, and replaces it if its ConfigMap is damaged or has been deleted.

use jiff::Timestamp;

use super::report::read_report;
use super::worker::Worker;
use crate::control_plane::upgrade::placement;
use crate::control_plane::upgrade::recovery::Rollout;
use crate::control_plane::upgrade::rollout_state::StoredRolloutState;
use crate::k8s::events::Severity;
use crate::keys;
use crate::upgrade_api::TargetRevision;

impl Worker {
    pub(super) async fn load_rollout_state(&mut self, newest: &TargetRevision) -> kube::Result<StoredRolloutState> {
        let stored = StoredRolloutState::read(&self.context.client, &self.uid).await?;

        // Before a DaemonSet's first upgrade it has no ConfigMap either.
        let should_exist = self.last_good_state.is_some()
            || read_report(&self.daemon_set).is_some_and(|report| report.has_upgrades_in_flight());
        let problem = match &stored.damage {
            Some(damage) => format!("was damaged ({damage})"),
            None if should_exist && !stored.exists() => "was deleted".into(),
            None => return Ok(stored),
        };

        // Without the records, a node that is waiting for its new pod can be told only by having none.
        let mut nodes = self.context.cache.nodes();
        nodes.retain(|node| node.ready && placement::selects(&newest.spec, node));
        let nodes = self.snapshot_nodes(self.pods_in(&None), nodes.iter().map(|node| &node.name));
        let rollout =
            Rollout { nodes: &nodes, newest: &newest.revision, min_ready: self.min_ready(), now: Timestamp::now() };
        let mut state = rollout.rebuild();
        if let Some(last_good) = self.last_good_state.clone() {
            state.waves = last_good.waves;
            state.history = last_good.history;
            state.pins = last_good.pins;
            for (node, upgrade) in last_good.in_flight {
                state.in_flight.entry(node).or_insert(upgrade);
            }
        }
        let metadata = stored.compare_and_swap(&self.context.client, &state).await?;

        let message = format!(
            "ConfigMap {}/{} {problem}, and has been rebuilt with {} nodes to verify",
            keys::NAMESPACE,
            metadata.name.as_deref().unwrap_or_default(),
            state.in_flight.len(),
        );
        self.record_daemon_set_event(Severity::Warning, "RolloutStateRebuilt", &message).await;
        Ok(StoredRolloutState { state, metadata, damage: None })
    }
}
