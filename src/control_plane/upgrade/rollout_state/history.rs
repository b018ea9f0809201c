//! How each revision of a DaemonSet has fared. `plan::verdict` keeps this up to date.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::k8s::Revision;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct History(pub BTreeMap<Revision, RevisionRecord>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RevisionRecord {
    /// The number of its ControllerRevision, which grows when the revision is released again.
    pub number: i64,
    /// The most nodes on which it has worked at one time.
    pub verified_nodes: usize,
    /// It has been released again, as by `kubectl rollout undo`, after an earlier release in which it had worked.
    pub is_restored: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<RevisionFailure>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RevisionFailure {
    pub at: Timestamp,
    /// Such as "on node shop-1, its pod till-x has crashed (exit code 1)".
    pub cause: String,
    /// The evidence is enough to take the revision back, and not only to halt its rollout.
    pub is_conclusive: bool,
}

impl RevisionRecord {
    /// Whether it has worked on some node, and has not failed.
    pub fn is_good(&self) -> bool {
        self.verified_nodes > 0 && self.failure.is_none()
    }
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, revision: &Revision) -> Option<&RevisionRecord> {
        self.0.get(revision)
    }

    pub fn failure(&self, revision: &Revision) -> Option<&RevisionFailure> {
        self.get(revision)?.failure.as_ref()
    }

    pub fn has_failed_conclusively(&self, revision: &Revision) -> bool {
        self.failure(revision).is_some_and(|failure| failure.is_conclusive)
    }

    /// The good revision that was released last.
    pub fn last_good(&self) -> Option<&Revision> {
        self.last_good_before(None)
    }

    /// The same, among the revisions that are older than `limit`, if there is a limit.
    pub fn last_good_before(&self, limit: Option<&RevisionRecord>) -> Option<&Revision> {
        let is_older = |record: &RevisionRecord| limit.is_none_or(|limit| record.number < limit.number);
        let good = self.0.iter().filter(|(_, record)| record.is_good() && is_older(record));
        good.max_by_key(|(_, record)| record.number).map(|(revision, _)| revision)
    }
}
