//! Facts for the planner's tests.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{Fleet, Plan, Pull, Site, plan};
use crate::cluster::{ContainerFacts, NodeFacts, PodFacts};
use crate::keys::daemon_set::UPGRADE_STRATEGY;
use crate::tunnel::Presence;
use crate::upgrade::ledger::Ledger;
use crate::upgrade::policy::Policy;
use crate::upgrade::release::Release;

/// Seconds after a Monday noon, UTC.
pub fn time(seconds: i64) -> Timestamp {
    "2026-01-05T12:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_secs(seconds)
}

/// `auto`, unless `annotations` say otherwise.
pub fn policy(annotations: &[(&str, &str)]) -> Policy {
    let all = [(UPGRADE_STRATEGY, "auto")].iter().chain(annotations);
    Policy::read(&all.map(|(key, value)| (key.to_string(), value.to_string())).collect(), Some("OnDelete"))
}

pub fn release(revision: &str, image: &str) -> Release {
    let spec = serde_json::from_value(json!({"containers": [{"name": "main", "image": image}]})).unwrap();
    Release { revision: revision.into(), generation: None, spec }
}

/// A ready pod with the image `box`, an hour old.
pub fn pod(node: &str, revision: &str) -> PodFacts {
    let main = ContainerFacts { name: "main".into(), image: "box".into(), image_present: true, ..Default::default() };
    PodFacts {
        name: format!("{node}-{revision}"),
        uid: format!("{node}-{revision}").as_str().into(),
        node: node.into(),
        revision: revision.into(),
        ready: true,
        created: time(-3600),
        since: time(-3600),
        containers: vec![main],
        ..Default::default()
    }
}

/// An edge node that has long been online, with a pod of revision `v1`.
pub fn site(name: &str) -> Site {
    let node = NodeFacts { name: name.into(), edge: true, ready: true, since: time(-3600), ..Default::default() };
    Site {
        name: name.into(),
        node: Some(Arc::new(node)),
        presence: Presence::Connected,
        pod: Some(Arc::new(pod(name, "v1"))),
        hold: None,
        objection: None,
        pull: Pull::None,
        other_pull: false,
    }
}

impl Site {
    pub fn node_mut(&mut self) -> &mut NodeFacts {
        Arc::make_mut(self.node.as_mut().unwrap())
    }

    pub fn pod_mut(&mut self) -> &mut PodFacts {
        Arc::make_mut(self.pod.as_mut().unwrap())
    }

    /// As in Kubernetes, going offline makes its pod not ready, and coming back does not undo that.
    pub fn set_online(&mut self, online: bool, since: Timestamp) {
        self.presence = if online { Presence::Connected } else { Presence::Absent { since } };
        (self.node_mut().ready, self.node_mut().since) = (online, since);
        if !online && self.pod.as_ref().is_some_and(|pod| pod.ready) {
            let pod = self.pod_mut();
            (pod.ready, pod.unheard, pod.since) = (false, true, since);
        }
    }
}

/// Everything that the planner is given, owned.
#[derive(Clone)]
pub struct Facts {
    pub policy: Policy,
    pub release: Release,
    pub min_ready: SignedDuration,
    pub is_agent: bool,
    pub ledger: Ledger,
    pub sites: Vec<Site>,
    pub pull_slots: usize,
    pub now: Timestamp,
}

impl Facts {
    /// Nodes `n0`, `n1`, … and a release `v2` that needs no pull.
    pub fn new(nodes: usize, annotations: &[(&str, &str)]) -> Self {
        Self {
            policy: policy(annotations),
            release: release("v2", "box"),
            min_ready: SignedDuration::ZERO,
            is_agent: false,
            ledger: Ledger::default(),
            sites: (0..nodes).map(|index| site(&format!("n{index}"))).collect(),
            pull_slots: 100,
            now: time(0),
        }
    }

    pub fn plan(&self) -> Plan<'_> {
        let Self { policy, release, ledger, sites, .. } = self;
        let Self { min_ready, is_agent, pull_slots, now, .. } = *self;
        plan(&Fleet { policy, release, min_ready, is_agent, ledger, sites, pull_slots, now })
    }
}
