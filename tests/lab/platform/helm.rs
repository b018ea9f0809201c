//! The chart.

use super::{HELM, install, scene, until_well};
use crate::harness::*;

fn objects(line: &str) -> Vec<Value> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&sh(line).ok()).unwrap();
    objects.sort_by_key(|object| {
        [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]].map(text)
    });
    objects
}

#[test]
fn chart_holds_the_objects_of_holdfast_install_and_refuses_wrong_values() {
    let template = format!("{HELM} template $ROOT/manifests --kube-version 1.34.0");
    let every_value = "--set replicas=3,tunnelAddress=t.example:443,tlsSecret=own,portRecord=true,nodePortMemory=1h \
        --set 'allowPorts={9100,9256},serverNodes={a,b}' \
        --set machines.provider=https://cmdb.example,machines.idPrefix=metal://,machines.dryRun=true";
    let every_flag = "--replicas 3 --tunnel-address t.example:443 --tls-secret own --port-record --node-port-memory 1h \
        --allow-ports 9100,9256 --server-nodes a,b \
        --machine-provider https://cmdb.example --machine-id-prefix metal:// --machine-dry-run";
    for (values, flags) in [("", ""), (every_value, every_flag)] {
        let charted = objects(&format!("{template} --set image=x:1 {values}"));
        let installed = objects(&format!("KUBECONFIG=/dev/null holdfast install --dry-run --image x:1 {flags}"));
        assert_eq!(charted.len(), installed.len());
        charted.iter().zip(&installed).for_each(|(charted, installed)| assert_eq!(charted, installed));
        // A default that is left out inside an atomic list makes a second applier conflict.
        let mut webhooks = charted.iter().filter_map(|object| object["webhooks"].as_array()).flatten();
        assert_eq!(webhooks.find(|webhook| webhook["rules"][0]["scope"].is_null()), None);
    }
    let all = objects(&format!("{template} --set image=x:1,monitoring.enabled=true"));
    assert!(objects("kubectl kustomize $ROOT/manifests/monitoring").iter().all(|object| all.contains(object)));
    assert_has(&sh("helm show chart $ROOT/manifests").ok(), concat!("appVersion: ", env!("CARGO_PKG_VERSION")));
    sh(&template).fails_with("set image");
    for wrong in ["replica=3", "replicas=0", "tunnelAddress=https://t.example", "'allowPorts={10351}'"] {
        sh(format!("{template} --set image=x:1 --set {wrong}")).fails_with("schema");
    }
}

/// One story, since each part needs the whole lab and the last leaves it empty.
#[test]
fn upgrade_passes_an_offline_node_and_keeps_the_ca_and_the_cluster_restarts_from_cold_and_uninstall_leaves_nothing() {
    let scene = scene(None);
    let trust = "kubectl -n holdfast-system get secret/holdfast-ca apiservice/v1.holdfast.dev \
        {mutating,validating}webhookconfiguration/holdfast -o 'jsonpath={..caBundle} {..ca\\.crt}'";
    let (before, away) = (sh(trust).ok(), &scene.nodes[0]);
    away.go_offline();
    install(&format!("--set 'allowPorts={{{}}}'", fastrand::u16(20_000..30_000))).ok();
    let status = "holdfast -n holdfast-system rollout status holdfast-agent --timeout 2m";
    assert_has(&sh(status).ok(), "CompleteWhereReachable");
    sh(format!("{HELM} get manifest holdfast | kubectl diff --server-side -f -")).ok();

    away.heal();
    sh("lab blackout").ok();
    until(|| sh(format!("{status} --all-nodes")).run(), |output| output.code == 0);
    until_well();
    assert_eq!(sh(trust).ok(), before);

    sh(format!("{HELM} uninstall holdfast; holdfast uninstall --yes")).ok();
    let kinds = "namespaces,clusterroles,clusterrolebindings,apiservices,{mutating,validating}webhookconfigurations";
    assert_eq!(sh(format!("for kinds in {kinds}; do kubectl get $kinds -o name; done | grep holdfast")).run().out, "");
    sh("holdfast doctor").fails_with("not installed");
    // With no agents, there are none to wait for.
    sh("kubectl label nodes --all openyurt.io/is-edge-worker-").ok();
}
