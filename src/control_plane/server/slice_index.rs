//! Watches the site-local EndpointSlices, and keeps what their [summaries](crate::k8s::site_slices) are made of.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use parking_lot::RwLock;
use serde_json::json;
use tokio::task::JoinSet;

use crate::k8s::site_slices::{SliceSummaries, SliceSummary};
use crate::k8s::{InformerCache, KeyedNotifier, NodeName, ResourceVersion, Update, watch_all};
use crate::keys::service::{TOPOLOGY, TOPOLOGY_SITE};

pub struct SliceIndex {
    cache: Arc<InformerCache>,
    /// `None` until the slices have been listed.
    parts: RwLock<Option<Parts>>,
    /// Fires for a node when the summaries of its site may have changed.
    pub changed: KeyedNotifier<NodeName>,
}

impl SliceIndex {
    pub fn start(tasks: &mut JoinSet<()>, client: &Client, cache: Arc<InformerCache>) -> Arc<Self> {
        let index = Arc::new(Self { cache, parts: RwLock::default(), changed: KeyedNotifier::default() });

        let config = Config::default().labels(&format!("{TOPOLOGY}={TOPOLOGY_SITE}"));
        let updated = index.clone();
        tasks.spawn(watch_all(Api::<EndpointSlice>::all(client.clone()), config, Slice::from, move |update| {
            updated.update(update)
        }));
        index
    }

    /// The summaries for the site of `node`, or `None` while they are not known.
    pub fn summaries_for(&self, node: &NodeName) -> Option<SliceSummaries> {
        let members = self.site_members(node);
        Some(self.parts.read().as_ref()?.summaries(&members))
    }

    fn site_members(&self, node: &NodeName) -> Vec<NodeName> {
        let neighbours = self.cache.site_of(node).unwrap_or_default().neighbours;
        neighbours.into_iter().map(|neighbour| neighbour.name).chain([node.clone()]).collect()
    }

    fn update(&self, update: Update<Slice>) {
        let mut parts = self.parts.write();
        let parts = parts.get_or_insert_default();

        let changed_nodes = match update {
            Update::Listed(slices) => {
                parts.replace(slices);
                return self.changed.notify_all();
            }
            Update::Applied(slice) => parts.put(slice),
            Update::Deleted(slice) => parts.put(Slice { by_node: BTreeMap::new(), ..slice }),
        };
        for member in changed_nodes.iter().flat_map(|node| self.site_members(node)) {
            self.changed.notify(&member);
        }
    }
}

/// The endpoints of one slice on one node.
#[derive(Clone, Copy, Default)]
struct Part {
    /// It also covers what all of the slice's endpoints have in common, such as the ports.
    hash: u64,
    summary: SliceSummary,
}

struct Slice {
    name: Arc<str>,
    by_node: BTreeMap<NodeName, Part>,
}

impl From<EndpointSlice> for Slice {
    fn from(slice: EndpointSlice) -> Self {
        let hash_of = |value: serde_json::Value| {
            let mut hasher = DefaultHasher::new();
            value.to_string().hash(&mut hasher);
            hasher.finish()
        };
        let common = hash_of(json!([slice.metadata.uid, slice.labels(), slice.address_type, slice.ports]));
        let version = ResourceVersion::of(&slice.metadata);

        let mut by_node = BTreeMap::<NodeName, Part>::new();
        for endpoint in &slice.endpoints {
            let Some(node) = &endpoint.node_name else { continue };
            let part = by_node.entry(node.as_str().into()).or_default();
            // The controller reorders the endpoints at will, which does not change a sum.
            part.hash = part.hash.wrapping_add(hash_of(json!([common, endpoint])));
            part.summary = SliceSummary { version, endpoints: part.summary.endpoints + 1 };
        }
        Self { name: format!("{}/{}", slice.namespace().unwrap_or_default(), slice.name_any()).into(), by_node }
    }
}

#[derive(Default)]
struct Parts {
    by_node: HashMap<NodeName, HashMap<Arc<str>, Part>>,
    nodes_by_slice: HashMap<Arc<str>, Vec<NodeName>>,
}

impl Parts {
    /// Changes may have been missed before a list, so each part gets the version of its slice.
    fn replace(&mut self, slices: Vec<Slice>) {
        *self = Self::default();
        for slice in slices {
            self.put(slice);
        }
    }

    /// Returns the nodes whose part of the slice has changed. The other parts keep their versions.
    fn put(&mut self, Slice { name, by_node }: Slice) -> Vec<NodeName> {
        let mut changed = self.nodes_by_slice.remove(&name).unwrap_or_default();
        changed.retain(|node| !by_node.contains_key(node));
        for node in &changed {
            let parts = self.by_node.entry(node.clone()).or_default();
            parts.remove(&name);
            if parts.is_empty() {
                self.by_node.remove(node);
            }
        }

        if !by_node.is_empty() {
            self.nodes_by_slice.insert(name.clone(), by_node.keys().cloned().collect());
        }
        for (node, part) in by_node {
            let parts = self.by_node.entry(node.clone()).or_default();
            if parts.get(&name).is_none_or(|old| old.hash != part.hash) {
                parts.insert(name.clone(), part);
                changed.push(node);
            }
        }
        changed
    }

    fn summaries(&self, members: &[NodeName]) -> SliceSummaries {
        let mut summaries = SliceSummaries::new();
        for (name, part) in members.iter().filter_map(|node| self.by_node.get(node)).flatten() {
            let summary = summaries.entry(name.clone()).or_default();
            summary.version = summary.version.max(part.summary.version);
            summary.endpoints += part.summary.endpoints;
        }
        summaries
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::site_slices::{apply_changes, changes};

    const SITE: [&str; 2] = ["a", "b"];

    /// Each endpoint is a node and the last octet of an address.
    type Endpoints = Vec<(&'static str, u8)>;

    fn slice(version: u64, port: u16, endpoints: &Endpoints) -> Slice {
        let to_json = |(node, octet): &(&str, u8)| json!({"addresses": [format!("10.0.0.{octet}")], "nodeName": node});
        let slice = json!({
            "metadata": {"namespace": "shop", "name": "db", "resourceVersion": version.to_string()},
            "addressType": "IPv4",
            "ports": [{"port": port}],
            "endpoints": Vec::from_iter(endpoints.iter().map(to_json)),
        });
        serde_json::from_value::<EndpointSlice>(slice).unwrap().into()
    }

    fn in_site(port: u16, endpoints: &Endpoints) -> Vec<(u16, &'static str, u8)> {
        let own = endpoints.iter().filter(|(node, _)| SITE.contains(node));
        let mut own: Vec<_> = own.map(|(node, octet)| (port, *node, *octet)).collect();
        own.sort();
        own
    }

    #[test]
    fn summary_changes_with_the_sites_own_endpoints_and_shows_every_stale_copy() {
        let mut random = fastrand::Rng::with_seed(16);
        let (mut parts, mut port, mut endpoints) = (Parts::default(), 80, Endpoints::new());
        let (mut history, mut received) = (vec![Vec::new()], SliceSummaries::new());

        for version in 1..600 {
            match random.u8(..10) {
                0 => port += 1,
                1 => random.shuffle(&mut endpoints),
                2..6 if endpoints.len() < 6 => {
                    endpoints.push((["a", "b", "c", "d"][random.usize(..4)], random.u8(..3)))
                }
                _ if endpoints.is_empty() => {}
                _ => drop(endpoints.remove(random.usize(..endpoints.len()))),
            }
            let changed_nodes = parts.put(slice(version, port, &endpoints));
            let present = in_site(port, &endpoints);
            let has_changed = history.last() != Some(&present);
            history.push(present.clone());

            let summaries = parts.summaries(&SITE.map(NodeName::from));
            let changes = changes(&received, &summaries);
            assert_eq!(!changes.is_empty(), has_changed, "version {version}");
            assert_eq!(changed_nodes.iter().any(|node| SITE.contains(&node.as_str())), has_changed);
            apply_changes(&mut received, changes);
            assert_eq!(received, summaries);

            let summary = summaries.get("shop/db").copied().unwrap_or_default();
            for (copy_version, copy) in history.iter().enumerate().skip(summary.version.0 as usize) {
                assert_eq!(copy.len() == summary.endpoints, *copy == present, "{copy_version} at {version}");
            }
        }

        parts.put(slice(600, port, &Endpoints::new()));
        assert!(parts.by_node.is_empty() && parts.nodes_by_slice.is_empty());
    }
}
