//! The files in the kubelet proxy's directory on a node, and crash-safe access to them.
//!
//! The Job and the guard can be killed at any point, so everything that they need in order to continue is in these
//! files. A later version of Holdfast reads them too, so their names and fields must stay the same.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::disk;

/// This is separate from the agent's state directory, so that the agent cannot read the cached Secrets.
pub const DIRECTORY: &str = "/var/lib/holdfast-cache";
/// What the kubelet proxy keeps only until the next reboot.
pub const RUNTIME_DIR: &str = "/run/holdfast-cache";
/// `kubeadm reset` empties this directory.
const KUBELET_DIRECTORY: &str = "/var/lib/kubelet";
/// What [`DIRECTORY`] is a symbolic link to, so that a reset also deletes the cached Secrets.
const LINK_TARGET: &str = "kubelet/holdfast-cache";

/// The change that a Job has requested last.
pub const CHANGE: &str = "change.json";
/// The result of the change that a guard has finished last.
pub const OUTCOME: &str = "outcome.json";
/// The kubelet's own kubeconfig. It exists from before that is changed until the kubelet is using it again.
pub const ORIGINAL_KUBECONFIG: &str = "kubelet.conf.original";
/// The settings of the kubelet proxy that the kubelet was last pointed at.
pub const SWITCHED_SETUP: &str = "switched.json";
/// The settings of the last kubelet proxy through which a heartbeat succeeded.
pub const VERIFIED_SETUP: &str = "proven.json";
/// Takes up disk space, so that removing it makes room for the other files on a full disk.
pub const RESERVED_SPACE: &str = "reserved-space";
/// The output of the latest command that restarted the kubelet.
pub const RESTART_LOG: &str = "restart.log";
/// The directory of the cached objects.
pub const OBJECTS_DIR: &str = "objects";
/// The directory of the kubelet proxy's certificates and keys.
pub const TLS_DIR: &str = "tls";

const FORMAT: u32 = 1;

/// The full path of one of the names above.
pub fn path(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(name)
}

/// Creates [`DIRECTORY`] inside the kubelet's directory, or moves it there. One that is on another file system stays where
/// it is, since that may be an encrypted disk.
pub fn prepare_directory() -> anyhow::Result<()> {
    let directory = Path::new(DIRECTORY);
    let target = directory.with_file_name(LINK_TARGET);

    if let Ok(existing_target) = directory.read_link() {
        return create_directory(&directory.with_file_name(existing_target));
    }
    if !Path::new(KUBELET_DIRECTORY).is_dir() {
        return create_directory(directory);
    }
    if !directory.exists() {
        create_directory(&target)?;
        symlink(LINK_TARGET, directory).with_context(|| format!("cannot create {DIRECTORY}"))?;
        return Ok(disk::sync_parent_directory(directory)?);
    }

    // A kubelet may depend on these files, so the directory and the link change places in one step.
    if target.is_symlink() {
        remove(&target)?;
    }
    if symlink(LINK_TARGET, &target).is_ok()
        && renameat_with(CWD, directory, CWD, &target, RenameFlags::EXCHANGE).is_err()
    {
        remove(&target)?;
    }
    Ok(())
}

/// Writes a JSON object to one of the files above, and adds the format's version to it.
pub fn save(name: &str, value: &impl Serialize) -> anyhow::Result<()> {
    let mut object = json!(value);
    object["format"] = FORMAT.into();
    write(&path(name), &object.to_string())
}

/// Reads what [`save`] wrote. Returns `None` if the file is missing or damaged.
pub fn load<T: DeserializeOwned>(name: &str) -> Option<T> {
    let content = std::fs::read(path(name)).ok()?;
    serde_json::from_slice(&content).ok()
}

/// Replaces any file atomically.
pub fn write(path: &Path, content: &str) -> anyhow::Result<()> {
    disk::write_atomically(path, content.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

/// Removes any file, if it exists.
pub fn remove(path: &Path) -> anyhow::Result<()> {
    disk::ignore_not_found(disk::remove_durably(path)).with_context(|| format!("cannot remove {}", path.display()))
}

pub fn create_directory(path: &Path) -> anyhow::Result<()> {
    disk::create_private_directory(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Removes a directory and its content, if it exists.
pub fn remove_directory(path: &Path) -> anyhow::Result<()> {
    disk::ignore_not_found(std::fs::remove_dir_all(path)).with_context(|| format!("cannot remove {}", path.display()))
}

/// Follows symbolic links. A path that cannot be resolved is returned unchanged.
pub fn resolve_links(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}
