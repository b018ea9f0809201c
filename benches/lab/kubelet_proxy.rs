//! `hack/bench cache`: what the kubelet proxy costs a node in latency, memory and disk writes.
//!
//! For latency, a client on the node alternates between kube-apiserver and the proxy. Like a kubelet, it uses the
//! node's certificate, HTTP/2 and protobuf. For memory and disk writes, the node is filled with pods and left idle.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::SendRequest;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::figure::Target::AtMost;
use crate::figure::{Figure, describe_range};
use crate::harness::*;
use crate::sampling::median;

const NODE: &str = "edge-1";
const PROXY_PORT: u16 = 10269;
const PROXY_METRICS_PORT: u16 = 10270;

const ROUNDS: usize = 9;
const REQUESTS_PER_ROUND: usize = 200;

/// With the agent and the proxy itself, this makes a kubelet's default limit of 110 pods.
const PODS: usize = 108;
const POD_START_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Longer than the period at which the kubelet syncs each pod.
const IDLE_PERIOD: Duration = Duration::from_secs(90);

pub fn measure() -> Vec<Figure> {
    let node = Node(NODE.into());
    sh(format!("holdfast convert --yes --image {} --cloud-nodes worker-1 --offline-reboot", image())).ok();

    let lease_path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
    let node_path = format!("/api/v1/nodes/{node}");
    let forwarded = added_latency("kubelet proxy: ms added at p50 to a forwarded request", &node, &lease_path);
    let stored = added_latency("kubelet proxy: ms added at p50 to a stored request", &node, &node_path);

    start_pods();
    let earlier_writes = count_disk_writes(&node);
    sleep(IDLE_PERIOD);
    let idle_writes = count_disk_writes(&node) - earlier_writes;
    assert!(idle_writes >= 0.0, "the kubelet proxy restarted, and lost its count of writes");

    let proxy_pid = node.pid_of("holdfast\0cache");
    let memory = Figure::resident_memory("kubelet proxy: MiB resident for 110 pods", proxy_pid, AtMost(20.0));
    let together = memory_together(&[node.agent_pid(), node.pid_of("holdfast\0cache")]);
    let detail = format!("in {IDLE_PERIOD:?}, after {earlier_writes} until then");
    let writes = Figure::new("kubelet proxy: idle disk writes other than tokens", idle_writes, AtMost(0.0), detail);

    vec![forwarded, stored, memory, together, writes]
}

/// The proportional set size counts a page that several processes map, such as one of the program, only once.
fn memory_together(pids: &[String]) -> Figure {
    let sum = |field: &str| -> f64 {
        let kibibytes =
            |pid| sh(format!("awk '/^{field}:/ {{print $2}}' /proc/{pid}/smaps_rollup")).ok().parse::<f64>();
        pids.iter().map(|pid| kibibytes(pid).unwrap() / 1024.0).sum()
    };
    let largest = pids.iter().map(|pid| mebibytes(pid, "RssFile")).fold(0.0, f64::max);
    assert!(sum("Pss_File") > 0.95 * largest, "another process maps the same pages, and takes a share of them");

    let detail = format!("{:.1} anonymous; {:.1} resident, counting shared pages twice", sum("Pss_Anon"), sum("Rss"));
    Figure::new("agent and kubelet proxy: MiB of proportional set size for 110 pods", sum("Pss"), AtMost(20.0), detail)
}

/// Leaves out tokens, which the kubelet renews even on an idle node.
fn count_disk_writes(node: &Node) -> f64 {
    let scrape = node.scrape(PROXY_METRICS_PORT);
    let all_writes = scrape.value("holdfast_cache_writes_total");
    let token_writes = scrape.value(r#"holdfast_cache_writes_total{resource="tokens"}"#);
    all_writes - token_writes
}

fn start_pods() {
    eprintln!("starting {PODS} pods");
    let objects: Vec<_> = (0..PODS).flat_map(|number| pod_with_config(&format!("app-{number}"))).collect();
    sh("kubectl create -f -").stdin(json!({"apiVersion": "v1", "kind": "List", "items": objects})).ok();

    let started = Instant::now();
    while count_ready_pods() < PODS {
        assert!(started.elapsed() < POD_START_TIMEOUT, "the pods were not ready after {POD_START_TIMEOUT:?}");
        sleep(Duration::from_secs(5));
    }

    // Lets the proxy store the pods' last status changes.
    sleep(Duration::from_secs(10));
}

fn count_ready_pods() -> usize {
    let table = sh("kubectl get pods --no-headers").ok();
    table.lines().filter(|row| row.contains("1/1")).count()
}

/// A pod, and a ConfigMap and a Secret that only this pod uses.
fn pod_with_config(name: &str) -> [Value; 3] {
    let metadata = json!({"name": name});
    let data = json!({"VALUE": "x".repeat(2000)});
    let container = json!({
        "name": "main",
        "image": "lab.local/box:1",
        "envFrom": [{"configMapRef": {"name": name}}, {"secretRef": {"name": name}}],
    });
    let pod_spec = json!({"nodeName": NODE, "containers": [container]});

    [
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec}),
    ]
}

fn added_latency(name: &str, node: &Node, path: &str) -> Figure {
    let measure_on_node = || {
        let netns = File::open(format!("/run/netns/lab-{node}")).unwrap();
        rustix::thread::move_into_link_name_space(netns.as_fd(), None).unwrap();

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(compare_with_apiserver(name, node, path))
    };

    // A network namespace belongs to a thread, and the main thread must stay on the control-plane host.
    std::thread::scope(|scope| scope.spawn(measure_on_node).join().unwrap())
}

async fn compare_with_apiserver(name: &str, node: &Node, path: &str) -> Figure {
    let proxy_certificate = node.file("/var/lib/holdfast-cache/tls/tls.crt");
    let apiserver = connect("10.77.0.1", 6443, &lab_dir().join("pki/ca.crt")).await;
    let proxy = connect("127.0.0.1", PROXY_PORT, &proxy_certificate).await;

    let mut direct_medians = Vec::new();
    let mut added_times = Vec::new();
    for _ in 0..ROUNDS {
        let mut direct_times = Vec::new();
        let mut proxied_times = Vec::new();
        for _ in 0..REQUESTS_PER_ROUND {
            direct_times.push(time_get(&apiserver, path).await);
            proxied_times.push(time_get(&proxy, path).await);
        }

        let direct_median = median(&direct_times);
        direct_medians.push(direct_median);
        added_times.push(median(&proxied_times) - direct_median);
    }

    let detail = format!("{}; {:.2} ms without the proxy", describe_range(&added_times), median(&direct_medians));
    Figure::new(name, median(&added_times), AtMost(1.0), detail)
}

/// Opens an HTTP/2 connection as the node's kubelet.
async fn connect(host: &'static str, port: u16, trusted_certificate: &Path) -> SendRequest<Bytes> {
    let connector = TlsConnector::from(Arc::new(kubelet_tls_config(trusted_certificate)));

    let tcp = TcpStream::connect((host, port)).await.unwrap();
    tcp.set_nodelay(true).unwrap();
    let tls = connector.connect(host.try_into().unwrap(), tcp).await.unwrap();

    let (sender, connection) = h2::client::handshake(tls).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn kubelet_tls_config(trusted_certificate: &Path) -> rustls::ClientConfig {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(trusted_certificate).unwrap()).unwrap();

    let pki = lab_dir().join("pki");
    let certificate = CertificateDer::from_pem_file(pki.join(format!("{NODE}.crt"))).unwrap();
    let key = PrivateKeyDer::from_pem_file(pki.join(format!("{NODE}.key"))).unwrap();

    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_root_certificates(roots).with_client_auth_cert(vec![certificate], key).unwrap();
    config.alpn_protocols = vec![b"h2".into()];
    config
}

/// The milliseconds until the whole response has arrived.
async fn time_get(sender: &SendRequest<Bytes>, path: &str) -> f64 {
    let request = http::Request::get(format!("https://kubernetes{path}"))
        .header("accept", "application/vnd.kubernetes.protobuf,application/json");

    let started = Instant::now();
    let mut sender = sender.clone().ready().await.unwrap();
    let end_of_stream = true;
    let (response, _request_body) = sender.send_request(request.body(()).unwrap(), end_of_stream).unwrap();
    let response = response.await.unwrap();
    assert_eq!(response.status(), 200);

    let mut body = response.into_body();
    while let Some(chunk) = body.data().await {
        body.flow_control().release_capacity(chunk.unwrap().len()).unwrap();
    }
    started.elapsed().as_secs_f64() * 1e3
}
