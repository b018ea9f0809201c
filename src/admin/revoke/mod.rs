//! Locks a lost node out of the cluster, and lets it in again.
//!
//! Kubernetes cannot withdraw a kubelet's certificate, so revoking a node takes two steps:
//!
//! 1. `policy` has kube-apiserver reject every write from that kubelet, and the creation of its Node.
//! 2. Admission does not see reads, and a kubelet may read whatever its pods use. So the Node and its pods are deleted.
//!    That also invalidates the pods' tokens and ends the agent's session.
//!
//! `secrets` finds what the node could read until then. Every step is idempotent, and none needs a running server.

mod policy;
mod secrets;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::{Instant, sleep};

pub use self::policy::{is_locked_out, revoked_nodes};
use crate::admin::install::{self, ADMISSION_POLICIES_SINCE, Report};
use crate::k8s::{NodeRole, ignore_not_found};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long kube-apiserver may take to load a change to the policy, and the objects to disappear.
const TIMEOUT: Duration = Duration::from_secs(60);
/// How long other controllers have to remove their finalizers.
const FINALIZER_GRACE: Duration = Duration::from_secs(3);

/// What revoking a node would affect.
pub struct Exposure {
    /// `None` if there is no such Node.
    pub role: Option<NodeRole>,
    pub pod_count: usize,
    /// The Secrets that its kubelet may read, as `NAMESPACE/NAME`.
    pub secrets: BTreeSet<String>,
    /// The service accounts whose tokens its kubelet may get, as `NAMESPACE/NAME`.
    pub service_accounts: BTreeSet<String>,
}

impl Exposure {
    pub async fn of(client: &Client, node: &str) -> anyhow::Result<Self> {
        ensure!(
            install::supports_admission_policies(client).await?,
            "nothing was changed, because locking a node out needs the admission policies of Kubernetes \
             1.{ADMISSION_POLICIES_SINCE} or later"
        );

        let object = Api::<Node>::all(client.clone()).get_opt(node).await?;
        let pods = pods_on(client, node).await?;
        Ok(Self {
            role: object.map(|object| NodeRole::from_labels(object.labels())),
            pod_count: pods.len(),
            secrets: secrets::readable_by(client, &pods).await?,
            service_accounts: pods.iter().filter_map(secrets::service_account_of).collect(),
        })
    }
}

/// Locks the node out and deletes its objects. Returns the Secrets of the pods that it deleted.
pub async fn revoke(client: &Client, node: &str, report: Report<'_>) -> anyhow::Result<BTreeSet<String>> {
    policy::set_revoked(client, node, true).await.context("cannot store the revocation")?;
    wait_for_policy(client, node, true).await?;
    report(&format!("locked out node {node}"));

    let nodes = Api::<Node>::all(client.clone());
    let started = Instant::now();
    let mut secrets = BTreeSet::new();
    let mut was_clear = false;
    loop {
        // The Node goes first, because the DaemonSets would otherwise create their pods again.
        let object = nodes.get_opt(node).await?;
        if let Some(object) = &object {
            delete_now(&nodes, object, started, report).await?;
        }

        let pods = pods_on(client, node).await?;
        secrets.extend(secrets::readable_by(client, &pods).await?);
        for pod in &pods {
            let api = Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
            delete_now(&api, pod, started, report).await?;
        }

        // A second look catches a pod that the scheduler was just binding.
        let is_clear = object.is_none() && pods.is_empty();
        if is_clear && was_clear {
            return Ok(secrets);
        }
        was_clear = is_clear;
        ensure!(started.elapsed() < TIMEOUT, "node {node} is locked out, but its Node or its pods keep reappearing");
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns whether the node was revoked.
pub async fn readmit(client: &Client, node: &str) -> anyhow::Result<bool> {
    if !revoked_nodes(client).await?.contains(node) {
        return Ok(false);
    }
    policy::set_revoked(client, node, false).await.context("cannot remove the revocation")?;
    wait_for_policy(client, node, false).await?;
    Ok(true)
}

async fn wait_for_policy(client: &Client, node: &str, locked_out: bool) -> anyhow::Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while is_locked_out(client, node).await? != locked_out {
        if Instant::now() > deadline {
            bail!("kube-apiserver has not applied the change; check that its plugin ValidatingAdmissionPolicy is on");
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

async fn pods_on(client: &Client, node: &str) -> kube::Result<Vec<Pod>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    Ok(Api::<Pod>::all(client.clone()).list(&on_node).await?.items)
}

/// Deletes an object without waiting for its kubelet. As long as a pod exists, the kubelet can read its Secrets, so
/// finalizers get only a moment.
async fn delete_now<K>(api: &Api<K>, object: &K, started: Instant, report: Report<'_>) -> anyhow::Result<()>
where
    K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let name = object.name_any();
    let title = format!("{} {}{name}", K::kind(&()), object.namespace().map_or(String::new(), |space| space + "/"));

    let deleted = api.delete(&name, &DeleteParams::background().grace_period(0)).await;
    ignore_not_found(deleted).with_context(|| format!("cannot delete {title}"))?;

    if object.finalizers().is_empty() {
        report(&format!("deleted {title}"));
    } else if started.elapsed() > FINALIZER_GRACE {
        let patch = Patch::Merge(json!({"metadata": {"uid": object.uid(), "finalizers": null}}));
        ignore_not_found(api.patch(&name, &PatchParams::default(), &patch).await)?;
        report(&format!("deleted {title}, without waiting for its finalizers {}", object.finalizers().join(", ")));
    }
    Ok(())
}
