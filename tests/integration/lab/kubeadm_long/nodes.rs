//! Conversion beside Helm, from a private registry, and as nodes join.

use crate::harness::kubeadm::{add_hosts, convert, on, ready_pod, wait_for_heartbeat_through_cache};
use crate::harness::*;

const JOIN_WITH_LABEL: &str = "lab host s2-1
    sed -i 's|KUBELET_KUBEADM_ARGS|& --node-labels=openyurt.io/is-edge-worker=true|' s2-1/etc/systemd/system/kubelet.service
    lab in s2-1 systemctl daemon-reload
    lab join s2-1";

#[test]
fn convert_leaves_helms_objects_alone_and_converts_a_node_as_it_joins() {
    let helm =
        format!("helm upgrade --install holdfast $ROOT/manifests --namespace kube-system --set image={}", image());
    sh(&helm).ok();
    add_hosts(&["s1-1"]);
    let owned = "kubectl get namespaces,deployments,daemonsets,configmaps,services,clusterroles -A \
        -l app.kubernetes.io/name=holdfast --show-managed-fields -o 'jsonpath={..manager}'";

    sh("holdfast convert --yes --cloud-nodes cp-1 --image other:1").fails_with("--image would change the installation");
    assert_has(&convert("--cloud-nodes cp-1").ok(), "Helm manages the installation");
    assert_lacks(&sh(owned).ok(), "holdfast-install");
    sh(format!("{helm} --set pinned=true --wait=legacy")).ok();
    assert_has(&convert("").ok(), "Nothing to change");
    sh("holdfast revert --yes").fails_with("set the chart's value pinned to false first");

    let env = TestEnv::with_nodes(0);
    let image = image();
    let (repository, tag) = image.rsplit_once(':').unwrap();
    let add_flag =
        json!([{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--offline-reboot"}]);
    let overlay = json!({
        "resources": ["convert-on-join"],
        "images": [{"name": "holdfast", "newName": repository, "newTag": tag}],
        "patches": [{"target": {"kind": "Deployment"}, "patch": add_flag.to_string()}],
    });
    env.sh("cp -r $ROOT/manifests/convert-on-join $HERE; cat >$HERE/kustomization.yaml; kubectl apply -k $HERE")
        .stdin(overlay)
        .ok();
    let log = || sh(format!("{SYSTEM} logs deployment/holdfast-convert"));
    log().wait_for_output("waiting for nodes");
    sh(JOIN_WITH_LABEL).ok();

    log().wait_for_output("s2-1: an edge node, connected");
    wait_for_heartbeat_through_cache("s2-1");
    assert_eq!(Node("s2-1".into()).object()["metadata"]["annotations"]["node.beta.openyurt.io/autonomy"], "true");
}

#[test]
fn private_registry_edge_taint_and_revert_work_as_the_plan_says() {
    add_hosts(&["s1-1"]);
    let env = TestEnv::with_nodes(0);
    env.sh("kubectl create deployment web --image lab.local/box:1; kubectl expose deployment web --port 80
        kubectl rollout status deployment web")
        .ok();
    let private = format!("holdfast convert --yes --cloud-nodes cp-1 --offline-reboot --image private.{}", image());
    sh(&private).fails_with("401 Unauthorized; check the name, and pass --image-pull-secret");
    sh(format!("{private} --image-pull-secret registry")).fails_with("there is no Secret registry");
    let credentials = "--docker-server private.lab.local --docker-username lab --docker-password lab";
    sh(format!("{SYSTEM} create secret docker-registry registry {credentials}")).ok();

    let service = format!("Service {}/web has a pod on the edge node s1-1", env.namespace);
    assert_has(&sh(format!("{private} --image-pull-secret registry")).ok(), &service);
    ready_pod("gateway", "cp-1");
    wait_for_heartbeat_through_cache("s1-1");
    doctor::wait_for_findings(&[("services warning", &service, "--edge-taint")]);

    let mut signs = DaemonSet::manifest_named("signs", &[], json!({}));
    signs["spec"]["template"]["spec"]["affinity"] = Value::Null;
    signs["spec"]["template"]["spec"]["nodeSelector"] = json!({EDGE_LABEL: "true"});
    env.apply(&signs);
    let running = "kubectl get pods -l app=signs --field-selector status.phase=Running -o jsonpath={..metadata.name}";
    let pod = format!("pod {}/{} on s1-1", env.namespace, env.sh(running).wait_for_output("signs-"));

    assert_has(
        &sh("holdfast convert --yes --edge-taint").ok(),
        &format!("{pod} keeps running, but cannot be replaced"),
    );
    env.sh("kubectl delete pods -l app=web").ok();
    env.sh("kubectl get pods -l app=web -o jsonpath={..message}").wait_for_output("untolerated taint");

    let refused = sh("holdfast revert").exits(1);
    assert_has(&refused, &format!("{pod} will be deleted"));
    assert_has(&refused, "pass --yes");
    sh("holdfast revert --yes").ok();
    assert_eq!(Node("s1-1".into()).object()["spec"]["taints"], Value::Null);
    wait_for(|| env.sh("kubectl get pods -l app=signs -o name").ok(), String::is_empty);
    assert_eq!(on("s1-1", "ls /etc/kubernetes/manifests").ok(), "");
}
