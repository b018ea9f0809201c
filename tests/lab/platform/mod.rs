//! What a platform team brings: Helm, Prometheus, other clients, and things that break. `hack/test platform` runs these.

mod doctor;
mod helm;
mod monitoring;

use crate::harness::*;

const HELM: &str = "helm --namespace kube-system";

fn install(flags: &str) -> Shell {
    sh(format!("{HELM} upgrade --install holdfast $ROOT/manifests --set image={} --wait=legacy {flags}", image()))
}

/// `None` for the whole lab. Holdfast is installed from the chart.
fn scene(nodes: Option<usize>) -> Scene {
    let scene = nodes.map_or_else(Scene::alone, Scene::with_nodes);
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = TURN.lock();
    if sh(format!("{HELM} status holdfast")).run().code != 0 {
        sh("kubectl get nodes -o name | grep edge- | xargs -I{} kubectl label --overwrite {} openyurt.io/is-edge-worker=true").ok();
        install("").ok();
        until_well();
    }
    scene
}

/// The lab's edge kubelets cannot be reached, since this suite runs no gateway.
#[track_caller]
fn until_well() {
    let is_well = |finding: &Value| finding["status"] == "ok" || finding["check"] == "kubelets";
    until(doctor::findings, |findings| !findings.is_empty() && findings.iter().all(is_well));
}

#[test]
fn official_python_client_lists_watches_and_patches() {
    let scene = scene(Some(1));
    let set = Set::start(&scene, json!({STRATEGY: "ota"}));
    set.release("box:2");
    set.until_shows(&scene.nodes[0], "Available");
    let phases = scene.sh("$LAB_TOOLS/python/bin/python $ROOT/tests/lab/platform/client.py $NS").ok();
    assert!(phases.starts_with("Available") && phases.ends_with("gone"), "{phases}");
    set.until_runs(&scene.nodes[0], "box:2");
}
