//! Dates, times and intervals.

use bytes::BufMut;

use super::output::{Output, Result, SendError};
use super::text::{Text, parse};
use crate::datum::time::{
    DATEVAL_NOBEGIN, DATEVAL_NOEND, DT_NOBEGIN, DT_NOEND, INTERVAL_NOBEGIN, INTERVAL_NOEND,
    USECS_PER_DAY, USECS_PER_SEC,
};

pub fn date(mut text: Text, out: &mut Output) -> Result {
    out.put_i32(match text.0 {
        b"-infinity" => DATEVAL_NOBEGIN,
        b"infinity" => DATEVAL_NOEND,
        _ => narrowed(days(&mut text)?)?,
    });
    Ok(())
}

pub fn time(mut text: Text, out: &mut Output) -> Result {
    out.put_i64(narrowed(microseconds(&mut text)?)?);
    Ok(())
}

/// Sends a `TimeTzADT`, whose `zone` is in seconds west of UTC.
pub fn timetz(mut text: Text, out: &mut Output) -> Result {
    out.put_i64(narrowed(microseconds(&mut text)?)?);
    let sign = if text.skip(b"+") {
        -1
    } else {
        text.expect(b"-").map(|()| 1)?
    };
    let mut seconds = 0;
    for (part, unit) in text.numbers().zip([3600, 60, 1]) {
        seconds += i32::from(parse::<u8>(part)?) * unit;
    }
    out.put_i32(sign * seconds);
    Ok(())
}

/// Sends a `timestamp`, or a `timestamptz`, which is printed in UTC.
pub fn timestamp(mut text: Text, out: &mut Output) -> Result {
    out.put_i64(match text.0 {
        b"-infinity" => DT_NOBEGIN,
        b"infinity" => DT_NOEND,
        _ => {
            let days = days(&mut text)?;
            text.expect(b" ")?;
            narrowed(days * i128::from(USECS_PER_DAY) + microseconds(&mut text)?)?
        }
    });
    Ok(())
}

pub fn interval(text: Text, out: &mut Output) -> Result {
    let (time, day, month) = match text.0 {
        b"-infinity" => INTERVAL_NOBEGIN,
        b"infinity" => INTERVAL_NOEND,
        _ => finite_interval(text)?,
    };
    out.put_i64(time);
    out.put_i32(day);
    out.put_i32(month);
    Ok(())
}

fn finite_interval(text: Text) -> Result<(i64, i32, i32)> {
    let (mut time, mut day, mut month) = (0, 0, 0);
    let mut words = text.0.split(|&byte| byte == b' ');
    while let Some(number) = words.next() {
        let count = || parse::<i32>(number).map(i128::from);
        match words.next() {
            Some(b"year" | b"years") => month += count()? * 12,
            Some(b"mon" | b"mons") => month += count()?,
            Some(_) => day = count()?,
            None => {
                let mut text = Text(number);
                let sign = if text.skip(b"-") { -1 } else { 1 };
                time = sign * microseconds(&mut text)?;
            }
        }
    }
    Ok((narrowed(time)?, narrowed(day)?, narrowed(month)?))
}

/// Reads a date, whose era is at the end of the text, and returns its days after 2000-01-01.
fn days(text: &mut Text) -> Result<i128> {
    let year = i128::from(text.integer_before::<u32>(b"-")?);
    let (month, day) = (text.integer_before::<u8>(b"-")?, text.integer::<u8>()?);
    let year = if text.0.ends_with(b" BC") {
        1 - year
    } else {
        year
    };
    // Counted from 2000-03-01, which is day 60, a leap day is the last of its year.
    let since_march = (year - 2000) * 12 + i128::from(month) - 3;
    let (years, months) = (since_march.div_euclid(12), since_march.rem_euclid(12));
    let leap_days = years.div_euclid(4) - years.div_euclid(100) + years.div_euclid(400);
    Ok(60 + years * 365 + leap_days + (153 * months + 2) / 5 + i128::from(day) - 1)
}

/// Reads `hh:mm:ss`, and a fraction if there is one.
fn microseconds(text: &mut Text) -> Result<i128> {
    let hours = i128::from(text.integer_before::<u64>(b":")?);
    let (minutes, seconds) = (text.integer_before::<u8>(b":")?, text.integer::<u8>()?);
    text.skip(b".");
    let digits = text.digits().iter().chain(b"000000").take(6);
    let fraction = digits.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
    let seconds = (hours * 60 + i128::from(minutes)) * 60 + i128::from(seconds);
    Ok(seconds * i128::from(USECS_PER_SEC) + fraction)
}

fn narrowed<T: TryFrom<i128>>(number: i128) -> Result<T> {
    number.try_into().map_err(|_| SendError::Malformed)
}
