//! What an installation costs a cluster: memory and writes while nothing changes, and time for a Service's update.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Service;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::admission::service;
use crate::figure::Target::AtMost;
use crate::figure::{Figure, interleave, median};
use crate::harness::*;

const REST: Duration = Duration::from_secs(60);

/// kube-apiserver's flags for a log of the servers' writes.
pub fn audit_flags() -> String {
    let servers = "system:serviceaccount:holdfast-system:holdfast-server";
    let writes = json!({"level": "Metadata", "users": [servers], "verbs": ["create", "update", "patch", "delete"]});
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [writes]});
    std::fs::write(lab_dir().join("audit.yaml"), policy.to_string()).unwrap();
    format!("--audit-policy-file {0}/audit.yaml --audit-log-path {0}/log/audit.log", lab_dir().display())
}

pub fn audited_writes() -> Vec<Value> {
    let log = std::fs::read_to_string(lab_dir().join("log/audit.log")).unwrap();
    log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

pub fn resident(name: &str, pid: &str, most: f64) -> Figure {
    let detail = format!("{:.1} of its own, the rest mapped from its program and libraries", mebibytes(pid, "RssAnon"));
    Figure::new(name, mebibytes(pid, "VmRSS"), AtMost(most), detail)
}

/// The lab's administrator.
pub fn client(runtime: &tokio::runtime::Runtime) -> Client {
    let mut config = runtime.block_on(kube::Config::infer()).unwrap();
    config.proxy_url = None;
    runtime.block_on(async { Client::try_from(config) }).unwrap()
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

pub fn measure() -> Vec<Figure> {
    sh(format!("lab apiserver {}; kubectl label node edge-1 openyurt.io/is-edge-worker=true", audit_flags())).ok();
    sh(format!("holdfast install --image {}", image())).ok();
    let scene = Scene::with_nodes(1);
    let set = Set::start(&scene, json!({STRATEGY: "auto"}));
    set.release("box:2");
    set.until_runs(&scene.nodes[0], "box:2");
    set.until_rollout("Complete");
    std::thread::sleep(Duration::from_secs(5));

    let before = audited_writes().len();
    std::thread::sleep(REST);
    let (leases, others): (Vec<_>, Vec<_>) =
        audited_writes().into_iter().skip(before).partition(|write| write["objectRef"]["resource"] == "leases");
    let others: Vec<_> = others.iter().map(|write| text(&write["requestURI"])).collect();
    let detail = format!("{} Lease renewals in {REST:?}; others: {others:?}", leases.len());
    let mut figures = vec![
        Figure::new("at rest: API writes but Lease renewals", others.len() as f64, AtMost(0.0), detail),
        resident("at rest: MiB resident, leading server", &Server::leader().pid(), 20.0),
        resident("at rest: MiB resident, agent", &scene.nodes[0].agent_pid(), 8.0),
    ];
    figures.extend(updates());
    figures
}

/// Each update renames a port and leaves the NodePorts out. The webhooks do not apply to the namespace `plain`.
fn updates() -> [Figure; 2] {
    sh(r#"kubectl create namespace plain; kubectl patch mutatingwebhookconfiguration holdfast --type json \
        -p '[{"op": "add", "path": "/webhooks/0/namespaceSelector/matchExpressions/0/values/-", "value": "plain"}]'"#)
    .ok();
    let runtime = runtime();
    let apis = ["default", "plain"].map(|namespace| Api::<Service>::namespaced(client(&runtime), namespace));
    let versions = ["a", "b"].map(|name| serde_json::from_value::<Service>(service(name)).unwrap());
    apis.iter().for_each(|api| drop(runtime.block_on(api.create(&PostParams::default(), &versions[1])).unwrap()));
    let time = |api: &Api<Service>, version: &Service| {
        let started = Instant::now();
        runtime.block_on(api.replace("web", &PostParams::default(), version)).unwrap();
        started.elapsed().as_secs_f64() * 1e3
    };
    let reviews = || {
        Server::all().iter().map(|server| metric(&server.metrics(), "holdfast_admission_reviews_total")).sum::<f64>()
    };

    let before = reviews();
    let medians = interleave(9, &apis, |api| {
        median(&versions.iter().cycle().take(60).map(|to| time(api, to)).collect::<Vec<_>>())
    });
    let after = reviews();
    assert!(after - before >= 9.0 * 60.0, "the webhook was not called for each update");
    sh("for round in $(seq 10); do kubectl label --overwrite service web round=$round; kubectl create service clusterip other-$round --tcp 80; done").ok();
    (0..10).for_each(|_| _ = time(&apis[0], &versions[1]));
    let sides: Vec<_> = ["with", "without"].into_iter().zip(medians).collect();
    [
        Figure::ratio("admission: a Service's update, over one with no webhook", AtMost(1.2), "ms", &sides),
        Figure::new("admission: calls for other writes", reviews() - after, AtMost(0.0), "of 30 writes".into()),
    ]
}
