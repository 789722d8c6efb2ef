//! Long double arithmetic for long sequences of numbers.
//!
//! A number is kept as an integer significand and an exponent, so that an addition is an exact 128-bit sum and one
//! rounding. Where that does not suffice, the operation is that of [`LongDouble`], which is much slower.

use std::cmp::Ordering;

use rustc_apfloat::{Float, Round};

use super::{Extended, LongDouble, divide_by_power_of_ten};

const SIGNIFICAND_BITS: u32 = 64;
/// An addition of numbers with exponents of at most this magnitude neither overflows nor underflows.
const MAX_UNPACKED_EXPONENT: u32 = 16_000;

/// A [`LongDouble`] that is fast to add and to compare.
#[derive(Clone, Copy, Debug)]
pub struct UnpackedLongDouble(Representation);

#[derive(Clone, Copy, Debug)]
enum Representation {
    /// `significand * 2^exponent`. The magnitude of `significand` is at most 2^64.
    Unpacked { significand: i128, exponent: i32 },
    /// Negative zero, an infinity, or a number with an extreme exponent.
    Packed(LongDouble),
}

use Representation::{Packed, Unpacked};

impl UnpackedLongDouble {
    /// Rounds `significand * 2^exponent` to the nearest long double, with ties to even.
    #[inline]
    fn round(significand: i128, exponent: i32) -> Self {
        let shift = SIGNIFICAND_BITS.saturating_sub(significand.unsigned_abs().leading_zeros());
        if shift == 0 {
            return Self(Unpacked { significand, exponent });
        }
        let significand = (significand + (1 << (shift - 1)) - 1 + (significand >> shift & 1)) >> shift;
        Self(Unpacked { significand, exponent: exponent + shift as i32 })
    }

    /// Rounds `digits / 10^fraction_digit_count`. `fraction_digit_count` must be from 1 to 27.
    #[inline]
    pub fn from_decimal(digits: i64, fraction_digit_count: u32) -> Self {
        if digits == 0 {
            return 0.into();
        }
        let (bits, exponent) = divide_by_power_of_ten(digits.unsigned_abs().into(), fraction_digit_count);
        Self::round(if digits < 0 { -bits.cast_signed() } else { bits.cast_signed() }, exponent)
    }

    /// Like [`UnpackedLongDouble::from_decimal`], but faster, and only for a number that a double represents exactly.
    #[inline]
    pub fn from_decimal_if_exact_double(digits: i64, fraction_digit_count: u32) -> Option<Self> {
        let (divisor, exponent) = (5i64.pow(fraction_digit_count), -fraction_digit_count.cast_signed());
        (digits.unsigned_abs() < 1 << f64::MANTISSA_DIGITS && digits % divisor == 0)
            .then(|| Self(Unpacked { significand: (digits / divisor).into(), exponent }))
    }

    /// Converts `number`, which must be normal.
    #[inline]
    pub fn from_double(number: f64) -> Self {
        let magnitude = i128::from(number.to_bits() & ((1 << 52) - 1) | 1 << 52);
        let exponent = (number.to_bits() >> 52 & 0x7ff) as i32 - 1023 - 52;
        Self(Unpacked { significand: if number < 0.0 { -magnitude } else { magnitude }, exponent })
    }

    /// Returns the exact sum as a significand and an exponent, if it fits in 128 bits.
    #[inline]
    fn add_exactly(left: Representation, right: Representation) -> Option<(i128, i32)> {
        let (Unpacked { significand: left, exponent: left_exponent }, Unpacked { significand: right, exponent }) =
            (left, right)
        else {
            return None;
        };
        let (high, low) = if left_exponent >= exponent { (left, right) } else { (right, left) };
        let shift = left_exponent.abs_diff(exponent);
        (shift + 2 < high.unsigned_abs().leading_zeros()).then(|| ((high << shift) + low, left_exponent.min(exponent)))
    }

    /// Returns the sum, which is infinite on overflow, or `None` if it is NaN.
    #[inline]
    pub fn add_allowing_infinity(self, other: Self) -> Option<Self> {
        match Self::add_exactly(self.0, other.0) {
            Some((significand, exponent)) => Some(Self::round(significand, exponent)),
            None => self.pack().add_allowing_infinity(other.pack()).map(Self::from),
        }
    }

    #[inline]
    pub fn compare(self, other: Self) -> Ordering {
        if let Unpacked { significand, exponent } = other.0
            && let Some((difference, _)) = Self::add_exactly(self.0, Unpacked { significand: -significand, exponent })
        {
            return difference.cmp(&0);
        }
        self.pack().partial_cmp(&other.pack()).expect("a long double is never NaN")
    }

    /// Rounds towards zero. Returns `None` if the number is outside the range of `i64`.
    #[inline]
    pub fn truncate(self) -> Option<i64> {
        if self.compare(i64::MIN.into()).is_lt() || self.compare(i64::MAX.into()).is_gt() {
            return None;
        }
        Some(match self.0 {
            Unpacked { significand, exponent: exponent @ -127..0 } => {
                (significand.abs() >> -exponent) as i64 * significand.signum() as i64
            }
            _ => self.pack().0.to_i128_r(128, Round::TowardZero, &mut false).value as i64,
        })
    }

    pub fn pack(self) -> LongDouble {
        match self.0 {
            Unpacked { significand, exponent } => LongDouble(Extended::from_i128(significand).value.scalbn(exponent)),
            Packed(number) => number,
        }
    }
}

impl From<i64> for UnpackedLongDouble {
    #[inline]
    fn from(integer: i64) -> Self {
        Self(Unpacked { significand: integer.into(), exponent: 0 })
    }
}

impl From<LongDouble> for UnpackedLongDouble {
    fn from(number: LongDouble) -> Self {
        let (magnitude, exponent) = number.split_magnitude();
        let significand = if number.0.is_negative() { -i128::from(magnitude) } else { magnitude.into() };
        match exponent.unsigned_abs() {
            _ if number.0.is_pos_zero() => 0.into(),
            ..=MAX_UNPACKED_EXPONENT => Self(Unpacked { significand, exponent }),
            _ => Self(Packed(number)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_number(rng: &mut fastrand::Rng) -> (UnpackedLongDouble, LongDouble) {
        let (digits, fraction_digit_count) = (rng.i64(..) >> rng.u32(..64), rng.u32(1..=27));
        let parse = |text: &str| LongDouble::parse(text.as_bytes()).unwrap();
        match rng.u8(..20) {
            0 => {
                [parse(["-0", "0", "1e4932", "-1e-4940", "-inf", "1e40"][rng.usize(..6)])].map(|it| (it.into(), it))[0]
            }
            1..5 => (digits.into(), digits.into()),
            5..8 => {
                let integer = digits >> 11 | 1;
                (UnpackedLongDouble::from_double(integer as f64), integer.into())
            }
            _ => (
                UnpackedLongDouble::from_decimal_if_exact_double(digits, fraction_digit_count)
                    .unwrap_or_else(|| UnpackedLongDouble::from_decimal(digits, fraction_digit_count)),
                parse(&format!("{digits}e-{fraction_digit_count}")),
            ),
        }
    }

    #[test]
    fn operations_match_the_packed_type() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (mut sum, mut expected_sum) = generate_number(&mut rng);
            for _ in 0..8 {
                let (number, expected_number) = generate_number(&mut rng);
                assert_eq!(Some(sum.compare(number)), expected_sum.partial_cmp(&expected_number));
                let Some(next_sum) = expected_sum.add_allowing_infinity(expected_number) else {
                    assert!(sum.add_allowing_infinity(number).is_none());
                    break;
                };
                (sum, expected_sum) = (sum.add_allowing_infinity(number).unwrap(), next_sum);
                assert_eq!(sum.pack().0.to_bits(), expected_sum.0.to_bits());
                let expected_integer = expected_sum.0.to_i128_r(128, Round::TowardZero, &mut false).value;
                assert_eq!(sum.truncate(), i64::try_from(expected_integer).ok());
            }
        }
    }
}
