//! Runs the real planner and the real protocol against a simulated cluster, under seeded random schedules.
//!
//! Two controllers both believe that they are the leader, and each plans from its own stale caches. A controller is a
//! future that pauses before and after each API call, so the schedule can put anything between two calls: a call of
//! the other controller, a new revision, a suspension, a node that goes offline, or a restart. Calls also fail, both
//! before and after they have taken effect.
//!
//! Every schedule must keep these promises:
//!
//! - The nodes that an upgrade has left without a working pod never exceed the budget.
//! - A pod is deleted only with an unexpired approval, and only while its upgrade is recorded in the rollout state.
//! - A pod shows the phase `Replacing` when it is deleted.
//! - No pod is deleted on a suspended node.
//! - No pod is deleted if its revision was superseded, or its Node stopped being Ready, before the upgrade was
//!   recorded.
//! - A pinned node changes its revision only as a controller has planned, even if its pod is evicted.
//! - No node goes back and forth between revisions unasked.
//! - Once the faults stop, a failed revision is taken back if the policy says so, and a healthy one is rolled out.
//!
//! A third of the schedules have no pins, a third have pins, and a third also roll back automatically.
//!
//! `world` is the cluster, `revision_changes` its pins and rollbacks, and `controller` connects the protocol to it.
//! A failure names its seed, and a seed always gives the same schedule.
//!
//! Image pulls, waves, deleted Nodes and changes to the nodes that the DaemonSet selects are not simulated.

mod controller;
mod revision_changes;
mod world;

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use jiff::SignedDuration;

use self::controller::Controller;
use self::world::{Behavior, World};
use crate::upgrade_api::Verb;

const SCHEDULES: u64 = 2000;
const STEPS_WITH_FAULTS: usize = 250;
/// A rollout that has not finished after this many rounds without faults is stuck.
const MAX_RECOVERY_ROUNDS: usize = 200;

struct Simulation {
    rng: Rng,
    world: Rc<RefCell<World>>,
    controllers: [Controller; 2],
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let world = Rc::new(RefCell::new(World::new(seed)));
        let rng = world.borrow_mut().rng.fork();
        let controllers = [Controller::start(&world, 0), Controller::start(&world, 0)];
        Self { rng, world, controllers }
    }

    /// Lets one random thing happen.
    fn step(&mut self) {
        let controller = &mut self.controllers[self.rng.usize(..2)];
        let latest = self.world.borrow().latest_moment();
        match self.rng.u32(..100) {
            0..2 => *controller = Controller::start(&self.world, self.rng.usize(..=latest)),
            2..12 => controller.advance_one_cache(&mut self.rng, latest),
            12..24 => controller.sync_caches(latest),
            24..56 => controller.run(self.rng.usize(1..8)),
            _ => self.change_cluster(),
        }
        self.world.borrow_mut().end_step();
    }

    fn change_cluster(&mut self) {
        let mut world = self.world.borrow_mut();
        let node = self.rng.usize(..world.node_count());
        match self.rng.u32(..100) {
            0..6 => world.publish_revision(self.rng.choice(Behavior::MIX).unwrap()),
            6..8 => world.roll_back(),
            8..13 => world.toggle_network(node),
            13..17 => world.toggle_suspension(node),
            17..33 => world.advance_clock(SignedDuration::from_secs(self.rng.i64(1..20))),
            33..36 => world.evict(node),
            36..39 => world.request(node, Verb::Rollback),
            39..40 if world.live.policy.is_pinned => world.request(node, Verb::Upgrade),
            _ => world.run_node(node),
        }
    }

    /// With every node online, no faults and one leader, a failed revision must be taken back, and the rollout of a
    /// healthy one must finish.
    fn recover(&mut self) {
        self.world.borrow_mut().stop_faults();
        let mut leader = Controller::start(&self.world, 0);
        self.run_until(&mut leader, |world| !world.has_pod_to_take_back());

        self.world.borrow_mut().publish_revision(Behavior::Healthy);
        self.run_until(&mut leader, World::rollout_is_complete);
    }

    fn run_until(&mut self, leader: &mut Controller, is_done: fn(&World) -> bool) {
        for _ in 0..MAX_RECOVERY_ROUNDS {
            let mut world = self.world.borrow_mut();
            world.advance_clock(SignedDuration::from_secs(20));
            for node in 0..world.node_count() {
                world.reconnect(node);
                world.run_node(node);
            }
            world.end_step();
            if is_done(&world) {
                return;
            }

            leader.sync_caches(world.latest_moment());
            drop(world);
            leader.run(1);
            self.world.borrow_mut().end_step();
        }
        self.world.borrow().fail_as_stuck();
    }
}

#[test]
fn protocol_is_safe_and_finishes_despite_two_leaders_stale_caches_and_failed_calls() {
    let (mut used_whole_budget, mut rollbacks, mut pods_that_came_back) = (0, 0, 0);
    for seed in 0..SCHEDULES {
        let mut simulation = Simulation::new(seed);
        for _ in 0..STEPS_WITH_FAULTS {
            simulation.step();
        }
        simulation.recover();
        let world = simulation.world.borrow();
        used_whole_budget += u64::from(world.has_used_whole_budget());
        rollbacks += world.revision_changes.rollbacks;
        pods_that_came_back += world.revision_changes.pods_that_came_back;
    }

    // A schedule that stays below the budget could not show that it is exceeded.
    assert!(used_whole_budget > SCHEDULES * 8 / 10, "only {used_whole_budget} schedules used their whole budget");
    assert!(rollbacks > 200, "only {rollbacks} rollbacks");
    assert!(pods_that_came_back > 500, "only {pods_that_came_back} deleted pods came back");
}
