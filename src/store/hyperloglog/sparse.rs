//! The sparse encoding: run-length encoded registers.
//!
//! | Opcode | Bits | Run |
//! |---|---|---|
//! | ZERO | `00llllll` | up to 64 zeros |
//! | XZERO | `01llllll llllllll` | up to 16,384 zeros |
//! | VAL | `1rrrrrll` | up to 4 registers with a rank of up to 32 |
//!
//! Lengths and ranks are stored minus one. The same registers have several encodings, and which one Redis produces
//! depends on the order of updates, because after each update it merges only nearby runs. [`plan_register_update`] does
//! the same.

use std::ops::Range;

use super::{CorruptHllError, REGISTER_COUNT, Registers};

const XZERO_BIT: u8 = 0x40;
const VAL_BIT: u8 = 0x80;
const MAX_ZERO_RUN_LEN: usize = 64;
const MAX_VAL_RUN_LEN: usize = 4;
const MAX_RANK: u8 = 32;

/// Number of adjacent pairs of runs considered for merging, starting at the run before an update.
const MAX_MERGE_ATTEMPTS: usize = 5;

/// The encoding of all-zero registers.
pub(super) const EMPTY_ENCODING: [u8; 2] = [0x7f, 0xff];

/// Consecutive registers with the same rank.
#[derive(Clone, Copy, Default)]
pub struct RegisterRun {
    /// The value of each register in the run.
    pub rank: u8,
    /// The number of registers.
    pub len: usize,
    /// The length of the opcode in bytes.
    pub encoded_len: usize,
}

impl RegisterRun {
    fn with_shortest_encoding(rank: u8, len: usize) -> Self {
        Self { rank, len, encoded_len: len.min(1) + usize::from(len > MAX_ZERO_RUN_LEN) }
    }

    fn try_merge(self, next_run: Self) -> Option<Self> {
        let len = self.len + next_run.len;
        (self.rank > 0 && self.rank == next_run.rank && len <= MAX_VAL_RUN_LEN).then_some(Self { len, ..self })
    }
}

/// Decodes the runs of `body`, ignoring a truncated last opcode.
#[inline]
pub fn decode_runs(mut body: &[u8]) -> impl Iterator<Item = RegisterRun> {
    std::iter::from_fn(move || {
        let run = match *body {
            [byte @ VAL_BIT..=u8::MAX, ..] => {
                RegisterRun { rank: (byte >> 2 & 0x1f) + 1, len: usize::from(byte & 3) + 1, encoded_len: 1 }
            }
            [byte @ 0..XZERO_BIT, ..] => RegisterRun { rank: 0, len: usize::from(byte) + 1, encoded_len: 1 },
            [high, low, ..] => RegisterRun {
                rank: 0,
                len: usize::from(u16::from_be_bytes([high - XZERO_BIT, low])) + 1,
                encoded_len: 2,
            },
            _ => return None,
        };
        body = &body[run.encoded_len..];
        Some(run)
    })
}

pub(super) fn merge_into(body: &[u8], registers: &mut Registers) -> Result<(), CorruptHllError> {
    let (mut remaining_registers, mut decoded_bytes) = (&mut registers[..], 0);
    for run in decode_runs(body) {
        let run_registers = remaining_registers.split_off_mut(..run.len).ok_or(CorruptHllError)?;
        if run.rank > 0 {
            run_registers.iter_mut().for_each(|register| *register = run.rank.max(*register));
        }
        decoded_bytes += run.encoded_len;
    }
    if remaining_registers.is_empty() && decoded_bytes == body.len() { Ok(()) } else { Err(CorruptHllError) }
}

/// Returns the number of registers covered by the complete opcodes in `bytes`, and their encoded length (7 or 8). The
/// first byte must start an opcode.
#[inline]
fn measure_opcodes(bytes: [u8; 8]) -> (usize, usize) {
    const LOW_BITS_MASK: u64 = u64::from_le_bytes([1; 8]);
    const EVEN_BYTES_MASK: u64 = 0x00ff_00ff_00ff_00ff;
    let sum_bytes = |bytes: u64| {
        (((bytes & EVEN_BYTES_MASK) + (bytes >> 8 & EVEN_BYTES_MASK)).wrapping_mul(LOW_BITS_MASK & EVEN_BYTES_MASK)
            >> 48) as usize
    };
    let word = u64::from_le_bytes(bytes);
    // Each of these masks has all bits set in the bytes that it selects.
    let val_candidates = (word >> 7 & LOW_BITS_MASK) * 0xff;
    let xzero_candidates = ((word >> 6 & LOW_BITS_MASK) * 0xff) & !val_candidates;
    // The second byte of an XZERO can have any value, so in a sequence of XZERO candidates only every other byte starts
    // an opcode. Carry propagation identifies the sequences that start at an even offset.
    let even_starts = xzero_candidates & !(xzero_candidates << 8) & LOW_BITS_MASK & EVEN_BYTES_MASK;
    let even_sequences = xzero_candidates & !xzero_candidates.wrapping_add(even_starts);
    let xzero_first_bytes = xzero_candidates & !(even_sequences ^ EVEN_BYTES_MASK);
    let (xzero_second_bytes, truncated_opcode_mask) = (xzero_first_bytes << 8, xzero_first_bytes & 0xff << 56);
    let low_lengths = word
        & (xzero_second_bytes | !xzero_first_bytes & (!val_candidates & (LOW_BITS_MASK * 0x3f) | (LOW_BITS_MASK * 3)));
    let high_lengths = word & xzero_first_bytes & !truncated_opcode_mask & (LOW_BITS_MASK * 0x3f);
    (
        sum_bytes(low_lengths) + sum_bytes(high_lengths) * 256 + sum_bytes(!xzero_first_bytes & LOW_BITS_MASK),
        if truncated_opcode_mask == 0 { 8 } else { 7 },
    )
}

/// Returns the byte offset and first register of a run shortly before the one that contains `index`, or of the first
/// run. Locating the register dominates the cost of adding an element, so this processes eight bytes at a time.
#[inline]
fn seek_near_register(body: &[u8], index: usize) -> (usize, usize) {
    let (mut previous_position, mut offset, mut first_register) = ((0, 0), 0, 0);
    while let Some(&bytes) = body[offset..].first_chunk() {
        let (register_count, encoded_len) = measure_opcodes(bytes);
        if first_register + register_count > index {
            break;
        }
        previous_position = (offset, first_register);
        (offset, first_register) = (offset + encoded_len, first_register + register_count);
    }
    previous_position
}

/// The encoding of the few runs around an updated register.
#[derive(Default)]
pub(super) struct EncodedRuns {
    bytes: [u8; 16],
    len: usize,
}

impl EncodedRuns {
    fn push(&mut self, run: RegisterRun) {
        let [high, low] = ((run.len - 1) as u16).to_be_bytes();
        let bytes = match run {
            RegisterRun { rank: 1.., .. } => [VAL_BIT | (run.rank - 1) << 2 | low, 0],
            RegisterRun { encoded_len: 1, .. } => [low, 0],
            _ => [XZERO_BIT | high, low],
        };
        self.bytes[self.len..][..2].copy_from_slice(&bytes);
        self.len += run.encoded_len;
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The edit that is required to update a register.
pub(super) enum RegisterUpdate {
    /// The register is already at least the new rank.
    Unchanged,
    /// The byte range must be replaced with the encoded runs.
    Replace(Range<usize>, EncodedRuns),
    /// The rank or the resulting size exceeds the limits of the sparse encoding.
    ConvertToDense,
}

/// Computes the edit that increases register `index` to `rank`, without growing `body` beyond `max_bytes`.
pub(super) fn plan_register_update(
    body: &[u8],
    index: usize,
    rank: u8,
    max_bytes: usize,
) -> Result<RegisterUpdate, CorruptHllError> {
    debug_assert!(index < REGISTER_COUNT);
    if rank > MAX_RANK {
        return Ok(RegisterUpdate::ConvertToDense);
    }
    let (mut offset, mut first_register) = seek_near_register(body, index);
    let (mut following_runs, mut previous_run) = (decode_runs(&body[offset..]), RegisterRun::default());
    let old_run = loop {
        let run = following_runs.next().ok_or(CorruptHllError)?;
        if first_register + run.len > index {
            break run;
        }
        (offset, first_register, previous_run) = (offset + run.encoded_len, first_register + run.len, run);
    };
    if old_run.rank >= rank {
        return Ok(RegisterUpdate::Unchanged);
    }
    let [run_before, run_after] = [index - first_register, first_register + old_run.len - index - 1]
        .map(|len| RegisterRun::with_shortest_encoding(old_run.rank, len));
    let new_size = run_before.encoded_len + 1 + run_after.encoded_len;
    if new_size > old_run.encoded_len && body.len() + new_size - old_run.encoded_len > max_bytes {
        return Ok(RegisterUpdate::ConvertToDense);
    }
    let mut replaced_range = offset - previous_run.encoded_len..offset + old_run.encoded_len;
    let changed_runs = [previous_run, run_before, RegisterRun::with_shortest_encoding(rank, 1), run_after]
        .into_iter()
        .filter(|run| run.len > 0);
    let patch =
        merge_and_encode_runs(changed_runs.chain(following_runs.inspect(|run| replaced_range.end += run.encoded_len)));
    Ok(RegisterUpdate::Replace(replaced_range, patch))
}

/// Encodes up to [`MAX_MERGE_ATTEMPTS`] + 1 of `runs`, merging adjacent runs where possible.
fn merge_and_encode_runs(runs: impl Iterator<Item = RegisterRun>) -> EncodedRuns {
    let mut patch = EncodedRuns::default();
    let last_run = runs.take(1 + MAX_MERGE_ATTEMPTS).reduce(|run, next_run| {
        run.try_merge(next_run).unwrap_or_else(|| {
            patch.push(run);
            next_run
        })
    });
    last_run.into_iter().for_each(|run| patch.push(run));
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measure_opcodes_matches_decoded_runs() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let bytes = [(); 8].map(|()| if rng.bool() { rng.u8(XZERO_BIT..VAL_BIT) } else { rng.u8(..) });
            let expected = decode_runs(&bytes).fold((0, 0), |(len, size), run| (len + run.len, size + run.encoded_len));
            assert_eq!(measure_opcodes(bytes), expected, "{bytes:02x?}");
        }
    }

    #[test]
    fn sparse_updates_match_unpacked_register_model() {
        let mut rng = fastrand::Rng::with_seed(2);
        for (indexes, max_rank) in
            [(0..REGISTER_COUNT, MAX_RANK), (0..300, 2), (REGISTER_COUNT - 300..REGISTER_COUNT, 3)]
        {
            let (mut body, mut model) = (EMPTY_ENCODING.to_vec(), [0; REGISTER_COUNT]);
            for _ in 0..1000 {
                let (index, rank) = (rng.usize(indexes.clone()), rng.u8(1..=max_rank));
                let update = plan_register_update(&body, index, rank, usize::MAX).unwrap();
                assert_eq!(matches!(update, RegisterUpdate::Unchanged), model[index] >= rank);
                if let RegisterUpdate::Replace(old_range, new_runs) = update {
                    body.splice(old_range, new_runs.as_slice().iter().copied());
                    model[index] = rank;
                }
            }
            let mut registers = [0; REGISTER_COUNT];
            assert_eq!(merge_into(&body, &mut registers), Ok(()));
            assert!(registers == model);
        }
    }
}
