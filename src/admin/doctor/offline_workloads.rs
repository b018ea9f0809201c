//! Decides which workloads would not come back after an offline reboot, and why. It makes no API calls.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::finding::{Problem, summarize};
use crate::edge::node_setup::CacheSetup;
use crate::edge::offline_api;
use crate::keys::{self, service::TOPOLOGY};
use crate::parse::normalize;

pub struct Workloads<'a> {
    /// By the name of each node that has the kubelet proxy.
    pub setups: &'a BTreeMap<String, CacheSetup>,
    /// By the name of each node that is in a site.
    pub sites: BTreeMap<String, String>,
    pub pods: Vec<Value>,
    pub services: Vec<Value>,
    /// Each service account that some binding names, as `NAMESPACE/NAME`. Its pods are assumed to call the API.
    pub accounts_with_roles: BTreeSet<String>,
    /// Each PersistentVolume that has a VolumeAttachment, with its node.
    pub attached_volumes: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    AlwaysPulls,
    CallsApi,
    NeedsDevice,
    HasResourceClaim,
    AttachedVolume,
    NoEndpointInSite,
    UnknownTopology,
}

impl Risk {
    /// The start of the message, and the fix.
    fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::AlwaysPulls => (
                "these workloads would not start offline, because they have imagePullPolicy: Always",
                "set imagePullPolicy: IfNotPresent, which an image with the tag latest or with no tag does not get by default",
            ),
            Self::CallsApi => (
                "these workloads have RBAC roles and call kube-apiserver directly, which fails offline",
                "give their pods the label holdfast.dev/offline-api=true, or name their service accounts in holdfast \
                 convert --offline-api; the value false says that they need no API offline",
            ),
            Self::NeedsDevice => (
                "these workloads use a device plugin, and are rejected after a boot if it has not registered yet",
                "mount the device as a hostPath volume, since nothing replaces a rejected pod while the node is offline",
            ),
            Self::HasResourceClaim => (
                "these workloads would not start offline, because the kubelet must read their ResourceClaims",
                "mount the device as a hostPath volume",
            ),
            Self::AttachedVolume => (
                "these volumes would not be mounted offline, because the cluster must confirm that they are attached",
                "use a local volume, or a CSI driver with attachRequired: false",
            ),
            Self::NoEndpointInSite => (
                "these Services would refuse every call offline, because they have no pod in a site that may use them",
                "run one of their pods in each such site, or put the nodes that share a LAN in one with holdfast convert --site",
            ),
            Self::UnknownTopology => {
                ("these Services have a holdfast.dev/topology that has no effect", "set it to site, or remove it")
            }
        }
    }
}

pub fn find(workloads: &Workloads) -> Vec<Problem> {
    let to_problem = |(risk, names): (Risk, BTreeSet<String>)| {
        let (message, fix) = risk.describe();
        Some(Problem::warning(format!("{message}: {}", summarize(names)?), fix))
    };
    workloads.risks().into_iter().filter_map(to_problem).collect()
}

fn qualified_name(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    ["initContainers", "containers"].into_iter().filter_map(|list| pod["spec"][list].as_array()).flatten()
}

/// The pod's DaemonSet, Deployment or StatefulSet, so that it is named once for all nodes.
fn workload_of(pod: &Value) -> String {
    let metadata = &pod["metadata"];
    let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
    let Some(owner) = owners.find(|owner| owner["controller"] == true && owner["kind"] != "Node") else {
        return qualified_name(pod);
    };

    let replica_set_suffix = format!("-{}", text(&metadata["labels"]["pod-template-hash"]));
    let name = text(&owner["name"]);
    format!("{}/{}", text(&metadata["namespace"]), name.strip_suffix(&replica_set_suffix).unwrap_or(name))
}

/// A device plugin's resources have a domain of their own.
fn requests_a_device(container: &Value) -> bool {
    let mut names = container["resources"]["limits"].as_object().into_iter().flat_map(|limits| limits.keys());
    names.any(|name| name.contains('/') && !name.contains("kubernetes.io/"))
}

impl Workloads<'_> {
    fn risks(&self) -> BTreeMap<Risk, BTreeSet<String>> {
        let mut found = BTreeMap::<_, BTreeSet<_>>::new();
        let mut add = |risk, name| found.entry(risk).or_default().extend([name]);

        // For each namespace, the sites in which it has pods that must work offline.
        let mut sites_by_namespace = BTreeMap::<_, BTreeSet<_>>::new();
        for pod in self.pods.iter().filter(|pod| pod["spec"]["restartPolicy"] == "Always") {
            let node = text(&pod["spec"]["nodeName"]);
            let Some(setup) = self.setups.get(node) else { continue };

            self.risks_of(pod, setup).for_each(|risk| add(risk, workload_of(pod)));
            sites_by_namespace.entry(text(&pod["metadata"]["namespace"])).or_default().insert(self.site_of(node));
        }

        for service in &self.services {
            let topology = service["metadata"]["annotations"][TOPOLOGY].as_str();
            if topology.is_some_and(|value| normalize(value) != "site") {
                add(Risk::UnknownTopology, qualified_name(service));
            }

            // Nothing says who calls a Service. The pods of its own namespace are likely to, unless that is the system's.
            let namespace = text(&service["metadata"]["namespace"]);
            if let Some(sites) = sites_by_namespace.get(namespace)
                && ![keys::KUBE_SYSTEM, keys::NAMESPACE].contains(&namespace)
                && let Some(served) = self.sites_serving(service)
                && let Some(unserved) = summarize(sites.difference(&served).cloned())
            {
                add(Risk::NoEndpointInSite, format!("{} ({unserved})", qualified_name(service)));
            }
        }

        for (volume, node) in self.attached_volumes.iter().filter(|(_, node)| self.setups.contains_key(node)) {
            add(Risk::AttachedVolume, format!("{volume} on {node}"));
        }
        found
    }

    fn risks_of(&self, pod: &Value, setup: &CacheSetup) -> impl Iterator<Item = Risk> {
        let has_opted_out = offline_api::label_of(pod) == Some(false);
        let calls_api = self.accounts_with_roles.contains(&offline_api::account_of(pod))
            && offline_api::has_token(pod)
            && !has_opted_out
            && !setup.offline_api.reads_through_proxy(pod);

        let risks = [
            (Risk::AlwaysPulls, containers(pod).any(|container| container["imagePullPolicy"] == "Always")),
            (Risk::CallsApi, calls_api),
            (Risk::NeedsDevice, containers(pod).any(requests_a_device)),
            (Risk::HasResourceClaim, pod["spec"]["resourceClaims"].is_array()),
        ];
        risks.into_iter().filter_map(|(risk, applies)| applies.then_some(risk))
    }

    fn site_of(&self, node: &str) -> String {
        self.sites.get(node).map_or(format!("node {node}"), |site| format!("site {site}"))
    }

    /// Returns `None` for a Service without a selector.
    fn sites_serving(&self, service: &Value) -> Option<BTreeSet<String>> {
        let selector = service["spec"]["selector"].as_object().filter(|selector| !selector.is_empty())?;
        let is_selected = |pod: &&Value| {
            pod["metadata"]["namespace"] == service["metadata"]["namespace"]
                && selector.iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value)
                && !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
        };
        Some(self.pods.iter().filter(is_selected).map(|pod| self.site_of(text(&pod["spec"]["nodeName"]))).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A till on `front` and the pod of the Service `db` on `back`, in one site. The changes apply to the till and to db.
    fn risks(till_change: Value, db_change: Value) -> Vec<(Risk, String)> {
        let pod = |name: &str, node: &str, change: Value| {
            let owner = json!({"kind": "ReplicaSet", "name": format!("{name}-abc"), "controller": true});
            let labels = json!({"app": name, "pod-template-hash": "abc"});
            let sources = json!([{"serviceAccountToken": {}}, {"configMap": {"name": "kube-root-ca.crt"}}]);
            let mut pod = json!({
                "metadata": {"namespace": "shop", "labels": labels, "ownerReferences": [owner]},
                "spec": {"nodeName": node, "restartPolicy": "Always", "volumes": [{"projected": {"sources": sources}}]},
            });
            json_patch::merge(&mut pod, &change);
            pod
        };
        let setup = json!({
            "image": "", "kubeconfig": "", "staticPods": "", "certificates": "", "restart": "", "timeoutSeconds": 1,
            "maxSize": 1, "offlineApi": ["shop/listed"],
        });

        let workloads = Workloads {
            setups: &[("front".into(), serde_json::from_value(setup).unwrap())].into(),
            sites: [("front".into(), "a".into()), ("back".into(), "a".into())].into(),
            pods: vec![pod("till", "front", till_change), pod("db", "back", db_change)],
            services: vec![
                json!({"metadata": {"namespace": "shop", "name": "db"}, "spec": {"selector": {"app": "db"}}}),
            ],
            accounts_with_roles: ["shop/listed".into(), "shop/operator".into()].into(),
            attached_volumes: vec![("disk".into(), "cloud".into())],
        };
        workloads.risks().into_iter().map(|(risk, names)| (risk, names.into_iter().collect())).collect()
    }

    #[test]
    fn each_risk_names_its_workload() {
        for (spec, risk) in [
            (json!({"initContainers": [{"imagePullPolicy": "Always"}]}), Risk::AlwaysPulls),
            (json!({"serviceAccountName": "operator"}), Risk::CallsApi),
            (json!({"containers": [{"resources": {"limits": {"example.com/scanner": 1}}}]}), Risk::NeedsDevice),
            (json!({"resourceClaims": [{"name": "gpu"}]}), Risk::HasResourceClaim),
        ] {
            assert_eq!(risks(json!({"spec": spec}), json!({})), [(risk, "shop/till".into())]);
        }

        let in_the_cloud = json!({"spec": {"nodeName": "cloud"}});
        assert_eq!(risks(json!({}), in_the_cloud), [(Risk::NoEndpointInSite, "shop/db (site a)".into())]);
    }

    #[test]
    fn workload_that_would_come_back_or_has_no_kubelet_proxy_is_not_reported() {
        let labelled = |value: &str| json!({"metadata": {"labels": {keys::pod::OFFLINE_API: value}}, "spec": {"serviceAccountName": "operator"}});
        let always = json!([{"imagePullPolicy": "Always"}]);

        for till in [
            labelled("true"),
            labelled("false"),
            json!({"spec": {"serviceAccountName": "listed"}}),
            json!({"spec": {"serviceAccountName": "operator", "volumes": null}}),
            json!({"spec": {"containers": [{"resources": {"limits": {"memory": "1Gi"}}}]}}),
            json!({"spec": {"restartPolicy": "Never", "containers": always}}),
        ] {
            assert_eq!(risks(till.clone(), json!({"spec": {"containers": always}})), [], "{till}");
        }
    }
}
