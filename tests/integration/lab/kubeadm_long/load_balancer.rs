//! The tunnel's address, with the real kube-proxy.

use crate::harness::kubeadm::{add_hosts, convert, on, ready_pod};
use crate::harness::*;

const SERVICE: &str = "/api/v1/namespaces/holdfast-system/services/holdfast-tunnel";
const LOAD_BALANCER: &str = "10.78.0.200";

fn published_addresses() -> String {
    text(&read("/api/v1/namespaces/holdfast-system/configmaps/holdfast-connection")["data"]["tunnel-address"])
}

#[test]
fn agent_reaches_a_load_balancer_that_kube_proxy_rewrites_in_nftables_mode() {
    add_hosts(&["s1-1"]);
    convert("--cloud-nodes cp-1").ok();
    let node_port = read(SERVICE)["spec"]["ports"][0]["nodePort"].take();

    // This is why a node's external address alone would not do.
    on("cp-1", "ip address add 10.78.0.99/24 dev eth0").ok();
    let connect = |address: &str| format!("timeout 3 bash -c ': </dev/tcp/{address}'");
    sh(connect(&format!("10.78.0.10/{node_port}"))).ok();
    sh(connect(&format!("10.78.0.99/{node_port}"))).fails_with("refused");

    let annotation = "--tunnel-service-annotations 'example.com/tags=a=1,b=2'";
    sh(format!("holdfast install --tunnel-service-type loadbalancer {annotation}")).ok();
    assert_eq!(read(SERVICE)["metadata"]["annotations"]["example.com/tags"], "a=1,b=2");
    sh(format!("ip address add {LOAD_BALANCER}/24 dev wan")).ok();
    sockets::forward(&format!("{LOAD_BALANCER}:8132"), format!("10.78.0.10:{node_port}"));
    on("s1-1", &connect(&format!("{LOAD_BALANCER}/8132"))).ok();

    merge_patch(
        &format!("{SERVICE}/status"),
        &json!({"status": {"loadBalancer": {"ingress": [{"ip": LOAD_BALANCER}]}}}),
    );
    wait_for_text(published_addresses, &format!("{LOAD_BALANCER}:8132"));
    wait_until(|| on("s1-1", &connect(&format!("{LOAD_BALANCER}/8132"))).try_run().is_err());

    // With the NodePort blocked, a new agent and a new node's setup Job have only the load balancer.
    sh("holdfast -n holdfast-system rollout status holdfast-agent --timeout 2m").ok();
    sh(format!("lab in s1 nft add rule ip router in tcp dport {node_port} drop")).ok();
    sh(format!("{SYSTEM} delete pod {}", name(&ready_pod("agent", "s1-1")))).ok();
    let agent = name(&ready_pod("agent", "s1-1"));
    sh(format!("{SYSTEM} logs {agent}")).wait_for_output(&format!("\"address\":\"{LOAD_BALANCER}:8132\""));
    assert_lacks(&on("s1-1", "nft list tables").ok(), "holdfast");
    add_hosts(&["s1-2"]);
    assert_has(&convert("").ok(), "s1-2: an edge node, connected");
}
