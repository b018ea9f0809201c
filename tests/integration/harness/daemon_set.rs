//! The DaemonSet `till`, which the upgrade tests roll out to their nodes.

use std::collections::HashMap;

use super::{
    API, Background, Node, PIN_LABEL, TestEnv, Value, condition, create, is_ready, json, list, name, read, text,
    wait_for,
};

pub struct DaemonSet<'a>(&'a TestEnv);

impl<'a> DaemonSet<'a> {
    /// It runs `lab.local/box:1` on these nodes, and passes the `restricted` Pod Security level.
    pub fn manifest(nodes: &[Node], annotations: Value) -> Value {
        Self::manifest_named("till", nodes, annotations)
    }

    /// `name` is also the value of its pods' label `app`.
    pub fn manifest_named(name: &str, nodes: &[Node], annotations: Value) -> Value {
        // The list of values may not be empty.
        let names: Vec<_> = nodes.iter().map(|node| node.0.as_str()).chain(["none"]).collect();
        let on_nodes =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]});
        let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_nodes]}});
        let pod = json!({
            "affinity": {"nodeAffinity": affinity},
            "terminationGracePeriodSeconds": 1,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "main",
                "image": "lab.local/box:1",
                "env": [{"name": "PASSWORD", "value": "hunter2"}],
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        });
        json!({
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": name, "annotations": annotations},
            "spec": {
                "updateStrategy": {"type": "OnDelete"},
                "selector": {"matchLabels": {"app": name}},
                "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
            },
        })
    }

    /// The same as [`Self::manifest`], with pinned revisions. Kubernetes keeps no revision that has no pod.
    pub fn pinned_manifest(nodes: &[Node], annotations: Value) -> Value {
        let mut manifest = Self::manifest(nodes, annotations);
        manifest["spec"]["template"]["metadata"]["labels"][PIN_LABEL] = "true".into();
        manifest["spec"]["revisionHistoryLimit"] = 0.into();
        manifest
    }

    /// Returns once its first revision is verified on each of the test's nodes.
    #[track_caller]
    pub fn start_verified(env: &'a TestEnv, manifest: &Value) -> Self {
        let daemon_set = Self::create(env, manifest);
        for node in &env.nodes {
            daemon_set.wait_for_image(node, "box:1");
        }
        wait_for(|| daemon_set.history(), |history| history[0]["verified"] == true);
        daemon_set
    }

    #[track_caller]
    pub fn start_pinned(env: &'a TestEnv, annotations: Value) -> Self {
        Self::start_verified(env, &Self::pinned_manifest(&env.nodes, annotations))
    }

    /// Its revisions, the oldest first.
    #[track_caller]
    pub fn history(&self) -> Value {
        read(&self.0.path(API, "rollouthistories/till"))["revisions"].take()
    }

    /// Deletes the node's pod, and returns the one that takes its place.
    #[track_caller]
    pub fn delete_pod(&self, node: &Node) -> Value {
        let old = self.pod_name(node);
        super::call("DELETE", &self.0.path("/api/v1", &format!("pods/{old}")), "").is(200, "");
        wait_for(|| self.pod(node), |pod| name(pod) != old)
    }

    /// Returns without waiting for pods.
    #[track_caller]
    pub fn create(env: &'a TestEnv, manifest: &Value) -> Self {
        create(&env.path("/apis/apps/v1", "daemonsets"), manifest);
        Self(env)
    }

    /// Returns once it is ready on each of the test's nodes.
    #[track_caller]
    pub fn start(env: &'a TestEnv, annotations: Value) -> Self {
        Self::start_on(env, &env.nodes, annotations)
    }

    #[track_caller]
    pub fn start_on(env: &'a TestEnv, nodes: &[Node], annotations: Value) -> Self {
        let daemon_set = Self::create(env, &Self::manifest(nodes, annotations));
        for node in nodes {
            daemon_set.wait_for_image(node, "box:1");
        }
        daemon_set
    }

    #[track_caller]
    pub fn set_image(&self, image: &str) {
        self.patch_pod_spec(json!({"containers": [{"name": "main", "image": format!("lab.local/{image}")}]}));
    }

    #[track_caller]
    pub fn patch_pod_spec(&self, pod_spec: Value) {
        self.patch_spec(json!({"template": {"spec": pod_spec}}));
    }

    #[track_caller]
    pub fn patch_spec(&self, spec: Value) {
        super::api::strategic_patch(&self.path(), &json!({"spec": spec}));
    }

    /// Takes the arguments of `kubectl annotate`.
    #[track_caller]
    pub fn annotate(&self, annotations: &str) {
        self.0.sh(format!("kubectl annotate --overwrite daemonset till {annotations}")).ok();
    }

    /// The command that posts to a subresource of `pods.holdfast.dev`: `upgrade`, `rollback`, `suspend` or `resume`.
    pub fn request(&self, pod: &str, subresource: &str) -> super::Shell {
        let path = self.0.path(API, &format!("pods/{pod}/{subresource}"));
        self.0.sh(format!("kubectl create --raw {path} -f /dev/null"))
    }

    fn path(&self) -> String {
        self.0.path("/apis/apps/v1", "daemonsets/till")
    }

    fn pods_path(&self, api: &str, node: &Node) -> String {
        self.0.path(api, &format!("pods?labelSelector=app=till&fieldSelector=spec.nodeName={node}"))
    }

    fn find_pod(&self, node: &Node) -> Option<Value> {
        let pods = list(&self.pods_path("/api/v1", node));
        // Timestamps count whole seconds, so a terminating pod and its replacement can have the same one.
        let age_order =
            |pod: &Value| (text(&pod["metadata"]["creationTimestamp"]), pod["metadata"]["deletionTimestamp"].is_null());
        pods.into_iter().max_by_key(age_order)
    }

    /// The node's newest pod. It waits while there is none.
    #[track_caller]
    pub fn pod(&self, node: &Node) -> Value {
        super::wait_for_some(|| self.find_pod(node))
    }

    #[track_caller]
    pub fn pod_name(&self, node: &Node) -> String {
        name(&self.pod(node))
    }

    /// Waits until the node has a ready pod with this image, and returns the pod's name.
    #[track_caller]
    pub fn wait_for_image(&self, node: &Node, image: &str) -> String {
        let runs_image =
            |pod: &Value| is_ready(pod) && pod["spec"]["containers"][0]["image"] == format!("lab.local/{image}");
        name(&wait_for(|| self.find_pod(node), |pod| pod.as_ref().is_some_and(runs_image)).unwrap())
    }

    /// For a test with two nodes. Returns the one that is upgraded first, which is whichever pulls faster, and the
    /// other.
    #[track_caller]
    pub fn wait_for_first_upgrade(&self) -> (&'a Node, &'a Node) {
        let [a, b] = &self.0.nodes[..] else { panic!("the test must have two nodes") };
        let started = self.0.wait_for_event("UpgradeStarted", "deleted pod");
        if started.contains(&format!("on node {b} ")) { (b, a) } else { (a, b) }
    }

    /// The pod exists, and nothing has asked for its deletion.
    #[track_caller]
    pub fn assert_not_deleted(&self, pod: &str) {
        assert_eq!(self.0.pod(pod)["metadata"]["deletionTimestamp"], Value::Null, "pod {pod} is being deleted");
    }

    /// Waits until the upgrade status of the node's pod, written as `PHASE: MESSAGE`, contains `part`.
    #[track_caller]
    pub fn wait_for_status(&self, node: &Node, part: &str) -> String {
        let status = || {
            let upgrades = list(&self.pods_path(API, node));
            let status = &upgrades.first()?["status"];
            Some(format!("{}: {}", status["phase"].as_str()?, status["message"].as_str().unwrap_or("")))
        };
        wait_for(status, |status| status.as_ref().is_some_and(|status| status.contains(part))).unwrap()
    }

    /// The name of the ConfigMap with its rollout state.
    pub fn rollout_state_name(&self) -> String {
        format!("rollout-{}", text(&read(&self.path())["metadata"]["uid"]))
    }

    /// The findings of `holdfast doctor` about the rollouts in the test's namespace, each as `STATUS: MESSAGE`.
    #[track_caller]
    pub fn doctor(&self) -> String {
        let output = self.0.sh("holdfast doctor -o json").exits_with(&[1, 4]);
        let findings: Value = output.stdout.parse().unwrap();
        let lines = super::array(&findings).iter().filter(|finding| finding["check"] == "rollouts");
        let lines = lines.map(|finding| format!("{}: {}\n", text(&finding["status"]), text(&finding["message"])));
        lines.filter(|line| line.contains(&self.0.namespace)).collect()
    }

    /// Waits until the `RolledOut` condition of the current generation, written as `REASON: MESSAGE`, contains `part`.
    #[track_caller]
    pub fn wait_for_rollout(&self, part: &str) -> String {
        let progress = || {
            let daemon_set = read(&self.path());
            let rolled_out = condition(&daemon_set, "RolledOut")?;
            let current_generation = format!("generation {}: ", daemon_set["metadata"]["generation"]);
            let message = rolled_out["message"].as_str()?.strip_prefix(&current_generation)?;
            Some(format!("{}: {message}", text(&rolled_out["reason"])))
        };
        wait_for(progress, |progress| progress.as_ref().is_some_and(|progress| progress.contains(part))).unwrap()
    }
}

/// Sees every change to the DaemonSet's pods, in etcd's order.
pub struct BudgetWatch(Background);

impl BudgetWatch {
    pub fn start(env: &TestEnv) -> Self {
        let path = env.path("/api/v1", "pods?watch=1&resourceVersion=0&labelSelector=app=till");
        let watch = env.sh(format!("kubectl get --raw '{path}'")).spawn();
        watch.wait_for_log("ADDED");
        Self(watch)
    }

    /// The largest number of nodes that were without a ready pod at one time, among those that had had one.
    pub fn most_unavailable(&self) -> usize {
        let mut ready_pods = HashMap::<String, Option<String>>::new();
        let mut most = 0;
        // The last line may be incomplete.
        for line in self.0.log().split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let event: Value = serde_json::from_str(line).expect(line);
            let pod = &event["object"];
            let Some(node) = pod["spec"]["nodeName"].as_str() else { continue };

            if event["type"] != "DELETED" && is_ready(pod) {
                ready_pods.insert(node.into(), Some(name(pod)));
            } else if let Some(ready_pod) = ready_pods.get_mut(node) {
                ready_pod.take_if(|ready_pod| *ready_pod == name(pod));
            }
            most = most.max(ready_pods.values().filter(|pod| pod.is_none()).count());
        }
        most
    }
}
