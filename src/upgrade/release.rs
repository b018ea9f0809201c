//! A DaemonSet's newest revision: the only one that Kubernetes can create a pod from.

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;

use super::state::ImageChange;
use crate::cluster::{PodFacts, Revision};
use crate::keys;

#[derive(Clone, Debug, Default)]
pub struct Release {
    pub revision: Revision,
    /// The DaemonSet's generation for which this is the newest revision.
    pub generation: Option<i64>,
    pub spec: PodSpec,
}

impl Release {
    /// Reads it from the API server. `None` until Kubernetes' controller has caught up with `daemon_set`.
    ///
    /// Recomputing the hash from the template would tie Holdfast to one version of Kubernetes.
    pub async fn newest(client: &Client, daemon_set: &DaemonSet) -> kube::Result<Option<Self>> {
        let generation = daemon_set.metadata.generation;
        if daemon_set.status.as_ref().and_then(|status| status.observed_generation) < generation {
            return Ok(None);
        }
        let selector = daemon_set.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()).ok());
        let api = Api::<ControllerRevision>::namespaced(client.clone(), &daemon_set.namespace().unwrap_or_default());
        let revisions = api.list(&ListParams::default().labels_from(&selector.unwrap_or_default())).await?;
        let is_ours = |revision: &ControllerRevision| {
            revision.owner_references().iter().any(|owner| Some(&owner.uid) == daemon_set.metadata.uid.as_ref())
        };
        Ok(revisions.into_iter().filter(is_ours).max_by_key(|revision| revision.revision).and_then(|newest| {
            Some(Self {
                revision: newest.labels().get(keys::pod::REVISION)?.as_str().into(),
                generation,
                spec: PodSpec::deserialize(newest.data?.0.pointer("/spec/template/spec")?).ok()?,
            })
        }))
    }

    fn containers(&self) -> impl Iterator<Item = (&Container, &str)> {
        let all = self.spec.init_containers.iter().flatten().chain(&self.spec.containers);
        all.filter_map(|container| Some((container, container.image.as_deref()?)))
    }

    pub fn changes(&self, pod: &PodFacts) -> Vec<ImageChange> {
        let changes = self.containers().filter_map(|(container, to)| {
            let from = pod.containers.iter().find(|old| old.name == container.name).map_or("", |old| &old.image);
            (from != to).then(|| ImageChange { container: container.name.clone(), from: from.into(), to: to.into() })
        });
        changes.collect()
    }

    /// One container for each image that the new pod would have to fetch.
    pub fn to_pull(&self, pod: &PodFacts) -> Vec<&Container> {
        let mut needed: Vec<&Container> = Vec::new();
        for (container, image) in self.containers() {
            let present = pod.containers.iter().any(|old| old.image == image && old.image_present);
            // A tag may have moved, and then the new pod would wait for the new layers.
            let always = container.image_pull_policy.as_deref() == Some("Always");
            if (always || !present) && !needed.iter().any(|other| other.image == container.image) {
                needed.push(container);
            }
        }
        needed
    }
}
