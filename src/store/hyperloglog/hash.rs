//! Maps an element to a register and a rank. The hash function and its seed are part of the format.

use super::{INDEX_BITS, REGISTER_COUNT};

const SEED: u64 = 0xadc8_3b19;

/// Austin Appleby's MurmurHash64A, on little-endian words.
#[inline]
fn compute_murmur_hash64a(bytes: &[u8]) -> u64 {
    let multiply = |word: u64| word.wrapping_mul(0xc6a4_a793_5bd1_e995);
    let xor_shift = |word: u64| word ^ word >> 47;
    let (words, rest) = bytes.as_chunks();
    let mut hash = SEED ^ multiply(bytes.len() as u64);
    for &word in words {
        hash = multiply(hash ^ multiply(xor_shift(multiply(u64::from_le_bytes(word)))));
    }
    if !rest.is_empty() {
        hash = multiply(hash ^ rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
    }
    xor_shift(multiply(xor_shift(hash)))
}

/// Returns the register index, from the low bits of the hash, and the rank: the 1-based position of the lowest set bit
/// among the remaining bits.
#[inline]
pub fn compute_register_and_rank(element: &[u8]) -> (usize, u8) {
    let hash = compute_murmur_hash64a(element);
    (hash as usize % REGISTER_COUNT, (hash >> INDEX_BITS).trailing_zeros().min(64 - INDEX_BITS) as u8 + 1)
}
