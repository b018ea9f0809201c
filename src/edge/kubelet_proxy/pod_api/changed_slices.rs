//! Finds out which EndpointSlices have changed, so that a large collection need not be listed in full after an outage.
//!
//! A list of only the slices' metadata is a fraction of the size. The proxy compares it with its copies, and then lists
//! the slices of the Services that differ. Its watch continues from the version of the first list, and so also brings
//! whatever has changed between the two.

use std::collections::BTreeSet;

use bytes::Bytes;
use serde_json::Value;

use super::PodApi;
use super::collection::{Collection, name_of};
use super::list::List;
use super::request::{ACCEPT_METADATA, KnownResource, Target};
use crate::edge::kubelet_proxy::site::endpoints::SERVICE_NAME_LABEL;
use crate::parse;

/// kube-apiserver compresses no response below 128 KiB. So for a smaller collection, in bytes of JSON or in slices, the
/// two short lists can be longer than the whole one.
const MIN_SIZE: usize = 1 << 20;
const MIN_SLICES: usize = 250;
/// Keeps the selector to 33 kB, which is half of the longest URL that can be sent.
const MAX_SERVICES: usize = 500;

/// How a collection's copies differ from kube-apiserver's slices.
#[derive(Debug)]
pub struct Difference {
    /// The resource version for which this holds.
    pub version: String,
    /// The names of the Services, in any namespace, that have a new or a changed slice.
    changed_services: BTreeSet<String>,
    /// The copies of all other Services' slices that still exist.
    current_copies: Vec<Bytes>,
}

impl Difference {
    /// `listed` has the metadata of each slice. Returns `None` if no selector can ask for the changed ones.
    fn of(
        version: String,
        listed: impl Iterator<Item = Value>,
        copy_of: impl Fn(&str) -> Option<Bytes>,
    ) -> Option<Self> {
        let (mut changed_services, mut same) = (BTreeSet::new(), Vec::new());
        for mut slice in listed {
            slice["metadata"].as_object_mut()?.remove("managedFields");
            let service = slice["metadata"]["labels"][SERVICE_NAME_LABEL].as_str().unwrap_or_default().to_owned();

            // The resource version alone could have been used again after etcd was restored.
            let is_same = |copy: &Bytes| {
                serde_json::from_slice::<Value>(copy).is_ok_and(|copy| copy["metadata"] == slice["metadata"])
            };
            match copy_of(&name_of(&slice)).filter(is_same) {
                Some(copy) => same.push((service, copy)),
                None if parse::is_object_name(&service) => _ = changed_services.insert(service),
                None => return None,
            }
        }

        let unlisted = same.into_iter().filter(|(service, _)| !changed_services.contains(service));
        let current_copies = unlisted.map(|(_, copy)| copy).collect();
        (changed_services.len() <= MAX_SERVICES).then_some(Self { version, changed_services, current_copies })
    }

    /// The part of `target` that has to be listed.
    pub fn changed_part(&self, target: &Target) -> Target {
        let names = Vec::from_iter(self.changed_services.iter().map(String::as_str));
        target.narrowed("labelSelector", &format!("{SERVICE_NAME_LABEL} in ({})", names.join(",")))
    }

    /// The rest.
    pub fn unchanged_slices(&self) -> impl Iterator<Item = Value> {
        self.current_copies.iter().filter_map(|copy| serde_json::from_slice(copy).ok())
    }
}

impl PodApi {
    /// Compares the collection with the slices in `target`. Returns `None` if they should all be listed.
    pub(super) async fn compare_slices(
        &self,
        collection: &Collection,
        token: &str,
        target: &Target,
    ) -> anyhow::Result<Option<Difference>> {
        let is_large = {
            let contents = collection.contents();
            contents.size >= MIN_SIZE && contents.count() >= MIN_SLICES
        };
        if !is_large || target.resource != Some(KnownResource::EndpointSlices) {
            return Ok(None);
        }

        let (path_and_query, limit) =
            (target.with_parameters(&[]), self.memory_left(&collection.caller, &collection.key));
        let Some(response) = self.read_list(token, &path_and_query, ACCEPT_METADATA, limit).await? else {
            return Ok(None);
        };

        // If kube-apiserver has refused, it refuses the full list too, which then deals with that.
        let Ok(List { metadata, items, .. }) = serde_json::from_slice(response.body()) else { return Ok(None) };
        Ok(Difference::of(metadata.resource_version, items.objects(), |name| collection.contents().copy_of(name)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;
    use crate::edge::kubelet_proxy::pod_api::handler::get_as;

    fn slice(name: usize, service: &str, version: u32, generation: u32) -> Value {
        let metadata = json!({
            "namespace": "shop", "name": name.to_string(), "labels": {SERVICE_NAME_LABEL: service},
            "resourceVersion": version.to_string(), "generation": generation,
        });
        json!({"metadata": metadata, "endpoints": [version, generation]})
    }

    fn compare(copies: &[Value], current: &[Value]) -> Option<Difference> {
        let listed = current.iter().map(|slice| {
            let mut metadata = slice["metadata"].clone();
            metadata["managedFields"] = json!([{"manager": "kube-controller-manager"}]);
            json!({"metadata": metadata})
        });
        let copy_of = |name: &str| Some(copies.iter().find(|copy| name_of(copy) == name)?.to_string().into());
        Difference::of("9".into(), listed, copy_of)
    }

    #[test]
    fn unchanged_slices_and_those_of_the_changed_services_make_the_whole_list() {
        let mut random = fastrand::Rng::with_seed(16);
        let mut reused = 0;
        for _ in 0..300 {
            let mut any_slice = |name| {
                let service = format!("service-{}", name / 2 + usize::from(random.u8(..10) == 0));
                let (version, generation) = (random.u32(..10) / 9, random.u32(..10) / 9);
                (random.u8(..10) > 0).then(|| slice(name, &service, version, generation))
            };
            let [copies, current] = [(); 2].map(|()| (0..12).filter_map(&mut any_slice).collect::<Vec<_>>());

            let difference = compare(&copies, &current).unwrap();
            let is_listed = |slice: &&Value| {
                difference.changed_services.contains(slice["metadata"]["labels"][SERVICE_NAME_LABEL].as_str().unwrap())
            };
            let merged: Vec<_> =
                difference.unchanged_slices().chain(current.iter().filter(is_listed).cloned()).collect();

            let by_name = |slices: &[Value]| BTreeMap::from_iter(slices.iter().map(|one| (name_of(one), one.clone())));
            assert_eq!((merged.len(), by_name(&merged)), (current.len(), by_name(&current)));
            reused += difference.current_copies.len();
        }
        assert!(reused > 300, "only {reused} copies were used");
    }

    #[test]
    fn all_slices_are_listed_if_no_selector_can_name_the_changed_ones() {
        for service in ["", "db),other in (x"] {
            let copies = [slice(0, service, 1, 1)];
            assert!(compare(&copies, &copies).is_some(), "{service}");
            assert!(compare(&copies, &[slice(0, service, 2, 1)]).is_none(), "{service}");
        }

        let new: Vec<_> = (0..=MAX_SERVICES).map(|name| slice(name, &format!("{name:063}"), 1, 1)).collect();
        assert!(compare(&[], &new).is_none());

        let target = Target { path: "/slices".into(), query: String::new(), accept: String::new(), resource: None };
        let longest = compare(&[], &new[1..]).unwrap().changed_part(&target);
        assert!(get_as("token", &longest.with_parameters(&[]), "application/json").is_ok());
    }
}
