//! Checks the parts of the installation that the servers cannot repair: the namespace, the settings and the admission
//! policies.

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::{Api, Client};

use super::finding::{CheckResult, Problem, summarize};
use super::{REINSTALL, Snapshot};
use crate::admin::install::settings::{Settings, SettingsError};
use crate::admin::install::{self, Choices, manifests};
use crate::admin::revoke;
use crate::keys::NAMESPACE;
use crate::keys::object::{SERVER, SETTINGS};

pub const POLICIES_OK: &str = "the admission policies are installed, if this version of Kubernetes supports them";

/// Fails if Holdfast is not installed at all.
pub async fn check_namespace(client: &Client) -> anyhow::Result<Option<Problem>> {
    let state = if install::namespace_is_terminating(client).await.context("cannot read the cluster")? {
        "is being deleted; until that is done, Holdfast's APIService keeps every namespace from finishing its deletion"
    } else if Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).get_opt(SETTINGS).await?.is_some() {
        return Ok(None);
    } else if Api::<ClusterRole>::all(client.clone()).get_opt(SERVER).await?.is_none() {
        bail!("Holdfast is not installed in this cluster; run holdfast install");
    } else if Api::<Namespace>::all(client.clone()).get_opt(NAMESPACE).await?.is_some() {
        return Ok(None);
    } else {
        "was deleted"
    };

    let fix =
        "run holdfast install to remove what blocks it and install again, or holdfast uninstall to remove the rest";
    Ok(Some(Problem::failure(format!("the namespace {NAMESPACE} {state}"), fix)))
}

pub async fn check_settings(cluster: &Snapshot) -> CheckResult {
    let problem = match (&cluster.settings, Settings::resolve(Some(&cluster.client), &Choices::default()).await) {
        (_, Err(error @ SettingsError::Unreadable(_))) => return Err(error.into()),
        (Some(_), Ok(_)) => return Ok(Vec::new()),
        (Some(_), Err(error)) => Problem::failure(
            format!("the ConfigMap {SETTINGS} is invalid: {error}"),
            "run holdfast install with a valid value for that flag",
        ),
        (None, recovered) => Problem::failure(
            format!("the ConfigMap {SETTINGS} is missing; the agents keep the address {}", cluster.tunnel_addresses()),
            recovered.map_or_else(|error| error.to_string(), |_| "run holdfast install, which has a copy".into()),
        ),
    };
    Ok(vec![problem])
}

pub async fn check_policies(cluster: &Snapshot) -> CheckResult {
    let client = &cluster.client;
    if !install::supports_admission_policies(client).await? {
        return Ok(Vec::new());
    }

    let mut missing = Vec::new();
    for object in manifests::all_objects()? {
        if object.is_admission_policy() && object.api(client).get_metadata_opt(object.name()).await?.is_none() {
            missing.push(object.title());
        }
    }

    let mut problems = Vec::new();
    if let Some(missing) = summarize(missing) {
        let message = format!("kubelets or the servers are not restricted, because these are missing: {missing}");
        problems.push(Problem::failure(message, REINSTALL));
    }
    if let Some(node) = revoke::revoked_nodes(client).await?.first()
        && !revoke::is_locked_out(client, node).await?
    {
        let message = format!("node {node} is revoked, but kube-apiserver does not enforce that");
        problems.push(Problem::failure(message, format!("run holdfast revoke {node} again")));
    }
    Ok(problems)
}
