//! Finds out whether a new pod could take an old one's place, before the old one is deleted.
//!
//! A running pod proves little, because its namespace and the template may both have changed since it was admitted. So
//! the controller creates the new pod as a dry run, which passes through all of kube-apiserver's admission: Pod
//! Security, LimitRanges, quotas, policies and webhooks. It then checks that the node has room for the result.
//!
//! For an earlier revision the dry run also passes through Holdfast's own pod webhook, and so shows that it works.

use std::collections::HashMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::api::{ListParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use super::references;
use super::setbacks::Failure;
use crate::control_plane::upgrade::revisions::Revisions;
use crate::control_plane::upgrade::rollout_state::History;
use crate::control_plane::upgrade::{capacity, placement};
use crate::k8s::{NodeInfo, NodeName, PodInfo, Uid};
use crate::keys;
use crate::upgrade_api::TargetRevision;

/// Tries the pods of one DaemonSet.
pub struct Trial<'a> {
    pub client: &'a Client,
    pub daemon_set: &'a DaemonSet,
    pub revisions: &'a Revisions,
    pub history: &'a History,
}

impl Trial<'_> {
    /// Fails if a pod of `target` could not start in place of `old`.
    pub async fn check_replacement(&self, target: &TargetRevision, old: &PodInfo) -> Result<(), Failure> {
        let spec = self.check_creation(target, &old.node, Some(old)).await?;

        // Admission can add a node selector, for the namespace or the RuntimeClass.
        let has_own_selector = spec.node_selector == self.revisions.newest.spec.node_selector;
        if has_own_selector && capacity::requests(&spec).is_empty() {
            return Ok(());
        }
        let usage = NodeUsage::read(self.client, &old.node).await.map_err(|error| Failure::from(&error))?;
        usage.check_replacement(&old.uid, &spec).map_err(Failure::permanent)
    }

    /// Fails if a pod of `target` would not be admitted once `old` is gone, or would lack a ConfigMap or a Secret.
    /// Otherwise returns its spec.
    pub async fn check_creation(
        &self,
        target: &TargetRevision,
        node: &NodeName,
        old: Option<&PodInfo>,
    ) -> Result<PodSpec, Failure> {
        let namespace = self.daemon_set.namespace().unwrap_or_default();
        let spec = self.admit(&namespace, target, node, old).await?;
        // A new revision's objects may be applied just after it, or be created for its first pod.
        if self.revisions.is_old(target, self.history) {
            references::check(self.client, &namespace, &target.spec).await?;
        }
        Ok(spec)
    }

    async fn admit(
        &self,
        namespace: &str,
        target: &TargetRevision,
        node: &NodeName,
        old: Option<&PodInfo>,
    ) -> Result<PodSpec, Failure> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let newest = &self.revisions.newest;
        let mut manifest = new_pod(self.daemon_set, newest, node);
        // The policy `holdfast-server-pods` lets the servers make a dry run of any pod that has this annotation.
        manifest.annotations_mut().insert(keys::pod::TRIAL.into(), target.revision.to_string());

        let failure = match pods.create(&PostParams { dry_run: true, ..Default::default() }, &manifest).await {
            Ok(admitted) if PodInfo::from(&admitted).revision == target.revision => {
                return Ok(admitted.spec.unwrap_or_default());
            }
            Ok(_) => {
                let webhook = keys::object::PIN_WEBHOOK;
                let cause = format!("kube-apiserver does not call the webhook {webhook}; run holdfast doctor");
                return Err(Failure::permanent(cause));
            }
            Err(error) => Failure::from(&error),
        };
        let Some(old) = old.filter(|_| failure.is_permanent) else { return Err(failure) };

        // The quota is the last step of admission, so such a pod has passed all others.
        let old_spec = pods.get(&old.name).await.map_err(|error| Failure::from(&error))?.spec.unwrap_or_default();
        if !capacity::fits_quota_without(&failure.cause, &old_spec) {
            return Err(failure);
        }
        let PodSpec { affinity, node_selector, tolerations, .. } = manifest.spec.unwrap_or_default();
        Ok(PodSpec { affinity, node_selector, tolerations, ..target.spec.clone() })
    }
}

/// The pod as Kubernetes' DaemonSet controller would create it.
fn new_pod(daemon_set: &DaemonSet, newest: &TargetRevision, node: &NodeName) -> Pod {
    let mut spec = newest.spec.clone();
    spec.tolerations = Some(placement::tolerations(&newest.spec));
    let by_name = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let node_affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    node_affinity.required_during_scheduling_ignored_during_execution =
        serde_json::from_value(json!({"nodeSelectorTerms": [by_name]})).ok();

    let mut pod = Pod { metadata: newest.metadata.clone(), spec: Some(spec), status: None };
    pod.metadata.generate_name = Some(format!("{}-", daemon_set.name_any()));
    pod.owner_references_mut().extend(daemon_set.controller_owner_ref(&()));
    pod.labels_mut().insert(keys::pod::REVISION.into(), newest.revision.to_string());
    pod
}

/// A node's resources, and the pods that use them.
pub struct NodeUsage {
    node: NodeInfo,
    allocatable: capacity::Amounts,
    /// The spec of each pod that has not finished, by its UID.
    pods: HashMap<Uid, PodSpec>,
}

impl NodeUsage {
    pub async fn read(client: &Client, name: &NodeName) -> kube::Result<Self> {
        let node = Api::<Node>::all(client.clone()).get(name.as_str()).await?;
        let allocatable = capacity::amounts(node.status.as_ref().and_then(|status| status.allocatable.as_ref()));

        // kube-apiserver's cache has an index by node, and etcd does not.
        let running = format!("spec.nodeName={name},status.phase!=Succeeded,status.phase!=Failed");
        let params = ListParams::default().fields(&running).match_any();
        let pods = Api::<Pod>::all(client.clone()).list(&params).await?;
        let pods = pods.into_iter().map(|pod| (Uid::of(&pod.metadata), pod.spec.unwrap_or_default())).collect();
        Ok(Self { node: node.into(), allocatable, pods })
    }

    /// Whether the node can run one more pod, with this spec, and keep all that it has.
    pub fn has_room_for_another(&self, spec: &PodSpec) -> bool {
        let count = 1000 * (self.pods.len() as i128 + 1);
        let has_slot = self.allocatable.get("pods").is_none_or(|slots| count <= *slots);

        let without_preemption = PodSpec { preemption_policy: Some("Never".into()), ..spec.clone() };
        let others: Vec<_> = self.pods.values().collect();
        has_slot
            && capacity::node_shortage(&self.allocatable, &others, &PodSpec::default(), &without_preemption).is_none()
    }

    /// Says why the node could not run a pod with this spec in place of the pod `old`.
    fn check_replacement(&self, old: &Uid, spec: &PodSpec) -> Result<(), String> {
        let name = &self.node.name;
        if !placement::matches_node(spec, &self.node) {
            return Err(format!("node {name} does not match the node selector that admission gives the pod"));
        }

        let old_spec = self.pods.get(old).cloned().unwrap_or_default();
        let others: Vec<_> = self.pods.iter().filter(|(uid, _)| *uid != old).map(|(_, spec)| spec).collect();
        match capacity::node_shortage(&self.allocatable, &others, &old_spec, spec) {
            Some(resource) => Err(format!("node {name} has too little {resource} for it")),
            None => Ok(()),
        }
    }
}
