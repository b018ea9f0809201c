//! Reads a DaemonSet's annotations. The webhook and the controller share this one reading.

mod near_miss;
#[cfg(test)]
mod tests;
mod window;

use std::collections::BTreeMap;

use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::DaemonSet;

pub use self::near_miss::misplaced_keys;
pub use self::window::Windows;
use crate::keys::daemon_set as key;
use crate::keys::{boolean, items, normalize};

pub type Annotations = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// A pod is replaced when somebody asks.
    Ota,
    /// Pods are replaced within a budget, and when somebody asks.
    Auto,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    Count(usize),
    Percent(usize),
}

impl Default for Budget {
    fn default() -> Self {
        Self::Percent(10)
    }
}

impl Budget {
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (nodes * percent).div_ceil(100).max(1),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Waves {
    pub label: String,
    /// The label's values in order, in lower case. Nodes with none of them follow as a last wave.
    pub names: Vec<String>,
    pub soak: SignedDuration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// `None` for a DaemonSet that Holdfast does not manage.
    pub strategy: Option<Strategy>,
    pub budget: Budget,
    pub paused: bool,
    pub waves: Option<Waves>,
    pub windows: Option<Windows>,
    /// Mistakes. While there is one, `auto` replaces nothing, since a misread limit may be no limit.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

impl Policy {
    pub fn of(daemon_set: &DaemonSet) -> Self {
        let update = daemon_set.spec.as_ref().and_then(|spec| spec.update_strategy.as_ref()?.type_.as_deref());
        Self::read(daemon_set.metadata.annotations.as_ref().unwrap_or(&Annotations::new()), update)
    }

    /// `update` is `spec.updateStrategy.type`.
    pub fn read(annotations: &Annotations, update: Option<&str>) -> Self {
        let mut reader = Reader { annotations, problems: Vec::new(), warnings: Vec::new() };
        let strategy = reader.strategy(update.unwrap_or("RollingUpdate"));
        let strategy_is_clear = reader.problems.is_empty();
        let budget = reader.budget();
        let paused = reader.value(key::PAUSED, true_or_false).unwrap_or(false);
        let waves = reader.waves();
        let windows = reader.value(key::WINDOW, Windows::parse);
        if strategy_is_clear && strategy != Some(Strategy::Auto) {
            reader.warn_of_auto_only_keys();
        }
        Self { strategy, budget, paused, waves, windows, problems: reader.problems, warnings: reader.warnings }
    }

    pub fn manages(&self) -> bool {
        self.strategy.is_some()
    }
}

struct Reader<'a> {
    annotations: &'a Annotations,
    problems: Vec<String>,
    warnings: Vec<String>,
}

impl Reader<'_> {
    /// The key's value, if it is there and readable. `parse` fails with the rest of a sentence about the value.
    fn value<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let text = self.annotations.get(key)?;
        parse(text).map_err(|cause| self.problems.push(format!("{key} {:?} {cause}", format!("{text:.80}")))).ok()
    }

    fn strategy(&mut self, update: &str) -> Option<Strategy> {
        let stated = [
            (key::UPGRADE_STRATEGY, self.value(key::UPGRADE_STRATEGY, strategy)),
            (key::UPDATE_STRATEGY, self.value(key::UPDATE_STRATEGY, strategy)),
            (key::OTA, self.value(key::OTA, true_or_false).and_then(|ota| ota.then_some(Strategy::Ota))),
        ];
        let mut stated = stated.into_iter().filter_map(|(key, strategy)| Some((key, strategy?)));
        let (first, chosen) = stated.next()?;
        if let Some((other, _)) = stated.find(|(_, strategy)| *strategy != chosen) {
            self.problems.push(format!("{first} and {other} ask for different strategies; remove one of them"));
        }
        if update != "OnDelete" {
            self.problems.push(format!(
                "{first} needs spec.updateStrategy.type \"OnDelete\"; with {update:?} Kubernetes replaces the pods itself"
            ));
        }
        self.problems.is_empty().then_some(chosen)
    }

    fn budget(&mut self) -> Budget {
        match self.value(key::MAX_UNAVAILABLE, budget) {
            Some(Budget::Count(0) | Budget::Percent(0)) => {
                let (budget, paused) = (key::MAX_UNAVAILABLE, key::PAUSED);
                self.warnings.push(format!("{budget} of zero means the default, 10%; to stop a rollout set {paused}"));
                Budget::default()
            }
            other => other.unwrap_or_default(),
        }
    }

    fn waves(&mut self) -> Option<Waves> {
        let label = self.value(key::WAVE_LABEL, label_key);
        let names = self.value(key::WAVES, wave_names);
        let soak = self.value(key::WAVE_SOAK, duration);
        for (key, needs) in [(key::WAVES, key::WAVE_LABEL), (key::WAVE_LABEL, key::WAVES), (key::WAVE_SOAK, key::WAVES)]
        {
            if self.annotations.contains_key(key) && !self.annotations.contains_key(needs) {
                self.problems.push(format!("{key} needs {needs} beside it"));
            }
        }
        Some(Waves { label: label?, names: names?, soak: soak.unwrap_or_default() })
    }

    fn warn_of_auto_only_keys(&mut self) {
        let auto_only = [key::MAX_UNAVAILABLE, key::PAUSED, key::WAVES, key::WINDOW];
        for key in auto_only.into_iter().filter(|key| self.annotations.contains_key(*key)) {
            self.warnings.push(format!("{key} has no effect unless {} is \"auto\"", key::UPGRADE_STRATEGY));
        }
    }
}

fn strategy(text: &str) -> Result<Strategy, String> {
    match normalize(text).as_str() {
        "ota" => Ok(Strategy::Ota),
        "auto" | "advancedrollingupdate" => Ok(Strategy::Auto),
        _ => Err(r#"is unknown; use "ota" or "auto""#.into()),
    }
}

fn true_or_false(text: &str) -> Result<bool, String> {
    boolean(text).ok_or_else(|| r#"is unknown; use "true" or "false""#.into())
}

fn budget(text: &str) -> Result<Budget, String> {
    let text = normalize(text);
    let (number, limit, make): (_, _, fn(usize) -> Budget) = match text.strip_suffix('%') {
        Some(number) => (number, 100, Budget::Percent),
        None => (text.as_str(), i32::MAX as usize, Budget::Count),
    };
    let digits = number.strip_prefix(['+', '-']).unwrap_or(number);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(r#"is not a whole number; use a count such as "3" or a percentage such as "10%""#.into());
    }
    let in_range = number.parse().ok().filter(|number| *number <= limit);
    in_range.map(make).ok_or_else(|| format!("is out of range; use a count from 1 to {} or 1% to 100%", i32::MAX))
}

fn duration(text: &str) -> Result<SignedDuration, String> {
    match crate::keys::signed_duration(text) {
        Some(duration) if (SignedDuration::ZERO..=SignedDuration::from_hours(24 * 365)).contains(&duration) => {
            Ok(duration)
        }
        Some(_) => Err("is out of range; use a duration from zero to a year".into()),
        None => Err(r#"is not a duration; use hours, minutes and seconds, such as "48h" or "1h30m""#.into()),
    }
}

fn is_label_name(text: &str) -> bool {
    let ends_well =
        text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.ends_with(|c: char| c.is_ascii_alphanumeric());
    ends_well && text.len() <= 63 && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn label_key(text: &str) -> Result<String, String> {
    let key = normalize(text);
    let valid = match key.split_once('/') {
        Some((prefix, name)) => prefix.split('.').all(is_label_name) && is_label_name(name),
        None => is_label_name(&key),
    };
    valid.then_some(key).ok_or_else(|| r#"is not a label's key; name one node label, such as "ring""#.into())
}

fn wave_names(text: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    // A label's value holds no space, so a space can only part two of them.
    for name in items(text) {
        let name = name.to_ascii_lowercase();
        if !is_label_name(&name) {
            return Err(format!(r#"has {name:?}, which is no label's value; list values such as "canary, early""#));
        }
        if names.contains(&name) {
            return Err(format!("names the wave {name:?} twice"));
        }
        if names.len() == MAX_WAVES {
            return Err(format!("has more than {MAX_WAVES} waves"));
        }
        names.push(name);
    }
    if names.is_empty() { Err(r#"names no wave; list label values such as "canary, early""#.into()) } else { Ok(names) }
}

/// More than anyone needs; it bounds the work that one annotation can cause.
const MAX_WAVES: usize = 64;
