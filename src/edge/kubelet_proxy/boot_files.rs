//! Files that outlast a restart of the proxy, but not a reboot of the node.
//!
//! They are in a directory under `/run`, which is in memory. So writing them is quick, wears no flash card, and works
//! while the disk is full.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::disk;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct File<T> {
    format: u32,
    /// In case the directory is on a disk after all.
    boot_id: String,
    #[serde(flatten)]
    content: T,
}

#[derive(Clone)]
pub struct BootFiles {
    /// Without one, nothing is kept.
    directory: Option<PathBuf>,
    boot_id: String,
}

impl BootFiles {
    pub fn new(directory: Option<PathBuf>) -> Self {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self { directory, boot_id: boot_id.trim().into() }
    }

    /// Returns `None` if the file is missing or damaged, or was written before the last boot.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let content = std::fs::read(self.directory.as_ref()?.join(name)).ok()?;
        let file: File<T> = serde_json::from_slice(&content).ok()?;
        (file.boot_id == self.boot_id).then_some(file.content)
    }

    /// A failure is only logged, since the file matters only if the proxy is restarted.
    pub fn save(&self, name: &str, content: &impl Serialize) {
        let Some(path) = self.directory.as_ref().map(|directory| directory.join(name)) else { return };
        let file = File { format: FORMAT, boot_id: self.boot_id.clone(), content };

        if let Err(error) = disk::write_atomically(&path, serde_json::json!(file).to_string().as_bytes()) {
            warn!(path = %path.display(), %error, "cannot save what a restarted kubelet proxy would need");
        }
    }
}
