//! The owner's orders, each in a file of its own from before it is acknowledged until a server has answered it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};
use tracing::warn;

use crate::cluster::Refusal;
use crate::disk;
use crate::upgrade::{Order, PodUpgrade};

const MAX_ENTRIES: usize = 1000;

pub type Reply = Result<Box<PodUpgrade>, Refusal>;

/// The content of `requests/NUMBER.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    format: u32,
    /// As it is sent when its caller is no longer waiting: for the revision that was on show.
    pub order: Order,
    pub daemon_set: String,
}

impl Entry {
    pub fn new(order: Order, daemon_set: String) -> Self {
        Self { format: 1, order: Order { deferred: true, ..order }, daemon_set }
    }
}

/// A caller who is still there, and the order as they gave it.
struct Waiter {
    order: Order,
    reply: oneshot::Sender<Reply>,
}

pub struct Outbox {
    folder: PathBuf,
    entries: Mutex<BTreeMap<u64, (Entry, Option<Waiter>)>>,
    /// The last number used. Held while writing, so that numbers follow the order of acknowledgement.
    last: tokio::sync::Mutex<u64>,
    added: Notify,
}

impl Outbox {
    pub fn open(folder: PathBuf) -> anyhow::Result<Self> {
        let files = std::fs::create_dir_all(&folder).and_then(|()| std::fs::read_dir(&folder));
        let mut entries = BTreeMap::new();
        for file in files.with_context(|| format!("cannot open {}", folder.display()))? {
            let path = file?.path();
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            // A write that was cut short was never acknowledged.
            if name.ends_with(".tmp") {
                let _ = std::fs::remove_file(&path);
            }
            let Some(id) = name.strip_suffix(".json").and_then(|number| number.parse::<u64>().ok()) else { continue };
            match std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
                Ok(entry) => drop(entries.insert(id, (entry, None))),
                Err(error) => {
                    warn!(path = %path.display(), %error, "setting a damaged request aside");
                    let _ = std::fs::rename(&path, path.with_extension("damaged"));
                }
            }
        }
        let last = entries.keys().next_back().copied().unwrap_or(0).into();
        Ok(Self { folder, entries: Mutex::new(entries), last, added: Notify::new() })
    }

    fn path(&self, id: u64) -> PathBuf {
        self.folder.join(format!("{id:012}.json"))
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<Entry> {
        self.entries.lock().values().map(|(entry, _)| entry.clone()).collect()
    }

    /// Returns once the entry is on disk. `live` is sent in its place while the receiver is still held.
    pub async fn add(&self, entry: Entry, live: Order) -> Result<oneshot::Receiver<Reply>, Refusal> {
        let (reply, receiver) = oneshot::channel();
        let waiter = Some(Waiter { order: live, reply });
        let mut last = self.last.lock().await;
        {
            let mut entries = self.entries.lock();
            if let Some((_, held)) = entries
                .values_mut()
                .rfind(|(other, _)| other.order.uid == entry.order.uid)
                .filter(|(other, _)| *other == entry)
            {
                *held = waiter;
                return Ok(receiver);
            }
            if entries.len() >= MAX_ENTRIES {
                return Err(Refusal::new(
                    429,
                    format!("{MAX_ENTRIES} requests are already waiting for the connection"),
                ));
            }
        }
        *last += 1;
        let (path, content) = (self.path(*last), serde_json::json!(entry).to_string());
        let written = disk::off_thread(move || disk::write_atomically(&path, content.as_bytes())).await;
        written.map_err(|error| {
            Refusal::new(500, format!("cannot save the request in {}: {error}", self.folder.display()))
        })?;
        self.entries.lock().insert(*last, (entry, waiter));
        self.added.notify_one();
        Ok(receiver)
    }

    /// Waits for the oldest entry, and gives it with the order to send.
    pub async fn next(&self) -> (u64, Entry) {
        loop {
            if let Some((id, (entry, waiter))) = self.entries.lock().first_key_value() {
                let live = waiter.as_ref().filter(|waiter| !waiter.reply.is_closed());
                return (
                    *id,
                    Entry { order: live.map_or(&entry.order, |waiter| &waiter.order).clone(), ..entry.clone() },
                );
            }
            self.added.notified().await;
        }
    }

    pub async fn finish(&self, id: u64, reply: Reply) {
        let path = self.path(id);
        if let Err(error) = disk::off_thread(move || disk::remove_durably(&path)).await {
            warn!(%error, "cannot remove a delivered request");
        }
        if let Some((_, Some(waiter))) = self.entries.lock().remove(&id) {
            let _ = waiter.reply.send(reply);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upgrade::Verb;

    fn entry(verb: Verb) -> Entry {
        let order = Order {
            verb,
            namespace: "shop".into(),
            name: "till-1".into(),
            uid: Some("u".into()),
            revision: Some("r".into()),
            deferred: true,
        };
        Entry::new(order, "till".into())
    }

    #[tokio::test]
    async fn orders_survive_a_restart_in_order_and_a_torn_one_costs_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let outbox = Outbox::open(folder.path().into()).unwrap();
        for verb in [Verb::Resume, Verb::Pull, Verb::Upgrade, Verb::Upgrade, Verb::Suspend] {
            outbox.add(entry(verb), Order::default()).await.unwrap();
        }
        let whole = std::fs::read(outbox.path(2)).unwrap();
        std::fs::write(outbox.path(2), &whole[..20]).unwrap();
        std::fs::write(outbox.path(5).with_added_extension("tmp"), &whole[..9]).unwrap();

        let outbox = Outbox::open(folder.path().into()).unwrap();
        assert_eq!(outbox.pending(), [Verb::Resume, Verb::Upgrade, Verb::Suspend].map(entry));
        let (id, _) = outbox.next().await;
        outbox.finish(id, Err(Refusal::new(404, ""))).await;
        assert_eq!(Outbox::open(folder.path().into()).unwrap().pending().len(), 2);
    }

    #[test]
    fn format_1_opens() {
        let stored = r#"{"format":1,"daemonSet":"till","order":{"verb":"upgrade","namespace":"shop","name":"till-1","uid":"u","revision":"r","deferred":true}}"#;
        assert_eq!(serde_json::from_str::<Entry>(stored).unwrap(), entry(Verb::Upgrade));
    }
}
