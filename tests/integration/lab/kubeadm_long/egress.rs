//! `holdfast egress`, and `kubeadm upgrade` from Kubernetes 1.33 to 1.34.

use crate::harness::kubeadm::{add_hosts, convert, on, start_web_pod, wait_for_heartbeat_through_cache};
use crate::harness::*;

const NODES: [&str; 2] = ["s1-1", "s2-1"];

fn logs_reach_each_node(env: &TestEnv) {
    for node in NODES {
        env.sh(format!("kubectl logs {node}")).wait_for_output(&format!("on {node}"));
    }
}

#[test]
fn egress_and_the_kubelet_proxy_survive_a_kubeadm_upgrade() {
    add_hosts(&["s1-1"]);
    sh("LAB_LAN=1 lab host s2-1; lab join s2-1").ok();
    let env = TestEnv::with_nodes(0);
    NODES.iter().for_each(|node| start_web_pod(&env, node));
    convert("--cloud-nodes cp-1 --offline-reboot").ok();
    doctor::wait_for_findings(&[("addresses warning", "192.168.101.11", "holdfast egress")]);

    // The steps of `holdfast egress --help`.
    let script = sh("holdfast egress host-script").ok() + "\n";
    sh("lab in cp-1 sh").stdin(&script).ok();
    sh("holdfast egress kubeadm-config >cp-1/root/cluster.yaml").ok();
    on("cp-1", "kubeadm init phase upload-config kubeadm --config /root/cluster.yaml").ok();
    on("cp-1", "kubeadm upgrade node phase control-plane").ok();
    logs_reach_each_node(&env);
    let token = || on("cp-1", "cat /etc/kubernetes/holdfast-gateway/token").ok();
    let renewed = wait_for(token, |token| !script.contains(token));

    sh("lab packages 1.34 cp-1 s1-1 s2-1").ok();
    // The lab's CoreDNS is not a version that kubeadm knows.
    let flags = "--yes --force --ignore-preflight-errors=all --skip-phases addon/coredns";
    on("cp-1", &format!("kubeadm upgrade apply {flags} $(kubeadm version -o short); systemctl restart kubelet")).ok();
    for node in NODES {
        on(node, "kubeadm upgrade node --ignore-preflight-errors=all; systemctl restart kubelet").ok();
        wait_for_heartbeat_through_cache(node);
        sh(format!("kubectl get node {node} -o jsonpath={{..kubeletVersion}}")).wait_for_output("v1.34");
    }
    assert_eq!(read("/version")["minor"], "34");
    logs_reach_each_node(&env);

    // After a boot the gateway has only the token that it renewed itself.
    sh("lab reboot cp-1").ok();
    logs_reach_each_node(&env);
    wait_for(token, |token| *token != renewed);

    sh("lab cut s1; lab reboot s1-1").ok();
    on("s1-1", "curl -fsS 127.0.0.1:9100").wait_for_output("on s1-1");
}
