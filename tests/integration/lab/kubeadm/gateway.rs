//! What works after one `holdfast convert`, with no edit on any host.

use crate::harness::kubeadm::{add_hosts, convert, on, ready_pod, start_web_pod};
use crate::harness::*;

const API_SERVERS: [&str; 2] = ["--server https://10.78.0.10:6443", "--server https://10.78.0.11:6443"];
const BEHIND_NAT: &str = "192.168.101.11";
const ROUTED: &str = "192.168.102.11";

/// The usual discovery of nodes, which scrapes each kubelet at its own address.
const PROMETHEUS_CONFIG: &str = "
global: {scrape_interval: 2s}
scrape_configs:
  - job_name: kubelet
    scheme: https
    metrics_path: /metrics/resource
    tls_config: {insecure_skip_verify: true}
    bearer_token_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    kubernetes_sd_configs: [{role: node}]
";

fn start_prometheus(env: &TestEnv, node: &str) {
    env.sh("lab image prometheus:lab $LAB_TOOLS/prometheus/bin/prometheus
        kubectl create configmap prometheus --from-file prometheus.yml=/dev/stdin
        kubectl create clusterrole prometheus --verb get,list,watch --resource nodes,nodes/metrics
        kubectl create clusterrolebinding prometheus --clusterrole prometheus --serviceaccount $NS:default")
        .stdin(PROMETHEUS_CONFIG)
        .ok();
    let main = json!({
        "name": "main",
        "image": "lab.local/prometheus:lab",
        "command": ["prometheus", "--config.file=/config/prometheus.yml", "--storage.tsdb.path=/tmp/data"],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}],
    });
    let volume = json!({"name": "config", "configMap": {"name": "prometheus"}});
    let spec = json!({"nodeName": node, "containers": [main], "volumes": [volume]});
    env.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "prometheus"}, "spec": spec}));
}

/// Prometheus keeps its data in its container, so after a restart only a new scrape passes this.
fn wait_for_scrape(env: &TestEnv, node: &str) {
    let query = format!("node_memory_working_set_bytes%7Binstance=%22{node}%22%7D");
    let path = env.path("/api/v1", &format!("pods/prometheus:9090/proxy/api/v1/query?query={query}"));
    wait_for(|| try_read(&path), |reply| reply.as_ref().is_ok_and(|reply| reply["data"]["result"][0].is_object()))
        .unwrap();
}

fn kubectl_reaches(env: &TestEnv, server: &str, node: &str) {
    assert_eq!(env.sh(format!("kubectl {server} logs {node}")).ok(), format!("on {node}"));
    let copy = format!("echo $RANDOM >$HERE/sent; kubectl {server} cp $HERE/sent {node}:/tmp/sent");
    env.sh(format!("{copy}; kubectl {server} exec {node} -- cat /tmp/sent | cmp - $HERE/sent")).ok();

    let forward = env.sh(format!("exec kubectl {server} port-forward {node} 19100:9100")).spawn();
    forward.wait_for_log("Forwarding");
    assert_eq!(sh("curl -fsS 127.0.0.1:19100").ok(), format!("on {node}"));
}

fn has_rules(host: &str) -> bool {
    on(host, "nft list tables").ok().contains("holdfast")
}

/// Kills and then replaces the gateway on cp-1, while that host keeps calling a node to which it has a route.
fn routed_node_stays_reachable() {
    sh(format!("lab in s2 nft flush chain ip router in; lab in cp-1 ip route add {ROUTED} via 10.78.0.102")).ok();
    let call = format!("curl -fsS -m 10 {ROUTED}:9100");

    // With its agent stopped, the node has no session.
    on("s2-1", "pkill -STOP -f '^holdfast agent'").ok();
    Node("s2-1".into()).wait_for_session(false);
    assert_eq!(on("cp-1", &call).ok(), "on s2-1");
    on("s2-1", "pkill -CONT -f '^holdfast agent'").ok();
    Node("s2-1".into()).wait_for_session(true);

    // The stopped kubelet cannot start the gateway again, so only the kernel can have removed its rules.
    on("cp-1", "systemctl stop kubelet; pkill -KILL -f '^holdfast gateway'").ok();
    wait_until(|| !has_rules("cp-1"));
    assert_eq!(on("cp-1", &call).ok(), "on s2-1");
    on("cp-1", "systemctl start kubelet").ok();
    wait_until(|| has_rules("cp-1"));

    // A connection that is open when its gateway stops is reset, as in any restart of a proxy. The next one must work.
    let calls = on("cp-1", &format!("while :; do {call} || {call} || echo CUT OFF; sleep 0.05; done")).spawn();
    calls.wait_for_log("on s2-1");
    let before = ready_pod("gateway", "cp-1");
    sh("holdfast install --allow-ports 9100,9101").ok();
    assert_ne!(name(&ready_pod("gateway", "cp-1")), name(&before));
    assert_lacks(&calls.log(), "CUT OFF");
}

#[test]
fn convert_alone_lets_kubectl_and_prometheus_reach_nodes_behind_nat() {
    add_hosts(&["cp-2", "s1-1", "s2-1"]);
    let env = TestEnv::with_nodes(0);
    start_web_pod(&env, "s1-1");
    start_web_pod(&env, "s2-1");
    env.sh("timeout 3 kubectl logs s1-1").exits(124);

    convert("--cloud-nodes cp-1,cp-2").ok();
    for server in API_SERVERS {
        kubectl_reaches(&env, server, "s1-1");
    }
    start_prometheus(&env, "cp-2");
    wait_for_scrape(&env, "s1-1");
    doctor::wait_for_findings(&[("kubelets ok", "", ""), ("gateways ok", "", "")]);

    // Other ports are reached only once they are allowed, and only from the node and its pods.
    let from_pod = || env.sh(format!("kubectl exec prometheus -- timeout 3 wget -qO- {BEHIND_NAT}:9100"));
    from_pod().fails_with("terminated with exit code");
    sh("holdfast install --allow-ports 9100").ok();
    from_pod().wait_for_output("on s1-1");
    on("cp-1", "curl -fsS 10.78.0.10:10272").exits_with(&[52, 56]);
    sh(format!("ip route add {BEHIND_NAT} via 10.78.0.10; curl -sS -m 3 {BEHIND_NAT}:9100")).exits(28);

    sh("holdfast -n holdfast-system rollout status holdfast-agent --timeout 2m").ok();
    routed_node_stays_reachable();

    let restarts = || env.pod("prometheus")["status"]["containerStatuses"][0]["restartCount"].as_u64();
    sh("lab reboot cp-2").ok();
    env.sh(format!("kubectl {} logs s1-1", API_SERVERS[0])).wait_for_output("on s1-1");
    wait_for(restarts, |restarts| *restarts > Some(0));
    wait_for_scrape(&env, "s1-1");
    env.sh(format!("kubectl {} logs s1-1", API_SERVERS[1])).wait_for_output("on s1-1");

    sh("holdfast install --gateway=false").ok();
    wait_until(|| !has_rules("cp-1") && !has_rules("cp-2"));
}
