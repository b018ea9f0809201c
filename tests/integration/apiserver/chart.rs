//! The Helm chart renders what `holdfast install` does.

use crate::harness::*;

fn objects(command: &str) -> Vec<Value> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&sh(command).ok()).unwrap();
    objects.sort_by_key(|object| {
        [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]].map(Value::to_string)
    });
    objects
}

fn server_pod(objects: &[Value]) -> &Value {
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    &deployment["spec"]["template"]["spec"]
}

#[test]
fn chart_holds_the_objects_of_holdfast_install_and_rejects_wrong_values() {
    let template = "helm --namespace kube-system template $ROOT/manifests --kube-version 1.34.0";
    let every_value = "--set replicas=3,tunnelAddress=t.example:443,tlsSecret=own,portRecord=true,nodePortMemory=1h,serverMemoryLimit=1Gi \
        --set imagePullSecret=registry,tunnelService.type=LoadBalancer --set-json 'tunnelService.annotations={\"a\":\"<1,2>\"}' \
        --set 'allowPorts={9100,9256},serverNodes={a,b}' \
        --set machines.provider=https://cmdb.example,machines.idPrefix=metal://,machines.dryRun=true";
    let every_flag = "--replicas 3 --tunnel-address t.example:443 --tls-secret own --port-record --node-port-memory 1h \
        --image-pull-secret registry --tunnel-service-type LoadBalancer --tunnel-service-annotations 'a=<1,2>' \
        --allow-ports 9100,9256 --server-nodes a,b --server-memory-limit 1Gi \
        --machine-provider https://cmdb.example --machine-id-prefix metal:// --machine-dry-run";
    let kustomized = objects("kubectl kustomize $ROOT/manifests");
    let (pod, container) = (server_pod(&kustomized), &server_pod(&kustomized)["containers"][0]);
    assert_eq!(container["resources"]["limits"]["memory"], "512Mi");
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    assert_eq!(pod["securityContext"]["runAsNonRoot"], true);
    for (values, flags, memory) in
        [("", "", "512Mi"), (every_value, every_flag, "1Gi"), ("--set gateway=false", "--gateway=false", "512Mi")]
    {
        let charted = objects(&format!("{template} --set image=x:1 {values}"));
        let installed = objects(&format!("KUBECONFIG=/dev/null holdfast install --dry-run --image x:1 {flags}"));
        assert_eq!(charted.len(), installed.len());
        charted.iter().zip(&installed).for_each(|(charted, installed)| assert_eq!(charted, installed));
        assert_eq!(server_pod(&charted)["containers"][0]["resources"]["limits"]["memory"], memory);
        // A default that is left out inside an atomic list makes a second applier conflict.
        let mut webhooks = charted.iter().filter_map(|object| object["webhooks"].as_array()).flatten();
        assert_eq!(webhooks.find(|webhook| webhook["rules"][0]["scope"].is_null()), None);
    }
    let all = objects(&format!("{template} --set image=x:1,monitoring.enabled=true"));
    assert!(objects("kubectl kustomize $ROOT/manifests/monitoring").iter().all(|object| all.contains(object)));
    assert_has(&sh("helm show chart $ROOT/manifests").ok(), concat!("appVersion: ", env!("CARGO_PKG_VERSION")));
    sh(template).fails_with("set image");
    for wrong in ["replica=3", "replicas=0", "tunnelAddress=https://t.example", "'allowPorts={10351}'"] {
        sh(format!("{template} --set image=x:1 --set {wrong}")).fails_with("schema");
    }
}
