//! Converts a double to decimal digits with Grisu2 (Loitsch, "Printing Floating-Point Numbers Quickly and Accurately
//! with Integers", 2010).
//!
//! The digits always round-trip, but for about one double in a thousand they are not the shortest or closest
//! representation. Redis formats scores this way and clients compare the text, so libraries that always produce the
//! optimal digits are not compatible.

use std::sync::OnceLock;

use rustc_apfloat::Float;
use rustc_apfloat::ieee::X87DoubleExtended;

/// A power of ten rounded to 64 bits: `significand * 2^binary_exponent` approximates `10^decimal_exponent`.
struct CachedPower {
    significand: u64,
    binary_exponent: i32,
    decimal_exponent: i32,
}

const MIN_DECIMAL_EXPONENT: i32 = -348;
const DECIMAL_EXPONENT_STEP: i32 = 8;

/// Initialized lazily, because the extreme powers are slow to compute and rarely needed.
static CACHED_POWERS: [OnceLock<CachedPower>; 87] = [const { OnceLock::new() }; 87];

impl CachedPower {
    /// Returns the smallest power whose product with a 64-bit significand of binary `exponent` has at most 60 fraction
    /// bits.
    fn for_exponent(exponent: i32) -> &'static Self {
        // 78913 / 2^18 approximates log10(2) with enough precision for these exponents.
        let min_decimal_exponent = -(((61 + exponent) * 78_913) >> 18);
        let index = (min_decimal_exponent - MIN_DECIMAL_EXPONENT + DECIMAL_EXPONENT_STEP - 1) / DECIMAL_EXPONENT_STEP;
        CACHED_POWERS[index as usize].get_or_init(|| {
            let decimal_exponent = MIN_DECIMAL_EXPONENT + index * DECIMAL_EXPONENT_STEP;
            let power: X87DoubleExtended =
                format!("1e{decimal_exponent}").parse().expect("1e<exponent> is a valid float literal");
            Self { significand: power.to_bits() as u64, binary_exponent: power.ilogb() - 63, decimal_exponent }
        })
    }

    /// Returns the high 64 bits of the product, rounded.
    fn multiply_significand(&self, significand: u64) -> u64 {
        ((u128::from(significand) * u128::from(self.significand) + (1 << 63)) >> 64) as u64
    }
}

/// Returns decimal digits and a decimal exponent that round-trip to `value`, which must be finite and positive.
pub(super) fn generate_digits(value: f64) -> (u64, i32) {
    let (biased_exponent, fraction) = ((value.to_bits() >> 52) as i32, value.to_bits() & ((1 << 52) - 1));
    let (significand, exponent) =
        if biased_exponent == 0 { (fraction, -1074) } else { (fraction | 1 << 52, biased_exponent - 1075) };

    // Every number between the midpoints to the two adjacent doubles parses as `value`.
    let scaled_significand = significand << 2;
    let (low, high) = (scaled_significand - if fraction == 0 { 1 } else { 2 }, scaled_significand + 2);
    let shift = high.leading_zeros();
    let exponent = exponent - 2 - shift as i32;
    let power = CachedPower::for_exponent(exponent);
    let [low, middle, high] = [low, scaled_significand, high].map(|bound| power.multiply_significand(bound << shift));

    // The products may be off by one, so the interval is narrowed by one at each end.
    let (digits, scale) =
        find_shortest_digits(low + 1, middle, high - 1, -(exponent + power.binary_exponent + 64) as u32);
    (digits, scale - power.decimal_exponent)
}

/// Returns the shortest digits between `low` and `high` that are closest to `middle`. All three are fixed-point numbers
/// with `fraction_bits` fraction bits.
fn find_shortest_digits(low: u64, middle: u64, high: u64, fraction_bits: u32) -> (u64, i32) {
    let (mut width, mut distance_to_middle) = (high - low, high - middle);
    let fixed_point_one = 1 << fraction_bits;
    let (mut digits, mut remainder, mut unit, mut scale) =
        (high >> fraction_bits, high & (fixed_point_one - 1), fixed_point_one, 0);
    // Either append fraction digits (first loop) or remove trailing integer digits (second loop).
    while remainder > width {
        (remainder, width, distance_to_middle) = (remainder * 10, width * 10, distance_to_middle * 10);
        (digits, remainder, scale) =
            (digits * 10 + (remainder >> fraction_bits), remainder & (fixed_point_one - 1), scale - 1);
    }
    while scale >= 0 && digits >= 10 && remainder + digits % 10 * unit <= width {
        (digits, remainder, unit, scale) = (digits / 10, remainder + digits % 10 * unit, unit * 10, scale + 1);
    }
    // `digits` is `remainder` below `high`. Decrement it while it stays in the interval and gets closer to `middle`.
    while remainder < distance_to_middle
        && width - remainder >= unit
        && (remainder + unit).abs_diff(distance_to_middle) < distance_to_middle - remainder
    {
        (digits, remainder) = (digits - 1, remainder + unit);
    }
    (digits, scale)
}
