//! Rollouts, Service updates and streams, while processes are killed and links are cut.

mod faults;
mod work;

use std::collections::BTreeSet;
use std::thread::scope;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

use self::faults::Record;
use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::harness::*;
use crate::rest::{audit_flags, audited_writes};
use crate::{rig, setting};

/// How long an agent's consent is good for.
const CONSENT: SignedDuration = SignedDuration::from_secs(8);

/// What was checked, and what was wrong with it.
#[derive(Default)]
struct Tally {
    checked: usize,
    wrong: Vec<String>,
}

impl Tally {
    fn check(&mut self, holds: bool, otherwise: impl FnOnce() -> String) {
        self.checked += 1;
        self.wrong.extend((!holds).then(otherwise));
    }

    fn figure(self, name: &str, of: &str) -> Figure {
        assert!(self.checked > 0, "there were no {of}");
        let detail = format!("of {} {of} {:.600}", self.checked, self.wrong.join("; "));
        Figure::new(&format!("soak: {name}"), self.wrong.len() as f64, AtMost(0.0), detail.trim_end().into())
    }
}

pub fn run() -> Vec<Figure> {
    let scene = rig::scene(None);
    let flags = format!("{} {}", rig::egress_flag(), audit_flags());
    sh(format!("lab apiserver {flags}")).ok();
    work::prepare(&scene);
    // The first replica and the first node's agent are never killed, so that a leak can show in them.
    let spared = Server::all().remove(0);
    let survivors = [spared.pid(), scene.nodes[0].agent_pid(), rig::worker().pid_of("holdfast\0gateway")];
    let usage = || survivors.each_ref().map(|pid| (descriptors(pid), mebibytes(pid, "RssAnon")));
    let (before, end) = (usage(), Instant::now() + Duration::from_secs(setting("SOAK_SECONDS", 300)));

    let (record, ports, streams, requests, budget) = scope(|scope| {
        let ports = scope.spawn(|| work::update_service(&scene, end));
        let streams = scope.spawn(|| work::stream(&scene, end));
        let requests = scope.spawn(|| work::request_upgrades(&scene, end));
        let budget = scope.spawn(|| work::roll_out(&scene, end));
        let record = faults::inflict(&scene, &spared, &flags, setting("SOAK_SEED", 1), end);
        let [ports, streams, requests, budget] = [ports, streams, requests, budget].map(|work| work.join().unwrap());
        (record, ports, streams, requests, budget)
    });
    eprintln!("{} faults", record.count);

    let mut leaks = Tally::default();
    let lacks = |line: &str, part: &str| holds_soon(|| !scene.sh(line).ok().contains(part));
    leaks.check(lacks("kubectl get pods -l holdfast.dev/pull -o name", "pod/"), || "pull pods".into());
    let ledgers = "kubectl -n holdfast-system get configmaps -l holdfast.dev/ledger -o yaml";
    leaks.check(lacks(ledgers, r#""turns":{""#), || "turns in a ledger".into());
    for (index, process) in ["server", "agent", "gateway"].into_iter().enumerate() {
        let is_back = || usage()[index].0 <= before[index].0 + 8 && usage()[index].1 <= before[index].1 + 8.0;
        leaks.check(holds_soon(is_back), || {
            format!("descriptors and MiB of the {process}: {:?}, from {:?}", usage()[index], before[index])
        });
    }
    vec![
        ports.figure("NodePorts that moved", "updates"),
        streams.figure("streams with wrong bytes", "streams"),
        requests.figure("accepted requests that were lost", "requests"),
        budget.figure("breaches of the budget, or rollouts that never ended", "looks"),
        consents(&scene, record).figure("pods deleted without consent", "deletions"),
        leaks.figure("leaks", "kinds"),
    ]
}

/// Adds to the timeline, which is what explains a broken promise.
fn tell(news: &str) {
    eprintln!("{} {news}", Timestamp::now().strftime("%T%.1f"));
}

/// The limit is for kubelets, which wait longer each time before they restart a container that was killed.
fn holds_soon(mut test: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(240);
    while Instant::now() < deadline {
        if test() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(500));
    }
    false
}

/// Holds kube-apiserver's audit log against the agents' logs and the times at which a node said "not now".
fn consents(scene: &Scene, mut record: Record) -> Tally {
    scene.nodes.iter().for_each(|node| record.keep_log(node));
    let time = |value: &Value| text(value).parse::<Timestamp>().unwrap();
    let given = record.log.iter().filter_map(|(node, line)| {
        let entry: Value = line[line.find('{')?..].parse().ok()?;
        let at = time(&entry["timestamp"]);
        let inhibited = record.inhibited.iter().any(|(other, span)| other == node && span.contains(&at));
        (entry["message"] == "consented to a replacement" && !inhibited).then(|| (text(&entry["name"]), at))
    });
    let (given, mut tally): (BTreeSet<_>, _) = (given.collect(), Tally::default());
    for write in audited_writes() {
        let (pod, at) = (text(&write["objectRef"]["name"]), time(&write["requestReceivedTimestamp"]));
        let is_deletion = write["verb"] == "delete" && write["objectRef"]["resource"] == "pods";
        if is_deletion && write["responseStatus"]["code"] == 200 && !pod.starts_with("holdfast-pull-") {
            let consent = given.range((pod.clone(), at - CONSENT)..=(pod.clone(), at)).next();
            tally.check(consent.is_some(), || format!("{pod} at {at}"));
        }
    }
    tally
}
