//! The DaemonSet that runs the cluster's own CoreDNS on each node with the kubelet proxy.
//!
//! It is a copy of the CoreDNS Deployment's pod, with the same image, service account and ConfigMap. Its pods lack the
//! label that the DNS Service selects, because cloud nodes could not reach them. Only their own node's kubelet proxy
//! makes them endpoints of that Service.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams};
use kube::core::{Selector, SelectorExt};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::pods_on_node;
use crate::admin::install::objects::Object;
use crate::k8s::{describe_error, ignore_not_found};
use crate::keys::{KUBE_SYSTEM, label, node, object};

pub const COMPONENT: &str = "dns";

/// Returns `None` if the cluster has no DNS Deployment.
pub async fn daemon_set(client: &Client) -> kube::Result<Option<Object>> {
    let (key, value) = label::CLUSTER_DNS;
    // As plain JSON, the template keeps the fields that newer versions of Kubernetes add.
    let resource = ApiResource::erase::<Deployment>(&());
    let deployments = Api::<DynamicObject>::namespaced_with(client.clone(), KUBE_SYSTEM, &resource);
    let found = deployments.list(&ListParams::default().labels(&format!("{key}={value}"))).await?;

    Ok(found.into_iter().next().map(|mut deployment| from_pod(deployment.data["spec"]["template"]["spec"].take())))
}

fn from_pod(mut pod: Value) -> Object {
    if let Some(fields) = pod.as_object_mut() {
        fields.retain(|name, _| !["affinity", "nodeName", "topologySpreadConstraints"].contains(&name.as_str()));
    }
    pod["nodeSelector"] = json!({node::OFFLINE_REBOOT: "true"});
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    pod["priorityClassName"] = "system-node-critical".into();
    // After a boot, the node has no DNS until this probe has succeeded.
    if let Some(probe) = pod.pointer_mut("/containers/0/readinessProbe") {
        probe["periodSeconds"] = 2.into();
    }

    let labels = label::for_component(COMPONENT);
    Object(json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": object::DNS, "namespace": KUBE_SYSTEM, "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            // A node keeps its old pod until the new one is ready, and an offline node holds up no other.
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }))
}

/// What a run of `convert` does about the DaemonSet.
#[derive(Default)]
pub struct DnsPlan {
    /// Whether a node that gets the kubelet proxy will get a pod of it.
    pub is_expected: bool,
    /// Set if it must be created or updated.
    pub pending: Option<Object>,
    pub warnings: Vec<String>,
}

impl DnsPlan {
    /// The nodes are converted even if this fails, since everything but DNS still works offline.
    pub async fn compute(client: &Client) -> Self {
        let without_dns = |cause: String| Self {
            warnings: vec![format!("the edge nodes will have no cluster DNS while they are offline: {cause}")],
            ..Default::default()
        };

        match daemon_set(client).await {
            Ok(Some(wanted)) => match wanted.would_change(client).await {
                Ok(differs) => Self {
                    is_expected: true,
                    pending: differs.then_some(wanted),
                    warnings: policy_warnings(client).await,
                },
                Err(error) => without_dns(format!("{error:#}")),
            },
            Ok(None) => without_dns(format!("no Deployment in {KUBE_SYSTEM} has the label k8s-app=kube-dns")),
            Err(error) => without_dns(describe_error(error)),
        }
    }
}

async fn policy_warnings(client: &Client) -> Vec<String> {
    let describe = |policy| {
        format!(
            "NetworkPolicy {policy} allows the cluster's DNS pods but not a node's own, so its pods on nodes with \
             offline reboot get no DNS, even online; {}",
            policy_fix()
        )
    };
    match blocking_policies(client).await {
        Ok(policies) => policies.iter().map(describe).collect(),
        Err(error) => vec![format!("cannot check that NetworkPolicies allow the DNS pods: {}", describe_error(error))],
    }
}

/// The NetworkPolicies, as `NAMESPACE/NAME`, that allow egress to the cluster's DNS pods but not to the DaemonSet's.
pub async fn blocking_policies(client: &Client) -> kube::Result<Vec<String>> {
    let policies = Api::<NetworkPolicy>::all(client.clone()).list(&ListParams::default()).await?;
    let blocking = policies.iter().filter(|policy| allows_only_the_clusters_dns(policy));
    Ok(blocking.map(|policy| format!("{}/{}", policy.namespace().unwrap_or_default(), policy.name_any())).collect())
}

/// What to do about the [`blocking_policies`].
pub fn policy_fix() -> String {
    format!("also allow egress to the pods in {KUBE_SYSTEM} with the label {}", label::selector(COMPONENT))
}

fn allows_only_the_clusters_dns(policy: &NetworkPolicy) -> bool {
    let rules = policy.spec.iter().filter_map(|spec| spec.egress.as_ref()).flatten();
    let peers = rules.filter_map(|rule| rule.to.as_ref()).flatten();
    let selectors = peers.filter_map(|peer| Selector::try_from(peer.pod_selector.clone()?).ok());

    let labels = |pairs: &[(&str, &str)]| pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
    let cluster_dns = labels(&[label::CLUSTER_DNS]);
    let node_dns = labels(&[(label::NAME, "holdfast"), (label::COMPONENT, COMPONENT)]);

    // A selector that matches both is not about DNS, and is usually for another namespace.
    let verdicts: Vec<_> =
        selectors.map(|selector| (selector.matches(&cluster_dns), selector.matches(&node_dns))).collect();
    verdicts.contains(&(true, false)) && !verdicts.contains(&(false, true))
}

pub async fn pods_on(client: &Client, node: &str) -> kube::Result<Vec<Pod>> {
    Ok(Api::<Pod>::namespaced(client.clone(), KUBE_SYSTEM).list(&pods_on_node(COMPONENT, node)).await?.items)
}

pub async fn remove_if_unused(client: &Client) -> kube::Result<()> {
    let selector = ListParams::default().labels(node::OFFLINE_REBOOT).limit(1);
    if Api::<Node>::all(client.clone()).list_metadata(&selector).await?.items.is_empty() {
        let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), KUBE_SYSTEM);
        ignore_not_found(daemon_sets.delete(object::DNS, &DeleteParams::background()).await)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn network_policy_is_reported_unless_it_allows_both_kinds_of_dns_pod() {
        let cluster_dns = json!({"matchLabels": {"k8s-app": "kube-dns"}});
        let by_expression = json!({"matchExpressions": [{"key": "k8s-app", "operator": "In", "values": ["kube-dns"]}]});
        let node_dns = json!({"matchLabels": {label::COMPONENT: "dns"}});

        for (selectors, is_blocking) in [
            (vec![&cluster_dns], true),
            (vec![&by_expression], true),
            (vec![&cluster_dns, &json!({})], true),
            (vec![&cluster_dns, &node_dns], false),
            (vec![&json!({})], false),
            (vec![&json!({"matchLabels": {"app": "db"}})], false),
        ] {
            let peers: Vec<_> = selectors.iter().map(|selector| json!({"podSelector": selector})).collect();
            let policy = serde_json::from_value(json!({"spec": {"egress": [{"to": peers}]}})).unwrap();
            assert_eq!(allows_only_the_clusters_dns(&policy), is_blocking, "{selectors:?}");
        }
    }
}
