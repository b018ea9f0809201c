//! Whether a DaemonSet wants a pod on a node. Its status cannot say: that freezes while Kubernetes' controller is away.

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint};
use kube::ResourceExt;

use crate::cluster::tolerates;

/// Kubernetes' own taints come and go with a node's health, so they only put the pod off.
const PASSING_TAINTS: [&str; 2] = ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"];

pub fn selects(template: &PodSpec, node: &Node) -> bool {
    let affinity = template.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let bars = |Taint { key, effect, value, .. }: &Taint| {
        let value = value.as_deref().unwrap_or_default();
        effect != "PreferNoSchedule"
            && !PASSING_TAINTS.iter().any(|prefix| key.starts_with(prefix))
            && !template.tolerations.iter().flatten().any(|toleration| tolerates(toleration, key, effect, value))
    };
    template.node_name.as_ref().is_none_or(|name| name.is_empty() || *name == node.name_any())
        && template.node_selector.iter().flatten().all(|(key, value)| node.labels().get(key) == Some(value))
        && required.is_none_or(|required| required.node_selector_terms.iter().any(|term| fits(term, node)))
        && !node.spec.iter().flat_map(|spec| &spec.taints).flatten().any(bars)
}

fn fits(term: &NodeSelectorTerm, node: &Node) -> bool {
    let labels = term.match_expressions.iter().flatten().map(|wanted| meets(wanted, node.labels().get(&wanted.key)));
    // The name is the only field that a term may ask about.
    let fields = term.match_fields.iter().flatten().map(|wanted| meets(wanted, node.metadata.name.as_ref()));
    labels.chain(fields).reduce(|all, met| all && met).unwrap_or(false)
}

/// An operator that is not known here is met, since a node that is wrongly given up on frees budget.
fn meets(wanted: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = wanted.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match wanted.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    fn selects(template: &Value, taints: Value) -> bool {
        let metadata = json!({"name": "shop-1", "labels": {"ring": "canary", "cores": "4"}});
        let node = from_value(json!({"metadata": metadata, "spec": {"taints": taints}})).unwrap();
        super::selects(&from_value(template.clone()).unwrap(), &node)
    }

    fn requiring(terms: Value) -> Value {
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    }

    #[test]
    fn name_selector_and_one_whole_term_must_match() {
        let label = |key, operator, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        let term = |all: &[&Value]| json!({"matchExpressions": all});
        let one = |key, operator, values| requiring(json!([term(&[&label(key, operator, values)])]));
        let named = |name| requiring(json!([{"matchFields": [label("metadata.name", "In", &[name])]}]));
        let (yes, no) = (label("ring", "Exists", &[]), label("gpu", "Exists", &[]));
        for (selecting, other) in [
            (json!({"nodeName": "shop-1"}), json!({"nodeName": "shop-2"})),
            (json!({"nodeSelector": {"ring": "canary"}}), json!({"nodeSelector": {"ring": "canary", "gpu": ""}})),
            (json!({}), requiring(json!([{}]))),
            (requiring(json!([term(&[&no]), term(&[&yes])])), requiring(json!([term(&[&yes, &no])]))),
            (named("shop-1"), named("shop-2")),
            (one("ring", "In", &["early", "canary"]), one("gpu", "In", &[""])),
            (one("gpu", "NotIn", &[""]), one("ring", "NotIn", &["canary"])),
            (one("gpu", "DoesNotExist", &[]), one("ring", "DoesNotExist", &[])),
            (one("cores", "Gt", &["3"]), one("cores", "Gt", &["4"])),
            (one("cores", "Lt", &["10"]), one("ring", "Lt", &["10"])),
        ] {
            assert!(selects(&selecting, json!([])), "{selecting}");
            assert!(!selects(&other, json!([])), "{other}");
        }
    }

    #[test]
    fn only_a_lasting_taint_that_is_not_tolerated_bars_the_pod() {
        let taint = |key, effect| json!([{"key": key, "value": "yes", "effect": effect}]);
        assert!(selects(&json!({}), taint("node.kubernetes.io/unreachable", "NoSchedule")));
        assert!(selects(&json!({}), taint("retired", "PreferNoSchedule")));
        for (toleration, enough) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "retired", "value": "yes", "effect": "NoSchedule"}), true),
            (json!({"key": "retired"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"operator": "Exists", "effect": "NoExecute"}), false),
        ] {
            let template = json!({"tolerations": [toleration]});
            assert_eq!(selects(&template, taint("retired", "NoSchedule")), enough, "{template}");
        }
    }
}
