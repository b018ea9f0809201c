//! The simulated cluster: the API server's objects, the kubelets, Kubernetes' own controllers, and the users.
//!
//! The world also tracks what really happens on each node, which no controller can see, and checks the budget
//! against that.

use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::revision_changes::RevisionChanges;
use crate::control_plane::upgrade::plan::fixture::{self, Scenario};
use crate::control_plane::upgrade::plan::{NodeSnapshot, Outcome};
use crate::control_plane::upgrade::revisions::Revisions;
use crate::k8s::{NodeName, PodInfo, ResourceVersion};
use crate::keys::daemon_set::{MAX_UNAVAILABLE, ON_FAILURE, PROGRESS_DEADLINE};
use crate::upgrade_api::state::PodUpgradeState;
use crate::upgrade_api::{Phase, Suspension};

/// What the pods of a revision do. The revision's name starts with the name of its behavior.
#[derive(Clone, Copy, Debug)]
pub enum Behavior {
    Healthy,
    CrashesAtStart,
    /// It becomes ready, and crashes as soon as any time passes.
    CrashesOnceReady,
    /// It crashes once it has been ready for long enough to be verified.
    CrashesLate,
    /// It becomes ready, and takes its node off the network.
    BreaksNetwork,
}

impl Behavior {
    /// New revisions are drawn from this list.
    pub const MIX: [Self; 6] = [
        Self::Healthy,
        Self::Healthy,
        Self::CrashesAtStart,
        Self::CrashesOnceReady,
        Self::CrashesLate,
        Self::BreaksNetwork,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::CrashesAtStart => "crashes-at-start",
            Self::CrashesOnceReady => "crashes-once-ready",
            Self::CrashesLate => "crashes-late",
            Self::BreaksNetwork => "breaks-network",
        }
    }

    fn applies_to(self, pod: &PodInfo) -> bool {
        pod.revision.as_str().starts_with(self.name())
    }
}

/// The API server's objects at the end of one step. A cache shows one of these.
pub struct Moment {
    pub revisions: Rc<Revisions>,
    pub nodes: Vec<NodeSnapshot>,
}

/// What is true of a node, whatever the API server says.
#[derive(Clone, Default)]
struct Machine {
    /// Its Node stays Ready for a while after this, until Kubernetes notices.
    unreachable_since: Option<Timestamp>,
    /// The moment at which its Node stopped being Ready, until it is Ready again.
    not_ready_since: Option<usize>,
    /// A controller deleted its working pod unasked, and it has not had a working one for `minReadySeconds` since.
    disrupted: bool,
    /// A request, which does not wait for the budget, has started its in-flight upgrade.
    is_upgraded_on_request: bool,
}

pub struct World {
    pub seed: u64,
    pub rng: Rng,
    /// Whether API calls are delayed and fail, and agents deny upgrades.
    pub has_faults: bool,
    /// The API server's objects now.
    pub live: Scenario,
    /// The `resourceVersion` of the rollout state's ConfigMap.
    pub rollout_state_version: u64,
    pub history: Vec<Moment>,
    pub revision_changes: RevisionChanges,
    last_pod_version: u64,
    machines: Vec<Machine>,
    budget: usize,
    most_disrupted: usize,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let node_count = rng.usize(2..8);
        let budget = rng.usize(1..4);
        let limit = budget.to_string();
        let annotations = [(MAX_UNAVAILABLE, limit.as_str()), (PROGRESS_DEADLINE, "2m"), (ON_FAILURE, "rollback")];
        let mut live = match seed % 3 {
            0 => Scenario::new(node_count, &annotations[..2]),
            1 => Scenario::pinned(node_count, &annotations[..2]),
            _ => Scenario::pinned(node_count, &annotations),
        };
        // The controllers have to record them.
        live.rollout_state.pins = None;
        live.min_ready = SignedDuration::from_secs(rng.i64(0..3) * 10);

        let mut world = Self {
            seed,
            rng,
            has_faults: true,
            revision_changes: RevisionChanges::new(seed, &live),
            live,
            rollout_state_version: 0,
            history: Vec::new(),
            last_pod_version: 0,
            machines: vec![Machine::default(); node_count],
            budget,
            most_disrupted: 0,
        };
        world.end_step();
        world
    }

    pub fn node_count(&self) -> usize {
        self.machines.len()
    }

    pub fn index_of(&self, node: &NodeName) -> usize {
        self.live.nodes.iter().position(|snapshot| snapshot.name == *node).unwrap()
    }

    /// The index of the newest entry in `history`.
    pub fn latest_moment(&self) -> usize {
        self.history.len() - 1
    }

    pub fn is_reachable(&self, node: usize) -> bool {
        self.machines[node].unreachable_since.is_none()
    }

    /// Whether the Node has not been Ready at any time since `moment`.
    pub fn is_not_ready_since(&self, node: usize, moment: usize) -> bool {
        self.machines[node].not_ready_since.is_some_and(|since| since < moment)
    }

    /// A kubelet sends one every 10 s.
    pub fn last_heartbeat(&self, node: usize) -> Timestamp {
        let last_contact = self.machines[node].unreachable_since.unwrap_or(self.live.now);
        Timestamp::from_second(last_contact.as_second() / 10 * 10).unwrap()
    }

    pub fn is_suspended(&self, node: usize) -> bool {
        self.live.nodes[node].node.as_ref().is_some_and(|node| node.suspended.is_some())
    }

    pub fn pod(&self, node: usize) -> Option<Arc<PodInfo>> {
        self.live.nodes[node].pod.clone()
    }

    /// Changes the node's pod, which must exist, and gives it a new version.
    pub fn update_pod(&mut self, node: usize, change: impl FnOnce(&mut PodInfo)) {
        self.last_pod_version += 1;
        let pod = self.live.nodes[node].pod_mut();
        pod.version = ResourceVersion(self.last_pod_version);
        change(pod);
    }

    /// Applies a controller's delete call, whose preconditions have been met.
    pub fn delete_pod(&mut self, node: usize) {
        let name = &self.live.nodes[node].name;
        let is_recorded = self.live.rollout_state.in_flight.contains_key(name);
        assert!(is_recorded, "seed {}: the pod on {name} was deleted without an in-flight upgrade", self.seed);
        assert!(!self.is_suspended(node), "seed {}: the pod on {name} was deleted despite a suspension", self.seed);

        let pod = self.pod(node).unwrap();
        let state = PodUpgradeState::from_pod(&pod);
        let phase = state.phase;
        assert!(phase == Phase::Replacing, "seed {}: the pod on {name} was deleted in phase {phase}", self.seed);

        self.revision_changes.note_deletion(&pod, &self.live);
        self.update_pod(node, |pod| pod.terminating = true);

        let machine = &mut self.machines[node];
        machine.is_upgraded_on_request |= state.pending_request().is_some();
        machine.disrupted |= !machine.is_upgraded_on_request && (pod.ready || pod.awaiting_kubelet);
    }

    pub fn publish_revision(&mut self, behavior: Behavior) {
        self.set_revision(&format!("{}-{}", behavior.name(), self.history.len()));
    }

    /// Returns to the revision that the nodes started with, as `kubectl rollout undo` can.
    pub fn roll_back(&mut self) {
        self.set_revision("v1");
    }

    fn set_revision(&mut self, revision: &str) {
        if self.live.newest().as_str() != revision {
            self.live.release(revision);
        }
    }

    /// Takes the node off the network, or brings it back unless its pod is the cause of the outage.
    pub fn toggle_network(&mut self, node: usize) {
        if self.is_reachable(node) {
            self.machines[node].unreachable_since = Some(self.live.now);
        } else if !self.pod(node).is_some_and(|pod| Behavior::BreaksNetwork.applies_to(&pod)) {
            self.reconnect(node);
        }
    }

    pub fn reconnect(&mut self, node: usize) {
        self.machines[node].unreachable_since = None;
        self.machines[node].not_ready_since = None;
        if !self.is_ready(node) {
            self.live.nodes[node].set_online(true, self.live.now);
        }
    }

    fn is_ready(&self, node: usize) -> bool {
        self.live.nodes[node].node.as_ref().is_some_and(|node| node.ready)
    }

    /// Suspends or resumes upgrades on the node. Like the `UpgradeService`, a suspension writes the Node and the Pod.
    pub fn toggle_suspension(&mut self, node: usize) {
        if self.is_suspended(node) {
            self.live.nodes[node].node_mut().suspended = None;
            return;
        }
        let Some(pod) = self.pod(node).filter(|pod| !pod.terminating) else { return };

        // The key is "namespace/name" of the DaemonSet, and the fixture leaves both empty.
        let suspension = Suspension::default();
        self.live.nodes[node].node_mut().suspended = Some(json!({"/": suspension}).to_string());
        let state = PodUpgradeState::from_pod(&pod).with_phase(Phase::Suspended, suspension.message());
        self.update_pod(node, |pod| pod.upgrade_state = state.to_stored());
    }

    pub fn advance_clock(&mut self, duration: SignedDuration) {
        for node in 0..self.node_count() {
            let is_late = |pod: &PodInfo| self.live.now.duration_since(pod.ready_changed_at).as_secs() > 25;
            let is_due = |pod: &PodInfo| {
                Behavior::CrashesOnceReady.applies_to(pod) || (Behavior::CrashesLate.applies_to(pod) && is_late(pod))
            };
            let crashes = self.pod(node).is_some_and(|pod| pod.ready && is_due(&pod));
            if crashes && self.is_reachable(node) {
                self.update_pod(node, fixture::crash);
            }
        }
        self.live.now += duration;
    }

    /// Takes the next step that the kubelet or one of Kubernetes' controllers would take for this node.
    pub fn run_node(&mut self, node: usize) {
        let now = self.live.now;
        if !self.is_reachable(node) {
            self.mark_not_ready(node);
            return;
        }

        match self.pod(node) {
            None => self.create_pod(node),
            Some(pod) if pod.terminating => self.live.nodes[node].pod = None,
            Some(pod) if pod.ready || pod.has_restarted() => {}
            Some(pod) if Behavior::CrashesAtStart.applies_to(&pod) => self.update_pod(node, fixture::crash),
            Some(pod) => {
                self.update_pod(node, |pod| {
                    pod.ready = true;
                    pod.awaiting_kubelet = false;
                    pod.ready_changed_at = now;
                });
                let is_first_start = !pod.awaiting_kubelet;
                if is_first_start && Behavior::BreaksNetwork.applies_to(&pod) {
                    self.machines[node].unreachable_since = Some(now);
                }
            }
        }
    }

    fn mark_not_ready(&mut self, node: usize) {
        if !self.is_ready(node) {
            return;
        }
        // Kubernetes then marks a ready pod as not ready too, which is a write to the pod.
        if self.pod(node).is_some_and(|pod| pod.ready) {
            self.update_pod(node, |_| {});
        }
        self.live.nodes[node].set_online(false, self.live.now);
        self.machines[node].not_ready_since = Some(self.latest_moment());
    }

    fn create_pod(&mut self, node: usize) {
        let now = self.live.now;
        // The pod webhook.
        let (state, name) = (&self.live.rollout_state, &self.live.nodes[node].name);
        let revision = match self.live.policy.is_pinned {
            true if state.pins.is_none() => return,
            true => state.revision_for_new_pod(name, self.live.newest()),
            false => self.live.newest(),
        };
        let template = fixture::pod(name.as_str(), revision.as_str());

        let snapshot = &mut self.live.nodes[node];
        snapshot.pod = Some(Arc::new(PodInfo { ready: false, created: now, ready_changed_at: now, ..template }));
        self.update_pod(node, |pod| {
            pod.name = format!("pod-{}", pod.version);
            pod.uid = pod.name.as_str().into();
        });
        self.revision_changes.note_creation(self.pod(node).unwrap(), &self.live);
    }

    /// Checks the budget, and adds the present state to the history.
    pub fn end_step(&mut self) {
        for node in 0..self.node_count() {
            if self.has_working_pod(node) {
                self.machines[node].disrupted = false;
            }
            let is_in_flight = self.live.rollout_state.in_flight.contains_key(&self.live.nodes[node].name);
            self.machines[node].is_upgraded_on_request &= is_in_flight;
        }

        let disrupted = self.machines.iter().filter(|machine| machine.disrupted).count();
        let (seed, step, budget) = (self.seed, self.history.len(), self.budget);
        assert!(disrupted <= budget, "seed {seed}, step {step}: {disrupted} nodes exceed the budget of {budget}");
        self.most_disrupted = self.most_disrupted.max(disrupted);

        self.history.push(Moment { revisions: self.live.revisions.clone(), nodes: self.live.nodes.clone() });
    }

    fn has_working_pod(&self, node: usize) -> bool {
        let Some(pod) = &self.live.nodes[node].pod else { return false };
        let has_lasted = self.live.now.duration_since(pod.ready_changed_at) > self.live.min_ready;
        self.is_reachable(node) && pod.ready && !pod.terminating && has_lasted
    }

    /// Ends the faults and the suspensions.
    pub fn stop_faults(&mut self) {
        self.has_faults = false;
        for snapshot in &mut self.live.nodes {
            snapshot.node_mut().suspended = None;
        }
    }

    pub fn rollout_is_complete(&self) -> bool {
        let is_upgraded = |node| self.pod(node).is_some_and(|pod| pod.revision == *self.live.newest());
        (0..self.node_count()).all(is_upgraded) && self.live.plan().progress.outcome == Outcome::Complete
    }

    pub fn fail_as_stuck(&self) -> ! {
        panic!("seed {}: the rollout does not finish: {}", self.seed, self.live.plan().progress.message)
    }

    pub fn has_used_whole_budget(&self) -> bool {
        self.most_disrupted == self.budget.min(self.node_count())
    }
}
