//! What the kubelet proxy keeps off a node's link, and the counts of what crosses it.

use crate::harness::kubelet_proxy::KubeletProxy;
use crate::harness::*;

const SLICES: &str = "/apis/discovery.k8s.io/v1";
const TOPOLOGY: &str = "holdfast.dev/topology";

/// The bytes that the proxy receives while `work` runs.
fn received_during(proxy: &KubeletProxy, work: impl FnOnce()) -> u64 {
    let received = || proxy.status()["traffic"]["receivedBytes"].as_u64().unwrap();
    let before = received();
    work();
    received() - before
}

/// Returns the token of a pod whose account is treated like kube-proxy's, and may list and watch what it does.
fn network_token(env: &TestEnv, proxy: &KubeletProxy, account: &str) -> String {
    env.afterwards(format!("kubectl delete clusterrolebinding {}-{account} --ignore-not-found", env.namespace));
    let role = "--clusterrole system:node-proxier";
    env.sh(format!("kubectl create clusterrolebinding $NS-{account} {role} --serviceaccount $NS:{account}")).ok();

    let token = proxy.issue_token(&proxy.add_pod(env, account, json!({})), json!({}));
    wait_for(|| proxy.get(&token, &env.path(SLICES, "endpointslices")), |reply| reply.code == 200);
    token
}

/// Waits until the proxy has received nothing for a second, by when it has settled on which watches it needs.
fn wait_until_quiet(proxy: &KubeletProxy) {
    let traffic = || received_during(proxy, || drop(sh("sleep 1").ok()));
    wait_for(traffic, |bytes| *bytes == 0);
}

#[test]
fn site_local_slice_crosses_the_link_only_when_it_changes_in_the_site() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let slices = env.path(SLICES, "endpointslices");
    // About 7 kB, of which the node has a use for the first endpoint.
    let endpoints = |own: Option<&str>, round: usize| {
        let own = own.map(|address| json!({"addresses": [address], "nodeName": node.0}));
        let other = |index| json!({"addresses": [format!("10.8.{round}.{index}")], "nodeName": format!("far-{index}")});
        json!({"endpoints": own.into_iter().chain((1..100).map(other)).collect::<Vec<_>>()})
    };
    let add_slice = |name: &str, own| {
        let mut slice = endpoints(own, 0);
        slice["metadata"] = json!({"name": name, "labels": {"test": env.namespace, TOPOLOGY: "site"}});
        slice["addressType"] = "IPv4".into();
        create(&slices, &slice);
    };
    let change = |patch: Value| drop(merge_patch(&format!("{slices}/here"), &patch));
    add_slice("here", Some("10.9.0.1"));
    add_slice("elsewhere", None);

    let proxy = KubeletProxy::start(&env, node);
    let token = network_token(&env, &proxy, "system");
    let path = format!("{SLICES}/endpointslices?labelSelector=test={}", env.namespace);
    wait_for(|| items(&proxy.get(&token, &path).body).iter().map(name).collect::<Vec<_>>(), |names| names == &["here"]);
    let watch = proxy.curl(&token, "", &format!("{path}&watch=1")).spawn();
    assert_lacks(&watch.wait_for_log("10.9.0.1"), "10.8.");

    let bytes = received_during(&proxy, || {
        (1..=30).for_each(|round| change(endpoints(Some("10.9.0.1"), round)));
        change(endpoints(Some("10.9.0.2"), 30));
        watch.wait_for_log("10.9.0.2");
    });
    assert!((5000..40_000).contains(&bytes), "31 changes of 7 kB, of which one was in the site, took {bytes} bytes");

    // The endpoint stays in use while the label comes and goes.
    change(json!({"metadata": {"labels": {TOPOLOGY: null}}}));
    watch.wait_for_log("10.8.30.1");
    change(json!({"metadata": {"labels": {TOPOLOGY: "site", "again": "labelled-again"}}}));
    assert_lacks(&watch.wait_for_log("labelled-again"), "DELETED");

    proxy.set_link(false);
    add_slice("new", Some("10.9.0.3"));
    change(endpoints(None, 31));
    proxy.set_link(true);
    watch.wait_for_log("10.9.0.3");
    let last_state = || watch.log().lines().rfind(|line| line.contains("\"here\"")).unwrap().to_owned();
    wait_for(last_state, |line| line.contains("DELETED") || line.contains("\"endpoints\":[]"));
    assert_lacks(&watch.log(), "elsewhere");

    // Without summaries, the proxy watches every slice.
    node.sh("nft add rule ip link cut tcp dport 8132 reject with tcp reset").ok();
    watch.wait_for_log("elsewhere");
    change(endpoints(Some("10.9.0.4"), 31));
    watch.wait_for_log("10.9.0.4");
}

#[test]
fn two_accounts_share_one_watch_for_as_long_as_each_is_allowed_it() {
    let env = TestEnv::with_nodes(1);
    let proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let [dns, kube_proxy] = ["system", "second"].map(|account| network_token(&env, &proxy, account));
    let services = env.path("/api/v1", "services");
    let add_service = |name: &str, labels: Value| {
        let metadata = json!({"name": name, "labels": labels, "annotations": {"pad": "x".repeat(50_000)}});
        create(
            &services,
            &json!({"metadata": metadata, "spec": {"type": "ExternalName", "externalName": "a.example"}}),
        );
    };

    add_service("first", json!({}));
    let watch_all = || proxy.curl(&dns, "", &format!("{services}?watch=1")).spawn();
    let mut all = watch_all();
    let some = proxy.curl(&kube_proxy, "", &format!("{services}?watch=1&labelSelector=!hidden")).spawn();
    all.wait_for_log("first");
    some.wait_for_log("first");
    wait_until_quiet(&proxy);

    let bytes = received_during(&proxy, || {
        add_service("concealed", json!({"hidden": "yes"}));
        (0..9).for_each(|number| add_service(&format!("shared-{number}"), json!({})));
        all.wait_for_log("shared-8");
        assert_lacks(&some.wait_for_log("shared-8"), "concealed");
    });
    assert!((500_000..750_000).contains(&bytes), "ten Services of 50 kB took {bytes} bytes");

    env.sh("kubectl label service first hidden=now; kubectl label service concealed hidden-").ok();
    assert_has(&some.wait_for_log("concealed"), "DELETED");
    proxy.set_link(false);
    assert_lacks(
        &proxy.get(&kube_proxy, &format!("{services}?labelSelector=!hidden")).is(200, "shared-8").to_string(),
        "first",
    );
    (0..4).for_each(|number| add_service(&format!("missed-{number}"), json!({})));
    let bytes = received_during(&proxy, || {
        proxy.set_link(true);
        some.wait_for_log("missed-3");
        wait_until_quiet(&proxy);
    });
    assert!((200_000..300_000).contains(&bytes), "catching up with four Services of 50 kB took {bytes} bytes");

    drop(all);
    env.sh("sleep 3").ok();
    add_service("alone", json!({}));
    some.wait_for_log("alone");

    all = watch_all();
    all.wait_for_log("alone");
    wait_until_quiet(&proxy);
    env.sh("kubectl delete clusterrolebinding $NS-second").ok();
    some.wait_for_log("\"code\":403");
    add_service("last", json!({}));
    all.wait_for_log("\"last\"");
}

/// A slice with 100 endpoints, and with every field that can be written.
fn complete_slice(name: &str, owner: &Value) -> Value {
    let endpoint = |index: usize| {
        json!({
            "addresses": [format!("10.8.0.{}", index + 1), "10.8.1.1"],
            "conditions": {"ready": index > 0, "serving": true, "terminating": false},
            "hostname": "db",
            "nodeName": "far",
            "zone": "z",
            "hints": {"forZones": [{"name": "y"}, {"name": "z"}], "forNodes": [{"name": "far"}]},
            "targetRef": {
                "kind": "Pod", "namespace": "n", "name": "p", "uid": "u",
                "apiVersion": "v1", "resourceVersion": "7", "fieldPath": "spec",
            },
        })
    };
    let owner = json!({
        "apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"],
        "controller": true, "blockOwnerDeletion": false,
    });
    json!({
        "metadata": {
            "name": name, "generateName": "g-", "labels": {"empty": ""}, "annotations": {"note": "\"né\"\n<"},
            "ownerReferences": [owner], "finalizers": ["example.com/wait"],
        },
        "addressType": "IPv4",
        "endpoints": (0..100).map(endpoint).collect::<Vec<_>>(),
        "ports": [{"name": "", "port": 5432, "appProtocol": "sql"}, {"name": "any"}],
    })
}

#[test]
fn slices_cross_the_link_in_protobuf_until_one_cannot_be_read_and_lose_no_field() {
    let env = TestEnv::with_nodes(1);
    let proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let slices = env.path(SLICES, "endpointslices");
    let watch = proxy.curl(&network_token(&env, &proxy, "system"), "", &format!("{slices}?watch=1")).spawn();
    let wait_until_same = |slice_name: &str| {
        let mut expected = sh(format!("kubectl get --raw {slices}/{slice_name}")).json();
        expected["metadata"].as_object_mut().unwrap().remove("managedFields");
        let last_event = || watch.log().lines().rev().find_map(|line| line.parse::<Value>().ok());
        wait_for(last_event, |event| event.as_ref().is_some_and(|event| event["object"] == expected));
        expected
    };
    create(&slices, &json!({"metadata": {"name": "empty"}, "addressType": "FQDN"}));
    let empty = wait_until_same("empty");
    wait_until_quiet(&proxy);

    let owner = create(&env.path("/api/v1", "configmaps"), &json!({"metadata": {"name": "owner"}}));
    let mut json_size = 0;
    let bytes = received_during(&proxy, || {
        create(&slices, &complete_slice("full", &owner));
        json_size = wait_until_same("full").to_string().len() as u64;
    });
    assert!(bytes < json_size / 2, "a slice of {json_size} bytes in JSON took {bytes}");
    sh(format!("kubectl delete --raw {slices}/full")).ok();
    assert!(wait_until_same("full")["metadata"]["deletionTimestamp"].is_string());
    merge_patch(&format!("{slices}/full"), &json!({"endpoints": null, "ports": null}));
    wait_until_same("full");
    merge_patch(&format!("{slices}/full"), &json!({"metadata": {"finalizers": null}}));
    watch.wait_for_log("DELETED");

    // A time that is out of range stands in for a field of a newer Kubernetes. Only etcd accepts it.
    let mut unreadable = empty;
    unreadable["metadata"] = json!({
        "namespace": env.namespace, "name": "unreadable", "uid": "u", "creationTimestamp": "9999-12-31T23:59:59Z",
    });
    env.sh(r#"key=$(printf /registry/endpointslices/$NS/unreadable | base64 -w0)
        curl -sSf 127.0.0.1:2379/v3/kv/put -d "{\"key\": \"$key\", \"value\": \"$(base64 -w0)\"}""#)
        .stdin(unreadable)
        .ok();
    watch.wait_for_log("unreadable");
    proxy.wait_for_log("using JSON");
    env.sh("kubectl delete endpointslice unreadable; kubectl label endpointslice empty changed=later").ok();
    wait_until_same("empty");
}

#[test]
fn slices_that_were_changing_quickly_are_listed_after_an_outage_in_place_of_their_events() {
    let env = TestEnv::with_nodes(1);
    let proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let slices = env.path(SLICES, "endpointslices");
    let owner = create(&env.path("/api/v1", "configmaps"), &json!({"metadata": {"name": "owner"}}));
    // Each is about 10 kB in protobuf, and together they are enough for kube-apiserver to compress their list.
    for number in 0..16 {
        let mut slice = complete_slice(&format!("db-{number}"), &owner);
        slice["metadata"]["finalizers"].take();
        create(&slices, &slice);
    }
    let change =
        |step: String| drop(merge_patch(&format!("{slices}/db-0"), &json!({"metadata": {"labels": {"step": step}}})));

    let watch = proxy.curl(&network_token(&env, &proxy, "system"), "", &format!("{slices}?watch=1")).spawn();
    watch.wait_for_log("db-15");
    (1..=120).for_each(|number| change(format!("online-{number}")));
    watch.wait_for_log("online-120");

    proxy.set_link(false);
    (1..=40).for_each(|number| change(format!("offline-{number}")));
    sh("sleep 15").ok();
    let bytes = received_during(&proxy, || {
        proxy.set_link(true);
        watch.wait_for_log("offline-40");
    });
    assert!(bytes < 100_000, "catching up with 40 changes of 10 kB took {bytes} bytes");
    assert_lacks(&watch.log(), "DELETED");
}

#[test]
fn only_the_changed_slices_of_a_large_list_are_read_after_an_offline_restart() {
    let env = TestEnv::with_nodes(1);
    let mut proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let slices = env.path(SLICES, "endpointslices");
    fastrand::seed(16);
    // Compressed, each takes 1.5 kB because of its random UIDs.
    let add_slice = |name: &str, service: Option<&str>| {
        let endpoint = |index| {
            let pod = json!({"kind": "Pod", "name": "p", "uid": format!("{:032x}", fastrand::u128(..))});
            json!({"addresses": [format!("10.8.0.{index}")], "targetRef": pod})
        };
        let labels = service.map(|service| json!({"kubernetes.io/service-name": service}));
        let endpoints: Vec<_> = (1..=60).map(endpoint).collect();
        create(
            &slices,
            &json!({"metadata": {"name": name, "labels": labels}, "addressType": "IPv4", "endpoints": endpoints}),
        );
    };
    (0..260).for_each(|number| add_slice(&format!("db-{number}"), Some(&format!("db-{}", number / 2))));
    add_slice("unlabelled", None);
    let token = network_token(&env, &proxy, "system");
    let on_disk = || sh("find $DIR/objects -name 'db-*' -not -name '*.tmp' | wc -l").env("DIR", &proxy.directory).ok();
    wait_for(on_disk, |count| count == "260");

    let mut bytes_to_catch_up = |change: &str, last_change: &str| {
        proxy.set_link(false);
        proxy.restart("");
        let watch = proxy.curl(&token, "", &format!("{slices}?watch=1")).spawn();
        watch.wait_for_log("unlabelled");
        env.sh(change).ok();

        let bytes = received_during(&proxy, || {
            proxy.set_link(true);
            watch.wait_for_log(last_change);
        });
        env.sh(format!("kubectl label endpointslice db-9 --overwrite step=after-{bytes}")).ok();
        watch.wait_for_log(&format!("after-{bytes}"));

        proxy.set_link(false);
        let contents = |list: &Value| {
            let content =
                |slice: &Value| (name(slice), slice["metadata"]["labels"].clone(), slice["endpoints"].clone());
            items(list).iter().map(content).collect::<Vec<_>>()
        };
        let (cached, real) = (proxy.get(&token, &slices).body, sh(format!("kubectl get --raw {slices}")).json());
        assert!(contents(&cached) == contents(&real), "the proxy's slices differ after: {change}");
        proxy.set_link(true);
        bytes
    };

    let bytes = bytes_to_catch_up("kubectl delete endpointslice db-0", "DELETED");
    assert!(bytes < 60_000, "catching up with a deletion took {bytes} bytes");
    let change = r#"kubectl delete endpointslice db-2
        kubectl get endpointslice db-4 -o json | sed 's/"name": "db-4"/"name": "new"/' | kubectl create -f -
        kubectl label endpointslice db-6 --overwrite kubernetes.io/service-name=renamed"#;
    let bytes = bytes_to_catch_up(change, "renamed");
    assert!(bytes < 80_000, "catching up with three changes took {bytes} bytes");

    let bytes = bytes_to_catch_up("kubectl label endpointslice unlabelled step=no-service", "no-service");
    assert!(bytes > 250_000, "all slices took only {bytes} bytes");
}

#[test]
fn kube_proxy_gets_its_node_from_the_kubelets_watch_while_there_is_one() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let proxy = KubeletProxy::start(&env, node);
    let path = format!("/api/v1/nodes?fieldSelector=metadata.name={node}&watch=1&resourceVersion=0");
    let annotate = |step: &str| {
        let annotations = json!({"step": step, "pad": "x".repeat(50_000)});
        merge_patch(&format!("/api/v1/nodes/{node}"), &json!({"metadata": {"annotations": annotations}}));
    };
    let kube_proxy = proxy.curl(&network_token(&env, &proxy, "system"), "", &path).spawn();
    let change = |step: &str| {
        annotate(step);
        kube_proxy.wait_for_log(step);
    };
    change("before-the-kubelet");

    // kube-proxy's own watch is open for a second in every five, and then gets a change too.
    let kubelet = proxy.curl_as_kubelet("", &path).spawn();
    kubelet.wait_for_log("before-the-kubelet");
    let mut steps = (0..).map(|number| format!("shared-{number}."));
    let cost_of_a_change = || {
        let step = steps.next().unwrap();
        received_during(&proxy, || {
            change(&step);
            kubelet.wait_for_log(&step);
            sh("sleep 0.3").ok();
        })
    };
    wait_for(cost_of_a_change, |bytes| (50_000..75_000).contains(bytes));

    drop(kubelet);
    change("without-the-kubelet");
    let kubelet = proxy.curl_as_kubelet("", &path).spawn();
    change("with-it-again");
    env.sh("kubectl delete clusterrolebinding $NS-system").ok();
    kube_proxy.wait_for_log("\"code\":403");
    annotate("only-the-kubelet");
    kubelet.wait_for_log("only-the-kubelet");
}

#[test]
fn kubelets_list_is_compressed_and_its_watch_continues_after_an_outage() {
    let env = TestEnv::with_nodes(1);
    let proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let services = env.path("/api/v1", "services");
    let add_service = |name: &str| {
        let metadata = json!({"name": name, "annotations": {"pad": "x".repeat(200_000)}});
        create(
            &services,
            &json!({"metadata": metadata, "spec": {"type": "ExternalName", "externalName": "a.example"}}),
        );
    };
    add_service("before");
    proxy.list_pods();

    let mut list = Value::Null;
    let bytes = received_during(&proxy, || list = proxy.read_as_kubelet(&services).is(200, "before"));
    assert!(bytes < 20_000, "a list of 200 kB took {bytes} bytes");
    let path = format!("{services}?watch=1&resourceVersion={}", text(&list["metadata"]["resourceVersion"]));

    proxy.set_link(false);
    let mut held = proxy.curl_as_kubelet("-fv", &path).spawn();
    held.wait_for_log("HTTP/2 200");
    add_service("meanwhile");
    proxy.set_link(true);
    assert_eq!(held.wait(), 0);
    assert_lacks(&held.log(), "ERROR");
    assert_lacks(&proxy.curl_as_kubelet("", &path).spawn().wait_for_log("meanwhile"), "before");

    proxy.set_link(false);
    proxy.read_as_kubelet(&services).is(200, "meanwhile");
    let pods = format!("/api/v1/pods?fieldSelector=spec.nodeName={}&watch=1&resourceVersion=7", proxy.node);
    proxy.as_kubelet("GET", &pods, &Value::Null).is(503, "offline");
}

#[test]
fn operator_sees_the_bytes_on_a_nodes_link() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let proxy = KubeletProxy::start(&env, node);
    proxy.list_pods();
    let counted = node.scrape(10270).value(r#"holdfast_cache_uplink_bytes_total{direction="received"}"#);
    assert!(counted > 1000.0, "a TLS handshake alone has more than {counted} bytes");
    assert!(node.scrape(10267).value(r#"holdfast_agent_uplink_bytes_total{direction="sent"}"#) > 1000.0);

    wait_for(|| node.session()["apiTraffic"]["receivedBytes"].as_f64(), |reported| *reported >= Some(counted));
    let servers = || Scrape::join(Server::all().iter().map(Server::scrape));
    let of_node = format!(r#"holdfast_node_uplink_bytes_total{{connection="api",node="{node}"}}"#);
    wait_for(|| servers().find(&of_node), |reported| *reported >= Some(counted));
    assert!(servers().value(r#"holdfast_uplink_bytes_total{connection="tunnel"}"#) > 1000.0);

    for command in ["holdfast nodes --node", "kubectl get sessions.holdfast.dev"] {
        let table = sh(format!("{command} {node} -o wide")).ok();
        assert_has(&table.replace('-', " "), "API TRAFFIC");
        assert_eq!(table.matches("B/").count(), 2, "{table}");
        assert_lacks(&sh(format!("{command} {node}")).ok(), "TRAFFIC");
    }
}
