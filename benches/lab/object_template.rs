//! Builds a large cluster from copies of the Node and pods of the real node `edge-1`.
//!
//! The copies are written directly into etcd. On two cores, creating them through kube-apiserver would take longer than
//! all the measurements together.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::client::new_runtime;
use crate::harness::*;
use crate::number_from_env;

const REAL_NODE: &str = "edge-1";
const NAME_PLACEHOLDER: &str = "THE-NAME";
const UID_PLACEHOLDER: &str = "THE-UID";

/// Names for as many simulated nodes as `BENCH_NODES` says, or else for `default_count`.
pub fn node_names(default_count: usize) -> Vec<String> {
    let count = number_from_env("BENCH_NODES", default_count);
    (0..count).map(|number| format!("sim-{number:04}")).collect()
}

/// An object of the real node, which can be copied for other nodes.
pub struct ObjectTemplate {
    /// The part of an etcd key between `/registry/` and the object's name.
    key_prefix: String,
    original_name: String,
    json: String,
}

impl ObjectTemplate {
    /// Labels the real node as an edge node, and makes a template of it.
    pub fn edge_node() -> Self {
        sh(format!("kubectl label --overwrite node {REAL_NODE} {EDGE_LABEL}=true")).ok();
        let node = sh(format!("kubectl get node {REAL_NODE} -o json --show-managed-fields")).json();

        // etcd's keys use this old name for Nodes.
        Self::new("minions".into(), node)
    }

    pub fn pod(pod: Value) -> Self {
        Self::new(format!("pods/{}", pod["metadata"]["namespace"].as_str().unwrap()), pod)
    }

    fn new(key_prefix: String, mut object: Value) -> Self {
        let original_name = name(&object);

        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.remove("resourceVersion");
        metadata.insert("uid".into(), UID_PLACEHOLDER.into());
        metadata.insert("name".into(), NAME_PLACEHOLDER.into());
        Self { key_prefix, original_name, json: object.to_string() }
    }

    /// Writes one copy for each node.
    ///
    /// The objects of one transaction share a resource version, and a watcher that reconnects can miss some of them.
    pub fn write_copies(&self, nodes: &[String], per_transaction: usize) {
        let runtime = new_runtime();
        let etcd_config = kube::Config::new("http://127.0.0.1:2379".parse().unwrap());
        let etcd = runtime.block_on(async { kube::Client::try_from(etcd_config) }).unwrap();

        for batch in nodes.chunks(per_transaction) {
            let puts: Vec<_> = batch.iter().map(|node| self.put_operation(node)).collect();
            let transaction = format!(r#"{{"success": [{}]}}"#, puts.join(","));
            let request = http::Request::post("/v3/kv/txn").body(transaction.into()).unwrap();
            runtime.block_on(etcd.request_text(request)).unwrap();
        }
    }

    /// An operation for etcd's JSON API that stores the copy for `node`.
    fn put_operation(&self, node: &str) -> String {
        let is_node = self.original_name == REAL_NODE;
        let name = if is_node { node.to_owned() } else { format!("{}-{node}", self.original_name) };
        let uid = format!("00000000-0000-4000-8000-{:012x}", fastrand::u64(..1 << 48));
        let object = self.json.replace(REAL_NODE, node).replace(NAME_PLACEHOLDER, &name).replace(UID_PLACEHOLDER, &uid);

        let key = BASE64_STANDARD.encode(format!("/registry/{}/{name}", self.key_prefix));
        let value = BASE64_STANDARD.encode(object);
        format!(r#"{{"requestPut": {{"key": "{key}", "value": "{value}"}}}}"#)
    }
}
