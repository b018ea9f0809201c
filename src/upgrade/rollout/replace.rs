//! The only place where a DaemonSet's pod is deleted.
//!
//! The order is what makes it safe: consent, mark the pod, record the turn, look again at the DaemonSet and the Node,
//! and delete that version of the pod. Any write to the pod in between, such as a suspension, makes the deletion fail.

use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, Resource};
use tokio::time::Instant;

use super::consent::{self, Inquiry};
use super::report;
use super::worker::{Worker, outrun_is_fine};
use crate::cluster::events::{self, Severity};
use crate::cluster::{NodeFacts, PodFacts};
use crate::upgrade::hold::Hold;
use crate::upgrade::ledger::Stored;
use crate::upgrade::plan::{Move, Objection, Step};
use crate::upgrade::release::Release;

/// Replacements at a time. All of a batch must finish within one consent.
const BATCH: usize = 32;

struct Cleared {
    pod: Arc<PodFacts>,
    until: Instant,
    free: bool,
    by: String,
}

impl Worker {
    pub(super) async fn replace(
        &mut self,
        moves: &[Move<'_>],
        release: &Release,
        stored: &mut Stored,
    ) -> anyhow::Result<()> {
        let batch = moves.iter().filter_map(|next| match next.step {
            Step::Replace { ask_agent, free } => Some(self.clear(next, ask_agent, free)),
            _ => None,
        });
        let mut cleared = Vec::new();
        for outcome in join_all(batch.take(BATCH)).await {
            match outcome {
                Ok(Ok(pod)) => cleared.push(pod),
                Ok(Err((pod, objection))) => {
                    let inquiry = Inquiry::start(self.shared.clone(), pod.clone(), objection, self.wake.clone());
                    self.inquiries.insert(pod.uid.clone(), inquiry);
                    self.wake.notify_one();
                }
                Err(error) => outrun_is_fine(Err(error))?,
            }
        }
        if cleared.is_empty() {
            return Ok(());
        }

        let mut ledger = stored.ledger.clone();
        for Cleared { pod, free, .. } in &cleared {
            ledger.claim(pod, &release.revision, *free, Timestamp::now());
        }
        stored.write(&self.shared.client, ledger).await?;
        if !self.confirm().await? {
            return Ok(());
        }
        join_all(cleared.iter().map(|cleared| self.delete(cleared, release)))
            .await
            .into_iter()
            .try_for_each(outrun_is_fine)?;
        Ok(())
    }

    async fn clear<'a>(
        &self,
        next: &Move<'a>,
        ask_agent: bool,
        free: bool,
    ) -> kube::Result<Result<Cleared, (&'a PodFacts, Objection)>> {
        let until = match consent::obtain(&self.shared, next.pod, ask_agent).await {
            Ok(until) => until,
            Err(reason) => return Ok(Err((next.pod, Objection { reason, by_agent: ask_agent }))),
        };
        let by = match next.state.pending_request() {
            Some(request) if request.force => format!("forced by {}", request.by),
            Some(request) => format!("as asked by {}", request.by),
            None => "as part of the rollout".into(),
        };
        Ok(Ok(Cleared { pod: self.write_state(next.pod, &next.state).await?, until, free, by }))
    }

    async fn delete(&self, Cleared { pod, until, by, .. }: &Cleared, release: &Release) -> kube::Result<()> {
        let client = &self.shared.client;
        let node = NodeFacts::from(Api::<Node>::all(client.clone()).get(pod.node.as_str()).await?);
        if Hold::on(&node, pod).is_some() || !node.ready || Instant::now() >= *until {
            return Ok(());
        }
        let this_version =
            Preconditions { uid: Some(pod.uid.to_string()), resource_version: Some(pod.version.to_string()) };
        let params = DeleteParams::default().preconditions(this_version);
        let deleted = Api::<Pod>::namespaced(client.clone(), &pod.namespace).delete(&pod.name, &params).await?;
        deleted.map_left(|terminating| self.shared.cache.refresh_pod(&terminating));
        report::REPLACEMENTS.inc();
        let (name, node, old, new) = (&pod.name, &pod.node, &pod.revision, &release.revision);
        let message = format!("deleted pod {name} on node {node} to go from revision {old} to {new}, {by}");
        events::record(client, self.daemon_set.object_ref(&()), Severity::Normal, "UpgradeStarted", &message).await;
        Ok(())
    }
}
