//! Set operations on bitmaps, for BITOP. The operands are folded into the result one at a time, so the time is linear
//! in their total size. A segment that only one operand has is shared with it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry as MapEntry;

use super::segment::{SEGMENT_BITS, SEGMENT_BYTES, Segment, SetOperation};
use super::{BitmapRef, CompressedBitmap};

/// The set bits of an intermediate result, by segment index. A segment may be empty.
#[derive(Default)]
pub struct Accumulator(BTreeMap<u64, Segment>);

impl Accumulator {
    /// Creates a result in which all bits of `byte_len` bytes are set. The complete segments share one piece.
    pub fn from_all_bits(byte_len: u64) -> Self {
        let (full_count, remaining_bits) = (byte_len * 8 / SEGMENT_BITS, byte_len * 8 % SEGMENT_BITS);
        let full_segment = Segment::from_leading_run(0, SEGMENT_BITS.min(full_count * SEGMENT_BITS));
        let segments = (0..full_count)
            .map(|index| full_segment.clone_with_index(index))
            .chain([Segment::from_leading_run(full_count, remaining_bits)]);
        Self(segments.map(|segment| (segment.index, segment)).collect())
    }

    /// Estimates the work of [`Accumulator::from_all_bits`] and of finishing its result.
    pub fn estimate_all_bits_work(byte_len: u64) -> usize {
        const SEGMENT_WORK: usize = 8;
        (byte_len / SEGMENT_BYTES as u64) as usize * SEGMENT_WORK
    }

    /// Creates a result with the bits that are set in any of `operands`.
    pub fn from_union(operands: &[BitmapRef]) -> Self {
        Self::fold_operands(SetOperation::Union, operands)
    }

    /// Creates a result with the bits that are set in an odd number of `operands`.
    pub fn from_symmetric_difference(operands: &[BitmapRef]) -> Self {
        Self::fold_operands(SetOperation::SymmetricDifference, operands)
    }

    fn fold_operands(operation: SetOperation, operands: &[BitmapRef]) -> Self {
        let mut result = Self::default();
        operands.iter().for_each(|operand| operand.visit_segments(|segment| result.merge_segment(operation, segment)));
        result
    }

    /// Creates a result with the bits that are set in exactly one of `operands`.
    pub fn from_unique_bits(operands: &[BitmapRef]) -> Self {
        let (mut seen, mut repeated) = (Self::default(), Self::default());
        for operand in operands {
            operand.visit_segments(|segment| {
                if let Some(mut overlap) = seen.0.get(&segment.index).cloned() {
                    overlap.apply(SetOperation::Intersection, &segment);
                    repeated.merge_segment(SetOperation::Union, Cow::Owned(overlap));
                }
                seen.merge_segment(SetOperation::Union, segment);
            });
        }
        repeated.0.values().for_each(|segment| seen.subtract_segment(segment));
        seen
    }

    /// Applies `operation`, whose result must be `segment` if the other side is empty.
    fn merge_segment(&mut self, operation: SetOperation, segment: Cow<Segment>) {
        match self.0.entry(segment.index) {
            MapEntry::Vacant(entry) => _ = entry.insert(segment.into_owned()),
            MapEntry::Occupied(entry) => entry.into_mut().apply(operation, &segment),
        }
    }

    fn subtract_segment(&mut self, segment: &Segment) {
        if let Some(result) = self.0.get_mut(&segment.index) {
            result.apply(SetOperation::Difference, segment);
        }
    }

    /// Clears the bits that are set in any of `operands`.
    pub fn subtract(mut self, operands: &[BitmapRef]) -> Self {
        operands.iter().for_each(|operand| operand.visit_segments(|segment| self.subtract_segment(&segment)));
        self
    }

    /// Clears the bits that are not set in all of `operands`.
    pub fn intersect(mut self, operands: &[BitmapRef]) -> Self {
        for operand in operands {
            self.0.retain(|&index, result| {
                let Some(segment) = operand.get_segment(index) else { return false };
                result.apply(SetOperation::Intersection, &segment);
                !result.is_empty()
            });
        }
        self
    }

    /// Converts the result to a bitmap of `byte_len` bytes, which must include every set bit.
    pub fn finish(mut self, byte_len: u64) -> CompressedBitmap {
        self.0.values_mut().for_each(Segment::shrink_arrays);
        CompressedBitmap::from_segments(self.0.into_values(), byte_len)
    }
}
