//! Number formatting and parsing compatible with C's `%.14g` and `strtod`. Common cases use an exact fast path that is
//! several times faster, and the rest fall back to libc.

use std::ffi::c_int;
use std::ptr;

use crate::scripting::libraries::buffer::StringBuilder;

const POWERS_OF_TEN: [u64; 19] = {
    let mut powers = [1; 19];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// Writes `number` with `precision` significant digits, from 1 to 14.
#[inline]
pub(super) fn write_number(out: &mut StringBuilder, number: f64, precision: c_int) {
    let integer = number as i64;
    // Comparing the bits excludes negative zero.
    if (integer as f64).to_bits() == number.to_bits() && integer.unsigned_abs() < POWERS_OF_TEN[precision as usize] {
        out.extend(itoa::Buffer::new().format(integer).as_bytes());
    } else {
        write_rounded(out, number, precision);
    }
}

fn write_rounded(out: &mut StringBuilder, number: f64, precision: c_int) {
    let Some((mut digits, mut decimal_places)) = round_to_precision(number.abs(), precision as usize) else {
        let mut text = [0u8; 32];
        // SAFETY: the format takes an int and a double, and the size argument is the length of `text`.
        let len = unsafe { libc::snprintf(text.as_mut_ptr().cast(), text.len(), c"%.*g".as_ptr(), precision, number) };
        return out.extend(&text[..len as usize]);
    };
    while decimal_places > 0 && digits % 10 == 0 {
        (digits, decimal_places) = (digits / 10, decimal_places - 1);
    }
    if number < 0.0 {
        out.push(b'-');
    }
    let mut text = itoa::Buffer::new();
    let text = text.format(digits).as_bytes();
    let (integer_part, fraction) = text.split_at(text.len().saturating_sub(decimal_places));
    out.extend(if integer_part.is_empty() { b"0" } else { integer_part });
    if decimal_places > 0 {
        out.extend(&b".000"[..1 + decimal_places - fraction.len()]);
        out.extend(fraction);
    }
}

/// Returns the significant digits of `magnitude` and the number of decimal places, or `None` if `%g` would use an
/// exponent.
fn round_to_precision(magnitude: f64, precision: usize) -> Option<(u64, usize)> {
    let limit = POWERS_OF_TEN[precision];
    if !(1e-4..limit as f64).contains(&magnitude) {
        return None;
    }
    // `magnitude` equals `mantissa / 2^shift`, and the products below are less than 2^53 * 10^17.
    let mantissa = u128::from(magnitude.to_bits() & ((1 << 52) - 1) | 1 << 52);
    let shift = 1075 - (magnitude.to_bits() >> 52);
    let digits_at_four_decimals = (((mantissa * 10_000) >> shift) as u64).ilog10() as usize + 1;
    let decimal_places = precision + 4 - digits_at_four_decimals;
    let scaled_mantissa = mantissa * u128::from(POWERS_OF_TEN[decimal_places]);
    // Round half to even: add half a unit minus 1, plus 1 if the last digit is odd.
    let digits = ((scaled_mantissa + (1 << (shift - 1)) - 1 + (scaled_mantissa >> shift & 1)) >> shift) as u64;
    (decimal_places > 0 || digits < limit).then_some((digits, decimal_places))
}

/// Parses the number at the start of `text`. Returns its value and length, which is 0 if there is no number.
///
/// # Safety
/// `text` must be followed by a NUL byte in memory.
#[inline]
pub(super) unsafe fn parse_number(text: &[u8]) -> (f64, usize) {
    parse_decimal(text).unwrap_or_else(|| {
        let (start, mut end) = (text.as_ptr().cast(), ptr::null_mut());
        // SAFETY: `strtod` stops at or before the NUL byte, and sets `end` to a position in the same string.
        unsafe { (libc::strtod(start, &mut end), end.offset_from_unsigned(start)) }
    })
}

#[inline]
fn parse_decimal(text: &[u8]) -> Option<(f64, usize)> {
    let sign_len = usize::from(text.first() == Some(&b'-'));
    let (mut len, mut digits) = (sign_len, 0u64);
    let mut read_digits = |len: &mut usize| {
        let start = *len;
        while let Some(digit @ b'0'..=b'9') = text.get(*len) {
            digits = digits.wrapping_mul(10).wrapping_add((digit - b'0').into());
            *len += 1;
        }
        *len - start
    };
    let integer_digit_count = read_digits(&mut len);
    let mut decimal_places = 0;
    if text.get(len) == Some(&b'.') {
        len += 1;
        decimal_places = read_digits(&mut len);
    }
    match text.get(len) {
        Some(b'x' | b'X') => None,
        // Both operands are exact, so the quotient is rounded correctly.
        next_byte
            if (1..=15).contains(&(integer_digit_count + decimal_places))
                && !matches!(next_byte, Some(b'e' | b'E')) =>
        {
            let magnitude =
                if decimal_places == 0 { digits as f64 } else { digits as f64 / POWERS_OF_TEN[decimal_places] as f64 };
            Some((if sign_len == 0 { magnitude } else { -magnitude }, len))
        }
        _ => {
            len +=
                text[len..].iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'e' | b'E' | b'+' | b'-')).count();
            Some((str::from_utf8(&text[..len]).ok()?.parse().ok().filter(|_| integer_digit_count > 0)?, len))
        }
    }
}
