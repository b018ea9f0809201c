//! A DaemonSet's newest revision, and how its images differ from those of a running pod.
//!
//! Kubernetes creates pods only from the newest revision, so that is the target of every upgrade. It is read from the
//! DaemonSet's ControllerRevisions. Computing its hash from the pod template would tie Holdfast to one version of
//! Kubernetes.

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::api::{ListParams, ObjectMeta};
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;

use super::state::ImageChange;
use crate::k8s::{PodInfo, Revision};
use crate::keys;

/// The revision that a DaemonSet's pods are upgraded to.
#[derive(Clone, Debug, Default)]
pub struct TargetRevision {
    pub revision: Revision,
    /// The DaemonSet's `metadata.generation` at which this is the newest revision.
    pub generation: Option<i64>,
    /// The labels and annotations of this revision's pod template.
    pub metadata: ObjectMeta,
    /// The spec of this revision's pod template.
    pub spec: PodSpec,
}

impl TargetRevision {
    /// Reads the newest revision from the API server. Returns `None` until Kubernetes' DaemonSet controller has
    /// observed this generation of `daemon_set`.
    pub async fn newest(client: &Client, daemon_set: &DaemonSet) -> kube::Result<Option<Self>> {
        let generation = daemon_set.metadata.generation;
        let observed_generation = daemon_set.status.as_ref().and_then(|status| status.observed_generation);
        if observed_generation < generation {
            return Ok(None);
        }

        let revisions = list_controller_revisions(client, daemon_set).await?;
        let newest = revisions.into_iter().max_by_key(|revision| revision.revision);
        Ok(newest.and_then(|newest| Self::from_controller_revision(&newest, generation)))
    }

    /// Returns `None` if the object lacks the hash label or a pod template.
    fn from_controller_revision(stored: &ControllerRevision, generation: Option<i64>) -> Option<Self> {
        let hash = stored.labels().get(keys::pod::REVISION)?;
        let template = stored.data.as_ref()?.0.pointer("/spec/template")?;
        let spec = PodSpec::deserialize(template.get("spec")?).ok()?;
        let strings = |field: &str| serde_json::from_value(template["metadata"][field].clone()).ok();
        let metadata =
            ObjectMeta { labels: strings("labels"), annotations: strings("annotations"), ..Default::default() };
        Some(Self { revision: hash.as_str().into(), generation, metadata, spec })
    }

    /// The containers whose image would change if `pod` were upgraded to this revision.
    pub fn image_changes(&self, pod: &PodInfo) -> Vec<ImageChange> {
        let mut changes = Vec::new();
        for (container, new_image) in self.containers_with_images() {
            let current = pod.containers.iter().find(|current| current.name == container.name);
            let current_image = current.map_or("", |current| &current.image);

            if current_image != new_image {
                let container = container.name.clone();
                changes.push(ImageChange { container, from: current_image.into(), to: new_image.into() });
            }
        }
        changes
    }

    /// One container for each image that the replacement of `pod` would have to pull.
    pub fn containers_to_pull(&self, pod: &PodInfo) -> Vec<&Container> {
        let mut needed: Vec<&Container> = Vec::new();
        for (container, image) in self.containers_with_images() {
            let is_on_node = pod.containers.iter().any(|current| current.image == image && current.image_present);
            // The tag may have moved to another image, and then the new pod would have to wait for its layers.
            let is_always_pulled = container.image_pull_policy.as_deref() == Some("Always");
            let needs_pull = is_always_pulled || !is_on_node;

            let is_duplicate = needed.iter().any(|earlier| earlier.image == container.image);
            if needs_pull && !is_duplicate {
                needed.push(container);
            }
        }
        needed
    }

    /// Init containers and then regular ones, each with its image.
    fn containers_with_images(&self) -> impl Iterator<Item = (&Container, &str)> {
        let all = self.spec.init_containers.iter().flatten().chain(&self.spec.containers);
        all.filter_map(|container| Some((container, container.image.as_deref()?)))
    }
}

/// The ControllerRevisions that `daemon_set` owns.
async fn list_controller_revisions(client: &Client, daemon_set: &DaemonSet) -> kube::Result<Vec<ControllerRevision>> {
    let namespace = daemon_set.namespace().unwrap_or_default();
    let api = Api::<ControllerRevision>::namespaced(client.clone(), &namespace);
    let selector = daemon_set.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()).ok());
    let params = ListParams::default().labels_from(&selector.unwrap_or_default());
    let mut revisions = api.list(&params).await?.items;

    // The selector can also match the revisions of another workload.
    let uid = daemon_set.metadata.uid.as_ref();
    revisions.retain(|revision| revision.owner_references().iter().any(|owner| Some(&owner.uid) == uid));
    Ok(revisions)
}
