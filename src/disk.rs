//! File operations that are safe even if the power fails at any instant.
//!
//! A write goes to a temporary file that is synced and then renamed into place. Writes and removals also sync the
//! parent directory, so the change is durable once the function returns.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// Ends the name of a file that [`write_atomically`] has not finished.
pub const TEMPORARY_SUFFIX: &str = ".tmp";
const PRIVATE_FILE_MODE: u32 = 0o600;
const PRIVATE_DIRECTORY_MODE: u32 = 0o700;

/// Replaces a file, so that a crash leaves either the old content or the new. Only the file's owner can read it.
///
/// A crash may also leave `.NAME.tmp`, which the next write reuses. The leading dot stops a kubelet from taking that
/// file for a static pod manifest.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().display();
    let temporary = path.with_file_name(format!(".{name}{TEMPORARY_SUFFIX}"));

    let written = write_and_sync(&temporary, content).and_then(|()| std::fs::rename(&temporary, path));
    if let Err(error) = written {
        let _ = std::fs::remove_file(&temporary);
        return Err(error);
    }
    sync_parent_directory(path)
}

fn write_and_sync(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).create(true).truncate(true).mode(PRIVATE_FILE_MODE).open(path)?;
    file.write_all(content)?;
    file.sync_all()
}

/// Removes a file, so that it does not reappear after a power failure.
pub fn remove_durably(path: &Path) -> io::Result<()> {
    std::fs::remove_file(path)?;
    sync_parent_directory(path)
}

/// Creates a directory and any missing parents, accessible to their owner only.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE_DIRECTORY_MODE).create(path)
}

/// Treats the removal of something that does not exist as a success.
pub fn ignore_not_found(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Makes the creation, renaming or removal of `path` durable.
pub fn sync_parent_directory(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

/// Runs file operations on the blocking thread pool, because a flash card can take seconds to sync.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
