//! Nodes whose machines are gone.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::harness::*;

const SHORT_TIMERS: &str = "--machine-interval 200ms --machine-confirm 1s --machine-min-age 3s";

/// A Node that is not ready. It is an edge node if its name is `shop`.
fn node(name: &str, provider_id: &str) -> Cleanup {
    let metadata = json!({"name": name, "labels": {EDGE_LABEL: (name == "shop").to_string()}});
    fake_node(json!({"metadata": metadata, "spec": {"providerID": provider_id}}))
}

fn exists(name: &str) -> bool {
    find(&format!("/api/v1/nodes/{name}")).is_some()
}

/// The reason and message of each of the node's Events.
fn events(node: &str) -> String {
    let events = list(&format!("/api/v1/events?fieldSelector=involvedObject.name={node}"));
    events.iter().map(|event| format!("{}: {}\n", text(&event["reason"]), text(&event["message"]))).collect()
}

fn has_shutdown_taint(name: &str) -> bool {
    Node(name.into()).object()["spec"]["taints"].to_string().contains("cloudprovider.kubernetes.io/shutdown")
}

type MachineStates = Arc<Mutex<HashMap<&'static str, &'static str>>>;

/// Starts an inventory that knows machines by `providerID` or by name, and answers 404 for any other. Returns its URL.
fn start_inventory(states: MachineStates) -> String {
    let listener = std::net::TcpListener::bind("10.77.0.1:0").unwrap();
    let url = format!("http://{}/machines", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let Some(query) = head.first().and_then(|line| line.split([' ', '?']).nth(2)) else { continue };
            let state = form_urlencoded::parse(query.as_bytes()).find_map(|(_, key)| states.lock().get(&*key).copied());
            let status = if state.is_some() { 200 } else { 404 };
            let _ = write!(stream, "HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{}", json!({"state": state}));
        }
    });
    url
}

#[test]
fn inventory_decides_and_only_a_definite_gone_deletes() {
    let env = TestEnv::exclusive();
    let as_server = format!("--as {SERVER_ACCOUNT}");
    assert_eq!(sh(format!("kubectl auth can-i delete nodes {as_server}")).exits_with(&[1]).stdout, "no");

    let provider_ids = [
        ("gone", "metal://1"),
        ("by-name", "metal://2"),
        ("stopped", "metal://3"),
        ("unclear", "metal://4"),
        ("foreign", "gce://5"),
        ("shop", ""),
    ];
    let _nodes = provider_ids.map(|(name, provider_id)| node(name, provider_id));
    let states = MachineStates::default();
    states.lock().extend([
        ("metal://1", "gone"),
        ("by-name", "gone"),
        ("metal://3", "stopped"),
        ("gce://5", "gone"),
        ("foreign", "gone"),
        ("shop", "gone"),
    ]);
    let provider = format!("--machine-provider {} --machine-id-prefix metal://", start_inventory(states.clone()));
    env.afterwards("holdfast install --machine-provider= --machine-id-prefix=");
    sh(format!("holdfast install {provider}")).ok();
    let servers = simulated::replicas().take_over();

    servers.restart(&format!("{SHORT_TIMERS} {provider} --machine-dry-run"));
    wait_for_text(|| events("gone"), "MachineGoneDryRun");
    assert!(exists("gone") && !has_shutdown_taint("stopped"));
    sh(format!("kubectl delete node worker-1 --dry-run=server {as_server}"))
        .fails_with("may not delete a Node that is ready");
    sh(format!("kubectl taint node worker-1 a=b:NoExecute --dry-run=server {as_server}"))
        .fails_with("of a spec, Holdfast may change only");

    servers.restart(&format!("{SHORT_TIMERS} {provider}"));
    wait_until(|| !exists("gone") && !exists("by-name") && has_shutdown_taint("stopped"));
    wait_for_text(|| events("gone"), "deleted the Node");
    let both_lookups = "by providerID: the inventory answered 404 Not Found; by name: the inventory answered 404";
    wait_for_text(|| events("unclear"), both_lookups);
    let leader = Server::leader();
    wait_until(|| leader.scrape().value("holdfast_machine_nodes_deleted_total") == 2.0);

    states.lock().insert("metal://3", "running");
    wait_until(|| !has_shutdown_taint("stopped"));

    states.lock().extend([("metal://3", "gone"), ("metal://4", "gone")]);
    wait_for_text(|| events("unclear"), "4 machines seem gone at once");
    assert_eq!(leader.scrape().value("holdfast_machine_removal_halted"), 1.0);
    assert!(["stopped", "unclear", "foreign", "shop"].into_iter().all(exists));
    leader.scrape().assert_has_released_metrics("server", |name| name.starts_with("holdfast_machine_"));
}

/// Where Moto, which stands in for EC2, listens.
const EC2_ENDPOINT: &str = "http://127.0.0.1:25000";

fn ec2(action: &str) -> Shell {
    let signed = "--aws-sigv4 aws:amz:us-east-1:ec2 -u a:b";
    sh(format!("curl -sSf {signed} {EC2_ENDPOINT} -d 'Version=2016-11-15&Action={action}'"))
}

struct Instance {
    id: String,
    private_name: String,
}

fn run_instance() -> Instance {
    let reply = ec2("RunInstances&ImageId=ami-12345678&MinCount=1&MaxCount=1").ok();
    let element = |tag: &str| reply.split(&format!("<{tag}>")).nth(1).unwrap().split('<').next().unwrap().to_owned();
    Instance { id: element("instanceId"), private_name: element("privateDnsName") }
}

#[test]
fn ec2_decides_by_instance_id_or_private_name_and_a_wrong_account_stops_it() {
    let moto = "MOTO_EC2_LOAD_DEFAULT_AMIS=false exec $LAB_TOOLS/python/bin/moto_server -H 127.0.0.1 -p 25000";
    let _moto = sh(moto).spawn();
    ec2("DescribeInstances").wait_until_ok();
    let [terminated, stopped, running, without_id] = [(); 4].map(|()| run_instance());
    ec2(&format!("TerminateInstances&InstanceId.1={}&InstanceId.2={}", terminated.id, without_id.id)).ok();
    ec2(&format!("StopInstances&InstanceId.1={}", stopped.id)).ok();

    let env = TestEnv::exclusive();
    let provider_id = |instance: &str| format!("aws:///us-east-1a/{instance}");
    let _nodes = [
        node("terminated", &provider_id(&terminated.id)),
        node("halted", &provider_id(&stopped.id)),
        node(&running.private_name, ""),
        node(&without_id.private_name, ""),
        node("custom", ""),
    ];
    env.afterwards("holdfast install --machine-provider=");
    sh("holdfast install --machine-provider aws").ok();
    let credentials = env.directory.join("credentials");
    std::fs::write(&credentials, "[default]\naws_access_key_id=a\naws_secret_access_key=b\n").unwrap();
    let aws = format!(
        "AWS_EC2_METADATA_DISABLED=true AWS_REGION=us-east-1 AWS_ENDPOINT_URL={EC2_ENDPOINT} \
            AWS_SHARED_CREDENTIALS_FILE={}",
        credentials.display()
    );
    let servers = simulated::replicas().take_over();
    servers.restart_with_env(&aws, &format!("{SHORT_TIMERS} --machine-provider aws"));

    wait_until(|| !exists("terminated") && !exists(&without_id.private_name) && has_shutdown_taint("halted"));
    wait_for_text(|| events("custom"), "a miss proves nothing");
    assert!(exists(&running.private_name) && exists("halted"));

    // EC2 also knows nothing of a ready Node's machine, as if the credentials were for another account.
    let unknown = provider_id("i-0123456789abcdef0");
    let witness = fake_node(json!({"metadata": {"name": "witness"}, "spec": {"providerID": unknown}}));
    let send_heartbeat = || {
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": jiff::Timestamp::now()});
        merge_patch("/api/v1/nodes/witness/status", &json!({"status": {"conditions": [ready]}}));
    };
    send_heartbeat();
    let _young = node("young", &unknown);
    let created = text(&Node("young".into()).object()["metadata"]["creationTimestamp"]);
    let young_events = || {
        send_heartbeat();
        events("young")
    };
    wait_for_text(young_events, "also reports the machines of ready Nodes as gone");
    let age = jiff::Timestamp::now().duration_since(created.parse().unwrap());
    assert!(age.as_secs() >= 4, "it must reach the minimum age, and then be confirmed");

    drop(witness);
    wait_until(|| !exists("young"));
}

#[test]
fn provider_is_asked_through_the_https_proxy() {
    let _env = TestEnv::exclusive();
    let _node = node("behind-proxy", "metal://9");
    let inventory = https::serve_json(|_| json!({"state": "gone"}));
    let (proxy, requests) = sockets::proxy();

    let servers = simulated::replicas().take_over();
    servers.restart_with_env(
        &format!("HTTPS_PROXY=http://{proxy} NO_PROXY=127.0.0.1 SSL_CERT_FILE=$PKI/ca.crt"),
        &format!("{SHORT_TIMERS} --machine-provider {inventory} --machine-id-prefix metal:// --machine-dry-run"),
    );
    wait_for_text(|| events("behind-proxy"), "MachineGoneDryRun");
    assert_has(&requests.lock(), &format!("CONNECT {} ", inventory.trim_start_matches("https://")));
}
