//! A Pod, trimmed to what decisions need. Its kubelet can write what comes from status and annotations.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, ObjectReference, Pod, PodCondition, PodSpec};

use super::{Grace, NodeName, Revision, Uid, Version, grace};
use crate::keys;

#[derive(Clone, Debug, Default)]
pub struct PodFacts {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    pub version: Version,
    pub created: Timestamp,
    /// Where it runs or, for a DaemonSet's pod that waits for the scheduler, where it must.
    pub node: NodeName,
    pub daemon_set: Option<Owner>,
    pub revision: Revision,
    /// Set on a pull pod: the pod whose upgrade it prepares, and the revision that it pulls.
    pub pulls_for: Option<(Uid, Revision)>,
    pub terminating: bool,
    pub ready: bool,
    /// It is not ready only because its node fell silent. Its kubelet last said that it was, and has yet to say more.
    pub unheard: bool,
    /// When `ready` took its value, by the clock of whoever set it.
    pub since: Timestamp,
    /// Why the pod as a whole does not run.
    pub stall: Option<Stall>,
    /// Empty for pods that Holdfast neither upgrades nor made.
    pub containers: Vec<ContainerFacts>,
    pub marks: Marks,
    /// For each of the taints of an offline node.
    pub grace: [Grace; 2],
    pub own_tolerations: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Owner {
    pub name: String,
    pub uid: Uid,
}

#[derive(Clone, Debug, Default)]
pub struct ContainerFacts {
    pub name: String,
    pub image: String,
    pub image_present: bool,
    pub restarts: i32,
    pub stall: Option<Stall>,
}

/// A reason and message from Kubernetes for something that is neither running nor simply starting.
#[derive(Clone, Debug, Default)]
pub struct Stall {
    pub reason: String,
    pub message: String,
}

impl std::fmt::Display for Stall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // A kubelet wrote this, and it ends up in other objects.
        write!(f, "{:.64}", self.reason)?;
        if self.message.is_empty() { Ok(()) } else { write!(f, ": {:.600}", self.message) }
    }
}

/// What Holdfast has written onto the pod, unparsed.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    pub request: Option<String>,
    pub target: Option<String>,
    pub need_upgrade: Option<Box<PodCondition>>,
}

impl Marks {
    pub fn is_empty(&self) -> bool {
        self.request.is_none() && self.target.is_none() && self.need_upgrade.is_none()
    }
}

impl PodFacts {
    /// For an Event about this pod.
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

    /// [`Self::first_stall`] for any pod, with its name.
    pub fn stall_of(pod: &Pod) -> Option<String> {
        let facts = Self { containers: containers(pod), ..pod.into() };
        facts.first_stall().map(|stall| format!("pod {} has {stall}", facts.name))
    }

    pub fn has_restarted(&self) -> bool {
        self.containers.iter().any(|container| container.restarts > 0)
    }

    /// The first reason that Kubernetes gives why the pod or one of its containers does not run.
    pub fn first_stall(&self) -> Option<&Stall> {
        self.stall.iter().chain(self.containers.iter().flat_map(|container| &container.stall)).next()
    }
}

impl From<&Pod> for PodFacts {
    fn from(pod: &Pod) -> Self {
        let meta = &pod.metadata;
        let label = |key| meta.labels.as_ref()?.get(key).map(|value: &String| Revision::from(value.as_str()));
        let annotation = |key| meta.annotations.as_ref()?.get(key).cloned();
        let owners = || meta.owner_references.iter().flatten();
        let daemon_set = owners()
            .find(|owner| owner.controller == Some(true) && owner.kind == "DaemonSet" && owner.api_version == "apps/v1")
            .map(|owner| Owner { name: owner.name.clone(), uid: owner.uid.as_str().into() });
        let pulls_for = owners().find(|owner| owner.kind == "Pod").map(|owner| owner.uid.as_str().into());
        let pulls_for = pulls_for.zip(label(keys::pod::PULL));
        let created = meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
        let ready = condition(pod, "Ready");
        Self {
            namespace: meta.namespace.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
            uid: Uid::of(meta),
            version: Version::of(meta),
            created,
            node: pod.spec.as_ref().and_then(node_of).unwrap_or_default().into(),
            revision: label(keys::pod::REVISION).unwrap_or_default(),
            terminating: meta.deletion_timestamp.is_some(),
            ready: ready.is_some_and(|condition| condition.status == "True"),
            // A kubelet always gives a reason, and Kubernetes' node controller never does.
            unheard: ready.is_some_and(|condition| condition.status == "False" && condition.reason.is_none()),
            since: ready.and_then(|condition| condition.last_transition_time.as_ref()).map_or(created, |time| time.0),
            stall: pod_stall(pod),
            containers: if daemon_set.is_some() || pulls_for.is_some() { containers(pod) } else { Vec::new() },
            marks: Marks {
                request: annotation(keys::pod::REQUEST),
                target: annotation(keys::pod::TARGET),
                need_upgrade: condition(pod, keys::pod::NEED_UPGRADE).cloned().map(Box::new),
            },
            grace: grace(pod.spec.as_ref().and_then(|spec| spec.tolerations.as_deref()).unwrap_or_default()),
            own_tolerations: annotation(keys::pod::OWN_TOLERATIONS),
            daemon_set,
            pulls_for,
        }
    }
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

fn node_of(spec: &PodSpec) -> Option<&str> {
    if let Some(name) = &spec.node_name {
        return Some(name);
    }
    let required = &spec.affinity.as_ref()?.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution;
    let fields = required.as_ref()?.node_selector_terms.first()?.match_fields.as_ref()?;
    Some(fields.iter().find(|field| field.key == "metadata.name")?.values.as_ref()?.first()?)
}

fn stall(reason: Option<&String>, message: Option<&String>) -> Option<Stall> {
    Some(Stall { reason: reason?.clone(), message: message.cloned().unwrap_or_default() })
}

fn pod_stall(pod: &Pod) -> Option<Stall> {
    let status = pod.status.as_ref()?;
    if status.phase.as_deref() == Some("Failed") {
        return stall(status.reason.as_ref(), status.message.as_ref());
    }
    let unscheduled = condition(pod, "PodScheduled").filter(|condition| condition.status == "False")?;
    stall(unscheduled.reason.as_ref(), unscheduled.message.as_ref())
}

fn containers(pod: &Pod) -> Vec<ContainerFacts> {
    let statuses = pod.status.iter().flat_map(|s| s.init_container_statuses.iter().chain(&s.container_statuses));
    let statuses: Vec<&ContainerStatus> = statuses.flatten().collect();
    let specs = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
    specs
        .map(|spec| {
            let status = statuses.iter().find(|status| status.name == spec.name);
            let waiting = status.and_then(|status| status.state.as_ref()?.waiting.as_ref());
            ContainerFacts {
                name: spec.name.clone(),
                image: spec.image.clone().unwrap_or_default(),
                image_present: status.is_some_and(|status| !status.image_id.is_empty()),
                restarts: status.map_or(0, |status| status.restart_count),
                stall: waiting
                    .and_then(|waiting| stall(waiting.reason.as_ref(), waiting.message.as_ref()))
                    .filter(|stall| !matches!(&*stall.reason, "ContainerCreating" | "PodInitializing")),
            }
        })
        .collect()
}
