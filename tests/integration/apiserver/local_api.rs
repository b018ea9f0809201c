//! The agent's API for the on-site operator.

use crate::harness::local_api::*;
use crate::harness::*;

#[test]
fn on_site_operator_sees_and_upgrades_this_nodes_pods_only() {
    let env = TestEnv::with_nodes(2);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    let (pod, foreign) = (till.pod_name(node), till.pod_name(&env.nodes[1]));
    till.set_image("box:2");
    assert_eq!(
        wait_until_listed(node, &pod, "Available")["spec"]["containers"][0]["env"],
        json!([{"name": "PASSWORD"}])
    );
    let list = node.local_api("GET", "/pods").is(200, "PodList");
    assert!(items(&list).iter().all(|pod| pod["spec"]["nodeName"] == node.0) && !list.to_string().contains("hunter2"));
    request(&env, node, &foreign, "upgrade").is(404, "this node has no pod");
    for forged in ["Origin:https://shop.example", "Host:shop.example"] {
        node.sh(&format!("curl -H {forged} http://127.0.0.1:10267/pods")).reply().is(403, "Status");
    }
    node.sh(&format!("curl -sS http://{}:10267/pods", node.ip())).fails_with("Failed to connect");

    request(&env, node, &pod, "imagepull").is(200, "PodUpgrade");
    till.wait_for_status(node, "its images are on the node");
    request(&env, node, &pod, "suspend").is(200, "Suspended");
    request(&env, node, &pod, "upgrade").is(409, "resume it first");
    request(&env, node, &pod, "resume").is(200, "Available");
    till.assert_not_deleted(&pod);
    request(&env, node, &pod, "upgrade").is(200, r#""requested":true"#);
    till.wait_for_image(node, "box:2");
    env.wait_for_event("UpgradeRequested", &format!("the owner of node {node}"));
}

#[test]
fn local_commands_queue_an_upgrade_while_the_node_is_offline() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let (till, pod) = start_with_upgrade_available(&env, node);
    let local = |command: &str| node.sh(&format!("env -u KUBECONFIG holdfast local {command}"));
    assert_has(&local("status").ok(), "up\n");

    node.go_offline();
    assert_has(&local(&format!("pods -n {}", env.namespace)).ok(), "Available");
    assert_has(&local(&format!("upgrade {}/TILL", env.namespace)).ok(), "the upgrade is queued");
    local("upgrade kiosk").fails_with("this node has no pod \"kiosk\"");
    let status = local("status").ok();
    assert_has(&status, "down since");
    assert_has(&status, &format!("upgrade {}/{pod}", env.namespace));
    till.assert_not_deleted(&pod);

    node.reconnect();
    till.wait_for_image(node, "box:2");
    wait_for(|| local("status -o json").json(), |status| status["agent"]["requests"] == json!([]));
    local("status --agent-port 1").fails_with("run this on an edge node");
}

#[test]
fn token_file_closes_the_api_to_other_callers() {
    let env = TestEnv::with_nodes(0);
    env.sh("echo sesame >$HERE/api-token").ok();
    let _agent = start_agent(&env, "--port 20268 --api-token-file $HERE/api-token");
    let call = |token: &str| sh(format!("curl -H 'Authorization: Bearer {token}' http://127.0.0.1:20268/pods"));
    wait_for(|| call("wrong").try_reply(), Result::is_ok).unwrap().is(401, "Status");
    call("sesame").reply().is(503, "has not yet heard");

    env.sh("holdfast local pods --agent-port 20268").fails_with("name its file with --token-file");
    env.sh("holdfast local pods --agent-port 20268 --token-file $HERE/api-token").fails_with("has not yet heard");
}
