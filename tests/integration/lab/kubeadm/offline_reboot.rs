//! The kubelet proxy on a host that kubeadm manages.

use crate::harness::kubeadm::{add_hosts, convert, on, ready_pod, wait_for_heartbeat_through_cache};
use crate::harness::*;

const NODE: &str = "s1-1";
const SECRET_FILES: &str =
    "find /var/lib -name containerd -prune -o -path '*/objects/secrets-*' -name 'card.*' -print | wc -l";

fn start_pod_with_secret(env: &TestEnv, name: &str, node_selector: Value) {
    let main = json!({"name": "main", "image": "lab.local/box:1", "envFrom": [{"secretRef": {"name": "card"}}]});
    let spec = json!({"nodeSelector": node_selector, "terminationGracePeriodSeconds": 0, "containers": [main]});
    env.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}));
    wait_for(|| env.pod(name), is_ready);
}

/// Gives kube-apiserver a second address, with a certificate from another CA, and blocks the first at the site.
fn move_api_server() {
    sh("cd cp-1/etc/kubernetes
        new='req -x509 -newkey rsa:2048 -nodes -days 2'
        openssl $new -subj /CN=new-ca -keyout pki/new-ca.key -out pki/new-ca.crt
        openssl $new -subj /CN=new -keyout pki/new.key -out pki/new.crt -CA pki/new-ca.crt -CAkey pki/new-ca.key \
            -addext subjectAltName=DNS:lab.local -addext basicConstraints=CA:FALSE
        sed -i 's|- kube-apiserver$|&\\n    - --tls-sni-cert-key=/etc/kubernetes/pki/new.crt,/etc/kubernetes/pki/new.key|' \
            manifests/kube-apiserver.yaml")
    .ok();
    sockets::forward("10.78.0.1:6444", "10.78.0.10:6443".into());
    sh("curl -fsS --cacert cp-1/etc/kubernetes/pki/new-ca.crt --resolve lab.local:6444:10.78.0.1 https://lab.local:6444/readyz")
        .wait_for_output("ok");
    sh("lab in s1 nft add rule ip router in tcp dport 6443 drop").ok();
}

fn command_moves_and_leaves_another_holdfast_alone() {
    assert_has(
        &convert("--command-dir /proc/bin").ok(),
        "the holdfast command was not installed: cannot create /proc/lib",
    );
    convert("--command-dir '/opt/my bin'").ok();
    assert_has(&on(NODE, "'/opt/my bin/holdfast' local status").ok(), "Link to the cloud");
    assert_lacks(&on(NODE, "ls /usr/local/{bin,lib}").ok(), "holdfast");

    on(NODE, "echo mine >'/opt/my bin/holdfast'").ok();
    convert("--command-dir ''").ok();
    assert_eq!(on(NODE, "cat '/opt/my bin/holdfast'; ls /opt/lib").ok(), "mine\nholdfast");
}

#[test]
fn kubelet_proxy_follows_a_new_address_and_ca_and_is_erased_by_kubeadm_reset() {
    add_hosts(&[NODE]);
    let env = TestEnv::with_nodes(0);
    env.sh(format!("kubectl create secret generic card --from-literal pin=1234; kubectl label node {NODE} ring=a"))
        .ok();
    start_pod_with_secret(&env, "till", json!({"kubernetes.io/hostname": NODE}));
    start_pod_with_secret(&env, "stray", json!({"ring": "a"}));
    sh(format!("kubectl label node {NODE} ring-")).ok();
    on(NODE, "rm -rf /etc/kubernetes/manifests").ok();

    let output = convert("--cloud-nodes cp-1 --offline-reboot").ok();
    assert_has(&output, "/stray on s1-1 may be stopped when this run restarts the kubelet");
    assert_lacks(&output, "/till on");
    wait_for(|| env.pod("stray")["status"]["reason"].take(), |reason| reason == "NodeAffinity");
    assert_eq!(ready_pod("cache", NODE)["spec"]["securityContext"]["seLinuxOptions"]["type"], "spc_t");
    wait_for(|| on(NODE, SECRET_FILES).ok(), |count| count == "1");

    // A reset takes the proxy and the Secrets with it, while the Node and its record stay.
    on(NODE, "kubeadm reset --force").ok();
    assert_eq!(on(NODE, SECRET_FILES).ok(), "0");
    wait_until(|| !Node(NODE.into()).is_ready());
    sh(format!("lab join {NODE}")).ok();
    doctor::wait_for_findings(&[("reboots warning", NODE, "holdfast convert")]);
    assert_has(&convert("").ok(), "s1-1: install the kubelet proxy");
    wait_for_heartbeat_through_cache(NODE);
    assert_has(&convert("").ok(), "Nothing to change");

    move_api_server();
    let ca = sh("base64 -w0 cp-1/etc/kubernetes/pki/new-ca.crt").ok();
    let edits =
        format!("s|server: .*|server: https://lab.local:6444|; s|\\(certificate-authority-data:\\) .*|\\1 {ca}|");
    on(NODE, &format!("sed -i '{edits}' /etc/kubernetes/kubelet.conf; systemctl restart kubelet")).ok();
    wait_for_heartbeat_through_cache(NODE);

    // The original kubeconfig has the old address, so it must not simply be put back.
    convert("--offline-reboot=false").wait_until_ok();
    let restored = on(NODE, "cat /etc/kubernetes/kubelet.conf").ok();
    assert!(restored.contains("lab.local:6444") && !restored.contains("127.0.0.1"), "{restored}");
    on(NODE, "kubectl --kubeconfig /etc/kubernetes/kubelet.conf get node s1-1").ok();

    command_moves_and_leaves_another_holdfast_alone();
}
