//! A DaemonSet's upgrade policy, as its annotations state it.
//!
//! The admission webhook, the rollout controller and the command line all use [`Policy`], so they cannot disagree about
//! what an annotation means. Parsing never fails. An invalid value is listed in [`Policy::problems`], because a
//! DaemonSet can have been stored without passing the webhook.
//!
//! | File | Purpose |
//! |---|---|
//! | `reader` | Reads the annotations and checks how they are combined |
//! | `values` | Parses single values |
//! | `window` | Parses and evaluates maintenance windows |
//! | `misspelling` | Warns about keys that are misspelt or in the wrong place |

mod misspelling;
mod reader;
#[cfg(test)]
mod tests;
mod values;
mod window;

use std::collections::BTreeMap;

use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;

pub use self::misspelling::{ignored_key_warnings, ignored_pin_warnings};
pub use self::reader::split_numbers;
pub use self::window::Windows;
use crate::keys;

pub type Annotations = BTreeMap<String, String>;

/// What causes a pod to be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// A pod is replaced only when a user requests it.
    Ota,
    /// Pods are replaced automatically within `max-unavailable`, and also on request.
    Auto,
}

/// The value of `max-unavailable`: how many nodes an automatic rollout may leave without a working pod at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxUnavailable {
    Count(usize),
    Percent(usize),
}

impl Default for MaxUnavailable {
    fn default() -> Self {
        Self::Percent(10)
    }
}

impl MaxUnavailable {
    /// The limit as a count, for a DaemonSet on this many nodes. A percentage is rounded up, to at least 1.
    pub fn resolve(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (nodes * percent).div_ceil(100).max(1),
        }
    }
}

/// Groups of nodes that an automatic rollout upgrades one after another.
#[derive(Clone, Debug, PartialEq)]
pub struct Waves {
    /// The key of the node label that assigns a node to a wave.
    pub label: String,
    /// The label's values in rollout order, in lower case. Nodes with none of them form a last wave.
    pub names: Vec<String>,
    /// How long to wait between one wave and the next.
    pub soak: SignedDuration,
}

/// The parsed annotations of one DaemonSet.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// `None` for a DaemonSet that Holdfast does not manage, which includes one whose strategy is invalid.
    pub strategy: Option<Strategy>,
    pub max_unavailable: MaxUnavailable,
    pub paused: bool,
    /// Whether a pod is replaced without first pulling its new images.
    pub skips_pull: bool,
    pub waves: Option<Waves>,
    /// `None` means that pods may be replaced at any time.
    pub windows: Option<Windows>,
    /// Whether a pod that is re-created keeps its node's revision.
    pub is_pinned: bool,
    /// Whether a revision that has failed is taken back. This implies `is_pinned`.
    pub rolls_back: bool,
    /// How long a new pod may take to be verified.
    pub progress_deadline: SignedDuration,
    /// A message for each invalid annotation. An automatic rollout replaces nothing while there is one, because
    /// ignoring an invalid limit could mean having no limit.
    pub problems: Vec<String>,
    /// A message for each annotation that is valid, but probably does not do what its author meant.
    pub warnings: Vec<String>,
}

/// What a policy depends on, besides the DaemonSet's annotations.
#[derive(Clone, Copy, Default)]
pub struct Workload<'a> {
    pub namespace: &'a str,
    /// `spec.updateStrategy.type`.
    pub update_type: Option<&'a str>,
    /// The value of the label [`keys::pod::PIN_REVISION`] in the pod template.
    pub pin_label: Option<&'a str>,
}

#[cfg(test)]
impl Workload<'_> {
    pub const ON_DELETE: Self = Self { namespace: "shop", update_type: Some("OnDelete"), pin_label: None };
    pub const PINNED: Self = Self { pin_label: Some("true"), ..Self::ON_DELETE };
}

impl Policy {
    /// The policy of `daemon_set`.
    pub fn of(daemon_set: &DaemonSet) -> Self {
        let spec = daemon_set.spec.as_ref();
        let template_labels = spec.and_then(|spec| spec.template.metadata.as_ref()?.labels.as_ref());
        let workload = Workload {
            namespace: daemon_set.metadata.namespace.as_deref().unwrap_or_default(),
            update_type: spec.and_then(|spec| spec.update_strategy.as_ref()?.type_.as_deref()),
            pin_label: template_labels.and_then(|labels| labels.get(keys::pod::PIN_REVISION)).map(String::as_str),
        };
        Self::from_annotations(daemon_set.annotations(), workload)
    }

    pub fn from_annotations(annotations: &Annotations, workload: Workload) -> Self {
        reader::read_policy(annotations, workload)
    }

    /// Whether Holdfast controls this DaemonSet's upgrades.
    pub fn is_managed(&self) -> bool {
        self.strategy.is_some()
    }
}
