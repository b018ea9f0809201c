//! Upgrade requests that an on-site operator makes while the node is offline.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::harness::local_api::*;
use crate::harness::*;

#[test]
fn offline_request_survives_a_kill_and_a_torn_write() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let (till, pod) = start_with_upgrade_available(&env, node);
    node.go_offline();
    request(&env, node, &pod, "upgrade").is(200, "kept on the node");
    for torn in ["requests/999999999998.json", "requests/999999999999.json.tmp", "pods.json.tmp"] {
        std::fs::write(node.file(&format!("/var/lib/holdfast/{torn}")), r#"{"format":1,"ord"#).unwrap();
    }
    let killed = node.agent_pid();
    sh(format!("kill -9 {killed}")).ok();
    wait_for(|| node.agent_pid(), |pid| *pid != killed);
    wait_until_listed(node, &pod, "Waiting");
    node.reconnect();
    till.wait_for_image(node, "box:2");
}

/// The same claims, as kube-apiserver would have signed them a day ago.
fn expired(token: &str) -> String {
    let [header, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { panic!("not a JWT") };
    let mut claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap()).unwrap();
    for time in ["iat", "nbf", "exp"] {
        claims[time] = (claims[time].as_i64().unwrap() - 8 * 86400).into();
    }
    let key = PrivateKeyDer::from_pem_file(lab_dir().join("pki/service-account.key")).unwrap();
    let key = EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_FIXED_SIGNING, key.secret_der()).unwrap();
    let signed = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
    let signature = key.sign(&aws_lc_rs::rand::SystemRandom::new(), signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[test]
fn node_returns_with_an_expired_token_after_four_revisions() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    let (pod, agent) = (till.pod_name(node), node.agent_pod());
    till.set_image("box:3");
    wait_until_listed(node, &pod, "Available");
    node.go_offline();
    request(&env, node, &pod, "upgrade").is(200, "kept on the node");
    for missed in ["box:4", "box:5", "box:6", "box:2"] {
        till.set_image(missed);
    }

    let token = format!("/proc/{}/root/etc/holdfast/credential/token", node.agent_pid());
    let volume = format!(
        "/var/lib/kubelet/pods/{}/volumes/kubernetes.io~projected/credential/token",
        text(&agent["metadata"]["uid"])
    );
    let stale = expired(&std::fs::read_to_string(token).unwrap());
    let rejections = || node.agent_log().matches("has expired").count();
    let earlier = rejections();
    // The kubelet writes the good token again whenever it syncs the pod, as it may on the node's return.
    let keep_stale =
        format!("while sleep 0.01; do [[ $(<$FILE) == {stale} ]] || printf %s {stale} >$FILE || true; done");
    let overwriter = sh(keep_stale).env("FILE", node.file(&volume)).spawn();
    wait_for(|| std::fs::read_to_string(node.file(&volume)), |token| token.as_ref().is_ok_and(|token| *token == stale))
        .unwrap();
    // A dial that is under way has read the good token, and would get through when the link returns.
    let dials = || node.sh("ss -Htn state syn-sent not dport 6443").ok();
    let under_way = dials();
    wait_for(dials, |now| now.lines().all(|dial| !under_way.contains(dial)));
    node.reconnect();
    wait_for(rejections, |count| *count > earlier);
    drop(overwriter);
    // A change to the pod asks for such a sync.
    env.sh(format!("kubectl -n holdfast-system annotate pod {} $NS=sync", name(&agent))).ok();

    till.wait_for_status(node, &format!("Available: the request by the owner of node {node} expired"));
    till.assert_not_deleted(&pod);
    request(&env, node, &pod, "upgrade").is(200, "PodUpgrade");
    till.wait_for_image(node, "box:2");
}
