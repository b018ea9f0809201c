//! The fuzz target, which feeds arbitrary bytes to Holdfast's own parsers.
//!
//! The first byte of an input selects the parser, and the rest is what it parses. `hack/fuzz` runs the target under
//! libFuzzer, starting from the seeds in `tests/cases/fuzz.txt`. A unit test runs those seeds and mutations of them.

use std::path::Path;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::net::{Address, connect};
use crate::upgrade_api::policy::{Policy, Windows, Workload, ignored_key_warnings};
use crate::{keys, parse};

/// 2026-03-28 00:00 UTC, the day before daylight saving time starts in Berlin.
const DAY_BEFORE_CLOCK_CHANGE: Timestamp = Timestamp::constant(1_774_656_000, 0);

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| run_input(input, Path::new("agent")));

/// Runs one input, and panics if it finds a bug. The agent's files are written to `state_dir`.
fn run_input(input: &[u8], state_dir: &Path) {
    let Some((selector, bytes)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    match selector {
        b'c' => check_connect(bytes),
        b'a' => check_annotations(&text),
        b'w' => check_windows(&text),
        b'd' => check_duration(&text),
        b'f' => crate::edge::agent::open_files(state_dir, bytes).unwrap(),
        _ => {}
    }
}

/// Parses the input as a `CONNECT` request and as a response. A parsed target must survive printing and parsing.
fn check_connect(bytes: &[u8]) {
    if let Ok(Some(request)) = connect::parse_request(bytes) {
        let printed = request.value.to_string();
        assert!(request.length <= bytes.len());
        assert!(printed.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(printed.parse::<Address>(), Ok(request.value));
    }
    if let Ok(Some(response)) = connect::parse_response(bytes) {
        assert!(response.length <= bytes.len());
    }
}

/// Reads the input as the values of a DaemonSet's annotations, separated by `|`.
fn check_annotations(text: &str) {
    // The values go to the known keys first. Any further values get keys from the input itself.
    let annotation_keys = keys::daemon_set::ALL.into_iter().chain(text.split('|'));
    let pairs = annotation_keys.zip(text.split('|')).filter(|(_, value)| !value.is_empty());
    let annotations = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();

    let max_unavailable = Policy::from_annotations(&annotations, Workload::ON_DELETE).max_unavailable;
    assert!(max_unavailable.resolve(1) >= 1);
    assert!(max_unavailable.resolve(5000) >= max_unavailable.resolve(1));
    ignored_key_warnings(&annotations, &[("labels", &annotations)]);
}

/// Parses the input as maintenance windows, and evaluates them around a change of the clocks.
fn check_windows(text: &str) {
    let Ok(windows) = Windows::parse(text) else { return };
    let zone = TimeZone::get("Europe/Berlin").unwrap();
    for hours in [0, 24, 25, 26, 48] {
        windows.are_open(DAY_BEFORE_CLOCK_CHANGE + SignedDuration::from_hours(hours), &zone);
    }
}

/// Parses the input as a duration, whose magnitude must survive printing and parsing.
fn check_duration(text: &str) {
    let Some(duration) = parse::parse_signed_duration(text) else { return };
    let printed = format!("{duration:#}").replace(" ago", "");
    assert_eq!(parse::parse_signed_duration(&printed), Some(duration.abs()));
}

#[test]
fn parsers_survive_the_seeds_and_single_byte_mutations_of_them() {
    let state_dir = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(9);

    for line in include_str!("../tests/cases/fuzz.txt").lines() {
        let seed = line.replace(r"\r\n", "\r\n").into_bytes();
        run_input(&seed, state_dir.path());

        for _ in 0..200 {
            let mut mutated = seed.clone();
            mutated[random.usize(1..seed.len())] = *random.choice(b"09-.:;,|%\"{[ \xff").unwrap();
            run_input(&mutated, state_dir.path());
        }
    }
}
