//! What holds upgrades up.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::{Facts, Problems, failed, some_of, warning};
use crate::install::rivals;
use crate::keys;
use crate::upgrade::policy::Policy;
use crate::upgrade::rollout::read_report;
use crate::upgrade::{Outcome, Phase, PodUpgrade};

const OLD: SignedDuration = SignedDuration::from_hours(24);

pub async fn rollouts(facts: &Facts) -> Problems {
    let mut problems = Vec::new();
    for set in Api::<DaemonSet>::all(facts.client.clone()).list(&ListParams::default()).await? {
        let (namespace, name) = (set.namespace().unwrap_or_default(), set.name_any());
        if let Some(mistake) = Policy::of(&set).problems.first() {
            problems.push(failed(format!("DaemonSet {namespace}/{name}: {mistake}"), "correct the annotation"));
        } else if let Some(report) = read_report(&set).filter(|report| report.outcome == Outcome::Halted) {
            let cure = format!("release a fix, or kubectl -n {namespace} rollout undo daemonset/{name}");
            problems.push(failed(format!("DaemonSet {namespace}/{name} is halted: {}", report.message), cure));
        }
    }
    // Where the servers do not answer, another check says so.
    if facts.sessions.is_ok() {
        let mut pods = Api::<PodUpgrade>::all(facts.client.clone()).list(&ListParams::default()).await?.items;
        pods.retain(|pod| pod.status.phase == Phase::Failed);
        let names =
            some_of(pods.iter().map(|pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())));
        problems.extend(names.map(|names| {
            failed(
                format!("the upgrade of {names} fails: {}", pods[0].status.message),
                "push the image, or correct its name or pull secret",
            )
        }));
    }
    Ok(problems)
}

pub fn inhibits(facts: &Facts) -> Problems {
    let old = facts.sessions()?.iter().filter_map(|session| {
        let since =
            session.status.inhibited_since.as_ref().filter(|since| Timestamp::now().duration_since(since.0) > OLD)?;
        Some(format!("{} (since {:.0})", session.metadata.name.as_ref()?, since.0))
    });
    let cure = format!("remove it from {}/inhibit there, or pass it with holdfast upgrade --force", keys::STATE_DIR);
    Ok(Vec::from_iter(
        some_of(old).map(|nodes| warning(format!("an inhibit file stops every upgrade on {nodes}"), cure)),
    ))
}

pub async fn rivals(facts: &Facts) -> Problems {
    let found = rivals::find(&facts.client).await?;
    Ok(found.into_iter().map(|rival| failed(rival, rivals::CURE)).collect())
}
