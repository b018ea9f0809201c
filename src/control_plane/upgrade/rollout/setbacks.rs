//! Counts the calls that fail, and decides when to make each again.
//!
//! A rejection, as by an admission policy, is permanent: it is reported at once, and retried at long and growing
//! intervals. Any other error is transient: the call is retried at once, and reported only if it keeps failing. This is
//! kept in memory only, so a new leader finds out again.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::control_plane::upgrade::plan::{Call, Setback};
use crate::k8s::{PodInfo, Uid, is_lost_race, status_code};
use crate::timer::{Timer, TimerName};

/// The pause before a call that has been reported is made again.
const RETRY_AFTER: Timer = Timer::from_secs(TimerName::PullRetry, 10);
/// After each further rejection the pause doubles, up to this multiple of [`RETRY_AFTER`].
const MAX_RETRY_FACTOR: u32 = 12;
/// A transient error is reported once it has come this many times in a row, over half of [`RETRY_AFTER`].
const FAILURES_TO_REPORT: u32 = 3;
const MAX_CAUSE_LENGTH: usize = 600;

/// Why a call failed.
pub struct Failure {
    pub is_permanent: bool,
    pub cause: String,
}

impl Failure {
    pub fn permanent(cause: String) -> Self {
        Self { is_permanent: true, cause }
    }
}

impl From<&kube::Error> for Failure {
    fn from(error: &kube::Error) -> Self {
        let cause = match error {
            kube::Error::Api(status) => status.message.clone(),
            other => other.to_string(),
        };
        let is_rejection = status_code(error)
            .is_some_and(|code| (400..500).contains(&code) && !matches!(code, 401 | 404 | 408 | 409 | 410 | 429));
        Self { is_permanent: is_rejection || matches!(error, kube::Error::SerdeError(_)), cause }
    }
}

/// The failures of one call since it last succeeded.
pub struct Streak {
    pub latest: Failure,
    count: u32,
    first_at: Instant,
    latest_at: Instant,
}

impl Streak {
    /// Adds a failure to `earlier`, or starts a new streak.
    pub fn extend(earlier: Option<Self>, mut latest: Failure, now: Instant) -> Self {
        latest.cause = format!("{:.MAX_CAUSE_LENGTH$}", latest.cause);
        let (count, first_at) = earlier.map_or((0, now), |earlier| (earlier.count, earlier.first_at));
        Self { latest, count: count.saturating_add(1), first_at, latest_at: now }
    }

    pub fn is_worth_reporting(&self) -> bool {
        let has_lasted = self.count >= FAILURES_TO_REPORT && self.latest_at - self.first_at >= RETRY_AFTER.get() / 2;
        self.latest.is_permanent || has_lasted
    }

    /// When to make the call again.
    pub fn retry_at(&self) -> Instant {
        let factor = match self.latest.is_permanent {
            true => 2u32.saturating_pow(self.count - 1).min(MAX_RETRY_FACTOR),
            false => self.is_worth_reporting().into(),
        };
        self.latest_at + RETRY_AFTER.get() * factor
    }

    fn to_setback(&self, call: Call, now: Instant) -> Setback {
        // A full quota rejects pull pods until another pull has finished, which should not delay the next for long.
        let retry_at = if call == Call::CreatePull { self.latest_at + RETRY_AFTER.get() } else { self.retry_at() };
        let Failure { is_permanent, cause } = &self.latest;
        Setback { call, is_permanent: *is_permanent, cause: cause.clone(), retry_is_due: now >= retry_at }
    }
}

/// The failing calls about the pods of one DaemonSet, by the pod's UID.
#[derive(Default)]
pub struct Setbacks(Mutex<HashMap<Uid, BTreeMap<Call, Streak>>>);

impl Setbacks {
    /// Takes note of how a call ended. A lost race is ignored, because the other write triggers the next reconcile.
    pub fn note_result(&self, pod: &PodInfo, call: Call, error: Option<&kube::Error>) {
        if !error.is_some_and(is_lost_race) {
            self.note(pod, call, error.map(Failure::from));
        }
    }

    /// Takes note of a failure or, given `None`, of a success.
    pub fn note(&self, pod: &PodInfo, call: Call, failure: Option<Failure>) {
        let mut by_pod = self.0.lock();
        let earlier = by_pod.get_mut(&pod.uid).and_then(|streaks| streaks.remove(&call));
        let Some(failure) = failure else { return };

        if earlier.as_ref().is_none_or(|earlier| earlier.latest.is_permanent != failure.is_permanent) {
            warn!(pod = pod.name, node = %pod.node, ?call, error = failure.cause, "a call about one pod failed");
        }
        by_pod.entry(pod.uid.clone()).or_default().insert(call, Streak::extend(earlier, failure, Instant::now()));
    }

    /// Those that the planner should know about.
    pub fn of(&self, pod: &Uid) -> Vec<Setback> {
        let by_pod = self.0.lock();
        let streaks = by_pod.get(pod).into_iter().flatten();
        let reported = streaks.filter(|(_, streak)| streak.is_worth_reporting());
        reported.map(|(call, streak)| streak.to_setback(*call, Instant::now())).collect()
    }

    /// Forgets the pods for which `is_relevant` is false.
    pub fn retain(&self, is_relevant: impl Fn(&Uid) -> bool) {
        self.0.lock().retain(|pod, streaks| !streaks.is_empty() && is_relevant(pod));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kube::core::Status;

    use super::*;

    /// The seconds until each retry, when a call keeps failing with this code and takes 2 s.
    fn pauses(code: u16) -> [u64; 6] {
        let error = kube::Error::Api(Status { code, ..Default::default() }.into());
        let (mut streak, mut now) = (None, Instant::now());
        [(); 6].map(|()| {
            now += Duration::from_secs(2);
            let extended = streak.take();
            let pause = streak.insert(Streak::extend(extended, (&error).into(), now)).retry_at() - now;
            now += pause;
            pause.as_secs()
        })
    }

    #[test]
    fn rejection_is_retried_ever_more_slowly_and_another_error_at_once_until_it_lasts() {
        for code in [400, 403, 422] {
            assert_eq!(pauses(code), [10, 20, 40, 80, 120, 120], "{code}");
        }
        for code in [401, 429, 500, 503] {
            assert_eq!(pauses(code), [0, 0, 0, 10, 10, 10], "{code}");
        }
    }
}
