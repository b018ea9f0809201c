//! Keeps the [`Record`] and its ConfigMap in step.
//!
//! One task on each replica saves all unsaved entries in a single write, and repeats that until none is left. The write
//! is a compare-and-swap, so a replica never removes or overwrites an entry that it has not seen.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Notify, watch};
use tracing::warn;

use super::record::{Entry, Lookup, NoRoom, Record, ServiceKey};
use crate::k8s::{Backoff, ResourceVersion, describe_any, is_lost_race};
use crate::keys;
use crate::keys::object::NODE_PORTS;

pub(super) struct Store {
    config_maps: Api<ConfigMap>,
    record: Mutex<Record>,
    has_unsaved: Notify,
    /// Is sent after each attempt to save, with the cause if it failed.
    last_failure: watch::Sender<Option<String>>,
}

impl Store {
    pub fn new(client: Client, retention: SignedDuration) -> Self {
        Self {
            config_maps: Api::namespaced(client, keys::NAMESPACE),
            record: Mutex::new(Record::new(retention)),
            has_unsaved: Notify::new(),
            last_failure: watch::Sender::new(None),
        }
    }

    /// Adds an entry, which [`Self::keep_saving`] then saves.
    pub fn add(&self, key: &ServiceKey, entry: Entry) -> Result<(), NoRoom> {
        self.record.lock().add(key, entry)?;
        self.has_unsaved.notify_one();
        Ok(())
    }

    pub fn look_up(&self, key: &ServiceKey) -> Lookup {
        self.record.lock().look_up(key, Timestamp::now())
    }

    /// Waits until the Service's entry is in the ConfigMap. Fails with the cause while saving is failing.
    pub async fn wait_until_saved(&self, key: &ServiceKey) -> Result<(), String> {
        let mut attempts = self.last_failure.subscribe();
        loop {
            let failure = attempts.borrow_and_update().clone();
            if !self.record.lock().is_unsaved(key) {
                return Ok(());
            }
            if let Some(cause) = failure {
                return Err(cause);
            }
            let _ = attempts.changed().await;
        }
    }

    /// Reads the ConfigMap.
    pub async fn refresh(&self) -> anyhow::Result<()> {
        let known_version = self.record.lock().saved_version;
        let config_map = self.config_maps.get_opt(NODE_PORTS).await?;
        self.load(config_map, known_version);
        Ok(())
    }

    /// Never returns.
    pub async fn keep_saving(&self) {
        let mut backoff = Backoff::default();
        loop {
            if !self.record.lock().needs_saving(Timestamp::now()) {
                self.last_failure.send_replace(None);
                self.has_unsaved.notified().await;
                continue;
            }

            match self.save().await {
                Ok(()) => {
                    self.last_failure.send_replace(None);
                    backoff.reset();
                }
                Err(error) => {
                    let error = describe_any(error);
                    warn!(error, "cannot save released NodePorts; retrying");
                    self.last_failure.send_replace(Some(error));
                    backoff.sleep().await;
                }
            }
        }
    }

    /// Makes one attempt. Losing a race with another replica is no failure, and leaves the entries for the next.
    async fn save(&self) -> anyhow::Result<()> {
        self.refresh().await?;
        let (version, changes) = {
            let mut record = self.record.lock();
            let now = Timestamp::now();
            if !record.needs_saving(now) {
                return Ok(());
            }
            (record.saved_version, record.changes(now))
        };
        anyhow::ensure!(!changes.is_empty(), "the ConfigMap {NODE_PORTS} is full");

        let written = match version {
            Some(version) => {
                // A merge patch removes a key whose value is null.
                let patch = json!({"metadata": {"resourceVersion": version.to_string()}, "data": changes});
                self.config_maps.patch(NODE_PORTS, &PatchParams::default(), &Patch::Merge(patch)).await
            }
            None => {
                let metadata = json!({"name": NODE_PORTS, "labels": {keys::label::NAME: "holdfast"}});
                let config_map = serde_json::from_value(json!({"metadata": metadata, "data": changes}))?;
                self.config_maps.create(&PostParams::default(), &config_map).await
            }
        };

        match written {
            Ok(config_map) => self.load(Some(config_map), version),
            Err(error) if is_lost_race(&error) => {
                // If nothing has changed, as when the namespace is gone, another attempt would fail in the same way.
                self.refresh().await?;
                if self.record.lock().saved_version == version {
                    return Err(error.into());
                }
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// `known_version` is the version that the record had when the request was sent.
    fn load(&self, config_map: Option<ConfigMap>, known_version: Option<ResourceVersion>) {
        let version = config_map.as_ref().map(|config_map| ResourceVersion::of(&config_map.metadata));
        let mut record = self.record.lock();

        // A read and a write can be in flight together, and be answered in either order.
        let is_overtaken = record.saved_version != known_version && version < record.saved_version;
        if version != record.saved_version && !is_overtaken {
            record.load(version, config_map.and_then(|config_map| config_map.data).unwrap_or_default());
        }
    }
}
