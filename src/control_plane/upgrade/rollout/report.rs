//! Reports a rollout's progress to users: as the DaemonSet's `RolledOut` condition, and as Events.
//!
//! A DaemonSet's conditions have no `observedGeneration`, so the message starts with `generation N: `. The CLI and
//! Argo CD health checks parse that prefix, so its format is fixed. The rest is written by `plan::progress`, and the
//! methods of [`Report`] read back the few parts of it that other code needs.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

use super::setbacks::Failure;
use crate::control_plane::upgrade::plan::{HAS_FAILED, Outcome, Progress, UNUSABLE, UNVERIFIED};
use crate::k8s::events::{self, Severity};
use crate::k8s::{PodInfo, Revision, patch_params};
use crate::keys::daemon_set::ROLLED_OUT;
use crate::upgrade_api::Obstacle;
use crate::upgrade_api::state::PodUpgradeState;

/// How the message starts while the DaemonSet cannot be reconciled.
const STALLED: &str = "the rollout cannot continue: ";

/// The content of a DaemonSet's `RolledOut` condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// The DaemonSet's generation that it describes.
    pub generation: i64,
    pub outcome: Outcome,
    /// The condition's message, without the prefix that gives the generation.
    pub message: String,
}

impl Report {
    pub(super) fn new(daemon_set: &DaemonSet, progress: &Progress) -> Self {
        let generation = daemon_set.metadata.generation.unwrap_or_default();
        Self { generation, outcome: progress.outcome, message: progress.message.clone() }
    }

    /// The report for a rollout that cannot be reconciled at all.
    pub(super) fn stalled(daemon_set: &DaemonSet, failure: &Failure) -> Self {
        let generation = daemon_set.metadata.generation.unwrap_or_default();
        let outcome = if failure.is_permanent { Outcome::Blocked } else { Outcome::Progressing };
        Self { generation, outcome, message: format!("{STALLED}{}", failure.cause.replace(';', ",")) }
    }

    pub fn is_stalled(&self) -> bool {
        self.message.starts_with(STALLED)
    }

    /// The first clause of the message, such as `1 of 3 nodes run revision 5d8f, 1 offline`.
    pub fn summary(&self) -> &str {
        self.message.split(';').next().unwrap_or_default()
    }

    /// The clauses that say why the rollout as a whole has stopped or waits.
    pub fn explanation(&self) -> impl Iterator<Item = &str> {
        self.message.split("; ").skip(usize::from(!self.is_stalled())).filter(|clause| !clause.starts_with("pod "))
    }

    /// The DaemonSet's newest revision.
    pub fn revision(&self) -> Option<Revision> {
        let (_, rest) = self.summary().split_once(" nodes run revision ")?;
        rest.split(',').next().map(Revision::from)
    }

    pub fn has_upgrades_in_flight(&self) -> bool {
        self.summary().contains(UNVERIFIED)
    }

    /// Whether the newest revision has failed.
    pub fn revision_has_failed(&self) -> bool {
        self.revision()
            .is_some_and(|revision| self.message.contains(&format!("; halted: revision {revision}{HAS_FAILED}")))
    }

    /// The clauses about pinned revisions of which no new pod could start.
    pub fn unusable_revisions(&self) -> impl Iterator<Item = &str> {
        self.message.split("; ").filter(|clause| clause.starts_with(UNUSABLE))
    }

    /// The name of each pod that the message names as held back, with the cause.
    pub fn held_pods(&self) -> impl Iterator<Item = (&str, &str)> {
        self.message.split("; ").filter_map(|clause| {
            let (pod, rest) = clause.strip_prefix("pod ")?.split_once(" on node ")?;
            Some((pod, rest.split_once(": ")?.1))
        })
    }
}

/// Parses the DaemonSet's `RolledOut` condition. Returns `None` if it has none that Holdfast wrote.
pub fn read_report(daemon_set: &DaemonSet) -> Option<Report> {
    let condition = find_condition(daemon_set)?;
    let (generation, message) = condition.message.as_ref()?.strip_prefix("generation ")?.split_once(": ")?;
    let outcome = serde_json::from_value(condition.reason.clone().into()).ok()?;
    Some(Report { generation: generation.parse().ok()?, outcome, message: message.into() })
}

fn find_condition(daemon_set: &DaemonSet) -> Option<&DaemonSetCondition> {
    let conditions = daemon_set.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == ROLLED_OUT)
}

/// Sets the condition, or removes it if `report` is `None`, and returns the resulting DaemonSet.
///
/// It also records an Event if the rollout has just halted, become blocked or completed.
pub async fn publish_report(
    client: &Client,
    daemon_set: &DaemonSet,
    report: Option<&Report>,
) -> kube::Result<DaemonSet> {
    let previous = read_report(daemon_set);
    let condition = match report {
        Some(report) => render_condition(daemon_set, previous.as_ref(), report),
        None => json!({"type": ROLLED_OUT, "$patch": "delete"}),
    };

    let written = patch_condition(client, daemon_set, condition).await?;

    if let Some((previous, report)) = previous.zip(report)
        && let Some((severity, reason)) = transition_event(&previous, report)
    {
        events::record(client, daemon_set.object_ref(&()), severity, reason, &report.message).await;
    }
    Ok(written)
}

/// Changes the DaemonSet in a way that means nothing, which makes Kubernetes' controller look at it again.
pub async fn touch_condition(client: &Client, daemon_set: &DaemonSet) -> kube::Result<DaemonSet> {
    patch_condition(client, daemon_set, json!({"type": ROLLED_OUT, "lastTransitionTime": Time(Timestamp::now())})).await
}

async fn patch_condition(client: &Client, daemon_set: &DaemonSet, condition: Value) -> kube::Result<DaemonSet> {
    let patch = json!({"metadata": {"uid": daemon_set.metadata.uid}, "status": {"conditions": [condition]}});
    let api = Api::<DaemonSet>::namespaced(client.clone(), &daemon_set.namespace().unwrap_or_default());
    api.patch_status(&daemon_set.name_any(), &patch_params(), &Patch::Strategic(patch)).await
}

fn render_condition(daemon_set: &DaemonSet, previous: Option<&Report>, report: &Report) -> Value {
    let has_same_outcome = previous.is_some_and(|previous| previous.outcome == report.outcome);
    let continued = find_condition(daemon_set).filter(|_| has_same_outcome);
    let transition_time = continued.and_then(|condition| condition.last_transition_time.clone());

    json!({
        "type": ROLLED_OUT,
        "status": if report.outcome.is_rolled_out() { "True" } else { "False" },
        "reason": report.outcome,
        "message": format!("generation {}: {}", report.generation, report.message),
        "lastTransitionTime": transition_time.unwrap_or(Time(Timestamp::now())),
    })
}

/// The severity and the reason of the Event for a change from one report to the next, if it needs one.
fn transition_event(previous: &Report, current: &Report) -> Option<(Severity, &'static str)> {
    let is_news = previous.outcome != current.outcome || previous.generation != current.generation;
    match current.outcome {
        Outcome::Halted if is_news => return Some((Severity::Warning, "RolloutHalted")),
        Outcome::Blocked if is_news => return Some((Severity::Warning, "RolloutBlocked")),
        _ => {}
    }

    let has_just_completed = current.outcome.is_rolled_out() && !previous.outcome.is_rolled_out();
    has_just_completed.then_some((Severity::Normal, "RolloutComplete"))
}

/// Records a Warning on `pod` if its request has just expired, its image pull has just started to fail, or its upgrade
/// has just met another obstacle that needs an operator.
pub async fn warn_of_state_change(
    client: &Client,
    pod: &PodInfo,
    previous: &PodUpgradeState,
    current: &PodUpgradeState,
) {
    if let Some(request) = &current.request
        && current.request_newly_expired(previous)
    {
        let (by, revision) = (&request.by, &request.revision);
        let is_still_target = current.target.as_ref().is_some_and(|target| target.revision == *revision);
        let cause = if is_still_target { "has failed" } else { "is no longer the newest" };
        let message = format!("the request by {by} expired: revision {revision} {cause}");
        events::record(client, pod.reference(), Severity::Warning, "UpgradeLapsed", &message).await;
    } else if let Some(message) = pull_failure(current)
        && pull_failure(previous).is_none()
    {
        events::record(client, pod.reference(), Severity::Warning, "PullFailed", message).await;
    } else if let Some(obstacle) = current.obstacle().filter(|obstacle| obstacle.needs_operator())
        && obstacle != Obstacle::PullFailed
        && previous.obstacle() != Some(obstacle)
    {
        events::record(client, pod.reference(), Severity::Warning, "UpgradeBlocked", &current.message).await;
    }
}

fn pull_failure(state: &PodUpgradeState) -> Option<&str> {
    let failure = state.target.as_ref()?.failure.as_ref()?;
    Some(&failure.message)
}
