//! What the kubelet proxies of a site tell each other, and the endpoints that come of it.

use crate::harness::kubelet_proxy::{KubeletProxy, POD_API};
use crate::harness::*;

const REPORT_PORT: u16 = 10274;

/// The first two nodes form a site. Each node has a pod of the Service `db`, at 10.9.N.2 for the Nth node.
struct Site {
    proxy: KubeletProxy,
    pods: Vec<Value>,
    token: String,
    slices: String,
}

impl Site {
    fn start(env: &TestEnv) -> Self {
        let members = format!("{} {}", env.nodes[0], env.nodes[1]);
        env.afterwards(format!("kubectl label nodes {members} holdfast.dev/site-"));
        env.sh(format!(
            "kubectl label nodes {members} holdfast.dev/site=$NS
            kubectl create rolebinding system --clusterrole view --serviceaccount $NS:system"
        ))
        .ok();
        // Without a selector, the slice below is the only one.
        create(
            &env.path("/api/v1", "services"),
            &json!({"metadata": {"name": "db"}, "spec": {"ports": [{"port": 80}]}}),
        );

        let (mut pods, mut endpoints) = (Vec::new(), Vec::new());
        for (index, node) in env.nodes.iter().enumerate() {
            let spec = json!({"nodeName": node.0, "containers": [{"name": "main", "image": "lab.local/box:1"}]});
            let pod = create(&env.path("/api/v1", "pods"), &json!({"metadata": {"generateName": "db-"}, "spec": spec}));
            endpoints.push(json!({
                "addresses": [format!("10.9.{index}.2")],
                "conditions": {"ready": true},
                "nodeName": node.0,
                "targetRef": {"kind": "Pod", "name": name(&pod), "uid": pod["metadata"]["uid"]},
            }));
            pods.push(pod);
        }
        let slices = env.path("/apis/discovery.k8s.io/v1", "endpointslices");
        let metadata = json!({"name": "db", "labels": {"kubernetes.io/service-name": "db"}});
        create(&slices, &json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints}));

        let proxy = KubeletProxy::start(env, &env.nodes[0]);
        let token = proxy.issue_token(&proxy.add_pod(env, "system", json!({})), json!({}));
        wait_for(|| proxy.get(&token, &slices), |reply| reply.code == 200);
        wait_for(|| proxy.status()["neighbours"].take(), |neighbours| array(neighbours).len() == 1);
        Self { proxy, pods, token, slices }
    }

    #[track_caller]
    fn wait_for_endpoints(&self, expected: &[&str]) {
        let ready_addresses = || {
            let slice = items(&self.proxy.get(&self.token, &self.slices).is(200, "db")).remove(0);
            let ready = array(&slice["endpoints"]).iter().filter(|endpoint| endpoint["conditions"]["ready"] == true);
            ready.map(|endpoint| text(&endpoint["addresses"][0])).collect::<Vec<_>>()
        };
        wait_for(ready_addresses, |addresses| addresses == expected);
    }

    fn wait_for_contact(&self, contact: &str) {
        wait_for(|| self.proxy.status()["neighbours"].take(), |neighbours| neighbours[0]["contact"] == contact);
    }
}

#[test]
fn endpoints_follow_the_kubelets_of_the_site_whatever_the_clocks_say() {
    let env = TestEnv::with_nodes(3);
    let mut site = Site::start(&env);
    let _kubelet_port = env.nodes[1].sh("busybox nc -ll -p 10250 -e cat").spawn();
    // Its own pod has not run since the boot, and its neighbour is of a release that sends no reports.
    site.wait_for_contact("notReporting");
    site.wait_for_endpoints(&["10.9.1.2", "10.9.2.2"]);

    let services = site.proxy.curl(&site.token, "", &env.path("/api/v1", "services?watch=1")).spawn();
    services.wait_for_log("ADDED");
    site.proxy.set_link(false);
    site.proxy.report(&site.pods[0], "10.9.0.7", true);
    site.wait_for_endpoints(&["10.9.0.7", "10.9.1.2"]);

    let mut neighbour = KubeletProxy::start(&env, &env.nodes[1]);
    neighbour.list_pods();
    site.wait_for_endpoints(&["10.9.0.7"]);
    neighbour.set_link(false);
    neighbour.report(&site.pods[1], "10.9.1.7", true);
    site.wait_for_endpoints(&["10.9.0.7", "10.9.1.7"]);

    // A proxy that is down costs its node no traffic, and one that is restarted knows what it knew.
    neighbour.kill();
    site.wait_for_contact("notReporting");
    site.wait_for_endpoints(&["10.9.0.7", "10.9.1.7"]);
    neighbour.restart("faketime '1970-01-01 00:01:00'");
    std::fs::write(env.nodes[0].file("/var/lib/holdfast/site.json"), "{\"na").unwrap();
    site.proxy.restart("faketime +400days");
    site.wait_for_contact("reporting");
    site.wait_for_endpoints(&["10.9.0.7", "10.9.1.7"]);

    let watch = site.proxy.curl(&site.token, "", &format!("{}?watch=1", site.slices)).spawn();
    watch.wait_for_log("ADDED");
    neighbour.report(&site.pods[1], "10.9.1.7", false);
    watch.wait_for_log("\"ready\":false");
    neighbour.report(&site.pods[1], "10.9.1.7", true);

    site.proxy.restart("");
    site.proxy.set_link(true);
    site.wait_for_endpoints(&["10.9.0.7", "10.9.1.7", "10.9.2.2"]);
    env.nodes[1].disconnect();
    site.wait_for_endpoints(&["10.9.0.7", "10.9.2.2"]);

    env.sh("kubectl annotate service db holdfast.dev/topology=site").ok();
    site.proxy.get(&site.token, &env.path("/api/v1", "services")).is(200, "topology");
    site.wait_for_endpoints(&["10.9.0.7"]);
}

#[test]
fn neighbour_that_sends_no_reports_is_dropped_offline_however_quickly_its_kubelet_restarts() {
    let env = TestEnv::with_nodes(2);
    let site = Site::start(&env);
    // This closes every open connection and goes on listening, so no attempt to connect ever fails. Other tests make
    // kube-apiserver connect too.
    let restarted = format!("test -e {}/restart", env.directory.display());
    let until_restart = format!("{restarted} && exec cat; until {restarted}; do sleep 0.1; done");
    let _kubelet_port = env.nodes[1].sh(&format!("busybox nc -ll -p 10250 -e sh -c '{until_restart}'")).spawn();
    site.wait_for_contact("notReporting");
    site.wait_for_endpoints(&["10.9.1.2"]);

    let services = site.proxy.curl(&site.token, "", &env.path("/api/v1", "services?watch=1")).spawn();
    services.wait_for_log("ADDED");
    site.proxy.set_link(false);
    site.proxy.report(&site.pods[0], "10.9.0.7", true);
    site.wait_for_endpoints(&["10.9.0.7", "10.9.1.2"]);

    std::fs::write(env.directory.join("restart"), "").unwrap();
    site.wait_for_endpoints(&["10.9.0.7"]);
}

#[test]
fn hostile_neighbour_speaks_only_for_its_own_pods_and_a_stranger_for_none() {
    let env = TestEnv::with_nodes(3);
    let site = Site::start(&env);
    let [node, neighbour, stranger] = &env.nodes[..] else { unreachable!() };
    site.proxy.set_link(false);
    site.proxy.report(&site.pods[0], "10.9.0.7", true);
    site.proxy.set_link(true);

    let claims =
        site.pods.iter().map(|pod| (text(&pod["metadata"]["uid"]), json!({"addresses": ["10.9.6.6"], "ready": true})));
    let report = json!({"type": "pods", "pods": serde_json::Map::from_iter(claims)}).to_string();
    std::fs::write(env.directory.join("report"), [&(report.len() as u32).to_be_bytes(), report.as_bytes()].concat())
        .unwrap();
    let report_as = |identity: &Node| {
        let server =
            format!("openssl s_server -quiet -accept {REPORT_PORT} -cert $PKI/{identity}.crt -key $PKI/{identity}.key");
        env.sh(format!(
            "while cat $HERE/report; do sleep 0.5; done | nsenter --net=/run/netns/lab-{neighbour} {server}"
        ))
        .spawn()
    };

    let impostor = report_as(stranger);
    site.proxy.wait_for_log(&format!("node {stranger} answers at its address"));
    site.wait_for_endpoints(&["10.9.0.7", "10.9.1.2", "10.9.2.2"]);
    drop(impostor);
    let _hostile = report_as(neighbour);
    site.wait_for_endpoints(&["10.9.0.7", "10.9.6.6", "10.9.2.2"]);

    // Reports go only to a member of the site, with its own certificate and from its own address.
    let read_reports = |from: &Node, identity: &Node| {
        let client =
            format!("-quiet -connect {}:{REPORT_PORT} -cert $PKI/{identity}.crt -key $PKI/{identity}.key", node.ip());
        from.sh(&format!("timeout 2 openssl s_client {client} | grep -ac 10.9.0.7")).exits_with(&[1, 124]).stdout
    };
    assert_eq!(read_reports(neighbour, neighbour), "1");
    for (from, identity) in [(neighbour, stranger), (stranger, neighbour), (stranger, stranger)] {
        assert_eq!(read_reports(from, identity), "0", "from {from} as {identity}");
    }

    // Nor does the pods' API answer a machine that routes its address through the node.
    env.afterwards(format!("ip -n lab-{neighbour} route delete 169.254.72.70"));
    neighbour
        .sh(&format!(
            "ip address flush dev lo to 169.254.0.0/16; ip -n lab-{neighbour} route add 169.254.72.70 via {}",
            node.ip()
        ))
        .ok();
    let call = format!("curl -sSk -H 'Authorization: Bearer {}' {POD_API}/version", site.token);
    // This is curl's code for a failed handshake.
    neighbour.sh(&call).exits(35);
}
