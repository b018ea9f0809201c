//! Records an order in Kubernetes. It reads live objects only, so any replica gives the same answer.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client};
use tokio::time::{Instant, sleep};

use super::hold::Hold;
use super::order::{Order, Situation, Verb};
use super::policy::Policy;
use super::release::Release;
use super::state::{Phase, State};
use crate::cluster::Refusal;
use crate::cluster::events::{self, Severity};
use crate::cluster::{NodeFacts, NodeName, PodFacts, Uid, refusal_code};
use crate::keys;
use crate::tunnel::{Hub, Presence};

/// How long an order is tried again, while others write the pod or Kubernetes takes in a new release.
const PATIENCE: Duration = Duration::from_secs(8);

pub struct Desk {
    pub client: Client,
    pub hub: Arc<Hub>,
}

/// Who gives an order. The door that it came through has checked all of this.
#[derive(Default)]
pub struct Caller {
    pub name: String,
    /// Confines the caller to one node's pods.
    pub node: Option<NodeName>,
    pub force: bool,
    pub dry_run: bool,
}

enum Failure {
    Final(Refusal),
    Passing(Refusal),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Final(refusal)
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        if refusal_code(&error) == Some(409) {
            Self::Passing(Refusal { code: 503, ..error.into() })
        } else {
            Self::Final(error.into())
        }
    }
}

impl Desk {
    /// The pod and its DaemonSet, if Holdfast manages them: otherwise 409, or 404 if there is no such pod.
    pub async fn find(
        &self,
        namespace: &str,
        name: &str,
        node: Option<&NodeName>,
    ) -> Result<(Pod, DaemonSet), Refusal> {
        let absent = || Refusal::new(404, format!("there is no pod {name:.253} in namespace {namespace:.63}"));
        // Both become part of a URL.
        if ![namespace, name].into_iter().all(keys::is_object_name) {
            return Err(absent());
        }
        let pod = Api::<Pod>::namespaced(self.client.clone(), namespace).get_opt(name).await?.ok_or_else(absent)?;
        let facts = PodFacts::from(&pod);
        if node.is_some_and(|node| *node != facts.node) {
            return Err(absent());
        }
        let unmanaged = |cause: String| Refusal::new(409, format!("pod {name} is not managed by Holdfast: {cause}"));
        let owner = facts.daemon_set.ok_or_else(|| unmanaged("it belongs to no DaemonSet".into()))?;
        let daemon_set = Api::<DaemonSet>::namespaced(self.client.clone(), namespace).get_opt(&owner.name).await?;
        let daemon_set = daemon_set.filter(|daemon_set| Uid::of(&daemon_set.metadata) == owner.uid);
        let daemon_set = daemon_set.ok_or_else(|| unmanaged(format!("its DaemonSet {} is gone", owner.name)))?;
        let policy = Policy::of(&daemon_set);
        if !policy.manages() {
            let lacking = format!("DaemonSet {} has no annotation {}", owner.name, keys::daemon_set::UPGRADE_STRATEGY);
            return Err(unmanaged(policy.problems.into_iter().next().unwrap_or(lacking)));
        }
        Ok((pod, daemon_set))
    }

    /// The pod as the order leaves it.
    pub async fn take(&self, order: &Order, caller: &Caller) -> Result<Pod, Refusal> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.try_once(order, caller).await {
                Ok(pod) => return Ok(pod),
                Err(Failure::Passing(_)) if Instant::now() < deadline => {
                    sleep(Duration::from_millis(fastrand::u64(10..150))).await;
                }
                Err(Failure::Passing(refusal) | Failure::Final(refusal)) => return Err(refusal),
            }
        }
    }

    async fn try_once(&self, order: &Order, caller: &Caller) -> Result<Pod, Failure> {
        let (pod, daemon_set) = self.find(&order.namespace, &order.name, caller.node.as_ref()).await?;
        let facts = PodFacts::from(&pod);
        if order.uid.as_ref().is_some_and(|uid| *uid != facts.uid) {
            return Err(Refusal::new(409, format!("pod {} now has the UID {}", facts.name, facts.uid)).into());
        }
        let lagging =
            || Refusal::new(503, "Kubernetes has not yet recorded the DaemonSet's newest revision; try again");
        let release = Release::newest(&self.client, &daemon_set).await?.ok_or_else(|| Failure::Passing(lagging()))?;
        let node = NodeFacts::from(Api::<Node>::all(self.client.clone()).get(facts.node.as_str()).await?);
        let hold = self.settle_hold(order.verb, caller, &facts, Hold::on(&node, &facts)).await?;
        if facts.terminating {
            let late = match order.verb {
                Verb::Suspend => "the suspension holds for its successor",
                Verb::Withdraw => "the request cannot be withdrawn",
                _ => return Ok(pod),
            };
            return Err(Refusal::new(409, format!("pod {} is already being replaced; {late}", facts.name)).into());
        }

        let node_is_online =
            node.ready && (!node.edge || caller.force || self.hub.presence(&node.name) == Presence::Connected);
        let situation =
            Situation { pod: &facts, release: &release, hold: hold.as_ref(), node_is_online, now: Timestamp::now() };
        let (stored, state) = (State::of(&facts), order.decide(&caller.name, caller.force, &situation)?);
        if state == stored {
            return Ok(pod);
        }
        // This write also fences off a replacement that is under way, since that deletes one version of the pod only.
        let written = state.write(&self.client, &facts, caller.dry_run).await?;
        if !caller.dry_run
            && let Some((severity, reason, message)) = event(&stored, &state, &caller.name)
        {
            events::record(&self.client, facts.reference(), severity, reason, &message).await;
        }
        Ok(written)
    }

    async fn settle_hold(
        &self,
        verb: Verb,
        caller: &Caller,
        pod: &PodFacts,
        hold: Option<Hold>,
    ) -> kube::Result<Option<Hold>> {
        let (hold, reason, done) = match (verb, hold) {
            (Verb::Suspend, None) => {
                (Some(Hold { by: caller.name.clone(), at: Timestamp::now() }), "UpgradeSuspended", "suspended")
            }
            (Verb::Resume, Some(_)) => (None, "UpgradeResumed", "resumed"),
            (_, hold) => return Ok(hold),
        };
        Hold::write(&self.client, pod, hold.as_ref(), caller.dry_run).await?;
        if !caller.dry_run {
            let message = format!("{} {done} upgrades on node {}", caller.name, pod.node);
            events::record(&self.client, pod.reference(), Severity::Normal, reason, &message).await;
        }
        Ok(hold)
    }
}

fn event(before: &State, after: &State, by: &str) -> Option<(Severity, &'static str, String)> {
    if after.newly_lapsed(before) && after.phase == Phase::Available {
        return Some((Severity::Warning, "UpgradeLapsed", after.message.clone()));
    }
    if before.pending_request() == after.pending_request() {
        return None;
    }
    let Some(request) = after.pending_request() else {
        return after
            .request
            .is_none()
            .then(|| (Severity::Normal, "UpgradeWithdrawn", format!("{by} withdrew the request")));
    };
    let revision = if request.latest { "the latest revision".into() } else { format!("revision {}", request.revision) };
    Some(match request {
        _ if request.force => (Severity::Warning, "UpgradeForced", format!("{by} forced an upgrade to {revision}")),
        _ if request.pull_only => {
            (Severity::Normal, "PullRequested", format!("{by} asked for the images of {revision}"))
        }
        _ => (Severity::Normal, "UpgradeRequested", format!("{by} asked for an upgrade to {revision}")),
    })
}
