//! A DaemonSet named `till` on a scene's nodes.

use std::collections::HashMap;

use super::{API, Background, Node, Scene, Value, is_ready, items, json, name, text, until, until_has};

pub struct Set<'a>(&'a Scene);

impl<'a> Set<'a> {
    /// It passes the `restricted` Pod Security level.
    pub fn manifest(nodes: &[Node], annotations: Value) -> Value {
        let nodes: Vec<_> = nodes.iter().map(|node| node.0.as_str()).chain(["none"]).collect();
        let on_nodes =
            json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}]}]);
        let confined = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        json!({
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": "till", "annotations": annotations},
            "spec": {
                "updateStrategy": {"type": "OnDelete"},
                "selector": {"matchLabels": {"app": "till"}},
                "template": {
                    "metadata": {"labels": {"app": "till"}},
                    "spec": {
                        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": on_nodes}}},
                        "terminationGracePeriodSeconds": 1,
                        "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
                        "containers": [{
                            "name": "main",
                            "image": "lab.local/box:1",
                            "env": [{"name": "PASSWORD", "value": "hunter2"}],
                            "securityContext": confined,
                        }],
                    },
                },
            },
        })
    }

    /// One that the test has applied itself.
    pub fn of(scene: &'a Scene) -> Self {
        Self(scene)
    }

    /// Returns once it runs `lab.local/box:1` on each of the scene's nodes.
    #[track_caller]
    pub fn start(scene: &'a Scene, annotations: Value) -> Self {
        Self::start_on(scene, &scene.nodes, annotations)
    }

    #[track_caller]
    pub fn start_on(scene: &'a Scene, nodes: &[Node], annotations: Value) -> Self {
        scene.apply(&Self::manifest(nodes, annotations));
        let set = Self(scene);
        for node in nodes {
            set.until_runs(node, "box:1");
        }
        set
    }

    pub fn release(&self, image: &str) {
        self.0.sh(format!("kubectl set image daemonset/till main=lab.local/{image}")).ok();
    }

    /// Changes the pod template's spec.
    pub fn patch(&self, spec: Value) {
        self.0
            .sh("kubectl patch daemonset till --patch-file /dev/stdin")
            .stdin(json!({"spec": {"template": {"spec": spec}}}))
            .ok();
    }

    pub fn annotate(&self, annotations: &str) {
        self.0.sh(format!("kubectl annotate --overwrite daemonset till {annotations}")).ok();
    }

    /// The node's newest pod, or null.
    pub fn pod(&self, node: &Node) -> Value {
        let pods =
            items(&self.0.read("/api/v1", &format!("pods?labelSelector=app=till&fieldSelector=spec.nodeName={node}")));
        pods.into_iter().max_by_key(|pod| text(&pod["metadata"]["creationTimestamp"])).unwrap_or_default()
    }

    pub fn pod_name(&self, node: &Node) -> String {
        name(&self.pod(node))
    }

    /// The name of the ready pod.
    #[track_caller]
    pub fn until_runs(&self, node: &Node, image: &str) -> String {
        let runs = |pod: &Value| is_ready(pod) && pod["spec"]["containers"][0]["image"] == format!("lab.local/{image}");
        name(&until(|| self.pod(node), runs))
    }

    /// Of the scene's two nodes, the one whose turn comes first, which is the one that pulls faster, and the other.
    #[track_caller]
    pub fn until_first_turn(&self) -> (&'a Node, &'a Node) {
        let (started, nodes) = (until_has(|| self.0.events("UpgradeStarted"), "deleted pod"), &self.0.nodes);
        let first = usize::from(started.contains(&format!("on node {} ", nodes[1])));
        (&nodes[first], &nodes[1 - first])
    }

    /// The pod is there, and nothing has asked for its deletion.
    #[track_caller]
    pub fn assert_kept(&self, pod: &str) {
        assert_eq!(self.0.get(&format!("pod {pod}"))["metadata"]["deletionTimestamp"], Value::Null);
    }

    /// Waits until the node's `PHASE: MESSAGE` has `part`.
    #[track_caller]
    pub fn until_shows(&self, node: &Node, part: &str) -> String {
        let look = || {
            let listed = self.0.read(API, &format!("pods?fieldSelector=spec.nodeName={node}"));
            let status = &listed["items"][0]["status"];
            format!("{}: {}", text(&status["phase"]), text(&status["message"]))
        };
        until_has(look, part)
    }

    /// Waits until the `RolledOut` condition of the present generation, as `REASON: MESSAGE`, has `part`.
    #[track_caller]
    pub fn until_rollout(&self, part: &str) -> String {
        let look = || {
            let set = self.0.read("/apis/apps/v1", "daemonsets/till");
            let (condition, current) =
                (&set["status"]["conditions"][0], format!("generation {}: ", set["metadata"]["generation"]));
            let message = text(&condition["message"]);
            message
                .strip_prefix(&current)
                .map(|message| format!("{}: {message}", text(&condition["reason"])))
                .unwrap_or_default()
        };
        until_has(look, part)
    }
}

/// Sees every change to the set's pods, in etcd's order.
pub struct BudgetWatch(Background);

impl BudgetWatch {
    pub fn start(scene: &Scene) -> Self {
        let watch = scene
            .sh("kubectl get --raw \"/api/v1/namespaces/$NS/pods?watch=1&resourceVersion=0&labelSelector=app=till\"")
            .spawn();
        until_has(|| watch.log(), "ADDED");
        Self(watch)
    }

    /// The most nodes that were without a ready pod at one time, having had one.
    pub fn most_unavailable(&self) -> usize {
        let (mut ready, mut most) = (HashMap::<String, Option<String>>::new(), 0);
        for event in self.0.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
            let (pod, node) = (&event["object"], text(&event["object"]["spec"]["nodeName"]));
            if event["type"] != "DELETED" && is_ready(pod) {
                ready.insert(node, Some(name(pod)));
            } else if let Some(serving) = ready.get_mut(&node) {
                serving.take_if(|serving| *serving == name(pod));
            }
            most = most.max(ready.values().filter(|pod| pod.is_none()).count());
        }
        most
    }
}
