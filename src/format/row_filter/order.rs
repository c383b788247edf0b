//! How the texts of two values compare, where the values are of one family of types.

use std::cmp::Ordering;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SortOrder {
    /// Text under a bytewise collation, and the types whose text sorts as they do.
    Bytes,
    /// `character(n)`, whose padding does not count.
    Padded,
    /// Integers and `numeric`.
    Decimal,
    Float,
    /// Dates and timestamps.
    Moment,
}

impl SortOrder {
    /// Returns `None` if a text is not of the family.
    pub fn compare(self, left: &[u8], right: &[u8]) -> Option<Ordering> {
        Some(match self {
            Self::Bytes => left.cmp(right),
            Self::Padded => unpad(left).cmp(unpad(right)),
            Self::Decimal => {
                let ((left_class, left), (right_class, right)) = (decimal(left), decimal(right));
                let by_size = match left_class {
                    ..0 => right.cmp(&left),
                    _ => left.cmp(&right),
                };
                left_class.cmp(&right_class).then(by_size)
            }
            Self::Float => {
                let (left, right): (f64, f64) = (parse(left)?, parse(right)?);
                // In PostgreSQL, NaN equals itself and is above all else.
                left.partial_cmp(&right)
                    .unwrap_or(left.is_nan().cmp(&right.is_nan()))
            }
            Self::Moment => moment(left)?.cmp(&moment(right)?),
        })
    }
}

pub fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub fn unpad(text: &[u8]) -> &[u8] {
    trim_end(text, b' ')
}

fn trim_end(text: &[u8], filler: u8) -> &[u8] {
    let last = text.iter().rposition(|&byte| byte != filler);
    &text[..last.map_or(0, |last| last + 1)]
}

/// What sorts as a number's size does: the count of its whole digits, those, and the fraction.
type Magnitude<'a> = (usize, &'a [u8], &'a [u8]);

/// Returns a class, which is below zero for negative numbers, and the size within it. PostgreSQL
/// prints neither leading zeros nor a negative zero.
fn decimal(text: &[u8]) -> (i8, Magnitude<'_>) {
    let (class, digits): (_, &[u8]) = match text {
        b"-Infinity" => (-2, b""),
        b"Infinity" => (1, b""),
        b"NaN" => (2, b""),
        [b'-', digits @ ..] => (-1, digits),
        digits => (0, digits),
    };
    let mut parts = digits.split(|&byte| byte == b'.');
    let whole = parts.next().unwrap_or_default();
    let fraction = parts.next().unwrap_or_default();
    (class, (whole.len(), whole, trim_end(fraction, b'0')))
}

/// Returns the year, the day and the time of `2024-01-31[ 08:30:00[.5][+00]][ BC]`.
fn moment(text: &[u8]) -> Option<(i32, &str, &str)> {
    let text = match str::from_utf8(text).ok()? {
        "-infinity" => return Some((i32::MIN, "", "")),
        "infinity" => return Some((i32::MAX, "", "")),
        text => text,
    };
    let (text, era) = (text.strip_suffix(" BC")).map_or((text, 1), |text| (text, -1));
    let (year, rest) = text.split_once('-')?;
    let (day, time) = rest.split_once(' ').unwrap_or((rest, "00:00:00"));
    let time = time.strip_suffix("+00").unwrap_or(time);
    Some((era * year.parse::<i32>().ok()?, day, time))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `sorted` has `<` between groups of texts, and `=` between those of a group.
    fn assert_sorted(order: SortOrder, sorted: &str) {
        let groups = sorted.split('<').enumerate();
        let texts: Vec<_> = groups
            .flat_map(|(rank, group)| group.split('=').map(move |text| (rank, text)))
            .collect();
        for (rank, text) in &texts {
            for (other_rank, other) in &texts {
                let found = order.compare(text.as_bytes(), other.as_bytes());
                assert_eq!(found, Some(rank.cmp(other_rank)), "{text} and {other}");
            }
        }
    }

    #[test]
    fn numbers_sort_by_value() {
        assert_sorted(
            SortOrder::Decimal,
            "-Infinity<-10<-9.5<-9=-9.00<-0.1<0=0.0<0.09<0.1<9<10=10.0<100<Infinity<NaN",
        );
        assert_sorted(
            SortOrder::Float,
            "-Infinity=-inf<-1e+30<-0=0<1e-05<2<Infinity<NaN",
        );
    }

    #[test]
    fn moments_sort_across_eras_and_types() {
        assert_sorted(
            SortOrder::Moment,
            "-infinity<0044-03-15 BC<0044-03-15 12:00:00+00 BC<0001-01-01 BC<2024-01-31=2024-01-31 00:00:00\
             <2024-01-31 00:00:00.05+00<2024-01-31 00:00:00.5<10000-01-01<infinity",
        );
    }

    #[test]
    fn padding_does_not_count() {
        assert_sorted(SortOrder::Padded, "= <a=a  <a\t<a b");
    }
}
