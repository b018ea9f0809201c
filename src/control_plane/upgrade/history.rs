//! Lists a DaemonSet's revisions with their nodes and their failures. Any replica can do this.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::{Api, Client};

use super::revisions::Revisions;
use super::rollout_state::StoredRolloutState;
use crate::k8s::{InformerCache, StatusError, Uid};
use crate::upgrade_api::history::{RevisionSummary, RolloutHistory};
use crate::upgrade_api::policy::Policy;
use crate::{keys, parse};

pub async fn read(
    client: &Client,
    cache: &InformerCache,
    namespace: &str,
    name: &str,
) -> Result<RolloutHistory, StatusError> {
    // Both become part of a URL.
    let daemon_set = match parse::is_object_name(namespace) && parse::is_object_name(name) {
        true => Api::<DaemonSet>::namespaced(client.clone(), namespace).get_opt(name).await?,
        false => None,
    };
    let Some(daemon_set) = daemon_set.filter(|daemon_set| Policy::of(daemon_set).is_managed()) else {
        let message = format!("Holdfast manages no DaemonSet {name:.253} in namespace {namespace:.63}");
        return Err(StatusError::new(404, message));
    };

    let Some((revisions, templates)) = Revisions::read(client, &daemon_set).await? else {
        return Err(StatusError::new(
            503,
            "Kubernetes has not yet recorded the DaemonSet's newest revision; try again",
        ));
    };
    let uid = Uid::of(&daemon_set.metadata);
    let history = StoredRolloutState::read(client, &uid).await?.state.history;
    cache.wait_for_pod_sync().await;
    let pods = cache.pods_owned_by(namespace, &uid);

    let mut summaries = Vec::new();
    for target in revisions.iter() {
        let revision = &target.revision;
        let own_pods: Vec<_> = pods.iter().filter(|pod| pod.revision == *revision && !pod.terminating).collect();
        // The record may still be that of an earlier release of this revision.
        let record = history.get(revision);
        let failure = record.filter(|record| record.number >= target.number).and_then(|record| record.failure.as_ref());

        summaries.push(RevisionSummary {
            number: target.number,
            revision: revision.to_string(),
            newest: *revision == revisions.newest.revision,
            images: target.containers_with_images().map(|(_, image)| image.to_owned()).collect(),
            change_cause: templates.by_revision[revision].change_cause.clone(),
            nodes: own_pods.len() as i64,
            ready_nodes: own_pods.iter().filter(|pod| pod.ready).count() as i64,
            verified: record.is_some_and(|record| record.is_good()),
            failed: failure.is_some(),
            failed_at: failure.map(|failure| Time(failure.at)),
            failure: failure.map(|failure| failure.cause.clone()).unwrap_or_default(),
        });
    }
    summaries.sort_by_key(|summary| summary.number);

    Ok(RolloutHistory {
        api_version: keys::GROUP_VERSION.into(),
        kind: <RolloutHistory as k8s_openapi::Resource>::KIND.into(),
        metadata: ObjectMeta { name: Some(name.into()), namespace: Some(namespace.into()), ..Default::default() },
        revisions: summaries,
    })
}
