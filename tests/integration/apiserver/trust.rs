//! Which credentials open a tunnel session.

use crate::harness::*;

#[test]
fn only_the_agents_own_token_or_a_kubelets_certificate_opens_a_session() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let (till, genuine) = (DaemonSet::start(&env, json!({STRATEGY: "ota"})).pod_name(node), name(&node.agent_pod()));
    let spec = json!({
        "spec": {"nodeName": node.0, "serviceAccountName": "holdfast-agent", "terminationGracePeriodSeconds": 0},
    });
    env.sh(format!("kubectl -n holdfast-system run $NS --image lab.local/box:1 --overrides '{spec}'")).ok();
    let _delete = Cleanup(format!("kubectl -n holdfast-system delete pod {}", env.namespace));
    let (audience, bound) = ("--audience holdfast.dev/tunnel", "--bound-object-kind Pod --bound-object-name");
    for (token, cause) in [
        (format!("default {audience} {bound} {till}"), "the token belongs to"),
        (format!("-n holdfast-system holdfast-agent {audience}"), "not bound to a pod"),
        (format!("-n holdfast-system holdfast-agent {audience} {bound} $NS"), "does not belong to the DaemonSet"),
        (format!("-n holdfast-system holdfast-agent {bound} {genuine}"), "the token is not valid"),
    ] {
        env.sh(format!("kubectl create token {token} >$HERE/token")).ok();
        let agent = start_agent(&env, "--port 0 --token-file $HERE/token");
        agent.wait_for_log(cause);
    }

    let with_certificate =
        |name: &str, port: u16| start_agent(&env, &format!("--port {port} {}", certificate_flags(name)));
    for (certificate, cause) in
        [("admin", "not for a kubelet"), ("front-proxy-client", "not from the cluster's client CA")]
    {
        let agent = with_certificate(certificate, 0);
        agent.wait_for_log(cause);
    }

    let other = with_certificate("worker-1", 20267);
    other.wait_for_log(r#""node":"worker-1""#);
    let listed = sh("curl -sSf http://127.0.0.1:20267/pods").wait_until_ok();
    assert!(items(&listed.parse().unwrap()).iter().all(|pod| pod["spec"]["nodeName"] == "worker-1"));
    env.sh(format!("curl -X POST http://127.0.0.1:20267/openyurt.io/v1/namespaces/$NS/pods/{till}/suspend"))
        .reply()
        .is(404, "no pod");
}

#[test]
fn agents_account_has_no_permissions() {
    let _env = TestEnv::with_nodes(0);
    let permissions = |account: &str| {
        sh(format!("kubectl auth can-i --list -n holdfast-system --as system:serviceaccount:holdfast-system:{account}"))
            .ok()
    };
    assert_eq!(permissions("holdfast-agent"), permissions("default"));
}
