//! The list of this node's pods that a server last sent.
//!
//! The list is held in memory and copied to `pods.json`, so that the local API can serve it offline and after a
//! restart. If the copy fails, for example on a full disk, it is tried again until it works.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::disk;

const FORMAT: u32 = 1;
const SAVE_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The content of `pods.json`.
#[derive(Serialize, Deserialize)]
pub struct PodList {
    format: u32,
    /// The server's hash of the list. The agent reports it on connecting, so that an unchanged list is not sent again.
    pub digest: String,
    /// Each is a v1 Pod. They stay JSON, so that fields which this version does not know are served too. As
    /// text they take a tenth of the memory that they would if parsed.
    pub pods: Vec<Box<RawValue>>,
}

impl PodList {
    fn read(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(path)?)?)
    }

    pub fn parsed(&self) -> impl Iterator<Item = Value> {
        self.pods.iter().filter_map(|pod| serde_json::from_str(pod.get()).ok())
    }

    pub fn find(&self, namespace: &str, name: &str) -> Option<Value> {
        self.parsed().find(|pod| pod["metadata"]["namespace"] == namespace && pod["metadata"]["name"] == name)
    }
}

/// The current list and its file.
pub struct Pods(Arc<Shared>);

/// What [`Pods`] shares with the threads that write the file.
struct Shared {
    path: PathBuf,
    list: Mutex<Option<Arc<PodList>>>,
    /// Held during a write, so that an older list cannot overwrite a newer one.
    writing: Mutex<()>,
    /// Why the last write failed, if it did.
    save_error: watch::Sender<Option<String>>,
}

impl Shared {
    /// Writes the current list, and records the result. This blocks.
    fn save(&self) {
        let _writing = self.writing.lock();
        let Some(list) = self.list.lock().clone() else { return };

        let write = || disk::write_atomically(&self.path, &serde_json::to_vec(&list)?);
        let error = write().err().map(|error: io::Error| error.to_string());

        let path = self.path.display();
        match (self.save_error.send_replace(error.clone()), error) {
            (None, Some(error)) => warn!(%path, error, "cannot save the list of pods; retrying"),
            (Some(_), None) => info!(%path, "the list of pods is saved again"),
            _ => {}
        }
    }
}

impl Pods {
    /// Loads the list from `path`. If the file is missing or damaged, there is no list until a server sends one.
    pub fn open(path: PathBuf) -> Self {
        let list = match PodList::read(&path) {
            Ok(list) => Some(Arc::new(list)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => {
                warn!(path = %path.display(), %error, "cannot read the last list of pods; waiting for a new one");
                None
            }
        };
        Self(Arc::new(Shared {
            path,
            list: Mutex::new(list),
            writing: Mutex::default(),
            save_error: Default::default(),
        }))
    }

    /// Returns `None` until a server has sent a list.
    pub fn list(&self) -> Option<Arc<PodList>> {
        self.0.list.lock().clone()
    }

    /// Replaces the list. If it cannot be saved, it is still served from memory.
    pub async fn replace(&self, digest: String, pods: Vec<Box<RawValue>>) {
        *self.0.list.lock() = Some(Arc::new(PodList { format: FORMAT, digest, pods }));
        self.save().await;
    }

    /// Why the file does not have the current list, if it does not.
    pub fn save_error(&self) -> Option<String> {
        let error = self.0.save_error.borrow().clone()?;
        Some(format!("the agent cannot write {}: {error}", self.0.path.display()))
    }

    /// Repeats each failed write until one succeeds, whether or not the agent is connected. It never returns.
    pub async fn retry_failed_saves(&self) {
        let mut save_error = self.0.save_error.subscribe();
        loop {
            let _ = save_error.wait_for(Option::is_some).await;
            sleep(SAVE_RETRY_INTERVAL).await;
            self.save().await;
        }
    }

    async fn save(&self) {
        let shared = self.0.clone();
        let _ = tokio::task::spawn_blocking(move || shared.save()).await;
    }
}
