//! HyperLogLog: a cardinality estimate stored in a string value.
//!
//! Users copy these strings between servers with GET and SET, so the format is byte-identical to Redis's:
//!
//! | Bytes | Meaning |
//! |---|---|
//! | 0 to 3 | `HYLL` |
//! | 4 | 0 if the registers are [`dense`], 1 if they are [`sparse`] |
//! | 8 to 15 | the cached cardinality, little-endian; the highest bit marks it as stale |
//! | from 16 | 16,384 registers |
//!
//! An element's hash determines a register and a rank, and each register stores the maximum rank of its elements. A
//! user can store arbitrary bytes, so the contents are treated as untrusted input.

mod dense;
mod estimate;
mod hash;
pub mod sparse;

pub use estimate::{Sketch, estimate_cardinality};
pub use hash::compute_register_and_rank;

use super::Entry;
use super::string::{self, StringRef};

const INDEX_BITS: u32 = 14;

pub const REGISTER_COUNT: usize = 1 << INDEX_BITS;

/// The unpacked registers, one byte each.
pub type Registers = [u8; REGISTER_COUNT];

const MAGIC: &[u8] = b"HYLL";
const ENCODING_OFFSET: usize = 4;
const DENSE_ENCODING: u8 = 0;
const SPARSE_ENCODING: u8 = 1;
const CACHED_CARDINALITY_OFFSET: usize = 8;
const HEADER_BYTES: usize = 16;
const STALE_CACHE_FLAG: u8 = 0x80;

/// Error: the run lengths of a sparse encoding do not sum to [`REGISTER_COUNT`].
#[derive(Debug, PartialEq, Eq)]
pub struct CorruptHllError;

/// A read-only view of a string with a valid HyperLogLog header.
#[derive(Clone, Copy)]
pub struct HllRef<'a>(&'a [u8]);

impl<'a> HllRef<'a> {
    /// Returns `None` unless the string in `entry` has a valid header and, if dense, the correct length.
    #[inline]
    pub fn from_entry(entry: &'a Entry) -> Option<Self> {
        // One page is longer than any valid encoding, so it suffices to detect that a paged string is corrupt.
        let bytes = StringRef::from_entry(entry).get_slice_at(0);
        let (header, body) = bytes.split_at_checked(HEADER_BYTES)?;
        let is_valid_encoding = header[ENCODING_OFFSET] == SPARSE_ENCODING
            || header[ENCODING_OFFSET] == DENSE_ENCODING && body.len() == dense::ENCODED_BYTES;
        (header.starts_with(MAGIC) && is_valid_encoding).then_some(Self(bytes))
    }

    /// Returns the encoded registers if the encoding is sparse.
    #[inline]
    pub fn as_sparse(self) -> Option<&'a [u8]> {
        (self.0[ENCODING_OFFSET] == SPARSE_ENCODING).then(|| &self.0[HEADER_BYTES..])
    }

    /// Returns the cached cardinality, unless it is stale.
    #[inline]
    pub fn get_cached_cardinality(self) -> Option<i64> {
        self.0[CACHED_CARDINALITY_OFFSET..]
            .first_chunk()
            .map(|&cache| i64::from_le_bytes(cache))
            .filter(|&cache| cache >= 0)
    }

    /// Sets each of `registers` to the maximum of its value and the corresponding register of `self`.
    pub fn merge_into(self, registers: &mut Registers) -> Result<(), CorruptHllError> {
        let Some(body) = self.as_sparse() else {
            dense::merge_into(&self.0[HEADER_BYTES..], registers);
            return Ok(());
        };
        sparse::merge_into(body, registers)
    }

    /// Returns the unpacked registers.
    pub fn decode_registers(self) -> Result<Registers, CorruptHllError> {
        let mut registers = [0; REGISTER_COUNT];
        self.merge_into(&mut registers).map(|()| registers)
    }
}

/// A mutable view of a string with a valid HyperLogLog header.
pub struct HllMut<'a>(&'a mut Entry);

impl<'a> HllMut<'a> {
    /// Returns `None` unless the string in `entry` has a valid header and, if dense, the correct length.
    #[inline]
    pub fn from_entry(entry: &'a mut Entry) -> Option<Self> {
        HllRef::from_entry(entry).is_some().then_some(Self(entry))
    }

    /// Initialises the empty string in `entry` as an empty HyperLogLog.
    pub fn create_empty(entry: &'a mut Entry) -> Self {
        string::splice_bytes(
            entry,
            0..0,
            &[MAGIC, &[SPARSE_ENCODING], &[0; HEADER_BYTES - ENCODING_OFFSET - 1], &sparse::EMPTY_ENCODING],
        );
        Self(entry)
    }

    /// Returns a read-only view.
    #[inline]
    pub fn as_view(&self) -> HllRef<'_> {
        HllRef(StringRef::from_entry(self.0).get_slice_at(0))
    }

    /// Sets register `index` to `rank` if its value is lower, and returns true if it changed. Converts to the dense
    /// encoding rather than exceed `max_sparse_bytes`.
    #[inline]
    pub fn update_register(
        &mut self,
        index: usize,
        rank: u8,
        max_sparse_bytes: usize,
    ) -> Result<bool, CorruptHllError> {
        if let Some(body) = self.as_view().as_sparse() {
            match sparse::plan_register_update(body, index, rank, max_sparse_bytes.saturating_sub(HEADER_BYTES))? {
                sparse::RegisterUpdate::Unchanged => return Ok(false),
                sparse::RegisterUpdate::Replace(old_range, new_runs) => {
                    string::splice_bytes(
                        self.0,
                        HEADER_BYTES + old_range.start..HEADER_BYTES + old_range.end,
                        &[new_runs.as_slice()],
                    );
                    return Ok(true);
                }
                sparse::RegisterUpdate::ConvertToDense => self.convert_to_dense(&self.as_view().decode_registers()?),
            }
        }
        Ok(string::edit_bytes(self.0, 0, |bytes| dense::update_register(&mut bytes[HEADER_BYTES..], index, rank)))
    }

    /// Replaces the registers with the dense encoding of `registers`.
    pub fn convert_to_dense(&mut self, registers: &Registers) {
        let len = self.as_view().0.len();
        string::splice_bytes(self.0, HEADER_BYTES..len, &[&dense::encode_registers(registers)]);
        string::edit_bytes(self.0, 0, |bytes| bytes[ENCODING_OFFSET] = DENSE_ENCODING);
    }

    /// Marks the cached cardinality as stale.
    #[inline]
    pub fn invalidate_cached_cardinality(&mut self) {
        string::edit_bytes(self.0, 0, |bytes| bytes[HEADER_BYTES - 1] |= STALE_CACHE_FLAG);
    }

    /// Caches `estimate` until the registers change.
    pub fn set_cached_cardinality(&mut self, estimate: i64) {
        string::write_bytes(self.0, CACHED_CARDINALITY_OFFSET, &estimate.to_le_bytes());
    }
}
