//! The cache, and the guard that puts it in front of the kubelet.

use super::convert;
use crate::harness::*;

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const OBJECTS: &str = "/var/lib/holdfast-cache/objects";

fn cached(node: &Node, flags: &str) -> Shell {
    convert(&format!("--edge-nodes {node} --offline-reboot {flags}"))
}

fn reading(node: &Node, series: &str) -> f64 {
    metric(&node.sh("curl -s http://127.0.0.1:10270/metrics").run().out, series)
}

fn kubeconfig(node: &Node) -> String {
    std::fs::read_to_string(node.file(KUBECONFIG)).unwrap()
}

/// A Deployment whose pod needs a ConfigMap, a Secret and a token. Its shell is `NAME-runs` only with all three.
fn deploy(scene: &Scene, name: &str, node: &Node) {
    scene.sh(format!("kubectl create configmap {name} --from-literal word=first; kubectl create secret generic {name} --from-literal key=runs-{name}")).ok();
    let script = format!(
        "[ -s /config/word ] && [ -s /var/run/secrets/kubernetes.io/serviceaccount/token ] && exec sh -c 'sleep 9999; true' $KEY-on-{node}"
    );
    let main = json!({
        "name": "main", "image": "lab.local/box:1", "command": ["sh", "-c", script],
        "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": name, "key": "key"}}}],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}],
    });
    let pod = json!({"nodeName": node.0, "terminationGracePeriodSeconds": 1, "containers": [main], "volumes": [{"name": "config", "configMap": {"name": name}}]});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": {"app": name}}, "spec": pod}});
    scene.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}));
    shell_of(node, name);
}

#[track_caller]
fn shell_of(node: &Node, name: &str) -> String {
    node.pid_of(&format!("runs-{name}-on-"))
}

/// The pods that have a process there. Offline, the kubelet can authorise nobody to ask it.
fn running(node: &Node) -> String {
    sh(format!("for pid in $(lab pids {node}); do grep -az ^HOSTNAME= /proc/$pid/environ || true; done")).run().out
}

fn tasks(node: &Node) -> usize {
    sh(format!("ctr -a {node}/containerd.sock -n k8s.io tasks list -q")).ok().lines().count()
}

fn on_disk(node: &Node, text: &str) -> bool {
    sh(format!("grep -rq '{text}' {}", node.file(OBJECTS).display())).run().code == 0
}

#[test]
fn node_reboots_offline_twice_and_then_converges() {
    let scene = Scene::alone();
    let (node, bare) = (&scene.nodes[0], &scene.nodes[1]);
    convert("").ok();
    convert(&format!("--edge-nodes {node} --offline-reboot=false")).ok();
    let set = Set::start_on(&scene, &scene.nodes[..2], json!({STRATEGY: "ota"}));
    let till = set.pod_name(node);
    deploy(&scene, "shop", node);
    let (original, shell) = (kubeconfig(node), shell_of(node, "shop"));
    cached(node, "").ok();
    assert_eq!(shell_of(node, "shop"), shell, "running containers are not restarted");
    assert_has(&cached(node, "").ok(), "Nothing to change");
    for name in ["doomed", "torn"] {
        deploy(&scene, name, node);
    }
    for (certificate, code) in [
        ("--cert $PKI/admin.crt --key $PKI/admin.key".into(), 0),
        (String::new(), 0),
        (format!("--cert $PKI/{node}.crt --key $PKI/{node}.key"), 200),
    ] {
        assert_eq!(
            node.sh(&format!("curl --insecure {certificate} https://127.0.0.1:10269/api/v1/nodes/{node}")).reply().code,
            code
        );
    }
    until(|| reading(node, r#"holdfast_cache_objects{resource="tokens"}"#), |tokens| *tokens >= 5.0);

    // It is killed among writes, and a file is damaged as a failing card would leave it.
    let churn =
        scene.sh("for round in $(seq 999); do kubectl annotate --overwrite pods --all round=$round; done").spawn();
    until_has(|| churn.log(), "annotated");
    sh(format!("kill -9 {}", node.pid_of("holdfast\0cache"))).ok();
    [node, bare].into_iter().for_each(Node::cut);
    drop(churn);
    sh(format!("truncate -s 200 {}/pods-*/torn-*", node.file(OBJECTS).display())).ok();
    scene.sh("kubectl delete deployment doomed --wait=false; kubectl delete secret doomed; kubectl patch configmap shop -p '{\"data\":{\"word\":\"second\"}}'").ok();
    sh(format!("lab reboot {bare}")).ok();
    for _ in 0..2 {
        sh(format!("lab reboot {node}")).ok();
        assert_ne!(shell_of(node, "shop"), shell_of(node, "doomed"));
        assert!(!until_has(|| running(node), &till).contains("torn"));
        until(|| node.local("GET", "/pods"), |reply| reply.code == 200 && reply.body.to_string().contains(&till));
        assert_eq!(reading(node, r#"holdfast_cache_faults_total{cause="damaged"}"#), 1.0);
    }
    assert_eq!(tasks(bare), 0, "without the cache nothing runs");

    let shell = shell_of(node, "shop");
    [node, bare].into_iter().for_each(Node::heal);
    shell_of(node, "torn");
    until(|| running(node), |pods| !pods.contains("doomed"));
    until(|| on_disk(node, "doomed"), |is_there| !is_there);
    scene.sh("kubectl annotate pods -l app=shop sync=now").ok();
    until_has(|| std::fs::read_to_string(format!("/proc/{shell}/root/config/word")).unwrap(), "second");

    sh(format!("holdfast revert --yes --nodes {node}")).ok();
    assert_eq!((kubeconfig(node), shell_of(node, "shop")), (original, shell));
    assert!(!node.file(OBJECTS).exists() && node.is_ready());
}

#[test]
fn broken_cache_or_dead_servant_never_strands_the_node() {
    let scene = Scene::alone();
    let node = &scene.nodes[0];
    convert("").ok();
    let original = kubeconfig(node);
    let readiness = sh(format!("kubectl get node {node} --watch --no-headers")).spawn();
    cached(node, "--cache-image lab.local/box:1 --cache-timeout 5s")
        .fails_with("did not start within 5s; the kubelet has its original kubeconfig");
    cached(node, "--kubelet-kubeconfig /etc/none").fails_with("cannot read /etc/none");

    // A restart that does nothing brings no heartbeat. The run, its Job and the guard are all killed on the way.
    let run =
        cached(node, &format!("--kubelet-kubeconfig {KUBECONFIG} --kubelet-restart-command true --cache-timeout 20s"))
            .spawn();
    until_has(|| kubeconfig(node), "127.0.0.1");
    drop(run);
    sh(format!("kill -9 {} {}", node.pid_of("install-cache"), node.pid_of("node-servant\0guard"))).ok();
    let manifests = || sh(format!("ls {}", node.file("/etc/kubernetes/manifests").display())).ok();
    until(manifests, String::is_empty);
    assert_eq!(kubeconfig(node), original);

    cached(node, "--kubelet-restart-command 'systemctl restart kubelet' --cache-timeout 3m").ok();
    cached(node, "--cache-image lab.local/box:1 --cache-timeout 5s").fails_with("the earlier cache is back");
    copy_image(&image(), "holdfast:next");
    cached(node, "--cache-image lab.local/holdfast:next --cache-timeout 3m").ok();
    assert_has(
        &sh(format!("kubectl -n kube-system get pod holdfast-cache-{node} -o jsonpath={{.spec}}")).ok(),
        "holdfast:next",
    );
    convert(&format!("--edge-nodes {node} --offline-reboot=false")).ok();
    assert_eq!(kubeconfig(node), original);
    assert!(!readiness.log().contains("NotReady"), "{}", readiness.log());
}

#[test]
fn cache_follows_the_kubelets_renewal_and_passes_through_on_a_full_disk() {
    let scene = Scene::alone();
    let node = &scene.nodes[2];
    let in_its_mounts = format!("nsenter --mount --target $(cat {node}.pid)");
    sh(format!("{in_its_mounts} sh -ec 'mkdir -p {OBJECTS}; mount -t tmpfs -o size=1m,mode=700 tmpfs {OBJECTS}'")).ok();
    convert("").ok();
    cached(node, "").ok();
    let filler = node.file(OBJECTS).join("filler");
    sh(format!("cat /dev/zero >{}", filler.display())).fails_with("No space left");
    deploy(&scene, "shop", node);
    assert!(reading(node, r#"holdfast_cache_faults_total{cause="write_failed"}"#) > 0.0);
    std::fs::remove_file(filler).unwrap();
    until(|| on_disk(node, "\"word\":\"first\""), |is_there| *is_there);

    // Each of these is a watch, and together they are more than kube-apiserver allows on one connection.
    let maps: Vec<_> =
        (0..260).map(|number| json!({"configMapRef": {"name": format!("map-{number}"), "optional": true}})).collect();
    let spec = json!({"nodeName": node.0, "terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": "lab.local/box:1", "envFrom": maps}]});
    scene.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "watcher"}, "spec": spec}));
    until(|| scene.get("pod watcher"), is_ready);
    scene.sh("kubectl delete pod watcher").ok();

    // Nine tenths of this certificate's life are over, so the kubelet renews it at once.
    let read = |name: &str| std::fs::read_to_string(lab_dir().join("pki").join(name)).unwrap();
    let ca_key = rcgen::KeyPair::from_pem(&read("ca.key")).unwrap();
    let (key, mut params, now) =
        (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default(), time::OffsetDateTime::now_utc());
    params.distinguished_name.push(rcgen::DnType::CommonName, format!("system:node:{node}"));
    params.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
    (params.not_before, params.not_after) = (now - time::Duration::hours(10), now + time::Duration::minutes(20));
    let aging =
        params.signed_by(&key, &rcgen::Issuer::from_ca_cert_pem(&read("ca.crt"), ca_key).unwrap()).unwrap().pem()
            + &key.serialize_pem();
    let current = node.file("/var/lib/kubelet/pki/kubelet-client-current.pem");
    std::fs::write(&current, &aging).unwrap();
    sh(format!("{in_its_mounts} /usr/local/sbin/systemctl restart kubelet")).ok();
    let request = until_has(|| sh("kubectl get csr -o name").ok(), "csr-");
    sh(format!("kubectl certificate approve {request}")).ok();
    let link = until(|| std::fs::read_link(&current).unwrap(), |link| !link.ends_with("first.pem"));
    let heartbeats = reading(node, "holdfast_cache_heartbeats_total");
    until(|| reading(node, "holdfast_cache_heartbeats_total"), |now| *now > heartbeats + 1.0);
    let call = |file: &std::path::Path| {
        node.sh(&format!("curl --insecure --cert {} https://127.0.0.1:10269/api/v1/nodes/{node}", file.display()))
            .reply()
            .code
    };
    assert_eq!([link.to_str().unwrap(), "/var/lib/kubelet/pki/first.pem"].map(|file| call(&node.file(file))), [200, 0]);
}
