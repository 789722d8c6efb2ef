//! Parsing and formatting of the numbers in commands and replies.
//!
//! Clients compare the text, and a stored string is an integer only if it round-trips, so both directions follow Redis:
//! integers have one canonical form, floats are parsed like C's `strtod`, and scores use Redis's choice between fixed
//! and exponent notation.

use rustc_apfloat::ieee::Double;
use rustc_apfloat::{Float, Round};

/// Parses an integer in canonical form: no `+`, no spaces, no leading zeros and no `-0`.
#[inline]
pub fn parse_i64(text: &[u8]) -> Option<i64> {
    match text {
        [b'-', digits @ ..] => 0i64.checked_sub_unsigned(parse_u64(digits).filter(|&magnitude| magnitude != 0)?),
        _ => i64::try_from(parse_u64(text)?).ok(),
    }
}

/// Parses an unsigned integer in canonical form: only digits, with no leading zeros.
#[inline]
pub fn parse_u64(text: &[u8]) -> Option<u64> {
    match text {
        [b'0'] => Some(0),
        [b'1'..=b'9', ..] if text.len() < 20 => accumulate_digits(0, text),
        [b'1', ..] if text.len() == 20 => {
            accumulate_digits(0, &text[..19])?.checked_mul(10)?.checked_add(accumulate_digits(0, &text[19..])?)
        }
        _ => None,
    }
}

/// Parses an unsigned integer as Redis does for an array index. As in C, it may have leading whitespace, a sign and
/// leading zeros, and a negative number wraps around. A negative number in canonical form is rejected.
#[inline]
pub fn parse_lenient_u64(text: &[u8]) -> Option<u64> {
    #[cold]
    fn parse_uncommon_form(text: &[u8]) -> Option<u64> {
        let whitespace_len = text.iter().take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r')).count();
        let (is_negative, digits) = split_sign(&text[whitespace_len..]);
        let magnitude: u64 = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?.parse().ok()?;
        if is_negative { parse_i64(text).is_none().then(|| magnitude.wrapping_neg()) } else { Some(magnitude) }
    }
    let number = if (1..20).contains(&text.len()) { accumulate_digits(0, text) } else { None };
    number.or_else(|| parse_uncommon_form(text))
}

/// Appends the decimal `digits` to `value`. Callers keep the total below 20 digits, so it cannot overflow.
#[inline]
fn accumulate_digits(mut value: u64, digits: &[u8]) -> Option<u64> {
    for byte in digits {
        let digit = byte.wrapping_sub(b'0');
        if digit > 9 {
            return None;
        }
        value = value * 10 + u64::from(digit);
    }
    Some(value)
}

/// Parses a score: a decimal or hexadecimal float, `inf` or `infinity`, with an optional sign.
///
/// Rejects NaN, spaces, and values that overflow to infinity or underflow to zero.
#[inline]
pub fn parse_f64(text: &[u8]) -> Option<f64> {
    let (is_negative, unsigned_text) = split_sign(text);
    let magnitude = parse_short_decimal(unsigned_text).or_else(|| parse_magnitude_slow_path(unsigned_text))?;
    Some(if is_negative { -magnitude } else { magnitude })
}

/// Fast path: up to 15 digits and their power of ten are both exact as doubles, so one division rounds correctly.
#[inline]
fn parse_short_decimal(text: &[u8]) -> Option<f64> {
    if text.is_empty() || text.len() > 15 {
        return None;
    }
    let Some(point_index) = text.iter().position(|&byte| byte == b'.') else {
        return Some(accumulate_digits(0, text)? as f64);
    };
    let fraction = &text[point_index + 1..];
    let digits = accumulate_digits(accumulate_digits(0, &text[..point_index])?, fraction)?;
    (text.len() > 1).then(|| digits as f64 / 10u64.pow(fraction.len() as u32) as f64)
}

fn parse_magnitude_slow_path(text: &[u8]) -> Option<f64> {
    match FloatLiteral::parse(text)? {
        FloatLiteral::Infinity => Some(f64::INFINITY),
        FloatLiteral::Hexadecimal(digits) => {
            Some(f64::from_bits(digits.round_hexadecimal::<Double>()?.to_bits() as u64))
        }
        FloatLiteral::Decimal(digits) => {
            let value: f64 = str::from_utf8(text).ok()?.parse().ok()?;
            (value.is_finite() && (value != 0.0 || digits.is_zero())).then_some(value)
        }
    }
}

/// Returns whether `text` starts with `-`, and `text` without its optional sign.
#[inline]
pub(super) fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, text),
    }
}

/// An unsigned float literal, validated against C's grammar but not yet rounded.
pub(super) enum FloatLiteral<'a> {
    Infinity,
    Decimal(FloatDigits<'a>),
    Hexadecimal(FloatDigits<'a>),
}

impl<'a> FloatLiteral<'a> {
    pub(super) fn parse(text: &'a [u8]) -> Option<Self> {
        match text {
            [b'0', b'x' | b'X', rest @ ..] => {
                FloatDigits::parse(rest, u8::is_ascii_hexdigit, b'p').map(Self::Hexadecimal)
            }
            _ if text.eq_ignore_ascii_case(b"inf") || text.eq_ignore_ascii_case(b"infinity") => Some(Self::Infinity),
            _ => FloatDigits::parse(text, u8::is_ascii_digit, b'e').map(Self::Decimal),
        }
    }
}

/// The integer digits, fraction digits and exponent of a float literal.
pub(super) struct FloatDigits<'a> {
    pub(super) integer_part: &'a [u8],
    pub(super) fraction: &'a [u8],
    pub(super) exponent: i64,
}

impl<'a> FloatDigits<'a> {
    /// Too large for any digit count to bring the value back into range, but small enough to add a length without
    /// overflow.
    const EXPONENT_LIMIT: i64 = 1 << 50;

    fn parse(text: &'a [u8], is_digit: impl Fn(&u8) -> bool, exponent_marker: u8) -> Option<Self> {
        let split_digits = |text: &'a [u8]| text.split_at(text.iter().take_while(|byte| is_digit(byte)).count());
        let (integer_part, rest) = split_digits(text);
        let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), split_digits);
        let exponent = match rest {
            [] => 0,
            [marker, rest @ ..] if marker.to_ascii_lowercase() == exponent_marker => Self::parse_exponent(rest)?,
            _ => return None,
        };
        (integer_part.len() + fraction.len() > 0).then_some(Self { integer_part, fraction, exponent })
    }

    fn parse_exponent(text: &[u8]) -> Option<i64> {
        let (is_negative, digits) = split_sign(text);
        if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
            return None;
        }
        let magnitude = digits
            .iter()
            .fold(0, |magnitude, digit| Self::EXPONENT_LIMIT.min(magnitude * 10 + i64::from(digit - b'0')));
        Some(if is_negative { -magnitude } else { magnitude })
    }

    /// Iterates over the integer digits, then the fraction digits.
    pub(super) fn iter(&self) -> impl Iterator<Item = u8> {
        self.integer_part.iter().chain(self.fraction).copied()
    }

    pub(super) fn is_zero(&self) -> bool {
        self.iter().all(|digit| digit == b'0')
    }

    /// Rounds hexadecimal digits to `F`. Only the first 120 bits and a sticky bit for the rest affect the result.
    pub(super) fn round_hexadecimal<F: Float>(&self) -> Option<F> {
        let mut bits = 0u128;
        let mut exponent = self.exponent - 4 * self.fraction.len() as i64;
        for digit in self.iter() {
            let digit = u128::from(char::from(digit).to_digit(16)?);
            if bits >> 116 == 0 {
                bits = bits << 4 | digit;
            } else {
                bits |= u128::from(digit != 0);
                exponent += 4;
            }
        }
        self.round(&format!("0x{bits:x}p{}", exponent.clamp(-20_000, 20_000)))
    }

    /// Rounds `text`, a literal for these digits, to `F`. Returns `None` on overflow or underflow.
    pub(super) fn round<F: Float>(&self, text: &str) -> Option<F> {
        let value = F::from_str_r(text, Round::NearestTiesToEven).ok()?.value;
        (value.is_finite() && (!value.is_zero() || self.is_zero())).then_some(value)
    }
}

/// Returns the integer that converts to `value`, if there is one. Negative zero has none.
#[inline]
pub(super) fn to_exact_integer(value: f64) -> Option<i64> {
    Some(value as i64).filter(|&integer| (integer as f64).to_bits() == value.to_bits())
}

/// A buffer for formatting one double without allocating.
#[derive(Default)]
pub struct DoubleBuffer {
    integer_buffer: itoa::Buffer,
    bytes: [u8; 32],
    len: usize,
}

impl DoubleBuffer {
    /// Integers up to this magnitude are formatted with all their digits.
    const MAX_PLAIN_INTEGER: u64 = 1 << 62;

    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Formats `value` as Redis formats a score.
    #[inline]
    pub fn format(&mut self, value: f64) -> &[u8] {
        match to_exact_integer(value).filter(|integer| integer.unsigned_abs() <= Self::MAX_PLAIN_INTEGER) {
            Some(integer) => self.integer_buffer.format(integer).as_bytes(),
            None => self.format_non_integer(value),
        }
    }

    fn format_non_integer(&mut self, value: f64) -> &[u8] {
        if value.is_nan() {
            return b"nan";
        }
        self.len = 0;
        if value.is_sign_negative() {
            self.push(b"-");
        }
        if value.is_infinite() {
            self.push(b"inf");
        } else if value == 0.0 {
            self.push(b"0");
        } else {
            let (digits, scale) = super::grisu::generate_digits(value.abs());
            self.write_digits(itoa::Buffer::new().format(digits).as_bytes(), scale);
        }
        &self.bytes[..self.len]
    }

    /// Writes `digits * 10^scale` in the notation that Redis uses for it.
    fn write_digits(&mut self, digits: &[u8], scale: i32) {
        const ZEROS: &[u8] = b"0000000";
        let integer_len = digits.len() as i32 + scale;
        let exponent = integer_len - 1;
        if (0..=7).contains(&scale) {
            self.push(digits);
            self.push(&ZEROS[..scale as usize]);
        } else if scale < 0 && (scale > -7 || exponent.abs() < 4) {
            let (integer_part, fraction) = digits.split_at(integer_len.max(0) as usize);
            self.push(if integer_part.is_empty() { b"0" } else { integer_part });
            self.push(b".");
            self.push(&ZEROS[..(-integer_len).max(0) as usize]);
            self.push(fraction);
        } else {
            self.push(&digits[..1]);
            if digits.len() > 1 {
                self.push(b".");
                self.push(&digits[1..]);
            }
            self.push(if exponent < 0 { b"e-" } else { b"e+" });
            self.push(itoa::Buffer::new().format(exponent.unsigned_abs()).as_bytes());
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn format_double(value: f64) -> String {
        String::from_utf8(DoubleBuffer::new().format(value).to_vec()).unwrap()
    }

    #[test]
    fn only_canonical_integers_are_parsed() {
        for text in ["", "-", "-0", "+1", "01", "-01", " 1", "1 ", "1.0", "9223372036854775808", "-9223372036854775809"]
        {
            assert_eq!(parse_i64(text.as_bytes()), None, "{text:?}");
        }
        assert_eq!(parse_i64(b"-9223372036854775808"), Some(i64::MIN));
        assert_eq!(parse_i64(b"9223372036854775807"), Some(i64::MAX));
        assert_eq!(parse_u64(b"18446744073709551615"), Some(u64::MAX));
        assert_eq!(parse_u64(b"18446744073709551616"), None);
    }

    #[test]
    fn parse_f64_matches_strtod() {
        let common_cases = [("+1", 1.0), ("1.", 1.0), ("-.5", -0.5), ("1E5", 1e5), ("0x10", 16.0), ("0X1.8p1", 3.0)];
        let extreme_cases =
            [("-INF", f64::NEG_INFINITY), ("infinity", f64::INFINITY), ("0x1p-1074", 5e-324), ("0e-400", 0.0)];
        for (text, value) in common_cases.into_iter().chain(extreme_cases) {
            assert_eq!(parse_f64(text.as_bytes()), Some(value), "{text:?}");
        }
        for text in "| 1|1 |.|1e|1e+|nan|infinit|+-1|1_0|1\0|0x|0x1p|0x1p1024|0x1p-1076|1e309|1e-400".split('|') {
            assert_eq!(parse_f64(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn low_order_hexadecimal_digit_breaks_rounding_tie() {
        let tie = format!("0x1.00000000000008{}", "0".repeat(40));
        assert_eq!(parse_f64(tie.as_bytes()), Some(1.0));
        assert_eq!(parse_f64(format!("{tie}1").as_bytes()), Some(1.0 + f64::EPSILON));
    }

    #[test]
    fn score_notation_matches_redis() {
        let texts = "0 -0 inf -inf nan 7.7 -0.5 4611686018427387904 5e+18 9223372036854776000 123456789012340000000 \
                     1.2345678901234e+21 0.000001 1e-7 1.5e-6 1.2345e-4 0.0012345678 1234.1234567 1.23451234567e+4 \
                     12345.123456 1e+100 -5e-324 -1.7976931348623157e+308";
        for text in texts.split(' ') {
            assert_eq!(format_double(text.parse().unwrap()), text);
        }
    }

    #[test]
    fn score_digits_match_redis_where_grisu2_is_not_optimal() {
        assert_eq!(format_double(1e23), "99999999999999990000000");
        assert_eq!(format_double(4.655655067222554e-107), "4.6556550672225537e-107");
        assert_eq!(format_double(123889.0 / 131072.0), "0.9451980590820313");
    }

    #[test]
    fn every_power_of_two_round_trips() {
        for bits in (0..52).map(|bit| 1u64 << bit).chain((1..2047).map(|exponent| exponent << 52)) {
            assert_eq!(parse_f64(format_double(f64::from_bits(bits)).as_bytes()).map(f64::to_bits), Some(bits));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn integer_parses_only_if_it_round_trips(text in "[-+]?[0-9]{0,21}") {
            prop_assert_eq!(parse_i64(text.as_bytes()), text.parse().ok().filter(|n: &i64| n.to_string() == text));
            prop_assert_eq!(parse_u64(text.as_bytes()), text.parse().ok().filter(|n: &u64| n.to_string() == text));
        }

        #[test]
        fn decimals_agree_with_the_standard_library(text in "[-+]?[0-9]{0,10}\\.?[0-9]{0,10}(e-?[0-9]{0,2})?") {
            prop_assert_eq!(parse_f64(text.as_bytes()).map(f64::to_bits), text.parse().ok().map(f64::to_bits));
        }

        #[test]
        fn formatted_score_round_trips(bits in any::<u64>().prop_filter("not NaN", |&b| !f64::from_bits(b).is_nan())) {
            prop_assert_eq!(parse_f64(format_double(f64::from_bits(bits)).as_bytes()).map(f64::to_bits), Some(bits));
        }
    }
}
