//! Takes samples, and summarises them.

use std::fmt::Display;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(600);
const SHORTEST_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Polls `is_done` until it returns true, and returns the seconds that this took.
///
/// The interval grows to 1% of the time so far. That keeps the result precise, and a long wait cheap.
#[track_caller]
pub fn seconds_until(mut is_done: impl FnMut() -> bool) -> f64 {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?}");
        sleep(SHORTEST_POLL_INTERVAL.max(started.elapsed() / 100));
    }
    started.elapsed().as_secs_f64()
}

/// Measures each subject once in each round, and returns one list of results for each subject.
///
/// The subjects alternate, so that changes in the machine's load affect all of them equally.
pub fn interleave<S, T>(rounds: usize, subjects: &[S], mut measure: impl FnMut(&S) -> T) -> Vec<Vec<T>> {
    let mut results: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
    for _ in 0..rounds {
        for (subject, subject_results) in subjects.iter().zip(&mut results) {
            subject_results.push(measure(subject));
        }
    }
    results
}

/// The CPU time that the threads of a process have used so far.
pub fn cpu_seconds(pid: impl Display) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    threads.filter_map(|thread| thread_cpu_seconds(&thread.unwrap().path())).sum()
}

pub fn main_thread_cpu_seconds(pid: u32) -> f64 {
    thread_cpu_seconds(format!("/proc/{pid}/task/{pid}").as_ref()).expect("the process has exited")
}

/// Takes a directory `/proc/PID/task/TID`. Returns `None` if the thread has exited since it was listed.
fn thread_cpu_seconds(thread_dir: &Path) -> Option<f64> {
    let schedstat = match std::fs::read_to_string(thread_dir.join("schedstat")) {
        Ok(schedstat) => schedstat,
        Err(_) if !thread_dir.exists() => return None,
        Err(error) => panic!("cannot read schedstat in {}: {error}", thread_dir.display()),
    };

    let nanoseconds: f64 = schedstat.split(' ').next().unwrap().parse().unwrap();
    Some(nanoseconds / 1e9)
}

/// The sample at this fraction of the sorted samples, without interpolation. There must be at least one.
pub fn quantile(samples: &[f64], fraction: f64) -> f64 {
    assert!(!samples.is_empty(), "there are no samples");
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);

    let index = (sorted.len() as f64 * fraction) as usize;
    sorted[index.min(sorted.len() - 1)]
}

pub fn minimum(samples: &[f64]) -> f64 {
    quantile(samples, 0.0)
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

pub fn maximum(samples: &[f64]) -> f64 {
    quantile(samples, 1.0)
}
