//! A revision of a DaemonSet, and how its images differ from those of a running pod.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use super::state::ImageChange;
use crate::k8s::{PodInfo, Revision};

/// A revision that a pod can be upgraded or rolled back to.
#[derive(Clone, Debug, Default)]
pub struct TargetRevision {
    pub revision: Revision,
    /// As `kubectl rollout history` shows it. Kubernetes gives a revision a new number when it is released again.
    pub number: i64,
    /// The labels and annotations of this revision's pod template.
    pub metadata: ObjectMeta,
    /// The spec of this revision's pod template. It lacks the fields that are newer than Holdfast, so it is only read.
    pub spec: PodSpec,
}

impl TargetRevision {
    /// Returns `None` if `template` is not a pod template.
    pub fn from_template(revision: Revision, number: i64, template: &Value) -> Option<Self> {
        let spec = PodSpec::deserialize(template.get("spec")?).ok()?;
        let strings = |field: &str| serde_json::from_value(template["metadata"][field].clone()).ok();
        let metadata =
            ObjectMeta { labels: strings("labels"), annotations: strings("annotations"), ..Default::default() };
        Some(Self { revision, number, metadata, spec })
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
    pub fn containers_with_images(&self) -> impl Iterator<Item = (&Container, &str)> {
        let all = self.spec.init_containers.iter().flatten().chain(&self.spec.containers);
        all.filter_map(|container| Some((container, container.image.as_deref()?)))
    }
}
