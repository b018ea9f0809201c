//! `holdfast rollout pause` and `resume` set and remove the annotation that pauses a rollout, with the user's own
//! permission to patch the DaemonSet.

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::cli::kube_flags::Scope;
use crate::cli::output::{note, say};
use crate::keys::daemon_set::PAUSED;
use crate::upgrade_api::policy::{Policy, Strategy};

pub async fn set_paused(scope: &Scope, daemon_set: DaemonSet, paused: bool) -> anyhow::Result<()> {
    let name = daemon_set.name_any();
    let policy = Policy::of(&daemon_set);
    if paused && policy.strategy != Some(Strategy::Auto) {
        note(&format!(
            "DaemonSet {name} is upgraded only on request, and a pause stops no request. \
             To withdraw those that are pending, run holdfast upgrade {name} --all-nodes --cancel."
        ));
    }

    // `None` becomes `null`, which removes the annotation.
    let patch = json!({"metadata": {"annotations": {PAUSED: paused.then_some("true")}}});
    let api = Api::<DaemonSet>::namespaced(scope.client.clone(), &daemon_set.namespace().unwrap_or_default());
    api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;

    let result = match (policy.paused, paused) {
        (false, true) => "paused",
        (true, true) => "was already paused",
        (true, false) => "resumed",
        (false, false) => "was not paused",
    };
    say(&format!("daemonset/{name} {result}"));
    Ok(())
}
