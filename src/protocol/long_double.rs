//! Long double arithmetic for INCRBYFLOAT, HINCRBYFLOAT and AROP.
//!
//! Redis computes in C's `long double` and stores the result as text with 17 fraction digits, so the precision is
//! visible in the data: `0.1 + 0.2` is `0.3`. To store the same bytes on every platform, this module emulates the x87
//! 80-bit format. `rustc_apfloat` does the arithmetic and parses uncommon input. Common input is parsed, and all values
//! are formatted, with exact integer arithmetic, which is several times faster than arbitrary precision.

mod general_format;
mod unpacked;

use std::io::Write;

use rustc_apfloat::Float;
use rustc_apfloat::ieee::X87DoubleExtended as Extended;
pub use unpacked::UnpackedLongDouble;

use super::number::{FloatDigits, FloatLiteral, split_sign};

/// The maximum input length that Redis parses as a long double. It also bounds the parsing time.
const MAX_TEXT_LEN: usize = 5119;

/// The number of fraction digits formatted, before trailing zeros are removed.
const DECIMAL_PRECISION: u32 = 17;

/// An 80-bit float that is never NaN.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct LongDouble(Extended);

impl LongDouble {
    /// Zero, the initial value of a missing key or field.
    pub const ZERO: Self = Self(Extended::ZERO);

    /// Parses the same syntax as [`parse_f64`](super::number::parse_f64), with the range and precision of this type.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.len() > MAX_TEXT_LEN {
            return None;
        }
        let (is_negative, unsigned_text) = split_sign(text);
        let magnitude = match FloatLiteral::parse(unsigned_text)? {
            FloatLiteral::Infinity => Extended::INFINITY,
            FloatLiteral::Hexadecimal(digits) => digits.round_hexadecimal()?,
            FloatLiteral::Decimal(digits) => round_fast_path(&digits).or_else(|| round_slow_path(&digits))?,
        };
        Some(Self(if is_negative { -magnitude } else { magnitude }))
    }

    /// Returns the minimum and maximum finite values.
    pub fn get_finite_bounds() -> (Self, Self) {
        (Self(-Extended::largest()), Self(Extended::largest()))
    }

    /// Returns the sum, which is infinite on overflow, or `None` if it is NaN.
    pub fn add_allowing_infinity(self, other: Self) -> Option<Self> {
        Some(Self((self.0 + other.0).value)).filter(|sum| !sum.0.is_nan())
    }

    /// Returns the sum, or `None` if it is infinite or NaN.
    pub fn checked_add(self, other: Self) -> Option<Self> {
        self.add_allowing_infinity(other).filter(|sum| sum.is_finite())
    }

    /// Returns the difference, or `None` if it is infinite or NaN.
    pub fn checked_sub(self, other: Self) -> Option<Self> {
        self.checked_add(Self(-other.0))
    }

    /// Returns true if the value is not infinite.
    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// Returns the magnitude of a finite value as `significand * 2^exponent`.
    fn split_magnitude(self) -> (u64, i32) {
        let bits = self.0.to_bits();
        (bits as u64, (bits >> 64 & 0x7fff).max(1) as i32 - 16383 - 63)
    }

    /// Formats the value as Redis stores it: no exponent, rounded to 17 fraction digits, no trailing zeros and no `-0`.
    pub fn to_bytes(self) -> Vec<u8> {
        let mut text = Vec::with_capacity(40);
        if self.0.is_negative() {
            text.push(b'-');
        }
        let (significand, exponent) = self.split_magnitude();
        if !self.is_finite() {
            text.extend_from_slice(b"inf");
        } else if exponent >= 0 {
            push_product(&mut text, significand, 2, exponent.unsigned_abs());
        } else {
            push_fixed_point(&mut text, significand, exponent.unsigned_abs());
        }
        if text == b"-0" {
            text.remove(0);
        }
        text
    }
}

impl From<i64> for LongDouble {
    fn from(integer: i64) -> Self {
        Self(Extended::from_i128(integer.into()).value)
    }
}

/// Rounds up to 38 digits, at most 27 of them fraction digits, with one integer division. Returns `None` for other
/// input.
fn round_fast_path(digits: &FloatDigits) -> Option<Extended> {
    let fraction_digit_count = u32::try_from(digits.fraction.len() as i64 - digits.exponent).ok()?;
    if fraction_digit_count > 27 || digits.integer_part.len() + digits.fraction.len() > 38 {
        return None;
    }
    let integer = digits.iter().fold(0, |integer, digit| integer * 10 + u128::from(digit - b'0'));
    if fraction_digit_count == 0 || integer == 0 {
        return Some(Extended::from_u128(integer).value);
    }
    let (bits, exponent) = divide_by_power_of_ten(integer, fraction_digit_count);
    Some(Extended::from_u128(bits).value.scalbn(exponent))
}

/// Returns `integer / 10^power` as `bits * 2^exponent`, with enough bits for correct rounding. `integer` must not be
/// zero, and `power` must be from 1 to 27.
#[inline]
fn divide_by_power_of_ten(integer: u128, power: u32) -> (u128, i32) {
    // Dividing by ten is dividing by five and decrementing the exponent. The divisor is below 2^63, so the quotient has
    // the 64 significand bits and the rounding bit; a sticky bit records a non-zero remainder.
    let shift = integer.leading_zeros();
    let (dividend, divisor) = (integer << shift, u128::from(5u64.pow(power)));
    let quotient = dividend / divisor;
    (quotient << 1 | u128::from(quotient * divisor != dividend), -((shift + 1 + power) as i32))
}

fn round_slow_path(digits: &FloatDigits) -> Option<Extended> {
    let text: String = digits.iter().map(char::from).collect();
    // Beyond the clamp, every input of at most `MAX_TEXT_LEN` bytes is already out of range.
    let exponent = (digits.exponent - digits.fraction.len() as i64).clamp(-20_000, 20_000);
    digits.round(&format!("{text}e{exponent}"))
}

/// Appends `significand / 2^shift` to `text`, rounding ties to even.
fn push_fixed_point(text: &mut Vec<u8>, significand: u64, shift: u32) {
    const ONE: u128 = 10u128.pow(DECIMAL_PRECISION);
    // `scaled_significand` is below 2^121, so any larger shift also yields zero.
    let (scaled_significand, shift) = (u128::from(significand) * ONE, shift.min(127));
    let rounded_value = (scaled_significand + (1 << (shift - 1)) - 1 + (scaled_significand >> shift & 1)) >> shift;
    let (integer_part, fraction) = ((rounded_value / ONE) as u64, (rounded_value % ONE) as u64);
    let mut buffer = itoa::Buffer::new();
    text.extend_from_slice(buffer.format(integer_part).as_bytes());
    if fraction != 0 {
        text.push(b'.');
        // Adding `ONE` preserves the leading zeros of the fraction; the slice removes the extra digit.
        text.extend_from_slice(&buffer.format(ONE as u64 + fraction).trim_end_matches('0').as_bytes()[1..]);
    }
}

/// Appends every digit of `significand * factor^power` to `text`. A `significand` below 10^18 adds leading zeros.
fn push_product(text: &mut Vec<u8>, significand: u64, factor: u64, mut power: u32) {
    const BASE: u64 = 1_000_000_000;
    let mut digit_groups = vec![significand % BASE, significand / BASE % BASE, significand / BASE / BASE];
    while power > 0 {
        let step = power.min(BASE.ilog(factor));
        let (multiplier, mut carry) = (factor.pow(step), 0);
        for group in &mut digit_groups {
            let product = *group * multiplier + carry;
            (*group, carry) = (product % BASE, product / BASE);
        }
        digit_groups.extend((carry != 0).then_some(carry));
        power -= step;
    }
    for (index, group) in digit_groups.iter().rev().enumerate() {
        let width = if index == 0 { 0 } else { 9 };
        write!(text, "{group:0width$}").expect("writing to a Vec cannot fail");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse_number(text: &str) -> LongDouble {
        LongDouble::parse(text.as_bytes()).unwrap()
    }

    fn add_and_format(left: &str, right: &str) -> Option<String> {
        parse_number(left).checked_add(parse_number(right)).map(|sum| String::from_utf8(sum.to_bytes()).unwrap())
    }

    #[test]
    fn sums_have_80_bit_precision() {
        for (left, right, expected) in [
            ("0.1", "0.2", "0.3"),
            ("5.0e3", "2.0e2", "5200"),
            ("0", "1234.1234567", "1234.12345669999999997"),
            ("0", "-12345.1234567", "-12345.1234567000000002"),
            ("0", "123456789012345678901234", "123456789012345678897152"),
            ("9223372036854775807", "1", "9223372036854775808"),
            ("0", "1.5e-17", "0.00000000000000002"),
            ("0", "-1e-18", "0"),
            ("0x1.8", "1e-4940", "1.5"),
            ("0", "0x1p-18", "0.00000381469726562"),
            ("0", "0x3p-18", "0.00001144409179688"),
        ] {
            assert_eq!(add_and_format(left, right).as_deref(), Some(expected));
        }
    }

    #[test]
    fn largest_numbers_are_formatted_without_exponent() {
        let text = add_and_format("0", "1e4932").unwrap();
        assert!(text.starts_with("100000000000000000000601894938796389132383777425453311477378"));
        assert_eq!((text.len(), parse_number(&text)), (4933, parse_number("1e4932")));
    }

    #[test]
    fn checked_add_rejects_non_finite_sums() {
        assert_eq!(
            [add_and_format("inf", "1"), add_and_format("inf", "-inf"), add_and_format("1e4932", "1e4932")],
            [None, None, None]
        );
    }

    #[test]
    fn parse_rejects_malformed_overlong_and_out_of_range_input() {
        for text in ["", " 1", "nan", "1e", "1e4933", "1e-4960", "1e99999999999999999999", &"0".repeat(5120)] {
            assert_eq!(LongDouble::parse(text.as_bytes()), None, "{text:?}");
        }
        assert_eq!(parse_number(&"0".repeat(5119)), LongDouble::ZERO);
    }

    #[test]
    fn numbers_compare_by_value() {
        assert!(parse_number("-inf") < parse_number("-0") && parse_number("-0") == LongDouble::ZERO);
        assert!(LongDouble::from(i64::MAX - 1) < LongDouble::from(i64::MAX));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn fast_path_rounding_matches_apfloat(text in "[0-9]{1,11}\\.[0-9]{0,27}") {
            prop_assert_eq!(parse_number(&text).0.to_bits(), text.parse::<Extended>().unwrap().to_bits());
        }

        #[test]
        fn formatting_a_double_matches_std_rounding(significand in 1u64..1 << 53, exponent in -130..200) {
            let expected = format!("{:.17}", significand as f64 * 2f64.powi(exponent));
            let printed = parse_number(&format!("0x{significand:x}p{exponent}")).to_bytes();
            prop_assert_eq!(printed, expected.trim_end_matches('0').trim_end_matches('.').as_bytes());
        }
    }
}
