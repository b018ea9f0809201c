//! Parses the values that people write in annotations, settings and flags: booleans, names, lists and durations.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::SignedDuration;

/// Kubernetes' limit for a DNS subdomain name.
const MAX_OBJECT_NAME_LENGTH: usize = 253;
/// Roughly the longest duration that Go can represent. A much longer one would overflow when added to a time.
const MAX_DURATION_HOURS: i64 = 2_562_048;

/// Removes white space and lowers the case. Neither has any meaning in the values that Holdfast reads.
pub fn normalize(value: &str) -> String {
    value.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase()).collect()
}

/// Parses `true` or `false`, ignoring white space and case.
pub fn parse_boolean(value: &str) -> Option<bool> {
    normalize(value).parse().ok()
}

/// Whether `name` could be the name of a pod, node or namespace, which also makes it safe in a URL path.
pub fn is_object_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    let starts_alphanumeric = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    name.len() <= MAX_OBJECT_NAME_LENGTH && starts_alphanumeric && name.bytes().all(is_allowed)
}

/// Splits a list whose items are separated by commas or white space.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// Parses a list of port numbers. The error is a message for the user.
pub fn parse_ports(text: &str) -> Result<BTreeSet<u16>, String> {
    let parse_port = |item: &str| match item.parse() {
        Ok(0) | Err(_) => Err(format!("{item:?} is not a port from 1 to 65535")),
        Ok(port) => Ok(port),
    };
    split_list(text).map(parse_port).collect()
}

/// Parses a duration in Go's format, such as `1h30m` or `-1.5s`. Units may also be spelt out.
pub fn parse_signed_duration(text: &str) -> Option<SignedDuration> {
    let text = normalize(text);
    let (sign, mut rest) = match text.strip_prefix('-') {
        Some(unsigned) => (-1, unsigned),
        None => (1, text.strip_prefix('+').unwrap_or(&text)),
    };
    // Zero is the only number that needs no unit.
    if rest == "0" {
        return Some(SignedDuration::ZERO);
    }

    // Unlike Go, jiff requires units in descending order and allows a fraction only on the last. So it is given one
    // term at a time.
    let mut total = SignedDuration::ZERO;
    loop {
        let (term, after_term) = split_first_term(rest)?;
        // The leading zero makes a term such as `.5h` valid.
        let value: SignedDuration = format!("0{term}").parse().ok()?;
        total = total.checked_add(value)?;

        rest = after_term;
        if rest.is_empty() {
            break;
        }
    }
    (total.as_hours() < MAX_DURATION_HOURS).then(|| total * sign)
}

/// Splits `1h30m` into `1h` and `30m`. Returns `None` unless `text` starts with a number and a unit.
fn split_first_term(text: &str) -> Option<(&str, &str)> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';

    let unit_start = text.find(|c| !is_numeric(c))?;
    if unit_start == 0 {
        return None;
    }

    let unit_and_rest = &text[unit_start..];
    let unit_length = unit_and_rest.find(is_numeric).unwrap_or(unit_and_rest.len());
    Some(text.split_at(unit_start + unit_length))
}

/// Parses a duration that must not be negative, as the value of a flag. The error is a message for the user.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let unsigned = parse_signed_duration(text).and_then(|signed| Duration::try_from(signed).ok());
    unsigned.ok_or_else(|| "use hours, minutes and seconds, such as 90s or 1h30m".into())
}
