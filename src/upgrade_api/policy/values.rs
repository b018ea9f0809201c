//! Parsers for the values of single annotations. They ignore case and stray white space.
//!
//! An error is text for the user, and completes a sentence that starts with the key and the value. For example,
//! `holdfast.dev/paused "yes"` is followed by `is unknown; use "true" or "false"`.

use jiff::SignedDuration;

use super::{MaxUnavailable, Strategy};
use crate::parse::{self, normalize};

/// Kubernetes' own `maxUnavailable` is a 32-bit integer.
const MAX_COUNT: usize = i32::MAX as usize;
const MAX_DURATION: SignedDuration = SignedDuration::from_hours(24 * 365);
/// This is more than anyone needs. It bounds the work that one annotation can cause.
const MAX_WAVES: usize = 64;
/// Kubernetes' limit for a label's value, and for the name in a label's key.
const MAX_LABEL_LENGTH: usize = 63;

pub fn strategy(text: &str) -> Result<Strategy, String> {
    match normalize(text).as_str() {
        "ota" => Ok(Strategy::Ota),
        // `AdvancedRollingUpdate` is OpenYurt's name for it.
        "auto" | "advancedrollingupdate" => Ok(Strategy::Auto),
        _ => Err(r#"is unknown; use "ota" or "auto""#.into()),
    }
}

pub fn boolean(text: &str) -> Result<bool, String> {
    parse::parse_boolean(text).ok_or_else(|| r#"is unknown; use "true" or "false""#.into())
}

/// Parses a count such as `3`, or a percentage such as `10%`.
pub fn max_unavailable(text: &str) -> Result<MaxUnavailable, String> {
    let text = normalize(text);
    match text.strip_suffix('%') {
        Some(number) => whole_number_up_to(100, number).map(MaxUnavailable::Percent),
        None => whole_number_up_to(MAX_COUNT, &text).map(MaxUnavailable::Count),
    }
}

fn whole_number_up_to(limit: usize, text: &str) -> Result<usize, String> {
    // The syntax is checked separately, so that a negative or huge number is reported as out of range.
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_whole_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    if !is_whole_number {
        return Err(r#"is not a whole number; use a count such as "3" or a percentage such as "10%""#.into());
    }

    match text.parse::<usize>() {
        Ok(number) if number <= limit => Ok(number),
        _ => Err(format!("is out of range; use a count from 1 to {MAX_COUNT} or 1% to 100%")),
    }
}

/// Parses the value of `on-failure`.
pub fn rolls_back(text: &str) -> Result<bool, String> {
    match normalize(text).as_str() {
        "halt" => Ok(false),
        "rollback" => Ok(true),
        _ => Err(r#"is unknown; use "halt" or "rollback""#.into()),
    }
}

/// Parses the wait between waves, such as `1h30m`.
pub fn soak_duration(text: &str) -> Result<SignedDuration, String> {
    duration_from(SignedDuration::ZERO, "zero", text)
}

/// Parses the time that a new pod may take, such as `10m`.
pub fn deadline(text: &str) -> Result<SignedDuration, String> {
    duration_from(SignedDuration::from_secs(1), "a second", text)
}

fn duration_from(minimum: SignedDuration, minimum_in_words: &str, text: &str) -> Result<SignedDuration, String> {
    let Some(duration) = parse::parse_signed_duration(text) else {
        return Err(r#"is not a duration; use days, hours, minutes and seconds, such as "2d" or "1h30m""#.into());
    };
    if !(minimum..=MAX_DURATION).contains(&duration) {
        return Err(format!("is out of range; use a duration from {minimum_in_words} to a year"));
    }
    Ok(duration)
}

/// Parses the key of a node label, such as `ring` or `example.com/ring`.
pub fn label_key(text: &str) -> Result<String, String> {
    let key = normalize(text);
    let is_valid = match key.split_once('/') {
        Some((prefix, name)) => prefix.split('.').all(is_label_segment) && is_label_segment(name),
        None => is_label_segment(&key),
    };
    if !is_valid {
        return Err(r#"is not a valid label key; name one node label, such as "ring""#.into());
    }
    Ok(key)
}

/// Parses a list of distinct label values, such as `canary, early`.
pub fn wave_names(text: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();

    // A label value cannot contain white space, so white space can only be a separator.
    for item in parse::split_list(text) {
        let name = item.to_ascii_lowercase();
        if !is_label_segment(&name) {
            return Err(format!(
                r#"has {name:?}, which is not a valid label value; list values such as "canary, early""#
            ));
        }
        if names.contains(&name) {
            return Err(format!("names the wave {name:?} twice"));
        }
        if names.len() == MAX_WAVES {
            return Err(format!("has more than {MAX_WAVES} waves"));
        }
        names.push(name);
    }

    if names.is_empty() {
        return Err(r#"names no wave; list label values such as "canary, early""#.into());
    }
    Ok(names)
}

/// Whether `text` is valid as a non-empty label value, or as the name in a label's key.
fn is_label_segment(text: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let has_valid_ends = text.starts_with(is_alphanumeric) && text.ends_with(is_alphanumeric);
    let has_valid_characters = text.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c));
    has_valid_ends && has_valid_characters && text.len() <= MAX_LABEL_LENGTH
}
