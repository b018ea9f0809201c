//! Gathers one DaemonSet's facts from the caches, for the planner.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::{Resource, ResourceExt};

use super::pulls::Census;
use super::worker::Worker;
use crate::cluster::PodFacts;
use crate::cluster::events::{self, Severity};
use crate::keys;
use crate::upgrade::hold::Hold;
use crate::upgrade::ledger::Ledger;
use crate::upgrade::plan::{self, Fleet, Plan, Pull, Site, Step};
use crate::upgrade::policy::Policy;
use crate::upgrade::release::Release;

impl Worker {
    pub(super) fn plan<'a>(
        &self,
        policy: &'a Policy,
        release: &'a Release,
        ledger: &'a Ledger,
        sites: &'a mut [Site],
        mut census: Census,
    ) -> Plan<'a> {
        for site in sites.iter_mut() {
            if let Some(pod) = &site.pod {
                (site.pull, site.other_pull) = (census.pull_for(&self.shared.cache, pod), census.has_other_pull(pod));
            }
        }
        let is_agent = self.namespace == keys::NAMESPACE && self.daemon_set.name_any() == keys::object::AGENT;
        let (min_ready, pull_slots) = (self.min_ready(), census.free_slots);
        let plan = plan::plan(&Fleet {
            policy,
            release,
            min_ready,
            is_agent,
            ledger,
            sites,
            pull_slots,
            now: Timestamp::now(),
        });
        for next in plan.moves.iter().filter(|next| next.step == Step::StartPull) {
            census.reserve(next.pod);
        }
        plan
    }

    /// Every node that has a pod or a turn, without its pull.
    pub(super) fn survey(&self, ledger: &Ledger) -> Vec<Site> {
        let mut pods: BTreeMap<_, Option<Arc<PodFacts>>> =
            ledger.turns.keys().map(|node| (node.clone(), None)).collect();
        for pod in self.shared.cache.pods_of(&self.namespace, &self.uid) {
            let chosen = pods.entry(pod.node.clone()).or_default();
            if chosen.as_ref().is_none_or(|other| (!other.terminating, other.created) < (!pod.terminating, pod.created))
            {
                *chosen = Some(pod);
            }
        }
        let sites = pods.into_iter().map(|(name, pod)| {
            let node = self.shared.cache.node(&name);
            Site {
                presence: self.shared.hub.presence(&name),
                hold: node.as_ref().zip(pod.as_ref()).and_then(|(node, pod)| Hold::on(node, pod)),
                objection: pod.as_ref().and_then(|pod| self.inquiries.get(&pod.uid)?.objection()),
                pull: Pull::None,
                other_pull: false,
                name,
                node,
                pod,
            }
        });
        sites.collect()
    }

    /// A DaemonSet can only create its newest revision, so an upgrade can happen that nobody planned.
    pub(super) async fn warn_of_slips(&mut self, sites: &[Site], ledger: &Ledger) {
        self.revisions.retain(|node, _| self.shared.cache.node(node).is_some());
        for (site, pod) in sites.iter().filter_map(|site| Some((site, site.pod.as_ref()?))) {
            let earlier = self.revisions.insert(site.name.clone(), pod.revision.clone());
            let Some(earlier) = earlier.filter(|earlier| *earlier != pod.revision) else { continue };
            let cause = match ledger.turns.get(&site.name) {
                Some(turn) if turn.revision == pod.revision => continue,
                Some(turn) => format!("it was released before the upgrade to {} had finished", turn.revision),
                None => "something other than Holdfast deleted the old pod".into(),
            };
            let message =
                format!("node {} went from revision {earlier} to {} unasked: {cause}", site.name, pod.revision);
            let about = self.daemon_set.object_ref(&());
            events::record(&self.shared.client, about, Severity::Warning, "UnplannedUpgrade", &message).await;
        }
    }
}
