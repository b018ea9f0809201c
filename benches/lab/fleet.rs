//! One replica with a large fleet: its caches, and its agents.
//!
//! The fleet is copies of a real kubelet's Node and Pod. They are written straight into etcd with the controllers
//! stopped, since two cores would take longer to create them than to measure everything else.

use std::thread::sleep;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::figure::Target::AtMost;
use crate::figure::{Figure, quantile, spread};
use crate::harness::*;
use crate::outside::{self, Agents, Replica, time_until};
use crate::rest::runtime;

const DAEMON_SETS: usize = 10;
const AGENTS_PER_CORE: usize = 1250;

/// The names of `usual` nodes, or of as many as `BENCH_NODES` says.
pub fn node_names(usual: usize) -> Vec<String> {
    (0..crate::setting("BENCH_NODES", usual)).map(|number| format!("sim-{number:04}")).collect()
}

/// An object of edge-1's, to be copied for other nodes.
pub struct Original {
    folder: &'static str,
    name: String,
    json: String,
}

impl Original {
    fn new(folder: &'static str, mut object: Value) -> Self {
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.remove("resourceVersion");
        metadata.insert("uid".into(), "THE-UID".into());
        let name = metadata.insert("name".into(), "THE-NAME".into()).as_ref().map(text).unwrap();
        Self { folder, name, json: object.to_string() }
    }

    pub fn node() -> Self {
        sh("kubectl label --overwrite node edge-1 openyurt.io/is-edge-worker=true").ok();
        Self::new("minions", sh("kubectl get node edge-1 -o json --show-managed-fields").json())
    }

    /// Objects that are written at a time share a version, and a watcher that reconnects can miss some of them.
    pub fn copy_for(&self, nodes: &[String], at_a_time: usize) {
        let runtime = runtime();
        let etcd = kube::Config::new("http://127.0.0.1:2379".parse().unwrap());
        let etcd = runtime.block_on(async { kube::Client::try_from(etcd) }).unwrap();
        let put = |node: &String| {
            let name = if self.name == "edge-1" { node.clone() } else { format!("{}-{node}", self.name) };
            let uid = format!("00000000-0000-4000-8000-{:012x}", fastrand::u64(..1 << 48));
            let object = self.json.replace("edge-1", node).replace("THE-NAME", &name).replace("THE-UID", &uid);
            let [key, value] =
                [format!("/registry/{}/{name}", self.folder), object].map(|text| BASE64_STANDARD.encode(text));
            format!(r#"{{"requestPut": {{"key": "{key}", "value": "{value}"}}}}"#)
        };
        for some in nodes.chunks(at_a_time) {
            let body = format!(r#"{{"success": [{}]}}"#, some.iter().map(put).collect::<Vec<_>>().join(","));
            runtime.block_on(etcd.request_text(http::Request::post("/v3/kv/txn").body(body.into()).unwrap())).unwrap();
        }
    }
}

fn originals() -> Vec<Original> {
    let server = Replica::start("", "");
    for number in 0..DAEMON_SETS {
        let manifest = Set::manifest(&[], json!({STRATEGY: if number % 2 == 0 { "auto" } else { "ota" }}));
        let mut manifest: Value = manifest.to_string().replace("till", &format!("app-{number}")).parse().unwrap();
        manifest["spec"]["template"]["spec"]["affinity"].take();
        sh("kubectl create -f -").stdin(manifest).ok();
    }
    let pods = until(
        || items(&sh("kubectl get pods -o json --show-managed-fields").json()),
        |pods| pods.len() == DAEMON_SETS && pods.iter().all(is_ready),
    );
    server.stop();
    let originals =
        [Original::node()].into_iter().chain(pods.into_iter().map(|pod| Original::new("pods/default", pod)));
    originals.collect()
}

/// For each of three starts, the seconds until its caches are full and the most MiB that it has held.
fn starts(originals: &[Original], new_nodes: &[String]) -> (Vec<f64>, Vec<f64>) {
    eprintln!("adding {} nodes and their pods", new_nodes.len());
    originals.iter().for_each(|original| original.copy_for(new_nodes, 100));
    let selector = format!("fieldSelector=spec.nodeName={}&resourceVersion=0", new_nodes.last().unwrap());
    time_until(|| items(&sh(format!("kubectl get --raw '/api/v1/pods?{selector}'")).json()).len() == DAEMON_SETS);
    let start = |_| {
        let server = Replica::start("", "");
        let listing = time_until(|| server.process.log().contains("listed the pods"));
        time_until(|| server.process.log().contains("\"leading\":true"));
        sleep(Duration::from_secs(3));
        let cost = (server.seconds_to_start + listing, mebibytes(server.process.pid(), "VmHWM"));
        server.stop();
        cost
    };
    (0..3).map(start).unzip()
}

pub fn measure() -> Vec<Figure> {
    outside::install();
    let (originals, nodes) = (originals(), node_names(5000));
    sh("kill $(cat controller-manager.pid scheduler.pid); lab remove edge-1").ok();
    let (tenth, rest) = nodes.split_at(nodes.len() / 10);
    let ((few_seconds, few_mebibytes), (seconds, peaks)) = (starts(&originals, tenth), starts(&originals, rest));
    let size = format!("{} nodes and {} pods", nodes.len(), nodes.len() * DAEMON_SETS);
    let growth = |what: &str, unit, all: &[f64], tenth| {
        let name = format!("fleet: {what}, over that for a tenth");
        Figure::ratio(&name, AtMost(12.0), unit, &[("all", all.to_vec()), ("a tenth", tenth)])
    };
    let mut figures = vec![
        Figure::new(&format!("fleet: peak MiB for {size}"), quantile(&peaks, 1.0), AtMost(150.0), spread(&peaks)),
        growth("memory", "MiB", &peaks, few_mebibytes),
        growth("time to fill the caches", "s", &seconds, few_seconds),
    ];

    // Each is a process, and even idle ones take their share of a core.
    let nodes = &nodes[..nodes.len().min(AGENTS_PER_CORE * std::thread::available_parallelism().unwrap().get())];
    eprintln!("starting {} agents", nodes.len());
    let (server, mut agents) = (Replica::start("", ""), Agents::new());
    time_until(|| server.process.log().contains("\"leading\":true"));
    sleep(Duration::from_secs(5));
    let alone = mebibytes(server.process.pid(), "VmRSS");
    agents.start_all(nodes, &server);
    let has_its_pods = |node: &String| lab_dir().join(format!("agents/{node}/pods.json")).exists();
    time_until(|| nodes.iter().all(has_its_pods));
    sleep(Duration::from_secs(10));
    let loaded = mebibytes(server.process.pid(), "VmRSS");
    let (each, detail) =
        ((loaded - alone) * 1024.0 / nodes.len() as f64, format!("{alone:.0} MiB with none, {loaded:.0} with all"));
    figures.push(Figure::new(&format!("fleet: KiB for each of {} agents", nodes.len()), each, AtMost(48.0), detail));

    drop(server);
    let server = Replica::start("", "");
    let (reading, dialling) = (server.seconds_to_start, time_until(|| server.sessions() == nodes.len()));
    let detail = format!("the replica served after {reading:.1} s");
    figures.push(Figure::new(
        "fleet: s from a kill until all agents are back",
        reading + dialling,
        AtMost(30.0),
        detail,
    ));
    figures
}
