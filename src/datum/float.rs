//! `real` and `double precision`: the fewest digits that read back as the same value.

use super::write;

pub fn float4(value: f32, out: &mut Vec<u8>) {
    let size = value.abs();
    if (1e-4..1e6).contains(&size) {
        return plain(value, out);
    }
    if sign_or_special(value.into(), out) {
        let exact = Decimal::of_integer(size.to_bits().into(), 23, 127);
        exact.unwrap_or_else(|| Decimal::shortest(size)).print(out);
    }
}

pub fn float8(value: f64, out: &mut Vec<u8>) {
    let size = value.abs();
    if (1e-4..1e15).contains(&size) {
        return plain(value, out);
    }
    if sign_or_special(value, out) {
        let exact = Decimal::of_integer(size.to_bits(), 52, 1023);
        exact.unwrap_or_else(|| Decimal::shortest(size)).print(out);
    }
}

/// Prints a value for which PostgreSQL uses no exponent. ryu uses none there either.
#[inline]
fn plain(value: impl ryu::Float, out: &mut Vec<u8>) {
    let mut buffer = ryu::Buffer::new();
    let text = buffer.format_finite(value).as_bytes();
    out.extend_from_slice(text.strip_suffix(b".0").unwrap_or(text));
}

/// Prints the sign, and the rest too for zero, infinity and NaN. Returns whether digits follow.
fn sign_or_special(value: f64, out: &mut Vec<u8>) -> bool {
    if value.is_sign_negative() && !value.is_nan() {
        out.push(b'-');
    }
    out.extend_from_slice(match value {
        0.0 => b"0",
        _ if value.is_nan() => b"NaN",
        _ if value.is_infinite() => b"Infinity",
        _ => return true,
    });
    false
}

/// `digits` × 10^`exponent`, above zero.
struct Decimal {
    digits: u64,
    exponent: i32,
}

impl Decimal {
    fn shortest(value: impl ryu::Float) -> Self {
        let mut buffer = ryu::Buffer::new();
        let text = buffer.format_finite(value);
        let (number, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = whole.bytes().chain(fraction.bytes());
        Self {
            digits: digits.fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')),
            exponent: exponent.parse().unwrap_or(0) - fraction.len() as i32,
        }
    }

    /// ryu may choose a decimal that lies exactly halfway to the next float, trusting the reader
    /// to round to even. PostgreSQL never does: it prints 1e23 as 9.999999999999999e+22. A halfway
    /// point can be the shortest choice only where floats are 2 to 2^90 apart, so those are worked
    /// out here, exactly.
    fn of_integer(bits: u64, fraction_bits: u32, bias: u32) -> Option<Self> {
        let spacing = ((bits >> fraction_bits) as u32).checked_sub(bias + fraction_bits);
        let spacing = spacing.filter(|spacing| (1..=90).contains(spacing))?;
        let fraction = bits & ((1 << fraction_bits) - 1);

        // This power of ten is at most half the spacing, so one of its multiples is near enough.
        // It is the `unit`, and all is scaled by 4 / 2^exponent to be whole and to fit.
        let mut exponent = (spacing - 1) * 3 / 10;
        let mut unit = 4 * 5u128.pow(exponent);
        let quarter = 1u128 << (spacing - exponent);
        let value = u128::from(fraction | 1 << fraction_bits) * 4 * quarter;
        let below = if fraction == 0 { quarter } else { 2 * quarter };
        let mut least = ((value - below) / unit + 1) as u64;
        let mut most = ((value + 2 * quarter - 1) / unit) as u64;
        while least.div_ceil(10) <= most / 10 {
            (least, most) = (least.div_ceil(10), most / 10);
            unit *= 10;
            exponent += 1;
        }
        Some(Self {
            digits: (((value + unit / 2) / unit) as u64).clamp(least, most),
            exponent: exponent as i32,
        })
    }

    fn print(&self, out: &mut Vec<u8>) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(self.digits);
        let exponent = self.exponent + digits.len() as i32 - 1;
        let (first, rest) = digits.split_at(1);
        let rest = rest.trim_end_matches('0');
        out.extend_from_slice(first.as_bytes());
        if !rest.is_empty() {
            out.push(b'.');
            out.extend_from_slice(rest.as_bytes());
        }
        out.extend_from_slice(if exponent < 0 { b"e-" } else { b"e+" });
        write::padded(exponent.unsigned_abs().into(), 2, out);
    }
}
