//! Each check of `holdfast doctor`, by breaking that thing.

use super::{scene, until_well};
use crate::harness::*;

const SYSTEM: &str = "kubectl -n holdfast-system";

pub fn findings() -> Vec<Value> {
    serde_json::from_str(&sh("holdfast doctor -o json").run().out).unwrap_or_default()
}

/// Waits until one run has every finding, each as `CHECK STATUS` and parts of its message and cure.
#[track_caller]
fn until_finds(wanted: &[(&str, &str, &str)]) {
    let has = |findings: &[Value], (head, message, cure): &(&str, &str, &str)| {
        findings.iter().any(|found| {
            format!("{} {}", text(&found["check"]), text(&found["status"])) == *head
                && text(&found["message"]).contains(message)
                && text(&found["cure"]).contains(cure)
        })
    };
    let lacking = || {
        let mut findings = findings();
        findings.retain(|finding| finding["status"] != "ok");
        (wanted.iter().filter(|one| !has(&findings, one)).collect::<Vec<_>>(), json!(findings).to_string())
    };
    until(lacking, |(lacking, _)| lacking.is_empty());
}

/// Changes an object by a JSON patch, until the result is dropped.
fn breaking(object: &str, path: &str, value: Value) -> Undo {
    let was = sh(format!("{SYSTEM} get {object} -o json")).json().pointer(path).unwrap().clone();
    let set = |value| {
        format!(
            "{SYSTEM} patch {object} --field-manager helm --type json -p '{}'",
            json!([{"op": "replace", "path": path, "value": value}])
        )
    };
    sh(set(value)).ok();
    Undo(set(was))
}

#[test]
fn faults_of_nodes_and_rollouts_are_named_with_their_cure() {
    let scene = scene(None);
    let (node, other) = (&scene.nodes[0], &scene.nodes[1]);
    until_well();
    assert_has(&sh("holdfast doctor").exits(4), "Cure: run holdfast gateway");

    let _inhibit = other.inhibit("forgotten");
    sh(format!("touch -d '3 days ago' {}", other.file("/var/lib/holdfast/inhibit/test").display())).ok();
    let twin = json!({"addresses": [{"type": "InternalIP", "address": node.ip()}], "conditions": [{"type": "Ready", "status": "True"}]});
    let set = Set::start_on(&scene, &scene.nodes[..1], json!({STRATEGY: "auto"}));
    set.patch(json!({"containers": [{"name": "main", "command": ["false"]}]}));
    scene.sh("kubectl create deployment yurt-manager --image lab.local/box:1").ok();
    until_finds(&[
        ("inhibits warning", &other.0, "--force"),
        ("rollouts failed", "till is halted", "rollout undo"),
        ("controllers failed", "yurt-manager", "scale it to zero"),
        ("kubelets warning", &node.0, "gateway"),
    ]);
    scene.sh("kubectl delete deployment/yurt-manager daemonset/till").ok();

    let _twin = fake_node(
        json!({"metadata": {"name": "twin", "labels": {"openyurt.io/is-edge-worker": "true"}}, "status": twin}),
    );
    until_finds(&[("sessions failed", "twin", "agent"), ("addresses warning", "twin", "=Hostname")]);
}

#[test]
fn faults_of_the_installation_are_named_with_their_cure() {
    let scene = scene(None);
    let (hooks, servers) = ("validatingwebhookconfiguration/holdfast", "deployment/holdfast-server");
    {
        let _api = breaking("apiservice/v1.holdfast.dev", "/spec/service/port", 1.into());
        let _hook = breaking(hooks, "/webhooks/1/clientConfig/service/port", 1.into());
        let _other =
            breaking("mutatingwebhookconfiguration/holdfast", "/webhooks/1/clientConfig/service/port", 1.into());
        until_finds(&[
            ("api failed", "does not answer", "port 8443"),
            ("webhooks failed", "for DaemonSets", "port 8443"),
            ("webhooks failed", "for Services", "port 8443"),
            ("sessions unknown", "do not answer", ""),
        ]);
    }
    {
        // Without its rights the leader cannot put the caBundle right.
        let _rights = breaking("clusterrolebinding/holdfast-server", "/subjects/0/name", "nobody".into());
        until_finds(&[("rbac failed", "get pods", "holdfast install")]);
        sh(format!(r#"kubectl patch {hooks} --type json -p '[{{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}}]'"#)).ok();
        until_finds(&[("webhooks failed", "wrong caBundle", "leading server")]);
    }

    // While the Deployment is paused, its template can be wrong with no server restarted.
    sh(format!("{SYSTEM} rollout pause {servers}")).ok();
    let unmount = r#"{"spec": {"paused": null, "template": {"spec": {"volumes": null}}}}"#;
    let resume = Undo(format!("{SYSTEM} patch {servers} -p '{unmount}'"));
    let image = breaking(servers, "/spec/template/spec/containers/0/image", "other".into());
    let mount = json!({"spec": {"template": {"spec": {"volumes": [{"name": "tls", "secret": {"secretName": scene.namespace}}]}}}});
    sh(format!("{SYSTEM} patch {servers} -p '{mount}'")).ok();
    until_finds(&[
        ("versions warning", "image other", "holdfast install"),
        ("certificates failed", "cannot use", "renew"),
    ]);

    let (mut ca, key) = (
        rcgen::CertificateParams::new(["holdfast.holdfast-system.svc".into()]).unwrap(),
        rcgen::KeyPair::generate().unwrap(),
    );
    ca.not_after = time::OffsetDateTime::now_utc() + time::Duration::days(3);
    let (pem, metadata) =
        (ca.self_signed(&key).unwrap().pem(), json!({"name": scene.namespace, "namespace": "holdfast-system"}));
    let files = json!({"tls.crt": pem, "ca.crt": pem, "tls.key": key.serialize_pem()});
    scene.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": files}));
    let settings = |address: &str| {
        format!(r#"{SYSTEM} patch configmap holdfast-settings -p '{{"data": {{"tunnel-address": {address}}}}}'"#)
    };
    sh(settings(r#""localhost,10.77.0.21""#)).ok();
    let address = Undo(settings("null"));
    until_finds(&[
        ("certificates warning", "expires at", "renew"),
        ("certificates failed", "agents dial localhost", "with that name"),
    ]);
    drop((address, image, resume));
    until_well();
}
