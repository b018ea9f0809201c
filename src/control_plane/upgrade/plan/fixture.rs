//! Builds the planner's input for its unit tests and for the protocol's simulation.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{NodeSnapshot, Plan, PlanInput, PullStatus, plan};
use crate::control_plane::upgrade::revisions::Revisions;
use crate::control_plane::upgrade::rollout_state::{Pin, Pins, RolloutState};
use crate::k8s::{ContainerInfo, Crash, NodeInfo, NodeRole, PodInfo, Revision, StuckReason};
use crate::keys::daemon_set::UPGRADE_STRATEGY;
use crate::tunnel::registry::Presence;
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::policy::{Policy, Workload};

/// The time that is this many seconds after noon, UTC, on a Monday.
pub fn time(seconds: i64) -> Timestamp {
    "2026-01-05T12:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_secs(seconds)
}

/// A policy with the strategy `auto`, unless `annotations` set another.
fn policy(annotations: &[(&str, &str)], workload: Workload) -> Policy {
    let all = [(UPGRADE_STRATEGY, "auto")].iter().chain(annotations);
    Policy::from_annotations(&all.map(|(key, value)| (key.to_string(), value.to_string())).collect(), workload)
}

/// A revision whose pods have one container, with this image.
fn target_revision(revision: &str, number: i64, image: &str) -> TargetRevision {
    let spec = serde_json::from_value(json!({"containers": [{"name": "main", "image": image}]})).unwrap();
    TargetRevision { revision: revision.into(), number, spec, ..Default::default() }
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
        containers: [main].into(),
        ..Default::default()
    }
}

/// Puts the pod into a crash loop.
pub fn crash(pod: &mut PodInfo) {
    pod.ready = false;
    pod.containers[0].restarts = 2;
    pod.containers[0].crash = Some(Box::new(Crash { exit_code: 1, exits: 3, is_down: true, ..Default::default() }));
    pod.containers[0].stuck_reason = Some(StuckReason { reason: "CrashLoopBackOff".into(), message: String::new() });
}

/// Lets the pod crash after it has run for 40 s. It is restarted at once, and is ready again.
pub fn crash_and_restart(pod: &mut PodInfo, at: Timestamp) {
    pod.ready_changed_at = at;
    let main = &mut pod.containers[0];
    main.restarts += 1;
    let ran_for = SignedDuration::from_secs(40);
    main.crash = Some(Box::new(Crash { exit_code: 1, at, ran_for, exits: main.restarts, ..Default::default() }));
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
        count: 1,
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
    pub revisions: Rc<Revisions>,
    pub unusable_revisions: BTreeMap<Revision, String>,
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
        let earlier = [("v1".into(), target_revision("v1", 1, "box"))].into();
        Self {
            policy: policy(annotations, Workload::ON_DELETE),
            revisions: Rc::new(Revisions { generation: Some(2), newest: target_revision("v2", 2, "box"), earlier }),
            unusable_revisions: BTreeMap::new(),
            min_ready: SignedDuration::ZERO,
            is_agent: false,
            rollout_state: RolloutState::default(),
            nodes: (0..nodes).map(|index| edge_node(&format!("n{index}"))).collect(),
            pull_slots: 100,
            now: time(0),
        }
    }

    /// The same, with every node pinned at `v1`.
    pub fn pinned(nodes: usize, annotations: &[(&str, &str)]) -> Self {
        let mut scenario = Self { policy: policy(annotations, Workload::PINNED), ..Self::new(nodes, annotations) };
        let pins = scenario.nodes.iter().map(|node| (node.name.clone(), Pin::at(&"v1".into())));
        scenario.rollout_state.pins = Some(Pins(pins.collect()));
        scenario
    }

    /// Gives `v2` the image `new`, which has to be pulled.
    pub fn with_new_image(mut self) -> Self {
        Rc::make_mut(&mut self.revisions).newest = target_revision("v2", 2, "new");
        self
    }

    pub fn newest(&self) -> &Revision {
        &self.revisions.newest.revision
    }

    /// Makes this the newest revision. If it has been released before, that is what `kubectl rollout undo` does.
    pub fn release(&mut self, revision: &str) {
        let revisions = Rc::make_mut(&mut self.revisions);
        let released = target_revision(revision, revisions.newest.number + 1, "box");
        revisions.generation = Some(released.number);

        let superseded = std::mem::replace(&mut revisions.newest, released);
        revisions.earlier.insert(superseded.revision.clone(), superseded);
        revisions.earlier.remove(&revision.into());
    }

    pub fn plan(&self) -> Plan<'_> {
        plan(&PlanInput {
            policy: &self.policy,
            revisions: &self.revisions,
            unusable_revisions: &self.unusable_revisions,
            min_ready: self.min_ready,
            is_agent: self.is_agent,
            rollout_state: &self.rollout_state,
            nodes: &self.nodes,
            pull_slots: self.pull_slots,
            now: self.now,
        })
    }
}
