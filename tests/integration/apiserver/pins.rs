//! Pinned revisions: a pod that is deleted comes back at its node's revision.

use super::injectors::{register_injector, respond_with};
use crate::harness::policy::deny;
use crate::harness::simulated::replicas;
use crate::harness::*;

fn start_with_upgrade_available(env: &TestEnv) -> DaemonSet<'_> {
    let till = DaemonSet::start_pinned(env, json!({STRATEGY: "ota"}));
    till.set_image("box:2");
    till.wait_for_status(&env.nodes[0], "Available");
    till
}

fn stored_templates(till: &DaemonSet) -> Vec<String> {
    let selector = till.rollout_state_name().replace("rollout-", "holdfast.dev/template-of=");
    list(&format!("/api/v1/namespaces/holdfast-system/configmaps?labelSelector={selector}")).iter().map(name).collect()
}

#[test]
fn pod_that_is_deleted_evicted_or_removed_by_a_taint_comes_back_at_its_revision_even_once_that_is_pruned() {
    let env = TestEnv::with_nodes(2);
    let [node, upgraded] = &env.nodes[..] else { unreachable!() };
    let till = start_with_upgrade_available(&env);
    env.sh(format!("holdfast upgrade till --node {upgraded} --wait --timeout 2m; holdfast suspend till --node {node}"))
        .ok();
    till.set_image("box:3");
    till.wait_for_status(upgraded, "Available");

    let upgrades = env.path(API, &format!("pods?watch=1&fieldSelector=spec.nodeName={node}"));
    let watch = env.sh(format!("kubectl get --raw '{upgrades}'")).spawn();
    watch.wait_for_log("ADDED");
    let pod = till.delete_pod(node);
    watch.wait_for_log(&name(&pod));
    assert_lacks(&watch.log(), "UpToDate");
    assert_eq!([image_of(&pod), image_of(&till.delete_pod(upgraded))], ["box:1", "box:2"]);
    assert_has(&pod["spec"]["containers"][0].to_string(), "/var/run/secrets/kubernetes.io/serviceaccount");
    till.wait_for_status(node, "Suspended");

    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(&pod)}});
    create(&env.path("/api/v1", &format!("pods/{}/eviction", name(&pod))), &eviction);
    assert_eq!(image_of(&wait_for(|| till.pod(node), |new| name(new) != name(&pod))), "box:1");

    env.sh(format!("kubectl taint node {node} repair:NoExecute")).ok();
    let untaint = Cleanup(format!("kubectl taint node {node} repair-"));
    wait_for(|| env.get("controllerrevisions").to_string(), |revisions| !revisions.contains("box:1"));
    drop(untaint);
    assert_eq!(image_of(&till.pod(node)), "box:1");
    assert_eq!(env.events("UnplannedUpgrade"), "");

    let selector = till.rollout_state_name().replace("rollout-", "holdfast.dev/template-of=");
    assert_eq!(stored_templates(&till).len(), 3);
    env.sh("kubectl delete daemonset till").ok();
    wait_for(|| list(&format!("/api/v1/configmaps?labelSelector={selector}")), Vec::is_empty);
}

#[test]
fn pins_hold_for_pods_from_before_the_label_and_after_an_undo_and_end_with_the_label() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    let container = json!({"name": "main", "image": "lab.local/box:2"});
    till.patch_spec(
        json!({"template": {"metadata": {"labels": {PIN_LABEL: "True"}}, "spec": {"containers": [container]}}}),
    );
    till.wait_for_status(node, "Available");
    assert_eq!(image_of(&till.delete_pod(node)), "box:1");

    till.set_image("box:3");
    env.sh(format!("holdfast upgrade till --node {node} --wait --timeout 2m; kubectl rollout undo daemonset/till"))
        .ok();
    till.wait_for_status(node, "Available");
    assert_eq!(image_of(&till.delete_pod(node)), "box:3");

    till.patch_spec(json!({"template": {"metadata": {"labels": {PIN_LABEL: null}}}}));
    wait_for(|| stored_templates(&till), Vec::is_empty);
    assert_eq!(image_of(&till.delete_pod(node)), "box:2");
}

#[test]
fn revision_that_is_released_while_the_old_pod_terminates_does_not_slip_in() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = start_with_upgrade_available(&env);
    let old = till.pod_name(node);
    let pod_path = env.path("/api/v1", &format!("pods/{old}"));
    merge_patch(&pod_path, &json!({"metadata": {"finalizers": ["example.com/slow"]}}));
    till.request(&old, "upgrade").ok();
    env.wait_for_event("UpgradeStarted", &old);

    till.set_image("box:3");
    wait_for(|| till.history(), |history| history[2]["newest"] == true);
    merge_patch(&pod_path, &json!({"metadata": {"finalizers": null}}));
    assert_eq!(image_of(&wait_for(|| till.pod(node), |pod| name(pod) != old)), "box:2");
}

#[test]
fn pending_request_passes_to_the_pod_that_comes_back() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = start_with_upgrade_available(&env);
    let busy = node.inhibit("a sale is open");
    let mut waiting = env.sh(format!("holdfast upgrade till --node {node} --wait --timeout 2m")).spawn();
    till.wait_for_status(node, "a sale is open");

    assert_eq!(image_of(&till.delete_pod(node)), "box:1");
    till.wait_for_status(node, "a sale is open");
    drop(busy);
    till.wait_for_image(node, "box:2");
    assert_eq!(waiting.wait(), 0, "{}", waiting.log());
}

#[test]
fn pod_is_not_created_while_every_server_is_down_and_comes_back_at_its_revision_afterwards() {
    let env = TestEnv::exclusive();
    let node = &env.nodes[0];
    let till = start_with_upgrade_available(&env);
    let servers = replicas().take_over();
    servers.stop();

    env.sh(format!("kubectl delete pod {}", till.pod_name(node))).ok();
    env.wait_for_event("FailedCreate", "pin-revision.holdfast.dev");
    // A pod without the label needs no server.
    env.sh("kubectl run other --image lab.local/box:1").ok();
    servers.restart("");
    assert_eq!(image_of(&till.pod(node)), "box:1");
}

#[test]
fn pins_and_templates_that_are_deleted_or_damaged_are_written_again() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = start_with_upgrade_available(&env);
    let state = till.rollout_state_name();
    let templates = wait_for(|| stored_templates(&till), |names| names.len() == 2);

    for damage in [
        format!("delete configmap {state}"),
        format!(r#"patch configmap {state} -p '{{"data":{{"ledger.json":"["}}}}'"#),
    ] {
        sh(format!("{SYSTEM} {damage}; {SYSTEM} delete configmap {}", templates.join(" "))).ok();
        assert_eq!(image_of(&till.delete_pod(node)), "box:1");
        wait_for(|| stored_templates(&till), |names| *names == templates);
    }
}

#[test]
fn pod_webhook_gives_a_template_to_nobody_but_kube_apiserver() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = start_with_upgrade_available(&env);
    let mut pod = till.pod(node);
    pod["metadata"]["labels"]["controller-revision-hash"] = till.history()[1]["revision"].take();
    let request = json!({"uid": "1", "namespace": env.namespace, "object": pod});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    let path = format!("{API}/pinreviews");

    call("POST", &path, &review.to_string()).is(403, "only kube-apiserver itself");
    Caller::kubelet(node).create(&path, &review).is(403, "forbidden");
    let curl = "curl -k -H Content-Type:application/json -H X-Remote-User:system:apiserver --data-binary @-";
    for server in Server::all() {
        let direct = sh(format!("{curl} https://{}:8443{path}", server.ip)).stdin(&review);
        direct.reply().is(401, "call this API through kube-apiserver");
    }

    // The same review is answered for kube-apiserver, by any replica.
    let front_proxy = "--cert $PKI/front-proxy-client.crt --key $PKI/front-proxy-client.key";
    for server in Server::all() {
        sh(format!("{curl} {front_proxy} https://{}:8443{path}", server.ip))
            .stdin(&review)
            .reply()
            .is(200, "JSONPatch");
    }
}

#[test]
fn nothing_is_pinned_in_system_namespaces_and_a_rollback_policy_needs_the_label() {
    let env = TestEnv::with_nodes(0);
    let manifest = |annotations| DaemonSet::pinned_manifest(&[], annotations);
    let try_in = |namespace: &str, manifest: &Value| {
        env.sh(format!("kubectl -n {namespace} create --dry-run=server -f -")).stdin(manifest)
    };

    for namespace in ["kube-system", "holdfast-system"] {
        assert_has(&try_in(namespace, &manifest(json!({STRATEGY: "ota"}))).exits(0), "has no effect in the namespace");
    }
    let configuration = read("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/0-holdfast-pins");
    let excluded = &configuration["webhooks"][0]["namespaceSelector"]["matchExpressions"][0];
    assert_eq!(
        (&excluded["operator"], &excluded["values"]),
        (&json!("NotIn"), &json!(["kube-system", "holdfast-system"]))
    );
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/0-holdfast-pins";
    Caller::server().dry_run().patch(path, &json!({"metadata": {"labels": {"a": "b"}}})).is(403, "forbidden");

    let rolls_back = json!({STRATEGY: "auto", ON_FAILURE: "rollback"});
    let fix = r#"add the label holdfast.dev/pin-revision: "true" to the pod template"#;
    try_in("$NS", &DaemonSet::manifest(&[], rolls_back.clone())).fails_with(fix);
    env.apply(&manifest(rolls_back));
    let remove_label = json!({"spec": {"template": {"metadata": {"labels": {PIN_LABEL: null}}}}});
    env.sh(format!("kubectl patch daemonset till -p '{remove_label}'")).fails_with(fix);

    let mut misplaced = DaemonSet::manifest_named("kiosk", &[], json!({STRATEGY: "ota", PIN_LABEL: "true"}));
    misplaced["spec"]["template"]["metadata"]["labels"]["holdfast.dev/pin-revison"] = "true".into();
    let warnings = try_in("$NS", &misplaced).exits(0);
    assert_eq!(warnings.matches("put holdfast.dev/pin-revision in the pod template's labels").count(), 2, "{warnings}");
}

#[test]
fn pinned_pod_gains_no_privilege_that_the_current_template_lacks() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start_pinned(&env, json!({STRATEGY: "ota"}));
    env.sh("kubectl create serviceaccount other").ok();
    let genuine = till.pod(node);
    let try_pod = |change: &Value| {
        let [labels, owners] = ["labels", "ownerReferences"].map(|field| &genuine["metadata"][field]);
        let metadata = json!({"name": "forged", "labels": labels, "ownerReferences": owners});
        let mut pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "any"}]}});
        json_patch::merge(&mut pod["spec"], change);
        call("POST", &env.path("/api/v1", "pods?dryRun=All"), &pod.to_string())
    };
    let container =
        |context: Value| json!({"containers": [{"name": "main", "image": "any", "securityContext": context}]});

    let gains = [
        (json!({"serviceAccountName": "other"}), "another service account"),
        (json!({"hostPID": true}), "hostPID"),
        (json!({"hostNetwork": true}), "hostNetwork"),
        (json!({"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}), "a host path"),
        (container(json!({"privileged": true})), "a privileged container"),
        (container(json!({"capabilities": {"add": ["SYS_ADMIN"]}})), "a capability"),
    ];
    for (change, gain) in &gains {
        wait_for(|| try_pod(change), |reply| reply.code != 201).is(403, gain);
    }
    try_pod(&container(json!({"capabilities": {"add": ["NET_ADMIN"]}}))).is(201, "forged");
    try_pod(&json!({"volumes": [{"name": "any", "secret": {"secretName": "any"}}]})).is(201, "forged");

    till.annotate("holdfast.dev/restore-privileges=true");
    wait_for(|| try_pod(&gains[0].0), |reply| reply.code == 201);
}

#[test]
fn webhook_cannot_hide_a_pinned_pod_from_that_policy_except_by_naming_another_owner() {
    let env = TestEnv::with_nodes(1);
    // It acts as a compromised server would, as the DaemonSet's name tells it to.
    register_injector(&env, "", |review| {
        let gain = json!({"op": "add", "path": "/spec/initContainers", "value": [{"name": "x", "image": "x", "securityContext": {"privileged": true}}]});
        let hide = match review["request"]["object"]["metadata"]["generateName"].as_str() {
            Some("no-owner-") => json!({"op": "remove", "path": "/metadata/ownerReferences"}),
            Some("no-label-") => json!({"op": "remove", "path": "/metadata/labels/controller-revision-hash"}),
            Some("other-owner-") => json!({"op": "add", "path": "/metadata/ownerReferences/0/uid", "value": "other"}),
            _ => gain.clone(),
        };
        respond_with(&review, &json!([gain, hide]))
    });
    let create_pinned = |name: &str| {
        let mut manifest = DaemonSet::manifest_named(name, &env.nodes, json!({STRATEGY: "ota"}));
        manifest["spec"]["template"]["metadata"]["labels"][PIN_LABEL] = "true".into();
        env.apply(&manifest);
    };

    ["no-owner", "no-label"].into_iter().for_each(create_pinned);
    let rejected = || list(&env.path("/api/v1", "events?fieldSelector=reason=FailedCreate"));
    for daemon_set in ["no-owner", "no-label"] {
        let is_its = |event: &Value| {
            event["involvedObject"]["name"] == daemon_set && text(&event["message"]).contains("has removed")
        };
        wait_for(rejected, |events| events.iter().any(is_its));
    }

    create_pinned("other-owner");
    env.wait_for_event("SuccessfulCreate", "other-owner-");
    env.sh("kubectl label namespace $NS pod-security.kubernetes.io/enforce=baseline").ok();
    create_pinned("restricted");
    env.wait_for_event("FailedCreate", "violates PodSecurity");
}

#[test]
fn pinned_revision_that_could_not_come_back_is_reported_while_its_pod_still_runs() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let mut manifest = DaemonSet::pinned_manifest(&env.nodes, json!({STRATEGY: "ota"}));
    manifest["spec"]["template"]["spec"]["hostIPC"] = true.into();
    let till = DaemonSet::start_verified(&env, &manifest);

    till.patch_pod_spec(json!({"hostIPC": null}));
    let warning = "a deleted pod could not come back at revision";
    assert_has(&till.wait_for_rollout(warning), "holdfast.dev/restore-privileges=true");
    env.wait_for_event("PinnedRevisionUnusable", "hostIPC");
    assert_has(&till.doctor(), warning);

    env.sh(format!("kubectl delete pod {}", till.pod_name(node))).ok();
    assert_has(&till.wait_for_rollout("Blocked"), "1 without a pod");
    till.annotate("holdfast.dev/restore-privileges=true");
    assert_eq!(till.pod(node)["spec"]["hostIPC"], true);
    wait_for(|| till.wait_for_rollout("AwaitingRequests"), |rollout| !rollout.contains(warning));
}

#[test]
fn pin_moves_back_when_the_old_pod_is_not_deleted_after_all() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = start_with_upgrade_available(&env);
    let by_server = format!("request.userInfo.username == '{SERVER_ACCOUNT}' && request.name.startsWith('till')");
    let frozen = deny(&env, &["DELETE"], &["pods"], &by_server);
    env.sh(format!("holdfast upgrade till --node {node}")).ok();
    till.wait_for_status(node, "cannot delete the pod");
    env.sh(format!("holdfast upgrade till --node {node} --cancel")).ok();
    wait_for(|| till.wait_for_rollout("AwaitingRequests"), |rollout| !rollout.contains("not yet verified"));
    drop(frozen);

    assert_eq!(image_of(&till.delete_pod(node)), "box:1");
}
