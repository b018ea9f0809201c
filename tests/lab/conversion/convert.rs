//! `convert` and `revert`.

use super::convert;
use crate::harness::*;

const FREE_THE_LOCK: &str = "kubectl -n holdfast-system delete lease holdfast-convert";

fn marks() -> Value {
    items(&sh("kubectl get nodes -o json").json())
        .iter()
        .map(|node| json!([node["metadata"]["labels"], node["metadata"]["annotations"]]))
        .collect()
}

fn value(node: &str, key: &str) -> Value {
    let metadata = sh(format!("kubectl get node {node} -o json")).json()["metadata"].take();
    metadata["labels"].get(key).unwrap_or(&metadata["annotations"][key]).clone()
}

/// Kills one run at each of these lines. All but the last are spared the wait for their lock to lapse.
fn kill_at_each(command: impl Fn() -> Shell, lines: &[&str]) {
    for line in lines {
        let run = command().spawn();
        for _ in 0.. {
            if run.log().contains(line) {
                break;
            }
            assert!(!run.log().contains("error") && run.age().as_secs() < 120, "no {line:?} in {}", run.log());
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        drop(run);
        if Some(line) != lines.last() {
            sh(FREE_THE_LOCK).ok();
        }
    }
}

#[test]
fn convert_revert_and_convert_finish_after_a_kill_at_each_step() {
    let scene = Scene::alone();
    sh("holdfast revert --yes; holdfast uninstall --yes; kubectl annotate --overwrite node edge-3 node.openyurt.io/autonomy-duration=2h").ok();
    let original = marks();
    assert_has(&convert("--dry-run").ok(), "edge-1: check it and make it an edge node; turn autonomy on");
    sh(format!("holdfast convert --image {} --cloud-nodes worker-1", image())).fails_with("pass --yes");
    assert_eq!((marks(), sh("kubectl get namespace holdfast-system").run().code), (original.clone(), 1));

    let staged = || convert("--edge-nodes ' edge-1, edge-1 edge-3,'");
    kill_at_each(
        staged,
        &[
            "worker-1: checking",
            "created Role ",
            "created Deployment",
            "created APIService",
            "edge-1: checking",
            "waiting for its agent",
        ],
    );
    let mut both = [staged().spawn(), staged().spawn()];
    assert!(both.iter_mut().all(|run| run.wait() == 0), "{}{}", both[0].log(), both[1].log());
    assert_eq!(
        (scene.nodes[0].session()["connected"].take(), value("edge-2", "openyurt.io/is-edge-worker")),
        (json!(true), Value::Null)
    );
    assert!(Server::all().iter().all(|server| server.ip.starts_with("10.244.21.")));
    assert_eq!(sh("kubectl -n holdfast-system get jobs -o name").ok(), "");

    let versions = || {
        (
            marks(),
            sh("kubectl -n holdfast-system get configmap/holdfast-settings lease/holdfast-convert -o jsonpath={..resourceVersion}").ok(),
        )
    };
    let before = versions();
    assert_has(&staged().ok(), "Nothing to change");
    assert_eq!(versions(), before);
    convert("--edge-node-selector 'kubernetes.io/hostname in (edge-1,edge-3)' --autonomous-nodes edge-1").ok();
    assert_eq!(
        [value("edge-1", "node.beta.openyurt.io/autonomy"), value("edge-3", "node.openyurt.io/autonomy-duration")],
        [json!("true"), Value::Null]
    );

    sh("holdfast revert --yes --nodes edge-3").ok();
    assert_eq!(
        [value("edge-3", "node.openyurt.io/autonomy-duration"), value("edge-1", "openyurt.io/is-edge-worker")],
        ["2h", "true"]
    );
    kill_at_each(|| sh("holdfast revert --yes"), &["changed Deployment", "removing the agent's files"]);
    sh("holdfast revert --yes").ok();
    assert_eq!(marks(), original);
    assert!(!scene.nodes[0].file("/var/lib/holdfast/pods.json").exists());
    sh("kubectl -n holdfast-system rollout status deployment/holdfast-server; kubectl get pods.holdfast.dev").ok();

    convert("--tunnel-address 10.77.0.21:$(kubectl -n holdfast-system get service holdfast-tunnel -o jsonpath={..nodePort})").ok();
    assert_eq!(sh("holdfast nodes").ok().matches(" yes ").count(), 3);
}

#[test]
fn failed_check_and_offline_node_are_reported_and_hold_up_no_other() {
    let scene = Scene::alone();
    let [fine, busy, away] = &scene.nodes[..] else { unreachable!() };
    convert("").ok();
    scene
        .sh(format!(
            "until kubectl run till --image lab.local/box:1 --overrides '{}'; do sleep 1; done",
            json!({"spec": {"nodeName": away.0}})
        ))
        .ok();
    until_has(|| scene.get("pod till").to_string(), "holdfast.dev/own-tolerations");
    away.go_offline();
    sh("holdfast revert --edge-nodes edge-3").fails_with("/till would be evicted");
    assert_has(
        &sh("holdfast revert --nodes edge-1,edge-2,edge-3").stdin("y\n").ok(),
        "edge-3: reverted; the agent's files stay",
    );
    assert_eq!(scene.get("pod till")["spec"]["tolerations"][0]["tolerationSeconds"], 300);

    let squatter = busy.sh("busybox httpd -f -p 127.0.0.1:10267").spawn();
    let said = convert("").exits(1);
    assert_has(&said, &format!("{busy}: failed: the agent's port, 127.0.0.1:10267, is not free"));
    assert_has(&said, &format!("{away}: not done: it is offline"));
    assert_eq!(
        [fine, busy, away].map(|node| value(&node.0, "openyurt.io/is-edge-worker")),
        [json!("true"), Value::Null, Value::Null]
    );
    drop(squatter);
    convert("--node-servant-image lab.local/none:1").fails_with("ErrImagePull");
    convert("").exits(3);
    away.heal();
    until(|| away.is_ready(), |ready| *ready);
    convert("").ok();
}

#[test]
fn prechecks_report_every_problem_at_once() {
    let scene = Scene::alone();
    scene.sh("kubectl create deployment yurt-manager --image lab.local/box:1; kubectl create clusterrolebinding $NS --clusterrole system:kube-scheduler --user looker").ok();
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
    assert!(said.contains("you lack the rights to patch nodes") && said.contains("nowhere"), "{said}");
}
