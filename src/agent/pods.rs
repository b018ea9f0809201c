//! The last list of this node's pods, kept on disk so that it can be served offline and after a restart.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::warn;

use crate::disk;

/// The content of `pods.json`.
#[derive(Serialize, Deserialize)]
pub struct List {
    format: u32,
    pub digest: String,
    pub pods: Vec<Value>,
}

pub struct Pods {
    path: PathBuf,
    list: Mutex<Option<Arc<List>>>,
}

impl Pods {
    pub fn open(path: PathBuf) -> Self {
        let list = std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        if let Err(error) = &list
            && error.kind() != std::io::ErrorKind::NotFound
        {
            warn!(path = %path.display(), %error, "cannot read the last list of pods; waiting for a new one");
        }
        Self { path, list: Mutex::new(list.ok()) }
    }

    /// `None` until a server has sent one.
    pub fn list(&self) -> Option<Arc<List>> {
        self.list.lock().clone()
    }

    pub async fn replace(&self, digest: String, pods: Vec<Value>) {
        let (list, path) = (Arc::new(List { format: 1, digest, pods }), self.path.clone());
        *self.list.lock() = Some(list.clone());
        if let Err(error) = disk::off_thread(move || disk::write_atomically(&path, &serde_json::to_vec(&list)?)).await {
            warn!(path = %self.path.display(), %error, "cannot save the list of pods");
        }
    }
}
