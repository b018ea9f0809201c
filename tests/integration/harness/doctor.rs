//! Runs `holdfast doctor` and reads its findings.

use super::{Value, sh, text, wait_for};

pub fn findings() -> Vec<Value> {
    // The exit code says how serious the worst finding is.
    let report = sh("holdfast doctor -o json").exits_with(&[0, 1, 4]);
    serde_json::from_str(&report.stdout).unwrap_or_else(|error| panic!("{error}: {report:?}"))
}

/// Waits until one run has every finding, each given as `CHECK STATUS`, a part of its message and a part of its fix.
#[track_caller]
pub fn wait_for_findings(expected: &[(&str, &str, &str)]) {
    let matches = |finding: &Value, (heading, message, fix): &(&str, &str, &str)| {
        format!("{} {}", text(&finding["check"]), text(&finding["status"])) == *heading
            && text(&finding["message"]).contains(message)
            && finding["cure"].to_string().contains(fix)
    };
    let is_relevant = |finding: &Value| expected.iter().any(|one| one.0.starts_with(&text(&finding["check"])));
    let relevant = || findings().into_iter().filter(is_relevant).collect::<Vec<_>>();
    wait_for(relevant, |found| expected.iter().all(|one| found.iter().any(|finding| matches(finding, one))));
}
