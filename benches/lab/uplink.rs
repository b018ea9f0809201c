//! `hack/bench uplink`: the bytes that a node sends and receives over its site's link, compared with a stock node.
//!
//! Three sites of the kubeadm lab have one node each, and are measured at the same time. The first node is a stock one,
//! with a kubelet and kube-proxy. The others also have the agent, the kubelet proxy and the DNS pod, and the last of them
//! has the setting for a metered link. Each site's router counts the IP packets that cross its link, with their headers.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::filler_service::Filler;
use crate::harness::kubeadm::{add_hosts, convert, on};
use crate::harness::shop::lab;
use crate::harness::*;
use crate::number_from_env;

const SITES: [&str; 3] = ["s1", "s2", "s3"];
/// The stock node, the one with the default settings, and the one with a metered link.
const NODES: [&str; 3] = ["s1-1", "s2-1", "s3-1"];
const METERED_HEARTBEAT: &str = "1m";
const API_SERVER_PORT: u16 = 6443;

/// The Services whose traffic stays inside each site, and the others.
const SITE_SERVICES: Range<usize> = 0..1000;
const CLUSTER_SERVICES: Range<usize> = 1000..2000;
/// The first of the former also have an endpoint on each of the three nodes.
const SERVICES_IN_EACH_SITE: usize = 20;

const CHANGE_INTERVAL: Duration = Duration::from_secs(1);
const CHANGE_PERIOD: Duration = Duration::from_secs(120);
/// Longer than the pauses between a client's attempts to reconnect.
const RECONNECTION_PERIOD: Duration = Duration::from_secs(120);
/// After a pull, the kubelet takes up to 40 s to add the image to its Node.
const SETTLING_PERIOD: Duration = Duration::from_secs(45);

pub fn measure() -> Vec<Figure> {
    let _name_server = start_name_server();
    let env = start_sites();
    let mut figures = Vec::new();

    let idle = Traffic::during(|| sleep(Duration::from_mins(number_from_env("BENCH_IDLE", 30))));
    figures.extend(idle.figures("idle", [1.1, 0.5]));

    create_services(&env);
    for (name, services) in [("site-local", SITE_SERVICES), ("cluster-wide", CLUSTER_SERVICES)] {
        let traffic = Traffic::during(|| while_changing(&env, services, || sleep(CHANGE_PERIOD)));
        figures.extend(traffic.figures(&format!("changing {name} endpoints"), [0.5; 2]));
    }
    figures.extend(reconnection(&env).figures("reconnection", [0.5; 2]));
    figures
}

/// While its upstream name server does not answer, CoreDNS asks it twice a second.
fn start_name_server() -> Background {
    std::fs::write(lab_dir().join("Corefile"), ".:53 {\n bind 10.78.0.1\n whoami\n}\n").unwrap();
    sh("exec $LAB_TOOLS/coredns/bin/coredns").spawn()
}

fn start_sites() -> TestEnv {
    add_hosts(&NODES);
    // Otherwise the kernel passes a large response on as one packet, with one set of headers.
    sh("lab in wan ip link set wan gso_max_segs 1").ok();
    for (site, node) in SITES.iter().zip(NODES) {
        sh(format!("lab in {node} ip link set eth0 gso_max_segs 1")).ok();
        let rules = format!(
            "table inet uplink {{ counter total {{}}; counter api {{}}; chain crossing {{ type filter hook forward priority 1;
               counter name total; meta l4proto tcp ct original proto-dst {API_SERVER_PORT} counter name api; }}; }}"
        );
        sh(format!("lab in {site} nft -f -")).stdin(rules).ok();
    }

    let [_, default, metered] = NODES;
    convert(&format!("--cloud-nodes cp-1 --edge-nodes {default},{metered} --offline-reboot")).ok();
    sh(format!("kubectl label node {metered} holdfast.dev/heartbeat-interval={METERED_HEARTBEAT}")).ok();
    sh("kubectl wait --for condition=Ready pods --all -n kube-system --timeout 2m").ok();
    sleep(SETTLING_PERIOD);
    TestEnv::with_nodes(0)
}

fn create_services(env: &TestEnv) {
    for number in SITE_SERVICES {
        let service = Filler::new(env, number);
        service.create(&json!({"holdfast.dev/topology": "site"}));
        if number < SERVICES_IN_EACH_SITE {
            service.add_endpoints(&endpoint_on_each_node(number));
        }
    }
    CLUSTER_SERVICES.for_each(|number| Filler::new(env, number).create(&json!({})));
    wait_for_endpoints(&add_marker(env, CLUSTER_SERVICES.start, 200));
    sleep(SETTLING_PERIOD);
}

fn endpoint_on_each_node(last_octet: usize) -> [(&'static str, String); 3] {
    [0, 1, 2].map(|index| (NODES[index], format!("10.246.{index}.{}", last_octet + 1)))
}

/// Gives a Service endpoints with addresses that no other has, and returns them.
fn add_marker(env: &TestEnv, number: usize, last_octet: usize) -> [(&'static str, String); 3] {
    let endpoints = endpoint_on_each_node(last_octet);
    Filler::new(env, number).add_endpoints(&endpoints);
    endpoints
}

fn kube_proxy_uses(node: &str, address: &str) -> Shell {
    on(node, &format!("iptables-save -t nat | grep -cF -- '--to-destination {address}:'"))
}

fn wait_for_endpoints(endpoints: &[(&str, String)]) {
    for (node, address) in endpoints {
        kube_proxy_uses(node, address).wait_until_ok();
    }
}

/// Replaces a pod outside the three sites once a second, each time of another Service, while `wait` runs.
fn while_changing(env: &TestEnv, services: Range<usize>, wait: impl FnOnce()) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut random, mut next) = (fastrand::Rng::with_seed(1), Instant::now());
            while !is_done.load(Ordering::Relaxed) {
                Filler::new(env, random.usize(services.start + SERVICES_IN_EACH_SITE..services.end)).replace_a_pod();
                next += CHANGE_INTERVAL;
                sleep(next.saturating_duration_since(Instant::now()));
            }
        });
        wait();
        is_done.store(true, Ordering::Relaxed);
    });
}

/// The endpoints of all Services change during the outage, and none afterwards.
fn reconnection(env: &TestEnv) -> Traffic {
    SITES.iter().for_each(|site| lab(&format!("cut {site}")));
    let outage = Duration::from_mins(number_from_env("BENCH_OUTAGE", 10));
    while_changing(env, SITE_SERVICES.start..CLUSTER_SERVICES.end, || sleep(outage));
    let markers = [add_marker(env, SITE_SERVICES.start, 201), add_marker(env, CLUSTER_SERVICES.start, 202)];

    let traffic = Traffic::during(|| {
        SITES.iter().for_each(|site| lab(&format!("heal {site}")));
        sleep(RECONNECTION_PERIOD);
    });

    // A node that is still behind has yet to pay for the rest.
    sh("kubectl wait --for condition=Ready nodes --all --timeout 1s").ok();
    for (node, address) in markers.iter().flatten() {
        kube_proxy_uses(node, address).ok();
    }
    traffic
}

/// What crossed each site's link in some period.
struct Traffic {
    bytes: [f64; 3],
    /// The part of that which was exchanged with kube-apiserver.
    api_bytes: [f64; 3],
    period: Duration,
}

impl Traffic {
    fn during(work: impl FnOnce()) -> Self {
        let read = |counter: &str| {
            SITES.map(|site| {
                let listed = sh(format!("lab in {site} nft -j reset counter inet uplink {counter}")).json();
                listed["nftables"][1]["counter"]["bytes"].as_f64().unwrap()
            })
        };

        let _ = (read("total"), read("api"));
        let started = Instant::now();
        work();
        Self { bytes: read("total"), api_bytes: read("api"), period: started.elapsed() }
    }

    fn figures(&self, name: &str, [default_target, metered_target]: [f64; 2]) -> [Figure; 2] {
        let per_day = |bytes: f64| bytes / 1e6 * Duration::from_hours(24).div_duration_f64(self.period);
        let describe =
            |index: usize| format!("{:.0} kB ({:.1} MB a day)", self.bytes[index] / 1e3, per_day(self.bytes[index]));

        [(1, "default", default_target), (2, "metered", metered_target)].map(|(index, settings, target)| {
            let elsewhere = (self.bytes[index] - self.api_bytes[index]) / 1e3;
            let detail = format!(
                "in {:.0?}: {}, of which {elsewhere:.0} kB not with kube-apiserver; stock {}",
                self.period,
                describe(index),
                describe(0)
            );
            let name = format!("uplink, {name}: bytes with {settings} settings / stock");
            Figure::new(&name, self.bytes[index] / self.bytes[0], AtMost(target), detail)
        })
    }
}
