//! A simulated controller: the real protocol, with stale caches and an unreliable connection to the [`World`].

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use jiff::Timestamp;
use kube::api::{ObjectMeta, Preconditions};
use kube::core::Status;
use tokio::time::Instant;

use super::world::World;
use crate::control_plane::upgrade::plan::fixture::{self, Scenario};
use crate::control_plane::upgrade::plan::{Call, Denial, Direction, NodeSnapshot, Step};
use crate::control_plane::upgrade::protocol::{
    Cluster, Pinning, complete_upgrades, replace_pods, save_rollout_state, update_pins,
};
use crate::control_plane::upgrade::recovery::Rollout;
use crate::control_plane::upgrade::rollout_state::{RolloutState, StoredRolloutState};
use crate::k8s::{NodeInfo, NodeName, PodInfo, ResourceVersion, Uid};
use crate::upgrade_api::state::PodUpgradeState;
use crate::upgrade_api::{Suspension, TargetRevision};

/// How long an agent's approval is valid.
const APPROVAL_LIFETIME: Duration = Duration::from_secs(8);
/// The chance that a request is lost, and also the chance that its response is.
const LOSS_PERCENT: u8 = 2;
/// The chance that a request or a response waits for the next step, and then for each further step.
const DELAY_PERCENT: u8 = 45;
const DENIAL_PERCENT: u8 = 5;

/// For each informer cache, the index of the moment in the world's history that it shows. They lag independently.
#[derive(Clone, Copy)]
struct Caches {
    daemon_set: usize,
    nodes: usize,
    pods: usize,
}

impl Caches {
    fn at(moment: usize) -> Self {
        Self { daemon_set: moment, nodes: moment, pods: moment }
    }
}

/// A running controller. Dropping it kills it, wherever in the protocol it is.
pub struct Controller {
    caches: Rc<Cell<Caches>>,
    task: Pin<Box<dyn Future<Output = ()>>>,
}

impl Controller {
    /// Starts a controller whose caches show the given moment.
    pub fn start(world: &Rc<RefCell<World>>, moment: usize) -> Self {
        let caches = Rc::new(Cell::new(Caches::at(moment)));
        let cluster = SimulatedCluster {
            world: world.clone(),
            caches: caches.clone(),
            epoch: Instant::now(),
            planned_generation: None,
            last_recording: Cell::new(None),
            approvals: RefCell::default(),
        };
        Self { caches, task: Box::pin(cluster.reconcile_forever()) }
    }

    /// Lets the controller run until it has paused this many times.
    pub fn run(&mut self, pauses: usize) {
        for _ in 0..pauses {
            let poll = self.task.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            assert!(poll.is_pending());
        }
    }

    pub fn sync_caches(&self, latest: usize) {
        self.caches.set(Caches::at(latest));
    }

    pub fn advance_one_cache(&self, rng: &mut Rng, latest: usize) {
        let mut caches = self.caches.get();
        let cache = rng.choice([&mut caches.daemon_set, &mut caches.nodes, &mut caches.pods]).unwrap();
        *cache = rng.usize(*cache..=latest);
        self.caches.set(caches);
    }
}

struct SimulatedCluster {
    world: Rc<RefCell<World>>,
    caches: Rc<Cell<Caches>>,
    /// What the monotonic clock shows at the start of the simulated time.
    epoch: Instant,
    /// The DaemonSet's generation that the current plan was made for.
    planned_generation: Option<i64>,
    /// The moment at which this reconcile last wrote the rollout state.
    last_recording: Cell<Option<usize>>,
    /// When the latest approval for each pod expires.
    approvals: RefCell<HashMap<Uid, Instant>>,
}

impl SimulatedCluster {
    /// Like the real worker, it keeps the rollout state between reconciles, and reads it again after any error.
    async fn reconcile_forever(mut self) {
        loop {
            if let Ok(mut stored) = self.read_rollout_state().await {
                while self.reconcile(&mut stored).await.is_ok() {
                    pause().await;
                }
            }
            pause().await;
        }
    }

    /// The real worker's reconcile, without pulls, waves and reporting.
    async fn reconcile(&mut self, stored: &mut StoredRolloutState) -> kube::Result<()> {
        let mut view = self.read_caches();
        self.planned_generation = view.revisions.generation;
        self.last_recording.set(None);

        let rollout = Rollout { nodes: &view.nodes, newest: view.newest(), min_ready: view.min_ready, now: self.now() };
        complete_upgrades(self, &rollout, stored).await?;
        let pinning = Pinning { nodes: &view.nodes, revisions: &view.revisions, is_known_node: &|_| true };
        if !update_pins(self, view.policy.is_pinned.then_some(pinning), stored).await? {
            return Ok(());
        }

        view.rollout_state = stored.state.clone();
        view.now = self.now();
        let plan = view.plan();
        if !self.daemon_set_is_unchanged().await? {
            return Ok(());
        }

        let with_history = RolloutState { history: plan.history.clone(), ..stored.state.clone() };
        save_rollout_state(self, stored, with_history).await?;

        let other_actions = plan.actions.iter().filter(|action| !matches!(action.step, Step::Replace { .. }));
        join_all(other_actions.map(|action| self.write_pod_state(action.pod, &action.state))).await;
        replace_pods(self, &plan.actions, &view.revisions.newest, stored).await
    }

    fn read_caches(&self) -> Scenario {
        let world = self.world.borrow();
        let caches = self.caches.get();
        let cached_nodes = &world.history[caches.nodes].nodes;
        let cached_pods = world.history[caches.pods].nodes.iter().map(|snapshot| snapshot.pod.clone());

        let nodes = cached_nodes.iter().zip(cached_pods).map(|(snapshot, pod)| {
            let suspension =
                snapshot.node.as_ref().zip(pod.as_ref()).and_then(|(node, pod)| Suspension::find(node, pod));
            NodeSnapshot { pod, suspension, ..snapshot.clone() }
        });
        let revisions = world.history[caches.daemon_set].revisions.clone();
        Scenario { revisions, nodes: nodes.collect(), ..world.live.clone() }
    }

    async fn read_rollout_state(&self) -> kube::Result<StoredRolloutState> {
        self.call(|world| {
            Ok(StoredRolloutState {
                state: world.live.rollout_state.clone(),
                metadata: rollout_state_metadata(world),
                damage: None,
            })
        })
        .await
    }

    /// Makes an API call, which takes effect atomically. If its response is lost, it fails but has taken effect.
    async fn call<T>(&self, effect: impl FnOnce(&mut World) -> kube::Result<T>) -> kube::Result<T> {
        self.cross_network().await?;
        let response = effect(&mut self.world.borrow_mut());
        self.cross_network().await?;
        response
    }

    async fn cross_network(&self) -> kube::Result<()> {
        while self.fault(DELAY_PERCENT) {
            pause().await;
        }
        if self.fault(LOSS_PERCENT) { Err(api_error(504)) } else { Ok(()) }
    }

    /// Checks what the controller could have known when it sends a delete call. A change after the upgrade was
    /// recorded is not held against it, because that can come after its last read.
    fn assert_may_send_delete(&self, pod: &PodInfo) {
        let world = self.world.borrow();
        let (seed, node) = (world.seed, &pod.node);

        let is_approved = self.approvals.borrow().get(&pod.uid).is_some_and(|expires| self.monotonic_now() < *expires);
        assert!(is_approved, "seed {seed}: the pod on {node} is deleted without a valid approval");

        let Some(recorded_at) = self.last_recording.get() else { return };
        let was_superseded = world.history[recorded_at].revisions.generation != self.planned_generation;
        assert!(!was_superseded, "seed {seed}: the pod on {node} is deleted for a superseded revision");

        let was_not_ready = world.is_not_ready_since(world.index_of(node), recorded_at);
        assert!(!was_not_ready, "seed {seed}: the pod on {node} is deleted although its Node is not Ready");
    }

    fn fault(&self, percent: u8) -> bool {
        let mut world = self.world.borrow_mut();
        world.has_faults && world.rng.u8(..100) < percent
    }
}

impl Cluster for SimulatedCluster {
    fn now(&self) -> Timestamp {
        self.world.borrow().live.now
    }

    fn monotonic_now(&self) -> Instant {
        self.epoch + self.now().duration_since(fixture::time(0)).unsigned_abs()
    }

    async fn request_approval(&self, pod: &PodInfo, ask_agent: bool) -> Result<Instant, Denial> {
        let expires = self.monotonic_now() + APPROVAL_LIFETIME;
        let is_reachable = self.call(|world| Ok(world.is_reachable(world.index_of(&pod.node)))).await;
        if !matches!(is_reachable, Ok(true)) || self.fault(DENIAL_PERCENT) {
            return Err(Denial { reason: "denied".into(), by_agent: ask_agent });
        }

        self.approvals.borrow_mut().insert(pod.uid.clone(), expires);
        Ok(expires)
    }

    /// The next reconcile simply asks again.
    fn note_denial(&mut self, _: &PodInfo, _: Denial) {}

    /// The next reconcile simply makes the call again.
    fn note_result(&self, _: &PodInfo, _: Call, _: Option<&kube::Error>) {}

    async fn can_recreate(&self, _: &PodInfo, _: &TargetRevision) -> bool {
        self.call(|_| Ok(())).await.is_ok()
    }

    async fn daemon_set_is_unchanged(&mut self) -> kube::Result<bool> {
        self.call(|world| Ok(world.live.revisions.generation == self.planned_generation)).await
    }

    async fn daemon_set_selects(&self, _: &NodeName) -> kube::Result<bool> {
        self.call(|_| Ok(true)).await
    }

    async fn has_pod_on(&self, node: &NodeName) -> kube::Result<bool> {
        self.call(|world| Ok(world.pod(world.index_of(node)).is_some())).await
    }

    async fn node_exists(&self, _: &NodeName) -> kube::Result<bool> {
        self.call(|_| Ok(true)).await
    }

    async fn get_node(&self, node: &NodeName) -> kube::Result<NodeInfo> {
        self.call(|world| Ok(world.live.nodes[world.index_of(node)].node.as_deref().unwrap().clone())).await
    }

    async fn last_heartbeat(&self, node: &NodeName) -> kube::Result<Option<Timestamp>> {
        self.call(|world| Ok(Some(world.last_heartbeat(world.index_of(node))))).await
    }

    fn new_connection(&self, pod: &PodInfo) -> Option<Timestamp> {
        let world = self.world.borrow();
        world.is_reachable(world.index_of(&pod.node)).then_some(world.live.now)
    }

    async fn get_pod(&self, pod: &PodInfo) -> kube::Result<Option<PodInfo>> {
        self.call(|world| Ok(find_pod(world, pod).ok().map(Arc::unwrap_or_clone))).await
    }

    async fn write_pod_state(&self, pod: &PodInfo, state: &PodUpgradeState) -> kube::Result<Arc<PodInfo>> {
        if PodUpgradeState::from_pod(pod) == *state {
            return Ok(Arc::new(pod.clone()));
        }
        self.call(|world| {
            if find_pod(world, pod)?.version != pod.version {
                return Err(api_error(409));
            }
            world.update_pod(world.index_of(&pod.node), |pod| pod.upgrade_state = state.to_stored());
            find_pod(world, pod)
        })
        .await
    }

    async fn delete_pod(&self, pod: &PodInfo, preconditions: Preconditions) -> kube::Result<()> {
        self.assert_may_send_delete(pod);
        self.call(|world| {
            let live = find_pod(world, pod)?;
            let uid_matches = preconditions.uid.is_none_or(|uid| uid == live.uid.as_str());
            let version_matches = preconditions.resource_version.is_none_or(|text| text == live.version.to_string());
            if !uid_matches || !version_matches {
                return Err(api_error(409));
            }
            world.delete_pod(world.index_of(&pod.node));
            Ok(())
        })
        .await
    }

    async fn swap_rollout_state(&self, previous: &StoredRolloutState, next: &RolloutState) -> kube::Result<ObjectMeta> {
        self.call(|world| {
            if ResourceVersion::of(&previous.metadata) != ResourceVersion(world.rollout_state_version) {
                return Err(api_error(409));
            }
            world.live.rollout_state = next.clone();
            world.rollout_state_version += 1;
            self.last_recording.set(Some(world.latest_moment()));
            Ok(rollout_state_metadata(world))
        })
        .await
    }

    fn note_replacement(&self, _: Direction) {}

    async fn record_event(&self, _: &str, _: &str) {}
}

/// The latest version of the pod that has the name of `pod`, or "not found".
fn find_pod(world: &World, pod: &PodInfo) -> kube::Result<Arc<PodInfo>> {
    let live = world.pod(world.index_of(&pod.node));
    live.filter(|live| live.name == pod.name).ok_or_else(|| api_error(404))
}

fn rollout_state_metadata(world: &World) -> ObjectMeta {
    ObjectMeta { resource_version: Some(world.rollout_state_version.to_string()), ..Default::default() }
}

fn api_error(code: u16) -> kube::Error {
    kube::Error::Api(Status { code, ..Default::default() }.into())
}

/// Returns control to the schedule once.
async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_paused, true) {
            return Poll::Ready(());
        }
        // `buffer_unordered` polls a future again only after it has been woken.
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
