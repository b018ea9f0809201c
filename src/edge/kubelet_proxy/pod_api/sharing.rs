//! Lets one watch of kube-apiserver serve two collections, so that each change crosses the link once.
//!
//! CoreDNS follows all Services and slices, and kube-proxy all but a few. So kube-proxy's collections mirror those of
//! CoreDNS while these are being followed. kube-apiserver still authorizes kube-proxy as often as for a watch of its own.

use std::sync::Arc;

use serde_json::Value;

use super::PodApi;
use super::collection::Collection;
use crate::edge::offline_api::Tier;

/// The selectors that the proxy can apply itself, which are those that kube-proxy uses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    absent_labels: Vec<String>,
    needs_cluster_ip: bool,
}

impl Filter {
    /// Returns `None` if the query has anything else.
    fn parse(query: &str) -> Option<Self> {
        let is_key = |key: &&str| key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));

        let mut filter = Self::default();
        for (parameter, selector) in form_urlencoded::parse(query.as_bytes()) {
            for term in selector.split(',') {
                match (&*parameter, term) {
                    ("labelSelector", _) => filter.absent_labels.push(term.strip_prefix('!').filter(is_key)?.into()),
                    ("fieldSelector", "spec.clusterIP!=None") => filter.needs_cluster_ip = true,
                    _ => return None,
                }
            }
        }
        Some(filter)
    }

    pub fn matches(&self, object: &Value) -> bool {
        self.absent_labels.iter().all(|key| object["metadata"]["labels"][key].is_null())
            && !(self.needs_cluster_ip && object["spec"]["clusterIP"] == "None")
    }
}

/// Offers a collection to others until it is dropped.
pub struct Offer<'a> {
    api: &'a PodApi,
    collection: &'a Arc<Collection>,
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        self.api.offered.send_modify(|offered| offered.retain(|other| !Arc::ptr_eq(other, self.collection)));
    }
}

fn may_share(collection: &Collection) -> bool {
    collection.caller.tier == Tier::System && collection.target.resource.is_some()
}

/// Only a collection without selectors is a source, and only one with selectors a mirror, so there is no cycle.
fn filter_of(collection: &Collection) -> Option<Filter> {
    let query = &collection.target.query;
    Filter::parse(query).filter(|_| may_share(collection) && !query.is_empty())
}

impl PodApi {
    pub(super) fn offer<'a>(&'a self, collection: &'a Arc<Collection>) -> Option<Offer<'a>> {
        (may_share(collection) && collection.target.query.is_empty()).then(|| {
            self.offered.send_modify(|offered| offered.push(collection.clone()));
            Offer { api: self, collection }
        })
    }

    /// The collection that this one can mirror, and the filter with which it must do so.
    pub(super) fn source_for(&self, collection: &Collection) -> Option<(Arc<Collection>, Filter)> {
        let source = self.offered.borrow().iter().find(|source| source.target.path == collection.target.path)?.clone();
        Some((source, filter_of(collection)?))
    }

    pub(super) async fn until_source_for(&self, collection: &Collection) {
        let mut offered = self.offered.subscribe();
        while self.source_for(collection).is_none() {
            let _ = offered.changed().await;
        }
    }

    pub(super) async fn until_withdrawn(&self, source: &Arc<Collection>) {
        let _ = self.offered.subscribe().wait_for(|all| !all.iter().any(|other| Arc::ptr_eq(other, source))).await;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_selectors_like_those_of_kube_proxy_are_applied_here() {
        let query = "fieldSelector=spec.clusterIP%21%3DNone&labelSelector=%21k8s.io%2Fheadless%2C%21proxy-name";
        let filter = Filter::parse(query).unwrap();
        assert!(filter.matches(&json!({"metadata": {"labels": {"app": "db"}}, "spec": {"clusterIP": "10.0.0.1"}})));
        assert!(filter.matches(&json!({"metadata": {}})));
        assert!(!filter.matches(&json!({"metadata": {"labels": {"k8s.io/headless": ""}}})));
        assert!(!filter.matches(&json!({"metadata": {"labels": {"proxy-name": "other"}}})));
        assert!(!filter.matches(&json!({"spec": {"clusterIP": "None"}})));

        for query in
            ["labelSelector=app", "labelSelector=%21a%2Cb%3Dc", "labelSelector=%21+a", "fieldSelector=a%3Db", "x=1"]
        {
            assert_eq!(Filter::parse(query), None, "{query}");
        }
    }
}
