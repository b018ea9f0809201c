//! Parses the values that people write in annotations, settings, flags and headers: booleans, names, lists and durations.
//!
//! The parsers ignore white space, so `1 0` is read as `10`. That is more likely a mistake than a way to write ten, so
//! whatever accepts a new value first calls [`reject_split_number`]. A value that is already stored is not checked, and
//! keeps its meaning.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::time::Duration;

use clap::builder::TypedValueParser;
use clap::parser::ValueSource;
use jiff::SignedDuration;

/// Kubernetes' limit for a DNS subdomain name.
const MAX_OBJECT_NAME_LENGTH: usize = 253;
/// Roughly the longest duration that Go can represent. A much longer one would overflow when added to a time.
const MAX_DURATION_HOURS: i64 = 2_562_048;
const HOURS_PER_DAY: i32 = 24;

/// Removes white space and lowers the case.
pub fn normalize(value: &str) -> String {
    value.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase()).collect()
}

/// Fails if `text` has white space between two digits. The error is a message for the user.
pub fn reject_split_number(text: &str) -> Result<(), String> {
    let is_digit = |c: char| c.is_ascii_digit();
    let mut neighbors = text.split_whitespace().zip(text.split_whitespace().skip(1));
    if neighbors.any(|(left, right)| left.ends_with(is_digit) && right.starts_with(is_digit)) {
        return Err("has white space between two digits; write each number without spaces".into());
    }
    Ok(())
}

/// Wraps the parser of a flag, so that it rejects white space between two digits on the command line.
///
/// An environment variable is not checked. It comes from a stored manifest, whose pods must still start.
#[derive(Clone)]
pub struct Strict<P>(pub P);

impl<P: TypedValueParser> TypedValueParser for Strict<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> clap::error::Result<P::Value> {
        let check = |text: &str| reject_split_number(text).map_err(|cause| format!("it {cause}"));
        check.parse_ref(command, arg, value)?;
        self.0.parse_ref(command, arg, value)
    }

    fn parse_ref_(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
        source: ValueSource,
    ) -> clap::error::Result<P::Value> {
        match source {
            ValueSource::EnvVariable => self.0.parse_ref(command, arg, value),
            _ => self.parse_ref(command, arg, value),
        }
    }
}

/// Parses `true` or `false`, ignoring white space and case.
pub fn parse_boolean(value: &str) -> Option<bool> {
    normalize(value).parse().ok()
}

/// Takes the token from the value of an `Authorization` header.
pub fn bearer_token(value: &str) -> Option<&str> {
    let (scheme, token) = value.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Whether `name` could be the name of a pod, node or namespace, which also makes it safe in a URL path.
pub fn is_object_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    let starts_alphanumeric = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    name.len() <= MAX_OBJECT_NAME_LENGTH && starts_alphanumeric && name.bytes().all(is_allowed)
}

/// Parses a node's name as a command takes it: in any letter case, and with or without the `node/` that
/// `kubectl get -o name` prints. The error is a message for the user.
pub fn node_name(text: &str) -> Result<String, String> {
    let lower_case = text.trim().to_ascii_lowercase();
    let name = lower_case.strip_prefix("node/").unwrap_or(&lower_case);
    if !is_object_name(name) {
        return Err(format!("{text:?} is not a node name, which has only letters, digits, '-' and '.'"));
    }
    Ok(name.to_owned())
}

/// Parses a list of node names, each as [`node_name`] does.
pub fn node_names(text: &str) -> Result<Vec<String>, String> {
    split_list(text).map(node_name).collect()
}

/// Parses the name of a site, which is a label value in any letter case. It may be empty.
pub fn site_name(text: &str) -> Result<String, String> {
    const MAX_LABEL_VALUE_LENGTH: usize = 63;

    let name = text.trim().to_ascii_lowercase();
    let is_inner = |c: char| "-_.".contains(c);
    let is_label_value = name.len() <= MAX_LABEL_VALUE_LENGTH
        && name.chars().all(|c| c.is_ascii_alphanumeric() || is_inner(c))
        && name.trim_matches(is_inner) == name;

    let rule = "a site's name has at most 63 letters and digits, with '-', '_' or '.' between them";
    if is_label_value { Ok(name) } else { Err(rule.into()) }
}

/// Separates `http://ann:secret@proxy:3128` into `http://proxy:3128`, which may be shown, and `ann:secret`.
///
/// It splits at the last `@`. A URL parser would take part of a password with an unescaped `@` or `/` for the host.
pub fn split_credentials(url: &str) -> (String, Option<&str>) {
    let scheme_length = match url.split_once("://") {
        Some((scheme, _)) if !scheme.contains([':', '@']) => scheme.len() + "://".len(),
        _ => 0,
    };
    let (scheme, rest) = url.split_at(scheme_length);

    match rest.rsplit_once('@') {
        Some((credentials, location)) => (format!("{scheme}{location}"), Some(credentials)),
        None => (url.to_owned(), None),
    }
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

/// Parses a duration in Go's format, such as `1h30m` or `-1.5s`. Units may also be spelt out, and `d` is 24 hours.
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
        total = total.checked_add(parse_term(term)?)?;

        rest = after_term;
        if rest.is_empty() {
            break;
        }
    }
    (total.as_hours() < MAX_DURATION_HOURS).then(|| total * sign)
}

/// Parses one number with its unit, such as `30m`.
fn parse_term(term: &str) -> Option<SignedDuration> {
    // jiff leaves days to its calendar types, since not every day has 24 hours.
    match ["d", "day", "days"].iter().find_map(|unit| term.strip_suffix(unit)) {
        Some(days) if days.chars().all(is_numeric) => parse_term(&format!("{days}h"))?.checked_mul(HOURS_PER_DAY),
        // The leading zero makes a term such as `.5h` valid.
        _ => format!("0{term}").parse().ok(),
    }
}

fn is_numeric(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}

/// Splits `1h30m` into `1h` and `30m`. Returns `None` unless `text` starts with a number and a unit.
fn split_first_term(text: &str) -> Option<(&str, &str)> {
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
    unsigned.ok_or_else(|| "use days, hours, minutes and seconds, such as 90s, 1h30m or 2d".into())
}

/// Formats a number of seconds for a table, in the largest unit of which it has at least two.
pub fn format_age(seconds: u64) -> String {
    let units = [('d', 86400), ('h', 3600), ('m', 60)];
    let (unit, length) = units.into_iter().find(|(_, length)| seconds / length >= 2).unwrap_or(('s', 1));
    format!("{}{unit}", seconds / length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn age_uses_the_largest_unit_of_which_it_has_two() {
        let ages = [0, 119, 120, 7199, 7200, 172_799, 172_800].map(format_age);
        assert_eq!(ages, ["0s", "119s", "2m", "119m", "2h", "47h", "2d"]);
    }

    #[test]
    fn day_is_24_hours() {
        for (text, hours) in
            [("1d", 24), ("2D", 48), ("1.5d", 36), ("1d 12h", 36), ("1h1d", 25), ("3 days", 72), ("-1 day", -24)]
        {
            assert_eq!(parse_signed_duration(text), Some(SignedDuration::from_hours(hours)), "{text}");
        }
        assert_eq!(parse_duration("1 second"), Ok(Duration::from_secs(1)));

        for text in ["d", "1dd", "1hd", "1,5d", "1w", "106752d", "9999999999999999d"] {
            assert_eq!(parse_signed_duration(text), None, "{text}");
        }
    }

    #[test]
    fn white_space_is_rejected_only_between_two_digits() {
        for text in ["1 0", "1 5m", "1\t0%", "1\u{a0}000", "1h3 \n 0m"] {
            assert!(reject_split_number(text).is_err(), "{text:?}");
        }
        for text in ["", " 10 ", "25 %", "1h 30m", "1 h 30 m", "02:00 - 04:00"] {
            assert_eq!(reject_split_number(text), Ok(()), "{text:?}");
        }
    }

    #[test]
    fn split_number_is_rejected_in_a_flag_and_keeps_its_meaning_in_the_environment() {
        let parse =
            |source| Strict(parse_duration).parse_ref_(&clap::Command::new("test"), None, "1 5m".as_ref(), source);

        assert!(parse(ValueSource::CommandLine).unwrap_err().to_string().contains("between two digits"));
        assert_eq!(parse(ValueSource::EnvVariable).unwrap(), Duration::from_mins(15));
    }

    #[test]
    fn no_part_of_any_password_stays_in_a_url() {
        let mut random = fastrand::Rng::with_seed(12);
        for _ in 0..2000 {
            let pieces =
                (0..random.usize(..6)).map(|_| random.choice(["x", "7", "@", ":", "/", "://", "#", "%40", "é"]));
            let credentials = format!("ann:p{}", pieces.flatten().collect::<String>());
            let scheme = random.choice(["", "http://", "socks5://"]).unwrap();

            let url = format!("{scheme}{credentials}@proxy:3128/");
            assert_eq!(split_credentials(&url), (format!("{scheme}proxy:3128/"), Some(credentials.as_str())), "{url}");
        }
        assert_eq!(split_credentials("http://[::1]:3128"), ("http://[::1]:3128".into(), None));
    }

    #[test]
    fn node_names_ignore_letter_case() {
        assert_eq!(node_names(" Shop-17, node/SHOP-18\nshop.19,").unwrap(), ["shop-17", "shop-18", "shop.19"]);
        for text in ["", "shop_17", "pod/till", "../secrets"] {
            assert!(node_name(text).unwrap_err().contains("is not a node name"), "{text}");
        }
    }
}
