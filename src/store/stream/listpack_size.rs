//! Computes the size that a block would have as a Redis listpack.
//!
//! `stream-node-max-bytes` applies to this size, not to the smaller native encoding. Blocks therefore end at the same
//! entries as in Redis, and approximate trimming, which removes whole blocks, retains the same number of entries.

use crate::protocol::number::parse_i64;
use crate::rdb::listpack::get_back_length_width;

/// The size of the listpack header and terminator.
pub const LISTPACK_OVERHEAD_BYTES: usize = 7;

/// Returns the encoded size of the integer element `number`.
#[inline]
pub fn get_integer_size(number: i64) -> usize {
    match number {
        0..128 => 2,
        -4096..4096 => 3,
        -32_768..32_768 => 4,
        -8_388_608..8_388_608 => 5,
        -2_147_483_648..2_147_483_648 => 6,
        _ => 10,
    }
}

/// Returns the encoded size of the element `text`.
#[inline]
pub fn get_string_size(text: &[u8]) -> usize {
    if let Some(number) = parse_i64(text) {
        return get_integer_size(number);
    }
    let prefix_len = match text.len() {
        0..64 => 1,
        64..4096 => 2,
        _ => 5,
    };
    let size = prefix_len + text.len();
    size + get_back_length_width(size)
}
