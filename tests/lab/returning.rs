//! NodePorts across a delete and a create, and across a spell as `ClusterIP`.

use crate::admission::{node_ports, service, web};
use crate::harness::*;

#[test]
fn forced_replacement_and_a_spell_as_cluster_ip_keep_every_port() {
    let scene = Scene::with_nodes(0);
    let write = |how: &str, service: &Value| {
        scene.sh(format!("kubectl {how} -f - >/dev/null; kubectl get service db -o json")).stdin(service).json()
    };
    let numbers = |service: Value| (node_ports(&service), service["spec"]["healthCheckNodePort"].as_u64().unwrap());
    let db = |name: &str| {
        let ports = json!([{"name": name, "port": 53}, {"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "other", "port": 81}]);
        service("db", &json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": ports}))
    };
    let first = numbers(write("create", &db("a")));
    for name in ["b", "c", "d", "e"] {
        assert_eq!(numbers(write("replace --force", &db(name))), first, "as {name}");
    }
    for away in [json!({"type": "ClusterIP"}), json!({"externalTrafficPolicy": "Cluster"})] {
        let patched = scene.sh(format!("kubectl patch service db -o json -p '{}'", json!({"spec": away}))).json();
        assert!(patched["spec"]["healthCheckNodePort"].is_null());
        assert_eq!(numbers(write("replace", &db("e"))), first, "after {away}");
    }
    scene.sh("kubectl delete --raw /api/v1/namespaces/$NS/services").ok();
    assert_eq!(numbers(write("create", &db("f"))), first, "after the whole collection's deletion");
    scene.sh("kubectl create -f -").stdin(db("f")).fails_with("AlreadyExists");
}

#[test]
fn taken_port_gives_a_warning_and_a_new_one_and_old_or_forged_memories_give_nothing() {
    let scene = Scene::with_nodes(0);
    let two =
        service("web", &json!({"type": "NodePort", "ports": [{"name": "a", "port": 80}, {"name": "b", "port": 81}]}));
    let create = || scene.sh("kubectl create -o json -f -").stdin(&two);
    let first = node_ports(&create().json());
    let remembered = || sh("kubectl -n holdfast-system get configmap holdfast-node-ports -o yaml").run().out;
    scene.sh("kubectl delete service web --dry-run=server").ok();
    assert!(!remembered().contains(&scene.namespace));

    scene
        .sh(format!(
            "kubectl delete service web; kubectl create service nodeport thief --tcp 80 --node-port {}",
            first[0]
        ))
        .ok();
    let created = create().run();
    assert_has(&created.err, &format!("Warning: Service web had NodePort {}, which is no longer free", first[0]));
    let second = node_ports(&created.out.parse().unwrap());
    assert!(second[0] != first[0] && second[1] == first[1], "{first:?} became {second:?}");

    let age = r#"s/\\"at\\":\\"2[0-9]*/\\"at\\":\\"2001/"#;
    let edit = format!(
        "kubectl -n holdfast-system get configmap holdfast-node-ports -o json | sed \"/$NS/\"'{age}' | kubectl replace -f -"
    );
    scene.sh("kubectl delete service web").ok();
    until(|| scene.sh(&edit).run(), |edited| edited.code == 0);
    assert_ne!(node_ports(&create().json()), second);

    let mut forged = web("a");
    (forged["metadata"]["name"], forged["spec"]["ports"][0]["nodePort"]) = ("forged".into(), 30001.into());
    let review = json!({"apiVersion": "admission.k8s.io/v1", "request": {"uid": "1", "namespace": scene.namespace, "oldObject": forged}});
    let post =
        Server::all()[0].curl("/mutate/returning-services") + " -H Content-Type:application/json --data-binary @-";
    sh(post).stdin(review).reply().is(200, r#""allowed":true"#);
    assert!(!remembered().contains("forged"));
    sh("kubectl -n holdfast-system create service clusterip real --tcp 80 --as system:serviceaccount:holdfast-system:holdfast-server")
        .fails_with("only as a dry run");
}
