//! Nodes whose machines are gone.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::harness::*;

const BRISK: &str = "HOLDFAST_MACHINE_INTERVAL=300ms HOLDFAST_MACHINE_CONFIRM=2s HOLDFAST_MACHINE_MIN_AGE=5s";

fn node(name: &str, provider_id: &str) -> Undo {
    fake_node(
        json!({"metadata": {"name": name, "labels": {"openyurt.io/is-edge-worker": name.contains("shop").to_string()}}, "spec": {"providerID": provider_id}}),
    )
}

fn exists(name: &str) -> bool {
    call("GET", &format!("/api/v1/nodes/{name}"), "").code != 404
}

fn events(node: &str) -> String {
    sh(format!("kubectl get events --field-selector involvedObject.name={node} -o custom-columns=R:.reason,M:.message"))
        .ok()
}

fn is_tainted(name: &str) -> bool {
    sh(format!("kubectl get node {name} -o jsonpath={{.spec.taints}}"))
        .ok()
        .contains("cloudprovider.kubernetes.io/shutdown")
}

/// States by `providerID` or name, on the lab's cloud host. Anything else gets a bare 404.
fn inventory() -> (String, Arc<Mutex<HashMap<&'static str, &'static str>>>) {
    let (listener, states) =
        (std::net::TcpListener::bind("10.77.0.1:0").unwrap(), Arc::new(Mutex::new(HashMap::new())));
    let (url, known) = (format!("http://{}/machines", listener.local_addr().unwrap()), states.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let Some(query) = head.first().and_then(|line| line.split([' ', '?']).nth(2)) else { continue };
            let state = form_urlencoded::parse(query.as_bytes()).find_map(|(_, key)| known.lock().get(&*key).copied());
            let status = if state.is_some() { 200 } else { 404 };
            let _ = write!(stream, "HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{}", json!({"state": state}));
        }
    });
    (url, states)
}

#[test]
fn inventory_decides_and_only_a_definite_gone_deletes() {
    let scene = Scene::alone();
    let (_reinstall, (url, states)) = (scene.reinstall_afterwards(), inventory());
    let account = "--as system:serviceaccount:holdfast-system:holdfast-server";
    assert_eq!(sh(format!("kubectl auth can-i delete nodes {account}")).run().out, "no");
    let ids = [
        ("gone", "metal://1"),
        ("by-name", "metal://2"),
        ("stopped", "metal://3"),
        ("unclear", "metal://4"),
        ("foreign", "gce://5"),
        ("shop", ""),
    ];
    let _nodes = ids.map(|(name, id)| node(name, id));
    states.lock().extend([
        ("metal://1", "gone"),
        ("by-name", "gone"),
        ("metal://3", "stopped"),
        ("gce://5", "gone"),
        ("foreign", "gone"),
        ("shop", "gone"),
    ]);
    let deployment = "kubectl -n holdfast-system set env deployment/holdfast-server";
    sh(format!(
        "{deployment} {BRISK}; holdfast install --machine-provider {url} --machine-id-prefix metal:// --machine-dry-run"
    ))
    .ok();
    until_has(|| events("gone"), "MachineGoneDryRun");
    assert!(exists("gone") && !is_tainted("stopped"));
    sh(format!("kubectl delete node worker-1 --dry-run=server {account}"))
        .fails_with("may not delete a Node that is ready");
    sh(format!("kubectl taint node worker-1 a=b:NoExecute --dry-run=server {account}"))
        .fails_with("of a spec, Holdfast may change only");

    sh("holdfast install --machine-dry-run=false").ok();
    until(|| exists("gone") || exists("by-name") || !is_tainted("stopped"), |pending| !pending);
    until_has(|| events("gone"), "deleted the Node");
    assert_has(
        &events("unclear"),
        "by providerID: the inventory answered 404 Not Found; by name: the inventory answered 404",
    );
    let leader = Server::leader();
    assert_eq!(metric(&leader.metrics(), "holdfast_machine_nodes_deleted_total"), 2.0);
    states.lock().insert("metal://3", "running");
    until(|| is_tainted("stopped"), |tainted| !tainted);

    states.lock().extend([("metal://3", "gone"), ("metal://4", "gone")]);
    until_has(|| events("unclear"), "4 machines seem gone at once");
    assert_eq!(metric(&leader.metrics(), "holdfast_machine_removal_halted"), 1.0);
    assert!(["stopped", "unclear", "foreign", "shop"].into_iter().all(exists));
}

#[test]
fn ec2_decides_by_instance_id_or_private_name_and_a_wrong_account_stops_it() {
    let scene = Scene::alone();
    let _reinstall = scene.reinstall_afterwards();
    let endpoint = "http://127.0.0.1:25000";
    let _moto =
        sh("MOTO_EC2_LOAD_DEFAULT_AMIS=false exec $LAB_TOOLS/python/bin/moto_server -H 127.0.0.1 -p 25000").spawn();
    let ec2 = |call: &str| {
        sh(format!(
            "curl -sSf --aws-sigv4 aws:amz:us-east-1:ec2 -u a:b {endpoint} -d 'Version=2016-11-15&Action={call}'"
        ))
    };
    sh("kubectl -n holdfast-system scale deployment holdfast-server --replicas 0").ok();
    until(|| ec2("DescribeInstances").run().code, |code| *code == 0);
    let [terminated, stopped, running, nameless] = [(); 4].map(|()| {
        let reply = ec2("RunInstances&ImageId=ami-12345678&MinCount=1&MaxCount=1").ok();
        ["instanceId", "privateDnsName"]
            .map(|tag| reply.split(&format!("<{tag}>")).nth(1).unwrap().split('<').next().unwrap().to_owned())
    });
    ec2(&format!("TerminateInstances&InstanceId.1={}&InstanceId.2={}", terminated[0], nameless[0])).ok();
    ec2(&format!("StopInstances&InstanceId.1={}", stopped[0])).ok();
    let id = |instance: &str| format!("aws:///us-east-1a/{instance}");
    let unknown = id("i-0123456789abcdef0");
    let _nodes = [
        node("terminated", &id(&terminated[0])),
        node("halted", &id(&stopped[0])),
        node(&running[1], ""),
        node(&nameless[1], ""),
        node("custom", ""),
    ];

    // Outside the cluster, since the stand-in for EC2 listens on loopback only.
    scene.sh("printf '[default]\\naws_access_key_id=a\\naws_secret_access_key=b\\n' >$HERE/credentials").ok();
    let aws = format!(
        "AWS_EC2_METADATA_DISABLED=true AWS_REGION=us-east-1 AWS_ENDPOINT_URL={endpoint} AWS_SHARED_CREDENTIALS_FILE=$HERE/credentials"
    );
    let flags = "--bind 127.0.0.1 --port 0 --tunnel-port 0 --metrics-port 0 --drain 0 --machine-provider aws";
    let mut server = scene
        .sh(format!("exec env -i PATH=$PATH KUBECONFIG=$KUBECONFIG {aws} {BRISK} holdfast server {flags}"))
        .spawn();
    until(
        || (exists("terminated") || exists(&nameless[1]) || !is_tainted("halted"), server.log()),
        |(pending, _)| !pending,
    );
    assert_has(&events("custom"), "a miss proves nothing");
    assert!(exists(&running[1]) && exists("halted"));

    let young = node("young", &unknown);
    let created = text(&scene.get("node young")["metadata"]["creationTimestamp"]).parse::<jiff::Timestamp>().unwrap();
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let witness = fake_node(json!({"metadata": {"name": "witness"}, "spec": {"providerID": unknown}, "status": ready}));
    until_has(|| events("young"), "also denies machines whose Nodes are ready");
    assert!(jiff::Timestamp::now().duration_since(created).as_secs() >= 7, "its age, and then the confirmation");
    drop(witness);
    until(|| exists("young"), |exists| !exists);
    drop(young);
    server.signal("TERM");
    assert_eq!(server.wait(), 0);
}
