//! A fixed range of a compressed bitmap, which is the unit of sharing.
//!
//! Roaring stores each 65,536 bits that have a set bit in a *container*: a sorted array of offsets, a bitset of 8 KB or
//! a sorted array of runs. The methods take and return offsets in the whole bitmap.

use std::iter;
use std::ops::Range;

use roaring::RoaringBitmap;

use super::CONTAINER_BYTES;
use crate::store::copy_on_write::{CopyOnWrite, Piece};
use crate::store::string::StringRef;

/// A write to a shared bitmap copies at most this many containers, or 128 KB.
pub const CONTAINERS_PER_SEGMENT: u64 = 16;
/// Divides the page size of a paged string, so that a segment's bytes are contiguous in any string.
pub const SEGMENT_BYTES: usize = (CONTAINERS_PER_SEGMENT * CONTAINER_BYTES) as usize;
pub const SEGMENT_BITS: u64 = SEGMENT_BYTES as u64 * 8;

/// The size of a container in the vector of a `RoaringBitmap`.
const CONTAINER_HEADER_BYTES: usize = 40;
/// The number of flipped bits between two calls of [`limit_run_containers`]. Each adds at most one run of 4 bytes.
const FLIPS_PER_RUN_CHECK: u32 = 1024;

// SAFETY: a Roaring bitmap's own bytes are those of a vector.
unsafe impl Piece for RoaringBitmap {
    fn allocated_bytes(&self) -> usize {
        let statistics = self.statistics();
        let container_bytes = statistics.n_bytes_run_containers
            + u64::from(statistics.n_bitset_containers) * CONTAINER_BYTES
            // The crate reports 4 bytes for each 2-byte slot of an array.
            + statistics.n_bytes_array_containers / 2;
        statistics.n_containers as usize * CONTAINER_HEADER_BYTES + container_bytes as usize
    }
}

/// An operation on the sets of offsets of two segments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetOperation {
    Union,
    SymmetricDifference,
    Intersection,
    Difference,
}

/// The set bits among the [`SEGMENT_BITS`] that start at [`Segment::first_offset`].
#[derive(Clone)]
pub struct Segment {
    pub index: u64,
    /// The offsets, relative to the first.
    bits: CopyOnWrite<RoaringBitmap>,
    set_bit_count: u32,
    /// The flipped bits since the last call of [`limit_run_containers`].
    flip_count: u32,
}

impl Segment {
    /// `bits` must be less than [`SEGMENT_BITS`].
    fn new(index: u64, bits: RoaringBitmap) -> Self {
        Self { index, set_bit_count: bits.len() as u32, bits: CopyOnWrite::new(bits), flip_count: 0 }
    }

    /// Creates a segment in which each container has its smallest encoding. `bits` must be less than [`SEGMENT_BITS`].
    pub fn from_relative_offsets(index: u64, mut bits: RoaringBitmap) -> Self {
        bits.optimize();
        Self::new(index, bits)
    }

    /// Creates a segment that has no spare capacity, because many segments of a sparse bitmap never grow.
    pub fn from_offsets(index: u64, offsets: impl Iterator<Item = u64>) -> Self {
        Self::new(index, RoaringBitmap::from_iter(offsets.map(to_relative_offset)).clone())
    }

    /// Creates a segment whose first `bit_count` bits are set.
    pub fn from_leading_run(index: u64, bit_count: u64) -> Self {
        let mut bits = RoaringBitmap::new();
        bits.insert_range(0..bit_count as u32);
        Self::new(index, bits)
    }

    /// Compresses the bytes of `string` that segment `index` covers.
    pub fn from_string(string: StringRef, index: u64) -> Self {
        let start = usize::try_from(index * SEGMENT_BYTES as u64).unwrap_or(usize::MAX).min(string.len());
        let bytes = string.read_range(start..string.len().min(start + SEGMENT_BYTES));
        // Offset 0 is the most significant bit of a string's first byte.
        let lsb0_bytes = Vec::from_iter(bytes.iter().map(|byte| byte.reverse_bits()));
        let mut segment = Self::from_relative_offsets(index, RoaringBitmap::from_lsb0_bytes(0, &lsb0_bytes));
        // The vector of containers has capacity for the empty ones too.
        if segment.count_containers() < bytes.len() as u64 / CONTAINER_BYTES {
            segment.relocate();
        }
        segment
    }

    /// Returns a segment at `index` that shares the bits of this one.
    pub fn clone_with_index(&self, index: u64) -> Self {
        Self { index, ..self.clone() }
    }

    #[inline]
    pub fn first_offset(&self) -> u64 {
        self.index * SEGMENT_BITS
    }

    pub fn relative_offsets(&self) -> &RoaringBitmap {
        &self.bits
    }

    #[inline]
    pub fn set_bit_count(&self) -> u64 {
        self.set_bit_count.into()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.set_bit_count == 0
    }

    pub fn count_containers(&self) -> u64 {
        self.bits.statistics().n_containers.into()
    }

    /// `offset` must be in the segment.
    #[inline]
    pub fn get_bit(&self, offset: u64) -> bool {
        self.bits.contains(to_relative_offset(offset))
    }

    /// Inverts the bits at `offsets`, which must be in the segment.
    #[inline]
    pub fn flip_bits(&mut self, offsets: impl Iterator<Item = u64>) {
        let bits = self.bits.make_mut();
        for offset in offsets.map(to_relative_offset) {
            if bits.insert(offset) {
                self.set_bit_count += 1;
            } else {
                bits.remove(offset);
                self.set_bit_count -= 1;
            }
            self.flip_count += 1;
        }
        if self.flip_count >= FLIPS_PER_RUN_CHECK {
            self.flip_count = 0;
            limit_run_containers(bits);
        }
    }

    /// Returns the part of `offsets` that is in the segment, relative to the segment's first offset.
    #[inline]
    fn clamp_range(&self, offsets: &Range<u64>) -> Range<u32> {
        let clamp_offset = |offset: u64| offset.saturating_sub(self.first_offset()).min(SEGMENT_BITS) as u32;
        clamp_offset(offsets.start)..clamp_offset(offsets.end)
    }

    /// Counts the set bits in `offsets`.
    pub fn count_set_bits(&self, offsets: &Range<u64>) -> u64 {
        let range = self.clamp_range(offsets);
        if range.len() as u64 == SEGMENT_BITS { self.set_bit_count() } else { self.bits.range_cardinality(range) }
    }

    /// Iterates over the set bits in `offsets`.
    #[inline]
    pub fn iter_set_bits(&self, offsets: &Range<u64>) -> impl Iterator<Item = u64> + use<'_> {
        self.bits.range(self.clamp_range(offsets)).map(|offset| self.first_offset() + u64::from(offset))
    }

    /// Iterates over the runs of set bits in `offsets`.
    pub fn iter_runs(&self, offsets: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'_> {
        let (mut set_bits, first_offset) = (self.bits.range(self.clamp_range(offsets)), self.first_offset());
        let runs = iter::from_fn(move || set_bits.next_range());
        runs.map(move |run| first_offset + u64::from(*run.start())..first_offset + u64::from(*run.end()) + 1)
    }

    /// Replaces the bits with the result of `operation` on them and on those of `other`.
    pub fn apply(&mut self, operation: SetOperation, other: &Self) {
        use SetOperation::*;
        let (is_shared, other_bits) = (self.bits.is_shared(), &*other.bits);
        match operation {
            Intersection => self.bits = CopyOnWrite::new(&*self.bits & other_bits),
            Union if is_shared => self.bits = CopyOnWrite::new(&*self.bits | other_bits),
            SymmetricDifference if is_shared => self.bits = CopyOnWrite::new(&*self.bits ^ other_bits),
            Union => *self.bits.make_mut() |= other_bits,
            SymmetricDifference => *self.bits.make_mut() ^= other_bits,
            Difference => *self.bits.make_mut() -= other_bits,
        }
        self.set_bit_count = self.bits.len() as u32;
        limit_run_containers(self.bits.make_mut());
    }

    /// Releases the spare capacity that [`Segment::apply`] leaves in array containers, if it is significant.
    pub fn shrink_arrays(&mut self) {
        if !self.bits.is_shared() && self.bits.allocated_bytes() > self.get_min_allocated_bytes() * 5 / 4 {
            self.relocate();
        }
    }

    fn get_min_allocated_bytes(&self) -> usize {
        self.count_containers() as usize * CONTAINER_HEADER_BYTES + self.bits.serialized_size()
    }

    /// Moves the containers to new allocations without spare capacity, unless they are shared.
    pub fn relocate(&mut self) {
        if !self.bits.is_shared() {
            self.bits = CopyOnWrite::new(RoaringBitmap::clone(&self.bits));
        }
    }

    pub fn estimate_memory_usage(&self) -> usize {
        size_of::<Self>() + self.bits.allocated_bytes()
    }
}

#[inline]
fn to_relative_offset(offset: u64) -> u32 {
    (offset % SEGMENT_BITS) as u32
}

/// Converts the run containers that have outgrown another encoding. Roaring does not do that when it modifies them, so
/// one could reach 16 times the size of a bitset.
fn limit_run_containers(bits: &mut RoaringBitmap) {
    if bits.statistics().n_run_containers > 0 {
        bits.optimize();
    }
}
