//! Summaries of the site-local EndpointSlices, with which a node learns when one of them has changed in its own site.
//!
//! A slice is site-local if it has the label `holdfast.dev/topology=site`. Its endpoints in other sites are of no use
//! to a node, but a watch would send the whole slice whenever any of them changes. So the kubelet proxy leaves these
//! slices out of its watch. A server sends it summaries, and it reads a slice from kube-apiserver when the summary
//! differs from its copy. A summary has no address in it, so a server can delay a change but cannot invent one.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ResourceVersion;

/// The part of one slice that is in one site. Its field names are part of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SliceSummary {
    /// A copy of this version, or of a later one, has the present state of each of those endpoints.
    pub version: ResourceVersion,
    /// How many they are. This is what shows that one has been removed.
    pub endpoints: usize,
}

/// By `NAMESPACE/NAME`. A slice with no endpoint in the site has no summary.
pub type SliceSummaries = BTreeMap<Arc<str>, SliceSummary>;

/// The summaries that differ between two sets. One that was removed has no endpoints.
pub fn changes(old: &SliceSummaries, new: &SliceSummaries) -> SliceSummaries {
    let removed = old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.clone(), Default::default()));
    let changed = new.iter().filter(|(name, summary)| old.get(*name) != Some(summary));
    changed.map(|(name, summary)| (name.clone(), *summary)).chain(removed).collect()
}

pub fn apply_changes(summaries: &mut SliceSummaries, changes: SliceSummaries) {
    summaries.extend(changes);
    summaries.retain(|_, summary| summary.endpoints > 0);
}
