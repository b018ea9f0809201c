//! Upgrades in a namespace where a webhook adds an init container to every pod.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::harness::*;

/// The opt-out is that of the OpenTelemetry Operator.
fn inject(review: Value, honors_opt_out: bool) -> Value {
    let request = &review["request"];
    let has_opted_out =
        request["object"]["metadata"]["annotations"]["instrumentation.opentelemetry.io/inject-java"] == "false";
    let add =
        json!({"op": "add", "path": "/spec/initContainers", "value": [{"name": "agent", "image": "lab.local/box:1"}]});
    let patch = if has_opted_out && honors_opt_out { json!([]) } else { json!([add]) };

    respond_with(&review, &patch)
}

pub(super) fn respond_with(review: &Value, patch: &Value) -> Value {
    let patch = BASE64_STANDARD.encode(patch.to_string());
    let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

/// Webhooks run in the order of their configurations' names, which start with `prefix`.
pub(super) fn register_injector(env: &TestEnv, prefix: &str, respond: fn(Value) -> Value) {
    let ca_bundle = BASE64_STANDARD.encode(std::fs::read(lab_dir().join("pki/ca.crt")).unwrap());
    let webhook = json!({
        "name": "injector.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": https::serve_json(respond), "caBundle": ca_bundle},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": env.namespace}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
    });
    let (kind, name) = ("MutatingWebhookConfiguration", format!("{prefix}{}", env.namespace));
    let api_version = "admissionregistration.k8s.io/v1";
    env.apply(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "webhooks": [webhook]}));
    env.afterwards(format!("kubectl delete {kind} {name}"));
    env.sh("kubectl run probe --image none --dry-run=server -o json").wait_for_output("initContainers");
}

#[test]
fn pull_pod_opts_out_of_a_common_injector() {
    let env = TestEnv::with_nodes(1);
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    register_injector(&env, "", |review| inject(review, true));

    till.set_image("box:2");
    till.wait_for_image(&env.nodes[0], "box:2");
}

#[test]
fn rejected_pull_pod_is_explained_and_the_upgrade_can_do_without_it() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    register_injector(&env, "", |review| inject(review, false));

    till.set_image("box:2");
    let status = till.wait_for_status(node, "a mutating webhook may have added a container");
    assert_has(&status, "holdfast.dev/pre-pull=false");
    env.sh("kubectl annotate daemonset till holdfast.dev/pre-pull=never").fails_with(r#"use "true" or "false""#);

    till.annotate("holdfast.dev/pre-pull=false");
    till.wait_for_image(node, "box:2");
}

#[test]
fn pinned_pod_keeps_what_a_webhook_injects_before_or_after_holdfasts() {
    for prefix in ["0-a-", "z-"] {
        let env = TestEnv::with_nodes(1);
        let node = &env.nodes[0];
        let till = DaemonSet::start_pinned(&env, json!({STRATEGY: "ota"}));
        register_injector(&env, prefix, |review| inject(review, true));
        till.set_image("box:2");
        till.wait_for_status(node, "Available");

        let pod = till.delete_pod(node);
        assert_eq!((image_of(&pod), &pod["spec"]["initContainers"][0]["name"]), ("box:1".into(), &json!("agent")));
        env.sh(format!("holdfast upgrade till --node {node} --wait --timeout 2m")).ok();
        env.sh(format!("holdfast rollback till --node {node} --wait --timeout 2m")).ok();
        assert_eq!(array(&till.pod(node)["spec"]["initContainers"]).len(), 1);
    }
}
