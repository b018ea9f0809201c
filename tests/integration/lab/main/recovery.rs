//! A Node or Holdfast's whole namespace is deleted, with real kubelets and agents that authenticate by token.

use crate::harness::doctor::wait_for_findings;
use crate::harness::*;

#[test]
fn agent_reconnects_after_its_node_is_created_again_but_not_while_it_is_revoked() {
    let env = TestEnv::exclusive();
    let node = &env.nodes[0];
    let first_agent = name(&node.agent_pod());
    let labels = node.object()["metadata"]["labels"].take();

    call("DELETE", &format!("/api/v1/nodes/{node}"), "").is(200, "");
    create("/api/v1/nodes", &json!({"metadata": {"name": node.0, "labels": labels}}));
    wait_for(|| node.agent_pod(), |pod| name(pod) != first_agent && is_ready(pod));

    let restart_kubelet = format!("kill $(cat {})", node.file("/run/kubelet.pid").display());
    env.afterwards(format!("holdfast readmit {node}"));
    assert_has(&sh(format!("holdfast revoke {node} --yes")).exits(0), "holdfast-system/holdfast-agent");
    // A kubelet of 1.34 can crash when a starting pod is deleted by force, and then has no process for a moment.
    sh(&restart_kubelet).wait_until_ok();
    sh(format!("grep -m1 'node {node} is revoked' log/{node}.log")).wait_until_ok();
    assert_lacks(&sh("holdfast nodes && kubectl get nodes").ok(), &node.0);

    sh(format!("holdfast readmit {node}")).ok();
    sh(format!("kubectl label node {node} {EDGE_LABEL}=true")).wait_until_ok();
    node.connected_server();
}

#[test]
fn install_brings_back_a_deleted_namespace_with_its_settings_while_a_node_is_offline() {
    let env = TestEnv::exclusive();
    sh("holdfast install --node-port-memory 11m").ok();
    env.nodes[0].disconnect();

    sh("kubectl delete namespace holdfast-system --wait=false").ok();
    // Recent versions of Kubernetes delete nothing else while a pod remains, as that of the offline node does.
    sh(format!("{SYSTEM} delete configmap --all --ignore-not-found")).ok();
    wait_for_findings(&[("namespace failed", "is being deleted", "holdfast install")]);

    let mut install = sh("holdfast install").spawn();
    install.wait_for_log("created DaemonSet");
    env.nodes[0].reconnect();
    assert_eq!(install.wait(), 0, "{}", install.log());
    assert_has(&sh(format!("{SYSTEM} get deployment holdfast-server -o yaml")).ok(), "11m");
    env.nodes[0].connected_server();
}
