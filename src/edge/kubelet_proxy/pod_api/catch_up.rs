//! Decides whether a collection catches up after an outage by continuing its watch, or by a new list.
//!
//! A watch sends every change that was missed as a whole object, uncompressed. A large list is compressed. So a list is
//! shorter once about a tenth of the objects have changed. This module does no I/O.

use std::time::Duration;

use tokio::time::Instant;

/// kube-apiserver compresses no smaller response.
const MIN_COMPRESSED_SIZE: usize = 128 << 10;
const COMPRESSION_RATIO: usize = 8;
/// Changes come in bursts, so the last few minutes say most about the next ones. A change loses this share of its weight
/// each second.
const DECAY: f64 = 0.01;

/// How quickly a collection's objects have been changing.
pub struct ChangeRate {
    bytes_per_second: f64,
    /// The time for which that holds.
    at: Instant,
}

impl ChangeRate {
    pub fn new(now: Instant) -> Self {
        Self { bytes_per_second: 0.0, at: now }
    }

    pub fn note_change(&mut self, bytes: usize, now: Instant) {
        self.decay_until(now);
        self.bytes_per_second += bytes as f64 * DECAY;
    }

    /// Whether a list of this size is likely to be shorter than the changes during an outage that has just ended.
    pub fn favours_list(&mut self, size: usize, outage: Duration, now: Instant) -> bool {
        // That no change arrived during the outage says nothing about the rate.
        self.at += outage;
        self.decay_until(now);
        let missed = (self.bytes_per_second * outage.as_secs_f64()) as usize;
        missed > if size < MIN_COMPRESSED_SIZE { size } else { size / COMPRESSION_RATIO }
    }

    fn decay_until(&mut self, now: Instant) {
        let seconds = now.duration_since(self.at).as_secs();
        self.bytes_per_second *= (1.0 - DECAY).powi(seconds.try_into().unwrap_or(i32::MAX));
        self.at += Duration::from_secs(seconds);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_is_chosen_only_after_an_outage_in_which_much_has_changed() {
        // The minutes of an hour online in which something changed each second, the bytes of one change, the size of the
        // list, and the minutes offline.
        for (busy, bytes, size, minutes, expected) in [
            (0..0, 0, 2_000_000, 10_000, false),
            (0..60, 1000, 2_000_000, 1, false),
            (0..60, 1000, 2_000_000, 10, true),
            (0..60, 100, 100_000, 10, false),
            (0..60, 100, 100_000, 30, true),
            (58..60, 1000, 2_000_000, 10, true),
            (0..40, 1000, 2_000_000, 10, false),
        ] {
            let (start, outage) = (Instant::now(), Duration::from_mins(minutes));
            let mut rate = ChangeRate::new(start);
            for second in busy.start * 60..busy.end * 60 {
                rate.note_change(bytes, start + Duration::from_secs(second));
            }
            let now = start + Duration::from_hours(1) + outage;
            assert_eq!(rate.favours_list(size, outage, now), expected, "{busy:?}, {bytes}, {size}, {minutes}");
        }

        // Online, the wait for the link takes only an instant. An empty collection must then go on watching.
        let mut rate = ChangeRate::new(Instant::now());
        rate.note_change(5000, Instant::now());
        assert!(!rate.favours_list(0, Duration::from_micros(1), Instant::now()));
    }
}
