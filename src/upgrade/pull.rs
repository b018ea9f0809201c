//! The pod that makes a kubelet fetch a release's images, and runs none of their code.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::release::Release;
use crate::cluster::{ContainerFacts, PodFacts};
use crate::keys;

/// No image can hold this file, since the runtime puts a device at `/dev/null`.
const NO_COMMAND: &str = "/dev/null/holdfast-pull";
/// Enough for a large image over a slow link.
const DEADLINE: SignedDuration = SignedDuration::from_hours(1);

/// `with_resources` is for a namespace whose quota demands them. They are left out otherwise, because a full node
/// would reject the pod and a LimitRange might too.
pub fn manifest(release: &Release, pod: &PodFacts, with_resources: bool) -> Value {
    let small = json!({"cpu": "10m", "memory": "32Mi"});
    let containers = release.to_pull(pod).into_iter().map(|container| {
        json!({
            "name": container.name,
            "image": container.image,
            "imagePullPolicy": container.image_pull_policy,
            "command": [NO_COMMAND],
            "resources": with_resources.then(|| json!({"requests": small, "limits": small})),
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
        })
    });
    let spec = &release.spec;
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            // One name for each pod, so that two leaders cannot pull twice.
            "name": format!("holdfast-pull-{}", pod.uid),
            "namespace": pod.namespace,
            // None of the DaemonSet's labels, or it and its Services would take this pod for one of theirs.
            "labels": {keys::pod::PULL: release.revision, "sidecar.istio.io/inject": "false"},
            "annotations": {"linkerd.io/inject": "disabled"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}],
        },
        "spec": {
            "nodeName": pod.node,
            "containers": containers.collect::<Vec<_>>(),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // These decide which credentials the kubelet pulls with, and into which store.
            "serviceAccountName": spec.service_account_name,
            "imagePullSecrets": spec.image_pull_secrets,
            "runtimeClassName": spec.runtime_class_name,
            // The DaemonSet may be the one that provides the pod network.
            "hostNetwork": spec.host_network,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
        },
    })
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    Running,
    Done,
    Failed(String),
}

pub fn progress(pull: &PodFacts, now: Timestamp) -> Progress {
    // These come after the image, so they mean that it is there.
    let has_image = |container: &ContainerFacts| {
        let after_pull = ["CreateContainerError", "CreateContainerConfigError", "RunContainerError"];
        container.image_present || container.stall.as_ref().is_some_and(|stall| after_pull.contains(&&*stall.reason))
    };
    let missing: Vec<_> = pull.containers.iter().filter(|container| !has_image(container)).collect();
    if missing.is_empty() {
        return Progress::Done;
    }
    if let Some((container, stall)) = missing.iter().find_map(|container| Some((container, container.stall.as_ref()?)))
    {
        return Progress::Failed(format!("cannot pull {}: {stall}", container.image));
    }
    match &pull.stall {
        Some(stall) => Progress::Failed(format!("the node rejected the pod that pulls the images: {stall}")),
        None if now.duration_since(pull.created) > DEADLINE => {
            Progress::Failed(format!("cannot pull {} within {DEADLINE:#}", missing[0].image))
        }
        None => Progress::Running,
    }
}

/// The pause after the `count`th failure in a row.
pub fn backoff(count: u32) -> SignedDuration {
    SignedDuration::from_secs((5 << count.min(7)).min(600))
}
