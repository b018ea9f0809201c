//! The command line, where it needs a cluster but no container.

use crate::harness::*;

#[test]
fn commands_work_as_a_kubectl_plugin_for_people_and_for_scripts() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    env.sh("for name in kubectl-holdfast kubectl_complete-holdfast; do ln -s $(command -v holdfast) $HERE/$name; done")
        .ok();
    let plugin = |line: &str| env.sh(format!("PATH=$HERE:$PATH; {line}"));
    let watch = plugin("kubectl holdfast status till --watch").spawn();
    watch.wait_for_log("UpToDate");
    till.set_image("box:2");
    watch.wait_for_log("Available");
    let elsewhere = "KUBECONFIG=/dev/null kubectl holdfast status --kubeconfig admin.kubeconfig --context lab";
    assert_eq!(plugin(&format!("{elsewhere} -n $NS -o json")).json()["items"][0]["status"]["node"], node.0);
    assert_has(&plugin(&format!("{elsewhere} -A -o yaml")).ok(), "daemonSet: holdfast-agent");
    assert_has(&plugin("kubectl holdfast rollout status ds/till --watch=false").exits(3), "AwaitingRequests");
    plugin("kubectl holdfast upgrade till").fails_with("choose its nodes with");
    plugin("kubectl holdfast upgrade till --node nowhere").fails_with("no pod on node nowhere");
    assert_has(&plugin("kubectl __complete holdfast sus").ok(), "suspend");
    assert_has(&plugin("holdfast completion bash").ok(), "complete ");

    let on_terminal = format!(
        "script -qec 'stty cols 100; kubectl holdfast upgrade till -l kubernetes.io/hostname={node} --wait' /dev/null"
    );
    assert_has(&plugin(&on_terminal).env("TERM", "xterm").ok(), "█");
    till.wait_for_image(node, "box:2");
}

#[test]
fn node_names_ignore_letter_case() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0].0;
    let upper_case = node.to_uppercase();
    let _till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));

    for command in ["upgrade till --dry-run --node", "suspend till --node", "resume till --node", "autonomy off"] {
        assert_has(&env.sh(format!("holdfast {command} {upper_case}")).ok(), node);
        assert_has(&env.sh(format!("holdfast {command} node/{node}")).ok(), node);
    }
    env.sh(format!("holdfast revert --dry-run --nodes {upper_case}")).ok();
    let objects = env.sh("holdfast install --dry-run --image lab.local/holdfast:1 --server-nodes Worker-1").ok();
    assert_has(&objects, "server-nodes: worker-1");
}

#[test]
fn flags_reject_white_space_between_digits() {
    let env = TestEnv::with_nodes(0);
    for flag in [
        "autonomy on edge-1 --duration",
        "rollout status till --timeout",
        "upgrade till-1 --wait --timeout",
        "upgrade till-1 --revision",
        "install --dry-run --timeout",
        "install --dry-run --node-port-memory",
        "convert --dry-run --cache-timeout",
        "revert --dry-run --timeout",
    ] {
        env.sh(format!("holdfast {flag} '1 5m'")).fails_with("white space between two digits");
    }
    let objects = env.sh("holdfast install --dry-run --image lab.local/holdfast:1 --node-port-memory 1d").ok();
    assert_has(&objects, "node-port-memory: 1d");
}

#[test]
fn stored_budget_with_a_split_number_does_not_block_other_changes() {
    let env = TestEnv::with_nodes(0);
    env.apply(&DaemonSet::manifest(&[], json!({STRATEGY: "auto"})));
    // The status subresource passes no webhook.
    let stored = json!({"metadata": {"annotations": {BUDGET: "1 0"}}});
    env.sh(format!("kubectl patch daemonset till --subresource=status -p '{stored}'")).ok();

    assert_has(&env.sh("kubectl annotate daemonset till holdfast.dev/paused=true").exits(0), "between two digits");
    env.sh(format!("kubectl annotate --overwrite daemonset till {BUDGET}='2 0'")).fails_with("between two digits");
}

#[test]
fn prechecks_report_every_problem_at_once() {
    let env = TestEnv::with_nodes(0);
    env.sh("kubectl create deployment yurt-manager --image lab.local/box:1
        kubectl create clusterrolebinding $NS --clusterrole system:kube-scheduler --user looker")
        .ok();
    let flags = "convert --yes --cloud-nodes edge-1,nowhere --edge-nodes edge-1 --tunnel-address http://x";
    let said = sh(format!("holdfast {flags}")).exits(1);
    for problem in [
        "names no Node of this cluster: nowhere",
        "both as a cloud node and as an edge node: edge-1",
        "no cloud node is left",
        "OpenYurt's Deployment",
        "is a URL",
    ] {
        assert_has(&said, problem);
    }
    let said = sh(format!("lab user looker /CN=looker; holdfast --kubeconfig looker.kubeconfig {flags}")).exits(1);
    assert!(said.contains("you lack the RBAC permissions to patch nodes") && said.contains("nowhere"), "{said}");
}

#[test]
fn team_with_the_edit_role_upgrades_by_node_selector_and_checks_its_namespace() {
    let env = TestEnv::with_nodes(2);
    let [canary, other] = &env.nodes[..] else { unreachable!() };
    let till = DaemonSet::start(&env, json!({STRATEGY: "ota"}));
    let untouched = till.pod_name(other);
    env.sh(format!(
        "lab user $NS /CN=$NS
        kubectl create rolebinding team --clusterrole edit --user $NS
        kubectl label node {canary} ring=$NS"
    ))
    .ok();
    let as_team = |command: &str| env.sh(format!("holdfast --kubeconfig $NS.kubeconfig -n $NS {command}"));
    env.sh("kubectl --kubeconfig $NS.kubeconfig get nodes").fails_with("Forbidden");

    till.set_image("box:2");
    as_team("upgrade till --node-selector 'ring in ('$NS')' --wait --timeout 2m").ok();
    till.wait_for_image(canary, "box:2");
    till.wait_for_status(other, "Available");
    till.assert_not_deleted(&untouched);
    as_team("upgrade till --node-selector 'ring in ('").fails_with("unable to parse requirement");
    as_team("upgrade till --node-selector ring=nowhere").fails_with("no pod on any of the selected nodes");

    assert_has(&as_team("doctor").ok(), &format!("only the namespace {} was checked", env.namespace));
    // The status subresource passes no webhook.
    let invalid = json!({"metadata": {"annotations": {BUDGET: "some"}}});
    env.sh(format!("kubectl patch daemonset till --subresource=status -p '{invalid}'")).ok();
    as_team("doctor").fails_with("is not a whole number");
}
