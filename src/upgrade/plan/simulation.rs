//! Seeded schedules through the real planner and ledger, with two controllers that both believe they lead.
//!
//! Each controller plans from its own stale view, and takes the steps of `rollout::replace` one at a time, while
//! releases are made and nodes come and go in between. The budget is checked against what really runs on the nodes.

use std::sync::Arc;

use fastrand::Rng;
use jiff::SignedDuration;

use super::fixture::{Facts, pod, release, time};
use super::{Outcome, Step};
use crate::cluster::{PodFacts, Revision, Stall, Version};
use crate::keys::daemon_set::MAX_UNAVAILABLE;
use crate::upgrade::ledger::Ledger;
use crate::upgrade::state::State;

const SCHEDULES: u64 = 2000;

struct World {
    rng: Rng,
    /// The truth, but for `now`, which a controller always knows.
    facts: Facts,
    ledger_version: u64,
    last_version: u64,
    /// The truth after each earlier step, from which the controllers' caches are drawn.
    history: Vec<Arc<Facts>>,
    /// Nodes whose pod a controller deleted, and that have not had a sound one for `minReadySeconds` since.
    hurt: Vec<bool>,
    most_hurt: usize,
}

#[derive(Default)]
struct Controller {
    seen: usize,
    ledger: Option<(Ledger, u64)>,
    stage: Stage,
}

#[derive(Default)]
enum Stage {
    #[default]
    Plan,
    Claim(Revision, Vec<(usize, PodFacts, bool)>),
    Delete(Vec<(usize, PodFacts, bool)>),
}

impl World {
    /// Writes the node's pod, unless it is no longer at the version `expected`.
    fn write(&mut self, node: usize, expected: Version, change: impl FnOnce(&mut PodFacts)) -> Option<PodFacts> {
        let pod = Arc::make_mut(self.facts.sites[node].pod.as_mut().filter(|pod| pod.version == expected)?);
        self.last_version += 1;
        pod.version = Version(self.last_version);
        change(pod);
        Some(pod.clone())
    }

    fn write_ledger(&mut self, controller: &mut Controller, change: impl FnOnce(&mut Ledger)) -> bool {
        let Some((mut ledger, version)) = controller.ledger.take() else { return false };
        let before = ledger.clone();
        change(&mut ledger);
        if ledger == before {
            controller.ledger = Some((ledger, version));
        } else if version == self.ledger_version {
            (self.facts.ledger, self.ledger_version) = (ledger.clone(), version + 1);
            controller.ledger = Some((ledger, version + 1));
        }
        controller.ledger.is_some()
    }

    /// What the kubelet and Kubernetes' controller do on one node.
    fn run_node(&mut self, node: usize) {
        let (now, site) = (self.facts.now, &mut self.facts.sites[node]);
        if !site.node_mut().ready {
            return;
        }
        match site.pod.clone() {
            None => {
                self.last_version += 1;
                let (uid, version) = (self.last_version.to_string().as_str().into(), Version(self.last_version));
                let new = pod(site.name.as_str(), self.facts.release.revision.as_str());
                site.pod = Some(Arc::new(PodFacts { uid, version, ready: false, created: now, since: now, ..new }));
            }
            Some(pod) if pod.terminating => site.pod = None,
            Some(pod) if pod.ready || pod.has_restarted() => {}
            Some(pod) if pod.revision.as_str().starts_with("crashes") => {
                let stall = Some(Stall { reason: "CrashLoopBackOff".into(), message: String::new() });
                self.write(node, pod.version, |pod| (pod.containers[0].restarts, pod.containers[0].stall) = (1, stall));
            }
            Some(pod) => {
                self.write(node, pod.version, |pod| (pod.ready, pod.unheard, pod.since) = (true, false, now));
                if pod.revision.as_str().starts_with("cuts") && !pod.unheard {
                    self.facts.sites[node].set_online(false, now);
                }
            }
        }
    }

    fn step_controller(&mut self, controller: &mut Controller) {
        match std::mem::take(&mut controller.stage) {
            Stage::Plan => self.plan(controller),
            Stage::Claim(revision, batch) => {
                let now = self.facts.now;
                let claim = |ledger: &mut Ledger| {
                    batch.iter().for_each(|(_, pod, free)| ledger.claim(pod, &revision, *free, now))
                };
                if self.write_ledger(controller, claim) && revision == self.facts.release.revision {
                    controller.stage = Stage::Delete(batch);
                }
            }
            Stage::Delete(batch) => {
                for (node, pod, _) in batch {
                    self.hurt[node] |= self.write(node, pod.version, |pod| pod.terminating = true).is_some();
                }
            }
        }
    }

    fn plan(&mut self, controller: &mut Controller) {
        let (ledger, _) = controller.ledger.get_or_insert_with(|| (self.facts.ledger.clone(), self.ledger_version));
        let mut view =
            Facts { now: self.facts.now, ledger: ledger.clone(), ..(*self.history[controller.seen]).clone() };
        // As in `rollout::settle`: the cache alone can show that a pod was never deleted, but a proof is read live.
        for (cached, live) in view.sites.iter().zip(&self.facts.sites) {
            let Some(turn) = view.ledger.turns.get(&live.name) else { continue };
            let heard = live.node.as_ref().map(|node| if node.ready { view.now } else { node.since });
            let ends = |pod: &Option<Arc<PodFacts>>, heard| {
                pod.as_ref().is_some_and(|pod| turn.is_over(pod, heard, view.min_ready))
            };
            if ends(&cached.pod, None) || (ends(&cached.pod, heard) && ends(&live.pod, heard)) {
                view.ledger.turns.remove(&live.name);
            }
        }
        if !self.write_ledger(controller, |ledger| ledger.clone_from(&view.ledger))
            || view.release.revision != self.facts.release.revision
        {
            return;
        }
        let mut batch = Vec::new();
        for next in view.plan().moves {
            let Step::Replace { free, .. } = next.step else { continue };
            let node = view.sites.iter().position(|site| site.name == next.site.name).unwrap();
            let marked = match next.state == State::of(next.pod) {
                true => Some(next.pod.clone()),
                false => self.write(node, next.pod.version, |pod| pod.marks = next.state.marks()),
            };
            batch.extend(marked.filter(|_| self.facts.sites[node].node_mut().ready).map(|pod| (node, pod, free)));
        }
        controller.stage = Stage::Claim(view.release.revision.clone(), batch);
    }

    fn end_step(&mut self) {
        for (site, hurt) in self.facts.sites.iter().zip(&mut self.hurt) {
            let online = site.node.as_ref().is_some_and(|node| node.ready);
            let lasted = |pod: &PodFacts| self.facts.now.duration_since(pod.since) > self.facts.min_ready;
            *hurt &= !(online && site.pod.as_ref().is_some_and(|pod| pod.ready && !pod.terminating && lasted(pod)));
        }
        self.most_hurt = self.most_hurt.max(self.hurt.iter().filter(|hurt| **hurt).count());
        self.history.push(Arc::new(self.facts.clone()));
    }

    fn disturb(&mut self, step: usize, controllers: &mut [Controller; 2]) {
        let (node, controller) = (self.rng.usize(..self.hurt.len()), &mut controllers[self.rng.usize(..2)]);
        match self.rng.u32(..100) {
            0..3 => {
                let kind = ["good", "good", "crashes", "cuts"][self.rng.usize(..4)];
                self.facts.release = release(&format!("{kind}-{step}"), "box");
            }
            3 => self.facts.release = release("v1", "box"),
            4..7 => {
                let site = &mut self.facts.sites[node];
                let is_cut = site.pod.as_ref().is_some_and(|pod| pod.revision.as_str().starts_with("cuts"));
                let online = site.node_mut().ready;
                if online || !is_cut {
                    site.set_online(!online, self.facts.now);
                }
            }
            7..9 => *controller = Controller { seen: self.rng.usize(..self.history.len()), ..Default::default() },
            9..20 => controller.seen = self.rng.usize(controller.seen..self.history.len()),
            20..30 => controller.seen = self.history.len() - 1,
            30..40 => self.facts.now += SignedDuration::from_secs(self.rng.i64(1..20)),
            40..70 => self.run_node(node),
            _ => self.step_controller(controller),
        }
    }
}

/// Whether the whole budget was in use at some time.
fn run(seed: u64) -> bool {
    let mut rng = Rng::with_seed(seed);
    let (nodes, budget) = (rng.usize(2..8), rng.usize(1..4));
    let mut facts = Facts::new(nodes, &[(MAX_UNAVAILABLE, &budget.to_string())]);
    facts.min_ready = SignedDuration::from_secs(rng.i64(0..3) * 10);
    let history = vec![Arc::new(facts.clone())];
    let mut world =
        World { rng, facts, ledger_version: 0, last_version: 0, history, hurt: vec![false; nodes], most_hurt: 0 };
    let mut controllers = [Controller::default(), Controller::default()];
    for step in 0..250 {
        world.disturb(step, &mut controllers);
        world.end_step();
        assert!(world.most_hurt <= budget, "seed {seed}, step {step}: {:?} exceeds the budget of {budget}", world.hurt);
    }

    // With a sound release, every node back and one leader, it must finish.
    world.facts.release = release("last", "box");
    let mut leader = Controller::default();
    for round in 0.. {
        assert!(round < 200, "seed {seed} does not finish: {}", world.facts.plan().progress.message);
        world.facts.now = world.facts.now.max(time(0)) + SignedDuration::from_secs(20);
        for node in 0..nodes {
            if !world.facts.sites[node].node_mut().ready {
                world.facts.sites[node].set_online(true, world.facts.now);
            }
            world.run_node(node);
        }
        world.end_step();
        leader.seen = world.history.len() - 1;
        (0..3).for_each(|_| world.step_controller(&mut leader));
        assert!(world.most_hurt <= budget, "seed {seed}: the budget of {budget} was exceeded in the end");
        let is_last = |site: &super::Site| site.pod.as_ref().is_some_and(|pod| pod.revision.as_str() == "last");
        if world.facts.sites.iter().all(is_last) && world.facts.plan().progress.outcome == Outcome::Complete {
            break;
        }
    }
    world.most_hurt == budget.min(nodes)
}

#[test]
fn budget_holds_under_stale_caches_quick_releases_and_two_leaders() {
    let at_the_limit = (0..SCHEDULES).filter(|seed| run(*seed)).count() as u64;
    assert!(at_the_limit > SCHEDULES * 9 / 10, "only {at_the_limit} schedules used their whole budget");
}
