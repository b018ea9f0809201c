//! Creates and deletes pull pods.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client};

use super::setbacks::Failure;
use super::trial::NodeUsage;
use crate::control_plane::upgrade::placement;
use crate::control_plane::upgrade::pull::{self, Form};
use crate::k8s::{NodeInfo, PodInfo, ignore_not_found};
use crate::upgrade_api::TargetRevision;

/// Creates the pod that pulls the images of `target` onto `node`, the node of `pod`, unless it exists.
pub async fn create_pull_pod(
    client: &Client,
    target: &TargetRevision,
    pod: &PodInfo,
    node: Option<&NodeInfo>,
) -> Result<(), Failure> {
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let must_be_critical = placement::is_critical(&target.spec) && node.is_some_and(placement::is_under_pressure);
    let usage = match must_be_critical {
        true => Some(NodeUsage::read(client, &pod.node).await.map_err(|error| Failure::from(&error))?),
        false => None,
    };

    // The code of a rejection does not say which rule caused it, so each form is tried in turn.
    let mut causes = Vec::new();
    for form in Form::IN_ORDER_OF_PREFERENCE {
        let manifest: Pod = serde_json::from_value(pull::manifest(target, pod, form, must_be_critical))
            .map_err(|error| Failure::permanent(error.to_string()))?;

        let would_evict =
            usage.as_ref().zip(manifest.spec.as_ref()).is_some_and(|(usage, spec)| !usage.has_room_for_another(spec));
        if would_evict {
            causes.push(format!("node {} is full", pod.node));
            continue;
        }

        match api.create(&PostParams::default(), &manifest).await {
            Ok(_) => return Ok(()),
            Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => return Ok(()),
            Err(error) => match Failure::from(&error) {
                Failure { is_permanent: true, cause } => causes.push(cause),
                transient => return Err(transient),
            },
        }
    }

    // The last form is the most like the DaemonSet's own pod, so its rejection says the most.
    Err(Failure::permanent(causes.pop().unwrap_or_default()))
}

/// Deletes a pull pod, if it still exists.
pub async fn delete_pull_pod(client: &Client, pull_pod: &PodInfo) -> kube::Result<()> {
    let this_pod_only = Preconditions { uid: Some(pull_pod.uid.to_string()), resource_version: None };
    // Without a grace period, the pod is removed even if its node is offline. It runs nothing that would need one.
    let params = DeleteParams::default().grace_period(0).preconditions(this_pod_only);
    let api = Api::<Pod>::namespaced(client.clone(), &pull_pod.namespace);
    ignore_not_found(api.delete(&pull_pod.name, &params).await)
}
