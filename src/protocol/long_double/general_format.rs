//! Formats a long double as C's `%.17Lg` does.

use std::io::Write;

use rustc_apfloat::Float;

use super::{LongDouble, push_product};

const SIGNIFICANT_DIGIT_COUNT: usize = 17;
/// A number with a smaller decimal exponent is written with an exponent.
const MIN_FIXED_POINT_EXPONENT: i32 = -4;

impl LongDouble {
    /// Formats the value with 17 significant digits and no trailing zeros, and with an exponent if it is very large or
    /// very small.
    pub fn to_general_format(self) -> Vec<u8> {
        let mut text = Vec::with_capacity(32);
        text.extend(self.0.is_negative().then_some(b'-'));
        if !self.is_finite() || self.0.is_zero() {
            text.extend_from_slice(if self.is_finite() { b"0" } else { b"inf" });
            return text;
        }
        let (digits, exponent) = self.round_to_significant_digits();
        let is_fixed_point = (MIN_FIXED_POINT_EXPONENT..SIGNIFICANT_DIGIT_COUNT as i32).contains(&exponent);
        let integer_len = if is_fixed_point { exponent + 1 } else { 1 };
        let (integer_part, fraction) = digits.split_at(integer_len.max(0) as usize);
        text.extend_from_slice(if integer_part.is_empty() { b"0" } else { integer_part });
        if let Some(last_position) = fraction.iter().rposition(|&digit| digit != b'0') {
            text.push(b'.');
            text.extend((integer_len..0).map(|_| b'0'));
            text.extend_from_slice(&fraction[..=last_position]);
        }
        if !is_fixed_point {
            write!(text, "e{exponent:+03}").expect("writing to a Vec cannot fail");
        }
        text
    }

    /// Returns the first 17 digits of a finite, non-zero value, rounded with ties to even, and the decimal exponent of
    /// the first.
    fn round_to_significant_digits(self) -> (Vec<u8>, i32) {
        let (significand, exponent) = self.split_magnitude();
        let (significand, exponent) =
            (significand >> significand.trailing_zeros(), exponent + significand.trailing_zeros() as i32);
        // Dividing by two is multiplying by five and moving the decimal point.
        let mut digits = Vec::with_capacity(96);
        push_product(&mut digits, significand, if exponent < 0 { 5 } else { 2 }, exponent.unsigned_abs());
        digits.drain(..digits.iter().take_while(|&&digit| digit == b'0').count());
        let decimal_exponent = digits.len() as i32 - 1 + exponent.min(0);
        digits.resize(digits.len().max(SIGNIFICANT_DIGIT_COUNT + 1), b'0');
        let [last_digit, next_digit, rest @ ..] = &digits[SIGNIFICANT_DIGIT_COUNT - 1..] else { unreachable!() };
        let is_tie = *next_digit == b'5' && rest.iter().all(|&digit| digit == b'0');
        let should_round_up = if is_tie { last_digit % 2 == 1 } else { *next_digit >= b'5' };
        digits.truncate(SIGNIFICANT_DIGIT_COUNT);
        if !should_round_up {
            return (digits, decimal_exponent);
        }
        let incremented_position = digits.iter().rposition(|&digit| digit != b'9');
        digits[incremented_position.map_or(0, |position| position + 1)..].fill(b'0');
        digits[incremented_position.unwrap_or(0)] += 1;
        (digits, decimal_exponent + i32::from(incremented_position.is_none()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_matches_printf() {
        for (input, expected) in [
            ("-0", "-0"),
            ("-inf", "-inf"),
            ("0.1", "0.1"),
            ("-1200", "-1200"),
            ("0.0001234", "0.0001234"),
            ("0.00001234", "1.234e-05"),
            ("99999999999999999", "99999999999999999"),
            ("99999999999999999.5", "1e+17"),
            ("123456789012345685", "1.2345678901234568e+17"),
            ("123456789012345675", "1.2345678901234568e+17"),
            ("123456789012345685.5", "1.2345678901234569e+17"),
            ("1e4932", "1e+4932"),
            ("4e-4951", "3.6451995318824746e-4951"),
        ] {
            assert_eq!(LongDouble::parse(input.as_bytes()).unwrap().to_general_format(), expected.as_bytes());
        }
    }
}
