//! Times as an operator types them.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};

use crate::wal::Timestamp;

const MICROSECONDS: i64 = 1_000_000;
/// From 1970 to PostgreSQL's epoch, in seconds.
const EPOCH: i64 = 946_684_800;

/// A date with or without a time, in UTC unless it has an offset; or a span before now.
pub fn parse(text: &str) -> Result<Timestamp> {
    let text = text.trim();
    let parsed = match text.strip_suffix("ago") {
        // "M" would be a month.
        Some(span) => humantime::parse_duration(span.to_lowercase().trim())
            .ok()
            .and_then(|span| Timestamp::now().0.checked_sub(micros(span)?)),
        None => absolute(text),
    };
    parsed.map(Timestamp).context(
        "write \"2025-03-03 14:05:09-06\", \"2025-03-03 20:05\" (UTC), \"2025-03-03\" or \"2h ago\"",
    )
}

fn absolute(text: &str) -> Option<i64> {
    let (date, rest) = text.split_at_checked("2025-03-03".len())?;
    let rest = rest.trim_start_matches([' ', 'T']);
    let rest = (rest.strip_suffix('Z').or(rest.strip_suffix("UTC"))).unwrap_or(rest);
    let (clock, zone) = rest.split_at(rest.find(['+', '-']).unwrap_or(rest.len()));
    let clock = match clock.trim() {
        "" => "00:00:00".to_owned(),
        short if short.len() == "14:05".len() => format!("{short}:00"),
        full => full.to_owned(),
    };
    let time = humantime::parse_rfc3339_weak(&format!("{date} {clock}")).ok()?;
    let local = micros(time.duration_since(UNIX_EPOCH).ok()?)?;
    Some(local - (EPOCH + offset(zone)?) * MICROSECONDS)
}

/// In seconds east of Greenwich.
fn offset(zone: &str) -> Option<i64> {
    let Some((sign, digits)) = zone.split_at_checked(1) else {
        return Some(0);
    };
    let digits = digits.replacen(':', "", 1);
    let number = i64::from(digits.parse::<u16>().ok()?);
    let (hours, minutes) = match digits.len() {
        1 | 2 => (number, 0),
        4 => (number / 100, number % 100),
        _ => return None,
    };
    let seconds = (hours < 16 && minutes < 60).then_some(hours * 3600 + minutes * 60)?;
    Some(if sign == "-" { -seconds } else { seconds })
}

fn micros(span: Duration) -> Option<i64> {
    span.as_micros().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_in_utc_unless_it_has_an_offset() {
        let day = Timestamp(86_400 * MICROSECONDS);
        for text in [
            "2000-01-02",
            "2000-01-02 00:00",
            "2000-01-02T00:00:00Z",
            "2000-01-02 00:00:00.000000+00",
            "2000-01-01 18:00-06",
            "2000-01-02 05:30:00 +05:30",
        ] {
            assert_eq!(parse(text).unwrap(), day, "{text}");
        }
        assert!(parse("2h ago").unwrap() < parse("119 min ago").unwrap());
        for text in [
            "",
            "today",
            "14:05",
            "2000-13-01",
            "2000-01-02 14:05 CST",
            "2000-01-02 14:05+99",
            "ago",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
