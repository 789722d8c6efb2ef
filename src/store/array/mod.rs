//! Array values: strings at arbitrary 64-bit indexes. [`ArrayRef`] reads an array and [`ArrayMut`] modifies one.
//!
//! The elements are stored in blocks (`block.rs`). An array of one block is packed in its entry (`packed.rs`). Any
//! other has a directory of blocks (`large.rs`), and is packed again once it has shrunk to half a block.

mod block;
mod codec;
mod descriptor;
mod directory;
mod element;
mod large;
mod owned_block;
mod packed;
#[cfg(test)]
mod tests;

use std::ops::Range;

use block::{BlockRef, Item, MAX_BLOCK_LEN, get_replaced_positions};
pub use codec::{UNSTORED_DOUBLE_BITS, format_double};
pub(super) use descriptor::DESCRIPTOR;
pub use directory::DetachedBlocks;
pub use element::{DirectedRange, Element, MAX_INDEX};
use large::LargeArray;
use owned_block::OwnedBlock;

use super::{Entry, Millis, Object, ValueType};
use crate::config::Config;
use crate::protocol::MIN_SHARED_BYTES;

/// The name that OBJECT ENCODING replies with for every array, as in Redis.
const ENCODING_NAME: &str = "sliced-array";

/// The maximum size of a block with several elements.
#[derive(Clone, Copy, Debug)]
pub struct ArrayLimits {
    /// Below `MIN_SHARED_BYTES`, so that an element of that size always has its own block.
    max_block_bytes: usize,
}

impl ArrayLimits {
    #[inline]
    pub fn from_config(config: &Config) -> Self {
        Self { max_block_bytes: config.array_slice_size.min(MIN_SHARED_BYTES - 1) }
    }
}

/// Creates an entry with an empty array.
#[inline]
pub fn create_entry(key: &[u8], expires_at: Option<Millis>) -> Entry {
    let mut entry = Entry::new(key, ValueType::Array, b"", expires_at);
    // Only an entry with this flag is asked for its RDB features.
    entry.set_encoding_flag(true);
    entry
}

/// Sums over the dense or the sparse blocks of an array.
#[derive(Clone, Copy, Default)]
pub struct BlockStats {
    pub block_count: usize,
    pub element_count: usize,
    pub used_bytes: usize,
    pub allocated_bytes: usize,
}

/// A read-only view of an array. The default is an empty array.
#[derive(Clone, Copy, Default)]
pub struct ArrayRef<'a> {
    entry: Option<&'a Entry>,
    large: Option<&'a LargeArray>,
}

impl<'a> ArrayRef<'a> {
    /// Creates a view of the array in `entry`.
    #[inline]
    pub fn from_entry(entry: &'a Entry) -> Self {
        Self { entry: Some(entry), large: entry.as_object() }
    }

    /// Returns an empty block if the array is large.
    #[inline]
    fn get_packed_block(self) -> BlockRef<'a> {
        self.entry.map(packed::get_block).unwrap_or_default()
    }

    /// Returns the number of elements.
    #[inline]
    pub fn count_elements(self) -> usize {
        self.large.map_or_else(|| self.get_packed_block().header.len(), |large| large.directory.totals().element_count)
    }

    /// Returns the greatest index that has an element, plus one.
    #[inline]
    pub fn len(self) -> u64 {
        let last_block = self.large.and_then(|large| large.directory.get_last_block());
        last_block.map_or_else(|| self.get_packed_block(), OwnedBlock::as_view).get_end_index()
    }

    /// Returns the index that ARINSERT writes next. It exceeds [`MAX_INDEX`] if there is none.
    #[inline]
    pub fn next_insert_index(self) -> u64 {
        self.large.map_or_else(|| self.entry.map_or(0, packed::get_next_insert_index), |large| large.next_insert_index)
    }

    #[inline]
    pub fn get(self, index: u64) -> Option<Element<'a>> {
        let block = self.large.map_or_else(|| self.get_packed_block(), |large| large.find_block(index));
        Some(block.get_element(block.search(index).ok()?))
    }

    /// Calls `visit` on the blocks that may have elements in `range`, until it returns false.
    #[inline]
    fn visit_blocks(self, range: DirectedRange, mut visit: impl FnMut(BlockRef<'a>) -> bool) -> bool {
        match self.large {
            Some(large) => range.orient(large.directory.iter_blocks(range)).all(|block| visit(block.as_view())),
            None => visit(self.get_packed_block()),
        }
    }

    /// Calls `visit` on the elements in `range`, until it returns false. Returns true if it never did.
    #[inline]
    pub fn visit_range(self, range: DirectedRange, mut visit: impl FnMut(u64, Element<'a>) -> bool) -> bool {
        // The dynamic call leaves one call of `visit` in the generated code, which is then inlined.
        let visit_block: &mut dyn FnMut(BlockRef<'a>) -> bool = &mut |block| {
            let mut positions = range.orient(block.find_positions(range));
            positions.all(|position| visit(block.get_index(position), block.get_element(position)))
        };
        self.visit_blocks(range, visit_block)
    }

    /// Counts the elements in `range`, up to `max_count`, without reading them.
    pub fn count_in_range(self, range: DirectedRange, max_count: usize) -> usize {
        let mut count = 0;
        self.visit_blocks(range, |block| {
            count += block.find_positions(range).len();
            count < max_count
        });
        count.min(max_count)
    }

    pub fn count_blocks(self) -> usize {
        self.large.map_or(1, |large| large.directory.totals().block_count)
    }

    pub fn count_directory_pages(self) -> usize {
        self.large.map_or(0, |large| large.directory.count_pages())
    }

    /// Estimates the number of blocks with elements in `range`.
    #[inline]
    pub fn estimate_block_count(self, range: DirectedRange) -> usize {
        self.large.map_or(1, |large| large.directory.estimate_block_count(range))
    }

    /// Estimates the work of reading up to `max_count` elements of `range`. See [`Entry::estimate_work`].
    #[inline]
    pub fn estimate_work(self, range: DirectedRange, max_count: usize) -> usize {
        let mut count = range.len().min(max_count.min(self.count_elements()) as u64) as usize;
        let Some(large) = self.large else { return count };
        if count > MAX_BLOCK_LEN {
            count = count.min(self.estimate_block_count(range) * self.count_elements().div_ceil(self.count_blocks()));
        }
        large.estimate_work(count)
    }

    /// Returns the statistics of the dense blocks and of the sparse blocks.
    pub fn collect_block_stats(self) -> [BlockStats; 2] {
        let mut all_stats = [BlockStats::default(); 2];
        self.visit_blocks(DirectedRange::ALL, |block| {
            let stats = &mut all_stats[usize::from(!block.header.is_dense())];
            stats.block_count += 1;
            stats.element_count += block.header.len();
            stats.used_bytes += block.header.size();
            stats.allocated_bytes += block.bytes.len();
            true
        });
        all_stats
    }
}

/// A mutable view of an array.
pub struct ArrayMut<'a> {
    entry: &'a mut Entry,
    limits: ArrayLimits,
}

impl<'a> ArrayMut<'a> {
    /// Creates a mutable view of the array in `entry`.
    #[inline]
    pub fn from_entry(entry: &'a mut Entry, limits: ArrayLimits) -> Self {
        Self { entry, limits }
    }

    #[inline]
    pub fn as_view(&self) -> ArrayRef<'_> {
        ArrayRef::from_entry(self.entry)
    }

    /// Has no effect on an empty array.
    #[inline]
    pub fn set_next_insert_index(&mut self, index: u64) {
        match self.entry.as_object_mut::<LargeArray>() {
            Some(large) => large.next_insert_index = index,
            None => packed::set_next_insert_index(self.entry, index),
        }
    }

    /// Stores `element` at `index`, which must not exceed [`MAX_INDEX`]. Returns true if `index` was empty.
    pub fn set(&mut self, index: u64, element: Element) -> bool {
        if let Some(large) = self.entry.as_object_mut::<LargeArray>() {
            return large.set((index, element), self.limits);
        }
        let block = packed::get_block(self.entry);
        let positions = get_replaced_positions(block.search(index));
        match block.plan_set(positions.clone(), (index, element), self.limits) {
            Some(patch) => packed::apply_patch(self.entry, &patch),
            None => self.rebuild_packed(positions.clone(), Some((index, element))),
        }
        positions.is_empty()
    }

    /// Removes the elements in `range`, and returns their number. Adds blocks to `detached_blocks`.
    pub fn remove_range(&mut self, range: DirectedRange, detached_blocks: &mut DetachedBlocks) -> usize {
        if let Some(large) = self.entry.as_object_mut::<LargeArray>() {
            let initial_count = large.directory.totals().element_count;
            large.remove_range(range, self.limits, detached_blocks);
            let totals = large.directory.totals();
            if totals.element_count <= MAX_BLOCK_LEN / 2 && totals.buffer_bytes <= self.limits.max_block_bytes / 2 {
                self.convert_to_packed();
            }
            return initial_count - totals.element_count;
        }
        let block = packed::get_block(self.entry);
        let positions = block.find_positions(range);
        if !positions.is_empty() {
            match (positions.len() < block.header.len()).then(|| block.plan_remove(positions.clone())).flatten() {
                Some(patch) => packed::apply_patch(self.entry, &patch),
                None => self.rebuild_packed(positions.clone(), None),
            }
        }
        positions.len()
    }

    /// Replaces `positions` of a packed array with `item`, by encoding the array again. It may become large.
    fn rebuild_packed(&mut self, positions: Range<usize>, item: Option<Item>) {
        let items = packed::get_block(self.entry).splice_items(positions, item);
        let next_insert_index = packed::get_next_insert_index(self.entry);
        match packed::encode_items(&items, next_insert_index, self.limits.max_block_bytes) {
            Some(bytes) => self.entry.set_packed(&bytes),
            None => self.entry.set_object(Box::new(LargeArray::new(&items, next_insert_index, self.limits))),
        };
    }

    /// Packs a large array if its elements fit in one block.
    #[cold]
    fn convert_to_packed(&mut self) {
        let (array, mut items) = (self.as_view(), Vec::new());
        if array.count_elements() > 0 {
            array.visit_range(DirectedRange::ALL, |index, element| {
                items.push((index, element));
                true
            });
        }
        if let Some(bytes) = packed::encode_items(&items, array.next_insert_index(), self.limits.max_block_bytes) {
            self.entry.set_packed(&bytes);
        }
    }
}
