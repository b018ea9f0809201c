//! What users go on doing meanwhile. A call may fail; one that succeeds must have been right.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread::sleep;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;

use super::{Tally, holds_soon, tell};
use crate::admission::service;
use crate::harness::*;
use crate::rest::{client, runtime};
use crate::{rig, wire};

const PAUSE: Duration = Duration::from_millis(500);

/// The DaemonSets `till`, which is `auto`, and `kiosk`, which is `ota`.
pub fn prepare(scene: &Scene) {
    let kiosk = Set::manifest(&scene.nodes, json!({STRATEGY: "ota"})).to_string().replace("till", "kiosk");
    scene.sh("kubectl create -f -").stdin(kiosk).ok();
    Set::start(scene, json!({STRATEGY: "auto", BUDGET: "1"}));
    scene.apply(&service("a"));
    scene.nodes.iter().for_each(rig::until_reached);
}

fn release(scene: &Scene, set: &str, number: usize) {
    let container = json!({"name": "main", "image": format!("lab.local/box:{}", number % 3 + 1), "env": [{"name": "RELEASE", "value": number.to_string()}]});
    let patch = json!({"spec": {"template": {"metadata": {"labels": {"release": number.to_string()}}, "spec": {"containers": [container]}}}});
    until(|| scene.sh(format!("kubectl patch daemonset {set} -p '{patch}'")).run(), |ran| ran.code == 0);
}

fn runs(pod: &Value, release: usize) -> bool {
    is_ready(pod) && text(&pod["metadata"]["labels"]["release"]).parse() == Ok(release)
}

pub fn update_service(scene: &Scene, end: Instant) -> Tally {
    let ports = "-o 'jsonpath={.spec.ports[*].nodePort}'";
    let (first, mut tally) = (scene.sh(format!("kubectl get service web {ports}")).ok(), Tally::default());
    for name in ["b", "c", "a"].into_iter().cycle().take_while(|_| Instant::now() < end) {
        let updated = scene.sh(format!("kubectl replace {ports} -f -")).stdin(service(name)).run();
        if updated.code == 0 {
            tally.check(updated.out == first, || format!("{first} became {}", updated.out));
        }
        sleep(PAUSE);
    }
    tally
}

/// A stream that is cut may be short, but holds no other bytes than were sent.
pub fn stream(scene: &Scene, end: Instant) -> Tally {
    let targets: Vec<_> = scene.nodes.iter().map(wire::target_on).collect();
    let (mut sent, mut tally, mut whole) = (vec![0; 1 << 20], Tally::default(), 0);
    for target in targets.iter().cycle().take_while(|_| Instant::now() < end) {
        sleep(PAUSE);
        let (Ok(mut stream), mut back) = (wire::connect(&rig::socket(), target), Vec::new()) else { continue };
        fastrand::fill(&mut sent);
        let sending = stream.write_all(wire::REPLY_LAST).and_then(|()| stream.write_all(&sent));
        let _ = sending.and_then(|()| stream.shutdown(Shutdown::Write)).and_then(|()| stream.read_to_end(&mut back));
        tally.check(sent.starts_with(&back), || format!("from {target}"));
        whole += usize::from(back == sent);
    }
    assert!(whole * 2 > tally.checked, "only {whole} of {} streams came back whole", tally.checked);
    tally
}

/// Asks once for each pod. The next release waits, since it would make a request lapse.
pub fn request_upgrades(scene: &Scene, end: Instant) -> Tally {
    let pods = || items(&scene.sh("kubectl get pods -l app=kiosk -o json").run().out.parse().unwrap_or_default());
    let mut tally = Tally::default();
    for number in (1..).take_while(|_| Instant::now() < end) {
        release(scene, "kiosk", number);
        sleep(Duration::from_secs(2));
        let mut accepted = pods();
        accepted.retain(|pod| {
            let ask = format!("kubectl create --raw {API}/namespaces/$NS/pods/{}/upgrade -f /dev/null", name(pod));
            let answer = scene.sh(ask).run().out.parse::<Value>().unwrap_or_default();
            answer["spec"]["requested"] == true
        });
        for node in accepted.iter().map(|pod| &pod["spec"]["nodeName"]) {
            let is_done = || pods().iter().any(|pod| pod["spec"]["nodeName"] == *node && runs(pod, number));
            tally.check(holds_soon(is_done), || format!("release {number} on {node}"));
        }
    }
    tally
}

fn describe(pod: &Value) -> String {
    let state = match () {
        () if !pod["metadata"]["deletionTimestamp"].is_null() => "terminating".into(),
        () if is_ready(pod) => "ready".into(),
        () => format!("not ready, reason {}", condition(pod, "Ready")["reason"]),
    };
    format!("{} on {} is {state}", name(pod), pod["spec"]["nodeName"])
}

/// A node counts against the budget from its pod's deletion until the next has been ready.
pub fn roll_out(scene: &Scene, end: Instant) -> Tally {
    let runtime = runtime();
    let api = Api::<Pod>::namespaced(client(&runtime), &scene.namespace);
    let (mut tally, mut were_ready, mut told) = (Tally::default(), HashSet::new(), HashSet::new());
    let mut look = |number| {
        let Ok(listed) = runtime.block_on(api.list(&ListParams::default().labels("app=till"))) else { return false };
        let mut pods: Vec<_> = listed.iter().map(|pod| json!(pod)).collect();
        let before = std::mem::replace(&mut told, pods.iter().map(describe).collect());
        told.difference(&before).for_each(|news| tell(news));
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        were_ready.extend(pods.iter().filter(|pod| is_ready(pod)).map(name));
        let unavailable =
            scene.nodes.len().saturating_sub(pods.iter().filter(|pod| were_ready.contains(&name(pod))).count());
        tally.check(unavailable <= 1, || format!("{unavailable} nodes at {}", jiff::Timestamp::now()));
        pods.iter().filter(|pod| runs(pod, number)).count() == scene.nodes.len()
    };
    let mut last = 0;
    while Instant::now() < end {
        last += 1;
        release(scene, "till", last);
        // Every other release overtakes the one before it.
        let overtaken = Instant::now() + Duration::from_secs(if last % 2 == 0 { 10 } else { 90 });
        holds_soon(|| look(last) || Instant::now() > overtaken);
    }
    let ended = holds_soon(|| look(last));
    tally.check(ended, || format!("release {last} never ended"));
    tally
}
