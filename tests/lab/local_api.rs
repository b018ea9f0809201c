//! The API for the node's owner.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::harness::*;

fn order(scene: &Scene, node: &Node, pod: &str, verb: &str) -> Reply {
    node.local("POST", &format!("/openyurt.io/v1/namespaces/{}/pods/{pod}/{verb}", scene.namespace))
}

/// Waits until the node's own list shows `pod`'s `PodNeedUpgrade` condition with this reason.
#[track_caller]
fn until_listed(node: &Node, pod: &str, reason: &str) -> Value {
    let look =
        || items(&node.local("GET", "/pods").body).into_iter().find(|listed| name(listed) == pod).unwrap_or_default();
    until(look, |pod| condition(pod, "PodNeedUpgrade")["reason"] == reason)
}

#[test]
fn owner_sees_and_upgrades_this_nodes_pods_only() {
    let scene = Scene::with_nodes(2);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let (pod, foreign) = (set.pod_name(node), set.pod_name(&scene.nodes[1]));
    set.release("box:2");
    assert_eq!(until_listed(node, &pod, "Available")["spec"]["containers"][0]["env"], json!([{"name": "PASSWORD"}]));
    let list = node.local("GET", "/pods").is(200, "PodList");
    assert!(items(&list).iter().all(|pod| pod["spec"]["nodeName"] == node.0) && !list.to_string().contains("hunter2"));
    order(&scene, node, &foreign, "upgrade").is(404, "this node has no pod");
    for forged in ["Origin:https://shop.example", "Host:shop.example"] {
        node.sh(&format!("curl -H {forged} http://127.0.0.1:10267/pods")).reply().is(403, "Status");
    }
    assert_eq!(node.sh(&format!("curl http://{}:10267/pods", node.ip())).reply().code, 0);

    order(&scene, node, &pod, "imagepull").is(200, "PodUpgrade");
    set.until_shows(node, "its images are on the node");
    order(&scene, node, &pod, "suspend").is(200, "Suspended");
    order(&scene, node, &pod, "upgrade").is(409, "resume it first");
    order(&scene, node, &pod, "resume").is(200, "Available");
    set.assert_kept(&pod);
    order(&scene, node, &pod, "upgrade").is(200, r#""requested":true"#);
    set.until_runs(node, "box:2");
    assert_has(&scene.events("UpgradeRequested"), &format!("the owner of node {node}"));
}

#[test]
fn token_file_closes_the_api_to_other_callers() {
    let scene = Scene::with_nodes(0);
    scene.sh("echo sesame >$HERE/api-token").ok();
    let _agent = crate::trust::agent(&scene, "--port 20268 --api-token-file $HERE/api-token");
    let call = |token: &str| sh(format!("curl -H 'Authorization: Bearer {token}' http://127.0.0.1:20268/pods")).reply();
    until(|| call("wrong"), |reply| reply.code == 401);
    call("sesame").is(503, "has not yet heard");
}

#[test]
fn offline_request_survives_a_kill_and_a_torn_write() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let pod = set.pod_name(node);
    set.release("box:2");
    until_listed(node, &pod, "Available");
    node.go_offline();
    order(&scene, node, &pod, "upgrade").is(200, "kept on the node");
    for torn in ["requests/999999999998.json", "requests/999999999999.json.tmp", "pods.json.tmp"] {
        std::fs::write(node.file(&format!("/var/lib/holdfast/{torn}")), r#"{"format":1,"ord"#).unwrap();
    }
    let killed = node.agent_pid();
    sh(format!("kill -9 {killed}")).ok();
    until(|| node.agent_pid(), |pid| *pid != killed);
    until_listed(node, &pod, "Waiting");
    node.heal();
    set.until_runs(node, "box:2");
}

/// The same claims, as kube-apiserver would have signed them a day ago.
fn expired(token: &str) -> String {
    let [header, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { panic!("not a JWT") };
    let mut claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap()).unwrap();
    for time in ["iat", "nbf", "exp"] {
        claims[time] = (claims[time].as_i64().unwrap() - 86400).into();
    }
    let key = PrivateKeyDer::from_pem_file(lab_dir().join("pki/service-account.key")).unwrap();
    let key = EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_FIXED_SIGNING, key.secret_der()).unwrap();
    let signed = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
    let signature = key.sign(&aws_lc_rs::rand::SystemRandom::new(), signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[test]
fn node_returns_with_an_expired_token_after_four_releases() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let (pod, agent) = (set.pod_name(node), node.agent());
    set.release("box:3");
    until_listed(node, &pod, "Available");
    node.go_offline();
    order(&scene, node, &pod, "upgrade").is(200, "kept on the node");
    for missed in ["box:4", "box:5", "box:6", "box:2"] {
        set.release(missed);
    }

    let token = format!("/proc/{}/root/etc/holdfast/credential/token", node.agent_pid());
    let volume = format!(
        "/var/lib/kubelet/pods/{}/volumes/kubernetes.io~projected/credential/token",
        text(&agent["metadata"]["uid"])
    );
    let (stale, refusals) =
        (expired(&std::fs::read_to_string(token).unwrap()), || node.agent_log().matches("has expired").count());
    let earlier = refusals();
    // The kubelet writes the good token again whenever it syncs the pod, as it may on the node's return.
    let keep_stale =
        format!("while sleep 0.01; do [[ $(<$FILE) == {stale} ]] || printf %s {stale} >$FILE || true; done");
    let spoiler = sh(keep_stale).env("FILE", node.file(&volume)).spawn();
    until(|| std::fs::read_to_string(node.file(&volume)).unwrap_or_default(), |token| *token == stale);
    // A dial that is under way has read the good token, and would get through when the link returns.
    let dials = || node.sh("ss -Htn state syn-sent not dport 6443").ok();
    let under_way = dials();
    until(dials, |now| now.lines().all(|dial| !under_way.contains(dial)));
    node.heal();
    until(refusals, |count| *count > earlier);
    drop(spoiler);
    // A change to the pod asks for such a sync.
    scene.sh(format!("kubectl -n holdfast-system annotate pod {} $NS=sync", name(&agent))).ok();

    set.until_shows(node, &format!("Available: the request by the owner of node {node} lapsed"));
    set.assert_kept(&pod);
    order(&scene, node, &pod, "upgrade").is(200, "PodUpgrade");
    set.until_runs(node, "box:2");
}
