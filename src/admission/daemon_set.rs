//! Refuses a write that brings a mistake into a DaemonSet's upgrade annotations.

use serde::Deserialize;

use super::{Metadata, Request, Verdict};
use crate::upgrade::policy::{Annotations, Policy, misplaced_keys};

/// kube-apiserver cuts warnings off at 4 KiB in all.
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
    kind: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
}

fn or_none(map: &Option<Annotations>) -> &Annotations {
    static NONE: Annotations = Annotations::new();
    map.as_ref().unwrap_or(&NONE)
}

impl DaemonSet {
    fn policy(&self) -> Policy {
        Policy::read(or_none(&self.metadata.annotations), self.spec.update_strategy.kind.as_deref())
    }
}

pub(super) fn review(request: &Request<DaemonSet>) -> Verdict {
    let Some(new) = &request.object else { return Verdict::default() };
    let Policy { problems, warnings, .. } = new.policy();
    // A mistake that is already stored must not stop other changes, least of all a finalizer's removal.
    let known = request.old_object.as_ref().map(|old| old.policy().problems).unwrap_or_default();
    let (mut said, fresh): (Vec<_>, Vec<_>) = problems.into_iter().partition(|problem| known.contains(problem));
    let template = &new.spec.template.metadata;
    let elsewhere = [
        ("the pod template's annotations", or_none(&template.annotations)),
        ("the pod template's labels", or_none(&template.labels)),
        ("labels", or_none(&new.metadata.labels)),
    ];
    said.extend(warnings);
    said.extend(misplaced_keys(or_none(&new.metadata.annotations), &elsewhere));
    said.truncate(MAX_WARNINGS);
    let denial = (!fresh.is_empty())
        .then(|| format!("DaemonSet {}/{}: {}", request.namespace, request.name, fresh.join("; and ")));
    Verdict { denial, warnings: said, patch: Vec::new() }
}
