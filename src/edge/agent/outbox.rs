//! The durable queue of the on-site operator's requests.
//!
//! Each request is written to a numbered file before the local API acknowledges it, and that file is removed once a
//! server has answered. Requests therefore survive outages and power failures, and are delivered in order.
//!
//! The order matters only among the requests for one DaemonSet. So a request that a server cannot handle for now delays
//! none for another DaemonSet. If it keeps failing, a suspension may also pass it, since that must not wait.
//!
//! A request has two forms. While its caller is waiting, it is sent exactly as the caller made it. Afterwards the
//! stored form is sent, which is marked as deferred and names the revision that the caller saw.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use crate::disk;
use crate::k8s::StatusError;
use crate::upgrade_api::{PodUpgrade, UpgradeCommand, Verb};

const FORMAT: u32 = 1;
const MAX_ENTRIES: usize = 1000;
/// The pause before a request is sent again.
pub const REDELIVERY_DELAY: Duration = Duration::from_secs(2);
/// After this many failures of a request to upgrade or to pull, a later suspension is sent before it.
const FAILURES_BEFORE_OVERTAKING: u32 = 3;

/// A server's answer to a request.
pub type Reply = Result<Box<PodUpgrade>, StatusError>;

/// The content of `requests/NUMBER.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    format: u32,
    #[serde(rename = "order")]
    pub command: UpgradeCommand,
    /// The name of the pod's DaemonSet, by which a replacement of that pod can be found.
    pub daemon_set: String,
    /// The pod's revision. An upgrade or a rollback also applies to a replacement that has the same one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_revision: Option<String>,
}

impl Entry {
    /// Creates the stored form of a request.
    pub fn new(command: UpgradeCommand, daemon_set: String) -> Self {
        Self { format: FORMAT, command: UpgradeCommand { deferred: true, ..command }, daemon_set, pod_revision: None }
    }

    pub fn for_revision(self, pod_revision: String) -> Self {
        Self { pod_revision: Some(pod_revision), ..self }
    }

    fn read(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(path)?)?)
    }
}

/// A caller of the local API who may still be waiting for the reply.
struct Waiter {
    /// The request as the caller made it.
    command: UpgradeCommand,
    reply: oneshot::Sender<Reply>,
}

struct Queued {
    entry: Entry,
    /// `None` for an entry that was loaded from disk.
    waiter: Option<Waiter>,
    postponed: Option<Postponement>,
}

/// Says that a server has answered with a temporary failure.
struct Postponement {
    until: Instant,
    failures: u32,
    message: String,
}

impl Queued {
    fn lets_suspension_pass(&self) -> bool {
        let keeps_failing =
            self.postponed.as_ref().is_some_and(|postponed| postponed.failures >= FAILURES_BEFORE_OVERTAKING);
        keeps_failing && matches!(self.entry.command.verb, Verb::Upgrade | Verb::Rollback | Verb::Pull)
    }

    /// The entry, with the form of the request that should be sent now.
    fn to_send(&self) -> Entry {
        let mut entry = self.entry.clone();
        if let Some(waiter) = &self.waiter
            && !waiter.reply.is_closed()
        {
            entry.command = waiter.command.clone();
        }
        entry
    }
}

/// The requests that no server has answered yet.
pub struct Outbox {
    directory: PathBuf,
    /// By ID, which is also the number in the file's name.
    queue: Mutex<BTreeMap<u64, Queued>>,
    /// It stays locked during a write, so that IDs follow the order in which requests are acknowledged.
    last_id: tokio::sync::Mutex<u64>,
    added: Notify,
}

impl Outbox {
    /// Loads the requests in `directory`, which is created if necessary.
    pub fn open(directory: PathBuf) -> anyhow::Result<Self> {
        let files = std::fs::create_dir_all(&directory)
            .and_then(|()| std::fs::read_dir(&directory))
            .with_context(|| format!("cannot open {}", directory.display()))?;

        let mut queue = BTreeMap::new();
        for file in files {
            if let Some((id, entry)) = recover_file(&file?.path()) {
                queue.insert(id, Queued { entry, waiter: None, postponed: None });
            }
        }

        let last_id = queue.keys().next_back().copied().unwrap_or(0);
        Ok(Self { directory, queue: Mutex::new(queue), last_id: last_id.into(), added: Notify::new() })
    }

    /// Returns every queued entry, oldest first.
    pub fn pending(&self) -> Vec<Entry> {
        self.queue.lock().values().map(|queued| queued.entry.clone()).collect()
    }

    /// Queues a request, and returns once it is on disk.
    ///
    /// `live` is sent instead of the entry's own command for as long as the caller holds the returned receiver.
    pub async fn add(&self, entry: Entry, live: UpgradeCommand) -> Result<oneshot::Receiver<Reply>, StatusError> {
        let (reply, receiver) = oneshot::channel();
        let waiter = Some(Waiter { command: live, reply });

        let mut last_id = self.last_id.lock().await;
        {
            let mut queue = self.queue.lock();
            // A caller that repeats its latest request for a pod takes over that entry, so retries cannot fill the
            // queue.
            let latest_for_pod = queue.values_mut().rfind(|queued| queued.entry.command.uid == entry.command.uid);
            if let Some(latest) = latest_for_pod
                && latest.entry == entry
            {
                latest.waiter = waiter;
                return Ok(receiver);
            }
            if queue.len() >= MAX_ENTRIES {
                let message = format!("{MAX_ENTRIES} requests are already waiting for the connection");
                return Err(StatusError::new(429, message));
            }
        }

        *last_id += 1;
        self.save(*last_id, &entry).await?;
        self.queue.lock().insert(*last_id, Queued { entry, waiter, postponed: None });
        self.added.notify_one();
        Ok(receiver)
    }

    /// Waits until an entry is due, and returns it with its ID. It stays queued until [`Self::finish`].
    pub async fn next(&self) -> (u64, Entry) {
        loop {
            match self.first_in_line() {
                Some((Some(due), ..)) if due > Instant::now() => drop(timeout_at(due, self.added.notified()).await),
                Some((_, id, entry)) => return (id, entry),
                None => self.added.notified().await,
            }
        }
    }

    /// The entry to send next, with its ID and the time until which it is postponed.
    fn first_in_line(&self) -> Option<(Option<Instant>, u64, Entry)> {
        let queue = self.queue.lock();
        // For each DaemonSet seen so far, whether a suspension may pass all of its entries.
        let mut passable = HashMap::new();
        let mut candidates = Vec::new();
        for (id, queued) in queue.iter() {
            let Entry { command, daemon_set, .. } = &queued.entry;
            let earlier = passable.get(&(&command.namespace, daemon_set)).copied();
            if earlier.is_none_or(|is_passable| is_passable && command.verb == Verb::Suspend) {
                candidates.push((queued.postponed.as_ref().map(|postponed| postponed.until), *id));
            }
            passable.insert((&command.namespace, daemon_set), earlier.unwrap_or(true) && queued.lets_suspension_pass());
        }

        let (due, id) = candidates.into_iter().min()?;
        Some((due, id, queue[&id].to_send()))
    }

    /// Keeps an entry that has met a temporary failure, to be sent again later.
    pub fn postpone(&self, id: u64, message: String) {
        if let Some(queued) = self.queue.lock().get_mut(&id) {
            let failures = queued.postponed.as_ref().map_or(1, |earlier| earlier.failures.saturating_add(1));
            queued.postponed = Some(Postponement { until: Instant::now() + REDELIVERY_DELAY, failures, message });
        }
    }

    /// The error for which the requests for this DaemonSet are still queued, if a server has given one.
    pub fn failure_for(&self, namespace: &str, daemon_set: &str) -> Option<String> {
        let queue = self.queue.lock();
        let mut own = queue
            .values()
            .filter(|queued| queued.entry.command.namespace == namespace && queued.entry.daemon_set == daemon_set);
        own.find_map(|queued| Some(queued.postponed.as_ref()?.message.clone()))
    }

    /// Removes an answered entry, and passes the reply to its caller if that is still waiting.
    pub async fn finish(&self, id: u64, reply: Reply) {
        let path = self.path(id);
        if let Err(error) = disk::run_blocking(move || disk::remove_durably(&path)).await {
            warn!(%error, "cannot remove a delivered request");
        }

        let finished = self.queue.lock().remove(&id);
        if let Some(waiter) = finished.and_then(|queued| queued.waiter) {
            let _ = waiter.reply.send(reply);
        }
    }

    async fn save(&self, id: u64, entry: &Entry) -> Result<(), StatusError> {
        let path = self.path(id);
        let content = serde_json::json!(entry).to_string();
        let written = disk::run_blocking(move || disk::write_atomically(&path, content.as_bytes())).await;

        written.map_err(|error| {
            StatusError::new(500, format!("cannot save the request in {}: {error}", self.directory.display()))
        })
    }

    fn path(&self, id: u64) -> PathBuf {
        self.directory.join(format!("{id:012}.json"))
    }
}

/// Reads a file that an earlier process left. An unfinished one is removed, and a damaged one is renamed.
fn recover_file(path: &Path) -> Option<(u64, Entry)> {
    let name = path.file_name()?.to_str()?;
    // An interrupted write was never acknowledged.
    if name.ends_with(disk::TEMPORARY_SUFFIX) {
        let _ = std::fs::remove_file(path);
        return None;
    }

    let id = name.strip_suffix(".json")?.parse().ok()?;
    match Entry::read(path) {
        Ok(entry) => Some((id, entry)),
        Err(error) => {
            warn!(path = %path.display(), %error, "skipping a damaged request, and renaming its file to *.damaged");
            let _ = std::fs::rename(path, path.with_extension("damaged"));
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(verb: Verb) -> Entry {
        let command = UpgradeCommand {
            verb,
            namespace: "shop".into(),
            name: "till-1".into(),
            uid: Some("u".into()),
            revision: Some("r".into()),
            reason: String::new(),
            deferred: true,
        };
        Entry::new(command, "till".into())
    }

    #[tokio::test]
    async fn requests_survive_a_restart_in_order_and_a_damaged_one_affects_no_other() {
        let directory = tempfile::tempdir().unwrap();
        let open = || Outbox::open(directory.path().into()).unwrap();
        let outbox = open();
        for verb in [Verb::Resume, Verb::Pull, Verb::Upgrade, Verb::Upgrade, Verb::Suspend] {
            outbox.add(entry(verb), UpgradeCommand::default()).await.unwrap();
        }

        // Truncate the second request, and leave an unfinished write behind.
        let content = std::fs::read(outbox.path(2)).unwrap();
        std::fs::write(outbox.path(2), &content[..20]).unwrap();
        std::fs::write(outbox.path(5).with_added_extension("tmp"), &content[..9]).unwrap();

        let outbox = open();
        assert_eq!(outbox.pending(), [Verb::Resume, Verb::Upgrade, Verb::Suspend].map(entry));

        let (id, _) = outbox.next().await;
        outbox.finish(id, Err(StatusError::new(404, ""))).await;
        assert_eq!(open().pending().len(), 2);
    }

    #[tokio::test]
    async fn failing_request_delays_no_other_daemon_set_and_in_the_end_no_suspension() {
        let directory = tempfile::tempdir().unwrap();
        let outbox = Outbox::open(directory.path().into()).unwrap();
        let other = Entry { daemon_set: "kiosk".into(), ..entry(Verb::Pull) };
        for entry in [entry(Verb::Upgrade), entry(Verb::Suspend), entry(Verb::Resume), other] {
            outbox.add(entry, UpgradeCommand::default()).await.unwrap();
        }

        // The first request fails each time, and the others succeed.
        let mut sent = Vec::new();
        for _ in 0..6 {
            let (_, id, _) = outbox.first_in_line().unwrap();
            sent.push(id);
            match id {
                1 => outbox.postpone(id, "webhook is down".into()),
                _ => outbox.finish(id, Ok(Box::default())).await,
            }
        }
        assert_eq!(sent, [1, 4, 1, 1, 2, 1]);
        assert_eq!(outbox.failure_for("shop", "till").unwrap(), "webhook is down");
    }

    #[test]
    fn format_1_can_be_read() {
        let stored = r#"{"format":1,"daemonSet":"till","order":{"verb":"upgrade","namespace":"shop","name":"till-1","uid":"u","revision":"r","deferred":true}}"#;
        assert_eq!(serde_json::from_str::<Entry>(stored).unwrap(), entry(Verb::Upgrade));
    }
}
