//! Calls kube-apiserver as the administrator, from this process. Polling with kubectl would take the CPU that the
//! cluster needs.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};

use super::{Cleanup, EDGE_LABEL, Value, assert_has, items, json, lab_dir, name, wait_for};

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

static ADMIN: LazyLock<kube::Client> = LazyLock::new(|| {
    RUNTIME.block_on(async { client_config(&lab_dir().join("admin.kubeconfig")).await.try_into().unwrap() })
});

pub(super) async fn client_config(kubeconfig: &Path) -> kube::Config {
    let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.unwrap();
    config.proxy_url = None;
    // Tests must see each failure as it is.
    config.default_retry = false;
    config
}

/// An HTTP response. A body that is not JSON is held as a JSON string.
#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub body: Value,
}

impl Reply {
    pub(super) fn new(code: u16, body: &str) -> Self {
        Self { code, body: serde_json::from_str(body).unwrap_or_else(|_| body.into()) }
    }

    /// Requires this status code, and `part` in the body. Returns the body.
    #[track_caller]
    pub fn is(self, code: u16, part: &str) -> Value {
        assert_eq!(self.code, code, "{self:?}");
        assert_has(&self.body.to_string(), part);
        self.body
    }
}

fn try_call(method: &str, path: &str, content_type: &str, body: &str) -> anyhow::Result<Reply> {
    let request = http::Request::builder().method(method).uri(path).header("Content-Type", content_type);
    let request = request.body(body.as_bytes().to_vec().into())?;
    let client = ADMIN.clone();
    let exchange = async {
        let response = client.send(request).await?;
        let code = response.status().as_u16();
        let body = response.into_body().collect().await?.to_bytes();
        Ok(Reply::new(code, &String::from_utf8_lossy(&body)))
    };
    // On a thread of its own, since the benchmarks call this from within another runtime.
    let with_timeout = || RUNTIME.block_on(async { tokio::time::timeout(TIMEOUT, exchange).await? });
    std::thread::scope(|scope| scope.spawn(with_timeout).join().unwrap())
}

/// One call with a JSON body, which may be empty. Requires a response.
#[track_caller]
pub fn call(method: &str, path: &str, body: &str) -> Reply {
    try_call(method, path, "application/json", body).unwrap()
}

#[track_caller]
pub fn create(collection: &str, object: &Value) -> Value {
    call("POST", collection, &object.to_string()).is(201, "")
}

#[track_caller]
pub fn merge_patch(path: &str, patch: &Value) -> Value {
    try_call("PATCH", path, "application/merge-patch+json", &patch.to_string()).unwrap().is(200, "")
}

#[track_caller]
pub(super) fn strategic_patch(path: &str, patch: &Value) -> Value {
    try_call("PATCH", path, "application/strategic-merge-patch+json", &patch.to_string()).unwrap().is(200, "")
}

/// One GET, where the API may be unavailable.
pub fn try_read(path: &str) -> anyhow::Result<Value> {
    let reply = try_call("GET", path, "application/json", "")?;
    anyhow::ensure!(reply.code == 200, "{reply:?}");
    Ok(reply.body)
}

/// The object at `path`, or `None` if the API says that there is none. It waits while the API is unavailable.
#[track_caller]
pub fn find(path: &str) -> Option<Value> {
    let is_answer = |reply: &Reply| reply.code < 500 && reply.code != 429;
    let get = || try_call("GET", path, "application/json", "");
    let reply = wait_for(get, |reply| reply.as_ref().is_ok_and(is_answer)).unwrap();
    if reply.code == 404 { None } else { Some(reply.is(200, "")) }
}

#[track_caller]
pub fn read(path: &str) -> Value {
    find(path).expect(path)
}

#[track_caller]
pub fn list(path: &str) -> Vec<Value> {
    items(&read(path))
}

/// Creates a Node with no kubelet, which exists until the result is dropped.
#[track_caller]
pub fn fake_node(node: Value) -> Cleanup {
    let name = name(&create("/api/v1/nodes", &node));
    let its_pods = format!("pods -A --field-selector spec.nodeName={name}");
    Cleanup(format!("kubectl delete node {name} --ignore-not-found; kubectl delete {its_pods} --force"))
}

/// An edge Node with no kubelet, for an agent that the test starts itself.
pub fn edge_node(name: &str) -> Cleanup {
    fake_node(json!({"metadata": {"name": name, "labels": {EDGE_LABEL: "true"}}}))
}
