//! Compressed bitmaps: the offsets of the set bits, and the length of the equivalent string.
//!
//! The offsets are divided into [`Segment`]s, each of which is a Roaring bitmap and a shared piece. Only the segments
//! that have a set bit exist. [`BitmapRef`] reads either a compressed bitmap or a string.

mod algebra;
mod codec;
mod descriptor;
mod portable;
mod segment;
#[cfg(test)]
mod tests;
mod view;

use std::iter;
use std::ops::Range;

pub use algebra::Accumulator;
pub(super) use descriptor::DESCRIPTOR;
use segment::{CONTAINERS_PER_SEGMENT, SEGMENT_BITS, SEGMENT_BYTES, Segment};
pub use view::BitmapRef;

use super::shared_tree::SharedTree;
use super::string::StringRef;
use super::{BYTES_PER_WORK_UNIT, Entry, Object, ValueType, defrag};

/// The maximum length in bytes. The length in bits then fits in an `i64`.
pub const MAX_BYTE_LEN: u64 = i64::MAX as u64 / 8;
/// The number of bytes of the equivalent string that one Roaring container covers.
pub const CONTAINER_BYTES: u64 = 8 * 1024;

/// The work of allocating and filling a small container.
const CONTAINER_WORK: u64 = 4;
/// Segments differ in size by a factor of 1,000, so a memory estimate needs more samples than for other types.
const MIN_MEMORY_SAMPLE_COUNT: usize = 16;

/// A value of the `bitmap` type.
#[derive(Clone, Default)]
pub struct CompressedBitmap {
    /// Sorted by index. No segment is empty.
    segments: SharedTree<Segment>,
    /// The length of the equivalent string, which includes every set bit and may end with zeros.
    byte_len: u64,
    set_bit_count: u64,
}

impl CompressedBitmap {
    /// Compresses `string`.
    pub fn from_string(string: StringRef) -> Self {
        let indexes = 0..string.len().div_ceil(SEGMENT_BYTES) as u64;
        Self::from_segments(indexes.map(|index| Segment::from_string(string, index)), string.len() as u64)
    }

    /// `segments` must be sorted by index. The empty ones are omitted.
    fn from_segments(segments: impl IntoIterator<Item = Segment>, byte_len: u64) -> Self {
        let mut bitmap = Self { byte_len, ..Self::default() };
        for segment in segments.into_iter().filter(|segment| !segment.is_empty()) {
            bitmap.set_bit_count += segment.set_bit_count();
            bitmap.segments.push(segment);
        }
        bitmap
    }

    /// Returns the bitmap in `entry`, which must have the bitmap type.
    pub fn from_entry(entry: &Entry) -> &Self {
        entry.as_object().expect("entry must have the bitmap type")
    }

    /// Returns the length of the equivalent string.
    pub fn byte_len(&self) -> u64 {
        self.byte_len
    }

    /// Returns the equivalent string.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.byte_len as usize];
        self.iter_set_bits(0..self.byte_len * 8).for_each(|offset| bytes[offset as usize / 8] |= 0x80 >> (offset % 8));
        bytes
    }

    /// Zero-pads the bitmap to `byte_len`, which must not exceed [`MAX_BYTE_LEN`]. Returns true if it was shorter.
    pub fn extend_to(&mut self, byte_len: u64) -> bool {
        let is_shorter = self.byte_len < byte_len;
        self.byte_len = self.byte_len.max(byte_len);
        is_shorter
    }

    #[inline]
    fn find_segment(&self, index: u64) -> Option<&Segment> {
        self.segments.find(|segment| segment.index.cmp(&index))
    }

    /// Iterates over the segments that overlap `offsets`.
    #[inline]
    fn iter_segments(&self, offsets: Range<u64>) -> impl Iterator<Item = &Segment> {
        let segments = self.segments.iter_from_ceiling(|segment| segment.index.cmp(&(offsets.start / SEGMENT_BITS)));
        segments.take_while(move |segment| segment.first_offset() < offsets.end)
    }

    #[inline]
    pub fn get_bit(&self, offset: u64) -> bool {
        self.find_segment(offset / SEGMENT_BITS).is_some_and(|segment| segment.get_bit(offset))
    }

    /// Inverts the bits at `offsets`, which must be within the length. Adjacent offsets share one segment lookup.
    #[inline]
    pub fn flip_bits(&mut self, offsets: impl IntoIterator<Item = u64>) {
        let mut offsets = offsets.into_iter().peekable();
        while let Some(index) = offsets.peek().map(|offset| offset / SEGMENT_BITS) {
            let compare = |segment: &Segment| segment.index.cmp(&index);
            let segment_offsets = iter::from_fn(|| offsets.next_if(|offset| offset / SEGMENT_BITS == index));
            if let Some(segment) = self.segments.find_mut(compare) {
                self.set_bit_count -= segment.set_bit_count();
                segment.flip_bits(segment_offsets);
                self.set_bit_count += segment.set_bit_count();
                if segment.is_empty() {
                    self.segments.remove_sorted(compare);
                }
            } else {
                let segment = Segment::from_offsets(index, segment_offsets);
                self.set_bit_count += segment.set_bit_count();
                self.segments.insert_sorted(segment, compare);
            }
        }
    }

    /// Counts the set bits in `offsets`.
    pub fn count_set_bits(&self, offsets: Range<u64>) -> u64 {
        if self.is_covered_by(&offsets) {
            return self.set_bit_count;
        }
        self.iter_segments(offsets.clone()).map(|segment| segment.count_set_bits(&offsets)).sum()
    }

    /// Estimates the work of [`CompressedBitmap::count_set_bits`].
    pub fn estimate_count_work(&self, offsets: &Range<u64>) -> usize {
        let max_segment_count = ((offsets.end - offsets.start) / SEGMENT_BITS) as usize;
        if self.is_covered_by(offsets) { 0 } else { max_segment_count.min(self.segments.len()) }
    }

    fn is_covered_by(&self, offsets: &Range<u64>) -> bool {
        offsets.start == 0 && offsets.end >= self.byte_len * 8
    }

    /// Iterates over the set bits in `offsets`, in ascending order.
    #[inline]
    pub fn iter_set_bits(&self, offsets: Range<u64>) -> impl Iterator<Item = u64> {
        self.iter_segments(offsets.clone()).flat_map(move |segment| segment.iter_set_bits(&offsets))
    }

    /// Iterates over the clear bits in `offsets`, in ascending order.
    pub fn iter_clear_bits(&self, offsets: Range<u64>) -> impl Iterator<Item = u64> {
        let Range { mut start, end } = offsets;
        let runs = self.iter_segments(start..end).flat_map(move |segment| segment.iter_runs(&offsets));
        runs.chain(iter::once(end..end)).flat_map(move |run| std::mem::replace(&mut start, run.end)..run.start)
    }

    /// Estimates the work of skipping all runs of set bits, in a search for clear bits.
    pub fn estimate_run_skipping_work(&self) -> usize {
        (self.set_bit_count / SEGMENT_BITS) as usize
    }

    /// Counts the containers, which exist for each [`CONTAINER_BYTES`] that have a set bit.
    pub fn count_containers(&self) -> u64 {
        self.segments.iter().map(Segment::count_containers).sum()
    }

    /// Returns an upper bound on [`CompressedBitmap::count_containers`] in constant time.
    fn get_max_container_count(&self) -> u64 {
        self.set_bit_count.min(self.segments.len() as u64 * CONTAINERS_PER_SEGMENT)
    }
}

impl Object for CompressedBitmap {
    fn value_type(&self) -> ValueType {
        ValueType::Bitmap
    }

    fn encoding(&self) -> &'static str {
        "bitmap-roaring"
    }

    /// Like a string, a bitmap exists even if it has no set bit or no length.
    fn is_empty_collection(&self) -> bool {
        false
    }

    fn estimate_free_effort(&self) -> usize {
        self.segments.len() + self.get_max_container_count() as usize
    }

    /// Samples evenly spaced segments, because the density of a bitmap often varies with the offset.
    fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        let segment_count = self.segments.len();
        let sample_count = sample_count.max(MIN_MEMORY_SAMPLE_COUNT).min(segment_count);
        let samples = (0..sample_count).map(|sample| &self.segments[sample * segment_count / sample_count]);
        let sampled_bytes: usize = samples.map(Segment::estimate_memory_usage).sum();
        size_of::<Self>() + sampled_bytes.saturating_mul(segment_count) / sample_count.max(1)
    }

    /// Returns the work of reading the whole bitmap, which does not depend on its length.
    fn estimate_work(&self, _byte_count: usize) -> usize {
        let container_count = self.get_max_container_count();
        // An array container has two bytes per set bit, and is merged much more slowly than bytes are copied.
        let content_work = (self.set_bit_count / 8).min(container_count * CONTAINER_BYTES / BYTES_PER_WORK_UNIT as u64);
        (container_count * CONTAINER_WORK + content_work) as usize
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn defragment_allocations(&mut self, cursor: u64) -> u64 {
        self.segments.relocate_items(cursor, Segment::relocate)
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }
}
