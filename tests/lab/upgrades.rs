//! One pod's upgrade, as a person asks for it.

use crate::harness::*;

fn post(scene: &Scene, pod: &str, verb: &str) -> Shell {
    scene.sh(format!("kubectl create --raw {API}/namespaces/$NS/pods/{pod}/{verb} -f /dev/null"))
}

#[test]
fn kubectl_upgrades_one_pod_behind_nat_and_never_its_replacement() {
    let scene = Scene::with_nodes(2);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    sh(format!("curl -sS -m 1 https://{}:10250", node.ip())).fails_with("timed out");
    let (old, neighbour) = (set.pod_name(node), set.pod_name(&scene.nodes[1]));
    assert_eq!(post(&scene, &old, "upgrade").json()["status"]["phase"], "UpToDate");

    set.release("box:2");
    set.until_shows(node, "Available");
    // An older kubectl patches no subresource but status and scale.
    let minor = text(&sh("kubectl version --client -o json").json()["clientVersion"]["minor"]);
    let (verb, call) = match minor.trim_end_matches('+').parse::<u32>().unwrap() {
        ..32 => ("create", format!("create --raw {API}/namespaces/$NS/pods/{old}/upgrade -f /dev/null")),
        _ => (
            "patch",
            format!(
                r#"patch pods.holdfast.dev {old} --subresource=upgrade --type=merge -p '{{"spec":{{"requested":true}}}}'"#
            ),
        ),
    };
    scene.sh(format!("kubectl {} {call}", scene.user("ann", &["get", verb], "pods/upgrade"))).ok();
    let new = set.until_runs(node, "box:2");
    post(&scene, &old, "upgrade").fails_with("NotFound");
    assert_eq!(post(&scene, &new, "upgrade").json()["status"]["phase"], "UpToDate");
    until_has(|| scene.events("UpgradeProven"), &new);
    set.assert_kept(&new);
    set.assert_kept(&neighbour);
    assert_has(&scene.events("UpgradeRequested"), "ann asked");
    assert_has(&scene.events("UpgradeStarted"), "as asked by ann");
    let available =
        format!(r#"holdfast_upgrade_pods{{daemonset="till",namespace="{}",phase="Available"}}"#, scene.namespace);
    assert_eq!(metric(&Server::leader().metrics(), &available), 1.0);
}

#[test]
fn any_replica_takes_the_call_and_any_holds_the_agent() {
    let scene = Scene::with_nodes(1);
    let (set, node, servers) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0], Server::all());
    let proxy = "--cert $PKI/front-proxy-client.crt --key $PKI/front-proxy-client.key -H X-Remote-User:ann -H X-Remote-Group:system:masters";
    for (holder, other) in [(&servers[0], &servers[1]), (&servers[1], &servers[0])] {
        let _barred = node.bar_from(other);
        until(|| holder.holds(node), |holds| *holds);
        for (taker, image) in [(holder, "box:2"), (other, "box:1")] {
            let path = format!("{API}/namespaces/{}/pods/{}/upgrade", scene.namespace, set.pod_name(node));
            set.release(image);
            sh(format!("{} -X POST {proxy}", taker.curl(&path))).reply().is(200, r#""requested":true"#);
            set.until_runs(node, image);
        }
    }
}

#[test]
fn inhibit_file_holds_an_upgrade_until_it_is_removed_or_forced() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let (inhibit, pod) = (node.inhibit("a sale is open\nsince noon"), set.pod_name(node));
    set.release("box:2");
    post(&scene, &pod, "upgrade").ok();
    set.until_shows(node, &format!("Waiting: node {node} says not now: a sale is open (inhibit file test)"));
    assert_has(&scene.sh(format!("holdfast upgrade {pod} --wait --timeout 2s")).exits(3), "the requests stand");
    set.assert_kept(&pod);
    drop(inhibit);
    let pod = set.until_runs(node, "box:2");

    let _stale = node.inhibit("");
    set.release("box:3");
    assert_has(&scene.sh(format!("holdfast upgrade {pod} --force --wait --timeout 2m")).ok(), "replaced by");
    assert_has(&scene.events("UpgradeForced"), "admin forced");
    assert_has(&scene.sh("kubectl get events").ok(), "holdfast-pull-");
}

#[test]
fn force_passes_a_dead_agent() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let (pod, agent) = (set.pod_name(node), node.agent_pid());
    sh(format!("kill -STOP {agent}")).ok();
    let _thaw = Undo(format!("kill -CONT {agent} || true"));
    set.release("box:2");
    post(&scene, &pod, "upgrade").ok();
    set.until_shows(node, "or its agent");
    set.assert_kept(&pod);
    scene.sh(format!("holdfast upgrade till --node {node} --force")).ok();
    set.until_runs(node, "box:2");
}

#[test]
fn request_lapses_with_the_next_release_unless_it_is_for_the_latest() {
    let scene = Scene::with_nodes(2);
    let (set, [pinned, latest]) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[..]) else {
        unreachable!()
    };
    let (inhibits, pod) = ([pinned, latest].map(|node| node.inhibit("busy")), set.pod_name(pinned));
    set.release("box:3");
    scene.sh(format!("holdfast upgrade {pod}; holdfast upgrade ds/till --node {latest} --latest")).ok();
    set.release("box:2");
    set.until_shows(pinned, "Available: the request by admin lapsed");
    drop(inhibits);
    set.until_runs(latest, "box:2");
    set.assert_kept(&pod);
    assert_has(&scene.events("UpgradeLapsed"), "no longer the newest");
}

#[test]
fn suspension_outlives_the_pod_and_a_slip_is_reported() {
    let scene = Scene::with_nodes(2);
    let (set, [held, free]) = (Set::start(&scene, json!({STRATEGY: "auto", BUDGET: "1"})), &scene.nodes[..]) else {
        unreachable!()
    };
    let pod = set.pod_name(held);
    assert_eq!(post(&scene, &pod, "suspend").json()["status"]["phase"], "Suspended");
    set.release("box:2");
    assert_has(&scene.sh("holdfast rollout status daemonset/till --timeout 2m").ok(), "1 suspended");
    set.until_runs(free, "box:2");
    post(&scene, &pod, "upgrade").fails_with("resume it first");

    scene.sh(format!("kubectl delete pod {pod}")).ok();
    let successor = set.until_runs(held, "box:2");
    until_has(|| scene.events("UnplannedUpgrade"), "something other than Holdfast");
    set.release("box:1");
    set.until_runs(free, "box:1");
    set.until_shows(held, "Suspended: suspended by admin");
    set.assert_kept(&successor);
    scene.sh("holdfast resume till --all-nodes").ok();
    set.until_runs(held, "box:1");
}

#[test]
fn cloud_node_has_no_agent_and_is_not_asked() {
    let (scene, cloud) = (Scene::with_nodes(0), [Node("worker-1".into())]);
    let set = Set::start_on(&scene, &cloud, json!({STRATEGY: "auto"}));
    set.release("box:2");
    set.until_runs(&cloud[0], "box:2");
}

#[test]
fn commands_work_as_a_kubectl_plugin_for_people_and_for_scripts() {
    let scene = Scene::with_nodes(1);
    let (set, node) = (Set::start(&scene, json!({STRATEGY: "ota"})), &scene.nodes[0]);
    scene
        .sh("for name in kubectl-holdfast kubectl_complete-holdfast; do ln -s $(command -v holdfast) $HERE/$name; done")
        .ok();
    let plugin = |line: &str| scene.sh(format!("PATH=$HERE:$PATH; {line}"));
    let watch = plugin("kubectl holdfast status till --watch").spawn();
    until_has(|| watch.log(), "UpToDate");
    set.release("box:2");
    until_has(|| watch.log(), "Available");
    let elsewhere = "KUBECONFIG=/dev/null kubectl holdfast status --kubeconfig admin.kubeconfig --context lab";
    assert_eq!(plugin(&format!("{elsewhere} -n $NS -o json")).json()["items"][0]["status"]["node"], node.0);
    assert_has(&plugin(&format!("{elsewhere} -A -o yaml")).ok(), "daemonSet: holdfast-agent");
    assert_has(&plugin("kubectl holdfast rollout status ds/till --watch=false").exits(3), "AwaitingRequests");
    plugin("kubectl holdfast upgrade till").fails_with("say on which nodes");
    plugin("kubectl holdfast upgrade till --node nowhere").fails_with("no pod on node nowhere");
    assert_has(&plugin("kubectl __complete holdfast sus").ok(), "suspend");
    assert_has(&plugin("holdfast completion bash").ok(), "complete ");

    let on_terminal = format!(
        "script -qec 'stty cols 100; kubectl holdfast upgrade till -l kubernetes.io/hostname={node} --wait' /dev/null"
    );
    assert_has(&plugin(&on_terminal).env("TERM", "xterm").ok(), "█");
    set.until_runs(node, "box:2");
}
