//! `auto`.

use crate::harness::*;

#[test]
fn offline_node_blocks_nothing_keeps_its_pod_and_is_upgraded_on_return() {
    let scene = Scene::with_nodes(3);
    let (set, away) = (Set::start(&scene, json!({STRATEGY: "auto", BUDGET: "1"})), &scene.nodes[0]);
    let kept = set.pod_name(away);
    away.go_offline();
    set.release("box:2");
    let said = scene.sh("holdfast rollout status till --timeout 2m").ok();
    assert_has(said.lines().last().unwrap(), "CompleteWhereReachable: 2 of 3 nodes");
    set.assert_kept(&kept);
    set.until_shows(away, &format!("Waiting: node {away} is offline"));
    away.heal();
    scene.sh("holdfast rollout status till --all-nodes --timeout 2m").ok();
    set.until_runs(away, "box:2");
}

#[test]
fn release_that_crashes_stops_at_the_first_batch_and_an_undo_repairs_it() {
    let scene = Scene::with_nodes(2);
    let set = Set::start(&scene, json!({STRATEGY: "auto", BUDGET: "1"}));
    set.patch(json!({"containers": [{"name": "main", "image": "lab.local/box:2", "command": ["sh", "-c", "sleep 1; exit 1"]}]}));
    let (first, second) = set.until_first_turn();
    let spared = set.until_runs(second, "box:1");
    assert_has(&scene.sh("holdfast rollout status till --timeout 2m").exits(1), "Halted");
    until_has(|| scene.events("RolloutHalted"), &format!("on node {first}"));
    let halted = format!(r#"holdfast_rollout_halted{{daemonset="till",namespace="{}"}}"#, scene.namespace);
    assert_eq!(metric(&Server::leader().metrics(), &halted), 1.0);
    // Each restart makes it ready for a moment.
    until(|| set.pod(first), |pod| pod["status"]["containerStatuses"][0]["restartCount"].as_u64() >= Some(2));

    scene.sh("kubectl rollout undo daemonset/till").ok();
    set.until_runs(first, "box:1");
    set.until_rollout("Complete: 2 of 2");
    set.assert_kept(&spared);
}

#[test]
fn release_that_kills_the_network_stops_at_the_first_batch() {
    let scene = Scene::with_nodes(2);
    let set = Set::start(&scene, json!({STRATEGY: "auto", BUDGET: "1"}));
    scene.sh(r#"kubectl patch daemonset till -p '{"spec":{"minReadySeconds":8}}'"#).ok();
    set.release("box:2");
    let (first, second) = set.until_first_turn();
    let spared = set.until_runs(second, "box:1");
    set.until_runs(first, "box:2");
    first.cut();
    set.until_rollout(&format!("halted: on node {first}, it went offline before its new pod was proven"));
    set.assert_kept(&spared);
    first.heal();
    set.until_runs(second, "box:2");
}

fn seconds_since_readiness_changed(object: &Value) -> i64 {
    let changed = condition(object, "Ready")["lastTransitionTime"].as_str();
    let since = changed.map_or(jiff::Timestamp::now(), |time| time.parse().unwrap());
    jiff::Timestamp::now().duration_since(since).as_secs()
}

#[test]
fn broken_old_pod_is_replaced_beside_the_budget() {
    let scene = Scene::with_nodes(2);
    let [sound, broken] = &scene.nodes[..] else { unreachable!() };
    let mut manifest = Set::manifest(&scene.nodes, json!({STRATEGY: "auto", BUDGET: "1"}));
    manifest["spec"]["minReadySeconds"] = 3600.into();
    let main = &mut manifest["spec"]["template"]["spec"]["containers"][0];
    main["env"] = json!([{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
    main["readinessProbe"] =
        json!({"exec": {"command": ["sh", "-c", format!("[ $NODE$(cat /version) != {broken}1 ]")]}});
    scene.apply(&manifest);
    let set = Set::of(&scene);
    set.until_runs(sound, "box:1");
    // Until then the pod may only be starting, or its node only just back, and so it would take the one place.
    let ages = || [set.pod(broken), broken.object()].map(|it| seconds_since_readiness_changed(&it));
    until(ages, |ages| ages.iter().all(|age| *age > 30));
    set.release("box:2");
    set.until_runs(broken, "box:2");
    set.until_runs(sound, "box:2");
}

/// Refuses what `user` writes in the scene's namespace, so that this part of Kubernetes seems to be away.
fn mute(scene: &Scene, user: &str, resources: &[&str]) -> Undo {
    let name = &scene.namespace;
    let rule =
        json!({"apiGroups": ["*"], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": resources});
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    let policy = json!({
        "matchConstraints": {"namespaceSelector": here, "resourceRules": [rule]},
        "validations": [{"expression": format!("request.userInfo.username != '{user}'"), "message": "muted"}],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)] {
        let version = "admissionregistration.k8s.io/v1";
        scene.apply(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}));
    }
    Undo(format!("kubectl delete validatingadmissionpolicybinding,validatingadmissionpolicy {name}"))
}

#[test]
fn sound_pod_that_an_outage_left_not_ready_waits_for_the_budget() {
    let scene = Scene::with_nodes(2);
    let [first, away] = &scene.nodes[..] else { unreachable!() };
    let set = Set::start(&scene, json!({STRATEGY: "auto", BUDGET: "1"}));
    scene.sh(r#"kubectl patch daemonset till -p '{"spec":{"minReadySeconds":3600}}'"#).ok();
    let kept = set.pod_name(away);
    let _muted = mute(&scene, &format!("system:node:{away}"), &["pods/status"]);
    away.go_offline();
    // The same image, since a muted kubelet could not report a pull.
    set.patch(json!({"terminationGracePeriodSeconds": 2}));
    until_has(|| scene.events("UpgradeStarted"), &format!("on node {first}"));
    away.heal();
    until(|| away.is_ready(), |ready| *ready);
    // A pod that is broken would go after 30 s.
    until(|| seconds_since_readiness_changed(&away.object()), |age| *age > 35);
    set.assert_kept(&kept);
    assert!(!is_ready(&set.pod(away)));
    set.until_shows(away, "Waiting: waiting for its turn");
}

#[test]
fn node_whose_new_pod_never_comes_holds_the_budget_until_it_is_no_longer_selected() {
    let scene = Scene::with_nodes(2);
    let set = Set::start(&scene, json!({STRATEGY: "auto", BUDGET: "1", "holdfast.dev/paused": "true"}));
    set.patch(json!({"terminationGracePeriodSeconds": 2}));
    set.until_rollout("Paused");
    let controller = "system:serviceaccount:kube-system:daemon-set-controller";
    let _muted = mute(&scene, controller, &["pods", "daemonsets/status"]);
    let probe = format!("kubectl run probe --image none --dry-run=server --as {controller} 2>&1");
    until_has(|| scene.sh(&probe).run().out, "muted");

    set.annotate("holdfast.dev/paused-");
    let (first, second) = set.until_first_turn();
    let spared = set.until_runs(second, "box:1");
    std::thread::sleep(std::time::Duration::from_secs(35));
    set.assert_kept(&spared);

    let _untaint = Undo(format!("kubectl taint node {first} retired-"));
    scene.sh(format!("kubectl taint node {first} retired:NoSchedule")).ok();
    until_has(|| scene.events("UpgradeStarted"), &format!("deleted pod {spared}"));
}

#[test]
fn canary_goes_first_and_the_rest_wait_for_its_soak_the_pause_and_their_window() {
    let scene = Scene::with_nodes(2);
    let [rest, canary] = &scene.nodes[..] else { unreachable!() };
    let hour = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).hour();
    let window = format!("{:02}:00-{:02}:00", hour, (hour + 2) % 24);
    scene
        .sh(format!(
            "kubectl label node {canary} ring=canary; kubectl annotate node {rest} holdfast.dev/time-zone=Asia/Tokyo"
        ))
        .ok();
    let annotations = json!({
        STRATEGY: "auto", BUDGET: "100%", "holdfast.dev/paused": "true", "holdfast.dev/maintenance-window": window,
        "holdfast.dev/wave-label": "ring", "holdfast.dev/waves": "canary", "holdfast.dev/wave-soak": "1h",
    });
    let set = Set::start(&scene, annotations);
    let pods = [rest, canary].map(|node| set.pod_name(node));
    set.release("box:2");
    set.until_rollout("Paused");
    set.assert_kept(&pods[1]);

    set.annotate("holdfast.dev/paused-");
    set.until_runs(canary, "box:2");
    set.until_rollout("wave \"canary\" soaks until");
    set.annotate("holdfast.dev/wave-soak=1s");
    set.until_shows(rest, "waiting for a maintenance window, in Asia/Tokyo time");
    set.assert_kept(&pods[0]);
    scene.sh(format!("kubectl annotate node {rest} holdfast.dev/time-zone-")).ok();
    set.until_runs(rest, "box:2");
}
