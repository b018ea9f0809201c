//! Keeps the [site-local slices](crate::k8s::site_slices) of a collection up to date without watching them.
//!
//! Only kube-apiserver's answer ever adds or removes an endpoint. A summary decides no more than when it is asked.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::PodApi;
use super::collection::{Collection, name_of};
use super::handler::get_as;
use super::request::{KnownResource, Target};
use super::tokens::Caller;
use crate::edge::kubelet_proxy::handler::MAX_OBJECT_SIZE;
use crate::edge::kubelet_proxy::site::endpoints::{SiteView, is_cluster_dns, is_site_local};
use crate::edge::kubelet_proxy::site::summaries::Summaries;
use crate::edge::offline_api::Tier;
use crate::k8s::ResourceVersion;
use crate::k8s::site_slices::{SliceSummaries, SliceSummary};
use crate::parse;

const CONCURRENT_READS: usize = 8;

impl PodApi {
    /// Whether this list leaves out the site-local slices that have no endpoint in the site.
    ///
    /// That is so only for the node's own network, whose lists span the cluster.
    pub(super) fn omits_other_sites(&self, caller: &Caller, target: &Target) -> bool {
        caller.tier == Tier::System
            && target.resource == Some(KnownResource::EndpointSlices)
            && !target.path.contains("/namespaces/")
            && *self.site.summaries.borrow() != Summaries::Unavailable
    }

    /// Reads the slices whose copies differ from their summaries, and drops those that the site has no use for.
    pub(super) async fn sync_site_local(&self, collection: &Collection) -> anyhow::Result<()> {
        let Summaries::Current(summaries) = self.site.summaries.borrow().clone() else { return Ok(()) };

        let view = self.site.view();
        let mut copies = SliceSummaries::new();
        for slice in collection.site_local_slices() {
            let name = name_of(&slice);
            if is_needed(&view, &slice) || summaries.contains_key(name.as_str()) {
                copies.insert(name.into(), summarize(&view, &slice));
            } else {
                collection.set(&name, None);
            }
        }
        self.read_slices(collection, outdated(&copies, &summaries)).await
    }

    /// Replaces the collection's copies of these slices with what kube-apiserver has now.
    pub(super) async fn read_slices(&self, collection: &Collection, names: BTreeSet<String>) -> anyhow::Result<()> {
        let read = async |name: String| {
            let slice = self.read_slice(collection, &name).await?;
            collection.set(&name, slice);
            Ok(())
        };
        stream::iter(names).map(read).buffer_unordered(CONCURRENT_READS).try_collect().await
    }

    /// This is a list, because kube-proxy may not get a slice, and because the collection's selectors must apply.
    async fn read_slice(&self, collection: &Collection, qualified_name: &str) -> anyhow::Result<Option<Value>> {
        let is_valid =
            |(namespace, name): &(&str, &str)| parse::is_object_name(namespace) && parse::is_object_name(name);
        let Some((namespace, name)) = qualified_name.split_once('/').filter(is_valid) else { return Ok(None) };

        let mut target = collection.target.narrowed("fieldSelector", &format!("metadata.name={name}"));
        target.path = target.path.replace("/endpointslices", &format!("/namespaces/{namespace}/endpointslices"));
        let request = get_as(&self.token_for(collection)?, &target.with_parameters(&[]), &target.accept)?;

        let response = self.upstream.send_promptly(&None, request).await?;
        let response = self.upstream.read_objects(response, MAX_OBJECT_SIZE).await?;
        ensure!(response.status().is_success(), "kube-apiserver answered {}", response.status());
        let mut list: BTreeMap<String, Value> = serde_json::from_slice(response.body())?;
        Ok(list.get_mut("items").and_then(|items| items.get_mut(0)).map(Value::take))
    }
}

/// Whether the site has a use for this slice even if it is site-local.
pub fn is_needed(view: &SiteView, slice: &Value) -> bool {
    is_cluster_dns(slice) || view.count_site_endpoints(slice) > 0
}

/// Whether a slice that the watch leaves out can be missing from a list too.
pub fn is_of_no_use(view: &SiteView, slice: &Value) -> bool {
    is_site_local(slice) && !is_needed(view, slice)
}

/// The collection's slices that must outlast a list which has left the site-local ones out.
pub fn unlisted_but_needed(
    collection: &Collection,
    view: &SiteView,
    listed: impl Iterator<Item = Value>,
) -> Vec<Value> {
    let names: BTreeSet<_> = listed.map(|slice| name_of(&slice)).collect();
    let unlisted = collection.objects_where(|_| true).filter(|slice| !names.contains(&name_of(slice)));
    unlisted.filter(|slice| is_needed(view, slice)).collect()
}

/// The names of those among them that must be read again: the slices that were deleted or have become site-local, and
/// those from before etcd was restored.
pub fn doubtful(unlisted: &[Value], list_version: ResourceVersion) -> BTreeSet<String> {
    let is_doubtful = |slice: &&Value| !is_site_local(slice) || version_of(slice) > list_version;
    unlisted.iter().filter(is_doubtful).map(name_of).collect()
}

pub fn version_of(object: &Value) -> ResourceVersion {
    ResourceVersion::parse(object["metadata"]["resourceVersion"].as_str())
}

fn summarize(view: &SiteView, slice: &Value) -> SliceSummary {
    SliceSummary { version: version_of(slice), endpoints: view.count_site_endpoints(slice) }
}

fn outdated(copies: &SliceSummaries, summaries: &SliceSummaries) -> BTreeSet<String> {
    let is_outdated = |name: &&std::sync::Arc<str>| {
        let [copy, summary] = [copies, summaries].map(|all| all.get(*name).copied().unwrap_or_default());
        copy.version < summary.version || copy.endpoints != summary.endpoints
    };
    copies.keys().chain(summaries.keys()).filter(is_outdated).map(|name| name.to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_is_outdated_if_it_is_missing_or_older_or_has_an_endpoint_that_is_gone() {
        let summaries = |rows: &[(&str, u64, usize)]| {
            let summary = |version, endpoints| SliceSummary { version: ResourceVersion(version), endpoints };
            rows.iter().map(|(name, version, endpoints)| ((*name).into(), summary(*version, *endpoints))).collect()
        };
        let copies = summaries(&[("same", 5, 1), ("newer", 9, 1), ("older", 4, 1), ("shrunk", 9, 2), ("gone", 9, 1)]);
        let current = summaries(&[("same", 5, 1), ("newer", 5, 1), ("older", 5, 1), ("shrunk", 5, 1), ("new", 5, 1)]);
        assert_eq!(Vec::from_iter(outdated(&copies, &current)), ["gone", "new", "older", "shrunk"]);
    }
}
