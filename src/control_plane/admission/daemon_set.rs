//! The webhook that validates a DaemonSet's upgrade annotations.
//!
//! It denies a write that introduces an invalid value. It only warns about a value that was already invalid, and about
//! a key that is misspelled or in the wrong place. The rules themselves are in [`Policy`].

use serde::Deserialize;

use super::{Metadata, Request, Verdict};
use crate::keys;
use crate::upgrade_api::policy::{Policy, Workload, ignored_key_warnings, ignored_pin_warnings, split_numbers};

/// kube-apiserver truncates a response's warnings at 4 KiB in total.
const MAX_WARNINGS: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct DaemonSet {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    update_strategy: UpdateStrategy,
    template: Template,
}

#[derive(Default, Deserialize)]
struct UpdateStrategy {
    #[serde(rename = "type")]
    strategy_type: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
}

impl DaemonSet {
    fn policy(&self, namespace: &str) -> Policy {
        let update_type = self.spec.update_strategy.strategy_type.as_deref();
        let pin_label = self.spec.template.metadata.labels().get(keys::pod::PIN_REVISION).map(String::as_str);
        Policy::from_annotations(self.metadata.annotations(), Workload { namespace, update_type, pin_label })
    }
}

pub(super) fn review(request: &Request<DaemonSet>) -> Verdict {
    let Some(new) = &request.object else { return Verdict::default() };
    let policy = new.policy(&request.namespace);

    // A problem that is already stored must not block other changes, such as the removal of a finalizer.
    let stored_problems =
        request.old_object.as_ref().map(|old| old.policy(&request.namespace).problems).unwrap_or_default();
    let (mut old_problems, mut new_problems): (Vec<_>, Vec<_>) =
        policy.problems.into_iter().partition(|problem| stored_problems.contains(problem));

    let annotations = new.metadata.annotations();
    for (key, problem) in split_numbers(annotations) {
        let stored = request.old_object.as_ref().and_then(|old| old.metadata.annotations().get(key));
        if stored == annotations.get(key) {
            old_problems.push(problem);
        } else {
            new_problems.push(problem);
        }
    }

    let template = &new.spec.template.metadata;
    let wrong_places = [
        ("the pod template's annotations", template.annotations()),
        ("the pod template's labels", template.labels()),
        ("labels", new.metadata.labels()),
    ];
    let mut warnings = old_problems;
    warnings.extend(policy.warnings);
    warnings.extend(ignored_key_warnings(annotations, &wrong_places));
    let all_places = [&wrong_places[..], &[("annotations", annotations)]].concat();
    warnings.extend(ignored_pin_warnings(template.labels(), &all_places));
    warnings.truncate(MAX_WARNINGS);

    let mut verdict = Verdict { warnings, ..Default::default() };
    if !new_problems.is_empty() {
        let problems = new_problems.join("; and ");
        verdict.denial = Some(format!("DaemonSet {}/{}: {problems}", request.namespace, request.name));
    }
    verdict
}
