//! What the servers' service account may not do. `server_pods` has the tests of creating and deleting pods.

use crate::harness::*;

const SYSTEM_API: &str = "/api/v1/namespaces/holdfast-system";

#[test]
fn servers_change_only_their_own_annotations_and_conditions() {
    let env = TestEnv::with_nodes(1);
    let pod = DaemonSet::start(&env, json!({STRATEGY: "ota"})).pod_name(&env.nodes[0]);
    let (pod, daemon_set) = (env.path("/api/v1", &format!("pods/{pod}")), env.path("/apis/apps/v1", "daemonsets/till"));
    let (edge, cloud) = (format!("/api/v1/nodes/{}", env.nodes[0]), "/api/v1/nodes/worker-1".to_owned());
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "1"}}});
    let kubelet_port = json!({"status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": 1}}}});

    let server = Caller::server().dry_run();
    for (path, patch, cause) in [
        (&pod, json!({"metadata": {"labels": {"app": "x"}}}), "only its own annotations"),
        (&pod, json!({"status": {"phase": "Failed"}}), "only its own conditions"),
        (&daemon_set, annotation("holdfast.dev/paused"), "only its own annotations"),
        (&edge, json!({"metadata": {"labels": {"ring": "x"}}}), "only its own annotations"),
        (&edge, annotation("holdfast.dev/converted"), "only its own annotations"),
        (&cloud, annotation("holdfast.dev/kubelet-port"), "only its own annotations"),
        (&cloud, kubelet_port, "only its own conditions"),
    ] {
        server.patch(&format!("{path}/status"), &patch).is(403, cause);
    }
    server.patch(&pod, &json!({"spec": {"containers": [{"name": "main", "image": "other"}]}})).is(403, "of a spec");
    server.patch(&format!("{edge}/status"), &annotation("holdfast.dev/kubelet-port")).is(200, "kubelet-port");
}

#[test]
fn servers_read_every_pod_and_write_events_and_what_the_agents_connect_with() {
    let env = TestEnv::with_nodes(1);
    let pod = DaemonSet::start(&env, json!({})).pod_name(&env.nodes[0]);
    Caller::server().get(&env.path("/api/v1", &format!("pods/{pod}"))).is(200, "hunter2");

    let server = Caller::server().dry_run();
    let event = json!({"metadata": {"name": "any"}, "involvedObject": {"namespace": env.namespace}, "reason": "Any"});
    server.create(&env.path("/api/v1", "events"), &event).is(201, "Any");
    let connection = format!("{SYSTEM_API}/configmaps/holdfast-connection");
    server.patch(&connection, &json!({"data": {"tunnel-address": "elsewhere"}})).is(200, "elsewhere");
}

#[test]
fn servers_delete_no_node_that_is_ready_and_set_no_taint_but_their_own() {
    // Another test may install and remove the permissions that come with a machine provider.
    let env = TestEnv::with_nodes(1);
    let (namespace, node) = (&env.namespace, format!("/api/v1/nodes/{}", env.nodes[0]));
    env.afterwards(format!("kubectl delete clusterrole,clusterrolebinding {namespace}"));
    env.sh(format!(
        "kubectl create clusterrole $NS --verb patch,delete --resource nodes --resource-name {}
        kubectl create clusterrolebinding $NS --clusterrole $NS --user {SERVER_ACCOUNT}",
        env.nodes[0]
    ))
    .ok();

    let server = Caller::server().dry_run();
    let taint = |key: &str| server.patch(&node, &json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}));
    wait_for(|| taint("node.cloudprovider.kubernetes.io/shutdown"), |reply| reply.code == 200);
    taint("example.com/other").is(403, "of a spec");
    server.delete(&node).is(403, "may not delete a Node that is ready");
}

#[test]
fn servers_change_only_the_ca_bundle_of_their_webhooks_and_api_service() {
    let _env = TestEnv::with_nodes(0);
    let server = Caller::server().dry_run();
    let set = |path: &str, value: Value| json!([{"op": "add", "path": path, "value": value}]);
    let cause = "may change only the caBundle";

    for kind in ["mutating", "validating"] {
        let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/holdfast");
        let mut another = read(&path)["webhooks"][0].take();
        another["name"] = "another.holdfast.dev".into();
        for patch in [
            set("/webhooks/0/rules/0/resources/0", "secrets".into()),
            set("/webhooks/1/clientConfig/service/name", "other".into()),
            set("/webhooks/0/clientConfig", json!({"url": "https://127.0.0.1:1"})),
            set("/webhooks/0/matchConditions", json!([])),
            set("/webhooks/-", another),
            set("/metadata/annotations", json!({"cert-manager.io/inject-ca-from-secret": "a/b"})),
            json!([{"op": "remove", "path": "/webhooks/0"}]),
        ] {
            server.patch(&path, &patch).is(403, cause);
        }
        server.patch(&path, &set("/webhooks/1/clientConfig/caBundle", "AA==".into())).is(200, "AA==");
    }

    let path = "/apis/apiregistration.k8s.io/v1/apiservices/v1.holdfast.dev";
    server.patch(path, &set("/spec/service/name", "other".into())).is(403, cause);
    server.patch(path, &set("/spec/groupPriorityMinimum", 20000.into())).is(403, cause);
    server.patch(path, &set("/spec/caBundle", "AA==".into())).is(200, "AA==");
}

#[test]
fn servers_reach_no_secret_but_their_ca_and_write_neither_their_settings_nor_a_service() {
    let env = TestEnv::with_nodes(0);
    let (server, dry_run) = (Caller::server(), Caller::server().dry_run());
    for namespace in [&env.namespace, "holdfast-system"] {
        server.get(&format!("/api/v1/namespaces/{namespace}/secrets")).is(403, "forbidden");
    }

    let token = json!({
        "metadata": {"name": "holdfast-ca", "annotations": {"kubernetes.io/service-account.name": "holdfast-gateway"}},
        "type": "kubernetes.io/service-account-token",
    });
    for secret in [token, json!({"metadata": {"name": "other"}})] {
        dry_run.create(&format!("{SYSTEM_API}/secrets"), &secret).is(403, "no Secret but its CA");
    }

    let settings = format!("{SYSTEM_API}/configmaps/holdfast-settings");
    dry_run.patch(&settings, &json!({"data": {"image": "other"}})).is(403, "may not change its settings");
    dry_run.delete(&settings).is(403, "may not change its settings");

    let service = json!({"metadata": {"name": env.namespace}, "spec": {"ports": [{"port": 80}]}});
    server.create(&format!("{SYSTEM_API}/services"), &service).is(403, "only as a dry run");
}

#[test]
fn servers_learn_whether_a_config_map_or_a_secret_exists_and_can_create_neither() {
    let env = TestEnv::with_nodes(0);
    env.sh("kubectl create secret generic taken --from-literal password=hunter2; kubectl create configmap taken").ok();
    let trial = |name: &str| json!({"metadata": {"name": name, "annotations": {"holdfast.dev/trial": "true"}}});

    for resource in ["secrets", "configmaps"] {
        let (path, dry_run) = (env.path("/api/v1", resource), Caller::server().dry_run());
        dry_run.create(&path, &trial("free")).is(201, "free");
        assert_lacks(&dry_run.create(&path, &trial("taken")).is(409, "already exists").to_string(), "password");

        for name in ["free", "holdfast-ca"] {
            Caller::server().create(&path, &trial(name)).is(403, "Holdfast may write");
        }
        Caller::server().get(&format!("{path}/taken")).is(403, "forbidden");
    }
}
