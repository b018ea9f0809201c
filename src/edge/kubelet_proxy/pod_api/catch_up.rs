//! Decides whether a collection catches up after an outage by continuing its watch, or by a new list.
//!
//! A watch sends every change that was missed as a whole object, uncompressed. A large list is compressed. So a list is
//! shorter once about a tenth of the objects have changed. This module does no I/O.

use std::time::Duration;

use tokio::time::Instant;

/// kube-apiserver compresses no smaller response.
const MIN_COMPRESSED_SIZE: usize = 128 << 10;
const COMPRESSION_RATIO: usize = 8;
/// A few changes just after the start say little about the rate.
const MIN_OBSERVATION: Duration = Duration::from_mins(10);

/// How quickly a collection's objects have been changing.
pub struct ChangeRate {
    since: Instant,
    bytes: usize,
}

impl ChangeRate {
    pub fn new(now: Instant) -> Self {
        Self { since: now, bytes: 0 }
    }

    pub fn note_change(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
    }

    /// Whether a list of this size is likely to be shorter than the changes during an outage that has just ended.
    pub fn favours_list(&mut self, size: usize, outage: Duration, now: Instant) -> bool {
        self.since += outage;
        let observed = now.duration_since(self.since).max(MIN_OBSERVATION);
        let missed = (self.bytes as f64 * outage.div_duration_f64(observed)) as usize;
        missed > if size < MIN_COMPRESSED_SIZE { size } else { size / COMPRESSION_RATIO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_is_chosen_only_after_an_outage_in_which_much_has_changed() {
        // The bytes of changes in an hour online, the size of the list, and the minutes offline.
        for (bytes, size, minutes, expected) in [
            (0, 2_000_000, 10_000, false),
            (3_000_000, 2_000_000, 1, false),
            (3_000_000, 2_000_000, 10, true),
            (300_000, 100_000, 10, false),
            (300_000, 100_000, 30, true),
        ] {
            let (start, outage) = (Instant::now(), Duration::from_mins(minutes));
            let mut rate = ChangeRate::new(start);
            rate.note_change(bytes);
            let now = start + Duration::from_hours(1) + outage;
            assert_eq!(rate.favours_list(size, outage, now), expected, "{bytes}, {size}, {minutes}");
        }

        // Online, the wait for the link takes only an instant. An empty collection must then go on watching.
        let mut rate = ChangeRate::new(Instant::now());
        rate.note_change(5000);
        assert!(!rate.favours_list(0, Duration::from_micros(1), Instant::now()));
    }
}
