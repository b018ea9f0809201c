use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;

fn spec(value: Value) -> Spec {
    serde_json::from_value(value).unwrap()
}

fn applied(old: &Spec, new: &Spec) -> Spec {
    let mut result = new.clone();
    for kept in keep(old, new) {
        match kept {
            Kept::Port { index, node_port } => result.ports.as_mut().unwrap()[index].node_port = Some(node_port),
            Kept::HealthCheck { node_port } => result.health_check_node_port = Some(node_port),
        }
    }
    result
}

/// A valid Service, drawn from so few values that ports often agree.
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
            other.name == port.name || other.protocol == port.protocol && (other.port == port.port || same_node_port)
        };
        if !ports.iter().any(clashes) {
            ports.push(port);
        }
    }
    Spec { kind: Some("NodePort".into()), ports: Some(ports), ..Default::default() }
}

fn for_random_updates(check: impl Fn(&mut Rng, Spec, Spec)) {
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let (old, new) = (random_spec(&mut rng, 100), random_spec(&mut rng, 25));
        check(&mut rng, old, new);
    }
}

fn by_name(spec: &Spec) -> BTreeMap<String, Option<i32>> {
    spec.ports().iter().map(|port| (port.name().to_owned(), port.node_port())).collect()
}

#[test]
fn keeping_is_idempotent() {
    for_random_updates(|_, old, new| assert_eq!(keep(&old, &applied(&old, &new)), [], "{old:?} {new:?}"));
}

#[test]
fn no_node_port_is_handed_out_twice_for_one_protocol() {
    for_random_updates(|_, old, new| {
        let result = applied(&old, &new);
        let held: Vec<_> = result.ports().iter().filter_map(|p| Some((p.protocol(), p.node_port()?))).collect();
        assert_eq!(held.len(), held.iter().collect::<HashSet<_>>().len(), "{old:?} {new:?}");
    });
}

#[test]
fn explicit_values_are_untouched() {
    for_random_updates(|_, old, new| {
        for (asked, got) in new.ports().iter().zip(applied(&old, &new).ports()) {
            assert!(asked.node_port.is_none() || asked.node_port == got.node_port, "{old:?} {new:?}");
        }
    });
}

#[test]
fn port_order_is_irrelevant() {
    for_random_updates(|rng, mut old, mut new| {
        let before = by_name(&applied(&old, &new));
        rng.shuffle(old.ports.as_mut().unwrap());
        rng.shuffle(new.ports.as_mut().unwrap());
        assert_eq!(by_name(&applied(&old, &new)), before, "{old:?} {new:?}");
    });
}

#[test]
fn matching_equals_the_rule_applied_pair_by_pair() {
    for_random_updates(|_, old, new| {
        let mut pairs = Vec::new();
        for (index, heir) in new.ports().iter().enumerate() {
            for donor in old.ports().iter().filter(|donor| donor.protocol == heir.protocol) {
                let agrees: Vec<bool> = heir.traits().iter().zip(&donor.traits()).map(|(a, b)| a == b).collect();
                let count = agrees.iter().filter(|agrees| **agrees).count();
                if count > 0 {
                    pairs.push((Reverse((count, agrees)), heir.port, donor.port, index, donor.node_port));
                }
            }
        }
        pairs.sort();
        let mut expected = new.clone();
        let ports = expected.ports.as_mut().unwrap();
        for (.., index, node_port) in pairs {
            let taken = ports.iter().any(|p| p.protocol == ports[index].protocol && p.node_port == node_port);
            if ports[index].node_port.is_none() && !taken {
                ports[index].node_port = node_port;
            }
        }
        assert_eq!(by_name(&applied(&old, &new)), by_name(&expected), "{old:?} {new:?}");
    });
}

#[test]
fn tie_goes_to_port_before_name() {
    let old = spec(json!({"type": "NodePort", "ports": [
        {"name": "a", "port": 80, "targetPort": 1, "nodePort": 30001},
        {"name": "b", "port": 81, "targetPort": 2, "nodePort": 30002}]}));
    let new = spec(json!({"type": "NodePort", "ports": [{"name": "a", "port": 81, "targetPort": 3}]}));
    assert_eq!(keep(&old, &new), [Kept::Port { index: 0, node_port: 30002 }]);
}

#[test]
fn health_check_port_is_kept_while_it_is_needed() {
    let old = spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 30005}));
    let local = spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"}));
    let cluster = spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Cluster"}));
    assert_eq!(keep(&old, &local), [Kept::HealthCheck { node_port: 30005 }]);
    assert_eq!(keep(&old, &cluster), []);
}

#[test]
fn change_that_gives_node_ports_up_is_left_alone() {
    let old = spec(json!({"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30001}]}));
    for mut new in [
        json!({"type": "ClusterIP"}),
        json!({"type": "ExternalName"}),
        json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false}),
    ] {
        new["ports"] = json!([{"port": 80}]);
        assert_eq!(keep(&old, &spec(new)), []);
    }
}

#[test]
fn only_what_was_given_up_is_given_back_and_never_so_that_a_create_fails() {
    let spec = |json: &str| serde_json::from_str::<super::Spec>(json).unwrap();
    let local = r#""type":"LoadBalancer","externalTrafficPolicy":"Local""#;
    let was = spec(&format!(
        r#"{{{local},"healthCheckNodePort":30009,"ports":[{{"name":"t","port":53,"nodePort":30001}},{{"name":"u","port":53,"protocol":"UDP","nodePort":30001}}]}}"#
    ));
    let returning = |udp| {
        spec(&format!(r#"{{{local},"ports":[{{"name":"t","port":53}},{{"name":"u","port":{udp},"protocol":"UDP"}}]}}"#))
    };
    let back = |old, new| super::give_back(&was, old, &new).iter().map(super::Kept::node_port).collect::<Vec<_>>();
    let (inside, plain) =
        (spec(r#"{"type":"ClusterIP"}"#), spec(r#"{"type":"NodePort","ports":[{"port":53,"nodePort":30005}]}"#));
    assert_eq!(back(None, returning(53)), [30001, 30001, 30009]);
    assert_eq!(back(Some(&inside), returning(54)), [30001, 30009]);
    assert_eq!(back(Some(&plain), returning(53)), [30009]);
    assert!([None, Some(&inside), Some(&plain)].into_iter().all(|new| super::gives_up(&was, new)));
    assert!(!super::gives_up(&was, Some(&returning(53))) && !super::takes_up(Some(&was), &returning(53)));
}
