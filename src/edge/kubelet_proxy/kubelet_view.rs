//! Learns from the objects that the kubelet reads, and changes the few that it must see differently from the cluster.
//!
//! The store keeps the objects as the cluster has them. The changes are made on the way to the kubelet, and are the same
//! online and offline, so that the return of the link restarts no container.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tokio::time::Instant;

use super::event_reader::{Event, EventKind};
use super::heartbeats::Heartbeats;
use super::pod_api::{KubeletNodeWatch, Tokens};
use super::request_info::{RequestInfo, Verb};
use super::site::SiteState;
use super::site::local_pods::LocalPod;
use super::upstream::Upstream;
use crate::edge::name_servers;
use crate::edge::offline_api::{self, Accounts, ROOT_CA_CONFIG_MAP};
use crate::edge::store::Store;
use crate::edge::store::key::{NODES, PODS, TOKENS};
use crate::keys;

#[derive(Deserialize)]
pub struct RawList<'a> {
    #[serde(borrow)]
    pub items: RawItems<'a>,
}

/// A list's items, which are left unparsed so that only one at a time is expanded in memory.
#[derive(Deserialize)]
pub struct RawItems<'a>(#[serde(borrow)] Vec<&'a RawValue>);

impl RawItems<'_> {
    /// An item that cannot be parsed is skipped.
    pub fn objects(&self) -> impl Iterator<Item = Value> {
        self.0.iter().filter_map(|item| serde_json::from_str(item.get()).ok())
    }
}

/// Where pods reach the proxy, and the CA with which they verify it.
pub struct PodEndpoint {
    pub address: SocketAddr,
    pub ca: String,
}

pub struct KubeletView {
    pub accounts: Accounts,
    /// `None` if the proxy does not serve pods, which then go on calling kube-apiserver.
    pub pod_endpoint: Option<PodEndpoint>,
    pub name_servers: Vec<IpAddr>,
    pub site: Arc<SiteState>,
    pub tokens: Arc<Tokens>,
    pub upstream: Arc<Upstream>,
    pub heartbeats: Mutex<Heartbeats>,
    pub node_watch: Arc<KubeletNodeWatch>,
}

impl KubeletView {
    /// Learns what an earlier process has stored. A kubelet that is already running would not read it again. This blocks.
    pub fn restore(&self, store: &Store) {
        let pods = store.objects_of(|key| key.plural() == PODS).map(|pod| LocalPod::read(&pod, &self.accounts));
        self.site.update_pods(|known| known.restore(pods));

        for token_request in store.objects_of(|key| key.plural() == TOKENS.plural) {
            self.tokens.note_issued(&token_request);
        }
        store.objects_of(|key| key.plural() == NODES).for_each(|node| self.note_node(&node, false));
    }

    fn note_node(&self, node: &Value, is_event: bool) {
        let mut heartbeats = self.heartbeats.lock();
        heartbeats.note_node(node, is_event, Instant::now());
        self.upstream.set_heartbeat_interval(heartbeats.interval());
    }

    /// Whether the responses to this request must go through [`Self::pass_body`] or [`Self::pass_event`].
    pub fn concerns(info: &RequestInfo) -> bool {
        let plural = info.resource.plural;
        [PODS, NODES, TOKENS.plural].contains(&plural) || (plural == "configmaps" && info.name == ROOT_CA_CONFIG_MAP)
    }

    /// Takes the body of a successful get, list or TokenRequest, and returns what the kubelet should receive.
    pub fn pass_body(&self, info: &RequestInfo, body: Bytes) -> serde_json::Result<Bytes> {
        if !Self::concerns(info) {
            return Ok(body);
        }
        if info.verb == Verb::List {
            return self.pass_list(info, &body);
        }

        let mut object = serde_json::from_slice(&body)?;
        if info.verb == Verb::CreateToken {
            self.tokens.note_issued(&object);
            return Ok(body);
        }
        self.pass_object(info, &mut object, false);
        Ok(object.to_string().into())
    }

    fn pass_list(&self, info: &RequestInfo, body: &[u8]) -> serde_json::Result<Bytes> {
        let is_pods = info.resource.plural == PODS;
        let (mut items, mut pods) = (Vec::new(), Vec::new());
        for item in serde_json::from_slice::<RawList>(body)?.items.0 {
            // The kubelet would stop a pod that is left out.
            let Ok(mut object) = serde_json::from_str(item.get()) else {
                items.push(item.to_owned());
                continue;
            };
            pods.extend(is_pods.then(|| LocalPod::read(&object, &self.accounts)));
            self.pass_object(info, &mut object, false);
            items.push(to_raw_value(&object)?);
        }
        if is_pods {
            self.site.update_pods(|known| {
                known.replace(pods);
                if info.is_first_list {
                    known.note_kubelet_start(Instant::now());
                }
            });
        }

        let items = to_raw_value(&items)?;
        let mut list: BTreeMap<String, &RawValue> = serde_json::from_slice(body)?;
        list.insert("items".into(), &items);
        Ok(serde_json::to_vec(&list)?.into())
    }

    pub fn pass_event(&self, info: &RequestInfo, event: &mut Event) {
        if matches!(event.kind, EventKind::Bookmark | EventKind::Error) {
            return;
        }
        if info.resource.plural == PODS {
            let pod = LocalPod::read(&event.object, &self.accounts);
            let is_deleted = event.kind == EventKind::Deleted;
            self.site.update_pods(|known| if is_deleted { known.remove(&pod.uid) } else { known.put(pod) });
        }
        self.pass_object(info, &mut event.object, true);
    }

    fn pass_object(&self, info: &RequestInfo, object: &mut Value, is_event: bool) {
        if info.resource.plural == NODES { self.note_node(object, is_event) } else { self.rewrite(info, object) }
    }

    fn rewrite(&self, info: &RequestInfo, object: &mut Value) {
        let Some(endpoint) = &self.pod_endpoint else { return };
        if info.resource.plural != PODS {
            if let Some(Value::String(bundle)) = object.pointer_mut("/data/ca.crt") {
                *bundle = format!("{}\n{}", bundle.trim_end(), endpoint.ca);
            }
            return;
        }

        if self.accounts.select(object).is_some() {
            offline_api::redirect(object, endpoint.address);
        }
        if offline_api::is_node_dns(object) || offline_api::is_component(object, keys::NAMESPACE, "agent") {
            name_servers::add_to(object, &self.name_servers);
        }
    }
}
