//! Formats integers of up to 16 digits in registers, for the many integers in one reply.
//!
//! `itoa` stores two digits at a time in a buffer. Copying that buffer takes a call to `memcpy`, whose wide loads must
//! wait for those stores.

const BLOCK_LIMIT: u64 = 100_000_000;

/// The decimal digits of a non-negative integer.
#[derive(Clone, Copy)]
pub struct ShortDecimal {
    /// One ASCII digit per byte, with the first digit in the lowest byte.
    digits: u128,
    pub len: usize,
}

impl ShortDecimal {
    /// Returns `None` if `number` is negative or has more than 16 digits.
    #[inline]
    pub fn from_integer(number: i64) -> Option<Self> {
        let number = u64::try_from(number).ok().filter(|&number| number < BLOCK_LIMIT * BLOCK_LIMIT)?;
        let high_block = if number < BLOCK_LIMIT { 0 } else { split_digits(number / BLOCK_LIMIT) };
        let digits = u128::from(split_digits(number % BLOCK_LIMIT)) << 64 | u128::from(high_block);
        // The last digit is kept even if it is zero.
        let leading_zero_count = (digits | 1 << 120).trailing_zeros() as usize / 8;
        Some(Self {
            digits: digits >> (8 * leading_zero_count) | u128::from_le_bytes([b'0'; 16]),
            len: 16 - leading_zero_count,
        })
    }

    /// Appends the digits and CRLF to `out`.
    #[inline]
    pub fn write_line(self, out: &mut Vec<u8>) {
        let end = out.len() + self.len;
        out.extend_from_slice(&self.digits.to_le_bytes());
        out.truncate(end);
        out.extend_from_slice(b"\r\n");
    }
}

/// Returns the eight digits of `number`, one per byte, with the first in the lowest byte. Each step splits all lanes in
/// two, dividing by 100 and then by 10 with a fixed-point reciprocal.
#[inline]
fn split_digits(number: u64) -> u64 {
    let quads = (number / 10_000) | (number % 10_000) << 32;
    let high_pairs = ((quads * 10_486) >> 20) & 0x7f_0000_007f;
    let pairs = high_pairs | (quads - high_pairs * 100) << 16;
    let high_digits = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    high_digits | (pairs - high_digits * 10) << 8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_match_standard_formatting() {
        let mut rng = fastrand::Rng::with_seed(1);
        let boundaries = (0..19).flat_map(|exponent| [-1, 0, 1].map(|offset| 10i64.pow(exponent) + offset));
        let random_numbers = (0..20_000).map(|_| rng.i64(..) >> rng.u32(..64));
        for number in (0..10_000).map(|quad| quad * 10_001).chain(boundaries).chain(random_numbers) {
            let mut out = b":".to_vec();
            let line = ShortDecimal::from_integer(number).map(|decimal| decimal.write_line(&mut out)).map(|()| out);
            assert_eq!(line, (0..10i64.pow(16)).contains(&number).then(|| format!(":{number}\r\n").into_bytes()));
        }
    }
}
