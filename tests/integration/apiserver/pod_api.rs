//! The API that the kubelet proxy serves to pods, online and offline.

use crate::harness::kubelet_proxy::KubeletProxy;
use crate::harness::*;

const PROTOBUF: &str = "-H 'Accept: application/vnd.kubernetes.protobuf, */*'";

fn labelled() -> Value {
    json!({"holdfast.dev/offline-api": "true"})
}

/// A labelled pod whose account may read ConfigMaps, and its token.
fn start_viewer(env: &TestEnv, proxy: &KubeletProxy) -> (Value, String) {
    env.sh("kubectl create rolebinding viewer --clusterrole view --serviceaccount $NS:viewer").ok();
    let pod = proxy.add_pod(env, "viewer", labelled());
    let token = proxy.issue_token(&pod, json!({}));
    wait_for(|| proxy.get(&token, &env.path("/api/v1", "configmaps")), |reply| reply.code == 200);
    (pod, token)
}

#[test]
fn offline_a_pod_gets_only_what_its_own_account_was_given() {
    let env = TestEnv::with_nodes(1);
    let mut proxy = KubeletProxy::start(&env, &env.nodes[0]);
    env.sh("kubectl create configmap prices; kubectl create configmap stock").ok();
    let (viewer_pod, viewer) = start_viewer(&env, &proxy);
    let for_vault = proxy.issue_token(&viewer_pod, json!({"audiences": ["vault"]}));
    let other = proxy.issue_token(&proxy.add_pod(&env, "other", labelled()), json!({}));
    let unlabelled = proxy.issue_token(&proxy.add_pod(&env, "viewer", json!({})), json!({}));
    let forged = format!("{}.AAAA", viewer.rsplit_once('.').unwrap().0);
    let maps = env.path("/api/v1", "configmaps");

    assert_eq!(proxy.list_pods().to_string().matches("169.254.72.70").count(), 2, "only labelled pods are redirected");
    assert_has(&proxy.kubectl(&viewer, "get configmaps -o name").ok(), "configmap/prices");
    proxy.get(&viewer, "/version").is(200, "gitVersion");
    proxy.get(&other, &maps).is(403, &format!("{}:other", env.namespace));
    proxy.get(&unlabelled, &maps).is(200, "prices");
    proxy.get(&forged, &maps).is(401, "Unauthorized");
    proxy.get("", &format!("/api/v1/nodes/{}", proxy.node)).is(403, "system:anonymous");
    proxy.kubectl(&viewer, "create configmap new").fails_with(":viewer\" cannot create");

    proxy.set_link(false);
    // The last two clocks are before every certificate's start, and after every token's end.
    for clock in ["", "faketime '1970-01-01 00:01:00'", "faketime +400days"] {
        proxy.restart(clock);
        assert_has(&proxy.kubectl(&viewer, "get configmaps -o name").ok(), "configmap/prices");
        proxy.curl(&viewer, PROTOBUF, &maps).reply().is(200, "prices");
        proxy.get(&viewer, "/version").is(200, "gitVersion");
    }
    proxy.get(&viewer, &env.path("/api/v1", "services")).is(503, "offline");
    proxy.curl(&viewer, "-X DELETE", &format!("{maps}/prices")).reply().is(503, "offline");
    proxy.curl(&viewer, "-H Impersonate-User:admin", &maps).reply().is(503, "offline");
    for token in [&other, &for_vault] {
        proxy.get(token, &maps).is(503, "offline");
    }
    for token in [&unlabelled, &forged, ""] {
        proxy.get(token, &maps).is(401, "offline");
    }

    sh("truncate -s 99 $DIR/objects/podreads-*/prices.*").env("DIR", &proxy.directory).ok();
    proxy.restart("");
    assert_lacks(&proxy.get(&viewer, &maps).is(200, "stock").to_string(), "prices");
    assert_has(&text(&proxy.status()["cache"]["missing"]), "damaged");

    // What the account may no longer read is forgotten.
    proxy.set_link(true);
    proxy.get(&viewer, &maps).is(200, "prices");
    env.sh("kubectl delete rolebinding viewer").ok();
    wait_for(|| proxy.get(&viewer, &maps), |reply| reply.code == 403);
    proxy.set_link(false);
    proxy.get(&viewer, &maps).is(503, "offline");

    proxy.set_link(true);
    env.sh("kubectl delete pods --all --force").ok();
    proxy.list_pods();
    sh("ls $DIR/objects/podreads-*").env("DIR", &proxy.directory).wait_for_failure("No such file");
    proxy.set_link(false);
    proxy.get(&viewer, "/version").is(401, "offline");
}

#[test]
fn watch_of_a_pod_stays_open_and_misses_nothing_while_the_link_flaps() {
    let env = TestEnv::with_nodes(1);
    let proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let (pod, token) = start_viewer(&env, &proxy);
    let maps = env.path("/api/v1", "configmaps");
    env.sh("for name in a b c d; do kubectl create configmap $name; done").ok();

    let first_page = proxy.get(&token, &format!("{maps}?limit=2")).is(200, "continue");
    assert_eq!(items(&first_page).len(), 2);
    let all = env.sh("kubectl get configmaps -o name").ok();
    assert_eq!(proxy.kubectl(&token, "get configmaps --chunk-size 2 -o name").ok(), all);

    let watch_list = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let raw = proxy.curl(&token, PROTOBUF, &format!("{maps}?{watch_list}")).spawn();
    assert_eq!(raw.wait_for_log("k8s.io/initial-events-end").matches("ADDED").count(), all.lines().count());
    let kubectl = proxy.kubectl(&token, "get configmaps --watch -o name").spawn();
    kubectl.wait_for_log("configmap/d");

    for round in 0..3 {
        proxy.set_link(false);
        env.sh(format!("kubectl create configmap round-{round}")).ok();
        proxy.set_link(true);
        kubectl.wait_for_log(&format!("configmap/round-{round}"));
    }
    env.sh("kubectl delete configmap a").ok();
    let events = wait_for(|| raw.log(), |log| log.contains("DELETED") && log.ends_with("\"BOOKMARK\"}\n"));
    assert_eq!((events.matches("round-").count(), events.matches("ERROR").count()), (3, 0), "{events}");

    // A watch goes on from a bookmark, with a renewed token, and with one that was issued behind the proxy's back.
    let bookmark: Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
    let version = text(&bookmark["object"]["metadata"]["resourceVersion"]);
    let bound = format!("--bound-object-kind Pod --bound-object-name {}", name(&pod));
    let bypassed = env.sh(format!("kubectl create token viewer --duration 3h {bound}")).ok();
    let renewed = proxy.issue_token(&pod, json!({"expirationSeconds": 7200}));
    env.sh("kubectl create configmap last").ok();
    raw.wait_for_log("\"last\"");
    proxy.get(&bypassed, "/version").is(200, "gitVersion");

    proxy.set_link(false);
    for token in [&token, &renewed, &bypassed] {
        let watch = proxy.curl(token, "", &format!("{maps}?watch=true&resourceVersion={version}")).spawn();
        assert_lacks(&watch.wait_for_log("\"last\""), "round-");
    }
    let unknown_version = format!("{maps}?watch=true&resourceVersion={}", 1u64 << 52);
    proxy.get(&token, &unknown_version).is(200, "\"code\":410");
}

#[test]
fn pod_is_served_while_its_token_is_rejected_and_the_disk_cannot_be_written() {
    let env = TestEnv::with_nodes(1);
    let proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let (pod, token) = start_viewer(&env, &proxy);
    let maps = env.path("/api/v1", "configmaps");
    let watch = proxy.curl(&token, "", &format!("{maps}?watch=1")).spawn();
    watch.wait_for_log("ADDED");

    sh("until rm -r $DIR/objects && touch $DIR/objects; do :; done").env("DIR", &proxy.directory).ok();
    env.sh("kubectl create configmap first").ok();
    watch.wait_for_log("first");
    wait_for_text(|| proxy.status()["cache"].to_string(), "cannot be written");

    // To kube-apiserver, the token of an account that was created anew is like one that has expired.
    proxy.set_link(false);
    env.sh(
        "kubectl delete serviceaccount viewer; kubectl create serviceaccount viewer; kubectl create configmap second",
    )
    .ok();
    let direct =
        format!("kubectl --kubeconfig /dev/null -s https://10.77.0.1:6443 --insecure-skip-tls-verify --token {token}");
    sh(format!("{direct} get --raw /version")).wait_for_failure("logged in");
    proxy.set_link(true);
    assert_lacks(&proxy.get(&token, &maps).is(200, "first").to_string(), "second");

    proxy.issue_token(&pod, json!({}));
    assert_lacks(&watch.wait_for_log("second"), "ERROR");
}

#[test]
fn pod_that_reads_too_much_is_forwarded_and_costs_no_other_its_cache() {
    let env = TestEnv::with_nodes(1);
    let proxy = KubeletProxy::start(&env, &env.nodes[0]);
    let (_, greedy) = start_viewer(&env, &proxy);
    let modest = proxy.issue_token(&proxy.add_pod(&env, "modest", labelled()), json!({}));
    proxy.get(&modest, "/version").is(200, "gitVersion");

    let maps = env.path("/api/v1", "configmaps");
    for number in 0..20 {
        create(&maps, &json!({"metadata": {"name": format!("large-{number}")}, "data": {"x": "x".repeat(1_000_000)}}));
        proxy.curl(&greedy, "-f -o /dev/null", &format!("{maps}/large-{number}")).ok();
    }
    assert_eq!(items(&proxy.get(&greedy, &format!("{maps}?limit=3")).body).len(), 3);

    proxy.set_link(false);
    proxy.get(&greedy, &maps).is(503, "offline");
    proxy.get(&greedy, &format!("{maps}/large-0")).is(503, "offline");
    proxy.curl(&greedy, "-f -o /dev/null", &format!("{maps}/large-19")).ok();
    proxy.get(&modest, "/version").is(200, "gitVersion");
}
