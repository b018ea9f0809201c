//! Which taints a pod tolerates, and so how long Kubernetes leaves it on a node that has gone offline.

use k8s_openapi::api::core::v1::Toleration;

pub const OFFLINE_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// Seconds until eviction; `None` for never.
pub type Grace = Option<i64>;

pub fn tolerates(toleration: &Toleration, key: &str, effect: &str, value: &str) -> bool {
    let [own_key, own_effect, own_value, operator] =
        [&toleration.key, &toleration.effect, &toleration.value, &toleration.operator]
            .map(|text| text.as_deref().unwrap_or_default());
    let value_fits = match operator {
        "Exists" => true,
        "" | "Equal" => own_value == value,
        // Any other compares numbers, and is taken to hold where there is something to compare.
        _ => !value.is_empty(),
    };
    ["", key].contains(&own_key) && ["", effect].contains(&own_effect) && value_fits
}

/// The one that Kubernetes goes by for this `NoExecute` taint, which has no value.
pub fn first_toleration(tolerations: &[Toleration], taint: &str) -> Option<usize> {
    tolerations.iter().position(|toleration| tolerates(toleration, taint, "NoExecute", ""))
}

/// For each of [`OFFLINE_TAINTS`].
pub fn grace(tolerations: &[Toleration]) -> [Grace; 2] {
    OFFLINE_TAINTS.map(|taint| {
        first_toleration(tolerations, taint).map_or(Some(0), |index| tolerations[index].toleration_seconds)
    })
}
