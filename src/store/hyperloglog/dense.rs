//! The dense encoding: six bits per register, least significant bit first, so that three bytes hold four registers.

use super::{REGISTER_COUNT, Registers};

/// The size of all registers in the dense encoding.
pub const ENCODED_BYTES: usize = REGISTER_COUNT / 4 * 3;

#[inline]
fn unpack_group([low, middle, high]: [u8; 3]) -> [u8; 4] {
    let bits = u32::from_le_bytes([low, middle, high, 0]);
    (bits & 0x3f | bits << 2 & 0x3f00 | bits << 4 & 0x3f_0000 | bits << 6 & 0x3f00_0000).to_le_bytes()
}

#[inline]
fn pack_group([first, second, third, fourth]: [u8; 4]) -> [u8; 3] {
    [first | second << 6, second >> 2 | third << 4, third >> 4 | fourth << 2]
}

/// Sets register `index` to `rank` if its value is lower, and returns true if it changed.
#[inline]
pub fn update_register(body: &mut [u8], index: usize, rank: u8) -> bool {
    let group = &mut body.as_chunks_mut().0[index / 4];
    let mut ranks = unpack_group(*group);
    let is_lower = ranks[index % 4] < rank;
    if is_lower {
        ranks[index % 4] = rank;
        *group = pack_group(ranks);
    }
    is_lower
}

/// Unpacks and compares in separate loops, so that the compiler vectorizes both.
pub fn merge_into(body: &[u8], registers: &mut Registers) {
    let mut groups = [[0; 4]; REGISTER_COUNT / 4];
    groups.iter_mut().zip(body.as_chunks().0).for_each(|(ranks, &group)| *ranks = unpack_group(group));
    registers.iter_mut().zip(groups.as_flattened()).for_each(|(register, &rank)| *register = rank.max(*register));
}

pub fn encode_registers(registers: &Registers) -> Vec<u8> {
    Vec::from_iter(registers.as_chunks().0.iter().map(|&ranks| pack_group(ranks))).into_flattened()
}
