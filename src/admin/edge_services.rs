//! Finds the Services whose pods the scheduler has put on edge nodes by chance. `convert` and `doctor` report them.
//!
//! Holdfast carries no pod traffic, so a call from the cloud to such a Service fails whenever it is sent to one of those
//! pods. A pod that could run on no cloud node is at the edge on purpose. So is one that no controller would start
//! elsewhere.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::{Pod, PodSpec, Service};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::control_plane::upgrade::placement;
use crate::k8s::{NodeInfo, PodInfo, has_finished};

pub const REMEDIATION: &str = "give its pods the node selector openyurt.io/is-edge-worker=false, or run holdfast convert \
                               --edge-taint and then restart them; pods that belong at the edge should select \
                               openyurt.io/is-edge-worker=true";

/// Returns a message for each such Service.
pub async fn check(client: &Client, nodes: &[NodeInfo], pods: &[Pod]) -> kube::Result<Vec<String>> {
    let services = Api::<Service>::all(client.clone()).list(&ListParams::default()).await?;
    Ok(find(&services.items, nodes, pods))
}

fn find(services: &[Service], nodes: &[NodeInfo], pods: &[Pod]) -> Vec<String> {
    let (edge_nodes, cloud_nodes): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| node.role.is_edge());
    let edge_nodes: HashMap<_, _> = edge_nodes.into_iter().map(|node| (&node.name, node)).collect();

    let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        let info = PodInfo::from(pod);
        let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        // A static pod belongs to its Node.
        let is_replica = controller.is_some_and(|owner| !matches!(owner.kind.as_str(), "DaemonSet" | "Node"));
        let is_movable = is_replica && !info.terminating && !has_finished(pod);
        if is_movable && edge_nodes.contains_key(&info.node) && could_run_on_one_of(pod, &cloud_nodes) {
            by_namespace.entry(info.namespace).or_default().push((pod.labels(), info.node));
        }
    }

    let describe = |service: &Service| {
        let spec = service.spec.as_ref().filter(|spec| spec.internal_traffic_policy.as_deref() != Some("Local"))?;
        let selector = spec.selector.as_ref().filter(|selector| !selector.is_empty())?;
        let namespace = service.namespace()?;

        let mut candidates = by_namespace.get(&namespace)?.iter();
        let (_, node) =
            candidates.find(|(labels, _)| selector.iter().all(|(key, value)| labels.get(key) == Some(value)))?;
        let name = service.name_any();
        Some(format!("Service {namespace}/{name} has a pod on the edge node {node}, which cloud nodes cannot reach"))
    };
    services.iter().filter_map(describe).collect()
}

fn could_run_on_one_of(pod: &Pod, nodes: &[&NodeInfo]) -> bool {
    let unscheduled = PodSpec { node_name: None, ..pod.spec.clone().unwrap_or_default() };
    nodes.iter().any(|node| placement::matches_node(&unscheduled, node))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::keys::node::EDGE;

    fn owned_by(kind: &str) -> Value {
        json!([{"apiVersion": "apps/v1", "kind": kind, "name": "dns", "uid": "1", "controller": true}])
    }

    fn is_reported(change_to_pod: Value, change_to_service: Value) -> bool {
        let node = |name: &str, is_edge: &str| {
            let node: k8s_openapi::api::core::v1::Node =
                from_value(json!({"metadata": {"name": name, "labels": {EDGE: is_edge}}})).unwrap();
            NodeInfo::from(node)
        };
        let mut metadata = json!({"namespace": "shop", "name": "dns", "labels": {"app": "dns"}});
        metadata["ownerReferences"] = owned_by("ReplicaSet");
        let mut pod = json!({"metadata": metadata, "spec": {"nodeName": "edge", "containers": []}});
        let mut service = json!({"metadata": metadata, "spec": {"selector": {"app": "dns"}}});
        json_patch::merge(&mut pod, &change_to_pod);
        json_patch::merge(&mut service, &change_to_service);

        let nodes = [node("edge", "true"), node("cloud", "false")];
        !find(&[from_value(service).unwrap()], &nodes, &[from_value(pod).unwrap()]).is_empty()
    }

    #[test]
    fn service_is_reported_only_for_a_pod_that_is_at_the_edge_by_chance() {
        assert!(is_reported(json!({}), json!({})));

        for pod in [
            json!({"spec": {"nodeName": "cloud"}}),
            json!({"spec": {"nodeSelector": {EDGE: "true"}}}),
            json!({"metadata": {"ownerReferences": null}}),
            json!({"metadata": {"ownerReferences": owned_by("DaemonSet")}}),
            json!({"metadata": {"namespace": "other"}}),
            json!({"metadata": {"labels": {"app": "other"}}}),
        ] {
            assert!(!is_reported(pod.clone(), json!({})), "{pod}");
        }
        assert!(!is_reported(json!({}), json!({"spec": {"internalTrafficPolicy": "Local"}})));
    }
}
