//! Maintenance windows, such as `Mon-Fri 22:00-04:00; Sat,Sun 00:00-24:00`.

use jiff::civil::{Date, Weekday};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::keys::normalize;

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const DAY: SignedDuration = SignedDuration::from_hours(24);
const MAX_WINDOWS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Windows(Vec<Window>);

#[derive(Clone, Debug, PartialEq)]
struct Window {
    /// The days on which it opens, Monday first.
    days: [bool; 7],
    /// On the wall clock, from that day's midnight. `end` is over 24 hours for a window that spans the next one.
    start: SignedDuration,
    end: SignedDuration,
}

impl Windows {
    pub fn parse(text: &str) -> Result<Self, String> {
        let fail = |cause: String| format!(r#"{cause}; write windows such as "Mon-Fri 22:00-04:00; Sun 08:00-12:00""#);
        // Editors and documents turn hyphens into dashes.
        let text = text.replace(['\u{2013}', '\u{2014}'], "-");
        let parts = text.split([';', '\n']).map(normalize).filter(|part| !part.is_empty());
        let windows: Vec<_> = parts.map(|part| Window::parse(&part)).collect::<Result<_, _>>().map_err(fail)?;
        match windows.len() {
            0 => Err(fail("is empty".into())),
            1..=MAX_WINDOWS => Ok(Self(windows)),
            _ => Err(format!("has more than {MAX_WINDOWS} windows")),
        }
    }

    pub fn are_open(&self, now: Timestamp, zone: &TimeZone) -> bool {
        let today = zone.to_datetime(now).date();
        let days = [Ok(today), today.yesterday()];
        days.iter().flatten().any(|day| {
            let mut spans = self.0.iter().filter_map(|window| window.span(*day, zone));
            spans.any(|span| span.contains(&now))
        })
    }
}

impl Window {
    fn parse(text: &str) -> Result<Self, String> {
        let (days, times) = text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len()));
        let (start, end) = times.split_once('-').ok_or_else(|| format!("has no start and end time in {text:.40}"))?;
        let (start, end) = (clock(start)?, clock(end)?);
        if start == DAY {
            return Err("starts at 24:00, which is 00:00 of the next day".into());
        }
        if start == end {
            return Err("ends when it starts (a whole day is 00:00-24:00)".into());
        }
        Ok(Self { days: day_set(days)?, start, end: if end < start { end + DAY } else { end } })
    }

    fn span(&self, day: Date, zone: &TimeZone) -> Option<std::ops::Range<Timestamp>> {
        if !self.days[day_index(day.weekday())] {
            return None;
        }
        let at = |offset| Some(zone.to_ambiguous_timestamp(day.at(0, 0, 0, 0).checked_add(offset).ok()?));
        // A time that the clocks show twice means the first.
        let (start, end) = (at(self.start)?.compatible().ok()?, at(self.end)?.compatible().ok()?);
        // Where they jump over it, it is made up for right after, or that night would have none.
        Some(start..if end > start { end } else { start.checked_add(self.end - self.start).ok()? })
    }
}

fn day_index(day: Weekday) -> usize {
    day.to_monday_zero_offset().unsigned_abs().into()
}

fn clock(text: &str) -> Result<SignedDuration, String> {
    let number = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse::<u8>().ok())?;
    let parts = text.split_once(':').filter(|(_, minutes)| minutes.len() == 2);
    match parts.and_then(|(hours, minutes)| number(hours).zip(number(minutes))) {
        Some((hours @ 0..24, minutes @ 0..60) | (hours @ 24, minutes @ 0)) => {
            Ok(SignedDuration::from_mins(i64::from(hours) * 60 + i64::from(minutes)))
        }
        _ => Err(format!("has {:?}, which is no time from 00:00 to 24:00", format!("{text:.20}"))),
    }
}

fn day_set(text: &str) -> Result<[bool; 7], String> {
    let text = text.trim_end_matches([':', ',']);
    if matches!(text, "" | "daily" | "*") {
        return Ok([true; 7]);
    }
    let day = |name: &str| {
        let found = DAYS.iter().position(|day| name.len() >= 2 && day.starts_with(name));
        found.ok_or_else(|| format!("has {:?}, which is no day of the week", format!("{name:.20}")))
    };
    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        for step in 0..=(last + 7 - first) % 7 {
            days[(first + step) % 7] = true;
        }
    }
    Ok(days)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(windows: &str, zone: &str, now: &str) -> bool {
        Windows::parse(windows).unwrap().are_open(now.parse().unwrap(), &TimeZone::get(zone).unwrap())
    }

    /// How many minutes of the 48 hours from `from` are inside a window.
    fn open_minutes(windows: &str, zone: &str, from: &str) -> usize {
        let (windows, zone) = (Windows::parse(windows).unwrap(), TimeZone::get(zone).unwrap());
        let from: Timestamp = from.parse().unwrap();
        (0..48 * 60).filter(|minute| windows.are_open(from + SignedDuration::from_mins(*minute), &zone)).count()
    }

    #[test]
    fn window_is_in_the_nodes_own_time_zone() {
        assert!(open("02:00-04:00", "Asia/Tokyo", "2026-06-01T17:30:00Z"));
        assert!(!open("02:00-04:00", "Europe/Berlin", "2026-06-01T17:30:00Z"));
    }

    #[test]
    fn window_over_midnight_belongs_to_the_day_on_which_it_opens() {
        let friday_night = "Fri 22:00-04:00";
        assert!(!open(friday_night, "UTC", "2026-06-05T03:00:00Z"));
        assert!(open(friday_night, "UTC", "2026-06-05T22:00:00Z"));
        assert!(open(friday_night, "UTC", "2026-06-06T03:59:59Z"));
        assert!(!open(friday_night, "UTC", "2026-06-06T04:00:00Z"));
        assert!(!open(friday_night, "UTC", "2026-06-06T23:00:00Z"));
    }

    #[test]
    fn window_that_the_clocks_jump_over_is_made_up_for() {
        assert_eq!(open_minutes("Sun 02:00-03:00", "Europe/Berlin", "2026-03-28T00:00:00Z"), 60);
        assert!(open("Sun 02:00-03:00", "Europe/Berlin", "2026-03-29T03:30:00+02:00"));
    }

    #[test]
    fn window_follows_the_wall_clock_across_a_change() {
        assert_eq!(open_minutes("Sat 22:00-04:00", "Europe/Berlin", "2026-03-28T00:00:00Z"), 5 * 60);
        assert_eq!(open_minutes("Sat 22:00-04:00", "Europe/Berlin", "2026-10-24T00:00:00Z"), 7 * 60);
    }

    #[test]
    fn window_that_ends_as_the_clocks_go_back_is_not_extended() {
        assert_eq!(open_minutes("Sun 01:00-02:00", "Europe/Berlin", "2026-10-24T00:00:00Z"), 60);
    }

    #[test]
    fn spellings_of_one_window_agree() {
        let plain = Windows::parse("Sat,Sun,Mon 02:00-04:00").unwrap();
        for text in ["sat - mon 2:00 - 4:00", "SATURDAY, Sunday, mon: 02:00–04:00;", "\nSa-Mo 02:00-04:00\r\n"] {
            assert_eq!(Windows::parse(text).as_ref(), Ok(&plain), "{text}");
        }
    }

    #[test]
    fn unreadable_window_names_the_part() {
        for (text, names) in [
            ("", "empty"),
            ("Mon", "no start and end"),
            ("Mnd 02:00-04:00", "\"mnd\""),
            ("22:00-25:00", "\"25:00\""),
            ("2-4", "\"2\""),
            ("10:00pm-11:00pm", "\"10:00pm\""),
            ("02:00-02:00", "00:00-24:00"),
            ("02:00-04:00 Europe/Berlin", "04:00europe"),
        ] {
            let error = Windows::parse(text).unwrap_err();
            assert!(error.contains(names), "{text}: {error}");
        }
    }
}
