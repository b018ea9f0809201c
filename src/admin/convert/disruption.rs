//! Names the pods that `convert` or `revert` would stop, or keep from starting again.
//!
//! Both change the labels and taints that pods select nodes by. Kubernetes deletes a DaemonSet's pod as soon as its node
//! no longer matches. Any other pod goes on running until its kubelet restarts, which admits every pod anew.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::control_plane::upgrade::placement::{self, Exclusion};
use crate::k8s::{NodeInfo, PodInfo, has_finished};
use crate::keys::{self, NAMESPACE};

/// The annotation of a static pod's mirror pod. A kubelet runs such a pod whatever its node's labels are.
const MIRROR_POD: &str = "kubernetes.io/config.mirror";

#[derive(Clone)]
pub struct NodeChange {
    pub before: NodeInfo,
    pub after: NodeInfo,
    pub restarts_kubelet: bool,
}

/// Returns a warning for each pod that is affected.
pub async fn warnings(client: &Client, changes: &[NodeChange], pods: &[Pod]) -> kube::Result<Vec<String>> {
    let daemon_sets = Api::<DaemonSet>::all(client.clone()).list(&ListParams::default()).await?;
    Ok(find(changes, pods, &daemon_sets.items))
}

fn find(changes: &[NodeChange], pods: &[Pod], daemon_sets: &[DaemonSet]) -> Vec<String> {
    let changes: HashMap<_, _> = changes.iter().map(|change| (&change.before.name, change)).collect();
    let templates: BTreeMap<_, _> = daemon_sets
        .iter()
        .filter_map(|daemon_set| Some((daemon_set.uid()?, daemon_set.spec.as_ref()?.template.spec.as_ref()?)))
        .collect();

    let mut warnings = BTreeSet::new();
    for pod in pods.iter().filter(|pod| !has_finished(pod) && !pod.annotations().contains_key(MIRROR_POD)) {
        let info = PodInfo::from(pod);
        let (Some(change), Some(spec)) = (changes.get(&info.node), &pod.spec) else { continue };
        if info.namespace == NAMESPACE || info.terminating {
            continue;
        }

        let template = info.daemon_set.as_ref().and_then(|owner| templates.get(owner.uid.as_str()));
        let effect = template.and_then(|template| effect_on_daemon_set(template, change));
        if let Some(effect) = effect.or_else(|| effect_of_restart(spec, change)) {
            warnings.insert(format!("pod {}/{} on {} {effect}", info.namespace, info.name, info.node));
        }
    }
    warnings.into_iter().collect()
}

fn effect_on_daemon_set(template: &PodSpec, change: &NodeChange) -> Option<String> {
    let exclusion = placement::exclusion(template, &change.after);
    if exclusion == placement::exclusion(template, &change.before) {
        return None;
    }

    match exclusion? {
        Exclusion::NotSelected => Some("will be deleted, because its DaemonSet will no longer select the node".into()),
        Exclusion::Tainted(_) => Some(format!(
            "keeps running, but cannot be replaced until its DaemonSet tolerates the taint {}",
            keys::node::EDGE_TAINT
        )),
        Exclusion::Unhealthy(_) => None,
    }
}

fn effect_of_restart(spec: &PodSpec, change: &NodeChange) -> Option<String> {
    let [matched, will_match] = [&change.before, &change.after].map(|node| placement::matches_node(spec, node));
    let when = match (matched, will_match) {
        (true, true) => return None,
        _ if change.restarts_kubelet => "when this run restarts the kubelet",
        (true, false) => "when the kubelet next restarts",
        (false, _) => return None,
    };
    Some(format!("may be stopped {when}, because the node does not match its node selector or affinity"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The warning for a pod that selects `ring=a`, on a node whose label changes from `before` to `after`.
    fn warning(before: &str, after: &str, restarts_kubelet: bool, owners: Value) -> String {
        let spec = json!({"nodeSelector": {"ring": "a"}, "containers": []});
        let daemon_set = json!({"metadata": {"uid": "1"}, "spec": {"selector": {}, "template": {"spec": spec}}});
        let mut pod =
            json!({"metadata": {"namespace": "shop", "name": "till", "ownerReferences": owners}, "spec": spec});
        pod["spec"]["nodeName"] = "n".into();

        let node = |ring: &str| NodeInfo {
            name: "n".into(),
            labels: [("ring".into(), ring.into())].into(),
            ..Default::default()
        };
        let change = NodeChange { before: node(before), after: node(after), restarts_kubelet };
        find(&[change], &[from_value(pod).unwrap()], &[from_value(daemon_set).unwrap()]).concat()
    }

    #[test]
    fn pod_is_named_only_if_this_run_affects_it() {
        let owned =
            json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "till", "uid": "1", "controller": true}]);

        assert!(warning("a", "b", false, owned.clone()).starts_with("pod shop/till on n will be deleted"));
        assert!(warning("a", "b", false, json!([])).contains("when the kubelet next restarts"));
        assert!(warning("b", "b", true, json!([])).contains("when this run restarts the kubelet"));
        assert_eq!(warning("b", "b", false, json!([])), "");
        assert_eq!(warning("a", "a", true, owned), "");
    }
}
