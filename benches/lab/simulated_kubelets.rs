//! Kubelets that run no containers, for rollouts on more nodes than one machine can hold.
//!
//! Each renews its node's Lease. One watch on the namespace `default` serves them all: it waits as long as a real pull,
//! start or stop might take, and then reports the pod's status or completes its deletion. The same watch records which
//! nodes have a running pod, so it sees every change in availability.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::harness::{Value, json};

/// A kubelet's default.
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
const PULL_TIME: Duration = Duration::from_secs(2);
const START_OR_STOP_TIME: Duration = Duration::from_secs(1);
const PULL_POD_LABEL: &str = "holdfast.dev/pull";

/// The state of all simulated nodes, which the benchmark shares with the kubelets.
#[derive(Default)]
pub struct Nodes {
    /// A kubelet stops for good when its node is removed from this set.
    pub online: HashSet<String>,
    /// The running pod of each online node that has one.
    pub running_pods: HashMap<String, RunningPod>,
    /// The largest number of online nodes that were without a running pod at one time.
    pub most_unavailable: usize,
    /// Counts the failed calls and the restarted watches, after which the fields above may be wrong.
    pub failures: usize,
    /// Counts the creations, updates and deletions of pods, on any node.
    pub pod_changes: usize,
    /// Pairs of a node and an image.
    pulled_images: HashSet<(String, String)>,
    /// By pod UID, so that a further event for the pod does not repeat the action.
    begun_actions: HashSet<(String, Action)>,
}

pub struct RunningPod {
    name: String,
    image: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Action {
    Start,
    Stop,
}

impl Nodes {
    pub fn count_running(&self, image: &str) -> usize {
        self.running_pods.values().filter(|pod| pod.image == image).count()
    }

    /// Whether every online node runs this image.
    pub fn all_run(&self, image: &str) -> bool {
        self.count_running(image) == self.online.len()
    }

    /// Records an event of the watch. Returns what the pod's kubelet must do, if anything, and how long that takes.
    fn observe(&mut self, pod: &Pod, is_deleted: bool) -> Option<(Action, Duration)> {
        let node = pod.spec.as_ref().unwrap().node_name.as_ref()?;
        if !self.online.contains(node) {
            return None;
        }

        let is_terminating = pod.metadata.deletion_timestamp.is_some();
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        if is_deleted || is_terminating {
            self.record_stopped(node, &pod.name_any());
        } else if phase == Some("Running") {
            self.running_pods.insert(node.clone(), RunningPod { name: pod.name_any(), image: image_of(pod) });
            return None;
        }
        if is_deleted {
            return None;
        }

        let action = if is_terminating { Action::Stop } else { Action::Start };
        let is_new_action = self.begun_actions.insert((pod.uid().unwrap(), action));
        if !is_new_action {
            return None;
        }

        let must_pull = self.pulled_images.insert((node.clone(), image_of(pod)));
        let pull_time = if must_pull { PULL_TIME } else { Duration::ZERO };
        Some((action, pull_time + START_OR_STOP_TIME))
    }

    fn record_stopped(&mut self, node: &str, pod_name: &str) {
        let was_running = self.running_pods.get(node).is_some_and(|running| running.name == pod_name);
        if was_running {
            self.running_pods.remove(node);
            let unavailable = self.online.len() - self.running_pods.len();
            self.most_unavailable = self.most_unavailable.max(unavailable);
        }
    }

    fn record_failure(&mut self, cause: &str) {
        eprintln!("simulated kubelets: {cause}");
        self.failures += 1;
    }
}

/// Runs a kubelet for each node that is online now. They ignore the pods that `label_selector` leaves out. It never
/// returns.
pub async fn run(client: Client, nodes: Arc<Mutex<Nodes>>, label_selector: String) {
    let online: Vec<_> = nodes.lock().online.iter().cloned().collect();
    let heartbeats = online.into_iter().map(|node| renew_lease(client.clone(), nodes.clone(), node));
    let pods = Api::default_namespaced(client.clone());
    tokio::join!(futures::future::join_all(heartbeats), run_pods(pods, &label_selector, nodes.clone()));
}

async fn renew_lease(client: Client, nodes: Arc<Mutex<Nodes>>, node: String) {
    let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
    // Real kubelets do not all renew at the same moment.
    sleep(LEASE_RENEWAL_INTERVAL.mul_f64(fastrand::f64())).await;
    let mut lease = leases.get_opt(&node).await.unwrap().unwrap_or_default();
    lease.metadata.name = Some(node.clone());

    while nodes.lock().online.contains(&node) {
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(jiff::Timestamp::now()));

        // An update creates a Lease that is missing.
        match leases.replace(&node, &PostParams::default(), &lease).await {
            Ok(renewed) => lease = renewed,
            Err(error) => eprintln!("simulated kubelets: cannot renew the Lease of {node}; will retry: {error}"),
        }
        sleep(LEASE_RENEWAL_INTERVAL).await;
    }
}

async fn run_pods(pods: Api<Pod>, label_selector: &str, nodes: Arc<Mutex<Nodes>>) {
    let config = watcher::Config::default().labels(label_selector);
    let mut events = watcher::watcher(pods.clone(), config).default_backoff().boxed();
    let mut has_listed = false;

    while let Some(event) = events.next().await {
        nodes.lock().pod_changes += usize::from(matches!(event, Ok(Event::Apply(_) | Event::Delete(_))));
        let (pod, is_deleted) = match event {
            Ok(Event::Apply(pod) | Event::InitApply(pod)) => (pod, false),
            Ok(Event::Delete(pod)) => (pod, true),
            Ok(Event::InitDone) => {
                if has_listed {
                    nodes.lock().record_failure("the watch listed the pods again, and may have missed changes");
                }
                has_listed = true;
                continue;
            }
            // After an error the watcher either resumes without a gap, or lists again.
            Ok(Event::Init) | Err(_) => continue,
        };

        let Some((action, duration)) = nodes.lock().observe(&pod, is_deleted) else { continue };
        tokio::spawn(perform(action, duration, pod, pods.clone(), nodes.clone()));
    }
}

async fn perform(action: Action, duration: Duration, pod: Pod, pods: Api<Pod>, nodes: Arc<Mutex<Nodes>>) {
    sleep(duration).await;

    let name = pod.name_any();
    let result = match action {
        Action::Stop => pods.delete(&name, &DeleteParams::default().grace_period(0)).await.map(drop),
        Action::Start => {
            let patch = Patch::Strategic(json!({"status": status_after_start(&pod)}));
            pods.patch_status(&name, &PatchParams::default(), &patch).await.map(drop)
        }
    };

    match result {
        Ok(()) => {}
        // The pod was deleted meanwhile.
        Err(kube::Error::Api(status)) if status.code == 404 => {}
        Err(error) => nodes.lock().record_failure(&format!("cannot update the pod {name}: {error}")),
    }
}

fn image_of(pod: &Pod) -> String {
    pod.spec.as_ref().unwrap().containers[0].image.clone().unwrap()
}

/// A pull pod's container never runs. Its `imageID` shows that the image has been pulled.
fn status_after_start(pod: &Pod) -> Value {
    let now = Time(jiff::Timestamp::now());
    let image = image_of(pod);
    let is_pull_pod = pod.labels().contains_key(PULL_POD_LABEL);

    let (phase, ready, reason, state) = if is_pull_pod {
        ("Pending", "False", Some("ContainersNotReady"), json!({"waiting": {"reason": "RunContainerError"}}))
    } else {
        ("Running", "True", None, json!({"running": {"startedAt": now}}))
    };

    json!({
        "phase": phase,
        "conditions": [{"type": "Ready", "status": ready, "reason": reason, "lastTransitionTime": now}],
        "containerStatuses": [{
            "name": "main",
            "image": image,
            "imageID": image,
            "ready": !is_pull_pod,
            "restartCount": 0,
            "state": state,
        }],
    })
}
