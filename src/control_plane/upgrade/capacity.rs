//! Decides whether a new pod has room on its node and in its namespace's quota, once the old pod is gone.
//!
//! Kubernetes cannot be asked, because it would count both pods. These functions do no I/O. Where they cannot read a
//! value, they assume that there is room.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// An amount of each resource, in thousandths of its unit.
pub type Amounts = BTreeMap<String, i128>;

/// The suffixes of a Kubernetes quantity, with their factors.
const SUFFIXES: [(&str, f64); 15] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("n", 1e-9),
    ("u", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];
/// Far more than any node has, and small enough that no sum overflows.
const MAX_AMOUNT: f64 = 1e24;

fn parse_quantity(text: &str) -> Option<i128> {
    let with_suffix = SUFFIXES.iter().find_map(|(suffix, factor)| Some((text.strip_suffix(suffix)?, *factor)));
    let (number, factor) = with_suffix.unwrap_or((text, 1.0));
    let thousandths = number.parse::<f64>().ok()? * factor * 1000.0;
    Some(thousandths.round().clamp(0.0, MAX_AMOUNT) as i128)
}

/// Parses a list of resources, such as a Node's `allocatable`.
pub fn amounts(quantities: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    let entries = quantities.into_iter().flatten();
    entries.filter_map(|(name, quantity)| Some((name.clone(), parse_quantity(&quantity.0)?))).collect()
}

/// What the scheduler reserves for a pod, apart from its place in the count of pods.
pub fn requests(spec: &PodSpec) -> Amounts {
    pod_total(spec, |resources| {
        // A limit with no request is also the request.
        let mut requests = amounts(resources.limits.as_ref());
        requests.extend(amounts(resources.requests.as_ref()));
        requests
    })
}

fn limits(spec: &PodSpec) -> Amounts {
    pod_total(spec, |resources| amounts(resources.limits.as_ref()))
}

/// The most that the pod's containers need at one time. Init containers run one by one, except for sidecars.
fn pod_total(spec: &PodSpec, select: impl Fn(&ResourceRequirements) -> Amounts) -> Amounts {
    let of = |container: &Container| container.resources.as_ref().map(&select).unwrap_or_default();

    let mut running = Amounts::new();
    let mut peak = Amounts::new();
    for container in spec.init_containers.iter().flatten() {
        let with_container = sum(running.clone(), of(container));
        if container.restart_policy.as_deref() == Some("Always") {
            running = with_container;
        } else {
            peak = larger(peak, with_container);
        }
    }
    let running = spec.containers.iter().map(of).fold(running, sum);

    let mut total = sum(larger(peak, running), amounts(spec.overhead.as_ref()));
    total.retain(|_, amount| *amount > 0);
    total
}

fn sum(mut total: Amounts, more: Amounts) -> Amounts {
    for (name, amount) in more {
        *total.entry(name).or_default() += amount;
    }
    total
}

fn larger(mut peak: Amounts, other: Amounts) -> Amounts {
    for (name, amount) in other {
        let entry = peak.entry(name).or_default();
        *entry = amount.max(*entry);
    }
    peak
}

/// The first resource of which a node has too little to run `new` in place of `old`, beside its `other` pods.
pub fn node_shortage(allocatable: &Amounts, other: &[&PodSpec], old: &PodSpec, new: &PodSpec) -> Option<String> {
    // The scheduler makes room by preempting pods of a lower priority.
    let priority = new.priority.or(old.priority).unwrap_or(0);
    let may_preempt = new.preemption_policy.as_deref() != Some("Never");
    let staying = other.iter().filter(|pod| !may_preempt || pod.priority.unwrap_or(0) >= priority);
    let used = staying.map(|pod| requests(pod)).fold(Amounts::new(), sum);
    let old_requests = requests(old);

    let is_short = |(name, needed): &(String, i128)| match allocatable.get(name) {
        Some(total) => used.get(name).unwrap_or(&0) + needed > *total,
        // The old pod got it, so something other than the Node's status accounts for this resource.
        None => !old_requests.contains_key(name),
    };
    requests(new).into_iter().find(is_short).map(|(name, _)| name)
}

/// Whether `rejection` says only that a quota is full, and the quota would have room without the pod `old`.
///
/// This has to read the message: kube-apiserver gives a quota's rejection no code or reason of its own, and only it
/// knows which quotas apply. The message ends in `exceeded quota: NAME, requested: LIST, used: LIST, limited: LIST`.
pub fn fits_quota_without(rejection: &str, old: &PodSpec) -> bool {
    let Some([requested, used, limited]) = parse_quota_rejection(rejection) else { return false };
    let (old_requests, old_limits) = (requests(old), limits(old));

    requested.iter().all(|(name, requested)| {
        let freed = match name.split_once('.') {
            _ if name == "pods" || name == "count/pods" => Some(&1000),
            Some(("limits", resource)) => old_limits.get(resource),
            Some(("requests", resource)) => old_requests.get(resource),
            _ => old_requests.get(name),
        };
        let needed = used.get(name).unwrap_or(&0) - freed.unwrap_or(&0) + requested;
        limited.get(name).is_none_or(|limit| needed <= *limit)
    })
}

fn parse_quota_rejection(message: &str) -> Option<[Amounts; 3]> {
    let (_, rest) = message.split_once("exceeded quota: ")?;
    let (_, rest) = rest.split_once(", requested: ")?;
    let (requested, rest) = rest.split_once(", used: ")?;
    let (used, limited) = rest.split_once(", limited: ")?;

    let parse_entry = |entry: &str| {
        let (name, quantity) = entry.split_once('=')?;
        Some((name.to_owned(), parse_quantity(quantity)?))
    };
    Some([requested, used, limited].map(|list| list.split(',').filter_map(parse_entry).collect()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn container(cpu: &str) -> Value {
        json!({"name": "", "resources": {"requests": {"cpu": cpu}}})
    }

    fn pod(cpu: &str, priority: i32) -> PodSpec {
        from_value(json!({"containers": [container(cpu)], "priority": priority})).unwrap()
    }

    #[test]
    fn quantities_are_read_in_every_notation() {
        for (text, thousandths) in
            [("100m", 100), ("1.5", 1500), ("2Ki", 2_048_000), ("2k", 2_000_000), ("1e3", 1_000_000), ("1E2", 100_000)]
        {
            assert_eq!(parse_quantity(text), Some(thousandths), "{text}");
        }
        assert_eq!(parse_quantity("9e300"), parse_quantity("9e301"));
        assert_eq!(parse_quantity("lots"), None);
    }

    #[test]
    fn pod_needs_the_most_that_its_containers_need_at_one_time() {
        let mut sidecar = container("1");
        sidecar["restartPolicy"] = "Always".into();
        let limited = json!({"name": "", "resources": {"limits": {"cpu": "2"}}});
        for (init, expected) in [("2", 4000), ("5", 6000)] {
            let spec = json!({"initContainers": [sidecar, container(init)], "containers": [container("1"), limited]});
            assert_eq!(requests(&from_value(spec).unwrap())["cpu"], expected);
        }
    }

    #[test]
    fn node_has_room_beside_the_pods_that_cannot_be_preempted() {
        let allocatable = Amounts::from([("cpu".into(), 4000)]);
        let shortage = |other, new| node_shortage(&allocatable, &[&other], &pod("1", 0), &new);
        assert_eq!(shortage(pod("3", 0), pod("1", 0)), None);
        assert_eq!(shortage(pod("3", 0), pod("1001m", 0)), Some("cpu".into()));
        assert_eq!(shortage(pod("3", -1), pod("4", 0)), None);

        let with_gpu = from_value(json!({"containers": [{"name": "", "resources": {"limits": {"x.io/gpu": "1"}}}]}));
        assert_eq!(shortage(pod("0", 0), with_gpu.unwrap()), Some("x.io/gpu".into()));
    }

    #[test]
    fn quota_has_room_if_the_old_pod_frees_enough() {
        let fits = |requested: &str, used: &str, limited: &str| {
            let message = format!("exceeded quota: q, requested: {requested}, used: {used}, limited: {limited}");
            fits_quota_without(&message, &pod("100m", 0))
        };
        assert!(fits("pods=1,requests.cpu=100m", "pods=3,requests.cpu=1", "pods=3,requests.cpu=1"));
        assert!(!fits("pods=1", "pods=3", "pods=2"));
        assert!(!fits("cpu=200m", "cpu=1", "cpu=1"));
        assert!(!fits("limits.cpu=100m", "limits.cpu=1", "limits.cpu=1"));
        assert!(!fits_quota_without("violates PodSecurity", &pod("1", 0)));
    }
}
