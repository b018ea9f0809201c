//! `install`, `uninstall` and `kubectl apply -k`.

use crate::harness::*;

#[test]
fn second_install_changes_nothing_and_a_dry_run_prints_what_is_there() {
    let _env = TestEnv::with_nodes(0);
    let output = sh("holdfast install").exits(0);
    for change in ["created", "changed", "deleted"] {
        assert_lacks(&output, change);
    }
    // Under its own name, kubectl would show a change to the annotation that another test's `kubectl apply` has left.
    sh("holdfast install --dry-run | kubectl diff --server-side --field-manager test -f -").ok();
    assert_has(
        &sh("KUBECONFIG=/dev/null holdfast install --dry-run --image example/holdfast:1").ok(),
        "kind: APIService",
    );
    // With no --tunnel-address, agents dial the cloud node.
    assert_has(&Server::all()[0].certificate(), "IP Address:10.77.0.21");
    sh("holdfast install --tunnel-address https://tunnel.example").fails_with("is a URL");
}

#[test]
fn install_keeps_what_the_user_changed_unless_a_flag_says_otherwise() {
    let env = TestEnv::exclusive();
    let service = || read("/api/v1/namespaces/holdfast-system/services/holdfast-tunnel")["spec"].take();
    let memory_limit = || sh(format!("{SYSTEM} get deployment holdfast-server -o jsonpath={{..limits.memory}}")).ok();
    let set_port = |port: u16| {
        let patch = json!([{"op": "replace", "path": "/spec/ports/0/port", "value": port}]);
        format!("{SYSTEM} patch service holdfast-tunnel --type json -p '{patch}'")
    };
    // The pause keeps the agents as they are, although a load balancer changes their template.
    let agents = "daemonset/holdfast-agent";
    env.afterwards(format!("{}; {SYSTEM} annotate {agents} holdfast.dev/paused-", set_port(8132)));
    env.afterwards("holdfast install --tunnel-service-type NodePort");
    sh(format!(
        "{SYSTEM} annotate {agents} holdfast.dev/paused=true
        {SYSTEM} patch service holdfast-tunnel -p '{{\"spec\":{{\"type\":\"LoadBalancer\"}}}}'
        {}
        {SYSTEM} set resources deployment holdfast-server --limits memory=600Mi",
        set_port(443)
    ))
    .ok();
    let edited = service();

    sh("holdfast install").ok();
    assert_eq!((service(), memory_limit().as_str()), (edited, "600Mi"));
    assert_lacks(&sh("holdfast install").exits(0), "changed");

    sh("holdfast install --tunnel-service-type nodeport --server-memory-limit 512Mi").ok();
    assert_eq!((&service()["type"], memory_limit().as_str()), (&json!("NodePort"), "512Mi"));
}

#[test]
fn uninstall_leaves_nothing_even_with_a_node_offline_and_kustomize_installs_again() {
    let env = TestEnv::exclusive();
    let node = &env.nodes[0];
    let till = DaemonSet::start_on(&env, &env.nodes[..1], json!({STRATEGY: "ota"}));
    env.afterwards(format!("holdfast install --image {}", image()));
    till.set_image("box:2");
    env.sh("holdfast suspend till --all-nodes").ok();
    env.nodes[1].disconnect();
    let output = env.sh("holdfast uninstall").exits(0);
    assert_has(&output, "till stays on OnDelete");
    assert_has(&output, "going on, since there is no terminal");
    let kinds = "namespaces,nodes,pods,daemonsets,clusterroles,clusterrolebindings,roles,rolebindings,apiservices,\
        mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let traces = || {
        let objects = sh(format!("kubectl get {kinds} -A -o yaml")).ok();
        let is_trace = |line: &&str| {
            let is_our_name = line.contains("name: ") && line.contains("holdfast");
            is_our_name || ["holdfast.dev/", "PodNeedUpgrade", "RolledOut"].iter().any(|part| line.contains(part))
        };
        objects.lines().filter(is_trace).map(String::from).collect::<Vec<_>>()
    };
    wait_for(traces, Vec::is_empty);
    sh("holdfast uninstall --yes").ok();
    env.sh("holdfast status").fails_with("not installed");
    env.nodes[1].reconnect();

    let image = image();
    let (repository, tag) = image.rsplit_once(':').unwrap();
    let overlay =
        json!({"resources": ["manifests"], "images": [{"name": "holdfast", "newName": repository, "newTag": tag}]});
    env.sh("cp -r $ROOT/manifests $HERE; cat >$HERE/kustomization.yaml; kubectl apply -k $HERE").stdin(overlay).ok();
    till.wait_for_status(node, "Available");
    let bundle = || sh("kubectl get apiservice v1.holdfast.dev -o jsonpath={.spec.caBundle}").ok();
    let before = bundle();
    assert!(!before.is_empty());
    env.sh("kubectl diff -k $HERE; kubectl apply -k $HERE; holdfast upgrade till --all-nodes --wait --timeout 2m").ok();
    assert_eq!(bundle(), before);
}
