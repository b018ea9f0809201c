//! Decides which node an agent stands for. The answer comes from its credential, never from its word.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;

use crate::cluster::{Cache, NodeName, PodFacts, Uid, describe};
use crate::keys::{self, object::AGENT};
use crate::pki::{Chain, ClusterTrust};

pub struct Doorkeeper {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub trust: watch::Receiver<Arc<ClusterTrust>>,
}

pub struct Admitted {
    pub node: NodeName,
    /// Unknown for a kubelet's certificate, which is good before its Node exists.
    node_uid: Option<Uid>,
}

impl Doorkeeper {
    pub async fn admit(&self, token: Option<String>, chain: &Chain) -> anyhow::Result<Admitted> {
        match token {
            Some(token) => self.by_token(token).await,
            None if chain.is_empty() => bail!("the agent presented neither a token nor a kubelet's certificate"),
            None => self.by_certificate(chain),
        }
    }

    pub(super) async fn admit_gateway(&self, token: String) -> anyhow::Result<()> {
        self.review(token, keys::object::GATEWAY).await.map(drop)
    }

    fn by_certificate(&self, chain: &Chain) -> anyhow::Result<Admitted> {
        let roots = self.trust.borrow().clients.clone().context("the cluster publishes no client CA")?;
        let subject = roots.verify_client(chain).context("the certificate is not from the cluster's client CA")?;
        let node = subject.common_name.strip_prefix("system:node:").filter(|name| keys::is_object_name(name));
        let node = node.filter(|_| subject.organizations.iter().any(|group| group == "system:nodes"));
        let node =
            node.with_context(|| format!("the certificate is for {:?}, not for a kubelet", subject.common_name))?;
        Ok(Admitted { node: node.into(), node_uid: None })
    }

    async fn by_token(&self, token: String) -> anyhow::Result<Admitted> {
        let user = self.review(token, AGENT).await?;
        let claim = |key| user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first().cloned();
        let (pod, uid) = claim("pod-name").zip(claim("pod-uid")).context("the token is not bound to a pod")?;

        let pod = match self.cache.pod(&uid.as_str().into()).filter(|pod| !pod.node.as_str().is_empty()) {
            Some(pod) => pod,
            None => {
                let pod = Api::<Pod>::namespaced(self.client.clone(), keys::NAMESPACE).get(&pod).await;
                Arc::new(PodFacts::from(&pod.map_err(|error| anyhow!(describe(error)))?))
            }
        };
        let is_agent = pod.uid.as_str() == uid && pod.daemon_set.as_ref().is_some_and(|owner| owner.name == AGENT);
        ensure!(is_agent, "the token's pod {} does not belong to the DaemonSet {AGENT}", pod.name);

        let node_uid = match self.cache.node(&pod.node) {
            Some(node) => node.uid.clone(),
            None => {
                let node = Api::<Node>::all(self.client.clone()).get(pod.node.as_str()).await;
                Uid::of(&node.map_err(|error| anyhow!(describe(error)))?.metadata)
            }
        };
        // A token outlives its Node, and another machine may since have taken the name. Before 1.30 it has no such claim.
        let same_node = claim("node-uid").is_none_or(|uid| uid == node_uid.as_str());
        ensure!(same_node, "the token is from an earlier Node named {}; delete the pod {}", pod.node, pod.name);
        Ok(Admitted { node: pod.node.clone(), node_uid: Some(node_uid) })
    }

    async fn review(&self, token: String, account: &str) -> anyhow::Result<UserInfo> {
        let spec = TokenReviewSpec { token: token.into(), audiences: Some(vec![keys::TOKEN_AUDIENCE.into()]) };
        let review = TokenReview { spec, ..Default::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        let status = review.map_err(|error| anyhow!("cannot review the token: {}", describe(error)))?.status;
        let status = status.unwrap_or_default();
        let for_us = status.audiences.iter().flatten().any(|audience| audience == keys::TOKEN_AUDIENCE);
        let cause = status.error.unwrap_or_else(|| format!("its audience must be {}", keys::TOKEN_AUDIENCE));
        ensure!(status.authenticated == Some(true) && for_us, "the token is not valid: {cause}");
        let (user, account) =
            (status.user.unwrap_or_default(), format!("system:serviceaccount:{}:{account}", keys::NAMESPACE));
        let name = user.username.as_deref().unwrap_or_default();
        ensure!(name == account, "the token belongs to {name}, not to {account}");
        Ok(user)
    }

    /// Returns when the Node that the agent was admitted for has been deleted.
    pub async fn revoked(&self, admitted: &Admitted) {
        let mut changed = self.cache.node_changed.subscribe(&admitted.node);
        let mut known = None;
        loop {
            let present = self.cache.node(&admitted.node).map(|node| node.uid.clone());
            // The cache may not have the Node yet.
            if known.is_none() && present.is_some() {
                known = admitted.node_uid.clone().or(present.clone());
            }
            if present != known {
                return;
            }
            let _ = changed.changed().await;
        }
    }
}
