//! How long Kubernetes leaves a pod on a node that has gone offline.

use k8s_openapi::api::core::v1::Toleration;

pub const OFFLINE_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// Seconds until eviction; `None` for never.
pub type Grace = Option<i64>;

/// The one that Kubernetes goes by for this `NoExecute` taint, which has no value.
pub fn first_toleration(tolerations: &[Toleration], taint: &str) -> Option<usize> {
    tolerations.iter().position(|toleration| {
        let [key, effect, value] =
            [&toleration.key, &toleration.effect, &toleration.value].map(|text| text.as_deref().unwrap_or_default());
        ["", taint].contains(&key) && ["", "NoExecute"].contains(&effect) && value.is_empty()
    })
}

/// For each of [`OFFLINE_TAINTS`].
pub fn grace(tolerations: &[Toleration]) -> [Grace; 2] {
    OFFLINE_TAINTS.map(|taint| {
        first_toleration(tolerations, taint).map_or(Some(0), |index| tolerations[index].toleration_seconds)
    })
}
