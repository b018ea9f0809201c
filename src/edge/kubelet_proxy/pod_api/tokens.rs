//! Tells from a service account token which of this node's pods is calling.
//!
//! The proxy checks no signature. It accepts a token that kube-apiserver issued through the proxy, or has confirmed to it,
//! for as long as the token's pod is on this node. It ignores the expiry, since no token can be renewed offline.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::ensure;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::Request;
use http::header::{ACCEPT, CONTENT_TYPE};
use parking_lot::Mutex;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::edge::kubelet_proxy::credentials::KubeletCredentials;
use crate::edge::kubelet_proxy::handler::MAX_OBJECT_SIZE;
use crate::edge::kubelet_proxy::response::JSON;
use crate::edge::kubelet_proxy::site::SiteState;
use crate::edge::offline_api::Tier;
use crate::k8s::Uid;

/// A client goes on using a token for a while after the kubelet has replaced it, and some never read the new one.
const MAX_TOKENS_PER_POD: usize = 16;

/// The identity for which responses are stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    /// As `NAMESPACE/NAME`.
    pub account: String,
    /// A token that was made for another service must not read what the account's API token was given.
    pub audiences: String,
    pub tier: Tier,
}

/// What a token says about itself.
struct Claims {
    pod: Uid,
    audiences: String,
    issued_at: u64,
}

impl Claims {
    fn parse(token: &str) -> Option<Self> {
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let claims: Value = serde_json::from_slice(&payload).ok()?;
        Some(Self {
            pod: claims["kubernetes.io"]["pod"]["uid"].as_str()?.into(),
            audiences: claims["aud"].to_string(),
            issued_at: claims["iat"].as_u64()?,
        })
    }
}

#[derive(Default)]
struct PodTokens {
    /// The one that was used or issued last is at the back.
    known: VecDeque<(String, Claims)>,
    has_called: bool,
}

impl PodTokens {
    /// Returns whether the token is known, and if so moves it to the back.
    fn touch(&mut self, token: &str) -> bool {
        let index = self.known.iter().position(|(known, _)| known.as_bytes().ct_eq(token.as_bytes()).into());
        let Some(entry) = index.and_then(|index| self.known.remove(index)) else { return false };
        self.known.push_back(entry);
        true
    }
}

pub struct Tokens {
    by_pod: Mutex<BTreeMap<Uid, PodTokens>>,
    site: Arc<SiteState>,
    credentials: Arc<KubeletCredentials>,
    /// One review runs at a time, since a pod can cause them at will.
    reviewing: tokio::sync::Mutex<()>,
}

impl Tokens {
    pub fn new(site: Arc<SiteState>, credentials: Arc<KubeletCredentials>) -> Self {
        Self { by_pod: Mutex::default(), site, credentials, reviewing: Default::default() }
    }

    /// Takes kube-apiserver's response to a TokenRequest.
    pub fn note_issued(&self, token_request: &Value) {
        if let Some(token) = token_request["status"]["token"].as_str() {
            self.remember(token);
        }
    }

    fn remember(&self, token: &str) {
        let Some(claims) = Claims::parse(token).filter(|claims| self.caller(claims).is_some()) else { return };

        let mut by_pod = self.by_pod.lock();
        by_pod.retain(|pod, _| self.site.pods().get(pod).is_some());
        let tokens = by_pod.entry(claims.pod.clone()).or_default();
        if !tokens.touch(token) {
            tokens.known.push_back((token.to_owned(), claims));
        }
        if tokens.known.len() > MAX_TOKENS_PER_POD {
            tokens.known.pop_front();
        }
    }

    /// Who the token stands for, if it is genuine. `None` unless its pod is on this node and reads through the proxy.
    fn caller(&self, claims: &Claims) -> Option<Caller> {
        let pods = self.site.pods();
        let pod = pods.get(&claims.pod)?;
        Some(Caller { account: pod.account.clone(), audiences: claims.audiences.clone(), tier: pod.tier? })
    }

    /// Returns `None` for a caller whose requests are only forwarded. It fails if kube-apiserver cannot be asked.
    pub async fn authenticate(&self, token: &str) -> anyhow::Result<Option<Caller>> {
        let Some(claims) = Claims::parse(token) else { return Ok(None) };
        let Some(caller) = self.caller(&claims) else { return Ok(None) };

        // A pod has such a token if it got it while the kubelet bypassed the proxy.
        if !self.accept_known(&claims.pod, token) && self.review(&claims.pod, token).await? {
            self.remember(token);
        }
        Ok(self.accept_known(&claims.pod, token).then_some(caller))
    }

    fn accept_known(&self, pod: &Uid, token: &str) -> bool {
        let mut by_pod = self.by_pod.lock();
        let Some(tokens) = by_pod.get_mut(pod) else { return false };
        let is_known = tokens.touch(token);
        tokens.has_called |= is_known;
        is_known
    }

    /// Asks kube-apiserver, as the kubelet, whether this is a token of that pod.
    async fn review(&self, pod: &Uid, token: &str) -> anyhow::Result<bool> {
        let _reviewing = self.reviewing.lock().await;
        let upstream = &self.credentials.upstream;
        let identity = Some(self.credentials.newest()?.identity);

        let request = Request::post("/apis/authentication.k8s.io/v1/tokenreviews");
        let request = request.header(ACCEPT, JSON).header(CONTENT_TYPE, JSON);
        let request = request.body(json!({"spec": {"token": token}}).to_string().into())?;
        let response = upstream.send_promptly(&identity, request).await?;
        ensure!(response.status().is_success(), "kube-apiserver answered {} to a TokenReview", response.status());

        let review: Value = serde_json::from_slice(&upstream.read_body(response.into_body(), MAX_OBJECT_SIZE).await?)?;
        let status = &review["status"];
        let confirmed_pod = &status["user"]["extra"]["authentication.kubernetes.io/pod-uid"][0];
        Ok(status["authenticated"] == true && confirmed_pod == pod.as_str())
    }

    /// The newest token of any of this node's pods that has the caller's identity.
    pub fn newest_of(&self, caller: &Caller) -> Option<String> {
        let by_pod = self.by_pod.lock();
        let tokens = by_pod.values().flat_map(|tokens| &tokens.known);
        let own = tokens.filter(|(_, claims)| self.caller(claims).as_ref() == Some(caller));
        own.max_by_key(|(_, claims)| claims.issued_at).map(|(token, _)| token.clone())
    }

    pub fn has_called(&self, pod: &Uid) -> bool {
        self.by_pod.lock().get(pod).is_some_and(|tokens| tokens.has_called)
    }
}
