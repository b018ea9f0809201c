//! Reads the two Node annotations that configure autonomy.
//!
//! One turns autonomy on or off, and the other limits it to a duration. A duration alone also turns it on. An invalid
//! value protects the pods indefinitely, because an eviction cannot be undone.

use super::tolerations::Protection;
use crate::k8s::NodeInfo;
use crate::keys::node::{AUTONOMY, AUTONOMY_DURATION};
use crate::parse;

/// The autonomy setting of one node.
#[derive(Debug, PartialEq)]
pub struct Autonomy {
    pub(super) protection: Protection,
    /// A message for the user, if an annotation is invalid.
    pub(super) warning: Option<String>,
}

impl Autonomy {
    /// The setting that is in effect on a node. The annotations have no effect on a cloud node.
    pub fn of(node: &NodeInfo) -> Self {
        if node.role.is_cloud() {
            return Self::valid(Protection::Off);
        }
        Self::read(node.autonomy.as_deref(), node.autonomy_duration.as_deref())
    }

    /// Interprets the values of the [`AUTONOMY`] and [`AUTONOMY_DURATION`] annotations.
    pub fn read(enabled: Option<&str>, duration: Option<&str>) -> Self {
        let is_enabled = match enabled {
            None => duration.is_some(),
            Some(text) => match parse::parse_boolean(text) {
                Some(is_enabled) => is_enabled,
                None => return Self::invalid(AUTONOMY, text, r#""true" or "false""#),
            },
        };
        if !is_enabled {
            return Self::valid(Protection::Off);
        }

        let Some(text) = duration else { return Self::valid(Protection::Indefinite) };
        match parse::parse_signed_duration(text) {
            Some(duration) if duration.is_positive() => {
                let seconds = duration.as_secs_f64().ceil() as i64;
                Self::valid(Protection::Seconds(seconds))
            }
            // Zero and negative durations mean that there is no limit.
            Some(_) => Self::valid(Protection::Indefinite),
            None => Self::invalid(AUTONOMY_DURATION, text, r#"a duration such as "90m" or "3d""#),
        }
    }

    /// Whether the node's pods are protected, for any length of time.
    pub fn is_on(&self) -> bool {
        self.protection != Protection::Off
    }

    fn valid(protection: Protection) -> Self {
        Self { protection, warning: None }
    }

    fn invalid(key: &str, value: &str, expected: &str) -> Self {
        let truncated = format!("{value:.64}");
        let warning = format!("{key} {truncated:?} is unknown, so the pods are never evicted; use {expected}");
        Self { protection: Protection::Indefinite, warning: Some(warning) }
    }
}

#[cfg(test)]
mod tests {
    use super::Autonomy;
    use super::Protection::{Indefinite, Off, Seconds};

    #[test]
    fn annotations_are_parsed_leniently_and_an_invalid_one_protects_indefinitely() {
        for (enabled, duration, protection, warns) in [
            (None, None, Off, false),
            (Some(" True"), None, Indefinite, false),
            (Some("false"), Some("1h"), Off, false),
            (Some("yes"), None, Indefinite, true),
            (Some("true"), Some("1h 30M"), Seconds(5400), false),
            (None, Some("1.5s"), Seconds(2), false),
            (None, Some("30s.5h"), Seconds(1830), false),
            (None, Some("0"), Indefinite, false),
            (None, Some("-1h"), Indefinite, false),
            (None, Some("3d"), Seconds(259_200), false),
            (None, Some("1 5m"), Seconds(900), false),
            (None, Some("3 weeks"), Indefinite, true),
            (None, Some("300"), Indefinite, true),
            (None, Some("9999999999999h"), Indefinite, true),
            (None, Some(""), Indefinite, true),
        ] {
            let autonomy = Autonomy::read(enabled, duration);
            assert_eq!(autonomy.protection, protection, "{enabled:?} {duration:?}");
            assert_eq!(autonomy.warning.is_some(), warns, "{enabled:?} {duration:?}");
        }
    }
}
