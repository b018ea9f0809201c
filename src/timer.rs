//! Timers that the integration tests may shorten, so that they spend less time waiting.
//!
//! Each timer is defined where it is used, with its real value. A debug build takes other values from the variable
//! `HOLDFAST_TEST_TIMERS`, such as `keepalive-interval=1s,keepalive-timeout=3s`. A release build never reads it, since
//! the real values depend on each other and on Kubernetes' own.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::ValueEnum;
use jiff::SignedDuration;

const VARIABLE: &str = "HOLDFAST_TEST_TIMERS";

static OVERRIDES: OnceLock<HashMap<TimerName, Duration>> = OnceLock::new();

/// In the variable, each name is written in lower case with hyphens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum TimerName {
    KeepaliveInterval,
    KeepaliveTimeout,
    ReconnectBackoff,
    RebalanceInterval,
    DrainMoveTimeout,
    DrainFinishTimeout,
    LeaderLease,
    ReplicaLease,
    ReplicaRenewal,
    PodListInterval,
    InhibitPoll,
    MinStableTime,
    UnreadyGrace,
    ReplacementOverdue,
    WaitingReconcile,
    PullRetry,
    PinnedTrial,
    CacheSweepGrace,
    KubeletProbeTimeout,
    TrafficReport,
    BusyHeartbeats,
    SliceSummaryGrace,
    PodWatchRenewal,
}

#[derive(Clone, Copy)]
pub struct Timer {
    name: TimerName,
    real_value: Duration,
}

impl Timer {
    pub const fn from_secs(name: TimerName, seconds: u64) -> Self {
        Self { name, real_value: Duration::from_secs(seconds) }
    }

    pub fn get(&self) -> Duration {
        let shortened = OVERRIDES.get().and_then(|overrides| overrides.get(&self.name));
        shortened.map_or(self.real_value, |shortened| self.real_value.min(*shortened))
    }

    pub fn signed(&self) -> SignedDuration {
        SignedDuration::from_millis(self.get().as_millis() as i64)
    }
}

/// Reads the variable, in a debug build. Call it once, before any timer is used.
pub fn load_overrides() -> anyhow::Result<()> {
    if cfg!(debug_assertions)
        && let Ok(text) = std::env::var(VARIABLE)
    {
        let overrides = parse(&text).context(VARIABLE)?;
        OVERRIDES.get_or_init(|| overrides);
    }
    Ok(())
}

fn parse(text: &str) -> anyhow::Result<HashMap<TimerName, Duration>> {
    let parse_entry = |entry: &str| {
        let (name, value) = entry.split_once('=').with_context(|| format!("{entry:?} is not NAME=DURATION"))?;
        let name = TimerName::from_str(name.trim(), true).map_err(|_| anyhow!("there is no timer {name:?}"))?;
        let value: SignedDuration = value.trim().parse().with_context(|| format!("cannot read {entry:?}"))?;
        ensure!(value.is_positive(), "{entry:?} must be longer than zero");
        Ok((name, value.unsigned_abs()))
    };
    text.split(',').filter(|entry| !entry.trim().is_empty()).map(parse_entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overrides_are_read_and_a_mistake_is_named() {
        let overrides = parse("keepalive-interval=500ms, Leader-Lease = 4s,").unwrap();
        let expected = [
            (TimerName::KeepaliveInterval, Duration::from_millis(500)),
            (TimerName::LeaderLease, Duration::from_secs(4)),
        ];
        assert_eq!(overrides, HashMap::from(expected));

        for (text, cause) in [
            ("keepalive=1s", "there is no timer \"keepalive\""),
            ("leader-lease", "is not NAME=DURATION"),
            ("leader-lease=soon", "cannot read"),
            ("leader-lease=0s", "longer than zero"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
