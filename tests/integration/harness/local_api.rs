//! What an on-site operator does through the agent's local API.

use super::{DaemonSet, Node, Reply, STRATEGY, TestEnv, Value, condition, json, name, wait_for};

/// `verb` is `upgrade`, `imagepull`, `suspend` or `resume`.
#[track_caller]
pub fn request(env: &TestEnv, node: &Node, pod: &str, verb: &str) -> Reply {
    node.local_api("POST", &env.path("/openyurt.io/v1", &format!("pods/{pod}/{verb}")))
}

/// Waits until the agent lists the pod with this reason in its `PodNeedUpgrade` condition, and returns the pod.
#[track_caller]
pub fn wait_until_listed(node: &Node, pod: &str, reason: &str) -> Value {
    let listed_pod = || {
        let reply = node.local_api("GET", "/pods");
        reply.body["items"].as_array()?.iter().find(|listed| name(listed) == pod).cloned()
    };
    let has_reason = |pod: &Value| condition(pod, "PodNeedUpgrade").is_some_and(|found| found["reason"] == reason);
    wait_for(listed_pod, |pod| pod.as_ref().is_some_and(has_reason)).unwrap()
}

/// Starts an `ota` DaemonSet, and waits until the agent offers an upgrade to `box:2`. Also returns the pod's name.
#[track_caller]
pub fn start_with_upgrade_available<'a>(env: &'a TestEnv, node: &Node) -> (DaemonSet<'a>, String) {
    let till = DaemonSet::start(env, json!({STRATEGY: "ota"}));
    let pod = till.pod_name(node);
    till.set_image("box:2");
    wait_until_listed(node, &pod, "Available");
    (till, pod)
}
