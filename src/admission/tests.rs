use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Refusal, Request, Verdict, daemon_set, service};

fn answer<K: serde::de::DeserializeOwned>(
    body: &[u8],
    decide: fn(&Request<K>) -> Verdict,
) -> Result<(&'static str, Value), Refusal> {
    let request = Request::read(body)?;
    let verdict = decide(&request);
    Ok((verdict.label(), json!(verdict.answer(request.uid))))
}

fn body(old: Value, new: Value) -> Vec<u8> {
    let request = json!({"uid": "u", "namespace": "shop", "name": "till", "oldObject": old, "object": new});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).to_string().into()
}

fn service(annotation: Option<&str>, ports: Value) -> Value {
    let annotations = annotation.map(|value| json!({"holdfast.dev/keep-node-ports": value}));
    json!({"metadata": {"annotations": annotations}, "spec": {"type": "NodePort", "ports": ports}})
}

fn daemon_set(strategy: &str, budget: &str) -> Value {
    let annotations =
        json!({"apps.openyurt.io/upgrade-strategy": strategy, "apps.openyurt.io/max-unavailable": budget});
    json!({"metadata": {"annotations": annotations}, "spec": {"updateStrategy": {"type": "OnDelete"}}})
}

#[test]
fn patch_adds_only_the_missing_node_ports() {
    let old = service(
        None,
        json!([{"name": "a", "port": 1, "nodePort": 30001}, {"name": "b", "port": 2, "nodePort": 30002}]),
    );
    let new = service(None, json!([{"name": "a", "port": 1, "nodePort": 30001}, {"name": "c", "port": 2}]));
    let (_, review) = answer(&body(old.clone(), new), service::review).unwrap();
    let patch = BASE64_STANDARD.decode(review["response"]["patch"].as_str().unwrap()).unwrap();
    let expected = json!([{"op": "add", "path": "/spec/ports/1/nodePort", "value": 30002}]);
    assert_eq!(serde_json::from_slice::<Value>(&patch).unwrap(), expected);

    let (_, review) = answer(&body(old.clone(), old), service::review).unwrap();
    assert_eq!(review["response"], json!({"uid": "u", "allowed": true}));
}

#[test]
fn only_false_opts_out() {
    for (value, label, warns) in [(" False\n", "allowed", false), ("TRUE", "patched", false), ("no", "patched", true)] {
        let (old, new) =
            (service(None, json!([{"port": 1, "nodePort": 30001}])), service(Some(value), json!([{"port": 1}])));
        let (verdict, review) = answer(&body(old, new), service::review).unwrap();
        assert_eq!((verdict, review["response"]["warnings"].is_array()), (label, warns), "{value}");
    }
}

#[test]
fn stored_mistake_is_a_warning_and_a_new_one_a_denial() {
    let verdict = |old, new| answer(&body(old, new), daemon_set::review).unwrap();
    assert_eq!(verdict(daemon_set("soon", "1"), daemon_set("soon", "2")).0, "warned");
    assert_eq!(verdict(daemon_set("soon", "1"), Value::Null).0, "allowed");
    let (label, review) = verdict(daemon_set("soon", "1"), daemon_set("soon", "-1"));
    let message = review["response"]["status"]["message"].as_str().unwrap();
    assert!(
        label == "denied" && message.starts_with("DaemonSet shop/till: apps.openyurt.io/max-unavailable"),
        "{message}"
    );
}

#[test]
fn mangled_reviews_get_an_answer_or_a_400() {
    let ports = json!([{"name": "a", "port": 1, "targetPort": "x", "nodePort": 30001}]);
    let whole = body(service(None, ports), service(Some("true"), json!([{"port": 1}])));
    let (mut random, mut refused) = (fastrand::Rng::with_seed(7), 0);
    for _ in 0..5000 {
        let mut mangled = whole.clone();
        mangled[random.usize(..whole.len())] = *random.choice(b"\"{}[]:,0-9e\\\xff").unwrap();
        match answer(&mangled, service::review) {
            Ok((_, review)) => assert_eq!(review["response"]["allowed"], true),
            Err(refusal) => refused += usize::from(refusal.code == 400),
        }
    }
    assert!(refused > 1000);
}
