//! The Kubernetes API for this node's pods, such as kube-proxy and CoreDNS, which goes on answering offline.
//!
//! Each call is forwarded with the caller's own token, and the answer to a read is stored for the caller's service
//! account. Offline, an account gets what it was given before, and every write is refused.
//!
//! A caller's watch is not tied to kube-apiserver's. The proxy keeps each list as a collection in memory, follows
//! kube-apiserver's watch of it, and serves the caller from that collection. So the caller's watch stays open while the
//! link comes and goes, and the proxy can add events of its own when an endpoint in the site changes.
//!
//! | File | Purpose |
//! |---|---|
//! | `listener.rs` | Opens the link-local address, and limits each pod's connections |
//! | `certificate.rs` | The CA that pods trust for this listener |
//! | `tokens.rs` | Tells from a token which pod is calling |
//! | `request.rs` | Parses a request |
//! | `handler.rs` | Chooses how to answer a request |
//! | `document.rs` | Stores and replays a single response, such as discovery |
//! | `list.rs`, `watch.rs` | Answer a list and a watch from a collection |
//! | `collection.rs` | A list in memory and on disk |
//! | `journal.rs` | A collection's objects, and the changes that each watch has yet to see |
//! | `follower.rs` | Keeps a collection up to date with kube-apiserver and with the site |
//! | `encoding.rs` | Chooses between protobuf and JSON for that |
//! | `catch_up.rs` | Chooses between the watch and a new list after an outage |
//! | `changed_slices.rs` | Limits that list to the slices that have changed |
//! | `sharing.rs` | Lets kube-proxy's collections mirror those of CoreDNS |
//! | `own_node.rs` | Lets kube-proxy's collection of its Node follow the kubelet's watch |
//! | `site_local.rs` | Keeps other sites' changes to site-local slices off the link |
//! | `quota.rs` | Limits each account's memory and disk space, and removes what is no longer needed |

mod catch_up;
mod certificate;
mod changed_slices;
mod collection;
mod document;
mod encoding;
mod follower;
mod handler;
mod journal;
mod list;
mod listener;
mod own_node;
mod quota;
mod request;
mod sharing;
mod site_local;
mod tokens;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use self::collection::Collection;
pub use self::collection::restore_service_policies;
pub use self::listener::Listener;
pub use self::own_node::KubeletNodeWatch;
pub use self::tokens::Tokens;
use super::site::SiteState;
use super::upstream::Upstream;
use crate::edge::store::Store;
use crate::edge::store::key::CacheKey;

pub struct PodApi {
    store: Arc<Store>,
    upstream: Arc<Upstream>,
    site: Arc<SiteState>,
    tokens: Arc<Tokens>,
    /// The lists that are in memory, because they are watched or were read a moment ago.
    collections: Mutex<HashMap<CacheKey, Arc<Collection>>>,
    /// The collections that others may mirror.
    offered: tokio::sync::watch::Sender<Vec<Arc<Collection>>>,
    node_watch: Arc<KubeletNodeWatch>,
    /// Set for good once kube-apiserver has sent a slice in protobuf that the proxy cannot read.
    needs_json: AtomicBool,
}

impl PodApi {
    pub fn new(
        store: Arc<Store>,
        upstream: Arc<Upstream>,
        site: Arc<SiteState>,
        tokens: Arc<Tokens>,
        node_watch: Arc<KubeletNodeWatch>,
    ) -> Self {
        Self {
            store,
            upstream,
            site,
            tokens,
            collections: Mutex::default(),
            offered: Default::default(),
            node_watch,
            needs_json: false.into(),
        }
    }
}
