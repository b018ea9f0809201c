//! Maintenance windows: the times of the week at which an automatic rollout may replace pods.
//!
//! The annotation lists windows such as `Mon-Fri 22:00-04:00; Sat,Sun 00:00-24:00`. Times are wall-clock times in each
//! node's own time zone. A window that crosses midnight belongs to the day on which it opens.

use std::ops::Range;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::parse::normalize;

const DAY_NAMES: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
/// Two letters are enough to tell the days apart.
const MIN_DAY_NAME_LENGTH: usize = 2;
const DAY: SignedDuration = SignedDuration::from_hours(24);
const MAX_WINDOWS: usize = 32;
/// These always end a window. A comma may also separate days.
pub const SEPARATORS: [char; 2] = [';', '\n'];

/// Whether each day of the week is included, starting with Monday.
type DaySet = [bool; 7];

/// One or more maintenance windows.
#[derive(Clone, Debug, PartialEq)]
pub struct Windows(Vec<Window>);

#[derive(Clone, Debug, PartialEq)]
struct Window {
    /// The days on which the window opens.
    days: DaySet,
    /// The wall-clock time at which it opens, counted from that day's midnight.
    start: SignedDuration,
    /// When it closes, counted from the same midnight. This is over 24 hours if it closes on the next day.
    end: SignedDuration,
}

impl Windows {
    /// Parses windows that are separated by semicolons, line breaks, or a comma after a time. An error is text for the
    /// user, and completes a sentence that starts with the annotation's key and value.
    pub fn parse(text: &str) -> Result<Self, String> {
        let with_example =
            |cause: String| format!(r#"{cause}; write windows such as "Mon-Fri 22:00-04:00; Sun 08:00-12:00""#);

        // Word processors turn hyphens into en dashes and em dashes.
        let text = text.replace(['\u{2013}', '\u{2014}'], "-");

        let mut windows = Vec::new();
        for line in text.split(SEPARATORS).map(normalize) {
            for part in split_at_commas(&line) {
                windows.push(Window::parse(part).map_err(with_example)?);
            }
        }

        match windows.len() {
            0 => Err(with_example("is empty".into())),
            1..=MAX_WINDOWS => Ok(Self(windows)),
            _ => Err(format!("has more than {MAX_WINDOWS} windows")),
        }
    }

    /// Whether any window is open at `now`, for a node in `zone`.
    pub fn are_open(&self, now: Timestamp, zone: &TimeZone) -> bool {
        let is_open_from = |day: Date| {
            let mut intervals = self.0.iter().filter_map(|window| window.interval_on(day, zone));
            intervals.any(|interval| interval.contains(&now))
        };

        // A window that opened yesterday may still be open.
        let today = zone.to_datetime(now).date();
        is_open_from(today) || today.yesterday().is_ok_and(is_open_from)
    }
}

/// Splits `sat,sun2:00-4:00,mon3:00-4:00` into its two windows. `line` has been through [`normalize`].
fn split_at_commas(line: &str) -> impl Iterator<Item = &str> {
    let mut follows_digit = false;
    let ends_window = move |c: char| std::mem::replace(&mut follows_digit, c.is_ascii_digit()) && c == ',';
    line.split(ends_window).filter(|part| !part.is_empty())
}

/// Finds a window such as the second of `Sat 02:00-04:00, 14:00-15:00`. It opens on every day, but may have been meant
/// for the days before the comma.
pub fn daily_window_after_comma(text: &str) -> Option<String> {
    let names_no_day = |part: &&str| part.starts_with(|c: char| c.is_ascii_digit());
    text.split(SEPARATORS)
        .map(normalize)
        .find_map(|line| split_at_commas(&line).skip_while(names_no_day).find(names_no_day).map(str::to_owned))
}

impl Window {
    /// Parses one window that has been through [`normalize`], such as `mon-fri22:00-04:00`.
    fn parse(text: &str) -> Result<Self, String> {
        let first_digit = text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len());
        let (days, times) = text.split_at(first_digit);
        let Some((start, end)) = times.split_once('-') else {
            return Err(format!("has no start and end time in {text:.40}"));
        };

        let start = parse_time(start)?;
        let end = parse_time(end)?;
        if start == DAY {
            return Err("starts at 24:00, which is 00:00 of the next day".into());
        }
        if start == end {
            return Err("ends when it starts (a whole day is 00:00-24:00)".into());
        }

        let crosses_midnight = end < start;
        let end = if crosses_midnight { end + DAY } else { end };
        Ok(Self { days: parse_days(days)?, start, end })
    }

    /// The interval for which this window opens on `day`, or `None` if it does not open on that day.
    fn interval_on(&self, day: Date, zone: &TimeZone) -> Option<Range<Timestamp>> {
        let day_index = usize::from(day.weekday().to_monday_zero_offset().unsigned_abs());
        if !self.days[day_index] {
            return None;
        }

        let opens = wall_clock_instant(day, self.start, zone)?;
        let closes = wall_clock_instant(day, self.end, zone)?;
        if opens < closes {
            return Some(opens..closes);
        }

        // The start of daylight saving time skipped the whole window. It opens for its usual length after the change
        // instead, because otherwise that night would have no window.
        let length = self.end - self.start;
        Some(opens..opens.checked_add(length).ok()?)
    }
}

/// The instant at which the clocks in `zone` show this time. If they show it twice, as they do when daylight saving
/// time ends, it is the first of the two.
fn wall_clock_instant(day: Date, since_midnight: SignedDuration, zone: &TimeZone) -> Option<Timestamp> {
    let wall_clock = day.at(0, 0, 0, 0).checked_add(since_midnight).ok()?;
    zone.to_ambiguous_timestamp(wall_clock).compatible().ok()
}

/// Parses a time from `00:00` to `24:00` into the duration since midnight.
fn parse_time(text: &str) -> Result<SignedDuration, String> {
    match hours_and_minutes(text) {
        Some((hours @ 0..24, minutes @ 0..60) | (hours @ 24, minutes @ 0)) => {
            Ok(SignedDuration::from_mins(i64::from(hours) * 60 + i64::from(minutes)))
        }
        _ => {
            let quoted = format!("{text:.20}");
            Err(format!("has {quoted:?}, which is not a time from 00:00 to 24:00"))
        }
    }
}

/// Splits `H:MM` or `HH:MM` into its numbers, without checking their range.
fn hours_and_minutes(text: &str) -> Option<(u8, u8)> {
    let (hours, minutes) = text.split_once(':')?;

    // `parse` alone would also accept a sign.
    let has_only_digits = hours.bytes().chain(minutes.bytes()).all(|byte| byte.is_ascii_digit());
    if !has_only_digits || minutes.len() != 2 {
        return None;
    }
    Some((hours.parse().ok()?, minutes.parse().ok()?))
}

/// Parses a list of days and ranges of days, such as `mon-wed,fri`. An empty list means every day.
fn parse_days(text: &str) -> Result<DaySet, String> {
    let text = text.trim_end_matches([':', ',']);
    if matches!(text, "" | "daily" | "*") {
        return Ok([true; 7]);
    }

    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first = parse_day(first)?;
        let last = parse_day(last)?;

        // A range may wrap around the end of the week, as `sat-mon` does.
        let days_after_first = (last + 7 - first) % 7;
        for offset in 0..=days_after_first {
            days[(first + offset) % 7] = true;
        }
    }
    Ok(days)
}

/// Parses a day's name, or the start of one, into its index in a [`DaySet`].
fn parse_day(name: &str) -> Result<usize, String> {
    match DAY_NAMES.iter().position(|day| day.starts_with(name)) {
        Some(index) if name.len() >= MIN_DAY_NAME_LENGTH => Ok(index),
        _ => {
            let quoted = format!("{name:.20}");
            Err(format!("has {quoted:?}, which is not a day of the week"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_open(windows: &str, zone: &str, now: &str) -> bool {
        Windows::parse(windows).unwrap().are_open(now.parse().unwrap(), &TimeZone::get(zone).unwrap())
    }

    /// How many minutes of the 48 hours from `from` are inside a window.
    fn open_minutes(windows: &str, zone: &str, from: &str) -> usize {
        let windows = Windows::parse(windows).unwrap();
        let zone = TimeZone::get(zone).unwrap();
        let from: Timestamp = from.parse().unwrap();
        (0..48 * 60).filter(|minute| windows.are_open(from + SignedDuration::from_mins(*minute), &zone)).count()
    }

    #[test]
    fn window_is_in_the_nodes_own_time_zone() {
        assert!(is_open("02:00-04:00", "Asia/Tokyo", "2026-06-01T17:30:00Z"));
        assert!(!is_open("02:00-04:00", "Europe/Berlin", "2026-06-01T17:30:00Z"));
    }

    #[test]
    fn window_over_midnight_belongs_to_the_day_on_which_it_opens() {
        let friday_night = "Fri 22:00-04:00";
        assert!(!is_open(friday_night, "UTC", "2026-06-05T03:00:00Z"));
        assert!(is_open(friday_night, "UTC", "2026-06-05T22:00:00Z"));
        assert!(is_open(friday_night, "UTC", "2026-06-06T03:59:59Z"));
        assert!(!is_open(friday_night, "UTC", "2026-06-06T04:00:00Z"));
        assert!(!is_open(friday_night, "UTC", "2026-06-06T23:00:00Z"));
    }

    #[test]
    fn window_skipped_by_daylight_saving_opens_after_the_change() {
        assert_eq!(open_minutes("Sun 02:00-03:00", "Europe/Berlin", "2026-03-28T00:00:00Z"), 60);
        assert!(is_open("Sun 02:00-03:00", "Europe/Berlin", "2026-03-29T03:30:00+02:00"));
    }

    #[test]
    fn window_follows_the_wall_clock_across_a_daylight_saving_change() {
        assert_eq!(open_minutes("Sat 22:00-04:00", "Europe/Berlin", "2026-03-28T00:00:00Z"), 5 * 60);
        assert_eq!(open_minutes("Sat 22:00-04:00", "Europe/Berlin", "2026-10-24T00:00:00Z"), 7 * 60);
    }

    #[test]
    fn window_that_ends_as_the_clocks_go_back_is_not_extended() {
        assert_eq!(open_minutes("Sun 01:00-02:00", "Europe/Berlin", "2026-10-24T00:00:00Z"), 60);
    }

    #[test]
    fn different_spellings_parse_to_the_same_window() {
        let plain = Windows::parse("Sat,Sun,Mon 02:00-04:00").unwrap();
        for text in ["sat - mon 2:00 - 4:00", "SATURDAY, Sunday, mon: 02:00–04:00;", "\nSa-Mo 02:00-04:00\r\n"] {
            assert_eq!(Windows::parse(text).as_ref(), Ok(&plain), "{text}");
        }
    }

    #[test]
    fn comma_after_a_time_starts_the_next_window() {
        for (with_commas, with_semicolons) in [
            ("Mon-Fri 22:00-04:00, Sat,Sun 00:00-24:00", "Mon-Fri 22:00-04:00; Sat,Sun 00:00-24:00"),
            ("02:00-04:00 ,14:00-15:00,", "02:00-04:00; 14:00-15:00"),
            ("Mon, Wed, 02:00-04:00,\nSun 08:00-09:00", "Mon,Wed 02:00-04:00; Sun 08:00-09:00"),
        ] {
            assert_eq!(Windows::parse(with_commas).unwrap(), Windows::parse(with_semicolons).unwrap(), "{with_commas}");
        }
    }

    #[test]
    fn error_names_the_invalid_part_of_a_window() {
        for (text, expected) in [
            ("", "empty"),
            ("Mon", "no start and end"),
            ("Mnd 02:00-04:00", "\"mnd\""),
            ("22:00-25:00", "\"25:00\""),
            ("2-4", "\"2\""),
            ("02:00-04:00, Sat", "no start and end"),
            ("22,00-23,00", "no start and end"),
            ("10:00pm-11:00pm", "\"10:00pm\""),
            ("02:00-02:00", "00:00-24:00"),
            ("02:00-04:00 Europe/Berlin", "04:00europe"),
        ] {
            let error = Windows::parse(text).unwrap_err();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
