//! One node's part in a rollout: the facts, and what follows from them.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::Fleet;
use crate::cluster::{NodeFacts, NodeName, PodFacts};
use crate::tunnel::Presence;
use crate::upgrade::hold::Hold;
use crate::upgrade::ledger::Turn;

/// What a node, pod or agent gets to come back in before anything is concluded from its absence.
pub(super) const GRACE: SignedDuration = SignedDuration::from_secs(30);
/// A new pod that is not ready by now, and gives no reason, is reported as the cause of a halt.
const START_DEADLINE: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug)]
pub struct Site {
    pub name: NodeName,
    pub node: Option<Arc<NodeFacts>>,
    pub presence: Presence,
    pub pod: Option<Arc<PodFacts>>,
    pub hold: Option<Hold>,
    pub objection: Option<Objection>,
    pub pull: Pull,
    /// The node is pulling for another pod.
    pub other_pull: bool,
}

/// Why the last attempt at a replacement stopped short.
#[derive(Clone, Debug)]
pub struct Objection {
    pub reason: String,
    pub by_agent: bool,
}

#[derive(Clone, Debug)]
pub enum Pull {
    None,
    /// Created, but not yet in the cache.
    Starting,
    Seen(Arc<PodFacts>),
    /// The API server would not create the pull pod.
    Refused {
        reason: String,
        retry: bool,
    },
}

impl Pull {
    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::Starting | Self::Seen(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reach {
    Online,
    /// The Node is ready, but the agent that must be asked is not there. It may only just have gone.
    NoAgent {
        lately: bool,
    },
    Offline,
}

pub(super) struct Standing<'a> {
    pub site: &'a Site,
    pub turn: Option<&'a Turn>,
    pub reach: Reach,
    pub asks_agent: bool,
    pub outdated: bool,
    /// Its kubelet says that the pod does not work, and its node has not only just come back.
    pub broken: bool,
    /// What has gone wrong with this node's upgrade.
    pub trouble: Option<String>,
    /// An earlier release left it in trouble, and there is another one to try.
    pub needs_repair: bool,
    pub uses_budget: bool,
    /// Its place in the order of waves.
    pub wave: usize,
}

impl<'a> Standing<'a> {
    pub fn of(site: &'a Site, fleet: &Fleet<'a>) -> Self {
        let past = |time: Timestamp, span| fleet.now.duration_since(time) >= span;
        let (pod, turn) = (site.pod.as_deref(), fleet.ledger.turns.get(&site.name));
        let ready_node = site.node.as_deref().filter(|node| node.ready);
        let outdated = pod.is_some_and(|pod| pod.revision != fleet.release.revision && !pod.terminating);
        let unavailable = pod.is_none_or(|pod| !pod.ready || pod.terminating);
        let stays_unready = ready_node.is_some_and(|node| past(node.since, GRACE))
            && pod.is_some_and(|pod| !pod.ready && (past(pod.since, GRACE) || pod.first_stall().is_some()));
        // After an outage a kubelet can take a minute to set its pods right, so they count as they did while it was away.
        let unheard = pod.is_some_and(|pod| pod.unheard && !pod.terminating);
        let broken = stays_unready && !unheard;
        let excused = stays_unready && (outdated || unheard);

        let trouble = match turn {
            Some(_) if ready_node.is_none() => Some("it went offline before its new pod was proven".into()),
            Some(turn) => match pod.filter(|pod| pod.uid != turn.pod || turn.repeat) {
                Some(pod) if !pod.terminating => fault(pod, past(pod.created, START_DEADLINE)),
                _ => past(turn.since, START_DEADLINE).then(|| format!("it has had no new pod for {START_DEADLINE:#}")),
            },
            None => pod.filter(|_| broken && !outdated).and_then(|pod| fault(pod, true)),
        };
        let upgraded = turn.zip(pod).is_some_and(|(turn, pod)| turn.repeat || turn.pod != pod.uid);
        let needs_repair = outdated && upgraded && (broken || trouble.is_some());

        let agent_is_broken = fleet.is_agent && site.presence != Presence::Connected && (broken || needs_repair);
        let asks_agent = ready_node.is_some_and(|node| node.edge) && !agent_is_broken;
        let reach = match site.presence {
            _ if ready_node.is_none() => Reach::Offline,
            Presence::Absent { since } if asks_agent => Reach::NoAgent { lately: !past(since, GRACE) },
            _ => Reach::Online,
        };
        let uses_budget = match turn {
            Some(turn) => !turn.free || trouble.is_some(),
            None => unavailable && ready_node.is_some() && site.hold.is_none() && !excused,
        };
        Self {
            site,
            turn,
            reach,
            asks_agent,
            outdated,
            broken,
            trouble,
            needs_repair,
            uses_budget,
            wave: wave(site, fleet),
        }
    }

    /// Something other than Holdfast has deleted its old pod, which is still stopping.
    pub fn is_leaving(&self, fleet: &Fleet) -> bool {
        let pod = self.site.pod.as_ref().filter(|_| self.turn.is_none());
        pod.is_some_and(|pod| pod.terminating && pod.revision != fleet.release.revision)
    }

    /// Whether the rollout still expects to upgrade this node, rather than passing it by.
    pub fn is_pending(&self) -> bool {
        self.outdated
            && self.site.hold.is_none()
            && matches!(self.reach, Reach::Online | Reach::NoAgent { lately: true })
    }
}

fn fault(pod: &PodFacts, overdue: bool) -> Option<String> {
    let cause = match pod.first_stall() {
        // The reason alone, since the message changes with every retry.
        _ if pod.has_restarted() && (!pod.ready || !overdue) => "has crashed".into(),
        Some(stall) => format!("does not start ({:.64})", stall.reason),
        None if overdue && !pod.ready => "is not ready".into(),
        None => return None,
    };
    Some(format!("its pod {} {cause}", pod.name))
}

fn wave(site: &Site, fleet: &Fleet) -> usize {
    let Some(waves) = &fleet.policy.waves else { return 0 };
    let mut labels = site.node.iter().flat_map(|node| &node.labels);
    let value = labels.find(|(key, _)| key.eq_ignore_ascii_case(&waves.label)).map(|(_, value)| value);
    value
        .and_then(|value| waves.names.iter().position(|name| name.eq_ignore_ascii_case(value)))
        .unwrap_or(waves.names.len())
}
