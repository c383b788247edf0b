//! Dates, times and intervals (`datatype/timestamp.h`, `utils/date.h`).

use super::write::two_digits;
use super::{Input, Result, write};
use crate::wal::{Major, Timestamp, feature};

pub const USECS_PER_SEC: u64 = 1_000_000;
const USECS_PER_HOUR: u64 = 3600 * USECS_PER_SEC;
pub const USECS_PER_DAY: i64 = 24 * USECS_PER_HOUR as i64;

pub const DATEVAL_NOBEGIN: i32 = i32::MIN;
pub const DATEVAL_NOEND: i32 = i32::MAX;
pub const DT_NOBEGIN: i64 = i64::MIN;
pub const DT_NOEND: i64 = i64::MAX;
pub const INTERVAL_NOBEGIN: (i64, i32, i32) = (i64::MIN, i32::MIN, i32::MIN);
pub const INTERVAL_NOEND: (i64, i32, i32) = (i64::MAX, i32::MAX, i32::MAX);

pub fn date(days: i32, out: &mut Vec<u8>) {
    match days {
        DATEVAL_NOBEGIN => out.extend_from_slice(b"-infinity"),
        DATEVAL_NOEND => out.extend_from_slice(b"infinity"),
        _ => {
            let date = Date::from_days(days.into());
            date.print(out);
            date.print_era(out);
        }
    }
}

/// Prints a time of day, or the hours and less of an interval.
pub fn time(micros: u64, out: &mut Vec<u8>) {
    match micros / USECS_PER_HOUR {
        hours @ ..100 => out.extend_from_slice(&two_digits(hours as u32)),
        hours => write::integer(hours, out),
    }
    let seconds = (micros % USECS_PER_HOUR / USECS_PER_SEC) as u32;
    write::pairs(b":mm:ss", [(1, seconds / 60), (4, seconds % 60)], out);

    let fraction = (micros % USECS_PER_SEC) as u32;
    if fraction != 0 {
        let pairs = [(1, fraction / 10_000), (3, fraction / 100), (5, fraction)];
        write::pairs(b".ffffff", pairs, out);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Prints a `TimeTzADT`, whose `zone` is in seconds west of UTC.
pub fn timetz(mut input: Input, out: &mut Vec<u8>) -> Result {
    time(input.u64()?, out);
    let zone = input.i32()?;
    out.push(if zone > 0 { b'-' } else { b'+' });
    let seconds = zone.unsigned_abs();
    write::padded((seconds / 3600).into(), 2, out);
    for (left, part) in [(seconds % 3600, seconds / 60), (seconds % 60, seconds)] {
        if left != 0 {
            out.push(b':');
            out.extend_from_slice(&two_digits(part % 60));
        }
    }
    Ok(())
}

pub fn timestamp(time: Timestamp, out: &mut Vec<u8>) {
    date_and_time(time, b"", out);
}

/// Appends `time` as a `timestamptz` prints in UTC: `2024-02-29 13:05:09.25+00`.
pub fn timestamptz(time: Timestamp, out: &mut Vec<u8>) {
    date_and_time(time, b"+00", out);
}

#[inline]
fn date_and_time<const N: usize>(Timestamp(micros): Timestamp, zone: &[u8; N], out: &mut Vec<u8>) {
    match micros {
        DT_NOBEGIN => out.extend_from_slice(b"-infinity"),
        DT_NOEND => out.extend_from_slice(b"infinity"),
        _ => {
            let date = Date::from_days(micros.div_euclid(USECS_PER_DAY));
            date.print(out);
            out.push(b' ');
            time(micros.rem_euclid(USECS_PER_DAY) as u64, out);
            out.extend_from_slice(zone);
            date.print_era(out);
        }
    }
}

pub fn interval(mut input: Input, major: Major, out: &mut Vec<u8>) -> Result {
    let (time, day, month) = (input.i64()?, input.i32()?, input.i32()?);
    let has_infinity = major.has(feature::INFINITE_INTERVALS);
    match (time, day, month) {
        INTERVAL_NOBEGIN if has_infinity => out.extend_from_slice(b"-infinity"),
        INTERVAL_NOEND if has_infinity => out.extend_from_slice(b"infinity"),
        _ => finite_interval(time, day, month, out),
    }
    Ok(())
}

fn finite_interval(micros: i64, days: i32, months: i32, out: &mut Vec<u8>) {
    // A part has a plus sign only if the part just before it is negative.
    let mut was_negative = None;
    let mut begin_part = |negative: bool, out: &mut Vec<u8>| {
        out.extend_from_slice(match (was_negative.replace(negative), negative) {
            (None, false) => b"",
            (None, true) => b"-",
            (Some(_), true) => b" -",
            (Some(true), false) => b" +",
            (Some(false), false) => b" ",
        });
    };
    for (count, unit) in [
        (months / 12, " year"),
        (months % 12, " mon"),
        (days, " day"),
    ] {
        if count != 0 {
            begin_part(count < 0, out);
            write::integer(count.unsigned_abs(), out);
            out.extend_from_slice(unit.as_bytes());
            if count != 1 {
                out.push(b's');
            }
        }
    }
    if micros != 0 || (days, months) == (0, 0) {
        begin_part(micros < 0, out);
        time(micros.unsigned_abs(), out);
    }
}

/// A day of the proleptic Gregorian calendar. Year 0 is 1 BC.
struct Date {
    year: i64,
    month: u32,
    day: u32,
}

impl Date {
    /// Returns the date that is `days` after 2000-01-01.
    #[inline]
    fn from_days(days: i64) -> Self {
        const FOUR_CENTURIES: i64 = 146_097;
        const FOUR_YEARS: u32 = 1461;
        // Counted from 2000-03-01, a leap day is the last of its year, of its four years and of its
        // four centuries, and the months' lengths repeat every five months, or 153 days.
        let quarter_days = 4 * (days - 60) + 3;
        let century = quarter_days.div_euclid(FOUR_CENTURIES);
        let in_century = quarter_days.rem_euclid(FOUR_CENTURIES) as u32 | 3;
        let fifths = in_century % FOUR_YEARS / 4 * 5 + 2;
        let since_january = fifths / 153 + 2;
        Self {
            year: 2000 + 100 * century + i64::from(in_century / FOUR_YEARS + since_january / 12),
            month: since_january % 12 + 1,
            day: fifths % 153 / 5 + 1,
        }
    }

    #[inline]
    fn print(&self, out: &mut Vec<u8>) {
        let year = self.year.max(1 - self.year) as u32;
        if year > 9999 {
            write::integer(year / 10_000, out);
        }
        let pairs = [(0, year / 100), (2, year), (5, self.month), (8, self.day)];
        write::pairs(b"yyyy-mm-dd", pairs, out);
    }

    #[inline]
    fn print_era(&self, out: &mut Vec<u8>) {
        if self.year < 1 {
            out.extend_from_slice(b" BC");
        }
    }
}
