//! Holdfast installed from the Helm chart, with Prometheus and `holdfast doctor`.

mod doctor;
mod helm;
mod monitoring;

use crate::harness::*;

const HELM: &str = "helm --namespace kube-system";

fn install(flags: &str) -> Shell {
    sh(format!("{HELM} upgrade --install holdfast $ROOT/manifests --set image={} --wait=legacy {flags}", image()))
}

/// Makes sure that Holdfast is installed from the chart.
fn installed(env: TestEnv) -> TestEnv {
    static INSTALLING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _installing = INSTALLING.lock();
    if sh(format!("{HELM} list --short")).ok() != "holdfast" {
        sh(format!("kubectl label --overwrite node edge-1 edge-2 {EDGE_LABEL}=true")).ok();
        install("").ok();
        wait_until_healthy();
    }
    env
}

/// Waits until `holdfast doctor` finds nothing wrong but the edge kubelets, for which this suite's kube-apiserver has no gateway.
#[track_caller]
fn wait_until_healthy() {
    let is_expected = |finding: &Value| finding["status"] == "ok" || finding["check"] == "kubelets";
    wait_for(crate::harness::doctor::findings, |findings| !findings.is_empty() && findings.iter().all(is_expected));
}
