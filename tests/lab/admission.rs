//! The webhooks, through kube-apiserver.

use crate::harness::*;

fn cases(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn service(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

pub fn web(port_name: &str) -> Value {
    service("web", &json!({"type": "NodePort", "ports": [{"name": port_name, "port": 80}]}))
}

pub fn node_ports(service: &Value) -> Vec<Value> {
    service["spec"]["ports"].as_array().unwrap().iter().map(|port| port["nodePort"].clone()).collect()
}

#[test]
fn every_node_port_case_holds() {
    let scene = Scene::with_nodes(0);
    let mut checked = 0;
    for (via, create, update) in [
        ("replace", "create", "replace"),
        ("apply", "apply", "apply"),
        ("server-side", "apply --server-side", "apply --server-side"),
    ] {
        let mut cases = cases(include_str!("../cases/nodeports.jsonl"));
        cases.retain(|case| case["via"].as_array().unwrap().contains(&via.into()));
        let write = |verb: &str, side: &str| {
            let services: Vec<_> = cases.iter().map(|case| service(&text(&case["name"]), &case[side])).collect();
            scene
                .sh(format!("kubectl {verb} -f -"))
                .stdin(json!({"apiVersion": "v1", "kind": "List", "items": services}))
                .ok();
            items(&scene.get("services"))
        };
        let (before, after) = (write(create, "before"), write(update, "after"));
        for case in &cases {
            let [old, new] = [&before, &after]
                .map(|all| node_ports(all.iter().find(|service| name(service) == case["name"]).unwrap()));
            for (got, expected) in new.iter().zip(case["keeps"].as_array().unwrap()) {
                let holds = match expected.as_u64() {
                    Some(30000..) => got == expected,
                    Some(index) => *got == old[index as usize],
                    None if expected == "none" => got.is_null(),
                    None => got.is_u64() && !old.contains(got),
                };
                assert!(holds, "{} by {via}: {old:?} became {new:?}", case["name"]);
                checked += 1;
            }
        }
        // Opting out first, or the next round would inherit these ports.
        scene
            .sh("kubectl annotate services --all holdfast.dev/keep-node-ports=false; kubectl delete services --all")
            .ok();
    }
    assert!(checked > 40, "{checked}");
}

#[test]
fn dry_run_shows_the_kept_port_and_opting_out_gives_it_up() {
    let scene = Scene::with_nodes(0);
    let write = |how: &str, service: &Value| scene.sh(format!("kubectl {how} -o json -f -")).stdin(service).json();
    let created = write("create", &web("a"));
    assert_eq!(node_ports(&write("replace --dry-run=server", &web("b"))), node_ports(&created));
    assert_eq!(scene.get("service web")["spec"], created["spec"]);
    let mut opted_out = web("b");
    opted_out["metadata"]["annotations"] = json!({"holdfast.dev/keep-node-ports": " False"});
    assert_ne!(node_ports(&write("replace", &opted_out)), node_ports(&created));
}

#[test]
fn every_daemon_set_case_gets_its_verdict() {
    let scene = Scene::with_nodes(0);
    let mut cases = cases(include_str!("../cases/daemonsets.jsonl"));
    for key in [
        "apps.openyurt.io/upgradestrategy",
        "openyurt.io/upgrade-strategy",
        "apps.openyurt.io/Upgrade_Strategy",
        "upgrade-strategy",
    ] {
        cases.push(json!({"name": key, "updateStrategy": "OnDelete", "annotations": {key: "ota"}, "verdict": "warn", "names": STRATEGY}));
    }
    for case in cases {
        let mut set = Set::manifest(&[], case["annotations"].clone());
        set["spec"]["updateStrategy"]["type"] = case["updateStrategy"].clone();
        set["spec"]["template"]["metadata"]["annotations"] = case["templateAnnotations"].clone();
        let output = scene.sh("kubectl create --dry-run=server -f -").stdin(set).run();
        let verdict = if output.code != 0 {
            "deny"
        } else if output.err.contains("Warning") {
            "warn"
        } else {
            "allow"
        };
        assert_eq!(verdict, case["verdict"], "{}: {output:?}", case["name"]);
        assert_has(&output.err, &text(&case["names"]));
    }
    assert!(items(&scene.get("daemonsets")).is_empty());
}

#[test]
fn daemon_set_that_was_already_invalid_can_be_changed_and_deleted() {
    let scene = Scene::with_nodes(0);
    scene.apply(&Set::manifest(&[], json!({})));
    // The status subresource passes no webhook.
    let mistake = json!({"metadata": {"annotations": {STRATEGY: "soon"}}});
    scene.sh(format!("kubectl patch daemonset till --subresource=status -p '{mistake}'")).ok();
    scene.sh("kubectl set image daemonset/till main=lab.local/box:2; kubectl annotate daemonset till holdfast.dev/paused=true").ok();
    scene.sh(format!("kubectl annotate daemonset till {BUDGET}=lots")).fails_with(BUDGET);
    scene.sh("kubectl delete daemonset till --cascade=foreground").ok();
}

#[test]
fn bad_requests_are_refused_and_the_server_carries_on() {
    let scene = Scene::with_nodes(0);
    let server = Server::all().remove(0);
    let post = format!("{} -H Content-Type:application/json --data-binary @-", server.curl("/mutate/services"));
    let send = |flags: &str, body: String| scene.sh(format!("{post} {flags}")).stdin(body).reply();
    send("", "{".into()).is(400, "not an AdmissionReview");
    send("", "[".repeat(100_000)).is(400, "nested");
    send("", " ".repeat((7 << 20) + 1)).is(413, "7168 KiB");
    send("-H Transfer-Encoding:chunked", " ".repeat(8 << 20)).is(413, "7168 KiB");
    send("-H Content-Length:100", "{".into()).is(408, "did not arrive");
    scene.sh(server.curl("/mutate/services")).reply().is(405, "does not take GET");

    let padding = "x".repeat(3 << 20);
    let large = json!({"metadata": {"annotations": {"padding": padding}}});
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "request": {"uid": "1", "object": large, "oldObject": large}});
    send("", review.to_string()).is(200, r#""allowed":true"#);
    assert!(metric(&server.metrics(), r#"holdfast_admission_reviews_total{verdict="malformed""#) >= 5.0);
}
