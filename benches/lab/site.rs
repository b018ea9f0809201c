//! `hack/bench site`: what an offline site costs, and how soon it serves again.
//!
//! It runs `docs/shop.yaml` on the kubeadm lab, with the real kube-proxy and CoreDNS. The cluster's further Services have
//! hand-written EndpointSlices, whose endpoints are on nodes outside the site.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::figure::Target::AtMost;
use crate::figure::{Figure, describe_range};
use crate::filler_service::Filler;
use crate::harness::kubeadm::on;
use crate::harness::shop::{self, BACK, FRONT, Sales, in_container, lab};
use crate::harness::*;
use crate::sampling::maximum;

const SERVICE_COUNTS: [usize; 2] = [200, 2000];
const ROUNDS: usize = 3;
/// Longer than the period at which the kubelet syncs each pod.
const IDLE_PERIOD: Duration = Duration::from_secs(90);
/// After a pull, the kubelet takes up to 40 s to add the image to its Node, which the proxy stores.
const SETTLING_PERIOD: Duration = Duration::from_secs(45);
const PROXY_PID: &str = "$(pgrep -f '^holdfast cache')";

pub fn measure() -> Vec<Figure> {
    let env = shop::start();
    shop::convert_site("").ok();

    let (mut figures, mut created) = (Vec::new(), 0);
    for count in SERVICE_COUNTS {
        (created..count).for_each(|number| Filler::new(&env, number).create(&json!({})));
        created = count;
        let name = |what: &str| format!("site, {count} Services: {what}");

        let last_lookup = format!("nslookup -type=a filler-{}.{}.svc.cluster.local", count - 1, env.namespace);
        in_container(FRONT, "till", &last_lookup).wait_until_ok();
        figures.push(idle_writes(&name("KiB written at rest")));
        figures.push(peak_memory(&name("peak MiB of the kubelet proxy, online")));

        lab("cut s1");
        let (boots, deaths): (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|_| (seconds_to_serve(&env), seconds_to_drop(&env))).unzip();
        for (what, times) in [("s from ready pods to a sale, offline", boots), ("s to drop a dead neighbour", deaths)] {
            figures.push(Figure::new(&name(what), maximum(&times), AtMost(10.0), describe_range(&times)));
        }

        // The peak then includes the new lists that replace those from the disk.
        lab(&format!("boot {BACK}; lab heal s1"));
        env.sh("kubectl wait --for condition=Ready nodes,pods --all --timeout 5m").ok();
        Sales::once_selling();
        figures.push(peak_memory(&name("peak MiB of the kubelet proxy, through an offline boot")));
    }
    figures
}

/// A number from a line of one of the proxy's files in `/proc`.
fn read_proc(file: &str, field: &str) -> f64 {
    on(FRONT, &format!("awk '/^{field}:/ {{print $2}}' /proc/{PROXY_PID}/{file}")).ok().parse().unwrap()
}

fn peak_memory(name: &str) -> Figure {
    let detail = format!("{:.1} resident now", read_proc("status", "VmRSS") / 1024.0);
    Figure::new(name, read_proc("status", "VmHWM") / 1024.0, AtMost(60.0), detail)
}

fn idle_writes(name: &str) -> Figure {
    let written = || read_proc("io", "write_bytes") / 1024.0;
    let mut earlier = -1.0;
    while earlier != written() {
        earlier = written();
        sleep(SETTLING_PERIOD);
    }

    on(FRONT, "touch /run/idle-since").ok();
    sleep(IDLE_PERIOD);
    let amount = written() - earlier;
    let paths = on(FRONT, "find /var/lib/holdfast-cache/ -newer /run/idle-since -printf '%P '").ok();
    Figure::new(
        name,
        amount,
        AtMost(0.0),
        format!("in {IDLE_PERIOD:?}, after {earlier} until then; changed: [{paths}]"),
    )
}

/// Reboots both nodes. The time starts when the shop's own two pods are ready, so it includes whatever kube-proxy and the
/// DNS pod still need.
fn seconds_to_serve(env: &TestEnv) -> f64 {
    lab(&format!("power-off {FRONT}; lab power-off {BACK}; lab boot {FRONT}; lab boot {BACK}"));
    for (node, app) in [(FRONT, "till"), (BACK, "db")] {
        let uid = text(&env.get(&format!("pods -l app={app}"))["items"][0]["metadata"]["uid"]);
        wait_for(|| shop::proxy_status(node)["pods"][&uid].take(), |state| state["ready"] == true);
    }

    let ready = Instant::now();
    in_container(FRONT, "till", "timeout 1 wget -qO- db/tea").wait_for_output("tea");
    ready.elapsed().as_secs_f64()
}

fn seconds_to_drop(env: &TestEnv) -> f64 {
    let address = text(&env.get("service db")["spec"]["clusterIP"]);
    let started = Instant::now();
    lab(&format!("power-off {BACK}"));
    // A pod would see the refusal only a second later, when it repeats its first packet.
    on(FRONT, &format!("curl -v -m 0.2 {address}")).wait_for_failure("Connection refused");
    started.elapsed().as_secs_f64()
}
