//! `holdfast local logs` prints a container's log from the kubelet's files, so it needs no running component.
//!
//! The files are `NAMESPACE_POD_UID/CONTAINER/RESTARTS.log`. Each line is `TIME STREAM TAG TEXT`, where the tag `P` marks
//! a line that goes on in the next.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};

use super::PodName;
use crate::cli::output::{note, print};

pub const DEFAULT_DIRECTORY: &str = "/var/log/pods";
const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// The pod's name or the start of it, with NAMESPACE/ in front if that is needed
    pod: String,
    /// The container [default: the one that has logged last]
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    /// Keep printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Print the log from before the container's last restart
    #[arg(short, long, conflicts_with = "follow")]
    previous: bool,
    /// Print only this many of the last lines
    #[arg(long, value_name = "COUNT")]
    tail: Option<usize>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
    /// The kubelet's podLogsDir
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DIRECTORY)]
    log_dir: PathBuf,
}

pub async fn run(options: Options, namespace: Option<&str>) -> anyhow::Result<()> {
    let directory = find_container(&options, namespace)?;
    let path = match &log_files(&directory)?[..] {
        [.., previous, _] if options.previous => previous.clone(),
        [.., latest] if !options.previous => latest.clone(),
        _ if options.previous => bail!("the container has no log from before a restart"),
        _ => bail!("the container has no log yet"),
    };

    let mut log = Log::open(&path, options.timestamps)?;
    let mut last_lines = VecDeque::new();
    while let Some(line) = log.next_line()? {
        last_lines.push_back(line);
        if last_lines.len() > options.tail.unwrap_or(usize::MAX) {
            last_lines.pop_front();
        }
    }
    last_lines.iter().for_each(|line| print(line));

    if options.follow { follow(log, &directory).await } else { Ok(()) }
}

/// Goes on with the new file when the log is rotated or the container is restarted. It fails once the pod is gone.
async fn follow(mut log: Log, directory: &Path) -> anyhow::Result<()> {
    loop {
        tokio::time::sleep(FOLLOW_INTERVAL).await;
        let latest = log_files(directory)?.pop();
        while let Some(line) = log.next_line()? {
            print(&line);
        }

        if let Some(Ok(new)) = latest.map(|path| Log::open(&path, log.with_time))
            && new.inode != log.inode
        {
            log = new;
        }
    }
}

fn entries(directory: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let paths = directory.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.with_context(|| format!("cannot read {}; run this as root on the node", directory.display()))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The oldest comes first. Rotated parts have a further suffix, and are left out.
fn log_files(container: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let restarts = |path: &PathBuf| file_name(path).strip_suffix(".log")?.parse::<u32>().ok();
    let mut files = entries(container)?;
    files.retain(|path| restarts(path).is_some());
    files.sort_by_key(restarts);
    Ok(files)
}

fn find_container(options: &Options, namespace: Option<&str>) -> anyhow::Result<PathBuf> {
    let pod_name = |directory: &Path| {
        let name = file_name(directory);
        let mut parts = name.split('_').map(str::to_owned);
        Some(PodName { namespace: parts.next()?, name: parts.next()? })
    };
    let pods = entries(&options.log_dir)?;
    let pod = PodName::resolve(&options.pod, namespace, pods.iter().filter_map(|directory| pod_name(directory)))?;

    // An earlier pod of the same name can still have a directory.
    let mut containers = Vec::new();
    for directory in pods.iter().filter(|directory| pod_name(directory).as_ref() == Some(&pod)) {
        containers.extend(entries(directory)?);
    }
    containers.sort_by_cached_key(|container| log_files(container).ok()?.pop()?.metadata().ok()?.modified().ok());

    let mut names: Vec<_> = containers.iter().map(|container| file_name(container)).collect();
    let wanted = options.container.as_ref().map(|name| name.trim().to_lowercase()).or(names.last().cloned());
    names.sort();
    names.dedup();

    let found = containers.into_iter().rfind(|container| Some(file_name(container)) == wanted);
    let found =
        found.with_context(|| format!("pod {} has logs only for the containers [{}]", pod.name, names.join(", ")))?;
    if options.container.is_none() && names.len() > 1 {
        note(&format!("Showing the container {}; choose one of {} with -c.", file_name(&found), names.join(", ")));
    }
    Ok(found)
}

struct Log {
    file: BufReader<File>,
    inode: u64,
    with_time: bool,
    /// The start of a line of the file whose end has not been written yet.
    record: Vec<u8>,
    /// The parts of the container's line so far.
    line: String,
}

impl Log {
    fn open(path: &Path, with_time: bool) -> anyhow::Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}; run this as root", path.display()))?;
        let inode = file.metadata()?.ino();
        Ok(Self { file: BufReader::new(file), inode, with_time, record: Vec::new(), line: String::new() })
    }

    /// Returns `None` at the file's present end.
    fn next_line(&mut self) -> std::io::Result<Option<String>> {
        while self.file.read_until(b'\n', &mut self.record)? > 0 && self.record.ends_with(b"\n") {
            let record = std::mem::take(&mut self.record);
            let record = String::from_utf8_lossy(&record);
            // A power cut can leave a damaged record.
            let [time, _stream, tag, text] = record.splitn(4, ' ').collect::<Vec<_>>()[..] else { continue };

            if self.with_time && self.line.is_empty() {
                self.line = format!("{time} ");
            }
            if tag == "P" {
                self.line += text.trim_end_matches('\n');
            } else {
                return Ok(Some(std::mem::take(&mut self.line) + text));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn split_line_is_joined_and_an_unfinished_record_waits_for_its_end() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(b"T1 stdout P sold \nT2 stdout F tea  2.50\n\0\0\nT3 stderr F \nT4 stdout F clo").unwrap();
        let mut log = Log::open(file.path(), true).unwrap();
        let mut read = || Vec::from_iter(std::iter::from_fn(|| log.next_line().unwrap()));
        assert_eq!(read(), ["T1 sold tea  2.50\n", "T3 \n"]);

        file.write_all(b"sed\n").unwrap();
        assert_eq!(read(), ["T4 closed\n"]);
    }
}
