//! Puts the `holdfast` command on a node for the person on site, and removes it.
//!
//! The host may have an older C library than the image, or another one. So the program is copied together with the
//! libraries and the loader that it is running with, and the command is a script that starts it with those:
//!
//! ```text
//! /usr/local/bin/holdfast     the script
//! /usr/local/lib/holdfast/    the program, its libraries and the loader
//! ```

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::settings::absolute_path;
use super::{enter_host_root, files};
use crate::disk;
use crate::keys::STATE_DIR;

pub const DEFAULT_DIRECTORY: &str = "/usr/local/bin";
const PROGRAM: &str = "holdfast";
/// By this a later run tells the script from a `holdfast` that somebody else has put there.
const SCRIPT_START: &str = "#!/bin/sh\n# Installed by holdfast convert. holdfast revert removes it.\n";
const EXECUTABLE: u32 = 0o755;

#[derive(clap::Args)]
pub struct Options {
    /// The host's directory for the command
    #[arg(long, value_name = "DIR")]
    directory: PathBuf,
}

impl Options {
    fn script(&self) -> PathBuf {
        self.directory.join(PROGRAM)
    }

    fn library_directory(&self) -> PathBuf {
        self.directory.with_file_name("lib").join(PROGRAM)
    }

    fn is_someone_elses(&self) -> bool {
        let mut start = Vec::new();
        let read =
            File::open(self.script()).and_then(|file| file.take(SCRIPT_START.len() as u64).read_to_end(&mut start));
        read.is_ok() && start != SCRIPT_START.as_bytes()
    }
}

/// Parses the value of `--command-dir`, which is empty for no command. The error is a message for the user.
pub fn parse_directory(text: &str) -> Result<String, String> {
    let directory = text.trim();
    if directory.is_empty() {
        return Ok(String::new());
    }
    if directory.contains([':', ';', '$']) {
        return Err("the loader cannot use a directory with ':', ';' or '$' in its name".into());
    }

    let options = Options { directory: absolute_path(directory)? };
    let libraries = options.library_directory();
    if libraries == Path::new(STATE_DIR) || libraries == options.script() {
        let path = libraries.display();
        return Err(format!("the command's libraries would go to {path}, which has another use; try /opt/bin"));
    }
    Ok(directory.into())
}

/// Leaves a `holdfast` alone that somebody else has put in the directory.
pub fn install(options: &Options) -> anyhow::Result<()> {
    let mut contents = vec![(PROGRAM.to_owned(), std::fs::read("/proc/self/exe")?)];
    for library in loaded_libraries(&std::fs::read_to_string("/proc/self/maps")?) {
        let name = library.file_name().unwrap_or_default().to_string_lossy().into_owned();
        contents.push((name, std::fs::read(library)?));
    }

    enter_host_root()?;
    if options.is_someone_elses() {
        return Ok(());
    }

    let directory = options.library_directory();
    for directory in [&directory, &options.directory] {
        std::fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    }
    for (name, content) in &contents {
        write_executable(&directory.join(name), content)?;
    }

    let loader = contents.iter().map(|(name, _)| name.as_str()).find(|name| name.starts_with("ld-"));
    write_executable(&options.script(), script(&directory, loader)?.as_bytes())
}

pub fn remove(options: &Options) -> anyhow::Result<()> {
    enter_host_root()?;
    if options.is_someone_elses() {
        return Ok(());
    }

    files::remove(&options.script())?;
    // A version that accepted any directory may have put the libraries among the agent's files.
    let libraries = options.library_directory();
    if libraries == Path::new(STATE_DIR) { Ok(()) } else { files::remove_directory(&libraries) }
}

fn loaded_libraries(maps: &str) -> BTreeSet<&Path> {
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.filter(|path| path.contains(".so")).map(Path::new).collect()
}

/// A statically linked program has no loader.
fn script(directory: &Path, loader: Option<&str>) -> anyhow::Result<String> {
    let directory = directory.to_str().context("the directory's name is not UTF-8")?;
    let quoted = directory.replace('\'', r"'\''");
    let launcher = loader.map_or(String::new(), |loader| format!("\"$dir/{loader}\" --library-path \"$dir\" "));
    Ok(format!("{SCRIPT_START}dir='{quoted}'\nexec {launcher}\"$dir/{PROGRAM}\" \"$@\"\n"))
}

fn write_executable(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let written = disk::write_atomically(path, content);
    let executable = written.and_then(|()| std::fs::set_permissions(path, Permissions::from_mode(EXECUTABLE)));
    executable.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directory_is_refused_if_the_command_could_not_run_there_or_would_displace_something() {
        assert_eq!(parse_directory(" /opt/my bin/\r\n").unwrap(), "/opt/my bin/");
        assert_eq!(parse_directory(" ").unwrap(), "");

        for (directory, cause) in [
            ("bin", "must start with /"),
            ("/opt/$bin", "the loader cannot use"),
            ("/var/bin/", "/var/lib/holdfast, which has another use"),
            ("/opt/lib", "/opt/lib/holdfast, which has another use"),
        ] {
            let error = parse_directory(directory).unwrap_err();
            assert!(error.contains(cause), "{directory}: {error}");
        }
    }

    #[test]
    fn script_passes_its_directory_and_its_arguments_on_as_they_are() {
        let temporary = tempfile::tempdir().unwrap();
        let directory = temporary.path().join("it's `here`");
        std::fs::create_dir(&directory).unwrap();
        std::os::unix::fs::symlink("/bin/echo", directory.join("ld-test")).unwrap();

        let script = script(&directory, Some("ld-test")).unwrap();
        let output = std::process::Command::new("sh").args(["-c", &script, PROGRAM, "a  *"]).output().unwrap();
        let expected = format!("--library-path {0} {0}/holdfast a  *\n", directory.display());
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    }
}
