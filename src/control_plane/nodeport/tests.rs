//! Tests of the NodePort rules: properties that must hold for random updates, and then single cases.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::matching::attributes;
use super::spec::Port;
use super::*;

fn spec(value: Value) -> Spec {
    serde_json::from_value(value).unwrap()
}

/// `new` as the webhook would patch it.
fn patched(old: &Spec, new: &Spec) -> Spec {
    let mut result = new.clone();
    for assignment in ports_to_keep(old, new) {
        match assignment {
            Assignment::Port { index, node_port } => result.ports.as_mut().unwrap()[index].node_port = Some(node_port),
            Assignment::HealthCheck { node_port } => result.health_check_node_port = Some(node_port),
        }
    }
    result
}

/// A valid Service, drawn from so few values that its ports often agree with another's.
/// About `percent_explicit` percent of its ports have a NodePort.
fn random_spec(rng: &mut Rng, percent_explicit: u8) -> Spec {
    let mut ports: Vec<Port> = Vec::new();
    for _ in 0..rng.usize(1..8) {
        let port = Port {
            name: Some(format!("n{}", rng.u8(..8))),
            protocol: Some(rng.choice(["TCP", "TCP", "UDP"]).unwrap().into()),
            port: rng.i32(80..86),
            target_port: rng
                .choice([None, Some(IntOrString::Int(80)), Some(IntOrString::String("web".into()))])
                .unwrap(),
            node_port: (rng.u8(..100) < percent_explicit).then(|| rng.i32(30000..30008)),
        };
        let clashes = |other: &Port| {
            let same_node_port = port.node_port.is_some() && other.node_port == port.node_port;
            let same_protocol = other.protocol == port.protocol;
            other.name == port.name || (same_protocol && (other.port == port.port || same_node_port))
        };
        if !ports.iter().any(clashes) {
            ports.push(port);
        }
    }
    Spec { service_type: Some("NodePort".into()), ports: Some(ports), ..Default::default() }
}

/// Calls `check` with many pairs of an old and a new spec.
fn for_random_updates(check: impl Fn(&mut Rng, Spec, Spec)) {
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let (old, new) = (random_spec(&mut rng, 100), random_spec(&mut rng, 25));
        check(&mut rng, old, new);
    }
}

fn node_ports_by_name(spec: &Spec) -> BTreeMap<String, Option<i32>> {
    spec.ports().iter().map(|port| (port.name().to_owned(), port.node_port())).collect()
}

#[test]
fn keeping_is_idempotent() {
    for_random_updates(|_, old, new| assert_eq!(ports_to_keep(&old, &patched(&old, &new)), [], "{old:?} {new:?}"));
}

#[test]
fn no_node_port_is_assigned_twice_for_one_protocol() {
    for_random_updates(|_, old, new| {
        let result = patched(&old, &new);
        let held: Vec<_> = result.ports().iter().filter_map(|p| Some((p.protocol(), p.node_port()?))).collect();
        assert_eq!(held.len(), held.iter().collect::<HashSet<_>>().len(), "{old:?} {new:?}");
    });
}

#[test]
fn explicit_values_are_untouched() {
    for_random_updates(|_, old, new| {
        for (asked, got) in new.ports().iter().zip(patched(&old, &new).ports()) {
            assert!(asked.node_port.is_none() || asked.node_port == got.node_port, "{old:?} {new:?}");
        }
    });
}

#[test]
fn port_order_is_irrelevant() {
    for_random_updates(|rng, mut old, mut new| {
        let before = node_ports_by_name(&patched(&old, &new));
        rng.shuffle(old.ports.as_mut().unwrap());
        rng.shuffle(new.ports.as_mut().unwrap());
        assert_eq!(node_ports_by_name(&patched(&old, &new)), before, "{old:?} {new:?}");
    });
}

/// The matching rule in its plain, quadratic form: rank all possible pairs, and make them from the best down.
fn patched_by_brute_force(old: &Spec, new: &Spec) -> Spec {
    let mut pairs = Vec::new();
    for (index, new_port) in new.ports().iter().enumerate() {
        for old_port in old.ports().iter().filter(|old_port| old_port.protocol == new_port.protocol) {
            let agrees: Vec<_> = attributes(new_port).iter().zip(&attributes(old_port)).map(|(a, b)| a == b).collect();
            let count = agrees.iter().filter(|agrees| **agrees).count();
            if count > 0 {
                pairs.push((Reverse((count, agrees)), new_port.port, old_port.port, index, old_port.node_port));
            }
        }
    }
    pairs.sort();

    let mut result = new.clone();
    let ports = result.ports.as_mut().unwrap();
    for (.., index, node_port) in pairs {
        let is_taken = ports.iter().any(|port| port.protocol == ports[index].protocol && port.node_port == node_port);
        if ports[index].node_port.is_none() && !is_taken {
            ports[index].node_port = node_port;
        }
    }
    result
}

#[test]
fn matching_by_rounds_equals_matching_by_brute_force() {
    for_random_updates(|_, old, new| {
        let expected = node_ports_by_name(&patched_by_brute_force(&old, &new));
        assert_eq!(node_ports_by_name(&patched(&old, &new)), expected, "{old:?} {new:?}");
    });
}

#[test]
fn tie_goes_to_port_before_name() {
    let old = spec(json!({"type": "NodePort", "ports": [
        {"name": "a", "port": 80, "targetPort": 1, "nodePort": 30001},
        {"name": "b", "port": 81, "targetPort": 2, "nodePort": 30002}]}));
    let new = spec(json!({"type": "NodePort", "ports": [{"name": "a", "port": 81, "targetPort": 3}]}));
    assert_eq!(ports_to_keep(&old, &new), [Assignment::Port { index: 0, node_port: 30002 }]);
}

#[test]
fn health_check_port_is_kept_while_it_is_needed() {
    let old = spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 30005}));
    let local = spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"}));
    let cluster = spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Cluster"}));
    assert_eq!(ports_to_keep(&old, &local), [Assignment::HealthCheck { node_port: 30005 }]);
    assert_eq!(ports_to_keep(&old, &cluster), []);
}

#[test]
fn change_that_releases_node_ports_is_not_patched() {
    let old = spec(json!({"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30001}]}));
    for mut new in [
        json!({"type": "ClusterIP"}),
        json!({"type": "ExternalName"}),
        json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false}),
    ] {
        new["ports"] = json!([{"port": 80}]);
        assert_eq!(ports_to_keep(&old, &spec(new)), []);
    }
}

#[test]
fn only_released_ports_are_restored_and_never_so_that_a_create_fails() {
    let released = spec(json!({
        "type": "LoadBalancer",
        "externalTrafficPolicy": "Local",
        "healthCheckNodePort": 30009,
        "ports": [
            {"name": "t", "port": 53, "nodePort": 30001},
            {"name": "u", "port": 53, "protocol": "UDP", "nodePort": 30001},
        ],
    }));
    let with_udp_port = |udp_port: i32| {
        let ports = json!([{"name": "t", "port": 53}, {"name": "u", "port": udp_port, "protocol": "UDP"}]);
        spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": ports}))
    };
    let cluster_ip = spec(json!({"type": "ClusterIP"}));
    let node_port = spec(json!({"type": "NodePort", "ports": [{"port": 53, "nodePort": 30005}]}));
    let restored = |old: Option<&Spec>, new: Spec| -> Vec<i32> {
        ports_to_restore(&released, old, &new).free.iter().map(Assignment::node_port).collect()
    };

    assert_eq!(restored(None, with_udp_port(53)), [30001, 30001, 30009]);
    // Ports 53 and 54 cannot share a NodePort.
    assert_eq!(restored(Some(&cluster_ip), with_udp_port(54)), [30001, 30009]);
    assert_eq!(ports_to_restore(&released, None, &with_udp_port(54)).shared, [30001].into());
    // This Service has NodePorts, so it gets only the health check port back.
    assert_eq!(restored(Some(&node_port), with_udp_port(53)), [30009]);

    for new in [None, Some(&cluster_ip), Some(&node_port)] {
        assert!(releases_ports(&released, new), "{new:?}");
    }
    assert!(!releases_ports(&released, Some(&with_udp_port(53))));
    assert!(!needs_ports(Some(&released), &with_udp_port(53)));
}
