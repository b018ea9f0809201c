//! The seeded schedule of what goes wrong.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::tell;
use crate::harness::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillReplica,
    KillAgent,
    KillApiServer,
    CutLink,
    Inhibit,
}

#[derive(Default)]
pub struct Record {
    pub count: usize,
    /// Each line that an agent has logged, with its node.
    pub log: BTreeSet<(String, String)>,
    pub inhibited: Vec<(String, Range<Timestamp>)>,
}

impl Record {
    /// A kubelet removes the logs of containers that are long dead.
    pub fn keep_log(&mut self, node: &Node) {
        self.log.extend(node.agent_log().lines().map(|line| (node.0.clone(), line.into())));
    }
}

pub fn inflict(scene: &Scene, spared: &Server, api_flags: &str, seed: u64, end: Instant) -> Record {
    use Fault::*;
    let (mut random, mut record, mut deck) = (fastrand::Rng::with_seed(seed), Record::default(), Vec::new());
    while Instant::now() < end {
        if deck.is_empty() {
            deck = vec![KillReplica, KillReplica, KillAgent, KillApiServer, CutLink, CutLink, Inhibit];
            random.shuffle(&mut deck);
        }
        let (fault, span) = (deck.pop().unwrap(), Duration::from_secs(random.u64(3..20)));
        let node = &scene.nodes[random.usize(usize::from(matches!(fault, KillAgent))..scene.nodes.len())];
        tell(&match fault {
            KillReplica | KillApiServer => format!("{fault:?}"),
            KillAgent => format!("{fault:?} on {node}"),
            CutLink | Inhibit => format!("{fault:?} on {node} for {span:?}"),
        });
        match fault {
            KillReplica => {
                let others: Vec<_> = Server::all().into_iter().filter(|server| server.name != spared.name).collect();
                let victim = &others[random.usize(..others.len())];
                sh(format!(
                    "kill -9 {}; kubectl -n holdfast-system delete pod {} --wait=false",
                    victim.pid(),
                    victim.name
                ))
                .ok();
            }
            KillAgent => {
                let pid = node.agent_pid();
                record.keep_log(node);
                sh(format!("kill -9 {pid}")).ok();
            }
            KillApiServer => drop(sh(format!("lab apiserver {api_flags}")).ok()),
            CutLink => {
                node.cut();
                sleep(span);
                node.heal();
            }
            Inhibit => {
                let (_file, from) = (node.inhibit("a sale is open"), Timestamp::now() + Duration::from_millis(200));
                sleep(span);
                record.inhibited.push((node.0.clone(), from..Timestamp::now()));
            }
        }
        record.count += 1;
        sleep(Duration::from_secs(random.u64(1..8)));
    }
    record
}
