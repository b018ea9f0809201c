//! Decides which nodes a reconcile looks at: all of them, or only those that its [`Groups`] ask for.
//!
//! The groups learn of every change from the informer cache and the session registry. But time alone can make a
//! member differ from the rest, as when its maintenance window closes. Its pod then shows an outdated message until the next
//! plan for all nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{broadcast, watch};
use tokio::time::Instant;

use super::Context;
use super::worker::WAITING_POLL_INTERVAL;
use crate::control_plane::upgrade::plan::{Groups, Plan};
use crate::k8s::NodeName;
use crate::tunnel::registry::Presence;
use crate::upgrade_api::policy::Policy;

/// A plan for all nodes is repeated after this many times its duration, but no sooner than a waiting rollout is polled.
const INTERVAL_TO_PLANNING_RATIO: u32 = 1000;
const MAX_FULL_PLAN_INTERVAL: Duration = Duration::from_secs(30);

/// Each node with the number of nodes that it stands for, or `None` for all nodes.
pub type Scope = Option<BTreeMap<NodeName, usize>>;

pub struct ScopeTracker {
    groups: Groups,
    /// What the groups were formed with.
    policy: Option<Policy>,
    /// `None` if the next plan must be for all nodes.
    full_plan_due: Option<Instant>,
    changed_nodes: broadcast::Receiver<Option<NodeName>>,
    agents_changed: watch::Receiver<()>,
}

impl ScopeTracker {
    pub fn new(context: &Context) -> Self {
        Self {
            groups: Groups::default(),
            policy: None,
            full_plan_due: None,
            changed_nodes: context.cache.node_changed.subscribe_all(),
            agents_changed: context.registry.changed.subscribe(),
        }
    }

    /// Has the next reconcile look at all nodes.
    pub fn reset(&mut self) {
        self.groups = Groups::default();
        self.full_plan_due = None;
    }

    pub fn next_scope(&mut self, context: &Context, policy: &Policy) -> Scope {
        let knows_all_changes = self.separate_changed_nodes();
        let is_current = self.policy.as_ref() == Some(policy) && self.full_plan_due > Some(Instant::now());
        if !knows_all_changes || !is_current {
            self.reset();
            self.policy = Some(policy.clone());
            return None;
        }

        if self.agents_changed.borrow_and_update().has_changed() {
            self.groups.check_agents(|node| context.registry.presence(node) == Presence::Connected);
        }
        // The cache does not count a pull pod as a change of its node.
        for (pod, _) in context.cache.pull_pods().iter().filter_map(|pull_pod| pull_pod.pulls_for.as_ref()) {
            if let Some(pod) = context.cache.pod(pod) {
                self.groups.separate(&pod.node);
            }
        }
        Some(self.groups.nodes_to_plan())
    }

    /// Returns false if any node may have changed.
    fn separate_changed_nodes(&mut self) -> bool {
        let mut knows_all = true;
        loop {
            match self.changed_nodes.try_recv() {
                Ok(Some(node)) => self.groups.separate(&node),
                Ok(None) | Err(TryRecvError::Lagged(_)) => knows_all = false,
                Err(TryRecvError::Empty | TryRecvError::Closed) => return knows_all,
            }
        }
    }

    /// Takes the plan for the last scope. Returns false if it must be dropped, because it needs more nodes.
    pub fn accept(&mut self, plan: &Plan, planning_time: Duration) -> bool {
        let interval = (planning_time * INTERVAL_TO_PLANNING_RATIO).min(MAX_FULL_PLAN_INTERVAL);
        self.full_plan_due.get_or_insert(Instant::now() + interval.max(WAITING_POLL_INTERVAL.get()));
        self.groups.update(plan)
    }
}
