//! The label with which a node on a metered link sends fewer heartbeats. The servers and the kubelet proxy both read it.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::NodeInfo;
use crate::{keys, parse};

/// The shortest is a kubelet's own default.
const ALLOWED: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_mins(5);

/// Parses the label's value. The error is a message for the user.
pub fn parse_interval(value: &str) -> Result<Duration, String> {
    let interval = parse::parse_duration(value).ok().filter(|interval| ALLOWED.contains(interval));
    interval.ok_or_else(|| format!("{value:?} is not a duration from 10s to 5m"))
}

impl NodeInfo {
    /// `None` unless the node has the label with a valid value.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        parse_interval(self.labels.get(keys::node::HEARTBEAT_INTERVAL)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interval_is_a_duration_within_the_limits() {
        for (value, seconds) in [("10s", 10), ("1M", 60), ("1m30s", 90), ("5min", 300)] {
            assert_eq!(parse_interval(value), Ok(Duration::from_secs(seconds)));
        }
        for value in ["", "60", "9s", "301s", "true", "-1m"] {
            assert_eq!(parse_interval(value), Err(format!("{value:?} is not a duration from 10s to 5m")));
        }
    }
}
