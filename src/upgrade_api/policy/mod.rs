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

pub use self::misspelling::ignored_key_warnings;
pub use self::reader::split_numbers;
pub use self::window::Windows;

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
#[derive(Clone, Debug, Default, PartialEq)]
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
    /// A message for each invalid annotation. An automatic rollout replaces nothing while there is one, because
    /// ignoring an invalid limit could mean having no limit.
    pub problems: Vec<String>,
    /// A message for each annotation that is valid, but probably does not do what its author meant.
    pub warnings: Vec<String>,
}

impl Policy {
    /// The policy of `daemon_set`.
    pub fn of(daemon_set: &DaemonSet) -> Self {
        let update_strategy = daemon_set.spec.as_ref().and_then(|spec| spec.update_strategy.as_ref());
        let update_type = update_strategy.and_then(|strategy| strategy.type_.as_deref());
        Self::from_annotations(daemon_set.annotations(), update_type)
    }

    /// The policy of a DaemonSet with these annotations and this `spec.updateStrategy.type`.
    pub fn from_annotations(annotations: &Annotations, update_type: Option<&str>) -> Self {
        reader::read_policy(annotations, update_type.unwrap_or("RollingUpdate"))
    }

    /// Whether Holdfast controls this DaemonSet's upgrades.
    pub fn is_managed(&self) -> bool {
        self.strategy.is_some()
    }
}
