//! Diagnoses an installation, and suggests a fix for each problem.
//!
//! [`examine`] reads a [`Snapshot`] of the cluster, and then runs each check. A check returns the problems that it
//! found, or an error if it could not run, which does not stop the other checks. Nothing is changed, because every
//! write is a dry run or an access review.

mod api;
mod certificates;
mod finding;
mod installation;
mod kubelets;
mod namespace;
mod node_health;
mod nodes;
mod offline_workloads;
mod outages;
mod rbac;
mod roles;
mod snapshot;
mod upgrades;
mod webhooks;
mod workloads;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use self::finding::findings_of;
pub use self::finding::{Finding, Status};
use self::snapshot::Snapshot;
use crate::k8s::status_code;
use crate::keys;

/// The fix for an object that is missing or was modified.
const REINSTALL: &str = "run holdfast install, or apply the manifests again";
/// The fix for servers that run, but that kube-apiserver cannot reach.
const OPEN_SERVER_PORT: &str = "let kube-apiserver reach the servers' port 8443, through the Service holdfast";

/// Runs every check, and returns at least one finding for each.
///
/// A user who may not read the installation gets the checks of `own_namespace` instead.
pub async fn examine(client: &Client, own_namespace: Option<&str>) -> anyhow::Result<Vec<Finding>> {
    let settings = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get_opt(keys::object::SETTINGS).await;
    if let Some(own_namespace) = own_namespace
        && settings.is_err_and(|error| status_code(&error) == Some(403))
    {
        return Ok(namespace::examine(client, own_namespace).await);
    }

    // Without the namespace, every other check would fail and name the wrong cause.
    if let Some(problem) = installation::check_namespace(client).await? {
        return Ok(findings_of("namespace", "", Ok(vec![problem])));
    }
    let cluster = &Snapshot::read(client).await?;

    // Each row has the name of the check, the message for when it passes, and its result.
    let checks = [
        ("settings", "the settings are stored and valid", installation::check_settings(cluster).await),
        ("api", "kube-apiserver reaches the aggregated API", api::check(cluster).await),
        ("webhooks", "kube-apiserver trusts and reaches the webhooks", webhooks::check(cluster).await),
        ("certificates", "the certificates are valid and have the right names", certificates::check(cluster).await),
        ("rbac", "the servers have their RBAC permissions", rbac::check(cluster).await),
        ("policies", installation::POLICIES_OK, installation::check_policies(cluster).await),
        ("roles", roles::describe(cluster), Ok(roles::check(cluster))),
        ("sessions", "every edge node that is ready has an agent connected", nodes::check_sessions(cluster)),
        ("clocks", "the nodes' clocks are correct", node_health::check_clocks(cluster)),
        ("disks", "no connected edge node fails to write to its disk", node_health::check_disks(cluster)),
        ("heartbeats", "every heartbeat interval is valid and works", node_health::check_heartbeats(cluster)),
        ("addresses", "no edge node shares its address", Ok(nodes::check_addresses(&cluster.nodes))),
        ("kubelets", "kube-apiserver reaches the kubelets", kubelets::check(cluster).await),
        ("gateways", "every gateway of the DaemonSet is connected", Ok(kubelets::check_gateways(cluster))),
        ("services", "no Service has a pod on an edge node by chance", workloads::check_services(cluster).await),
        (
            "reboots",
            "every node with offline reboot uses its kubelet proxy",
            workloads::check_kubelet_proxies(cluster).await,
        ),
        ("outages", "nothing is known that an offline reboot would not bring back", outages::check(cluster).await),
        ("versions", "the servers, the agents and this program have the same version", nodes::check_versions(cluster)),
        (
            "rollouts",
            "no rollout is stuck",
            upgrades::check_rollouts(client, None, cluster.api_error().is_none()).await,
        ),
        ("inhibits", "no inhibit file is older than a day", upgrades::check_inhibit_files(cluster)),
        ("controllers", "no other controller acts on Holdfast's annotations", upgrades::check_openyurt(cluster).await),
    ];

    let findings = checks.into_iter().flat_map(|(check, ok_message, result)| findings_of(check, ok_message, result));
    Ok(findings.collect())
}
