//! Decides whether Kubernetes would start a DaemonSet's pod on a node, from the pod template and the Node.
//!
//! The controller asks before it deletes a pod, because a node can keep a running pod that it would not get again. It
//! also asks when a deleted pod is not replaced: the node keeps its share of the budget only while the DaemonSet
//! selects it. The DaemonSet's status cannot tell, because it freezes while kube-controller-manager is down.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration};

use crate::k8s::{NodeInfo, OFFLINE_TAINTS, tolerates};

/// Kubernetes' own taints come and go with a node's health, so they only delay the pod.
const TRANSIENT_TAINT_PREFIXES: [&str; 2] = ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"];
/// Under these, a kubelet rejects every new pod that is not critical, whatever the pod tolerates.
const PRESSURE_TAINTS: [&str; 2] = ["node.kubernetes.io/disk-pressure", "node.kubernetes.io/pid-pressure"];
const CRITICAL_PRIORITY_CLASSES: [&str; 2] = ["system-node-critical", "system-cluster-critical"];

/// Why a node would get no new pod. Each taint is written as `KEY:EFFECT`.
#[derive(Debug, PartialEq)]
pub enum Exclusion {
    /// The DaemonSet wants no pod on the node, so Kubernetes also removes the one that runs there.
    NotSelected,
    /// The node keeps its running pod, but has a taint that keeps a new one off.
    Tainted(String),
    /// The same, for a taint that Kubernetes removes when the node has recovered.
    Unhealthy(String),
}

/// Why a pod of this template would not start on `node` now, or `None` if it would.
pub fn exclusion(template: &PodSpec, node: &NodeInfo) -> Option<Exclusion> {
    if !matches_node(template, node) {
        return Some(Exclusion::NotSelected);
    }

    let mut exclusions = node.taints.iter().filter_map(|taint| exclusion_by(taint, template));
    let first = exclusions.next()?;
    // A lasting cause says more than one that will pass.
    let is_lasting = |exclusion: &Exclusion| !matches!(exclusion, Exclusion::Unhealthy(_));
    Some(if is_lasting(&first) { first } else { exclusions.find(is_lasting).unwrap_or(first) })
}

/// Whether a DaemonSet with this pod template runs a pod on `node`, now or once the node is healthy.
pub fn selects(template: &PodSpec, node: &NodeInfo) -> bool {
    matches!(exclusion(template, node), None | Some(Exclusion::Unhealthy(_)))
}

/// Whether `node` has the name and the labels that the pod requires.
pub fn matches_node(spec: &PodSpec, node: &NodeInfo) -> bool {
    let name_matches = spec.node_name.as_ref().is_none_or(|name| name.is_empty() || name == node.name.as_str());

    let mut selector = spec.node_selector.iter().flatten();
    let selector_matches = selector.all(|(key, value)| node.labels.get(key) == Some(value));

    name_matches && selector_matches && affinity_matches(spec, node)
}

/// The tolerations of a DaemonSet's pod: those that Kubernetes gives every such pod, and then the template's.
pub fn tolerations(template: &PodSpec) -> Vec<Toleration> {
    let mut no_schedule = vec!["node.kubernetes.io/unschedulable", "node.kubernetes.io/memory-pressure"];
    no_schedule.extend(PRESSURE_TAINTS);
    if template.host_network == Some(true) {
        no_schedule.push("node.kubernetes.io/network-unavailable");
    }

    let toleration = |key: &str, effect: &str| Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        effect: Some(effect.into()),
        ..Default::default()
    };
    let mut all: Vec<_> = OFFLINE_TAINTS.iter().map(|key| toleration(key, "NoExecute")).collect();
    all.extend(no_schedule.iter().map(|key| toleration(key, "NoSchedule")));
    all.extend(template.tolerations.iter().flatten().cloned());
    all
}

/// Whether the node's kubelet admits only critical pods.
pub fn is_under_pressure(node: &NodeInfo) -> bool {
    node.taints.iter().any(is_pressure)
}

pub fn is_critical(template: &PodSpec) -> bool {
    template.priority_class_name.as_deref().is_some_and(|class| CRITICAL_PRIORITY_CLASSES.contains(&class))
}

fn is_pressure(taint: &Taint) -> bool {
    PRESSURE_TAINTS.contains(&taint.key.as_str())
}

fn exclusion_by(taint: &Taint, template: &PodSpec) -> Option<Exclusion> {
    let value = taint.value.as_deref().unwrap_or_default();
    let is_tolerated = taint.effect == "PreferNoSchedule"
        || tolerations(template).iter().any(|toleration| tolerates(toleration, &taint.key, &taint.effect, value));
    let kubelet_rejects = is_pressure(taint) && !is_critical(template);
    if is_tolerated && !kubelet_rejects {
        return None;
    }

    let name = format!("{}:{}", taint.key, taint.effect);
    let is_transient = TRANSIENT_TAINT_PREFIXES.iter().any(|prefix| taint.key.starts_with(prefix));
    Some(match taint.effect.as_str() {
        _ if is_transient => Exclusion::Unhealthy(name),
        "NoExecute" => Exclusion::NotSelected,
        _ => Exclusion::Tainted(name),
    })
}

fn affinity_matches(template: &PodSpec, node: &NodeInfo) -> bool {
    let affinity = template.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    required.is_none_or(|required| required.node_selector_terms.iter().any(|term| term_matches(term, node)))
}

fn term_matches(term: &NodeSelectorTerm, node: &NodeInfo) -> bool {
    let on_labels = term.match_expressions.as_deref().unwrap_or_default();
    let on_fields = term.match_fields.as_deref().unwrap_or_default();
    // As in Kubernetes, an empty term matches no node.
    if on_labels.is_empty() && on_fields.is_empty() {
        return false;
    }

    let label = |key| node.labels.get(key).map(String::as_str);
    let labels_match = on_labels.iter().all(|requirement| is_met(requirement, label(&requirement.key)));
    // The name is the only field that a term may refer to.
    let fields_match = on_fields.iter().all(|requirement| is_met(requirement, Some(node.name.as_str())));
    labels_match && fields_match
}

fn is_met(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let parse = |text: Option<&str>| text?.parse::<i64>().ok();
    let value_and_bound = parse(value).zip(parse(values.first().map(String::as_str)));
    let is_listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));

    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => value_and_bound.is_some_and(|(value, bound)| value > bound),
        "Lt" => value_and_bound.is_some_and(|(value, bound)| value < bound),
        // An unknown operator counts as met, because wrongly concluding that no pod will come would free budget.
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use serde_json::{Value, from_value, json};

    use super::{Exclusion, NodeInfo, exclusion};

    fn node(taints: Value) -> NodeInfo {
        let metadata = json!({"name": "shop-1", "labels": {"ring": "canary", "cores": "4"}});
        from_value::<Node>(json!({"metadata": metadata, "spec": {"taints": taints}})).unwrap().into()
    }

    fn selects(template: &Value, taints: Value) -> bool {
        super::selects(&from_value(template.clone()).unwrap(), &node(taints))
    }

    #[test]
    fn new_pod_starts_only_where_the_daemon_set_controller_and_the_kubelet_both_allow_it() {
        let tolerant = json!({"tolerations": [{"operator": "Exists"}]});
        let critical = json!({"priorityClassName": "system-node-critical"});
        for (template, key, starts) in [
            (json!({}), "unschedulable", true),
            (json!({}), "memory-pressure", true),
            (json!({}), "not-ready", false),
            (json!({}), "network-unavailable", false),
            (json!({"hostNetwork": true}), "network-unavailable", true),
            (tolerant.clone(), "disk-pressure", false),
            (tolerant, "pid-pressure", false),
            (critical, "disk-pressure", true),
        ] {
            let key = format!("node.kubernetes.io/{key}");
            let node = node(json!([{"key": key, "effect": "NoSchedule"}]));
            let expected = (!starts).then(|| Exclusion::Unhealthy(format!("{key}:NoSchedule")));
            assert_eq!(exclusion(&from_value(template.clone()).unwrap(), &node), expected, "{template}");
        }

        let taints = ["node.kubernetes.io/not-ready", "retired"].map(|key| json!({"key": key, "effect": "NoSchedule"}));
        let expected = Exclusion::Tainted("retired:NoSchedule".into());
        assert_eq!(exclusion(&Default::default(), &node(json!(taints))), Some(expected));
    }

    fn requiring(terms: Value) -> Value {
        json!({
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}},
            },
        })
    }

    #[test]
    fn node_name_selector_and_one_whole_affinity_term_must_match() {
        let label = |key, operator, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        let term = |all: &[&Value]| json!({"matchExpressions": all});
        let one = |key, operator, values| requiring(json!([term(&[&label(key, operator, values)])]));
        let named = |name| requiring(json!([{"matchFields": [label("metadata.name", "In", &[name])]}]));
        let (met, unmet) = (label("ring", "Exists", &[]), label("gpu", "Exists", &[]));
        for (matching, not_matching) in [
            (json!({"nodeName": "shop-1"}), json!({"nodeName": "shop-2"})),
            (json!({"nodeSelector": {"ring": "canary"}}), json!({"nodeSelector": {"ring": "canary", "gpu": ""}})),
            (json!({}), requiring(json!([{}]))),
            (requiring(json!([term(&[&unmet]), term(&[&met])])), requiring(json!([term(&[&met, &unmet])]))),
            (named("shop-1"), named("shop-2")),
            (one("ring", "In", &["early", "canary"]), one("gpu", "In", &[""])),
            (one("gpu", "NotIn", &[""]), one("ring", "NotIn", &["canary"])),
            (one("gpu", "DoesNotExist", &[]), one("ring", "DoesNotExist", &[])),
            (one("cores", "Gt", &["3"]), one("cores", "Gt", &["4"])),
            (one("cores", "Lt", &["10"]), one("ring", "Lt", &["10"])),
        ] {
            assert!(selects(&matching, json!([])), "{matching}");
            assert!(!selects(&not_matching, json!([])), "{not_matching}");
        }
    }

    #[test]
    fn only_an_untolerated_permanent_taint_excludes_the_node() {
        let taint = |key, effect| json!([{"key": key, "value": "yes", "effect": effect}]);
        assert!(selects(&json!({}), taint("node.kubernetes.io/unreachable", "NoSchedule")));
        assert!(selects(&json!({}), taint("retired", "PreferNoSchedule")));
        for (toleration, is_tolerated) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "retired", "value": "yes", "effect": "NoSchedule"}), true),
            (json!({"key": "retired"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"operator": "Exists", "effect": "NoExecute"}), false),
        ] {
            let template = json!({"tolerations": [toleration]});
            assert_eq!(selects(&template, taint("retired", "NoSchedule")), is_tolerated, "{template}");
        }
    }
}
