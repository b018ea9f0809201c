//! Keeps the kubelet's own kubeconfig while the kubelet uses the kubelet proxy, and puts it back.
//!
//! Putting it back must work on a full disk. So [`save`] leaves a spare copy beside the kubeconfig, which only has to
//! be renamed. It also reserves some space for the small files through which the Job and the guard communicate.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::files::{self, ORIGINAL_KUBECONFIG, RESERVED_SPACE};
use crate::disk;
use crate::edge::kubeconfig::Kubeconfig;

const RESERVED_BYTES: usize = 64 << 10;

/// Call this before the kubeconfig at `path`, whose content is `original`, is changed.
pub fn save(path: &Path, original: &str) -> anyhow::Result<()> {
    // Random text, because a file system that compresses would reserve nothing for zeros.
    let filler: String = std::iter::repeat_with(fastrand::alphanumeric).take(RESERVED_BYTES).collect();
    files::write(&files::path(RESERVED_SPACE), &filler)?;

    files::write(&files::path(ORIGINAL_KUBECONFIG), original)?;
    files::write(&spare_path(path), original)
}

/// Whether the kubelet may be using the kubelet proxy.
pub fn is_pending() -> bool {
    files::path(ORIGINAL_KUBECONFIG).exists()
}

pub fn release_reserved_space() -> anyhow::Result<()> {
    files::remove(&files::path(RESERVED_SPACE))
}

/// Puts the kubelet's own kubeconfig back at `path`. If that is a symbolic link, this replaces its target.
pub fn put_back(path: &Path) -> anyhow::Result<()> {
    let spare = spare_path(path);

    // Another program, such as kubeadm, may have written a newer kubeconfig, which must not be overwritten.
    if path.exists() && !Kubeconfig::points_at_cache(path) {
        return files::remove(&spare);
    }

    let target = files::resolve_links(path);
    let original_path = files::path(ORIGINAL_KUBECONFIG);

    // The operator may have changed kube-apiserver's address or CA since.
    if let Ok(current) = Kubeconfig::read(path) {
        let saved = Kubeconfig::read(&spare).or_else(|_| Kubeconfig::read(&original_path));
        if !saved.is_ok_and(|saved| saved.is_equivalent_to(&current)) {
            return files::write(&target, &current.text).and_then(|()| files::remove(&spare));
        }
    }

    match (std::fs::read_to_string(&original_path), std::fs::read_to_string(&spare)) {
        // The spare is used unless someone has edited the original.
        (Ok(original), Ok(copy)) if original == copy => rename(&spare, &target),
        (Ok(original), _) => files::write(&target, &original).and_then(|()| files::remove(&spare)),
        (Err(_), Ok(_)) => rename(&spare, &target),
        (Err(error), Err(_)) => bail!(
            "cannot read {}: {error}; put kube-apiserver's URL and CA back in {}, and restart the kubelet",
            original_path.display(),
            path.display()
        ),
    }
}

/// Call this once the kubelet is using its own kubeconfig again.
pub fn finish() -> anyhow::Result<()> {
    files::remove(&files::path(ORIGINAL_KUBECONFIG))
}

/// `.NAME.original`, in the directory of the file itself, since a rename cannot cross file systems.
fn spare_path(kubeconfig: &Path) -> PathBuf {
    let target = files::resolve_links(kubeconfig);
    let name = target.file_name().unwrap_or_default().display();
    target.with_file_name(format!(".{name}.original"))
}

fn rename(from: &Path, to: &Path) -> anyhow::Result<()> {
    let renamed = std::fs::rename(from, to).and_then(|()| disk::sync_parent_directory(to));
    renamed.with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))
}
