//! Each check of `holdfast doctor`, by breaking that thing.

use super::{installed, wait_until_healthy};
use crate::harness::doctor::wait_for_findings;
use crate::harness::*;

/// Changes an object by a JSON patch, until the result is dropped.
fn breaking(object: &str, path: &str, value: Value) -> Cleanup {
    let was = sh(format!("{SYSTEM} get {object} -o json")).json().pointer(path).unwrap().clone();
    let set = |value| {
        format!(
            "{SYSTEM} patch {object} --field-manager helm --type json -p '{}'",
            json!([{"op": "replace", "path": path, "value": value}])
        )
    };
    sh(set(value)).ok();
    Cleanup(set(was))
}

#[test]
fn faults_of_nodes_and_rollouts_are_named_with_a_fix() {
    let env = installed(TestEnv::exclusive());
    let (node, other) = (&env.nodes[0], &env.nodes[1]);
    wait_until_healthy();
    assert_has(&sh("holdfast doctor").exits(4), "Suggested fix: kube-apiserver runs on no node; run holdfast gateway");

    let _inhibit = other.inhibit("forgotten");
    sh(format!("touch -d '3 days ago' {}", other.file("/var/lib/holdfast/inhibit/test").display())).ok();
    let twin = json!({
        "addresses": [{"type": "InternalIP", "address": node.ip()}],
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    let till = DaemonSet::start_on(&env, &env.nodes[..1], json!({STRATEGY: "auto"}));
    till.patch_pod_spec(json!({"containers": [{"name": "main", "command": ["false"]}]}));
    env.sh("kubectl create deployment yurt-manager --image lab.local/box:1").ok();
    wait_for_findings(&[
        ("inhibits warning", &other.0, "--force"),
        ("rollouts failed", "till is halted, because its newest revision has failed", "rollout undo"),
        ("controllers failed", "yurt-manager", "scale it to zero"),
        ("kubelets warning", &node.0, "gateway"),
    ]);
    env.sh("kubectl delete deployment/yurt-manager daemonset/till").ok();

    let _twin = fake_node(
        json!({"metadata": {"name": "twin", "labels": {"openyurt.io/is-edge-worker": "true"}}, "status": twin}),
    );
    wait_for_findings(&[("sessions failed", "twin", "agent"), ("addresses warning", "twin", "=Hostname")]);
}

#[test]
fn faults_of_the_installation_are_named_with_a_fix() {
    let env = installed(TestEnv::exclusive());
    let (webhooks, servers) = ("validatingwebhookconfiguration/holdfast", "deployment/holdfast-server");
    {
        let _api = breaking("apiservice/v1.holdfast.dev", "/spec/service/port", 1.into());
        let _hook = breaking(webhooks, "/webhooks/1/clientConfig/service/port", 1.into());
        let _other =
            breaking("mutatingwebhookconfiguration/holdfast", "/webhooks/1/clientConfig/service/port", 1.into());
        wait_for_findings(&[
            ("api failed", "does not answer", "port 8443"),
            ("webhooks failed", "for DaemonSets", "port 8443"),
            ("webhooks failed", "for Services", "port 8443"),
            ("sessions unknown", "do not answer", ""),
        ]);
    }
    {
        // Without its permissions the leader cannot repair the caBundle.
        let _permissions = breaking("clusterrolebinding/holdfast-server", "/subjects/0/name", "nobody".into());
        wait_for_findings(&[("rbac failed", "get pods", "holdfast install")]);
        let remove_ca_bundle = json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]);
        sh(format!("kubectl patch {webhooks} --type json -p '{remove_ca_bundle}'")).ok();
        wait_for_findings(&[("webhooks failed", "wrong caBundle", "leading server")]);
    }

    // While the Deployment is paused, its template can be wrong with no server restarted.
    sh(format!("{SYSTEM} rollout pause {servers}")).ok();
    let unmount = r#"{"spec": {"paused": null, "template": {"spec": {"volumes": null}}}}"#;
    let resume = Cleanup(format!("{SYSTEM} patch {servers} -p '{unmount}'"));
    let image = breaking(servers, "/spec/template/spec/containers/0/image", "other".into());
    let mount = json!({
        "spec": {"template": {"spec": {"volumes": [{"name": "tls", "secret": {"secretName": env.namespace}}]}}},
    });
    sh(format!("{SYSTEM} patch {servers} -p '{mount}'")).ok();
    wait_for_findings(&[
        ("versions warning", "image other", "holdfast install"),
        ("certificates failed", "cannot use", "renew"),
    ]);

    let (mut ca, key) = (
        rcgen::CertificateParams::new(["holdfast.holdfast-system.svc".into()]).unwrap(),
        rcgen::KeyPair::generate().unwrap(),
    );
    ca.not_after = time::OffsetDateTime::now_utc() + time::Duration::days(3);
    let (pem, metadata) =
        (ca.self_signed(&key).unwrap().pem(), json!({"name": env.namespace, "namespace": "holdfast-system"}));
    let files = json!({"tls.crt": pem, "ca.crt": pem, "tls.key": key.serialize_pem()});
    env.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": files}));
    let settings = |address: &str| {
        format!(r#"{SYSTEM} patch configmap holdfast-settings -p '{{"data": {{"tunnel-address": {address}}}}}'"#)
    };
    sh(settings(r#""localhost,10.77.0.21""#)).ok();
    let address = Cleanup(settings("null"));
    wait_for_findings(&[
        ("certificates warning", "expires at", "renew"),
        ("certificates failed", "agents dial localhost", "with that name"),
    ]);
    drop((address, image, resume));
    wait_until_healthy();
}
