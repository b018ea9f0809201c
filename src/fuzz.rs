//! Feeds arbitrary bytes to the parsers that Holdfast wrote itself. `hack/fuzz` runs this under libFuzzer.

use std::path::Path;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::keys;
use crate::tunnel::{Address, connect};
use crate::upgrade::policy::{Policy, Windows, misplaced_keys};

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| feed(input, Path::new("agent")));

/// The first byte chooses the parser. `folder` is for the agent's files.
fn feed(input: &[u8], folder: &Path) {
    let Some((parser, bytes)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    match parser {
        b'c' => {
            if let Ok(Some((length, target))) = connect::parse_request(bytes) {
                assert!(length <= bytes.len() && target.to_string().bytes().all(|byte| byte.is_ascii_graphic()));
                assert_eq!(target.to_string().parse::<Address>(), Ok(target));
            }
            assert!(connect::parse_response(bytes).ok().flatten().is_none_or(|(length, ())| length <= bytes.len()));
        }
        b'a' => {
            let known = keys::daemon_set::ALL.into_iter().chain(text.split('|'));
            let pairs = known.zip(text.split('|')).filter(|(_, value)| !value.is_empty());
            let annotations = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            let budget = Policy::read(&annotations, Some("OnDelete")).budget;
            assert!(budget.of(1) >= 1 && budget.of(5000) >= budget.of(1));
            misplaced_keys(&annotations, &[("labels", &annotations)]);
        }
        b'w' => {
            let Ok(windows) = Windows::parse(&text) else { return };
            // A night on which the clocks change, and the days around it.
            let (zone, start) = (TimeZone::get("Europe/Berlin").unwrap(), Timestamp::constant(1_774_656_000, 0));
            for hours in [0, 24, 25, 26, 48] {
                windows.are_open(start + SignedDuration::from_hours(hours), &zone);
            }
        }
        b'd' => {
            if let Some(duration) = keys::signed_duration(&text) {
                assert_eq!(keys::signed_duration(&format!("{duration:#}").replace(" ago", "")), Some(duration.abs()));
            }
        }
        b'f' => crate::agent::open_files(folder, bytes).unwrap(),
        _ => {}
    }
}

#[test]
fn no_seed_nor_any_slip_of_one_breaks_a_parser() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(9));
    for seed in include_str!("../tests/cases/fuzz.txt").lines().map(|line| line.replace(r"\r\n", "\r\n")) {
        feed(seed.as_bytes(), folder.path());
        for _ in 0..200 {
            let mut input = seed.clone().into_bytes();
            input[random.usize(1..seed.len())] = *random.choice(b"09-.:;,|%\"{[ \xff").unwrap();
            feed(&input, folder.path());
        }
    }
}
