//! Lets the cost of a plan follow the number of nodes on which something happens, and not the size of the fleet.
//!
//! Most nodes of a large rollout are done, offline or waiting for their turn. Such nodes are put into groups whose members
//! the planner would treat alike. A later plan gets only the first member of each group, with the group's size as its
//! [`count`](super::NodeSnapshot::count). The others come after it in the queue, so nothing is due for them as long as
//! nothing is for it. Once something is, [`Groups::update`] rejects the plan, and takes members out of the group.
//!
//! A node that uses budget is never in a group, and no step is ever taken for a group. The caller must
//! [`separate`](Groups::separate) a node whenever it or its pod changes, and start anew when the policy or the revisions do.

use std::collections::{BTreeMap, BTreeSet};

use super::goal::Direction;
use super::node::NodeAssessment;
use super::{Plan, PlanInput, PodAction, Step};
use crate::control_plane::upgrade::reachability::Reachability;
use crate::control_plane::upgrade::rollout_state::{Pin, is_stable};
use crate::k8s::{NodeName, Revision};
use crate::tunnel::registry::Presence;
use crate::upgrade_api::Phase;

/// The fewest members that are taken out of a group whose first member has something to do.
const MIN_SEPARATED: usize = 16;

/// What the members of a group have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupKey {
    revision: Revision,
    pin: Option<Pin>,
    wave: usize,
    phase: Phase,
    /// What they wait for. It is empty if the message would differ from node to node.
    message: String,
    is_node_ready: bool,
    is_online: bool,
    is_agent_connected: bool,
    is_pod_stable: bool,
    has_pod_restarted: bool,
    needs_pull: bool,
    has_images: bool,
}

impl GroupKey {
    /// Returns `None` if something happens on the node, or may soon happen merely because time passes.
    pub(super) fn of(node: &NodeAssessment, action: &PodAction, input: &PlanInput) -> Option<Self> {
        let (snapshot, pod, state) = (node.snapshot, action.pod, &action.state);
        let pin = input.rollout_state.pin(&snapshot.name);

        let is_active = action.step != Step::None
            || action.changes_state
            || action.direction != Direction::Upgrade
            || state.pending_request().is_some()
            || node.in_flight.is_some()
            || snapshot.pull.has_started();
        let has_problem = node.uses_budget
            || node.is_broken
            || node.failure.is_some()
            || state.obstacle().is_some()
            || !snapshot.setbacks.is_empty()
            || snapshot.denial.is_some()
            || snapshot.node.is_none()
            || (input.policy.is_pinned && pin.is_none_or(|pin| pin.revision != pod.revision));
        let awaits_agent = node.is_pending && matches!(node.reachability, Reachability::AgentDisconnected { .. });
        if is_active || has_problem || awaits_agent || !node.is_steady {
            return None;
        }

        let is_online = node.reachability.is_online();
        Some(Self {
            revision: pod.revision.clone(),
            pin: pin.cloned(),
            wave: node.wave,
            phase: state.phase,
            message: if is_online && snapshot.suspension.is_none() { state.message.clone() } else { String::new() },
            is_node_ready: node.reachability.is_node_ready(),
            is_online,
            is_agent_connected: snapshot.agent == Presence::Connected,
            is_pod_stable: is_stable(pod, input.now, input.min_ready),
            has_pod_restarted: pod.has_restarted(),
            needs_pull: node.is_outdated && !action.target.containers_to_pull(pod).is_empty(),
            has_images: state.target.as_ref().is_some_and(|target| target.pulled_at.is_some()),
        })
    }
}

/// The nodes of one DaemonSet. Until its first update, it knows none.
#[derive(Default)]
pub struct Groups {
    /// None of them is empty.
    members: BTreeMap<GroupKey, BTreeSet<NodeName>>,
    ungrouped: BTreeSet<NodeName>,
}

impl Groups {
    /// The nodes that the next plan needs, each with the number of nodes that it stands for.
    pub fn nodes_to_plan(&self) -> BTreeMap<NodeName, usize> {
        let first_members = self.members.values().filter_map(|members| Some((members.first()?.clone(), members.len())));
        self.ungrouped.iter().map(|name| (name.clone(), 1)).chain(first_members).collect()
    }

    /// Has the next plan look at this node by itself.
    pub fn separate(&mut self, name: &NodeName) {
        if self.ungrouped.insert(name.clone()) {
            self.members.retain(|_, members| !(members.remove(name) && members.is_empty()));
        }
    }

    /// Separates each node whose agent has connected or disconnected.
    pub fn check_agents(&mut self, is_connected: impl Fn(&NodeName) -> bool) {
        for (key, members) in &mut self.members {
            self.ungrouped.extend(members.extract_if(.., |name| is_connected(name) != key.is_agent_connected));
        }
        self.members.retain(|_, members| !members.is_empty());
    }

    /// Takes a plan for [`Self::nodes_to_plan`], or the first plan for all nodes. Returns false if it does not hold for
    /// every member of each group. It must then be dropped, and made again.
    pub fn update(&mut self, plan: &Plan) -> bool {
        let keys: BTreeMap<_, _> =
            plan.actions.iter().map(|action| (&action.node.name, action.group.as_ref())).collect();

        let mut is_valid = true;
        for (key, members) in &mut self.members {
            let is_unchanged = members.first().and_then(|first| *keys.get(first)?) == Some(key);
            if !is_unchanged {
                is_valid &= members.len() == 1;
                // Doubling takes only a few plans to reach every node.
                let count = MIN_SEPARATED.max(self.ungrouped.len());
                self.ungrouped.extend(std::iter::from_fn(|| members.pop_first()).take(count));
            }
        }
        self.members.retain(|_, members| !members.is_empty());
        if !is_valid {
            return false;
        }

        self.ungrouped = plan.nodes.iter().map(|node| node.name.clone()).collect();
        for action in &plan.actions {
            if let Some(key) = &action.group {
                self.ungrouped.remove(&action.node.name);
                self.members.entry(key.clone()).or_default().insert(action.node.name.clone());
            }
        }
        true
    }
}
