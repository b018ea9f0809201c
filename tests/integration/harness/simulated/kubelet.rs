//! A kubelet that runs nothing. With the node's own certificate, it renews the Lease and writes Node and pod status.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use futures::TryStreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Container, Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::harness::api::client_config;
use crate::harness::{Value, condition, json, lab_dir};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
const RESYNC_INTERVAL: Duration = Duration::from_millis(500);

/// What a test can change about a kubelet.
#[derive(Clone, Copy, PartialEq)]
pub enum Behaviour {
    Normal,
    /// Containers whose image starts with this run, but never become ready.
    UnreadyImage(&'static str),
    /// Containers of this image are in a crash loop.
    CrashingImage(&'static str),
    /// Containers of this image have just crashed for the second time, and are ready again.
    RestartingImage(&'static str),
    /// Pull pods fail to pull their images.
    FailingPulls,
    /// The kubelet sends heartbeats, but no pod status.
    NoPodStatus,
    /// The time in the Lease advances just enough to keep the node ready.
    LeaseStuckAt(jiff::Timestamp),
}

static BEHAVIOURS: Mutex<BTreeMap<String, Behaviour>> = Mutex::new(BTreeMap::new());

/// It holds until the test ends.
pub fn set_behaviour(node: &crate::harness::Node, behaviour: Behaviour) {
    BEHAVIOURS.lock().insert(node.0.clone(), behaviour);
}

pub(super) async fn run(node: &str) {
    let config = client_config(&lab_dir().join(format!("{node}.kubeconfig"))).await;
    let mut log = std::fs::File::create(lab_dir().join(format!("log/{node}-kubelet.log"))).unwrap();
    loop {
        // Like a real kubelet, it drops all its connections when a heartbeat fails.
        let client = Client::try_from(config.clone()).unwrap();
        let Err(error) = tokio::select! {
            result = send_heartbeats(&client, node) => result,
            result = sync_pods(&client, node) => result,
        };
        writeln!(log, "{} {error:#}", jiff::Timestamp::now()).unwrap();
        sleep(RESYNC_INTERVAL).await;
    }
}

async fn send_heartbeats(client: &Client, node: &str) -> anyhow::Result<Infallible> {
    loop {
        timeout(HEARTBEAT_TIMEOUT, send_heartbeat(client, node)).await??;
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

async fn send_heartbeat(client: &Client, node: &str) -> anyhow::Result<()> {
    let now = jiff::Timestamp::now();
    let renewed_at = match BEHAVIOURS.lock().get(node) {
        Some(Behaviour::LeaseStuckAt(time)) => *time + now.duration_since(*time) / 10_000,
        _ => now,
    };
    let spec = json!({"holderIdentity": node, "leaseDurationSeconds": 8, "renewTime": MicroTime(renewed_at)});
    let lease =
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": node}, "spec": spec});
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
    leases.patch(node, &PatchParams::apply("kubelet"), &Patch::Apply(lease)).await?;

    let nodes = Api::<Node>::all(client.clone());
    let current = json!(nodes.get(node).await?);
    if condition(&current, "Ready").is_none_or(|ready| ready["status"] != "True") {
        let ready = json!({
            "type": "Ready", "status": "True", "reason": "KubeletReady", "message": null,
            "lastHeartbeatTime": Time(now), "lastTransitionTime": Time(now),
        });
        let patch = Patch::Strategic(json!({"status": {"conditions": [ready]}}));
        nodes.patch_status(node, &PatchParams::default(), &patch).await?;
    }
    Ok(())
}

async fn sync_pods(client: &Client, node: &str) -> anyhow::Result<Infallible> {
    let (pods, writer) = reflector::store();
    let own_pods = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
    let mut changes = std::pin::pin!(watcher(Api::<Pod>::all(client.clone()), own_pods).reflect(writer));
    loop {
        // The timeout also picks up a change of behaviour.
        if let Ok(change) = timeout(RESYNC_INTERVAL, changes.try_next()).await {
            change?;
        }
        let behaviour = BEHAVIOURS.lock().get(node).copied().unwrap_or(Behaviour::Normal);
        for pod in pods.state() {
            match sync_pod(client, &pod, behaviour).await {
                // The pod has changed or gone since this copy of it, and the watch will bring that change.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
                result => result?,
            }
        }
    }
}

async fn sync_pod(client: &Client, pod: &Pod, behaviour: Behaviour) -> kube::Result<()> {
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap());
    if pod.metadata.deletion_timestamp.is_some() {
        let same_pod = Preconditions { uid: pod.uid(), resource_version: None };
        api.delete(&pod.name_any(), &DeleteParams::default().grace_period(0).preconditions(same_pod)).await?;
        return Ok(());
    }

    let Some(status) = changed_status(pod, behaviour) else { return Ok(()) };
    let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": status});
    api.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await?;
    Ok(())
}

/// The status to report, unless the pod has it already.
fn changed_status(pod: &Pod, behaviour: Behaviour) -> Option<Value> {
    let containers = &pod.spec.as_ref().unwrap().containers;
    // The command of a pull pod does not exist, so its images are pulled but its containers never start.
    let runs = !pod.labels().contains_key("holdfast.dev/pull");
    let is_unready = |container: &Container| match behaviour {
        Behaviour::UnreadyImage(start) | Behaviour::CrashingImage(start) => {
            container.image.as_ref().unwrap().starts_with(start)
        }
        _ => false,
    };
    let is_ready = runs && !containers.iter().any(is_unready);
    let readiness = if is_ready { "True" } else { "False" };

    let has_image =
        |start: &str| containers.iter().any(|container| container.image.as_ref().unwrap().starts_with(start));
    let crashes = runs && matches!(behaviour, Behaviour::CrashingImage(start) if has_image(start));
    let has_crashed = crashes || (runs && matches!(behaviour, Behaviour::RestartingImage(start) if has_image(start)));
    let restarts = 2 * i32::from(has_crashed);

    let current = json!(pod);
    let is_current = condition(&current, "Ready").is_some_and(|ready| ready["status"] == readiness)
        && current["status"]["containerStatuses"][0]["restartCount"] == restarts;
    if is_current || behaviour == Behaviour::NoPodStatus {
        return None;
    }

    let now = Time(jiff::Timestamp::now());
    let exit = json!({"exitCode": 3, "reason": "Error", "startedAt": now, "finishedAt": now});
    let has_images = runs || behaviour != Behaviour::FailingPulls;
    let state = match runs {
        _ if crashes => json!({"waiting": {"reason": "CrashLoopBackOff"}}),
        _ if !has_images => json!({"waiting": {"reason": "ErrImagePull", "message": "no route to the registry"}}),
        true => json!({"running": {"startedAt": pod.metadata.creation_timestamp}}),
        false => json!({"waiting": {"reason": "RunContainerError"}}),
    };
    let container_status = |Container { name, image, .. }: &Container| {
        json!({
            "name": name,
            "image": image,
            "imageID": if has_images { image.as_deref() } else { Some("") },
            "ready": is_ready,
            "restartCount": restarts,
            "lastState": {"terminated": has_crashed.then_some(&exit)},
            "state": state,
        })
    };
    let reason = (!is_ready).then_some("ContainersNotReady");
    Some(json!({
        "phase": if runs { "Running" } else { "Pending" },
        "conditions": [{"type": "Ready", "status": readiness, "reason": reason, "lastTransitionTime": now}],
        "containerStatuses": containers.iter().map(container_status).collect::<Vec<_>>(),
    }))
}
