//! The pods that a compromised server could create and delete, under `manifests/policies/server-pods.yaml`.

use crate::harness::simulated::{Behaviour, set_behaviour};
use crate::harness::*;

/// A pull pod that a server has really created, in a form that can be created again.
fn genuine_pull_pod(env: &TestEnv) -> Value {
    let till = DaemonSet::start(env, json!({STRATEGY: "auto"}));
    set_behaviour(&env.nodes[0], Behaviour::NoPodStatus);
    till.set_image("box:2");
    let pod = wait_for_some(|| list(&env.path("/api/v1", "pods?labelSelector=holdfast.dev/pull")).pop());

    let mut owner = pod["metadata"]["ownerReferences"][0].clone();
    owner["uid"] = "other".into();
    let (labels, annotations) = (&pod["metadata"]["labels"], &pod["metadata"]["annotations"]);
    let metadata = json!({"name": "holdfast-pull-other", "labels": labels, "annotations": annotations, "ownerReferences": [owner]});
    json!({"metadata": metadata, "spec": pod["spec"]})
}

/// Makes a dry run of `pod`, after merging each of the `changes` into it. `container` stands for the first container.
fn try_create(env: &TestEnv, pod: &Value, changes: &Value) -> Reply {
    let mut pod = pod.clone();
    for (place, change) in changes.as_object().unwrap() {
        let target = if place == "container" { &mut pod["spec"]["containers"][0] } else { &mut pod[place] };
        json_patch::merge(target, change);
    }
    Caller::server().dry_run().create(&env.path("/api/v1", "pods"), &pod)
}

#[test]
fn pull_pod_runs_nothing_and_has_no_privilege_secret_or_volume() {
    let env = TestEnv::with_nodes(1);
    let pod = genuine_pull_pod(&env);
    try_create(&env, &pod, &json!({})).is(201, "holdfast-pull-other");

    let container = |change: Value| json!({"container": change});
    let spec = |change: Value| json!({"spec": change});
    let volume = |kind: &str, source: Value| spec(json!({"volumes": [{"name": "v", kind: source}]}));
    let projected = |source: Value| volume("projected", json!({"sources": [source]}));
    let variable =
        |source: &str| container(json!({"env": [{"name": "X", "valueFrom": {source: {"name": "s", "key": "k"}}}]}));
    let run = json!({"exec": {"command": ["sh"]}});

    let not_a_pull_pod = vec![
        container(json!({"command": ["sh"]})),
        container(json!({"command": null})),
        container(json!({"envFrom": [{"secretRef": {"name": "s"}}]})),
        container(json!({"lifecycle": {"postStart": run}})),
        container(json!({"readinessProbe": run})),
        container(json!({"ports": [{"containerPort": 1, "hostPort": 1}]})),
        container(json!({"terminationMessagePath": "/etc/shadow"})),
        spec(json!({"initContainers": [{"name": "init", "image": "x"}]})),
        spec(json!({"hostPID": true})),
        spec(json!({"hostIPC": true})),
        spec(json!({"hostname": "holdfast", "subdomain": "holdfast"})),
        spec(json!({"restartPolicy": "Always"})),
        json!({"metadata": {"name": "other"}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
        json!({"metadata": {"labels": {"holdfast.dev/pull": null}}}),
    ];
    let privileged = vec![
        container(json!({"securityContext": {"privileged": true, "allowPrivilegeEscalation": null}})),
        container(json!({"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}})),
        spec(json!({"securityContext": {"sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}]}})),
    ];
    let with_data = vec![
        variable("secretKeyRef"),
        variable("configMapKeyRef"),
        volume("secret", json!({"secretName": "s"})),
        volume("hostPath", json!({"path": "/"})),
        volume("emptyDir", json!({})),
        volume("persistentVolumeClaim", json!({"claimName": "c"})),
        volume("csi", json!({"driver": "d", "nodePublishSecretRef": {"name": "s"}})),
        projected(json!({"secret": {"name": "s"}})),
        projected(json!({"serviceAccountToken": {"path": "token"}})),
        spec(json!({"automountServiceAccountToken": true})),
    ];
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "x"}}});
    let mut uncontrolled = pod["metadata"]["ownerReferences"].clone();
    uncontrolled[0]["controller"] = false.into();
    let instructing = vec![
        annotation("k8s.v1.cni.cncf.io/networks"),
        annotation("cni.projectcalico.org/ipAddrs"),
        json!({"metadata": {"ownerReferences": uncontrolled}}),
    ];
    for (cause, cases) in [
        ("only pods that pull images", not_a_pull_pod),
        ("no privileges", privileged),
        ("no volume, token, ConfigMap or Secret", with_data),
        ("must have a controller, and no annotation", instructing),
    ] {
        for changes in cases {
            let reply = try_create(&env, &pod, &changes);
            assert!(reply.code == 403 && reply.body.to_string().contains(cause), "{changes}: {reply:?}");
        }
    }

    // What the webhooks of some clusters add to every pod.
    let mut injected = projected(json!({"serviceAccountToken": {"path": "token", "audience": "sts.amazonaws.com"}}));
    injected["metadata"] = json!({"labels": {"team": "shop"}, "annotations": {"example.com/owner": "ann"}});
    injected["container"] = json!({
        "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
        "volumeMounts": [{"name": "v", "mountPath": "/var/run/secrets/eks.amazonaws.com/serviceaccount"}],
    });
    try_create(&env, &pod, &injected).is(201, "sts.amazonaws.com");
}

#[test]
fn pull_pod_names_only_registry_credentials_and_joins_no_service() {
    let env = TestEnv::with_nodes(1);
    env.sh("kubectl create secret docker-registry login --docker-username a --docker-password b
        kubectl create secret generic database --from-literal password=b
        kubectl create service clusterip web --tcp 80")
        .ok();
    let pod = genuine_pull_pod(&env);
    let with_secret = |name: &str| json!({"spec": {"imagePullSecrets": [{"name": name}]}});
    let denial = |changes: Value| wait_for(|| try_create(&env, &pod, &changes), |reply| reply.code != 201);

    denial(with_secret("database")).is(403, "Secret database has another type");
    denial(json!({"metadata": {"labels": {"app": "web"}}})).is(403, "Service web selects its labels");
    try_create(&env, &pod, &with_secret("login")).is(201, "login");
}

#[test]
fn any_other_pod_is_admitted_only_as_a_dry_run() {
    let env = TestEnv::with_nodes(0);
    let metadata = json!({"name": "shell", "annotations": {"holdfast.dev/trial": "true"}});
    let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "x"}]}});

    let pods = env.path("/api/v1", "pods");
    Caller::server().dry_run().create(&pods, &pod).is(201, "shell");
    Caller::server().create(&pods, &pod).is(403, "only pods that pull images");
}

#[test]
fn forged_condition_lets_a_server_delete_no_pod_outside_managed_daemon_sets() {
    let env = TestEnv::with_nodes(1);
    let till = DaemonSet::start(&env, json!({"apps.openyurt.io/ota": "false"}));
    let owned = till.pod_name(&env.nodes[0]);
    let labels = json!({"holdfast.dev/pull": "x", "controller-revision-hash": "x"});
    let spec = json!({"schedulerName": "none", "containers": [{"name": "main", "image": "x"}]});
    create(&env.path("/api/v1", "pods"), &json!({"metadata": {"name": "bare", "labels": labels}, "spec": spec}));

    let forge_and_delete = |pod: &str, mut options: Value| {
        let outdated = json!({"status": {"conditions": [{"type": "PodNeedUpgrade", "status": "True"}]}});
        let path = env.path("/api/v1", &format!("pods/{pod}"));
        Caller::server().patch(&format!("{path}/status"), &outdated).is(200, "PodNeedUpgrade");
        options["dryRun"] = json!(["All"]);
        Caller::server().delete_with(&path, &options)
    };
    forge_and_delete("bare", json!({})).is(403, "only its pull pods");
    forge_and_delete(&owned, json!({})).is(403, "only the pods of a DaemonSet that it manages");

    till.annotate("apps.openyurt.io/ota=' True'");
    wait_for(|| forge_and_delete(&owned, json!({})), |reply| reply.code == 200);
    forge_and_delete(&owned, json!({"gracePeriodSeconds": 0})).is(403, "may not shorten");
}
