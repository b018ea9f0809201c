//! Kubelets that run nothing. They renew their Leases, take time over pulls, starts and stops, and report as real ones do.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::harness::{Value, json};

/// A kubelet's default.
const HEARTBEAT: Duration = Duration::from_secs(10);
const PULL: Duration = Duration::from_secs(2);
const START_OR_STOP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct State {
    pub online: HashSet<String>,
    /// The name and image of the ready pod on each node that is online.
    pub serving: HashMap<String, (String, String)>,
    /// The most such nodes that have been without one at a time.
    pub most_unavailable: usize,
    images: HashSet<(String, String)>,
    /// Pods that are being started, and pods that are being stopped.
    begun: HashSet<(String, bool)>,
}

pub async fn run(client: Client, state: Arc<Mutex<State>>) {
    let nodes: Vec<_> = state.lock().online.iter().cloned().collect();
    let beats = nodes.into_iter().map(|node| beat(client.clone(), state.clone(), node));
    tokio::join!(futures::future::join_all(beats), run_pods(Api::default_namespaced(client.clone()), state.clone()));
}

async fn beat(client: Client, state: Arc<Mutex<State>>, node: String) {
    let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
    let mut lease = Lease::default();
    lease.metadata.name = Some(node.clone());
    sleep(HEARTBEAT.mul_f64(fastrand::f64())).await;
    while state.lock().online.contains(&node) {
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(jiff::Timestamp::now()));
        // An update creates a Lease that is missing.
        lease = leases.replace(&node, &Default::default(), &lease).await.unwrap_or(lease);
        sleep(HEARTBEAT).await;
    }
}

async fn run_pods(pods: Api<Pod>, shared: Arc<Mutex<State>>) {
    let mut events = watcher::watcher(pods.clone(), Default::default()).default_backoff().boxed();
    while let Some(event) = events.next().await {
        let (pod, gone) = match event {
            Ok(Event::Apply(pod) | Event::InitApply(pod)) => (pod, false),
            Ok(Event::Delete(pod)) => (pod, true),
            _ => continue,
        };
        let (name, spec, state) = (pod.name_any(), pod.spec.as_ref().unwrap(), &mut *shared.lock());
        let Some(node) = spec.node_name.clone().filter(|node| state.online.contains(node)) else { continue };
        let (image, stopping) = (spec.containers[0].image.clone().unwrap(), pod.metadata.deletion_timestamp.is_some());
        if gone || stopping {
            if state.serving.get(&node).is_some_and(|(serving, _)| *serving == name) {
                state.serving.remove(&node);
                state.most_unavailable = state.most_unavailable.max(state.online.len() - state.serving.len());
            }
        } else if pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running")) {
            state.serving.insert(node.clone(), (name.clone(), image.clone()));
        }
        if gone || !state.begun.insert((pod.uid().unwrap(), stopping)) {
            continue;
        }
        let (pods, must_pull) = (pods.clone(), state.images.insert((node, image.clone())));
        tokio::spawn(async move {
            sleep(START_OR_STOP + if must_pull { PULL } else { Duration::ZERO }).await;
            if stopping {
                return drop(pods.delete(&name, &DeleteParams::default().grace_period(0)).await);
            }
            let patch = Patch::Strategic(json!({"status": started(&pod, &image)}));
            let _ = pods.patch_status(&name, &PatchParams::default(), &patch).await;
        });
    }
}

fn started(pod: &Pod, image: &str) -> Value {
    let (now, runs) = (Time(jiff::Timestamp::now()), !pod.labels().contains_key("holdfast.dev/pull"));
    let state =
        if runs { json!({"running": {"startedAt": now}}) } else { json!({"waiting": {"reason": "RunContainerError"}}) };
    json!({
        "phase": if runs { "Running" } else { "Pending" },
        "conditions": [{"type": "Ready", "status": if runs { "True" } else { "False" }, "reason": (!runs).then_some("ContainersNotReady"), "lastTransitionTime": now}],
        "containerStatuses": [{"name": "main", "image": image, "imageID": image, "ready": runs, "restartCount": 0, "state": state}],
    })
}
