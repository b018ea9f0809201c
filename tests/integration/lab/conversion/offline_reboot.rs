//! The cache in front of the kubelet, and the guard pod that installs it and rolls it back.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use super::convert;
use crate::harness::*;

const CURRENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const STATE: &str = "/var/lib/holdfast-cache";
const OBJECTS: &str = "/var/lib/holdfast-cache/objects";

/// Gives the test converted nodes. The first test converts them for all, since runs of `convert` wait for each other.
fn converted(env: TestEnv) -> TestEnv {
    static CONVERTING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _converting = CONVERTING.lock();
    if !env.nodes.iter().all(|node| node.object()["metadata"]["labels"][EDGE_LABEL] == "true") {
        convert("").ok();
    }
    env
}

fn enable_cache(node: &Node, flags: &str) -> Shell {
    convert(&format!("--edge-nodes {node} --offline-reboot {flags}"))
}

const CACHE_METRICS_PORT: u16 = 10270;

fn kubeconfig(node: &Node) -> String {
    std::fs::read_to_string(node.file(KUBECONFIG)).unwrap()
}

/// A Deployment whose pod needs a ConfigMap, a Secret and a token. `shell_of` finds its process only if it has all three.
fn deploy(env: &TestEnv, name: &str, node: &Node) {
    let namespace = &env.namespace;
    env.sh(format!(
        "kubectl create configmap {name} --from-literal word=first
        kubectl create secret generic {name} --from-literal key=runs-{name}"
    ))
    .ok();
    let script = format!(
        "[ -s /config/word ] && [ -s /var/run/secrets/kubernetes.io/serviceaccount/token ] \
            && exec sh -c 'sleep 9999; true' $KEY-in-{namespace}"
    );
    let main = json!({
        "name": "main", "image": "lab.local/box:1", "command": ["sh", "-c", script],
        "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": name, "key": "key"}}}],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}],
    });
    let pod = json!({
        "nodeName": node.0,
        "terminationGracePeriodSeconds": 1,
        "containers": [main],
        "volumes": [{"name": "config", "configMap": {"name": name}}],
    });
    let spec = json!({
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
    });
    env.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}));
    shell_of(env, node, name);
}

/// The namespace tells the pod from one of the same name that an earlier test has left to stop on the node.
#[track_caller]
fn shell_of(env: &TestEnv, node: &Node, name: &str) -> String {
    node.pid_of(&format!("runs-{name}-in-{}", env.namespace))
}

/// The names of the pods that have a process on the node. An offline kubelet cannot authorize anyone to ask it.
fn running_pods(node: &Node) -> String {
    // A process may end before its environment is read.
    let script =
        format!("pids=$(lab pids {node}); for pid in $pids; do grep -az ^HOSTNAME= /proc/$pid/environ || true; done");
    sh(script).ok()
}

/// Calls the cache as a kubelet does, with these flags for a client certificate.
fn call_cache(node: &Node, certificate: &str) -> Shell {
    node.sh(&format!("curl -sS --insecure {certificate} https://127.0.0.1:10269/api/v1/nodes/{node}"))
}

/// Calls with the certificate that the kubelet has now, since an earlier test may have made it renew its first one.
fn call_cache_as_kubelet(node: &Node) -> Shell {
    // The link can be absolute, and must then be followed in the node's file system.
    let target = std::fs::read_link(node.file(CURRENT_CERTIFICATE)).unwrap();
    let certificate = Path::new(CURRENT_CERTIFICATE).with_file_name(target.file_name().unwrap());
    call_cache(node, &format!("--cert {}", node.file(certificate.to_str().unwrap()).display()))
}

#[track_caller]
fn assert_handshake_fails(call: Shell) {
    // Depending on timing, curl sees the alert or the closed connection while it connects, sends or receives.
    call.exits_with(&[16, 18, 35, 52, 55, 56]);
}

fn tasks(node: &Node) -> usize {
    sh(format!("ctr -a {node}/containerd.sock -n k8s.io tasks list -q")).ok().lines().count()
}

fn on_disk(node: &Node, text: &str) -> bool {
    // grep exits with 1 when it finds nothing, and with 2 when it cannot read.
    let search = sh(format!("grep -rq --exclude '*.tmp' '{text}' {}", node.file(OBJECTS).display()));
    search.exits_with(&[0, 1]).code == 0
}

#[test]
fn node_reboots_offline_twice_and_then_converges() {
    let env = converted(TestEnv::with_nodes(2));
    let (node, bare) = (&env.nodes[0], &env.nodes[1]);
    let till = DaemonSet::start_on(&env, &env.nodes[..2], json!({STRATEGY: "ota"}));
    let till = till.pod_name(node);
    deploy(&env, "shop", node);
    // In JSON, this time would keep a kubelet from reading any list of Services.
    env.sh("kubectl create service clusterip odd --tcp 80").ok();
    let condition = json!({
        "type": "Odd", "status": "True", "reason": "Odd", "message": "", "lastTransitionTime": "9999-12-31T23:59:59-23:59",
    });
    merge_patch(&env.path("/api/v1", "services/odd/status"), &json!({"status": {"conditions": [condition]}}));
    let (original, shell) = (kubeconfig(node), shell_of(&env, node, "shop"));
    enable_cache(node, "").ok();
    assert_eq!(shell_of(&env, node, "shop"), shell, "running containers are not restarted");
    assert_has(&enable_cache(node, "").ok(), "Nothing to change");
    for name in ["doomed", "torn"] {
        deploy(&env, name, node);
    }
    assert_handshake_fails(call_cache(node, "--cert $PKI/admin.crt --key $PKI/admin.key"));
    assert_handshake_fails(call_cache(node, ""));
    call_cache_as_kubelet(node).reply().is(200, "Node");
    wait_for(|| on_disk(node, "9000-01-01T00:00:00Z"), |is_there| *is_there);
    let cached_tokens = || node.scrape(CACHE_METRICS_PORT).find(r#"holdfast_cache_objects{resource="tokens"}"#);
    wait_for(cached_tokens, |tokens| *tokens >= Some(5.0));

    // It is killed among writes, and a file is damaged as a failing card would leave it.
    let churn =
        env.sh("for round in $(seq 999); do kubectl annotate --overwrite pods --all round=$round; done").spawn();
    churn.wait_for_log("annotated");
    sh(format!("kill -9 {}", node.pid_of("holdfast\0cache"))).ok();
    [node, bare].into_iter().for_each(Node::disconnect);
    drop(churn);
    sh(format!("truncate -s 200 {}/pods-*/torn-*", node.file(OBJECTS).display())).ok();
    env.sh("kubectl delete deployment doomed --wait=false
        kubectl delete secret doomed
        kubectl patch configmap shop -p '{\"data\":{\"word\":\"second\"}}'")
        .ok();
    sh(format!("lab reboot {bare}")).ok();
    for _ in 0..2 {
        sh(format!("lab reboot {node}")).ok();
        assert_ne!(shell_of(&env, node, "shop"), shell_of(&env, node, "doomed"));
        assert!(!wait_for_text(|| running_pods(node), &till).contains("torn"));
        wait_for(
            || node.local_api("GET", "/pods"),
            |reply| reply.code == 200 && reply.body.to_string().contains(&till),
        );
        assert_eq!(node.scrape(CACHE_METRICS_PORT).value(r#"holdfast_cache_faults_total{cause="damaged"}"#), 1.0);
    }
    assert_eq!(tasks(bare), 0, "without the cache nothing runs");

    assert!(on_disk(node, "doomed"));
    let shell = shell_of(&env, node, "shop");
    [node, bare].into_iter().for_each(Node::reconnect);
    shell_of(&env, node, "torn");
    wait_for(|| running_pods(node), |pods| pods.contains("shop") && !pods.contains("doomed"));
    wait_for(|| on_disk(node, "doomed"), |is_there| !is_there);
    // The kubelet refreshes a pod's volumes when the pod changes, and otherwise only once a minute.
    let change_pod = "kubectl annotate --overwrite pods -l app=shop sync=$RANDOM >/dev/null";
    env.sh(format!("{change_pod}; cat /proc/{shell}/root/config/word")).wait_for_output("second");

    // The kubelet can sync its pods some seconds before it reports the node as ready again.
    node.wait_until_ready();
    sh(format!("holdfast revert --yes --nodes {node}")).ok();
    assert_eq!((kubeconfig(node), shell_of(&env, node, "shop")), (original, shell));
    assert!(!node.file(OBJECTS).exists() && node.is_ready());
}

#[test]
fn broken_cache_or_killed_setup_job_never_strands_the_node() {
    let env = converted(TestEnv::with_nodes(1));
    let node = &env.nodes[0];
    let original = kubeconfig(node);
    let readiness = sh(format!("kubectl get node {node} --watch --no-headers")).spawn();
    enable_cache(node, "--cache-image lab.local/box:1 --cache-timeout 5s")
        .fails_with("did not start within 5s; the kubelet has its original kubeconfig");
    enable_cache(node, "--kubelet-kubeconfig /etc/none").fails_with("cannot read /etc/none");

    // A restart that does nothing brings no heartbeat. The run, its Job and the guard are all killed on the way.
    let run = enable_cache(
        node,
        &format!("--kubelet-kubeconfig {KUBECONFIG} --kubelet-restart-command true --cache-timeout 10s"),
    )
    .spawn();
    wait_for_text(|| kubeconfig(node), "127.0.0.1");
    drop(run);
    sh(format!("kill -9 {} {}", node.pid_of("install-cache"), node.pid_of("node-servant\0guard"))).ok();
    let manifests = || sh(format!("ls {}", node.file("/etc/kubernetes/manifests").display())).ok();
    wait_for(manifests, String::is_empty);
    assert_eq!(kubeconfig(node), original);

    enable_cache(node, "--kubelet-restart-command 'systemctl restart kubelet' --cache-timeout 3m").ok();
    enable_cache(node, "--cache-image lab.local/box:1 --cache-timeout 5s")
        .fails_with("the earlier kubelet proxy is back");
    copy_image(&image(), "holdfast:next");
    enable_cache(node, "--cache-image lab.local/holdfast:next --cache-timeout 3m").ok();
    assert_has(
        &sh(format!("kubectl -n kube-system get pod holdfast-cache-{node} -o jsonpath={{.spec}}")).ok(),
        "holdfast:next",
    );
    convert(&format!("--edge-nodes {node} --offline-reboot=false")).ok();
    assert_eq!(kubeconfig(node), original);
    assert_lacks(&readiness.log(), "NotReady");
}

#[test]
fn cache_follows_the_kubelets_renewal_and_passes_through_on_a_full_disk() {
    let env = converted(TestEnv::with_nodes(1));
    let node = &env.nodes[0];
    let in_its_mounts = format!("nsenter --mount --target $(cat {node}.pid)");
    sh(format!("{in_its_mounts} sh -ec 'mkdir -p {STATE}; mount -t tmpfs -o size=2m,mode=700 tmpfs {STATE}'")).ok();
    // The kubeconfig moves to the same small disk.
    let original = kubeconfig(node);
    sh(format!("{in_its_mounts} sh -ec 'mv {KUBECONFIG} {STATE}; ln -s {STATE}/kubelet.conf {KUBECONFIG}'")).ok();
    env.afterwards(format!("{in_its_mounts} sh -ec 'mv {STATE}/kubelet.conf {KUBECONFIG}; umount --lazy {STATE}'"));
    enable_cache(node, "").ok();
    let filler = node.file(STATE).join("filler");
    let fill_disk = || sh(format!("cat /dev/zero >{}", filler.display())).fails_with("No space left");
    fill_disk();
    deploy(&env, "shop", node);
    assert!(node.scrape(CACHE_METRICS_PORT).value(r#"holdfast_cache_faults_total{cause="write_failed"}"#) > 0.0);
    sh("holdfast doctor").wait_for_failure(&format!("{node} (the kubelet proxy cannot write its cache)"));
    std::fs::remove_file(&filler).unwrap();
    wait_until(|| node.session()["diskError"].is_null());
    wait_for(|| on_disk(node, "\"word\":\"first\""), |is_there| *is_there);
    node.scrape(CACHE_METRICS_PORT).assert_has_released_metrics("cache", |_| true);

    // Each of these is a watch, and together they are more than kube-apiserver allows on one connection.
    let maps: Vec<_> =
        (0..260).map(|number| json!({"configMapRef": {"name": format!("map-{number}"), "optional": true}})).collect();
    let spec = json!({
        "nodeName": node.0,
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "lab.local/box:1", "envFrom": maps}],
    });
    env.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "watcher"}, "spec": spec}));
    wait_for(|| env.get("pod watcher"), is_ready);
    env.sh("kubectl delete pod watcher").ok();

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
    let current = node.file(CURRENT_CERTIFICATE);
    std::fs::write(&current, &aging).unwrap();
    sh(format!("{in_its_mounts} /usr/local/sbin/systemctl restart kubelet")).ok();
    let request = wait_for_text(|| sh("kubectl get csr -o name").ok(), "csr-");
    sh(format!("kubectl certificate approve {request}")).ok();
    wait_for(|| std::fs::read_link(&current).unwrap(), |link| !link.ends_with("first.pem"));
    let heartbeats = node.scrape(CACHE_METRICS_PORT).value("holdfast_cache_heartbeats_total");
    wait_for(
        || node.scrape(CACHE_METRICS_PORT).value("holdfast_cache_heartbeats_total"),
        |now| *now > heartbeats + 1.0,
    );
    call_cache_as_kubelet(node).reply().is(200, "Node");
    let replaced = node.file("/var/lib/kubelet/pki/first.pem");
    assert_handshake_fails(call_cache(node, &format!("--cert {}", replaced.display())));

    fill_disk();
    convert(&format!("--edge-nodes {node} --offline-reboot=false")).ok();
    assert_eq!(sh(format!("{in_its_mounts} cat {KUBECONFIG}")).ok(), original.trim());
}

/// Starts an HTTP proxy on the node's loopback, and returns its address and the requests that it has had.
fn http_proxy_on(node: &Node) -> (SocketAddr, Arc<parking_lot::Mutex<String>>) {
    let start = || {
        let namespace = std::fs::File::open(format!("/run/netns/lab-{node}")).unwrap();
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
        sockets::proxy()
    };
    std::thread::scope(|scope| scope.spawn(start).join().unwrap())
}

#[test]
fn proxy_password_is_in_no_pod_and_convert_removes_it_from_an_earlier_installation() {
    let env = converted(TestEnv::exclusive());
    let node = &env.nodes[0];
    let (proxy, requests) = http_proxy_on(node);
    let url = format!("http://ann:hunter2@{proxy}");
    // The pause keeps the running agents as they are. The Job copies the DaemonSet's template.
    let agents = "daemonset/holdfast-agent";
    env.afterwards(format!("{SYSTEM} set env {agents} HTTPS_PROXY-; {SYSTEM} annotate {agents} holdfast.dev/paused-"));
    sh(format!("{SYSTEM} annotate {agents} holdfast.dev/paused=true; {SYSTEM} set env {agents} HTTPS_PROXY={url}"))
        .ok();
    let pods = sh("kubectl get pods --all-namespaces --watch -o json").spawn();

    enable_cache(node, "").ok();
    let mirror_pod = || sh(format!("kubectl -n kube-system get pod holdfast-cache-{node} -o json"));
    mirror_pod().wait_for_output(&format!("http://{proxy}"));
    assert_has(&requests.lock(), "Proxy-Authorization: Basic YW5uOmh1bnRlcjI=");
    assert_lacks(&pods.wait_for_log("install-cache"), "hunter2");

    // An earlier release recorded no layout, and put the whole URL in the manifest.
    let record =
        text(&node.object()["metadata"]["annotations"]["holdfast.dev/converted"]).replace(r#""layout":3,"#, "");
    merge_patch(
        &format!("/api/v1/nodes/{node}"),
        &json!({"metadata": {"annotations": {"holdfast.dev/converted": record}}}),
    );
    sh(format!(
        "cd {}; sed -i 's/\"layout\":3,//' proven.json switched.json
        sed 's|http://{proxy}|{url}|' {1} >manifest; cp manifest {1}",
        node.file(STATE).display(),
        node.file("/etc/kubernetes/manifests/holdfast-cache.yaml").display()
    ))
    .ok();
    mirror_pod().wait_for_output("hunter2");
    let running_id =
        || node.sh(&format!("curl -fsS 127.0.0.1:{CACHE_METRICS_PORT}/metrics | grep ^holdfast_cache_info"));
    let edited_id = running_id().wait_until_ok();

    // The node may have missed some heartbeats while its kubelet proxy was replaced.
    convert(&format!("--edge-nodes {node}")).wait_until_ok();
    assert_ne!(running_id().ok(), edited_id, "the guard cannot tell the new kubelet proxy from the edited one");
    wait_for(|| mirror_pod().wait_until_ok(), |pod| !pod.contains("hunter2"));
    convert(&format!("--edge-nodes {node} --offline-reboot=false")).wait_until_ok();
}

#[test]
fn heartbeat_interval_saves_heartbeats_and_one_that_is_too_long_is_given_up() {
    let env = converted(TestEnv::with_nodes(1));
    let node = &env.nodes[0];
    enable_cache(node, "").ok();
    env.afterwards(format!("kubectl label node {node} holdfast.dev/heartbeat-interval-"));
    let set_interval =
        |value| sh(format!("kubectl label node {node} --overwrite holdfast.dev/heartbeat-interval={value}")).ok();
    let skipped = || node.scrape(CACHE_METRICS_PORT).find(r#"holdfast_cache_requests_total{source="proxy"}"#);

    set_interval("60");
    doctor::wait_for_findings(&[("heartbeats warning", "\"60\" is not a duration from 10s to 5m", "such as 30s")]);
    assert_eq!(skipped(), None);

    // This kubelet renews its Lease every 2 s, and the cluster waits for 8 s. So every other renewal is enough.
    set_interval("10s");
    wait_for(skipped, |count| *count >= Some(3.0));
    assert!(node.is_ready() && node.session()["heartbeatIntervalTooLong"].is_null());

    set_interval("1m");
    doctor::wait_for_findings(&[("heartbeats warning", &format!("now ignore it: {node}"), "grace-period")]);
    node.wait_until_ready();
    let (so_far, forwarded) = (skipped(), || node.scrape(CACHE_METRICS_PORT).value("holdfast_cache_heartbeats_total"));
    let forwarded_so_far = forwarded();
    wait_for(forwarded, |count| *count >= forwarded_so_far + 3.0);
    assert_eq!(skipped(), so_far);
    convert(&format!("--edge-nodes {node} --offline-reboot=false")).ok();
}
