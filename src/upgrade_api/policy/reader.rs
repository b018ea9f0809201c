//! Builds a [`Policy`] from a DaemonSet's annotations.
//!
//! It parses each value with the `values` module, and checks the rules that involve several annotations. It continues
//! after a mistake, so that the user learns of all of them at once.

use jiff::SignedDuration;

use super::{Annotations, MaxUnavailable, Policy, Strategy, Waves, Windows, Workload, values, window};
use crate::keys::pod::PIN_REVISION;
use crate::keys::{self, daemon_set as key};
use crate::parse::reject_split_number;

/// How many characters of an invalid value a message quotes.
const MAX_QUOTED_LENGTH: usize = 80;

const DEFAULT_PROGRESS_DEADLINE: SignedDuration = SignedDuration::from_mins(10);
/// The webhook that pins revisions is not called for these, so the servers can never choose the spec of a pod there.
const NAMESPACES_WITHOUT_PINS: [&str; 2] = [keys::KUBE_SYSTEM, keys::NAMESPACE];

/// Each annotation that is invalid without another, paired with that other.
const REQUIRED_WITH: [(&str, &str); 3] =
    [(key::WAVES, key::WAVE_LABEL), (key::WAVE_LABEL, key::WAVES), (key::WAVE_SOAK, key::WAVES)];

/// The annotations that have an effect only under the strategy `auto`.
const AUTO_ONLY: [&str; 4] = [key::MAX_UNAVAILABLE, key::PAUSED, key::WAVES, key::WINDOW];

pub fn read_policy(annotations: &Annotations, workload: Workload) -> Policy {
    let mut reader = Reader { annotations, problems: Vec::new(), warnings: Vec::new() };

    let strategy = reader.strategy(workload.update_type.unwrap_or("RollingUpdate"));
    let strategy_is_valid = reader.problems.is_empty();

    let max_unavailable = reader.max_unavailable();
    let paused = reader.value(key::PAUSED, values::boolean).unwrap_or(false);
    let skips_pull = reader.value(key::PRE_PULL, values::boolean) == Some(false);
    let waves = reader.waves();
    let windows = reader.windows();
    let is_pinned = reader.is_pinned(workload);
    let rolls_back = reader.rolls_back(workload, is_pinned);
    let progress_deadline = reader.value(key::PROGRESS_DEADLINE, values::deadline).unwrap_or(DEFAULT_PROGRESS_DEADLINE);
    reader.value(key::RESTORE_PRIVILEGES, values::boolean);

    // An invalid strategy may have been meant as `auto`, and then these warnings would mislead.
    if strategy_is_valid && strategy != Some(Strategy::Auto) {
        reader.warn_about_auto_only_keys();
    }
    if strategy_is_valid && strategy.is_none() && is_pinned {
        let warning = format!("{PIN_REVISION} has no effect without the annotation {}", key::UPGRADE_STRATEGY);
        reader.warnings.push(warning);
    }

    let Reader { problems, warnings, .. } = reader;
    let is_pinned = is_pinned && strategy.is_some();
    let rolls_back = rolls_back && is_pinned;
    Policy {
        strategy,
        max_unavailable,
        paused,
        skips_pull,
        waves,
        windows,
        is_pinned,
        rolls_back,
        progress_deadline,
        problems,
        warnings,
    }
}

/// Finds the annotations that have white space between two digits, and returns each one's key and a message.
///
/// These are not [`Policy::problems`], because such a value stays in effect if it is already stored. The webhook only
/// keeps new ones out.
pub fn split_numbers(annotations: &Annotations) -> Vec<(&'static str, String)> {
    let check = |key: &'static str| {
        let text = annotations.get(key)?;
        let result = match key {
            // Here white space separates the items of a list.
            key::WAVES => Ok(()),
            key::WINDOW => text.split(window::SEPARATORS).try_for_each(reject_split_number),
            _ => reject_split_number(text),
        };
        result.err().map(|cause| (key, describe(key, text, &cause)))
    };
    key::ALL.into_iter().filter_map(check).collect()
}

fn describe(key: &str, text: &str, cause: &str) -> String {
    let quoted = format!("{text:.MAX_QUOTED_LENGTH$}");
    format!("{key} {quoted:?} {cause}")
}

/// The annotations, and the messages collected about them so far.
struct Reader<'a> {
    annotations: &'a Annotations,
    problems: Vec<String>,
    warnings: Vec<String>,
}

impl Reader<'_> {
    /// Parses the annotation `key` if it is present. If it is invalid, this records a problem and returns `None`.
    fn value<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let text = self.annotations.get(key)?;
        match parse(text) {
            Ok(value) => Some(value),
            Err(cause) => {
                self.problems.push(describe(key, text, &cause));
                None
            }
        }
    }

    /// Reads the three annotations that can choose a strategy, which must agree.
    ///
    /// Call it before reading anything else, because it returns `None` if any problem has been recorded.
    fn strategy(&mut self, update_type: &str) -> Option<Strategy> {
        let mut choices = Vec::new();
        for key in [key::UPGRADE_STRATEGY, key::UPDATE_STRATEGY] {
            if let Some(strategy) = self.value(key, values::strategy) {
                choices.push((key, strategy));
            }
        }
        if self.value(key::OTA, values::boolean) == Some(true) {
            choices.push((key::OTA, Strategy::Ota));
        }
        let &(first_key, chosen) = choices.first()?;

        let conflicting = choices.iter().find(|(_, strategy)| *strategy != chosen);
        if let Some((other_key, _)) = conflicting {
            self.problems.push(format!("{first_key} and {other_key} ask for different strategies; remove one of them"));
        }

        if update_type != "OnDelete" {
            self.problems.push(format!(
                "{first_key} needs spec.updateStrategy.type \"OnDelete\"; \
                 with {update_type:?} Kubernetes replaces the pods itself"
            ));
        }

        self.problems.is_empty().then_some(chosen)
    }

    fn max_unavailable(&mut self) -> MaxUnavailable {
        match self.value(key::MAX_UNAVAILABLE, values::max_unavailable) {
            Some(MaxUnavailable::Count(0) | MaxUnavailable::Percent(0)) => {
                self.warnings.push(format!(
                    "{} of zero means the default, 10%; to stop a rollout set {}",
                    key::MAX_UNAVAILABLE,
                    key::PAUSED
                ));
                MaxUnavailable::default()
            }
            Some(limit) => limit,
            None => MaxUnavailable::default(),
        }
    }

    fn waves(&mut self) -> Option<Waves> {
        let label = self.value(key::WAVE_LABEL, values::label_key);
        let names = self.value(key::WAVES, values::wave_names);
        let soak = self.value(key::WAVE_SOAK, values::soak_duration);

        for (key, required) in REQUIRED_WITH {
            if self.annotations.contains_key(key) && !self.annotations.contains_key(required) {
                self.problems.push(format!("{key} also requires the annotation {required}"));
            }
        }

        Some(Waves { label: label?, names: names?, soak: soak.unwrap_or_default() })
    }

    fn windows(&mut self) -> Option<Windows> {
        let windows = self.value(key::WINDOW, Windows::parse)?;

        if let Some(times) = window::daily_window_after_comma(&self.annotations[key::WINDOW]) {
            self.warnings.push(format!(
                "{} opens at {times} on every day, because a comma starts a new window; \
                 put days or \"daily\" before that time",
                key::WINDOW
            ));
        }
        Some(windows)
    }

    fn is_pinned(&mut self, workload: Workload) -> bool {
        let Some(text) = workload.pin_label else { return false };
        match values::boolean(text) {
            Ok(true) if NAMESPACES_WITHOUT_PINS.contains(&workload.namespace) => {
                self.warnings.push(format!("{PIN_REVISION} has no effect in the namespace {}", workload.namespace));
                false
            }
            Ok(is_pinned) => is_pinned,
            Err(cause) => {
                self.problems.push(describe(PIN_REVISION, text, &cause));
                false
            }
        }
    }

    fn rolls_back(&mut self, workload: Workload, is_pinned: bool) -> bool {
        let rolls_back = self.value(key::ON_FAILURE, values::rolls_back) == Some(true);
        if rolls_back && !is_pinned {
            let fix = if NAMESPACES_WITHOUT_PINS.contains(&workload.namespace) {
                format!("no revision is pinned in the namespace {}, so move the DaemonSet", workload.namespace)
            } else {
                format!("add the label {PIN_REVISION}: \"true\" to the pod template")
            };
            let key = key::ON_FAILURE;
            self.problems.push(format!("{key} \"rollback\" needs pinned revisions; {fix}, or set {key} to \"halt\""));
        }
        rolls_back
    }

    fn warn_about_auto_only_keys(&mut self) {
        for key in AUTO_ONLY {
            if self.annotations.contains_key(key) {
                self.warnings.push(format!("{key} has no effect unless {} is \"auto\"", key::UPGRADE_STRATEGY));
            }
        }
    }
}
