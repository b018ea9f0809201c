//! Tells a container's crash from its other exits.
//!
//! A restart count cannot do that. Edge nodes lose power and reboot, and each reboot restarts every container.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ContainerStatus;

/// The reasons that are given for a container whose end nobody saw, as after a power cut.
const UNSEEN_EXIT_REASONS: [&str; 2] = ["Unknown", "ContainerStatusUnknown"];
/// The exit codes of a container that was told to stop: success, SIGKILL and SIGTERM.
const EXIT_CODES_WHEN_STOPPED: [i32; 3] = [0, 137, 143];
/// A kubelet resets its back-off for a container that has run for this long.
const LONG_RUN: SignedDuration = SignedDuration::from_mins(10);
const MIN_RECOVERY_TIME: SignedDuration = SignedDuration::from_mins(1);

/// A container's latest exit, which was a crash. All of it comes from the kubelet, and the times from the node's clock.
#[derive(Clone, Debug, Default)]
pub struct Crash {
    pub exit_code: i32,
    /// Such as `Error` or `OOMKilled`.
    pub reason: String,
    pub at: Timestamp,
    pub ran_for: SignedDuration,
    /// How often the container has exited, for any reason.
    pub exits: i32,
    /// The container has not been started again yet.
    pub is_down: bool,
}

impl Crash {
    /// `runs_to_completion` is true for an init container, which is meant to exit.
    pub(super) fn from_status(status: &ContainerStatus, runs_to_completion: bool) -> Option<Self> {
        let state = status.state.as_ref()?;
        let exit = state.terminated.as_ref().or_else(|| status.last_state.as_ref()?.terminated.as_ref())?;
        let reason = exit.reason.as_deref().unwrap_or_default();
        let at = exit.finished_at.as_ref().map(|time| time.0).unwrap_or_default();
        let ran_for = exit.started_at.as_ref().map_or(SignedDuration::ZERO, |started| at.duration_since(started.0));

        let has_completed = runs_to_completion && exit.exit_code == 0;
        let was_stopped =
            ran_for >= LONG_RUN && EXIT_CODES_WHEN_STOPPED.contains(&exit.exit_code) && reason != "OOMKilled";
        if has_completed || was_stopped || UNSEEN_EXIT_REASONS.contains(&reason) {
            return None;
        }

        let is_down = state.running.is_none();
        let exits = status.restart_count.saturating_add(is_down.into());
        Some(Self { exit_code: exit.exit_code, reason: format!("{reason:.64}"), at, ran_for, exits, is_down })
    }

    /// Whether the container has since run for twice as long as it did before the crash, within 1 to 10 minutes. One
    /// that crashes every 40 s therefore never counts as recovered, although it is ready for most of the time.
    pub fn has_recovered(&self, now: Timestamp) -> bool {
        let recovery_time = self.ran_for.saturating_mul(2).clamp(MIN_RECOVERY_TIME, LONG_RUN);
        // The node's clock may be ahead.
        !self.is_down && now.duration_since(self.at).abs() >= recovery_time
    }
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit code {}", self.exit_code)?;
        if !matches!(self.reason.as_str(), "" | "Error" | "Completed") {
            write!(f, ", {}", self.reason)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn time(seconds: i64) -> Timestamp {
        Timestamp::constant(seconds, 0)
    }

    /// A container that exited at time 10,000, and runs again.
    fn crash(exit_code: i32, reason: &str, ran_for: i64, is_init: bool) -> Option<Crash> {
        let (started, finished) = (time(10_000 - ran_for), time(10_000));
        let exit = json!({"exitCode": exit_code, "reason": reason, "startedAt": started, "finishedAt": finished});
        let status = json!({"restartCount": 1, "state": {"running": {}}, "lastState": {"terminated": exit}});
        Crash::from_status(&serde_json::from_value(status).unwrap(), is_init)
    }

    #[test]
    fn power_cut_reboot_and_completed_init_container_are_no_crashes() {
        for (exit_code, reason, ran_for, is_init, is_crash) in [
            (1, "Error", 40, false, true),
            (1, "Error", 9000, false, true),
            (0, "Completed", 40, false, true),
            (137, "Error", 40, false, true),
            (137, "OOMKilled", 9000, false, true),
            (1, "Error", 1, true, true),
            (255, "Unknown", 40, false, false),
            (137, "ContainerStatusUnknown", 40, false, false),
            (143, "Error", 9000, false, false),
            (0, "Completed", 1, true, false),
        ] {
            assert_eq!(
                crash(exit_code, reason, ran_for, is_init).is_some(),
                is_crash,
                "{exit_code} {reason} {ran_for}"
            );
        }
    }

    #[test]
    fn container_has_recovered_once_it_has_outlasted_the_run_that_crashed() {
        for (ran_for, recovery_time) in [(1, 60), (40, 80), (9000, 600)] {
            let crash = crash(1, "Error", ran_for, false).unwrap();
            let recovered = [-1, 0].map(|offset| crash.has_recovered(time(10_000 + recovery_time + offset)));
            assert_eq!(recovered, [false, true], "{ran_for}");
            assert!(!Crash { is_down: true, ..crash }.has_recovered(time(99_999)));
        }
    }
}
