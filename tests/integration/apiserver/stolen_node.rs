//! What somebody who has an edge node's kubelet certificate can and cannot do, and `holdfast revoke`.

use crate::harness::doctor::wait_for_findings;
use crate::harness::*;

const CLOUD_LABEL: &str = "node-restriction.kubernetes.io/holdfast-cloud";

fn mirror_pod(node: &Node, labels: Value) -> Value {
    let uid = node.object()["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node.0, "uid": uid, "controller": true});
    let annotations = json!({"kubernetes.io/config.mirror": "x"});
    json!({
        "metadata": {"name": "mirror", "labels": labels, "annotations": annotations, "ownerReferences": [owner]},
        "spec": {"nodeName": node.0, "containers": [{"name": "main", "image": "lab.local/box:1"}]},
    })
}

#[test]
fn kubelet_cannot_write_holdfasts_keys_or_join_the_servers_service() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let pod = DaemonSet::start(&env, json!({STRATEGY: "ota"})).pod_name(node);
    env.sh(format!("holdfast suspend till --node {node}")).ok();
    let kubelet = Caller::kubelet(node).dry_run();
    let own_keys = "under holdfast.dev/";

    for path in [format!("/api/v1/nodes/{node}"), format!("/api/v1/nodes/{node}/status")] {
        for (metadata, cause) in [
            (json!({"labels": {EDGE_LABEL: null}}), EDGE_LABEL),
            (json!({"labels": {EDGE_LABEL: "false"}}), EDGE_LABEL),
            (json!({"labels": {CLOUD_LABEL: "true"}}), "not allowed to modify labels"),
            (json!({"labels": {"holdfast.dev/site": "other"}}), own_keys),
            (json!({"annotations": {"holdfast.dev/suspended": null}}), own_keys),
            (json!({"annotations": {"holdfast.dev/suspended": "{}"}}), own_keys),
            (json!({"annotations": {"Holdfast.dev/time-zone": "UTC"}}), own_keys),
            (json!({"finalizers": ["example.com/stay"]}), "finalizers"),
        ] {
            kubelet.patch(&path, &json!({"metadata": metadata})).is(403, cause);
        }
        kubelet.patch(&path, &json!({"metadata": {"labels": {"ring": "canary"}}})).is(200, "canary");
    }
    let registration = json!({"metadata": {"name": node.0, "labels": {"holdfast.dev/site": "other"}}});
    kubelet.create("/api/v1/nodes", &registration).is(403, own_keys);

    let request = json!({"metadata": {"annotations": {"holdfast.dev/upgrade-request": "{}"}}});
    kubelet.patch(&env.path("/api/v1", &format!("pods/{pod}/status")), &request).is(403, own_keys);

    let as_server =
        mirror_pod(node, json!({"app.kubernetes.io/name": "holdfast", "app.kubernetes.io/component": "server"}));
    kubelet.create("/api/v1/namespaces/holdfast-system/pods", &as_server).is(403, "mirror pod in holdfast-system");
    kubelet.create(&env.path("/api/v1", "pods"), &as_server).is(201, "mirror");
    kubelet
        .create(&env.path("/api/v1", "pods"), &mirror_pod(node, json!({"holdfast.dev/pull": "x"})))
        .is(403, own_keys);
}

#[test]
fn node_can_end_its_own_suspension_through_its_agent_and_that_is_recorded() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    env.sh(format!("holdfast suspend till --node {node}")).ok();

    let resume = env.path("/openyurt.io/v1", &format!("pods/{}/resume", till.pod_name(node)));
    wait_for(|| node.local_api("POST", &resume), |reply| reply.code == 200);
    env.wait_for_event("UpgradeResumed", &format!("the owner of node {node} resumed"));
}

/// Times at the ends of what Go's parser accepts, which its offsets then push into the years -1 and 10000.
fn extreme_time(rng: &mut fastrand::Rng) -> String {
    let date = rng.choice(["9999-12-31T23:59:59", "9999-12-30T21:59:59", "0000-01-01T00:00:00", "1969-12-31T23:59:59"]);
    format!("{}{}", date.unwrap(), rng.choice(["Z", "-23:59", "+23:59"]).unwrap())
}

#[test]
fn nothing_that_a_kubelet_or_a_tenant_writes_stops_a_server_or_a_command() {
    let env = TestEnv::exclusive();
    // The simulated kubelets could not read these objects, so the stolen node has none.
    let (stolen, other) = (Node("stolen".into()), &env.nodes[0]);
    flags_as_node(&stolen.0);
    let labels = json!({EDGE_LABEL: "true", "kubernetes.io/hostname": stolen.0});
    let _node =
        fake_node(json!({"metadata": {"name": stolen.0, "labels": labels}, "status": {"capacity": {"pods": "110"}}}));
    let mut manifest = DaemonSet::manifest(&[stolen.clone(), other.clone()], json!({STRATEGY: "ota"}));
    manifest["spec"]["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let till = DaemonSet::create(&env, &manifest);
    till.wait_for_image(other, "box:1");

    let (kubelet, mut rng) = (Caller::kubelet(&stolen), fastrand::Rng::with_seed(1));
    let set_time = |path: String, time: String| {
        let condition = json!({"type": "Ready", "status": "True", "lastTransitionTime": time});
        kubelet.patch(&format!("{path}/status"), &json!({"status": {"conditions": [condition]}})).is(200, "");
    };
    // Each object is written once, because kube-apiserver cannot patch one with a time that Go cannot parse.
    let pods = env.path("/api/v1", "pods");
    set_time(format!("{pods}/{}", till.pod_name(&stolen)), "9999-12-30T21:59:59Z".into());
    for number in 0..12 {
        let mut pod = mirror_pod(&stolen, json!({}));
        pod["metadata"]["name"] = format!("mirror-{number}").into();
        kubelet.create(&pods, &pod).is(201, "");
        set_time(format!("{pods}/mirror-{number}"), extreme_time(&mut rng));
    }
    set_time(format!("/api/v1/nodes/{stolen}"), "9999-12-31T23:59:59Z".into());

    env.sh("kubectl create service clusterip odd --tcp 80").ok();
    let no_time =
        json!({"status": {"conditions": [{"type": "Odd", "status": "True", "reason": "Odd", "message": ""}]}});
    merge_patch(&env.path("/api/v1", "services/odd/status"), &no_time);

    // A tenant's object whose managedFields are nested too deeply for the parser, and are not valid UTF-8.
    let fields = (0..200).fold(json!({}), |inner, _| json!({"f:BYTE": inner}));
    let mut odd = DaemonSet::manifest_named("odd", &[], json!({}));
    odd["metadata"]["managedFields"] = json!([
        {"manager": "a", "operation": "Update", "apiVersion": "apps/v1", "fieldsType": "FieldsV1", "fieldsV1": fields},
    ]);
    let create_raw = r"sed 's/BYTE/\xff/g' | kubectl create --raw /apis/apps/v1/namespaces/$NS/daemonsets -f -";
    assert_has(&env.sh(create_raw).stdin(odd).ok(), &"{\"f:\u{fffd}\":".repeat(200));

    let control = simulated::replicas().take_over();
    control.restart("");
    let gateway = env.sh("exec holdfast gateway --socket $HERE/gateway.sock").spawn();
    till.set_image("box:2");
    env.sh(format!("holdfast upgrade till --node {other} --wait --timeout 1m")).ok();
    assert_has(&env.sh("holdfast status && holdfast nodes").ok(), &stolen.0);
    assert_lacks(&env.sh("holdfast doctor").exits_with(&[0, 1, 4]).both(), "cannot run this check");
    assert_lacks(&gateway.wait_for_log("out of range"), "watch failed");

    for server in Server::all() {
        assert!(server.scrape().value("holdfast_unreadable_fields_total") > 0.0);
        assert_eq!(server.scrape().find("holdfast_task_restarts_total").filter(|count| *count > 0.0), None);
        assert_has(&server.log(), &format!(r#""name":"{stolen}","field":"lastTransitionTime""#));
    }
}

#[test]
fn node_that_registers_again_is_unclassified_keeps_its_suspension_and_waits_until_it_is_converted() {
    let env = TestEnv::exclusive();
    let (node, worker) = (&env.nodes[0], Node::worker());
    wait_for_findings(&[("roles ok", "would be trusted as a cloud node", "")]);
    sh(format!("kubectl label node {worker} {CLOUD_LABEL}=true")).ok();
    env.afterwards(format!("kubectl label node {worker} {CLOUD_LABEL}-"));
    env.afterwards(format!("kubectl label --overwrite node {node} {EDGE_LABEL}=true"));

    let till = DaemonSet::start_on(&env, &[node.clone(), worker.clone()], json!({STRATEGY: "auto"}));
    let pod = till.pod_name(node);
    env.sh(format!("holdfast suspend till --node {node}")).ok();
    sh(format!("{SYSTEM} get configmaps -l holdfast.dev/node-records -o yaml")).wait_for_output(&env.namespace);

    // The servers are down meanwhile, so they must know the name from what they stored.
    let control = simulated::replicas().take_over();
    control.stop();
    let mut object = node.object();
    call("DELETE", &format!("/api/v1/nodes/{node}"), "").is(200, "");
    let labels = json!({"kubernetes.io/hostname": node.0, "kubernetes.io/os": "linux"});
    let registration = json!({"metadata": {"name": node.0, "labels": labels}, "status": object["status"].take()});
    Caller::kubelet(node).create("/api/v1/nodes", &registration).is(201, "");
    control.restart("");

    wait_for_text(|| node.object()["metadata"]["annotations"].to_string(), &format!("{}/till", env.namespace));
    sh("kubectl get events -n default --field-selector reason=SuspensionsRestored").wait_for_output(&node.0);
    wait_for_findings(&[(
        "roles warning",
        &format!("unclassified, with neither the edge label nor the cloud label: {node}"),
        "convert",
    )]);

    env.sh(format!("holdfast resume till --node {node}")).ok();
    till.set_image("box:2");
    till.wait_for_image(&worker, "box:2");
    till.wait_for_status(node, "has registered again as an unclassified node");
    till.assert_not_deleted(&pod);

    sh(format!("kubectl label node {node} {EDGE_LABEL}=true")).ok();
    till.wait_for_image(node, "box:2");
}

#[test]
fn revoked_node_can_do_nothing_while_the_servers_are_down_until_it_is_readmitted() {
    let env = TestEnv::exclusive();
    let flags = flags_as_node("lost");
    let (kubelet, registration) = (Caller::kubelet("lost"), json!({"metadata": {"name": "lost"}}));
    let _node = edge_node("lost");
    env.afterwards("holdfast readmit lost; holdfast readmit never-seen");
    let agent = start_agent(&env, &flags);
    agent.wait_for_log("\"connected\"");

    env.sh("kubectl create secret generic card --from-literal key=1").ok();
    let container = json!({"name": "main", "image": "lab.local/box:1", "envFrom": [{"secretRef": {"name": "card"}}]});
    let pod = json!({
        "metadata": {"name": "till", "finalizers": ["example.com/stay"]},
        "spec": {"nodeName": "lost", "containers": [container], "imagePullSecrets": [{"name": "registry"}]},
    });
    let (pods, secret) = (env.path("/api/v1", "pods"), env.path("/api/v1", "secrets/card"));
    let uid = create(&pods, &pod)["metadata"]["uid"].take();
    wait_for(|| kubelet.get(&secret), |reply| reply.code == 200);

    let binding = json!({"apiVersion": "v1", "kind": "Pod", "name": "till", "uid": uid});
    let token = json!({"spec": {"audiences": [], "boundObjectRef": binding}});
    let request_token = || kubelet.create(&env.path("/api/v1", "serviceaccounts/default/token"), &token);
    request_token().is(201, "token");
    let signing_request =
        sh("openssl req -new -key $PKI/lost.key -subj /CN=system:node:lost/O=system:nodes | base64 -w0");
    let renewal = json!({"metadata": {"name": env.namespace}, "spec": {
        "request": signing_request.ok(),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth"],
    }});
    let renew = || {
        Caller::kubelet("lost").dry_run().create("/apis/certificates.k8s.io/v1/certificatesigningrequests", &renewal)
    };
    renew().is(201, "");

    let control = simulated::replicas().take_over();
    control.stop();
    assert_has(&sh("holdfast revoke lost").stdin("n\n").exits(1), "nothing was changed");
    assert!(find(&format!("{pods}/till")).is_some());
    let output = sh("holdfast revoke ' Lost'").stdin("Y\r\n").exits(0);
    assert_has(&output, &format!("could read:\n  {0}/card\n  {0}/registry\n", env.namespace));
    assert_has(&sh("holdfast revoke never-seen --yes").exits(0), "there is no Node never-seen");

    assert_eq!((find("/api/v1/nodes/lost"), find(&format!("{pods}/till"))), (None, None));
    kubelet.get(&secret).is(403, "no relationship");
    kubelet.get("/api/v1/services").is(200, "holdfast");
    request_token().is(403, "no relationship");
    let cause = "node lost is revoked";
    kubelet.create("/api/v1/nodes", &registration).is(403, cause);
    renew().is(403, cause);
    call("POST", "/api/v1/nodes", &registration.to_string()).is(403, cause);
    call("POST", &pods, &pod.to_string()).is(403, cause);
    Caller::kubelet(&env.nodes[0]).dry_run().patch("/api/v1/nodes/edge-1", &json!({})).is(200, "");

    control.restart("");
    agent.wait_for_log("there is no Node lost");
    sh("kubectl delete validatingadmissionpolicybinding holdfast-revoked").ok();
    wait_for_findings(&[("policies failed", "does not enforce", "holdfast revoke lost again")]);
    sh("holdfast revoke lost --yes").ok();

    assert_has(&sh("holdfast readmit LOST").exits(0), "works again until it expires");
    assert_has(&sh("holdfast readmit lost").ok(), "is not revoked. These are: never-seen");
    kubelet.create("/api/v1/nodes", &registration).is(201, "");
    wait_for(|| agent.log(), |log| log.rfind("\"connected\"") > log.rfind("there is no Node"));
    sh("holdfast readmit never-seen").ok();
    assert_eq!(find("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/holdfast-revoked"), None);
}
