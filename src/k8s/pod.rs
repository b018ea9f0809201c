//! The parts of a Pod that Holdfast reads.
//!
//! The informer cache keeps a [`PodInfo`] in place of each Pod in the cluster, so it is kept small. A pod's kubelet can
//! write every field that comes from the status or from annotations, so those are untrusted input.

use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, ContainerStatus, ObjectReference, Pod, PodCondition, PodSpec};

use super::toleration::{EvictionDelays, eviction_delays};
use super::{Crash, NodeName, ResourceVersion, Revision, Uid};
use crate::keys;

/// The reasons for which a container waits during a normal start.
const STARTING_REASONS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

/// A trimmed Pod.
#[derive(Clone, Debug, Default)]
pub struct PodInfo {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    pub version: ResourceVersion,
    pub created: Timestamp,
    /// The node that the pod runs on. For a DaemonSet's pod that is not scheduled yet, the node that it is pinned to.
    pub node: NodeName,
    /// The addresses that the pod holds on the pod network.
    pub ips: Box<[IpAddr]>,
    /// The DaemonSet that controls the pod.
    pub daemon_set: Option<Owner>,
    /// The DaemonSet revision that the pod was created from. It is empty if the pod has no such label.
    pub revision: Revision,
    /// Set on a pull pod, which exists only to pull images ahead of an upgrade. It holds the UID of the pod to be
    /// upgraded, and the revision whose images are pulled.
    pub pulls_for: Option<(Uid, Revision)>,
    pub terminating: bool,
    /// Whether the `Ready` condition is `True`.
    pub ready: bool,
    /// The pod is not ready only because the node controller marked it so when its node became unreachable. Its kubelet
    /// last reported it as ready, and has not reported since.
    pub awaiting_kubelet: bool,
    /// When the `Ready` condition last changed, by the clock of whichever component changed it.
    pub ready_changed_at: Timestamp,
    /// Why the pod as a whole is not running: it has failed, or cannot be scheduled.
    pub stuck_reason: Option<StuckReason>,
    /// Init containers, then regular ones. To save memory, it is filled only for DaemonSets' pods and pull pods.
    pub containers: Box<[ContainerInfo]>,
    pub upgrade_state: StoredUpgradeState,
    /// How long the pod's current tolerations let it stay on an offline node.
    pub eviction_delays: EvictionDelays,
    /// The annotation [`keys::pod::ORIGINAL_TOLERATIONS`], unparsed.
    pub original_tolerations: Option<String>,
}

/// The object that an owner reference points to.
#[derive(Clone, Debug, Default)]
pub struct Owner {
    pub name: String,
    pub uid: Uid,
}

/// A container's spec and status, trimmed.
#[derive(Clone, Debug, Default)]
pub struct ContainerInfo {
    pub name: String,
    pub image: String,
    /// Whether the kubelet has reported an image ID, which means that the image is on the node.
    pub image_present: bool,
    pub restarts: i32,
    /// Its latest exit, if that was a crash.
    pub crash: Option<Box<Crash>>,
    /// Why the container is waiting, unless it is simply starting.
    pub stuck_reason: Option<StuckReason>,
}

/// The reason and message that Kubernetes gives for a pod or container that is neither running nor simply starting.
#[derive(Clone, Debug, Default)]
pub struct StuckReason {
    pub reason: String,
    pub message: String,
}

impl StuckReason {
    /// Returns `None` if the status has no reason.
    fn from_status(reason: &Option<String>, message: &Option<String>) -> Option<Self> {
        Some(Self { reason: reason.clone()?, message: message.clone().unwrap_or_default() })
    }
}

impl fmt::Display for StuckReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Both parts are truncated, because a kubelet wrote them and they are copied into other objects.
        write!(f, "{:.64}", self.reason)?;
        if !self.message.is_empty() {
            write!(f, ": {:.600}", self.message)?;
        }
        Ok(())
    }
}

/// The upgrade state that Holdfast has written onto the pod, unparsed. `upgrade_api::state` interprets it.
#[derive(Clone, Debug, Default)]
pub struct StoredUpgradeState {
    /// The annotation [`keys::pod::REQUEST`].
    pub request: Option<String>,
    /// The annotation [`keys::pod::TARGET`].
    pub target: Option<String>,
    /// The condition [`keys::pod::NEED_UPGRADE`].
    pub need_upgrade: Option<Box<PodCondition>>,
}

impl StoredUpgradeState {
    pub fn is_empty(&self) -> bool {
        self.request.is_none() && self.target.is_none() && self.need_upgrade.is_none()
    }
}

impl PodInfo {
    /// A reference to this pod, for an Event.
    pub fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.to_string()),
            ..Default::default()
        }
    }

    /// A phrase that names one of Holdfast's own pods and says why it is stuck, or `None` if it is not. It also works for
    /// pods whose containers a `PodInfo` leaves out.
    pub fn describe_stuck(pod: &Pod) -> Option<String> {
        let info = Self { containers: containers(pod), ..Self::from(pod) };
        let stuck_reason = info.first_stuck_reason()?;
        let advice = match stuck_reason.reason.as_str() {
            "ErrImagePull" | "ImagePullBackOff" => {
                "; check the name, and pass --image-pull-secret for a private registry"
            }
            _ => "",
        };
        Some(format!("pod {} has {stuck_reason}{advice}", info.name))
    }

    /// Whether any container has restarted.
    pub fn has_restarted(&self) -> bool {
        self.containers.iter().any(|container| container.restarts > 0)
    }

    /// The latest crash of any container, with that container.
    pub fn last_crash(&self) -> Option<(&ContainerInfo, &Crash)> {
        let crashes = self.containers.iter().filter_map(|container| Some((container, container.crash.as_deref()?)));
        crashes.max_by_key(|(_, crash)| (crash.is_down, crash.at))
    }

    /// Why the pod is stuck or, failing that, why the first of its stuck containers is.
    pub fn first_stuck_reason(&self) -> Option<&StuckReason> {
        let of_a_container = || self.containers.iter().find_map(|container| container.stuck_reason.as_ref());
        self.stuck_reason.as_ref().or_else(of_a_container)
    }

    /// For a pull pod, the UID of the pod whose upgrade it prepares.
    pub(super) fn pulls_for_pod(&self) -> Option<&Uid> {
        self.pulls_for.as_ref().map(|(pod, _revision)| pod)
    }

    /// The UID of the pod's DaemonSet or, for a pull pod, of the pod whose upgrade it prepares.
    pub(super) fn owner_uid(&self) -> Option<&Uid> {
        match &self.daemon_set {
            Some(daemon_set) => Some(&daemon_set.uid),
            None => self.pulls_for_pod(),
        }
    }
}

impl From<&Pod> for PodInfo {
    fn from(pod: &Pod) -> Self {
        let metadata = &pod.metadata;
        let annotation = |key| metadata.annotations.as_ref()?.get(key).cloned();
        let created = metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
        let tolerations = pod.spec.as_ref().and_then(|spec| spec.tolerations.as_deref()).unwrap_or_default();

        let daemon_set = controlling_daemon_set(pod);
        let pulls_for = owning_pod(pod).zip(revision_label(pod, keys::pod::PULL));
        let keeps_containers = daemon_set.is_some() || pulls_for.is_some();

        let ready_condition = condition(pod, "Ready");
        let ready_transition = ready_condition.and_then(|condition| condition.last_transition_time.as_ref());

        Self {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
            uid: Uid::of(metadata),
            version: ResourceVersion::of(metadata),
            created,
            node: pod.spec.as_ref().and_then(node_name).unwrap_or_default().into(),
            ips: pod_network_ips(pod).collect(),
            daemon_set,
            revision: revision_label(pod, keys::pod::REVISION).unwrap_or_default(),
            pulls_for,
            terminating: metadata.deletion_timestamp.is_some(),
            ready: ready_condition.is_some_and(|condition| condition.status == "True"),
            awaiting_kubelet: ready_condition.is_some_and(is_set_false_by_node_controller),
            ready_changed_at: ready_transition.map_or(created, |time| time.0),
            stuck_reason: pod_stuck_reason(pod),
            containers: if keeps_containers { containers(pod) } else { Box::default() },
            upgrade_state: StoredUpgradeState {
                request: annotation(keys::pod::REQUEST),
                target: annotation(keys::pod::TARGET),
                need_upgrade: condition(pod, keys::pod::NEED_UPGRADE).cloned().map(Box::new),
            },
            eviction_delays: eviction_delays(tolerations),
            original_tolerations: annotation(keys::pod::ORIGINAL_TOLERATIONS),
        }
    }
}

/// A pod on the host network has only its node's addresses, and a finished pod has released its own.
pub fn pod_network_ips(pod: &Pod) -> impl Iterator<Item = IpAddr> {
    let uses_pod_network = pod.spec.as_ref().is_some_and(|spec| spec.host_network != Some(true));
    let status = pod.status.as_ref().filter(|_| uses_pod_network && !has_finished(pod));
    status.into_iter().flat_map(|status| status.pod_ips.iter().flatten()).filter_map(|pod_ip| pod_ip.ip.parse().ok())
}

pub fn has_finished(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))
}

fn revision_label(pod: &Pod, key: &str) -> Option<Revision> {
    let value = pod.metadata.labels.as_ref()?.get(key)?;
    Some(value.as_str().into())
}

fn controlling_daemon_set(pod: &Pod) -> Option<Owner> {
    let mut controllers = pod.metadata.owner_references.iter().flatten().filter(|owner| owner.controller == Some(true));
    let daemon_set = controllers.find(|owner| owner.kind == "DaemonSet" && owner.api_version == "apps/v1")?;
    Some(Owner { name: daemon_set.name.clone(), uid: daemon_set.uid.as_str().into() })
}

fn owning_pod(pod: &Pod) -> Option<Uid> {
    let owner = pod.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "Pod")?;
    Some(owner.uid.as_str().into())
}

fn condition<'a>(pod: &'a Pod, condition_type: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == condition_type)
}

/// A kubelet always gives a reason when it sets `Ready` to `False`, and Kubernetes' node controller never does.
fn is_set_false_by_node_controller(ready: &PodCondition) -> bool {
    ready.status == "False" && ready.reason.is_none()
}

/// `spec.nodeName` or, before scheduling, the node to which the DaemonSet controller pinned the pod by node affinity.
fn node_name(spec: &PodSpec) -> Option<&str> {
    if let Some(name) = &spec.node_name {
        return Some(name);
    }

    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
    let match_fields = required.node_selector_terms.first()?.match_fields.as_ref()?;
    let by_name = match_fields.iter().find(|field| field.key == "metadata.name")?;
    by_name.values.as_ref()?.first().map(String::as_str)
}

fn pod_stuck_reason(pod: &Pod) -> Option<StuckReason> {
    let status = pod.status.as_ref()?;
    if status.phase.as_deref() == Some("Failed") {
        return StuckReason::from_status(&status.reason, &status.message);
    }

    let unscheduled = condition(pod, "PodScheduled").filter(|condition| condition.status == "False")?;
    StuckReason::from_status(&unscheduled.reason, &unscheduled.message)
}

fn containers(pod: &Pod) -> Box<[ContainerInfo]> {
    let Some(spec) = &pod.spec else { return Box::default() };
    let info =
        |container: &Container, is_init| container_info(container, container_status(pod, &container.name), is_init);
    let init_containers = spec.init_containers.iter().flatten().map(|container| info(container, true));
    init_containers.chain(spec.containers.iter().map(|container| info(container, false))).collect()
}

fn container_status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    let status = pod.status.as_ref()?;
    let mut all = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    all.find(|container| container.name == name)
}

fn container_info(container: &Container, status: Option<&ContainerStatus>, is_init: bool) -> ContainerInfo {
    // A sidecar is an init container that keeps running.
    let runs_to_completion = is_init && container.restart_policy.is_none();
    ContainerInfo {
        name: container.name.clone(),
        image: container.image.clone().unwrap_or_default(),
        image_present: status.is_some_and(|status| !status.image_id.is_empty()),
        restarts: status.map_or(0, |status| status.restart_count),
        crash: status.and_then(|status| Crash::from_status(status, runs_to_completion)).map(Box::new),
        stuck_reason: status.and_then(container_stuck_reason),
    }
}

fn container_stuck_reason(status: &ContainerStatus) -> Option<StuckReason> {
    let waiting = status.state.as_ref()?.waiting.as_ref()?;
    let stuck_reason = StuckReason::from_status(&waiting.reason, &waiting.message)?;
    let is_starting = STARTING_REASONS.contains(&stuck_reason.reason.as_str());
    if is_starting { None } else { Some(stuck_reason) }
}
