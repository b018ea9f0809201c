//! What this node knows about the pods of its site, with which it corrects the EndpointSlices that its pods read.
//!
//! The cluster's slices are wrong during an outage, after an offline reboot, and for a while after the link has returned.
//! But each kubelet's status writes pass through its proxy, and the proxies of a site share what they learn from those.
//!
//! | File | Purpose |
//! |---|---|
//! | `mod.rs` | Holds that knowledge, and publishes it as a [`SiteView`] |
//! | `local_pods.rs` | This node's own pods |
//! | `membership.rs` | Reads who the neighbours are, and keeps a task running for each |
//! | `reports.rs` | The protocol between neighbours |
//! | `kubelet_connection.rs` | Notices that a neighbour's kubelet has stopped |
//! | `peer.rs` | Decides what to believe about a neighbour |
//! | `services.rs` | The settings of Services |
//! | `summaries.rs` | Learns from the agent which slices have changed in the site |
//! | `endpoints.rs` | Rewrites a slice |

pub mod endpoints;
mod kubelet_connection;
pub mod local_pods;
pub mod membership;
mod peer;
pub mod reports;
pub mod services;
pub mod summaries;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use self::endpoints::{Member, SiteView, Source};
use self::local_pods::LocalPods;
use self::peer::Peer;
use self::services::{ServicePolicies, ServicePolicy};
use self::summaries::Summaries;
use super::boot_files::BootFiles;
use super::upstream::Upstream;
use crate::edge::pod_state::PodStates;
use crate::edge::proxy_status::{Contact, NeighbourStatus};
use crate::k8s::NodeName;
use crate::k8s::site::Site;

/// Timeouts and the state of the link are noticed within this time.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// Each new view makes the proxy read every slice again, and a neighbour can cause one at will.
const MIN_VIEW_INTERVAL: Duration = Duration::from_millis(100);
/// For a connection to a neighbour, which is on the same LAN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const STATES_FILE: &str = "pods.json";

/// The content of [`STATES_FILE`], which lets a restarted proxy go on where the last one stopped.
#[derive(Serialize, Deserialize)]
struct SavedStates {
    states: Option<PodStates>,
}

pub struct SiteState {
    pub node: NodeName,
    pub summaries: watch::Sender<Summaries>,
    members: watch::Sender<Site>,
    pods: Mutex<LocalPods>,
    peers: Mutex<BTreeMap<NodeName, Peer>>,
    services: Mutex<Arc<ServicePolicies>>,
    view: watch::Sender<Arc<SiteView>>,
    has_news: Notify,
    upstream: Arc<Upstream>,
    boot_files: BootFiles,
}

impl SiteState {
    pub fn new(node: NodeName, upstream: Arc<Upstream>, boot_files: BootFiles) -> Self {
        // Without the file the node has just booted, and none of its pods is running.
        let states = boot_files.load(STATES_FILE).map_or(Some(PodStates::new()), |saved: SavedStates| saved.states);
        Self {
            node,
            summaries: watch::Sender::new(Summaries::Unavailable),
            members: watch::Sender::default(),
            pods: Mutex::new(LocalPods::new(states)),
            peers: Mutex::default(),
            services: Mutex::default(),
            view: watch::Sender::default(),
            has_news: Notify::new(),
            upstream,
            boot_files,
        }
    }

    /// For reading. Changes go through [`Self::update_pods`].
    pub fn pods(&self) -> MutexGuard<'_, LocalPods> {
        self.pods.lock()
    }

    /// A change of state is saved before this returns, because the kubelet never repeats a write that has succeeded.
    pub fn update_pods<T>(&self, change: impl FnOnce(&mut LocalPods) -> T) -> T {
        let mut pods = self.pods.lock();
        let before = pods.states();
        let result = change(&mut pods);

        let after = pods.states();
        if after != before {
            self.boot_files.save(STATES_FILE, &SavedStates { states: after.as_deref().cloned() });
        }
        self.has_news.notify_one();
        result
    }

    fn update_peer(&self, name: &NodeName, change: impl FnOnce(&mut Peer)) {
        if let Some(peer) = self.peers.lock().get_mut(name) {
            change(peer);
            self.has_news.notify_one();
        }
    }

    /// `name` is `NAMESPACE/NAME`.
    pub fn set_service_policy(&self, name: &str, policy: ServicePolicy) {
        let mut services = self.services.lock();
        if services.get(name) != policy {
            Arc::make_mut(&mut services).set(name, policy);
            self.has_news.notify_one();
        }
    }

    /// Publishes a new view whenever something has changed. It never returns.
    pub async fn publish_views(self: Arc<Self>) {
        loop {
            self.view();
            sleep(MIN_VIEW_INTERVAL).await;
            let _ = timeout(REFRESH_INTERVAL, self.has_news.notified()).await;
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<SiteView>> {
        self.view.subscribe()
    }

    /// Returns the view as of now, and publishes it if it is new.
    pub fn view(&self) -> Arc<SiteView> {
        let (now, is_online) = (Instant::now(), self.upstream.is_online());

        let mut members = BTreeMap::new();
        for neighbour in &self.members.borrow().neighbours {
            let mut peers = self.peers.lock();
            let member = peers.get_mut(&neighbour.name).map(|peer| {
                if is_online {
                    peer.note_online();
                }
                peer.member(now)
            });
            members.insert(neighbour.name.clone(), member.unwrap_or_else(|| Peer::default().member(now)));
        }

        let pods = self.pods.lock();
        let own = pods.states().map_or(Source::Slice, Source::Report);
        members.insert(self.node.clone(), Member { online: own.clone(), offline: own });

        let services = self.services.lock().clone();
        let view = SiteView { node: self.node.clone(), is_online, members, dns_pods: pods.dns_pods(now), services };
        if **self.view.borrow() != view {
            self.view.send_replace(Arc::new(view));
        }
        self.view.borrow().clone()
    }

    /// Waits until each neighbour has had the chance to report. A view from before that would drop their endpoints.
    pub async fn until_neighbours_are_tried(&self) {
        while !self.peers.lock().values().all(Peer::has_been_tried) {
            sleep(MIN_VIEW_INTERVAL).await;
        }
    }

    /// Waits until a pod of this node has the address.
    pub async fn until_pod_has(&self, address: IpAddr) {
        let mut views = self.subscribe();
        while !self.pods().has_address(&address) {
            let _ = views.changed().await;
        }
    }

    /// The site's name, and what is heard of each neighbour.
    pub fn describe(&self) -> (String, Vec<NeighbourStatus>) {
        let (site, peers) = (self.members.borrow(), self.peers.lock());
        let neighbours = site.neighbours.iter().map(|neighbour| NeighbourStatus {
            name: neighbour.name.clone(),
            address: neighbour.addresses.first().copied(),
            contact: peers.get(&neighbour.name).map_or(Contact::Silent, Peer::contact),
        });
        (site.name.clone(), neighbours.collect())
    }
}
