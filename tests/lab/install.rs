//! `install`, `uninstall` and `kubectl apply -k`.

use crate::harness::*;

#[test]
fn second_install_changes_nothing_and_a_dry_run_prints_what_is_there() {
    let _scene = Scene::with_nodes(0);
    let said = sh("holdfast install").exits(0);
    assert!(!said.contains("created") && !said.contains("changed") && !said.contains("deleted"), "{said}");
    sh("holdfast install --dry-run | kubectl diff --server-side --field-manager holdfast-install -f -").ok();
    assert_has(
        &sh("KUBECONFIG=/dev/null holdfast install --dry-run --image example/holdfast:1").ok(),
        "kind: APIService",
    );
    sh("holdfast install --tunnel-address https://tunnel.example").fails_with("is a URL");
}

#[test]
fn uninstall_leaves_nothing_even_with_a_node_offline_and_kustomize_installs_again() {
    let scene = Scene::alone();
    let (set, node) = (Set::start_on(&scene, &scene.nodes[..1], json!({STRATEGY: "ota"})), &scene.nodes[0]);
    let _reinstall = scene.reinstall_afterwards();
    set.release("box:2");
    scene.sh("holdfast suspend till --all-nodes").ok();
    scene.nodes[1].cut();
    let said = scene.sh("holdfast uninstall").exits(0);
    assert_has(&said, "till stays on OnDelete");
    assert_has(&said, "going on, since there is no terminal");
    let kinds = "namespaces,nodes,pods,daemonsets,clusterroles,clusterrolebindings,roles,rolebindings,apiservices,\
        mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let left = || {
        sh(format!(
            "kubectl get {kinds} -A -o yaml | grep -E 'name: .*holdfast|holdfast.dev/|PodNeedUpgrade|RolledOut'"
        ))
        .run()
        .out
    };
    until(left, String::is_empty);
    sh("holdfast uninstall --yes").ok();
    scene.sh("holdfast status").fails_with("not installed");
    scene.nodes[1].heal();

    let (repository, tag) =
        image().rsplit_once(':').map(|(repository, tag)| (repository.to_owned(), tag.to_owned())).unwrap();
    let overlay =
        json!({"resources": ["manifests"], "images": [{"name": "holdfast", "newName": repository, "newTag": tag}]});
    scene.sh("cp -r $ROOT/manifests $HERE; cat >$HERE/kustomization.yaml; kubectl apply -k $HERE").stdin(overlay).ok();
    set.until_shows(node, "Available");
    let bundle = || sh("kubectl get apiservice v1.holdfast.dev -o jsonpath={.spec.caBundle}").ok();
    let before = bundle();
    scene
        .sh("kubectl diff -k $HERE; kubectl apply -k $HERE; holdfast upgrade till --all-nodes --wait --timeout 2m")
        .ok();
    assert_eq!(bundle(), before);
}
