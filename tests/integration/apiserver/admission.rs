//! The validation of DaemonSets, and how the webhooks treat malformed requests and floods.

pub(super) mod client;

use std::io::Write;

use self::client::{Endpoint, labelled_object, review_request};
use crate::harness::*;

#[test]
fn every_daemon_set_case_gets_its_verdict() {
    let env = TestEnv::with_nodes(0);
    let mut cases = cases("daemonsets.jsonl");
    for misspelled in [
        "apps.openyurt.io/upgradestrategy",
        "openyurt.io/upgrade-strategy",
        "apps.openyurt.io/Upgrade_Strategy",
        "upgrade-strategy",
    ] {
        cases.push(json!({
            "name": misspelled, "updateStrategy": "OnDelete", "annotations": {misspelled: "ota"},
            "verdict": "warn", "names": STRATEGY,
        }));
    }

    for case in cases {
        let mut manifest = DaemonSet::manifest(&[], case["annotations"].clone());
        manifest["spec"]["updateStrategy"]["type"] = case["updateStrategy"].clone();
        manifest["spec"]["template"]["metadata"]["annotations"] = case["templateAnnotations"].clone();

        let (verdict, output) = match env.sh("kubectl create --dry-run=server -f -").stdin(manifest).try_run() {
            Ok(output) if output.stderr.contains("Warning") => ("warn", output),
            Ok(output) => ("allow", output),
            Err(output) => ("deny", output),
        };
        assert_eq!(verdict, case["verdict"], "{}: {output:?}", case["name"]);
        if let Some(named) = case["names"].as_str() {
            assert_has(&output.stderr, named);
        }
    }
    assert!(items(&env.get("daemonsets")).is_empty());
}

#[test]
fn daemon_set_that_was_already_invalid_can_be_changed_and_deleted() {
    let env = TestEnv::with_nodes(0);
    env.apply(&DaemonSet::manifest(&[], json!({})));
    // The status subresource passes no webhook.
    let mistake = json!({"metadata": {"annotations": {STRATEGY: "soon"}}});
    env.sh(format!("kubectl patch daemonset till --subresource=status -p '{mistake}'")).ok();
    env.sh("kubectl set image daemonset/till main=lab.local/box:2
        kubectl annotate daemonset till holdfast.dev/paused=true")
        .ok();
    env.sh(format!("kubectl annotate daemonset till {BUDGET}=lots")).fails_with(BUDGET);
    env.sh("kubectl delete daemonset till --cascade=foreground").ok();
}

#[test]
fn malformed_requests_are_rejected_and_the_server_keeps_serving() {
    let env = TestEnv::with_nodes(0);
    let server = Server::all().remove(0);
    let post = format!("{} -H Content-Type:application/json --data-binary @-", server.curl("/mutate/services"));
    let send = |flags: &str, body: String| env.sh(format!("{post} {flags}")).stdin(body).reply();
    send("", "{".into()).is(400, "not an AdmissionReview");
    send("", "[".repeat(100_000)).is(400, "nested");
    send("", " ".repeat((7 << 20) + 1)).is(413, "7168 KiB");
    send("-H Transfer-Encoding:chunked", " ".repeat(8 << 20)).is(413, "7168 KiB");
    send("-H Content-Length:100", "{".into()).is(408, "did not arrive");
    env.sh(server.curl("/mutate/services")).reply().is(405, "does not take GET");

    let padding = "x".repeat(3 << 20);
    let large = json!({"metadata": {"annotations": {"padding": padding}}});
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "request": {"uid": "1", "object": large, "oldObject": large}});
    send("", review.to_string()).is(200, r#""allowed":true"#);
    assert!(server.scrape().value(r#"holdfast_admission_reviews_total{verdict="malformed""#) >= 5.0);
}

const RETURNING: &str = "/mutate/returning-services";
const ALLOWED: &str = r#""allowed":true"#;

fn answer(endpoint: &Endpoint, request: &str) -> String {
    endpoint.send(request).unwrap().read_response().unwrap()
}

#[test]
fn review_with_400_000_labels_is_answered_and_one_with_too_many_ports_is_rejected() {
    let _env = TestEnv::with_nodes(0);
    let endpoint = Endpoint::replica(&Server::all()[1]);
    let object = labelled_object(200_000);
    for path in [RETURNING, "/validate/daemonsets"] {
        assert_has(&answer(&endpoint, &review_request(path, &object)), ALLOWED);
    }

    let service = json!({"spec": {"ports": vec![json!({"port": 1}); 50_001]}}).to_string();
    assert_has(&answer(&endpoint, &review_request("/mutate/services", &service)), "more than 50000 ports");
}

#[test]
fn slow_large_reviews_hold_up_neither_small_ones_nor_the_large_ones_of_other_callers() {
    let env = TestEnv::exclusive();
    let server = &Server::all()[0];
    let endpoint = Endpoint::replica(server);
    let large = review_request(RETURNING, &labelled_object(5000));
    let mut unfinished: Vec<_> = (0..20).map(|_| endpoint.send(&large[..large.len() - 1]).unwrap()).collect();

    assert_has(&answer(&endpoint, &review_request(RETURNING, "{}")), ALLOWED);
    let from_another_address = "--interface 10.77.0.2 -H Content-Type:application/json --data-binary @-";
    let (_, body) = large.split_once("\r\n\r\n").unwrap();
    env.sh(format!("{} {from_another_address}", server.curl(RETURNING))).stdin(body).reply().is(200, ALLOWED);

    // Some had their turn and timed out. The rest never got one, and are told to try again.
    let answers: Vec<_> = unfinished.iter_mut().map(|connection| connection.read_response().unwrap()).collect();
    assert!(answers.iter().any(|answer| answer.starts_with("HTTP/1.1 408")), "{answers:?}");
    assert!(answers.iter().any(|answer| answer.starts_with("HTTP/1.1 429") && answer.contains("retry-after: 1")));
}

#[test]
fn idle_connections_are_closed_when_memory_runs_out_and_new_reviews_are_answered() {
    let _env = TestEnv::exclusive();
    let server = &Server::all()[1];
    let endpoint = Endpoint::replica(server);

    // Each leaves its connection with buffers of this size.
    let padded = review_request(RETURNING, &json!({"padding": "x".repeat(60 << 10)}).to_string());
    let mut idle = Vec::new();
    for _ in 0..300 {
        let mut connection = endpoint.send(&padded).unwrap();
        assert_has(&connection.read_response().unwrap(), ALLOWED);
        idle.push(connection);
    }

    let scrape = server.scrape();
    assert!(scrape.value(r#"holdfast_http_connections_closed_total{reason="memory""#) > 0.0);
    assert!(scrape.value("holdfast_http_memory_bytes") <= f64::from(96 << 20));
    assert_eq!(idle[0].read_head().unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);

    drop(idle);
    wait_for(|| server.scrape().value("holdfast_http_memory_bytes"), |bytes| *bytes < f64::from(1 << 20));
}

#[test]
fn connection_that_was_never_used_outlasts_the_time_for_a_requests_headers() {
    let _env = TestEnv::exclusive();
    let endpoint = Endpoint::replica(&Server::all()[1]);
    let mut unused = endpoint.send("").unwrap();
    assert!(!unused.0.get_ref().conn.is_handshaking());

    assert_has(&endpoint.send("POST /mutate").unwrap().read_head().unwrap(), "HTTP/1.1 408");
    unused.0.get_mut().write_all(review_request(RETURNING, "{}").as_bytes()).unwrap();
    assert_has(&unused.read_response().unwrap(), ALLOWED);
}

#[test]
fn connection_that_pipelines_many_requests_is_closed() {
    let _env = TestEnv::with_nodes(0);
    let endpoint = Endpoint::replica(&Server::all()[1]);
    let request = review_request("/mutate/services", "{}");

    let mut few = endpoint.send(request.repeat(3)).unwrap();
    for _ in 0..3 {
        assert_has(&few.read_response().unwrap(), ALLOWED);
    }
    assert!(endpoint.send(request.repeat(30)).and_then(|mut many| many.read_response()).is_err());
}
