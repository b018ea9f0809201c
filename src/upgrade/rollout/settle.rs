//! Ends the turns that are over. The cache only suggests which to look at; the proof is read live.

use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Resource, ResourceExt};

use super::consent;
use super::worker::{CONCURRENCY, Worker};
use crate::cluster::events::{self, Severity};
use crate::cluster::{NodeName, PodFacts};
use crate::upgrade::ledger::{Stored, Turn};
use crate::upgrade::placement;
use crate::upgrade::plan::Site;

/// A new pod mostly comes sooner, which saves reading its Node.
const POD_IS_LATE: SignedDuration = SignedDuration::from_secs(10);

enum End {
    Proven(String),
    Moot,
}

impl Worker {
    pub(super) async fn settle(&self, sites: &[Site], stored: &mut Stored) -> anyhow::Result<()> {
        let checks: Vec<_> = sites
            .iter()
            .filter_map(|site| stored.ledger.turns.get(&site.name).map(|turn| self.check(site, turn)))
            .collect();
        let ends: Vec<_> = stream::iter(checks).buffer_unordered(CONCURRENCY).try_collect().await?;
        let ends: Vec<_> = ends.into_iter().flatten().collect();
        let mut ledger = stored.ledger.clone();
        for (node, _) in &ends {
            ledger.turns.remove(node);
        }
        stored.write(&self.shared.client, ledger).await?;
        let proofs =
            ends.iter().filter_map(|(_, end)| if let End::Proven(message) = end { Some(message) } else { None });
        let record = |message| {
            let about = self.daemon_set.object_ref(&());
            events::record(&self.shared.client, about, Severity::Normal, "UpgradeProven", message)
        };
        let records: Vec<_> = proofs.map(String::as_str).map(record).collect();
        stream::iter(records).buffer_unordered(CONCURRENCY).count().await;
        Ok(())
    }

    async fn check(&self, site: &Site, turn: &Turn) -> kube::Result<Option<(NodeName, End)>> {
        let client = &self.shared.client;
        let end = match (&site.node, &site.pod) {
            (None, _) => Api::<Node>::all(client.clone())
                .get_metadata_opt(site.name.as_str())
                .await?
                .is_none()
                .then_some(End::Moot),
            (_, Some(pod)) if turn.is_over(pod, None, self.min_ready()) => Some(End::Moot),
            (Some(node), Some(pod)) if node.ready && turn.is_over(pod, Some(Timestamp::MAX), self.min_ready()) => {
                self.prove(pod, turn).await?
            }
            (Some(node), None) if node.ready && Timestamp::now().duration_since(turn.since) > POD_IS_LATE => {
                self.is_no_longer_wanted(&site.name).await?.then_some(End::Moot)
            }
            _ => None,
        };
        Ok(end.map(|end| (site.name.clone(), end)))
    }

    async fn prove(&self, pod: &PodFacts, turn: &Turn) -> kube::Result<Option<End>> {
        let client = &self.shared.client;
        let heard = consent::lease(client, &pod.node).await?.and_then(|lease| Some(lease.spec?.renew_time?.0));
        if !turn.is_over(pod, heard, self.min_ready()) {
            return Ok(None);
        }
        let live = Api::<Pod>::namespaced(client.clone(), &pod.namespace).get_opt(&pod.name).await?;
        let proven = live.is_some_and(|live| turn.is_over(&PodFacts::from(&live), heard, self.min_ready()));
        Ok(proven.then(|| End::Proven(format!("pod {} runs revision {} on node {}", pod.name, pod.revision, pod.node))))
    }

    /// Whether the node has no pod because the DaemonSet no longer selects it.
    async fn is_no_longer_wanted(&self, node: &NodeName) -> kube::Result<bool> {
        let template = self.daemon_set.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
        let live = Api::<Node>::all(self.shared.client.clone()).get(node.as_str()).await?;
        if template.is_none_or(|template| placement::selects(template, &live)) {
            return Ok(false);
        }
        let api = Api::<Pod>::namespaced(self.shared.client.clone(), &self.namespace);
        let pods = api.list_metadata(&ListParams::default().fields(&format!("spec.nodeName={node}"))).await?;
        Ok(!pods.iter().flat_map(|pod| pod.owner_references()).any(|owner| owner.uid == self.uid.as_str()))
    }
}
