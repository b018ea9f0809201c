//! Checks that a plan for groups of nodes is the same as the plan for every node.

use std::sync::Arc;

use crate::control_plane::upgrade::plan::fixture::{Scenario, crash, pod, time};
use crate::control_plane::upgrade::plan::{Groups, NodeSnapshot, Plan, Progress, PullStatus, Step};
use crate::control_plane::upgrade::rollout_state::{History, WaveProgress};
use crate::k8s::{NodeName, PodInfo};
use crate::keys::daemon_set::{MAX_UNAVAILABLE, WAVE_LABEL, WAVE_SOAK, WAVES};
use crate::tunnel::registry::Presence;
use crate::upgrade_api::Suspension;
use crate::upgrade_api::state::PodUpgradeState;

/// All that the controller takes from a plan.
#[derive(Debug, PartialEq)]
struct Decisions {
    changes: Vec<(NodeName, Step, PodUpgradeState)>,
    waves: WaveProgress,
    history: History,
    pods_are_settled: bool,
    progress: Progress,
}

impl From<Plan<'_>> for Decisions {
    fn from(Plan { actions, waves, history, pods_are_settled, progress, .. }: Plan) -> Self {
        let changes = actions.into_iter().filter(|action| action.changes_state || action.step != Step::None);
        let changes = changes.map(|action| (action.node.name.clone(), action.step, action.state)).collect();
        Self { changes, waves, history, pods_are_settled, progress }
    }
}

struct Fleet {
    scenario: Scenario,
    groups: Groups,
}

impl Fleet {
    fn new(mut scenario: Scenario) -> Self {
        scenario.nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let mut groups = Groups::default();
        assert!(groups.update(&scenario.plan()));
        Self { scenario, groups }
    }

    /// Returns the decisions for the groups, and how many nodes the planner was given.
    fn plan(&mut self) -> (Decisions, usize) {
        loop {
            let counts = self.groups.nodes_to_plan();
            let in_scope = |node: &NodeSnapshot| Some(NodeSnapshot { count: *counts.get(&node.name)?, ..node.clone() });
            let nodes = self.scenario.nodes.iter().filter_map(in_scope).collect();
            let scenario = Scenario { nodes, ..self.scenario.clone() };

            let plan = scenario.plan();
            if self.groups.update(&plan) {
                return (plan.into(), counts.len());
            }
        }
    }

    fn change(&mut self, name: &NodeName) -> &mut NodeSnapshot {
        self.groups.separate(name);
        self.scenario.nodes.iter_mut().find(|node| node.name == *name).unwrap()
    }

    /// Does what the controller and the cluster would. Each pull and each upgrade ends after one round.
    fn carry_out(&mut self, decisions: Decisions, is_bad_release: bool) {
        let now = self.scenario.now;
        let pins: Vec<_> = self.scenario.plan().actions.into_iter().map(|a| (a.pod.uid.clone(), a.next_pin)).collect();
        let state = &mut self.scenario.rollout_state;
        (state.waves, state.history) = (decisions.waves, decisions.history);
        let is_verified = |name: &NodeName| {
            self.scenario.nodes.iter().any(|node| node.name == *name && node.pod.as_ref().unwrap().ready)
        };
        state.in_flight.retain(|name, _| !is_verified(name));

        for (name, step, state) in decisions.changes {
            let node = self.change(&name);
            node.pod_mut().upgrade_state = state.to_stored();
            let (old, revision) = (node.pod.clone().unwrap(), state.target.unwrap_or_default().revision);
            match step {
                Step::StartPull => {
                    let pulls_for = Some((old.uid.clone(), revision));
                    node.pull = PullStatus::Exists(Arc::new(PodInfo { pulls_for, ..pod(name.as_str(), "pull") }));
                }
                Step::DeletePull => node.pull = PullStatus::None,
                Step::Replace { budget_exempt, .. } => {
                    *node.pod_mut() = PodInfo { created: now, ..pod(name.as_str(), revision.as_str()) };
                    if is_bad_release && revision.as_str() == "v2" {
                        crash(node.pod_mut());
                    }
                    let state = &mut self.scenario.rollout_state;
                    state.start_upgrade(&old, &revision, budget_exempt, now);
                    state.set_pin(&name, pins.iter().find(|(pod, _)| *pod == old.uid).unwrap().1.clone());
                }
                _ => {}
            }
        }
    }

    fn disturb_a_node(&mut self, random: &mut fastrand::Rng) {
        let (now, index) = (self.scenario.now, random.usize(..self.scenario.nodes.len()));
        let name = self.scenario.nodes[index].name.clone();
        match random.u8(..6) {
            0 => self.change(&name).set_online(false, now),
            1 => {
                self.change(&name).set_online(true, now);
                (self.change(&name).pod_mut().ready, self.change(&name).pod_mut().awaiting_kubelet) = (true, false);
            }
            2 => self.change(&name).suspension = random.bool().then(Suspension::default),
            3 if random.u8(..4) == 0 => crash(self.change(&name).pod_mut()),
            _ => {
                let agent = if random.bool() { Presence::Connected } else { Presence::Absent { since: now } };
                let nodes = &mut self.scenario.nodes;
                if (agent == Presence::Connected) != (nodes[index].agent == Presence::Connected) {
                    nodes[index].agent = agent;
                }
                self.groups
                    .check_agents(|name| nodes.iter().any(|n| n.name == *name && n.agent == Presence::Connected));
            }
        }
    }
}

#[test]
fn plan_for_groups_decides_the_same_as_the_plan_for_every_node() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut annotations = vec![(MAX_UNAVAILABLE, *random.choice(&["1", "3", "10%"]).unwrap())];
        if random.bool() {
            annotations.extend([(WAVE_LABEL, "wave"), (WAVES, "first"), (WAVE_SOAK, "30s")]);
        }
        let mut scenario = if random.bool() { Scenario::pinned } else { Scenario::new }(60, &annotations);
        if random.bool() {
            scenario = scenario.with_new_image();
        }
        for node in scenario.nodes.iter_mut().step_by(7) {
            node.node_mut().labels.insert("wave".into(), "first".into());
        }

        let (mut fleet, first_bad_round) = (Fleet::new(scenario), random.i64(0..100));
        for round in 0..50 {
            fleet.scenario.now = time(round * 10);
            fleet.disturb_a_node(&mut random);
            let (decisions, _) = fleet.plan();
            assert_eq!(decisions, Decisions::from(fleet.scenario.plan()), "seed {seed}, round {round}");
            fleet.carry_out(decisions, round >= first_bad_round);
        }
    }
}

#[test]
fn plan_in_the_middle_of_a_rollout_gets_a_few_dozen_of_a_thousand_nodes() {
    let mut scenario = Scenario::new(1000, &[(MAX_UNAVAILABLE, "5")]).with_new_image();
    scenario.nodes.iter_mut().step_by(3).for_each(|node| node.set_online(false, time(-600)));

    let mut fleet = Fleet::new(scenario);
    for round in 0..30 {
        let (decisions, planned_nodes) = fleet.plan();
        assert!(round < 3 || planned_nodes < 60, "{planned_nodes} nodes in round {round}");
        assert!(decisions.progress.message.contains(" of 1000 nodes run revision v2"), "{decisions:?}");
        fleet.carry_out(decisions, false);
    }
    let upgraded = fleet.scenario.nodes.iter().filter(|node| node.pod.as_ref().unwrap().revision.as_str() == "v2");
    assert!(upgraded.count() > 30);
}
