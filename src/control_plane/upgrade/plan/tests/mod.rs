//! Tests of the planner. Each builds a [`Scenario`], changes it as the cluster would, and looks at the plan.

mod bad_releases;
mod groups;

use std::sync::Arc;

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Taint;

use super::fixture::{Scenario, crash, pod, time};
use super::{Call, Denial, Outcome, Plan, PodAction, PullStatus, Setback, Step};
use crate::k8s::{ContainerInfo, PodInfo, ResourceVersion, StuckReason};
use crate::keys::daemon_set::{MAX_UNAVAILABLE, PAUSED, UPGRADE_STRATEGY, WAVE_LABEL, WAVE_SOAK, WAVES, WINDOW};
use crate::tunnel::registry::Presence;
use crate::upgrade_api::state::{PodUpgradeState, UpgradeRequest};
use crate::upgrade_api::{Obstacle, Phase, Suspension};

const NO_NODES: [usize; 0] = [];

impl Scenario {
    /// The numbers of the nodes whose next step matches, in the plan's order.
    fn nodes_with_step(&self, matches: fn(Step) -> bool) -> Vec<usize> {
        let actions = self.plan().actions.into_iter().filter(|action| matches(action.step));
        actions.map(|action| action.node.name.as_str()[1..].parse().unwrap()).collect()
    }

    /// The numbers of the nodes whose pod the plan replaces.
    fn replaced(&self) -> Vec<usize> {
        self.nodes_with_step(|step| matches!(step, Step::Replace { .. }))
    }

    fn action(&self, node: usize) -> PodAction<'_> {
        self.plan().actions.into_iter().find(|action| action.node.name == self.nodes[node].name).unwrap()
    }

    /// Ends every in-flight upgrade, as the controller does when the new pods are verified.
    fn verify_all(&mut self) {
        self.rollout_state.in_flight.clear();
    }

    /// Writes the planned pod states and wave progress, as the controller does.
    fn store(&mut self) {
        for node in 0..self.nodes.len() {
            self.nodes[node].pod_mut().upgrade_state = self.action(node).state.to_stored();
        }
        let Plan { waves, history, .. } = self.plan();
        (self.rollout_state.waves, self.rollout_state.history) = (waves, history);
    }

    /// Replaces the node's pod with one that is ready and not yet verified.
    fn upgrade(&mut self, node: usize) -> &mut PodInfo {
        let snapshot = &mut self.nodes[node];
        self.rollout_state.start_upgrade(
            snapshot.pod.as_ref().unwrap(),
            &self.revisions.newest.revision,
            false,
            self.now,
        );
        let new = pod(snapshot.name.as_str(), self.revisions.newest.revision.as_str());
        snapshot.pod = Some(Arc::new(PodInfo {
            created: self.now,
            ready_changed_at: self.now,
            version: ResourceVersion(9),
            ..new
        }));
        snapshot.pod_mut()
    }

    /// Records a request to upgrade the node's pod to `v2`.
    fn request(&mut self, node: usize, force: bool) {
        let pod = self.nodes[node].pod_mut();
        let request = UpgradeRequest {
            uid: pod.uid.clone(),
            revision: "v2".into(),
            by: "admin".into(),
            force,
            ..Default::default()
        };
        pod.upgrade_state = PodUpgradeState { request: Some(request), ..Default::default() }.to_stored();
    }

    /// Lets the node's pull fail, and stores the result.
    fn fail_pull(&mut self, node: usize) {
        let stuck_reason = Some(StuckReason { reason: "ErrImagePull".into(), message: "not found".into() });
        self.add_pull_pod(node, ContainerInfo { image: "new".into(), stuck_reason, ..Default::default() });
        self.store();
        self.nodes[node].pull = PullStatus::None;
    }

    fn reject(&mut self, node: usize, call: Call) {
        self.nodes[node].setbacks.push(Setback { call, is_permanent: true, cause: "no".into(), retry_is_due: false });
    }

    fn taint(&mut self, node: usize, key: &str) {
        let taint = Taint { key: key.into(), effect: "NoSchedule".into(), ..Default::default() };
        self.nodes[node].node_mut().taints.push(taint);
    }

    fn outcome(&self) -> Outcome {
        self.plan().progress.outcome
    }

    /// Gives the node a pull pod for `v2`, whose container is in this state.
    fn add_pull_pod(&mut self, node: usize, container: ContainerInfo) {
        let snapshot = &mut self.nodes[node];
        let pulls_for = Some((snapshot.pod_mut().uid.clone(), "v2".into()));
        let pull =
            PodInfo { pulls_for, created: self.now, containers: [container].into(), ..pod(snapshot.name.as_str(), "") };
        snapshot.pull = PullStatus::Exists(Arc::new(pull));
    }
}

#[test]
fn offline_node_uses_no_budget_and_is_upgraded_on_return() {
    let mut scenario = Scenario::new(4, &[(MAX_UNAVAILABLE, "50%")]);
    scenario.nodes[0].set_online(false, time(-60));
    assert_eq!(scenario.replaced(), [1, 2]);
    assert_eq!(scenario.action(0).state.message, "node n0 is offline");

    for node in 1..4 {
        scenario.upgrade(node);
    }
    scenario.verify_all();
    assert_eq!(scenario.plan().progress.outcome, Outcome::CompleteWhereReachable);
    scenario.nodes[0].set_online(true, time(0));
    assert_eq!(scenario.replaced(), [0]);
}

#[test]
fn broken_pods_go_first_but_bypass_the_budget_only_once_a_batch_is_verified() {
    let mut scenario = Scenario::new(6, &[(MAX_UNAVAILABLE, "2")]);
    for node in 1..6 {
        crash(scenario.nodes[node].pod_mut());
    }
    assert_eq!(scenario.replaced(), [1, 2]);
    scenario.upgrade(1);
    scenario.upgrade(2);
    scenario.now = time(10);
    assert_eq!(scenario.replaced(), NO_NODES);

    scenario.rollout_state.in_flight.remove(&"n1".into());
    assert_eq!(scenario.replaced(), [3]);
    scenario.verify_all();
    assert_eq!(scenario.replaced(), [3, 4, 5, 0]);
    assert_eq!(scenario.action(5).step, Step::Replace { ask_agent: true, budget_exempt: true });

    crash(scenario.upgrade(3));
    assert_eq!(scenario.replaced(), [4]);
}

#[test]
fn pods_that_an_outage_left_not_ready_neither_bypass_the_budget_nor_use_it() {
    let mut scenario = Scenario::new(4, &[(MAX_UNAVAILABLE, "1")]);
    scenario.upgrade(3);
    scenario.verify_all();
    for snapshot in &mut scenario.nodes {
        snapshot.set_online(false, time(-600));
        snapshot.set_online(true, time(-60));
    }
    assert_eq!((scenario.replaced(), scenario.plan().progress.outcome), (vec![0], Outcome::Progressing));
    assert_eq!(scenario.action(0).step, Step::Replace { ask_agent: true, budget_exempt: false });

    scenario.is_agent = true;
    scenario.nodes.iter_mut().for_each(|snapshot| snapshot.agent = Presence::Absent { since: time(-600) });
    assert_eq!(scenario.replaced(), NO_NODES);
}

#[test]
fn upgrade_is_verified_only_by_a_heartbeat_after_min_ready_seconds() {
    let mut scenario = Scenario::new(2, &[(MAX_UNAVAILABLE, "1")]);
    let new = scenario.upgrade(0).clone();
    assert_eq!(scenario.replaced(), NO_NODES);

    let upgrade = &scenario.rollout_state.in_flight[&new.node];
    assert!(!upgrade.is_cancelled(&new));
    let is_verified = |heartbeat| upgrade.is_verified(&new, heartbeat, SignedDuration::from_secs(30));
    assert_eq!([None, Some(time(30)), Some(time(31))].map(is_verified), [false, false, true]);
}

#[test]
fn cached_pod_that_is_older_than_its_in_flight_upgrade_is_not_replaced() {
    let mut scenario = Scenario::new(1, &[]);
    let recorded = PodInfo { version: ResourceVersion(5), ..pod("n0", "v1") };
    scenario.rollout_state.start_upgrade(&recorded, &scenario.revisions.newest.revision, false, scenario.now);

    scenario.nodes[0].pod_mut().version = ResourceVersion(4);
    assert_eq!(scenario.replaced(), NO_NODES);
    scenario.nodes[0].pod_mut().version = ResourceVersion(5);
    assert_eq!(scenario.replaced(), [0]);
}

#[test]
fn revision_that_crashes_halts_and_the_next_repairs_those_nodes_first() {
    let mut scenario = Scenario::new(3, &[(MAX_UNAVAILABLE, "1")]);
    crash(scenario.upgrade(2));
    let progress = scenario.plan().progress;
    assert_eq!((scenario.replaced(), progress.outcome), (vec![], Outcome::Halted));
    assert!(progress.message.contains("on node n2, its pod n2-v2 has crashed"), "{}", progress.message);
    for revision in ["v3", "v1"] {
        scenario.release(revision);
        assert_eq!((scenario.replaced(), scenario.plan().progress.outcome), (vec![2], Outcome::Progressing));
    }
}

#[test]
fn node_that_goes_offline_halts_the_rollout_only_if_its_pod_is_unverified() {
    let mut scenario = Scenario::new(2, &[(MAX_UNAVAILABLE, "1")]);
    scenario.upgrade(0);
    scenario.nodes[0].set_online(false, time(0));
    assert_eq!((scenario.replaced(), scenario.plan().progress.outcome), (vec![], Outcome::Halted));
    scenario.verify_all();
    assert_eq!(scenario.replaced(), [1]);
}

#[test]
fn pause_and_invalid_annotations_stop_the_rollout_but_not_a_request() {
    for (annotation, outcome) in [((PAUSED, "true"), Outcome::Paused), ((MAX_UNAVAILABLE, "few"), Outcome::Halted)] {
        let mut scenario = Scenario::new(2, &[annotation]);
        scenario.request(1, false);
        assert_eq!((scenario.replaced(), scenario.plan().progress.outcome), (vec![1], outcome));
    }
}

#[test]
fn ota_replaces_only_pods_with_a_request_for_the_newest_revision() {
    let mut scenario = Scenario::new(2, &[(UPGRADE_STRATEGY, "ota")]);
    assert_eq!((scenario.replaced(), scenario.plan().progress.outcome), (vec![], Outcome::AwaitingRequests));
    scenario.request(1, false);
    assert_eq!(scenario.replaced(), [1]);
    scenario.release("v3");
    scenario.store();
    scenario.release("v2");
    assert_eq!(scenario.replaced(), NO_NODES);
}

/// Node `n1` is the only member of the first wave, which soaks for an hour.
fn with_canary(nodes: usize) -> Scenario {
    let mut scenario =
        Scenario::new(nodes, &[(MAX_UNAVAILABLE, "100%"), (WAVE_LABEL, "ring"), (WAVES, "canary"), (WAVE_SOAK, "1h")]);
    scenario.nodes[1].node_mut().labels.insert("ring".into(), "Canary".into());
    scenario
}

#[test]
fn later_wave_waits_for_the_canary_and_its_soak() {
    let mut scenario = with_canary(3);
    assert_eq!(scenario.replaced(), [1]);
    scenario.upgrade(1);
    scenario.verify_all();
    scenario.now = time(10);
    scenario.store();
    scenario.now = time(3609);
    assert_eq!(scenario.replaced(), NO_NODES);
    scenario.now = time(3610);
    assert_eq!(scenario.replaced(), [0, 2]);

    crash(scenario.nodes[1].pod_mut());
    assert_eq!((scenario.replaced(), scenario.plan().progress.outcome), (vec![], Outcome::Halted));
}

#[test]
fn wave_with_no_verified_pod_does_not_pass() {
    let mut scenario = with_canary(2);
    scenario.nodes[1].set_online(false, time(-600));
    scenario.store();
    scenario.now = time(86400);
    assert_eq!(scenario.replaced(), NO_NODES);
    assert!(scenario.plan().progress.message.contains("has no verified pod"));
}

#[test]
fn suspended_node_uses_no_budget_and_blocks_no_wave() {
    let mut scenario = with_canary(3);
    scenario.nodes[0].node_mut().labels.insert("ring".into(), "canary".into());
    scenario.nodes[0].suspension = Some(Suspension::default());
    scenario.nodes[0].pod_mut().ready = false;
    scenario.upgrade(1);
    scenario.verify_all();
    scenario.now = time(10);
    scenario.store();
    scenario.now = time(7200);
    assert_eq!((scenario.replaced(), scenario.plan().progress.budget_used), (vec![2], 0));
    assert_eq!(scenario.action(0).state.phase, Phase::Suspended);
}

#[test]
fn window_opens_in_each_nodes_time_zone() {
    let mut scenario = Scenario::new(3, &[(MAX_UNAVAILABLE, "3"), (WINDOW, "20:00-04:00")]);
    scenario.nodes[1].node_mut().time_zone = Some("Asia/Tokyo".into());
    scenario.nodes[2].node_mut().time_zone = Some("Tokyo".into());
    assert_eq!(scenario.replaced(), [1]);
    assert!(scenario.action(2).state.message.contains("\"Tokyo\" is unknown"));
}

#[test]
fn node_that_denies_its_upgrade_does_not_block_the_next() {
    let mut scenario = Scenario::new(2, &[(MAX_UNAVAILABLE, "1")]);
    scenario.nodes[0].denial = Some(Denial { reason: "a sale is open".into(), by_agent: true });
    assert_eq!((scenario.replaced(), scenario.action(0).step), (vec![1], Step::AwaitApproval));
    scenario.request(0, true);
    assert_eq!(scenario.action(0).step, Step::Replace { ask_agent: false, budget_exempt: false });
}

#[test]
fn approval_is_waived_only_for_the_repair_of_a_broken_agent() {
    let mut scenario = Scenario::new(1, &[]);
    crash(scenario.nodes[0].pod_mut());
    scenario.nodes[0].agent = Presence::Absent { since: time(-60) };
    assert_eq!(scenario.replaced(), NO_NODES);
    scenario.is_agent = true;
    assert_eq!(scenario.action(0).step, Step::Replace { ask_agent: false, budget_exempt: false });
}

#[test]
fn old_pod_runs_until_the_image_is_pulled_even_if_forced() {
    let mut scenario = Scenario::new(1, &[]).with_new_image();
    scenario.request(0, true);
    assert_eq!(scenario.action(0).step, Step::StartPull);
    scenario.add_pull_pod(0, ContainerInfo::default());
    assert_eq!((scenario.action(0).state.phase, scenario.action(0).step), (Phase::Pulling, Step::None));
    scenario.add_pull_pod(0, ContainerInfo { image_present: true, ..Default::default() });
    assert_eq!(scenario.action(0).step, Step::DeletePull);
    scenario.store();
    scenario.nodes[0].pull = PullStatus::None;
    assert_eq!(scenario.replaced(), [0]);
    scenario.now = time(3600);
    assert_eq!(scenario.action(0).step, Step::StartPull);
}

#[test]
fn failed_pull_shows_the_reason_and_is_retried_after_a_backoff() {
    let mut scenario = Scenario::new(1, &[]).with_new_image();
    scenario.fail_pull(0);
    let PodAction { state, step, .. } = scenario.action(0);
    assert_eq!(
        (state.phase, &*state.message, step),
        (Phase::Failed, "cannot pull new: ErrImagePull: not found", Step::None)
    );
    scenario.now = time(10);
    assert_eq!((scenario.action(0).state.phase, scenario.action(0).step), (Phase::Failed, Step::StartPull));
}

#[test]
fn pulls_are_bounded_by_slots_and_run_one_batch_ahead() {
    let mut scenario = Scenario::new(10, &[(MAX_UNAVAILABLE, "2")]).with_new_image();
    assert_eq!(scenario.nodes_with_step(|step| step == Step::StartPull), [0, 1, 2, 3]);
    scenario.pull_slots = 1;
    assert_eq!(scenario.nodes_with_step(|step| step == Step::StartPull), [0]);
}

#[test]
fn old_pod_deleted_by_something_else_leaves_the_rollout_unfinished() {
    for strategy in ["auto", "ota"] {
        let mut scenario = Scenario::new(1, &[(UPGRADE_STRATEGY, strategy)]);
        scenario.nodes[0].pod_mut().terminating = true;
        assert_eq!(scenario.plan().progress.outcome, Outcome::Progressing);
        scenario.nodes[0].set_online(false, time(-60));
        assert_eq!(scenario.plan().progress.outcome, Outcome::CompleteWhereReachable);
        scenario.nodes[0].pod_mut().revision = "v2".into();
        assert_eq!(scenario.plan().progress.outcome, Outcome::Complete);
    }
}

/// Gives a node one kind of obstacle.
type Cause = fn(&mut Scenario, usize);

const CAUSES: [(Obstacle, Cause); 7] = [
    (Obstacle::UpdateRejected, |scenario, node| scenario.reject(node, Call::Update)),
    (Obstacle::DeletionRejected, |scenario, node| scenario.reject(node, Call::Delete)),
    (Obstacle::CannotRecreate, |scenario, node| scenario.reject(node, Call::Trial)),
    (Obstacle::CannotRecreate, |scenario, node| scenario.taint(node, "retired")),
    (Obstacle::NodeUnhealthy, |scenario, node| scenario.taint(node, "node.kubernetes.io/disk-pressure")),
    (Obstacle::UnknownTimeZone, |scenario, node| scenario.nodes[node].node_mut().time_zone = Some("Mars".into())),
    (Obstacle::NotApproved, |scenario, node| {
        scenario.nodes[node].denial = Some(Denial { reason: "busy".into(), by_agent: true });
    }),
];

#[test]
fn pods_that_are_held_back_are_named_and_stop_no_other_pod_or_wave() {
    let annotations = [(MAX_UNAVAILABLE, "1"), (WAVE_LABEL, "ring"), (WAVES, "a,b"), (WINDOW, "11:00-23:00")];
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut scenario = Scenario::new(7, &annotations);
        // Nodes 5 and 6 are free, so that each wave has a node to verify the revision.
        let mut held = Vec::new();
        for node in 0..7 {
            let ring = if node < 5 { rng.choice(["a", "b", "c"]).unwrap() } else { ["a", "b"][node - 5] };
            scenario.nodes[node].node_mut().labels.insert("ring".into(), ring.into());
            if node < 5 && rng.bool() {
                let (obstacle, cause) = rng.choice(CAUSES).unwrap();
                cause(&mut scenario, node);
                held.push((node, obstacle));
            }
        }

        for round in 1..=20 {
            scenario.now = time(10 * round);
            scenario.verify_all();
            scenario.store();
            let replaced = scenario.replaced();
            assert!(replaced.len() <= 1, "seed {seed}: {replaced:?}");
            replaced.into_iter().for_each(|node| _ = scenario.upgrade(node));
        }

        let progress = scenario.plan().progress;
        assert!(progress.message.starts_with(&format!("{} of 7", 7 - held.len())), "seed {seed}: {progress:?}");
        for (node, obstacle) in &held {
            assert_eq!(scenario.action(*node).state.obstacle(), Some(*obstacle), "seed {seed}");
            assert!(
                progress.message.contains(&format!("pod n{node}-v1 on node n{node}: ")),
                "seed {seed}: {progress:?}"
            );
        }
        let expected = match held.iter().all(|(_, obstacle)| obstacle.needs_operator()) {
            _ if held.is_empty() => Outcome::Complete,
            true => Outcome::Blocked,
            false => Outcome::Progressing,
        };
        assert_eq!(progress.outcome, expected, "seed {seed}: {progress:?}");
    }
}

#[test]
fn wave_whose_only_node_is_held_back_does_not_pass() {
    let mut scenario = with_canary(2);
    scenario.taint(1, "retired");
    scenario.store();
    scenario.now = time(86400);
    assert_eq!((scenario.replaced(), scenario.outcome()), (vec![], Outcome::Blocked));
}

#[test]
fn rejected_deletion_is_retried_as_a_probe_that_takes_no_budget() {
    let mut scenario = Scenario::new(2, &[(MAX_UNAVAILABLE, "1")]);
    scenario.reject(0, Call::Delete);
    assert_eq!(scenario.action(0).step, Step::None);
    scenario.nodes[0].setbacks[0].retry_is_due = true;
    assert_eq!((scenario.action(0).step, scenario.replaced()), (Step::Probe(Call::Delete), vec![1]));
}

#[test]
fn failed_pulls_halt_a_rollout_only_if_they_show_that_no_node_can_pull() {
    let mut scenario = Scenario::new(5, &[]).with_new_image();
    for (node, outcome) in [(0, Outcome::Progressing), (1, Outcome::Progressing), (2, Outcome::Halted)] {
        scenario.fail_pull(node);
        assert_eq!(scenario.outcome(), outcome);
    }

    scenario.upgrade(3);
    scenario.verify_all();
    assert_eq!(scenario.outcome(), Outcome::Progressing);
    scenario.upgrade(4);
    scenario.verify_all();
    assert_eq!(scenario.outcome(), Outcome::Blocked);
}

#[test]
fn pull_pod_that_cannot_be_removed_does_not_keep_its_pod_from_being_replaced() {
    let mut scenario = Scenario::new(1, &[]).with_new_image();
    scenario.add_pull_pod(0, ContainerInfo { image_present: true, ..Default::default() });
    assert_eq!(scenario.action(0).step, Step::DeletePull);
    scenario.reject(0, Call::DeletePull);
    assert_eq!(scenario.replaced(), [0]);
}
