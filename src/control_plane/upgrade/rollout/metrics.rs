//! The rollout controller's Prometheus metrics. Only the leader runs the controller, so only it reports them.

use std::sync::LazyLock;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;
use prometheus::{
    IntCounter, IntCounterVec, IntGaugeVec, register_int_counter, register_int_counter_vec, register_int_gauge_vec,
};

use crate::control_plane::upgrade::plan::{Direction, Outcome, Plan, count_nodes};
use crate::upgrade_api::Phase;

static REPLACEMENTS: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!("holdfast_upgrade_replacements_total", "Pods deleted for an upgrade.").expect("unique metric")
});

static ROLLBACKS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Pods deleted for a rollback, by cause: requested or automatic. They also count as replacements.";
    register_int_counter_vec!("holdfast_upgrade_rollbacks_total", help, &["cause"]).expect("unique metric")
});

static TRANSITIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Times that the controller moved a pod into a phase.";
    register_int_counter_vec!("holdfast_upgrade_transitions_total", help, &["phase"]).expect("unique metric")
});

static PODS_BY_PHASE: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Pods of a managed DaemonSet, by phase. Only the leader reports it.";
    register_int_gauge_vec!("holdfast_upgrade_pods", help, &["namespace", "daemonset", "phase"]).expect("unique metric")
});

static HALTED: LazyLock<IntGaugeVec> =
    LazyLock::new(|| daemon_set_gauge("holdfast_rollout_halted", "1 while the rollout is halted."));

static BLOCKED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    daemon_set_gauge("holdfast_rollout_blocked", "1 while all that is left of the rollout waits for an operator.")
});

static COMPLETE: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    daemon_set_gauge(
        "holdfast_rollout_complete",
        "1 when every node that is online, and is neither suspended nor rolled back, is up to date.",
    )
});

static BUDGET: LazyLock<IntGaugeVec> =
    LazyLock::new(|| daemon_set_gauge("holdfast_rollout_budget", "Nodes that may be in mid-upgrade at once."));

static BUDGET_USED: LazyLock<IntGaugeVec> =
    LazyLock::new(|| daemon_set_gauge("holdfast_rollout_budget_used", "Nodes that count against the budget."));

static REVISION_FAILED: LazyLock<IntGaugeVec> =
    LazyLock::new(|| daemon_set_gauge("holdfast_rollout_revision_failed", "1 while the newest revision has failed."));

static FAILING_NODES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    daemon_set_gauge(
        "holdfast_rollout_failing_nodes",
        "Nodes whose upgrade, or whose pod of the newest revision, fails.",
    )
});

static ROLLED_BACK_NODES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    daemon_set_gauge("holdfast_rollout_rolled_back_nodes", "Nodes that were rolled back from the newest revision.")
});

fn daemon_set_gauge(name: &str, help: &str) -> IntGaugeVec {
    register_int_gauge_vec!(name, help, &["namespace", "daemonset"]).expect("unique metric")
}

/// Counts a pod that was deleted for an upgrade or a rollback.
pub fn count_replacement(direction: Direction) {
    REPLACEMENTS.inc();
    match direction {
        Direction::Upgrade => {}
        Direction::RequestedRollback => ROLLBACKS.with_label_values(&["requested"]).inc(),
        Direction::AutomaticRollback => ROLLBACKS.with_label_values(&["automatic"]).inc(),
    }
}

/// Counts a pod that the controller moved into `phase`.
pub fn count_transition(phase: Phase) {
    TRANSITIONS.with_label_values(&[phase.to_string()]).inc();
}

/// One DaemonSet's gauges. Their series are removed when this is dropped.
pub struct RolloutGauges {
    namespace: String,
    name: String,
}

impl RolloutGauges {
    pub fn new(daemon_set: &DaemonSet) -> Self {
        // This exports the counters as zero before the first replacement.
        LazyLock::force(&REPLACEMENTS);
        for cause in ["requested", "automatic"] {
            ROLLBACKS.with_label_values(&[cause]);
        }
        Self { namespace: daemon_set.namespace().unwrap_or_default(), name: daemon_set.name_any() }
    }

    /// Sets the gauges from a plan. Terminating pods are not in a plan, and count as `Replacing`.
    pub fn set(&self, plan: &Plan) {
        for phase in Phase::ALL {
            let mut count =
                count_nodes(plan.actions.iter().filter(|action| action.state.phase == phase).map(|action| action.node));
            if phase == Phase::Replacing {
                count += plan.nodes.iter().flat_map(|node| &node.pod).filter(|pod| pod.terminating).count();
            }
            PODS_BY_PHASE.with_label_values(&[&self.namespace, &self.name, &phase.to_string()]).set(count as i64);
        }

        let labels = [&self.namespace, &self.name];
        let progress = &plan.progress;
        self.set_outcome(progress.outcome);
        BUDGET.with_label_values(&labels).set(progress.budget as i64);
        BUDGET_USED.with_label_values(&labels).set(progress.budget_used as i64);
        REVISION_FAILED.with_label_values(&labels).set(progress.has_failed.into());
        FAILING_NODES.with_label_values(&labels).set(progress.failing_nodes as i64);
        ROLLED_BACK_NODES.with_label_values(&labels).set(progress.rolled_back_nodes as i64);
    }

    pub fn set_outcome(&self, outcome: Outcome) {
        let labels = [&self.namespace, &self.name];
        HALTED.with_label_values(&labels).set((outcome == Outcome::Halted).into());
        BLOCKED.with_label_values(&labels).set((outcome == Outcome::Blocked).into());
        COMPLETE.with_label_values(&labels).set(outcome.is_rolled_out().into());
    }

    /// Removes the series. It is no error if they were never set.
    pub fn clear(&self) {
        for phase in Phase::ALL {
            let _ = PODS_BY_PHASE.remove_label_values(&[&self.namespace, &self.name, &phase.to_string()]);
        }
        for gauge in
            [&HALTED, &BLOCKED, &COMPLETE, &BUDGET, &BUDGET_USED, &REVISION_FAILED, &FAILING_NODES, &ROLLED_BACK_NODES]
        {
            let _ = gauge.remove_label_values(&[&self.namespace, &self.name]);
        }
    }
}

impl Drop for RolloutGauges {
    fn drop(&mut self) {
        self.clear();
    }
}
