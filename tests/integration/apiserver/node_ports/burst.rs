//! Writes to many Services at the same moment, each on a connection of its own. The benchmarks use this too.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;

use crate::harness::*;

/// kube-apiserver's answer to one write.
#[derive(Debug)]
pub struct Answer {
    pub service: Value,
    pub warnings: Vec<String>,
    #[allow(dead_code, reason = "only the benchmarks measure time")]
    pub duration: Duration,
}

pub struct Burst {
    runtime: tokio::runtime::Runtime,
    client: kube::Client,
    collection: String,
}

impl Burst {
    /// For the Services of the test's namespace.
    pub fn new(env: &TestEnv) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut config = runtime.block_on(kube::Config::infer()).unwrap();
        (config.proxy_url, config.default_retry) = (None, false);
        let client = runtime.block_on(async { kube::Client::try_from(config) }).unwrap();
        Self { runtime, client, collection: env.path("/api/v1", "services") }
    }

    /// NodePort Services with one port each.
    pub fn services(count: usize) -> Vec<Value> {
        let spec = json!({"type": "NodePort", "ports": [{"name": "http", "port": 80}]});
        (0..count).map(|number| service(&format!("web-{number}"), &spec)).collect()
    }

    /// Requires each creation to succeed.
    pub fn create(&self, services: &[Value]) -> Vec<Answer> {
        let post = |service: &Value| http::Request::post(&self.collection).body(service.to_string()).unwrap();
        self.send_all(services.iter().map(post))
    }

    /// Requires each deletion to succeed.
    pub fn delete(&self, services: &[Value]) -> Vec<Answer> {
        let path = |service| format!("{}/{}", self.collection, name(service));
        self.send_all(services.iter().map(|service| http::Request::delete(path(service)).body(String::new()).unwrap()))
    }

    fn send_all(&self, requests: impl Iterator<Item = http::Request<String>>) -> Vec<Answer> {
        let send = async |request: http::Request<String>| {
            let started = Instant::now();
            let response = self.client.send(request.map(|body| body.into_bytes().into())).await.unwrap();
            let (head, body) = response.into_parts();
            let service: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
            assert!(head.status.is_success(), "{service}");

            let warnings = head.headers.get_all("warning").iter().map(|text| text.to_str().unwrap().into()).collect();
            Answer { service, warnings, duration: started.elapsed() }
        };
        self.runtime.block_on(futures::future::join_all(requests.map(send)))
    }
}

fn ports_by_name(answers: &[Answer]) -> BTreeMap<String, Vec<Value>> {
    answers.iter().map(|answer| (name(&answer.service), node_ports(&answer.service))).collect()
}

/// How many Services have the same NodePorts in both.
pub fn count_kept(before: &[Answer], after: &[Answer]) -> usize {
    let before = ports_by_name(before);
    ports_by_name(after).iter().filter(|(name, ports)| before[*name] == **ports).count()
}

pub fn warnings(answers: &[Answer]) -> Vec<&String> {
    answers.iter().flat_map(|answer| &answer.warnings).collect()
}
