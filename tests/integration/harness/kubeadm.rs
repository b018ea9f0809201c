//! The hosts of `hack/kubeadm-lab`. Each test on that lab has a new cluster, which starts with only cp-1.

use super::{Shell, TestEnv, Value, image, is_ready, json, list, sh, wait_for};

/// Boots the hosts side by side, and joins them to the cluster. The hosts of one site must be added one at a time.
pub fn add_hosts(names: &[&str]) {
    std::thread::scope(|scope| {
        for name in names {
            scope.spawn(move || sh(format!("lab host {name}; lab join {name}")).ok());
        }
    });
}

/// Runs a script as root on a host.
pub fn on(host: &str, script: &str) -> Shell {
    sh(format!("lab in {host} bash -eo pipefail -c \"$SCRIPT\"")).env("SCRIPT", script)
}

pub fn convert(flags: &str) -> Shell {
    sh(format!("holdfast convert --yes --image {} {flags}", image()))
}

/// The node's pod of one of Holdfast's components, once it is ready.
#[track_caller]
pub fn ready_pod(component: &str, node: &str) -> Value {
    let selectors = format!("labelSelector=app.kubernetes.io/component={component}&fieldSelector=spec.nodeName={node}");
    let is_running = |pod: &Value| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null();
    wait_for(|| list(&format!("/api/v1/pods?{selectors}")), |pods| pods.len() == 1 && is_running(&pods[0])).remove(0)
}

/// Starts a pod that is named after its node. It logs "on NODE", and serves that text at the node's port 9100.
pub fn start_web_pod(env: &TestEnv, node: &str) {
    let script = format!("echo on {node} | tee /tmp/index.html; exec httpd -f -p 9100 -h /tmp");
    let main = json!({"name": "main", "image": "lab.local/box:1", "command": ["sh", "-c", script]});
    let spec = json!({"nodeName": node, "hostNetwork": true, "terminationGracePeriodSeconds": 0, "containers": [main]});
    env.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node}, "spec": spec}));
    wait_for(|| env.pod(node), is_ready);
}

/// Waits until the kubelet has renewed its Lease through the kubelet proxy.
#[track_caller]
pub fn wait_for_heartbeat_through_cache(node: &str) {
    let script = "curl -fsS 127.0.0.1:10270/metrics | sed -n 's/^holdfast_cache_heartbeats_total //p' | grep .";
    let heartbeats = || on(node, script).wait_until_ok().parse::<u32>().unwrap();
    let so_far = heartbeats();
    wait_for(heartbeats, |now| *now > so_far);
}
