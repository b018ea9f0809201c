//! Many installs in a row.

use crate::harness::*;

/// Nothing here waits, because `install` must not return before all of this works.
#[test]
fn thirty_fresh_installs_each_return_with_working_webhooks_and_api() {
    let mut invalid = DaemonSet::manifest_named("till", &[], json!({STRATEGY: "immediate"}));
    invalid["metadata"]["namespace"] = "default".into();
    let ports = node_ports(&sh("kubectl create -o json -f -").stdin(web_service("a")).json());

    for round in 1..=30 {
        sh(format!("holdfast install --image {} --gateway=false", image())).ok();

        call("POST", "/apis/apps/v1/namespaces/default/daemonsets", &invalid.to_string()).is(400, "is unknown");
        let renamed = sh("kubectl replace -o json -f -").stdin(web_service(&format!("port-{round}"))).json();
        assert_eq!(node_ports(&renamed), ports, "round {round}");
        try_read(&format!("{API}/pods")).unwrap();

        sh("holdfast uninstall --yes").ok();
    }
}
