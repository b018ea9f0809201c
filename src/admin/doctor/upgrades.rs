//! Checks for whatever blocks DaemonSet upgrades: invalid annotations, halted rollouts, pods that are held back,
//! forgotten inhibit files, and OpenYurt's controllers.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::Snapshot;
use super::finding::{CheckResult, Problem, summarize};
use crate::admin::install::openyurt;
use crate::control_plane::upgrade::Outcome;
use crate::control_plane::upgrade::rollout::read_report;
use crate::k8s::scoped_api;
use crate::keys::STATE_DIR;
use crate::upgrade_api::policy::Policy;
use crate::upgrade_api::{Obstacle, Phase, PodUpgrade};

/// An inhibit file that is older than this was probably forgotten.
const STALE_INHIBIT_AGE: SignedDuration = SignedDuration::from_hours(24);
/// Time for the servers to report on a DaemonSet that has only just changed.
const REPORT_DELAY: Duration = Duration::from_secs(3);

/// Checks one namespace, or all.
pub async fn check_rollouts(client: &Client, namespace: Option<&str>, api_answers: bool) -> CheckResult {
    let daemon_sets = scoped_api::<DaemonSet>(client, namespace).list(&ListParams::default()).await?;
    let mut problems: Vec<_> = daemon_sets.iter().filter_map(check_daemon_set).collect();
    problems.extend(daemon_sets.iter().filter_map(check_pinned_revisions));

    // If the aggregated API does not answer, the `api` check reports that.
    if api_answers {
        problems.extend(check_pod_upgrades(client, namespace).await?);
        problems.extend(check_conditions_are_current(client, &daemon_sets.items).await?);
    }
    Ok(problems)
}

fn check_daemon_set(daemon_set: &DaemonSet) -> Option<Problem> {
    let namespace = daemon_set.namespace().unwrap_or_default();
    let name = daemon_set.name_any();

    if let Some(mistake) = Policy::of(daemon_set).problems.first() {
        return Some(Problem::failure(format!("DaemonSet {namespace}/{name}: {mistake}"), "correct the annotation"));
    }

    let report = read_report(daemon_set)?;
    match report.outcome {
        Outcome::Halted if report.revision_has_failed() => Some(Problem::failure(
            format!(
                "DaemonSet {namespace}/{name} is halted, because its newest revision has failed: {}",
                report.message
            ),
            format!(
                "see holdfast -n {namespace} status {name}; then roll out a fixed revision, \
                 or run kubectl -n {namespace} rollout undo daemonset/{name}"
            ),
        )),
        Outcome::Halted => Some(Problem::failure(
            format!("DaemonSet {namespace}/{name} is halted: {}", report.message),
            format!("roll out a fixed revision, or run kubectl -n {namespace} rollout undo daemonset/{name}"),
        )),
        Outcome::Blocked => Some(Problem::failure(
            format!("DaemonSet {namespace}/{name} is blocked: {}", report.message),
            "remove the cause; the rollout then continues by itself",
        )),
        _ if report.is_stalled() => Some(Problem::warning(
            format!("DaemonSet {namespace}/{name}: {}", report.message),
            "check kube-apiserver and the webhooks that it calls",
        )),
        _ => None,
    }
}

fn check_pinned_revisions(daemon_set: &DaemonSet) -> Option<Problem> {
    let report = read_report(daemon_set)?;
    let cause = report.unusable_revisions().next()?;
    Some(Problem::warning(
        format!("DaemonSet {}/{}: {cause}", daemon_set.namespace().unwrap_or_default(), daemon_set.name_any()),
        "remove the cause, or upgrade the nodes that are pinned at that revision",
    ))
}

/// Finds the managed DaemonSets on whose latest change the servers have not reported.
async fn check_conditions_are_current(client: &Client, daemon_sets: &[DaemonSet]) -> kube::Result<Option<Problem>> {
    let reported_generation = |daemon_set: &DaemonSet| read_report(daemon_set).map(|report| report.generation);
    let is_behind = |daemon_set: &&DaemonSet| {
        Policy::of(daemon_set).is_managed() && reported_generation(daemon_set) < daemon_set.metadata.generation
    };
    let suspects: Vec<_> = daemon_sets.iter().filter(is_behind).collect();
    if !suspects.is_empty() {
        tokio::time::sleep(REPORT_DELAY).await;
    }

    let mut names = Vec::new();
    for suspect in suspects {
        let (namespace, name) = (suspect.namespace().unwrap_or_default(), suspect.name_any());
        let latest = Api::<DaemonSet>::namespaced(client.clone(), &namespace).get_opt(&name).await?;
        if latest.is_some_and(|latest| reported_generation(&latest) < suspect.metadata.generation) {
            names.push(format!("{namespace}/{name}"));
        }
    }

    Ok(summarize(names).map(|names| {
        Problem::warning(
            format!("the RolledOut condition of DaemonSet {names} is missing or out of date"),
            "look for the Event ConditionRejected on the DaemonSet, and check that kube-controller-manager is running",
        )
    }))
}

/// One problem for each kind of obstacle in each DaemonSet.
async fn check_pod_upgrades(client: &Client, namespace: Option<&str>) -> kube::Result<Vec<Problem>> {
    let pods = scoped_api::<PodUpgrade>(client, namespace).list(&ListParams::default()).await?;
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pod in &pods {
        if let Some(obstacle) = obstacle_of(pod) {
            groups
                .entry((obstacle, pod.namespace().unwrap_or_default(), &pod.status.daemon_set))
                .or_default()
                .push(pod);
        }
    }

    let problems = groups.into_iter().filter_map(|((obstacle, namespace, _), pods)| {
        let names = summarize(pods.iter().map(|pod| format!("{namespace}/{}", pod.name_any())))?;
        let verb = if obstacle.phase() == Phase::Failed { "fails" } else { "waits" };
        let message = format!("the upgrade of {names} {verb}: {}", pods[0].status.message);
        let problem = if obstacle.needs_operator() { Problem::failure } else { Problem::warning };
        Some(problem(message, remediation(obstacle)))
    });
    Ok(problems.collect())
}

fn obstacle_of(pod: &PodUpgrade) -> Option<Obstacle> {
    // An older server gives no reason, and uses this phase only for a failed pull.
    let by_phase = (pod.status.phase == Phase::Failed).then_some(Obstacle::PullFailed);
    serde_json::from_value(pod.status.reason.as_str().into()).ok().or(by_phase)
}

fn remediation(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::UpdateRejected => {
            "change the policy or webhook, so that Holdfast's servers may update the pod's status"
        }
        Obstacle::DeletionRejected => "change the policy or webhook, so that Holdfast's servers may delete the pod",
        Obstacle::PullFailed => "push the image, or correct its name or pull secret",
        Obstacle::CannotRecreate => {
            "change the pod template, the node or the namespace, or suspend upgrades on that node"
        }
        Obstacle::UnknownTimeZone => "correct the Node's annotation",
        Obstacle::PullRejected => {
            "make room for one more pod, or have the policy or webhook skip pods with the label holdfast.dev/pull"
        }
        Obstacle::ApiError => "check kube-apiserver and the webhooks that it calls for pods",
        Obstacle::NodeUnhealthy => "look at the node's conditions with kubectl describe node",
        Obstacle::NodeRecreated => "convert the node again, or revoke it",
        Obstacle::NotApproved => "wait for the node, or override it with holdfast upgrade --force",
    }
}

pub fn check_inhibit_files(cluster: &Snapshot) -> CheckResult {
    let now = Timestamp::now();
    let stale = cluster.sessions()?.iter().filter_map(|session| {
        let node = session.metadata.name.as_ref()?;
        let since = session.status.inhibited_since.as_ref()?.0;
        let is_stale = now.duration_since(since) > STALE_INHIBIT_AGE;
        is_stale.then(|| format!("{node} (since {since:.0})"))
    });
    let Some(nodes) = summarize(stale) else { return Ok(Vec::new()) };

    Ok(vec![Problem::warning(
        format!("an inhibit file blocks every upgrade on {nodes}"),
        format!("remove the file from {STATE_DIR}/inhibit on the node, or override it with holdfast upgrade --force"),
    )])
}

pub async fn check_openyurt(cluster: &Snapshot) -> CheckResult {
    let managers = openyurt::find_active_managers(&cluster.client).await?;
    Ok(managers.into_iter().map(|message| Problem::failure(message, openyurt::REMEDIATION)).collect())
}
