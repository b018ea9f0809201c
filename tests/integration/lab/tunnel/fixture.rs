//! Sets up the load balancer, the gateway and the egress selector, once for all tunnel tests.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Once;

use crate::harness::*;

/// It closes a connection that has been idle for `IDLE_TIMEOUT`.
const HAPROXY: &str = "
global
  stats socket unix@haproxy.sock level admin
defaults
  mode tcp
  option redispatch 1
  timeout connect 1s
  timeout client IDLE_TIMEOUT
  timeout server IDLE_TIMEOUT
listen tunnel
  bind :::8132 v4v6
  balance roundrobin
  server-template replica 8 127.0.0.1:8132 disabled
";

pub fn socket() -> PathBuf {
    Node::worker().file("/run/holdfast/gateway.sock")
}

#[track_caller]
pub fn scrape_gateway() -> Scrape {
    Node::worker().scrape(10268)
}

pub fn egress_flag() -> String {
    format!("--egress-selector-config-file {}/egress.yaml", lab_dir().display())
}

pub fn install() -> String {
    let choices = "--replicas 3 --tunnel-address 10.77.0.1,localhost --allow-ports 9100 --port-record=false";
    format!("holdfast install --image {} {choices}", image())
}

/// Runs the shipped static pod on the worker, after further edits by sed.
pub fn run_gateway_pod(edits: &str) {
    let (image, manifest) = (image(), "worker-1/etc-kubernetes/manifests/gateway.yaml");
    // The kubelet takes 10 s longer to start a static pod that has the name of one that is still stopping.
    let name = format!("holdfast-gateway-{}", fastrand::u32(..));
    let edits = format!("s|name: holdfast-gateway$|name: {name}|; s|image: holdfast|image: {image}|; {edits}");
    sh(format!("rm -f {manifest}")).ok();
    wait_for(|| Node::worker().sh("ss -Hltn sport 10268").ok(), String::is_empty);
    sh(format!("sed \"{edits}\" $ROOT/manifests/gateway/pod.yaml >{manifest}")).ok();
}

/// Gives the static pod its kubeconfig, and waits until it runs.
pub fn start_gateway_pod() {
    sh("lab user holdfast-gateway /CN=holdfast:gateway
        kubectl config view --kubeconfig holdfast-gateway.kubeconfig --flatten >worker-1/etc-kubernetes/holdfast-gateway.conf")
    .ok();
    run_gateway_pod("");
    scrape_gateway();
}

fn set_up() {
    // A little longer than the tunnel takes to notice a dead link, with the tests' timers or with the real ones.
    let idle_timeout = if std::env::var_os("HOLDFAST_TEST_TIMERS").is_some() { "8s" } else { "20s" };
    std::fs::write(lab_dir().join("haproxy.cfg"), HAPROXY.replace("IDLE_TIMEOUT", idle_timeout)).unwrap();
    let haproxy =
        sh(format!("haproxy -db -f haproxy.cfg & tail --pid {} -f /dev/null; kill 0", std::process::id())).spawn();
    wait_for(|| UnixStream::connect(lab_dir().join("haproxy.sock")).map_err(|_| haproxy.log()), Result::is_ok).unwrap();
    std::mem::forget(haproxy);
    std::thread::spawn(follow_endpoints);

    start_gateway_pod();
    let path = socket().display().to_string();
    sh(format!("sed 's|udsName: [^}}]*|udsName: {path}|' $ROOT/manifests/gateway/egress-selector.yaml >egress.yaml"))
        .ok();
    sh(format!("lab apiserver {}; {}", egress_flag(), install())).ok();
    // In a lab that was kept, the agents are an earlier build's.
    sh("holdfast upgrade -n holdfast-system holdfast-agent --all-nodes --force --wait --timeout 2m").ok();
}

/// Keeps HAProxy's servers those that are ready, as an ingress controller would.
fn follow_endpoints() {
    let mut slots: [Option<String>; 8] = Default::default();
    let path = "/apis/discovery.k8s.io/v1/endpointslices?watch=1&resourceVersion=0&\
        labelSelector=kubernetes.io/service-name=holdfast-tunnel";
    loop {
        let mut watch = std::process::Command::new("kubectl");
        let mut watch = watch
            .args(["get", "--raw", path])
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap();
        for line in BufReader::new(watch.stdout.take().unwrap()).lines().map_while(Result::ok) {
            let event: Value = match serde_json::from_str(&line) {
                Ok(event) => event,
                // kube-apiserver was stopped in the middle of a line.
                Err(_) => break,
            };
            let endpoints = event["object"]["endpoints"].as_array().into_iter().flatten();
            let ready: Vec<_> = endpoints
                .filter(|end| end["conditions"]["ready"] == true)
                .map(|end| text(&end["addresses"][0]))
                .collect();
            slots.iter_mut().for_each(|slot| drop(slot.take_if(|ip| !ready.contains(ip))));
            for ip in ready {
                if !slots.contains(&Some(ip.clone())) {
                    *slots.iter_mut().find(|slot| slot.is_none()).unwrap() = Some(ip);
                }
            }
            let commands = slots.iter().zip(1..).map(|(slot, number)| {
                let set = format!("set server tunnel/replica{number}");
                slot.as_ref().map_or(format!("{set} state maint"), |ip| format!("{set} addr {ip};{set} state ready"))
            });
            let mut admin = UnixStream::connect(lab_dir().join("haproxy.sock")).unwrap();
            writeln!(admin, "{}", commands.collect::<Vec<_>>().join(";")).unwrap();
            admin.read_to_end(&mut Vec::new()).unwrap();
        }
        watch.wait().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(300));
    }
}

/// Sets the cluster up if no test has yet, claims a test environment, and waits until its kubelets can be reached.
pub fn with_tunnel(claim: impl FnOnce() -> TestEnv) -> TestEnv {
    static SET_UP: Once = Once::new();
    SET_UP.call_once(set_up);
    let env = claim();
    env.nodes.iter().for_each(wait_until_reachable);
    env
}

pub fn ping(node: &Node) -> Shell {
    sh(format!("kubectl get --raw /api/v1/nodes/{node}/proxy/healthz"))
}

#[track_caller]
pub fn wait_until_reachable(node: &Node) {
    ping(node).wait_for_output("ok");
}

/// The replicas that the test's agents are connected to, sorted.
pub fn connected_replicas(env: &TestEnv) -> Vec<String> {
    let replica_of = |node: &Node| node.session()["replica"].as_str().map(String::from);
    let replicas: BTreeSet<_> = env.nodes.iter().filter_map(replica_of).collect();
    replicas.into_iter().collect()
}

/// When the node's agent, and when a server, last closed their connection because the other end was silent.
pub fn last_keepalive_timeouts(node: &Node) -> [Option<jiff::Timestamp>; 2] {
    let server_logs: Vec<_> = Server::all().iter().map(Server::log).collect();
    [node.agent_log(), server_logs.join("\n")].map(|log| {
        let entries = log.lines().filter_map(|line| line[line.find('{')?..].parse::<Value>().ok());
        let timeouts = entries.filter(|entry| entry["reason"].as_str().is_some_and(|reason| reason.contains("silent")));
        let of_node = timeouts.filter(|entry| entry["message"] == "disconnected" || entry["node"] == node.0);
        of_node.map(|entry| text(&entry["timestamp"]).parse().unwrap()).max()
    })
}

/// Starts the pod `NODE` there, which says "started" and then copies the file `/tmp/say` to its log.
pub fn start_pod(env: &TestEnv, node: &Node) {
    let script = "echo started; mkdir /tmp/www; echo page >/tmp/www/index.html; httpd -p 8000 -h /tmp/www; \
        touch /tmp/say; tail -f /tmp/say & cat";
    let main = json!({
        "name": "main",
        "image": "lab.local/box:1",
        "command": ["sh", "-c", script],
        "stdin": true,
        "volumeMounts": [{"name": "here", "mountPath": "/here"}],
    });
    let spec = json!({
        "nodeName": node.0,
        "terminationGracePeriodSeconds": 0,
        "containers": [main],
        "volumes": [{"name": "here", "hostPath": {"path": env.directory}}],
    });
    env.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node.0}, "spec": spec}));
    env.sh(format!("kubectl logs {node}")).wait_for_output("started");
}

/// Calls `kubectl logs` on each of the env's pods, again and again.
pub fn keep_calling(env: &TestEnv) -> Load {
    env.nodes.iter().for_each(|node| start_pod(env, node));
    let calls: Vec<_> =
        env.nodes.iter().map(|node| format!("kubectl logs {node} && kubectl exec {node} -- true")).collect();
    Load::start(env, &calls.join(" && "))
}
