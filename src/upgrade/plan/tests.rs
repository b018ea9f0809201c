use std::sync::Arc;

use jiff::SignedDuration;

use super::fixture::{Facts, pod, release, time};
use super::{Objection, Outcome, Pull, Step};
use crate::cluster::{ContainerFacts, PodFacts, Stall, Version};
use crate::keys::daemon_set::{MAX_UNAVAILABLE, PAUSED, UPGRADE_STRATEGY, WAVE_LABEL, WAVE_SOAK, WAVES, WINDOW};
use crate::tunnel::Presence;
use crate::upgrade::hold::Hold;
use crate::upgrade::state::{Phase, Request, State};

const NOBODY: [usize; 0] = [];

impl Facts {
    /// The nodes, by number, whose next step passes `test`, in the plan's order.
    fn whose(&self, test: fn(Step) -> bool) -> Vec<usize> {
        let plan = self.plan();
        plan.moves
            .iter()
            .filter(|next| test(next.step))
            .map(|next| next.site.name.as_str()[1..].parse().unwrap())
            .collect()
    }

    fn replaced(&self) -> Vec<usize> {
        self.whose(|step| matches!(step, Step::Replace { .. }))
    }

    fn next(&self, node: usize) -> (State, Step) {
        let next = self.plan().moves.into_iter().find(|next| next.site.name == self.sites[node].name).unwrap();
        (next.state, next.step)
    }

    /// Stores what the plan would have the controller store.
    fn store(&mut self) {
        for node in 0..self.sites.len() {
            self.sites[node].pod_mut().marks = self.next(node).0.marks();
        }
        self.ledger.waves = self.plan().waves;
    }

    /// Replaces the node's pod with one that is ready and not yet proven.
    fn upgrade(&mut self, node: usize) -> &mut PodFacts {
        let site = &mut self.sites[node];
        self.ledger.claim(site.pod.as_ref().unwrap(), &self.release.revision, false, self.now);
        let new = pod(site.name.as_str(), self.release.revision.as_str());
        site.pod = Some(Arc::new(PodFacts { created: self.now, since: self.now, version: Version(9), ..new }));
        site.pod_mut()
    }

    fn request(&mut self, node: usize, force: bool) {
        let pod = self.sites[node].pod_mut();
        let request =
            Request { uid: pod.uid.clone(), revision: "v2".into(), by: "ann".into(), force, ..Default::default() };
        pod.marks = State { request: Some(request), ..Default::default() }.marks();
    }

    fn see_pull(&mut self, node: usize, container: ContainerFacts) {
        let site = &mut self.sites[node];
        let pulls_for = Some((site.pod_mut().uid.clone(), "v2".into()));
        let pull =
            PodFacts { pulls_for, created: self.now, containers: vec![container], ..pod(site.name.as_str(), "") };
        site.pull = Pull::Seen(Arc::new(pull));
    }
}

fn crash(pod: &mut PodFacts) {
    pod.ready = false;
    pod.containers[0].restarts = 2;
    pod.containers[0].stall = Some(Stall { reason: "CrashLoopBackOff".into(), message: String::new() });
}

#[test]
fn offline_node_uses_no_budget_and_is_upgraded_on_return() {
    let mut facts = Facts::new(4, &[(MAX_UNAVAILABLE, "50%")]);
    facts.sites[0].set_online(false, time(-60));
    assert_eq!(facts.replaced(), [1, 2]);
    assert_eq!(facts.next(0).0.message, "node n0 is offline");

    for node in 1..4 {
        facts.upgrade(node);
    }
    facts.ledger.turns.clear();
    assert_eq!(facts.plan().progress.outcome, Outcome::CompleteWhereReachable);
    facts.sites[0].set_online(true, time(0));
    assert_eq!(facts.replaced(), [0]);
}

#[test]
fn broken_old_pod_is_replaced_without_budget() {
    let mut facts = Facts::new(3, &[(MAX_UNAVAILABLE, "1")]);
    crash(facts.sites[2].pod_mut());
    assert_eq!(facts.replaced(), [2, 0]);
    assert_eq!(facts.next(2).1, Step::Replace { ask_agent: true, free: true });
}

#[test]
fn pods_that_an_outage_left_not_ready_neither_pass_the_budget_nor_use_it() {
    let mut facts = Facts::new(4, &[(MAX_UNAVAILABLE, "1")]);
    facts.upgrade(3);
    facts.ledger.turns.clear();
    for site in &mut facts.sites {
        site.set_online(false, time(-600));
        site.set_online(true, time(-60));
    }
    assert_eq!((facts.replaced(), facts.plan().progress.outcome), (vec![0], Outcome::Progressing));
    assert_eq!(facts.next(0).1, Step::Replace { ask_agent: true, free: false });

    facts.is_agent = true;
    facts.sites.iter_mut().for_each(|site| site.presence = Presence::Absent { since: time(-600) });
    assert_eq!(facts.replaced(), NOBODY);
}

#[test]
fn turn_ends_only_with_a_heartbeat_after_min_ready_seconds() {
    let mut facts = Facts::new(2, &[(MAX_UNAVAILABLE, "1")]);
    let new = facts.upgrade(0).clone();
    assert_eq!(facts.replaced(), NOBODY);
    let is_over = |heard| facts.ledger.turns[&new.node].is_over(&new, heard, SignedDuration::from_secs(30));
    assert_eq!([None, Some(time(30)), Some(time(31))].map(is_over), [false, false, true]);
}

#[test]
fn release_that_crashes_halts_and_the_next_repairs_those_nodes_first() {
    let mut facts = Facts::new(3, &[(MAX_UNAVAILABLE, "1")]);
    crash(facts.upgrade(2));
    let progress = facts.plan().progress;
    assert_eq!((facts.replaced(), progress.outcome), (vec![], Outcome::Halted));
    assert!(progress.message.contains("on node n2, its pod n2-v2 has crashed"), "{}", progress.message);
    for revision in ["v3", "v1"] {
        facts.release = release(revision, "box");
        assert_eq!((facts.replaced(), facts.plan().progress.outcome), (vec![2], Outcome::Progressing));
    }
}

#[test]
fn going_dark_halts_before_the_proof_and_is_free_after_it() {
    let mut facts = Facts::new(2, &[(MAX_UNAVAILABLE, "1")]);
    facts.upgrade(0);
    facts.sites[0].set_online(false, time(0));
    assert_eq!((facts.replaced(), facts.plan().progress.outcome), (vec![], Outcome::Halted));
    facts.ledger.turns.clear();
    assert_eq!(facts.replaced(), [1]);
}

#[test]
fn pause_and_mistakes_stop_the_rollout_but_not_a_request() {
    for (annotation, outcome) in [((PAUSED, "true"), Outcome::Paused), ((MAX_UNAVAILABLE, "few"), Outcome::Halted)] {
        let mut facts = Facts::new(2, &[annotation]);
        facts.request(1, false);
        assert_eq!((facts.replaced(), facts.plan().progress.outcome), (vec![1], outcome));
    }
}

#[test]
fn ota_replaces_only_what_was_asked_for_that_revision() {
    let mut facts = Facts::new(2, &[(UPGRADE_STRATEGY, "ota")]);
    assert_eq!((facts.replaced(), facts.plan().progress.outcome), (vec![], Outcome::AwaitingRequests));
    facts.request(1, false);
    assert_eq!(facts.replaced(), [1]);
    facts.release = release("v3", "box");
    facts.store();
    facts.release = release("v2", "box");
    assert_eq!(facts.replaced(), NOBODY);
}

fn with_canary(nodes: usize) -> Facts {
    let mut facts =
        Facts::new(nodes, &[(MAX_UNAVAILABLE, "100%"), (WAVE_LABEL, "ring"), (WAVES, "canary"), (WAVE_SOAK, "1h")]);
    facts.sites[1].node_mut().labels.insert("ring".into(), "Canary".into());
    facts
}

#[test]
fn later_wave_waits_for_the_canary_and_its_soak() {
    let mut facts = with_canary(3);
    assert_eq!(facts.replaced(), [1]);
    facts.upgrade(1);
    facts.ledger.turns.clear();
    facts.now = time(10);
    facts.store();
    facts.now = time(3609);
    assert_eq!(facts.replaced(), NOBODY);
    facts.now = time(3610);
    assert_eq!(facts.replaced(), [0, 2]);

    crash(facts.sites[1].pod_mut());
    assert_eq!((facts.replaced(), facts.plan().progress.outcome), (vec![], Outcome::Halted));
}

#[test]
fn wave_with_no_proven_pod_does_not_pass() {
    let mut facts = with_canary(2);
    facts.sites[1].set_online(false, time(-600));
    facts.store();
    facts.now = time(86400);
    assert_eq!(facts.replaced(), NOBODY);
    assert!(facts.plan().progress.message.contains("has no proven pod"));
}

#[test]
fn suspended_node_uses_no_budget_and_blocks_no_wave() {
    let mut facts = with_canary(3);
    facts.sites[0].node_mut().labels.insert("ring".into(), "canary".into());
    facts.sites[0].hold = Some(Hold::default());
    facts.sites[0].pod_mut().ready = false;
    facts.upgrade(1);
    facts.ledger.turns.clear();
    facts.now = time(10);
    facts.store();
    facts.now = time(7200);
    assert_eq!((facts.replaced(), facts.plan().progress.budget_used), (vec![2], 0));
    assert_eq!(facts.next(0).0.phase, Phase::Suspended);
}

#[test]
fn window_opens_in_each_nodes_own_time() {
    let mut facts = Facts::new(3, &[(MAX_UNAVAILABLE, "3"), (WINDOW, "20:00-04:00")]);
    facts.sites[1].node_mut().time_zone = Some("Asia/Tokyo".into());
    facts.sites[2].node_mut().time_zone = Some("Tokyo".into());
    assert_eq!(facts.replaced(), [1]);
    assert!(facts.next(2).0.message.contains("\"Tokyo\" is unknown"));
}

#[test]
fn node_that_says_no_lets_the_next_one_go() {
    let mut facts = Facts::new(2, &[(MAX_UNAVAILABLE, "1")]);
    facts.sites[0].objection = Some(Objection { reason: "a sale is open".into(), by_agent: true });
    assert_eq!((facts.replaced(), facts.next(0).1), (vec![1], Step::KeepAsking));
    facts.request(0, true);
    assert_eq!(facts.next(0).1, Step::Replace { ask_agent: false, free: false });
}

#[test]
fn only_a_broken_agent_is_not_asked_about_its_repair() {
    let mut facts = Facts::new(1, &[]);
    crash(facts.sites[0].pod_mut());
    facts.sites[0].presence = Presence::Absent { since: time(-60) };
    assert_eq!(facts.replaced(), NOBODY);
    facts.is_agent = true;
    assert_eq!(facts.next(0).1, Step::Replace { ask_agent: false, free: true });
}

#[test]
fn old_pod_runs_until_the_image_is_there_even_if_forced() {
    let mut facts = Facts { release: release("v2", "new"), ..Facts::new(1, &[]) };
    facts.request(0, true);
    assert_eq!(facts.next(0).1, Step::StartPull);
    facts.see_pull(0, ContainerFacts::default());
    assert_eq!((facts.next(0).0.phase, facts.next(0).1), (Phase::Pulling, Step::None));
    facts.see_pull(0, ContainerFacts { image_present: true, ..Default::default() });
    assert_eq!(facts.next(0).1, Step::EndPull);
    facts.store();
    facts.sites[0].pull = Pull::None;
    assert_eq!(facts.replaced(), [0]);
    facts.now = time(3600);
    assert_eq!(facts.next(0).1, Step::StartPull);
}

#[test]
fn failed_pull_shows_the_reason_and_is_retried_after_a_pause() {
    let mut facts = Facts { release: release("v2", "new"), ..Facts::new(1, &[]) };
    let stall = Some(Stall { reason: "ErrImagePull".into(), message: "not found".into() });
    facts.see_pull(0, ContainerFacts { image: "new".into(), stall, ..Default::default() });
    facts.store();
    facts.sites[0].pull = Pull::None;
    let (state, step) = facts.next(0);
    assert_eq!(
        (state.phase, &*state.message, step),
        (Phase::Failed, "cannot pull new: ErrImagePull: not found", Step::None)
    );
    facts.now = time(10);
    assert_eq!((facts.next(0).0.phase, facts.next(0).1), (Phase::Failed, Step::StartPull));
}

#[test]
fn pulls_are_bounded_by_slots_and_run_one_batch_ahead() {
    let mut facts = Facts { release: release("v2", "new"), ..Facts::new(10, &[(MAX_UNAVAILABLE, "2")]) };
    assert_eq!(facts.whose(|step| step == Step::StartPull), [0, 1, 2, 3]);
    facts.pull_slots = 1;
    assert_eq!(facts.whose(|step| step == Step::StartPull), [0]);
}

#[test]
fn old_pod_that_somebody_else_deleted_leaves_the_rollout_unfinished() {
    for strategy in ["auto", "ota"] {
        let mut facts = Facts::new(1, &[(UPGRADE_STRATEGY, strategy)]);
        facts.sites[0].pod_mut().terminating = true;
        assert_eq!(facts.plan().progress.outcome, Outcome::Progressing);
        facts.sites[0].set_online(false, time(-60));
        assert_eq!(facts.plan().progress.outcome, Outcome::CompleteWhereReachable);
        facts.sites[0].pod_mut().revision = "v2".into();
        assert_eq!(facts.plan().progress.outcome, Outcome::Complete);
    }
}
