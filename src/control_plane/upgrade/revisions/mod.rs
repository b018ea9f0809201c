//! Reads a DaemonSet's revisions.
//!
//! They come from its ControllerRevisions, because computing a template's hash would tie Holdfast to one version of
//! Kubernetes. Kubernetes deletes an old ControllerRevision once no pod has it, which is also the case between a pod's
//! deletion and its re-creation. So the templates of a pinned DaemonSet are also kept in ConfigMaps (`store`).
//!
//! `restore` turns a new pod into one of an earlier revision.

pub mod restore;
pub mod store;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rollout_state::History;
use crate::k8s::{Revision, Uid};
use crate::keys;
use crate::parse;
use crate::upgrade_api::TargetRevision;
use crate::upgrade_api::policy::Policy;

const CHANGE_CAUSE: &str = "kubernetes.io/change-cause";
const MAX_CHANGE_CAUSE_LENGTH: usize = 1000;

/// One revision's pod template.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Template {
    pub revision: Revision,
    pub number: i64,
    pub change_cause: String,
    /// Plain JSON, which keeps the fields that are newer than Holdfast.
    pub template: Value,
}

impl Template {
    /// Returns `None` if the object lacks the hash label or a pod template.
    fn from_controller_revision(mut stored: ControllerRevision) -> Option<Self> {
        let change_cause = stored.annotations().get(CHANGE_CAUSE).map_or("", String::as_str);
        Some(Self {
            revision: stored.labels().get(keys::pod::REVISION)?.as_str().into(),
            number: stored.revision,
            change_cause: format!("{change_cause:.MAX_CHANGE_CAUSE_LENGTH$}"),
            template: stored.data.as_mut()?.0.pointer_mut("/spec/template")?.take(),
        })
    }

    /// The templates in the ControllerRevisions that `daemon_set` owns.
    pub async fn list(client: &Client, daemon_set: &DaemonSet) -> kube::Result<Vec<Self>> {
        let api = Api::<ControllerRevision>::namespaced(client.clone(), &daemon_set.namespace().unwrap_or_default());
        let selector = daemon_set.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()).ok());
        let listed = api.list(&ListParams::default().labels_from(&selector.unwrap_or_default())).await?;

        // The selector can also match the revisions of another workload.
        let uid = daemon_set.metadata.uid.as_ref();
        let is_own =
            |stored: &ControllerRevision| stored.owner_references().iter().any(|owner| Some(&owner.uid) == uid);
        Ok(listed.into_iter().filter(is_own).filter_map(Self::from_controller_revision).collect())
    }

    fn to_target(&self) -> Option<TargetRevision> {
        TargetRevision::from_template(self.revision.clone(), self.number, &self.template)
    }
}

/// The revisions that a DaemonSet's pods can be given.
#[derive(Clone, Default)]
pub struct Revisions {
    /// The DaemonSet's `metadata.generation` at which these were read.
    pub generation: Option<i64>,
    pub newest: TargetRevision,
    /// The others, each as a pod would get it now: see [`restore::preview`].
    pub earlier: BTreeMap<Revision, TargetRevision>,
}

/// The templates from which [`Revisions`] were made.
#[derive(Default)]
pub struct Templates {
    pub by_revision: BTreeMap<Revision, Template>,
    /// Those that are in a ConfigMap.
    pub stored: BTreeSet<Revision>,
}

impl Revisions {
    /// Reads from the API server. Returns `None` until Kubernetes' DaemonSet controller has observed this generation of
    /// `daemon_set`.
    pub async fn read(client: &Client, daemon_set: &DaemonSet) -> kube::Result<Option<(Self, Templates)>> {
        let generation = daemon_set.metadata.generation;
        let observed_generation = daemon_set.status.as_ref().and_then(|status| status.observed_generation);
        if observed_generation < generation {
            return Ok(None);
        }

        let live = Template::list(client, daemon_set).await?;
        let newest = live.iter().max_by_key(|template| template.number).and_then(Template::to_target);
        let Some(newest) = newest else { return Ok(None) };

        let mut templates = Templates::default();
        if Policy::of(daemon_set).is_pinned {
            for template in store::list(client, &Uid::of(&daemon_set.metadata)).await? {
                templates.stored.insert(template.revision.clone());
                templates.by_revision.insert(template.revision.clone(), template);
            }
        }
        for template in live {
            let stored = templates.by_revision.get(&template.revision);
            if stored.is_some_and(|stored| stored.number != template.number) {
                templates.stored.remove(&template.revision);
            }
            templates.by_revision.insert(template.revision.clone(), template);
        }

        let others = templates.by_revision.values().filter(|template| template.revision != newest.revision);
        let earlier = others.filter_map(Template::to_target).map(|target| restore::preview(target, &newest));
        let earlier = earlier.map(|target| (target.revision.clone(), target)).collect();
        Ok(Some((Self { generation, newest, earlier }, templates)))
    }

    pub fn get(&self, revision: &Revision) -> Option<&TargetRevision> {
        if *revision == self.newest.revision { Some(&self.newest) } else { self.earlier.get(revision) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &TargetRevision> {
        self.earlier.values().chain([&self.newest])
    }

    /// Finds the revision that a user has named by its hash or its number.
    pub fn find(&self, typed: &str) -> Option<&TargetRevision> {
        let typed = parse::normalize(typed);
        let by_number = || self.iter().find(|target| typed.parse() == Ok(target.number));
        self.get(&typed.as_str().into()).or_else(by_number)
    }

    /// Whether `target` is an old revision, whose ConfigMaps and Secrets may have been removed since its time.
    pub fn is_old(&self, target: &TargetRevision, history: &History) -> bool {
        let is_restored = history.get(&target.revision).is_some_and(|record| record.is_restored);
        target.revision != self.newest.revision || is_restored
    }
}
