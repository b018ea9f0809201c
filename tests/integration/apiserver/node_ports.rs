//! A Service keeps its NodePorts across an update, a delete and create, and a time as `ClusterIP`.
//!
//! A released port is not reserved, and kube-apiserver may give it to another test's Service. So a test that expects a
//! released port back runs alone.

mod burst;

use self::burst::{Burst, count_kept, warnings};
use crate::harness::simulated::{Effect, Fault, replicas};
use crate::harness::*;

const RECORD: &str = "/api/v1/namespaces/holdfast-system/configmaps/holdfast-node-ports";
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/holdfast";

/// Whether `port` is what an entry of a case's `keeps` list expects, given the Service's earlier ports.
fn is_expected(port: &Value, expected: &Value, old_ports: &[Value]) -> bool {
    match expected.as_u64() {
        Some(30000..) => port == expected,
        Some(index) => *port == old_ports[index as usize],
        None if expected == "none" => port.is_null(),
        None => port.is_u64() && !old_ports.contains(port),
    }
}

#[test]
fn every_node_port_case_holds() {
    let env = TestEnv::with_nodes(0);
    let mut checked = 0;
    for (method, create_verb, update_verb) in [
        ("replace", "create", "replace"),
        ("apply", "apply", "apply"),
        ("server-side", "apply --server-side", "apply --server-side"),
    ] {
        let mut cases = cases("nodeports.jsonl");
        cases.retain(|case| array(&case["via"]).contains(&method.into()));
        let write_all = |verb: &str, side: &str| {
            let services: Vec<_> = cases.iter().map(|case| service(&text(&case["name"]), &case[side])).collect();
            let services = json!({"apiVersion": "v1", "kind": "List", "items": services});
            env.sh(format!("kubectl {verb} -f -")).stdin(services).ok();
            items(&env.get("services"))
        };
        let before = write_all(create_verb, "before");
        let after = write_all(update_verb, "after");

        for case in &cases {
            let ports_in =
                |all: &[Value]| node_ports(all.iter().find(|service| name(service) == case["name"]).unwrap());
            let (old, new) = (ports_in(&before), ports_in(&after));
            for (port, expected) in new.iter().zip(array(&case["keeps"])) {
                assert!(is_expected(port, expected, &old), "{} by {method}: {old:?} became {new:?}", case["name"]);
                checked += 1;
            }
        }
        // Opt out first, or the next round would inherit these ports.
        env.sh("kubectl annotate services --all holdfast.dev/keep-node-ports=false; kubectl delete services --all")
            .ok();
    }
    assert!(checked > 40, "{checked}");
}

#[test]
fn dry_run_shows_the_kept_port_and_opting_out_gives_it_up() {
    let env = TestEnv::with_nodes(0);
    let write = |verb: &str, service: &Value| env.sh(format!("kubectl {verb} -o json -f -")).stdin(service).json();
    let created = write("create", &web_service("a"));
    assert_eq!(node_ports(&write("replace --dry-run=server", &web_service("b"))), node_ports(&created));
    assert_eq!(env.get("service web")["spec"], created["spec"]);

    let mut opted_out = web_service("b");
    opted_out["metadata"]["annotations"] = json!({"holdfast.dev/keep-node-ports": " False"});
    assert_ne!(node_ports(&write("replace", &opted_out)), node_ports(&created));
}

#[test]
fn forced_replacement_and_a_time_as_cluster_ip_keep_every_port() {
    let env = TestEnv::exclusive();
    let database = |first_port_name: &str| {
        let ports = json!([
            {"name": first_port_name, "port": 53},
            {"name": "udp", "port": 53, "protocol": "UDP"},
            {"name": "other", "port": 81},
        ]);
        service("db", &json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": ports}))
    };
    let ports_after = |verb: &str, first_port_name: &str| {
        let written = env.sh(format!("kubectl {verb} -f -")).stdin(database(first_port_name)).exits_with(&[0]);
        assert!(!written.stderr.contains("NodePort"), "{}", written.stderr);
        let stored = read(&env.path("/api/v1", "services/db"));
        (node_ports(&stored), stored["spec"]["healthCheckNodePort"].as_u64().unwrap())
    };

    let original = ports_after("create", "a");
    for port_name in ["b", "c", "d", "e"] {
        assert_eq!(ports_after("replace --force", port_name), original, "as {port_name}");
    }
    for change in [json!({"type": "ClusterIP"}), json!({"externalTrafficPolicy": "Cluster"})] {
        let patched = merge_patch(&env.path("/api/v1", "services/db"), &json!({"spec": change}));
        assert!(patched["spec"]["healthCheckNodePort"].is_null());
        assert_eq!(ports_after("replace", "e"), original, "after {change}");
    }

    env.sh("kubectl delete --raw /api/v1/namespaces/$NS/services").ok();
    assert_eq!(ports_after("create", "f"), original, "after the deletion of the whole collection");
    env.sh("kubectl create -f -").stdin(database("f")).fails_with("AlreadyExists");
}

/// The ConfigMap of released ports, as text. It exists, since this first releases a port.
fn released_ports(env: &TestEnv) -> String {
    env.sh("kubectl create service nodeport witness --tcp 80; kubectl delete service witness").ok();
    let released = || find(RECORD).map_or(String::new(), |record| record["data"].to_string());
    wait_for_text(released, &format!("{}.witness", env.namespace))
}

#[test]
fn taken_port_is_replaced_with_a_warning() {
    let env = TestEnv::exclusive();
    let ports = json!([{"name": "a", "port": 80}, {"name": "b", "port": 81}]);
    let two_ports = service("web", &json!({"type": "NodePort", "ports": ports}));
    let create = || env.sh("kubectl create -o json -f -").stdin(&two_ports);
    let first = node_ports(&create().json());

    env.sh("kubectl delete service web").ok();
    env.sh(format!("kubectl create service nodeport other --tcp 80 --node-port {}", first[0])).ok();
    let created = create().exits_with(&[0]);
    assert_has(&created.stderr, &format!("Warning: Service web had NodePort {}, which is no longer free", first[0]));
    let second = node_ports(&created.stdout.parse().unwrap());
    assert!(second[0] != first[0] && second[1] == first[1], "{first:?} became {second:?}");
}

#[test]
fn neither_a_dry_run_nor_a_forged_review_releases_a_port() {
    let env = TestEnv::with_nodes(0);
    let mut service = web_service("a");
    service["metadata"]["name"] = "rehearsed".into();
    env.apply(&service);
    env.sh("kubectl delete service rehearsed --dry-run=server").ok();
    assert_lacks(&released_ports(&env), "rehearsed");

    service["metadata"]["name"] = "forged".into();
    service["spec"]["ports"][0]["nodePort"] = 30001.into();
    let request = json!({"uid": "1", "namespace": env.namespace, "oldObject": service});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "request": request});
    let webhook = Server::all()[0].curl("/mutate/returning-services");
    let post = format!("{webhook} -H Content-Type:application/json --data-binary @-");
    sh(post).stdin(review).reply().is(200, r#""allowed":true"#);
    assert_lacks(&released_ports(&env), "forged");

    sh(format!("{SYSTEM} create service clusterip real --tcp 80 --as {SERVER_ACCOUNT}"))
        .fails_with("only as a dry run");
}

/// An entry as release ef885dd writes it, for a Service with this NodePort on port 80.
fn old_entry(at: jiff::Timestamp, node_port: &Value) -> String {
    let port = json!({"name": "a", "nodePort": node_port, "port": 80, "protocol": "TCP", "targetPort": 80});
    json!({"at": at, "format": 1, "spec": {"ports": [port], "type": "NodePort"}}).to_string()
}

#[test]
fn entry_of_an_older_replica_is_used_unless_it_has_expired_and_a_damaged_one_gives_a_warning() {
    let env = TestEnv::exclusive();
    released_ports(&env);
    // Kubernetes allocates the lowest ports of the range last.
    let now = jiff::Timestamp::now();
    let expired = now - jiff::SignedDuration::from_mins(11);
    let entries = [old_entry(now, &json!(30051)), old_entry(expired, &json!(30052)), "{".into()];
    let data = (0..).zip(entries).map(|(number, entry)| (format!("{}.web-{number}", env.namespace), entry));
    merge_patch(RECORD, &json!({"data": Value::from_iter(data)}));

    let created = Burst::new(&env).create(&Burst::services(3));
    assert_eq!(node_ports(&created[0].service), [30051]);
    assert_ne!(node_ports(&created[1].service), [30052]);
    assert_eq!(warnings(&created).len(), 1, "{created:?}");
    assert_has(&created[2].warnings[0], "(web-2): its entry in the ConfigMap holdfast-node-ports cannot be read");
}

/// Sends the reviews of a Service with the label `replica=N` to that replica, and those of any other to none.
fn route_reviews_by_label(env: &TestEnv) {
    let original = read(WEBHOOKS)["webhooks"].clone();
    let restore = env.directory.join("webhooks");
    std::fs::write(&restore, json!({"webhooks": original}).to_string()).unwrap();
    let patch = "kubectl patch mutatingwebhookconfiguration holdfast --type merge --patch-file";
    env.afterwards(format!("{patch} {}", restore.display()));

    let is_returning = |webhook: &Value| webhook["clientConfig"]["service"]["path"] == "/mutate/returning-services";
    let (returning, mut webhooks): (Vec<_>, Vec<_>) = array(&original).iter().cloned().partition(is_returning);
    for (number, server) in Server::all().iter().enumerate() {
        for mut webhook in returning.clone() {
            webhook["name"] = format!("{}.{}", server.name, text(&webhook["name"])).into();
            webhook["objectSelector"] = json!({"matchLabels": {"replica": number.to_string()}});
            webhook["clientConfig"]["service"] = Value::Null;
            webhook["clientConfig"]["url"] = format!("https://{}:8443/mutate/returning-services", server.ip).into();
            webhooks.push(webhook);
        }
    }
    merge_patch(WEBHOOKS, &json!({"webhooks": webhooks}));

    let before = returning_reviews(&Server::all()[1]);
    let rehearsal = labelled(Burst::services(1), |_| 1)[0].to_string();
    wait_until(|| {
        call("POST", &env.path("/api/v1", "services?dryRun=All"), &rehearsal).is(201, "");
        returning_reviews(&Server::all()[1]) > before
    });
}

fn returning_reviews(server: &Server) -> f64 {
    let count = server.scrape().find(r#"holdfast_admission_duration_seconds_count{webhook="returning-services""#);
    count.unwrap_or(0.0)
}

fn labelled(mut services: Vec<Value>, replica_of: impl Fn(usize) -> usize) -> Vec<Value> {
    for (number, service) in services.iter_mut().enumerate() {
        service["metadata"]["labels"] = json!({"replica": replica_of(number).to_string()});
    }
    services
}

/// The entries of the test's namespace in the ConfigMap.
fn saved_entries(env: &TestEnv) -> Vec<Value> {
    let data = find(RECORD).map_or(Value::Null, |record| record["data"].clone());
    let own = data.as_object().into_iter().flatten().filter(|(key, _)| key.starts_with(&env.namespace));
    own.map(|(_, entry)| text(entry).parse().unwrap()).collect()
}

#[test]
fn five_hundred_services_deleted_together_across_two_replicas_all_get_their_ports_back() {
    let env = TestEnv::exclusive();
    route_reviews_by_label(&env);
    let burst = Burst::new(&env);
    let services = labelled(Burst::services(500), |number| number % 2);
    let created = burst.create(&services);

    let deleted = burst.delete(&services);
    // Half of them return through the other replica.
    let recreated = burst.create(&labelled(services.clone(), |number| number / 2 % 2));
    assert_eq!(count_kept(&created, &recreated), 500, "{:?}", warnings(&deleted).first());
    assert_eq!(warnings(&deleted).first(), None);
    assert_eq!(warnings(&recreated).first(), None);

    // An older replica reads only this ConfigMap, and only this format.
    let entries = wait_for(|| saved_entries(&env), |entries| entries.len() == 500);
    assert!(entries.iter().all(|entry| entry["format"] == 1 && node_ports(entry)[0].is_u64()));
    // The namespace's deletion would remove them one by one.
    burst.delete(&services);
}

#[test]
fn ports_come_back_through_another_replica_while_the_api_server_is_slow_and_after_an_unreviewed_deletion() {
    let env = TestEnv::exclusive();
    route_reviews_by_label(&env);
    let burst = Burst::new(&env);
    // No replica has the number 2.
    let services = labelled(Burst::services(2), |number| number * 2);
    let created = burst.create(&services);

    let _slow_record = Fault::new(Effect::Delay, "GET POST PATCH", "/holdfast-system/configmaps/holdfast-node-ports");
    let _slow_probe = Fault::new(Effect::Delay, "POST", "/holdfast-system/services");
    assert_eq!(warnings(&burst.delete(&services)).first(), None);
    let recreated = burst.create(&labelled(services, |_| 1));
    assert_eq!((count_kept(&created, &recreated), warnings(&recreated).first()), (2, None));
}

#[test]
fn release_that_cannot_be_saved_gives_a_warning_is_saved_later_and_outlasts_the_servers() {
    let env = TestEnv::exclusive();
    released_ports(&env);
    let burst = Burst::new(&env);
    let services = Burst::services(1);
    let created = burst.create(&services);

    let fault = Fault::new(Effect::Reject, "PATCH", "/configmaps/holdfast-node-ports");
    // The replicas try to save a release as soon as they see it, so the second deletion meets a known failure.
    env.sh("kubectl create service nodeport first --tcp 80; kubectl delete service first").ok();
    fault.wait_for_calls(3);
    let deleted = burst.delete(&services);
    assert_has(&deleted[0].warnings[0], "lost if the servers restart before they are saved: injected fault");
    drop(fault);

    wait_for(|| saved_entries(&env), |entries| entries.len() == 3);
    replicas().take_over().restart("");
    assert_eq!(count_kept(&created, &burst.create(&services)), 1);
}

#[test]
fn namespace_that_has_used_up_its_share_is_warned_and_others_keep_their_ports() {
    let env = TestEnv::exclusive();
    let other = "kubectl -n default";
    let create_other = format!("{other} create service nodeport $NS --tcp 80 -o json");
    let others_ports = node_ports(&env.sh(&create_other).json());
    env.afterwards(format!("{other} delete service {} --ignore-not-found", env.namespace));
    released_ports(&env);

    // As after thousands of deletions. White space is the cheapest way to give an entry that size.
    let flood = format!("{}.flood", env.namespace);
    let entry = old_entry(jiff::Timestamp::now(), &json!(30053)) + &" ".repeat(730 << 10);
    merge_patch(RECORD, &json!({"data": {&flood: entry}}));
    let remove_flood = json!({"data": {flood: null}});
    env.afterwards(format!("{SYSTEM} patch configmap holdfast-node-ports --type merge -p '{remove_flood}'"));
    // Each replica reads the ConfigMap when it sees a release. One that has not would still accept entries.
    env.sh(format!("{other} delete service $NS")).ok();
    wait_until(|| read(RECORD)["data"][format!("default.{}", env.namespace)].is_string());

    let create = || env.sh("kubectl create -f -").stdin(web_service("a")).exits(0);
    create();
    // A replica whose watch has not shown the deletion yet still knows the ports, and gives them back.
    wait_until(|| {
        let before = node_ports(&env.get("service web"));
        assert_has(&env.sh("kubectl delete service web").exits(0), "has used up its share");
        let has_warned = create().contains("if it had any, they were not recorded");
        assert!(has_warned || node_ports(&env.get("service web")) == before);
        has_warned
    });

    for _ in 0..2 {
        assert_eq!(node_ports(&env.sh(&create_other).json()), others_ports);
        assert_lacks(&env.sh(format!("{other} delete service $NS")).exits(0), "Warning");
    }
}
