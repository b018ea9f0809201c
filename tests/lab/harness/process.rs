//! What a running process costs.

use std::fmt::Display;

/// A line of `/proc/PID/status`, such as `VmRSS`.
pub fn mebibytes(pid: impl Display, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    value.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

pub fn descriptors(pid: impl Display) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}
