//! LZF compression of RDB strings.
//!
//! ```text
//! 000LLLLL <L + 1 bytes>         literal bytes
//! LLLddddd dddddddd              copy L + 2 bytes from distance d + 1
//! 111ddddd LLLLLLLL dddddddd     copy L + 9 bytes from distance d + 1
//! ```
//!
//! The LZF crates clear a large hash table for every string, which costs many times more than compressing a short
//! string. This table is never cleared: a stale position is only a match candidate, and every candidate is verified.

const MAX_LITERAL_RUN_BYTES: usize = 32;
const MAX_MATCH_DISTANCE: usize = 1 << 13;
const MAX_MATCH_BYTES: usize = 264;
/// The format allows 3, but a 3-byte match saves nothing if it splits a run of literals.
const MIN_MATCH_BYTES: usize = 4;
const HASH_TABLE_BITS: u32 = 12;

/// The maximum ratio of decompressed size to compressed size.
pub const MAX_EXPANSION_RATIO: usize = MAX_MATCH_BYTES / 3;

/// An LZF compressor. Its table maps the hash of each 4-byte sequence to the low 16 bits of its most recent position.
pub struct Compressor(Box<[u16; 1 << HASH_TABLE_BITS]>);

impl Default for Compressor {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl Compressor {
    /// Replaces the contents of `out` with the compressed `input`, which may be longer than `input`. The concatenation
    /// of several outputs decompresses to the concatenation of their inputs.
    pub fn compress(&mut self, input: &[u8], out: &mut Vec<u8>) {
        out.clear();
        let (mut position, mut literal_start, mut miss_count) = (0, 0, 0);
        while let Some(sequence) = input.get(position..).and_then(<[u8]>::first_chunk::<MIN_MATCH_BYTES>) {
            let last_position = &mut self.0
                [(u32::from_le_bytes(*sequence).wrapping_mul(0x9e37_79b1) >> (32 - HASH_TABLE_BITS)) as usize];
            let distance = usize::from((position as u16).wrapping_sub(*last_position));
            *last_position = position as u16;
            if distance.wrapping_sub(1) >= position.min(MAX_MATCH_DISTANCE)
                || !input[position - distance..].starts_with(sequence)
            {
                // The step size grows with the number of consecutive misses.
                miss_count += 1;
                position += 1 + (miss_count >> 4).min(62);
                continue;
            }
            let match_len = get_common_prefix_len(
                &input[position - distance..],
                &input[position..input.len().min(position + MAX_MATCH_BYTES)],
            );
            push_literals(out, &input[literal_start..position]);
            let [distance_high, distance_low] = (distance as u16 - 1).to_be_bytes();
            match match_len - 2 {
                short_len @ ..7 => out.extend_from_slice(&[(short_len as u8) << 5 | distance_high, distance_low]),
                long_len => out.extend_from_slice(&[7 << 5 | distance_high, (long_len - 7) as u8, distance_low]),
            }
            position += match_len;
            (literal_start, miss_count) = (position, 0);
        }
        push_literals(out, &input[literal_start..]);
    }
}

#[inline]
fn get_common_prefix_len(left: &[u8], right: &[u8]) -> usize {
    let chunks = left.as_chunks::<8>().0.iter().zip(right.as_chunks::<8>().0);
    let len = 8 * chunks.take_while(|(left, right)| left == right).count();
    len + left[len..].iter().zip(&right[len..]).take_while(|(left, right)| left == right).count()
}

#[inline]
fn push_literals(out: &mut Vec<u8>, literals: &[u8]) {
    for run in literals.chunks(MAX_LITERAL_RUN_BYTES) {
        out.push(run.len() as u8 - 1);
        out.extend_from_slice(run);
    }
}

/// Decompresses `input` into `out`, which must be empty. Returns `None` if `input` is malformed or the result is not
/// exactly `len` bytes.
pub fn decompress(mut input: &[u8], len: usize, out: &mut Vec<u8>) -> Option<()> {
    while let Some(&control_byte) = input.split_off_first() {
        let control_byte = usize::from(control_byte);
        if control_byte < MAX_LITERAL_RUN_BYTES {
            out.extend_from_slice(input.split_off(..=control_byte)?);
        } else {
            let extra_len = if control_byte >> 5 == 7 { *input.split_off_first()? } else { 0 };
            let end = out.len() + (control_byte >> 5) + usize::from(extra_len) + 2;
            let distance = ((control_byte & 0x1f) << 8 | usize::from(*input.split_off_first()?)) + 1;
            let start = out.len().checked_sub(distance)?;
            if distance == 1 {
                out.resize(end, out[start]);
            }
            // A match may overlap its own output, so each iteration can copy twice as many bytes as the previous one.
            while out.len() < end {
                out.extend_from_within(start..out.len().min(start + end - out.len()));
            }
        }
        if out.len() > len {
            return None;
        }
    }
    (out.len() == len).then_some(())
}
