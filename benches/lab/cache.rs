//! What the cache costs a node: time for each request, memory, and writes to its disk.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::SendRequest;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::figure::Target::AtMost;
use crate::figure::{Figure, median, spread};
use crate::harness::*;
use crate::rest::resident;

const ROUNDS: usize = 9;
const CALLS: usize = 200;
/// With the agent and the cache itself, a kubelet's default limit of 110.
const PODS: usize = 108;
/// Longer than the kubelet's period for syncing each pod.
const REST: Duration = Duration::from_secs(90);

pub fn measure() -> Vec<Figure> {
    let node = Node("edge-1".into());
    sh(format!("holdfast convert --yes --image {} --cloud-nodes worker-1 --offline-reboot", image())).ok();
    let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/edge-1";
    let mut figures = vec![
        added_time("cache: ms added at p50 to a request that passes through", lease),
        added_time("cache: ms added at p50 to a request whose answer is kept", "/api/v1/nodes/edge-1"),
    ];

    eprintln!("starting {PODS} pods");
    let objects: Vec<_> = (0..PODS).flat_map(|number| workload(&format!("app-{number}"))).collect();
    sh("kubectl create -f -").stdin(json!({"apiVersion": "v1", "kind": "List", "items": objects})).ok();
    sh("while kubectl get pods --no-headers | grep -v '1/1' >/dev/null; do sleep 5; done; sleep 10").ok();
    let writes = || {
        let scrape = node.sh("curl -sS http://127.0.0.1:10270/metrics").ok();
        metric(&scrape, "holdfast_cache_writes_total")
            - metric(&scrape, r#"holdfast_cache_writes_total{resource="tokens"}"#)
    };
    let before = writes();
    std::thread::sleep(REST);
    let at_rest = writes() - before;
    figures.push(resident("cache: MiB resident for 110 pods", &node.pid_of("holdfast\0cache"), 20.0));
    let detail = format!("in {REST:?}, after {before} until then");
    figures.push(Figure::new("cache: writes at rest, tokens aside", at_rest, AtMost(0.0), detail));
    figures
}

/// A pod with a ConfigMap and a Secret of its own.
fn workload(name: &str) -> [Value; 3] {
    let main = json!({"name": "main", "image": "lab.local/box:1", "envFrom": [{"configMapRef": {"name": name}}, {"secretRef": {"name": name}}]});
    let object = |kind: &str, field: &str, content: Value| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: content});
    let data = json!({"VALUE": "x".repeat(2000)});
    [
        object("ConfigMap", "data", data.clone()),
        object("Secret", "stringData", data),
        object("Pod", "spec", json!({"nodeName": "edge-1", "containers": [main]})),
    ]
}

/// From the node, as its kubelet, over HTTP/2; each call to the cache follows one straight to kube-apiserver.
fn added_time(name: &'static str, path: &'static str) -> Figure {
    let measuring = async move {
        let cache_certificate = Node("edge-1".into()).file("/var/lib/holdfast-cache/tls/tls.crt");
        let direct = connect("10.77.0.1", 6443, &lab_dir().join("pki/ca.crt")).await;
        let cached = connect("127.0.0.1", 10269, &cache_certificate).await;
        let (mut added, mut straight) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let (mut without, mut with) = (Vec::new(), Vec::new());
            for _ in 0..CALLS {
                without.push(time_get(&direct, path).await);
                with.push(time_get(&cached, path).await);
            }
            straight.push(median(&without));
            added.push(median(&with) - median(&without));
        }
        let detail = format!("{}; {:.2} ms without the cache", spread(&added), median(&straight));
        Figure::new(name, median(&added), AtMost(1.0), detail)
    };
    let on_the_node = move || {
        rustix::thread::move_into_link_name_space(std::fs::File::open("/run/netns/lab-edge-1").unwrap().as_fd(), None)
            .unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(measuring)
    };
    std::thread::spawn(on_the_node).join().unwrap()
}

async fn connect(host: &'static str, port: u16, ca: &std::path::Path) -> SendRequest<Bytes> {
    let (mut roots, pki) = (rustls::RootCertStore::empty(), lab_dir().join("pki"));
    roots.add(CertificateDer::from_pem_file(ca).unwrap()).unwrap();
    let (chain, key) = (
        vec![CertificateDer::from_pem_file(pki.join("edge-1.crt")).unwrap()],
        PrivateKeyDer::from_pem_file(pki.join("edge-1.key")).unwrap(),
    );
    let builder = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let mut tls = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)
        .unwrap();
    tls.alpn_protocols = vec![b"h2".into()];
    let tcp = tokio::net::TcpStream::connect((host, port)).await.unwrap();
    tcp.set_nodelay(true).unwrap();
    let io = tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(host.try_into().unwrap(), tcp).await.unwrap();
    let (requests, connection) = h2::client::handshake(io).await.unwrap();
    tokio::spawn(connection);
    requests
}

/// In milliseconds. It asks for protobuf, as a kubelet does.
async fn time_get(requests: &SendRequest<Bytes>, path: &str) -> f64 {
    let request = http::Request::get(format!("https://kubernetes{path}"))
        .header("accept", "application/vnd.kubernetes.protobuf,application/json");
    let started = Instant::now();
    let response =
        requests.clone().ready().await.unwrap().send_request(request.body(()).unwrap(), true).unwrap().0.await.unwrap();
    assert_eq!(response.status(), 200);
    let mut body = response.into_body();
    while let Some(data) = body.data().await {
        body.flow_control().release_capacity(data.unwrap().len()).unwrap();
    }
    started.elapsed().as_secs_f64() * 1e3
}
