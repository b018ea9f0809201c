//! The checks for a user who may read only one namespace, such as an application team with the role `edit`.

use kube::api::ListParams;
use kube::{Api, Client};

use super::finding::{CheckResult, Finding, Problem, findings_of};
use super::upgrades;
use crate::k8s::{describe_error, status_code};
use crate::upgrade_api::PodUpgrade;

const ASK_AN_ADMINISTRATOR: &str = "ask an administrator to run holdfast doctor";

pub async fn examine(client: &Client, namespace: &str) -> Vec<Finding> {
    let api = check_api(client, namespace).await;
    let api_answers = api.as_ref().is_ok_and(Vec::is_empty);
    let scope = format!("you may not read the installation itself, so only the namespace {namespace} was checked");

    let checks = [
        ("scope", scope.as_str(), Ok(Vec::new())),
        ("api", "the aggregated API answers", api),
        ("rollouts", "no rollout is stuck", upgrades::check_rollouts(client, Some(namespace), api_answers).await),
    ];
    checks.into_iter().flat_map(|(check, ok_message, result)| findings_of(check, ok_message, result)).collect()
}

async fn check_api(client: &Client, namespace: &str) -> CheckResult {
    let pods = Api::<PodUpgrade>::namespaced(client.clone(), namespace);
    let Err(error) = pods.list(&ListParams::default().limit(1)).await else { return Ok(Vec::new()) };

    let message = match status_code(&error) {
        Some(403) => return Err(error.into()),
        Some(404) => "Holdfast is not installed in this cluster".to_owned(),
        _ => format!("the aggregated API does not answer: {:.300}", describe_error(error)),
    };
    Ok(vec![Problem::failure(message, ASK_AN_ADMINISTRATOR)])
}
