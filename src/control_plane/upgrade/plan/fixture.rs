//! Builds the planner's input for its unit tests and for the protocol's simulation.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{NodeSnapshot, Plan, PlanInput, PullStatus, plan};
use crate::control_plane::upgrade::rollout_state::RolloutState;
use crate::k8s::{ContainerInfo, NodeInfo, NodeRole, PodInfo, StuckReason};
use crate::keys::daemon_set::UPGRADE_STRATEGY;
use crate::tunnel::registry::Presence;
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::policy::Policy;

/// The time that is this many seconds after noon, UTC, on a Monday.
pub fn time(seconds: i64) -> Timestamp {
    "2026-01-05T12:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_secs(seconds)
}

/// A policy with the strategy `auto`, unless `annotations` set another.
fn policy(annotations: &[(&str, &str)]) -> Policy {
    let all = [(UPGRADE_STRATEGY, "auto")].iter().chain(annotations);
    Policy::from_annotations(&all.map(|(key, value)| (key.to_string(), value.to_string())).collect(), Some("OnDelete"))
}

/// A revision whose pods have one container, with this image.
pub fn target_revision(revision: &str, image: &str) -> TargetRevision {
    let spec = serde_json::from_value(json!({"containers": [{"name": "main", "image": image}]})).unwrap();
    TargetRevision { revision: revision.into(), spec, ..Default::default() }
}

/// A ready pod with the image `box`, an hour old.
pub fn pod(node: &str, revision: &str) -> PodInfo {
    let main = ContainerInfo { name: "main".into(), image: "box".into(), image_present: true, ..Default::default() };
    PodInfo {
        name: format!("{node}-{revision}"),
        uid: format!("{node}-{revision}").as_str().into(),
        node: node.into(),
        revision: revision.into(),
        ready: true,
        created: time(-3600),
        ready_changed_at: time(-3600),
        containers: vec![main],
        ..Default::default()
    }
}

/// Puts the pod into a crash loop.
pub fn crash(pod: &mut PodInfo) {
    pod.ready = false;
    pod.containers[0].restarts = 2;
    pod.containers[0].stuck_reason = Some(StuckReason { reason: "CrashLoopBackOff".into(), message: String::new() });
}

/// An edge node that has long been online, with a pod of revision `v1`.
fn edge_node(name: &str) -> NodeSnapshot {
    let node = NodeInfo {
        name: name.into(),
        role: NodeRole::Edge,
        ready: true,
        ready_changed_at: time(-3600),
        ..Default::default()
    };
    NodeSnapshot {
        name: name.into(),
        node: Some(Arc::new(node)),
        agent: Presence::Connected,
        pod: Some(Arc::new(pod(name, "v1"))),
        suspension: None,
        denial: None,
        pull: PullStatus::None,
        has_other_pull: false,
        hold: None,
        setbacks: Vec::new(),
    }
}

impl NodeSnapshot {
    pub fn node_mut(&mut self) -> &mut NodeInfo {
        Arc::make_mut(self.node.as_mut().unwrap())
    }

    pub fn pod_mut(&mut self) -> &mut PodInfo {
        Arc::make_mut(self.pod.as_mut().unwrap())
    }

    /// As in Kubernetes, going offline makes its pod not ready, and coming back does not undo that.
    pub fn set_online(&mut self, online: bool, since: Timestamp) {
        self.agent = if online { Presence::Connected } else { Presence::Absent { since } };
        self.node_mut().ready = online;
        self.node_mut().ready_changed_at = since;

        if !online && self.pod.as_ref().is_some_and(|pod| pod.ready) {
            let pod = self.pod_mut();
            pod.ready = false;
            pod.awaiting_kubelet = true;
            pod.ready_changed_at = since;
        }
    }
}

/// A [`PlanInput`] that owns its parts, so that a test can change them.
#[derive(Clone)]
pub struct Scenario {
    pub policy: Policy,
    pub newest: TargetRevision,
    pub min_ready: SignedDuration,
    pub is_agent: bool,
    pub rollout_state: RolloutState,
    pub nodes: Vec<NodeSnapshot>,
    pub pull_slots: usize,
    pub now: Timestamp,
}

impl Scenario {
    /// Nodes `n0`, `n1`, … and a newest revision `v2` that needs no pull.
    pub fn new(nodes: usize, annotations: &[(&str, &str)]) -> Self {
        Self {
            policy: policy(annotations),
            newest: target_revision("v2", "box"),
            min_ready: SignedDuration::ZERO,
            is_agent: false,
            rollout_state: RolloutState::default(),
            nodes: (0..nodes).map(|index| edge_node(&format!("n{index}"))).collect(),
            pull_slots: 100,
            now: time(0),
        }
    }

    pub fn plan(&self) -> Plan<'_> {
        plan(&PlanInput {
            policy: &self.policy,
            newest: &self.newest,
            min_ready: self.min_ready,
            is_agent: self.is_agent,
            rollout_state: &self.rollout_state,
            nodes: &self.nodes,
            pull_slots: self.pull_slots,
            now: self.now,
        })
    }
}
