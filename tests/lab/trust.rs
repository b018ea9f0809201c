//! Who may stand for a node, and what a kubelet or a server may not do.

use crate::harness::*;

/// Runs an agent outside a pod, with the credential that `flags` name.
pub fn agent(scene: &Scene, flags: &str) -> Background {
    agent_with(scene, "", flags)
}

pub fn agent_on(scene: &Scene, host: &str, flags: &str) -> Background {
    agent_with(scene, &format!("nsenter --net=/run/netns/lab-{host}"), flags)
}

pub fn agent_with(scene: &Scene, wrapper: &str, flags: &str) -> Background {
    let fetch = |key: &str| {
        format!(
            "kubectl -n holdfast-system get configmap holdfast-connection -o go-template='{{{{index .data \"{key}\"}}}}' >$HERE/{key}"
        )
    };
    scene.sh(format!("{}; {}", fetch("ca.crt"), fetch("tunnel-address"))).ok();
    scene.sh(format!("exec {wrapper} holdfast agent --connection-dir $HERE --state-dir $HERE/state {flags}")).spawn()
}

#[test]
fn only_the_agents_own_token_or_a_kubelets_certificate_opens_a_session() {
    let scene = Scene::with_nodes(1);
    let node = &scene.nodes[0];
    let (till, genuine) = (Set::start(&scene, json!({STRATEGY: "ota"})).pod_name(node), name(&node.agent()));
    let spec = json!({"spec": {"nodeName": node.0, "serviceAccountName": "holdfast-agent", "terminationGracePeriodSeconds": 0}});
    scene.sh(format!("kubectl -n holdfast-system run $NS --image lab.local/box:1 --overrides '{spec}'")).ok();
    let _delete = Undo(format!("kubectl -n holdfast-system delete pod {}", scene.namespace));
    let (audience, bound) = ("--audience holdfast.dev/tunnel", "--bound-object-kind Pod --bound-object-name");
    for (token, cause) in [
        (format!("default {audience} {bound} {till}"), "the token belongs to"),
        (format!("-n holdfast-system holdfast-agent {audience}"), "not bound to a pod"),
        (format!("-n holdfast-system holdfast-agent {audience} {bound} $NS"), "does not belong to the DaemonSet"),
        (format!("-n holdfast-system holdfast-agent {bound} {genuine}"), "the token is not valid"),
    ] {
        scene.sh(format!("kubectl create token {token} >$HERE/token")).ok();
        let agent = agent(&scene, "--port 0 --token-file $HERE/token");
        until_has(|| agent.log(), cause);
    }
    let with_certificate = |name: &str, port| {
        agent(
            &scene,
            &format!("--port {port} --kubelet-certificate $PKI/{name}.crt --kubelet-certificate $PKI/{name}.key"),
        )
    };
    for (certificate, cause) in
        [("admin", "not for a kubelet"), ("front-proxy-client", "not from the cluster's client CA")]
    {
        let agent = with_certificate(certificate, 0);
        until_has(|| agent.log(), cause);
    }

    let other = with_certificate("worker-1", 20267);
    until_has(|| other.log(), r#""node":"worker-1""#);
    let listed = until(|| sh("curl http://127.0.0.1:20267/pods").reply(), |reply| reply.code == 200);
    assert!(items(&listed.body).iter().all(|pod| pod["spec"]["nodeName"] == "worker-1"));
    scene
        .sh(format!("curl -X POST http://127.0.0.1:20267/openyurt.io/v1/namespaces/$NS/pods/{till}/suspend"))
        .reply()
        .is(404, "no pod");
}

/// kubectl would read the subresource first, which these accounts may not.
fn patch_as(caller: &str, path: &str, patch: Value) -> Reply {
    let flags = "--cacert $PKI/ca.crt -X PATCH -H Content-Type:application/merge-patch+json";
    sh(format!("curl {flags} {caller} -d '{patch}' 'https://10.77.0.1:6443/api/v1/{path}?dryRun=All'")).reply()
}

#[test]
fn kubelet_cannot_change_the_edge_label() {
    let scene = Scene::with_nodes(1);
    let node = &scene.nodes[0];
    let label = |path: &str, labels: Value| {
        patch_as(
            &format!("--cert $PKI/{node}.crt --key $PKI/{node}.key"),
            &format!("nodes/{node}{path}"),
            json!({"metadata": {"labels": labels}}),
        )
    };
    for (value, path) in [(None, ""), (Some("false"), ""), (None, "/status")] {
        label(path, json!({"openyurt.io/is-edge-worker": value})).is(403, "a kubelet may not change");
    }
    label("", json!({"ring": "canary"})).is(200, "canary");
}

#[test]
fn servers_account_is_confined_and_the_agents_has_no_rights() {
    let scene = Scene::with_nodes(1);
    let (node, account) = (&scene.nodes[0], "system:serviceaccount:holdfast-system:holdfast-server");
    let pod = Set::start(&scene, json!({STRATEGY: "ota"})).pod_name(node);
    for (command, cause) in [
        ("run shell --image lab.local/box:1 -l holdfast.dev/pull=x", "only pods that pull images"),
        (&format!("delete pod {pod}"), "only its pull pods"),
        ("get secrets", "forbidden"),
    ] {
        scene.sh(format!("kubectl --as {account} {command}")).fails_with(cause);
    }
    let (pod, server) = (
        format!("namespaces/{}/pods/{pod}", scene.namespace),
        format!("--cert $PKI/admin.crt --key $PKI/admin.key -H Impersonate-User:{account}"),
    );
    for (path, patch, cause) in [
        (&*pod, json!({"metadata": {"labels": {"app": "x"}}}), "only its own annotations"),
        (&pod, json!({"status": {"phase": "Failed"}}), "only its own conditions"),
        (&format!("nodes/{node}"), json!({"metadata": {"labels": {"ring": "x"}}}), "only its own annotations"),
        (
            "nodes/worker-1",
            json!({"status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": 1}}}}),
            "only its own conditions",
        ),
    ] {
        patch_as(&server, &format!("{path}/status"), patch).is(403, cause);
    }
    let rights = |account: &str| {
        sh(format!("kubectl auth can-i --list -n holdfast-system --as system:serviceaccount:holdfast-system:{account}"))
            .ok()
    };
    assert_eq!(rights("holdfast-agent"), rights("default"));
}
