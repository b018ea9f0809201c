//! Decides which revision a new pod of a pinned DaemonSet gets. The pod webhook calls this, on any replica.
//!
//! It reads from the API server and never from a cache, because the leader may have moved the node's pin a moment ago. If
//! it cannot tell the revision, the pod is not created, and Kubernetes tries again.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::Value;

pub use super::revisions::restore::Restored;
use super::revisions::{Template, restore, store};
use super::rollout_state::StoredRolloutState;
use crate::k8s::{PodInfo, Revision, Uid, describe_error};
use crate::upgrade_api::policy::Policy;
use crate::{keys, parse};

/// Why a pod cannot be created now.
#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error("cannot read the pod: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("cannot read the node's revision: {0}")]
    Api(String),
    #[error("Holdfast has not recorded the nodes' revisions yet")]
    NotRecorded,
    #[error("the pod template of revision {0} is gone")]
    TemplateGone(Revision),
}

impl From<kube::Error> for PinError {
    fn from(error: kube::Error) -> Self {
        Self::Api(describe_error(error))
    }
}

/// Returns what `pod` must be changed to, or `None` if it may be created as it is.
pub async fn pin_pod(
    client: &Client,
    namespace: &str,
    pod: &Value,
    dry_run: bool,
) -> Result<Option<Restored>, PinError> {
    let info = PodInfo::from(&Pod::deserialize(pod)?);
    // The name becomes part of a URL.
    let Some(owner) = info.daemon_set.as_ref().filter(|owner| parse::is_object_name(&owner.name)) else {
        return Ok(None);
    };

    let daemon_set = Api::<DaemonSet>::namespaced(client.clone(), namespace).get_opt(&owner.name).await?;
    let is_pinned_owner = |found: &DaemonSet| Uid::of(&found.metadata) == owner.uid && Policy::of(found).is_pinned;
    let Some(daemon_set) = daemon_set.filter(is_pinned_owner) else { return Ok(None) };

    // The controller tries a revision before it moves the pin there.
    let on_trial = pod["metadata"]["annotations"][keys::pod::TRIAL].as_str().filter(|_| dry_run);
    let wanted = match on_trial {
        Some(revision) => revision.into(),
        None => revision_of_node(client, &daemon_set, &info).await?,
    };
    if wanted == info.revision {
        return Ok(None);
    }

    let live = Template::list(client, &daemon_set).await?;
    let template = async |revision: &Revision| match live.iter().find(|template| template.revision == *revision) {
        Some(template) => Ok(template.clone()),
        None => store::get(client, &owner.uid, revision).await?.ok_or_else(|| PinError::TemplateGone(revision.clone())),
    };
    Ok(Some(restore::restore(pod, &template(&info.revision).await?, &template(&wanted).await?)))
}

async fn revision_of_node(client: &Client, daemon_set: &DaemonSet, pod: &PodInfo) -> Result<Revision, PinError> {
    let state = StoredRolloutState::read(client, &Uid::of(&daemon_set.metadata)).await?.state;

    // A DaemonSet that has never been changed has only one revision, so its first pods need not wait.
    if state.pins.is_none() && daemon_set.metadata.generation > Some(1) {
        return Err(PinError::NotRecorded);
    }
    Ok(state.revision_for_new_pod(&pod.node, &pod.revision).clone())
}
