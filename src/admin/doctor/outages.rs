//! Finds what would not work after an offline reboot, on the nodes that have the kubelet proxy.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleBinding};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

use super::Snapshot;
use super::finding::{CheckResult, Problem, summarize};
use super::offline_workloads::{self, Workloads};
use crate::admin::convert::dns;
use crate::tunnel::registry::Session;

/// A kubelet with a certificate for a year renews it at least five weeks before it expires.
const CERTIFICATE_MARGIN: SignedDuration = SignedDuration::from_hours(30 * 24);
const CONVERT_AGAIN: &str = "run holdfast convert for these nodes";

pub async fn check(cluster: &Snapshot) -> CheckResult {
    if cluster.with_offline_reboot.is_empty() {
        return Ok(Vec::new());
    }

    let mut problems = check_nodes(cluster, Timestamp::now());
    problems.extend(check_dns(&cluster.client).await?);
    problems.extend(offline_workloads::find(&read_workloads(cluster).await?));
    Ok(problems)
}

fn check_nodes(cluster: &Snapshot, now: Timestamp) -> Vec<Problem> {
    let sessions = cluster.sessions().unwrap_or_default();
    let node_of = |session: &Session| session.metadata.name.clone().unwrap_or_default();

    let outdated = cluster.with_offline_reboot.iter().filter(|(_, setup)| !setup.serves_pods());
    let incomplete = sessions
        .iter()
        .filter_map(|session| Some(format!("{} ({})", node_of(session), session.status.cache_missing.as_ref()?)));
    let expiring = sessions.iter().filter_map(|session| {
        let expiry = session.status.kubelet_certificate_expires_at.as_ref()?.0;
        (expiry.duration_since(now) < CERTIFICATE_MARGIN).then(|| format!("{} ({expiry:.0})", node_of(session)))
    });

    let findings = [
        (
            summarize(outdated.map(|(node, _)| node.clone())),
            "these nodes have the kubelet proxy of an earlier release, which brings back no Services and no DNS",
            CONVERT_AGAIN,
        ),
        (
            summarize(incomplete),
            "these nodes have an incomplete cache",
            "see the kubelet proxy's log; if objects do not fit, run holdfast convert with a larger --cache-size",
        ),
        (
            summarize(expiring),
            "these kubelets' certificates expire within 30 days, after which they do not start and cannot reconnect",
            "set rotateCertificates in the kubelet's configuration, and check that its requests are approved",
        ),
    ];
    findings
        .into_iter()
        .filter_map(|(names, what, fix)| Some(Problem::warning(format!("{what}: {}", names?), fix)))
        .collect()
}

async fn check_dns(client: &Client) -> CheckResult {
    // Without a DNS Deployment there is nothing to copy, as `convert` has said.
    let Some(wanted) = dns::daemon_set(client).await? else { return Ok(Vec::new()) };
    let mut problems = Vec::new();

    let image = |daemon_set: &Value| daemon_set["spec"]["template"]["spec"]["containers"][0]["image"].clone();
    let installed = wanted.api(client).get_opt(wanted.name()).await?;
    if installed.is_none_or(|installed| image(&installed.data) != image(&wanted.0)) {
        let message = format!("{} is missing, or has another image than the cluster's CoreDNS", wanted.title());
        problems.push(Problem::warning(message, "run holdfast convert, which copies CoreDNS again"));
    }

    if let Some(names) = summarize(dns::blocking_policies(client).await?) {
        problems.push(Problem::warning(
            format!("these NetworkPolicies allow the cluster's DNS pods, but not the DNS pod of an edge node: {names}"),
            dns::policy_fix(),
        ));
    }
    Ok(problems)
}

async fn read_workloads(cluster: &Snapshot) -> kube::Result<Workloads<'_>> {
    let client = &cluster.client;
    let all = ListParams::default();

    let role_bindings = Api::<RoleBinding>::all(client.clone()).list(&all).await?;
    let cluster_role_bindings = Api::<ClusterRoleBinding>::all(client.clone()).list(&all).await?;
    let subjects = role_bindings.into_iter().map(|binding| (binding.namespace(), binding.subjects));
    let subjects = subjects.chain(cluster_role_bindings.into_iter().map(|binding| (None, binding.subjects)));

    let mut accounts_with_roles = BTreeSet::new();
    for (own_namespace, subjects) in subjects {
        for subject in subjects.into_iter().flatten().filter(|subject| subject.kind == "ServiceAccount") {
            let namespace = subject.namespace.or(own_namespace.clone()).unwrap_or_default();
            accounts_with_roles.insert(format!("{namespace}/{}", subject.name));
        }
    }

    let attachments = Api::<VolumeAttachment>::all(client.clone()).list(&all).await?;
    let attached_volumes = attachments
        .into_iter()
        .filter_map(|attachment| Some((attachment.spec.source.persistent_volume_name?, attachment.spec.node_name)));

    let sites = cluster.nodes.iter().filter_map(|node| Some((node.name.to_string(), node.site()?)));
    Ok(Workloads {
        setups: &cluster.with_offline_reboot,
        sites: sites.collect::<BTreeMap<_, _>>(),
        pods: list_json::<Pod>(client).await?,
        services: list_json::<k8s_openapi::api::core::v1::Service>(client).await?,
        accounts_with_roles,
        attached_volumes: attached_volumes.collect(),
    })
}

/// As plain JSON, the objects have the fields of newer versions of Kubernetes too.
async fn list_json<K: Resource<DynamicType = ()>>(client: &Client) -> kube::Result<Vec<Value>> {
    let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::erase::<K>(&()));
    Ok(api.list(&ListParams::default()).await?.into_iter().map(|object| json!(object)).collect())
}
