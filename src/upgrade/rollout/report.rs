//! Tells the world how a rollout stands: a condition on the DaemonSet, Events and metrics.

use std::sync::LazyLock;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use kube::{Api, Client, Resource, ResourceExt};
use prometheus::{
    IntCounter, IntCounterVec, IntGaugeVec, register_int_counter, register_int_counter_vec, register_int_gauge_vec,
};
use serde_json::json;

use crate::cluster::events::{self, Severity};
use crate::cluster::own_patch;
use crate::keys::daemon_set::ROLLED_OUT;
use crate::upgrade::plan::{Outcome, Plan, Progress};
use crate::upgrade::state::{Phase, State};

/// A DaemonSet's `RolledOut` condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// The DaemonSet's generation that it speaks of.
    pub generation: i64,
    pub outcome: Outcome,
    pub message: String,
}

fn condition(daemon_set: &DaemonSet) -> Option<&DaemonSetCondition> {
    daemon_set.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == ROLLED_OUT)
}

pub fn read_report(daemon_set: &DaemonSet) -> Option<Report> {
    let condition = condition(daemon_set)?;
    // A DaemonSet's conditions have no field for the generation.
    let (generation, message) = condition.message.as_ref()?.strip_prefix("generation ")?.split_once(": ")?;
    let outcome = serde_json::from_value(condition.reason.clone().into()).ok()?;
    Some(Report { generation: generation.parse().ok()?, outcome, message: message.into() })
}

pub fn report_of(daemon_set: &DaemonSet, progress: &Progress) -> Report {
    let generation = daemon_set.metadata.generation.unwrap_or_default();
    Report { generation, outcome: progress.outcome, message: progress.message.clone() }
}

/// Sets or removes the condition, and returns the DaemonSet as that leaves it.
pub async fn publish(client: &Client, daemon_set: &DaemonSet, report: Option<&Report>) -> kube::Result<DaemonSet> {
    let earlier = read_report(daemon_set);
    let entry = report.map_or(json!({"type": ROLLED_OUT, "$patch": "delete"}), |report| {
        let unchanged = earlier.as_ref().is_some_and(|earlier| earlier.outcome == report.outcome);
        let since = condition(daemon_set).filter(|_| unchanged).and_then(|c| c.last_transition_time.clone());
        json!({
            "type": ROLLED_OUT,
            "status": if report.outcome.is_rolled_out() { "True" } else { "False" },
            "reason": report.outcome,
            "message": format!("generation {}: {}", report.generation, report.message),
            "lastTransitionTime": since.unwrap_or(Time(Timestamp::now())),
        })
    });
    let patch = json!({"metadata": {"uid": daemon_set.metadata.uid}, "status": {"conditions": [entry]}});
    let api = Api::<DaemonSet>::namespaced(client.clone(), &daemon_set.namespace().unwrap_or_default());
    let params = own_patch();
    let written = api.patch_status(&daemon_set.name_any(), &params, &Patch::Strategic(patch)).await?;

    if let Some((report, earlier)) = report.zip(earlier) {
        let event = match report.outcome {
            Outcome::Halted if (earlier.outcome, earlier.generation) != (report.outcome, report.generation) => {
                Some((Severity::Warning, "RolloutHalted"))
            }
            outcome if outcome.is_rolled_out() && !earlier.outcome.is_rolled_out() => {
                Some((Severity::Normal, "RolloutComplete"))
            }
            _ => None,
        };
        if let Some((severity, reason)) = event {
            events::record(client, daemon_set.object_ref(&()), severity, reason, &report.message).await;
        }
    }
    Ok(written)
}

/// The Warning that a pod's change of state deserves, if any.
pub fn warning(before: &State, after: &State) -> Option<(&'static str, String)> {
    let failure = |state: &State| Some(state.target.as_ref()?.failure.as_ref()?.message.clone());
    if let Some(request) = after.request.as_ref().filter(|_| after.newly_lapsed(before)) {
        let (by, revision) = (&request.by, &request.revision);
        return Some((
            "UpgradeLapsed",
            format!("the request by {by} lapsed: revision {revision} is no longer the newest"),
        ));
    }
    failure(after).filter(|_| failure(before).is_none()).map(|message| ("PullFailed", message))
}

pub static REPLACEMENTS: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!("holdfast_upgrade_replacements_total", "Pods deleted for an upgrade.").expect("unique metric")
});

pub static TRANSITIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Times that the controller moved a pod into a phase.";
    register_int_counter_vec!("holdfast_upgrade_transitions_total", help, &["phase"]).expect("unique metric")
});

static PHASES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Pods of a managed DaemonSet, by phase. Only the leader reports it.";
    register_int_gauge_vec!("holdfast_upgrade_pods", help, &["namespace", "daemonset", "phase"]).expect("unique metric")
});

static ROLLOUTS: LazyLock<[IntGaugeVec; 4]> = LazyLock::new(|| {
    [
        ("holdfast_rollout_halted", "1 while the rollout is halted."),
        ("holdfast_rollout_complete", "1 when every node that is online and not suspended is up to date."),
        ("holdfast_rollout_budget", "Nodes that may be in mid-upgrade at once."),
        ("holdfast_rollout_budget_used", "Nodes that count against the budget."),
    ]
    .map(|(name, help)| register_int_gauge_vec!(name, help, &["namespace", "daemonset"]).expect("unique metric"))
});

/// One DaemonSet's series, which go when this does.
pub struct Gauges {
    namespace: String,
    name: String,
}

impl Gauges {
    pub fn new(daemon_set: &DaemonSet) -> Self {
        LazyLock::force(&REPLACEMENTS);
        Self { namespace: daemon_set.namespace().unwrap_or_default(), name: daemon_set.name_any() }
    }

    pub fn set(&self, plan: &Plan, terminating: usize) {
        for phase in Phase::ALL {
            let count = plan.moves.iter().filter(|next| next.state.phase == phase).count();
            let count = count + if phase == Phase::Replacing { terminating } else { 0 };
            PHASES.with_label_values(&[&self.namespace, &self.name, &phase.to_string()]).set(count as i64);
        }
        let Progress { outcome, budget, budget_used, .. } = plan.progress;
        let values = [(outcome == Outcome::Halted).into(), outcome.is_rolled_out().into(), budget, budget_used];
        for (gauge, value) in ROLLOUTS.iter().zip(values) {
            gauge.with_label_values(&[&self.namespace, &self.name]).set(value as i64);
        }
    }

    pub fn clear(&self) {
        for phase in Phase::ALL {
            let _ = PHASES.remove_label_values(&[&self.namespace, &self.name, &phase.to_string()]);
        }
        for gauge in ROLLOUTS.iter() {
            let _ = gauge.remove_label_values(&[&self.namespace, &self.name]);
        }
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        self.clear();
    }
}
