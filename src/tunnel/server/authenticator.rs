//! Authenticates agents and gateways.
//!
//! An agent's node is always derived from its credential, and never from anything that the agent claims. The credential
//! is either a ServiceAccount token that is bound to a pod of the agent DaemonSet, or a kubelet's client certificate.
//! Either way the Node must exist. A gateway presents a token of its own ServiceAccount.
//!
//! Error messages are sent to the client, which logs them.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::PostParams;
use kube::{Api, Client};
use serde::Deserialize;
use tokio::sync::watch;

use crate::k8s::{InformerCache, NodeName, PodInfo, Uid, describe_error};
use crate::keys;
use crate::keys::object::{AGENT, GATEWAY};
use crate::pki::{Chain, ClusterTrust};

/// Checks the credentials that clients present to the tunnel listener.
pub struct TunnelAuthenticator {
    pub client: Client,
    pub cache: Arc<InformerCache>,
    /// Has the cluster's client CA, which signs kubelets' certificates.
    pub trust: watch::Receiver<Arc<ClusterTrust>>,
}

/// The node that an agent was authenticated for.
pub(super) struct AgentIdentity {
    pub node: NodeName,
    node_uid: Uid,
}

/// The part of a service account token's payload that names its pod.
#[derive(Deserialize)]
struct UnverifiedClaims {
    #[serde(rename = "kubernetes.io")]
    kubernetes: Binding,
}

#[derive(Deserialize)]
struct Binding {
    pod: BoundObject,
}

#[derive(Deserialize)]
struct BoundObject {
    uid: Uid,
}

impl TunnelAuthenticator {
    /// The pod that a token claims to be bound to, if there is such a pod. Nothing has verified the claim.
    pub(super) fn claimed_pod(&self, token: &str) -> Option<Uid> {
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let claims: UnverifiedClaims = serde_json::from_slice(&payload).ok()?;
        let uid = claims.kubernetes.pod.uid;
        (!self.cache.has_synced_pods() || self.cache.pod(&uid).is_some()).then_some(uid)
    }

    pub(super) async fn authenticate_gateway(&self, token: String) -> anyhow::Result<()> {
        self.review_token(token, GATEWAY).await?;
        Ok(())
    }

    /// Returns when the agent's Node has been deleted, or replaced by another Node of the same name.
    pub(super) async fn until_node_deleted(&self, agent: &AgentIdentity) {
        let mut node_changed = self.cache.node_changed.subscribe(&agent.node);
        // A Node that was read live may not be in the informer cache yet, which does not mean that it was deleted.
        let mut has_appeared = false;
        loop {
            match self.cache.node(&agent.node) {
                Some(node) if node.uid == agent.node_uid => has_appeared = true,
                None if !has_appeared => {}
                _ => return,
            }
            let _ = node_changed.changed().await;
        }
    }

    /// Authenticates an agent by a kubelet's client certificate.
    pub(super) fn authenticate_certificate(&self, chain: &Chain) -> anyhow::Result<AgentIdentity> {
        ensure!(!chain.is_empty(), "the agent presented neither a token nor a kubelet's certificate");
        let roots = self.trust.borrow().client_ca.clone().context("the cluster publishes no client CA")?;
        let subject = roots.verify_client(chain).context("the certificate is not from the cluster's client CA")?;

        let Some(node) = subject.kubelet_node() else {
            bail!("the certificate is for {:?}, not for a kubelet", subject.common_name);
        };
        // A certificate cannot be withdrawn, so this is what keeps a deleted or revoked node out.
        let node = self.cache.node(&node.into()).with_context(|| format!("there is no Node {node}"))?;
        Ok(AgentIdentity { node: node.name.clone(), node_uid: node.uid.clone() })
    }

    /// Authenticates an agent by a token that is bound to its pod.
    pub(super) async fn authenticate_token(&self, token: String) -> anyhow::Result<AgentIdentity> {
        let user = self.review_token(token, AGENT).await?;
        let (Some(pod_name), Some(pod_uid)) = (token_claim(&user, "pod-name"), token_claim(&user, "pod-uid")) else {
            bail!("the token is not bound to a pod");
        };

        let pod = self.find_pod(pod_name, pod_uid).await?;
        let is_same_pod = pod.uid.as_str() == pod_uid;
        let is_agent_pod = pod.daemon_set.as_ref().is_some_and(|owner| owner.name == AGENT);
        ensure!(is_same_pod && is_agent_pod, "the token's pod {} does not belong to the DaemonSet {AGENT}", pod.name);

        // A token outlives its Node, and another machine may have taken the name since. Before Kubernetes 1.30, tokens
        // do not have this claim.
        let node_uid = self.find_node_uid(&pod.node).await?;
        let is_same_node = token_claim(&user, "node-uid").is_none_or(|uid| uid == node_uid.as_str());
        ensure!(is_same_node, "the token is from an earlier Node named {}; delete the pod {}", pod.node, pod.name);

        Ok(AgentIdentity { node: pod.node.clone(), node_uid })
    }

    /// Finds a pod in the informer cache, or reads it live if the cache has not seen it scheduled yet.
    async fn find_pod(&self, name: &str, uid: &str) -> anyhow::Result<Arc<PodInfo>> {
        if let Some(pod) = self.cache.pod(&uid.into())
            && !pod.node.as_str().is_empty()
        {
            return Ok(pod);
        }

        let pods = Api::<Pod>::namespaced(self.client.clone(), keys::NAMESPACE);
        let pod = pods.get(name).await.map_err(|error| anyhow!(describe_error(error)))?;
        Ok(Arc::new(PodInfo::from(&pod)))
    }

    /// Finds a Node's UID in the informer cache, or reads it live if the cache does not have the Node yet.
    async fn find_node_uid(&self, name: &NodeName) -> anyhow::Result<Uid> {
        if let Some(node) = self.cache.node(name) {
            return Ok(node.uid.clone());
        }

        let nodes = Api::<Node>::all(self.client.clone());
        let node = nodes.get(name.as_str()).await.map_err(|error| anyhow!(describe_error(error)))?;
        Ok(Uid::of(&node.metadata))
    }

    /// Checks with a TokenReview that the token is valid, is for the tunnel, and belongs to `service_account`.
    async fn review_token(&self, token: String, service_account: &str) -> anyhow::Result<UserInfo> {
        let spec = TokenReviewSpec { token: token.into(), audiences: Some(vec![keys::TOKEN_AUDIENCE.into()]) };
        let request = TokenReview { spec, ..Default::default() };
        let response = Api::all(self.client.clone()).create(&PostParams::default(), &request).await;
        let review = response.map_err(|error| anyhow!("cannot review the token: {}", describe_error(error)))?;
        let status = review.status.unwrap_or_default();

        let is_authenticated = status.authenticated == Some(true);
        let is_for_tunnel = status.audiences.iter().flatten().any(|audience| audience == keys::TOKEN_AUDIENCE);
        if !is_authenticated || !is_for_tunnel {
            let cause = status.error.unwrap_or_else(|| format!("its audience must be {}", keys::TOKEN_AUDIENCE));
            bail!("the token is not valid: {cause}");
        }

        let user = status.user.unwrap_or_default();
        let username = user.username.as_deref().unwrap_or_default();
        let expected = format!("system:serviceaccount:{}:{service_account}", keys::NAMESPACE);
        ensure!(username == expected, "the token belongs to {username}, not to {expected}");
        Ok(user)
    }
}

/// Reads one of the claims that kube-apiserver reports for a bound token.
fn token_claim<'a>(user: &'a UserInfo, key: &str) -> Option<&'a str> {
    let values = user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?;
    values.first().map(String::as_str)
}
