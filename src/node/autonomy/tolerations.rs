//! How a pod's tolerations must change for its node's autonomy, and back. Pure.
//!
//! Kubernetes goes by the first toleration that matches a taint, and lets none be removed. So one that is about this
//! taint alone is edited, and otherwise a new one goes in front. The pod's own times are kept in an annotation.

use serde_json::{Value, json};

use crate::cluster::{Grace, OFFLINE_TAINTS, first_toleration, grace};
use crate::keys;

/// What a pod on an autonomous node is given for each taint, unless its own time is longer.
pub type Protection = Option<Grace>;

fn read_own(annotation: Option<&str>) -> Option<[Grace; 2]> {
    serde_json::from_str::<Value>(annotation?).ok().and_then(|own| serde_json::from_value(own["seconds"].clone()).ok())
}

/// The times that the pod should have, and its own while they differ.
pub fn wanted(
    current: [Grace; 2],
    annotation: Option<&str>,
    protection: Protection,
) -> ([Grace; 2], Option<[Grace; 2]>) {
    let own = read_own(annotation).unwrap_or(current);
    let wanted = own.map(|own| protection.map_or(own, |given| given.zip(own).map(|(given, own)| given.max(own))));
    (wanted, (wanted != own).then_some(own))
}

pub fn is_settled(current: [Grace; 2], annotation: Option<&str>, protection: Protection) -> bool {
    let (wanted, own) = wanted(current, annotation, protection);
    wanted == current && own.is_some() == annotation.is_some()
}

/// A merge patch for `pod`, and whether another must follow.
///
/// A countdown that has begun ignores a new time, and only stops when the time is taken away. So on a node that is
/// `offline`, one finite time becomes another in two steps.
pub fn patch(pod: &Value, protection: Protection, offline: bool) -> Option<(Value, bool)> {
    let mut list = pod["spec"]["tolerations"].as_array().cloned().unwrap_or_default();
    let typed = |list: &[Value]| serde_json::from_value::<Vec<_>>(list.into()).unwrap_or_default();
    let current = grace(&typed(&list));
    let annotation = pod["metadata"]["annotations"][keys::pod::OWN_TOLERATIONS].as_str();
    if is_settled(current, annotation, protection) {
        return None;
    }
    let (mut wanted, mut own) = wanted(current, annotation, protection);
    let restarts =
        offline && current.iter().zip(&wanted).any(|(now, then)| now.is_some() && then.is_some() && now != then);
    if restarts {
        (own, wanted) = (own.or(Some(wanted)), [None; 2]);
    }
    for ((taint, _), wanted) in
        OFFLINE_TAINTS.into_iter().zip(current).zip(wanted).filter(|((_, now), then)| now != then)
    {
        let first = first_toleration(&typed(&list), taint);
        let index = first.filter(|index| list[*index]["key"] == taint && list[*index]["effect"] == "NoExecute");
        let index = index.unwrap_or_else(|| {
            list.insert(0, json!({"key": taint, "operator": "Exists", "effect": "NoExecute"}));
            0
        });
        list[index]["tolerationSeconds"] = json!(wanted);
    }
    let own = own.map(|seconds| json!({"seconds": seconds}).to_string());
    let metadata = json!({"resourceVersion": pod["metadata"]["resourceVersion"], "annotations": {keys::pod::OWN_TOLERATIONS: own}});
    Some((json!({"metadata": metadata, "spec": {"tolerations": list}}), restarts))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(pod: &Value) -> [Grace; 2] {
        grace(&serde_json::from_value::<Vec<_>>(pod["spec"]["tolerations"].clone()).unwrap_or_default())
    }

    fn settle(pod: &mut Value, protection: Protection, offline: bool) -> Vec<[Grace; 2]> {
        let mut steps = Vec::new();
        while let Some((patch, _)) = patch(pod, protection, offline) {
            json_patch::merge(pod, &patch);
            steps.push(times(pod));
            assert!(steps.len() <= 2, "{pod}");
        }
        steps
    }

    #[test]
    fn running_countdown_is_stopped_before_it_is_lengthened() {
        let list = OFFLINE_TAINTS
            .map(|key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}));
        let mut pod = json!({"spec": {"tolerations": list}});
        assert!(settle(&mut pod, Some(Some(60)), true).is_empty(), "autonomy never shortens");
        assert_eq!(settle(&mut pod, Some(Some(900)), true), [[None; 2], [Some(900); 2]]);
        assert_eq!(settle(&mut pod, None, false), [[Some(300); 2]]);
    }

    #[test]
    fn any_tolerations_are_protected_and_restored_and_none_is_lost() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut toleration = || {
                let (key, seconds) = (
                    *rng.choice(&[OFFLINE_TAINTS[0], OFFLINE_TAINTS[1], "", "gpu"]).unwrap(),
                    rng.bool().then(|| rng.i64(0..600)),
                );
                let effect =
                    if seconds.is_some() { "NoExecute" } else { ["NoExecute", "NoSchedule", ""][rng.usize(..3)] };
                json!({"key": key, "operator": "Exists", "effect": effect, "tolerationSeconds": seconds, "unknown": 1})
            };
            let list: Vec<_> = (0..seed % 4).map(|_| toleration()).collect();
            let mut pod = json!({"spec": {"tolerations": list}});
            let own = times(&pod);
            for _ in 0..4 {
                let protection = [None, Some(None), Some(Some(rng.i64(1..600)))][rng.usize(..3)];
                settle(&mut pod, protection, rng.bool());
                let endless = |time: Grace| time.unwrap_or(i64::MAX);
                assert_eq!(
                    times(&pod).map(endless),
                    own.map(|own| endless(own).max(protection.map_or(0, endless))),
                    "seed {seed}"
                );
            }
            settle(&mut pod, None, rng.bool());
            assert_eq!(
                (times(&pod), &pod["metadata"]["annotations"][keys::pod::OWN_TOLERATIONS]),
                (own, &Value::Null),
                "seed {seed}"
            );
            let now = pod["spec"]["tolerations"].as_array().unwrap();
            assert!(now.ends_with(&list) && now.len() <= list.len() + 2, "seed {seed}: {now:?}");
        }
    }
}
