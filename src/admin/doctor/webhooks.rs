//! Checks that kube-apiserver trusts and reaches the admission webhooks.
//!
//! It first compares each `caBundle` with the published CA, and then probes each webhook.

use super::finding::{CheckResult, Problem};
use super::{OPEN_SERVER_PORT, REINSTALL, Snapshot};
use crate::admin::install::objects::Object;
use crate::admin::install::{self, manifests, probes};

pub async fn check(cluster: &Snapshot) -> CheckResult {
    let mut problems = Vec::new();
    for expected in manifests::all_objects()?.into_iter().filter(Object::is_webhook_configuration) {
        if expected.calls_servers_directly() || install::supports_admission_policies(&cluster.client).await? {
            problems.extend(check_configuration(cluster, &expected).await?);
        }
    }
    // With a broken configuration, the probes would fail too, and suggest the wrong fix.
    if !problems.is_empty() {
        return Ok(problems);
    }

    for resource in probes::unreached_webhooks(&cluster.client).await? {
        let message = format!("kube-apiserver does not reach the webhook for {resource}");
        problems.push(Problem::failure(message, OPEN_SERVER_PORT));
    }
    Ok(problems)
}

async fn check_configuration(cluster: &Snapshot, expected: &Object) -> kube::Result<Option<Problem>> {
    let Some(actual) = expected.api(&cluster.client).get_opt(expected.name()).await? else {
        return Ok(Some(Problem::failure(format!("the {} is missing", expected.title()), REINSTALL)));
    };

    let has_ca = cluster.ca_bundle().is_some_and(|pem| probes::has_ca_bundle(&Object(actual.data), pem));
    if has_ca || !expected.calls_servers_directly() {
        return Ok(None);
    }

    Ok(Some(Problem::failure(
        format!("the {} has a wrong caBundle", expected.title()),
        "the leading server writes it; check that one is running, and that no GitOps tool or CA injector overwrites it",
    )))
}
