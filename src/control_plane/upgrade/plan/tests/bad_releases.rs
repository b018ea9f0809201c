//! Revisions that fail, early or late, and the ways back.

use super::*;
use crate::control_plane::upgrade::plan::fixture::crash_and_restart;
use crate::keys::daemon_set::{ON_FAILURE, PROGRESS_DEADLINE};

/// It is closed at the scenario's time.
const NIGHT: (&str, &str) = (WINDOW, "22:00-04:00");
const ROLLBACK: (&str, &str) = (ON_FAILURE, "rollback");

impl Scenario {
    /// Stores the plan and makes its replacements, as the controller does. Returns each node with its new revision.
    fn advance(&mut self) -> Vec<(usize, String)> {
        self.store();
        let replace = |node: usize| {
            let PodAction { step, next_pin, .. } = self.action(node);
            (node, step == Step::Replace { ask_agent: true, budget_exempt: true }, next_pin)
        };
        let replacements: Vec<_> = self.replaced().into_iter().map(replace).collect();

        let mut moved = Vec::new();
        for (node, budget_exempt, pin) in replacements {
            let (snapshot, now) = (&mut self.nodes[node], self.now);
            self.rollout_state.start_upgrade(snapshot.pod.as_ref().unwrap(), &pin.revision, budget_exempt, now);
            let new = pod(snapshot.name.as_str(), pin.revision.as_str());
            snapshot.pod = Some(Arc::new(PodInfo { created: now, ready_changed_at: now, ..new }));
            moved.push((node, pin.revision.to_string()));
            self.rollout_state.set_pin(&snapshot.name, pin);
        }
        moved
    }

    fn pass(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    /// Runs the rollout for as long as it replaces pods, with every new pod working. Returns the replacements.
    fn settle(&mut self) -> Vec<(usize, String)> {
        let mut all = Vec::new();
        loop {
            let moved = self.advance();
            if moved.is_empty() {
                return all;
            }
            self.pass(10);
            for (node, _) in &moved {
                self.rollout_state.in_flight.remove(&self.nodes[*node].name);
            }
            all.extend(moved);
            assert!(all.len() < 100, "the rollout loops: {all:?}");
        }
    }

    fn crash_once(&mut self, node: usize) {
        let now = self.now;
        crash_and_restart(self.nodes[node].pod_mut(), now);
    }

    fn set_annotations(&mut self, annotations: &[(&str, &str)]) {
        let build = if self.policy.is_pinned { Self::pinned } else { Self::new };
        self.policy = build(0, annotations).policy;
    }

    fn ask(&mut self, node: usize, request: UpgradeRequest) {
        let pod = self.nodes[node].pod_mut();
        let request = Some(UpgradeRequest { uid: pod.uid.clone(), ..request });
        pod.upgrade_state = PodUpgradeState { request, ..Default::default() }.to_stored();
    }

    fn message(&self) -> String {
        self.plan().progress.message
    }
}

fn to(revision: &str, nodes: impl IntoIterator<Item = usize>) -> Vec<(usize, String)> {
    nodes.into_iter().map(|node| (node, revision.to_owned())).collect()
}

#[test]
fn revision_that_crashes_after_the_last_node_is_halted_for_as_long_as_it_keeps_crashing() {
    let mut scenario = Scenario::new(3, &[]);
    scenario.settle();
    scenario.crash_once(0);
    assert_eq!(scenario.outcome(), Outcome::CompleteWhereReachable);
    assert!(scenario.message().ends_with(", 1 failing"), "{}", scenario.message());

    for _ in 0..5 {
        (0..2).for_each(|node| scenario.crash_once(node));
        for _ in 0..4 {
            scenario.store();
            assert_eq!(scenario.outcome(), Outcome::Halted);
            scenario.pass(10);
        }
    }
    assert!(scenario.message().contains("revision v2 has failed: on node n0, its pod n0-v2 has crashed (exit code 1)"));
    scenario.pass(40);
    assert_eq!(scenario.outcome(), Outcome::Complete);
}

#[test]
fn failed_revision_goes_to_no_further_node_even_if_the_budget_has_room_or_its_pods_are_gone() {
    let mut scenario = Scenario::new(5, &[(MAX_UNAVAILABLE, "3")]);
    (0..2).for_each(|node| crash(scenario.upgrade(node)));
    assert_eq!(scenario.advance(), []);

    (0..2).for_each(|node| scenario.nodes[node].pod = Some(Arc::new(pod(&format!("n{node}"), "v1"))));
    scenario.verify_all();
    assert_eq!((scenario.advance(), scenario.outcome()), (vec![], Outcome::Halted));
}

#[test]
fn restart_around_an_outage_is_no_crash() {
    let mut scenario = Scenario::new(2, &[]);
    scenario.settle();
    let now = scenario.now;
    for node in 0..2 {
        scenario.crash_once(node);
        scenario.nodes[node].set_online(true, now);
    }
    scenario.pass(45);
    assert_eq!(scenario.message(), "2 of 2 nodes run revision v2");
}

#[test]
fn pod_that_is_not_verified_by_the_deadline_has_failed() {
    for (annotations, deadline) in [(&[ROLLBACK][..], 600), (&[ROLLBACK, (PROGRESS_DEADLINE, "90s")], 90)] {
        for cuts_link in [false, true] {
            let mut scenario = Scenario::pinned(2, annotations);
            scenario.advance();
            scenario.nodes[0].pod_mut().ready = false;
            scenario.nodes[0].set_online(!cuts_link, time(-100));
            scenario.pass(deadline - 1);
            assert!(!scenario.plan().progress.has_failed);

            scenario.pass(1);
            scenario.store();
            assert!(scenario.plan().progress.has_failed);
            scenario.nodes[0].set_online(true, time(-100));
            assert_eq!(scenario.settle(), to("v1", [0]));
        }
    }
}

#[test]
fn undo_repairs_every_crashing_pod_at_once_despite_the_pause_and_the_window_but_not_a_suspension() {
    let mut scenario = Scenario::new(5, &[(MAX_UNAVAILABLE, "1")]);
    scenario.settle();
    (0..4).for_each(|node| scenario.crash_once(node));
    scenario.store();
    scenario.nodes[3].suspension = Some(Suspension::default());
    scenario.set_annotations(&[(MAX_UNAVAILABLE, "1"), (PAUSED, "true"), NIGHT]);

    let mut needs_pull = scenario.clone();
    needs_pull.release("v1");
    needs_pull.nodes[0].pod_mut().containers[0].image = "new".into();
    assert_eq!(needs_pull.action(0).step, Step::StartPull);

    scenario.release("v1");
    assert_eq!(scenario.advance(), to("v1", 0..3));
}

#[test]
fn untried_revision_goes_to_one_batch_of_the_crashing_pods_and_respects_the_pause() {
    let mut scenario = Scenario::new(5, &[]);
    scenario.settle();
    (1..5).for_each(|node| scenario.crash_once(node));
    scenario.store();
    scenario.release("v3");
    scenario.set_annotations(&[(PAUSED, "true"), NIGHT]);
    assert_eq!(scenario.advance(), []);

    scenario.set_annotations(&[NIGHT]);
    assert_eq!([scenario.advance(), scenario.advance()], [to("v3", [1]), vec![]]);
    scenario.pass(10);
    scenario.verify_all();
    assert_eq!(scenario.advance(), to("v3", 2..5));
}

#[test]
fn broken_node_that_never_left_a_revision_does_not_make_the_undo_to_it_fail() {
    let mut scenario = Scenario::new(4, &[]);
    scenario.nodes[3].suspension = Some(Suspension::default());
    scenario.settle();
    (0..4).for_each(|node| crash(scenario.nodes[node].pod_mut()));
    scenario.store();

    scenario.release("v1");
    assert_eq!(scenario.advance(), to("v1", 0..3));
}

/// Nodes `n0` to `n3` have got `v2`, and `n4` is offline. The first two have crashed this often.
fn with_late_crashes(crashes: usize) -> Scenario {
    let mut scenario = Scenario::pinned(5, &[ROLLBACK]);
    scenario.nodes[4].set_online(false, time(-600));
    scenario.settle();
    for _ in 0..crashes {
        (0..2).for_each(|node| scenario.crash_once(node));
    }
    scenario
}

#[test]
fn failed_revision_is_taken_back_on_every_node_and_a_returning_node_never_gets_it() {
    let mut crashed_once = with_late_crashes(1);
    assert_eq!((crashed_once.advance(), crashed_once.outcome()), (vec![], Outcome::Halted));

    let mut scenario = with_late_crashes(2);
    scenario.set_annotations(&[ROLLBACK, NIGHT, (PAUSED, "true")]);
    scenario.ask(4, UpgradeRequest { revision: "v2".into(), ..Default::default() });
    assert_eq!(scenario.settle(), to("v1", 0..2));
    scenario.set_annotations(&[ROLLBACK, NIGHT]);
    assert_eq!(scenario.clone().advance(), to("v1", [2]), "pods that work go back within the budget");
    assert_eq!(scenario.settle(), to("v1", 2..4));
    assert!(scenario.message().contains("it has been taken back"), "{}", scenario.message());

    scenario.set_annotations(&[ROLLBACK]);
    scenario.nodes[4].set_online(true, time(0));
    assert_eq!((scenario.settle(), scenario.outcome()), (vec![], Outcome::Halted));
    assert_eq!(scenario.rollout_state.revision_for_new_pod(&"new".into(), &"v2".into()).as_str(), "v1");
    scenario.release("v3");
    assert_eq!(scenario.settle(), to("v3", 0..5));
}

#[test]
fn revision_is_not_taken_back_for_one_node_or_for_pods_that_have_run_for_a_day() {
    let mut one_node = with_late_crashes(0);
    crash(one_node.nodes[0].pod_mut());
    assert_eq!((one_node.settle(), one_node.outcome()), (vec![], Outcome::CompleteWhereReachable));

    let mut much_later = with_late_crashes(0);
    much_later.pass(86400);
    (0..4).for_each(|node| crash(much_later.nodes[node].pod_mut()));
    assert_eq!((much_later.settle(), much_later.outcome()), (vec![], Outcome::Halted));
}

#[test]
fn revision_that_was_taken_back_is_tried_again_on_request_or_when_it_is_released_again() {
    let mut scenario = with_late_crashes(2);
    scenario.settle();
    scenario.ask(0, UpgradeRequest { revision: "v2".into(), retry: true, ..Default::default() });
    assert_eq!(scenario.settle(), to("v2", [0]));
    crash(scenario.nodes[0].pod_mut());
    assert_eq!(scenario.settle(), to("v1", [0]));

    scenario.release("v1");
    scenario.store();
    scenario.rollout_state.pins = Scenario::pinned(5, &[]).rollout_state.pins;
    scenario.release("v2");
    assert_eq!(scenario.settle(), to("v2", 0..4));
}

#[test]
fn node_that_cannot_go_back_gets_the_fixed_revision() {
    let mut scenario = with_late_crashes(2);
    scenario.reject(0, Call::Trial);
    assert_eq!(scenario.settle(), to("v1", 1..4));

    scenario.release("v3");
    scenario.nodes[0].setbacks.clear();
    assert_eq!(scenario.advance(), to("v3", [0]));
}

#[test]
fn node_that_was_rolled_back_stays_until_a_newer_revision_or_a_request() {
    let mut scenario = Scenario::pinned(2, &[]);
    scenario.settle();
    scenario.ask(1, UpgradeRequest { revision: "v1".into(), rollback_from: Some("v2".into()), ..Default::default() });
    assert_eq!(scenario.outcome(), Outcome::Progressing);
    assert_eq!(scenario.settle(), to("v1", [1]));
    assert_eq!(scenario.message(), "1 of 2 nodes run revision v2, 1 rolled back");
    assert_eq!(
        (scenario.outcome(), scenario.action(1).state.phase),
        (Outcome::CompleteWhereReachable, Phase::Available)
    );

    let mut requested = scenario.clone();
    requested.request(1, false);
    assert_eq!(requested.settle(), to("v2", [1]));
    scenario.release("v3");
    assert_eq!(scenario.settle(), to("v3", 0..2));
}

#[test]
fn history_keeps_ten_revisions_and_those_in_use() {
    let mut scenario = Scenario::pinned(1, &[(UPGRADE_STRATEGY, "ota")]);
    for number in 3..=30 {
        scenario.release(&format!("v{number}"));
        scenario.store();
    }
    let mut numbers: Vec<_> = scenario.rollout_state.history.0.values().map(|record| record.number).collect();
    numbers.sort();
    assert_eq!(numbers, [1].into_iter().chain(21..=30).collect::<Vec<_>>());
}
