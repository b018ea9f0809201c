//! `holdfast.dev/v1`, as Kubernetes' clients see it.

use super::admission::client::{Endpoint, api_request, create_unscheduled_pods};
use crate::harness::simulated::{Effect, Fault};
use crate::harness::*;

#[test]
fn discovery_and_openapi_serve_kubectl_and_the_api_server() {
    let env = TestEnv::with_nodes(0);
    assert_has(&env.sh("kubectl api-resources --api-group holdfast.dev").ok(), "PodUpgrade");
    assert_has(&env.sh(format!("kubectl get --raw {API}")).ok(), "pods/suspend");
    for format in ["plaintext", "plaintext-openapiv2"] {
        env.sh(format!("kubectl explain podupgrade.spec --output {format}")).wait_for_output("ask for the upgrade");
    }
    assert_has(&env.sh("kubectl -n holdfast-system get pods").ok(), "RESTARTS");
    // While the servers are down, as in other tests, kube-apiserver is right to log a 503.
    let log = std::fs::read_to_string(lab_dir().join("log/apiserver.log")).unwrap();
    let is_about_us =
        |line: &&str| line.starts_with('E') && line.contains("holdfast.dev") && line.to_lowercase().contains("openapi");
    let is_outage = |line: &&str| {
        ["503", "unavailable", "error trying to reach", "list of group versions"].iter().any(|sign| line.contains(sign))
    };
    assert_eq!(log.lines().filter(is_about_us).find(|line| !is_outage(line)), None);
}

#[test]
fn list_table_paging_and_watch_show_managed_pods_only() {
    let env = TestEnv::with_nodes(2);
    env.sh("kubectl run bystander --image lab.local/box:1 -l app=till-not --overrides \
        '{\"spec\":{\"nodeName\":\"none\"}}'")
        .ok();
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    let watch = env.sh("kubectl get pods.holdfast.dev --watch --output-watch-events").spawn();
    let table = env.sh("kubectl get pods.holdfast.dev --chunk-size 1").ok();
    assert_eq!((table.matches("UpToDate").count(), table.lines().count()), (2, 3), "{table}");
    assert!(items(&env.get("pods.holdfast.dev -l app=other")).is_empty());
    let page = call("GET", &env.path(API, "pods?limit=1"), "").is(200, "continue");
    assert_eq!(items(&page).len(), 1);

    till.set_image("box:2");
    wait_for(
        || watch.log(),
        |log| log.lines().filter(|line| line.starts_with("MODIFIED") && line.contains("Available")).count() >= 2,
    );
    let pod = till.pod(&env.nodes[0]);
    let upgrade = env.get(&format!("pods.holdfast.dev {}", name(&pod)));
    assert_eq!(upgrade["metadata"]["resourceVersion"], pod["metadata"]["resourceVersion"]);
    assert_eq!(
        upgrade["status"]["images"],
        json!([{"container": "main", "from": "lab.local/box:1", "to": "lab.local/box:2"}])
    );
    let initial = "pods?watch=1&sendInitialEvents=true&allowWatchBookmarks=true&resourceVersionMatch=NotOlderThan&\
        timeoutSeconds=1";
    call("GET", &env.path(API, initial), "").is(200, "k8s.io/initial-events-end");

    till.annotate(&format!("{STRATEGY}-"));
    wait_for(|| watch.log(), |log| log.matches("DELETED").count() >= 2);
    wait_for(
        || env.get("pods,daemonsets").to_string(),
        |all| !all.contains("PodNeedUpgrade") && !all.contains("RolledOut"),
    );
}

#[test]
fn failures_are_statuses_and_a_dry_run_records_nothing() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    env.sh(
        "kubectl run bystander --image lab.local/box:1 --overrides '{\"spec\":{\"nodeSelector\":{\"no\":\"node\"}}}'",
    )
    .ok();
    till.set_image("box:2");
    till.wait_for_status(node, "Available");
    let pod = till.pod_name(node);
    let post = |path: &str, body: &str| call("POST", &env.path(API, path), body);
    let upgrade = format!("pods/{pod}/upgrade");
    post("pods/nobody/upgrade", "").is(404, "there is no pod nobody");
    post("pods/bystander/upgrade", "").is(409, "belongs to no DaemonSet");
    post(&upgrade, r#"{"metadata":{"uid":"stale"}}"#).is(409, "uid");
    post(&upgrade, r#"{"spec":{"revision":"stale"}}"#).is(409, "not the newest");
    post(&upgrade, "{").is(400, r#""kind":"Status""#);
    post(&upgrade, r#"{"spec":{"requestd":true}}"#).is(422, "requestd");
    let as_admin = "--cacert $PKI/ca.crt --cert $PKI/admin.crt --key $PKI/admin.key";
    sh(format!("curl {as_admin} -d now https://10.77.0.1:6443{}", env.path(API, &upgrade)))
        .reply()
        .is(415, "Content-Type");
    call("DELETE", &env.path(API, &format!("pods/{pod}")), "").is(405, "can only be read");
    post(&format!("{upgrade}?dryRun=All"), "").is(200, r#""requested":true"#);
    post(&format!("pods/{pod}/suspend?dryRun=All"), "").is(200, "Suspended");
    let shown = call("GET", &env.path(API, &upgrade), "").is(200, r#""requested":false"#);
    assert_eq!(shown["status"]["phase"], "Available");
    assert_eq!(env.events("UpgradeRequested"), "");
}

#[test]
fn each_verb_needs_its_own_permission() {
    let env = TestEnv::with_nodes(1);
    let pod = DaemonSet::start(&env, json!({STRATEGY: "ota"})).pod_name(&env.nodes[0]);
    for role in ["view", "edit", "admin"] {
        env.sh(format!("kubectl create rolebinding {role} --clusterrole {role} --user {role}")).ok();
    }
    env.grant("suspender", &["create"], "pods/suspend");
    let allowed_calls = |user: &str| {
        let post = |path: &str, body: &str| {
            format!(
                "kubectl --as {user} create --raw {API}/namespaces/$NS/pods/{pod}/{path}?dryRun=All -f - <<<'{body}'"
            )
        };
        let calls = [
            format!("kubectl --as {user} get pods.holdfast.dev"),
            post("upgrade", ""),
            post("suspend", ""),
            post("resume", ""),
            post("upgrade", r#"{"spec":{"force":true}}"#),
        ];
        calls.map(|call| env.sh(call).try_run().inspect_err(|denied| assert_has(&denied.stderr, "Forbidden")).is_ok())
    };
    assert_eq!(allowed_calls("nobody"), [false; 5]);
    assert_eq!(allowed_calls("view"), [true, false, false, false, false]);
    assert_eq!(allowed_calls("suspender"), [false, false, true, false, false]);
    assert_eq!(allowed_calls("edit"), [true, true, true, true, false]);
    assert_eq!(allowed_calls("admin"), [true; 5]);
}

#[test]
fn only_the_front_proxy_may_name_a_user() {
    let env = TestEnv::with_nodes(0);
    let curl = Server::all()[0].curl(&format!("{API}/pods"));
    let send = |certificate: &str, group: &str| {
        env.sh(format!("{curl} {certificate} -H X-Remote-User:ann -H X-Remote-Group:{group}")).reply()
    };
    let files = |path: &str| format!("--cert {path}.crt --key {path}.key");
    let issue = |subject: &str, ca: &str| {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout $HERE/made.key";
        let signed = format!("-CA $PKI/{ca}.crt -CAkey $PKI/{ca}.key -addext basicConstraints=CA:FALSE");
        env.sh(format!("openssl req -x509 {key} {signed} -subj /CN={subject} -out $HERE/made.crt")).ok();
        files("$HERE/made")
    };
    send("", "system:masters").is(401, "through kube-apiserver");
    send(&files("$PKI/admin"), "system:masters").is(401, "through kube-apiserver");
    send(&issue("front-proxy-client", "ca"), "system:masters").is(401, "through kube-apiserver");
    send(&issue("another-proxy", "front-proxy-ca"), "system:masters").is(401, "requestheader-allowed-names");
    send(&files("$PKI/front-proxy-client"), "guests").is(403, "cannot list");
    send(&files("$PKI/front-proxy-client"), "system:masters").is(200, "PodUpgradeList");
}

#[test]
fn official_python_client_lists_watches_and_patches() {
    let env = TestEnv::with_nodes(1);
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    till.set_image("box:2");
    till.wait_for_status(&env.nodes[0], "Available");
    let phases = env.sh("$LAB_TOOLS/python/bin/python $ROOT/tests/integration/apiserver/client.py $NS").ok();
    assert!(phases.starts_with("Available") && phases.ends_with("gone"), "{phases}");
    till.wait_for_image(&env.nodes[0], "box:2");
}

#[test]
fn long_list_arrives_whole_or_fails_and_never_ends_early() {
    let env = TestEnv::exclusive();
    // More than kube-apiserver is asked for at once.
    create_unscheduled_pods(&env, 260, 0);
    let names: Vec<_> = (0..260).map(|number| format!("till-{number:03}")).collect();
    let names_in = |list: &Value| items(list).iter().map(name).collect::<Vec<_>>();

    assert_eq!(names_in(&read(&env.path(API, "pods"))), names);
    let first = read(&env.path(API, "pods?limit=255"));
    let rest = read(&env.path(API, &format!("pods?limit=255&continue={}", text(&first["metadata"]["continue"]))));
    assert_eq!([names_in(&first), names_in(&rest)], [&names[..255], &names[255..]]);
    assert_eq!(rest["metadata"], json!({"resourceVersion": first["metadata"]["resourceVersion"]}));
    assert_eq!(env.sh("kubectl get pods.holdfast.dev --chunk-size 0 --no-headers").ok().lines().count(), 260);
    let events = call("GET", &env.path(API, "pods?watch=1&timeoutSeconds=1"), "").is(200, "");
    assert_eq!(text(&events).matches(r#"{"type":"ADDED""#).count(), 260);
    call("GET", &env.path(API, "pods?watch=1&labelSelector=%3D"), "").is(400, "Status");

    // The last pod's DaemonSet is in no cache, and cannot be read when most of the list has been sent.
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "gone", "uid": "1", "controller": true});
    let metadata = json!({"ownerReferences": [owner], "finalizers": ["example.com/keep"]});
    merge_patch(&env.path("/api/v1", "pods/till-259"), &json!({"metadata": metadata}));
    let fault = Fault::new(Effect::Reject, "GET", &env.path("/apis/apps/v1", "daemonsets/gone"));
    assert!(try_read(&env.path(API, "pods")).is_err());
    drop(fault);
    merge_patch(&env.path("/api/v1", "pods/till-259"), &json!({"metadata": {"finalizers": null}}));
}

#[test]
fn user_with_too_many_watches_is_refused_and_others_are_not() {
    let env = TestEnv::exclusive();
    let endpoint = Endpoint::replica(&Server::all()[1]);
    let watch_as = |user| {
        let mut connection = endpoint.send(api_request(user, &env.path(API, "pods?watch=1"))).unwrap();
        (connection.read_head().unwrap(), connection)
    };

    let mut watches = Vec::new();
    let refusal = loop {
        let (head, connection) = watch_as("greedy");
        if !head.starts_with("HTTP/1.1 200") {
            break head;
        }
        watches.push(connection);
        assert!(watches.len() < 600, "no watch was refused");
    };
    assert!(watches.len() >= 300, "{}", watches.len());
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("retry-after"), "{refusal}");
    assert_has(&watch_as("modest").0, "HTTP/1.1 200");

    // No event arrives, so the server can notice these only by reading.
    drop(watches);
    wait_for_text(|| watch_as("greedy").0, "HTTP/1.1 200");
}

#[test]
fn watch_whose_client_stops_reading_is_closed() {
    let env = TestEnv::with_nodes(0);
    create_unscheduled_pods(&env, 10, 100 << 10);
    let server = &Server::all()[1];
    let stalled = || server.scrape().value(r#"holdfast_http_connections_closed_total{reason="stalled""#);

    let request = api_request("ann", &env.path(API, "pods?watch=1"));
    let mut watch = Endpoint::replica(server).send(request).unwrap();
    assert_has(&watch.read_head().unwrap(), "HTTP/1.1 200");
    wait_until(|| stalled() > 0.0);

    let error = std::io::copy(&mut watch.0, &mut std::io::sink()).unwrap_err();
    assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "the watch is still open");
}

#[test]
fn list_at_a_resource_version_is_not_older_than_that_unless_it_has_a_limit() {
    let env = TestEnv::with_nodes(1);
    let version = text(&read(&env.path(API, "pods"))["metadata"]["resourceVersion"]);
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    till.wait_for_status(&env.nodes[0], "UpToDate");

    let count = |query: &str| list(&env.path(API, &format!("pods?resourceVersion={query}"))).len();
    wait_for(|| count(&version), |count| *count == 1);
    assert_eq!([count("1"), count("0")], [1, 1]);
    assert_eq!([count(&format!("{version}&limit=5")), count(&format!("{version}&resourceVersionMatch=Exact"))], [0, 0]);
}
