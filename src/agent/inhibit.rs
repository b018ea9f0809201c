//! The folder in which programs on the node say "not now".

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_REASON: u64 = 200;

/// Why no pod may be replaced now, if anything says so. A folder that cannot be read counts as a no.
pub fn reason(folder: &Path) -> Option<String> {
    let first = std::fs::read_dir(folder).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let entry = match first {
        Ok(entries) => entries.into_iter().min_by_key(|entry| entry.file_name())?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Err(error) => return Some(format!("cannot read {}: {error}", folder.display())),
    };
    let mut start = Vec::new();
    // Reading a pipe would hang, and following a link would publish a line of the agent's own files.
    if entry.file_type().is_ok_and(|kind| kind.is_file()) {
        let _ = File::open(entry.path()).and_then(|file| file.take(MAX_REASON).read_to_end(&mut start));
    }
    let text = String::from_utf8_lossy(&start);
    let line = text.trim_start_matches('\u{feff}').trim_start().lines().next().unwrap_or_default();
    let name = entry.file_name();
    let reason = match line.trim_end() {
        "" => format!("inhibit file {}", name.display()),
        line => format!("{line} (inhibit file {})", name.display()),
    };
    Some(reason.replace(char::is_control, " "))
}

/// When the oldest file was written.
pub fn since(folder: &Path) -> Option<jiff::Timestamp> {
    let times = std::fs::read_dir(folder).ok()?.filter_map(|entry| entry.ok()?.metadata().ok()?.modified().ok());
    times.min()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::reason;

    #[test]
    fn first_line_of_the_first_file_is_the_reason() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(reason(folder.path()), None);
        std::fs::write(folder.path().join("z"), "").unwrap();
        assert_eq!(reason(folder.path()).unwrap(), "inhibit file z");
        std::fs::write(folder.path().join("sale"), "\u{feff}a sale is open\r\nsince 9:00").unwrap();
        assert_eq!(reason(folder.path()).unwrap(), "a sale is open (inhibit file sale)");
        std::os::unix::fs::symlink(folder.path().join("sale"), folder.path().join("link")).unwrap();
        assert_eq!(reason(folder.path()).unwrap(), "inhibit file link");
    }

    #[test]
    fn unreadable_folder_is_a_no() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(reason(file.path()).unwrap().starts_with("cannot read"));
    }
}
