//! The pull pod, which makes a kubelet fetch a revision's images while the old pod still runs.
//!
//! Kubernetes has no API to pull an image, so the controller creates a pod that names each new image. Its command
//! cannot exist, so it runs none of their code and needs no shell. The pull is done when every container has got
//! past its image, even though none of them starts.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Container;
use serde_json::{Value, json};

use super::placement;
use crate::k8s::{ContainerInfo, PodInfo};
use crate::keys;
use crate::upgrade_api::TargetRevision;

/// No image can contain this file, because the runtime puts a device at `/dev/null`.
const NONEXISTENT_COMMAND: &str = "/dev/null/holdfast-pull";
/// Enough for a large image over a slow link.
const PULL_DEADLINE: SignedDuration = SignedDuration::from_hours(1);
/// A container that waits for one of these reasons has its image, because they arise only after the pull.
const ERRORS_AFTER_PULL: [&str; 3] = ["CreateContainerError", "CreateContainerConfigError", "RunContainerError"];
const BACKOFF_BASE_SECONDS: i64 = 5;
/// Enough doublings to reach [`MAX_BACKOFF`]. The limit keeps the arithmetic from overflowing.
const MAX_BACKOFF_DOUBLINGS: u32 = 7;
const MAX_BACKOFF: SignedDuration = SignedDuration::from_mins(10);
/// The user `nobody`.
const UNPRIVILEGED_USER: i64 = 65534;

/// These turn off the webhooks that can be set to inject a container or a volume into every pod of a namespace. The
/// servers' admission policy would reject such a pod.
const INJECTOR_OPT_OUT_LABELS: [(&str, &str); 3] = [
    ("sidecar.istio.io/inject", "false"),
    ("kuma.io/sidecar-injection", "disabled"),
    ("admission.datadoghq.com/enabled", "false"),
];
const INJECTOR_OPT_OUT_ANNOTATIONS: [(&str, &str); 7] = [
    ("linkerd.io/inject", "disabled"),
    ("consul.hashicorp.com/connect-inject", "false"),
    ("appmesh.k8s.aws/sidecarInjectorWebhook", "disabled"),
    ("openservicemesh.io/sidecar-injection", "disabled"),
    ("dynatrace.com/inject", "false"),
    ("oneagent.dynatrace.com/inject", "false"),
    ("sidecar.opentelemetry.io/inject", "false"),
];
const OPEN_TELEMETRY_LANGUAGES: [&str; 8] =
    ["java", "nodejs", "python", "dotnet", "go", "apache-httpd", "nginx", "sdk"];

/// What a pull pod asks for. kube-apiserver may reject one form and admit the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// Requests and limits of zero. They fit a full node and a full quota, and keep a LimitRange from adding defaults.
    Free,
    /// For a namespace that admits no pod without resources.
    Small,
    /// The DaemonSet's own resources and priority class, which its namespace must admit.
    LikeTemplate,
}

impl Form {
    pub const IN_ORDER_OF_PREFERENCE: [Self; 3] = [Self::Free, Self::Small, Self::LikeTemplate];

    fn resources(self, container: &Container) -> Value {
        let cpu_and_memory = |all: &Value| {
            let set = ["cpu", "memory"].into_iter().filter_map(|name| Some((name, all.get(name)?.clone())));
            Value::from_iter(set)
        };
        match self {
            // A kubelet would enforce a limit of zero on ephemeral storage.
            Self::Free => json!({
                "requests": {"cpu": "0", "memory": "0", "ephemeral-storage": "0"},
                "limits": {"cpu": "0", "memory": "0"},
            }),
            Self::Small => {
                let small = json!({"cpu": "10m", "memory": "32Mi"});
                json!({"requests": small, "limits": small})
            }
            // The old pod may hold the node's only device, so none is requested.
            Self::LikeTemplate => {
                let own = json!(container.resources);
                json!({"requests": cpu_and_memory(&own["requests"]), "limits": cpu_and_memory(&own["limits"])})
            }
        }
    }
}

/// The pull pod for the images of `target` that the upgrade of `pod` needs.
///
/// It gets a critical priority class from the template only with `as_critical`, because a full node would evict
/// another pod to admit it.
pub fn manifest(target: &TargetRevision, pod: &PodInfo, form: Form, as_critical: bool) -> Value {
    let spec = &target.spec;
    let mut containers = target.containers_to_pull(pod);
    if form == Form::LikeTemplate {
        // A LimitRange can set a minimum for the sum of all containers.
        let others: Vec<_> = spec.containers.iter().filter(|container| !containers.contains(container)).collect();
        containers.extend(others);
    }
    let containers: Vec<_> = containers.into_iter().map(|container| pull_container(container, form)).collect();

    let has_priority_class = if placement::is_critical(spec) { as_critical } else { form == Form::LikeTemplate };
    // A cluster may allow each namespace only a range of users.
    let template_user = spec.security_context.as_ref().and_then(|context| context.run_as_user);
    let user = template_user.filter(|user| *user != 0).unwrap_or(UNPRIVILEGED_USER);

    let mut labels = Value::from_iter(INJECTOR_OPT_OUT_LABELS);
    labels[keys::pod::PULL] = json!(target.revision);
    let mut annotations = Value::from_iter(INJECTOR_OPT_OUT_ANNOTATIONS);
    annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "true".into();
    for language in OPEN_TELEMETRY_LANGUAGES {
        annotations[format!("instrumentation.opentelemetry.io/inject-{language}")] = "false".into();
    }

    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            // The name depends only on the pod, so two leaders cannot both start a pull.
            "name": format!("holdfast-pull-{}", pod.uid),
            "namespace": pod.namespace,
            // It has none of the DaemonSet's labels, or the DaemonSet and its Services would select it.
            "labels": labels,
            "annotations": annotations,
            // `kubectl drain` stops at a pod that has no controller.
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": true}],
        },
        "spec": {
            "nodeName": pod.node,
            "containers": containers,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            // A namespace may forbid a pod that tolerates more than its DaemonSet does.
            "tolerations": placement::tolerations(spec),
            "priorityClassName": spec.priority_class_name.as_ref().filter(|_| has_priority_class),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // These decide which credentials the kubelet pulls with, and into which store.
            "serviceAccountName": spec.service_account_name,
            "imagePullSecrets": spec.image_pull_secrets,
            "runtimeClassName": spec.runtime_class_name,
            // The DaemonSet may be the one that provides the pod network.
            "hostNetwork": spec.host_network,
            "securityContext": {"runAsNonRoot": true, "runAsUser": user, "seccompProfile": {"type": "RuntimeDefault"}},
        },
    })
}

fn pull_container(container: &Container, form: Form) -> Value {
    json!({
        "name": container.name,
        "image": container.image,
        "imagePullPolicy": container.image_pull_policy,
        "command": [NONEXISTENT_COMMAND],
        "resources": form.resources(container),
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
    })
}

/// How far a pull has come.
#[derive(Debug, PartialEq)]
pub enum Progress {
    Running,
    /// All images are on the node.
    Done,
    /// With the message to show on the pod that waits for the images.
    Failed(String),
}

/// Reads the progress of a pull from the status of its pod.
pub fn progress(pull_pod: &PodInfo, now: Timestamp) -> Progress {
    let without_image: Vec<_> = pull_pod.containers.iter().filter(|container| !has_image(container)).collect();
    let Some(first_without_image) = without_image.first() else { return Progress::Done };

    for container in &without_image {
        if let Some(cause) = &container.stuck_reason {
            return Progress::Failed(format!("cannot pull {}: {cause}", container.image));
        }
    }
    if let Some(cause) = &pull_pod.stuck_reason {
        return Progress::Failed(format!("the node rejected the pod that pulls the images: {cause}"));
    }
    if now.duration_since(pull_pod.created) > PULL_DEADLINE {
        return Progress::Failed(format!("cannot pull {} within {PULL_DEADLINE:#}", first_without_image.image));
    }
    Progress::Running
}

fn has_image(container: &ContainerInfo) -> bool {
    let stuck = container.stuck_reason.as_ref();
    let failed_after_pull = stuck.is_some_and(|stuck| ERRORS_AFTER_PULL.contains(&stuck.reason.as_str()));
    container.image_present || failed_after_pull
}

/// How long to wait after this many failed pulls in a row: 10 s after the first, doubling up to 10 min.
pub fn backoff(failures: u32) -> SignedDuration {
    let seconds = BACKOFF_BASE_SECONDS << failures.min(MAX_BACKOFF_DOUBLINGS);
    SignedDuration::from_secs(seconds).min(MAX_BACKOFF)
}
